"""The part of a graph that a query has read, and the push method of Andersen, Chung and Lang (2006) on it.

The method estimates the discounted number of visits x = Σ βᵗ (Pᵀ)ᵗ s of walks from the seeds s. To *push* a node is to
add its residual to its visits, and to divide β times the residual among its neighbours. One SIMD vector holds the
residuals of all folds of seeds and their total, so the folds share each push.

A node is *loaded* once its edges have been read from the index. Its neighbours then get a local number.
"""

import numpy as np

from ...._typing import Array
from ....graph.lookup.neighbor_index import NeighborIndex
from ....kernels.buffers import empty, ensure_capacity
from ....kernels.jit import jit_inline, jit_kernel
from ....kernels.simd import fma, load, make_lane_tuple, prefetch, splat, store, zero_vector
from ..seed_folds import MAX_FOLDS

LANE_COUNT = 8

_TOTAL_LANE = MAX_FOLDS  # the lanes before it belong to the folds
_DEGREE_LANE = 6
_POSITION_LANE = 7  # 1 + the node's position among the loaded nodes, or 0; float32 holds it exactly
_LANES = make_lane_tuple(LANE_COUNT)
_RESIDUAL_MASK = (np.arange(LANE_COUNT) <= _TOTAL_LANE).astype(np.float32)
_VECTOR_BYTES = 4 * LANE_COUNT
_SWEEPS_PER_SCAN = 2  # the sweeps over the loaded nodes between two searches for nodes to load
_PREFETCH_DISTANCE = 16
_MIN_CAPACITY = 1 << 15
_LOAD_FRACTION = 0.3  # a node is loaded, and so ranked, at this fraction of the residual at which it is pushed

MAX_ENTRIES = 1 << 23  # keeps the number of loaded nodes below 2²⁴


class ExploredSubgraph:
    """The state of the push method from `seed_rows`. Weights are in multiples of `weight_unit`.

    The seeds are the first loaded nodes, and each starts with a residual of 1 in the lane of its fold. A method that
    would read more than `max_entries` entries in total raises `ReadLimitError`.
    """

    def __init__(
        self, index: NeighborIndex, seed_rows: Array, discount: float, weight_unit: float, max_entries: int
    ) -> None:
        self._index = index
        self._discount = discount
        self._weight_unit = weight_unit
        self._max_entries = max_entries
        self.node_count = len(seed_rows)
        self.loaded_count = 0
        self.entry_count = 0
        self._capacity = 0  # the length of the arrays by entry, which bounds the numbers of nodes too
        # By local number.
        self._rows = seed_rows.astype(np.uint32)
        self._states = np.zeros(self.node_count * LANE_COUNT, np.float32)
        self._hash_table = np.empty(0, np.uint64)
        # By position among the loaded nodes.
        self._loaded_nodes = np.empty(0, np.int32)
        self._degrees = np.empty(0)
        self._visits = np.empty(0, np.float32)
        self._offsets = np.zeros(1, np.int64)
        # By entry. `_weights` stays empty if the graph is unweighted.
        self._targets = np.empty(0, np.int32)
        self._weights = np.empty(0)

        seeds = np.arange(self.node_count, dtype=np.int32)
        self._load_nodes(seeds)
        # The seeds with edges are assigned round-robin. The others have no residual.
        has_edges = self.degrees > 0
        self.seed_folds = np.where(has_edges, (has_edges.cumsum() - 1) % MAX_FOLDS, 0)
        self.fold_count = int(self.seed_folds.max()) + 1
        states = self._states[: len(seeds) * LANE_COUNT].reshape(-1, LANE_COUNT)
        states[seeds, self.seed_folds] = states[:, _TOTAL_LANE] = has_edges

    @property
    def rows(self) -> Array:
        """The graph's row index of each loaded node."""
        return self._rows[self.loaded_nodes]

    @property
    def loaded_nodes(self) -> Array:
        """The local number of each loaded node."""
        return self._loaded_nodes[: self.loaded_count]

    @property
    def degrees(self) -> Array:
        """The degree of each loaded node."""
        return self._degrees[: self.loaded_count]

    def push(self, threshold: float) -> None:
        """Push until no total residual exceeds `threshold` × degree. The state stays valid if this raises."""
        is_converged = False
        while not is_converged:
            nodes = np.empty(self.node_count, np.int32)
            count, is_converged = _push_loaded_nodes(
                self._states,
                self._visits,
                self.loaded_nodes,
                self._offsets,
                self._targets,
                self._weights,
                _RESIDUAL_MASK,
                self._discount,
                threshold,
                _LOAD_FRACTION * threshold,
                nodes,
            )
            if count:
                self._load_nodes(nodes[:count])

    def estimate_visits(self, scales: Array | None = None, offset: float = 0.0, node_count: int | None = None) -> Array:
        """Return `offset` + `scales` × visits / degree of the first `node_count` nodes, with one column for each lane.

        The residual counts as visits. The result underestimates by at most `scales` × threshold × β / (1 − β).
        """
        values = empty((node_count or self.node_count, LANE_COUNT), np.float32)
        lane_scales = np.zeros(LANE_COUNT, np.float32)
        lane_scales[: _TOTAL_LANE + 1 if scales is None else len(scales)] = 1 if scales is None else scales
        _estimate_visits(self._states, self._visits, lane_scales, np.float32(offset), values)
        return values

    def average_over_neighbors(self, values: Array) -> Array:
        """Return each loaded node's weighted mean of `values`, which has one row of lanes for each local number."""
        means = empty((self.loaded_count, LANE_COUNT), np.float32)
        _average_over_neighbors(self._offsets, self._targets, self._weights, self.degrees, values, means)
        return means

    def compute_prefix_cuts(self, positions: Array) -> Array:
        """Return the cut of each prefix of `positions`, an order of loaded nodes."""
        ranks = np.full(self.node_count, len(positions), np.int32)
        ranks[self._loaded_nodes[positions]] = np.arange(len(positions))
        cuts = np.empty(len(positions))
        _accumulate_cuts(positions, ranks, self._offsets, self._targets, self._weights, cuts)
        return cuts

    def _load_nodes(self, nodes: Array) -> None:
        """Read the edges of the local numbers `nodes`, and append them to the loaded nodes."""
        first_entry = self.entry_count
        lists = self._index.read_neighbors(self._rows[nodes], self._max_entries - first_entry)
        entry_count = first_entry + len(lists.words)
        loaded_count = self.loaded_count + len(nodes)
        max_node_count = self.node_count + len(lists.words)
        if max(entry_count, max_node_count) >= self._capacity:
            self._grow_arrays(max(_MIN_CAPACITY, 2 * max(entry_count, max_node_count)))
        if lists.weights is not None:
            np.divide(lists.weights, self._weight_unit, out=self._weights[first_entry:entry_count])
        hashed_count = self.node_count
        if 3 * max_node_count > 2 * len(self._hash_table):
            self._hash_table = np.zeros(1 << max(13, (2 * max_node_count).bit_length()), np.uint64)
            hashed_count = 0
        self._loaded_nodes[self.loaded_count : loaded_count] = nodes
        self._offsets[self.loaded_count : loaded_count + 1] = first_entry + lists.offsets
        self.node_count = _add_loaded_nodes(
            lists.words,
            self._weight_unit,
            (self._hash_table, hashed_count, self.node_count, self._rows, self._states),
            (self._loaded_nodes[:loaded_count], self.loaded_count, self._degrees, self._visits),
            (self._offsets, self._targets, self._weights),
        )
        self.loaded_count = loaded_count
        self.entry_count = entry_count

    def _grow_arrays(self, capacity: int) -> None:
        """Reallocate the arrays for `capacity` nodes and entries. Only the used part is copied, or ever touched."""
        self._capacity = capacity
        self._rows = ensure_capacity(self._rows[: self.node_count], capacity)
        self._states = ensure_capacity(self._states[: self.node_count * LANE_COUNT], capacity * LANE_COUNT)
        self._loaded_nodes = ensure_capacity(self.loaded_nodes, capacity)
        self._degrees = ensure_capacity(self.degrees, capacity)
        self._visits = ensure_capacity(self._visits[: self.loaded_count * LANE_COUNT], capacity * LANE_COUNT)
        self._offsets = ensure_capacity(self._offsets[: self.loaded_count + 1], capacity)
        self._targets = ensure_capacity(self._targets[: self.entry_count], capacity)
        if self._index.is_weighted:
            self._weights = ensure_capacity(self._weights[: self.entry_count], capacity)


@jit_inline
def _get_vector_address(array: Array, index: int) -> np.int64:
    """Return the address of the vector of lanes at `index` in the float32 `array`."""
    return np.int64(array.ctypes.data) + _VECTOR_BYTES * np.int64(index)


@jit_inline
def _get_first_slot(hash_table: Array, row: int) -> np.uint64:
    """Return the slot at which the probe for `row` starts, by Fibonacci hashing."""
    return (np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & np.uint64(len(hash_table) - 1)


@jit_inline
def _find_slot(hash_table: Array, row: int) -> np.uint64:
    """Return the slot of `row`, or the empty slot for it. A slot has the row above 1 + its local number."""
    slot = _get_first_slot(hash_table, row)
    while hash_table[slot] and hash_table[slot] >> np.uint64(32) != row:
        slot = (slot + np.uint64(1)) & np.uint64(len(hash_table) - 1)
    return slot


@jit_kernel
def _add_loaded_nodes(
    words: Array,
    weight_unit: float,
    node_state: tuple[Array, int, int, Array, Array],
    loaded_state: tuple[Array, int, Array, Array],
    edges: tuple[Array, Array, Array],
) -> int:
    """Number the neighbours in the entries `words` of newly loaded nodes, and initialize both. Returns the node count.

    The nodes from `hashed_count` to `node_count` are first inserted into `hash_table`.
    """
    hash_table, hashed_count, node_count, rows, states = node_state
    loaded_nodes, first_position, degrees, visits = loaded_state
    offsets, targets, weights = edges
    first_entry = offsets[first_position]
    zero = zero_vector(states, _LANES)
    for node in range(hashed_count, node_count):
        hash_table[_find_slot(hash_table, rows[node])] = np.uint64(rows[node]) << np.uint64(32) | np.uint64(node + 1)
    for entry in range(len(words)):
        prefetch_row = words[min(entry + _PREFETCH_DISTANCE, len(words) - 1), 0]
        prefetch(hash_table.ctypes.data + np.uint64(8) * _get_first_slot(hash_table, prefetch_row))
        row = words[entry, 0]
        slot = _find_slot(hash_table, row)
        if not hash_table[slot]:
            hash_table[slot] = np.uint64(row) << np.uint64(32) | np.uint64(node_count + 1)
            rows[node_count] = row
            store(_get_vector_address(states, node_count), zero)
            states[node_count * LANE_COUNT + _DEGREE_LANE] = np.uint32(words[entry, 1]).view(np.float32) / weight_unit
            node_count += 1
        targets[first_entry + entry] = np.int64(hash_table[slot] & np.uint64(0xFFFFFFFF)) - 1
    for position in range(first_position, len(loaded_nodes)):
        degree = 0.0
        for entry in range(offsets[position], offsets[position + 1]):
            degree += weights[entry] if len(weights) else 1.0
        degrees[position] = degree
        states[loaded_nodes[position] * LANE_COUNT + _DEGREE_LANE] = degree
        states[loaded_nodes[position] * LANE_COUNT + _POSITION_LANE] = position + 1
        store(_get_vector_address(visits, position), zero)
    return node_count


@jit_kernel
def _push_loaded_nodes(
    states: Array,
    visits: Array,
    loaded_nodes: Array,
    offsets: Array,
    targets: Array,
    weights: Array,
    residual_mask: Array,
    discount: float,
    threshold: float,
    load_threshold: float,
    nodes_to_load: Array,
) -> tuple[int, bool]:
    """Push the loaded nodes above `threshold`, until none is left or a node that is not loaded exceeds it.

    Writes the other nodes above `load_threshold` to `nodes_to_load`, whose length is the node count. Returns their
    number, and whether no node exceeds `threshold`.
    """
    zero = zero_vector(states, _LANES)
    mask = load(_get_vector_address(residual_mask, 0), zero)
    while True:
        has_pushed = False
        for _ in range(_SWEEPS_PER_SCAN):
            has_pushed = False
            for position in range(len(loaded_nodes)):
                node = loaded_nodes[position]
                degree = states[np.uint64(node * LANE_COUNT + _DEGREE_LANE)]
                if not states[np.uint64(node * LANE_COUNT + _TOTAL_LANE)] > threshold * degree:
                    continue
                has_pushed = True
                state = load(_get_vector_address(states, node), zero)
                residual = fma(state, mask, zero)
                store(_get_vector_address(states, node), fma(splat(np.float32(-1), zero), residual, state))
                visit_address = _get_vector_address(visits, position)
                store(visit_address, fma(residual, mask, load(visit_address, zero)))
                share = discount / degree
                for entry in range(np.uint64(offsets[position]), np.uint64(offsets[position + 1])):
                    factor = splat(np.float32(share * weights[entry] if len(weights) else share), zero)
                    address = _get_vector_address(states, targets[entry])
                    store(address, fma(factor, residual, load(address, zero)))
        count = 0
        needs_loading = False
        for index in range(len(nodes_to_load)):
            residual_total = states[np.uint64(index * LANE_COUNT + _TOTAL_LANE)]
            degree = states[np.uint64(index * LANE_COUNT + _DEGREE_LANE)]
            is_loaded = states[np.uint64(index * LANE_COUNT + _POSITION_LANE)] > 0
            nodes_to_load[np.uint64(count)] = index
            count += (residual_total > load_threshold * degree) & (not is_loaded)
            needs_loading |= (residual_total > threshold * degree) & (not is_loaded)
        if needs_loading or not has_pushed:
            return count, not needs_loading


@jit_kernel
def _estimate_visits(states: Array, visits: Array, scales: Array, offset: float, values: Array) -> None:
    """Set each row of `values` to `offset` + `scales` × (visits + residual) / degree, where 0 / 0 is 0."""
    zero = zero_vector(states, _LANES)
    scale_vector = load(_get_vector_address(scales, 0), zero)
    for node in range(len(values)):
        total = load(_get_vector_address(states, node), zero)
        position = np.int64(states[node * LANE_COUNT + _POSITION_LANE]) - 1
        if position >= 0:
            total = fma(splat(np.float32(1), zero), load(_get_vector_address(visits, position), zero), total)
        degree = states[node * LANE_COUNT + _DEGREE_LANE]
        reciprocal = 1.0 / degree if degree > 0 else 0.0
        factor = splat(np.float32(reciprocal), zero)
        store(_get_vector_address(values, node), fma(fma(total, scale_vector, zero), factor, splat(offset, zero)))


@jit_kernel
def _average_over_neighbors(
    offsets: Array, targets: Array, weights: Array, degrees: Array, values: Array, means: Array
) -> None:
    """Set each row of `means` to the weighted mean of the rows of `values` at that loaded node's `targets`."""
    zero = zero_vector(values, _LANES)
    for position in range(len(means)):
        total = zero
        for entry in range(np.uint64(offsets[position]), np.uint64(offsets[position + 1])):
            weight = weights[entry] if len(weights) else 1.0
            total = fma(splat(np.float32(weight), zero), load(_get_vector_address(values, targets[entry]), zero), total)
        reciprocal = 1.0 / degrees[position] if degrees[position] > 0 else 0.0
        store(_get_vector_address(means, position), fma(splat(np.float32(reciprocal), zero), total, zero))


@jit_kernel
def _accumulate_cuts(
    positions: Array, ranks: Array, offsets: Array, targets: Array, weights: Array, cuts: Array
) -> None:
    """Write the cut of each prefix of `positions` to `cuts`. `ranks` has each local number's index in that order."""
    cut = 0.0
    for rank, position in enumerate(positions):
        gain = 0.0
        for entry in range(np.uint64(offsets[position]), np.uint64(offsets[position + 1])):
            neighbor_rank = ranks[np.uint64(targets[entry])]
            sign = np.int64(neighbor_rank > rank) - np.int64(neighbor_rank < rank)
            gain += sign * (weights[entry] if len(weights) else 1.0)
        cut += gain
        cuts[rank] = max(cut, 0.0)
