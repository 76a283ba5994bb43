"""Union–find over edges that several tasks read, in one or two passes regardless of the graph's diameter.

Each task builds a forest, of 4 bytes for each vertex, from its part of the edges. One task then merges the forests.
With many tasks that merge would dominate, so an earlier pass *hooks* each vertex to its lowest neighbour. All forests
start from those trees, and only their roots, about one in every mean degree vertices, are merged.
"""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._typing import Array
from ..kernels.buffers import empty
from ..kernels.jit import jit_inline, jit_kernel
from ..kernels.simd import prefetch
from ..storage.location import Location
from ..storage.section_file import SectionFile, write_sections
from .executor import TaskExecutor

_MAX_FOREST_COUNT = 16
_MIN_HOOKED_FOREST_COUNT = 4  # with fewer forests, the pass that hooks the rows takes longer than merging all vertices
_HOOKED_BYTES_PER_VERTEX = 16  # the parents, the component sizes, the roots, and another forest's parents of the roots
_SECTION_VERTEX_COUNT = 1 << 22  # the number of vertices of a forest that are initialised or read at once
_PREFETCH_DISTANCE = 24  # the number of loop iterations between a prefetch and the use of its parent
_NO_VERTICES = np.empty(0, np.uint32)


class Hooks(NamedTuple):
    """The first edges that all forests get from one range of vertices. All arrays are uint32."""

    parents: Array  # for each vertex, itself or a lower neighbour
    sources: Array = _NO_VERTICES  # the endpoints of sampled edges, which join most trees of a giant component
    targets: Array = _NO_VERTICES


@dataclass(frozen=True, eq=False, kw_only=True)
class UnionFindJob(ABC):
    """The tasks that find the connected components of `vertex_count` vertices. A subclass reads the edges."""

    vertex_count: int
    directory: Location
    memory_budget: int  # the maximum bytes of in-memory vertex arrays in one task
    can_hook: bool = True  # whether the parts are consecutive ranges that cover all vertices
    hook_files: tuple[Location, ...] = ()
    forest_files: tuple[Location, ...] = ()

    @abstractmethod
    def split_edges(self, part_count: int) -> Sequence[Any]:
        """Return at most `part_count` parts, which together have all edges."""

    @abstractmethod
    def compute_hooks(self, part: Any) -> Hooks:
        """Return the hooks of the vertices of `part`."""

    @abstractmethod
    def union_edges(self, parents: Array, part: Any) -> None:
        """Merge the endpoints of each edge of `part` in `parents`, a forest in which each parent is a root."""

    def build_forests(self, executor: TaskExecutor) -> Self:
        """Run all tasks but the last, and return the job whose `merge_forests` is that task."""
        parts = list(enumerate(self.split_edges(min(executor.slot_count, _MAX_FOREST_COUNT))))
        job = self
        fits_memory_budget = _HOOKED_BYTES_PER_VERTEX * self.vertex_count <= self.memory_budget
        if self.can_hook and fits_memory_budget and len(parts) >= _MIN_HOOKED_FOREST_COUNT:
            job = replace(job, hook_files=tuple(executor.map("hook-rows", job._write_hooks, parts)))
        return replace(job, forest_files=tuple(executor.map("grow-forests", job._write_forest, parts)))

    def merge_forests(self) -> Array:
        """Return the lowest vertex in the component of each vertex. Call this only in a task."""
        parents, roots = self._create_initial_forest()
        for forest_file in self.forest_files:
            with SectionFile(forest_file) as file:
                if roots is not None:
                    _union_pairs(parents, roots, file.read("parents"))
                    continue
                for section, start in enumerate(range(0, len(parents), _SECTION_VERTEX_COUNT)):
                    _union_forest(parents, file.read("parents", range(section, section + 1)), start)
        flatten_forest(parents, _NO_VERTICES)
        return parents

    def remove_files(self) -> None:
        for file in (*self.hook_files, *self.forest_files):
            file.remove()

    def allocate_vertex_array(self) -> Array:
        """Return an uninitialised uint32 array indexed by vertex, memory-mapped if two exceed `memory_budget`."""
        if 8 * self.vertex_count <= self.memory_budget:
            return empty(self.vertex_count, np.uint32)
        with tempfile.TemporaryFile() as file:
            return np.asarray(np.memmap(file, np.uint32, "w+", shape=self.vertex_count))

    def _write_hooks(self, indexed_part: tuple[int, Any]) -> Location:
        index, part = indexed_part
        write_sections(location := self.directory / f"hooks-{index}", self.compute_hooks(part)._asdict())
        return location

    def _write_forest(self, indexed_part: tuple[int, Any]) -> Location:
        """Build the forest of the edges of one part, and return its file."""
        index, part = indexed_part
        parents, roots = self._create_initial_forest()
        self.union_edges(parents, part)
        if roots is not None:  # every parent is one of `roots`, so their parents define all merges
            parents = parents[roots]
        section_bounds = np.append(np.arange(0, len(parents), _SECTION_VERTEX_COUNT), len(parents))
        write_sections(location := self.directory / f"forest-{index}", {"parents": (parents, section_bounds)})
        return location

    def _create_initial_forest(self) -> tuple[Array, Array | None]:
        """Return the flat forest of `hook_files` and its roots or, without hooks, a forest of singletons and None."""
        parents = self.allocate_vertex_array()
        if not self.hook_files:
            for start in range(0, len(parents), _SECTION_VERTEX_COUNT):
                stop = min(start + _SECTION_VERTEX_COUNT, len(parents))
                parents[start:stop] = np.arange(start, stop, dtype=np.uint32)
            return parents, None
        start = 0
        sampled_edges = []
        for hook_file in self.hook_files:
            with SectionFile(hook_file) as file:
                stop = start + int(file.get_bounds("parents")[-1])
                file.read("parents", out=parents[start:stop])
                sampled_edges.append((file.read("sources"), file.read("targets")))
            start = stop
        if any(len(sources) for sources, _ in sampled_edges):
            flatten_forest(parents, _NO_VERTICES)
            while sampled_edges:
                _union_pairs(parents, *sampled_edges.pop())
        roots = empty(len(parents), np.uint32)
        return parents, roots[: flatten_forest(parents, roots)]


@jit_inline
def union_vertices(parents: Array, first_vertex: int, second_vertex: int) -> None:
    """Merge the trees of `first_vertex` and `second_vertex` in `parents`, by Rem's algorithm with splicing."""
    a = np.uint32(first_vertex)
    b = np.uint32(second_vertex)
    while parents[a] != parents[b]:
        if parents[a] < parents[b]:
            a, b = b, a
        old_parent = parents[a]
        parents[a] = parents[b]
        if old_parent == a:
            return
        a = old_parent


@jit_inline
def _prefetch_parent(parents: Array, vertex: int) -> None:
    prefetch(np.int64(parents.ctypes.data) + parents.itemsize * np.int64(vertex))


@jit_kernel
def flatten_forest(parents: Array, roots: Array) -> int:
    """Point every vertex at its root, list the roots at the start of `roots` unless it is empty, and count them.

    A parent's index is never above its child's, so one ascending scan suffices.
    """
    root_count = 0
    for vertex in range(len(parents)):
        _prefetch_parent(parents, parents[np.uint64(min(vertex + _PREFETCH_DISTANCE, len(parents) - 1))])
        parents[vertex] = parents[parents[vertex]]
        if len(roots):
            roots[np.uint64(root_count)] = vertex
        root_count += parents[vertex] == vertex
    return root_count


@jit_kernel
def _union_pairs(parents: Array, first_vertices: Array, second_vertices: Array) -> None:
    """Merge each of `first_vertices` with the corresponding element of `second_vertices`."""
    last_index = len(first_vertices) - 1
    for index in range(len(first_vertices)):
        _prefetch_parent(parents, second_vertices[np.uint64(min(index + 2 * _PREFETCH_DISTANCE, last_index))])
        upcoming_index = np.uint64(min(index + _PREFETCH_DISTANCE, last_index))
        _prefetch_parent(parents, parents[first_vertices[upcoming_index]])
        _prefetch_parent(parents, parents[second_vertices[upcoming_index]])
        union_vertices(parents, first_vertices[index], second_vertices[index])


@jit_kernel
def _union_forest(parents: Array, other_parents: Array, first_vertex: int) -> None:
    """Merge each vertex with its parent in `other_parents`, the section of another forest at `first_vertex`."""
    for index in range(len(other_parents)):
        union_vertices(parents, first_vertex + index, other_parents[index])
