"""The commit of a staging directory to an output directory, under a lock that serializes concurrent saves."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..errors import InputError, StoreError
from ..runtime.interrupts import defer_interrupt
from .filesystems.remote_filesystem import GCS_PROTOCOLS, S3_PROTOCOLS
from .filesystems.store_errors import redact_urls
from .location import Location, translate_disk_full
from .output_lock import OWNER_PATTERN, OutputLock, generate_owner_id, has_owner_exited

# The file that lists the entries that distfactor wrote, and exists while a directory is replaced file by file.
JOURNAL_FILENAME = ".distfactor-moving"
# An invalid Parquet file that sorts before the parts, so a reader that lists a table fails and never mixes versions.
INCOMPLETE_MARKER = "part-0-incomplete-save.parquet"
_MARKER_CONTENT = b"A save to this directory is in progress or was interrupted. Wait for it, or save again.\n"
_BACKUP_SUFFIX = ".replaced"
_CONTENT_TOKEN_PATTERN = re.compile(r"-[0-9a-f]{12}(\.parquet$|/)")  # paths with the same token have the same content


@contextmanager
def stage_output(
    directory: Location, manifest_name: str, check_content: Callable[[Location], None]
) -> Iterator[Location]:
    """Yield a staging directory, which replaces `directory` if the `with` block succeeds.

    Args:
        directory: The output directory.
        manifest_name: The file that makes the new content visible to distfactor.
        check_content: Called with `directory` under the lock. Raises if its content must not be replaced.
    """
    directory = _resolve_links(directory)
    # Nothing can be moved into a mount point or a bucket from its parent.
    should_stage_inside = not _can_write_parent(directory) or (
        directory.is_local and directory == Location.from_url(".")
    )
    staging_parent = directory if should_stage_inside else directory.parent
    staging = staging_parent / f".{directory.name}.partial-{generate_owner_id()}"
    try:
        try:
            staging.make_directory()
            (staging / JOURNAL_FILENAME).write_json([])  # so that the directory exists in an object store too
        except OSError as error:
            raise InputError(f"Cannot write to {directory}: {redact_urls(str(error))}") from None
        remove_stale_staging_directories(directory)
        yield staging
        (staging / JOURNAL_FILENAME).remove()
        with translate_disk_full(directory), _create_lock(directory) as lock, defer_interrupt():
            check_content(directory)
            if directory.has_directories and not should_stage_inside:
                _swap_directories(staging, directory, lock)
            else:
                _replace_files(staging, directory, manifest_name, lock)
    finally:
        with suppress(OSError, StoreError):
            _remove_staging_directory(staging, directory)


def remove_stale_staging_directories(directory: Location) -> None:
    """Remove the staging directories of killed saves to `directory`, and restore the backup of an interrupted swap."""
    directory = _resolve_links(directory)
    parents = [directory, directory.parent] if _can_write_parent(directory) else [directory]
    # A staging directory may belong to another user, or another save may be removing it.
    with suppress(PermissionError, FileNotFoundError):
        stale_paths = {
            child.path.removesuffix(_BACKUP_SUFFIX)
            for parent in parents
            for child in parent.list_children()
            if _is_staging_name(child.name, directory)
            and has_owner_exited(child.name.removeprefix(f".{directory.name}"))
        }
        for path in sorted(stale_paths):
            _remove_staging_directory(Location(directory.fs, path), directory)


def is_internal_name(name: str, directory: Location) -> bool:
    """Return whether the entry `name` of `directory` is a save's staging directory, lock file or temporary file."""
    return (
        _is_staging_name(name, directory)
        or re.fullmatch(re.escape(_get_lock_prefix(directory)) + OWNER_PATTERN, name) is not None
        or name.startswith(f".{JOURNAL_FILENAME}.")
    )


def _is_staging_name(name: str, directory: Location) -> bool:
    """Return whether `name` is that of a staging directory for `directory`, or of its backup."""
    pattern = rf"\.{re.escape(directory.name)}\.partial-({OWNER_PATTERN}|[0-9a-f]{{8}})({re.escape(_BACKUP_SUFFIX)})?"
    return re.fullmatch(pattern, name) is not None


def _resolve_links(directory: Location) -> Location:
    """Return a local `directory` with its symbolic links resolved, or a remote `directory` unchanged."""
    return Location.from_url(os.path.realpath(directory.path)) if directory.is_local else directory


def _can_write_parent(directory: Location) -> bool:
    """Return whether an entry can be created in the parent of `directory`, and moved into `directory`."""
    if directory.is_local and directory.exists():
        return not os.path.ismount(directory.path) and os.access(directory.parent.path, os.W_OK)
    return bool(directory.parent.path)


def _get_lock_prefix(directory: Location) -> str:
    """Return the file name prefix of the commit lock files of `directory`."""
    return f".{directory.name}.lock-"


def _create_lock(directory: Location) -> OutputLock:
    """Return the commit lock of `directory`. Its files are in the parent if a commit may rename `directory`."""
    may_be_renamed = directory.has_directories and _can_write_parent(directory)
    return OutputLock(directory.parent if may_be_renamed else directory, _get_lock_prefix(directory))


def _get_backup_directory(staging: Location) -> Location:
    """Return the path to which the previous output is renamed while `staging` is committed."""
    return staging.parent / f"{staging.name}{_BACKUP_SUFFIX}"


def _remove_staging_directory(staging: Location, directory: Location) -> None:
    """Remove `staging` and its backup, first restoring the backup to `directory` if the commit was interrupted."""
    if directory.has_directories and (backup := _get_backup_directory(staging)).exists():
        if staging.exists():  # the swap stopped between its two renames, so the backup is intact
            with _create_lock(directory):
                if backup.exists() and not directory.exists():
                    _rename_directory(backup, directory)
        staging.remove()  # must precede the backup's removal, so that a partly removed backup is never restored
        backup.remove()
    staging.remove()


def _swap_directories(staging: Location, directory: Location, lock: OutputLock) -> None:
    """Commit by renaming `directory` to a backup, and then `staging` to `directory`."""
    lock.check_not_expired()
    if directory.exists():
        _rename_directory(directory, _get_backup_directory(staging))
    _rename_directory(staging, directory)


def _rename_directory(source: Location, target: Location) -> None:
    """Rename the directory `source` to `target` on the same file system."""
    if source.is_local:  # fsspec's `mv` would move `source` into an existing `target`
        os.rename(source.path, target.path)  # noqa: PTH104
    else:
        source.fs.mv(source.path, target.path)


def _replace_files(staging: Location, directory: Location, manifest_name: str, lock: OutputLock) -> None:
    """Commit `staging` to `directory` file by file, for a directory that cannot be renamed.

    distfactor finds parts by the tokens in the manifest, so it reads the old content until the manifest is replaced.
    Other readers list the parts, so each table has an `INCOMPLETE_MARKER` while it has parts of both versions.
    """
    children = [child for child in directory.list_children() if not is_internal_name(child.name, directory)]
    old_paths = {path for child in children for path in _list_files(child, directory)}
    new_paths = _list_files(staging, staging)
    part_paths = [path for path in old_paths | new_paths if re.fullmatch(r"part-.*\.parquet", posixpath.basename(path))]
    marker_paths = {posixpath.join(posixpath.dirname(path), INCOMPLETE_MARKER) for path in part_paths}
    new_names = {path.partition("/")[0] for path in new_paths}
    added_paths = new_paths - old_paths - {manifest_name}
    overwritten_paths = (new_paths & old_paths) - {manifest_name}

    def move_files(paths: set[str]) -> None:
        """Check the lease, and move the relative `paths` from `staging` to `directory`."""
        lock.check_not_expired()
        _move_files(staging, directory, sorted(paths))

    def remove_files(paths: set[str]) -> None:
        """Check the lease, and remove the relative `paths` from `directory`."""
        lock.check_not_expired()
        if paths:
            directory.fs.rm([(directory / path).path for path in sorted(paths)])

    managed_names = {*new_names, *(child.name for child in children), INCOMPLETE_MARKER}
    (directory / JOURNAL_FILENAME).write_json(sorted(managed_names))
    try:
        for path in sorted(marker_paths - old_paths):
            (directory / path).parent.make_directory()
            # This write is not atomic: a marker is valid with any content, and a temporary file could be orphaned.
            directory.fs.pipe_file((directory / path).path, _MARKER_CONTENT)
        move_files(added_paths)
    except Exception:  # there is no rollback after a second SIGINT, which leaves copies in flight
        with suppress(OSError, StoreError):  # the markers stay if the rollback fails
            present_paths = _list_files(directory, directory)
            remove_files(added_paths & present_paths)
            remove_files((marker_paths - old_paths) & present_paths)
            remove_files({JOURNAL_FILENAME} - old_paths)
        raise
    if manifest_name in old_paths and not all(_CONTENT_TOKEN_PATTERN.search(path) for path in overwritten_paths):
        remove_files({manifest_name})  # the old manifest must not describe a new file, such as tree.json
    move_files(overwritten_paths)
    move_files({manifest_name})
    remove_files(old_paths - new_paths - marker_paths - {JOURNAL_FILENAME})
    remove_files(marker_paths)
    for child in children:
        if child.name not in {*new_names, JOURNAL_FILENAME}:
            child.remove()
    remove_files({JOURNAL_FILENAME})


def _list_files(location: Location, root: Location) -> set[str]:
    """Return the paths of the files at or below `location`, relative to `root`."""
    return {path.removeprefix(f"{root.path}/") for path in location.fs.find(location.path)}


def _move_files(staging: Location, directory: Location, paths: list[str]) -> None:
    """Move the relative `paths` from `staging` to `directory`. In an object store they are copied."""
    sources = [staging / path for path in paths]
    targets = [directory / path for path in paths]
    if directory.has_directories:
        for source, target in zip(sources, targets, strict=True):
            target.parent.make_directory()
            directory.fs.mv(source.path, target.path)
    elif directory.fs.protocols & (S3_PROTOCOLS | GCS_PROTOCOLS):
        if paths:
            directory.fs.copy([source.path for source in sources], [target.path for target in targets])
    else:  # adlfs starts a server-side copy, and does not wait for it to complete
        for source, target in zip(sources, targets, strict=True):
            source.copy_file(target)
