"""Reading byte ranges of an object with one request each. fsspec's files make a further request on every open."""

from typing import Any

from ...errors import StoreError
from .remote_filesystem import RemoteFileSystem

_HEAD_BYTES = 1 << 16  # the size of the cached start of the object, which usually contains its entire header


class RangeReader:
    """A seekable input stream for the object `path`. Its constructor requests the first `_HEAD_BYTES`."""

    def __init__(self, filesystem: RemoteFileSystem, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self._offset = 0
        self._head = self._request_range(0, _HEAD_BYTES)

    def seek(self, offset: int) -> None:
        self._offset = offset

    def read(self, size: int) -> bytes:
        """Read `size` bytes, or fewer at the end of the object."""
        start = self._offset
        stop = start + size
        is_cached = stop <= _HEAD_BYTES or len(self._head) < _HEAD_BYTES
        content = self._head[start:stop] if is_cached else self._request_range(start, stop)
        self._offset += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        """Do nothing: the stream has no connection, and stays usable."""

    def _request_range(self, start: int, stop: int) -> bytes:
        try:
            return self._filesystem.cat_file(self._path, start=start, end=stop)
        except StoreError as error:
            if not error.is_transient and self._filesystem.size(self._path) <= start:
                return b""  # stores reject a range that starts at or after the end
            raise
