"""The bisection methods hvsp, raw, hcd-sign and hcd-spec. Each gives every node a side and a score."""

import functools
from dataclasses import replace
from math import comb

import numpy as np

from ..._typing import Array
from ...engine import Tall
from ...errors import ConvergenceError
from ...factors.labels import zero_inactive_components
from ...kernels.jit import jit_kernel
from ...linalg.varimax import compute_planar_rotation
from ..options import HVSPOptions
from ..recursion.subgraph import SMALL_SUBGRAPH_MAX_NODES, ComponentLabels, EigenProblem, Subgraph
from .bethe_hessian import BetheHessianTest

# Values of the side column other than 0 and 1.
ISOLATED = -1  # the node has no edge in the subgraph
UNPLACED = 2  # both of the node's loadings are below `_MIN_LOADING` in magnitude

_MIN_LOADING = 1e-6  # the loading magnitude required to place a node; typical loadings are near 1
_SMALL_SUBGRAPH_TOL = 1e-8  # the target residual tolerance up to `SMALL_SUBGRAPH_MAX_NODES` nodes
_SMALL_SUBGRAPH_MAX_PASSES = 200  # the pass count from which `options.tol` replaces `_SMALL_SUBGRAPH_TOL`
_REGULARIZATION_FRACTION = 0.1  # the offset that `regularize` adds, as a fraction of the mean entry
_NEAR_BIPARTITE_RATIO = 0.9  # the threshold for −λ_min / λ_max, which is 1 for a bipartite graph
_TWO_MEANS_START_COUNT = 10
_TWO_MEANS_MAX_ITERATIONS = 100
_CUBIC_BINOMIALS = np.array([comb(3, power) for power in range(4)])


def bisect_subgraph(subgraph: Subgraph, components: ComponentLabels, options: HVSPOptions) -> Tall:
    """Split `subgraph` by `options.split`, and return two columns: each node's side and its score.

    The score of an isolated or unplaced node is NaN.
    """
    vectors = _compute_leading_vectors(subgraph, options)
    if options.split == "hcd-sign":
        vectors = vectors.map(_get_second_column, width=1)
    if components.component_count > 1 and not options.regularize:
        vectors = zero_inactive_components(vectors, components.labels)
    if options.split == "hcd-sign":
        # Orient the vector to positive skew, so that its nonzero component and its zero entries get different sides.
        normal = np.array([-1.0 if vectors.reduce(_sum_cubes) < 0 else 1.0])
        threshold = 0.0
    elif options.split == "hcd-spec":
        normal, threshold = _fit_two_means(vectors, subgraph)
    else:
        loading_scale = subgraph.active_count**0.5
        moments = vectors.reduce(_sum_block_moments, subgraph.degrees, loading_scale) / subgraph.active_count
        rotation = loading_scale * _compute_varimax_rotation(moments)
        return vectors.map(_assign_block_by_loading, subgraph.degrees, rotation, dtype=np.float32)
    return vectors.map(_assign_by_hyperplane, subgraph.degrees, normal, threshold, width=2, dtype=np.float32)


def compute_regularized_scale(degrees: Array, tau: float) -> Array:
    """Return 1/√(degree + tau) for a block of `degrees`, with 0 for an isolated node."""
    return (degrees > 0) / np.sqrt(degrees + tau)


def compute_uniform_scale(degrees: Array, mean_degree: float) -> Array:
    """Return 1/√mean_degree where `degrees` is positive, and otherwise 0. This scale keeps the eigenvalues near 1."""
    return (degrees > 0) / np.sqrt(mean_degree)


def _compute_leading_vectors(subgraph: Subgraph, options: HVSPOptions) -> Tall:
    """Compute the two eigenvectors that `options.split` uses, or raise `ConvergenceError` if not within tolerance."""
    mean_degree = subgraph.mean_degree
    compute_scale = compute_regularized_scale if options.split == "hvsp" else compute_uniform_scale
    problem = EigenProblem(
        subgraph.degrees.map(compute_scale, mean_degree),
        options.tol,
        options.max_passes,
        options.random_state,
        which="largest" if options.is_assortative else "magnitude",
        offset=_REGULARIZATION_FRACTION * mean_degree / subgraph.active_count * options.regularize,
    )
    if subgraph.active_count <= SMALL_SUBGRAPH_MAX_NODES and options.tol > _SMALL_SUBGRAPH_TOL:
        stop_callback = functools.partial(_can_stop_at_requested_tol, options.tol)
        problem = replace(problem, tol=_SMALL_SUBGRAPH_TOL, stop_callback=stop_callback)
    eigenpairs = subgraph.solve_eigenproblem(problem)
    # Separating the two sides of a nearly bipartite graph removes its edges, so any communities are split first.
    is_nearly_bipartite = eigenpairs.values[:2].min() < -_NEAR_BIPARTITE_RATIO * eigenpairs.values[:2].max()
    if (
        options.stop == "bethe-hessian"
        and is_nearly_bipartite
        and BetheHessianTest(subgraph.pattern, options.random_state).has_assortative_structure()
    ):
        eigenpairs = subgraph.solve_eigenproblem(replace(problem, which="largest"))
    if not (eigenpairs.converged or _is_within_tol(eigenpairs.values, eigenpairs.residual_norms, options.tol)):
        raise ConvergenceError(
            f"The eigenvectors of a subgraph of {subgraph.active_count:,} nodes missed tol={options.tol:g} after "
            f"{options.max_passes} passes. Increase max_passes or tol."
        )
    return eigenpairs.vectors


def _is_within_tol(values: Array, residual_norms: Array, tol: float) -> bool:
    """Return whether the first two `residual_norms` are at most `tol` relative to their Ritz `values`."""
    return bool((residual_norms[:2] <= tol * np.abs(values[:2])).all())


def _can_stop_at_requested_tol(tol: float, values: Array, residual_norms: Array, pass_count: int) -> bool:
    """Return whether `pass_count` has reached `_SMALL_SUBGRAPH_MAX_PASSES` and `residual_norms` are within `tol`."""
    return pass_count >= _SMALL_SUBGRAPH_MAX_PASSES and _is_within_tol(values, residual_norms, tol)


def _compute_varimax_rotation(moments: Array) -> Array:
    """Return the exact 2 × 2 varimax rotation, given the mean of xᵃyᵇ in `moments[a, b]`.

    Each column's sign makes the third central moment of its rotated loadings positive.
    """
    second_moments = moments[[2, 1, 0], [0, 1, 2]]
    fourth_moments = moments[[4, 3, 2, 1, 0], [0, 1, 2, 3, 4]]
    # The covariance matrix of (x², xy, y²).
    covariance = fourth_moments[[[0, 1, 2], [1, 2, 3], [2, 3, 4]]] - second_moments[:, None] * second_moments
    rotation = compute_planar_rotation(covariance)
    cubic_terms = (_CUBIC_BINOMIALS * moments[[3, 2, 1, 0], [0, 1, 2, 3]]).tolist()
    signs = []
    for c, s in rotation.T.tolist():  # the rotated loading is cx + sy
        mean = c * moments[1, 0] + s * moments[0, 1]
        mean_square = c * c * second_moments[0] + 2 * c * s * second_moments[1] + s * s * second_moments[2]
        mean_cube = sum(term * c ** (3 - power) * s**power for power, term in enumerate(cubic_terms))
        skew = mean_cube - 3 * mean * mean_square + 2 * mean**3
        # Two uniform sides of equal size have no skew, so its sign would be rounding error. Use the mean instead.
        orientation = skew if abs(skew) > 1e-6 else mean
        signs.append(-1.0 if orientation < 0 else 1.0)
    return rotation * signs


def _sum_block_moments(vectors: Array, degrees: Array, scale: float) -> Array:
    """Return the sums of xᵃyᵇ for a + b ≤ 4, where x and y are the columns of a block of `vectors` times `scale`."""
    return _sum_monomials(vectors[:, 0], vectors[:, 1], degrees[:, 0], scale)


@jit_kernel
def _sum_monomials(first_column: Array, second_column: Array, degrees: Array, scale: float) -> Array:
    """Return the sums of xᵃyᵇ for a + b ≤ 4 over the active rows, where x and y are the columns times `scale`."""
    sums = np.zeros((5, 5))
    for row in range(len(first_column)):
        if degrees[row] > 0:
            x = scale * first_column[row]
            y = scale * second_column[row]
            x_powers = (1.0, x, x * x, x * x * x, x * x * x * x)
            y_powers = (1.0, y, y * y, y * y * y, y * y * y * y)
            for a in range(5):
                for b in range(5 - a):
                    sums[a, b] += x_powers[a] * y_powers[b]
    return sums


def _assign_block_by_loading(vectors: Array, degrees: Array, rotation: Array) -> Array:
    """Return the side and score columns for a block of `vectors`, from each row's larger loading after `rotation`."""
    return _assign_by_largest_loading(vectors[:, 0], vectors[:, 1], degrees[:, 0], rotation).T


@jit_kernel
def _assign_by_largest_loading(first_column: Array, second_column: Array, degrees: Array, rotation: Array) -> Array:
    """Return two rows: the index of each node's loading of larger magnitude after `rotation`, and that loading."""
    sides_and_scores = np.empty((2, len(first_column)), np.float32)
    for row in range(len(first_column)):
        x = first_column[row] * rotation[0, 0] + second_column[row] * rotation[1, 0]
        y = first_column[row] * rotation[0, 1] + second_column[row] * rotation[1, 1]
        side = abs(y) > abs(x)
        sides_and_scores[0, row] = side
        sides_and_scores[1, row] = y if side else x
        if degrees[row] == 0 or max(abs(x), abs(y)) < _MIN_LOADING:
            sides_and_scores[0, row] = ISOLATED if degrees[row] == 0 else UNPLACED
            sides_and_scores[1, row] = np.nan
    return sides_and_scores


def _get_second_column(vectors: Array) -> Array:
    """Return the second eigenvector's column from a block of `vectors`."""
    return vectors[:, 1:]


def _sum_cubes(vector: Array) -> float:
    """Return the sum of the cubed entries of `vector`, whose sign is used as the sign of its skew."""
    return float((vector.astype(np.float64) ** 3).sum())


def _assign_by_hyperplane(vectors: Array, degrees: Array, normal: Array, threshold: float) -> Array:
    """Return each node's side, which is 1 if vectors @ normal > threshold, and its score.

    The HCD splits define no score, so it is the node's degree in the subgraph.
    """
    sides_and_scores = np.empty((len(vectors), 2), np.float32, "F")
    is_isolated = degrees[:, 0] == 0
    sides_and_scores[:, 0] = np.where(is_isolated, ISOLATED, vectors @ normal > threshold)
    sides_and_scores[:, 1] = np.where(is_isolated, np.nan, degrees[:, 0])
    return sides_and_scores


def _fit_two_means(vectors: Tall, subgraph: Subgraph) -> tuple[Array, float]:
    """Run 2-means on the rows of `vectors`, and return the normal and threshold of the lowest-inertia boundary.

    The initial boundaries pass through the mean at evenly spaced angles. Each pass updates all of them.
    """
    point_count = subgraph.active_count
    coordinate_sums = vectors.reduce(_sum_block_moments, subgraph.degrees, 1.0)[[1, 0], [0, 1]]
    angles = np.pi * (np.arange(_TWO_MEANS_START_COUNT) + 0.5) / _TWO_MEANS_START_COUNT
    normals = np.column_stack([np.cos(angles), np.sin(angles)])
    thresholds = normals @ coordinate_sums / point_count
    previous_sums = None
    for _ in range(_TWO_MEANS_MAX_ITERATIONS):
        sums = vectors.reduce(_sum_half_planes, subgraph.degrees, normals, thresholds)
        cluster_sizes = np.array([sums[:, 2], point_count - sums[:, 2]])[..., None]
        centroids = np.array([sums[:, :2], coordinate_sums - sums[:, :2]]) / np.maximum(cluster_sizes, 1)
        normals = centroids[0] - centroids[1]
        thresholds = (centroids[0] ** 2 - centroids[1] ** 2).sum(axis=1) / 2
        if previous_sums is not None and np.allclose(sums, previous_sums, rtol=1e-9, atol=0):
            break
        previous_sums = sums
    # Maximising the size-weighted squared norms of the centroids minimises the inertia.
    min_inertia_index = (cluster_sizes * centroids**2).sum(axis=(0, 2)).argmax()
    return normals[min_inertia_index], float(thresholds[min_inertia_index])


def _sum_half_planes(vectors: Array, degrees: Array, normals: Array, thresholds: Array) -> Array:
    """Return, for each normal and threshold, the sum and the count of the active points with normal · p > threshold."""
    points = np.array([*vectors.T, np.ones(len(vectors))])[:, degrees[:, 0] > 0]
    return np.array(
        [points @ (normal @ points[:2] > threshold) for normal, threshold in zip(normals, thresholds, strict=True)]
    )
