"""Krylov–Schur iteration (Stewart) for the eigenvalues of largest modulus of a real non-symmetric operator.

A vector of the operator is a tall matrix whose columns are read as one long column, so an operator with several
unknowns per row needs no axis of its own. Only `map` and `reduce` are called, so a `LocalMatrix` can replace `Tall`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import Tall
from ...kernels import dense

MAX_BASIS_SIZE = 24  # the number of Krylov vectors at which the iteration restarts
_RESTART_BASIS_SIZE = 10  # the maximum number of Schur vectors that a restart retains
_CANCELLATION_THRESHOLD = 0.01  # the remaining fraction of the squared norm below which Gram–Schmidt repeats
_BREAKDOWN_THRESHOLD = 1e-6  # the norm, relative to `eigenvalue_scale`, below which a new direction is rounding error


class RitzValues(NamedTuple):
    """Approximate eigenvalues, which may be complex, in order of decreasing modulus."""

    values: Array
    residual_norms: Array


def compute_dominant_eigenvalues(
    apply_operator: Callable[[Tall], Tall],
    start: Tall,
    count: int,
    *,
    eigenvalue_scale: float,
    tol: float,
    max_passes: int,
    check_interval: int = 1,
) -> RitzValues:
    """Return the `count` Ritz values of largest modulus of the linear map `apply_operator`.

    The iteration starts from the vector `start`, and stops when every residual norm is at most
    `tol * eigenvalue_scale`, which is tested every `check_interval` steps. It also stops after `max_passes` products,
    so callers must inspect the residual norms. An invariant subspace of dimension below `count` gives fewer values.
    """
    width = start.width
    # After a restart, the first element contains all Schur vectors, concatenated by columns.
    basis = [start.map(np.divide, start.reduce(_compute_inner_products, start).item() ** 0.5)]
    projected = np.zeros((MAX_BASIS_SIZE + 1, MAX_BASIS_SIZE))
    basis_size = 0  # the dimension of the Krylov space, which excludes the last vector of `basis`
    for pass_count in range(1, max_passes + 1):
        product = apply_operator(basis[-1])
        for _ in range(2):  # classical Gram–Schmidt, repeated once after cancellation
            inner_products = product.reduce(_compute_inner_products, *basis, product)
            overlaps = inner_products[:-1]
            squared_norm = inner_products[-1] - overlaps @ overlaps
            projected[: basis_size + 1, basis_size] += overlaps
            is_accurate = squared_norm > _CANCELLATION_THRESHOLD * inner_products[-1]
            if is_accurate:
                break
            product = _combine_vectors([*basis, product], np.append(-overlaps, 1)[:, None], width)
        is_invariant = not (is_accurate and squared_norm > (_BREAKDOWN_THRESHOLD * eigenvalue_scale) ** 2)
        norm = 0.0 if is_invariant else float(np.sqrt(squared_norm))
        projected[basis_size + 1, basis_size] = norm
        basis_size += 1

        if is_invariant or basis_size == MAX_BASIS_SIZE or basis_size % check_interval == 0 or pass_count == max_passes:
            values, coefficients = np.linalg.eig(projected[:basis_size, :basis_size])
            order = np.argsort(-np.abs(values))
            residual_norms = np.abs(projected[basis_size, :basis_size] @ coefficients[:, order[:count]])
            if is_invariant or (basis_size > count and (residual_norms <= tol * eigenvalue_scale).all()):
                break
        basis.append(_combine_vectors([*basis, product], np.append(-overlaps, 1)[:, None] / norm, width))
        if basis_size == MAX_BASIS_SIZE:
            cutoff = np.abs(values[order[_RESTART_BASIS_SIZE]]) * (1 + 1e-9)
            basis, projected, basis_size = _truncate_basis(basis, projected, cutoff, width)
    return RitzValues(values[order[:count]], residual_norms)


def _truncate_basis(
    basis: list[Tall], projected: Array, modulus_cutoff: float, width: int
) -> tuple[list[Tall], Array, int]:
    """Restart from the Schur vectors whose Ritz values exceed `modulus_cutoff` in modulus.

    Returns the new basis, its projected matrix, and the number of Schur vectors.
    """
    from scipy.linalg import schur  # deferred, because the import is slow and most runs never restart

    schur_form, schur_coefficients, retained_count = schur(
        projected[:-1], sort=lambda real, imaginary: np.hypot(real, imaginary) > modulus_cutoff
    )
    truncated_projected = np.zeros_like(projected)
    truncated_projected[:retained_count, :retained_count] = schur_form[:retained_count, :retained_count]
    truncated_projected[retained_count, :retained_count] = projected[-1] @ schur_coefficients[:, :retained_count]
    schur_vectors = (
        [_combine_vectors(basis[:-1], schur_coefficients[:, :retained_count], width)] if retained_count else []
    )
    return [*schur_vectors, basis[-1]], truncated_projected, retained_count


def _stack_columns(block: Array, width: int) -> Array:
    """Reshape `block` so that every `width` consecutive columns, which are one vector, become one column."""
    return block.reshape(width * len(block), -1, order="F")


def _compute_inner_products(vector: Array, *blocks: Array) -> Array:
    """Return the inner product of `vector` with every vector in `blocks`, over one block of rows."""
    width = vector.shape[1]
    return dense.inner([_stack_columns(block, width) for block in blocks], [_stack_columns(vector, width)])[:, 0]


def _combine_vectors(vectors: list[Tall], coefficients: Array, width: int) -> Tall:
    """Return one linear combination of `vectors`, each of `width` columns, for each column of `coefficients`."""
    return vectors[0].map(_combine_blocks, *vectors[1:], coefficients, width, width=width * coefficients.shape[1])


def _combine_blocks(*arguments: Any) -> Array:
    """Return linear combinations of the vectors in one block of rows, for `(*blocks, coefficients, width)`."""
    *blocks, coefficients, width = arguments
    combinations = dense.combine_columns([_stack_columns(block, width) for block in blocks], coefficients)
    return combinations.reshape(len(blocks[0]), -1, order="F")
