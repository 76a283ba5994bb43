"""Cross-validation on the seeds. A held-out seed ranks like a typical member, which estimates the community's size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import BlockRows, Tall
from ...runtime.partitioning import RowRange
from ...tables.sample_sort import round_for_ties
from ..random_walk import RandomWalk, gather_values

MAX_FOLDS = 5
_MAX_SCANNED_THRESHOLDS = 16  # up to this number of thresholds, one scan per threshold is faster than one sort


class SeedFold(NamedTuple):
    """One fold of the seeds of a query."""

    query_index: int
    rows: Array  # the row indices of the seeds in this fold
    training_rows: Array  # the row indices of the seeds in the query's other folds


def assign_folds(walk: RandomWalk, seed_sets: Sequence[Array]) -> list[SeedFold]:
    """Assign the seeds of each of `seed_sets` round-robin to up to `MAX_FOLDS` folds.

    Seeds without edges are skipped. If no seed of a set has an edge, its first seed forms the only fold.
    """
    folds = []
    for query_index, (rows, degrees) in enumerate(zip(seed_sets, gather_values(walk.degrees, seed_sets), strict=True)):
        active_rows = rows[degrees > 0] if degrees.any() else rows[:1]
        fold_count = min(len(active_rows), MAX_FOLDS)
        for fold_index in range(fold_count):
            selection = slice(fold_index, None, fold_count)
            folds.append(SeedFold(query_index, active_rows[selection], np.delete(active_rows, selection)))
    return folds


def rank_held_out_seeds(distances: Tall, folds: Sequence[SeedFold], seed_sets: Sequence[Array]) -> list[Array]:
    """Rank the seeds of `folds[j]` among the non-seeds by column j of `distances`, computed from its training seeds.

    A seed at an infinite distance carries no information about the community's size, and is omitted.
    """
    seed_distances = gather_values(distances, [fold.rows for fold in folds])
    thresholds = [round_for_ties(values[np.isfinite(values)]) for values in seed_distances]
    excluded_rows = [seed_sets[fold.query_index] for fold in folds]
    closer_counts = distances.reduce(_count_closer_nodes, BlockRows, thresholds, excluded_rows, merge=_add_count_lists)
    return [1 + counts for counts in closer_counts]


def group_ranks_by_query(fold_ranks: Sequence[Array], folds: Sequence[SeedFold], query_count: int) -> list[Array]:
    """Concatenate the `fold_ranks` of each query's `folds`."""
    ranks_by_query = [[np.empty(0, np.int64)] for _ in range(query_count)]
    for fold, ranks in zip(folds, fold_ranks, strict=True):
        ranks_by_query[fold.query_index].append(ranks)
    return [np.concatenate(query_ranks) for query_ranks in ranks_by_query]


def _count_closer_nodes(
    distances: Array, block_rows: RowRange, thresholds: list[Array], excluded_rows: list[Array]
) -> list[Array]:
    """Count the values in column j of `distances` below each of `thresholds[j]`, apart from `excluded_rows[j]`."""
    counts = []
    for column, column_thresholds in enumerate(thresholds):
        values = round_for_ties(distances[:, column])
        rows = excluded_rows[column]
        values[rows[(block_rows.start <= rows) & (rows < block_rows.stop)] - block_rows.start] = np.inf
        if len(column_thresholds) <= _MAX_SCANNED_THRESHOLDS:
            counts.append(np.array([np.count_nonzero(values < threshold) for threshold in column_thresholds], np.int64))
        else:
            counts.append(np.searchsorted(np.sort(values[values < column_thresholds.max()]), column_thresholds))
    return counts


def _add_count_lists(left: list[Array], right: list[Array]) -> list[Array]:
    return [left_counts + right_counts for left_counts, right_counts in zip(left, right, strict=True)]
