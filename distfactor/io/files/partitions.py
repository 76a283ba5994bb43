"""Pruning of Hive partitions by filters."""

from collections.abc import Sequence
from dataclasses import replace

from ...errors import InputError, MissingInputError
from ...runtime.threads import run_parallel
from ..filtering.filters import Filter
from ..filtering.predicates import select_values
from ..formats.registry import detect_format
from ..parquet import read_column_bounds
from .file_listing import FileListing, InputFile

_REQUEST_THREAD_COUNT = 16  # the number of concurrent requests to a remote file system


def prune_partitions(listing: FileListing, filters: Sequence[Filter]) -> tuple[FileListing, list[Filter]]:
    """Return `listing` without the partitions that `filters` exclude, and the filters that must be applied to rows."""
    files = listing.files
    row_filters = []
    for condition in filters:
        if not is_partition_key(files, condition.column):
            row_filters.append(condition)
            continue
        key = condition.column
        selected_values = select_values(condition, [file.partition.get(key) for file in files])
        files = [file for file in files if key not in file.partition or file.partition[key] in selected_values]
        if not files:
            raise MissingInputError(f"No partition of {listing} has {condition}.")
    for condition in filters:
        if condition not in row_filters:
            _check_column_matches_partition(files, condition)
            if any(file.size and condition.column not in file.partition for file in files):
                row_filters.append(condition)
    return replace(listing, files=files), row_filters


def is_partition_key(files: Sequence[InputFile], name: str) -> bool:
    """Return whether `name` is a Hive partition key of `files`.

    A directory `name=…` at or above the input's root counts only if the files do not store a column `name`.
    """
    files_with_key = [file for file in files if name in file.partition]
    if not files_with_key:
        return False
    return any(name not in file.root_keys for file in files_with_key) or not _has_stored_column(files_with_key, name)


def _has_stored_column(files: Sequence[InputFile], name: str) -> bool:
    """Return whether the first non-empty file in `files` is a Parquet file with a column `name`."""
    first_file = next((file for file in files if file.size), None)
    if first_file is None or detect_format([first_file]) != "parquet":
        return False
    return read_column_bounds(first_file, name) is not None


def _check_column_matches_partition(files: Sequence[InputFile], condition: Filter) -> None:
    """Raise `InputError` if `condition` accepts the partition of one of `files` but rejects a value in its column.

    Some writers also store the partition key as a column. If the two disagree, the filter could refer to either.
    """
    key = condition.column
    files_with_key = [file for file in files if file.size and key in file.partition and key not in file.root_keys]
    if not _has_stored_column(files_with_key, key):
        return
    thread_count = 1 if files_with_key[0].location.is_local else _REQUEST_THREAD_COUNT
    file_bounds = run_parallel(thread_count, lambda file: read_column_bounds(file, key), files_with_key)
    for file, bounds in zip(files_with_key, file_bounds, strict=True):
        values = set(map(str, bounds or ()))
        if excluded_values := values - select_values(condition, values):
            raise InputError(
                f"The filter {str(condition)!r} is ambiguous: {file.location} is in the partition "
                f"{key}={file.partition[key]}, and its column {key!r} contains {min(excluded_values)!r}. "
                "Select partitions with a glob, or rename the directories to filter the column."
            )
