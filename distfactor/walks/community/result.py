"""The result of `local_community`, and the record of each query in it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...errors import InputError
from ...storage.arrow import restore_uuids
from ...storage.location import Location
from ...tables.partitioned_table import PartitionedTable, to_pandas
from ..query_results import WalkResult
from ..seeds import Query
from .size_rules import Holdout
from .sweep_cut import SweepProfile, tabulate_sweep

# The prefix of the lazy tables that add the nodes which the push solver did not rank. They are not saved.
COMPLETE_TABLE_PREFIX = "all_"

_MAX_DESCRIBED_QUERIES = 5
_MAX_DIRECT_READ_ROWS = 10_000  # up to this length, starting tasks takes longer than reading a table


class QueryRecord(NamedTuple):
    """One query's entry in the summary, and its rows of the sweep table."""

    summary: dict[str, Any]
    sweep: pa.Table

    @property
    def rank_limits(self) -> tuple[int, int]:
        """The last rank of a seed, and of a member."""
        return self.summary["seeds"], self.summary["size"]


def record_query(
    query: Query, solver: str, profile: SweepProfile, rule: str, size: int, holdout: Holdout, error_bound: float | None
) -> QueryRecord:
    """Return the record of `query`, whose community is the first `size` nodes of `profile` according to `rule`."""
    sweep, metrics = tabulate_sweep(profile, query.name, size)
    summary = {
        "query": query.name,
        "seeds": len(query.rows),
        "size": size,
        "rule": rule,
        **metrics,
        "reading": holdout.variant,
        "hidden_rank": holdout.median_rank,
        "held_out_seeds": len(holdout.ranks),
        "reached": profile.reachable_count,
        "solver": solver,
        "truncated": False,  # whether the push solver stopped at its limit
        "error_bound": error_bound,
    }
    return QueryRecord(summary, sweep)


def add_membership_columns(columns: dict[str, Array], rank_limits: tuple[int, int]) -> dict[str, Array]:
    """Derive the columns `seed` and `member` from `rank`. `rank_limits` is the seed count and the community size."""
    seed_count, size = rank_limits
    rank = columns["rank"].astype(np.int64)
    return {"score": columns["score"], "rank": rank, "seed": rank <= seed_count, "member": rank <= size}


class LocalCommunityResult(WalkResult):
    """The result of `local_community`: a ranking of the nodes, whose top-ranked prefix is the community."""

    method = "local"

    @property
    def nodes(self) -> Any:
        """A Dask DataFrame of `node`, `score`, `rank` (from 1, seeds first), `seed` and `member`, after any `query`.

        The nodes that the push solver did not rank come last, with a score of −inf. They are not saved.
        """
        return self.get_node_table("nodes").to_dask()

    @property
    def targets(self) -> Any:
        """A Dask DataFrame like `nodes`, for the targets of a bipartite graph."""
        self._check_has_targets()
        return self.get_node_table("targets").to_dask()

    @property
    def members(self) -> Any:
        """The ids of the members in `nodes`, as a list in rank order; with queries, a dictionary of such lists."""
        return self._read_members("nodes")

    @property
    def target_members(self) -> Any:
        """The ids of the community's members among the targets of a bipartite graph."""
        self._check_has_targets()
        return self._read_members("targets")

    @property
    def size(self) -> int:
        """The number of members, seeds included."""
        return int(self._get_single_query_value("size"))

    @property
    def conductance(self) -> float:
        """The weight of the edges that leave the community, divided by min(its volume, its complement's volume)."""
        return float(self._get_single_query_value("conductance"))

    @property
    def sweep(self) -> Any:
        """A pandas DataFrame of `size`, `cut`, `volume`, `conductance` and `normalized_cut` along each ranking.

        It has up to 512 logarithmically spaced sizes per query, and the chosen size.
        """
        table = self.tables["sweep"]
        return to_pandas(table.read_rows(0, len(table)))

    def describe(self) -> str:
        """Return a text summary: the score, the pass count, the size and conductance of queries, and the notes."""
        queries = self.summary["queries"]
        push_count = sum(query.get("solver") == "push" for query in queries)
        work = f"{self.passes} passes"
        if push_count:
            work = (
                "push solver" if push_count == len(queries) else f"push solver for {push_count:,} queries, and {work}"
            )
        lines = [f"local community by {self.summary['options']['score']}: {work}"]
        lines += [_format_query(query) for query in queries[:_MAX_DESCRIBED_QUERIES]]
        if len(queries) > _MAX_DESCRIBED_QUERIES:
            lines.append(f"and {len(queries) - _MAX_DESCRIBED_QUERIES:,} more queries")
        return "\n".join([*lines, *self.summary["notes"]])

    def write_files(self, directory: Location) -> None:
        tables = {name: table for name, table in self.tables.items() if not name.startswith(COMPLETE_TABLE_PREFIX)}
        WalkResult.write_files(replace(self, tables=tables), directory)

    def get_node_table(self, side: str) -> PartitionedTable:
        """Return the table `side`, with the unranked nodes if they are available."""
        return self.tables.get(COMPLETE_TABLE_PREFIX + side) or super().get_node_table(side)

    def _get_single_query_value(self, key: str) -> Any:
        """Return the summary value `key` of the only query. Raises `InputError` if there are several queries."""
        if len(queries := self.summary["queries"]) > 1:
            raise InputError(f"Each of the {len(queries):,} queries has its own {key}. Use queries[{key!r}].")
        return queries[0][key]

    def _read_members(self, table_name: str) -> Any:
        """Return the member ids in the table `table_name` in rank order, by query name if the queries are named."""
        table = self.tables[table_name]
        if len(table) <= _MAX_DIRECT_READ_ROWS:
            rows = _filter_members(table.read_rows(0, len(table))).sort_by("rank")
        else:
            rows = pa.concat_tables(table.map_partitions("find-members", _filter_members)).sort_by("rank")
        rows = restore_uuids(rows)
        query_names = [query["query"] for query in self.summary["queries"]]
        if query_names == [None]:
            return rows["node"].to_pylist()
        members: dict[Any, list[Any]] = {name: [] for name in query_names}
        for name, node in zip(rows["query"].to_pylist(), rows["node"].to_pylist(), strict=True):
            members[name].append(node)
        return members


def _format_query(query_summary: dict[str, Any]) -> str:
    """Return one line with the member count, seed count, conductance and size rule in the summary `query_summary`."""
    prefix = "" if query_summary["query"] is None else f"query {query_summary['query']!r}: "
    rule = "size given" if query_summary["rule"] == "size" else f"{query_summary['rule']} rule"
    return (
        f"{prefix}{query_summary['size']:,} member(s) from {query_summary['seeds']:,} seed(s), "
        f"conductance {query_summary['conductance']:.3g} ({rule})"
    )


def _filter_members(partition: pa.Table) -> pa.Table:
    return partition.filter(partition["member"])
