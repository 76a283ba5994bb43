"""Other libraries' truncated SVDs, and the selection of the fastest one that reaches distfactor's tolerance."""

import functools
import importlib.util
import math
from contextlib import suppress

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import eigsh, svds

from tests.benchmarks.reference.threaded_product import ThreadedOperator
from tests.benchmarks.reference.tuning import tune_peer

TOL = 1e-4


def normalize_matrix(matrix):
    """Scale the rows and columns of the CSR `matrix` by the inverse square roots of their regularised degrees."""
    row_scales, column_scales = (
        (degrees + degrees.mean()) ** np.float32(-0.5) for degrees in (matrix.sum(1), matrix.sum(0))
    )
    data = matrix.data * np.repeat(row_scales, np.diff(matrix.indptr)) * column_scales[matrix.indices]
    return scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def compute_max_residual(matrix, u, values, v):
    """Return the largest relative residual of the triplets `(u, values, v)`, in float64 for every solver."""
    operator = ThreadedOperator(matrix.astype(float))
    norms = np.linalg.norm(operator @ v.astype(float, order="C") - u * values, axis=0)
    if u is not v:  # an eigensolver's two residuals are equal
        norms = np.maximum(norms, np.linalg.norm(operator.T @ u.astype(float, order="C") - v * values, axis=0))
    return (norms / np.abs(values)).max()


def list_solvers(is_symmetric, true_singular_values):
    """Return the SVD solvers by name, as functions from a float32 matrix to `(u, values, v)`.

    `true_singular_values` determine the rank, and PRIMME's tolerance.
    """
    rank = len(true_singular_values)

    def run_eigensolver(solve, matrix, **options):
        """Run the symmetric eigensolver `solve` on `matrix`, and return `(vectors, eigenvalues, vectors)`."""
        eigenvalues, vectors = solve(matrix, rank, **options)
        return vectors, eigenvalues, vectors

    def run_svd_solver(solve, matrix, **options):
        """Run the SVD solver `solve` on `matrix`, and return `(u, values, v)`."""
        u, values, vt = solve(matrix, rank, **options)
        return u, values, vt.T

    # ARPACK tests convergence only at restarts, so a looser tolerance may still meet TOL. svds squares its tolerance.
    solvers = {}
    if is_symmetric:
        for tol in (TOL, 10 * TOL):
            solvers[f"eigsh, tol {tol:g}"] = functools.partial(run_eigensolver, eigsh, tol=tol, rng=0)
    else:
        for tol in (0.01, 0.03):
            solvers[f"svds, tol {tol:.1g}"] = functools.partial(run_svd_solver, svds, tol=tol, rng=0)
        solvers["svds, PROPACK"] = functools.partial(
            run_svd_solver, svds, tol=TOL**0.5, rng=0, solver="propack", maxiter=20 * rank + 100
        )
    if importlib.util.find_spec("primme"):
        import primme

        options = {"tol": TOL * true_singular_values[-1] / true_singular_values[0], "which": "LM"}
        if is_symmetric:
            solvers["PRIMME"] = functools.partial(run_eigensolver, primme.eigsh, sigma=0, **options)
        else:
            solvers["PRIMME"] = functools.partial(run_svd_solver, primme.svds, **options)
    return solvers


def find_fastest_solver(matrix, is_symmetric, true_singular_values, timeout_seconds=math.inf, configuration=None):
    """Return the trial of the fastest solver whose residuals and singular value errors are within `TOL`.

    The first solver selects the configuration of threads, unless `configuration` names one. The others stop once they
    are slower than the fastest so far.
    If none meets `TOL`, the result is a trial that exceeded `timeout_seconds`, or else the most accurate one.
    """
    ranked_trials = []
    for name, solve in list_solvers(is_symmetric, true_singular_values).items():

        def run_solver(to_operator, solve=solve):
            return solve(to_operator(matrix))

        with suppress(np.linalg.LinAlgError, RuntimeError, SystemError):
            trial = tune_peer(name, run_solver, matrix.nnz, timeout_seconds, configuration)
            configuration = trial.configuration
            if trial.is_timed_out:
                ranked_trials.append(((1, 0), trial))
                continue
            u, values, v = trial.measurement.value
            value_error = np.abs(np.sort(np.abs(values))[::-1] / true_singular_values - 1).max()
            error = max(value_error, compute_max_residual(matrix, u, values, v))
            if error > TOL:
                ranked_trials.append(((2, error), trial._replace(name=f"{trial.name} (error {error:.0e})")))
            else:
                timeout_seconds = min(timeout_seconds, trial.measurement.seconds)
                ranked_trials.append(((0, trial.measurement.seconds), trial))
    return min(ranked_trials, key=lambda item: item[0])[1]
