"""The order of the nodes in the adjacency plot: by factor or community, and then by loading or importance."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...factors.labels import get_labels
from ...factors.vsp_result import VSPResult
from ...hierarchy.result import HVSPResult
from ...storage.arrow import to_arrow, to_numpy
from ...tables.partitioned_table import PartitionedTable, make_column_names
from ..labels import format_vertex_label
from ..sampling import sample_rows
from ..tree_cuts import cut_tree

_MAX_OUTLINED_GROUPS = 64
_MAX_TREE_GROUPS = 24  # the maximum number of communities, equal to the default `communities` of `dendrogram`
_SAMPLES_PER_BIN = 200


@dataclass(frozen=True)
class NodeOrder:
    """A sort key for each node. Its integer part is the group index, and its fraction orders the nodes of a group."""

    keys: PartitionedTable  # the columns `node` and `key`
    group_names: list[str]  # nodes without a group have the group index `len(group_names)`

    @property
    def has_group_outlines(self) -> bool:
        """Whether group boundaries and names are drawn, which requires at most `_MAX_OUTLINED_GROUPS` groups."""
        return len(self.group_names) <= _MAX_OUTLINED_GROUPS

    def compute_bin_starts(self, bin_count: int) -> Array:
        """Return the first key of each of about `bin_count` bins of similar size. No bin spans two outlined groups."""
        keys = np.sort(sample_rows(self.keys, ["key"], _SAMPLES_PER_BIN * bin_count)[:, 0])
        group_count = len(self.group_names)
        group_starts = np.arange(group_count + 1) if self.has_group_outlines else [0, group_count]
        return np.union1d(keys[np.arange(bin_count) * len(keys) // bin_count], group_starts)


def build_node_orders(result: VSPResult | HVSPResult) -> tuple[NodeOrder, NodeOrder]:
    """Return the row order and the column order of `result`, which are one object if it has no `targets` table."""
    if isinstance(result, HVSPResult):
        orders = [_build_tree_order(result, side) for side in result.side_names]
        return orders[0], orders[-1]
    row_order = _build_factor_order(result, is_row_axis=True)
    return row_order, _build_factor_order(result, is_row_axis=False) if "targets" in result.tables else row_order


def _build_factor_order(result: VSPResult, is_row_axis: bool) -> NodeOrder:
    """Return the order by factor of the rows of `result` if `is_row_axis`, or else of its columns."""
    loading_columns = make_column_names("z" if is_row_axis else "y", result.rank)
    keys = result.get_axis_table(left=is_row_axis).map_rows(_compute_factor_keys, loading_columns)
    return NodeOrder(keys, [str(factor) for factor in range(1, result.rank + 1)])


def _compute_factor_keys(rows: pa.Table, loading_columns: list[str]) -> pa.Table:
    """Return the keys that order `rows` by factor label, and then by their largest magnitude in `loading_columns`."""
    labels = get_labels(rows)
    scores = np.zeros(len(rows))
    for name in loading_columns:
        np.maximum(scores, np.abs(to_numpy(rows[name])), out=scores)
    return _build_key_table(rows, np.where(labels > 0, labels - 1, len(loading_columns)), scores)


def _build_tree_order(result: HVSPResult, side: str) -> NodeOrder:
    """Cut the tree into at most `_MAX_TREE_GROUPS` communities, and order `side` by community and vertex."""
    tree = result.tree
    nodes = result.tables[side]
    communities = cut_tree(tree, _MAX_TREE_GROUPS)
    # Each community has a unit interval of keys, which is divided equally among the vertices of its subtree.
    key_starts = np.full(len(tree), float(len(communities)))
    key_widths = np.ones(len(tree))
    for group_index, community in enumerate(communities):
        start, stop = tree.get_subtree_bounds(tree.get_index(community.path))
        key_starts[start:stop] = group_index + np.arange(stop - start) / (stop - start)
        key_widths[start:stop] = 1 / (stop - start)
    reader = functools.partial(_read_tree_keys, nodes, result.get_vertex_table(side), key_starts, key_widths)
    group_names = [format_vertex_label(community, node_count=1, max_length=18) for community in communities]
    return NodeOrder(PartitionedTable(reader, nodes.lengths, nodes.directories), group_names)


def _read_tree_keys(
    nodes: PartitionedTable,
    node_vertices: PartitionedTable,
    key_starts: Array,
    key_widths: Array,
    start: int,
    stop: int,
    _columns: Any,
) -> pa.Table:
    """Return the keys of the `nodes` from `start` to `stop`, each in its vertex's interval, ordered by importance."""
    rows = nodes.read_rows(start, stop, ["node", "importance"])
    vertex_indices = to_numpy(node_vertices.read_rows(start, stop)["vertex"])
    importances = to_numpy(rows["importance"].fill_null(0))
    return _build_key_table(rows, key_starts[vertex_indices], importances, key_widths[vertex_indices])


def _build_key_table(rows: pa.Table, key_starts: Array, scores: Array, key_widths: Array | float = 1.0) -> pa.Table:
    """Return the ids of `rows` with a `key`: `key_starts` plus `key_widths` / (2 + |`scores`| + jitter)."""
    # Without jitter, all nodes with equal `scores` would be assigned to one bin.
    jittered_scores = np.abs(scores) + 1e-6 * np.random.default_rng(0).random(len(rows))
    return rows.select(["node"]).append_column("key", to_arrow(key_starts + key_widths / (2 + jittered_scores)))
