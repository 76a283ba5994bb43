"""SciPy baselines for hitting times, PageRank and sweep cuts. CG runs for a precomputed iteration count."""

import contextlib
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, cg

HITTING_TIME_TOL = 0.01
MAX_ITERATIONS = 3000


class LinearSystem(NamedTuple):
    """A symmetric positive definite system, with its Jacobi preconditioner."""

    operator: LinearOperator
    rhs: np.ndarray
    preconditioner: LinearOperator


def compute_degrees(matrix):
    return matrix @ np.ones(matrix.shape[0])


def compute_degrees_and_components(matrix):
    """Return the degree and the connected component of each node of the symmetric `matrix`."""
    # The strongly connected components of a symmetric matrix are its components, and SciPy needs no transpose for them.
    return compute_degrees(matrix), connected_components(matrix, connection="strong")[1]


def build_hitting_time_system(matrix, degrees, components, seed_rows):
    """Return the Laplacian system of the hitting times of `seed_rows`, on the `components` that contain a seed."""
    free_mask = np.isin(components, components[seed_rows]).astype(float)
    free_mask[seed_rows] = 0
    free_degrees = degrees * free_mask

    def apply_laplacian(x):
        """Return (D − A) x on the rows in `free_mask`, and 0 on the others."""
        y = matrix @ x
        y *= free_mask
        return np.subtract(free_degrees * x, y, out=y)

    return _build_system(apply_laplacian, free_degrees, free_mask / np.maximum(degrees, 1))


def build_pagerank_system(matrix, degrees, seed_rows, discount):
    """Return the system whose solution is the personalised PageRank of `seed_rows` divided by `degrees`."""
    rhs = np.zeros(matrix.shape[0])
    rhs[seed_rows] = 1 / len(seed_rows)

    def apply_operator(x):
        """Return (D − `discount` · A) x, where D is the diagonal matrix of `degrees` and A is `matrix`."""
        y = matrix @ x
        y *= -discount
        y += degrees * x
        return y

    return _build_system(apply_operator, rhs, 1 / degrees)


def _build_system(matvec, rhs, inverse_diagonal):
    """Return the system with operator `matvec`, right-hand side `rhs` and Jacobi preconditioner `inverse_diagonal`."""
    shape = (len(rhs), len(rhs))
    preconditioner = LinearOperator(shape, lambda x: inverse_diagonal * x, dtype=float)
    return LinearSystem(LinearOperator(shape, matvec, dtype=float), rhs, preconditioner)


def run_cg(system, iteration_count, callback=None):
    """Return the solution of `system` after exactly `iteration_count` iterations of preconditioned CG."""
    return cg(system.operator, system.rhs, M=system.preconditioner, rtol=0, maxiter=iteration_count, callback=callback)[
        0
    ]


def compute_residual_norm(system, solution):
    """Return the infinity norm of the preconditioned residual of `solution`."""
    return np.abs(system.preconditioner @ (system.rhs - system.operator @ solution)).max()


def compute_error_bound(system, hitting_times):
    """Return an upper bound on the maximum absolute error of `hitting_times` as a solution of `system`."""
    return compute_residual_norm(system, hitting_times) * hitting_times.max()


def count_cg_iterations(system, compute_error=compute_error_bound, tol=HITTING_TIME_TOL):
    """Count the CG iterations until `compute_error` is within `tol`, so that a timed solve can skip those checks.

    Return `MAX_ITERATIONS` if CG has not converged by then.
    """
    iteration_count = 0
    next_check = 1

    def check_convergence(solution):
        """Count one iteration, and raise `StopIteration` if the error of `solution` is at most `tol`."""
        nonlocal iteration_count, next_check
        iteration_count += 1
        if iteration_count >= next_check:
            error = compute_error(system, solution)
            if error <= tol:
                raise StopIteration
            next_check += max(1, int(np.log10(error / tol)))  # an iteration gains less than a digit

    with contextlib.suppress(StopIteration):
        run_cg(system, MAX_ITERATIONS, check_convergence)
    return iteration_count


def find_sweep_cut(matrix, scores):
    """Return the prefix of the nodes, by descending `scores`, with minimum conductance and at most half the volume."""
    order = np.argsort(-scores)
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    degrees = np.diff(matrix.indptr)
    is_backward = ranks[matrix.indices] < np.repeat(ranks, degrees)
    backward_degrees = np.add.reduceat(is_backward, matrix.indptr[:-1], dtype=np.int32)
    volumes = degrees[order].cumsum()[:-1]
    cuts = (degrees - 2 * backward_degrees)[order].cumsum()[:-1]
    return order[: np.argmin((cuts / volumes)[2 * volumes <= matrix.nnz]) + 1]
