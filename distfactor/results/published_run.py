"""Read access to a job's output directory, which has a directory for each run and a pointer to the latest run."""

import datetime
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import DamagedFileError, InputError
from ..hooks import HTMLReprMixin
from ..storage.arrow import read_parquet_rows
from ..storage.location import Location
from ..storage.output_directory import DirectoryFormat
from .result import load_result

POINTER_FORMAT = DirectoryFormat("distfactor pointer", "latest.json", 1)
RUN_FORMAT = DirectoryFormat("distfactor run", "manifest.json", 1)
RUNS_DIRECTORY = "runs"
NODE_CHANGES_DIRECTORY = "node-changes"
CHANGES_FILENAME = "changes.parquet"
REPORT_FILENAME = "report.html"
METRICS_FILENAME = "metrics.prom"
RUN_NAME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d-[0-9a-f]{12}")


@dataclass(frozen=True, eq=False, repr=False)
class Run(HTMLReprMixin):
    """One run of a job. `run["name"]` is a step's result, and a run of one step also has that result's attributes.

    Attributes:
        folder: The location of the run's files.
        manifest: The contents of the run's `manifest.json`.
    """

    folder: Location
    manifest: dict[str, Any]

    @property
    def name(self) -> str:
        """The name of the run's directory: its date and a 12-digit hexadecimal suffix."""
        return str(self.manifest["run"])

    @property
    def date(self) -> datetime.date:
        """The date for which the job was run."""
        return datetime.date.fromisoformat(self.manifest["date"])

    @property
    def steps(self) -> list[str]:
        """The names of the job's steps."""
        return list(self.manifest["steps"])

    @property
    def changes(self) -> Any:
        """A pandas DataFrame of the differences from the previous run. It is empty for a first run."""
        import pandas as pd
        import pyarrow as pa

        table = read_parquet_rows(self.folder / CHANGES_FILENAME, 0, self.manifest["changes"])
        return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)

    def __getitem__(self, step: str) -> Any:
        if step not in self.steps:
            raise InputError(f"Run {self.name} has no step {step!r}. Its steps are: {', '.join(self.steps)}.")
        return load_result(self.folder / step)

    def __iter__(self) -> Iterator[str]:
        return iter(self.steps)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if len(self.steps) > 1:
            raise AttributeError(
                f"A multi-step run has no attribute {name}. Select a step, as in run[{self.steps[0]!r}].{name}."
            )
        return getattr(self[self.steps[0]], name)

    def __repr__(self) -> str:
        return f"<Run {self.name}: {', '.join(self.steps)}>"


def open_run(directory: Location) -> Run | None:
    """Open the run in `directory`, or the latest run if `directory` is a job's output directory, or return None."""
    if (directory / POINTER_FORMAT.manifest_name).exists():
        name = POINTER_FORMAT.read_manifest(directory).get("run")
        run_directory = directory / RUNS_DIRECTORY / str(name)
        if not RUN_NAME_PATTERN.fullmatch(str(name)) or not (run_directory / RUN_FORMAT.manifest_name).exists():
            raise DamagedFileError(
                f"{directory / POINTER_FORMAT.manifest_name} refers to run {name}, which is missing. Run the job again."
            )
        return Run(run_directory, RUN_FORMAT.read_manifest(run_directory))
    return Run(directory, RUN_FORMAT.read_manifest(directory)) if RUN_FORMAT.matches_directory(directory) else None
