"""Passes over tiles: the general fold, and the sparse matrix product that is built on it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..kernels import spmm
from .execution.plan import Expression, Merge, TileFold
from .tall import Tall, hstack, to_expressions
from .tile_store import Tiles


def fold_tiles(
    tiles: Tiles,
    fold: Callable[..., Any],
    column_inputs: Sequence[Tall],
    *arguments: Any,
    merge: Merge = np.add,
    width: int,
    dtype: DTypeLike,
) -> Tall:
    """Fold over `tiles` in one pass, and return the final state of each row block as a tall matrix.

    For each column block, `fold(state, tile_block, columns, *blocks of column_inputs, *arguments)` returns the next
    state, and may update it in place. The initial state is None. `Tall`s among `arguments` are partitioned like the
    rows. Workers fold different column blocks, and `merge` must combine their states without modifying them.
    """
    tile_fold = TileFold(tiles, len(column_inputs), merge)
    return _build_fold(tile_fold, fold, [*column_inputs, *arguments], width, dtype)


def multiply_packed(tiles: Tiles, packed: Tall) -> Tall:
    """Return `tiles @ packed` in one pass. The blocks of `packed` and of the result are row-major."""
    tile_fold = TileFold(tiles, 1, np.add, is_product=True)
    return _build_fold(tile_fold, spmm.accumulate_block_products, [packed], packed.width, packed.dtype)


def multiply_tiles(tiles: Tiles, x: Tall, row_scale: Tall | None = None, column_scale: Tall | None = None) -> Tall:
    """Return diag(`row_scale`) `tiles` diag(`column_scale`) `x`, in the dtype of `x`, with one pass per 16 columns."""
    return multiply_chain(x, column_scale, [(tiles, row_scale)])


def multiply_chain(x: Tall, first_scale: Tall | None, factors: Sequence[tuple[Tiles, Tall | None]]) -> Tall:
    """Return `x` with its rows scaled by `first_scale`, then left-multiplied by each of `factors` in order.

    A factor `(tiles, row_scale)` is the matrix diag(`row_scale`) `tiles`. A scale of None is the identity.
    """
    columns = factors[0][0].columns
    if x.axis != columns:
        raise ValueError(f"x is partitioned as {x.axis}, but the columns of the tiles as {columns}.")
    panels = []
    for start in range(0, x.width, spmm.PANEL_WIDTH):
        panel = x.slice_columns(start, start + spmm.PANEL_WIDTH)
        packed_panel = panel.map(spmm.pack_block, first_scale)
        pending_scale = None
        for tiles, row_scale in factors:
            scaled_panel = (
                packed_panel if pending_scale is None else packed_panel.map(spmm.scale_rows_in_place, pending_scale)
            )
            packed_panel = multiply_packed(tiles, scaled_panel)
            pending_scale = row_scale
        panels.append(packed_panel.map(spmm.unpack_block, pending_scale, panel.width))
    return hstack(panels)


def _build_fold(
    tile_fold: TileFold, fold: Callable[..., Any], arguments: Sequence[Any], width: int, dtype: DTypeLike
) -> Tall:
    """Return the lazy result of a pass, whose first argument is a column input."""
    session = arguments[0].session
    session.passes += 1
    return Tall(session, Expression(tile_fold.tiles.rows, fold, to_expressions(arguments), tile_fold), width, dtype)
