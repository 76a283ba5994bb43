"""Loading a cached kernel imports neither `numba.np.linalg` nor `scipy.linalg`, which are slow to import."""

import subprocess
import sys

import pytest

import distfactor
from tests.support import generate_planted_edges

SVD_PROGRAM = """import sys, distfactor
print(distfactor.svd(sys.argv[1], 4).singular_values[0], {"numba.np.linalg", "scipy.linalg"} & set(sys.modules))"""


@pytest.fixture
def edges(tmp_path):
    """A directory with a planted partition edge list in four Parquet files."""
    edge_list = generate_planted_edges(3000, 4, 40_000)
    for index in range(4):
        edge_list.iloc[index::4].to_parquet(tmp_path / f"part-{index}.parquet", index=False)
    return tmp_path


def test_cached_kernels_do_not_import_numba_linalg_or_scipy_linalg(edges):
    expected = distfactor.svd(edges, 4).singular_values[0]
    output = subprocess.check_output([sys.executable, "-c", SVD_PROGRAM, edges], text=True)
    assert output.split() == [str(expected), "set()"]
