"""A local file system that raises on an unreadable directory, which fsspec's listings silently omit."""

import functools
import re
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from .store_errors import raise_if_transient


class StrictLocalFileSystem(LocalFileSystem):
    """A `LocalFileSystem` whose `find` and `glob` raise on an unreadable directory that could contain a match."""

    def find(self, path: str, *arguments: Any, **options: Any) -> Any:
        options.setdefault("on_error", functools.partial(_raise_listing_error, f"{path}/**"))
        return super().find(path, *arguments, **options)

    def glob(self, path: str, *arguments: Any, **options: Any) -> Any:
        options.setdefault("on_error", functools.partial(_raise_listing_error, self._strip_protocol(path)))
        return super().glob(path, *arguments, **options)


def _raise_listing_error(pattern: str, error: OSError) -> None:
    """Raise `error` unless its directory is missing, is hidden, or cannot contain a match of the glob `pattern`."""
    raise_if_transient(error, error.filename or pattern)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return
    path_segments = str(error.filename).rstrip("/").split("/")
    pattern_segments = pattern.split("/")
    for path_segment, pattern_segment in zip(path_segments, pattern_segments, strict=False):
        if pattern_segment == "**":
            break
        if path_segment != pattern_segment and not re.match(glob_translate(pattern_segment), path_segment):
            return
    if path_segments[-1] in pattern_segments or not (
        path_segments[-1].startswith((".", "_")) or path_segments[-1] == "lost+found"
    ):
        raise error
