"""Checkpoints of iterative solvers. They bound recomputation after a worker loss, and let a killed run resume."""

import dataclasses
import time
import uuid
from types import TracebackType
from typing import Any, Self

import numpy as np

from .._typing import Array
from ..errors import DamagedFileError, DistfactorError
from ..runtime.config import get_setting
from ..runtime.progress import log
from ..storage.fingerprint import compute_fingerprint
from ..storage.location import Location
from ..storage.section_file import SectionFile, write_sections
from ..storage.temporary_directory import is_resumable
from .execution.plan import collect_lineage
from .saved import StoredMatrix, save
from .session import Session
from .tall import Tall, compute

_FORMAT_VERSION = 2
_STATE_FILENAME = "state.json"
_MIN_COMPUTE_TO_SAVE_TIME_RATIO = 32  # limits saving to about 3 % of the run time
_MAX_UNSAVED_ITERATIONS = 100  # iterations between checkpoints on a cluster; bounds the client's lineage


class Checkpoints[State]:
    """Saves and restores a solver's state: a dataclass of tall matrices, NumPy arrays, JSON values and lists of those.

        with Checkpoints(session, State, graph.facts.fingerprint, options) as checkpoints:
            state = checkpoints.resume() or create_initial_state()
            while not is_converged(state):
                state = advance_state(state)
                checkpoints.offer(state)

    `checkpoint_key` and `options` must cover everything that the state depends on. A checkpoint is resumed only if
    both equal those of the run that saved it, and never if `checkpoint_key` is None. The state must include every tall
    matrix that later iterations use.
    """

    def __init__(self, session: Session, state_type: type[State], checkpoint_key: Any = None, *options: Any) -> None:
        self._session = session
        self._state_type = state_type
        self._token = compute_fingerprint(_FORMAT_VERSION, state_type.__qualname__, checkpoint_key, options)
        self._is_resumable = checkpoint_key is not None and is_resumable() and not session.executor.is_inside_task
        self._is_enabled = self._is_resumable or not session.is_in_process  # an in-process run cannot lose a worker
        self._directory: Location | None = None
        self._last_save_time = time.monotonic()
        self._last_save_seconds = 0.0
        self._unsaved_iteration_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        # After a success, the directory is removed when the last expression that reads from it is garbage-collected.
        if self._directory is None or error is None:
            return
        is_permanent = isinstance(error, DistfactorError) and not error.can_resume
        if self._directory.lease.resumable and not is_permanent and (self._directory / _STATE_FILENAME).exists():
            self._directory.lease.release_for_resume()
        else:
            self._directory.lease.remove()

    def resume(self) -> State | None:
        """Return the state that an interrupted run saved, or None if there is no intact checkpoint."""
        if not self._is_resumable:
            return None
        directory = self._ensure_directory()
        try:
            manifest = (directory / _STATE_FILENAME).read_json()
            if compute_fingerprint(manifest["state"], self._token) != manifest["checksum"]:
                raise DamagedFileError(f"{directory / _STATE_FILENAME} fails its checksum.")
            step_directory = directory / manifest["name"]
            matrices = [
                StoredMatrix.from_json(step_directory, entry).open(self._session) for entry in manifest["talls"]
            ]
            with SectionFile(step_directory / "arrays") as arrays:
                fields = {name: _decode_value(value, matrices, arrays) for name, value in manifest["state"].items()}
            if matrices:  # read every block now, to verify the checksums
                compute(*(matrix.defer_reduce(len) for matrix in matrices))
        except FileNotFoundError:
            return None
        except DamagedFileError, ValueError, KeyError:
            log.warning("The checkpoint in %s is damaged, so the solver restarts from its initial state.", directory)
            return None
        log.info("Resuming %s from its checkpoint.", self._session.name)
        return self._state_type(**fields)

    def offer(self, state: State) -> None:
        """Write a checkpoint of `state` if the checkpoint interval has elapsed. Call this once per iteration."""
        if not self._is_enabled:
            return
        self._unsaved_iteration_count += 1
        if self._is_save_due():
            start_time = time.monotonic()
            self._save_state(state)
            self._last_save_time = time.monotonic()
            self._last_save_seconds = self._last_save_time - start_time
            self._unsaved_iteration_count = 0
            self._session.rebalance_if_workers_changed()

    def _is_save_due(self) -> bool:
        """Return whether the checkpoint interval has elapsed or, on a cluster, the iteration limit is reached."""
        interval_seconds = float(get_setting("checkpoint-seconds"))
        if interval_seconds == 0:
            return True
        if self._unsaved_iteration_count >= _MAX_UNSAVED_ITERATIONS and not self._session.is_in_process:
            return True
        elapsed_seconds = time.monotonic() - self._last_save_time
        return elapsed_seconds >= max(interval_seconds, _MIN_COMPUTE_TO_SAVE_TIME_RATIO * self._last_save_seconds)

    def _ensure_directory(self) -> Location:
        """Return the checkpoint directory, creating it on first use."""
        if self._directory is None:
            token = self._token if self._is_resumable else None
            self._directory = self._session.executor.create_temporary_directory("checkpoint", token)
        return self._directory

    def _save_state(self, state: Any) -> None:
        """Write `state` to a new step directory, and commit it by replacing the state file."""
        directory = self._ensure_directory()
        matrices: list[Tall] = []
        arrays: dict[str, Array] = {}
        fields = {
            field.name: _encode_value(getattr(state, field.name), matrices, arrays)
            for field in dataclasses.fields(state)
        }
        step_directory = (directory / f"step-{uuid.uuid4().hex[:12]}").make_directory()
        stored_matrices = save(matrices, step_directory) if matrices else []
        write_sections(step_directory / "arrays", arrays)
        manifest = {
            "name": step_directory.name,
            "state": fields,
            "talls": [stored.to_json() for stored in stored_matrices],
            "checksum": compute_fingerprint(fields, self._token),
        }
        (directory / _STATE_FILENAME).write_json(manifest)
        self._remove_unreferenced_steps(directory, step_directory)

    def _remove_unreferenced_steps(self, directory: Location, current_step_directory: Location) -> None:
        """Remove the earlier step directories, except those in the lineage of a live matrix outside the state."""
        expressions, _ = collect_lineage(self._session.list_live_expressions(), ())
        # The operation of a saved matrix is the bound method `StoredMatrix.read`.
        sources = (getattr(expression.operation.function, "__self__", None) for expression in expressions)
        referenced_directories = {source.path_prefix.parent for source in sources if isinstance(source, StoredMatrix)}
        referenced_directories.add(current_step_directory)
        for child in directory.list_children():
            if child.name.startswith("step-") and child not in referenced_directories:
                child.remove()


def _encode_value(value: Any, matrices: list[Tall], arrays: dict[str, Array]) -> Any:
    """Convert `value` to JSON. A tall matrix or array is added to `matrices` or `arrays`, and encoded by its key."""
    if isinstance(value, Tall):
        matrices.append(value)
        return {"tall": len(matrices) - 1}
    if isinstance(value, np.ndarray):
        name = str(len(arrays))
        arrays[name] = value.ravel()
        return {"array": name, "shape": list(value.shape)}
    if isinstance(value, list):
        return [_encode_value(item, matrices, arrays) for item in value]
    if isinstance(value, float):
        return {"float": value.hex()}  # JSON cannot represent infinity
    return {"value": value.item() if isinstance(value, np.generic) else value}


def _decode_value(value: Any, matrices: list[Tall], arrays: SectionFile) -> Any:
    """Convert the JSON `value` to a state field, resolving references to `matrices` and `arrays`."""
    if isinstance(value, list):
        return [_decode_value(item, matrices, arrays) for item in value]
    if "tall" in value:
        return matrices[value["tall"]]
    if "array" in value:
        return arrays.read(value["array"]).reshape(value["shape"])
    return float.fromhex(value["float"]) if "float" in value else value["value"]
