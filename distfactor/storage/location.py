"""Paths on any fsspec file system."""

import errno
import json
import os
import posixpath
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, Any

import fsspec
import pyarrow as pa
from dask.utils import format_bytes
from fsspec.implementations.local import LocalFileSystem

from ..errors import InputError, ResourceError
from .file_cache import FileCache
from .filesystems.atomic_write import get_atomic_writer, has_directories
from .filesystems.local_filesystem import StrictLocalFileSystem
from .filesystems.remote_filesystem import (
    AZURE_PROTOCOLS,
    GCS_PROTOCOLS,
    S3_PROTOCOLS,
    RemoteFileSystem,
    get_retry_seconds,
)
from .filesystems.store_errors import RetryPolicy, translate_store_errors
from .filesystems.store_errors import redact_urls as redact

PathLike = str | os.PathLike[str]


@contextmanager
def translate_disk_full(target: object) -> Iterator[None]:
    """Convert an `OSError` for a full disk or an exceeded quota into a `ResourceError` that names `target`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ResourceError(
            f"The disk is full: could not write {target}. Free disk space, or pass --work-dir and -o on a larger disk."
        ) from None


def check_disk_space(directory: str, required_bytes: int, operation_name: str) -> None:
    """Raise `ResourceError` if the disk of the local `directory` has less than `required_bytes` free.

    `operation_name` is the subject of the error message.
    """
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise ResourceError(
            f"{operation_name} needs at least {format_bytes(required_bytes)} of disk in {directory}, and "
            f"{format_bytes(free_bytes)} is free. Free disk space, or pass --work-dir on a larger disk "
            "(for Dask workers, --local-directory)."
        )


@dataclass(frozen=True, repr=False, eq=False)
class Location:
    """A path and its fsspec file system.

    In a temporary directory, `lease` keeps that directory from being removed, and `file_cache` may keep its files in
    memory.
    """

    fs: fsspec.AbstractFileSystem
    path: str
    lease: Any = None
    file_cache: FileCache | None = None

    @classmethod
    def from_url(cls, url: PathLike | Location, storage_options: dict[str, Any] | None = None) -> Location:
        """Resolve `url` to a file system, constructed with `storage_options`, and a path on it."""
        if isinstance(url, Location):
            return url
        url = os.fspath(url)
        # Other processes add files concurrently, so a cached listing would be stale.
        options = {"use_listings_cache": False} if "://" in url and not url.startswith("http") else {}

        def connect_filesystem() -> tuple[Any, str]:
            """Return the fsspec file system and path of `url`, converting store failures to `StoreError`."""
            with translate_store_errors(url):  # HDFS, SFTP and archives send requests when they are constructed
                return fsspec.core.url_to_fs(url, **options, **(storage_options or {}))

        retry_seconds = get_retry_seconds()
        try:
            fs, path = RetryPolicy(retry_seconds).call_with_retries(connect_filesystem)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {redact(url)}: {redact(str(error))}") from None
        if re.match(r"[^/:]*:[^/]*@", path):  # the file system did not parse the password out of the URL
            raise InputError(
                f"{redact(url)} cannot have a password in its URL. Use the environment or storage_options."
            )
        if isinstance(fs, LocalFileSystem):
            fs = StrictLocalFileSystem(**fs.storage_options)
        else:
            fs = RemoteFileSystem(fs, retry_seconds)
        return cls(fs, path.rstrip("/") or "/")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Location) or self.path != other.path:
            return False
        # fsspec's own comparison includes the thread that created a local file system.
        return self.fs == other.fs or (self.is_local and other.is_local)

    def __hash__(self) -> int:
        return hash(self.path)

    def __truediv__(self, name: str) -> Location:
        is_http = self.path.startswith(("http://", "https://"))
        path, separator, query = self.path.partition("?") if is_http else (self.path, "", "")
        return Location(self.fs, f"{path.rstrip('/')}/{name}{separator}{query}", self.lease, self.file_cache)

    def __repr__(self) -> str:
        return self.path if self.is_local else redact(self.fs.unstrip_protocol(self.path))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.file_cache:  # the receiving process can read only files on disk
            self.file_cache.flush_to_disk()
        return Location, (self.fs, self.path)  # a copy on a worker does not hold the lease

    @property
    def is_local(self) -> bool:
        """Whether the path is on the local file system."""
        return isinstance(self.fs, LocalFileSystem)

    @property
    def has_directories(self) -> bool:
        """Whether the file system has a directory hierarchy and an atomic rename."""
        return has_directories(self.fs)

    @property
    def is_object_store(self) -> bool:
        """Whether the path is on S3, Google Cloud Storage or Azure Blob Storage, where every access is a request."""
        return not self.is_local and bool(self.fs.protocols & (S3_PROTOCOLS | GCS_PROTOCOLS | AZURE_PROTOCOLS))

    @property
    def name(self) -> str:
        """The last component of the path."""
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        """The directory that contains the path."""
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def canonical_url(self) -> str:
        """The local path with symbolic links resolved, or the redacted URL of a remote path."""
        return os.path.realpath(self.path) if self.is_local else repr(self)

    def get_sharded_child(self, name: str) -> Location:
        """Return the location of the temporary file `name` in this directory.

        An object store limits the request rate of each key prefix, so there the key starts with a hash of `name`.
        """
        return self / f"{zlib.crc32(name.encode()) % 256:02x}/{name}" if self.is_object_store else self / name

    def contains(self, other: Location) -> bool:
        """Return whether `other` is this path or a descendant of it."""
        return f"{other.canonical_url}/".startswith(f"{self.canonical_url.rstrip('/')}/")

    def exists(self) -> bool:
        """Return whether the path exists on the file system. Cached files are not considered."""
        return bool(self.fs.exists(self.path))

    def list_children(self) -> list[Location]:
        """Flush cached files, and return the entries of this directory sorted by path, or [] if it does not exist."""
        if self.file_cache:
            self.file_cache.flush_to_disk()
        try:
            paths = sorted(path.rstrip("/") for path in self.fs.ls(self.path, detail=False))
        except FileNotFoundError:
            return []
        return [replace(self, path=path) for path in paths if path != self.path]

    def open(self) -> IO[bytes]:
        """Open the file for reading in binary mode."""
        if self.is_local:  # Arrow must acquire the GIL to read a Python file object, which causes GIL contention
            return pa.OSFile(self.path)  # type: ignore[no-any-return]
        # Cache only the first block: the header is read in multiple calls, and each other byte range is read once.
        return self.fs.open(self.path, "rb", cache_type="first", block_size=1 << 16)

    def check_writable(self) -> None:
        """Raise `InputError` if this file system has no atomic write."""
        get_atomic_writer(self.fs, self.path)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Yield an output stream whose content atomically becomes the file on success. Errors are not retried."""
        with translate_disk_full(self), get_atomic_writer(self.fs, self.path)(self.fs, self.path) as stream:
            yield stream

    def write_file[Output](self, write_content: Callable[[IO[bytes]], Output]) -> Output:
        """Atomically create the file with `write_content(stream)`, which is retried after a transient store error."""

        def attempt_write() -> Output:
            """Create the file with one call of `write_content`, and return that call's result."""
            with self.create() as stream:
                return write_content(stream)

        return attempt_write() if self.is_local else self.fs.retry_policy.call_with_retries(attempt_write)

    def write_bytes(self, content: bytes) -> None:
        """Atomically create the file with `content`."""
        self.write_file(lambda stream: stream.write(content))

    def copy_file(self, target: Location) -> None:
        """Copy the file to `target`, on any file system, by streaming it through this process."""

        def copy_content(writer: IO[bytes]) -> None:
            with self.open() as reader:
                shutil.copyfileobj(reader, writer, 1 << 24)

        target.write_file(copy_content)

    def make_directory(self) -> Location:
        """Create this directory and its parents if they do not exist, and return `self`."""
        self.check_writable()
        if self.has_directories:  # object stores have no directories, and s3fs would create a bucket
            with translate_disk_full(self):
                self.fs.makedirs(self.path, exist_ok=True)
        return self

    def cache_or_write(self, content: Any, size_bytes: int, write_content: Callable[[IO[bytes]], None]) -> None:
        """Add `content` to the file cache if `size_bytes` fits, and otherwise create the file with `write_content`.

        `content` must not be modified afterwards.
        """
        unleased_location = Location(self.fs, self.path)  # a cached file must not keep the lease alive

        def write_to_disk() -> None:
            unleased_location.write_file(write_content)

        if not (self.file_cache and self.file_cache.add_file(self.path, content, size_bytes, write_to_disk)):
            write_to_disk()

    def get_cached_content(self) -> Any:
        """Return the content that `cache_or_write` cached for this file, or None."""
        return self.file_cache and self.file_cache.get_content(self.path)

    def remove(self) -> None:
        """Remove the file or directory tree, including cached files, if it exists."""
        if self.file_cache:
            self.file_cache.discard_tree(self.path)
        with suppress(FileNotFoundError):
            self.fs.rm(self.path, recursive=True)

    def read_json(self) -> Any:
        """Read and parse the file as JSON."""
        return json.loads(self.fs.cat_file(self.path))

    def write_json(self, value: Any) -> None:
        """Atomically create the file with `value` as JSON."""
        self.write_bytes(json.dumps(value, indent=1, allow_nan=False, ensure_ascii=False).encode() + b"\n")
