"""The storage of indexes. Each is built on first use, and kept in a hidden directory beside the data that it covers."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...engine import TaskExecutor
from ...errors import InputError, StoreError
from ...runtime.progress import log
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location
from .record_files import RecordFiles, build_damage_error

_FORMAT_VERSION = 1  # a part of the directory's name, so that releases with different formats can share a store
_MANIFEST_NAME = "index.json"


class IndexLayout(NamedTuple):
    """The division of an index into parts.

    It must depend only on the data. Concurrent builds then write identical files, and need no lock.
    """

    record_count: int
    records_per_part: int
    part_bytes: list[int]


def open_index(
    data_file: Location, name: str, entry_count: int, write_parts: Callable[[TaskExecutor, Location], IndexLayout]
) -> RecordFiles:
    """Open the index `name` of the data in the directory of `data_file`, and build it if it does not exist.

    Args:
        data_file: One file of the indexed data. If it no longer exists, its directory is not recreated.
        name: The name of the index.
        entry_count: The number of indexed entries, which sizes the executor.
        write_parts: Writes the parts to a directory with an executor, and returns their layout.
    """
    directory = data_file.parent / ".indexes" / f"{name}-v{_FORMAT_VERSION}"
    if (directory / _MANIFEST_NAME).exists():
        return _open_record_files(directory, _read_layout(directory))
    executor = TaskExecutor(entry_count=entry_count)
    data_exists = data_file.get_cached_content() is not None or data_file.exists()
    if not (data_exists and _make_writable_directory(directory)):
        directory = executor.create_temporary_directory("index")
        if data_exists:
            log.warning(
                "%s is read-only, so its index %r is temporary. Query it once with write access to keep the index.",
                data_file.parent.parent,
                name,
            )
    elif not directory.lease:
        log.info("Building the index %r, which is kept in %s.", name, directory.parent)
    layout = write_parts(executor, directory)
    fields = layout._asdict()
    (directory / _MANIFEST_NAME).write_json(fields | {"checksum": compute_fingerprint(fields)})
    return _open_record_files(directory, layout)


def _open_record_files(directory: Location, layout: IndexLayout) -> RecordFiles:
    # The parts are never cached, so sending them to a task need not flush the graph's file cache.
    directory = replace(directory, file_cache=None)
    return RecordFiles(directory, layout.record_count, layout.records_per_part, tuple(layout.part_bytes))


def _read_layout(directory: Location) -> IndexLayout:
    """Read and verify the manifest of the index in `directory`."""
    try:
        fields = (directory / _MANIFEST_NAME).read_json()
        layout = IndexLayout(*(fields[name] for name in IndexLayout._fields))
        if fields["checksum"] == compute_fingerprint(layout._asdict()):
            return layout
    except ValueError, KeyError, TypeError:
        pass
    raise build_damage_error(directory, f"has an invalid {_MANIFEST_NAME}")


def _make_writable_directory(directory: Location) -> bool:
    """Create `directory` with an empty file, and return whether that is permitted."""
    try:
        (directory.make_directory() / "writable").write_bytes(b"")  # an object store has no other test of permission
    except OSError, InputError:
        return False
    except StoreError as error:
        if error.is_transient:
            raise
        return False
    return True
