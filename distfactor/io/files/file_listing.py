"""Listing of the data files at a path, directory or glob, with their Hive partitions."""

import datetime
import functools
import glob
import posixpath
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from fsspec.utils import infer_compression

from ...errors import DamagedFileError, InputError, MissingInputError
from ...storage.filesystems.store_errors import raise_if_transient, redact_urls
from ...storage.location import Location
from .file_selection import DUPLICATE_LINK, METADATA, find_skipped_files
from .table_formats import check_no_table_log, check_no_table_root

# The suffixes of Delta, Iceberg and Hudi data files.
_TABLE_DATA_SUFFIXES = (".parquet", ".parq", ".pq", ".orc", ".avro", "")
_UNSUPPORTED_FORMAT_HINTS = {
    (".dot", ".gv", ".g6", ".s6", ".graphmlz"): "In Python, read it with NetworkX or igraph, and pass the graph.",
    (".zip", ".tar", ".tgz", ".7z", ".rar"): "Extract the archive first.",
    (".xlsx", ".xls", ".ods", ".avro"): "Save the table as CSV or Parquet.",
    (".npy", ".mat", ".h5", ".h5ad", ".pkl", ".pickle"): "In Python, load it, and pass the matrix or the graph.",
}
# The keys of fsspec's `info` that change when a file is rewritten. Each file system provides a subset.
_VERSION_KEYS = ("mtime", "ino", "ETag", "etag", "generation", "LastModified", "last_modified", "created")


@dataclass(frozen=True)
class InputFile:
    """One data file of an input."""

    location: Location
    size: int  # in bytes
    version_token: str  # changes when the file is rewritten
    partition: dict[str, str | None]  # the Hive `key=value` directories in its path
    root_keys: frozenset[str] = frozenset()  # the keys of `partition` that are at or above the input's root
    modified_time: float | None = None  # in seconds since the epoch
    content_token: str = ""  # unchanged when the file is renamed; empty if the file system has no such value


@dataclass(frozen=True, repr=False)
class FileListing:
    """The data files of one or more paths. `open_table` accepts it instead of a path, and skips the listing."""

    label: str
    files: list[InputFile]
    skipped: dict[str, str] = field(default_factory=dict)  # maps each skipped path to the reason

    def __repr__(self) -> str:
        return self.label


def get_input_root(location: Location) -> Location:
    """Return the directory that the glob `location` searches, or `location` itself if it is not a glob."""
    while glob.has_magic(location.path) and not location.exists():
        location = location.parent
    return location


def get_suffix(location: Location) -> str:
    """Return the lowercase suffix of `location`, ignoring a compression suffix: `.csv` for `E.CSV.gz`."""
    name = location.name.lower()
    stem, suffix = posixpath.splitext(name)
    return posixpath.splitext(stem)[1] if suffix != ".zip" and infer_compression(name) else suffix


def check_supported_format(files: Sequence[InputFile], checks_suffixes: bool = True) -> None:
    """Raise an error if one of `files` is in a graph store or, if `checks_suffixes`, has an unsupported suffix."""
    for file in files:
        directory = file.location.parent
        if re.fullmatch(r"tiles-[0-9a-f]{12}", directory.name):
            if (directory.parent / "graph.json").exists():
                raise InputError(
                    f"The input contains the store {directory.parent}. Pass only the store, or only the edge files."
                )
            raise DamagedFileError(f"The store {directory.parent} has no graph.json. Ingest the edges again.")
        suffix = get_suffix(file.location)
        for suffixes, error_hint in _UNSUPPORTED_FORMAT_HINTS.items():
            if checks_suffixes and suffix in suffixes:
                raise InputError(f"Cannot read {suffix} files such as {file.location}. {error_hint}")


def list_files(location: Location, checked_directories: set[str] | None = None) -> FileListing:
    """List the data files at `location`.

    Args:
        location: A file, a directory or a glob.
        checked_directories: The directories that are known not to be roots of Delta, Iceberg or Hudi tables. The set
            is updated in place, and serves as a cache across calls.
    """
    checked_directories = set() if checked_directories is None else checked_directories
    try:
        root = get_input_root(location)
        is_glob = root != location
        matches = location.fs.glob(location.path, detail=True) if is_glob else {root.path: root.fs.info(root.path)}
        entries: dict[str, Any] = {}
        for path, details in matches.items():
            entries |= _list_entries_recursively(location, path, details)
        check_no_table_log(location, entries)
        real_paths = _resolve_links(entries) if location.is_local else {}
        listing = _select_files(location, root, entries, real_paths)
        if not location.is_local:  # directories that were listed recursively contain no table log
            matched_files = {path for path in matches if path in entries}
            checked_directories |= _get_ancestor_directories(
                entries.keys() - matched_files
            ) - _get_ancestor_directories(matches)
        directories = _find_possible_table_roots(listing.files, real_paths) - checked_directories
        check_no_table_root(location, directories, root.path if is_glob else None)
        checked_directories |= directories
    except FileNotFoundError:
        raise MissingInputError(f"{location} does not exist. Check the path.") from None
    except OSError as error:
        raise_if_transient(error, location)
        raise InputError(f"Cannot read {location}: {redact_urls(str(error))}") from None
    return listing


def parse_partition(directory: str) -> dict[str, str | None]:
    """Return the keys and values of the Hive `key=value` components of the path `directory`."""
    pairs = (name.split("=", 1) for name in directory.split("/") if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def get_modified_time(details: dict[str, Any]) -> float | None:
    """Return the modification time in `details`, from fsspec's `info`, in seconds since the epoch, or None."""
    value = next((details[name] for name in ("mtime", "LastModified", "last_modified") if details.get(name)), None)
    if isinstance(value, datetime.datetime):
        return value.timestamp()
    return value if isinstance(value, int | float) else None


def _select_files(
    location: Location, root: Location, entries: dict[str, Any], real_paths: dict[str, str]
) -> FileListing:
    """Classify the `entries` listed under `root` as data files or skipped files."""
    paths_by_relative_path = {
        posixpath.relpath(path, root.path): path for path in sorted(entries) if not path.endswith("/")
    }
    pattern = posixpath.relpath(location.path, root.path) if root != location else ""
    skipped = {
        paths_by_relative_path[path]: reason
        for path, reason in find_skipped_files(paths_by_relative_path.keys() - {"."}, pattern).items()
    }
    files = {
        path: _build_input_file(replace(location, path=path), relative_path, entries[path])
        for relative_path, path in paths_by_relative_path.items()
        if path not in skipped
    }
    if real_paths:
        skipped |= dict.fromkeys(_find_duplicate_links(root, files, real_paths), DUPLICATE_LINK)
    selected_files = [file for path, file in files.items() if path not in skipped]
    if not selected_files:
        skipped_hint = f" Names such as {posixpath.basename(max(skipped))} are skipped." if skipped else ""
        if any(path.endswith(".json") and reason == METADATA for path, reason in skipped.items()):
            skipped_hint += " For JSON Lines, pass a glob that ends in *.json."
        raise MissingInputError(f"There are no data files at {location}.{skipped_hint} Check the path.")
    for file in selected_files:
        stem, suffix = posixpath.splitext(file.location.path)
        if suffix in (".gz", ".bz2", ".xz") and stem in files:
            raise InputError(
                f"{location} has both {posixpath.basename(stem)} and {file.location.name}, which would duplicate its "
                "rows. Remove one, use a glob that matches one, or rename one if their rows differ."
            )
    return FileListing(repr(location), selected_files, dict(sorted(skipped.items())))


def _build_input_file(location: Location, relative_path: str, details: dict[str, Any]) -> InputFile:
    """Build the `InputFile` at `location` from its fsspec `details` and its path relative to the input's root."""
    if details["type"] == "broken":
        raise MissingInputError(f"{location.path} is a broken link. Fix its target, or remove it from the input.")
    partition = parse_partition(posixpath.dirname(location.path))
    root_keys = frozenset(partition.keys() - parse_partition(posixpath.dirname(relative_path)).keys())
    version_values = [details.get(name) for name in _VERSION_KEYS]
    # Without version metadata a change cannot be detected, so a random token makes the file count as changed.
    version_token = repr(version_values) if any(version_values) else uuid.uuid4().hex
    modified_time = get_modified_time(details)
    content_token = details.get("ETag") or (f"{details['ino']}-{modified_time}" if details.get("ino") else "")
    return InputFile(location, details["size"] or 0, version_token, partition, root_keys, modified_time, content_token)


def _resolve_links(entries: dict[str, Any]) -> dict[str, str]:
    """Map each local path in `entries` to its real path.

    `_list_entries_recursively` has already resolved links to files, so only links to directories remain.
    """
    resolve_directory = functools.cache(posixpath.realpath)
    real_paths = {}
    for path, details in entries.items():
        directory, name = posixpath.split(details.get("name", path))
        real_paths[path] = posixpath.join(resolve_directory(directory), name)
    return real_paths


def _find_duplicate_links(root: Location, files: dict[str, InputFile], real_paths: dict[str, str]) -> list[str]:
    """Return the paths in `files` that resolve, through a link such as `latest`, to another path in `files`."""
    real_root = posixpath.realpath(root.path)
    duplicate_paths = []
    for path, file in files.items():
        if real_paths[path].startswith(f"{real_root}/"):
            target_file = files.get(root.path + real_paths[path].removeprefix(real_root), file)
            if target_file is not file and file.partition.items() <= target_file.partition.items():
                duplicate_paths.append(path)
    return duplicate_paths


def _find_possible_table_roots(files: Sequence[InputFile], real_paths: dict[str, str]) -> set[str]:
    """Return the ancestor directories of those `files` that could belong to a Delta, Iceberg or Hudi table."""
    if repr(files[0].location).startswith(("http://", "https://")):  # a web server has no directories to list
        return set()
    paths = [file.location.path for file in files if get_suffix(file.location) in _TABLE_DATA_SUFFIXES]
    return _get_ancestor_directories(real_paths.get(path, path) for path in paths)  # a link may point into a table


def _get_ancestor_directories(paths: Iterable[str]) -> set[str]:
    """Return the set of all proper ancestor directories of `paths`."""
    ancestors: set[str] = set()
    for path in paths:
        while (path := posixpath.dirname(path)) and path not in ancestors:
            ancestors.add(path)
    return ancestors


def _list_entries_recursively(location: Location, path: str, details: dict[str, Any]) -> dict[str, Any]:
    """Map each file at or below `path` to its fsspec details, following links that do not point to an ancestor."""
    fs = location.fs
    if details.get("islink"):
        details = fs.info(posixpath.realpath(path)) if posixpath.exists(path) else {"type": "broken"}
    if details["type"] != "directory":
        return {path: details}
    entries: dict[str, Any] = {}
    for child, child_details in fs.find(path, detail=True).items():
        is_cycle = child_details.get("islink") and Location(fs, child).contains(Location(fs, path))
        if not is_cycle:
            entries |= _list_entries_recursively(location, child, child_details)
    return entries
