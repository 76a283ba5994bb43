"""The files behind the splits of an opened table."""

from collections.abc import Sequence
from typing import Any

from ..source import TableSource
from .file_listing import InputFile


def group_splits_by_file(table: TableSource) -> dict[str, list[Any]] | None:
    """Return the splits of `table` by the path of their file, or None unless each split reads one file."""
    splits: Sequence[Any] = table.splits
    if not splits or not all(isinstance(getattr(split, "file", None), InputFile) for split in splits):
        return None
    splits_by_path: dict[str, list[Any]] = {}
    for split in splits:
        splits_by_path.setdefault(repr(split.file.location), []).append(split)
    return splits_by_path
