"""A tree as indented text, and in Newick format."""

from typing import TYPE_CHECKING

import numpy as np

from ..._typing import Array
from .vertex import Vertex, VertexList

if TYPE_CHECKING:
    from .tree import Tree


def format_newick(tree: Tree) -> str:
    """Return `tree` in Newick format."""
    subtree_texts: list[str] = []  # a stack, whose top is the first child of the next internal vertex
    columns = (tree.paths.to_pylist(), tree.table["label"].to_pylist(), tree.is_leaf.tolist())
    for path, label, is_leaf in zip(*map(reversed, columns), strict=True):
        name = "'" + f"{path} {label}".replace("'", "''") + "'" if label else path
        subtree_texts.append(name if is_leaf else f"({subtree_texts.pop()},{subtree_texts.pop()}){name}")
    return subtree_texts[0] + ";"


def format_outline(tree: Tree, is_expanded: Array, top_count: int) -> str:
    """Return a line for the root and for the children of each vertex that `is_expanded` marks."""
    indices = np.flatnonzero(np.append(is_expanded, True)[tree.parents])
    return "\n".join(
        _format_vertex(vertex)
        + ("" if is_expanded[index] else _format_leaf_details(vertex, int(tree.leaf_counts[index]), top_count))
        for index, vertex in zip(indices, VertexList(tree, indices), strict=True)
    )


def _format_vertex(vertex: Vertex) -> str:
    """Format the indented path and the node counts of `vertex` for `Tree.render`."""
    indent = "".join("│ " if digit == "0" else "  " for digit in vertex.path[1:-1])
    connector = {"r": "", "0": "├─", "1": "└─"}[vertex.path[-1]]
    text = f"{indent}{connector}{vertex.path}  {vertex.size:,} {'node' if vertex.size == 1 else 'nodes'}"
    if vertex.unplaced:
        text += f", {vertex.unplaced:,} unplaced"
    if vertex.components:
        text += f", {vertex.components:,} small components"
    return text


def _format_leaf_details(vertex: Vertex, leaf_count: int, top_count: int) -> str:
    """Format the conductance, `leaf_count`, and label or `top_count` top nodes of a leaf of the rendered cut."""
    text = ""
    if vertex.conductance is not None:
        text += f", conductance {vertex.conductance:.2f}"
    if not vertex.is_leaf:
        text += f", {leaf_count:,} leaves below"
    description = vertex.label or ", ".join(str(node.get("name") or node["node"]) for node in vertex.top[:top_count])
    return f"{text}: {escape_unprintable(description)}" if description else text


def escape_unprintable(text: str) -> str:
    """Escape the unprintable characters in `text`, so that node names cannot inject terminal control sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
