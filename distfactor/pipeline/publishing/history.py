"""Lists the published runs of an output directory, and publishes new ones."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...errors import InputError
from ...results.published_run import RUN_FORMAT, RUN_NAME_PATTERN, RUNS_DIRECTORY, Run
from ...results.result import RESULT_FORMAT
from ...runtime.progress import log
from ...storage.location import Location
from .checksums import find_damaged_file
from .latest_pointer import LatestPointer, parse_manifest
from .pending_runs import read_pending_markers, remove_pending_marker

_DATE_PREFIX_LENGTH = len("YYYY-MM-DD")  # the character count of the ISO date that starts a run's name


def get_run_date(run_name: str) -> datetime.date:
    """Return the date that starts `run_name`."""
    return datetime.date.fromisoformat(run_name[:_DATE_PREFIX_LENGTH])


@dataclass(frozen=True)
class RunHistory:
    """A snapshot of the runs in an output directory."""

    pointer: LatestPointer
    published_names: list[str]  # the run names, sorted by date
    pending_markers: dict[str, dict[str, Any]]  # the marker contents, by run name
    _run_cache: dict[str, Run | None] = field(default_factory=dict)

    @classmethod
    def from_directory(cls, directory: Location) -> RunHistory:
        """Read the pointer, the run names and the pending markers in the output `directory`."""
        # Reading in this order ensures that a run in progress is never mistaken for a published run.
        pointer = LatestPointer.from_directory(directory)
        children = (directory / RUNS_DIRECTORY).list_children()
        run_names = [child.name for child in children if RUN_NAME_PATTERN.fullmatch(child.name)]
        pending_markers = read_pending_markers(pointer)
        return cls(pointer, [name for name in run_names if name not in pending_markers], pending_markers)

    @property
    def directory(self) -> Location:
        return self.pointer.directory

    def iter_runs(self, max_date: datetime.date = datetime.date.max) -> Iterator[Run]:
        """Yield the published runs up to `max_date`, newest first. Manifests are read lazily, one date at a time."""
        iso_dates = {name[:_DATE_PREFIX_LENGTH] for name in self.published_names}
        for iso_date in sorted(iso_dates, reverse=True):
            if iso_date <= max_date.isoformat():
                runs = [self._get_run(name) for name in self.published_names if name.startswith(iso_date)]
                yield from sorted(filter(None, runs), key=self._get_recency_key)[::-1]

    def find_latest_run(self) -> Run | None:
        """Return the pointer's run, or the newest run if the pointer or its run was deleted."""
        pointer_run = self._get_run(self.pointer.run_name) if self.pointer.run_name else None
        return pointer_run or next(self.iter_runs(), None)

    def is_backfill(self, date: datetime.date) -> bool:
        """Return whether `date` is before the date of the latest run."""
        latest_run = self.find_latest_run()
        return latest_run is not None and date < latest_run.date

    def find_previous_run(self, date: datetime.date) -> Run | None:
        """Return the newest undamaged run up to `date`, or else the oldest undamaged run after `date`, or None."""

        def iter_candidate_runs() -> Iterator[Run]:
            """Yield the runs up to `date`, newest first, and then the later runs, oldest first."""
            yield from self.iter_runs(date)
            yield from reversed([run for run in self.iter_runs() if run.date > date])

        for run in iter_candidate_runs():
            damage_description = find_damaged_file(run)
            if not damage_description:
                return run
            log.warning("Skipping run %s, because its file %s.", run.name, damage_description)
        return None

    def get_next_ids(self) -> dict[str, int]:
        """Return, by step name, the first community id that no run has used."""
        if not self.pointer.content and (latest_run := self.find_latest_run()):
            return dict(latest_run.manifest["next_ids"])
        return dict(self.pointer.content.get("next_ids", {}))

    def find_pending_results(self, step_name: str, step_key: str) -> list[Location]:
        """Return the directories in which unpublished runs completed step `step_name` with fingerprint `step_key`."""
        directories = [
            self.directory / RUNS_DIRECTORY / run_name / step_name
            for run_name, marker in self.pending_markers.items()
            if marker["steps"].get(step_name) == step_key
        ]
        return [directory for directory in directories if RESULT_FORMAT.matches_directory(directory)]

    def check_ownership(self, job_name: str | None) -> None:
        """Raise `InputError` if the directory is a single result or run, or has an owner other than `job_name`."""
        if RESULT_FORMAT.matches_directory(self.directory) or RUN_FORMAT.matches_directory(self.directory):
            raise InputError(
                f"The output {self.directory} contains a single result or run. Choose a separate directory for the job."
            )
        owner_name = self.pointer.content.get("job")
        if job_name and owner_name not in (None, job_name):
            raise InputError(
                f"The output {self.directory} belongs to job {owner_name!r}, not to {job_name!r}. "
                f"Choose another output, or set name = {owner_name!r} in the job file."
            )

    def publish_run(self, run: Run) -> bool:
        """Publish `run` by replacing the pointer, or return False if the pointer has changed since this snapshot.

        After a backfill the pointer still names the latest run, and only its `next_ids` may advance.
        """
        latest_run = self.find_latest_run()
        if latest_run:  # its publisher may have been killed before removing the pending marker
            remove_pending_marker(self.directory, latest_run.name)
        target_run = latest_run if latest_run and run.date < latest_run.date else run
        next_ids = self.get_next_ids()
        for step_name, next_id in run.manifest["next_ids"].items():
            next_ids[step_name] = max(next_id, next_ids.get(step_name, 0))
        pointer_fields = {
            **{key: target_run.manifest[key] for key in ("run", "date", "finished")},
            "path": f"{RUNS_DIRECTORY}/{target_run.name}",
            "job": run.manifest["job"] or self.pointer.content.get("job"),
            "next_ids": next_ids,
        }
        if not self.pointer.compare_and_swap(pointer_fields):
            return False
        remove_pending_marker(self.directory, run.name)
        return True

    def _get_recency_key(self, run: Run) -> tuple[bool, str]:
        """Return the sort key of `run` among the runs of one date. The pointer's run counts as the newest."""
        return run.name == self.pointer.run_name, run.manifest["finished"]

    def _get_run(self, run_name: str) -> Run | None:
        """Return run `run_name`, or None if its manifest is missing or invalid. The result is cached."""
        if run_name not in self._run_cache:
            self._run_cache[run_name] = self._read_run(run_name)
        return self._run_cache[run_name]

    def _read_run(self, run_name: str) -> Run | None:
        """Open run `run_name`, or return None if its manifest is missing or invalid."""
        directory = self.directory / RUNS_DIRECTORY / run_name
        # Other errors propagate: after a transient store error, the job must not proceed as if it had no history.
        try:
            manifest_bytes = directory.fs.cat_file((directory / RUN_FORMAT.manifest_name).path)
            manifest = parse_manifest(manifest_bytes, RUN_FORMAT, directory)
        except FileNotFoundError, NotADirectoryError:
            return None
        return Run(directory, manifest) if manifest and manifest.get("run") == run_name else None
