import pytest

import distfactor
from tests.support import generate_planted_edges, index_by_id


@pytest.fixture(scope="package")
def edges(tmp_path_factory):
    """A directory with the edges of a planted-partition graph in four Parquet files."""
    directory = tmp_path_factory.mktemp("edges")
    frame = generate_planted_edges(3000, 4, 40_000)
    for index in range(4):
        frame.iloc[index::4].to_parquet(directory / f"part-{index}.parquet", index=False)
    return directory


@pytest.fixture(scope="package")
def baseline_nodes(edges):
    """The nodes table of an in-process `vsp --rank 4 --tol 1e-9` without failures."""
    return index_by_id(distfactor.vsp(edges, 4, tol=1e-9).nodes)
