"""GraphML output. Tasks format the nodes and edges as fragments, which are then streamed into one file."""

import functools
import json
import re
import shutil
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from ...runtime.partitioning import RowRange
from ...storage.arrow import UUID_STORAGE_TYPE, combine_chunks, format_uuids, get_string_buffers
from ...storage.location import Location
from ...tables.partitioned_table import PartitionedTable
from .tables import build_node_tables, plan_edge_partitions, read_edge_rows

if TYPE_CHECKING:
    from ..graph import Graph

_BIPARTITE_ID_PREFIXES = ("nodes:", "targets:")  # an id may be on both sides, and GraphML ids must be unique
_BATCH_ROWS = 1 << 15
# A parser would replace literal whitespace in an attribute by spaces.
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "\t": "&#9;", "\n": "&#10;", "\r": "&#13;"}
_SPECIAL_CHARACTERS = '[&<>"\x00-\x1f\ufffe\uffff]'  # those without an entity cannot occur in XML 1.0


def write_graphml(graph: Graph, file: Location, attributes: Any) -> None:
    """Write `graph` to `file`, with its own node attributes and `attributes`."""
    file.check_writable()
    tables = build_node_tables(graph, attributes)
    is_bipartite = graph.kind == "bipartite"
    # A key is identified by name and type, because the two sides of a bipartite graph may differ in either.
    node_keys = [(field.name, _get_graphml_type(field.type)) for table in tables for field in table.schema]
    key_ids = {key: f"d{index}" for index, key in enumerate(dict.fromkeys(node_keys)) if key[0] != "node"}
    declarations = [("node", key_id, *key) for key, key_id in key_ids.items()]
    if is_bipartite:
        declarations.append(("node", "bipartite", "bipartite", "int"))
    if graph.facts.weighted:
        declarations.append(("edge", "weight", "weight", "double"))
    header_lines = [
        '<?xml version="1.0" encoding="UTF-8"?>',
        '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">',
        *(
            f'<key id="{key_id}" for="{domain}" attr.name="{_escape_text(name)}" attr.type="{type_name}"/>'
            for domain, key_id, name, type_name in declarations
        ),
        f'<graph edgedefault="{"directed" if graph.kind == "directed" else "undirected"}">\n',
    ]
    writers = [
        functools.partial(_write_nodes, table, row_range, key_ids, side_index if is_bipartite else None)
        for side_index, table in enumerate(tables)
        for row_range in table.partition_ranges
    ]
    writers += [functools.partial(_write_edges, graph, rows) for rows in plan_edge_partitions(graph)]
    executor = graph.create_executor()
    with executor.open_scratch_directory("graphml") as scratch:
        fragments = [scratch / f"fragment-{index}" for index in range(len(writers))]
        executor.map("write-graphml", _write_fragment, list(zip(fragments, writers, strict=True)))

        def concatenate_fragments(stream: IO[bytes]) -> None:
            stream.write("\n".join(header_lines).encode())
            for fragment in fragments:
                with fragment.open() as reader:
                    shutil.copyfileobj(reader, stream, 1 << 24)
            stream.write(b"</graph>\n</graphml>\n")

        file.parent.make_directory()
        file.write_file(concatenate_fragments)


def _write_fragment(task: tuple[Location, Callable[[IO[bytes]], None]]) -> None:
    file, write_content = task
    file.write_file(write_content)


def _write_nodes(
    table: PartitionedTable,
    row_range: tuple[int, int],
    key_ids: dict[tuple[str, str], str],
    side_index: int | None,
    stream: IO[bytes],
) -> None:
    """Write a `node` element for each row of `table` in `row_range`. `side_index` is None unless it is bipartite."""
    prefix = "" if side_index is None else _BIPARTITE_ID_PREFIXES[side_index]
    side_element = "" if side_index is None else f'<data key="bipartite">{side_index}</data>'
    for batch in table.read_rows(*row_range).to_batches(_BATCH_ROWS):
        elements = [
            _format_data(key_ids[field.name, _get_graphml_type(field.type)], batch[field.name])
            for field in batch.schema
            if field.name != "node"
        ]
        ids = _format_values(batch["node"])
        _write_lines(stream, [f'<node id="{prefix}', ids, f'">{side_element}', *elements, "</node>\n"])


def _write_edges(graph: Graph, rows: RowRange, stream: IO[bytes]) -> None:
    """Write an `edge` element for each edge of `graph` in `rows`."""
    source_prefix, target_prefix = _BIPARTITE_ID_PREFIXES if graph.kind == "bipartite" else ("", "")
    for batch in read_edge_rows(graph, rows, with_names=False).to_batches(_BATCH_ROWS):
        ending = ['">', _format_data("weight", batch["weight"]), "</edge>\n"] if graph.facts.weighted else ['"/>\n']
        source, target = _format_values(batch["source"]), _format_values(batch["target"])
        _write_lines(stream, [f'<edge source="{source_prefix}', source, f'" target="{target_prefix}', target, *ending])


def _write_lines(stream: IO[bytes], parts: Sequence[str | pa.Array]) -> None:
    offsets, data = get_string_buffers(_concatenate_strings(parts))
    stream.write(data[offsets[0] : offsets[-1]].data)


def _concatenate_strings(parts: Sequence[str | pa.Array]) -> pa.Array:
    """Concatenate the constants and the string arrays in `parts`, elementwise. A null makes its element null."""
    arguments = [pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in [*parts, ""]]
    return combine_chunks(pc.binary_join_element_wise(*arguments))


def _format_data(key_id: str, values: pa.Array) -> pa.Array:
    """Return a `data` element for each of `values`, or an empty string for a null."""
    return _concatenate_strings([f'<data key="{key_id}">', _format_values(values), "</data>"]).fill_null("")


def _format_values(values: pa.Array) -> pa.Array:
    """Convert `values` to escaped text. Bytes become hexadecimal, and nested values become JSON."""
    if pa.types.is_floating(values.type):  # GraphML has Java's spelling of non-finite numbers
        text = values.cast(pa.float64()).cast(pa.large_string())
        return pc.replace_substring(pc.replace_substring(text, "inf", "Infinity"), "nan", "NaN")
    if pa.types.is_nested(values.type):
        values = _map_values(functools.partial(json.dumps, default=str, ensure_ascii=False), values)
    elif values.type == UUID_STORAGE_TYPE:
        values = format_uuids(values)
    elif "binary" in str(values.type):
        values = _map_values(bytes.hex, values)
    text = values.cast(pa.large_string())
    if pa.types.is_integer(values.type):
        return text
    needs_escaping = pc.match_substring_regex(text, _SPECIAL_CHARACTERS).fill_null(False)
    return pc.replace_with_mask(text, needs_escaping, _map_values(_escape_text, text.filter(needs_escaping)))


def _map_values(function: Callable[[Any], str], values: pa.Array) -> pa.Array:
    return pa.array([None if value is None else function(value) for value in values.to_pylist()], pa.large_string())


def _escape_text(text: str) -> str:
    """Escape `text` for an XML attribute or element. Characters that XML excludes become backslash escapes."""
    return re.sub(_SPECIAL_CHARACTERS, lambda match: _ENTITIES.get(match[0]) or ascii(match[0])[1:-1], text)


def _get_graphml_type(data_type: pa.DataType) -> str:
    """Return the GraphML type for values of the Arrow `data_type`."""
    if pa.types.is_boolean(data_type):
        return "boolean"
    if pa.types.is_integer(data_type) and data_type != pa.uint64():
        return "long"
    return "double" if pa.types.is_floating(data_type) else "string"
