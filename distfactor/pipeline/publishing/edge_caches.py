"""Selection and retention of a job's edge caches. Each is named after the run that wrote it, and never changes."""

import time
from contextlib import suppress

from ...graph.incremental.edge_cache import CACHE_FORMAT
from ...io.files.file_listing import get_modified_time
from ...results.published_run import RUN_NAME_PATTERN
from ...storage.location import Location
from ...storage.process_identity import is_owner_alive
from .history import RunHistory, get_run_date

_MAX_REMOTE_RUN_SECONDS = 86400  # the age up to which a run on another host is assumed to be writing its cache


def prune_edge_caches(cache_directory: Location, output_directory: Location) -> Location | None:
    """Remove the caches in `cache_directory`, except those of runs in progress and the newest, which is returned.

    No cache is kept for a date before that of the latest run, so ids that have left the window do not remain.
    """
    # A run writes its pending marker before its cache, so the caches are listed first.
    caches = [child for child in cache_directory.list_children() if RUN_NAME_PATTERN.fullmatch(child.name)]
    if not caches:
        return None
    history = RunHistory.from_directory(output_directory)
    latest_run = history.find_latest_run()
    recency_keys = {}
    for cache in caches:
        if latest_run is None or get_run_date(cache.name) >= latest_run.date:
            with suppress(FileNotFoundError):
                write_time = get_modified_time(cache.fs.info((cache / CACHE_FORMAT.manifest_name).path)) or 0
                recency_keys[cache] = (get_run_date(cache.name), write_time, cache.name == history.pointer.run_name)
    newest_cache = max(recency_keys, key=recency_keys.__getitem__, default=None)
    for cache in caches:
        if cache != newest_cache and not _is_in_progress(history, cache.name):
            (cache / CACHE_FORMAT.manifest_name).remove()
            cache.remove()
    return newest_cache


def _is_in_progress(history: RunHistory, run_name: str) -> bool:
    """Return whether the process of the pending run `run_name` may still be writing."""
    if run_name not in history.pending_markers:
        return False
    owner = history.pending_markers[run_name]["owner"]
    is_alive = is_owner_alive(owner)
    return time.time() - owner["time"] < _MAX_REMOTE_RUN_SECONDS if is_alive is None else is_alive
