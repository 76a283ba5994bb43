"""Cuts of a community tree, which limit the number of communities in a plot or a view."""

from ..hierarchy.tree import Tree, Vertex


def cut_tree(tree: Tree, max_communities: int) -> list[Vertex]:
    """Return the vertices of the cut of `tree` into `max_communities`, or its leaves if it has fewer."""
    return list(tree.cut(communities=min(max_communities, len(tree.leaves))))


def get_ancestor_paths(vertices: list[Vertex]) -> set[str]:
    """Return the paths of all proper ancestors of `vertices`."""
    return {vertex.path[:length] for vertex in vertices for length in range(1, len(vertex.path))}
