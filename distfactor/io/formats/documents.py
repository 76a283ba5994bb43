"""The formats in which one file or DataFrame is one matrix or one graph, which this process loads."""

from typing import Any

import pyarrow as pa

from ...errors import InputError
from ...storage.location import Location
from ..dataframes import is_dataframe
from ..files.file_listing import InputFile, get_suffix, list_files
from ..files.file_selection import log_skipped_files
from ..text.dialect import TextOptions
from .dense_matrix import LabeledMatrix, convert_matrix_frame, may_be_matrix, read_dense_matrix
from .matrix_files import read_sparse_matrix
from .network_files import read_network_file
from .networks import Network
from .registry import MATRIX_FORMATS, NETWORK_FORMATS, get_suffix_format

Document = LabeledMatrix | Network


def get_document_format(location: Location, format_name: str | None = None) -> str | None:
    """Return `format_name`, or else the format of the suffix of `location`, if it is that of a matrix or a graph."""
    format_name = format_name or get_suffix_format(location)
    return format_name if format_name in (*MATRIX_FORMATS, *NETWORK_FORMATS) else None


def load_document(data: Any, options: TextOptions, kind: str | None = None) -> Document | None:
    """Load `data` if it is a matrix file, a graph file or a labelled DataFrame. Return None for any other input."""
    if is_dataframe(data):
        return _convert_frame(data, options.format)
    if not isinstance(data, Location) or not (format_name := get_document_format(data, options.format)):
        return None
    listing = list_files(data)
    if options.format is None and not any(get_suffix_format(file.location) == format_name for file in listing.files):
        return None  # a directory with a name such as example.net
    log_skipped_files(listing.label, listing.skipped)
    file = get_only_file(listing.label, listing.files, format_name)
    if format_name in NETWORK_FORMATS:
        return read_network_file(file, format_name, options, kind)
    if format_name != "matrix":
        return LabeledMatrix(read_sparse_matrix(file, format_name))
    if get_suffix_format(file.location) in ("parquet", "arrow"):
        import pandas as pd

        with file.location.open() as stream:
            is_parquet = get_suffix_format(file.location) == "parquet"
            return convert_matrix_frame(pd.read_parquet(stream) if is_parquet else pd.read_feather(stream))
    return read_dense_matrix(file, options)


def get_only_file(label: str, files: list[InputFile], format_name: str) -> InputFile:
    """Return the single element of `files`, or raise an `InputError` that names the input `label`."""
    if len(files) > 1:
        raise InputError(
            f"{label} matches {len(files)} files, but format {format_name} is one file. Pass one file path."
        )
    return files[0]


def build_document_error(label: str, files: list[InputFile], format_name: str) -> InputError:
    """Return the error for a matrix or graph file among `files`, where a table is required."""
    location = next((file.location for file in files if get_suffix_format(file.location) == format_name), None)
    if location is None or (len(files) == 1 and repr(location) == label):
        return InputError(f"{label} is a matrix or a graph (format {format_name}), but a table is required here.")
    hint = " Name its rows with --nodes and its columns with --target-nodes." * (get_suffix(location) == ".mtx")
    return InputError(f"{label} contains a whole matrix or graph. Pass only that file, {location}.{hint}")


def _convert_frame(frame: Any, format_name: str | None) -> LabeledMatrix | None:
    """Return `frame` as a matrix if `format_name` is "matrix", or by default if its rows have its columns' labels."""
    is_in_memory = isinstance(frame, pa.Table) or (hasattr(frame, "shape") and not hasattr(frame, "npartitions"))
    if format_name == "matrix" and not is_in_memory:
        raise InputError(
            f"format='matrix' requires a DataFrame that is in memory, not a lazy {type(frame).__name__}. Compute it, "
            "or pass it as a Dask array."
        )
    if format_name not in (None, "matrix") or not is_in_memory:
        return None
    names = frame.column_names if isinstance(frame, pa.Table) else list(map(str, frame.columns))
    if format_name is None and not may_be_matrix(names, len(frame)):
        return None
    frame = frame if hasattr(frame, "iloc") else pa.table(frame).to_pandas()
    if format_name == "matrix":
        return convert_matrix_frame(frame)
    try:
        matrix = convert_matrix_frame(frame)
    except InputError:
        return None
    if matrix.has_same_labels:
        return matrix
    if matrix.is_likely_adjacency() and matrix.values.shape[0] == matrix.values.shape[1]:
        raise InputError(
            "The DataFrame is square, and may be an adjacency matrix. Pass format='matrix' if it is, or "
            "format='edgelist' if each row is an edge."
        )
    return None
