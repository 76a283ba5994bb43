"""One dimension of a graph's matrix: its tiles and its node ids."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..engine import Session, StoredMatrix, StoredTiles, Tall
from ..runtime.partitioning import AxisPartition
from ..storage.arrow import to_arrow
from ..storage.location import Location
from ..tables.partitioned_table import PartitionedTable, append_matrix

_TABLE_PART_BYTES = 1 << 26


@dataclass(frozen=True, eq=False)
class GraphAxis:
    """The rows or the columns of a graph's matrix."""

    tiles: StoredTiles  # the tiles of A or Aᵀ, whichever has this axis as its rows
    stored_ids: PartitionedTable | None  # None for a matrix input, whose ids are its row indices
    attributes: PartitionedTable | None = None  # the other columns of the node list, in the order of the ids

    @property
    def axis(self) -> AxisPartition:
        """The partition of this axis into buckets."""
        return self.tiles.rows

    @property
    def ids(self) -> PartitionedTable:
        """The table of ids, with column `node`, and `name` if the input had names."""
        return self.stored_ids or PartitionedTable(_build_index_table, self._choose_part_lengths(1))

    @property
    def id_bytes(self) -> int:
        """The mean size in bytes of an id with its name, or 0 if that is at most `node_index._LONG_ID_BYTES`."""
        return self.stored_ids.row_bytes if self.stored_ids else 0

    @property
    def attribute_table(self) -> PartitionedTable:
        """A lazy table of the ids, followed by any `attributes`."""
        return self.table().append_columns(self.attributes) if self.attributes else self.table()

    def load_degrees(self, session: Session) -> Tall:
        """Return each node's sum of absolute weights, as a one-column matrix in `session`."""
        return Tall.build(session, self.axis, self.tiles.read_degrees, width=1, dtype=np.float64)

    def table(self, *columns: tuple[Sequence[str], StoredMatrix]) -> PartitionedTable:
        """Return a lazy table of the ids, followed by each `(column names, stored matrix)` pair of `columns`."""
        directories = (self.tiles.directory, *(matrix.path_prefix for _, matrix in columns))
        part_lengths = self._choose_part_lengths(sum(matrix.width for _, matrix in columns))
        return PartitionedTable(functools.partial(_read_ids_and_matrices, self.ids, columns), part_lengths, directories)

    def to_json(self) -> dict[str, Any]:
        """Return the "rows" or "columns" record of the manifest."""
        record = {
            "tiles": self.tiles.directory.name,
            "size": self.axis.size,
            "bucket_rows": self.axis.bucket_rows,
            "ids": _to_table_record(self.stored_ids),
        }
        return record | {"attributes": _to_table_record(self.attributes)} if self.attributes else record

    @classmethod
    def from_json(cls, record: dict[str, Any], other_record: dict[str, Any], directory: Location) -> GraphAxis:
        """Open the axis of the store in `directory` that `record` describes. `other_record` is the other axis."""
        tiles = StoredTiles(
            directory / record["tiles"],
            AxisPartition(record["size"], record["bucket_rows"]),
            AxisPartition(other_record["size"], other_record["bucket_rows"]),
        )
        return cls(tiles, _open_table(directory, record["ids"]), _open_table(directory, record.get("attributes")))

    def _choose_part_lengths(self, column_count: int) -> tuple[int, ...]:
        """Return the row count of each part of a table that has the ids and `column_count` float64 columns."""
        # Writing a part copies its ids, so the estimate is 4 times their mean size.
        id_bytes = max(64, 4 * self.id_bytes)
        buckets_per_part = max(1, _TABLE_PART_BYTES // (self.axis.bucket_rows * (8 * column_count + id_bytes)))
        part_count = -(-self.axis.bucket_count // buckets_per_part)
        if self.axis.size > 100_000:
            part_count += part_count % 2
        return tuple(rows.size for rows in self.axis.split(part_count))


def _to_table_record(table: PartitionedTable | None) -> dict[str, Any] | None:
    """Return the manifest's record of the stored `table`."""
    return {"folder": table.directories[0].name, **table.manifest_entry} if table else None


def _open_table(directory: Location, record: dict[str, Any] | None) -> PartitionedTable | None:
    """Open the table that `record` describes, in the store in `directory`."""
    return PartitionedTable.open(directory / record["folder"], record) if record else None


def _build_index_table(start: int, stop: int, _: Any) -> pa.Table:
    """Return a table whose column `node` has the row indices from `start` to `stop`."""
    return pa.Table.from_arrays([to_arrow(np.arange(start, stop))], ["node"])


def _read_ids_and_matrices(
    ids: PartitionedTable,
    matrices: Sequence[tuple[Sequence[str], StoredMatrix]],
    start: int,
    stop: int,
    requested_columns: list[str] | None,
) -> pa.Table:
    """Read rows `start` to `stop` of `ids` and `matrices`, skipping each that has none of `requested_columns`."""

    def is_requested(names: Sequence[str]) -> bool:
        """Return whether `requested_columns` is None or contains any of `names`."""
        return requested_columns is None or not set(names).isdisjoint(requested_columns)

    table = ids.read_rows(start, stop) if is_requested(["node", "name"]) else pa.Table.from_arrays([], [])
    for names, matrix in matrices:
        if is_requested(names):
            table = append_matrix(table, names, matrix.read_range(start, stop))
    return table
