"""The tables of a job file that have a fixed set of keys, such as `[cluster]` and `[output]`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from fsspec.core import split_protocol

from ..errors import InputError
from ..options import Option, check_integer, get_options
from ..runtime.config import parse_byte_count
from ..storage.fingerprint import compute_fingerprint
from ..storage.location import Location, PathLike


class SettingsTable:
    """Base of the dataclasses that are read from one table of a job file.

    The keys are a public interface, so each subclass maps them to its field names in `FIELD_BY_KEY`.
    """

    FIELD_BY_KEY: ClassVar[dict[str, str]]

    @classmethod
    def get_key_options(cls) -> dict[str, Option]:
        """Return the allowed types and the default of each job-file key."""
        field_options = get_options(cls.__init__)
        return {key: replace(field_options[field], name=key) for key, field in cls.FIELD_BY_KEY.items()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Create the settings from `values`, which maps job-file keys to their values."""
        return cls(**{cls.FIELD_BY_KEY[key]: value for key, value in values.items()})

    def to_json(self) -> dict[str, Any]:
        """Return the value of every job-file key."""
        return {key: getattr(self, field) for key, field in self.FIELD_BY_KEY.items()}


@dataclass(frozen=True)
class ClusterSettings(SettingsTable):
    """The `[cluster]` table, which selects where a job executes. Its keys match the command-line options."""

    FIELD_BY_KEY: ClassVar = {
        "scheduler": "scheduler_address",
        "workers": "worker_count",
        "memory_limit": "memory_limit",
        "work_dir": "work_directory",
    }

    scheduler_address: str | None = None
    worker_count: int | None = None
    memory_limit: str | None = None
    work_directory: PathLike | None = None

    def __post_init__(self) -> None:
        if self.worker_count is not None:
            check_integer("workers", self.worker_count)
        if self.scheduler_address and (self.worker_count or self.memory_limit):
            raise InputError(
                "scheduler selects an existing cluster, so it cannot be combined with workers or memory_limit."
            )
        if self.memory_limit:
            parse_byte_count(self.memory_limit)


@dataclass(frozen=True)
class OutputSettings(SettingsTable):
    """The `[output]` table, which selects where runs are published and how many are retained."""

    FIELD_BY_KEY: ClassVar = {
        "path": "path",
        "keep": "retained_run_count",
        "report": "includes_report",
        "metrics": "metrics_path",
        "cache": "cache",
        "storage_options": "storage_options",
    }

    path: PathLike
    retained_run_count: int | None = None  # None to retain every run
    includes_report: bool = True
    metrics_path: PathLike | None = None
    cache: bool | PathLike = True  # whether to keep an edge cache, or a directory for it outside the output
    storage_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.retained_run_count is not None and self.retained_run_count < 1:
            raise InputError(f"keep must be at least 1, not {self.retained_run_count}. Omit it to retain every run.")

    @property
    def directory(self) -> Location:
        return Location.from_url(self.path, self.storage_options)

    @property
    def cache_directory(self) -> Location:
        """The directory of the edge caches. Jobs may share a configured `cache`, so each output has a subdirectory."""
        if isinstance(self.cache, bool):
            return self.directory / "cache"
        has_same_protocol = split_protocol(os.fspath(self.cache))[0] == split_protocol(os.fspath(self.path))[0]
        root = Location.from_url(self.cache, self.storage_options if has_same_protocol else None)
        return root / compute_fingerprint(repr(self.directory))[:12]
