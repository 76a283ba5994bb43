"""Checks that a completion marker, such as `_SUCCESS`, covers every input file."""

import functools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...errors import MissingInputError
from ...io.files.file_listing import InputFile, get_modified_time

_MAX_CLOCK_SKEW_SECONDS = 60  # the clock difference between the hosts that write the files and the marker


def check_completion_markers(files: Sequence[InputFile], marker_name: str, static_root: str) -> None:
    """Raise `MissingInputError` unless each of `files` has a marker in its directory, or a newer one in an ancestor.

    Args:
        files: The input files.
        marker_name: The marker's file name.
        static_root: The longest directory prefix of the job's input path that has no placeholder or wildcard.
    """
    location = files[0].location

    @functools.cache
    def get_marker_details(directory: str) -> dict[str, object] | None:
        """Return the fsspec metadata of the marker file in `directory`, or None if there is no marker."""
        try:
            return location.fs.info(posixpath.join(directory, marker_name))
        except FileNotFoundError, NotADirectoryError:
            return None

    files_by_directory: dict[str, list[InputFile]] = {}
    for file in files:
        files_by_directory.setdefault(file.location.parent.path, []).append(file)
    # For each input directory, the nearest directory that contains a marker.
    marker_directories = {
        directory: next(filter(get_marker_details, _iter_candidate_directories(directory, static_root)), None)
        for directory in files_by_directory
    }
    # If some partitions have markers, a marker in their ancestor does not cover a partition without one.
    superseded_directories = {
        ancestor
        for marker_directory in set(filter(None, marker_directories.values()))
        for ancestor in _iter_candidate_directories(marker_directory, static_root)
        if ancestor != marker_directory
    }
    unmarked_directories = []
    for directory, marker_directory in marker_directories.items():
        if marker_directory == directory:
            continue
        if marker_directory is None or marker_directory in superseded_directories:
            unmarked_directories.append(directory)
        elif marker_time := get_modified_time(get_marker_details(marker_directory) or {}):
            newest_file = max(files_by_directory[directory], key=lambda file: file.modified_time or 0)
            if (newest_file.modified_time or 0) > marker_time + _MAX_CLOCK_SKEW_SECONDS:
                raise MissingInputError(
                    f"{replace(location, path=marker_directory) / marker_name} is older than {newest_file.location}, "
                    "so it marks an earlier write. Run again when the marker has been rewritten."
                )
    if unmarked_directories:
        other_count = len(unmarked_directories) - 1
        suffix = f", nor do {other_count} other directories" if other_count else ""
        raise MissingInputError(
            f"{replace(location, path=unmarked_directories[0])} has no {marker_name}{suffix}. "
            "Run again when the input is complete."
        )


def _iter_candidate_directories(directory: str, static_root: str) -> Iterator[str]:
    """Yield `directory` and its ancestors, up to `static_root` or the table's root above its Hive partitions."""
    yield directory
    while directory.startswith(f"{static_root}/") or "=" in posixpath.basename(directory):
        directory = posixpath.dirname(directory)
        if not directory:
            return
        yield directory
