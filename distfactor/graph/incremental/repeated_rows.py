"""Detection of an input whose rows a graph may already have, so that summed weights would count twice."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import InputError
from ...io.files.file_listing import InputFile, get_suffix
from ...io.files.file_records import FileRecord, hash_path
from ...io.filtering.bounds import simplify_filters
from ...io.filtering.disjointness import are_disjoint
from ...io.lakehouse.file_bounds import read_file_bounds
from ...io.lakehouse.snapshot import SnapshotFile


def check_rows_are_new(
    old_records: Sequence[FileRecord],
    new_splits: dict[FileRecord, list[Any]],
    label: str,
    list_table_files: Callable[[], Sequence[InputFile]],
) -> None:
    """Raise `InputError` if a file of the input `label` may have rows of a file in `old_records`.

    Args:
        old_records: The files of the graph.
        new_splits: The splits of each file of the input.
        label: The name of the input.
        list_table_files: Lists all files of the input, without filters, if it is a Delta or Iceberg table.
    """
    indexes: dict[str, dict[str, list[FileRecord]]] = {field: {} for field in ("directory", "path", "content")}
    for record in old_records:
        for field, index in indexes.items():
            index.setdefault(getattr(record, field), []).append(record)
    new_paths = {record.path for record in new_splits}
    list_table_paths = functools.cache(lambda: {hash_path(file.location) for file in list_table_files()})
    removed_records: dict[str, list[FileRecord]] = {}  # one for each set of filters, by directory

    def find_removed_records(directory: str, file: InputFile) -> list[FileRecord]:
        """Return the old files of `directory` that its current files, such as `file`, may have replaced."""
        records = [record for record in indexes["directory"].get(directory, ()) if record.path not in new_paths]
        if isinstance(file, SnapshotFile):
            records = [record for record in records if record.path not in list_table_paths()]
        elif not records or label == repr(file.location) or _has_unselected_sibling(file, new_paths):
            return []
        return list({record.filters: record for record in records}.values())

    for record, splits in new_splits.items():
        file = splits[0].file
        if record.directory not in removed_records:
            removed_records[record.directory] = find_removed_records(record.directory, file)
        same_path = indexes["path"].get(record.path, [])
        conflicts = {
            "was added before with other filters": [old for old in same_path if old.version == record.version],
            "was added before, and has been rewritten since or is read with other columns": same_path,
            "was added before under another name": indexes["content"].get(record.content, []) if record.content else [],
            "is in a directory or partition whose files have been rewritten or removed since they were added": (
                removed_records[record.directory]
            ),
        }
        for cause, records in conflicts.items():
            may_overlap = not all(are_disjoint(old.parse_filters(), record.parse_filters()) for old in records)
            if may_overlap and _may_have_rows(splits):
                raise InputError(
                    f"{file.location} {cause}, so its weights could count twice. If all selected rows are new, pass "
                    "--assume-new. Otherwise select only the new rows, or ingest all edges again without --append."
                )


def _has_unselected_sibling(file: InputFile, selected_paths: set[str]) -> bool:
    """Return whether the directory of `file` has a data file of the same type that is not in `selected_paths`."""
    return any(
        not sibling.name.startswith(("_", "."))
        and get_suffix(sibling) == get_suffix(file.location)
        and hash_path(sibling) not in selected_paths
        and sibling.fs.size(sibling.path) > 0
        for sibling in file.location.parent.list_children()
    )


def _may_have_rows(splits: Sequence[Any]) -> bool:
    """Return False if the file of `splits` is empty, or if its statistics show that no row passes its filters."""
    if not any(split.row_count for split in splits):
        return False
    (bounds,) = read_file_bounds(splits[:1])
    return simplify_filters(getattr(splits[0], "filters", ()), bounds) is not None
