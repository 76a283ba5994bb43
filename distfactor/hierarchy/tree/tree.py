"""A binary tree of communities, stored as an Arrow table with a row for each vertex, and its cuts."""

import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...errors import InputError
from ...hooks import HTMLReprMixin
from ...options import check_integer
from ...storage.arrow import combine_chunks, get_string_buffers, to_arrow, to_filled_numpy, to_numpy, to_string_array
from ..topology import TreeTopology
from .text_formats import format_newick, format_outline
from .vertex import Vertex, VertexList


class Tree(HTMLReprMixin):
    """A binary tree of communities. It iterates over its vertices in path order, and is indexed by path.

    Attributes:
        table: An Arrow table with a row for each vertex, in path order, and a column for each field of `Vertex`.
    """

    def __init__(self, table: pa.Table) -> None:
        self.table = table.combine_chunks()
        self._vertex_cache: dict[int, Vertex] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tree, (self.table,)

    def __iter__(self) -> Iterator[Vertex]:
        return iter(self.vertices)

    def __len__(self) -> int:
        return len(self.table)

    def __contains__(self, path: str) -> bool:
        return isinstance(path, str) and self.paths[self.find_deepest_prefix(path)].as_py() == path

    def __getitem__(self, path: str) -> Vertex:
        return self.get_vertices([self.get_index(path)])[0]

    @property
    def vertices(self) -> VertexList:
        """All vertices, in path order."""
        return VertexList(self, self._vertex_indices)

    @property
    def root(self) -> Vertex:
        """The vertex `r`, which contains every node."""
        return self.get_vertices([0])[0]

    @property
    def leaves(self) -> VertexList:
        """The vertices without children, in path order."""
        return VertexList(self, self._leaf_indices)

    @property
    def depth(self) -> int:
        """The maximum number of spectral splits above a leaf."""
        return int(self.get_column("level").max())

    @property
    def paths(self) -> pa.Array:
        """The path of each vertex."""
        return combine_chunks(self.table["path"])

    @functools.cached_property
    def parents(self) -> Array:
        """The index in `vertices` of each vertex's parent, or −1 for the root."""
        # In path order, a vertex's parent is the last one before it whose path is one character shorter.
        keys = np.diff(get_string_buffers(self.paths)[0]) * len(self) + np.arange(len(self))
        sorted_keys = np.sort(keys)
        parents = sorted_keys[sorted_keys.searchsorted(keys[1:] - len(self)) - 1] % len(self)
        return np.append(-1, parents).astype(np.int32)

    @functools.cached_property
    def topology(self) -> TreeTopology:
        """The structure of the tree, without the kinds of its vertices."""
        return TreeTopology(self.parents, [])

    @functools.cached_property
    def is_leaf(self) -> Array:
        """A mask of the vertices without children."""
        return self._has_kind("leaf")

    @functools.cached_property
    def leaf_counts(self) -> Array:
        """The number of leaves in each vertex's subtree."""
        return self.topology.aggregate_subtrees(self.is_leaf.astype(np.int64))

    def get_column(self, name: str) -> Array:
        """Return the numeric field `name` of every vertex, with 0 for None."""
        return to_filled_numpy(self.table[name], 0)

    def replace_column(self, name: str, values: pa.Array) -> Tree:
        """Return a copy in which the field `name` of the vertices has `values`."""
        return Tree(self.table.set_column(self.table.column_names.index(name), name, values))

    def get_index(self, path: str) -> int:
        """Return the index in `vertices` of `path`, or raise `KeyError`."""
        if path not in self:
            raise KeyError(path)
        return self.find_deepest_prefix(path)

    def find_deepest_prefix(self, path: str) -> int:
        """Return the index of the vertex with the longest path that is a prefix of `path`, or else of the root."""
        index = 0
        for digit in path[1:]:
            if self.is_leaf[index] or digit not in "01":
                break
            index = int(self.topology.children[index, int(digit)])
        return index

    def get_subtree_bounds(self, indices: Any) -> tuple[Any, Any]:
        """Return the start and stop index of the subtrees at `indices`. Each is a contiguous range of `vertices`."""
        return indices, indices + 2 * self.leaf_counts[indices] - 1

    def get_vertices(self, indices: Sequence[int]) -> list[Vertex]:
        """Return the vertices at `indices`."""
        cache = self._vertex_cache
        if missing := [index for index in indices if index not in cache]:
            records = self.table.take(to_arrow(np.array(missing))).to_pylist()
            for index, record in zip(missing, records, strict=True):
                cache[index] = Vertex(**record)
                object.__setattr__(cache[index], "tree_table", self.table)
        return [cache[index] for index in indices]

    def cut(self, *, depth: int | None = None, communities: int | None = None) -> VertexList:
        """Return the leaves of a coarser tree, in path order. With neither argument, return `leaves`.

        Args:
            depth: The number of levels to keep below each connected component of the graph.
            communities: The number of leaves to keep. Splits that increase modularity come first, by
                descending gain. The others follow by the resolution at which they would, which opens large communities.
        """
        if depth is not None and communities is not None:
            raise InputError(f"depth={depth} cannot be combined with communities={communities}. Pass only one of them.")
        if depth is not None:
            check_integer("depth", depth, minimum=0)
            is_expanded = self._select_internal_by_depth(depth)
        elif communities is not None:
            check_integer("communities", communities, maximum=len(self.leaves))
            is_expanded = self._select_internal_by_leaf_count(communities)
        else:
            return self.leaves
        return VertexList(self, np.flatnonzero(np.append(is_expanded, True)[self.parents] & ~is_expanded))

    def linkage(self) -> Array:
        """Return SciPy's linkage matrix over `leaves`. `fcluster(…, k, "maxclust")` agrees with `cut(communities=k)`.

        Heights are the ranks of the merges, from 1.
        """
        merges = np.fromiter(self.iter_expansions(), np.int64)[::-1]
        clusters = np.empty(len(self))
        clusters[np.append(self._leaf_indices, merges)] = np.arange(len(self))
        heights = np.arange(1, len(merges) + 1)
        return np.column_stack([clusters[self.topology.children[merges]], heights, self.leaf_counts[merges]])

    def newick(self) -> str:
        """Return the tree in Newick format. Each vertex is named by its path, followed by its label if it has one."""
        return format_newick(self)

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each vertex."""
        import pandas as pd

        return pd.DataFrame(self.table.to_pylist())

    def render(self, communities: int = 32, top: int = 3) -> str:
        """Format the tree as text, cut to at most `communities` leaves, each with its label or its `top` nodes."""
        return format_outline(self, self._select_internal_by_leaf_count(max(communities, 1)), top)

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        return f"<Tree: {len(self.leaves):,} leaves, depth {self.depth}>"

    @functools.cached_property
    def _vertex_indices(self) -> Array:
        return np.arange(len(self))

    @functools.cached_property
    def _leaf_indices(self) -> Array:
        return np.flatnonzero(self.is_leaf)

    def _has_kind(self, kind: str) -> Array:
        """Return a mask of the vertices of `kind`."""
        return to_numpy(pc.equal(self.table["kind"], to_string_array([kind])[0]))

    def _select_internal_by_depth(self, depth: int) -> Array:
        """Return a mask of the internal vertices of the cut at `depth`."""
        # Separating the components of the input graph does not count towards the depth.
        is_counted = self._has_kind("split") | (self.get_column("level") > 0)
        return ~self.is_leaf & (self.topology.accumulate_from_root(is_counted.astype(np.int64)) <= depth)

    def _select_internal_by_leaf_count(self, leaf_count: int) -> Array:
        """Return a mask of the internal vertices of the cut with `leaf_count` leaves."""
        is_expanded = np.zeros(len(self), bool)
        is_expanded[list(itertools.islice(self.iter_expansions(), leaf_count - 1))] = True
        return is_expanded

    def iter_expansions(self, root_index: int = 0) -> Iterator[int]:
        """Yield the internal indices from `root_index` down, each after its parent, and else by `_split_ranks`."""
        heap = [] if self.is_leaf[root_index] else [(0.0, root_index)]
        while heap:
            _, index = heapq.heappop(heap)
            yield index
            for child in self.topology.children[index].tolist():
                if not self.is_leaf[child]:
                    heapq.heappush(heap, (self._split_ranks.item(child), child))

    @functools.cached_property
    def _split_ranks(self) -> Array:
        """For each internal vertex, −gain if its split gains modularity, or else the resolution from which it would."""
        volumes = self.get_column("volume")
        fractions = volumes / volumes[0]
        modularities = (volumes - self.get_column("cut")) / volumes[0] - fractions**2
        gains = modularities[self.topology.children].sum(axis=1) - modularities
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(gains >= 0, -gains, 1 - gains / (2 * fractions[self.topology.children].prod(axis=1)))
