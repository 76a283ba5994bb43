"""Rejection of plain paths that overlap a Delta, Iceberg or Hudi table, whose log determines its current rows."""

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from ...errors import InputError
from ...runtime.threads import run_parallel
from ...storage.location import Location

_LOG_DIRECTORIES = {"_delta_log": "a Delta table", ".hoodie": "a Hudi table", "metadata": "an Iceberg table"}
_ERROR_HINTS = {
    "_delta_log": "Pass that root alone, and select rows with filters.",
    ".hoodie": "Export the table as plain Parquet, outside that directory.",
    "metadata": "Pass the table's name with --catalog, or one of its metadata files, and select rows with filters.",
}
_LOG_PATH_PATTERN = re.compile(
    r"(.*?)/(_delta_log(?=/|$)|\.hoodie(?=/|$)|metadata(?=/[^/]*\.metadata\.json(?:\.gz)?$))"
)
_REQUEST_THREAD_COUNT = 16  # the number of concurrent requests to a remote file system


def check_no_table_log(location: Location, paths: Iterable[str]) -> None:
    """Raise `InputError` if one of the `paths` listed at `location` belongs to a transaction log."""
    for path in paths:
        if match := _LOG_PATH_PATTERN.match(path):
            _raise_table_error(location, match[1], match[2])


def check_no_table_root(location: Location, directories: Iterable[str], glob_root: str | None) -> None:
    """Raise `InputError` if one of `directories` contains a transaction log.

    `glob_root` is the directory that `location` searches if it is a glob, and otherwise None.
    """

    def find_log_directory(directory: str) -> str | None:
        """Return the name of the transaction log directory in `directory`, or None."""
        with suppress(FileNotFoundError, PermissionError):  # credentials may be limited to the input's prefix
            candidate_names = list(_LOG_DIRECTORIES)
            # One listing replaces a request per name. An ancestor of `glob_root` may have millions of entries.
            if glob_root and not location.is_local and f"{directory}/".startswith(f"{glob_root}/"):
                child_names = {child.name for child in replace(location, path=directory).list_children()}
                candidate_names = [name for name in candidate_names if name in child_names]
            for name in candidate_names:
                path = posixpath.join(directory, name)
                if not location.fs.isdir(path):
                    continue
                # "metadata" is a common name, so its contents must identify it as Iceberg's.
                if name != "metadata" or any(map(_LOG_PATH_PATTERN.match, location.fs.ls(path, detail=False))):
                    return name
        return None

    directories = sorted(directories)
    log_directories = run_parallel(1 if location.is_local else _REQUEST_THREAD_COUNT, find_log_directory, directories)
    for directory, log_directory in zip(directories, log_directories, strict=True):
        if log_directory:
            _raise_table_error(location, directory, log_directory)


def _raise_table_error(location: Location, root: str, log_directory: str) -> NoReturn:
    """Raise `InputError` because `location` overlaps the table at `root`, whose log is in `log_directory`."""
    raise InputError(
        f"Cannot read {location}: {replace(location, path=root)} is the root of {_LOG_DIRECTORIES[log_directory]}, "
        f"whose files also contain deleted and replaced rows. {_ERROR_HINTS[log_directory]}"
    )
