"""NumPy's array constructors, backed by Arrow's memory pool.

NumPy returns the memory of a freed array above the mmap threshold to the operating system, which zeroes each page on
its next use. For a solver that allocates the same arrays in every iteration, those page faults take as long as the
arithmetic. Arrow's pool keeps free memory for about a second, and `BufferCache` covers iterations that take longer.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from ..runtime.buffer_cache import buffer_cache
from .jit import jit_kernel
from .simd import load, make_lane_tuple, prefetch, prefetch_sequential, sizeof_vector, store, zero_vector

_PREFETCH_DISTANCE = 96  # the number of indices between a prefetch and the use of its value
_MIN_CACHED_BYTES = 1 << 18


def empty(shape: int | tuple[int, ...], dtype: DTypeLike, order: Literal["C", "F"] = "C") -> NDArray[Any]:
    """Allocate an uninitialized array from the pool, aligned to a cache line."""
    byte_count = int(math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    if byte_count >= _MIN_CACHED_BYTES and (cached_bytes := buffer_cache.allocate_bytes(byte_count)) is not None:
        return cached_bytes.view(dtype).reshape(shape, order=order)
    return np.frombuffer(pa.allocate_buffer(byte_count), dtype).reshape(shape, order=order)


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Allocate an array of zeros from the pool."""
    array = empty(shape, dtype)
    array.fill(0)
    return array


def ensure_capacity(array: NDArray[Any], min_length: int) -> NDArray[Any]:
    """Return the 1-D `array` if it has `min_length` elements or more, and otherwise a copy with at least that many."""
    if min_length <= len(array):
        return array
    resized = empty(max(min_length, len(array) * 3 // 2), array.dtype)
    resized[: len(array)] = array
    return resized


def as_read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only, C-contiguous view of `array`, copying it only if it is not C-contiguous.

    Memory-mapped blocks are read-only. Passing every input as read-only halves the signatures that Numba compiles.
    """
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view


def as_writable(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` if it is writable and C-contiguous, and otherwise a writable, C-contiguous copy."""
    return array if array.flags.writeable and array.flags.c_contiguous else copy(array)


def copy(array: NDArray[Any]) -> NDArray[Any]:
    """Return a C-contiguous copy of `array`, allocated from the pool."""
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result


def take(values: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """Return `values[indices]` for 1-D arrays, with prefetching and without NumPy's int64 copy of `indices`."""
    result = empty(len(indices), values.dtype)
    _gather_values(as_read_only(values), as_read_only(indices), result)
    return result


def take_rows(block: NDArray[Any], indices: NDArray[Any], first_index: int, out: NDArray[Any]) -> None:
    """Set the C-contiguous `out` to `block[indices - first_index]`, with prefetching and without temporary arrays."""
    row_bytes = block.shape[1] * block.itemsize
    if block.flags.c_contiguous and row_bytes.bit_count() == 1 and row_bytes >= 4:
        words, output_words = block.view(np.uint32), out.view(np.uint32)
        _gather_rows(
            as_read_only(words), as_read_only(indices), first_index, make_lane_tuple(row_bytes // 4), output_words
        )
    else:
        block.take(indices - first_index, axis=0, out=out, mode="clip")  # the default mode would buffer `out`


def release_unused_memory() -> None:
    """Return the pool's free memory to the operating system."""
    buffer_cache.clear()
    pa.default_memory_pool().release_unused()


def concatenate(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenate 1-D `arrays` of one dtype into an array from the pool."""
    return np.concatenate(arrays, out=empty(sum(map(len, arrays)), arrays[0].dtype))


@jit_kernel
def _gather_values(values: NDArray[Any], indices: NDArray[Any], out: NDArray[Any]) -> None:
    """Set `out` to `values[indices]`."""
    for position in range(len(indices)):
        prefetch_index = indices[np.uint64(min(position + _PREFETCH_DISTANCE, len(indices) - 1))]
        prefetch_sequential(indices, position)
        prefetch_sequential(out, position)
        prefetch(np.int64(values.ctypes.data) + values.itemsize * np.int64(prefetch_index))
        out[position] = values[indices[position]]


@jit_kernel
def _gather_rows(
    block: NDArray[Any], indices: NDArray[Any], first_index: int, row_lanes: Any, out: NDArray[Any]
) -> None:
    """Set `out` to `block[indices - first_index]`. Both are row-major, and a row is one vector of `row_lanes`."""
    zero = zero_vector(out, row_lanes)
    row_bytes = sizeof_vector(zero)
    base_address = np.int64(block.ctypes.data) - first_index * row_bytes
    for position in range(len(indices)):
        prefetch_index = indices[np.uint64(min(position + _PREFETCH_DISTANCE, len(indices) - 1))]
        prefetch(base_address + np.int64(prefetch_index) * row_bytes)
        row = load(base_address + np.int64(indices[position]) * row_bytes, zero)
        store(np.int64(out.ctypes.data) + position * row_bytes, row)
