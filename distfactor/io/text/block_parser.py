"""Normalisation of a block of text lines, and its conversion to Arrow columns with Arrow's CSV reader."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InputError
from .dialect import NULL_MARKER, WHITESPACE, Dialect
from .quoted_newlines import build_quoting_pattern
from .streams import split_lines

# A file is split into byte ranges, which may start inside quotes, unless its sample has a multi-line row.
_MULTILINE_HINT = " If quoted fields contain newlines, pass --quotes."
_DOT_GROUPED_INTEGER = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+$"


def normalize_lines(block: str, dialect: Dialect, label: str) -> str:
    """Remove comments, empty rows, repeated headers and padding from `block`, which is part of the file `label`.

    Substring searches skip each regular expression that cannot match `block`.
    """
    delimiter = dialect.delimiter
    options = dialect.options
    block = f"\n{block}\n".replace("\n\ufeff", "\n")  # concatenated files each have a byte-order mark
    if any(marker in block for marker in options.comment_markers):
        block = re.sub(
            rf"\n[ \t]*[{re.escape(options.comment_markers)}].*",
            lambda match: "" if dialect.is_comment(match[0][1:], label) else match[0],
            options.strip_trailing_comments(block),
        )
    block = _strip_padding(block, delimiter, has_quotes=options.allows_quotes and '"' in block)
    if _has_character_pair(block, "\n", delimiter) or (delimiter != "\t" and _has_character_pair(block, "\n", "\t")):
        block = re.sub(rf"\n[\t{re.escape(delimiter)}]+(?=\n)", "", block)
    if dialect.header and max(dialect.header, key=len) in block:
        header_pattern = re.escape(delimiter).join(f'"?{re.escape(name)}"?' for name in dialect.header)
        block, removed_count = re.subn(rf"\n{header_pattern}(?=\n)", "", block)
        if removed_count and not dialect.is_header_unambiguous:
            raise InputError(
                f"A row of {label} equals its header ({', '.join(dialect.header)}), and may be data or a second "
                "header. Rename the columns if it is data, or delete the row if it is a header."
            )
    return block


def parse_block(block: str, dialect: Dialect, columns: list[str], label: str, is_checked: bool) -> pa.Table:
    """Parse the normalised `block` of the file `label` into string `columns`. If `is_checked`, its quotes are valid."""
    options = dialect.options
    allows_quotes = options.allows_quotes
    has_quotes = allows_quotes and '"' in block
    if has_quotes and not is_checked:
        _check_quotes(block, dialect, label)
    data = block.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=dialect.column_names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, quote_char='"' if allows_quotes else False),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                include_columns=columns,
                column_types=dict.fromkeys(columns, pa.large_string()),
                null_values=["", NULL_MARKER],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid as error:
        cause = options.restore_placeholders(
            re.sub(r"CSV parse error: |Row #\d+: |In CSV column #\d+: ", "", str(error))
        )
        raise InputError(
            f"Cannot read a row of {label}, split at {options.restore_placeholders(dialect.delimiter)!r} "
            f"({cause[:200]}). Fix the row, or pass the separator as --delimiter. If each line has a node and its "
            f"neighbours, pass --format adjlist.{_MULTILINE_HINT * (has_quotes and options.quotes is None)}"
        ) from None
    for placeholder, original in options.placeholders.items():
        if has_quotes and placeholder in block:
            arrays = [pc.replace_substring(column, placeholder, original) for column in table.columns]
            table = pa.Table.from_arrays(arrays, table.column_names)
    return table


def parse_floats(text: pa.Array, dialect: Dialect, column: str, label: str) -> pa.Array:
    """Parse the strings `text` as float64, with the decimal separator of `dialect`. `column` is for error messages."""
    has_decimal_comma = dialect.decimal_separator == ","
    try:
        if not has_decimal_comma:
            return text.cast(pa.float64())
        if not pc.any(pc.match_substring_regex(text, _DOT_GROUPED_INTEGER)).as_py():
            return pc.replace_substring(text, ",", ".").cast(pa.float64())
        cause = "it has decimal commas, and also dots that may be thousands separators"
    except pa.ArrowInvalid as error:
        cause = re.sub(r"Failed to parse string: (.*) as a scalar.*", r"\1 is not a number", str(error))
    if not has_decimal_comma and re.match(r"'[+-]?\d*,\d+'", cause):
        error_hint = "If its commas are decimal separators, pass --decimal ','. If they group thousands, remove them."
    else:
        error_hint = "Use numeric values without thousands separators."
    raise InputError(f"Cannot read column {column!r} of {label} as numbers: {cause}. {error_hint}")


def _strip_padding(block: str, delimiter: str, has_quotes: bool) -> str:
    """Remove the spaces around each field of `block`. If `has_quotes`, quoted fields are left unchanged."""
    if delimiter == WHITESPACE and not has_quotes:
        block = block.replace("\t", " ")
        while _has_character_pair(block, " ", " "):
            block = block.replace("  ", " ")
        return _strip_line_padding(block) if _has_adjacent_space(block, "\n") else block
    # Group 1 captures a quoted field, which the substitutions leave unchanged.
    quoted_field_pattern = r'("[^"\n]*")|' if has_quotes else "()"
    if delimiter == WHITESPACE:
        return _strip_line_padding(re.sub(rf"{quoted_field_pattern}[ \t]+", lambda match: match[1] or " ", block))
    if _has_adjacent_space(block, delimiter) or _has_adjacent_space(block, "\n"):
        boundary_pattern = rf"[{re.escape(delimiter)}\n]"
        return re.sub(
            rf"{quoted_field_pattern} (?:(?<={boundary_pattern} ) *| *(?={boundary_pattern}))",
            r"\1" if has_quotes else "",
            block,
        )
    return block


def _strip_line_padding(block: str) -> str:
    """Remove one space from the start and the end of each line of `block`."""
    return block.replace(" \n", "\n").replace("\n ", "\n")


def _has_adjacent_space(block: str, character: str) -> bool:
    """Return whether `block` contains a space directly before or after `character`."""
    return _has_character_pair(block, " ", character) or _has_character_pair(block, character, " ")


def _has_character_pair(block: str, first: str, second: str) -> bool:
    """Return whether `block` contains the ASCII character `first` directly followed by `second`.

    The search compares 16-bit words at both alignments, because `str.find` is slow when both characters are frequent.
    """
    if first not in block or second not in block:
        return False
    data = block.encode()
    pair_word = ord(first) | ord(second) << 8
    return any((np.frombuffer(data, "<u2", (len(data) - offset) // 2, offset) == pair_word).any() for offset in (0, 1))


def _check_quotes(block: str, dialect: Dialect, label: str) -> None:
    """Raise `InputError` if a field of `block` starts with a quote that is not closed at the end of the field.

    Arrow would append the following rows to that field, or remove the quotes from an id such as "Heroes"_(song).
    """
    lines = split_lines(block)
    malformed_lines = lines.filter(pc.invert(pc.match_substring_regex(lines, build_quoting_pattern(dialect.delimiter))))
    if len(malformed_lines):
        line = dialect.options.restore_placeholders(malformed_lines[0].as_py()[:80])
        raise InputError(
            f"The line {line!r} of {label} has a missing or misplaced closing quote. Close it, or pass --no-quotes "
            f"if the quotes are part of the ids.{_MULTILINE_HINT * (dialect.options.quotes is None)}"
        )
