"""The packed-key argsort of the distributed sample sort."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distfactor.tables.sample_sort import _argsort_table


@pytest.mark.parametrize("kind", [None, "stable"])
@given(st.integers(0, 1000), st.integers(1, 600))
def test_argsort_table_orders_by_low_key_bits_before_ids(kind, seed, size):
    rng = np.random.default_rng(seed)
    keys = rng.choice([-np.inf, -3.0, -1e-300, 0.0, 1e-300, 1.0, 7.5, np.inf], size)
    keys = keys * (1 + 2.0**-48 * rng.integers(1 + size // 4, size=size))
    ids = rng.permutation(size)
    assert _argsort_table(pa.table({"key": keys, "node": ids}), kind).tolist() == np.lexsort((ids, keys)).tolist()
