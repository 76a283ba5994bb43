"""The choice between a wider block and float64, when the singular values span a wide range."""

import numpy as np
import scipy.sparse

import distfactor


def test_values_below_float32_rounding_do_not_widen_the_block(rng):
    """Widening the block up to the rank, before the fallback to float64, takes over 200 passes."""
    expected_values = np.arange(1.0, 2501) ** -1.5
    matrix = scipy.sparse.csr_array((expected_values, (rng.permutation(2500), np.arange(2500))))
    result = distfactor.svd(matrix, 120)
    np.testing.assert_allclose(result.singular_values, expected_values[:120], rtol=1e-4)
    assert result.passes <= 100
