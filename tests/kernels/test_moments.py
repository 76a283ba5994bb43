"""The moment kernels match NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from distfactor.kernels.moments import sum_moments, unpack_moments


@pytest.mark.parametrize(("row_count", "rank"), [(1, 1), (255, 2), (256, 3), (700, 7), (1025, 16), (40, 32)])
@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-12), (np.float32, 1e-4)])
def test_moments_summed_over_two_blocks_match_numpy(row_count, rank, dtype, atol):
    x = np.random.default_rng(row_count).uniform(-1, 1, (2 * row_count, rank)).astype(dtype)
    a, b = np.triu_indices(rank)
    products = 4 * x[:, a].astype(float) * x[:, b]
    sums = sum_moments(x[:row_count], 2.0) + sum_moments(np.asfortranarray(x[row_count:]), 2.0)
    second_moments, fourth_moments = unpack_moments(sums / len(x), rank)
    assert_allclose(second_moments, products.mean(axis=0), rtol=0, atol=atol)
    assert_allclose(fourth_moments, products.T @ products / len(x), rtol=0, atol=atol)
