"""The subgraph that a user's nodes induce."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from ..._typing import Array
from ...engine import BlockRows, Session, Tall
from ...errors import InputError
from ...io.dataframes import is_dataframe
from ...runtime.partitioning import RowRange
from ...storage.arrow import to_numpy
from ...storage.fingerprint import compute_fingerprint
from ...tables.partitioned_table import PartitionedTable
from ..axis import GraphAxis
from ..graph import Graph
from ..lookup.id_index import open_id_index
from ..lookup.id_values import to_id_list
from ..node_tables.shuffle_join import LISTED_COLUMN, align_table
from ..node_tables.sources import NodeTable, is_result
from ..subgraphs import RowSelection, build_induced_subgraph, count_selected_neighbors


def extract_subgraph(graph: Graph, nodes: Any, targets: Any) -> Graph:
    """Return the subgraph of `graph` that `nodes` and, if it is bipartite, `targets` induce."""
    is_bipartite = graph.kind == "bipartite"
    if is_result(nodes):
        nodes, targets = _get_result_members(nodes, targets, is_bipartite)
    if targets is not None and not is_bipartite:
        raise InputError(f"targets requires a bipartite graph, and this one is {graph.kind}. Pass only nodes.")
    if nodes is None and targets is None:
        raise InputError("extract_subgraph requires nodes. Pass ids, names or a table of them.")
    with graph.session("subgraph", 32) as session:
        masks = {
            index: _build_mask(session, graph.node_sets[index], values, noun)
            for index, (values, noun) in enumerate([(nodes, "node"), (targets, "target")])
            if values is not None
        }
        for index, side in enumerate(graph.node_sets):
            if index not in masks:
                masks[index] = count_selected_neighbors(side.tiles, masks[1 - index]).astype(bool)
        selections = [RowSelection.from_mask(masks[index]) for index in range(len(masks))]
        checksums = [masks[index].reduce(_hash_mask, BlockRows) for index in range(len(masks))]
    subgraph = build_induced_subgraph(graph, selections, "subgraph")
    # Different node sets can induce the same matrix.
    fingerprint = compute_fingerprint(subgraph.facts.fingerprint, checksums)
    return replace(subgraph, facts=replace(subgraph.facts, fingerprint=fingerprint))


def _get_result_members(result: Any, targets: Any, is_bipartite: bool) -> tuple[Any, Any]:
    """Return the members of the local community `result` among the nodes and, unless `targets` is set, the targets."""
    if not isinstance(members := getattr(result, "members", None), list):
        raise InputError("This result is not one community. Pass the members of one, as from get_members.")
    return members, result.target_members if is_bipartite and targets is None else targets


def _build_mask(session: Session, side: GraphAxis, values: Any, noun: str) -> Tall:
    """Return whether each row of `side` is among `values`, which is a table or a collection of ids or names."""
    if is_dataframe(values) or hasattr(values, "npartitions") or isinstance(values, os.PathLike):
        table = NodeTable.open(values)
        aligned = align_table(side.ids, table, [])
        if aligned.unmatched_count:
            raise InputError(
                f"The graph has no {noun} {aligned.unmatched_example!r}; {aligned.unmatched_count:,} row(s) of "
                f"{table.source.label} are unknown. {open_id_index(side).format_example_ids()}"
            )
        return Tall.build(session, side.axis, _read_listed_mask, aligned.table, width=1, dtype=bool)
    if not (ids := to_id_list(values)):
        raise InputError(f"There is no {noun} to extract. Pass at least one id or name.")
    rows = np.unique(open_id_index(side).resolve_rows(ids, noun=noun, should_scan=True))
    return Tall.build(session, side.axis, _build_row_mask, rows, width=1, dtype=bool)


def _read_listed_mask(rows: RowRange, table: PartitionedTable) -> Array:
    return to_numpy(table.read_rows(rows.start, rows.stop)[LISTED_COLUMN].is_valid())[:, None]


def _build_row_mask(rows: RowRange, selected_rows: Array) -> Array:
    """Return whether each of `rows` is in the ascending `selected_rows`, as a column."""
    mask = np.zeros((rows.size, 1), bool)
    mask[selected_rows[slice(*selected_rows.searchsorted([rows.start, rows.stop]))] - rows.start] = True
    return mask


def _hash_mask(mask: Array, rows: RowRange) -> int:
    """Return the sum of a checksum of each bucket of `mask`, which does not depend on the division into blocks."""
    buckets = np.split(np.ascontiguousarray(mask[:, 0]), range(0, rows.size, rows.axis.bucket_rows)[1:])
    return sum(xxh3_64_intdigest(values.data, bucket) for bucket, values in zip(rows.buckets, buckets, strict=True))
