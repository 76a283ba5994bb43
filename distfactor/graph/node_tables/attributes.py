"""Node attributes: the columns of a node list other than ids and names, and their join to other node tables."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...engine import TaskExecutor
from ...errors import DistfactorWarning, InputError
from ...io.column_inference import infer_node_columns
from ...io.source import TableSource
from ...storage.location import Location
from ...tables.partitioned_table import PartitionedTable
from ..axis import GraphAxis
from .shuffle_join import align_table, check_unique_match
from .sources import NodeTable

ATTRIBUTE_DIRECTORY_NAMES = ("node-attributes", "target-attributes")  # the store subdirectory for each side


def store_attributes(ids: PartitionedTable, node_list: TableSource, side_index: int) -> PartitionedTable | None:
    """Store the attributes in `node_list` temporarily, in the order of `ids`. Returns None if there are none."""
    id_column, name_column = infer_node_columns(node_list)
    table = NodeTable(node_list, id_column)
    if not (columns := [name for name in table.value_columns if name != name_column]):
        return None
    try:
        return align_table(ids, table, columns, _create_directory(ids, side_index)).table
    except InputError as error:  # the graph does not depend on these columns
        message = f"Only the ids and names of {node_list.label} are kept. {error}"
        warnings.warn(message, DistfactorWarning, stacklevel=2)
        return None


def merge_attributes(ids: PartitionedTable, sides: Sequence[GraphAxis], side_index: int) -> PartitionedTable | None:
    """Store the attributes of `sides` temporarily, in the order of `ids`. A node keeps its first non-null values."""
    node_tables = [
        NodeTable.open(side.table().select_columns(["node"]).append_columns(side.attributes))
        for side in sides
        if side.attributes
    ]
    if not (tables := [align_table(ids, table, table.value_columns).table for table in node_tables]):
        return None
    try:
        schema = pa.unify_schemas([table.schema for table in tables], promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise InputError(f"A new node attribute differs in type from the stored one ({error}). Convert it.") from None
    directory = _create_directory(ids, side_index)
    merged_table = PartitionedTable(functools.partial(_read_first_values, tables, schema), ids.lengths)
    return PartitionedTable.open(directory, merged_table.write(directory))


def join_node_tables(base_table: PartitionedTable, tables: Sequence[NodeTable]) -> PartitionedTable:
    """Return `base_table` followed by the other columns of `tables`, which are null for a node that they lack."""
    joined_table = base_table
    for table in tables:
        is_name_redundant = "name" in joined_table.schema.names
        if columns := [name for name in table.value_columns if not (is_name_redundant and name == "name")]:
            aligned = align_table(base_table, table, columns)
            check_unique_match(aligned, table)
            joined_table = joined_table.append_columns(aligned.table)
    return joined_table


def _create_directory(ids: PartitionedTable, side_index: int) -> Location:
    """Return a temporary location for the attributes of `ids`, with the name that `Graph.save` keeps for it."""
    parent_directory = TaskExecutor(entry_count=len(ids)).create_temporary_directory("attributes")
    return parent_directory / ATTRIBUTE_DIRECTORY_NAMES[side_index]


def _read_first_values(tables: list[PartitionedTable], schema: pa.Schema, start: int, stop: int, _: Any) -> pa.Table:
    """Read rows `start` to `stop` with `schema`, taking each value from the first of `tables` where it is not null."""
    parts = [table.read_rows(start, stop) for table in tables]
    columns = [
        pc.coalesce(*(part[field.name].cast(field.type) for part in parts if field.name in part.column_names))
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)
