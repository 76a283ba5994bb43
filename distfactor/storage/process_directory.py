"""This process's private directory in the system's temporary directory, and its cleanup after a crash.

The directory is removed when its last reference is dropped, or at exit. If the process is killed, a cleanup process
removes it, as `multiprocessing`'s resource tracker does for shared memory. A SIGTERM handler is unsuitable: Python runs
handlers only between bytecodes, so a process that is blocked in native code would not terminate.

If the cleanup process is killed too, as when a container is killed, the next run removes the directory. A file lock
shows whether its owner is alive: unlike a process id, it is valid across containers.
"""

import functools
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import locket

_DIRECTORY_PREFIX = "distfactor-process-"
_LOCK_FILENAME = "owner.lock"
_HOST_FILENAME = "owner.host"
# The age at which another host's directory may be removed. A network file system's locks may be local to each host.
_FOREIGN_HOST_EXPIRY_SECONDS = 7 * 86400.0
# A shell script that waits in the background for EOF on stdin, and then removes the paths with the prefix $1.
# It ignores SIGTERM, which service managers send to every process of a job.
_CLEANUP_SCRIPT = """trap '' HUP INT TERM; exec 3<&0; (read -r line <&3; rm -rf -- "$1"*) &"""

_directories: weakref.WeakValueDictionary[str, ProcessDirectory] = weakref.WeakValueDictionary()


class ProcessDirectory:
    """A directory in `root` that only this user can read, and that is removed when this object is garbage-collected."""

    def __init__(self, root: str, prefix: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
        # The finalizer keeps the lock alive, and the lock's file closes with it.
        lock = locket.lock_file(str(self.path / _LOCK_FILENAME))
        weakref.finalize(self, _remove_process_directory, self.path, os.getpid(), lock)
        with suppress(OSError):  # without a lock there is no host file, so no other process removes the directory
            lock.acquire()
            (self.path / _HOST_FILENAME).write_text("\n".join(_get_host_identifiers()))


def get_process_directory() -> ProcessDirectory:
    """Return this process's private directory, creating it if it does not exist."""
    root = tempfile.gettempdir()
    prefix = _set_up_cleanup(root, os.getpid())
    directory = _directories.get(prefix)
    if directory is None or not directory.path.exists():
        directory = _directories[prefix] = ProcessDirectory(root, prefix)
    return directory


@functools.cache
def _set_up_cleanup(root: str, pid: int) -> str:
    """Remove orphaned directories in `root`, start the cleanup process, and return a new directory name prefix.

    Directories in `root` with that prefix are removed when process `pid` exits.
    """
    _remove_orphaned_directories(root)
    prefix = f"{_DIRECTORY_PREFIX}{pid}-{uuid.uuid4().hex[:12]}-"
    read_descriptor, _ = os.pipe()  # the write end stays open for the life of this process
    with suppress(OSError):  # without a shell, the next run cleans up
        subprocess.run(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, "distfactor-cleanup", Path(root, prefix).absolute()],
            stdin=read_descriptor,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
    os.close(read_descriptor)
    return prefix


def _remove_process_directory(path: Path, owner_pid: int, lock: Any) -> None:
    """Release `lock` and remove the directory `path`, if the current process id is `owner_pid`."""
    if os.getpid() != owner_pid:  # a forked child must not remove its parent's directory
        return
    is_empty = _remove_subdirectories(path)
    with suppress(locket.LockError):
        lock.release()
    if is_empty:
        shutil.rmtree(path, ignore_errors=True)


def _remove_subdirectories(path: Path) -> bool:
    """Remove the subdirectories of `path`, and return whether all of them were removed.

    While any exists, the host file must remain, so that a later process can finish the cleanup.
    """
    for subdirectory in list(path.glob("*/")):
        shutil.rmtree(subdirectory, ignore_errors=True)
    return not any(path.glob("*/"))


def _remove_orphaned_directories(root: str) -> None:
    """Remove this user's process directories in `root` whose owners have exited."""
    for path in Path(root).glob(f"{_DIRECTORY_PREFIX}*"):
        with suppress(OSError, ValueError, locket.LockError):
            if path.is_symlink() or (hasattr(os, "geteuid") and path.stat().st_uid != os.geteuid()):
                continue
            host_file = path / _HOST_FILENAME
            is_same_host = not set(host_file.read_text().split("\n")).isdisjoint(_get_host_identifiers())
            if is_same_host or time.time() - host_file.stat().st_mtime > _FOREIGN_HOST_EXPIRY_SECONDS:
                with locket.lock_file(str(path / _LOCK_FILENAME), timeout=0):
                    is_empty = _remove_subdirectories(path)
                if is_empty:
                    shutil.rmtree(path)


@functools.cache
def _get_host_identifiers() -> list[str]:
    """Return the host name, which survives a reboot, and the boot id, which all containers of a host share."""
    identifiers = [socket.gethostname()]
    with suppress(OSError):
        identifiers.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return identifiers
