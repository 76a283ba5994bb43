"""The memory budget of `BlockStore`, and its spill files."""

import numpy as np
import pytest

from distfactor.engine.execution.block_store import BlockStore, SessionAbortedError, _SpilledArray

BLOCK_BYTES = 1 << 17


def test_persistent_budget_excludes_resident_transient_blocks(tmp_path):
    store = BlockStore(4 * BLOCK_BYTES, lambda: str(tmp_path), 1 / 2)

    def is_resident_after_put(key, is_persistent):
        """Store one block under `key`, and return whether it is in memory rather than spilled."""
        store.put_block(key, 0, np.full(BLOCK_BYTES, key, np.uint8), is_persistent=is_persistent)
        assert (store.get_block(key, 0) == key).all()
        return store.get_block(key, 0).flags.writeable  # a spilled block is a read-only memory map

    assert is_resident_after_put(0, is_persistent=False)
    assert [is_resident_after_put(key, is_persistent=True) for key in (1, 2, 3)] == [True, True, False]
    assert [is_resident_after_put(key, is_persistent=False) for key in (4, 5)] == [True, False]
    store.drop_key(1)
    assert is_resident_after_put(6, is_persistent=True)
    assert store.resident_bytes == 4 * BLOCK_BYTES


@pytest.mark.parametrize("method_name", ["__init__", "map_file"])
def test_close_during_access_to_a_spill_file_aborts_the_session(tmp_path, monkeypatch, method_name):
    store = BlockStore(0, lambda: str(tmp_path), 1 / 2)
    method = getattr(_SpilledArray, method_name)
    monkeypatch.setattr(_SpilledArray, method_name, lambda *arguments: store.close() or method(*arguments))
    with pytest.raises(SessionAbortedError):
        store.put_block(0, 0, np.zeros(BLOCK_BYTES, np.uint8), is_persistent=True)
        store.get_block(0, 0)
