"""The views of a community tree and of a subtree, as collapsible lists. Only the vertices shown become objects."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from ...hierarchy.tree import Tree, Vertex
from .. import plot
from ..labels import format_top_nodes
from .content import MAX_NAME_LENGTH, ChipList, Label, TreeItem, View, ViewLimits, ViewTable, build_chips

_EXPANDED_COMMUNITY_COUNT = 16  # the number of communities that are initially visible
_TOP_NODE_COUNT = 5  # the number of top nodes shown for each community
_MAX_DEPTH = 100  # the maximum number of tree levels, less than the nesting depth at which browsers flatten elements


def build_tree_view(tree: Tree, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of `tree`, cut to at most `limits.max_communities`. `graph` is unused."""
    view = View(
        "Tree of communities",
        {"nodes": tree.root.size, "leaves": len(tree.leaves), "depth": tree.depth},
        tree=_build_tree_items(tree, 0, limits.max_communities),
        plots=[partial(plot.dendrogram, tree)],
    )
    if limits.largest_community_count and len(tree.leaves) > _EXPANDED_COMMUNITY_COUNT:
        view.tables.append(_build_largest_leaves_table(tree, limits.largest_community_count))
    return view


def build_vertex_view(vertex: Vertex, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of `vertex` and of its subtree. A copy of a vertex has no tree, and is shown alone."""
    statistics = {"nodes": vertex.size, "level": vertex.level, "conductance": vertex.conductance}
    details = {"Label": vertex.label} if vertex.label else {}  # an expanded row hides its label
    view = View(f"Community {vertex.path}", statistics, details, tree=_build_item(vertex, vertex.size))
    if (table := getattr(vertex, "tree_table", None)) is not None:
        tree = Tree(table)
        index = tree.get_index(vertex.path)
        view.statistics["leaves"] = None if vertex.is_leaf else int(tree.leaf_counts[index])
        view.tree = _build_tree_items(tree, index, limits.max_communities)
    return view


def _build_tree_items(tree: Tree, root_index: int, max_communities: int) -> TreeItem:
    """Return the item of the subtree at `root_index`, cut to `max_communities`, with the main ones expanded."""
    expansions = itertools.islice(tree.iter_expansions(root_index), max_communities - 1)
    expansion_ranks = {index: rank for rank, index in enumerate(expansions, 1)}
    indices = [root_index, *tree.topology.children[list(expansion_ranks)].ravel().tolist()]
    vertices = dict(zip(indices, tree.get_vertices(indices), strict=True))

    def build_subtree(index: int, depth: int) -> TreeItem:
        """Return the item of the vertex at `index`, with the items of its descendants down to the cut."""
        item = _build_item(vertices[index], vertices[root_index].size)
        item.leaf_count = int(tree.leaf_counts[index])
        if index in expansion_ranks and depth < _MAX_DEPTH:
            item.children = [build_subtree(child, depth + 1) for child in tree.topology.children[index].tolist()]
            item.is_expanded = expansion_ranks[index] < _EXPANDED_COMMUNITY_COUNT
        return item

    return build_subtree(root_index, 0)


def _build_item(vertex: Vertex, root_size: int) -> TreeItem:
    """Return the item of `vertex` without children, in a tree of `root_size` nodes."""
    return TreeItem(
        path=vertex.path,
        node_fraction=vertex.size / root_size,
        description=_describe_vertex(vertex),
        label=Label(vertex.label or ""),
        top_nodes=_build_top_chips(vertex.top),
        top_targets=_build_top_chips(vertex.top_targets or []),
    )


def _build_top_chips(top_nodes: list[dict[str, Any]]) -> ChipList:
    return build_chips(format_top_nodes(top_nodes[:_TOP_NODE_COUNT], MAX_NAME_LENGTH))


def _describe_vertex(vertex: Vertex) -> str:
    """Return one line with the id, size and conductance of `vertex`."""
    fields = []
    if vertex.community_id is not None:
        fields.append(f"id {vertex.community_id}")
    fields.append("1 node" if vertex.size == 1 else f"{vertex.size:,} nodes")
    if vertex.conductance is not None:
        fields.append(f"conductance {vertex.conductance:.2f}")
    if vertex.unplaced:
        fields.append(f"{vertex.unplaced:,} unplaced")
    if vertex.components:
        fields.append(f"{vertex.components:,} small components")
    return ", ".join(fields)


def _build_largest_leaves_table(tree: Tree, count: int) -> ViewTable:
    """Build the table of the `count` largest leaves of `tree`, other than that of the small components."""
    leaf_indices = np.flatnonzero(tree.is_leaf & (tree.get_column("components") == 0))
    largest_indices = leaf_indices[np.argsort(-tree.get_column("size")[leaf_indices], kind="stable")[:count]]
    records = [
        {
            "community": leaf.path,
            "id": None if leaf.community_id is None else str(leaf.community_id),
            "nodes": leaf.size,
            "conductance": None if leaf.conductance is None else f"{leaf.conductance:.2f}",
            "label": leaf.label and Label(leaf.label),
            "top nodes": _build_top_chips(leaf.top),
            "top targets": _build_top_chips(leaf.top_targets) if leaf.top_targets else None,
        }
        for leaf in tree.get_vertices(largest_indices.tolist())
    ]
    return ViewTable.from_records("Largest communities", records)
