"""Lists as CSV, in which a spreadsheet evaluates no id or name as a formula."""

import codecs
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .model import Community, Link, Listing, Record, format_id, to_records

# Leading apostrophes count as a part of a formula, so removing the first one always restores the text.
_FORMULA_PATTERN = r"^(['\s]*[=+\-@＝＋－＠]|'*[\t\r\n])"


def iter_csv_chunks(listing: Listing) -> Iterator[bytes]:
    """Yield the bytes of all rows of `listing` as CSV. The first chunk follows any error in reading them."""
    tables = listing.iter_tables() if listing.iter_tables else [_build_table(listing)]
    for index, table in enumerate(tables):
        table = pa.table([_convert_column(column) for column in table.columns], table.column_names)
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=not index))
        # Without a byte order mark, Excel decodes the file with a legacy code page.
        yield (b"" if index else codecs.BOM_UTF8) + sink.getvalue().to_pybytes()


def _build_table(listing: Listing) -> pa.Table:
    """Return all records of `listing` as a table."""
    records = listing.read_records(None)
    if listing.annotate_records:
        listing.annotate_records(records)
    columns: dict[str, list[Any]] = {}
    for column in listing.columns:
        if column.kind != "action":
            columns[column.key] = [_convert_value(record, column.key) for record in records]
        if column.kind == "node" and any("name" in record for record in records):
            columns["name"] = [record.get("name") for record in records]
        if column.kind == "community":
            columns[f"{column.key}_label"] = [record.get(column.key) and record[column.key].label for record in records]
    # Arrow does not infer the type of unsigned 64-bit ids.
    is_unsigned = any(isinstance(node, int) and node >= 2**63 for node in columns.get("node", ()))
    return pa.table(columns | {"node": pa.array(columns["node"], pa.uint64())} if is_unsigned else columns)


def _convert_value(record: Record, key: str) -> Any:
    """Return the field `key` of `record` as a number or as text."""
    value = record.get(key)
    if isinstance(value, Community):
        return value.key
    if isinstance(value, Link):
        return value.text
    if isinstance(value, list):
        return " ".join(part.text if isinstance(part, Link) else part for part in value)
    return format_id(value) if key == "node" and not isinstance(value, int) else value


def _convert_column(column: pa.ChunkedArray) -> Any:
    """Return `column` with binary ids as text, and with an apostrophe before any text that looks like a formula."""
    if column.type in (pa.large_binary(), pa.binary(16)):
        return pa.array([format_id(record["node"]) for record in to_records(pa.table({"node": column}))], pa.string())
    if column.type in (pa.string(), pa.large_string()):
        return pc.replace_substring_regex(column, _FORMULA_PATTERN, r"'\1", max_replacements=1)
    return column
