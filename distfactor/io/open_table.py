"""The entry point for tabular input, which dispatches to the reader of its format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..engine import TaskExecutor
from ..errors import InputError
from ..storage.location import Location
from .dataframes import is_dataframe, open_dataframe
from .detection.edge_list import check_not_matrix, open_edge_list
from .detection.mixed_files import check_no_node_content, check_no_node_files
from .files.file_listing import FileListing, InputFile, check_supported_format, list_files
from .files.file_selection import log_skipped_files
from .files.partitions import prune_partitions
from .filtering.filters import Filter
from .formats.adjacency_list import open_adjacency_lists
from .formats.arrow_files import open_arrow_files
from .formats.dimacs import open_dimacs
from .formats.documents import build_document_error, get_only_file
from .formats.json_lines import open_json_lines
from .formats.metis import open_metis
from .formats.registry import MATRIX_FORMATS, NETWORK_FORMATS, detect_format
from .input_record import build_input_record
from .lakehouse.open_snapshot import open_snapshot
from .lakehouse.reader import open_snapshot_files
from .lakehouse.snapshot import SnapshotFile
from .parquet import open_parquet
from .source import TableSource
from .text.dialect import TextOptions
from .text.reader import open_text

_ESTIMATED_BYTES_PER_ENTRY = 16  # the file size per matrix entry, for estimating the entry count


def list_input(location: Location, filters: Sequence[Filter] = ()) -> FileListing:
    """List the data files at `location`: those of the current snapshot, if it is a Delta or Iceberg table."""
    return open_snapshot(location, filters) or list_files(location)


def open_table(
    data: Any, text_options: TextOptions, min_field_count: int, filters: Sequence[Filter] = ()
) -> TableSource:
    """Open `data` as a `TableSource`, reading only its schema or a sample of its rows.

    Args:
        data: A DataFrame, or the `Location` or `FileListing` of files.
        text_options: The format of the files, and the options for text.
        min_field_count: The number of id columns: 2 for an edge list, and 1 for any other table.
        filters: The conditions that select partitions, or rows of Parquet, Arrow and ORC files.
    """
    if is_dataframe(data):
        if filters:
            raise InputError("filters applies only to files. Filter the DataFrame before passing it.")
        return open_dataframe(data)
    if not isinstance(data, Location | FileListing):
        raise InputError(f"Cannot read a {type(data).__name__}. Pass one path or glob, a DataFrame or a matrix.")
    listing, row_filters = prune_partitions(
        data if isinstance(data, FileListing) else list_input(data, filters), filters
    )
    log_skipped_files(listing.label, listing.skipped)
    files = listing.files
    check_supported_format(files, checks_suffixes=text_options.format is None)
    entry_count = sum(file.size for file in files) // _ESTIMATED_BYTES_PER_ENTRY
    TaskExecutor(entry_count=entry_count).check_path_accessible(
        files[0].location, "the input", "Store the input on a shared file system or an object store."
    )
    if isinstance(files[0], SnapshotFile):
        table = open_snapshot_files(repr(data), files, row_filters)
    else:
        table = _open_files(repr(data), files, text_options, min_field_count == 2, row_filters)
    file_versions = [(file.location, file.size, file.version_token) for file in files]
    return replace(
        table, identity=(file_versions, row_filters, text_options), input_record=build_input_record(data, files)
    )


def _open_files(
    label: str, files: list[InputFile], options: TextOptions, is_edge_list: bool, row_filters: Sequence[Filter]
) -> TableSource:
    """Open `files` with the reader of `options.format`, or else of the format that their names or bytes imply."""
    checks_content = is_edge_list and options.format is None
    format_name = options.format or detect_format(files)
    if format_name in (*MATRIX_FORMATS, *NETWORK_FORMATS):
        raise build_document_error(label, files, format_name)
    if checks_content:
        check_no_node_files(label, files)
    if format_name in ("parquet", "arrow", "orc"):
        if format_name == "parquet":
            table = open_parquet(label, files, row_filters)
        else:
            table = open_arrow_files(label, files, row_filters, format_name)
        return check_not_matrix(table) if checks_content else table
    if row_filters:
        column = row_filters[0].column
        unpartitioned_location = next(file.location for file in files if column not in file.partition)
        raise InputError(
            f"{unpartitioned_location} has no partition key {column!r}, and text files do not support row filters."
        )
    if format_name == "jsonl":
        return open_json_lines(label, files, options)
    if not is_edge_list:
        return open_text(label, files, options, 1)
    if format_name == "adjlist":
        return open_adjacency_lists(label, files, options)
    if format_name in ("metis", "dimacs"):
        open_file = open_metis if format_name == "metis" else open_dimacs
        return open_file(get_only_file(label, files, format_name), options)
    if checks_content:
        check_no_node_content(label, files, options)
    return open_edge_list(label, files, options)
