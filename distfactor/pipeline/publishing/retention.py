"""Removes published runs beyond the retention count, and the incomplete runs of processes that have exited."""

from collections.abc import Collection

from ...runtime.progress import log
from ...storage.location import Location
from ...storage.process_identity import is_owner_dead
from .history import RunHistory
from .pending_runs import delete_published_run, discard_run, remove_pending_marker


def remove_abandoned_runs(history: RunHistory, reusable_keys: Collection[str] = ()) -> None:
    """Discard each pending run whose process has exited, unless one of its step keys is in `reusable_keys`."""
    for run_name, marker in history.pending_markers.items():
        if is_owner_dead(marker["owner"]) and not any(key in reusable_keys for key in marker["steps"].values()):
            discard_run(history.directory, run_name)


def apply_retention(output_directory: Location, retained_run_count: int | None) -> None:
    """Remove abandoned runs, and all published runs except the newest `retained_run_count`. None retains them all.

    The pointer's run, and the previous run of any run in progress, are never removed.
    """
    history = RunHistory.from_directory(output_directory)
    remove_abandoned_runs(history)
    if history.pointer.run_name:
        remove_pending_marker(output_directory, history.pointer.run_name)
    if not retained_run_count:
        return
    live_markers = [marker for marker in history.pending_markers.values() if not is_owner_dead(marker["owner"])]
    protected_names = {history.pointer.run_name, *(marker.get("previous") for marker in live_markers)}
    for run in list(history.iter_runs())[retained_run_count:]:
        if run.name not in protected_names:
            delete_published_run(output_directory, run)
            log.info("Removed run %s.", run.name)
