"""JSON Lines input: one object for each row, parsed by Arrow."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.json

from ...errors import InputError
from ...storage.arrow import combine_chunks
from ..files.file_listing import InputFile
from ..source import TableSource, is_numeric_type
from ..text.dialect import TextOptions
from ..text.signatures import check_no_signature, find_signature
from ..text.streams import LineSplit, read_sample
from .registry import build_format_error

_WEIGHT_KEY = re.compile(r'"weight"\s*:')


@dataclass(frozen=True)
class JsonLinesSplit(LineSplit):
    """An `InputSplit` over lines of a JSON Lines file."""

    schema: pa.Schema  # the keys and types in the sample of the first file

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns` for each block of lines. A missing key is null."""
        types = {name: self.schema.field(name).type for name in columns}
        # A column of integers in the sample may have fractions later.
        types |= {name: pa.float64() for name in numeric_columns if pa.types.is_integer(types[name])}
        options = pyarrow.json.ParseOptions(explicit_schema=pa.schema(types), unexpected_field_behavior="ignore")
        for block in self.iter_blocks():
            if "weight" not in self.schema.names and _WEIGHT_KEY.search(block) and not self._has_nested_columns():
                raise InputError(f"{self.label} has a key 'weight' that the first rows lack. Add it to every row.")
            if block.strip():
                table = _parse_block(block, self.label, options)
                yield [combine_chunks(table[name]) for name in columns]

    def _has_nested_columns(self) -> bool:
        return any(map(pa.types.is_nested, self.schema.types))


def open_json_lines(label: str, files: Sequence[InputFile], options: TextOptions) -> TableSource:
    """Return a `TableSource` over `files`, with the schema of the sample of the first one that has rows."""
    for file in files:
        if (text := read_sample(file, options).text).strip():
            break
    else:
        return TableSource(label, {}, [])
    if find_signature(text) != "jsonl" and options.format is None:
        check_no_signature(text, repr(file.location))
    # Arrow infers timestamps from strings, but an id must stay as it is written.
    schema = pa.schema(
        field.with_type(pa.string()) if pa.types.is_timestamp(field.type) or field.type == pa.null() else field
        for field in _parse_block(text, repr(file.location)).schema
    )
    return TableSource(
        label,
        {field.name: {field.type} for field in schema},
        [split for file in files for split in JsonLinesSplit(file, options, schema).divide()],
        numeric_columns=frozenset(field.name for field in schema if is_numeric_type(field.type)),
    )


def _parse_block(block: str, label: str, options: pyarrow.json.ParseOptions | None = None) -> pa.Table:
    """Parse `block`, which consists of complete lines of the file `label`."""
    data = block.encode()
    read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        return pyarrow.json.read_json(pa.BufferReader(data), read_options, options)
    except pa.ArrowInvalid as error:
        cause = re.sub(r"JSON parse error: |\.? in row \d+", "", str(error))
        raise build_format_error(label, "JSON Lines", cause[:200]) from None
