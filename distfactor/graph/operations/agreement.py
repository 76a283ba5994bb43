"""The agreement between a partition and true labels, from their sparse contingency table."""

import functools
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import TaskExecutor
from ...kernels.jit import jit_kernel
from ...runtime.partitioning import RowRange
from ...tables.aggregation import sum_by_pair
from ..partition_scores import compute_entropy
from .partitions import Partition

_TASK_ROWS = 1 << 22
_NEGLIGIBLE_PROBABILITY = 1e-18  # relative to the mode of a hypergeometric distribution


class Agreement(NamedTuple):
    """Scores over the nodes that have a true label."""

    nmi: float
    ami: float
    f1: float
    best_matches: Array  # for each community, the index of the true label with the highest F1, or −1
    best_f1_scores: Array  # for each community, that F1, or NaN if none of its nodes has a true label


def compare_partitions(executor: TaskExecutor, partition: Partition, truth: Partition) -> Agreement:
    """Compare `partition` with `truth`. For NMI and AMI, a node without a community is a community of one."""
    tasks = [
        (side_index, rows)
        for side_index, codes in enumerate(partition.codes)
        for rows in codes.axis.split(max(executor.slot_count, codes.axis.size // _TASK_ROWS))
    ]
    outputs = executor.map("count-label-pairs", functools.partial(_count_label_pairs, partition, truth), tasks)
    shifted_codes, classes, counts = map(np.concatenate, zip(*outputs, strict=True))
    shifted_codes, classes, counts = sum_by_pair(shifted_codes, classes, len(truth.labels), counts)
    communities = shifted_codes - 1
    class_sizes = np.bincount(classes, counts)
    is_labelled = communities >= 0
    singleton_count = counts[~is_labelled].sum()
    communities, classes, counts = communities[is_labelled], classes[is_labelled], counts[is_labelled]
    community_sizes = np.bincount(communities, counts, len(partition.labels))
    nmi, ami = _compute_mutual_information_scores(community_sizes, class_sizes, counts, singleton_count)

    f1_scores = 2 * counts / (community_sizes[communities] + class_sizes[classes])
    class_f1_scores = np.zeros(len(class_sizes))
    np.maximum.at(class_f1_scores, classes, f1_scores)
    order = np.lexsort((-f1_scores, communities))
    matched_communities, first_indices = np.unique(communities[order], return_index=True)
    best_matches = np.full(len(community_sizes), -1)
    best_matches[matched_communities] = classes[order[first_indices]]
    best_f1_scores = np.full(len(community_sizes), np.nan)
    best_f1_scores[matched_communities] = f1_scores[order[first_indices]]
    community_f1 = best_f1_scores[matched_communities].mean() if len(matched_communities) else 0.0
    f1 = float(community_f1 + class_f1_scores[class_sizes > 0].mean()) / 2
    return Agreement(nmi, ami, f1, best_matches, best_f1_scores)


def _count_label_pairs(partition: Partition, truth: Partition, task: tuple[int, RowRange]) -> tuple[Array, ...]:
    """Return the distinct pairs of community code + 1 and true class in the rows of `task`, and their counts."""
    side_index, rows = task
    communities = partition.codes[side_index].read(rows)[:, 0]
    classes = truth.codes[side_index].read(rows)[:, 0]
    return sum_by_pair(communities[classes >= 0] + 1, classes[classes >= 0], len(truth.labels), None)


def _compute_mutual_information_scores(
    community_sizes: Array, class_sizes: Array, cell_counts: Array, singleton_count: float
) -> tuple[float, float]:
    """Return NMI and AMI, both normalised by the mean of the two entropies."""
    node_count = class_sizes.sum()
    group_count = np.count_nonzero(community_sizes) + singleton_count
    if group_count == np.count_nonzero(class_sizes) == len(cell_counts) + singleton_count:
        return 1.0, 1.0  # the partitions are equal, and the formulas may be 0 / 0
    singleton_entropy = singleton_count * compute_entropy(np.ones(1), node_count)
    entropy_sum = compute_entropy(community_sizes, node_count) + compute_entropy(class_sizes, node_count)
    entropy_sum += singleton_entropy
    information = max(entropy_sum - compute_entropy(cell_counts, node_count) - singleton_entropy, 0.0)
    # There are at most √(2 × node_count) distinct sizes, however many communities there are.
    sizes, multiplicities = np.unique(community_sizes[community_sizes > 0], return_counts=True)
    distinct_class_sizes, class_multiplicities = np.unique(class_sizes[class_sizes > 0], return_counts=True)
    cell_information = _compute_expected_cell_information(np.append(sizes, 1), distinct_class_sizes, node_count)
    expected_information = np.append(multiplicities, singleton_count) @ cell_information @ class_multiplicities
    ami = (information - expected_information) / (entropy_sum / 2 - expected_information)
    return float(2 * information / entropy_sum), float(ami)


@jit_kernel
def _compute_expected_cell_information(row_sizes: Array, column_sizes: Array, total: float) -> Array:
    """Return the expected term of the mutual information, in bits, for each pair of sizes under random labels.

    A cell's count is hypergeometric. Its probabilities follow by recurrence from the mode, which avoids the
    cancellation in differences of log-factorials.
    """
    information = np.empty((len(row_sizes), len(column_sizes)))
    for row in range(len(row_sizes)):
        for column in range(len(column_sizes)):
            a, b = row_sizes[row], column_sizes[column]
            mode = np.floor((a + 1) * (b + 1) / (total + 2))
            weight_sum = 0.0
            weighted_information = 0.0
            for direction in (1.0, -1.0):
                count, weight = mode, 1.0
                while weight > _NEGLIGIBLE_PROBABILITY:
                    if count != mode or direction > 0:
                        weight_sum += weight
                        if count > 0:
                            weighted_information += weight * count / total * np.log2(total * count / (a * b))
                    if direction > 0:
                        weight *= (a - count) * (b - count) / ((count + 1) * (total - a - b + count + 1))
                    else:
                        weight *= count * (total - a - b + count) / ((a - count + 1) * (b - count + 1))
                    count += direction
            information[row, column] = weighted_information / weight_sum
    return information
