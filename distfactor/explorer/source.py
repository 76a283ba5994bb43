"""What an explorer shows: one result, or the steps of a job's runs, with the graph and the features."""

import functools
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from ..engine import TaskExecutor
from ..errors import InputError
from ..graph.graph import Graph
from ..graph.read_graph import DeferredGraph, as_graph, read_graph
from ..pipeline.publishing.history import RunHistory
from ..results.indexes.store import IndexStore
from ..results.load import load
from ..results.published_run import RUNS_DIRECTORY, Run
from ..results.result import Result
from ..storage.fingerprint import compute_fingerprint
from ..storage.location import Location, PathLike
from .tasks import TaskQueue
from .views import ResultView, ViewContext, create_view

_MIN_CACHED_NODE_COUNT = 200_000  # the indexes of a smaller result are temporary, since they are built in a second
_CACHE_EXPIRY_SECONDS = 14 * 24 * 3600
_RUN_LIST_SECONDS = 10  # the age at which the list of runs is read again


class Source:
    """The arguments of `explore`, opened. Its methods are thread-safe."""

    def __init__(self, subject: Any, graph: Any, features: Any, index_dir: PathLike | None) -> None:
        is_saved = not isinstance(subject, Result | Run)
        location = Location.from_url(subject) if is_saved else None
        subject = load(location) if location else subject
        self._result: Any = subject if isinstance(subject, Result) else None
        self._default_run = subject if isinstance(subject, Run) else None
        self.title = location.name if location else subject.method if self._result else ""
        self._job_directory = None
        if run := self._default_run:
            self.title = run.manifest["job"] or self.title or run.name
            if run.folder.parent.name == RUNS_DIRECTORY:
                self._job_directory = run.folder.parent.parent
        fitted_graph = (run.manifest if run else subject.summary).get("graph", {})
        node_count = max(fitted_graph.get("shape", [0]))
        self._index_directory = _choose_index_directory(index_dir, node_count, is_saved or bool(run))
        if (input_directory := self._job_directory or location) and input_directory.contains(self._index_directory):
            raise InputError(f"The index directory is inside {input_directory}. Pass an index_dir outside it.")
        self.context = ViewContext(
            graph=None if graph is None else _open_graph(graph, fitted_graph.get("kind")),
            features=None if features is None else as_graph(features, default_kind="bipartite"),
            index_tasks=TaskQueue(capacity=512),
            solver_tasks=TaskQueue(capacity=16),
        )
        history_directory = self._index_directory / compute_fingerprint(repr(self._job_directory))
        self.history_indexes = IndexStore(0, _mark_used(history_directory))
        self._lock = threading.Lock()
        # The views of two runs are kept, since a tree is held in memory.
        self._get_step_views: Any = functools.lru_cache(2)(lambda run_name: {})
        self._read_runs = functools.lru_cache(1)(lambda period: self._list_runs())

    @property
    def runs(self) -> dict[str, Run]:
        """The published runs by name, oldest first. It is empty for a single result."""
        return self._read_runs(time.monotonic() // _RUN_LIST_SECONDS)

    def get_run(self, name: str | None) -> Run | None:
        """Return the run `name`, by default the one that was opened, or None for a single result."""
        if self._default_run is None or name in (None, self._default_run.name):
            return self._default_run
        if name not in self.runs:
            raise InputError(f"The job has no run {name!r}. It may have been removed by the job's retention.")
        return self.runs[name]

    def get_view(self, run: Run | None, step: str | None) -> ResultView:
        """Return the view of `step` of `run`. The first call loads the result."""
        with self._lock:
            views = self._get_step_views(run and run.name)
            if step not in views:
                result = (run[str(step)] if run else self._result).keep_indexes(self._index_directory)
                _mark_used(result.indexes.directory)
                views[step] = create_view(result, self.context)
            return views[step]

    def close(self) -> None:
        """Stop the task queues, and release the views."""
        self.context.index_tasks.close()
        self.context.solver_tasks.close()
        self._get_step_views.cache_clear()

    def _list_runs(self) -> dict[str, Run]:
        runs = [*RunHistory.from_directory(self._job_directory).iter_runs()][::-1] if self._job_directory else []
        if self._default_run and self._default_run.name not in [run.name for run in runs]:
            runs.append(self._default_run)
        return {run.name: run for run in runs}


def _open_graph(edges: Any, fitted_kind: str | None) -> Graph:
    """Return the graph of `edges`. An edge list is read as `fitted_kind`, unless its options have another kind."""
    if not isinstance(edges, Graph):
        deferred = edges if isinstance(edges, DeferredGraph) else DeferredGraph(edges, {})
        edges = read_graph(deferred.edges, **{"kind": fitted_kind, **deferred.options})
    if fitted_kind and (edges.kind == "bipartite") != (fitted_kind == "bipartite"):
        raise InputError(f"The graph is {edges.kind}, and the result is of a {fitted_kind} graph. Pass that graph.")
    return edges


def _choose_index_directory(index_dir: PathLike | None, node_count: int, is_saved: bool) -> Location:
    """Return `index_dir`; or the cache for a large saved result, without a cluster; or a temporary directory."""
    if index_dir is not None:
        return Location.from_url(index_dir)
    executor = TaskExecutor()
    if node_count < _MIN_CACHED_NODE_COUNT or not is_saved or executor.cluster:
        return executor.create_temporary_directory("explorer")
    cache_directory = platformdirs.user_cache_path("distfactor") / "indexes"
    cache_directory.parent.mkdir(parents=True, exist_ok=True)
    cache_directory.mkdir(0o700, exist_ok=True)  # the indexes have the ids and names
    _remove_expired_indexes(cache_directory)
    return Location.from_url(cache_directory)


def _mark_used(directory: Location) -> Location:
    """Set the modification time of a local `directory` to now, if it exists, and return `directory`."""
    with suppress(OSError):
        if directory.is_local:
            os.utime(directory.path)
    return directory


def _remove_expired_indexes(cache_directory: Path) -> None:
    """Remove the indexes of each result that has not been opened for `_CACHE_EXPIRY_SECONDS`."""
    for directory in cache_directory.iterdir():
        with suppress(OSError):
            if time.time() - directory.stat().st_mtime > _CACHE_EXPIRY_SECONDS:
                # After the rename, an interrupted removal cannot leave a manifest without its files.
                shutil.rmtree(directory.rename(directory.with_suffix(".expired")))
