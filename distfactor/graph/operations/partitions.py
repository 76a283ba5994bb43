"""A user's partition of a graph's nodes, as a stored community index for each node."""

from collections.abc import Iterator, Mapping, ValuesView
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...engine import StoredMatrix, Tall, save
from ...errors import InputError
from ...io.dataframes import is_dataframe
from ...runtime.partitioning import RowRange
from ...storage.arrow import combine_chunks, to_numpy
from ...tables.partitioned_table import PartitionedTable
from ..axis import GraphAxis
from ..graph import Graph
from ..node_tables.shuffle_join import align_table, check_unique_match
from ..node_tables.sources import NodeTable, open_side_tables

_LABEL_COLUMN_NAMES = ("community", "factor", "member", "block", "cluster", "label", "class", "group")


@dataclass(frozen=True)
class Partition:
    """The distinct `labels` in ascending order, and for each node set the `codes`: an index into them, or −1."""

    labels: pa.Array
    codes: tuple[StoredMatrix, ...]

    def read_codes(self, side_index: int) -> Array:
        """Read the codes of one node set. They take 4 bytes for each node, so call this only in tasks."""
        codes = self.codes[side_index]
        return codes.read_range(0, codes.axis.size)[:, 0]


def read_partition(graph: Graph, labels: Any, argument_name: str = "labels") -> Partition:
    """Match `labels`, as `evaluate_partition` accepts them, to the nodes of `graph`. Other nodes are ignored."""
    if graph.kind == "bipartite" and isinstance(labels, tuple) and not any(map(_is_set, labels)):
        inputs = zip(graph.node_sets, labels, strict=False)
        tables = [_open_label_tables(side, data, argument_name)[0] for side, data in inputs]
    else:
        tables = _open_label_tables(graph.rows, labels, argument_name)
    columns = [_align_labels(side, table, argument_name) for side, table in zip(graph.node_sets, tables, strict=False)]
    partial_labels = [
        part for column in columns for part in column.map_partitions("find-labels", _find_distinct_labels)
    ]
    try:
        label_table = pa.concat_tables(partial_labels, promote_options="permissive")
        distinct_labels = combine_chunks(_find_distinct_labels(label_table)["label"]).sort()
    except pa.ArrowInvalid, pa.ArrowTypeError:
        raise InputError(f"{argument_name} must have one type on both sides. Convert one of the tables.") from None
    if not len(distinct_labels):
        raise InputError(f"{argument_name} is null for every node. Pass a column that has labels.")
    side_columns = zip(graph.node_sets, [*columns, None], strict=False)
    with graph.session("encode-labels", 64) as session:
        matrices = [
            Tall.build(session, side.axis, _encode_labels, column, distinct_labels, width=1, dtype=np.int32)
            for side, column in side_columns
        ]
        return Partition(distinct_labels, tuple(save(matrices)))


def _is_set(value: Any) -> bool:
    return isinstance(value, set | frozenset)


def _open_label_tables(side: GraphAxis, labels: Any, argument_name: str) -> list[NodeTable]:
    """Open `labels`, which are about `side` unless they are a result, as a table for each side."""
    import pandas as pd

    if isinstance(labels, str) and side.attributes and labels in side.attributes.schema.names:
        return [NodeTable.open(side.table().select_columns(["node"]).append_columns(side.attributes, [labels]))]
    if isinstance(labels, tuple | Iterator | ValuesView) and not is_dataframe(labels):
        labels = list(labels)
    if isinstance(labels, list) and all(_is_set(members) or isinstance(members, list) for members in labels):
        pairs = [(node, index) for index, members in enumerate(labels) for node in members]
        labels = pd.DataFrame(pairs, columns=["node", "label"])
    elif isinstance(labels, Mapping):
        labels = pd.DataFrame(labels.items(), columns=["node", "label"])
    elif isinstance(labels, pd.Series):
        # A column of a node table is indexed by row number, which would be taken for integer ids.
        if side.stored_ids and labels.index.name is None and labels.index.equals(pd.RangeIndex(len(labels))):
            raise InputError(
                f"The index of {argument_name} is 0, 1, 2, …, which may be ids or row numbers. Pass a table with a "
                "column node, or name the index node."
            )
        labels = pd.DataFrame({"node": labels.index, "label": labels.array})
    elif isinstance(labels, list) or getattr(labels, "ndim", 0) == 1:
        labels = _attach_ids(side, np.asarray(labels), argument_name)
    return open_side_tables(labels)


def _attach_ids(side: GraphAxis, labels: Array, argument_name: str) -> pa.Table:
    """Return the ids of `side` with the column `label`, from `labels` in row order."""
    if len(labels) != side.axis.size:
        raise InputError(
            f"{argument_name} has {len(labels):,} values, and the graph has {side.axis.size:,} nodes. Pass a value "
            "for each row of graph.nodes, or a table with a column node."
        )
    ids = side.ids.read_rows(0, len(labels), ["node"])
    if (
        side.stored_ids
        and pa.types.is_integer(ids["node"].type)
        and np.ptp(to_numpy(ids["node"]).astype(float)) < len(ids)
    ):
        raise InputError(
            f"{argument_name} is an array, and the ids are consecutive integers, so it may be in the order of the ids "
            "or of graph.nodes. Pass a dictionary by id, or a table with a column node."
        )
    return ids.append_column("label", pa.array(labels, from_pandas=True))


def _align_labels(side: GraphAxis, table: NodeTable, argument_name: str) -> PartitionedTable:
    """Return the label column of `table` in the row order of `side`."""
    candidates = table.value_columns
    names = {name.lower(): name for name in candidates}
    standard_columns = [names[name] for name in _LABEL_COLUMN_NAMES if name in names]
    other_columns = [name for name in candidates if name != "name"] or candidates
    if not standard_columns and len(other_columns) != 1:
        raise InputError(
            f"{argument_name} requires one column of labels beside the ids, and {table.source.label} has the columns "
            f"{', '.join(table.source.types)}. Select two columns, or rename one to community."
        )
    column = (standard_columns or other_columns)[0]
    aligned = align_table(side.ids, table, [column], parses_floats=False)  # the labels 1.1 and 1.10 differ
    check_unique_match(aligned, table)
    if pa.types.is_nested(data_type := aligned.table.schema.field(column).type):
        raise InputError(f"Column {column!r} of {argument_name} has type {data_type}. Pass one label for each node.")
    is_local_community = table.partitioned_table is not None and column == "member"
    return aligned.table.map_rows(_mark_unranked_nodes) if is_local_community else aligned.table


def _mark_unranked_nodes(rows: pa.Table) -> pa.Table:
    """Set `member` to false for the nodes that a local community's result omits."""
    return rows.set_column(0, "member", rows["member"].fill_null(False))


def _find_distinct_labels(rows: pa.Table) -> pa.Table:
    """Return the distinct values other than null in the only column of `rows`, as the column `label`."""
    return pa.Table.from_arrays([pc.unique(rows.column(0)).drop_null()], ["label"])


def _encode_labels(rows: RowRange, column: PartitionedTable | None, labels: pa.Array) -> Array:
    """Return the index in `labels` of each of `rows` of `column`, or −1 for a null, or if `column` is None."""
    if column is None:
        return np.full((rows.size, 1), -1, np.int32)
    indices = pc.index_in(column.read_rows(rows.start, rows.stop).column(0).cast(labels.type), labels)
    return np.where(to_numpy(indices.is_valid()), to_numpy(indices), np.int32(-1))[:, None]
