"""A worker's block store: in memory up to a budget, and spilled to the worker's disk beyond it.

Solvers scan their blocks cyclically, so LRU eviction would miss on every read. Resident blocks are evicted only for
the tasks of another client. Blocks that arrive once the budget is exhausted go to files, which are memory-mapped only
while an operation reads them.
"""

import functools
import mmap
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._typing import Array
from ...storage.location import translate_disk_full

_MIN_TRACKED_BYTES = 1 << 16  # arrays below this byte count are neither counted against the budget nor spilled
_DISPLACED_BUDGET_FRACTION = 1 / 32  # the fraction of its budget that a displaced store may use


class SessionAbortedError(Exception):
    """The session was closed on this worker, or one of its peer workers was lost. The message may be empty."""


class _SpilledArray:
    """An array in a file, which is deleted when this object is garbage-collected."""

    def __init__(self, array: Array, directory: str) -> None:
        self._shape = array.shape
        self._dtype = array.dtype
        self._is_column_major = array.flags.f_contiguous
        with translate_disk_full(directory), tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
            self._path = Path(file.name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)
            file.write(np.ascontiguousarray(array.T if self._is_column_major else array).data)

    def map_file(self) -> Array:
        """Return the array as a read-only memory map."""
        with self._path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self._shape, self._dtype, mapping, order="F" if self._is_column_major else "C")


class _StoredBlock(NamedTuple):
    """A block with its memory accounting. If `is_spilled`, some leaves of `value` are `_SpilledArray`s."""

    value: Any
    resident_bytes: int
    is_persistent: bool
    is_spilled: bool


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf of `value`, which is a non-tuple object or a nested tuple of those."""
    if not isinstance(value, tuple):
        return function(value)
    leaves = [_map_leaves(function, item) for item in value]
    return type(value)(*leaves) if hasattr(value, "_fields") else tuple(leaves)


def _is_tracked(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.nbytes >= _MIN_TRACKED_BYTES


def _spill_leaf(directory: str, leaf: Any) -> Any:
    return _SpilledArray(leaf, directory) if _is_tracked(leaf) else leaf


def _load_leaf_if_spilled(leaf: Any) -> Any:
    return leaf.map_file() if isinstance(leaf, _SpilledArray) else leaf


class BlockStore:
    """A thread-safe mapping from `(key, block_index)` to blocks. A read waits until its block is present.

    Args:
        budget_bytes: The maximum total size of the resident blocks.
        get_spill_root: Returns the parent of the spill directory. It is first called when a block spills.
        transient_fraction: The fraction of the budget that persistent blocks may not use. Transient blocks, such as
            the input of a product, are read most often.
        open_stores: The open stores of one worker, which share the budget. This store is a member until it is closed.
    """

    def __init__(
        self,
        budget_bytes: int,
        get_spill_root: Callable[[], str | None],
        transient_fraction: float,
        open_stores: set[BlockStore] | None = None,
    ) -> None:
        self._budget_bytes = budget_bytes
        self._persistent_budget_bytes = budget_bytes * (1 - transient_fraction)
        self._get_spill_root = get_spill_root
        self._spill_directory: str | None = None
        self._blocks: dict[Hashable, dict[int, _StoredBlock]] = {}
        self._resident_bytes = 0
        self._persistent_bytes = 0
        self._lock = threading.RLock()
        self._spill_lock = threading.Lock()
        # A condition for each missing block that a thread waits for, so that storing a block wakes no other thread.
        self._conditions: dict[tuple[Hashable, int], threading.Condition] = {}
        self._is_closed = False
        self.close_cause: BaseException | None = None  # the first exception that was passed to `close`
        self._open_stores = set() if open_stores is None else open_stores
        self._open_stores.add(self)
        self.is_displaced: Callable[[], bool] = lambda: False  # whether another client's task needs the memory

    @property
    def resident_bytes(self) -> int:
        return self._resident_bytes

    @property
    def free_bytes(self) -> int:
        """The part of the budget that no open store uses."""
        return int(self._get_free_bytes(is_persistent=False))

    def put_block(self, key: Hashable, block_index: int, value: Any, *, is_persistent: bool) -> None:
        """Store `value`, spill those of its arrays that exceed the budget, and notify the threads that wait for it."""
        resident_bytes = 0
        is_spilled = False

        def store_leaf(leaf: Any) -> Any:
            """Return `leaf` as stored: resident if it fits the budget, and otherwise as a `_SpilledArray`."""
            nonlocal resident_bytes, is_spilled
            if not _is_tracked(leaf):
                return leaf
            with self._lock:
                if self._is_closed:
                    raise SessionAbortedError
                if leaf.nbytes <= self._get_free_bytes(is_persistent):
                    self._add_resident_bytes(leaf.nbytes, is_persistent)
                    resident_bytes += leaf.nbytes
                    # A view would retain its base array, which is not counted against the budget.
                    has_larger_base = getattr(leaf.base, "nbytes", 0) > leaf.nbytes + _MIN_TRACKED_BYTES
                    return leaf.copy("K") if has_larger_base else leaf
                directory = self._ensure_spill_directory()
                is_spilled = True
            with self._abort_if_closed():
                return _SpilledArray(leaf, directory)

        stored_value = _map_leaves(store_leaf, value)
        with self._lock:
            block = _StoredBlock(stored_value, resident_bytes, is_persistent, is_spilled)
            self._blocks.setdefault(key, {})[block_index] = block
            if condition := self._conditions.pop((key, block_index), None):
                condition.notify_all()

    def spill_excess_blocks(self) -> int:
        """Spill resident blocks until the open stores are within the current budget. Return the bytes that it frees."""
        with self._spill_lock:  # a concurrent caller must not return before the memory is free
            with self._lock:
                block_keys = [(key, index) for key, blocks in self._blocks.items() for index in blocks]
            freed_bytes = 0
            for key, index in block_keys:
                with self._lock:
                    if self._is_closed or self._get_free_bytes(is_persistent=False) >= 0:
                        break
                    if not ((block := self._blocks.get(key, {}).get(index)) and block.resident_bytes):
                        continue
                    directory = self._ensure_spill_directory()
                try:
                    value = _map_leaves(functools.partial(_spill_leaf, directory), block.value)
                except FileNotFoundError:  # `close` has removed the directory
                    break
                with self._lock:
                    if self._blocks.get(key, {}).get(index) is block:
                        self._blocks[key][index] = _StoredBlock(value, 0, block.is_persistent, is_spilled=True)
                        self._add_resident_bytes(-block.resident_bytes, block.is_persistent)
                        freed_bytes += block.resident_bytes
            return freed_bytes

    def has_block(self, key: Hashable, block_index: int) -> bool:
        return block_index in self._blocks.get(key, ())

    def is_spilled(self, key: Hashable, block_index: int) -> bool:
        """Return whether the block is present, with some of its arrays in files."""
        block = self._blocks.get(key, {}).get(block_index)
        return block is not None and block.is_spilled

    def get_block(self, key: Hashable, block_index: int) -> Any:
        """Wait until the block is present, and return it. Raises `SessionAbortedError` if the store is closed."""
        with self._lock:
            while not self._is_closed and block_index not in self._blocks.get(key, ()):
                self._conditions.setdefault((key, block_index), threading.Condition(self._lock)).wait()
            if self._is_closed:
                raise SessionAbortedError
            block = self._blocks[key][block_index]
        if not block.is_spilled:
            return block.value
        with self._abort_if_closed():
            return _map_leaves(_load_leaf_if_spilled, block.value)

    def drop_key(self, key: Hashable) -> None:
        """Remove all blocks of `key`."""
        with self._lock:
            for block in self._blocks.pop(key, {}).values():
                self._add_resident_bytes(-block.resident_bytes, block.is_persistent)

    def drop_block(self, key: Hashable, block_index: int) -> None:
        with self._lock:
            if block := self._blocks.get(key, {}).pop(block_index, None):
                self._add_resident_bytes(-block.resident_bytes, block.is_persistent)

    def close(self, cause: BaseException | None = None) -> None:
        """Remove all blocks and spill files, and abort the threads that wait for a block, because of any `cause`."""
        with self._lock:
            self._is_closed = True
            self.close_cause = self.close_cause or cause
            self._open_stores.discard(self)
            self._blocks.clear()
            while self._conditions:
                self._conditions.popitem()[1].notify_all()
        if self._spill_directory:
            shutil.rmtree(self._spill_directory, ignore_errors=True)

    @contextmanager
    def _abort_if_closed(self) -> Iterator[None]:
        """Raise `SessionAbortedError` if the `with` block misses a spill file that a concurrent `close` has removed."""
        try:
            yield
        except FileNotFoundError:
            if self._is_closed:
                raise SessionAbortedError from None
            raise

    def _get_free_bytes(self, is_persistent: bool) -> float:
        """Return the remaining budget in bytes for a persistent or a transient block."""
        stores = self._open_stores.copy()  # other threads open and close stores
        budget_bytes = self._budget_bytes * (_DISPLACED_BUDGET_FRACTION if self.is_displaced() else 1)
        free_bytes = budget_bytes - sum(store._resident_bytes for store in stores)
        if not is_persistent:
            return free_bytes
        return min(free_bytes, self._persistent_budget_bytes - sum(store._persistent_bytes for store in stores))

    def _add_resident_bytes(self, byte_count: int, is_persistent: bool) -> None:
        self._resident_bytes += byte_count
        if is_persistent:
            self._persistent_bytes += byte_count

    def _ensure_spill_directory(self) -> str:
        if self._spill_directory is None:
            with translate_disk_full(root := self._get_spill_root()):
                self._spill_directory = tempfile.mkdtemp(prefix="distfactor-spill-", dir=root)
        return self._spill_directory
