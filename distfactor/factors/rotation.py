"""Factors from singular vectors: varimax rotation, signs, order, centring offsets and loadings."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._typing import Array
from ..engine import StoredMatrix, Tall, inner
from ..errors import DistfactorWarning
from ..linalg.varimax import MAX_ITERATIONS, VarimaxRotation, compute_varimax
from .labels import compute_hard_labels, zero_inactive_components

_MIN_ROW_MAGNITUDE = 1e-6  # the maximum absolute loading below which a row is solver error, and is zeroed


@dataclass(frozen=True)
class AxisFactors:
    """The factors of the rows or of the columns, which are √n · `vectors` @ `rotation`."""

    vectors: Tall
    rotation: Array  # `varimax_result.matrix`, with its columns signed and permuted
    varimax_result: VarimaxRotation
    scaled_degrees: Tall
    member_loadings: Array  # for each factor, a typical member's loading per unit of scaled degree
    effective_sizes: Array  # the effective node count of each factor z, (Σz²)² / Σz⁴
    shift: Array | None = None  # the offset that centring subtracted from each row of the factors

    def permute_factors(self, order: Array) -> AxisFactors:
        """Return a copy whose factor j is the current factor `order[j]`. `shift` must not be set yet."""
        return replace(
            self,
            rotation=self.rotation[:, order],
            member_loadings=self.member_loadings[order],
            effective_sizes=self.effective_sizes[order],
        )

    def to_json(self, tau: float) -> dict[str, Any]:
        """Return the value of `rows` or `columns` in summary.json, for an axis with the regulariser `tau`."""
        return {
            "tau": tau,
            "rotation": self.rotation.tolist(),
            "shift": None if self.shift is None else self.shift.tolist(),
            "member_loadings": self.member_loadings.tolist(),
            "effective_sizes": self.effective_sizes.tolist(),
            "varimax_rounds": self.varimax_result.iteration_count,
            "varimax_converged": self.varimax_result.converged,
        }


def rotate_vectors(
    vectors: Tall, scaled_degrees: Tall, components: StoredMatrix | None, kaiser: bool, tol: float, checkpoint_key: Any
) -> AxisFactors:
    """Rotate the singular `vectors` by varimax, and sign each factor so that its skewness is positive.

    Args:
        vectors: The left or right singular vectors.
        scaled_degrees: Each node's degree, as scaled by `scale_degrees`.
        components: The connected component of each node. If set, components that support no vector are zeroed.
        kaiser: Apply Kaiser normalisation.
        tol: The tolerance of the SVD.
        checkpoint_key: Identifies `vectors`.
    """
    if components:
        vectors = zero_inactive_components(vectors, components.open(vectors.session))
    varimax_result = compute_varimax(vectors, kaiser=kaiser, tol=max(1e-10, tol / 100), checkpoint_key=checkpoint_key)
    if not varimax_result.converged:
        warnings.warn(
            f"Varimax did not converge in {MAX_ITERATIONS} iterations. The factors may be too close to Gaussian.",
            DistfactorWarning,
            stacklevel=7,  # the caller of `vsp`
        )
    row_count = vectors.axis.size
    moments = (vectors @ varimax_result.matrix).reduce(_sum_powers, scaled_degrees) / row_count
    mean, second_moment, third_moment, fourth_moment, degree_weighted_moment = moments
    third_central_moment = third_moment - 3 * mean * second_moment + 2 * mean**3
    # The skewness of a symmetric distribution is only rounding error, so then the mean determines the sign.
    is_skewed = np.abs(third_central_moment) > 1e-9 * second_moment**1.5
    signs = np.where(np.where(is_skewed, third_central_moment, mean) < 0, -1, 1)
    return AxisFactors(
        vectors=vectors,
        rotation=varimax_result.matrix * signs,
        varimax_result=varimax_result,
        scaled_degrees=scaled_degrees,
        # Σz⁴ / Σ|z|³d is the mean of |z| / d weighted by |z|³d, so loadings near zero do not affect it.
        member_loadings=np.sqrt(row_count) * fourth_moment / degree_weighted_moment,
        effective_sizes=row_count * second_moment**2 / fourth_moment,
    )


def sort_factors(
    row_factors: AxisFactors, column_factors: AxisFactors, singular_values: Array, match_columns: bool
) -> tuple[AxisFactors, AxisFactors, Array]:
    """Sort the factors by descending norm of their row or column of B. Returns `(row_factors, column_factors, B)`.

    With `match_columns`, the column factors are instead ordered to maximise the positive part of the diagonal of B.
    """
    scale = np.sqrt(row_factors.vectors.axis.size * column_factors.vectors.axis.size)
    mixing_matrix = row_factors.rotation.T * singular_values @ column_factors.rotation / scale
    row_order = np.argsort(-np.linalg.norm(mixing_matrix, axis=1), kind="stable")
    if match_columns:
        column_order = _solve_assignment(np.maximum(mixing_matrix[row_order], 0))
    else:
        column_order = np.argsort(-np.linalg.norm(mixing_matrix, axis=0), kind="stable")
    return (
        row_factors.permute_factors(row_order),
        column_factors.permute_factors(column_order),
        mixing_matrix[np.ix_(row_order, column_order)],
    )


def add_centering_shift(
    factors: AxisFactors, opposite_means: Tall, opposite_vectors: Tall, singular_values: Array
) -> AxisFactors:
    """Return `factors` with `shift` set to √n · bᵀ V diag(1/σ) R.

    For the row factors, b = `opposite_means` are the column means and V = `opposite_vectors` are the right singular
    vectors. For the column factors they are the row means and the left singular vectors.
    """
    coefficients = inner([opposite_means], [opposite_vectors])[0] / singular_values
    return replace(factors, shift=np.sqrt(factors.vectors.axis.size) * coefficients @ factors.rotation)


def compute_loadings(factors: AxisFactors, degrees: Tall, recenter: bool, tau: float | None) -> tuple[Tall, Tall]:
    """Return the loadings of `factors` and their hard labels. With `tau`, scale loadings by √(`degrees` + `tau`)."""
    loadings = factors.vectors @ (np.sqrt(factors.vectors.axis.size) * factors.rotation)
    if recenter:
        loadings = loadings + factors.shift
    loadings = loadings.map(_zero_negligible_rows)
    offset = np.zeros(loadings.width) if recenter or factors.shift is None else factors.shift
    labels = loadings.map(
        compute_hard_labels, factors.scaled_degrees, factors.member_loadings, offset, width=1, dtype=np.int32
    )
    if tau is not None:
        loadings = loadings * (degrees + tau).map(np.sqrt)
    return loadings, labels


def _solve_assignment(gains: Array) -> Array:
    """Return a distinct column index for each row of the square matrix `gains`, maximising the total gain."""
    columns = gains.argmax(axis=1)
    if len(set(columns)) == len(columns):  # the row maxima are optimal, so skip the slow SciPy import
        return columns
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(gains, maximize=True)[1]


def _zero_negligible_rows(block: Array) -> Array:
    """Zero the rows of `block` whose entries are all below `_MIN_ROW_MAGNITUDE` in magnitude."""
    is_negligible = np.maximum(block.max(axis=1), -block.min(axis=1)) < _MIN_ROW_MAGNITUDE
    return block * ~is_negligible[:, None] if is_negligible.any() else block


def _sum_powers(block: Array, scaled_degrees: Array) -> Array:
    """Return five rows: Σz, Σz², Σz³, Σz⁴ and Σ|z|³d, for each column z of `block` and the `scaled_degrees` d."""
    sums = np.zeros((5, block.shape[1]))
    for index in range(block.shape[1]):
        column = block[:, index].astype(np.float64)
        cubes = column * column * column
        sums[:4, index] = column.sum(), column @ column, cubes.sum(), cubes @ column
        sums[4, index] = np.abs(cubes, out=cubes) @ scaled_degrees[:, 0]
    return sums
