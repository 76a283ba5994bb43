"""A matrix A stored a second time as P A Qᵀ, for permutations P and Q that put neighbours in nearby rows and columns.

Q is P unless the graph is bipartite. A solver permutes its inputs, iterates on P A Qᵀ, and permutes its results back,
so its callers see only the original order. P is itself a sparse matrix, which makes a permutation one exact product.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..engine import ClusteredTiles, Placement, Tall, Tiles, multiply_tiles
from ..runtime.partitioning import AxisPartition
from .operators import SparseOperator

_MAX_TRAFFIC_RATIO = 0.75  # the boundary rows per row of the grid above which the permutations outweigh the saving
MIN_SINGLE_WORKER_ROWS = 1_000_000  # below this row count, the input of a product is mostly in the CPU cache anyway
_MAX_LOAD_RATIO = 1.25  # the limit of the busiest worker's load, relative to that in the original order


@dataclass(frozen=True, eq=False)
class Reordering:
    """The tiles of P A Qᵀ, of its transpose and of P and Q, and the number of rows that a pass over them transfers."""

    method: str  # how the order was chosen: "id" or "communities"
    original_tiles: Tiles  # the tiles of A
    tiles: ClusteredTiles
    transposed_tiles: ClusteredTiles
    permutation: ClusteredTiles
    inverse_permutation: ClusteredTiles
    boundary_rows: dict[int, int]  # the rows that a pass transfers, for some worker counts in ascending order
    is_identity: bool
    fingerprint: str  # identifies P and Q in checkpoint keys
    column_permutations: tuple[ClusteredTiles, ClusteredTiles] | None = None  # Q and Qᵀ, unless Q is P

    @property
    def original_axis(self) -> AxisPartition:
        return self.permutation.columns

    @property
    def column_order(self) -> Reordering:
        """A reordering whose `permute_rows` and `restore_rows` apply Q instead of P."""
        if self.column_permutations is None:
            return self
        return replace(self, permutation=self.column_permutations[0], inverse_permutation=self.column_permutations[1])

    def estimate_boundary_rows(self, worker_count: int) -> int:
        """Return the number of rows that a pass transfers between `worker_count` workers."""
        worker_counts, row_counts = zip(*self.boundary_rows.items(), strict=True)
        return round(np.interp(np.log(worker_count), np.log(worker_counts), row_counts))

    def is_faster(self, placement: Placement) -> bool:
        """Return whether a pass under `placement` is faster in this order than in the original one."""
        rows, columns = self.original_tiles.rows, self.original_tiles.columns
        if placement.worker_count == 1:
            return not self.is_identity and max(rows.size, columns.size) >= MIN_SINGLE_WORKER_ROWS
        grid_rows = placement.count_rows_moved(rows, columns, placement.choose_grid_width(rows, columns))
        return self.estimate_boundary_rows(placement.worker_count) <= _MAX_TRAFFIC_RATIO * grid_rows and all(
            placement.compute_max_load(axis) <= _MAX_LOAD_RATIO * placement.compute_max_load(original_axis)
            for axis, original_axis in [(self.tiles.rows, rows), (self.tiles.columns, columns)]
        )

    def permute_rows(self, x: Tall) -> Tall:
        """Return P `x`, for a floating-point `x` in the original order."""
        return _multiply_permutation(self.permutation, x)

    def restore_rows(self, x: Tall) -> Tall:
        """Return Pᵀ `x`, which is in the original order."""
        return _multiply_permutation(self.inverse_permutation, x)

    def permute_operator(self, operator: SparseOperator) -> SparseOperator:
        """Return P `operator` Qᵀ, for an `operator` on `original_tiles`."""
        row_scale = operator.row_scale and self.permute_rows(operator.row_scale)
        column_scale = row_scale
        if operator.column_scale is not operator.row_scale:
            column_scale = operator.column_scale and self.column_order.permute_rows(operator.column_scale)
        return SparseOperator(operator.session, self.tiles, self.transposed_tiles, row_scale, column_scale)


def _multiply_permutation(permutation: Tiles, x: Tall) -> Tall:
    """Return `permutation @ x`. It reads no edge, so it does not count as a pass."""
    pass_count = x.session.passes
    product = multiply_tiles(permutation, x)
    x.session.passes = pass_count
    return product
