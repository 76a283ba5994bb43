"""A lock with a lease, for any file system with consistent listings. The lock needs no conditional write.

A contender creates its own lock file and then lists the directory. It holds the lock if the listing has no other
lock file, and otherwise removes its file and backs off. Of two contenders, at least one lists the other's file.
"""

import random
import re
import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from ..errors import ResourceError, StoreError
from ..runtime.progress import Progress
from .fingerprint import compute_fingerprint
from .location import Location
from .process_identity import get_process_identity, is_owner_dead

OWNER_PATTERN = r"[0-9a-f]{8}-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-(?P<started>\d+)-(?P<time>\d+)"
_LEASE_SECONDS = 120.0  # the time without renewal after which a contender removes a lock file
_RENEWAL_SECONDS = 10.0  # the interval between lease renewals
_MAX_BACKOFF_SECONDS = 2.0


def generate_owner_id() -> str:
    """Return a unique file name suffix that identifies this process.

    The identity is in the name because a file's name, unlike its content, appears atomically.
    """
    owner = get_process_identity()
    host_hash = compute_fingerprint(owner["host"])[:8]
    return f"{uuid.uuid4().hex[:8]}-{host_hash}-{owner['pid']}-{owner['started']:.0f}-{owner['time']:.0f}"


def has_owner_exited(file_name: str) -> bool:
    """Return whether the owner identified in `file_name` has exited, or True if `file_name` has no owner id."""
    if not (match := re.search(OWNER_PATTERN, file_name)):
        return True
    host = get_process_identity()["host"]
    owner = {field: int(match[field]) for field in ("pid", "started", "time")}
    return is_owner_dead({**owner, "host": host if compute_fingerprint(host)[:8] == match["host"] else None})


class OutputLock:
    """A context manager that excludes other locks with the same `directory` and `prefix`.

    `directory` must exist, or be in an object store.
    """

    def __init__(self, directory: Location, prefix: str) -> None:
        self._directory = directory
        self._prefix = prefix
        self._file = directory / f"{prefix}{generate_owner_id()}"
        self._released = threading.Event()
        self._renewal_time = 0.0

    def __enter__(self) -> Self:
        try:
            self._acquire_lock()
        except BaseException:
            self._remove_lock_file()
            raise
        self._heartbeat_thread = threading.Thread(target=self._renew_lease_until_released, daemon=True)
        self._heartbeat_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        self._remove_lock_file()

    def check_not_expired(self) -> None:
        """Raise `ResourceError` if the lease has expired.

        Call this before each write: a process that was suspended for longer than its lease may have lost the lock.
        """
        if self._is_lease_expired():
            raise ResourceError(f"The lock in {self._directory} expired while the output was being saved. Run again.")

    def _is_lease_expired(self) -> bool:
        """Return whether more than 75 % of `_LEASE_SECONDS` has elapsed since the last renewal."""
        # The holder's timeout is shorter than the contenders', which leaves time for requests in flight.
        return time.time() - self._renewal_time > _LEASE_SECONDS * 0.75

    def _acquire_lock(self) -> None:
        """Block until this lock's file is the only lock file, with randomized exponential backoff."""
        observations: dict[str, tuple[bytes, float]] = {}
        backoff_seconds = 0.02
        progress = Progress("save", 5.0)
        while True:
            self._write_lock_file()
            other_lock_files = [
                file
                for file in self._directory.list_children()
                if re.fullmatch(re.escape(self._prefix) + OWNER_PATTERN, file.name) and file.name != self._file.name
            ]
            if not other_lock_files:
                return
            self._remove_lock_file()
            for file in other_lock_files:
                _remove_stale_lock_file(file, observations)
            progress.update("waiting for another save to the same path")
            time.sleep(random.uniform(0, backoff_seconds))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _write_lock_file(self) -> None:
        """Write new random content to the lock file, which starts or renews the lease."""
        start_time = time.time()
        self._file.fs.pipe_file(self._file.path, uuid.uuid4().hex.encode())
        self._renewal_time = start_time

    def _renew_lease_until_released(self) -> None:
        """Renew the lease every `_RENEWAL_SECONDS` until the lock is released or has expired."""
        while not self._released.wait(_RENEWAL_SECONDS) and not self._is_lease_expired():
            previous_renewal_time = self._renewal_time
            with suppress(OSError, StoreError):
                self._write_lock_file()
            if time.time() - previous_renewal_time > _LEASE_SECONDS * 0.75:  # the write was too late to renew the lease
                self._renewal_time = 0.0

    def _remove_lock_file(self) -> None:
        """Remove this lock's file, ignoring file system errors."""
        with suppress(OSError, StoreError):  # if the removal fails, the lease expires
            self._file.fs.rm_file(self._file.path)


def _remove_stale_lock_file(lock_file: Location, observations: dict[str, tuple[bytes, float]]) -> None:
    """Remove `lock_file` if its owner has exited, or its content has not changed for `_LEASE_SECONDS`.

    `observations` maps each file name to its last content and the time, on this host's clock, when that was first read.
    """
    with suppress(FileNotFoundError):
        content = lock_file.fs.cat_file(lock_file.path)
        if lock_file.name not in observations or observations[lock_file.name][0] != content:
            observations[lock_file.name] = (content, time.monotonic())
        _, last_change_time = observations[lock_file.name]
        if has_owner_exited(lock_file.name) or time.monotonic() - last_change_time > _LEASE_SECONDS:
            lock_file.fs.rm_file(lock_file.path)
