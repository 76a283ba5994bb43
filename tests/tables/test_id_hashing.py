"""Hashing of string ids, and their factorisation into codes."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distfactor.tables.id_hashing import Factorizer, KeyCollisionError, hash_ids


def compute_splitmix64(value):
    """Return the SplitMix64 finaliser of `value`, in pure Python."""
    for shift, multiplier in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        value = (value ^ value >> shift) * multiplier % 2**64
    return value ^ value >> 31


def compute_reference_key(text, salt):
    """Return the 64-bit hash of the bytes `text` with `salt`, as a pure-Python reference for `hash_ids`."""
    key = compute_splitmix64((compute_splitmix64(salt + 1) + len(text)) % 2**64)
    for start in range(0, len(text), 8):
        key = compute_splitmix64(key ^ int.from_bytes(text[start : start + 8], "little"))
    return key


@given(st.lists(st.binary(max_size=20), min_size=1), st.integers(0, 3))
def test_hash_ids_matches_reference_for_each_string(texts, salt):
    assert hash_ids(pa.array(texts), salt).tolist() == [compute_reference_key(text, salt) for text in texts]


def test_factorizer_assigns_codes_by_first_appearance_across_resizes():
    values = np.random.default_rng(0).integers(5000, size=30_000)
    factorizer = Factorizer()
    codes = np.empty(len(values), np.uint32)
    for indices in np.split(np.arange(len(values)), 3):
        strings = pa.array([f"id {value}" * (1 + value % 3) for value in values[indices]])
        factorizer.encode(hash_ids(strings, 0), strings, codes[indices[0] : indices[-1] + 1])
    expected_codes = {}
    assert codes.tolist() == [expected_codes.setdefault(value, len(expected_codes)) for value in values]


@pytest.mark.parametrize("mismatch_index", range(19))
def test_factorizer_raises_on_key_collision(mismatch_index):
    strings = pa.array(["a" * 19, "a" * mismatch_index + "b" + "a" * (18 - mismatch_index)])
    with pytest.raises(KeyCollisionError):
        Factorizer().encode(np.array([7, 7], np.uint64), strings, np.empty(2, np.uint32))
