"""The sparse product matches SciPy, with and without propagation blocking."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import distfactor
from distfactor.engine import Tall
from distfactor.kernels import spmm_compensated, spmm_propagation
from distfactor.kernels.spmm import accumulate_block_products, accumulate_product


def multiply_graph(graph, x, transpose=False):
    """Return the matrix of `graph`, or its transpose, times the array `x`, computed in a session."""
    with graph.session("test", 8 * x.shape[1]) as session:
        matrix = graph.matrix(session).T if transpose else graph.matrix(session)
        return (matrix @ Tall.from_array(session, matrix.columns, x)).to_array()


def load_all_tiles(matrix, bucket_rows):
    """Return `matrix` as one `TileBlock` with tiles of `bucket_rows`, and the range of all its columns."""
    with distfactor.configure(bucket_rows=bucket_rows):
        graph = distfactor.read_graph(matrix)
    rows, columns = (axis.get_range(0, axis.bucket_count) for axis in (graph.rows.axis, graph.columns.axis))
    return graph.rows.tiles.load_rows(rows), columns


@pytest.fixture
def no_propagation_size_threshold(monkeypatch):
    """`_MIN_INPUT_BYTES` set to 0, so that propagation blocking can apply to an input of any size."""
    monkeypatch.setattr(spmm_propagation, "_MIN_INPUT_BYTES", 0)


@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    width=st.sampled_from([1, 2, 3, 8, 19]),
    bucket_rows=st.integers(5, 100),
    weighted=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_product_matches_scipy_for_any_tiling(shape, width, bucket_rows, weighted, seed):
    rng = np.random.default_rng(seed)
    matrix = (rng.random(shape) < 0.2) * (rng.normal(size=shape) if weighted else 1.0)
    matrix[0, 0] = 1
    right_block = rng.normal(size=(shape[1], width))
    left_block = rng.normal(size=(shape[0], width))
    with distfactor.configure(bucket_rows=bucket_rows):
        graph = distfactor.read_graph(scipy.sparse.csr_array(matrix))
        assert_allclose(multiply_graph(graph, right_block), matrix @ right_block, atol=1e-12)
        assert_allclose(multiply_graph(graph, left_block, transpose=True), matrix.T @ left_block, atol=1e-12)


def test_product_matches_scipy_with_129_by_129_tiles(execution_backend, rng):
    size = 129 * 16
    matrix = scipy.sparse.random_array((size, size), density=0.01, rng=rng).tocsr()
    x = rng.normal(size=(size, 4))
    with distfactor.configure(bucket_rows=16):
        graph = distfactor.read_graph(matrix)
        assert graph.rows.axis.bucket_count == graph.columns.axis.bucket_count == 129
        assert_allclose(multiply_graph(graph, x), matrix @ x, atol=1e-12)


def test_float32_product_is_accurate_for_high_degree_row():
    size = 1_000_000
    matrix = scipy.sparse.csr_array((np.ones(size), (np.zeros(size, int), np.arange(size))), (2, size))
    actual = multiply_graph(distfactor.read_graph(matrix), np.full((size, 2), 0.1, np.float32))
    assert_allclose(actual, [[size * 0.1] * 2, [0, 0]], rtol=3e-5)  # a sequential float32 sum has an error of 1 %


@pytest.mark.usefixtures("no_propagation_size_threshold")
@pytest.mark.parametrize(("width", "dtype", "weighted"), [(4, np.float32, False), (1, np.float64, True)])
def test_propagation_blocking_matches_scipy(rng, width, dtype, weighted):
    matrix = (rng.random((2500, 9001)) < 0.001) * (rng.integers(1, 9, (2500, 9001)) if weighted else 1)
    matrix[1234, ::3] = 1  # a high-degree row
    matrix[300:500] = 0
    matrix = scipy.sparse.csr_array(matrix.astype(float))
    tiles, columns = load_all_tiles(matrix, 100)
    x = rng.integers(-99, 99, (9001, width)).astype(dtype)
    assert len(spmm_propagation.plan_propagation_ranges(tiles, tiles.offsets, x[0].nbytes)) == 3
    product = accumulate_product(None, tiles, columns, x)
    assert np.array_equal(product, matrix @ x)
    assert np.array_equal(accumulate_product(product, tiles, columns, x), 2 * matrix @ x)
    for bucket_ranges in ([range(0, 40), range(40, 41), range(41, 91)], [range(3, 30), range(60, 91)]):
        column_blocks = [columns.axis.get_range(buckets.start, buckets.stop) for buckets in bucket_ranges]
        mask = np.isin(np.arange(9001) // 100, np.concatenate(bucket_ranges))
        sparse_tiles = tiles.select_entries(mask[tiles.to_coordinates()[1]])
        blocks = [(block, x[block.start : block.stop].copy()) for block in column_blocks]
        assert np.array_equal(accumulate_block_products(None, sparse_tiles, blocks), matrix @ (x * mask[:, None]))


@pytest.mark.usefixtures("no_propagation_size_threshold")
@pytest.mark.parametrize("weighted", [False, True])
def test_compensated_product_is_exact_with_propagation_blocking(rng, weighted):
    matrix = (rng.random((2500, 9001)) < 0.001) * (rng.integers(1, 9, (2500, 9001)) if weighted else 1)
    tiles, columns = load_all_tiles(scipy.sparse.csr_array(matrix.astype(float)), 100)
    x = rng.integers(2**52, size=(9001, 1))
    assert len(spmm_propagation.plan_propagation_ranges(tiles, tiles.offsets, 8)) == 3
    sums = spmm_compensated.accumulate_compensated_product(None, tiles, columns, x.astype(float)).astype(np.int64)
    assert sums[:, 1].any() and np.array_equal(sums.sum(axis=1), matrix @ x[:, 0])


@pytest.mark.usefixtures("no_propagation_size_threshold")
def test_propagation_blocking_is_skipped_for_band_matrix_with_mostly_empty_tiles():
    tiles, _ = load_all_tiles(scipy.sparse.diags_array([np.ones(4999)] * 2, offsets=[-1, 1]), 100)
    assert not spmm_propagation.plan_propagation_ranges(tiles, tiles.offsets, 8)
