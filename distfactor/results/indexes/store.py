"""The directory of a result's indexes, each of which is built on first use."""

import threading
from collections.abc import Callable
from typing import Any

from ...engine import TaskExecutor
from ...errors import DamagedFileError
from ...kernels.buffers import release_unused_memory
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location

_FORMAT_VERSION = 1  # a part of each index's name, so that releases with different formats can share a directory
_MANIFEST_NAME = "index.json"


class IndexStore:
    """The indexes in `directory`, or temporary ones if that is None, of a table with `row_count` rows.

    An index must depend only on its data. Concurrent builds by several processes then write identical files.
    """

    def __init__(self, row_count: int, directory: Location | None = None) -> None:
        self.directory = directory
        self._row_count = row_count
        self._indexes: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexStore, (self._row_count, self.directory)

    def open_index[Index](
        self, name: str, write_index: Callable[[Location], Any], load_index: Callable[[Location, Any], Index]
    ) -> Index:
        """Return `load_index(directory, layout)`, where `layout` is the JSON value that `write_index` returned.

        `write_index(directory)` is called only if the index `name` does not exist.
        """
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._indexes:
                directory = self.create_directory(name)
                manifest_file = directory / _MANIFEST_NAME
                if manifest_file.exists():
                    layout = _read_layout(manifest_file)
                else:
                    layout = write_index(directory)
                    manifest_file.write_json({"layout": layout, "checksum": compute_fingerprint(layout)})
                    release_unused_memory()
                self._indexes[name] = load_index(directory, layout)
            return self._indexes[name]

    def create_directory(self, name: str) -> Location:
        """Return the directory of the index `name`, which all workers can access, and create it if necessary."""
        executor = TaskExecutor(entry_count=self._row_count)
        if self.directory is None:
            return executor.create_temporary_directory("index")
        directory = (self.directory / f"{name}-v{_FORMAT_VERSION}").make_directory()
        executor.check_path_accessible(directory, "the index directory", "Use a shared file system or an object store.")
        return directory


def _read_layout(manifest_file: Location) -> Any:
    """Read and verify the layout in `manifest_file`."""
    try:
        manifest = manifest_file.read_json()
        if manifest["checksum"] == compute_fingerprint(manifest["layout"]):
            return manifest["layout"]
    except ValueError, KeyError, TypeError:
        pass
    raise DamagedFileError(f"{manifest_file} is damaged. Delete its directory, and the index is built again.")
