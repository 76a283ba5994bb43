"""Records of the files that a graph was read from, by which a later input is checked for the same rows."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location
from ..filtering.filters import Filter
from ..lakehouse.snapshot import SnapshotFile
from ..source import TableSource
from .file_splits import group_splits_by_file

_HASH_LENGTH = 16


class FileRecord(NamedTuple):
    """The hashes that identify one input file, and the filters that selected its rows."""

    directory: str  # covers the file's directory, or its table and partition
    path: str
    version: str  # covers the file's version token and the columns that were read
    content: str  # equal for a file that was renamed or linked, or copied in an object store; empty if unknown
    filters: str  # a JSON list of [column, comparison, literals]

    def parse_filters(self) -> list[Filter]:
        return [
            Filter(column, comparison, literals if comparison.endswith("in") else literals[0])
            for column, comparison, literals in json.loads(self.filters)
        ]


def record_files(table: TableSource, columns: Sequence[str | None]) -> dict[FileRecord, list[Any]]:
    """Return the splits of `table` by the record of their file, whose `columns` are read. A DataFrame has none."""
    # The metadata file of an Iceberg table changes with each commit.
    table_name = re.sub(r"/metadata/[^/]*\.json(\.gz)?$", "", table.label)
    splits_by_record: dict[FileRecord, list[Any]] = {}
    for splits in (group_splits_by_file(table) or {}).values():
        file = splits[0].file
        is_in_table = isinstance(file, SnapshotFile)
        filters = [
            [condition.column, condition.comparison, list(map(str, condition.literals))]
            for condition in getattr(splits[0], "filters", ())
        ]
        record = FileRecord(
            _hash_values(table_name, file.partition) if is_in_table else hash_path(file.location.parent),
            hash_path(file.location),
            # A table's data file is immutable, but its token also covers the table's schema and deletes.
            _hash_values("" if is_in_table else file.version_token, columns),
            file.content_token and _hash_values(file.size, file.content_token),
            json.dumps(sorted(filters)),
        )
        splits_by_record.setdefault(record, []).extend(splits)
    return splits_by_record


def hash_path(location: Location) -> str:
    """Return the `path` of the record of `location`."""
    return _hash_values(location.canonical_url)


def _hash_values(*values: Any) -> str:
    return compute_fingerprint(*values)[:_HASH_LENGTH]
