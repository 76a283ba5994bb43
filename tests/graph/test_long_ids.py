"""Batches and id table reads stay below `MAX_BATCH_BYTES` for ids of `ID_BYTES` bytes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distfactor
from distfactor.graph.ingest import encoded_chunks
from distfactor.tables.partitioned_table import PartitionedTable
from tests.support import read_entries

ID_BYTES = 20_000
MAX_BATCH_BYTES = 50_000_000


def make_ids(count):
    """Return `count` distinct string ids of `ID_BYTES` bytes each."""
    return [f"{index:06d}".rjust(ID_BYTES, "a") for index in range(count)]


def write_parquet(path, table, **options):
    """Write `table` to `path` as zstd-compressed Parquet with the writer `options`, and return `path`."""
    pq.write_table(table, path, compression="zstd", **options)
    return path


def decode_dictionaries(table, data_type):
    """Return `table` with each dictionary column decoded to `data_type`."""
    return pa.table({name: table[name].cast(pa.string()).cast(data_type) for name in table.column_names})


INPUT_BUILDERS = {
    "dictionary pages": lambda table, path: write_parquet(path, table, store_schema=False),
    "dictionary type": lambda table, path: write_parquet(path, table),
    "prefix encoding": lambda table, path: write_parquet(
        path, decode_dictionaries(table, pa.string()), use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
    ),
    "string views": lambda table, _: decode_dictionaries(table, pa.string_view()),
    "categorical": lambda table, _: table.to_pandas(),
    "Python strings": lambda table, _: table.to_pandas().astype(object),
}


@pytest.mark.parametrize("input_name", INPUT_BUILDERS)
def test_batches_are_bounded_in_bytes(input_name, tmp_path, monkeypatch, rng):
    """One-byte ids come first, so a sample of the leading rows underestimates the mean row size."""
    ids = ["a", "b", *make_ids(20)]
    codes = np.concatenate([rng.integers(0, 2, (2, 2000)), rng.integers(2, len(ids), (2, 3000))], axis=1)
    table = pa.table([pa.DictionaryArray.from_arrays(column_codes, ids) for column_codes in codes], ["src", "dst"])
    batch_byte_counts = []
    add_batch = encoded_chunks._ChunkWriter.add_batch

    def record_batch_size(writer, split_index, columns, values):
        batch_byte_counts.append(sum(column.get_total_buffer_size() for column in columns))
        add_batch(writer, split_index, columns, values)

    monkeypatch.setattr(encoded_chunks._ChunkWriter, "add_batch", record_batch_size)
    with distfactor.configure(memory_limit="1GB"):
        graph = distfactor.read_graph(INPUT_BUILDERS[input_name](table, tmp_path / "edges.parquet"), kind="directed")
    assert max(batch_byte_counts) < MAX_BATCH_BYTES
    assert set(read_entries(graph)) == {(ids[source], ids[target]) for source, target in codes.T}


@pytest.fixture(scope="module")
def star_store(tmp_path_factory):
    """The store path of a star graph whose ids total more than `MAX_BATCH_BYTES`, and those ids."""
    ids = make_ids(3000)
    path = tmp_path_factory.mktemp("star") / "store"
    with distfactor.configure(memory_limit="1GB", threads=1):
        distfactor.read_graph(pd.DataFrame({"src": ids[1:], "dst": ids[0]})).save(path)
    return path, ids


METHODS = {
    "vsp": lambda graph, _: distfactor.vsp(graph, 2),
    "hvsp": lambda graph, _: distfactor.hvsp(graph, stop="depth", depth=1),
    "local_community": lambda graph, ids: distfactor.local_community(graph, [ids[1]]),
    "hitting_times": lambda graph, ids: distfactor.hitting_times(graph, [ids[0]]),
}


@pytest.mark.parametrize("method_name", METHODS)
def test_methods_read_ids_in_ranges_of_bounded_bytes(star_store, method_name, tmp_path, monkeypatch):
    path, ids = star_store
    read_byte_counts = []
    read_rows = PartitionedTable.read_rows

    def record_read_size(table, *arguments):
        rows = read_rows(table, *arguments)
        read_byte_counts.append(rows.nbytes)
        return rows

    monkeypatch.setattr(PartitionedTable, "read_rows", record_read_size)
    with distfactor.configure(memory_limit="1GB", threads=1):
        METHODS[method_name](distfactor.read_graph(path), ids).save(tmp_path / "result")
    assert max(read_byte_counts) < MAX_BATCH_BYTES
    assert sorted(pq.read_table(tmp_path / "result" / "nodes.parquet")["node"].to_pylist()) == ids
