"""Temporary directories, which are removed when the last `Location` inside them is garbage-collected.

In a configured work directory, each has an `owner.json` that its process rewrites as a heartbeat. If that process is
killed, the next run that needs the same content adopts the directory and resumes from it. Without a configured work
directory, they are created in the process's private directory (`process_directory.py`).
"""

import os
import re
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from ..errors import ResourceError
from ..runtime.config import get_setting
from ..runtime.dask_compat import get_pending_future_states, is_future_pending
from .filesystems.store_errors import redact_urls
from .fingerprint import compute_fingerprint
from .location import Location
from .process_directory import ProcessDirectory, get_process_directory
from .process_identity import OWNER_EXPIRY_SECONDS, get_process_identity, is_owner_alive

OWNER_FILENAME = "owner.json"
_HEARTBEAT_INTERVAL_SECONDS = 10.0
_HEARTBEAT_TIMEOUT_SECONDS = 120.0  # the heartbeat age at which another host's directory may be adopted
_DIRECTORY_NAME_PATTERN = re.compile(r"distfactor-[a-z]+-(?P<token>[0-9a-f]{32}|scratch)-[0-9a-f]{12}")

_leases: weakref.WeakSet[DirectoryLease] = weakref.WeakSet()


class DirectoryLease:
    """The ownership of a temporary directory, which is removed when this object is garbage-collected.

    Every `Location` inside the directory refers to the lease.
    """

    def __init__(self, directory: Location, resumable: bool, parent: ProcessDirectory | None) -> None:
        """Take ownership of `directory`, and keep `parent` alive until `directory` is removed.

        `parent` is None in a configured work directory, where the lease sends heartbeats.
        """
        self.resumable = resumable
        self._directory = directory
        self._released = threading.Event()
        self._referenced_by_dask = threading.Event()
        self._finalizer = weakref.finalize(
            self, _finalize_lease, directory, self._released, self._referenced_by_dask, os.getpid(), parent
        )
        if parent is None:
            _write_owner_file(directory)
            threading.Thread(target=_send_heartbeats, args=(directory, self._released), daemon=True).start()
        _leases.add(self)

    @property
    def is_active(self) -> bool:
        """Whether the directory has been neither removed nor released."""
        return self._finalizer.alive

    def remove(self) -> None:
        """Remove the directory without waiting for garbage collection, unless it has been released."""
        self._finalizer()

    def mark_referenced_by_dask(self) -> None:
        """Make removal wait for pending Dask futures, because a collection's tasks can outlive the collection."""
        self._referenced_by_dask.set()

    def release_for_resume(self) -> None:
        """Release the directory without removing it, so that a later run can adopt it immediately."""
        if self._finalizer.detach():
            self._released.set()
            timed_out_owner = {"host": None, "time": time.time() - _HEARTBEAT_TIMEOUT_SECONDS}
            with suppress(OSError, ResourceError):
                (self._directory / OWNER_FILENAME).write_json(timed_out_owner)


def list_leases(excluded_leases: Collection[DirectoryLease] = ()) -> list[DirectoryLease]:
    """Return the leases of this process's temporary directories, except `excluded_leases`."""
    return [lease for lease in list(_leases) if lease not in excluded_leases]


def release_resumable_directories(excluded_leases: Collection[DirectoryLease] = ()) -> bool:
    """Release the resumable directories, except `excluded_leases`, for a later run. Return whether one existed."""
    resumable_leases = [lease for lease in list_leases(excluded_leases) if lease.resumable and lease.is_active]
    for lease in resumable_leases:
        lease.release_for_resume()
    return bool(resumable_leases)


def remove_temporary_directories(excluded_leases: Collection[DirectoryLease] = ()) -> None:
    """Remove the temporary directories that this process would otherwise remove at exit, except `excluded_leases`."""
    for lease in list_leases(excluded_leases):
        lease.remove()


def _write_owner_file(directory: Location) -> None:
    """Write this process's identity and the current time to the owner file of `directory`."""
    (directory / OWNER_FILENAME).write_json(get_process_identity())


def _send_heartbeats(directory: Location, released: threading.Event) -> None:
    """Rewrite the owner file of `directory` every `_HEARTBEAT_INTERVAL_SECONDS` until `released` is set."""
    while not released.wait(_HEARTBEAT_INTERVAL_SECONDS):
        with suppress(OSError, ResourceError):
            _write_owner_file(directory)


def _finalize_lease(
    directory: Location,
    released: threading.Event,
    referenced_by_dask: threading.Event,
    owner_pid: int,
    parent: ProcessDirectory | None,
) -> None:
    """Stop the heartbeats and remove `directory`, after waiting for pending futures if `referenced_by_dask` is set."""
    if os.getpid() != owner_pid:  # a forked child must not remove its parent's directory
        return
    should_wait = referenced_by_dask.is_set() and threading.main_thread().is_alive()
    future_states = get_pending_future_states() if should_wait else []

    def wait_and_remove(_parent: ProcessDirectory | None = parent) -> None:  # the default keeps `parent` alive
        """Wait for the pending futures or the main thread's exit, then stop the heartbeats and remove `directory`."""
        while threading.main_thread().is_alive() and any(map(is_future_pending, future_states)):
            time.sleep(0.2)
        released.set()
        with suppress(OSError, ResourceError):
            directory.remove()

    # The garbage collector may call this on fsspec's event loop thread, where a blocking request would deadlock.
    if future_states or threading.current_thread().name == "fsspecIO":
        threading.Thread(target=wait_and_remove).start()
    else:
        wait_and_remove()


def is_resumable() -> bool:
    """Return whether a work directory is configured, so that a later run can resume the current run."""
    return get_setting("work-dir") is not None


def create_temporary_directory(kind: str, token: str | None = None) -> Location:
    """Create a temporary directory named after `kind`, or adopt one with the same `token` from a dead process.

    `token` is a fingerprint of the content. A directory without a token is never adopted.
    """
    work_directory = _get_work_directory()
    try:
        if not is_resumable():
            return _create_private_directory(kind)
        directory = _claim_or_remove_orphans(work_directory, token)
        if directory is None:
            name = f"distfactor-{kind}-{token or 'scratch'}-{uuid.uuid4().hex[:12]}"
            directory = (work_directory / name).make_directory()
        return replace(directory, lease=DirectoryLease(directory, resumable=token is not None, parent=None))
    except OSError as error:
        raise ResourceError(
            f"Cannot write to the work directory {work_directory}: {redact_urls(str(error))}. "
            "Set --work-dir to a writable directory."
        ) from None


@contextmanager
def open_local_scratch(kind: str) -> Iterator[str]:
    """Yield the path of a temporary directory on the local disk, named after `kind` and removed on exit.

    The directory is in the work directory if that is local, and otherwise in the process's private directory.
    """
    directory = create_temporary_directory(kind) if _get_work_directory().is_local else _create_private_directory(kind)
    try:
        yield directory.path
    finally:
        directory.lease.remove()


def _get_work_directory() -> Location:
    """Return the configured work directory, or the system's temporary directory."""
    return Location.from_url(get_setting("work-dir") or tempfile.gettempdir())


def _create_private_directory(kind: str) -> Location:
    """Create a leased directory, named after `kind`, in the process's private directory."""
    parent = get_process_directory()
    directory = Location.from_url(tempfile.mkdtemp(prefix=f"distfactor-{kind}-", dir=parent.path))
    return replace(directory, lease=DirectoryLease(directory, resumable=False, parent=parent))


def _claim_or_remove_orphans(work_directory: Location, token: str | None) -> Location | None:
    """Claim and return an orphaned directory with `token` in `work_directory`, if any, and remove stale directories.

    A directory is stale if its heartbeat is older than `OWNER_EXPIRY_SECONDS` and its owner is not known to be alive,
    or if it has no token and its owner has exited.
    """
    adopted_directory = None
    for directory in work_directory.list_children():
        if not (match := _DIRECTORY_NAME_PATTERN.fullmatch(directory.name)):
            continue
        try:
            owner = (directory / OWNER_FILENAME).read_json()
        except OSError, ValueError:
            continue
        is_alive = is_owner_alive(owner)
        if is_alive:
            continue
        has_exited = is_alive is False
        heartbeat_age_seconds = time.time() - owner["time"]
        is_orphaned = has_exited or heartbeat_age_seconds >= _HEARTBEAT_TIMEOUT_SECONDS
        if match["token"] == token and adopted_directory is None and is_orphaned:
            adopted_directory = directory if _claim_directory(directory, owner) else None
        elif heartbeat_age_seconds > OWNER_EXPIRY_SECONDS or (has_exited and match["token"] == "scratch"):
            directory.remove()
    return adopted_directory


def _claim_directory(directory: Location, owner: dict[str, Any]) -> bool:
    """Try to claim `directory` from its dead `owner`, and return whether the claim succeeded.

    The claim file is created exclusively, so only one of several concurrent claims succeeds.
    """
    try:
        with directory.fs.open((directory / f".after-{compute_fingerprint(owner)}").path, "xb") as stream:
            stream.write(b"\n")
        return bool((directory / OWNER_FILENAME).read_json() == owner)
    except OSError:
        return False
