"""The recursion inside one task, for subgraphs that fit in its memory."""

import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...kernels.tile_block import TileBlock, get_kernel_weights
from ...runtime.partitioning import MAX_BUCKET_ROWS, AxisPartition
from ..options import MAX_UNSPLIT_SIZE, HVSPOptions
from ..splitting.split_decision import Bisection, ComponentSeparation, LeafDecision, decide_split
from ..topology import SPLIT, TIED_SPLIT, MutableTree
from .induced_tiles import TileLoader, compute_node_codes, extract_subgraph_tiles, split_values_by_group
from .subgraph import LocalSubgraph, get_local_array

_CACHE_BUCKET_ROWS = 1 << 14  # the row count of a bucket that fits in the CPU cache
# The node count up to which a subgraph is split serially: interpreter time dominates, so threads contend for the GIL.
_MAX_SERIAL_NODES = 2000


class _WorkItem(NamedTuple):
    """An in-memory subgraph that is waiting for its split decision."""

    tiles: TileBlock
    nodes: Array  # indices among the task's nodes
    vertex: int
    level: int
    is_connected: bool  # whether the subgraph is known to be one component


class LocalTreeBuilder:
    """Builds the subtrees of `root_count` subgraphs that have `node_count` nodes in total.

    Afterwards `tree` is the forest, `vertices` has each node's vertex or −1, and `drain_scores` yields the scores.
    """

    def __init__(
        self,
        node_count: int,
        root_count: int,
        options: HVSPOptions,
        weighted: bool,
        is_float32_safe: bool,
        thread_count: int,
    ) -> None:
        self.tree = MutableTree.from_root_count(root_count)
        self.vertices = np.full(node_count, -1, np.int32)
        self._options = options
        self._weighted = weighted
        self._is_float32_safe = is_float32_safe
        self._thread_count = thread_count
        self._scores_by_level: dict[int, list[tuple[Array, Array]]] = defaultdict(list)  # (nodes, scores) pairs
        self._lock = threading.Lock()

    def build_subtrees_from_groups(
        self, loaders: Sequence[TileLoader], root_indices: Array, sizes: Sequence[int], level: int, is_connected: bool
    ) -> None:
        """Build the subtree of each root from the subgraph that its rows induce in the tiles of `loaders`.

        `root_indices` has each row's root, or −1 to exclude the row, and `sizes` has each root's node count.
        """
        node_indices = np.cumsum(root_indices >= 0, dtype=np.int32) - 1
        items = self._create_work_items(
            loaders, root_indices, node_indices, sizes, range(len(sizes)), level, is_connected
        )
        del node_indices
        self._process_work_items(items)

    def build_subtree_from_tiles(self, tiles: TileBlock, level: int, is_connected: bool) -> None:
        """Build the subtree of a single root, whose subgraph is all of `tiles`."""
        tiles = tiles._replace(weights=get_kernel_weights(tiles) if self._weighted else None)
        self._process_work_items([_WorkItem(tiles, np.arange(tiles.rows.size, dtype=np.int32), 0, level, is_connected)])

    def drain_scores(self) -> Iterator[tuple[int, Array]]:
        """Yield each level with a column of all nodes' scores, NaN where there is none, and free the stored scores."""
        for level in sorted(self._scores_by_level):
            column = np.full(len(self.vertices), np.nan, np.float32)
            for nodes, scores in self._scores_by_level.pop(level):
                column[nodes] = scores
            yield level, column

    def _process_work_items(self, new_items: list[_WorkItem]) -> None:
        """Split `new_items` recursively: in a thread pool above `_MAX_SERIAL_NODES` nodes, and otherwise serially."""
        # Items are popped, never iterated over, so that a subgraph's tiles are freed as soon as it has been split.
        serial_items: list[_WorkItem] = []
        running_futures: set[Future[list[_WorkItem]]] = set()
        pool = ThreadPoolExecutor(self._thread_count, "distfactor")
        try:
            while new_items or serial_items or running_futures:
                while new_items:
                    if self._thread_count > 1 and len(new_items[0].nodes) > _MAX_SERIAL_NODES:
                        running_futures.add(pool.submit(self._split_subgraph, new_items.pop(0)))
                    else:
                        serial_items.append(new_items.pop(0))
                completed_futures, running_futures = wait(running_futures, 0 if serial_items else None, FIRST_COMPLETED)
                new_items = self._split_subgraph(serial_items.pop()) if serial_items else []
                while completed_futures:
                    new_items += completed_futures.pop().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _split_subgraph(self, item: _WorkItem) -> list[_WorkItem]:
        """Decide how to split `item`, record the decision in the tree, and return the children to process next."""
        # Near the root there are fewer subgraphs than threads, so each gets threads in proportion to its node count.
        thread_count = max(1, round(self._thread_count * len(item.nodes) / len(self.vertices)))
        subgraph = LocalSubgraph(item.tiles, self._is_float32_safe, thread_count, item.is_connected)
        decision = decide_split(subgraph, self._options)
        with self._lock:
            self.tree.processed_entry_count += sum(subgraph.processed_entry_counts)
        if isinstance(decision, LeafDecision):
            self.tree.kinds[item.vertex] = decision.reason
            return []
        if isinstance(decision, ComponentSeparation):
            groups, sizes, vertices = self._record_separation(item, decision)
        else:
            groups, sizes, vertices = self._record_bisection(item, decision)
        is_separation = isinstance(decision, ComponentSeparation)
        level = item.level if is_separation else item.level + 1
        del subgraph, decision
        loaders = [functools.partial(list[TileBlock], [block]) for block in item.tiles.split(thread_count)]
        return self._create_work_items(loaders, groups, item.nodes, sizes, vertices, level, is_connected=is_separation)

    def _record_separation(
        self, item: _WorkItem, separation: ComponentSeparation
    ) -> tuple[Array, Sequence[int], Sequence[int]]:
        """Add a vertex per splittable component, and return each node's group, and each group's size and vertex."""
        labels = get_local_array(separation.labels)[:, 0]
        size_by_label = np.bincount(labels)
        kept_labels, rank_by_label = sort_components_by_size(size_by_label, MAX_UNSPLIT_SIZE + 1)
        groups = rank_by_label[labels]
        if not len(kept_labels):
            self.tree.kinds[item.vertex] = "size"
            return groups, [], []
        sizes = size_by_label[kept_labels]
        with self._lock:
            vertices = self.tree.add_component_subtree(item.vertex, sizes)
        if len(kept_labels) > 1:  # a single component adds no vertex
            is_assigned = groups >= 0
            self.vertices[item.nodes[is_assigned]] = vertices[groups[is_assigned]]
        return groups, sizes.tolist(), vertices.tolist()

    def _record_bisection(self, item: _WorkItem, bisection: Bisection) -> tuple[Array, Sequence[int], Sequence[int]]:
        """Add the two children of `bisection`, and return each node's group, and each group's size and vertex."""
        groups = get_local_array(bisection.children)[:, 0]
        scores = get_local_array(bisection.scores)[:, 0].copy()
        with self._lock:
            vertices = self.tree.add_children(item.vertex, TIED_SPLIT if bisection.is_tied else SPLIT)
            self._scores_by_level[item.level + 1].append((item.nodes, scores))
        is_assigned = ~np.isnan(scores)
        self.vertices[item.nodes[is_assigned]] = np.array(vertices, np.int32)[groups[is_assigned]]
        return groups, bisection.sizes, vertices

    def _create_work_items(
        self,
        loaders: Sequence[TileLoader],
        groups: Array,
        nodes: Array,
        sizes: Sequence[int],
        vertices: Sequence[int],
        level: int,
        is_connected: bool,
    ) -> list[_WorkItem]:
        """Extract the subgraph of each group that may be split further, and mark the other `vertices` as leaves."""
        splittable_groups = []
        for group, size in enumerate(sizes):
            if reason := self._options.get_stop_reason(size, level):
                self.tree.kinds[vertices[group]] = reason
            else:
                splittable_groups.append(group)
        if not splittable_groups:
            return []
        if len(splittable_groups) < len(sizes):
            new_index_by_group = np.full(len(sizes) + 1, -1, np.int32)  # the last item maps −1 to itself
            new_index_by_group[splittable_groups] = range(len(splittable_groups))
            groups = new_index_by_group[groups]
        axes = [_choose_local_partition(sizes[group]) for group in splittable_groups]
        row_ranges = [axis.get_range(0, axis.bucket_count) for axis in axes]
        blocks = extract_subgraph_tiles(loaders, compute_node_codes(groups, axes), row_ranges, self._weighted)
        nodes_by_group = split_values_by_group(groups, nodes, axes)
        return [
            _WorkItem(block, group_nodes, vertices[group], level, is_connected)
            for block, group_nodes, group in zip(blocks, nodes_by_group, splittable_groups, strict=True)
        ]


def sort_components_by_size(size_by_label: Array, min_size: int) -> tuple[Array, Array]:
    """Return the labels of the components of at least `min_size` nodes, largest first, and each label's rank or −1."""
    labels = np.flatnonzero(size_by_label >= min_size)
    labels = labels[np.argsort(-size_by_label[labels].astype(np.int64), kind="stable")]
    rank_by_label = np.full(len(size_by_label), -1, np.int32)
    rank_by_label[labels] = np.arange(len(labels))
    return labels, rank_by_label


def _choose_local_partition(row_count: int) -> AxisPartition:
    """Partition `row_count` rows into buckets of at most `_CACHE_BUCKET_ROWS` rows, if 16 buckets suffice.

    Otherwise buckets have up to `MAX_BUCKET_ROWS` rows. The bucket count is a power of two, to balance the threads.
    """
    min_bucket_count = max(-(-row_count // MAX_BUCKET_ROWS), min(16, -(-row_count // _CACHE_BUCKET_ROWS)))
    bucket_count = 1 << (min_bucket_count - 1).bit_length()
    return AxisPartition(row_count, -(-row_count // bucket_count))
