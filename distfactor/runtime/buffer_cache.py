"""The reuse of temporary buffers between the steps of a solver, which would otherwise cause page faults in each."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_SIZE_CLASS_BITS = 4  # the significant bits of a cached buffer's size, which is rounded up by at most an eighth
_MIN_EARLIER_STEPS = 3  # the steps that must have requested a size before it is cached
_MAX_CACHE_AGE = 2  # the number of steps after its last allocation for which a buffer stays in the cache


class _CacheEntry(NamedTuple):
    buffer: pa.Buffer
    # Every view references this array. A callback would suppress a KeyboardInterrupt, so the reference is polled.
    array_reference: weakref.ref[NDArray[Any]]
    step_index: int


class BufferCache:
    """Keeps the buffers that the last few steps of a loop allocated, and reuses those whose arrays have been freed.

    Only sizes that recur are kept, because a cached buffer cannot serve another size, which raises the peak memory.
    """

    def __init__(self) -> None:
        self._entries: dict[int, list[_CacheEntry]] = {}  # keyed by buffer size, and ordered by last allocation
        self._step_counts: Counter[int] = Counter()  # the number of earlier steps that requested each size
        self._requested_sizes: set[int] = set()  # those of the current step
        self._step_index = 0
        self._remaining_bytes = 0  # the bytes that the current step may add
        self._lock = threading.Lock()

    @contextmanager
    def run_step(self, max_bytes: int) -> Iterator[None]:
        """Add the allocations of the `with` block to the cache. If that would exceed `max_bytes`, it is cleared."""
        with self._lock:
            self._step_index += 1
            self._step_counts.update(self._requested_sizes)
            self._requested_sizes.clear()
            min_step_index = self._step_index - _MAX_CACHE_AGE
            self._entries = {
                size: recent_entries
                for size, entries in self._entries.items()
                if (recent_entries := [entry for entry in entries if entry.step_index >= min_step_index])
            }
            self._remaining_bytes = max_bytes - sum(size * len(entries) for size, entries in self._entries.items())
        if self._remaining_bytes <= 0:
            self.clear()
        try:
            yield
        finally:
            self._remaining_bytes = 0

    def allocate_bytes(self, byte_count: int) -> NDArray[np.uint8] | None:
        """Return `byte_count` uninitialized bytes of a cached buffer, or None if none is free or may be added."""
        alignment = 1 << max(0, byte_count.bit_length() - _SIZE_CLASS_BITS)
        size = byte_count + -byte_count % alignment
        with self._lock:
            self._requested_sizes.add(size)
            if self._step_counts[size] < _MIN_EARLIER_STEPS:
                self._evict_free_buffers(size)
                return None
            entries = self._entries.get(size, [])
            for index in reversed(range(len(entries))):
                if entries[index].array_reference() is None:
                    buffer = entries.pop(index).buffer
                    break
            else:
                if size > self._remaining_bytes:
                    if self._remaining_bytes:
                        self._entries, self._remaining_bytes = {}, 0
                    return None
                self._remaining_bytes -= size
                buffer = pa.allocate_buffer(size)
            array = np.frombuffer(buffer, np.uint8, byte_count)
            self._entries.setdefault(size, []).append(_CacheEntry(buffer, weakref.ref(array), self._step_index))
            return array

    def _evict_free_buffers(self, byte_count: int) -> None:
        """Return free buffers of about `byte_count` bytes to the pool, which can reuse them without page faults."""
        for size, entries in self._entries.items():
            for index in reversed(range(len(entries))):
                if size <= byte_count and entries[index].array_reference() is None:
                    del entries[index]
                    byte_count -= size

    def clear(self) -> None:
        """Return the buffers to the pool, each as soon as its array is freed, and add none until the next step."""
        with self._lock:
            self._step_counts.clear()
            self._requested_sizes.clear()
            self._entries, self._remaining_bytes = {}, 0


buffer_cache = BufferCache()
