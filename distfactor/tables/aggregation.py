"""Sums by pairs of integer keys."""

import numpy as np

from .._typing import Array


def sum_by_pair(rows: Array, columns: Array, column_count: int, weights: Array | None) -> tuple[Array, Array, Array]:
    """Return the distinct pairs of the non-negative `rows` and `columns` in order, and each one's sum of `weights`.

    `weights` of None counts the pairs. A pair whose sum is 0 is omitted.
    """
    keys = rows.astype(np.int64) * column_count + columns
    distinct_keys = None
    if keys.max(initial=0) > 4 * len(keys):  # a dense table of the keys would be slower than sorting them
        distinct_keys, keys = np.unique(keys, return_inverse=True)
    sums = np.bincount(keys, weights).astype(np.float64)
    indices = np.flatnonzero(sums)
    pair_rows, pair_columns = np.divmod(indices if distinct_keys is None else distinct_keys[indices], column_count)
    return pair_rows, pair_columns, sums[indices]
