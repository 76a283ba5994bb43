"""The view of a result of `local_community` or `hitting_times`."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...results.indexes.block_table import split_row_groups
from ...results.indexes.top_lists import open_top_lists
from ...results.result import Result
from ...storage.arrow import combine_chunks, to_arrow, to_numpy
from ...tables.partitioned_table import PartitionedTable
from ...tables.sorted_selection import SortedSelection
from ..model import Column, Community, Listing, build_static_listing
from .base import ResultView, ViewContext

_COLUMNS = [
    Column("rank", "Rank"),
    Column("score", "Score"),
    Column("member", "Member"),
    Column("seed", "Seed", is_secondary=True),
    Column("hitting_time", "Hitting time"),
    Column("discounted", "Discounted value", "bar"),
    Column("variance", "Variance", is_secondary=True),
]
_STATISTIC_HEADINGS = {"seeds": "Seeds", "size": "Members", "conductance": "Conductance", "largest": "Largest time"}


class WalkView(ResultView):
    """A community is a query's ranking of the nodes, and its key is the query's position."""

    noun = "Query"
    plural_noun = "Queries"

    def __init__(self, result: Any, context: ViewContext) -> None:
        super().__init__(result, context)
        self._queries = result.summary["queries"]
        self._numbers = {query["query"]: number for number, query in enumerate(self._queries, 1)}
        self._columns = [column for column in _COLUMNS if column.key in result.tables["nodes"].schema.names]
        self.part_columns = tuple(Column(heading, heading) for heading in self.decode_label(1).statistics)
        for side in self.table_sides:
            self.declare_index("members", side, "Ranking the nodes", functools.partial(self._build_table, 1, side, 1))

    @functools.cached_property
    def catalog(self) -> Result:
        """The graph's nodes if there is a graph, since a walk may have ranked only some."""
        graph = self.context.graph
        return self.build_catalog([axis.ids for axis in graph.node_sets]) if graph else self.result

    def get_statistics(self) -> dict[str, Any]:
        is_single = len(self._queries) == 1
        return super().get_statistics() | (
            self.decode_label(1).statistics if is_single else {"Queries": len(self._queries)}
        )

    def split_community(self, community: Community, count: int | None) -> list[Community]:
        has_parts = not community.key and list(self._numbers) != [None]
        return list(map(self.decode_label, self._numbers.values())) if has_parts else []

    def decode_label(self, label: int) -> Community:
        query = self._queries[label - 1]
        statistics = {heading: query[key] for key, heading in _STATISTIC_HEADINGS.items() if key in query}
        return Community(str(label), f"Query {label}", str(query["query"]), None, statistics)

    def build_community_listings(self, community: Community) -> list[Listing]:
        if not community.key and list(self._numbers) != [None]:
            return []
        return [
            self.build_ranking_listing(
                side,
                "Ranking",
                self._columns,
                functools.partial(self._build_table, int(community.key or 1), side),
                description="The nearest to the seeds first.",
            )
            for side in self.table_sides
        ]

    def build_node_listings(self, node: Any, side: str) -> list[Listing]:
        if not (records := self.read_node_rows(node, side)):
            return []
        columns = self._columns
        if "query" in records[0]:
            columns = [Column("community", self.noun, "community"), *columns]
            for record in records:
                record["community"] = self.decode_label(self._numbers[record["query"]])
        return [build_static_listing("walk", "Proximity to the seeds", columns, records, page_size=10)]

    def _build_table(self, number: int, side: str, count: int | None) -> PartitionedTable:
        """Return the first `count` nodes of the query `number` in the table `side`, or all of them."""
        table = split_row_groups(self.result.tables[side])
        if count is None:
            select_rows = functools.partial(_select_query_rows, table, self._queries[number - 1]["query"])
            return SortedSelection(table, select_rows, ("proximity",)).build_table(len(table) // len(self._queries))
        selector = functools.partial(_iter_query_rows, table, self._numbers)
        lists = open_top_lists(
            self.result.indexes, f"{side}-top", table.partition_ranges, lambda: selector, ("proximity",)
        )
        return PartitionedTable.from_arrow(lists.read_list(number, count))


def _read_scored_rows(table: PartitionedTable, start: int, stop: int) -> pa.Table:
    """Read the rows from `start` to `stop`, with a column `proximity` that is highest at the seeds."""
    rows = table.read_rows(start, stop)
    name = next(name for name in ("rank", "hitting_time", "discounted") if name in rows.column_names)
    return rows.append_column("proximity", to_arrow(to_numpy(rows[name]) * (1.0 if name == "discounted" else -1.0)))


def _select_query_rows(table: PartitionedTable, query: Any, start: int, stop: int) -> pa.Table:
    """Return the scored rows of `query` from `start` to `stop`."""
    rows = _read_scored_rows(table, start, stop)
    return rows if query is None else rows.filter(pc.equal(rows["query"], query))


def _iter_query_rows(
    table: PartitionedTable, numbers: dict[Any, int], start: int, stop: int
) -> Iterator[tuple[int, pa.Table]]:
    """Yield the value in `numbers` and the scored rows of each run of one query from `start` to `stop`."""
    rows = _read_scored_rows(table, start, stop)
    if "query" not in rows.column_names or not len(rows):
        yield 1, rows
        return
    runs = pc.run_end_encode(combine_chunks(rows["query"]))
    run_ends = to_numpy(runs.run_ends)
    for query, run_end, run_length in zip(runs.values.to_pylist(), run_ends, np.diff(run_ends, prepend=0), strict=True):
        yield numbers[query], rows.slice(run_end - run_length, run_length)
