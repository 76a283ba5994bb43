"""The vertices of a tree as Python objects, which are built from its table on first use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import pyarrow as pa

from ..._typing import Array
from ...hooks import HTMLReprMixin

if TYPE_CHECKING:
    from .tree import Tree

# The columns of a tree's table, and the keys of a vertex in `tree.json`. The type of a top list depends on the ids.
COLUMN_TYPES = {
    "path": pa.large_string(),
    "level": pa.int32(),
    "kind": pa.large_string(),
    "reason": pa.large_string(),
    "size": pa.int64(),
    "unplaced": pa.int64(),
    "volume": pa.float64(),
    "cut": pa.float64(),
    "conductance": pa.float64(),
    "top": None,
    "components": pa.int64(),
    "label": pa.large_string(),
    "community_id": pa.int64(),
}
TOP_COLUMNS = ("top", "top_targets")  # one for each side of the graph
_BATCH_SIZE = 1024  # the number of vertices that an iterator builds at a time


class _SubtreeViewMixin(HTMLReprMixin):
    """The table from which a notebook shows a vertex's subtree. It is no field, so copies and pickles omit it."""

    __slots__ = ("tree_table",)


@dataclass(frozen=True, slots=True)
class Vertex(_SubtreeViewMixin):
    """A community of the tree. Its statistics include all nodes in its subtree."""

    path: str  # `r`, then 0 for each step to a smaller child and 1 for each step to a larger one
    level: int  # the number of spectral splits above it; separations of components do not count
    kind: str  # "split" or "components" if it has children, otherwise "leaf"
    reason: str | None  # the stop reason of a leaf; None for an internal vertex
    size: int
    unplaced: int  # the number of its nodes that are in neither child
    volume: float  # the sum of its nodes' degrees
    cut: float  # the weight of the edges that leave it
    conductance: float | None  # cut / min(volume, volume of the complement)
    top: list[dict[str, Any]]  # its most important nodes: `node`, `name` if there are names, and `importance`
    components: int | None = None  # the component count, if this leaf contains all small components of the graph
    label: str | None = None  # its highest-scoring features, separated by commas
    community_id: int | None = None  # assigned by a job, and stable between runs
    top_targets: list[dict[str, Any]] | None = None  # like `top`, for the targets of a bipartite graph

    @property
    def is_leaf(self) -> bool:
        """Whether this vertex has no children."""
        return self.kind == "leaf"

    @property
    def parent(self) -> str | None:
        """The path of the parent, or None for the root."""
        return self.path[:-1] or None

    @property
    def children(self) -> tuple[str, ...]:
        """The paths of the two children, or an empty tuple for a leaf."""
        return () if self.is_leaf else (self.path + "0", self.path + "1")


class VertexList(Sequence[Vertex]):
    """The vertices of `tree` at `indices`, as a read-only list."""

    def __init__(self, tree: Tree, indices: Array) -> None:
        self.tree = tree
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Vertex: ...

    @overload
    def __getitem__(self, index: slice) -> VertexList: ...

    def __getitem__(self, index: int | slice) -> Vertex | VertexList:
        if isinstance(index, slice):
            return VertexList(self.tree, self.indices[index])
        return self.tree.get_vertices([int(self.indices[index])])[0]

    def __iter__(self) -> Iterator[Vertex]:
        for start in range(0, len(self), _BATCH_SIZE):
            yield from self.tree.get_vertices(self.indices[start : start + _BATCH_SIZE].tolist())

    def __add__(self, other: Sequence[Vertex]) -> list[Vertex]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Vertex]) -> list[Vertex]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | VertexList) else NotImplemented

    def __repr__(self) -> str:
        return repr(list(self))
