"""Sequential components of an in-memory block of Σ: find one, certify it, deflate the block, and repeat."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...runtime.progress import record_search_step
from ..covariance.base import MAX_BLOCK_COLUMNS, MAX_DIRECT_EIGENPROBLEM_SIZE, compute_top_eigenpairs
from ..penalized import fantope_admm
from . import branch_and_bound, conic_bounds
from .bounds import (
    Certificate,
    compute_cone_bound,
    compute_eigenvalue_bound,
    compute_mdp_bound,
    compute_row_bounds,
    compute_split_bound,
    compute_trace_bounds,
)
from .truncated_power import run_truncated_power, search_component

DeflationName = Literal["schur", "projection", "hotelling"]
BoundName = Literal["row", "mdp", "soc_l1", "sdp_l1", "soc_strong", "sdp_strong"]

# The maximum column count of each method that needs all of Σ.
SIZE_LIMITS = {
    "row": MAX_BLOCK_COLUMNS,
    "mdp": MAX_BLOCK_COLUMNS,
    "soc_l1": MAX_BLOCK_COLUMNS,
    "sdp_l1": fantope_admm.MAX_FEATURE_COUNT,
    "soc_strong": conic_bounds.MAX_CONE_COLUMNS,
    "sdp_strong": conic_bounds.MAX_SEMIDEFINITE_COLUMNS,
    "branch_and_bound": branch_and_bound.MAX_FEATURE_COUNT,
}


@dataclass(frozen=True)
class SearchOptions:
    """The options for the search and the certificate of each component."""

    deflation: DeflationName = "schur"
    bounds: tuple[str, ...] = ()  # keys of SIZE_LIMITS
    time_limit: float = np.inf  # seconds of branch and bound for each component
    warm_start_only: bool = False  # take only power steps from the previous components, and compute no bounds


@dataclass(frozen=True)
class OutsideBounds:
    """Bounds on Σ outside a block. They remain valid after deflation inside the block."""

    variances: np.ndarray  # the largest variances outside the block
    eigenvalue: float  # the largest eigenvalue of all of Σ


@dataclass(frozen=True)
class SequentialComponents:
    """The loadings that deflation produced, with a row and a certificate for each component."""

    loadings: np.ndarray
    certificates: tuple[Certificate, ...]
    probes: np.ndarray  # outside the block, probes[j] @ Σ equals loadings[j] @ (Σ deflated by the first j components)


def _find_component(
    covariance: np.ndarray,
    nonzeros: int,
    options: SearchOptions,
    outside_bounds: OutsideBounds | None,
    warm_start: np.ndarray | None,
) -> tuple[np.ndarray, Certificate]:
    """Return the unit loading of largest variance found with at most `nonzeros` non-zeros, and its certificate.

    `covariance` must be positive semidefinite.
    """
    loading = np.zeros(len(covariance))
    if options.warm_start_only:
        value, support, vector = run_truncated_power(covariance, warm_start, nonzeros)
        loading[support] = vector
        return loading, Certificate(value, {})

    eigenvalue, eigenvector = compute_eigenvalue_bound(covariance)
    trace_bounds = compute_trace_bounds(covariance.diagonal(), nonzeros)
    row_bounds = compute_row_bounds(covariance, nonzeros)
    if outside_bounds is None:
        bounds = {"trace": trace_bounds[-1], "row": row_bounds[-1], "eigenvalue": eigenvalue}
    else:
        inside_bounds = np.minimum(np.minimum(trace_bounds, row_bounds), eigenvalue)
        bounds = {
            "trace": compute_split_bound(trace_bounds, outside_bounds.variances),
            "split": compute_split_bound(inside_bounds, outside_bounds.variances),
            "eigenvalue": outside_bounds.eigenvalue,
        }
    if "mdp" in options.bounds:
        bounds["mdp"] = compute_mdp_bound(covariance, nonzeros)
    if "soc_l1" in options.bounds:
        bounds["soc_l1"] = compute_cone_bound(covariance, nonzeros)

    # The solution of each relaxation is an additional starting direction.
    directions = [eigenvector] if warm_start is None else [eigenvector, warm_start]
    if "sdp_l1" in options.bounds:
        relaxation = fantope_admm.solve_semidefinite_relaxation(covariance, nonzeros)
        bounds["sdp_l1"] = relaxation.upper_bound
        directions.append(compute_top_eigenpairs(relaxation.projection, 1)[1][:, 0])
    for name in ("soc_strong", "sdp_strong"):
        if name in options.bounds:
            bounds[name], indicators = conic_bounds.compute_strengthened_bound(
                covariance, nonzeros, semidefinite=name == "sdp_strong"
            )
            directions.append(indicators)

    candidate = search_component(covariance, nonzeros, directions)
    support = candidate[1]
    if "branch_and_bound" in options.bounds:
        support, exact_bound = branch_and_bound.find_optimal_support(covariance, candidate, options.time_limit)
        bounds = {"branch_and_bound": exact_bound, **bounds}

    values, vectors = compute_top_eigenpairs(covariance[np.ix_(support, support)], 1)
    loading[support] = vectors[:, 0]
    is_iterative = len(covariance) > MAX_DIRECT_EIGENPROBLEM_SIZE or outside_bounds is not None
    estimated_names = tuple(name for name in ("eigenvalue", "split", "mdp", "soc_l1", "soc_strong") if name in bounds)
    bounds = {name: float(bound) for name, bound in bounds.items()}
    return loading, Certificate(float(values[0]), bounds, estimated_names if is_iterative else ())


def _find_shifted_component(
    covariance: np.ndarray,
    shift: float,
    nonzeros: int,
    options: SearchOptions,
    outside_bounds: OutsideBounds | None,
    warm_start: np.ndarray | None,
) -> tuple[np.ndarray, Certificate]:
    """Return a maximum-variance sparse loading of `covariance` and its certificate, for a possibly indefinite matrix.

    The search runs on the semidefinite `covariance` + `shift` I, and `shift` is subtracted from the certificate.
    """
    if not shift:
        return _find_component(covariance, nonzeros, options, outside_bounds, warm_start)
    if outside_bounds:
        outside_bounds = OutsideBounds(outside_bounds.variances + shift, outside_bounds.eigenvalue + shift)
    shifted_covariance = covariance + shift * np.eye(len(covariance))
    loading, certificate = _find_component(shifted_covariance, nonzeros, options, outside_bounds, warm_start)
    bounds = {name: bound - shift for name, bound in certificate.bounds.items()}
    return loading, Certificate(certificate.value - shift, bounds, certificate.estimated)


def _deflate_covariance(
    covariance: np.ndarray, loading: np.ndarray, deflation: DeflationName
) -> tuple[np.ndarray, np.ndarray]:
    """Remove the component x = `loading` from Σ = `covariance` (Mackey 2008). Return the result and a dual vector d.

    The Schur and projection forms are TᵀΣT with T = I − xdᵀ. Hotelling's changes Σ only on the support of x.
    """
    product = covariance @ loading
    variance = loading @ product
    if deflation == "schur":
        factor = product / np.sqrt(variance)
        deflated = np.outer(factor, -factor)
        deflated += covariance
        return deflated, product / variance
    if deflation == "projection":
        update = np.outer(loading, product - variance / 2 * loading)
        return covariance - (update + update.T), loading
    return covariance - variance * np.outer(loading, loading), np.zeros_like(loading)


def find_sequential_components(
    covariance: np.ndarray,
    nonzeros: np.ndarray,
    options: SearchOptions,
    outside_bounds: OutsideBounds | None,
    warm_starts: np.ndarray | None,
) -> SequentialComponents:
    """Find a maximum-variance component of `covariance` for each count in `nonzeros`, deflating after each.

    `warm_starts` are the loadings from the previous working set, or None.
    """
    loadings: list[np.ndarray] = []
    dual_vectors: list[np.ndarray] = []
    probes: list[np.ndarray] = []
    certificates: list[Certificate] = []
    shift = 0.0
    for index, nonzero_count in enumerate(nonzeros.tolist()):
        record_search_step(f"component {index + 1}, among {len(covariance):,} features", 3 * len(nonzeros))
        if loadings:
            covariance, dual_vector = _deflate_covariance(covariance, loadings[-1], options.deflation)
            dual_vectors.append(dual_vector)
        if loadings and options.deflation == "hotelling":
            # This form can be indefinite. A shift by the removed variance makes it semidefinite, with the same optima.
            shift += max(certificates[-1].value, 0.0)
        warm_start = None if warm_starts is None else warm_starts[index]
        loading, certificate = _find_shifted_component(
            covariance, shift, nonzero_count, options, outside_bounds, warm_start
        )
        probe = loading
        for earlier_loading, dual_vector in zip(loadings[::-1], dual_vectors[::-1], strict=True):
            probe = probe - earlier_loading * (dual_vector @ probe)
        loadings.append(loading)
        certificates.append(certificate)
        probes.append(probe)
    return SequentialComponents(np.array(loadings), tuple(certificates), np.array(probes))
