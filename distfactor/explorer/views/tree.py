"""The view of a result of `hvsp`."""

import functools
import heapq
from dataclasses import replace
from typing import Any

import numpy as np

from ..._typing import Array
from ...errors import InputError
from ...hierarchy.queries import build_member_table, rank_community_features
from ...hierarchy.tree import Vertex
from ...tables.partitioned_table import PartitionedTable
from ..links import LinkIndex
from ..model import Column, Community, Listing, Record, build_static_listing, format_top_nodes, to_records
from .base import FEATURE_COUNT, LINKED_COMMUNITY_COUNT, MAX_PART_COUNT, ResultView, ViewContext

_COARSE_PART_COUNT = 1024  # the maps of large communities read a contraction of this size, not that of the leaves
_MEMBER_COLUMNS = [Column("importance", "Importance", "bar"), Column("degree", "Degree", is_secondary=True)]


class TreeView(ResultView):
    """A community is a vertex of the tree, and its key is its path."""

    root_key = "r"
    has_maps = True
    part_columns = (Column("Conductance", "Conductance", is_secondary=True),)

    def __init__(self, result: Any, context: ViewContext) -> None:
        super().__init__(result, context)
        self._tree = result.tree
        for side in self.table_sides:
            build_index = functools.partial(build_member_table, result, "r", 1, side)
            self.declare_index("members", side, "Ranking the members", build_index)
        if context.graph:
            self.declare_index("links", "nodes", "Summing the edges between communities", self._build_link_indexes)

    def get_statistics(self) -> dict[str, Any]:
        summary = self.result.summary
        statistics = {"Communities": summary["communities"], "Levels": summary["depth"]}
        return super().get_statistics() | statistics | {"Modularity": summary.get("modularity")}

    def get_community(self, key: str) -> Community:
        if key not in self._tree:
            raise InputError(f"The tree has no community {key!r}. A path is r, followed by the digits 0 and 1.")
        return self.decode_label(self._tree.get_index(key))

    def split_community(self, community: Community, count: int | None) -> list[Community]:
        indices = self._split_vertex(self._tree.get_index(community.key), count or MAX_PART_COUNT)
        return self._describe_parts(indices) if len(indices) > 1 else []

    def list_ancestors(self, community: Community) -> list[Community]:
        index = self._tree.get_index(community.key)
        ancestors = [0]
        while ancestors[-1] != index:
            starts, stops = self._tree.get_subtree_bounds(np.array(self._split_vertex(ancestors[-1])))
            if not len(parts := starts[(starts < index) & (index < stops)]):
                break
            ancestors.append(parts.item())
        return list(map(self.decode_label, ancestors[1:]))

    def read_links(self, community: Community) -> tuple[list[Community], Array]:
        links, coarse_links, coarse_bounds = self.require_index("links")
        indices = self._split_vertex(self._tree.get_index(community.key))
        if len(indices) == 1:
            linked_indices = links.find_linked_labels(indices[0])
            indices += linked_indices[self._tree.is_leaf[linked_indices]][:LINKED_COMMUNITY_COUNT].tolist()
        label_ranges = np.column_stack(self._tree.get_subtree_bounds(np.array(indices)))
        is_coarse = np.isin(label_ranges, coarse_bounds).all()
        return self._describe_parts(indices), (coarse_links if is_coarse else links).sum_weights(label_ranges.tolist())

    def get_history_id(self, community: Community) -> int | None:
        return self._tree[community.key].community_id

    def build_community_listings(self, community: Community) -> list[Listing]:
        index = self._tree.get_index(community.key)
        vertex = self._tree[community.key]
        listings = [
            self.build_ranking_listing(
                side,
                "Top nodes" if community.key == self.root_key else "Members",
                [*_MEMBER_COLUMNS[not vertex.level :], *([] if vertex.is_leaf else self.community_columns)],
                functools.partial(build_member_table, self.result, vertex.path, side=side),
                description="The most important first." if vertex.level else "By descending degree.",
                page_size=10 if community.key == self.root_key else 20,
                annotate_records=self._annotate_leaves,
            )
            for side in self.table_sides
        ]
        if community.key == self.root_key:
            return listings
        return listings + self.build_feature_listings(
            vertex.path,
            lambda features: to_records(rank_community_features(self.result, features, FEATURE_COUNT, index)),
        )

    def build_node_listings(self, node: Any, side: str) -> list[Listing]:
        listings = []
        for table_side, suffix in self.iter_node_tables(side):
            for row in self.read_node_rows(node, table_side):
                path = self._tree.paths[self._tree.find_deepest_prefix(row["community"])].as_py()
                ancestors = [self._tree[path[:length]] for length in range(min(2, len(path)), len(path) + 1)]
                records = [
                    {
                        "level": level,
                        "community": _describe_vertex(vertex),
                        "nodes": vertex.size,
                        "importance": row.get(f"importance{level}"),
                    }
                    for level, vertex in {vertex.level: vertex for vertex in ancestors}.items()
                ]
                columns = [
                    Column("level", "Level"),
                    *self.community_columns,
                    Column("nodes", "Nodes"),
                    Column("importance", "Importance", "bar", is_secondary=True),
                ]
                title = f"Community at each level{suffix}"
                listings.append(build_static_listing(f"levels-{table_side}", title, columns, records, page_size=32))
                members = self.build_community_listings(records[-1]["community"])[self.table_sides.index(table_side)]
                title = f"Top nodes of its community{suffix}"
                listings.append(replace(members, title=title, columns=members.columns[:2], page_size=10))
        return listings

    def build_label_table(self, side: str) -> PartitionedTable:
        return self.result.build_assignment_table(side)

    def decode_label(self, label: int) -> Community:
        return _describe_vertex(self._tree.get_vertices([label])[0])

    def _annotate_leaves(self, records: list[Record]) -> None:
        """Replace the path in each of `records` by its community."""
        for record in records:
            record["community"] = self.decode_label(self._tree.find_deepest_prefix(record["community"]))

    def _describe_parts(self, indices: list[int]) -> list[Community]:
        """Return the vertices at `indices` as communities, with a colour for each."""
        vertices = self._tree.get_vertices(indices)
        return [replace(_describe_vertex(vertex), color_index=order) for order, vertex in enumerate(vertices)]

    def _split_vertex(self, index: int, count: int = MAX_PART_COUNT) -> list[int]:
        """Return up to `count` descendants that cover the vertex `index`, in order. The largest is split first."""
        is_leaf, sizes = self._tree.is_leaf, self._tree.get_column("size")
        heap = [(is_leaf[index], -sizes[index], index)]
        while len(heap) < count and not heap[0][0]:
            for child in self._tree.topology.children[heapq.heappop(heap)[-1]].tolist():
                heapq.heappush(heap, (is_leaf[child], -sizes[child], child))
        return sorted(part for *_, part in heap)

    def _build_link_indexes(self) -> tuple[LinkIndex, LinkIndex, Array]:
        """Return the contraction by vertex, a coarser one, and the bounds of the vertices of each coarse label."""
        graph = self.context.graph
        assert graph
        tables = tuple(map(self.build_label_table, self.node_sides))
        index = LinkIndex.open(self.result.indexes, "links", graph, lambda: tables if self.is_bipartite else tables[0])
        if len(self._tree) < 2 * _COARSE_PART_COUNT:
            return index, index, np.empty(0)
        is_bound = np.zeros(len(self._tree), np.int64)
        is_bound[self._split_vertex(0, _COARSE_PART_COUNT)] = 1
        # The ancestors of the parts keep their labels, since they may have unplaced nodes.
        bounds = np.append(np.flatnonzero(self._tree.topology.aggregate_subtrees(is_bound)), len(self._tree))
        return index, index.open_coarse_index(self.result.indexes, bounds), bounds


def _describe_vertex(vertex: Vertex) -> Community:
    """Return `vertex` as a community, labelled by its best features or else by its top nodes."""
    label, other_top_nodes = format_top_nodes(vertex.top or vertex.top_targets or [], vertex.label)
    statistics = {
        "Nodes": vertex.size,
        "Level": vertex.level,
        "Conductance": vertex.conductance,
        "Volume": vertex.volume,
        "Cut": vertex.cut,
        "Unplaced nodes": vertex.unplaced or None,
        "Small components": vertex.components,
    }
    name = vertex.path if vertex.community_id is None else f"#{vertex.community_id}"
    return Community(vertex.path, name, label, vertex.size, statistics, None, other_top_nodes)
