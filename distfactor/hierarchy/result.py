"""The result of `hvsp`, with the queries that need its tree and node tables but not the graph."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..graph.read_graph import as_graph
from ..options import check_integer
from ..results.best_features import join_feature_names, rank_features
from ..results.result import Result, SideName
from ..runtime.progress import enter_stage, iter_stage_parts
from ..storage.arrow import to_arrow, to_numpy
from ..storage.location import Location
from ..tables.partitioned_table import PartitionedTable, append_matrix, get_id_columns, make_column_names, to_pandas
from .queries import get_members, predict_communities
from .result_tables import TABLE_NAMES
from .top_nodes import select_top_nodes, to_score_matrix
from .tree import Tree, VertexList
from .tree.files import TreeDocument, read_tree, write_tree
from .tree.vertex import TOP_COLUMNS

_FEATURE_BATCH_SIZE = 64  # the number of communities that one `rank_features` call scores
_MIN_MEMBER_WEIGHT = 1e-9  # the weight of a member whose importance is NaN or lower than this value


class HVSPResult(Result):
    """A community tree, and each node's community and importance.

    `nodes` has each node's `community`, which is a path in `tree`; its `importance` there; and its importance after
    each level of splits, as `importance1`, `importance2`, ….

    Methods that take a `depth` or a number of `communities` use the cut of the tree that `Tree.cut` returns for them.
    For a bipartite graph, `side="targets"` selects the table `targets` instead of `nodes`.
    """

    method = "hvsp"

    @property
    def tree(self) -> Tree:
        """The tree of communities, with the statistics and top nodes of each vertex."""
        return self.documents["tree"].tree

    @property
    def targets(self) -> Any:
        """A Dask DataFrame like `nodes`, for the targets of a bipartite graph."""
        return self.get_node_table("targets").to_dask()

    @property
    def side_names(self) -> list[str]:
        """The names of the node tables: "nodes" and, for a bipartite graph, "targets"."""
        return [name for name in TABLE_NAMES if name in self.tables]

    def get_vertex_table(self, side: str) -> PartitionedTable:
        """Return the table of the tree `vertex` and the `degree` for the rows of the node table `side`."""
        self.get_node_table(side)  # checks that the side exists
        return self.tables[TABLE_NAMES[side]]

    def build_assignment_table(self, side: str) -> PartitionedTable:
        """Return a lazy table of each `node` of `side` and the index of its tree `vertex`."""
        return (
            self.get_node_table(side).select_columns(["node"]).append_columns(self.get_vertex_table(side), ["vertex"])
        )

    def replace_tree(self, tree: Tree) -> HVSPResult:
        """Return a copy with `tree`, which must have the same vertices."""
        return replace(self, documents={**self.documents, "tree": TreeDocument(tree)})

    def cut(self, *, depth: int | None = None, communities: int | None = None, side: SideName = "nodes") -> Any:
        """Return a Dask DataFrame of each node's `community` and `importance` in a coarser tree."""
        return self.build_cut_table(depth=depth, communities=communities, side=side).to_dask()

    def build_cut_table(
        self, *, depth: int | None = None, communities: int | None = None, side: SideName = "nodes"
    ) -> PartitionedTable:
        """Return a lazy `PartitionedTable` of each node's `community` and `importance` in a coarser tree."""
        tree = self.tree
        ancestors = self._find_cut_ancestors(tree.cut(depth=depth, communities=communities))
        levels = tree.get_column("level")[ancestors] * (ancestors >= 0)
        paths = tree.paths.take(to_arrow(np.where(ancestors >= 0, ancestors, np.arange(len(tree)))))
        # Small components that share a leaf keep their individual paths, unless `communities` is given.
        keeps_node_paths = (tree.get_column("components") > 0) & (communities is None)
        return self._build_score_table(int(levels.max()), side).map_rows(
            _map_rows_to_cut, paths, levels, keeps_node_paths
        )

    def communities(self, *, depth: int | None = None, communities: int | None = None) -> Any:
        """Return a DataFrame of each community's size, volume, conductance, label and top nodes."""
        indices = self.tree.cut(depth=depth, communities=communities).indices
        frame = Tree(self.tree.table.take(to_arrow(indices))).to_frame()
        top_columns = TOP_COLUMNS[: len(self.side_names)]
        for name in top_columns:
            frame[name] = [[node.get("name") or node["node"] for node in top_nodes] for top_nodes in frame[name]]
        columns = ["path", "level", "size", "volume", "conductance", "label", *top_columns]
        return frame[columns].rename(columns={"path": "community"})

    def top(
        self, count: int = 10, *, depth: int | None = None, communities: int | None = None, side: SideName = "nodes"
    ) -> Any:
        """Return a DataFrame of each community's `count` most important nodes. Ties are broken by degree, then id."""
        check_integer("count", count)
        tree = self.tree
        indices = tree.cut(depth=depth, communities=communities).indices
        levels = tree.get_column("level").copy()  # a read-only array would compile the kernels again
        max_level = int(levels[indices].max())
        counts = np.zeros(len(tree), np.int64)
        counts[indices] = np.minimum(tree.get_column("size")[indices], min(count, tree.root.size))
        top_nodes = select_top_nodes(
            self._build_score_table(max_level, side),
            make_column_names("importance", max_level),
            tree.parents,
            levels,
            counts,
        )
        vertices = to_numpy(top_nodes["vertex"])
        ranks = np.arange(1, len(top_nodes) + 1) - vertices.searchsorted(vertices)
        paths = tree.paths.take(top_nodes["vertex"])
        table = top_nodes.drop_columns("vertex").add_column(0, "rank", to_arrow(ranks))
        return to_pandas(table.add_column(0, "community", paths))

    def get_members(self, community: str | int, count: int | None = None, *, side: SideName = "nodes") -> Any:
        """Return a Dask DataFrame of the nodes of a community at any level, most important first.

        Args:
            community: A path in `tree`, or a `community_id` that a job assigned.
            count: Return only this many members.
            side: "targets" lists the members among the targets of a bipartite graph.
        """
        return get_members(self, community, count, side)

    def predict(
        self, edges: Any, *, depth: int | None = None, communities: int | None = None, side: SideName = "nodes"
    ) -> Any:
        """Return a Dask DataFrame of the `community` of new nodes, from their edges to the nodes of the tree.

        Args:
            edges: Edges that are matched by id, a `Graph`, or a matrix whose columns are in the order of `nodes`.
            depth: Cut the tree at this depth.
            communities: Cut the tree into this many communities.
            side: With "targets", the new nodes are the targets of a bipartite graph.
        """
        return predict_communities(self, edges, self.tree.cut(depth=depth, communities=communities), side)

    def best_features(
        self, features: Any, count: int = 10, *, depth: int | None = None, communities: int | None = None
    ) -> Any:
        """Return a DataFrame of each community's top-ranked features by importance-weighted contrast with other nodes.

        Args:
            features: Edges from nodes to features, or a matrix with rows in the order of `nodes`. Values must be
                non-negative.
            count: The number of features for each community.
            depth: Cut the tree at this depth.
            communities: Cut the tree into this many communities.
        """
        return self._rank_features(features, count, self.tree.cut(depth=depth, communities=communities))

    def labelled(self, features: Any, count: int = 3) -> HVSPResult:
        """Return a copy in which each non-root vertex's `label` lists its `count` highest-scoring `features`."""
        enter_stage("label")
        frame = self._rank_features(features, count, self.tree.vertices[1:] or self.tree.vertices)
        labels = join_feature_names(frame, "community")
        column = pa.array(map(labels.get, self.tree.paths.to_pylist()), pa.large_string())
        return self.replace_tree(self.tree.replace_column("label", column))

    def linkage(self) -> Array:
        """Return SciPy's linkage matrix over `tree.leaves`."""
        return self.tree.linkage()

    def newick(self) -> str:
        """Return the tree in Newick format."""
        return self.tree.newick()

    def describe(self) -> str:
        """Return a summary line, followed by the tree as text."""
        summary = self.summary
        noun = "community" if summary["communities"] == 1 else "communities"
        heading = f"hvsp: {summary['communities']:,} {noun}, depth {summary['depth']}"
        if "modularity" in summary:  # format version 1 results may lack it
            heading += f", modularity {summary['modularity']:.3f}, code length {summary['code_length']:.2f} bits"
        if summary["unplaced"]:
            heading += f", {summary['unplaced']:,} nodes in no leaf"
        if summary["symmetrized"]:
            heading += ", symmetrised"
        return f"{heading}\n{self.tree.render()}"

    @classmethod
    def read_document(cls, name: str, directory: Location, tables: dict[str, PartitionedTable]) -> Any:
        """Read the tree from `directory`."""
        return TreeDocument(read_tree(directory, [tables[side] for side in TABLE_NAMES if side in tables]))

    def write_document(self, name: str, directory: Location) -> None:
        """Write the tree to `directory`."""
        write_tree(self.tree, directory)

    def _find_cut_ancestors(self, cut_vertices: VertexList) -> Array:
        """Return the index of each vertex's ancestor in `cut_vertices`, which may be the vertex itself, or else −1."""
        ancestors = np.full(len(self.tree), -1)
        ancestors[cut_vertices.indices] = cut_vertices.indices
        return self.tree.topology.accumulate_from_root(ancestors, np.maximum)

    def _build_score_table(self, max_level: int, side: str = "nodes") -> PartitionedTable:
        """Return a table of each node's ids, `community`, scores up to `max_level`, `vertex` and `degree`."""
        nodes = self.get_node_table(side)
        columns = [*get_id_columns(nodes), "community", *make_column_names("importance", max_level)]
        read_rows = functools.partial(_read_nodes_with_vertices, nodes, columns, self.get_vertex_table(side))
        return PartitionedTable(read_rows, nodes.lengths, nodes.directories)

    def _rank_features(self, features: Any, count: int, vertices: VertexList) -> Any:
        """Return a DataFrame of the `count` highest-scoring `features` of each of `vertices`."""
        import pandas as pd

        check_integer("count", count)
        feature_graph = as_graph(features, default_kind="bipartite")
        frames = []
        for start in iter_stage_parts(range(0, len(vertices), _FEATURE_BATCH_SIZE)):
            batch = vertices[start : start + _FEATURE_BATCH_SIZE]
            levels = [vertex.level for vertex in batch]
            subtrees = list(zip(*self.tree.get_subtree_bounds(batch.indices), levels, strict=True))
            loadings = self._build_score_table(max(levels)).map_rows(_compute_loadings, subtrees)
            frame = rank_features(loadings, make_column_names("loading", len(batch)), feature_graph, count)
            frame.insert(0, "community", [batch[factor - 1].path for factor in frame.pop("factor")])
            frames.append(frame)
        return pd.concat(frames, ignore_index=True)


def _read_nodes_with_vertices(
    nodes: PartitionedTable, columns: list[str], node_vertices: PartitionedTable, start: int, stop: int, _: Any
) -> pa.Table:
    """Read rows `start` to `stop` of the `columns` of `nodes`, followed by all columns of `node_vertices`."""
    node_rows = nodes.read_rows(start, stop, columns)
    vertex_rows = node_vertices.read_rows(start, stop)
    return pa.Table.from_arrays([*node_rows.columns, *vertex_rows.columns], [*columns, *vertex_rows.column_names])


def _map_rows_to_cut(rows: pa.Table, paths: pa.Array, levels: Array, keeps_node_paths: Array) -> pa.Table:
    """Return the ids, `community` and `importance` of `rows`, given each vertex's path and level in a cut."""
    import pyarrow.compute as pc

    vertices = to_numpy(rows["vertex"])
    cut_paths = paths.take(rows["vertex"])
    community = pc.if_else(to_arrow(keeps_node_paths[vertices]), rows["community"], cut_paths)
    scores = to_score_matrix(rows, make_column_names("importance", int(levels.max())))
    row_levels = levels[vertices]
    scored_rows = np.flatnonzero(row_levels)
    importance = np.full(len(rows), np.nan)
    importance[scored_rows] = scores[scored_rows, row_levels[scored_rows] - 1]
    table = rows.select(get_id_columns(rows)).append_column("community", community)
    return table.append_column("importance", to_arrow(importance, ~np.isnan(importance)))


def _compute_loadings(rows: pa.Table, subtrees: list[tuple[int, int, int]]) -> pa.Table:
    """Return `node` and a column of member weights for each (first vertex, end vertex, level) in `subtrees`.

    A member's weight is its importance at that level, or 1 at level 0. Other rows get 0.
    """
    vertices = to_numpy(rows["vertex"])
    loadings = np.zeros((len(rows), len(subtrees)), order="F")
    for index, (first_vertex, end_vertex, level) in enumerate(subtrees):
        weights = to_score_matrix(rows, [f"importance{level}"])[:, 0] if level else 1.0
        is_member = (first_vertex <= vertices) & (vertices < end_vertex)
        loadings[:, index] = np.fmax(weights, _MIN_MEMBER_WEIGHT) * is_member
    return append_matrix(rows.select(["node"]), make_column_names("loading", len(subtrees)), loadings)
