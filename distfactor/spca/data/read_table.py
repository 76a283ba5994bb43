"""`read_table`: conversion of files, data frames and matrices to a numeric table with named columns."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ...errors import InputError
from ...graph.graph import STORE_FORMAT, Graph
from ...graph.ingest.edge_lists import build_from_tables, record_input
from ...graph.ingest.labeled_matrices import convert_labeled_matrix, get_axis_labels
from ...graph.read_graph import read_graph
from ...io.column_names import ENTITY_WORDS, is_standard_header, split_words
from ...io.dataframes import is_dataframe
from ...io.files.file_listing import list_files
from ...io.formats.dense_matrix import LabeledMatrix
from ...io.formats.documents import get_document_format, load_document
from ...io.formats.registry import MATRIX_FORMATS, TableFormat
from ...io.input_record import build_input_record
from ...io.open_table import open_table
from ...io.source import TEXT_TYPE, TableSource
from ...io.text.dialect import TextOptions
from ...options import validate_options
from ...runtime.progress import log
from ...storage.location import Location, PathLike
from .data_table import Block, DataTable, FileRows, to_block

_MAX_EAGER_VALUES = 1 << 22  # a file with at most this many values is read once, into this process
_MAX_LONG_TABLE_COLUMNS = 8  # a table with two id columns and at most this many in all may list a matrix's entries
_HEADER_SAMPLE_COLUMNS = 200  # number of leading columns that are tested for a numeric header


@validate_options
def read_table(
    data: Any,
    *,
    format: TableFormat | None = None,
    columns: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    nodes: PathLike | Any | None = None,
    target_nodes: PathLike | Any | None = None,
    transpose: bool = False,
    delimiter: str | None = None,
    header: bool | None = None,
    comments: str | None = None,
    decimal: Literal[".", ","] | None = None,
    quotes: bool | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    storage_options: dict[str, Any] | None = None,
) -> DataTable | Graph:
    """Open data for sparse PCA, with a row for each observation and a column for each feature.

    Args:
        data: The path or URL of a table (a file, a directory or a glob), of a .mtx or .npz matrix, or of a graph store;
            a pandas, Polars, Arrow or Dask table; a NumPy, SciPy, pydata sparse or Dask matrix; or a graph.
        format: The format of the files; by default that of their extension, or else csv, which is any delimited text.
        columns: Use only these columns. Unnamed columns of a file are called 1, 2, 3.
        exclude: Omit these columns, such as ids and labels.
        nodes: A table with an id, and optionally a name, for each row of a matrix, such as 10x Genomics' features.tsv.
        target_nodes: A table like `nodes`, for the columns of a matrix.
        transpose: Use the rows of a matrix as the features, and its columns as the observations.
        delimiter: The field separator of a text file.
        header: Whether a text file's first row names its columns.
        comments: The characters that start a comment line; by default # and %.
        decimal: The decimal mark in a text file.
        quotes: Whether quotation marks in a text file enclose fields, as they do by default.
        encoding: The encoding of a text file, such as utf-16 or cp1252; by default UTF-8.
        skip_rows: The number of lines to skip at the start of each text file.
        storage_options: Options for the fsspec file system.
    """
    if is_path(data):
        data = Location.from_url(data, storage_options)
    if isinstance(data, Location) and (data / STORE_FORMAT.manifest_name).exists():
        data = read_graph(data)
    text_options = TextOptions(delimiter, header, comments, decimal, quotes, encoding, skip_rows, format=format)
    input_record = None
    if isinstance(data, Location) and get_document_format(data, format) in MATRIX_FORMATS:
        document = load_document(data, text_options)
        assert isinstance(document, LabeledMatrix)
        input_record = build_input_record(data, list_files(data).files)
        data = document.values
    has_matrix_options = nodes is not None or target_nodes is not None or transpose
    if has_matrix_options and (isinstance(data, Location | DataTable | Graph) or is_dataframe(data)):
        raise InputError("nodes, target_nodes and transpose apply only to a matrix, such as a .mtx file. Omit them.")
    if is_dataframe(data) and hasattr(data, "iloc"):
        return _convert_pandas_frame(data, columns, exclude)
    if isinstance(data, Location) or is_dataframe(data):
        return _read_table_source(data, text_options, columns, exclude)
    if columns is not None or exclude is not None:
        raise InputError(
            f"columns and exclude need a table with named columns, not {type(data).__name__}. Slice the matrix itself."
        )
    if isinstance(data, DataTable | Graph):
        return data
    table = _convert_matrix(data)
    rows, features = get_axis_labels(LabeledMatrix(table.data), nodes, target_nodes, text_options, storage_options)
    if transpose:
        table, rows, features = _convert_matrix(table.data.T), features, rows
    is_square = table.shape[0] == table.shape[1]
    if is_square and target_nodes is None and rows is not None and is_symmetric(table.data):
        rows, features = None, rows  # possibly a covariance matrix, which has no observations
    if rows is None:
        return DataTable(table.data, None if features is None else features["node"].to_pylist(), input_record)
    # Only the scores of a graph have ids.
    kind: Any = "directed" if is_square and target_nodes is None else "bipartite"
    return record_input(build_from_tables(convert_labeled_matrix(table.data, (rows, features), kind)), input_record)


def is_symmetric(matrix: Block) -> bool:
    """Return whether `matrix` is symmetric to about four digits, the precision of a printed covariance."""
    matrix = matrix.astype(np.float64, copy=False)
    with np.errstate(invalid="ignore"):
        return bool(matrix.size and abs(matrix - matrix.T).max() <= 1e-4 * abs(matrix).max())


def is_path(data: Any) -> bool:
    """Return whether `data` is a path or a URL."""
    return isinstance(data, str | os.PathLike | Location)


def _convert_matrix(matrix: Any) -> DataTable:
    """Check that `matrix` is real, 2-D and not empty, and return it as a `DataTable` without column names."""
    if not hasattr(matrix, "dask"):
        try:
            matrix = matrix if hasattr(matrix, "nnz") else to_block(matrix)
            matrix = matrix.astype(np.float64) if matrix.dtype == object else matrix
        except (ValueError, TypeError) as error:
            raise InputError(f"Cannot read data as a numeric matrix: {error}") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or 0 in matrix.shape:
        raise InputError(f"data must be a non-empty real 2-D matrix, not {matrix.dtype} of shape {matrix.shape}.")
    if np.isnan(matrix.shape[1]):
        raise InputError("The Dask array's column count is unknown. Call its compute_chunk_sizes() first.")
    return DataTable(matrix if hasattr(matrix, "dask") else to_block(matrix))


def _convert_pandas_frame(frame: Any, columns: Sequence[Any] | None, exclude: Sequence[Any] | None) -> DataTable:
    """Convert the selected columns of a pandas or Dask `frame` to a `DataTable`, preserving sparsity and laziness."""
    pandas = sys.modules["pandas"]
    all_names = list(frame.columns)
    numeric_names = {
        name
        for name, dtype in zip(all_names, frame.dtypes, strict=True)
        if dtype.kind in "biuf" and not isinstance(dtype, pandas.CategoricalDtype)
    }
    names = _select_column_names(all_names, numeric_names, columns, exclude, "the DataFrame")
    frame = frame if names == all_names else frame[names]
    if hasattr(frame, "dask"):
        import dask.array as da

        blocks = [partition.to_numpy(np.float64, na_value=np.nan) for partition in frame.to_delayed()]
        chunks = [da.from_delayed(block, (np.nan, len(names)), np.float64) for block in blocks]
        return DataTable(da.concatenate(chunks), names)
    if all(isinstance(dtype, pandas.SparseDtype) and dtype.fill_value == 0 for dtype in frame.dtypes):
        return replace(_convert_matrix(frame.sparse.to_coo()), names=names)
    return replace(_convert_matrix(frame.to_numpy(np.float64, na_value=np.nan)), names=names)


def _read_table_source(
    data: Any, text_options: TextOptions, columns: Sequence[str] | None, exclude: Sequence[str] | None
) -> DataTable:
    """Open the selected columns of files or of an Arrow or Polars table as a `DataTable`.

    The values are loaded if they are already in memory, or if their estimated count is at most _MAX_EAGER_VALUES.
    """
    source = open_table(data, text_options, 1)
    if not source.splits:
        raise InputError(f"{source.label} has no rows.")
    all_names = [name for name in source.types if name.strip()]  # pandas and R leave their row labels unnamed
    is_text = all(TEXT_TYPE in column_types for column_types in source.types.values())
    if is_text and text_options.header is None and not source.has_column_names and _may_have_numeric_header(source):
        raise InputError(f"The first row of {source.label} may be a header or data. Pass --header or --no-header.")
    if columns is None and exclude is None and isinstance(data, Location):
        _reject_id_columns(all_names, source.label)
    names = _select_column_names(all_names, set(source.numeric_columns), columns, exclude, source.label)
    has_row_count = source.in_memory or source.is_row_count_exact
    file_rows = FileRows(source.splits, names, source.row_count or 0 if has_row_count else np.nan)
    log.info("Reading %s: %s columns (%s).", source.label, f"{len(names):,}", _format_names(names))
    is_eager = source.in_memory or (source.row_count or 0) * (1 if is_text else len(names)) <= _MAX_EAGER_VALUES
    if not is_eager:
        return DataTable(file_rows, names, source.input_record)
    values = np.concatenate(list(file_rows))
    if is_text and _has_totals_row(values):
        raise InputError(f"The last row of {source.label} is the total of the others, not an observation. Delete it.")
    return DataTable(values, names, source.input_record)


def _has_totals_row(values: np.ndarray) -> bool:
    """Return whether the last row of `values` is the sum of the others, as is common in spreadsheets.

    A square table is exempt, since a covariance matrix may include a variable that is the sum of the others.
    """
    row_count, column_count = values.shape
    has_several_terms = np.count_nonzero(values[:-1], axis=0) >= 3
    if row_count == column_count or has_several_terms.sum() < 2:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        return bool(np.allclose(values[:-1].sum(axis=0), values[-1], rtol=1e-6, atol=0))


def _may_have_numeric_header(source: TableSource) -> bool:
    """Return whether the numeric first row of `source` resembles names: pandas' 0, 1, 2, years or wavelengths."""
    batch = next(iter(source.splits[0].iter_batches(list(source.types)[:_HEADER_SAMPLE_COLUMNS])), None)
    if not batch:
        return False
    first_row, *data_rows = zip(*(column[:20].to_pylist() for column in batch), strict=True)
    first_column = 1 if first_row[0] is None else 0  # skips an unnamed column of row labels
    header_fields = first_row[first_column:]
    data_rows = [row[first_column:] for row in data_rows]
    if len(header_fields) >= 8 and _is_monotonic(header_fields) and not any(map(_is_monotonic, data_rows)):
        return True
    if len(header_fields) < 2 or not all(re.fullmatch(r"\d+", label or "") for label in header_fields):
        return False
    differences = np.diff([int(label) for label in header_fields])
    has_integer_data = all(re.fullmatch(r"-?\d+", field or "") for row in data_rows for field in row)
    return bool((differences == 1).all() or ((differences > 0).all() and not has_integer_data))


def _is_monotonic(fields: Sequence[str | None]) -> bool:
    """Return whether the text `fields` are numbers in strictly increasing or strictly decreasing order."""
    try:
        differences = np.diff([float((field or "").replace(",", ".")) for field in fields])
    except ValueError:
        return False
    return bool((differences > 0).all() or (differences < 0).all())


def _reject_id_columns(names: list[str], label: str) -> None:
    """Raise `InputError` if the column `names` suggest an edge list or an id column."""
    if 2 <= len(names) <= _MAX_LONG_TABLE_COLUMNS and is_standard_header(names[::-1]):
        raise InputError(
            f"{label} has edge list column names ({_format_names(names)}). For its adjacency matrix, pass a graph from "
            "read_graph or a store from `distfactor ingest`. To use its columns as features, pass --columns."
        )
    id_names = [name for name in names if split_words(name)[-1:] == ["id"]]
    entity_names = [name for name in names if split_words(name) and {*split_words(name)} <= ENTITY_WORDS]
    if len(pair := id_names if len(id_names) > 1 else entity_names) == 2 and len(names) <= _MAX_LONG_TABLE_COLUMNS:
        raise InputError(
            f"{label} has the id columns {pair[0]!r} and {pair[1]!r}, so each row may be one entry of a matrix. For "
            f"that matrix, pass the store from `distfactor ingest --kind bipartite --source {shlex.quote(pair[0])} "
            f"--target {shlex.quote(pair[1])}`. To use its columns as features, pass --columns or --exclude."
        )
    if id_names:
        raise InputError(
            f"Column {id_names[0]!r} of {label} matches the id column name pattern. Pass --exclude to omit it, "
            "or select the features with --columns."
        )


def _select_column_names(
    all_names: list[Any],
    numeric_names: set[Any],
    columns: Sequence[Any] | None,
    exclude: Sequence[Any] | None,
    label: str,
) -> list[Any]:
    """Apply `columns` and `exclude` to `all_names`, and check that the selected columns are unique and numeric."""
    columns = [columns] if isinstance(columns, str) else columns
    exclude = [exclude] if isinstance(exclude, str) else exclude
    name_counts = Counter(all_names)
    excluded_names = set(() if exclude is None else exclude)
    requested_names = all_names if columns is None else list(columns)
    if missing_names := [name for name in (*requested_names, *excluded_names) if name not in name_counts]:
        raise InputError(f"{label} has no column {missing_names[0]!r}. Its columns are: {_format_names(all_names)}.")
    names = [name for name in requested_names if name not in excluded_names]
    if duplicate_names := [name for name, count in Counter(names).items() if count > 1 or name_counts[name] > 1]:
        raise InputError(f"Column {duplicate_names[0]!r} of {label} is duplicated. Column names must be unique.")
    if non_numeric_names := [name for name in names if name not in numeric_names]:
        raise InputError(
            f"In {label}, these columns are not numeric: {_format_names(non_numeric_names)}. "
            "Pass --exclude to omit them."
        )
    if not names:
        raise InputError(f"No columns of {label} remain after applying columns and exclude.")
    return names


def _format_names(names: Sequence[Any]) -> str:
    """Join the first eight `names` with commas."""
    return ", ".join(map(str, names[:8])) + (", …" if len(names) > 8 else "")
