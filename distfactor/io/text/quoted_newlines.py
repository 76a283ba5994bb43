"""Replacement of the newlines inside quoted fields by a placeholder, so that each row is one line."""

import re
from collections.abc import Iterable, Iterator

import pyarrow.compute as pc

from ...errors import InputError
from .dialect import NEWLINE_PLACEHOLDER, WHITESPACE, Dialect, TextOptions
from .streams import MAX_LINE_BYTES, to_string_array

_OTHER_BYTES = bytes(set(range(256)) - set(b'"\n'))


def mask_quoted_newlines(text: str, delimiters: str, options: TextOptions) -> tuple[str, str]:
    """Return the rows of `text` with their quoted newlines masked, and a last row whose quote is still open, or "".

    A quote opens a field only at the start of a line or after one of the characters `delimiters`.
    """
    if not options.allows_quotes or '"' not in text or not _has_unbalanced_line(text):
        return text, ""
    delimiter_class = re.escape(delimiters + "\t" * (WHITESPACE in delimiters))
    comment_pattern = rf"^[ \t]*[{re.escape(options.comment_markers)}].*|" if options.comment_markers else ""
    field_pattern = rf'(?<![^{delimiter_class}\n]) *"(?:[^"]++|"")*+(?:"(?= *(?:[{delimiter_class}]|$))|(\Z))'
    open_field = ""

    def mask_field(match: re.Match[str]) -> str:
        """Return the matched comment or closed field without newlines, and move an open field to `open_field`."""
        nonlocal open_field
        if match[1] is None:
            return match[0].replace("\n", NEWLINE_PLACEHOLDER)
        open_field = match[0]
        return ""

    text = re.sub(comment_pattern + field_pattern, mask_field, text, flags=re.MULTILINE)
    row_start = text.rfind("\n") + 1 if open_field else len(text)
    return text[:row_start], text[row_start:] + open_field


def iter_masked_blocks(blocks: Iterable[str], dialect: Dialect, label: str) -> Iterator[tuple[str, bool]]:
    """Yield `blocks` of the file `label` with quoted newlines masked, and whether their quotes are known to be valid.

    A row that spans two blocks joins the second.
    """
    pattern = build_quoting_pattern(dialect.delimiter)
    open_row = ""
    for block in blocks:
        # Nearly every block is valid as it is. Runs of whitespace are exempt, because normalisation changes them.
        is_checked = not open_row and dialect.delimiter != WHITESPACE and '"' in block
        if is_checked and pc.match_substring_regex(to_string_array(block), pattern)[0].as_py():
            yield block, True
            continue
        block, open_row = mask_quoted_newlines(open_row + block, dialect.delimiter, dialect.options)
        if NEWLINE_PLACEHOLDER in block and dialect.options.quotes is None:
            _check_no_quoted_rows(block, dialect, label)
        yield block, False
        if len(open_row) > MAX_LINE_BYTES:
            break
    yield open_row, False  # the parser rejects its open quote


def build_quoting_pattern(delimiter: str) -> str:
    """Return the RE2 pattern of lines in which a quote that starts a field is closed at its end, on the same line."""
    boundary = rf"\x{ord(delimiter):02x}\n"
    field_pattern = rf'(?: *"(?:[^"\n]|"")*"| *[^" {boundary}][^{boundary}]*| *)'
    return f"^{field_pattern}(?:[{boundary}]{field_pattern})*$"


def _has_unbalanced_line(text: str) -> bool:
    """Return whether a line of `text` has an odd number of quotes. This is much faster than a regular expression."""
    marks = text.encode().translate(None, _OTHER_BYTES)
    return marks.count(b'"') != 2 * marks.count(b'""')


def _check_no_quoted_rows(block: str, dialect: Dialect, label: str) -> None:
    """Raise `InputError` if every line of a multi-line row of `block` has the field count of a complete row.

    Two stray quotes, such as inch marks, would otherwise hide all rows between them.
    """
    unquoted_options = TextOptions(quotes=False)
    for row in block.split("\n"):
        if NEWLINE_PLACEHOLDER not in row:
            continue
        lines = [line for line in row.split(NEWLINE_PLACEHOLDER) if line.strip()]
        field_counts = {len(unquoted_options.split_line(line, dialect.delimiter)) for line in lines}
        if field_counts == {len(dialect.column_names)}:
            raise InputError(
                f"The line {lines[0][:80]!r} of {label} starts a quoted field of {len(lines):,} lines that could all "
                "be rows, so it may have a misplaced closing quote. Pass --quotes if they are one field, or "
                "--no-quotes if they are rows."
            )
