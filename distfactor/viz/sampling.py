"""Weighted random samples of a node table. Each partition is sampled by a task, so the client never reads the table."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from .._typing import Array
from ..engine import TaskExecutor
from ..storage.arrow import to_numpy
from ..tables.partitioned_table import PartitionedTable

WeightFunction = Callable[[list[Array]], Array]  # maps the sampled columns to a weight for each row


def sample_rows(
    table: PartitionedTable,
    columns: Sequence[str],
    sample_size: int,
    compute_weights: WeightFunction | None = None,
    seed: int = 0,
) -> Array:
    """Sample up to `sample_size` rows of the numeric `columns` of `table`, without replacement.

    Rows are drawn in proportion to `compute_weights`, or uniformly if it is None. Each row gets an exponentially
    distributed key whose rate is its weight, and the smallest keys are selected (Efraimidis and Spirakis).
    """
    task = functools.partial(_sample_partition, table, columns, sample_size, compute_weights, seed)
    candidates = np.concatenate(TaskExecutor(entry_count=len(table)).map("sample-nodes", task, table.partition_ranges))
    return candidates[_find_smallest_keys(candidates[:, 0], sample_size), 1:]


def _sample_partition(
    table: PartitionedTable,
    columns: Sequence[str],
    sample_size: int,
    compute_weights: WeightFunction | None,
    seed: int,
    row_range: tuple[int, int],
) -> Array:
    """Return the `sample_size` rows in `row_range` with the smallest random keys, with the key as the first column."""
    start, stop = row_range
    values = [to_numpy(column) for column in table.read_rows(start, stop, columns).columns]
    keys = np.random.default_rng([seed, start]).exponential(size=len(values[0]))
    weights = np.ones(len(keys)) if compute_weights is None else compute_weights(values)
    eligible_rows = np.flatnonzero(weights > 0)
    keys = keys[eligible_rows] / weights[eligible_rows]
    selected_indices = _find_smallest_keys(keys, sample_size)
    return np.column_stack([keys[selected_indices], *(column[eligible_rows[selected_indices]] for column in values)])


def _find_smallest_keys(keys: Array, count: int) -> Array:
    """Return the indices of the `count` smallest `keys`, in arbitrary order."""
    return np.arange(len(keys)) if len(keys) <= count else np.argpartition(keys, count)[:count]
