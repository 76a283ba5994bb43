"""Binary trees as parent arrays, in which every vertex has a higher index than its parent.

In this package a *vertex* is an element of the community tree, and a *node* is an element of the graph.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..kernels.jit import jit_inline
from ..storage.arrow import from_string_buffers

# The kinds of internal vertex. The kind of a leaf is the reason why it was not split.
SPLIT = "split"
TIED_SPLIT = "tied split"  # a split into two sides of equal size
COMPONENTS = "components"


@dataclass
class MutableTree:
    """A tree, or a forest, under construction. A vertex's kind is empty until it has been processed."""

    parents: list[int] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    processed_entry_count: int = 0  # the number of matrix entries, summed over all sparse products

    @classmethod
    def from_root_count(cls, root_count: int) -> MutableTree:
        """Return a forest of `root_count` unprocessed roots."""
        return cls([-1] * root_count, [""] * root_count)

    def add_children(self, vertex: int, kind: str) -> tuple[int, int]:
        """Make `vertex` an internal vertex of `kind`, and return the indices of its two new children."""
        self.kinds[vertex] = kind
        self.parents += [vertex, vertex]
        self.kinds += ["", ""]
        return len(self.parents) - 2, len(self.parents) - 1

    def add_component_subtree(self, root: int, sizes: Array) -> Array:
        """Add a size-balanced subtree below `root` with a leaf for each component, and return the leaves' indices.

        `sizes` has the components' node counts in descending order.
        """
        offsets = np.append(0, np.cumsum(sizes))
        leaves = np.empty(len(sizes), np.int32)
        stack = [(root, 0, len(sizes))]
        while stack:
            vertex, start, stop = stack.pop()
            if stop - start == 1:
                leaves[start] = vertex
                continue
            middle = min(int(offsets.searchsorted((offsets[start] + offsets[stop] + 1) // 2)), stop - 1)
            smaller_child, larger_child = self.add_children(vertex, COMPONENTS)
            stack += [(larger_child, start, middle), (smaller_child, middle, stop)]
        return leaves

    def attach_subtrees(self, roots: Sequence[int], forest: MutableTree) -> Array:
        """Attach the trees of `forest` at this tree's vertices `roots`, and return the forest's new vertex indices."""
        root_count = len(roots)
        descendant_indices = len(self.parents) + np.arange(len(forest.parents) - root_count)
        new_indices = np.append(roots, descendant_indices).astype(np.int32)
        for root, kind in zip(roots, forest.kinds, strict=False):
            self.kinds[root] = kind
        self.parents += new_indices[forest.parents[root_count:]].tolist()
        self.kinds += forest.kinds[root_count:]
        self.processed_entry_count += forest.processed_entry_count
        return new_indices


@dataclass(frozen=True, eq=False)
class TreeTopology:
    """An immutable tree with its vertices in preorder, which is also the order of their paths."""

    parents: Array  # −1 for the root
    kinds: list[str]

    @classmethod
    def from_mutable_tree(cls, tree: MutableTree) -> tuple[TreeTopology, Array]:
        """Sort `tree` into preorder, and return its topology and the new index of each vertex."""
        topology = cls(np.array(tree.parents, np.int32), tree.kinds)
        return topology.rearrange_children(topology.children)

    def __len__(self) -> int:
        return len(self.parents)

    @functools.cached_property
    def children(self) -> Array:
        """The indices of each vertex's two children, or −1 for a leaf."""
        children = np.full((len(self), 2), -1, np.int32)
        siblings = np.argsort(self.parents, kind="stable")[1:].reshape(-1, 2)
        children[self.parents[siblings[:, 0]]] = siblings
        return children

    @property
    def is_leaf(self) -> Array:
        """A mask of the vertices without children."""
        return self.children[:, 0] < 0

    @functools.cached_property
    def is_split(self) -> Array:
        """A mask of the vertices whose children come from a spectral split."""
        return np.array([kind in (SPLIT, TIED_SPLIT) for kind in self.kinds])

    @property
    def is_split_child(self) -> Array:
        """A mask of the vertices that are one side of a spectral split."""
        return self.is_split[self.parents] & (self.parents >= 0)

    @functools.cached_property
    def levels(self) -> Array:
        """The number of spectral splits above each vertex."""
        return self.accumulate_from_root(self.is_split_child.astype(np.int32))

    def build_paths(self) -> pa.Array:
        """Return the path of each vertex: "r", then "0" for each first child and "1" for each second child."""
        characters = np.zeros((len(self), len(self._vertices_by_depth) + 1), np.uint8)
        characters[0, 0] = ord("r")
        for depth, vertices in enumerate(self._vertices_by_depth, 1):
            characters[vertices] = characters[self.parents[vertices]]
            characters[vertices, depth] = ord("0") + (vertices != self.parents[vertices] + 1)
        offsets = np.append(0, np.count_nonzero(characters, axis=1).cumsum())
        return from_string_buffers(offsets, characters[characters > 0]).cast(pa.large_string())

    def accumulate_from_root(self, values: Array, combine: np.ufunc = np.add) -> Array:
        """Reduce `values` with `combine` over each vertex and its ancestors."""
        results = values.copy()
        for vertices in self._vertices_by_depth:
            results[vertices] = combine(results[vertices], results[self.parents[vertices]])
        return results

    def aggregate_subtrees(self, values: Array, combine: np.ufunc = np.add) -> Array:
        """Reduce `values` with `combine` over each vertex and its descendants."""
        results = values.copy()
        for vertices in reversed(self._vertices_by_depth):
            combine.at(results, self.parents[vertices], results[vertices])
        return results

    def rearrange_children(self, children: Array) -> tuple[TreeTopology, Array]:
        """Return the tree with `children`, in which each vertex's own two may be swapped, or be replaced by −1.

        An only child merges with its parent. Also returns the new index of each vertex, or −1 if it was removed.
        """
        is_attached = self.parents < 0
        is_attached[children[children >= 0]] = True
        is_kept = self.accumulate_from_root(is_attached, np.logical_and)
        child_counts = np.count_nonzero(children >= 0, axis=1)
        has_own_index = is_kept & (child_counts != 1)
        subtree_sizes = self.aggregate_subtrees(has_own_index.astype(np.int32))
        internal_vertices = np.flatnonzero(is_kept & (child_counts == 2))
        first_children, second_children = children[internal_vertices].T
        offsets = np.zeros(len(self), np.int32)  # from the index of the parent, in preorder
        offsets[first_children] = 1
        offsets[second_children] = 1 + subtree_sizes[first_children]
        new_indices = np.where(is_kept, self.accumulate_from_root(offsets), np.int32(-1))
        parents = np.full(subtree_sizes[0], -1, np.int32)
        parents[new_indices[children[internal_vertices]]] = new_indices[internal_vertices, None]
        old_kinds = np.array(self.kinds, object)
        old_kinds[(child_counts == 0) & ~self.is_leaf] = "one-sided"
        kinds = np.empty(len(parents), object)
        kinds[new_indices[has_own_index]] = old_kinds[has_own_index]
        return TreeTopology(parents, kinds.tolist()), new_indices

    @functools.cached_property
    def _vertices_by_depth(self) -> list[Array]:
        """The vertices other than the root, grouped by ascending depth."""
        depths = (self.parents >= 0).astype(np.int32)
        ancestors = np.maximum(self.parents, 0)
        while ancestors.any():  # pointer jumping
            depths += depths[ancestors]
            ancestors = ancestors[ancestors]
        order = np.argsort(depths, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(depths[order])) + 1)[1:]


@jit_inline
def find_common_ancestor(parents: Array, first_vertex: int, second_vertex: int) -> int:
    """Return the lowest common ancestor of `first_vertex` and `second_vertex`."""
    while first_vertex != second_vertex:
        # The vertex with the higher index cannot be the ancestor.
        first_vertex, second_vertex = min(first_vertex, second_vertex), parents[max(first_vertex, second_vertex)]
    return first_vertex
