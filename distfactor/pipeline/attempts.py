"""One attempt at a job file, from Python or from `distfactor run`: its overrides, its cluster and its metrics."""

import datetime
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ..errors import DistfactorError, ResourceError
from ..options import parse_date, validate_options
from ..results.published_run import Run
from ..runtime.progress import log
from ..storage.filesystems.store_errors import redact_urls
from ..storage.location import Location, PathLike
from . import run_job as publication
from .execution_context import open_execution_context
from .exit_codes import get_exit_code
from .job_file.dates import get_utc_date
from .job_file.job import Job, read_job
from .job_file.step_methods import METHOD_FUNCTIONS, resolve_method
from .job_settings import ClusterSettings
from .metrics import write_metrics
from .publishing.history import RunHistory


@validate_options
def run_job(
    path: PathLike,
    *,
    date: datetime.date | str | None = None,
    output: PathLike | None = None,
    force: bool = False,
    fresh: bool = False,
    ignore_gates: bool = False,
    metrics: PathLike | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    memory_limit: str | None = None,
    work_dir: PathLike | None = None,
) -> Run:
    """Run a job file, as `distfactor run` does, and return the published run.

    If nothing has changed, the existing run is returned. A failure raises the `DistfactorError` of its exit code.

    Args:
        path: The job file.
        date: The value of `{date}`: a date, a datetime's own date, or text such as 2027-01-03. By default today in UTC.
        output: Overrides the job's output path.
        force: Compute every step, even if nothing has changed.
        fresh: Like `force`, with no edge cache, warm start or alignment. Communities get new ids.
        ignore_gates: Publish even if a gate fails.
        metrics: Overrides the file to which Prometheus metrics are written after every attempt.
        scheduler: Run on the Dask cluster at this address.
        workers: Run on this many new local worker processes.
        memory_limit: The memory limit of each new worker, or of this process without `workers`, such as 4GB.
        work_dir: The directory for tiles and checkpoints.
    """
    options = {name: value for name, value in locals().items() if name not in ("path", "date")}
    try:
        return attempt_job(path, date, options).run
    except (OSError, MemoryError) as error:
        raise ResourceError(redact_urls(str(error)) or "Out of memory. Set memory_limit.") from error


def load_job(path: PathLike, date: datetime.date | str | None, options: dict[str, Any]) -> Job:
    """Read the job file at `path` for `date`, with its output and cluster overridden by the `options` of `run_job`."""
    job = read_job(path, get_utc_date() if date is None else parse_date("date", date), METHOD_FUNCTIONS, resolve_method)
    settings = job.cluster.to_json()
    if options["scheduler"]:
        settings |= {"workers": None, "memory_limit": None}
    elif options["workers"]:
        settings["scheduler"] = None
    settings |= {key: options[key] for key in settings if options[key] is not None}
    output = replace(job.output, path=os.fspath(options["output"] or job.output.path))
    return replace(job, cluster=ClusterSettings.from_json(settings), output=output)


def attempt_job(path: PathLike, date: datetime.date | str | None, options: dict[str, Any]) -> publication.JobOutcome:
    """Run the job file at `path` for `date` with the `options` of `run_job`, and write the attempt's metrics."""
    attempt = _JobAttempt(options["metrics"])
    with attempt.record_metrics():
        job = attempt.job = load_job(path, date, options)
        outcome = publication.run_job(
            job,
            force=options["force"],
            fresh=options["fresh"],
            enforce_gates=not options["ignore_gates"],
            open_cluster=lambda: open_execution_context(job.cluster.to_json(), job.output.directory),
        )
        attempt.has_published = outcome.is_new
    return outcome


@dataclass
class _JobAttempt:
    """The state of one attempt, from which its metrics are written."""

    metrics_path: PathLike | None  # the option `metrics`, which overrides the path in the job file
    job: Job | None = None  # None until the job file has been validated
    has_published: bool = False

    @contextmanager
    def record_metrics(self) -> Iterator[None]:
        """Write the attempt's metrics on exit, including after an exception, so that failures can trigger alerts."""
        start_time = time.time()
        exit_code = 0
        try:
            yield
        except BaseException as error:
            exit_code = get_exit_code(error)
            raise
        finally:
            if path := self.metrics_path or (self.job and self.job.output.metrics_path):
                try:
                    self._write_metrics_file(Location.from_url(path), exit_code, time.time() - start_time)
                except (OSError, DistfactorError) as error:
                    log.warning("Could not write the metrics: %s", redact_urls(str(error)))

    def _write_metrics_file(self, file: Location, exit_code: int, duration_seconds: float) -> None:
        """Write the metrics of this attempt to `file`, with those of the latest run if that run is readable."""
        try:
            latest_run = self.job and RunHistory.from_directory(self.job.output.directory).find_latest_run()
        except OSError, DistfactorError:
            latest_run = None
        file.parent.make_directory()
        write_metrics(
            file,
            self.job.metrics_label if self.job else "",
            latest_run.manifest if latest_run else None,
            exit_code=exit_code,
            published=self.has_published,
            duration_seconds=duration_seconds,
            timestamp_seconds=time.time(),
        )
