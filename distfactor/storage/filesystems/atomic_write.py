"""Atomic writes for each file system. fsspec has no portable method: adlfs and Arrow ignore `autocommit`."""

import io
import posixpath
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from ...errors import InputError, StoreError
from .remote_filesystem import AZURE_PROTOCOLS, GCS_PROTOCOLS, S3_PROTOCOLS, RemoteFileSystem
from .store_errors import redact_urls, translate_store_errors

_MAX_SINGLE_REQUEST_BYTES = 1 << 25  # a larger file is streamed as a multipart upload, which takes at least 3 requests


def has_directories(filesystem: Any) -> bool:
    """Return whether `filesystem` has a directory hierarchy and an atomic rename, unlike an object store."""
    return isinstance(filesystem, LocalFileSystem) or "hdfs" in filesystem.protocols


def get_atomic_writer(filesystem: Any, path: str) -> Callable[[Any, str], AbstractContextManager[Any]]:
    """Return the context manager that writes a file atomically on `filesystem`, or raise `InputError` for `path`."""
    if has_directories(filesystem):
        return _write_via_rename
    if filesystem.protocols & (S3_PROTOCOLS | GCS_PROTOCOLS):
        return _write_via_deferred_commit
    if filesystem.protocols & {*AZURE_PROTOCOLS, "memory"}:
        return _write_via_spool_file
    raise InputError(
        f"Cannot write to {redact_urls(filesystem.unstrip_protocol(path))}: "
        "an interrupted write could leave a truncated "
        "file on that file system. Use a local path, S3, Google Cloud Storage, Azure Blob Storage or HDFS."
    )


@contextmanager
def _write_via_rename(filesystem: Any, path: str) -> Iterator[Any]:
    """Yield a stream to a temporary file, which is renamed to `path` on success."""
    # The directory must exist: a task that outlives a failed run must not recreate it.
    directory, name = posixpath.split(path)
    temporary_path = posixpath.join(directory, f".{name}.{uuid.uuid4().hex[:8]}")
    try:
        if isinstance(filesystem, LocalFileSystem):
            with filesystem.open(temporary_path, "wb") as stream:
                yield stream
        else:
            writer = _RemoteWriter(filesystem, temporary_path)
            try:
                yield writer
            finally:
                writer.call_stream_method("close")
        filesystem.mv(temporary_path, path)
    except BaseException:
        with suppress(OSError, StoreError):
            filesystem.rm_file(temporary_path)
        raise


@contextmanager
def _write_via_deferred_commit(filesystem: RemoteFileSystem, path: str) -> Iterator[Any]:
    """Yield a stream to an upload, which is committed as `path` on success and discarded otherwise."""
    upload = _DeferredUpload(filesystem, path)
    try:
        yield upload
        upload.commit()
    except BaseException:
        upload.discard()
        raise


@contextmanager
def _write_via_spool_file(filesystem: RemoteFileSystem, path: str) -> Iterator[Any]:
    """Yield a stream to a local temporary file, which is uploaded to `path` on success.

    adlfs commits a stream whenever it is closed, but commits `put_file` only after the last block.
    """
    with tempfile.NamedTemporaryFile(prefix="distfactor-upload-") as spool:
        yield spool.file
        spool.flush()
        filesystem.put_file(spool.name, path)


class _RemoteWriter(io.RawIOBase):
    """A remote output stream that translates errors to `StoreError`.

    Calls are not retried: after a failed `write`, the entire file has to be written again.
    """

    def __init__(self, filesystem: RemoteFileSystem, path: str, **options: Any) -> None:
        self._url = filesystem.unstrip_protocol(path)
        with translate_store_errors(self._url):
            self.stream = filesystem.filesystem.open(path, "wb", **options)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return int(self.call_stream_method("write", data))

    def tell(self) -> int:
        return int(self.stream.tell())

    def call_stream_method(self, method_name: str, *arguments: Any) -> Any:
        """Call `method_name` of the underlying stream with `arguments`, converting store failures to `StoreError`."""
        with translate_store_errors(self._url):
            return getattr(self.stream, method_name)(*arguments)


class _DeferredUpload(io.RawIOBase):
    """An output stream that creates `path` on `commit`, in one request if it has up to `_MAX_SINGLE_REQUEST_BYTES`."""

    def __init__(self, filesystem: RemoteFileSystem, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self._buffer = io.BytesIO()
        self._multipart_writer: _RemoteWriter | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self._multipart_writer is None:
            if self._buffer.tell() + memoryview(data).nbytes <= _MAX_SINGLE_REQUEST_BYTES:
                return self._buffer.write(data)
            self._multipart_writer = _RemoteWriter(self._filesystem, self._path, autocommit=False)
            self._multipart_writer.write(self._buffer.getvalue())
            self._buffer.close()
        return self._multipart_writer.write(data)

    def tell(self) -> int:
        return (self._multipart_writer or self._buffer).tell()

    def commit(self) -> None:
        """Create the file from the data that was written."""
        if self._multipart_writer is None:
            self._filesystem.pipe_file(self._path, self._buffer.getvalue())
        else:
            self._multipart_writer.call_stream_method("close")
            self._multipart_writer.call_stream_method("commit")

    def discard(self) -> None:
        """Abort the multipart upload, if one has started."""
        if self._multipart_writer is not None:
            with suppress(OSError, StoreError):
                self._multipart_writer.call_stream_method("discard")
            self._multipart_writer.stream.closed = True  # otherwise the stream's destructor would upload the buffer
