"""Each process's copy of a state that an append-only log defines, so that a step transfers only the log's new entries.

A process that has no copy, such as a restarted worker, builds the initial state and replays the log. A copy is dropped
on release, or after `_IDLE_TIMEOUT_SECONDS` without use, in case the client has died.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

_IDLE_TIMEOUT_SECONDS = 60.0


class LoggedState[State](Protocol):
    """The definition of a state: how to build it, and the updates to apply to it."""

    @property
    def token(self) -> str: ...

    @property
    def log(self) -> Sequence[Any]: ...

    def build_state(self) -> State: ...

    def apply_update(self, state: State, update: Any) -> None: ...


@dataclass
class _Replica:
    """One process's copy of a state."""

    state: Any = None
    version: int = 0  # the number of applied updates
    last_use_time: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)


_replicas: dict[str, _Replica] = {}
_registry_lock = threading.Lock()
_is_expiry_running = False


def synchronize_replica[State](definition: LoggedState[State]) -> State:
    """Return this process's copy of the state after all of `definition.log`. Callers must not modify it."""
    global _is_expiry_running
    with _registry_lock:
        replica = _replicas.setdefault(definition.token, _Replica())
        replica.last_use_time = time.monotonic()
        if not _is_expiry_running:
            _is_expiry_running = True
            threading.Thread(target=_expire_replicas, name="distfactor-replicas", daemon=True).start()
    with replica.lock:
        state, version = replica.state, replica.version
        replica.state = None  # an exception would leave the state partly updated
        if state is None or version > len(definition.log):
            state, version = definition.build_state(), 0
        for update in definition.log[version:]:
            definition.apply_update(state, update)
        replica.state, replica.version = state, len(definition.log)
        replica.last_use_time = time.monotonic()
        return state


def release_replica(token: str, _: Any = None) -> None:
    """Drop this process's copy of the state `token`, if it has one."""
    with _registry_lock:
        _replicas.pop(token, None)


def _expire_replicas() -> None:
    """Periodically drop the copies that have been idle for `_IDLE_TIMEOUT_SECONDS`, until none remains."""
    global _is_expiry_running
    while True:
        time.sleep(_IDLE_TIMEOUT_SECONDS / 4)
        with _registry_lock:
            expiry_time = time.monotonic() - _IDLE_TIMEOUT_SECONDS
            for token in list(_replicas):
                if _replicas[token].last_use_time < expiry_time and not _replicas[token].lock.locked():
                    del _replicas[token]
            if not _replicas:
                _is_expiry_running = False
                return
