"""The basis V of block Lanczos on a symmetric operator S: its start block, extension and thick restart.

It differs from standard Lanczos in one way. A new block is orthogonalised once rather than twice, and the next step
measures the remaining overlap as a part of VᵀV. Projections and Ritz pairs use that Gram matrix, so the loss of
orthogonality does not affect them. It also lets a step subtract only the basis blocks above an overlap threshold,
usually the last two. VᵀSV follows from VᵀV and the recurrence SV = [V, next block] H. Where the rounding error
stays below the tolerance, the recurrence also replaces every second measurement. A step therefore takes one round trip,
and at most one scan of the basis.
"""

from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ..._typing import Array
from ...engine import Tall, combine, compute, defer_inner, inner
from ...errors import ConvergenceError
from ...runtime.partitioning import RowRange
from ..operators import Operator
from ..orthonormal import orthonormalize
from ..reordering import Reordering
from .completeness import compute_start_log_volume


@dataclass
class LanczosState:
    """The checkpointed state of block Lanczos."""

    basis: list[Tall]  # the blocks of V
    gram: Array  # VᵀV
    projected: Array  # VᵀSV
    block: Tall  # the block that `extend_basis` appends next
    recurrence: Array  # H
    pass_count: int
    log_volume: float  # the sum of the start block's and the couplings' log volumes; see `completeness`
    discarded_values: Array  # the Ritz values that restarts dropped
    predicted_overlap: Array | None = None  # Vᵀ block, if it need not be measured

    @classmethod
    def from_start_block(cls, block: Tall, log_volume: float) -> LanczosState:
        """Return the state with an empty basis, whose first block will be the orthonormal `block`."""
        return cls(
            basis=[],
            gram=np.empty((0, 0)),
            projected=np.empty((0, 0)),
            block=block,
            recurrence=np.empty((block.width, 0)),
            pass_count=0,
            log_volume=log_volume,
            discarded_values=np.empty(0),
        )


class BlockProduct(NamedTuple):
    """S times the last basis block, with its decomposition `image` = V @ `overlap` + (next block) @ `coupling`."""

    image: Tall
    overlap: Array
    coupling: Array
    next_block: Tall | None = None  # set if `extend_basis` has already built it


def build_round_robin_matrix(vector_count: int, width: int) -> Array:
    """Return the `vector_count` × `width` matrix that adds vector i to column i mod `width`.

    Eigenvectors that are adjacent in the spectrum separate slowly, so this puts them in different columns.
    """
    return np.eye(width)[np.arange(vector_count) % width]


def build_start_block(
    operator: Operator,
    width: int,
    dtype: Any,
    start: Tall | None,
    seed: int,
    noise_norm: float,
    reordering: Reordering | None = None,
) -> tuple[Tall, float]:
    """Return an orthonormal start block of `width` columns, and its log volume.

    The block is random if `start` is None. Otherwise it combines columns of `start` and adds noise of `noise_norm`.
    If `operator` is in the order of `reordering`, each node gets the noise that it has in the original order.
    """
    row_count = operator.rows.size
    noise = Tall.random(operator.session, reordering.original_axis if reordering else operator.rows, width, seed, dtype)
    if reordering:
        noise = reordering.permute_rows(noise)
    if start is None:
        return orthonormalize(noise, seed=seed), compute_start_log_volume(np.ones(width), row_count)
    start = start.astype(dtype)
    gram = inner([start], [start])
    norms = np.sqrt(gram.diagonal())
    coefficients = build_round_robin_matrix(start.width, width) / np.where(norms, norms, 1)[:, None]
    block = combine([start, noise], np.vstack([coefficients, np.eye(width) * noise_norm / np.sqrt(row_count)]))
    noise_fractions = noise_norm / np.sqrt((coefficients.T @ gram @ coefficients).diagonal() + noise_norm**2)
    return orthonormalize(block, seed=seed), compute_start_log_volume(noise_fractions, row_count)


def build_identity_block(operator: Operator, dtype: Any) -> Tall:
    """Return the identity matrix over the rows of `operator`, a start block that spans the entire space."""
    rows = operator.rows
    return Tall.build(operator.session, rows, _build_identity_rows, dtype, width=rows.size, dtype=dtype)


def extend_basis(operator: Operator, state: LanczosState, eps: float, seed: int) -> BlockProduct:
    """Append `state.block` to the basis, update VᵀV and VᵀSV, and return `operator @ state.block`, decomposed."""
    width = state.block.width
    image = operator @ state.block
    state.basis = [*state.basis, state.block]
    block_dots, image_gram = _measure_inner_products(state, image)
    basis_dots = block_dots[:-width]  # Vᵀ block
    projection = np.vstack([state.recurrence.T @ basis_dots, block_dots[-width:].T])  # Vᵀ image
    state.gram = _extend_symmetric_matrix(state.gram, basis_dots)
    state.projected = _extend_symmetric_matrix(state.projected, projection)
    if len(state.gram) == operator.rows.size:  # the basis spans the entire space
        return BlockProduct(image, projection, np.zeros((width, width)), image)

    overlap = np.linalg.solve(state.gram, projection)
    squared_norms, directions = np.linalg.eigh(image_gram - projection.T @ overlap)
    cancellation_limit = 1e3 * eps
    squared_scale = max(image_gram.diagonal().max(), cancellation_limit * np.abs(state.projected).max() ** 2)
    if squared_norms[0] > cancellation_limit * squared_scale:
        return BlockProduct(image, overlap, (directions * np.sqrt(squared_norms)).T)
    # The image lies almost in the span of the basis, so the Gram matrices cancelled. Orthogonalise explicitly.
    remainder = combine([*state.basis, image], np.vstack([-overlap, np.eye(width)]))
    next_block = orthonormalize(remainder, state.basis, seed + state.pass_count)
    return BlockProduct(image, overlap, inner([next_block], [remainder]), next_block)


def advance_block(product: BlockProduct, state: LanczosState, overlap_threshold: float) -> Array | None:
    """Replace `state.block` with the next block, and extend the recurrence with `product`.

    Basis blocks whose overlap with the next block is below `overlap_threshold` are not subtracted from it.
    Returns the predicted Vᵀ (next block), or None if `product` already contains the next block.
    """
    basis_size, width = product.overlap.shape
    recurrence = np.zeros((basis_size + width, basis_size))
    recurrence[:basis_size, :-width] = state.recurrence
    recurrence[basis_size:, -width:] = product.coupling
    state.recurrence = recurrence
    subtracted_overlap = recurrence[:basis_size, -width:]  # a view
    subtracted_overlap[:] = product.overlap
    if product.next_block is not None:
        state.block = product.next_block
        return None

    # The rows of the coupling are orthogonal, so this is its inverse.
    whitening = product.coupling.T / (product.coupling**2).sum(axis=1)
    coefficients = -product.overlap @ whitening
    widths = [block.width for block in state.basis]
    max_overlaps = np.maximum.reduceat(np.abs(coefficients).max(axis=1), np.cumsum([0, *widths[:-1]]))
    block_mask = max_overlaps >= overlap_threshold
    vector_mask = block_mask.repeat(widths)
    subtracted_overlap[~vector_mask] = 0
    state.block = combine(
        [*compress(state.basis, block_mask), product.image], np.vstack([coefficients[vector_mask], whitening])
    )
    return state.gram @ (product.overlap - subtracted_overlap) @ whitening


def estimate_prediction_error(product: BlockProduct, state: LanczosState, eps: float) -> float:
    """Return the error that a predicted overlap may add to a residual norm.

    The error is ε‖S‖² over the smallest singular value of the component of `product.image` orthogonal to the basis.
    """
    if product.next_block is not None:
        return np.inf
    min_singular_value = np.sqrt((product.coupling**2).sum(axis=1).min())
    return float(eps * np.abs(state.projected).max() ** 2 / min_singular_value)


def restart_basis(state: LanczosState, ritz_values: Array, coefficients: Array, retained_count: int) -> None:
    """Replace the basis with its first `retained_count` Ritz vectors, V @ `coefficients` (a thick restart)."""
    basis_size = len(state.gram)
    retained_coefficients = coefficients[:, :retained_count]
    state.basis = [combine(state.basis, retained_coefficients)]
    state.discarded_values = np.append(state.discarded_values, ritz_values[retained_count:])
    state.gram = np.eye(retained_count)
    state.projected = np.diag(ritz_values[:retained_count])
    state.recurrence = np.vstack([state.projected, state.recurrence[basis_size:] @ retained_coefficients])


def _measure_inner_products(state: LanczosState, image: Tall) -> tuple[Array, Array]:
    """Return [V, `image`]ᵀ `state.block` and `image`ᵀ `image`, in one round trip. V must end with `state.block`."""
    width = state.block.width
    if state.predicted_overlap is None:
        block_dots, image_gram = compute(
            defer_inner([*state.basis, image], [state.block]), defer_inner([image], [image])
        )
    else:
        joint_gram = inner([state.block, image], [state.block, image])
        block_dots = np.vstack([state.predicted_overlap, joint_gram[:, :width]])
        image_gram = joint_gram[width:, width:]
    if not np.isfinite(image_gram).all():
        raise ConvergenceError(f"The squared matrix values overflow {image.dtype}. Divide the weights by a constant.")
    return block_dots, image_gram


def _extend_symmetric_matrix(matrix: Array, columns: Array) -> Array:
    """Return the symmetric `matrix` with `columns` appended as its last columns and, transposed, as its last rows."""
    size = len(matrix)
    extended = np.empty((len(columns), len(columns)))
    extended[:size, :size] = matrix
    extended[:, size:] = columns
    extended[size:, :] = columns.T
    extended[size:, size:] = (columns[size:] + columns[size:].T) / 2
    return extended


def _build_identity_rows(rows: RowRange, dtype: Any) -> Array:
    """Return the `rows` of the identity matrix over their axis."""
    return np.eye(rows.size, rows.axis.size, rows.start, dtype, order="F")
