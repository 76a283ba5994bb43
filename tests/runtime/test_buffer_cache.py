"""`BufferCache` reuses a buffer only after its last view is freed, and keeps to its byte limit."""

import numpy as np
import pyarrow as pa
import pytest

from distfactor.kernels.buffers import empty
from distfactor.runtime.buffer_cache import BufferCache, buffer_cache

BYTE_COUNT = 1 << 20


def request_in_three_steps(cache, *byte_counts):
    """Make `byte_counts` recurring sizes of `cache`, which does not serve them before that."""
    cache.clear()
    for _ in range(3):
        with cache.run_step(8 * BYTE_COUNT):
            assert all(cache.allocate_bytes(byte_count) is None for byte_count in byte_counts)


@pytest.mark.parametrize(
    "create_view",
    [
        lambda array: array.T[5:],
        lambda array: array.data,
        lambda array: np.frombuffer(array.data, np.uint8),
        lambda array: pa.array(array.ravel()),
    ],
)
def test_buffer_is_reused_only_after_its_last_view_is_freed(create_view):
    shape = (BYTE_COUNT // 64, 8)
    request_in_three_steps(buffer_cache, BYTE_COUNT)
    with buffer_cache.run_step(8 * BYTE_COUNT):
        array = empty(shape, np.float64)
        address = array.ctypes.data
        view = create_view(array)
        del array
        other_array = empty(shape, np.float64)
        assert other_array.ctypes.data != address
        del view
        assert empty(shape, np.float64).ctypes.data == address
    buffer_cache.clear()


def test_cache_is_cleared_by_a_step_that_exceeds_its_limit():
    cache = BufferCache()
    request_in_three_steps(cache, BYTE_COUNT, 2 * BYTE_COUNT)
    with cache.run_step(2 * BYTE_COUNT):
        assert cache.allocate_bytes(BYTE_COUNT).nbytes == BYTE_COUNT
        assert cache.allocate_bytes(2 * BYTE_COUNT) is None
        assert cache.allocate_bytes(BYTE_COUNT) is None


def test_buffer_expires_after_steps_that_do_not_use_it():
    cache = BufferCache()
    request_in_three_steps(cache, BYTE_COUNT, 2 * BYTE_COUNT)
    with cache.run_step(BYTE_COUNT):
        cache.allocate_bytes(BYTE_COUNT)
    assert cache.allocate_bytes(BYTE_COUNT - 1).nbytes == BYTE_COUNT - 1  # outside a step, buffers are only reused
    for _ in range(4):
        with cache.run_step(2 * BYTE_COUNT):
            pass
    assert cache.allocate_bytes(BYTE_COUNT) is None


def test_request_of_another_size_evicts_only_free_buffers():
    cache = BufferCache()
    request_in_three_steps(cache, BYTE_COUNT)
    with cache.run_step(8 * BYTE_COUNT):
        arrays = [cache.allocate_bytes(BYTE_COUNT) for _ in range(4)]
    used_address = arrays[3].ctypes.data
    del arrays[:3]
    assert cache.allocate_bytes(2 * BYTE_COUNT) is None
    arrays.clear()
    arrays = [cache.allocate_bytes(BYTE_COUNT) for _ in range(3)]
    assert arrays[0].ctypes.data == used_address
    assert [array is None for array in arrays] == [False, False, True]
