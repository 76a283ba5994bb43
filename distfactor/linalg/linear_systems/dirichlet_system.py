"""Matrix-free operators for the linear systems of a random walk."""

from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from ..._typing import Array
from ...engine import Reduction, Tall, Tiles, fold_tiles, multiply_packed
from ...kernels import buffers, cg_updates, spmm_compensated
from ..reordering import Reordering


@dataclass(frozen=True, eq=False)
class TransitionOperator:
    """The transition matrix P = D⁻¹A of a random walk.

    It multiplies a float64 tall matrix whose width is in `cg_updates.SUPPORTED_WIDTHS`, in one pass.
    """

    tiles: Tiles
    compensated_degrees: Tall  # the row sums from `multiply_compensated`, shared or one for each system
    degrees: Tall
    is_reversible: bool  # whether A is symmetric and `degrees` has one column
    entry_count: int
    reordering: Reordering | None = None  # the order in which `solve_system` iterates, if not that of `tiles`

    @classmethod
    def from_tiles(
        cls,
        tiles: Tiles,
        compensated_degrees: Tall,
        is_reversible: bool,
        entry_count: int,
        reordering: Reordering | None = None,
    ) -> TransitionOperator:
        """Return the operator for the matrix in `tiles`, whose row sums are `compensated_degrees`."""
        degrees = compensated_degrees.map(_round_compensated_sums, width=compensated_degrees.width // 2)
        return cls(tiles, compensated_degrees, degrees, is_reversible, entry_count, reordering)

    def __matmul__(self, x: Tall) -> Tall:
        """Return the weighted mean of `x` over each node's neighbours, or 0 for a node that has none."""
        return self.multiply_adjacency(x).map(_divide_by_degrees, self.degrees)

    def multiply_adjacency(self, x: Tall) -> Tall:
        """Return A @ `x`."""
        return multiply_packed(self.tiles, x)


@dataclass(frozen=True, eq=False)
class DirichletSystem:
    """The operator I − βP on the rows in `free_mask`, and 0 on the other rows.

    Each column is a separate system, with its own column of `free_mask` and its own β in `discounts`.
    """

    transitions: TransitionOperator
    free_mask: Tall
    discounts: Array

    def __matmul__(self, x: Tall) -> Tall:
        return x.map(_subtract_discounted_means, self.transitions @ x, self.free_mask, self.discounts)

    def permute_rows(self, reordering: Reordering) -> DirichletSystem:
        """Return this system with its unknowns in the order of `reordering`."""
        original = self.transitions
        degrees = reordering.permute_rows(original.compensated_degrees).map(buffers.copy)
        transitions = TransitionOperator.from_tiles(
            reordering.tiles, degrees, original.is_reversible, original.entry_count
        )
        free_mask = reordering.permute_rows(self.free_mask.astype(np.float32)).map(
            np.ascontiguousarray, bool, dtype=bool
        )
        return DirichletSystem(transitions, free_mask, self.discounts)

    def multiply_with_reductions(self, p: Tall, z: Tall) -> tuple[Tall, Reduction]:
        """Return q = `self @ p` for a reversible walk, fused with the inner products of `p`, `z` and q that CG needs.

        `cg_updates.merge_reductions` describes the result of the reduction.
        """
        product_and_measurements = self.transitions.multiply_adjacency(p).map(
            cg_updates.apply_system_and_reduce, p, z, self.transitions.degrees, self.free_mask, self.discounts
        )
        q = product_and_measurements.map(itemgetter(0)).mark_transient()
        return q, product_and_measurements.defer_reduce(itemgetter(1), merge=cg_updates.merge_reductions)

    def compute_residual(self, b: Tall, x: Tall) -> Tall:
        """Return `b - self @ x`, with a rounding error relative to `b` although `x` may be 10¹⁵ times larger."""
        sums = multiply_compensated(self.transitions.tiles, x)
        degrees = self.transitions.compensated_degrees
        return b.map(spmm_compensated.compute_residual, x, sums, degrees, self.free_mask, self.discounts)


def multiply_compensated(tiles: Tiles, x: Tall) -> Tall:
    """Return A @ `x` in double-double precision: the rounded sums, followed by as many columns of rounding errors."""
    return fold_tiles(
        tiles,
        spmm_compensated.accumulate_compensated_product,
        [x],
        merge=spmm_compensated.merge_compensated_sums,
        width=2 * x.width,
        dtype=np.float64,
    )


def _round_compensated_sums(sums: Array) -> Array:
    """Round the double-double `sums` from `multiply_compensated` to float64."""
    return np.add(*np.hsplit(sums, 2))


def _divide_by_degrees(sums: Array, degrees: Array) -> Array:
    """Return `sums` / `degrees`, with 0 for nodes of degree 0."""
    return sums / np.where(degrees > 0, degrees, np.inf)


def _subtract_discounted_means(x: Array, neighbor_means: Array, free_mask: Array, discounts: Array) -> Array:
    """Return one block of (I − βP) x, given `neighbor_means` = Px, with zeros outside `free_mask`."""
    return (x - discounts * neighbor_means) * free_mask
