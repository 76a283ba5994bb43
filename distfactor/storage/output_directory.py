"""Output directories, which are written atomically and replace only output of the same format."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fsspec.utils import glob_translate

from ..errors import DamagedFileError, InputError
from .location import Location
from .output_commit import JOURNAL_FILENAME, is_internal_name, stage_output
from .temporary_directory import OWNER_FILENAME

_CHECK_ATTEMPT_COUNT = 3  # the maximum number of checks of an output directory for unrelated files


@dataclass(frozen=True)
class DirectoryFormat:
    """A directory format, identified by a JSON manifest that is written last and lists the directory's entries."""

    name: str
    manifest_name: str
    version: int

    def matches_directory(self, directory: Location) -> bool:
        """Return whether `directory` has a readable manifest of this format."""
        try:
            return bool((directory / self.manifest_name).read_json()["format"] == self.name)
        except FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError:
            return False

    def read_manifest(self, directory: Location, *required_fields: str) -> dict[str, Any]:
        """Return the manifest of `directory`, after validating its format, its version and its `required_fields`."""
        manifest_file = directory / self.manifest_name
        if not manifest_file.exists():
            cause = f"has no {self.manifest_name}" if directory.exists() else "does not exist"
            raise InputError(f"{directory} is not a {self.name}: it {cause}.")
        if not self.matches_directory(directory):
            raise DamagedFileError(f"{manifest_file} is damaged, or was not written by distfactor.")
        manifest = manifest_file.read_json()
        if isinstance(manifest.get("version"), int) and manifest["version"] > self.version:
            raise InputError(
                f"{directory} has format version {manifest['version']}, and this release supports versions "
                f"up to {self.version}. Upgrade distfactor."
            )
        if missing_fields := [name for name in ("version", "files", *required_fields) if name not in manifest]:
            raise DamagedFileError(f"{manifest_file} is damaged: it has no field {missing_fields[0]!r}.")
        return dict(manifest)

    def write_manifest(self, directory: Location, fields: dict[str, Any]) -> None:
        """Write the manifest of `directory`, with `fields` and the names of its current entries."""
        excluded_names = (OWNER_FILENAME, JOURNAL_FILENAME)
        entry_names = [child.name for child in directory.list_children() if child.name not in excluded_names]
        (directory / self.manifest_name).write_json(
            {"format": self.name, "version": self.version, **fields, "files": entry_names}
        )

    def check_output_directory(self, directory: Location, inputs: Iterable[Location] = ()) -> None:
        """Raise `InputError` if `directory` overlaps one of `inputs`, or has content that must not be replaced."""
        directory.check_writable()
        for source in inputs:
            if source.contains(directory):
                raise _build_nested_output_error(directory, source)
            if directory.contains(source):
                raise InputError(f"The output directory {directory} contains the input {source}. Pass another path.")
        if directory.fs.isfile(directory.path):
            raise InputError(f"The output {directory} is a file. Pass a new or empty directory.")
        # A concurrent save can change the directory between the listing and the read of its manifest.
        for remaining_attempts in reversed(range(_CHECK_ATTEMPT_COUNT)):
            try:
                return self._check_no_unrelated_files(directory)
            except InputError, DamagedFileError, FileNotFoundError:
                if not remaining_attempts:
                    raise

    def _check_no_unrelated_files(self, directory: Location) -> None:
        """Raise `InputError` if `directory` has an entry that neither its manifest nor a commit's journal lists."""
        try:
            extra_names = {
                child.name for child in directory.list_children() if not is_internal_name(child.name, directory)
            }
        except NotADirectoryError:
            raise InputError(f"A parent of the output {directory} is a file. Pass a new or empty directory.") from None
        if JOURNAL_FILENAME in extra_names:
            extra_names -= {JOURNAL_FILENAME, *(directory / JOURNAL_FILENAME).read_json()}
        elif extra_names and self.matches_directory(directory):
            extra_names -= {self.manifest_name, *self.read_manifest(directory)["files"]}
        if extra_names:
            raise InputError(
                f"The output directory {directory} contains unrelated files ({', '.join(sorted(extra_names)[:3])}). "
                "Pass a new or empty directory."
            )

    def check_outside_glob(self, directory: Location, pattern: Location) -> None:
        """Raise `InputError` if the input glob `pattern` would match the output `directory` or one of its tables."""
        depth = pattern.path.count("/")
        prefixes = [
            "/".join(path.split("/")[: depth + 1]) for path in (directory.path, f"{directory.path}/nodes.parquet")
        ]
        if directory.fs == pattern.fs and any(re.match(glob_translate(pattern.path), path) for path in prefixes):
            raise _build_nested_output_error(directory, pattern)

    @contextmanager
    def stage_and_commit(self, directory: Location) -> Iterator[Location]:
        """Yield a staging directory, which replaces `directory` if the `with` block succeeds.

        The block must write the manifest.
        """
        self.check_output_directory(directory)
        with stage_output(directory, self.manifest_name, self._check_no_unrelated_files) as staging:
            yield staging


def _build_nested_output_error(directory: Location, source: Location) -> InputError:
    """Return the `InputError` for an output `directory` that is inside the input `source`."""
    return InputError(f"The output directory {directory} is inside the input {source}. Pass a path outside it.")
