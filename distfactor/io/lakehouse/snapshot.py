"""The data files of one version of a table, in a form that is independent of the table's format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ..._typing import Array
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location
from ..files.file_listing import FileListing, InputFile

_FIELD_ID_KEY = b"PARQUET:field_id"


@dataclass(frozen=True)
class SnapshotColumn:
    """A column of a table, and how to find it in data files that were written under earlier schemas."""

    name: str
    data_type: pa.DataType
    stored_names: tuple[str, ...]  # its possible names in a file without field ids
    field_id: int | None = None
    default: Any = None  # its value in a file that was written before the column was added

    def find_stored_name(self, file_schema: pa.Schema) -> str | None:
        """Return the name of this column in a data file with `file_schema`, or None if the file does not store it."""
        names_by_id = {
            int(stored.metadata[_FIELD_ID_KEY]): stored.name
            for stored in file_schema
            if _FIELD_ID_KEY in (stored.metadata or {})
        }
        if self.field_id is not None and names_by_id:
            return names_by_id.get(self.field_id)
        candidates = {name.lower(): name for name in file_schema.names} | {name: name for name in file_schema.names}
        matches = (candidates.get(name, candidates.get(name.lower())) for name in self.stored_names)
        return next(filter(None, matches), None)


@dataclass(frozen=True)
class SnapshotFile(InputFile):
    """A Parquet data file of a table."""

    columns: dict[str, SnapshotColumn] = field(default_factory=dict)  # the table's schema, by column name
    partition_values: dict[str, pa.Scalar] = field(default_factory=dict)  # the typed values of `partition`
    deleted_row_readers: Sequence[Callable[[], Array]] = ()  # each returns positions of deleted rows in this file

    def find_stored_name(self, name: str, file_schema: pa.Schema) -> str | None:
        """Return the name in `file_schema` of the table's column `name`, or None if it is constant in this file."""
        return None if name in self.partition_values else self.columns[name].find_stored_name(file_schema)

    def get_constant(self, name: str) -> pa.Scalar:
        """Return the value of the column `name`, which this file does not store."""
        column = self.columns[name]
        return self.partition_values.get(name, pa.scalar(column.default, column.data_type))


@dataclass(frozen=True, repr=False)
class Snapshot(FileListing):
    """The `SnapshotFile`s of one version of a table."""

    table_format: str = ""  # "delta" or "iceberg"
    snapshot_id: int = 0  # the version of a Delta table, or the snapshot id of an Iceberg table


class SnapshotFileFactory:
    """Creates the files of a table whose schema is `columns`."""

    def __init__(self, columns: Sequence[SnapshotColumn]) -> None:
        self.columns = {column.name: column for column in columns}
        self._schema_fingerprint = compute_fingerprint(columns)

    def create_file(
        self,
        location: Location,
        size: int,
        partition: dict[str, Any],
        deleted_row_readers: Sequence[Callable[[], Array]],
        version: Any,
    ) -> SnapshotFile:
        """Create a data file. `version` identifies its deleted rows, and anything else that changes its rows.

        The version token also covers the schema, because a renamed column changes the rows of an unchanged file.
        """
        values = {name: pa.scalar(value, self.columns[name].data_type) for name, value in partition.items()}
        texts = {name: str(value.as_py()) if value.is_valid else None for name, value in values.items()}
        return SnapshotFile(
            location,
            size,
            compute_fingerprint(self._schema_fingerprint, texts, version),
            texts,
            columns=self.columns,
            partition_values=values,
            deleted_row_readers=deleted_row_readers,
        )
