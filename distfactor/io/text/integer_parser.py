"""A parser that accepts only canonical decimal integers, so that the ids 007 and +7 stay distinct from 7.

The parsers of Arrow and NumPy accept non-canonical forms, and would therefore merge nodes.
"""

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...kernels.buffers import as_read_only, empty
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import count_trailing_zeros, load_byte, load_bytes
from ...storage.arrow import get_string_buffers, to_arrow

_ZERO_WORD = np.uint64(0x3030303030303030)  # the character 0 in each of eight bytes
_POWERS_OF_TEN = 10 ** np.arange(9, dtype=np.uint64)
_ZERO_BYTE = ord("0")
_MINUS_BYTE = ord("-")
_NEWLINE_BYTE = ord("\n")


def parse_integers(text: pa.Array, id_type: pa.DataType) -> pa.Array | None:
    """Parse the strings `text` as uint64 if `id_type` is uint64, or else as int64. Returns None if one is invalid."""
    values = empty(len(text), np.uint64)
    is_signed = id_type != pa.uint64()
    if not _parse_fields(*map(as_read_only, get_string_buffers(text)), is_signed, values):
        return None
    return to_arrow(values.view(np.int64) if is_signed else values)


def parse_integer_rows(lines: bytes, delimiter: int, column_count: int) -> list[pa.Array] | None:
    """Parse `lines` into `column_count` int64 columns, or return None if a non-empty line has any other content.

    `delimiter` is a byte value. Every line must end with a newline.
    """
    columns = empty((column_count, len(lines) // (2 * column_count) + 1), np.uint64)
    row_count = _parse_rows(np.frombuffer(lines, np.uint8), delimiter, columns)
    return None if row_count < 0 else [to_arrow(column[:row_count].view(np.int64)) for column in columns]


@jit_inline
def _parse_leading_digits(start: int, stop: int) -> tuple[np.uint64, int]:
    """Return the value and the count of up to eight digits at the address `start`, reading no further than `stop`."""
    word = load_bytes(start, stop - start) ^ _ZERO_WORD
    # A byte that is not a digit now exceeds 9, so it has a nonzero high nibble before or after adding 6.
    non_digit_mask = ((word + np.uint64(0x0606060606060606)) | word) & np.uint64(0xF0F0F0F0F0F0F0F0)
    digit_count = count_trailing_zeros(non_digit_mask) >> 3
    # The shift is split in two, because a single shift by 64 bits is undefined.
    digits = word << np.uint64(32 - 4 * digit_count) << np.uint64(32 - 4 * digit_count)
    # Combine adjacent digits into groups of two, four and eight.
    pairs = (digits * np.uint64(10) + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
    quads = (pairs * np.uint64(100) + (pairs >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
    return (quads * np.uint64(10_000) + (quads >> np.uint64(32))) & np.uint64(0xFFFFFFFF), digit_count


@jit_inline
def _parse_leading_integer(start: int, stop: int, is_signed: bool) -> tuple[np.uint64, int]:
    """Return the integer at the beginning of the address range from `start` to `stop`, and its end address.

    The end address is -1 if there is no canonical integer, or if the value overflows 64 bits.
    """
    is_negative = is_signed and start < stop and load_byte(start) == _MINUS_BYTE
    if is_negative:
        start += 1
    if start == stop:
        return np.uint64(0), -1
    value, digit_count = _parse_leading_digits(start, stop)
    if digit_count == 0 or (load_byte(start) == _ZERO_BYTE and (is_negative or digit_count > 1)):
        return value, -1
    end = start + digit_count
    while digit_count == 8 and end < stop:
        low_digits, digit_count = _parse_leading_digits(end, stop)
        max_value = np.uint64(2**63 - 1) + np.uint64(is_negative) if is_signed else np.uint64(2**64 - 1)
        if end + digit_count - start > 18 and value > (max_value - low_digits) // _POWERS_OF_TEN[digit_count]:
            return value, -1
        value = value * _POWERS_OF_TEN[digit_count] + low_digits
        end = end + digit_count
    return np.uint64(0) - value if is_negative else value, end


@jit_kernel
def _parse_fields(offsets: Array, data: Array, is_signed: bool, values: Array) -> bool:
    """Parse the Arrow string buffers `offsets` and `data` into `values`, and return whether all are integers."""
    data_address = np.int64(data.ctypes.data)
    for index in range(len(values)):
        values[index], end = _parse_leading_integer(
            data_address + offsets[index], data_address + offsets[index + 1], is_signed
        )
        if end != data_address + offsets[index + 1]:
            return False
    return True


@jit_kernel
def _parse_rows(data: Array, delimiter: int, columns: Array) -> int:
    """Parse the lines in `data` into `columns`, and return the row count, or -1 if a line is malformed."""
    address = np.int64(data.ctypes.data)
    row_count = 0
    stop = address + len(data)
    while address < stop:
        if load_byte(address) == _NEWLINE_BYTE:
            address += 1
            continue
        for column_index in range(len(columns)):
            columns[column_index, np.uint64(row_count)], address = _parse_leading_integer(address, stop, True)
            if address < 0 or load_byte(address) != (delimiter if column_index + 1 < len(columns) else _NEWLINE_BYTE):
                return -1
            address += 1
        row_count += 1
    return row_count
