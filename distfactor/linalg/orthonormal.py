"""Orthonormalisation from Gram matrices, each of which takes one scan of the vectors and one round trip."""

from collections.abc import Sequence

import numpy as np

from .._typing import Array
from ..engine import Tall, combine, hstack, inner
from ..errors import ConvergenceError

_MAX_ATTEMPTS = 12
_MIN_GRAM_EIGENVALUE = 0.25  # above this eigenvalue of the normalised Gram matrix, one whitening is accurate


def orthonormalize(block: Tall, basis: Sequence[Tall] = (), seed: int = 0) -> Tall:
    """Return `block.width` orthonormal columns that span the component of `block` orthogonal to `basis`.

    If that component is rank deficient, random directions drawn with `seed` complete it.
    """
    source, coefficients, _ = _find_whitening(block, basis, seed)
    return combine([*basis, source], coefficients)


def compute_tall_svd(block: Tall) -> tuple[Tall, Array, Array]:
    """Return `(u, values, rotation)` such that `block` = u diag(values) rotationᵀ, with orthonormal u and rotation."""
    source, whitening, gram = _find_whitening(block, (), 0)
    projection = whitening.T @ (gram if source is block else inner([source], [block]))
    left_rotation, values, rotation_transposed = np.linalg.svd(projection)
    return source @ (whitening @ left_rotation), values, rotation_transposed.T


def _find_whitening(block: Tall, basis: Sequence[Tall], seed: int) -> tuple[Tall, Array, Array]:
    """Return `(source, coefficients, gram)`: `orthonormalize` returns [`basis`, source] @ coefficients.

    The source is `block` itself if that is well conditioned, and gram is the Gram matrix of [`basis`, source].
    """
    eps = float(np.finfo(block.dtype).eps)
    basis_size = sum(basis_block.width for basis_block in basis)
    for attempt in range(_MAX_ATTEMPTS):
        gram = inner([*basis, block], [*basis, block])
        overlap = np.linalg.solve(gram[:basis_size, :basis_size], gram[:basis_size, basis_size:])
        norms = np.sqrt(gram.diagonal()[basis_size:])
        is_zero = norms == 0
        if is_zero.any():
            noise = Tall.random(block.session, block.axis, int(is_zero.sum()), seed + 7919 * (attempt + 1), block.dtype)
            block = noise if is_zero.all() else hstack([block @ np.eye(block.width)[:, ~is_zero], noise])
            continue
        schur_complement = gram[basis_size:, basis_size:] - gram[basis_size:, :basis_size] @ overlap
        eigenvalues, eigenvectors = np.linalg.eigh(schur_complement / np.outer(norms, norms))
        whitening = eigenvectors / np.sqrt(np.maximum(eigenvalues, 10 * eps)) / norms[:, None]
        # A dependent column projects to rounding error, which usually serves as a random direction. Every fourth
        # attempt zeroes the columns that are still dependent, so that the next attempt replaces them with noise.
        if attempt % 4 == 3:
            whitening[:, eigenvalues < 10 * eps] = 0
        coefficients = np.vstack([-overlap @ whitening, whitening])
        if eigenvalues[0] > _MIN_GRAM_EIGENVALUE:
            return block, coefficients, gram
        block = combine([*basis, block], coefficients)
    raise ConvergenceError(
        f"Orthonormalisation of {block.width} columns failed after {_MAX_ATTEMPTS} attempts. The matrix may contain "
        "values whose squares overflow; if so, divide its weights by a constant."
    )
