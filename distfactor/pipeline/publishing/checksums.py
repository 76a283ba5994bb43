"""Sizes and SHA-256 checksums of a run's files."""

import hashlib
import posixpath
from typing import Any

from ...engine import TaskExecutor
from ...results.published_run import Run
from ...storage.location import Location
from .latest_pointer import fsync_path

_READ_CHUNK_BYTES = 1 << 24
_BYTES_PER_ENTRY = 64  # the number of file bytes that count as one entry in the `entry_count` of `TaskExecutor`


def checksum_and_sync_files(directory: Location) -> dict[str, dict[str, Any]]:
    """Checksum and fsync every file under `directory` on the workers, and return the manifest entries by path."""
    file_sizes = _list_file_sizes(directory)
    executor = TaskExecutor(entry_count=sum(file_sizes.values()) // _BYTES_PER_ENTRY)
    digests = executor.map("checksum", _checksum_and_sync_file, [directory / path for path in file_sizes])
    for parent in {posixpath.dirname(path) for path in file_sizes}:
        fsync_path(directory / parent)
    return {
        path: {"bytes": size, "sha256": digest}
        for (path, size), digest in zip(file_sizes.items(), digests, strict=True)
    }


def find_damaged_file(run: Run) -> str | None:
    """Describe the first file of `run` that is missing or has the wrong size, or return None if there is none.

    Contents are not read here, because tables verify their page checksums when they are read.
    """
    file_sizes = _list_file_sizes(run.folder)
    for path, record in run.manifest["checksums"].items():
        if path not in file_sizes:
            return f"{path} is missing"
        if file_sizes[path] != record["bytes"]:
            return f"{path} has {file_sizes[path]} bytes instead of {record['bytes']}"
    return None


def _list_file_sizes(directory: Location) -> dict[str, int]:
    """Return the size of each file under `directory`, by relative path. Hidden files are skipped."""
    details_by_path = directory.fs.find(directory.path, detail=True)
    return {
        posixpath.relpath(path, directory.path): details["size"]
        for path, details in sorted(details_by_path.items())
        if not posixpath.basename(path).startswith(".")
    }


def _checksum_and_sync_file(file: Location) -> str:
    """Fsync `file`, and return its SHA-256 digest in hexadecimal."""
    digest = hashlib.sha256()
    with file.open() as stream:
        while chunk := stream.read(_READ_CHUNK_BYTES):
            digest.update(chunk)
    fsync_path(file)
    return digest.hexdigest()
