"""Creates and deletes run directories, and tracks the incomplete ones with marker files in `pending/`.

A run's pending marker is created before its first file, and is removed after the pointer is replaced. The marker is
recreated while the run is being deleted. A run is therefore published if it has a manifest and no marker, or if the
pointer names it. A file is deleted only if it is the manifest or the marker's `paths` cover it.
"""

import datetime
import os
import posixpath
import re
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from ...errors import InputError
from ...results.published_run import (
    CHANGES_FILENAME,
    METRICS_FILENAME,
    NODE_CHANGES_DIRECTORY,
    REPORT_FILENAME,
    RUN_FORMAT,
    RUN_NAME_PATTERN,
    RUNS_DIRECTORY,
    Run,
)
from ...storage.filesystems.store_errors import redact_urls
from ...storage.location import Location
from ...storage.process_identity import get_process_identity
from .latest_pointer import LatestPointer

_PENDING_DIRECTORY = "pending"


def begin_run(
    output_directory: Location, date: datetime.date, step_keys: dict[str, str], previous_run: Run | None
) -> Location:
    """Write the pending marker of a new run for `date`, and create and return the run's directory.

    The marker records `step_keys`, so that a later run can reuse complete steps, and `previous_run`, so that retention
    does not delete the previous run while the new run reads it.
    """
    run_name = f"{date.isoformat()}-{uuid.uuid4().hex[:12]}"
    marker = {
        "run": run_name,
        "owner": get_process_identity(),
        "steps": step_keys,
        "previous": previous_run and previous_run.name,
        "paths": [*step_keys, CHANGES_FILENAME, NODE_CHANGES_DIRECTORY, REPORT_FILENAME, METRICS_FILENAME],
    }
    try:
        (output_directory / _PENDING_DIRECTORY).make_directory()
        _get_marker_file(output_directory, run_name).write_json(marker)
        return (output_directory / RUNS_DIRECTORY / run_name).make_directory()
    except OSError as error:
        raise InputError(f"Cannot write to {output_directory}: {redact_urls(str(error))}") from None


def read_pending_markers(pointer: LatestPointer) -> dict[str, dict[str, Any]]:
    """Return the valid pending markers in the directory of `pointer` by run name, except that of the pointer's run."""
    markers = {}
    for file in (pointer.directory / _PENDING_DIRECTORY).list_children():
        run_name = file.name.removesuffix(".json")
        if RUN_NAME_PATTERN.fullmatch(run_name):
            with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                marker = file.read_json()
                if marker["run"] == run_name and run_name != pointer.run_name:
                    markers[run_name] = marker
    return markers


def is_pending(output_directory: Location, run_name: str) -> bool:
    """Return whether run `run_name` has a pending marker and is not the pointer's run."""
    # The pointer is read first, because a writer removes the marker of the pointer's run before replacing the pointer.
    pointer = LatestPointer.from_directory(output_directory)
    return pointer.run_name != run_name and _get_marker_file(output_directory, run_name).exists()


def remove_pending_marker(output_directory: Location, run_name: str) -> None:
    """Remove the pending marker of run `run_name`, if there is one."""
    _remove_file(_get_marker_file(output_directory, run_name))


def delete_published_run(output_directory: Location, run: Run) -> None:
    """Mark `run` as pending, and delete the files that its manifest lists."""
    marker = {"run": run.name, "owner": get_process_identity(), "steps": {}, "paths": list(run.manifest["checksums"])}
    _get_marker_file(output_directory, run.name).write_json(marker)
    discard_run(output_directory, run.name)


def discard_run(output_directory: Location, run_name: str) -> None:
    """Delete the files that the pending marker of run `run_name` lists, unless the run is published.

    The process that wrote the run must have stopped writing.
    """
    with suppress(FileNotFoundError):  # a concurrent process may be discarding the same run
        if not is_pending(output_directory, run_name):
            return
        directory = output_directory / RUNS_DIRECTORY / run_name
        marker = _get_marker_file(output_directory, run_name).read_json()
        owned_paths = {RUN_FORMAT.manifest_name, *marker["paths"]}
        _remove_file(directory / RUN_FORMAT.manifest_name)
        existing_paths = [posixpath.relpath(path, directory.path) for path in directory.fs.find(directory.path)]
        if paths_to_delete := [path for path in existing_paths if _is_owned_path(path, owned_paths)]:
            directory.fs.rm([(directory / path).path for path in paths_to_delete])
        if directory.is_local:
            for path, *_ in os.walk(directory.path, topdown=False):
                with suppress(OSError):  # the directory is not empty if the user added a file
                    directory.fs.rmdir(path)
        remove_pending_marker(output_directory, run_name)


def _is_owned_path(path: str, owned_paths: Collection[str]) -> bool:
    """Return whether `path` is an element of `owned_paths`, a descendant of one, or the temporary file of one."""
    final_path = re.sub(r"^\.(.+)\.[0-9a-f]{8}$", r"\1", path)  # `Location.create` writes to .NAME.RANDOM first
    parents = [str(parent) for parent in PurePosixPath(path).parents][:-1]
    return any(candidate in owned_paths for candidate in (path, final_path, *parents))


def _get_marker_file(output_directory: Location, run_name: str) -> Location:
    return output_directory / _PENDING_DIRECTORY / f"{run_name}.json"


def _remove_file(file: Location) -> None:
    """Remove `file` if it exists."""
    with suppress(FileNotFoundError):
        file.fs.rm_file(file.path)
