"""The identity of a process that owns a directory or a lock, and whether that process is still alive."""

import os
import socket
import time
from typing import Any

import psutil

OWNER_EXPIRY_SECONDS = 7 * 86400.0  # the heartbeat age at which an owner's directory is removed


def get_process_identity() -> dict[str, Any]:
    """Return an owner record: this process's host, id and start time, and the current time as its heartbeat."""
    return {
        "host": _get_pid_namespace(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "time": time.time(),
    }


def is_owner_dead(owner: dict[str, Any]) -> bool:
    """Return whether the process of the `owner` record has exited, or is on another host and the record has expired."""
    is_alive = is_owner_alive(owner)
    return time.time() - owner["time"] > OWNER_EXPIRY_SECONDS if is_alive is None else not is_alive


def is_owner_alive(owner: dict[str, Any]) -> bool | None:
    """Return whether the process of the `owner` record is running, or None if it is in another PID namespace."""
    if owner["host"] != _get_pid_namespace():
        return None
    try:
        process = psutil.Process(owner["pid"])
        return abs(process.create_time() - owner["started"]) < 5 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _get_pid_namespace() -> str:
    """Return an identifier of this PID namespace: the host name and the start time of the process with the lowest id.

    Containers may share a host name, but each has its own process with the lowest id.
    """
    return f"{socket.gethostname()}/{psutil.Process(min(psutil.pids())).create_time():.0f}"
