"""Matrix-free operators and orthonormalisation, against dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distfactor
from distfactor.engine import Tall
from distfactor.linalg.operators import CenteredOperator, DeflatedOperator, GramOperator
from distfactor.linalg.orthonormal import orthonormalize


@pytest.mark.parametrize("name", ["sparse", "scaled", "centered", "gram", "deflated"])
def test_operator_and_transpose_match_dense_matrix(execution_backend, rng, name):
    dense = rng.normal(size=(150, 90)) * (rng.random((150, 90)) < 0.2)
    row_scale = rng.random((150, 1))
    column_scale = rng.random((90, 1))
    locked_vectors = np.linalg.qr(rng.normal(size=(90, 2)))[0]
    projector = np.eye(90) - locked_vectors @ locked_vectors.T
    centered = dense - dense.mean(axis=0) - dense.mean(axis=1, keepdims=True) + dense.mean()
    graph = distfactor.read_graph(dense)
    with graph.session("test", 64) as session:
        sparse_operator = graph.matrix(session)

        def to_tall(array):
            """Return `array` as a tall matrix over the operator axis whose size is `len(array)`."""
            return Tall.from_array(
                session, sparse_operator.rows if len(array) == 150 else sparse_operator.columns, array
            )

        operator, expected = {
            "sparse": (sparse_operator, dense),
            "scaled": (
                sparse_operator.with_scales(to_tall(row_scale), to_tall(column_scale)),
                row_scale * dense * column_scale.T,
            ),
            "centered": (CenteredOperator(sparse_operator), centered),
            "gram": (GramOperator(sparse_operator), dense.T @ dense),
            "deflated": (
                DeflatedOperator(GramOperator(sparse_operator), to_tall(locked_vectors)),
                projector @ dense.T @ dense @ projector,
            ),
        }[name]
        for actual_operator, expected_matrix in [(operator, expected), (operator.T, expected.T)]:
            x = rng.normal(size=(expected_matrix.shape[1], 3))
            assert_allclose((actual_operator @ to_tall(x)).to_array(), expected_matrix @ x, atol=1e-11)


def test_orthonormalize_completes_rank_deficient_block(rng):
    graph = distfactor.read_graph(np.eye(200))
    x = rng.normal(size=(200, 2)) @ np.array([[1, 1e-9, 2, 0], [0, 1e-9, 2, 0]])
    with graph.session("test", 64) as session:
        basis = orthonormalize(Tall.from_array(session, graph.rows.axis, x)).to_array()
    assert_allclose(basis.T @ basis, np.eye(4), atol=1e-12)
    assert_allclose(basis @ (basis.T @ x), x, atol=1e-12)
