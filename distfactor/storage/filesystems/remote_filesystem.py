"""A proxy for remote fsspec file systems, which classifies request errors and retries the transient ones."""

import functools
import io
import re
from collections.abc import Callable
from typing import Any

import dask.config
from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.core import get_compression

from .store_errors import RetryPolicy, translate_store_errors

GCS_PROTOCOLS = frozenset({"gs", "gcs"})
S3_PROTOCOLS = frozenset({"s3", "s3a"})
AZURE_PROTOCOLS = frozenset({"abfs", "abfss", "az"})

_DEFAULT_RETRY_SECONDS = 60.0
# The fsspec methods that are retried after a transient error. `mv` is excluded, because it is not idempotent.
_RETRIED_METHODS = frozenset(
    {"cat_file", "copy", "info", "ls", "makedirs", "modified", "pipe_file", "put_file", "rm", "rm_file", "size"}
)


def get_retry_seconds() -> float:
    """Return the configured retry timeout for a failed request, in seconds."""
    return float(dask.config.get("distfactor.store-retry-seconds", _DEFAULT_RETRY_SECONDS))


@functools.lru_cache(maxsize=64)
def _get_retry_policy(filesystem: AbstractFileSystem, retry_seconds: float) -> RetryPolicy:
    """Return the process's retry policy for `filesystem`, so that all its proxies use one circuit breaker."""
    return RetryPolicy(retry_seconds)


class RemoteFileSystem:
    """A proxy for `filesystem` that retries transient failures for `retry_seconds`, and then raises `StoreError`.

    A failed request raises even where fsspec would report a missing file or an empty directory.
    """

    def __init__(self, filesystem: AbstractFileSystem, retry_seconds: float) -> None:
        self.filesystem = filesystem
        self.retry_policy = _get_retry_policy(filesystem, retry_seconds)
        protocol = filesystem.protocol
        self.protocols = frozenset([protocol] if isinstance(protocol, str) else protocol)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFileSystem, (self.filesystem, self.retry_policy.timeout_seconds)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteFileSystem) and self.filesystem == other.filesystem

    def __hash__(self) -> int:
        return hash(self.filesystem)

    def __getattr__(self, name: str) -> Any:
        if name in _RETRIED_METHODS:
            return functools.partial(self._call_method_with_retries, name)
        return getattr(self.filesystem, name)

    def send_request[Output](self, path: str, request: Callable[[], Output]) -> Output:
        """Call the idempotent `request` with retries, and return its result. `path` is for error messages."""

        def attempt_request() -> Output:
            """Call `request` once, converting store failures to `StoreError`."""
            with translate_store_errors(self.filesystem.unstrip_protocol(path)):
                return request()

        return self.retry_policy.call_with_retries(attempt_request)

    def exists(self, path: str) -> bool:
        return self._get_entry_type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._get_entry_type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._get_entry_type(path) == "directory"

    def mv(self, source: str, target: str) -> None:
        """Rename `source` to `target`, without retries."""
        with translate_store_errors(self.filesystem.unstrip_protocol(target)):
            self.filesystem.mv(source, target)

    # fsspec's `walk` omits a directory whose listing raises OSError, and `find` and `glob` are built on it.
    # On this proxy the listing raises StoreError, which propagates.
    walk = AbstractFileSystem.walk

    def glob(self, path: str, **options: Any) -> Any:
        """Return the paths that match the pattern `path`, raising if a listing fails."""
        if self.protocols & (GCS_PROTOCOLS | AZURE_PROTOCOLS) or ("http" in self.protocols and "?" in path):
            return self._call_method_with_retries("glob", path, **options)
        path_through_first_wildcard = re.split(r"(?<=[*?[])", path, maxsplit=1)[0]
        if match := re.search(r"/([^/*?[]+)[*?[]", path_through_first_wildcard):
            options["prefix"] = match[1]  # the text before the first wildcard, for a server-side filter
        return AbstractFileSystem.glob(self, path, **options)

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, prefix: str = ""
    ) -> Any:
        """List the files below `path`, as fsspec's `find` does, raising if a listing fails.

        `prefix` is a hint from `glob`: entries of `path` whose names do not start with it may be omitted.
        """
        is_s3 = bool(self.protocols & S3_PROTOCOLS)
        if maxdepth is None and (is_s3 or self.protocols & (GCS_PROTOCOLS | AZURE_PROTOCOLS)):  # one flat listing
            prefix_options = {"prefix": prefix} if prefix else {}
            return self._call_method_with_retries("find", path, withdirs=withdirs, detail=detail, **prefix_options)
        if not (is_s3 and prefix and maxdepth):
            return AbstractFileSystem.find(self, path, maxdepth, withdirs, detail)
        entries = self._call_method_with_retries("find", path, maxdepth=1, withdirs=True, detail=True, prefix=prefix)
        for name, entry in list(entries.items()):
            if entry["type"] == "directory" and maxdepth > 1:
                entries |= self.find(name, maxdepth - 1, withdirs=True, detail=True)
        entries = {name: entry for name, entry in sorted(entries.items()) if withdirs or entry["type"] != "directory"}
        return entries if detail else list(entries)

    def open(self, path: str, mode: str = "rb", compression: str | None = None, **options: Any) -> Any:
        """Open `path` for reading with retries (`mode` "rb"), or for exclusive creation (`mode` "xb")."""
        if mode == "xb":
            return _ExclusiveWriter(self, path)
        if mode != "rb":
            raise ValueError(f"mode must be 'rb' or 'xb', not {mode!r}. Location.create writes files atomically.")
        # The decompressor is outside the reader, so that corrupt data is not classified as a store error.
        reader = _RetryingReader(self, path, self._call_method_with_retries("open", path, mode, **options))
        return compr[get_compression(path, compression)](reader, mode="r") if compression else reader

    def _call_method_with_retries(self, name: str, path: Any, *arguments: Any, **options: Any) -> Any:
        """Call the method `name` of the wrapped file system on `path`, with retries."""
        request = functools.partial(getattr(self.filesystem, name), path, *arguments, **options)
        target_paths = arguments[0] if name in ("copy", "put_file") else path
        return self.send_request(
            target_paths if isinstance(target_paths, str) else next(iter(target_paths), ""), request
        )

    def _get_entry_type(self, path: str) -> str | None:
        """Return the fsspec type of `path`, such as "file" or "directory", or None if it does not exist."""
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError, NotADirectoryError:
            return None


class _RetryingReader(io.BufferedIOBase):
    """A remote input stream that retries a failed read from the same offset."""

    def __init__(self, filesystem: RemoteFileSystem, path: str, stream: Any) -> None:
        self._filesystem = filesystem
        self._path = path
        self._stream = stream

    @property
    def size(self) -> int | None:
        return self._stream.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return bool(self._stream.seekable())

    def tell(self) -> int:
        return int(self._stream.tell())

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._stream.seek(offset, whence)
        return self.tell()

    def read(self, size: int | None = -1) -> bytes:
        return self._read_with_retries(self._stream.read, *([] if size is None or size < 0 else [size]))

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)

    def readinto(self, buffer: Any) -> int:
        return self._read_with_retries(self._stream.readinto, buffer)

    def readline(self, size: int | None = -1) -> bytes:
        return self._read_with_retries(self._stream.readline) if size is None or size < 0 else super().readline(size)

    def close(self) -> None:
        self._stream.close()
        super().close()

    def _read_with_retries(self, read_function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `read_function` with `arguments`, retrying from the current offset if the stream can be rewound."""
        if self.size is None:  # a response body that is streamed once cannot be rewound
            with translate_store_errors(self._filesystem.unstrip_protocol(self._path)):
                return read_function(*arguments)
        offset = self.tell()

        def read_at_offset() -> Any:
            self._stream.seek(offset)
            return read_function(*arguments)

        return self._filesystem.send_request(self._path, read_at_offset)


class _ExclusiveWriter(io.BytesIO):
    """A buffer that is written as the new file `path` when its `with` block exits.

    `OSError` is raised if the file exists, or if the store does not support exclusive creation.
    """

    def __init__(self, filesystem: RemoteFileSystem, path: str) -> None:
        if "hdfs" in filesystem.protocols:
            raise OSError(f"Arrow's HDFS client cannot create {path} exclusively.")
        self._filesystem = filesystem
        self._path = path

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self._filesystem.pipe_file(self._path, self.getvalue(), mode="create")
