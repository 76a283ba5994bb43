"""Connected components with enough tasks that the rows are hooked first."""

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.csgraph import connected_components

import distfactor
from distfactor.graph.components import find_components


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("mean_degree", [0.3, 1.1, 6])
def test_hooked_components_match_scipy(is_symmetric, mean_degree, rng):
    node_count = 3000
    matrix = scipy.sparse.random_array((node_count, node_count), density=mean_degree / node_count / 2, rng=rng)
    matrix = matrix + matrix.T if is_symmetric else matrix
    expected_count, expected_labels = connected_components(matrix, directed=False)
    with distfactor.configure(threads=7, bucket_rows=130):
        graph = distfactor.read_graph(matrix, kind="undirected" if is_symmetric else "directed")
        components = find_components(graph, two_sided=False)
    _, lowest_nodes, sizes = np.unique(expected_labels, return_index=True, return_counts=True)
    np.testing.assert_array_equal(components.rows.read_range(0, node_count)[:, 0], lowest_nodes[expected_labels])
    assert (components.count, components.largest_size) == (expected_count, sizes.max())
