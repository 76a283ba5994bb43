"""Numba kernels that move nodes between communities, by modularity or by the map equation.

A community's label is the index of one node, initially a member. Row c of `totals` has the volume of community c, and
its cut (for the map equation) or its size (otherwise). The last row has the sum of all cuts.

Concurrent tasks only propose moves. A proposal is a record of 32-bit values: the node, its target label, its conflict
count, volume, size and cut, its weights to its current and target communities, and then a (neighbour, weight) pair for
each *conflict*. A conflict is a neighbour whose move is applied earlier in the same step; the two weights omit it.
`apply_moves` can therefore evaluate each move exactly, so that no move worsens the objective.
"""

from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import prefetch
from .entropy_terms import sum_xlogx
from .level_graph import COLOR_COUNT, AdjacencyLists, get_color
from .workspace import NO_LABEL

PROPOSAL_LENGTH = 8  # the values in a proposal before its conflicts
_COLOR_BITS = np.uint64((2**64 - 1) // (2**COLOR_COUNT - 1))  # every `COLOR_COUNT`-th bit
_PREFETCH_ENTRIES = 24  # the number of entries between the prefetch of a neighbour's label and its use
_PREFETCH_PROPOSAL_VALUES = 128  # likewise, the values of the proposals
_MIN_RELATIVE_GAIN = 1e-6  # the gain per unit of a node's volume that exceeds float32 rounding


class Objective(NamedTuple):
    """The function that moves increase. Its gains are in units of edge weight."""

    uses_map_equation: bool = False
    resolution: float = 1.0  # modularity's γ. With the map equation, a node joins only communities of positive gain.
    size_prior: float = 0.0  # the weight of the entropy of the labels, which favours large communities
    margin: float = 0.0  # a move must gain this × √(the node's weight to the two communities), or half that weight
    joins_only: bool = False  # whether only singletons may move, which keeps every community connected
    max_volume: float = np.inf  # the volume above which a node does not move


class MoveState(NamedTuple):
    """The arrays that moves read and update."""

    labels: Array
    totals: Array
    active: Array  # a bit set, in uint64 words, of the nodes whose neighbourhood changed since they were evaluated
    parents: Array  # for each node, a group that its community must not extend beyond; or empty
    movable: Array  # for each node, whether it may move; or empty


@jit_inline
def _score_join(
    objective: Objective, total_volume: float, total_cut: float, node: tuple, community: tuple, weight: float
) -> float:
    """Return the gain of a singleton `node` (volume, size, cut) from joining `community`, a row of `totals`.

    `weight` connects the two, and `total_cut` is the sum of all cuts before the move.
    """
    volume, size, cut = node
    community_volume, community_total = community
    if objective.uses_map_equation:
        new_cut = community_total + cut - 2 * weight
        return sum_xlogx(
            (
                total_cut,
                total_cut - 2 * weight,
                new_cut,
                community_total,
                community_total + community_volume,
                new_cut + community_volume + volume,
                cut + volume,
                cut,
            ),
            (0.5, -0.5, 1.0, -1.0, 0.5, -0.5, 0.5, -1.0),
        )
    gain = weight - objective.resolution / total_volume * volume * community_volume
    if objective.size_prior:
        gain += objective.size_prior * sum_xlogx(
            (community_total + size, community_total, size, 0.0), (1.0, -1.0, -1.0, 0.0)
        )
    return gain


@jit_inline
def _get_total_change(objective: Objective, node: tuple, weight: float) -> float:
    """Return what `node` adds to the second total of a community to which it has `weight`."""
    return node[2] - 2 * weight if objective.uses_map_equation else node[1]


@jit_inline
def _score_staying(
    objective: Objective, total_volume: float, totals: Array, label: int, node: tuple, weight: float
) -> float:
    """Return the gain of `node` in its community `label`, to which it has `weight`, over being a singleton."""
    remainder = (totals[label, 0] - node[0], totals[label, 1] - _get_total_change(objective, node, weight))
    return _score_join(objective, total_volume, totals[-1, 1] + 2 * weight, node, remainder, weight)


@jit_inline
def _transfer_totals(
    objective: Objective, totals: Array, label: int, target: int, node: tuple, own_weight: float, target_weight: float
) -> None:
    """Update `totals` for the move of `node` from `label` to `target`, to which it has those weights."""
    totals[label, 0] -= node[0]
    totals[target, 0] += node[0]
    totals[label, 1] -= _get_total_change(objective, node, own_weight)
    totals[target, 1] += _get_total_change(objective, node, target_weight)
    totals[-1, 1] += 2 * (own_weight - target_weight)


@jit_inline
def _get_min_gain(objective: Objective, volume: float, weight: float) -> float:
    """Return the gain that a move of a node must exceed, if it has `volume`, and `weight` to the two communities."""
    return _MIN_RELATIVE_GAIN * volume + (
        min(objective.margin * np.sqrt(weight), weight / 2) if objective.margin else 0.0
    )


@jit_inline
def _set_bit(words: Array, index: int, value: bool) -> None:
    """Set bit `index` of `words` if `value` is true."""
    words[np.uint64(index) >> np.uint64(6)] |= np.uint64(value) << (np.uint64(index) & np.uint64(63))


@jit_kernel
def choose_moves(
    lists: AdjacencyLists,
    state: MoveState,
    objective: Objective,
    total_volume: float,
    seed: int,
    activated: Array,
    proposals: Array,
) -> tuple[int, int, int]:
    """Find the best move of each active node in `lists`, and set the bits of the neighbours it affects in `activated`.

    If `proposals` is empty, each move is applied to `state` immediately. Otherwise `state` is unchanged, and the moves
    are written to `proposals`. Returns the number of moves, the length of the proposals, and the entries read.
    """
    nodes, counts, volumes, sizes, cuts, neighbors, weights = lists
    labels, totals, active, parents, movable = state
    proposal_values = proposals.view(np.float32)
    max_count = 0
    for count in counts:
        max_count = max(max_count, count)
    # An open-addressing hash table from label to weight. Each node uses a prefix, which stays in the CPU cache.
    slot_labels = np.full(8 * max_count + 64, NO_LABEL, np.uint32)
    slot_weights = np.zeros(len(slot_labels))
    used_slots = np.empty(max_count + 1, np.uint32)
    # The entries of one node that lead to other communities.
    other_positions = np.empty(max_count + 1, np.uint32)
    other_labels = np.empty(max_count + 1, np.uint32)
    is_weighted = len(weights) > 0
    is_modularity = not (objective.uses_map_equation or objective.size_prior)
    move_count = 0
    length = 0
    read_count = 0
    stop = 0
    for row in range(len(nodes)):
        index = nodes[row]
        start = stop
        stop += counts[row]
        word = np.uint64(index) >> np.uint64(6)
        bit = np.uint64(1) << (np.uint64(index) & np.uint64(63))
        if not active[word] & bit:
            continue
        if not len(proposals):
            active[word] ^= bit
        if len(movable) and not movable[index]:
            continue
        label = labels[index]
        node = (np.float64(volumes[row]), np.float64(sizes[row]), np.float64(cuts[row]))
        if (objective.joins_only and totals[label, 0] != node[0]) or node[0] > objective.max_volume:
            continue
        read_count += stop - start
        own_weight = 0.0
        other_count = 0
        for position in range(start, stop):
            upcoming_neighbor = neighbors[np.uint64(min(position + _PREFETCH_ENTRIES, len(neighbors) - 1))]
            prefetch(np.int64(labels.ctypes.data) + 4 * np.int64(upcoming_neighbor))
            neighbor_label = labels[neighbors[np.uint64(position)]]
            prefetch(np.int64(totals.ctypes.data) + 16 * np.int64(neighbor_label))
            other_positions[np.uint64(other_count)] = position
            other_labels[np.uint64(other_count)] = neighbor_label
            other_count += neighbor_label != label
            if is_weighted:
                own_weight += weights[np.uint64(position)] * (neighbor_label == label)
        if not is_weighted:
            own_weight = np.float64(stop - start - other_count)
        staying_score = _score_staying(objective, total_volume, totals, label, node, own_weight)
        # Under modularity, no score exceeds the weight to the community.
        if is_modularity and staying_score >= node[2] - own_weight:
            continue

        slot_mask = 63
        while slot_mask < 4 * other_count:
            slot_mask = 2 * slot_mask + 1
        used_count = 0
        for other in range(other_count):
            neighbor_label = other_labels[np.uint64(other)]
            slot = np.uint64(np.int64(neighbor_label) * 0x9E3779B1 >> 20 & slot_mask)
            # The minimum is 0 if the slot is empty or has this label, which makes one predictable branch of two.
            while min(slot_labels[slot] ^ neighbor_label, slot_labels[slot] ^ np.uint32(NO_LABEL)):
                slot = np.uint64(np.int64(slot) + 1 & slot_mask)
            used_slots[np.uint64(used_count)] = slot
            used_count += slot_labels[slot] != neighbor_label
            slot_labels[slot] = neighbor_label
            slot_weights[slot] += weights[other_positions[np.uint64(other)]] if is_weighted else np.float32(1)

        target = label
        target_weight = 0.0
        best_score = staying_score
        best_rank = np.int64(0)
        if totals[index, 0] == 0 and -_get_min_gain(objective, node[0], own_weight) > staying_score:
            target = index  # the node becomes a singleton, under its own unused label
            best_score = -_get_min_gain(objective, node[0], own_weight)
        for used_index in range(used_count):
            slot = np.uint64(used_slots[used_index])
            candidate = slot_labels[slot]
            weight = slot_weights[slot]
            slot_labels[slot] = NO_LABEL
            slot_weights[slot] = 0
            if is_modularity and weight < best_score:
                continue
            community = (totals[candidate, 0], totals[candidate, 1])
            if objective.uses_map_equation and weight * total_volume <= objective.resolution * node[0] * community[0]:
                continue
            score = _score_join(objective, total_volume, totals[-1, 1] + 2 * own_weight, node, community, weight)
            score -= _get_min_gain(objective, node[0], own_weight + weight)
            if score >= best_score and (not len(parents) or parents[candidate] == parents[index]):
                # A hash breaks ties, so that the order of the list has no effect.
                rank = (np.int64(candidate) ^ np.int64(index) ^ seed) * 0x9E3779B1 & 0xFFFFFFFF
                if score > best_score or (target != label and rank > best_rank):
                    target = candidate
                    target_weight = weight
                    best_score = score
                    best_rank = rank
        if target == label:
            continue

        move_count += 1
        is_proposal = len(proposals) > 0
        header = length
        length += PROPOSAL_LENGTH * is_proposal
        color = get_color(index, seed)
        for position in range(start, stop):
            neighbor = neighbors[np.uint64(position)]
            neighbor_label = labels[neighbor]
            _set_bit(activated, neighbor, neighbor_label != target)
            if is_proposal:
                # Each neighbour is written, but only a conflict advances the length, which avoids a branch.
                is_conflict = (get_color(neighbor, seed) == color) & (neighbor < index)
                weight = weights[np.uint64(position)] if is_weighted else np.float32(1)
                own_weight -= weight * (is_conflict & (neighbor_label == label))
                target_weight -= weight * (is_conflict & (neighbor_label == target))
                proposals[np.uint64(length)] = neighbor
                proposal_values[np.uint64(length + 1)] = weight
                length += 2 * is_conflict
        if not is_proposal:
            _transfer_totals(objective, totals, label, target, node, own_weight, target_weight)
            labels[index] = target
            continue
        proposals[header] = index
        proposals[header + 1] = target
        proposals[header + 2] = (length - header - PROPOSAL_LENGTH) // 2
        for offset, value in enumerate((node[0], node[1], node[2], own_weight, target_weight)):
            proposal_values[header + 3 + offset] = value
    return move_count, length, read_count


@jit_kernel
def apply_moves(proposals: Array, state: MoveState, objective: Objective, total_volume: float) -> None:
    """Apply, in order, those `proposals` that still improve `objective`. The other nodes become active again."""
    labels, totals, active, _, _ = state
    values = proposals.view(np.float32)
    position = 0
    upcoming = np.int64(0)
    while position < len(proposals):
        # Every process applies all proposals, so the cache misses of this loop limit the speed-up.
        while upcoming < min(position + _PREFETCH_PROPOSAL_VALUES, len(proposals)):
            prefetch(np.int64(totals.ctypes.data) + 16 * np.int64(labels[proposals[upcoming]]))
            prefetch(np.int64(totals.ctypes.data) + 16 * np.int64(proposals[upcoming + 1]))
            stop = upcoming + PROPOSAL_LENGTH + 2 * np.int64(proposals[upcoming + 2])
            for conflict in range(upcoming + PROPOSAL_LENGTH, stop, 2):
                prefetch(np.int64(labels.ctypes.data) + 4 * np.int64(proposals[conflict]))
            upcoming = stop
        index = proposals[position]
        target = proposals[position + 1]
        conflict_count = proposals[position + 2]
        node = (np.float64(values[position + 3]), np.float64(values[position + 4]), np.float64(values[position + 5]))
        own_weight = np.float64(values[position + 6])
        target_weight = np.float64(values[position + 7])
        position += PROPOSAL_LENGTH
        label = labels[index]
        for _ in range(conflict_count):
            own_weight += values[position + 1] * (labels[proposals[position]] == label)
            target_weight += values[position + 1] * (labels[proposals[position]] == target)
            position += 2
        community = (totals[target, 0], totals[target, 1])
        score = _score_join(objective, total_volume, totals[-1, 1] + 2 * own_weight, node, community, target_weight)
        gain = score - _score_staying(objective, total_volume, totals, label, node, own_weight)
        is_allowed = not objective.joins_only or (totals[label, 0] == node[0] and target_weight > 0)
        if is_allowed and gain > _get_min_gain(objective, node[0], max(own_weight + target_weight, 0.0)):
            _transfer_totals(objective, totals, label, target, node, own_weight, target_weight)
            labels[index] = target
        else:
            _set_bit(active, index, True)


@jit_kernel
def deactivate_color(active: Array, color: int, seed: int) -> None:
    """Clear the bits of the nodes of `color` in `active`."""

    for word in range(len(active)):
        active[word] &= ~(_COLOR_BITS << np.uint64((color - get_color(64 * word, seed)) % COLOR_COUNT))


@jit_kernel
def find_first_members(labels: Array, label_count: int) -> Array:
    """Return the first node of each label. `labels` must be numbered in the order of their first nodes."""
    first_members = np.empty(label_count, np.uint32)
    next_label = 0
    for index in range(len(labels)):
        if labels[index] == next_label:
            first_members[next_label] = index
            next_label += 1
    return first_members


@jit_kernel
def add_to_totals(totals: Array, labels: Array, nodes: Array, volumes: Array, values: Array) -> None:
    """Add the `volumes` and `values` of `nodes` to the two columns of `totals`, and the `values` to its last row."""
    value_sum = 0.0
    for row in range(len(nodes)):
        totals[labels[nodes[row]], 0] += volumes[row]
        totals[labels[nodes[row]], 1] += values[row]
        value_sum += values[row]
    totals[-1, 1] += value_sum


@jit_kernel
def sum_external_weights(lists: AdjacencyLists, labels: Array) -> Array:
    """Return the weight from each node of `lists` to the nodes with other `labels`."""
    nodes, counts, _, _, _, neighbors, weights = lists
    external_weights = np.empty(len(nodes), np.float32)
    stop = 0
    for row in range(len(nodes)):
        start = stop
        stop += counts[row]
        label = labels[nodes[row]]
        weight_sum = 0.0
        for position in range(start, stop):
            weight = weights[np.uint64(position)] if len(weights) else np.float32(1)
            weight_sum += weight * (labels[neighbors[np.uint64(position)]] != label)
        external_weights[row] = weight_sum
    return external_weights
