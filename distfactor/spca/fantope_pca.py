"""`fantope_pca`: a sparse principal subspace from a convex relaxation."""

from typing import Any

import numpy as np

from ..errors import ConvergenceError
from ..options import check_fraction, check_integer, check_positive, validate_options
from ..results.result import serialize_options
from .data.dataset import open_dataset
from .penalized.fantope_admm import MAX_FEATURE_COUNT, MAX_ITERATIONS, extract_loadings, solve_penalized_fantope
from .result import FantopeResult
from .result_tables import build_memory_table, build_result_tables, name_columns


@validate_options
def fantope_pca(
    data: Any,
    rank: int,
    *,
    penalty: float,
    covariance: bool | None = None,
    center: bool = True,
    scale: bool = False,
    tol: float = 1e-6,
    max_iterations: int = MAX_ITERATIONS,
) -> FantopeResult:
    """Estimate a sparse principal subspace of up to 1,000 features by a convex problem, which has no local optima.

    Args:
        data: As for `sparse_pca`.
        rank: The dimension of the subspace.
        penalty: The weight of the projection matrix's 1-norm, in units of variance.
        covariance: Whether the input is a covariance or correlation matrix.
        center: Subtract each column's mean.
        scale: Scale each column to variance 1.
        tol: The relative gap between the objective and its upper bound at which to stop.
        max_iterations: The iteration limit. `ConvergenceError` is raised if the gap then still exceeds tol.
    """
    check_positive("penalty", penalty)
    check_fraction("tol", tol)
    check_integer("max_iterations", max_iterations)
    with open_dataset(data, covariance, center, scale, 0, {"fantope_pca": MAX_FEATURE_COUNT}, rank) as dataset:
        dataset.covariance.compute_spectrum(rank)  # raises if the covariance has a lower rank
        covariance_matrix = dataset.covariance.to_dense()
        varying_columns = np.flatnonzero(covariance_matrix.diagonal() > 0)
        block = covariance_matrix[np.ix_(varying_columns, varying_columns)]
        solution = solve_penalized_fantope(block, rank, penalty, tol, max_iterations)
        if not solution.converged:
            raise ConvergenceError(
                f"At max_iterations={max_iterations:,} the objective is {solution.lower_bound:.9g}, with upper bound "
                f"{solution.upper_bound:.9g}, so the duality gap exceeds tol={tol:g}. Increase max_iterations or tol."
            )
        loadings = extract_loadings(solution.projection, block, rank)
        summary, tables = build_result_tables(dataset, varying_columns, loadings, block)
    projection = np.zeros(covariance_matrix.shape)
    projection[np.ix_(varying_columns, varying_columns)] = solution.projection
    tables["projection"] = build_memory_table(**name_columns("p", projection))
    summary |= {
        "options": serialize_options(
            rank=rank, penalty=penalty, covariance=bool(covariance), center=center, scale=scale, tol=tol
        ),
        "penalty": float(penalty),
        "iterations": solution.iteration_count,
        "objective": solution.lower_bound,
        "upper_bound": solution.upper_bound,
    }
    return FantopeResult(summary, tables)
