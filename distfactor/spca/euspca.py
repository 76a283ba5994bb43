"""`euspca`: L1-penalized principal components with exactly uncorrelated scores."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DistfactorWarning, InputError
from ..options import check_fraction, check_integer, check_positive, validate_options
from ..results.result import serialize_options
from ..runtime.progress import track_progress
from .cardinality.working_set import compute_principal_components
from .data.dataset import Dataset, open_dataset
from .penalized.penalty_search import solve_for_nonzeros
from .penalized.working_set import EUSPCASolution, EUSPCASolver
from .result import EUSPCAResult
from .result_tables import build_result_tables

MAX_ITERATIONS = 20_000


@track_progress("euspca")
@validate_options
def euspca(
    data: Any,
    rank: int,
    *,
    penalty: float | None = None,
    nonzero_share: float | None = None,
    covariance: bool | None = None,
    center: bool = True,
    scale: bool = False,
    starts: int | None = None,
    max_iterations: int = MAX_ITERATIONS,
    random_state: int = 0,
) -> EUSPCAResult:
    """Compute sparse principal components whose scores are exactly uncorrelated.

    Args:
        data: A matrix or table with a row for each observation, a graph, or anything else that `read_table` reads.
        rank: The number of components.
        penalty: The weight of the loadings' 1-norm, in units of variance to the power 3/2. Zero gives ordinary PCA.
        nonzero_share: Instead of a penalty, the fraction of all loadings that should be non-zero, such as 0.1.
        covariance: Whether the input is a covariance or correlation matrix. Required for a symmetric input.
        center: Subtract each column's mean. Sparse data stays sparse.
        scale: Scale each column to variance 1.
        starts: The number of starts to run to convergence. By default 10 to 30 are tried, until three agree on the
            lowest minimum. Of the slowly converging starts, only the three with the lowest objectives are continued.
        max_iterations: The iteration limit for each start.
        random_state: The random seed.
    """
    if (penalty is None) == (nonzero_share is None):
        raise InputError(
            "Pass either penalty or nonzero_share (--penalty or --nonzero-share), "
            f"not penalty={penalty} and nonzero_share={nonzero_share}."
        )
    options = _build_options(rank, covariance, center, scale, starts, max_iterations, random_state)
    if penalty is not None:
        return _solve_penalties(data, [penalty], covariance, options)[0]

    check_fraction("nonzero_share", nonzero_share, allow_one=True)
    target_fraction = float(nonzero_share or 0)
    options["nonzero_share"] = target_fraction
    with open_dataset(data, covariance, center, scale, random_state, {}, rank) as dataset:
        if target_fraction == 1:
            return _build_result(dataset, _solve_unpenalized_problem(dataset, rank), options)
        target_count = target_fraction * rank * dataset.covariance.size
        solution = solve_for_nonzeros(
            EUSPCASolver(dataset.covariance, rank, starts, max_iterations, random_state), target_count
        )
        result = _build_result(dataset, solution, options)
    if abs(solution.nonzero_count - target_count) > max(1.0, 0.1 * target_count):
        message = (
            f"The penalty search did not reach {target_count:,.0f} non-zeros (nonzero_share={target_fraction:g}); "
            f"the nearest non-zero count was {solution.nonzero_count:,}."
        )
        if solution.nonzero_count > target_count:
            message += f" Uncorrelated scores usually require at least {rank * (rank + 1) // 2} non-zeros."
        warnings.warn(message, DistfactorWarning, stacklevel=4)
    return result


@validate_options
def euspca_path(
    data: Any,
    rank: int,
    *,
    penalties: Sequence[float],
    covariance: bool | None = None,
    center: bool = True,
    scale: bool = False,
    starts: int | None = None,
    max_iterations: int = MAX_ITERATIONS,
    random_state: int = 0,
) -> list[EUSPCAResult]:
    """Run `euspca` at each of several penalties, and return the results in the order of the penalties.

    The data is prepared once. The penalties are solved in descending order, warm-started from the previous solution.

    Args:
        data: As for `euspca`.
        rank: The number of components.
        penalties: The weights of the loadings' 1-norm.
        covariance: Whether the input is a covariance or correlation matrix.
        center: Subtract each column's mean.
        scale: Scale each column to variance 1.
        starts: The number of new starts to compare with the previous solution.
        max_iterations: The iteration limit for each start.
        random_state: The random seed.
    """
    options = _build_options(rank, covariance, center, scale, starts, max_iterations, random_state)
    return _solve_penalties(data, np.ravel(penalties).tolist(), covariance, options)


def _build_options(
    rank: int, covariance: bool | None, center: bool, scale: bool, starts: int | None, max_iterations: int, seed: int
) -> dict[str, Any]:
    """Validate `starts` and `max_iterations`, and return the options as `summary.json` records them."""
    check_integer("max_iterations", max_iterations)
    if starts is not None:
        check_integer("starts", starts)
    return serialize_options(
        rank=rank,
        covariance=bool(covariance),
        center=center,
        scale=scale,
        starts=starts,
        max_iterations=max_iterations,
        random_state=seed,
    )


def _solve_penalties(
    data: Any, penalties: list[float], covariance: bool | None, options: dict[str, Any]
) -> list[EUSPCAResult]:
    """Return a result for each of `penalties`, solving the distinct ones in descending order."""
    for penalty in penalties:
        check_positive("penalty", penalty)
    rank = options["rank"]
    seed = options["random_state"]
    results = {}
    with open_dataset(data, covariance, options["center"], options["scale"], seed, {}, rank) as dataset:
        solver = None
        if any(penalties):
            solver = EUSPCASolver(dataset.covariance, rank, options["starts"], options["max_iterations"], seed)
        for penalty in sorted(set(penalties), reverse=True):
            solution = solver.solve(float(penalty)) if solver and penalty else _solve_unpenalized_problem(dataset, rank)
            results[penalty] = _build_result(dataset, solution, options | {"penalty": float(penalty)})
    return [results[penalty] for penalty in penalties]


def _solve_unpenalized_problem(dataset: Dataset, rank: int) -> EUSPCASolution:
    """Return the solution at penalty 0, which is ordinary PCA."""
    loadings, spectrum = compute_principal_components(dataset.covariance, rank)
    return EUSPCASolution(
        columns=np.arange(dataset.covariance.size),
        block=None,
        weights=loadings / np.sqrt(spectrum.values)[:, None],
        penalty=0.0,
        objective=-float(spectrum.values.sum()),
        stationarity=spectrum.residual / float(spectrum.values[0]),
        iteration_count=0,
    )


def _build_result(dataset: Dataset, solution: EUSPCASolution, options: dict[str, Any]) -> EUSPCAResult:
    """Build the tables of `solution`, and add `options` and the convergence measures to its summary."""
    summary, tables = build_result_tables(dataset, solution.columns, solution.weights, solution.block)
    norms = np.linalg.norm(solution.weights, axis=1)
    constraint_residual = np.array(summary["score_covariance"]) * np.outer(norms, norms) - np.eye(len(norms))
    summary |= {
        "options": options,
        "penalty": float(solution.penalty),
        "objective": solution.objective,
        "stationarity": solution.stationarity,
        "constraint_violation": float(np.abs(constraint_residual).max()),
        "iterations": solution.iteration_count,
    }
    return EUSPCAResult(summary, tables)
