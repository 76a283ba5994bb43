"""Many queries of the push solver, on threads or workers, and their result tables."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...._typing import Array
from ....engine import IN_PROCESS_MAX_ENTRIES, TaskExecutor
from ....graph.graph import Graph
from ....runtime.progress import Progress
from ....storage.arrow import to_numpy
from ....storage.location import Location
from ....tables.partitioned_table import PartitionedTable
from ...node_lookup import TABLE_NAMES
from ...query_results import QueryValues
from ...seeds import Query
from ..result import QueryRecord
from .solver import PushAnswer, PushSolver

_MAX_IN_PROCESS_QUERIES = 16  # up to this count, a cluster's round trips take longer than the queries
# The queries run in rounds, after each of which their rows leave the client's memory.
_ROUND_QUERIES_PER_SLOT = 64
_MAX_ROUND_QUERIES = 1024
_CLUSTER_TASKS_PER_SLOT = 4  # in one round


class PushResults(NamedTuple):
    """The results of the queries that the push solver answered, and the queries that it deferred."""

    records: list[QueryRecord]
    query_values: list[QueryValues]
    tables: dict[str, PartitionedTable]  # the ranked nodes of each side, by table name
    deferred_queries: list[Query]


@dataclass(frozen=True)
class _RankedQuery:
    """The `QueryValues` of a query whose ranked nodes on each side are the rows `(table, start, stop)` in `spans`."""

    name: Any
    context: tuple[int, int]
    spans: list[tuple[PartitionedTable, int, int]]

    @property
    def directories(self) -> Iterable[Location]:
        return (directory for table, _, _ in self.spans for directory in table.directories)

    def read_columns(self, start: int, stop: int) -> dict[str, Array]:
        """Read `score` and `rank`. The unranked nodes follow the ranked ones, in row order."""
        ranked = pa.concat_tables(
            table.read_rows(first, end, ["row", "score", "rank"]) for table, first, end in self.spans
        )
        ranked_rows, ranked_scores, ranked_ranks = map(to_numpy, ranked.columns)
        rows = np.arange(start, stop)
        scores = np.full(len(rows), -np.inf)
        ranks = rows + 1 + len(ranked_rows) - np.sort(ranked_rows).searchsorted(rows)
        is_in_range = (start <= ranked_rows) & (ranked_rows < stop)
        scores[ranked_rows[is_in_range] - start] = ranked_scores[is_in_range]
        ranks[ranked_rows[is_in_range] - start] = ranked_ranks[is_in_range]
        return {"score": scores, "rank": ranks}


def run_push_queries(solver: PushSolver, graph: Graph, queries: list[Query]) -> PushResults:
    """Solve `queries` on `graph` with `solver`, in parallel."""
    executor = TaskExecutor(entry_count=len(queries) * IN_PROCESS_MAX_ENTRIES // _MAX_IN_PROCESS_QUERIES)
    executor.check_path_accessible(graph.directory, "the graph's store", "Use a shared file system or an object store.")
    round_size = min(_ROUND_QUERIES_PER_SLOT * executor.slot_count, _MAX_ROUND_QUERIES)
    directory = executor.create_temporary_directory("local") if len(queries) > round_size else None
    max_bytes = executor.resources.usable_bytes // min(executor.resources.thread_count, len(queries))
    solve_queries = functools.partial(_solve_queries, solver, max_bytes)
    results = PushResults([], [], {}, [])
    tables_by_round = []
    progress = Progress("local")
    for round_index, round_queries in enumerate(batched(queries, round_size, strict=False)):
        task_size = -(-len(round_queries) // (_CLUSTER_TASKS_PER_SLOT * executor.slot_count)) if executor.cluster else 1
        outputs = executor.map("push", solve_queries, [*batched(round_queries, task_size, strict=False)])
        outcomes = [outcome for output in outputs for outcome in output]
        results.deferred_queries.extend(
            query for query, answer in zip(round_queries, outcomes, strict=True) if not answer
        )
        if answers := [answer for answer in outcomes if answer]:
            tables_by_round.append(_add_round(results, answers, directory and directory / f"round-{round_index}"))
        progress.update(f"{len(results.records):,} of {len(queries):,} queries", len(results.records) / len(queries))
    for name, tables in zip(TABLE_NAMES, zip(*tables_by_round, strict=True), strict=False):
        results.tables[name] = concatenate_tables(tables).map_rows(_drop_row_column)
    return results


def concatenate_tables(tables: Sequence[PartitionedTable]) -> PartitionedTable:
    """Return the lazy concatenation of `tables`, which have the same schema."""
    lengths = tuple(length for table in tables for length in table.lengths)
    directories = {directory for table in tables for directory in table.directories}
    return PartitionedTable(functools.partial(_read_concatenated_rows, tables), lengths, tuple(directories))


def _solve_queries(solver: PushSolver, max_bytes: int, queries: Sequence[Query]) -> list[PushAnswer | None]:
    return [solver.solve(query, max_bytes) for query in queries]


def _add_round(results: PushResults, answers: list[PushAnswer], directory: Location | None) -> list[PartitionedTable]:
    """Add `answers` to `results`, and return their rows for each side, stored in `directory` unless that is None."""
    tables = []
    for name, side_tables in zip(TABLE_NAMES, zip(*(answer.tables for answer in answers), strict=True), strict=False):
        table = PartitionedTable.from_arrow(pa.concat_tables(side_tables).combine_chunks())
        tables.append(PartitionedTable.open(directory / name, table.write(directory / name)) if directory else table)
    bounds = np.cumsum([[0] * len(tables), *([*map(len, answer.tables)] for answer in answers)], axis=0).tolist()
    for (record, _), starts, stops in zip(answers, bounds, bounds[1:], strict=False):
        results.records.append(record)
        spans = list(zip(tables, starts, stops, strict=True))
        results.query_values.append(_RankedQuery(record.summary["query"], record.rank_limits, spans))
    return tables


def _drop_row_column(table: pa.Table) -> pa.Table:
    return table.drop_columns("row")


def _read_concatenated_rows(
    tables: Sequence[PartitionedTable], start: int, stop: int, columns: list[str] | None
) -> pa.Table:
    """Read `columns` of the rows from `start` to `stop` of the concatenation of `tables`."""
    pieces = []
    for table in tables:
        if max(start, 0) < min(stop, len(table)):
            pieces.append(table.read_rows(max(start, 0), min(stop, len(table)), columns))
        start, stop = start - len(table), stop - len(table)
    return pa.concat_tables(pieces) if pieces else tables[0].read_rows(0, 0, columns)
