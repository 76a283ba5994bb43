"""The cluster and the work directory of a command or a job."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..engine import connect_client, has_configured_scheduler, local_cluster
from ..errors import DistfactorError, InputError
from ..runtime.config import configure, get_setting, parse_byte_count
from ..runtime.progress import log
from ..storage.location import Location
from ..storage.temporary_directory import list_leases, release_resumable_directories, remove_temporary_directories


@contextmanager
def open_execution_context(
    values: dict[str, Any], output_directory: Location | None = None, *, replaces_output: bool = False
) -> Iterator[None]:
    """Set up the cluster and the work directory that the execution options in `values` select, and clean up on exit.

    If `replaces_output` is true, the command replaces all of `output_directory`, so the work directory must be
    outside `output_directory`.
    """
    scheduler_address = values["scheduler"]
    worker_count = values["workers"]
    memory_limit = values["memory_limit"]
    if scheduler_address and (worker_count or memory_limit):
        raise InputError(
            "--workers and --memory-limit configure a new local cluster, so they cannot be combined with --scheduler."
        )
    work_directory = values["work_dir"] or get_setting("work-dir")
    default_directory = None
    if work_directory:
        _check_work_directory(Location.from_url(work_directory), output_directory if replaces_output else None)
    elif output_directory is not None:
        uses_cluster = bool(scheduler_address) or has_configured_scheduler()
        default_directory = _choose_default_work_directory(output_directory, uses_cluster)
    work_directory = work_directory or default_directory

    caller_leases = list_leases()  # the graphs and results of a calling program outlive this context
    with ExitStack() as stack:
        stack.enter_context(configure(work_dir=work_directory))
        if default_directory and default_directory.is_local:
            stack.callback(_remove_empty_directories, [default_directory, *_list_missing_parents(default_directory)])
        stack.callback(remove_temporary_directories, caller_leases)
        if worker_count:
            log.info("Dashboard: %s", stack.enter_context(local_cluster(worker_count, memory_limit)).dashboard_link)
        elif scheduler_address:
            stack.enter_context(connect_client(scheduler_address))
        elif memory_limit:
            stack.enter_context(configure(memory_limit=parse_byte_count(memory_limit)))
        try:
            yield
        except (KeyboardInterrupt, DistfactorError) as error:
            if getattr(error, "can_resume", True) and release_resumable_directories(caller_leases):
                error.add_note(f"The same command resumes from {Location.from_url(work_directory)}.")  # type: ignore[arg-type]
            raise


def _check_work_directory(work_directory: Location, replaced_directory: Location | None) -> None:
    """Raise an error unless `work_directory` is writable and outside `replaced_directory`."""
    work_directory.check_writable()
    if replaced_directory and replaced_directory.contains(work_directory):
        raise InputError(
            f"The work directory {work_directory} is inside the output directory {replaced_directory}. "
            "Pass a --work-dir outside it."
        )


def _choose_default_work_directory(output_directory: Location, uses_cluster: bool) -> Location | None:
    """Return a hidden sibling of `output_directory`, or None to use the system's temporary directory.

    Workers that can write the output can also write to its sibling, and a rerun finds its checkpoints there.
    """
    sibling_directory = output_directory.parent / f".{output_directory.name}.work"
    if not output_directory.is_local:
        return sibling_directory if uses_cluster and output_directory.parent.path else None
    existing_ancestor = [sibling_directory, *_list_missing_parents(sibling_directory)][-1].parent
    is_usable = os.access(existing_ancestor.path, os.W_OK) and not os.path.ismount(output_directory.path)
    return sibling_directory if is_usable else None


def _list_missing_parents(location: Location) -> list[Location]:
    """Return the ancestors of `location` that do not exist, innermost first."""
    return [] if location.parent.exists() else [location.parent, *_list_missing_parents(location.parent)]


def _remove_empty_directories(directories: list[Location]) -> None:
    """Remove `directories` in order, and stop at the first that is missing or not empty."""
    with suppress(OSError):
        for directory in directories:
            directory.fs.rmdir(directory.path)
