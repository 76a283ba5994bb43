"""The views of the results of `svd` and `vsp`."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...factors.queries import build_member_table
from ...results.indexes.block_table import split_row_groups
from ...results.indexes.top_lists import open_top_lists
from ...storage.arrow import to_arrow, to_numpy
from ...tables.partitioned_table import PartitionedTable, get_id_columns
from ...tables.sorted_selection import SortedSelection
from ..links import LinkIndex
from ..model import NODE_COLUMN, Column, Community, Listing, Record, build_static_listing, format_top_nodes, to_records
from ..tasks import PendingError
from .base import FEATURE_COUNT, LINKED_COMMUNITY_COUNT, MAX_PART_COUNT, ResultView, ViewContext

_LOADING_COLUMN = Column("loading", "Loading", "bar")
_MAX_SIMILAR_COUNT = 100


class SpectralView(ResultView):
    """A community is a pair of singular vectors, and its key is their number."""

    noun = "Component"
    plural_noun = "Components"
    part_columns: tuple[Column, ...] = (Column("Singular value", "Singular value", "bar"),)
    member_title = "Largest loadings"

    def __init__(self, result: Any, context: ViewContext) -> None:
        super().__init__(result, context)
        for side in self.table_sides:
            self.declare_index("members", side, "Ranking the nodes", functools.partial(self._read_labels, side))
        for side in self.table_sides:
            self.declare_index(
                "vectors", side, "Indexing the loadings", functools.partial(self._build_vector_index, side)
            )

    def get_statistics(self) -> dict[str, Any]:
        return super().get_statistics() | {self.plural_noun: self.result.rank}

    def split_community(self, community: Community, count: int | None) -> list[Community]:
        return [] if community.key else [self.decode_label(number) for number in range(1, self.result.rank + 1)]

    def require_labels(self) -> None:
        self.require_index("members")

    def get_history_id(self, community: Community) -> int | None:
        return int(community.key) if community.key else None

    def build_community_listings(self, community: Community) -> list[Listing]:
        if not community.key:
            return []
        return [
            self.build_ranking_listing(
                side,
                self.member_title,
                [_LOADING_COLUMN],
                functools.partial(self.build_member_table, int(community.key), side),
                description="By the magnitude of their loading.",
            )
            for side in self.table_sides
        ]

    def build_node_listings(self, node: Any, side: str) -> list[Listing]:
        listings = []
        for table_side, suffix in self.iter_node_tables(side):
            for row in self.read_node_rows(node, table_side):
                loadings = [row[name] for name in self.result.get_loading_columns(table_side == "nodes")]
                records = [
                    {"community": self.decode_label(index + 1), "loading": loadings[index]}
                    for index in np.argsort(-np.abs(loadings), kind="stable").tolist()
                ]
                columns = [Column("community", self.noun, "community"), _LOADING_COLUMN]
                description = "The largest in magnitude first."
                if "factor" in row:
                    description = f"It is labelled with {f'factor {row["factor"]}' if row['factor'] else 'no factor'}."
                loading_listing = build_static_listing(
                    f"loadings-{table_side}",
                    f"Loadings{suffix}",
                    columns,
                    records,
                    description=description,
                    page_size=10,
                )
                similar_listing = Listing(
                    f"similar-{table_side}",
                    f"Similar nodes{suffix}",
                    [NODE_COLUMN, Column("similarity", "Similarity", "bar")],
                    functools.partial(self._find_similar, node, table_side),
                    "By the cosine of their loadings.",
                    side=side,
                    page_size=10,
                    max_count=_MAX_SIMILAR_COUNT,
                )
                listings += [loading_listing, similar_listing]
        return listings

    def decode_label(self, label: int) -> Community:
        top_nodes = other_top_nodes = ""
        with suppress(PendingError):
            top_nodes, other_top_nodes = self.require_index("members")[label - 1]
        statistics = {"Singular value": self.result.summary["singular_values"][label - 1]}
        return Community(str(label), f"{self.noun} {label}", top_nodes, None, statistics, label - 1, other_top_nodes)

    def build_member_table(self, number: int, side: str, count: int | None) -> PartitionedTable:
        """Return the first `count` nodes of the community `number` in the table `side`, or all of them."""
        table = self.result.get_node_table(side)
        columns = dict(enumerate(self.result.get_loading_columns(side == "nodes"), 1))
        if count is None:
            select_rows = functools.partial(_select_loadings, table, columns[number])
            return SortedSelection(split_row_groups(table), select_rows, ("magnitude",)).build_table(len(table))
        selector = functools.partial(_iter_loadings, table, columns)
        lists = open_top_lists(
            self.result.indexes, f"{side}-top", table.row_group_ranges, lambda: selector, ("magnitude",)
        )
        return PartitionedTable.from_arrow(lists.read_list(number, count))

    def _read_labels(self, side: str) -> list[tuple[str, str]]:
        """Return `format_top_nodes` of the first nodes of each community in the table `side`."""
        tables = [self.build_member_table(number, side, 10) for number in range(1, self.result.rank + 1)]
        return [format_top_nodes(to_records(table.read_rows(0, len(table)))) for table in tables]

    def _build_vector_index(self, side: str) -> None:
        """Build the index of `find_similar`, and load its kernels."""
        index = self.result.get_vector_index(side == "nodes", is_cosine=True)
        no_rows = np.empty(0, np.int64)
        replace(index, files=index.files[:1]).search(np.ones((1, self.result.rank)), 1, no_rows, no_rows)

    def _find_similar(self, node: Any, side: str, count: int | None) -> list[Record]:
        self.require_index("vectors", side)

        def search() -> list[Record]:
            return to_records(self.result.find_similar([node], count or _MAX_SIMILAR_COUNT, side=side))

        if count is None:  # a download can wait
            return search()
        # An exact search of a large result takes longer than the rest of the page, which need not wait for it.
        return self.context.solver_tasks.get_result((self._token, node, side, count), "Finding similar nodes", search)


class FactorView(SpectralView):
    """A community is a factor of `vsp`, whose members are the nodes with its label."""

    noun = "Factor"
    plural_noun = "Factors"
    has_maps = True
    part_columns = ()
    member_title = "Members"

    def __init__(self, result: Any, context: ViewContext) -> None:
        super().__init__(result, context)
        if context.graph:
            self.declare_index("links", "nodes", "Summing the edges between factors", self._build_link_index)

    def get_statistics(self) -> dict[str, Any]:
        return super().get_statistics() | {"Unlabelled nodes": self.result.summary["unlabelled"]}

    def read_links(self, community: Community) -> tuple[list[Community], Array]:
        index = self.require_index("links")
        if community.key:
            factors = [
                int(community.key),
                *index.find_linked_labels(int(community.key))[:LINKED_COMMUNITY_COUNT].tolist(),
            ]
        else:
            sizes = np.array(self.result.summary["factor_sizes"])
            factors = sorted((np.argsort(-sizes, kind="stable")[:MAX_PART_COUNT] + 1).tolist())
        return list(map(self.decode_label, factors)), index.sum_weights([(factor, factor + 1) for factor in factors])

    def build_community_listings(self, community: Community) -> list[Listing]:
        if not community.key:
            return []

        def rank_features(features: Any) -> list[Record]:
            return [record for record in self._rank_all_features(features) if record["factor"] == int(community.key)]

        return super().build_community_listings(community) + self.build_feature_listings(community.key, rank_features)

    def build_label_table(self, side: str) -> PartitionedTable:
        return self.result.get_node_table(side).select_columns(["node", "factor"])

    def decode_label(self, label: int) -> Community:
        size = self.result.summary["factor_sizes"][label - 1]
        effective_sizes = self.result.get_effective_sizes().get("nodes")
        statistics = {"Nodes": size, "Effective size": effective_sizes and round(effective_sizes[label - 1])}
        community = replace(super().decode_label(label), size=size, statistics=statistics)
        if features := self.result.factor_labels[label - 1]:
            top_nodes = ", ".join(filter(None, [community.label, community.other_top_nodes]))
            return replace(community, label=features, other_top_nodes=top_nodes)
        return community

    def build_member_table(self, number: int, side: str, count: int | None) -> PartitionedTable:
        return build_member_table(self.result, number, count, side == "nodes")

    @functools.cached_property
    def _rank_all_features(self) -> Any:
        """A function that ranks the features of all factors, which share one pass, on its first call."""
        return functools.cache(lambda features: to_records(self.result.best_features(features, FEATURE_COUNT)))

    def _build_link_index(self) -> LinkIndex:
        assert self.context.graph
        tables = tuple(map(self.build_label_table, self.node_sides))
        labels = tables if self.is_bipartite else tables[0]
        return LinkIndex.open(self.result.indexes, "links", self.context.graph, lambda: labels)


def _select_loadings(table: PartitionedTable, column: str, start: int, stop: int) -> pa.Table:
    """Return the rows of `_iter_loadings` for `column`."""
    return next(_iter_loadings(table, {0: column}, start, stop))[1]


def _iter_loadings(
    table: PartitionedTable, columns: dict[int, str], start: int, stop: int
) -> Iterator[tuple[int, pa.Table]]:
    """Yield each number in `columns`, with the ids, `loading` and `magnitude` of the rows from `start` to `stop`."""
    rows = table.read_rows(start, stop, [*get_id_columns(table), *columns.values()])
    for number, column in columns.items():
        loadings = rows.select(get_id_columns(rows)).append_column("loading", rows[column])
        yield number, loadings.append_column("magnitude", to_arrow(np.abs(to_numpy(rows[column]))))
