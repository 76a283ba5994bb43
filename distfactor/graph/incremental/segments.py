"""The division of an edge list's files into the segments of an edge cache."""

from dataclasses import dataclass
from typing import Any

from ...io.files.file_listing import InputFile
from ...io.files.file_splits import group_splits_by_file
from ...io.filtering.bounds import simplify_filters
from ...io.lakehouse.file_bounds import read_file_bounds
from ...io.source import InputSplit, TableSource
from ...storage.fingerprint import compute_fingerprint
from .cache_entries import MAX_SEGMENT_COUNT


@dataclass(frozen=True)
class Segment:
    """Input files whose rows are cached, and dropped, together."""

    key: str  # a fingerprint that changes with the files, and with the filters that may reject their rows
    files: list[InputFile]
    splits: list[InputSplit]


def list_segments(table: TableSource) -> list[Segment] | None:
    """Return a segment for each file of `table` that may have rows, or None if `table` cannot be cached.

    If there are too many files, a segment is a directory.
    """
    if (splits_by_path := group_splits_by_file(table)) is None:
        return None
    first_splits = [splits[0] for splits in splits_by_path.values()]
    filters = getattr(first_splits[0], "filters", ())
    # The bounds of a window change every night. They matter only to the files that they cut through.
    file_bounds = read_file_bounds(first_splits)
    groups: dict[str, list[tuple[InputFile, Any, list[InputSplit]]]] = {}
    for (path, splits), bounds in zip(splits_by_path.items(), file_bounds, strict=True):
        if (remaining_filters := simplify_filters(filters, bounds)) is not None:
            file = splits[0].file
            group_name = path if len(splits_by_path) <= MAX_SEGMENT_COUNT else file.location.parent.path
            version = (path, file.size, file.version_token, remaining_filters)
            groups.setdefault(group_name, []).append((file, version, splits))
    if not 0 < len(groups) <= MAX_SEGMENT_COUNT:
        return None
    return [
        Segment(
            compute_fingerprint([version for _, version, _ in group]),
            [file for file, _, _ in group],
            [split for _, _, splits in group for split in splits],
        )
        for group in groups.values()
    ]
