"""The `load` function, which opens a saved result or a published run."""

from typing import Any

from ..storage.location import Location, PathLike
from .published_run import open_run
from .result import load_result


def load(path: PathLike | Location, *, storage_options: dict[str, Any] | None = None) -> Any:
    """Open a saved result, or a job's latest `Run`. Tables are read lazily.

    Args:
        path: The directory that a command's -o or a result's `save` wrote, a job's output directory, or the directory
            of one of its runs.
        storage_options: Options for the fsspec file system.
    """
    directory = Location.from_url(path, storage_options)
    return open_run(directory) or load_result(directory)
