"""The non-backtracking stopping rule (Le and Levina), from the eigenvalues of N = [[0, Δ − I], [−I, A]].

Δ is the diagonal matrix of degrees. A vector of N has two entries for each node, and is stored as a tall matrix of two
columns. The first column is divided by the bulk radius ρ, which balances N.
"""

import numpy as np

from ..._typing import Array
from ...engine import BlockRows, Tall
from ...kernels.buffers import empty
from ...kernels.dense import generate_random_block
from ...linalg.eigen.krylov_schur import MAX_BASIS_SIZE, RitzValues, compute_dominant_eigenvalues
from ...runtime.partitioning import RowRange
from ..recursion.subgraph import SMALL_SUBGRAPH_MAX_NODES, Subgraph
from .bethe_hessian import estimate_bulk_radius

_TOL = 1e-4  # the eigensolver's residual tolerance
# The pass limit of the eigensolver. Without structure, the second eigenvalue lies in the bulk and does not converge.
_MAX_PASSES = 150


def has_non_backtracking_structure(pattern: Subgraph, seed: int) -> bool:
    """Return whether both dominant eigenvalues of N, for the unweighted `pattern`, have real parts beyond ±ρ."""
    rho = estimate_bulk_radius(pattern)
    if rho <= 1:
        return False
    eigenvalues, residual_norms = compute_non_backtracking_eigenvalues(pattern, rho, seed)
    is_outside_bulk = (np.abs(eigenvalues.real) - residual_norms > rho) & (residual_norms < 0.01 * rho)
    return len(eigenvalues) == 2 and bool(is_outside_bulk.all())


def compute_non_backtracking_eigenvalues(pattern: Subgraph, rho: float, seed: int) -> RitzValues:
    """Compute the two eigenvalues of N with the largest modulus, for a `pattern` whose bulk radius is `rho`."""
    dtype = pattern.choose_dtype(_TOL)
    start_vector = pattern.degrees.map(_build_random_block, BlockRows, seed, dtype, width=2, dtype=dtype)
    excess_degrees = pattern.degrees.map(_scale_excess_degrees, rho, dtype, dtype=dtype)

    def apply_operator(vector: Tall) -> Tall:
        """Return N @ vector."""
        return vector.map(
            _assemble_product, pattern.multiply_vector(vector.map(_get_second_column, width=1)), excess_degrees, rho
        )

    # Up to `SMALL_SUBGRAPH_MAX_NODES` nodes, a convergence check takes longer than a matrix-vector product.
    check_interval = 1 if pattern.active_count > SMALL_SUBGRAPH_MAX_NODES else MAX_BASIS_SIZE
    return compute_dominant_eigenvalues(
        apply_operator,
        start_vector,
        2,
        eigenvalue_scale=rho,
        tol=_TOL,
        max_passes=_MAX_PASSES,
        check_interval=check_interval,
    )


def _build_random_block(degrees: Array, rows: RowRange, seed: int, dtype: np.dtype) -> Array:
    """Return `rows` of a random vector of N, with zeros where `degrees` is 0."""
    return np.asfortranarray(generate_random_block(rows.start, rows.stop, 2, seed, dtype) * (degrees > 0))


def _scale_excess_degrees(degrees: Array, rho: float, dtype: np.dtype) -> Array:
    """Return the diagonal of (Δ − I) / ρ."""
    return ((degrees - 1) / rho).astype(dtype)


def _get_second_column(vector: Array) -> Array:
    """Return the second column of a block of `vector`, which stores the lower half of a vector of N."""
    return vector[:, 1:]


def _assemble_product(vector: Array, adjacency_product: Array, excess_degrees: Array, rho: float) -> Array:
    """Return a block of N @ vector, where `adjacency_product` is A times the lower half of `vector`."""
    product = empty(vector.shape, vector.dtype, "F")
    np.multiply(excess_degrees, vector[:, 1:], out=product[:, :1])
    np.multiply(vector[:, :1], -rho, out=product[:, 1:])
    np.add(adjacency_product, product[:, 1:], out=product[:, 1:])
    return product
