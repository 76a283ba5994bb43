"""The first rows of many rankings of one table, which are all found in one pass."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ...engine import TaskExecutor
from ...storage.arrow import to_arrow, to_numpy
from ...storage.location import Location
from ...tables.partitioned_table import PartitionedTable
from ...tables.top_k import find_top_candidates, take_first_rows
from .block_table import BlockTable, write_block_table
from .store import IndexStore

TOP_LIST_LENGTH = 500

_TASKS_PER_SLOT = 8  # the candidates are merged after this many tasks, which bounds the client's memory

# Maps a range of rows to pairs of a ranking's number and its rows, with their scores. It yields at least one pair.
ListSelector = Callable[[int, int], Iterable[tuple[int, pa.Table]]]


@dataclass(frozen=True)
class TopLists:
    """The first `TOP_LIST_LENGTH` rows of each ranking."""

    table: BlockTable
    row_ranges: dict[int, tuple[int, int]]  # by the ranking's number

    def read_list(self, number: int, count: int) -> pa.Table:
        """Read the first `count` rows of the ranking `number`."""
        start, stop = self.row_ranges.get(number, (0, 0))
        return self.table.read_rows(start, min(stop, start + count))


def open_top_lists(
    store: IndexStore,
    name: str,
    row_ranges: Sequence[tuple[int, int]],
    create_selector: Callable[[], ListSelector],
    score_columns: tuple[str, ...],
) -> TopLists:
    """Return the index `name` of the rankings that `create_selector()` yields for `row_ranges`.

    They are ordered as in a `SortedSelection` with `score_columns`.
    """

    def write_index(directory: Location) -> dict[str, Any]:
        executor = TaskExecutor(entry_count=row_ranges[-1][1])
        task = functools.partial(_select_candidates, create_selector(), score_columns)
        lists: dict[int, pa.Table] = {}
        for batch in itertools.batched(row_ranges, _TASKS_PER_SLOT * executor.slot_count, strict=False):
            candidates: dict[int, list[pa.Table]] = {}
            for number, rows in itertools.chain(*executor.map("top-lists", task, batch)):
                candidates.setdefault(number, [lists[number]] if number in lists else []).append(rows)
            for number, tables in candidates.items():
                lists[number] = take_top_rows(pa.concat_tables(tables), score_columns, TOP_LIST_LENGTH)
        table = pa.concat_tables(lists.values()).drop_columns(list(score_columns))
        return {
            "lengths": write_block_table(PartitionedTable.from_arrow(table), directory),
            "numbers": list(lists),
            "offsets": [0, *itertools.accumulate(map(len, lists.values()))],
        }

    def load_index(directory: Location, layout: dict[str, Any]) -> TopLists:
        list_ranges = dict(zip(layout["numbers"], itertools.pairwise(layout["offsets"]), strict=True))
        return TopLists(BlockTable(directory, layout["lengths"]), list_ranges)

    return store.open_index(name, write_index, load_index)


def take_top_rows(rows: pa.Table, score_columns: tuple[str, ...], count: int) -> pa.Table:
    """Return the first `count` of `rows`, by descending `score_columns` and then by id."""
    candidates = rows.take(to_arrow(find_top_candidates(to_numpy(rows[score_columns[0]]), count)))
    return take_first_rows(
        candidates, [*((name, "descending") for name in score_columns), ("node", "ascending")], count
    )


def _select_candidates(
    select_lists: ListSelector, score_columns: tuple[str, ...], row_range: tuple[int, int]
) -> list[tuple[int, pa.Table]]:
    """Return the first rows of each ranking within `row_range`."""
    return [(number, take_top_rows(rows, score_columns, TOP_LIST_LENGTH)) for number, rows in select_lists(*row_range)]
