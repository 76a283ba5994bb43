"""Determines, without reading any edges, whether a job's results are already published."""

from dataclasses import dataclass

from .. import __version__
from ..results.published_run import Run
from ..storage.fingerprint import compute_fingerprint
from .job_file.inputs import ResolvedInput, list_file_versions, redact_options, resolve_input
from .job_file.job import Job, select_path_options
from .publishing.history import RunHistory


@dataclass(frozen=True)
class JobPlan:
    """A job with its resolved input, the fingerprints of its steps, and the current state of its output."""

    job: Job
    input: ResolvedInput
    step_keys: dict[str, str]  # the fingerprint of each step, by step name
    history: RunHistory

    @classmethod
    def from_job(cls, job: Job) -> JobPlan:
        """Create the plan for `job`. This reads file listings and manifests, and writes nothing."""
        history = RunHistory.from_directory(job.output.directory)
        history.check_ownership(job.name)
        resolved_input = resolve_input(job)
        # Manifests store these keys, so they are computed only from JSON and TOML values. `compute_fingerprint` would
        # hash the `repr` of any other object, which changes when its class or a field is renamed.
        graph_identity = (__version__, resolved_input.record["fingerprint"], resolved_input.record["options"])
        step_keys = {}
        for step in job.steps:
            file_versions = list_file_versions(select_path_options(step.function, step.options))
            options = redact_options(step.options)
            step_keys[step.name] = compute_fingerprint(graph_identity, step.method, options, file_versions)
        return cls(job, resolved_input, step_keys, history)

    @property
    def key(self) -> str:
        """The fingerprint of the job's input, its options and the distfactor version."""
        return compute_fingerprint(self.step_keys, self.job.output.includes_report)

    def is_satisfied_by(self, previous_run: Run | None, history: RunHistory) -> bool:
        """Return whether `previous_run` has this plan's `key`, and is the latest run unless this is a backfill."""
        if previous_run is None or previous_run.manifest["key"] != self.key:
            return False
        latest_run = history.find_latest_run()
        return latest_run is not None and (previous_run.name == latest_run.name or self.job.date < latest_run.date)
