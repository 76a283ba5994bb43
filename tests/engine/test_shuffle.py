"""`TableShuffle` delivers each row range unchanged, through files on disk and through the file cache."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from distfactor.engine import TableShuffle, TaskExecutor, receive_sender_tables, receive_table
from distfactor.errors import DamagedFileError
from distfactor.runtime.partitioning import AxisPartition
from distfactor.storage.file_cache import FileCache
from distfactor.storage.location import Location

PARTITIONS = tuple(AxisPartition(3, 1).split(3))
TABLE = pa.table(
    {
        "key": [0.5, -np.inf, 2.0, 3.0, 4.0, 5.0],
        "rank": pa.array(range(6), pa.uint32()),
        "integer_id": pa.array([None, None, 2**63, 1, 2, 3], pa.uint64()),
        "text_id": pa.array(["007", "", "é", None, "long" * 100, "z"], pa.large_string()),
        "short_text": pa.array(list("abcdef"), pa.string()),
        "binary_id": pa.array([b"\xff", b"", b"", b"", b"", b"\x00"], pa.large_binary()),
        "absent": pa.nulls(6, pa.large_string()),
    }
)


@pytest.mark.parametrize("is_cached", [False, True])
def test_shuffle_delivers_one_table_per_sender(tmp_path, is_cached):
    directory = replace(Location.from_url(tmp_path), file_cache=FileCache(1 << 20) if is_cached else None)
    shuffle = TableShuffle(directory, PARTITIONS)
    # Sender 0 has a table of two chunks, sender 1 a slice with an offset and fewer nulls, and sender 2 an empty table.
    tables = [pa.concat_tables([TABLE.slice(0, 2), TABLE.slice(2)]), TABLE.slice(4), TABLE.slice(0, 0)]
    bounds = [[0, 4, 4, 6], [0, 1, 1, 2], [0, 0, 0, 0]]
    for sender, table in enumerate(tables):
        shuffle.send_table("topic", sender, table, bounds[sender])
    assert any(tmp_path.iterdir()) != is_cached
    for receiver, shuffle_input in enumerate(shuffle.route_topic(TaskExecutor(), "topic")):
        expected = [table[rows[receiver] : rows[receiver + 1]] for table, rows in zip(tables, bounds, strict=True)]
        actual = receive_table(shuffle_input)
        actual.validate(full=True)
        assert actual.equals(pa.concat_tables(expected))
        assert receive_sender_tables(shuffle_input) == expected


def test_shuffle_detects_a_flipped_bit(tmp_path):
    shuffle = TableShuffle(Location.from_url(tmp_path), PARTITIONS[:1])
    shuffle.send_table("topic", 0, TABLE.select(["key"]), [0, len(TABLE)])
    (path,) = tmp_path.iterdir()
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedFileError, match=path.name):
        receive_table(*shuffle.route_topic(TaskExecutor(), "topic"))
