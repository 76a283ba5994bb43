"""A write-back cache that keeps temporary files in memory until another process needs to read them."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

_shared_budget_caches: weakref.WeakSet[FileCache] = weakref.WeakSet()


class _CachedFile(NamedTuple):
    """The in-memory content of a file, its size in bytes, and the function that writes it to disk."""

    content: Any
    size: int
    write: Callable[[], None]


class FileCache:
    """The in-memory files of one temporary directory, with a total size of at most `budget_bytes`."""

    def __init__(self, budget_bytes: int) -> None:
        self._free_bytes = budget_bytes
        self._lock = threading.RLock()
        self._files: dict[str, _CachedFile] = {}

    @classmethod
    def from_shared_budget(cls, budget_bytes: int) -> FileCache:
        """Create a cache with `budget_bytes` minus the bytes used by the other live caches from this constructor."""
        used_bytes = sum(file.size for cache in list(_shared_budget_caches) for file in list(cache._files.values()))
        new_cache = cls(budget_bytes - used_bytes)
        _shared_budget_caches.add(new_cache)
        return new_cache

    def add_file(self, path: str, content: Any, size_bytes: int, write_to_disk: Callable[[], None]) -> bool:
        """Cache `content` as the file `path` if `size_bytes` fits the budget, and return whether it was cached.

        `flush_to_disk` calls `write_to_disk`. Any previous content of `path` is discarded in either case.
        """
        with self._lock:
            if previous_file := self._files.pop(path, None):  # a task may run twice
                self._free_bytes += previous_file.size
            if is_within_budget := size_bytes <= self._free_bytes:
                self._free_bytes -= size_bytes
                self._files[path] = _CachedFile(content, size_bytes, write_to_disk)
        return is_within_budget

    def get_content(self, path: str) -> Any:
        """Return the cached content of `path`, or None."""
        file = self._files.get(path)
        return file and file.content

    def discard_tree(self, path: str) -> None:
        """Discard the file `path` and all files below it, without writing them."""
        with self._lock:
            for cached_path in [cached_path for cached_path in self._files if f"{cached_path}/".startswith(f"{path}/")]:
                self._free_bytes += self._files.pop(cached_path).size

    def flush_to_disk(self) -> None:
        """Write every cached file to disk, and stop caching new files."""
        with self._lock:
            for path in list(self._files):
                self._files[path].write()
                del self._files[path]
            self._free_bytes = -1
