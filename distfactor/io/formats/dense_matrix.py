"""Adjacency matrices with every entry written out, as text or as a DataFrame, with or without labels."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np

from ..._typing import Array
from ...errors import InputError
from ..column_names import is_node_header, is_standard_header
from ..files.file_listing import InputFile
from ..text.dialect import Row, TextOptions
from ..text.dialect_detection import choose_delimiter, detect_decimal_separator
from ..text.header_detection import NUMBER
from ..text.streams import LineSplit, read_sample
from .adjacency_list import MAX_TITLE_LINES, list_data_lines
from .registry import build_format_error

_FORMAT_NAME = "a matrix"
MAX_EDGE_LIST_COLUMNS = 7  # a square table of more numeric columns than this is probably a matrix


@dataclass(frozen=True)
class LabeledMatrix:
    """A matrix and the ids of its rows and columns. The ids of an axis without labels are its indices."""

    values: Any  # a SciPy sparse array
    row_labels: Sequence[Any] | None = None
    column_labels: Sequence[Any] | None = None

    @property
    def has_same_labels(self) -> bool:
        """Whether the rows and the columns have the same labels, in any order."""
        if self.row_labels is None or self.column_labels is None:
            return False
        return sorted(map(str, self.row_labels)) == sorted(map(str, self.column_labels))

    def is_likely_adjacency(self) -> bool:
        """Return whether this is more likely an adjacency matrix than the rows of an edge list."""
        row_count, column_count = self.values.shape
        if min(row_count, column_count) < 2 or not self.values.nnz:
            return False
        if self.has_same_labels:
            return True
        is_square = row_count == column_count
        if is_square and column_count > MAX_EDGE_LIST_COLUMNS:
            return True
        dense = self.values.toarray()
        is_binary = bool(np.isin(dense, (0, 1)).all())
        has_fractional_ids = bool((dense[:, :2] % 1).any())
        if not is_square:
            is_mostly_zero = np.count_nonzero(dense) < dense.size / 2 and np.count_nonzero(dense[:, :2]) < row_count
            return min(row_count, column_count) > 2 and (is_binary or (column_count > 3 and is_mostly_zero))
        is_symmetric = np.allclose(dense, dense.T)
        if column_count == 2:  # "0 1" and "1 0" are the same graph in both formats
            return (is_binary or not dense.diagonal().any()) and dense.tolist() != [[0, 1], [1, 0]]
        is_sparse = 3 * np.count_nonzero(dense) <= 2 * dense.size
        return is_binary or is_symmetric or is_sparse or has_fractional_ids or not dense.diagonal().any()


def read_dense_matrix(file: InputFile, options: TextOptions) -> LabeledMatrix:
    """Read the text matrix `file` into this process, keeping only its non-zero entries."""
    markers = tuple(options.comment_markers)
    sample = [line for _, line in list_data_lines(read_sample(file, options).text, options)]
    lines = (
        line
        for block in LineSplit(file, options).iter_blocks()
        for line in block.removeprefix("\ufeff").split("\n")
        if line.strip(" \t,;|") and not line.lstrip().startswith(markers)
    )
    return parse_dense_matrix(lines, sample, options, repr(file.location))


def parse_dense_matrix(lines: Iterable[str], sample: list[str], options: TextOptions, label: str) -> LabeledMatrix:
    """Parse the `lines` of the file `label`, which start with `sample`, and separate any labels from the values."""
    import scipy.sparse

    sample = list(map(options.shorten_delimiters, sample[: 2 * MAX_TITLE_LINES]))
    if len(sample) < 2:
        raise build_format_error(label, _FORMAT_NAME, "it has fewer than two rows")
    delimiter, column_count = choose_delimiter(sample[len(sample) // 2 :], label, options, 2)
    sample_rows = [options.split_line(line, delimiter) for line in sample]
    title_row_count = len([*takewhile(functools.partial(_is_title, column_count), sample_rows[:-2])])
    sample_rows = sample_rows[title_row_count:]
    has_decimal_comma = (options.decimal or detect_decimal_separator([*chain(*sample_rows[1:])])) == ","
    has_trailing_delimiter = not any(row[-1] for row in sample_rows[1:]) and not sample_rows[0][-1]
    rows = (
        options.split_line(options.shorten_delimiters(line), delimiter) for line in islice(lines, title_row_count, None)
    )
    rows = (row[:-1] if has_trailing_delimiter and not row[-1] else row for row in rows)

    def parse_values(fields: Row) -> Array:
        """Return `fields` as floats. An empty field is 0."""
        if has_decimal_comma and any("." in field for field in fields):
            raise build_format_error(label, _FORMAT_NAME, "it has decimal commas, and dots that may group thousands")
        if has_decimal_comma or "" in fields:
            fields = [(field.replace(",", ".") if has_decimal_comma else field) or "0" for field in fields]
        try:
            return np.array(fields, np.float64)
        except ValueError as error:
            raise build_format_error(label, _FORMAT_NAME, str(error)[:200]) from None

    # Only the shape of the whole file shows whether a numeric first row or column has labels, so both stay text.
    first_row = next(rows)
    first_column = []
    indices = []
    values = []
    width = len(sample_rows[1]) - has_trailing_delimiter
    for row in rows:
        if len(row) != width:
            raise build_format_error(label, _FORMAT_NAME, f"it has rows of {width:,} and of {len(row):,} fields")
        first_column.append(row[0])
        row_values = parse_values(row[1:])
        indices.append(np.flatnonzero(row_values))
        values.append(row_values[indices[-1]])
    matrix = scipy.sparse.csr_array(
        (np.concatenate(values), np.concatenate(indices), np.cumsum([0, *map(len, indices)])), (len(values), width - 1)
    )
    has_header, has_row_labels = _detect_labels(first_row, first_column, width, options.header)
    if len(first_row) not in (width, width - (has_header and has_row_labels)):
        raise build_format_error(label, _FORMAT_NAME, f"it has rows of {len(first_row):,} and of {width:,} fields")
    if not has_row_labels:
        matrix = scipy.sparse.hstack([scipy.sparse.csr_array(parse_values(first_column)[:, None]), matrix])
    if not has_header:
        matrix = scipy.sparse.vstack([scipy.sparse.csr_array(parse_values(first_row[has_row_labels:])[None]), matrix])
        first_column.insert(0, first_row[0])
    column_labels = first_row[-matrix.shape[1] :] if has_header else None
    # R names unnamed columns V1, V2, V3.
    if column_labels != first_column and column_labels == [f"V{index + 1}" for index in range(matrix.shape[1])]:
        column_labels = None
    row_labels = first_column if has_row_labels else None
    for labels in filter(None, (row_labels, column_labels)):
        if not _is_label_list(labels):
            cause = f"{', '.join(labels[:8])[:80]} are neither all numbers nor distinct labels"
            raise build_format_error(label, _FORMAT_NAME, cause)
    return LabeledMatrix(matrix.tocsr(), row_labels, column_labels)


def convert_matrix_frame(frame: Any) -> LabeledMatrix:
    """Convert the pandas DataFrame `frame` to a matrix. Its index, or else a first column of ids, labels the rows."""
    import pandas as pd
    import scipy.sparse

    has_default_index = isinstance(frame.index, pd.RangeIndex) and frame.index.equals(pd.RangeIndex(len(frame)))
    if has_default_index and frame.shape[1] > 1:
        first_values = list(map(str, frame.iloc[:, 0]))
        if frame.dtypes.iloc[0].kind not in "biuf" or first_values == list(map(str, frame.columns[1:])):
            frame = frame.set_index(frame.columns[0])
            has_default_index = False
    try:
        if all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in frame.dtypes):
            values = scipy.sparse.csr_array(frame.sparse.to_coo())
        else:
            values = scipy.sparse.csr_array(frame.to_numpy(np.float64, na_value=np.nan))
    except (TypeError, ValueError) as error:
        raise InputError(f"A matrix must be numeric apart from its labels: {error}.") from None
    has_default_columns = isinstance(frame.columns, pd.RangeIndex) and frame.columns.equals(
        pd.RangeIndex(frame.shape[1])
    )
    return LabeledMatrix(
        values,
        None if has_default_index else frame.index.tolist(),
        None if has_default_columns else frame.columns.tolist(),
    )


def may_be_matrix(column_names: Sequence[str], row_count: int | None) -> bool:
    """Return whether a table is square, apart from one column of labels, and has no standard edge list header."""
    is_square = row_count is not None and row_count >= 2 and len(column_names) - row_count in (0, 1)
    return is_square and not is_standard_header(list(column_names))


def _detect_labels(first_row: Row, first_column: Row, width: int, has_header: bool | None) -> tuple[bool, bool]:
    """Return whether `first_row` labels the columns, and whether `first_column`, which lies below it, the rows."""
    has_text_labels = _has_text(first_column)
    has_corner = len(first_row) == width - 1 or (not first_row[0] and _is_label_list(first_row[1:]))
    if has_header is None:
        has_text_corner = _has_text(first_row[:1]) and not has_text_labels
        is_numbered = len(first_column) == width and _is_sequence(first_row)
        has_header = has_corner or has_text_corner or is_numbered or _has_text(first_row[1:])
    if has_header:
        is_labeled = has_corner or is_node_header(first_row) or sorted(first_column) == sorted(first_row[1:])
    else:
        is_labeled = len(first_column) + 2 == width and _is_sequence([first_row[0], *first_column])
    return has_header, has_text_labels or is_labeled


def _is_title(column_count: int, row: Row) -> bool:
    """Return whether `row`, above a matrix of `column_count` fields, is text that cannot be its header."""
    return _has_text(row[:1]) and (len(row) not in (column_count, column_count - 1) or sum(map(bool, row)) < 2)


def _has_text(fields: Row) -> bool:
    """Return whether one of `fields` is neither empty nor a number."""
    return any(field and not NUMBER.fullmatch(field) for field in fields)


def _is_label_list(fields: Row) -> bool:
    """Return whether `fields` are distinct and not empty."""
    return all(fields) and len(set(fields)) == len(fields)


def _is_sequence(fields: Row) -> bool:
    """Return whether `fields` count up from 0 or from 1."""
    return any(fields == [str(start + index) for index in range(len(fields))] for start in (0, 1))
