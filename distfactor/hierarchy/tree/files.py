"""The files of a tree: `tree.json`, and the same rows in `tree.parquet`, which opens without parsing."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from ...storage.arrow import (
    combine_chunks,
    format_uuids,
    get_string_buffers,
    read_parquet_rows,
    to_string_array,
    write_parquet,
)
from ...storage.location import Location
from ...tables.partitioned_table import PartitionedTable, get_id_columns
from .tree import Tree
from .vertex import COLUMN_TYPES, TOP_COLUMNS

_TABLE_FILENAME = "tree.parquet"
_BATCH_SIZE = 8192  # the number of vertices that are formatted at a time
_JSON_ENCODER = json.JSONEncoder(default=bytes.hex, ensure_ascii=False)


class TreeDocument(Mapping[str, Any]):
    """The content of `tree.json`, converted on access, because records take many times the memory of the table."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def __getitem__(self, key: str) -> Any:
        if key != "vertices":
            raise KeyError(key)
        return self.tree.table.to_pylist()

    def __iter__(self) -> Iterator[str]:
        return iter(["vertices"])

    def __len__(self) -> int:
        return 1


def read_tree(directory: Location, node_tables: Sequence[PartitionedTable]) -> Tree:
    """Read the tree in `directory`. `node_tables` has the table of each side of the graph."""
    if (directory / _TABLE_FILENAME).exists():
        return Tree(read_parquet_rows(directory / _TABLE_FILENAME, 0, 2**62))
    # A result of format version 1 may have only the JSON file.
    types = dict(COLUMN_TYPES)
    for name, table in zip(TOP_COLUMNS, node_tables, strict=False):
        id_fields = [
            field if pa.types.is_integer(field.type) else field.with_type(pa.large_string())  # as written in JSON
            for field in map(table.schema.field, get_id_columns(table))
        ]
        types[name] = pa.list_(pa.struct([*id_fields, ("importance", pa.float64())]))
    return Tree(pa.Table.from_pylist((directory / "tree.json").read_json()["vertices"], pa.schema(types)))


def write_tree(tree: Tree, directory: Location) -> None:
    """Write both files of `tree` to `directory`. The JSON file has a line for each vertex."""

    def write_json(stream: IO[bytes]) -> None:
        for index, batch in enumerate(tree.table.to_batches(_BATCH_SIZE)):
            offsets, data = get_string_buffers(_concatenate(",\n", _format_json(batch.to_struct_array())))
            stream.write(b"" if index else b'{"vertices": [')
            stream.write(data[0 if index else 1 : offsets[-1]].data)
        stream.write(b"\n]}\n")

    write_parquet(directory / _TABLE_FILENAME, tree.table)
    (directory / "tree.json").write_file(write_json)


def _format_json(values: pa.Array) -> pa.Array:
    """Return the JSON text of each of `values`. Arrow has no JSON writer, and Python objects are far slower."""
    if pa.types.is_struct(values.type):
        parts: list[str | pa.Array] = []
        for field, field_values in zip(values.type, values.flatten(), strict=True):
            parts += [f'{", " if parts else "{"}"{field.name}": ', _format_json(field_values)]
        return _concatenate(*parts, "}")
    if pa.types.is_list(values.type):
        lists = pa.ListArray.from_arrays(pc.subtract(values.offsets, values.offsets[0]), _format_json(values.flatten()))
        return _concatenate("[", pc.binary_join(lists, _to_scalar(", ")), "]")
    if pa.types.is_primitive(values.type):
        texts = values.cast(pa.large_string())
    else:
        encoded = (format_uuids(values.storage) if values.type == pa.uuid() else values).dictionary_encode()
        texts = to_string_array(list(map(_JSON_ENCODER.encode, encoded.dictionary.to_pylist()))).take(encoded.indices)
    return pc.coalesce(texts, _to_scalar("null"))


def _concatenate(*parts: str | pa.Array) -> pa.Array:
    """Concatenate the `parts` of each row. A string is the same in every row."""
    arguments = [_to_scalar(part) if isinstance(part, str) else part for part in (*parts, "")]
    return combine_chunks(pc.binary_join_element_wise(*arguments))


def _to_scalar(text: str) -> pa.Scalar:
    return to_string_array([text])[0]
