"""Search for a prefix of an id or a name, or of its text from any word on, by binary search in sorted keys.

A key is a match kind, the normalised text, a zero byte, and the row as a big-endian uint32.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...storage.arrow import combine_chunks, from_string_buffers, get_string_buffers, to_numpy
from ...tables.partitioned_table import PartitionedTable, get_id_columns
from .block_table import BlockTable, open_block_table, sort_selected_rows
from .store import IndexStore

# The match kinds, in the order of their results.
_WHOLE_TEXT = b"0"
_FROM_LATER_WORD = b"1"

_MAX_LATER_WORDS = 15
_MAX_WORD_KEY_BYTES = 48  # keys from later words are truncated, since their total length would be quadratic
_BATCH_ROWS = 32
_ROW_BYTES = 4
# From this first byte on, UTF-8 has the scripts that are written without spaces, so each character starts a word.
_FIRST_IDEOGRAPH_BYTE = 0xE3
_IS_WORD_BYTE = np.array([byte >= 0x80 or chr(byte).isalnum() for byte in range(256)])


@dataclass(frozen=True)
class TextIndex:
    """The sorted `keys` of the text ids and names of a table."""

    keys: BlockTable

    @classmethod
    def open(cls, store: IndexStore, name: str, table: PartitionedTable) -> TextIndex:
        """Return the index `name` of `table`, which has at least one of `get_text_columns`."""
        select_keys = functools.partial(_build_keys, table, get_text_columns(table))
        return cls(open_block_table(store, name, lambda: sort_selected_rows(table, select_keys)))

    def iter_candidates(self, normalized_text: bytes) -> Iterator[Array]:
        """Yield batches of the rows that may match `normalized_text`, best first. `contains_text` verifies them."""
        for prefix in (_WHOLE_TEXT + normalized_text, _FROM_LATER_WORD + normalized_text[:_MAX_WORD_KEY_BYTES]):
            for start in range(self.keys.search_sorted("node", prefix), len(self.keys), _BATCH_ROWS):
                keys = self.keys.read_rows(start, start + _BATCH_ROWS)["node"].to_pylist()
                rows = [int.from_bytes(key[-_ROW_BYTES:]) for key in keys if key.startswith(prefix)]
                yield np.array(rows, np.int64)
                if len(rows) < _BATCH_ROWS:
                    break


def get_text_columns(table: PartitionedTable | pa.Table) -> list[str]:
    """Return those of the columns `node` and `name` that have text in `table`."""
    return [name for name in get_id_columns(table) if table.schema.field(name).type in (pa.string(), pa.large_string())]


def normalize_query(text: str) -> bytes:
    """Return `text` as it is written in the keys."""
    data = np.frombuffer(text.replace("\0", "").encode(errors="replace"), np.uint8)
    return _normalize_text(from_string_buffers(np.array([0, len(data)]), data))[0].as_py().strip()


def contains_text(ids: pa.Table, normalized_text: bytes) -> Array:
    """Return whether the id or the name in each row of `ids` contains `normalized_text`."""
    is_match = np.zeros(len(ids), bool)
    for column in get_text_columns(ids):
        is_match |= to_numpy(pc.match_substring(_normalize_text(ids[column]), normalized_text)) & to_numpy(
            ids[column].is_valid()
        )
    return is_match


def _normalize_text(text: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the bytes of `text` in lower case, without accents, and with spaces for underscores."""
    text = combine_chunks(text).cast(pa.large_string())
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKD"), r"[\x{300}-\x{36f}]", "")
    return pc.replace_substring(pc.utf8_lower(text), "_", " ").cast(pa.large_binary())


def _build_keys(table: PartitionedTable, columns: list[str], start: int, stop: int) -> pa.Table:
    """Return the keys of `columns` in the rows from `start` to `stop`, as the column `node`, by which they sort."""
    keys = []
    for column in table.read_rows(start, stop, columns).columns:
        rows = start + np.flatnonzero(to_numpy(column.is_valid()))
        offsets, data = get_string_buffers(_normalize_text(column.drop_null()))
        keys.append(_join_key_fields(_WHOLE_TEXT, data, offsets[:-1], np.diff(offsets), rows))
        word_starts, text_indices = _find_later_words(offsets, data)
        word_numbers = np.arange(len(word_starts)) - text_indices.searchsorted(text_indices)
        for word_number in range(min(word_numbers.max(initial=-1) + 1, _MAX_LATER_WORDS)):
            starts, indices = word_starts[word_numbers == word_number], text_indices[word_numbers == word_number]
            lengths = np.minimum(offsets[indices + 1] - starts, _MAX_WORD_KEY_BYTES)
            keys.append(_join_key_fields(_FROM_LATER_WORD, data, starts, lengths, rows[indices]))
    return pa.Table.from_arrays([pa.concat_arrays(keys)], ["node"])


def _find_later_words(offsets: Array, data: Array) -> tuple[Array, Array]:
    """Return the position in `data` of each word that does not start its text, and the index of that text."""
    is_word_byte = _IS_WORD_BYTE[data[: offsets[-1]]]
    is_word_start = (is_word_byte[1:] & ~is_word_byte[:-1]) | (data[1 : offsets[-1]] >= _FIRST_IDEOGRAPH_BYTE)
    word_starts = 1 + np.flatnonzero(is_word_start)
    text_indices = offsets.searchsorted(word_starts, "right") - 1
    is_later_word = word_starts > offsets[text_indices]
    return word_starts[is_later_word], text_indices[is_later_word]


def _join_key_fields(match_kind: bytes, data: Array, starts: Array, lengths: Array, rows: Array) -> pa.Array:
    """Return the keys of `match_kind` for the texts with `starts` and `lengths` in `data`, which are in `rows`."""
    offsets = np.append(0, np.cumsum(lengths + 2 + _ROW_BYTES))
    # Each key is first filled from `data`, from one byte before its text, and its other fields are then overwritten.
    positions = (starts - 1 - offsets[:-1]).repeat(np.diff(offsets))
    positions += np.arange(offsets[-1])
    key_bytes = np.append(data, np.uint8(0)).take(positions, mode="clip")
    key_bytes[offsets[:-1]] = ord(match_kind)
    key_bytes[offsets[1:] - _ROW_BYTES - 1] = 0
    key_bytes[offsets[1:, None] + np.arange(-_ROW_BYTES, 0)] = rows.astype(">u4").view(np.uint8).reshape(-1, _ROW_BYTES)
    return from_string_buffers(offsets, key_bytes)
