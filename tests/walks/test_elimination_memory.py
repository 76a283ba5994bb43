"""Convergence of `hitting_times` when elimination runs under a memory limit."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distfactor
from tests.support import index_by_id


@pytest.mark.parametrize("threads", [1, 2])
def test_long_path_converges_for_any_thread_count(threads):
    """Under this memory_limit, elimination needs more than half of the memory that the session leaves to tasks."""
    node_count = 30_000
    edges = pd.DataFrame({"src": np.arange(1, node_count), "dst": np.arange(node_count - 1)})
    with distfactor.configure(memory_limit="610MB", threads=threads):
        times = index_by_id(distfactor.hitting_times(edges, [0], max_passes=500).nodes)["hitting_time"]
    distance = np.arange(node_count)
    assert_allclose(times, distance * (2 * (node_count - 1) - distance), rtol=0, atol=0.01)
