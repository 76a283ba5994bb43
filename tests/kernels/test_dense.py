"""The dense kernels match NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from distfactor.kernels import dense


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row_count", [10, 4096, 9001])
def test_dense_kernels_match_numpy(rng, row_count, dtype):
    blocks = [rng.normal(size=(row_count, width)).astype(dtype) for width in (3, 1, 6)]
    stacked = np.hstack(blocks).astype(float)
    coefficients = rng.normal(size=(10, 5))
    eps = np.finfo(dtype).eps
    assert_allclose(dense.inner(blocks, blocks[1:]), stacked.T @ stacked[:, 3:], atol=4 * eps * row_count)
    assert_allclose(dense.combine_columns(blocks, coefficients), stacked @ coefficients, atol=40 * eps)


@pytest.mark.parametrize(("left_width", "right_width"), [(1, 1), (16, 2), (17, 1), (33, 7), (50, 40)])
def test_dense_kernels_are_exact_on_integers_at_any_width(rng, left_width, right_width):
    left = rng.integers(-9, 10, (1500, left_width)).astype(np.float32)
    right = rng.integers(-9, 10, (1500, right_width)).astype(np.float32)
    assert np.array_equal(dense.inner([left], [right]), left.T @ right)
    assert np.array_equal(dense.combine_columns([left], right[:left_width]), left @ right[:left_width])


def test_random_block_is_independent_of_partitioning():
    full_block = dense.generate_random_block(0, 1000, 3, 7, float)
    assert np.array_equal(full_block[300:700], dense.generate_random_block(300, 700, 3, 7, float))
    assert_allclose(full_block.T @ full_block / 1000, np.eye(3), atol=0.12)
