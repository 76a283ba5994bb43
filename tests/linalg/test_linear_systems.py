"""Iterative refinement and its correction solvers, against dense and exact arithmetic."""

import functools
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import distfactor
from distfactor.engine import Tall
from distfactor.kernels import cg_updates
from distfactor.linalg.linear_systems import iterative_refinement
from distfactor.linalg.linear_systems.approximate_cholesky import solve_with_factorization
from distfactor.linalg.linear_systems.bicgstab import solve_bicgstab
from distfactor.linalg.linear_systems.cg import solve_cg
from distfactor.linalg.linear_systems.dirichlet_system import DirichletSystem
from distfactor.linalg.linear_systems.gmres import solve_gmres
from distfactor.linalg.linear_systems.iterative_refinement import GMRES_RESTART, solve_system
from distfactor.walks.random_walk import open_random_walk
from tests.walks.dense import build_cycle, compute_transition_matrix, generate_random_graph


def to_tall(walk, array):
    """Return `array` as a tall matrix over the nodes of `walk`, with the row-major blocks that the solvers use."""
    return Tall.from_array(walk.session, walk.degrees.axis, array).map(np.ascontiguousarray)


@pytest.mark.parametrize(
    ("kind", "solver"),
    [
        pytest.param("undirected", solve_cg, id="cg"),
        pytest.param("undirected", solve_with_factorization, id="cholesky"),
        pytest.param("directed", solve_bicgstab, id="bicgstab"),
        pytest.param("directed", functools.partial(solve_gmres, restart=GMRES_RESTART), id="gmres"),
        pytest.param("directed", solve_with_factorization, id="ilu"),
    ],
)
def test_solver_without_fallback_handles_per_column_masks_and_discounts(rng, monkeypatch, kind, solver):
    monkeypatch.setattr(iterative_refinement, "_choose_solvers", lambda _: [solver])
    matrix = generate_random_graph(rng, kind, 90, 5, weighted=True) + build_cycle(90)
    free_mask = rng.random((90, 4)) < 0.9
    discounts = np.array([1, 1, 0.9, 0.3])
    b = rng.normal(size=(90, 4)) * free_mask * [1, 0, 1, 1]
    with open_random_walk(distfactor.read_graph(matrix), "solve", 4, 10_000) as walk:
        system = DirichletSystem(walk.transitions, to_tall(walk, free_mask), discounts)
        solution = solve_system(
            system, to_tall(walk, b), lambda _: np.full(4, 1e-12), max_passes=10_000, checkpoint_key="test"
        )
        actual = solution.x.to_array()
    assert (solution.residual_norms <= 1e-12).all()
    for column, discount in enumerate(discounts):
        dense_system = np.eye(90) - discount * compute_transition_matrix(matrix) * free_mask[:, [column]]
        assert_allclose(actual[:, column], np.linalg.solve(dense_system, b[:, column]), atol=1e-10)


def test_compute_residual_avoids_cancellation_for_solution_near_1e14(rng):
    matrix = generate_random_graph(rng, "directed", 30, 6, weighted=True) + build_cycle(30)
    x = 1e14 + rng.normal(size=(30, 1))
    with open_random_walk(distfactor.read_graph(matrix), "residual", 1, 1) as walk:
        system = DirichletSystem(walk.transitions, to_tall(walk, np.ones((30, 1), bool)), np.ones(1))
        actual = system.compute_residual(to_tall(walk, np.ones((30, 1))), to_tall(walk, x)).to_array()
    to_fractions = np.vectorize(Fraction, [object])
    exact_matrix = to_fractions(matrix)
    exact_x = to_fractions(x)
    expected = 1 - exact_x + exact_matrix @ exact_x / exact_matrix.sum(axis=1, keepdims=True)
    assert_allclose(actual, expected.astype(float), atol=1e-13)


def test_cg_needs_at_most_one_extra_pass_for_mean_below_target(rng):
    """In later refinement steps, b can be a sparse vector plus a constant below the residual target."""
    node_count = 20_000
    adjacency = scipy.sparse.random_array((node_count, node_count), density=8 / node_count, rng=rng)
    adjacency = adjacency + scipy.sparse.eye_array(node_count, k=1)
    graph = distfactor.read_graph(((adjacency + adjacency.T) > 0).astype(float))
    nodes = np.arange(node_count)[:, None]
    free_mask = nodes > 0
    pass_counts = []
    for mean in (0, 0.15):
        b = mean * free_mask + 8.0 * (nodes == 77)
        with open_random_walk(graph, "solve", 1, 100) as walk:
            system = DirichletSystem(walk.transitions, to_tall(walk, free_mask), np.ones(1))
            solution = solve_system(system, to_tall(walk, b), np.ones_like, max_passes=100, checkpoint_key="test")
            assert solution.residual_norms <= 1
            pass_counts.append(walk.session.passes)
    assert pass_counts[1] <= pass_counts[0] + 1


def test_update_iterates_does_not_modify_search_direction(rng):
    """Other blocks may still be reading p for their part of the product."""
    x, z, p, q = rng.normal(size=(4, 300, 2))
    original_p = p.copy()
    expected = [x + 2 * p, z - 2 * q, z - 2 * q + 3 * p]
    assert_allclose(cg_updates.update_iterates(x, z, p, q, p < np.inf, np.array([[2.0, 0, 3]] * 2)), expected)
    assert_array_equal(p, original_p)
