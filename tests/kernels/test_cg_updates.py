"""The fused conjugate gradient kernels match NumPy."""

import numpy as np
import pytest

from distfactor.kernels import cg_updates


@pytest.mark.parametrize("width", cg_updates.SUPPORTED_WIDTHS)
@pytest.mark.parametrize("row_count", [1, 8, 301])
def test_apply_system_and_reduce_matches_numpy(row_count, width):
    rng = np.random.default_rng(0)
    sums, p, z = rng.normal(size=(3, row_count, width))
    degrees = rng.integers(4, size=(row_count, 1)).astype(float)
    discounts = rng.random(width)
    sums = sums * (degrees > 0)
    free_mask = (rng.random((row_count, width)) < 0.8) & (degrees > 0)
    q = (p - discounts * sums / np.maximum(degrees, 1)) * free_mask
    expected = [(degrees * term).sum(axis=0) for term in (z * p, p * q, z * z, z * q, q * q, z, q)]
    actual_q, reductions = cg_updates.apply_system_and_reduce(sums, p, z, degrees, free_mask, discounts)
    np.testing.assert_allclose(actual_q, q, atol=1e-14)
    np.testing.assert_allclose(reductions, [*expected, np.abs(z).max(axis=0)], atol=1e-11)
