"""Node lists: tables of ids and names that are matched to the edges by id, or to a matrix by position."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import InputError
from ..storage.arrow import to_arrow, to_numpy
from ..storage.location import Location
from .column_inference import infer_node_columns
from .column_names import LABEL_COLUMN_NAMES, is_node_header
from .dataframes import is_dataframe, open_dataframe
from .files.file_listing import get_suffix
from .formats.networks import parse_integer_labels
from .open_table import open_table
from .source import TEXT_TYPE, TableSource, decode_column
from .text.dialect import TextOptions

_MAX_COUNTED_ROWS = 100  # the estimated row count above which a table certainly has several rows


def open_node_list(
    nodes: Any, options: TextOptions, storage_options: dict[str, Any] | None, first_id: int | None = None
) -> TableSource:
    """Open `nodes`, a path, DataFrame, Series, mapping from ids to names or collection of ids, as a table.

    If `first_id` is set, the rows are names, and their ids count up from it. `options` are those of the edges.
    """
    is_table = is_dataframe(nodes) and getattr(nodes, "ndim", 2) != 1  # a Dask Series is a collection of ids
    is_collection = not (isinstance(nodes, str | os.PathLike | Location | Mapping) or is_table)
    nodes = _to_table_input(nodes, storage_options)
    if first_id is not None:
        names = _read_rows(nodes, options).columns[-1].cast(pa.large_string())
        ids = to_arrow(np.arange(first_id, first_id + len(names)))
        table = replace(open_dataframe(pa.table({"node": ids, "name": names})), label=_get_label(nodes))
    else:
        table = open_table(nodes, _select_options(options), 1)
    if isinstance(nodes, Location) and not table.splits:
        raise InputError(f"The node list {table.label} is empty. Add ids to it, or omit it.")
    # A collection of ids may list only the isolated nodes, and a table may add one.
    return replace(table, must_overlap_edges=not (is_collection or _has_one_node(table)))


def add_implied_nodes(node_lists: dict[int, TableSource], edges: TableSource) -> dict[int, TableSource]:
    """Return `node_lists`, a table for some side indices, with the nodes that the format of `edges` lists."""
    if (implied_nodes := edges.implied_nodes) is None:
        return node_lists
    if (node_list := node_lists.get(0)) is None:
        return {0: replace(implied_nodes, identity=edges.identity), **node_lists}
    if node_list.partitions:
        raise InputError(f"The node list of {edges.label} cannot be a Dask DataFrame. Compute it, or save it.")
    if implied_nodes.types["node"] != {TEXT_TYPE} and infer_node_columns(node_list)[0] not in node_list.numeric_columns:
        raise build_disjoint_ids_error(node_list.label)
    return node_lists | {0: replace(node_list, splits=[*node_list.splits, *implied_nodes.splits])}


def build_disjoint_ids_error(label: str) -> InputError:
    """Return the error for the node list `label`, none of whose ids is an endpoint of an edge."""
    return InputError(
        f"The node list {label} shares no id with the edges. If its rows are the names of the nodes 1, 2, 3, …, pass "
        "--first-id 1, or --first-id 0 if they count from 0. Otherwise name its column of ids `node`, or omit it."
    )


def read_axis_labels(
    nodes: Any, lengths: set[int], options: TextOptions, storage_options: dict[str, Any] | None
) -> pa.Table:
    """Read `nodes` as the ids, and any names, of an axis of a matrix whose length is one of `lengths`."""
    nodes = _to_table_input(nodes, storage_options)
    table = _read_rows(nodes, options, lengths)
    label = _get_label(nodes)
    if len(table) not in lengths:
        expected_text = " or ".join(f"{length:,}" for length in sorted(lengths))
        raise InputError(
            f"The node list {label} has {len(table):,} rows, and the matrix needs {expected_text}. Pass one row for "
            "each index, in order. Name the first column `node` if the list has a header."
        )
    ids = table["node"].to_pylist()
    if None in ids or len(set(ids)) < len(ids):
        raise InputError(f"The ids in {label} must be distinct and not null. Add a first column of unique ids.")
    table = table.set_column(
        0, "node", pa.array(parse_integer_labels(ids)) if isinstance(nodes, Location) else table["node"]
    )
    # A list of the indices themselves, in any order, names each index.
    if pa.types.is_integer(table["node"].type) and "name" in table.column_names:
        indices = to_numpy(table["node"])
        if indices.min() in (0, 1) and np.ptp(indices) == len(indices) - 1:
            return table.sort_by("node")
    return table


def _to_table_input(nodes: Any, storage_options: dict[str, Any] | None) -> Any:
    """Convert `nodes` to a `Location` or a DataFrame."""
    if isinstance(nodes, str | os.PathLike):
        return Location.from_url(nodes, storage_options)
    if hasattr(nodes, "to_frame"):
        return nodes.to_frame(name="node")
    if isinstance(nodes, Location) or is_dataframe(nodes):
        return nodes
    import pandas as pd

    if isinstance(nodes, Mapping):
        return pd.DataFrame({"node": list(nodes), "name": list(nodes.values())})
    return pd.DataFrame({"node": nodes if hasattr(nodes, "dtype") else list(nodes)})


def _has_one_node(table: TableSource) -> bool:
    """Return whether `table` has a standard header and exactly one row."""
    if len(table.splits) != 1 or table.splits[0].row_count > _MAX_COUNTED_ROWS or not is_node_header([*table.types]):
        return False
    return sum(len(ids) for (ids,) in table.splits[0].iter_batches([*table.types][:1])) == 1


def _get_label(nodes: Any) -> str:
    return repr(nodes) if isinstance(nodes, Location) else "in memory"


def _select_options(options: TextOptions) -> TextOptions:
    """Return those `options` of the edges that also apply to a node list."""
    return TextOptions(
        comments=options.comments, quotes=options.quotes, encoding=options.encoding, numeric_ids=options.numeric_ids
    )


def _read_rows(nodes: Any, options: TextOptions, lengths: set[int] | None = None) -> pa.Table:
    """Read `nodes` in order, as the columns `node` and, if it has names, `name`.

    A misjudged header would shift every row, so a header counts only if it is standard or if `lengths` confirms it.
    """
    options = _select_options(options)
    if isinstance(nodes, Location) and get_suffix(nodes) != ".csv":  # a name may contain spaces and commas
        options = replace(options, delimiter="\t")
    nodes = nodes.compute() if hasattr(nodes, "npartitions") else nodes
    source = open_table(nodes, options, 1)
    table = _read_columns(source)
    if source.has_column_names and all(TEXT_TYPE in types for types in source.types.values()):
        names = [name.lower() for name in source.types]
        is_standard = bool(names) and (is_node_header(names) or not set(names).isdisjoint(LABEL_COLUMN_NAMES))
        if not is_standard and (lengths is None or len(table) not in lengths):
            return _read_columns(open_table(nodes, replace(options, header=False), 1))
    return table


def _read_columns(source: TableSource) -> pa.Table:
    """Read the id column and any name column of the node list `source`."""
    if not source.splits:
        raise InputError(f"The node list {source.label} is empty. Add ids to it, or omit it.")
    columns = [name for name in infer_node_columns(source) if name]
    batches = (batch for split in source.splits for batch in split.iter_batches(columns))
    tables = [pa.table(list(map(decode_column, batch)), ["node", "name"][: len(columns)]) for batch in batches]
    return pa.concat_tables(tables, promote_options="permissive")
