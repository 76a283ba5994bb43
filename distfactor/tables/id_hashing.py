"""Hashing of node ids to 64-bit keys. Nodes are numbered in key order, which is independent of the input order.

Integer ids are hashed with a bijection, and string ids with a salted hash. Strings with equal keys are compared to
detect collisions. After a collision, loading restarts with the next salt.
"""

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..kernels.buffers import as_read_only, empty, ensure_capacity, zeros
from ..kernels.hashing import splitmix64
from ..kernels.jit import jit_inline, jit_kernel
from ..kernels.simd import load_bytes, prefetch, prefetch_sequential
from ..storage.arrow import from_string_buffers, get_string_buffers, to_arrow, to_numpy

_MAX_LOAD_FACTOR = 0.3  # the load factor at which the hash table doubles in size
_PREFETCH_DISTANCE = 48  # the number of keys between the prefetch of an entry and its use


class KeyCollisionError(Exception):
    """Two different strings have the same key."""


def hash_ids(ids: pa.Array, salt: int) -> Array:
    """Return the uint64 key of each of the integer or string `ids`. Only string keys depend on `salt`."""
    keys = empty(len(ids), np.uint64)
    if pa.types.is_integer(ids.type):
        _hash_integers(as_read_only(to_numpy(ids).astype(np.int64, copy=False)), keys)
    else:
        _hash_strings(*map(as_read_only, get_string_buffers(ids)), np.uint64(salt), keys)
    return keys


def decode_integer_keys(keys: Array, id_type: pa.DataType) -> pa.Array:
    """Return the integer ids of type `id_type` that `hash_ids` maps to `keys`."""
    values = empty(len(keys), np.uint64)
    _invert_splitmix64(keys, values)
    return to_arrow(values if id_type == pa.uint64() else values.view(np.int64)).cast(id_type)


class Factorizer:
    """Assigns the codes 0, 1, 2, … to ids in order of first appearance, with an open-addressing hash table."""

    def __init__(self, expected_count: int = 0) -> None:
        self.count = 0  # the number of distinct ids
        self._keys = empty(1, np.uint64)  # indexed by code + 1; element 0 is a sentinel
        self._allocate_table(1 << max(10, int(expected_count / _MAX_LOAD_FACTOR).bit_length()))
        self._string_offsets = zeros(1, np.int64)
        self._string_data = empty(0, np.uint8)

    @property
    def keys(self) -> Array:
        """The distinct keys, indexed by code."""
        return self._keys[1 : self.count + 1]

    @property
    def strings(self) -> pa.Array:
        """The distinct string ids, indexed by code."""
        return from_string_buffers(self._string_offsets[: self.count + 1], self._string_data)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + self._keys.nbytes + self._string_offsets.nbytes + self._string_data.nbytes

    def encode(self, keys: Array, strings: pa.Array | None, codes: Array) -> None:
        """Write the code of each of `keys` to `codes`, assigning new codes to new keys.

        `strings` are the corresponding ids, or None for integer ids. Raises `KeyCollisionError` if two different
        strings have the same key.
        """
        previous_count = self.count
        encoded_count = 0
        while True:
            encoded_count, self.count = _insert_keys(self._table, self._keys, self.count, keys, codes, encoded_count)
            if encoded_count == len(keys):
                break
            # The table is full, so double it and rehash the distinct keys.
            self._allocate_table(2 * len(self._table))
            _insert_keys(self._table, self._keys, 0, self.keys, empty(self.count, np.uint32), 0)
        if strings is not None:
            offsets, data = map(as_read_only, get_string_buffers(strings))
            self._string_offsets = ensure_capacity(self._string_offsets, self.count + 1)
            max_bytes = self._string_offsets[previous_count] + offsets[-1] - offsets[0]
            self._string_data = ensure_capacity(self._string_data, max_bytes)
            if not _intern_strings(offsets, data, codes, previous_count, self._string_offsets, self._string_data):
                raise KeyCollisionError

    def argsort_keys(self) -> Array:
        """Return the codes in order of ascending key."""
        # Sorting the keys and looking up their codes is twice as fast as an argsort.
        sorted_keys = np.sort(self.keys)
        codes = empty(self.count, np.uint32)
        self.encode(sorted_keys, None, codes)
        return codes

    def _allocate_table(self, slot_count: int) -> None:
        """Allocate an empty hash table of `slot_count` slots, and grow `_keys` to the capacity of that table."""
        # A slot stores only code + 1, or 0 if it is empty, so that a sparse table still fits in the CPU cache.
        self._table = zeros(slot_count, np.uint32)
        self._keys = ensure_capacity(self._keys, int(slot_count * _MAX_LOAD_FACTOR))


@jit_kernel
def _hash_integers(values: Array, keys: Array) -> None:
    """Write the SplitMix64 hash of each of `values` to `keys`."""
    for index in range(len(values)):
        keys[index] = splitmix64(np.uint64(values[index]))


@jit_inline
def _invert_xorshift(value: np.uint64, shift: int) -> np.uint64:
    """Return the x for which x ^ (x >> `shift`) equals `value`. Requires 3 * `shift` >= 64."""
    return value ^ (value >> np.uint64(shift)) ^ (value >> np.uint64(2 * shift))


@jit_kernel
def _invert_splitmix64(keys: Array, values: Array) -> None:
    """Write the preimage of each of `keys` to `values`. The multipliers are the modular inverses of SplitMix64's."""
    for index in range(len(keys)):
        value = _invert_xorshift(keys[index], 31) * np.uint64(0x319642B2D24D8EC3)
        values[index] = _invert_xorshift(_invert_xorshift(value, 27) * np.uint64(0x96DE1B173F119089), 30)


@jit_kernel
def _hash_strings(offsets: Array, data: Array, salt: np.uint64, keys: Array) -> None:
    """Hash each string in the Arrow buffers `offsets` and `data` into `keys`, eight bytes at a time."""
    for index in range(len(keys)):
        start, stop = offsets[index], offsets[index + 1]
        key = splitmix64(splitmix64(salt + np.uint64(1)) + np.uint64(stop - start))
        for offset in range(start, stop, 8):
            key = splitmix64(key ^ load_bytes(np.int64(data.ctypes.data) + offset, stop - offset))
        keys[index] = key


@jit_kernel
def _insert_keys(
    table: Array, distinct_keys: Array, distinct_count: int, keys: Array, codes: Array, start: int
) -> tuple[int, int]:
    """Insert `keys[start:]` into the hash `table` and write their `codes`, stopping early if `distinct_keys` is full.

    Returns the index of the first key that was not inserted, and the new `distinct_count`.
    """
    mask = np.uint64(len(table) - 1)
    last_index = len(keys) - 1
    for index in range(start, len(keys)):
        if distinct_count + 1 == len(distinct_keys):
            return index, distinct_count
        # A lookup has two dependent loads, so the slot is prefetched before the key that it references.
        slot_prefetch_key = keys[np.uint64(min(index + 3 * _PREFETCH_DISTANCE, last_index))]
        entry_prefetch_key = keys[np.uint64(min(index + _PREFETCH_DISTANCE, last_index))]
        prefetch_sequential(keys, index)
        prefetch_sequential(codes, index)
        prefetch(table.ctypes.data + np.uint64(4) * (slot_prefetch_key & mask))
        prefetch(distinct_keys.ctypes.data + np.uint64(8) * np.uint64(table[entry_prefetch_key & mask]))
        # An empty slot references the sentinel at index 0, so one comparison ends the probe for known and new keys.
        key = keys[index]
        distinct_keys[0] = key
        distinct_keys[np.uint64(distinct_count + 1)] = key
        slot = key & mask
        while distinct_keys[table[slot]] != key:
            slot = (slot + np.uint64(1)) & mask
        key_index = table[slot]
        distinct_count += key_index == 0
        key_index = key_index if key_index else np.uint32(distinct_count)
        table[slot] = key_index
        codes[index] = key_index - 1
    return len(keys), distinct_count


@jit_kernel
def _intern_strings(
    offsets: Array, data: Array, codes: Array, interned_count: int, interned_offsets: Array, interned_data: Array
) -> bool:
    """Append the strings in `offsets` and `data` whose `codes` are new to `interned_offsets` and `interned_data`.

    Returns False if any other string differs from the interned string with its code.
    """
    last_index = len(codes) - 1
    data_address = np.int64(data.ctypes.data)
    interned_address = np.int64(interned_data.ctypes.data)
    for index in range(len(codes)):
        offset_prefetch_code = np.int64(codes[min(index + _PREFETCH_DISTANCE, last_index)])
        prefetch(np.int64(interned_offsets.ctypes.data) + 8 * offset_prefetch_code)
        data_prefetch_code = int(codes[min(index + _PREFETCH_DISTANCE // 2, last_index)])
        prefetch(interned_address + interned_offsets[min(data_prefetch_code, interned_count)])
        prefetch(interned_address + interned_offsets[min(data_prefetch_code + 1, interned_count)])
        code = np.int64(codes[index])
        start = offsets[index]
        length = offsets[index + 1] - offsets[index]
        interned_start = interned_offsets[code]
        differing_bits = np.uint64(0)
        if code == interned_count:
            interned_count += 1
            interned_offsets[interned_count] = interned_start + length
            for offset in range(length):
                interned_data[np.uint64(interned_start + offset)] = data[np.uint64(start + offset)]
        elif interned_offsets[code + 1] - interned_start != length:
            return False
        else:
            for offset in range(0, length, 8):
                remaining_bytes = length - offset
                interned_word = load_bytes(interned_address + interned_start + offset, remaining_bytes)
                differing_bits |= interned_word ^ load_bytes(data_address + start + offset, remaining_bytes)
            if differing_bits:
                return False
    return True
