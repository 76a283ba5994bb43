"""`latest.json`, the only mutable file of an output directory, which is replaced by compare-and-swap."""

import json
import os
from dataclasses import dataclass
from typing import Any

import locket

from ...errors import InputError
from ...results.published_run import POINTER_FORMAT, RUNS_DIRECTORY
from ...storage.location import Location
from ...storage.output_directory import DirectoryFormat

_LOCK_FILENAME = ".latest.lock"
_S3_CONFLICT_CODES = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


@dataclass(frozen=True)
class LatestPointer:
    """A snapshot of the `latest.json` in an output directory."""

    directory: Location
    content: dict[str, Any]  # the parsed JSON, or an empty dict if the file does not exist
    version: bytes | str | None  # the file's bytes on a file system, or its ETag on S3

    @classmethod
    def from_directory(cls, directory: Location) -> LatestPointer:
        """Read the pointer in the output `directory`, or return an empty one if there is none."""
        file = directory / POINTER_FORMAT.manifest_name
        if not (directory.is_local or "s3" in directory.fs.protocol):
            raise InputError(
                f"Cannot publish to {directory}: latest.json is replaced by compare-and-swap, which is implemented "
                "only for local or mounted file systems and for S3. Set output.path to one of those. The input and "
                "the work directory may be on Google Cloud Storage, Azure Blob Storage or HDFS."
            )
        try:
            # The ETag is read first. If the content is newer than the ETag, the next write fails and is retried.
            etag = None if directory.is_local else file.fs.info(file.path, refresh=True)["ETag"]
            data = file.fs.cat_file(file.path)
        except FileNotFoundError:
            return cls(directory, {}, None)
        except NotADirectoryError:
            raise InputError(f"The output {directory} is a file. Specify a directory.") from None
        content = parse_manifest(data, POINTER_FORMAT, directory)
        if content is None:
            raise InputError(f"{file} is damaged, or was not written by distfactor. Remove it, and run again.")
        return cls(directory, content, etag or data)

    @property
    def run_name(self) -> str | None:
        return self.content.get("run")

    def compare_and_swap(self, fields: dict[str, Any]) -> bool:
        """Replace the file's content with `fields`, or return False if the file has changed since this snapshot."""
        file = self.directory / POINTER_FORMAT.manifest_name
        content = {
            "format": POINTER_FORMAT.name,
            "version": POINTER_FORMAT.version,
            **fields,
            "files": [RUNS_DIRECTORY],
        }
        data = json.dumps(content, indent=1).encode() + b"\n"
        return self._swap_local_file(file, data) if file.is_local else self._swap_s3_object(file, data)

    def _swap_local_file(self, file: Location, data: bytes) -> bool:
        """Write `data` to `file` under a file lock, or return False if `file` no longer matches `self.version`."""
        with locket.lock_file((self.directory / _LOCK_FILENAME).path):
            if LatestPointer.from_directory(self.directory).version != self.version:
                return False
            with file.create() as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            fsync_path(self.directory)
        return True

    def _swap_s3_object(self, file: Location, data: bytes) -> bool:
        """Write `data` to `file` with a conditional PUT, or return False if the ETag has changed."""
        condition = {"IfMatch": self.version} if self.version else {"IfNoneMatch": "*"}
        try:
            file.fs.pipe_file(file.path, data, ContentType="application/json", CacheControl="no-cache", **condition)
        except OSError as error:
            error_code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if error_code not in _S3_CONFLICT_CODES:
                raise
            return False
        return True


def parse_manifest(data: bytes, directory_format: DirectoryFormat, directory: Location) -> dict[str, Any] | None:
    """Parse `data` as the manifest of `directory`, or return None if it is not a manifest of `directory_format`."""
    try:
        content = json.loads(data)
        if content["format"] != directory_format.name:
            return None
    except ValueError, KeyError, TypeError:
        return None
    if content.get("version") != directory_format.version:
        return directory_format.read_manifest(directory)  # raises if the manifest's version is unsupported
    return dict(content)


def fsync_path(location: Location) -> None:
    """Flush the file or directory at `location` to disk, so that it survives a power failure. URLs are skipped."""
    if location.is_local:
        descriptor = os.open(location.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
