"""Text edge lists, opened only if no other format explains their first lines."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...errors import InputError
from ..column_names import is_standard_header
from ..files.file_listing import InputFile
from ..formats.adjacency_list import MAX_TITLE_LINES
from ..formats.dense_matrix import MAX_EDGE_LIST_COLUMNS, may_be_matrix, parse_dense_matrix
from ..source import TableSource
from ..text.dialect import Dialect, TextOptions
from ..text.dialect_detection import detect_dialect
from ..text.header_detection import NUMBER
from ..text.reader import TextSplit, open_text
from ..text.signatures import check_no_signature
from ..text.streams import read_sample
from .counted_formats import count_leading_count_lines, find_metis_reading
from .file_prefix import FilePrefix, Reading
from .list_formats import find_adjacency_list_reading, find_lgl_reading, find_unnumbered_list_reading

_ZERO_OR_ONE = re.compile(r"[01](\.0+(e\+00)?)?")
_MIN_UNIX_TIME = 10**8  # a larger value suggests a column of times
_MATRIX_ADVICE = "If it is an adjacency matrix, pass --format matrix."


def open_edge_list(label: str, files: Sequence[InputFile], options: TextOptions) -> TableSource:
    """Open the delimited text `files` as edges. Raise `InputError` if the first is likely to have another format.

    Only `format="edgelist"` disables the check, so no answer to a question about columns can bypass it.
    """
    file = next((file for file in files if file.size), None)
    if file is None or options.format == "edgelist":
        return open_text(label, files, options, 2)
    sample = read_sample(file, options)
    check_no_signature(sample.text, repr(file.location))
    try:
        table = open_text(label, files, options, 2, {file.location: sample})
    except InputError:
        dialect = None
        with suppress(InputError):
            dialect = detect_dialect(sample.text, label, options, 2, is_strict=False)
        _check_readings(FilePrefix(file, sample, options, dialect))
        raise
    hints = _check_readings(FilePrefix(file, sample, options, _get_dialect(table, file)))
    return replace(table, other_readings=hints)


def check_not_matrix(table: TableSource) -> TableSource:
    """Raise `InputError` if the columnar `table` is a large square of numbers. A small one gets that as a reading."""
    row_count = table.row_count or 0
    if not may_be_matrix(list(table.types), row_count) or len(table.numeric_columns) < row_count:
        return table
    if row_count > MAX_EDGE_LIST_COLUMNS:
        raise InputError(
            f"{table.label} is a square table of numbers. {_MATRIX_ADVICE} If each row is an edge, pass the type of "
            "the file as --format."
        )
    return replace(table, other_readings=(_MATRIX_ADVICE,))


def _get_dialect(table: TableSource, file: InputFile) -> Dialect | None:
    """Return the dialect of `file` in `table`, or None if `file` has no rows."""
    return next(
        (split.file_dialect for split in table.splits if isinstance(split, TextSplit) and split.file is file), None
    )


def _check_readings(prefix: FilePrefix) -> tuple[str, ...]:
    """Raise `InputError` with every other reading of `prefix` if one is likely, and otherwise return their advice."""
    if not prefix.indexed_lines or (prefix.dialect and prefix.dialect.has_multiline_rows):
        return ()
    readings = _find_readings(prefix)
    if not any(reading.is_likely for reading in readings):
        return tuple(reading.advice for reading in readings)
    if certain_readings := [reading for reading in readings if reading.excludes_edge_list]:
        raise InputError(f"{prefix.file.location} is not an edge list. {certain_readings[0].advice}")
    advice = " ".join(reading.advice for reading in readings)
    raise InputError(
        f"{prefix.file.location} may not be an edge list. {advice} {_get_edge_list_advice(prefix)}".strip()
    )


def _find_readings(prefix: FilePrefix) -> list[Reading]:
    """Return the readings of `prefix` other than as an edge list. Those with the strongest evidence are first."""
    list_reading = find_adjacency_list_reading(prefix)
    # The adjacency list of a complete graph is square too.
    matrix_reading = None if list_reading and list_reading.is_likely else _find_matrix_reading(prefix)
    readings = [find_metis_reading(prefix), matrix_reading, find_lgl_reading(prefix)]
    if count_line_count := count_leading_count_lines(prefix):
        index = prefix.table_start + count_line_count - 1
        readings.append(find_adjacency_list_reading(prefix, count_line_count))
        if len(set(map(len, prefix.rows[index + 1 :]))) == 1:
            counts = " ".join(line.strip() for line in prefix.lines[prefix.table_start : index + 1])
            advice = f"If {counts!r} counts its nodes or edges, pass --skip-rows {prefix.get_line_number(index)}."
            readings.append(Reading(advice))
    readings += [list_reading, find_unnumbered_list_reading(prefix)]
    return sorted(filter(None, readings), key=lambda reading: not reading.is_likely)


def _find_matrix_reading(prefix: FilePrefix) -> Reading | None:
    """Return the reading of `prefix` as an adjacency matrix, if its shape or its zeros suggest one."""
    rows = prefix.rows
    width = len(rows[-1])
    full_rows = [row for row in rows if len(row) == width]
    if len(rows) - len(full_rows) > MAX_TITLE_LINES or any(map(is_standard_header, rows[:MAX_TITLE_LINES])):
        return None
    if not prefix.is_complete and len(rows) <= width:  # the sample is too short to show whether it is square
        is_numeric = width > MAX_EDGE_LIST_COLUMNS and all(NUMBER.fullmatch(field or "0") for field in rows[-1][1:])
        return Reading(_MATRIX_ADVICE, excludes_edge_list=True) if is_numeric else None
    # Parsing imports SciPy, so an ordinary edge list, which is neither square nor full of 0 and 1, is not parsed.
    first_values = [field for row in full_rows for field in row[1:3]]
    is_mostly_binary = width > 2 and 2 * sum(bool(_ZERO_OR_ONE.fullmatch(field)) for field in first_values) > len(
        first_values
    )
    if not is_mostly_binary and not (sum(any(row[1:]) for row in full_rows) <= width + 1 and len(rows) >= width - 1):
        return None
    try:
        options = replace(prefix.options, header=None)
        matrix = parse_dense_matrix(prefix.lines, prefix.lines, options, repr(prefix.file.location))
    except InputError:
        return None
    row_count, column_count = matrix.values.shape
    if matrix.is_likely_adjacency():
        return Reading(_MATRIX_ADVICE, excludes_edge_list=matrix.has_same_labels or (row_count == column_count > 3))
    is_possible = row_count == column_count > 2 and abs(matrix.values).max() < _MIN_UNIX_TIME
    return Reading(_MATRIX_ADVICE, is_likely=False) if is_possible else None


def _get_edge_list_advice(prefix: FilePrefix) -> str:
    """Return the sentence that offers to read `prefix` as an edge list, or that names a line which prevents that."""
    if prefix.dialect is None:
        return ""
    column_count = len(prefix.dialect.column_names)
    for index in range(prefix.table_start, len(prefix.rows)):
        if (field_count := len(prefix.rows[index])) != column_count:
            return (
                f"If it is an edge list, fix line {prefix.get_line_number(index)} "
                f"(Expected {column_count} columns, got {field_count}: {prefix.lines[index][:80]})."
            )
    return "If every row is an edge, pass --format edgelist."
