"""Writes a run's change table, and the tables of the nodes that were added, removed or relabelled."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...storage.arrow import to_arrow, to_numpy, write_parquet
from ...storage.location import Location
from ...tables.partition_join import map_joined, select_label_column
from ...tables.partitioned_table import PartitionedTable

NODE_CHANGE_KINDS = ("added", "gone", "moved")  # the values of the `change` column

_EVENT_SCHEMA = pa.schema(
    {
        "step": pa.string(),
        "event": pa.string(),
        "id": pa.int64(),
        "others": pa.list_(pa.int64()),
        "nodes": pa.int64(),
        "drift": pa.float64(),
    }
)


class ChangeEvent(NamedTuple):
    """One row of `changes.parquet`: a difference between a step's result and that of the previous run."""

    kind: str  # the event type, such as "factor_kept" or "community_split"
    id: int | None = None  # a factor's 1-based column, or a community id
    related_ids: Sequence[int] | None = None  # a factor's previous column, or the parts of a split or merge
    node_count: int | None = None
    drift: float | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the fields under the column names of `changes.parquet`."""
        return {
            "event": self.kind,
            "id": self.id,
            "others": self.related_ids,
            "nodes": self.node_count,
            "drift": self.drift,
        }


def write_events(file: Location, events_by_step: dict[str, list[ChangeEvent]]) -> int:
    """Write `events_by_step` to the Parquet `file`, and return the row count."""
    rows = [{"step": step, **event.to_json()} for step, events in events_by_step.items() for event in events]
    # `from_pylist` imports pandas, even for an empty list.
    write_parquet(file, pa.Table.from_pylist(rows, _EVENT_SCHEMA) if rows else pa.Table.from_batches([], _EVENT_SCHEMA))
    return len(rows)


def write_node_changes(
    directory: Location, nodes: PartitionedTable, previous_nodes: PartitionedTable, label_column: str | None
) -> Counter[str]:
    """Write a row to `directory` for each node that was added, was removed, or has a new value in `label_column`.

    Returns a node count for each of `NODE_CHANGE_KINDS`, and under "kept" the count of nodes common to both runs.
    """
    labels = select_label_column(nodes, label_column)
    previous_labels = select_label_column(previous_nodes, label_column)
    directory.make_directory()
    id_type = _choose_common_id_type(labels.schema.field("node").type, previous_labels.schema.field("node").type)
    write_added_and_moved_nodes = functools.partial(_write_added_and_moved_nodes, directory, id_type)
    write_removed_nodes = functools.partial(_write_removed_nodes, directory, id_type)
    columns = ["node", "label"]
    node_counts: Counter[str] = sum(
        map_joined("find-moves", write_added_and_moved_nodes, labels, columns, previous_labels, ["label"]), Counter()
    )
    if node_counts["kept"] == len(previous_nodes):
        return node_counts
    return sum(map_joined("find-gone", write_removed_nodes, previous_labels, columns, labels, []), node_counts)


def _choose_common_id_type(id_type: pa.DataType, previous_id_type: pa.DataType) -> pa.DataType:
    """Return the common type of `id_type` and `previous_id_type`, because all Parquet part files need one schema."""
    if id_type == previous_id_type or not pa.types.is_integer(id_type):
        return id_type
    return pa.uint64() if pa.uint64() in (id_type, previous_id_type) else pa.int64()


def _write_added_and_moved_nodes(
    directory: Location,
    id_type: pa.DataType,
    partition_index: int,
    rows: pa.Table,
    previous_values: Array,
    is_matched: Array,
) -> Counter[str]:
    """Write the `rows` of one partition that are new or have a new label, and return the node counts by kind."""
    previous_labels = previous_values[:, 0].astype(np.int64)
    labels = to_numpy(rows["label"])
    changed_indices = np.flatnonzero(~is_matched | (previous_labels != labels))
    is_moved = is_matched[changed_indices]
    kind_indices = np.where(is_moved, NODE_CHANGE_KINDS.index("moved"), NODE_CHANGE_KINDS.index("added"))
    node_ids = rows["node"].take(to_arrow(changed_indices)).cast(id_type, safe=False)
    table = _build_node_change_table(node_ids, kind_indices, previous_labels[changed_indices], labels[changed_indices])
    write_parquet(directory / f"part-{partition_index:05d}.parquet", table)
    return Counter(kept=int(is_matched.sum()), added=int((~is_matched).sum()), moved=int(is_moved.sum()))


def _write_removed_nodes(
    directory: Location,
    id_type: pa.DataType,
    partition_index: int,
    previous_rows: pa.Table,
    _current_values: Array,
    is_matched: Array,
) -> Counter[str]:
    """Write the `previous_rows` of one partition that are absent from the current run, and return their count."""
    removed_indices = np.flatnonzero(~is_matched)
    if len(removed_indices):
        node_ids = previous_rows["node"].take(to_arrow(removed_indices)).cast(id_type, safe=False)
        previous_labels = to_numpy(previous_rows["label"])[removed_indices]
        kind_indices = np.full(len(removed_indices), NODE_CHANGE_KINDS.index("gone"))
        table = _build_node_change_table(node_ids, kind_indices, previous_labels, np.zeros_like(previous_labels))
        write_parquet(directory / f"part-gone-{partition_index:05d}.parquet", table)
    return Counter(gone=len(removed_indices))


def _build_node_change_table(
    node_ids: pa.ChunkedArray, kind_indices: Array, previous_labels: Array, labels: Array
) -> pa.Table:
    """Return the columns `node`, `change`, `before` and `after` for `node_ids`. A label of 0 becomes null."""
    kinds = pc.take(pa.array(NODE_CHANGE_KINDS), to_arrow(kind_indices))
    columns = [node_ids, kinds, to_arrow(previous_labels, previous_labels > 0), to_arrow(labels, labels > 0)]
    return pa.Table.from_arrays(columns, ["node", "change", "before", "after"])
