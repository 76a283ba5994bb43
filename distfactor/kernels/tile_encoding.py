"""The encoding of a tile entry: 32 bits, with the tile-relative column in the high 16 and the row in the low 16.

Sorted entries are therefore ordered by column, then by row. Kernels call the functions; NumPy code uses the constants.
"""

from .jit import jit_inline

INDEX_BITS = 16
INDEX_MASK = (1 << INDEX_BITS) - 1


@jit_inline
def encode_entry(row: int, column: int) -> int:
    """Pack a `row` and a `column` index, each relative to its tile, into one entry."""
    return column << INDEX_BITS | row


@jit_inline
def decode_row(entry: int) -> int:
    """Return the row index of `entry` within its tile."""
    return entry & INDEX_MASK


@jit_inline
def decode_column(entry: int) -> int:
    """Return the column index of `entry` within its tile."""
    return entry >> INDEX_BITS
