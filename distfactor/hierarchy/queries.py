"""Queries on a community tree: the members of a community, and the communities of new nodes."""

import functools
import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._typing import Array
from ..engine import StoredMatrix, StoredTiles, Tall, save
from ..errors import InputError
from ..graph.alignment import join_to_graph
from ..graph.graph import Graph
from ..graph.ingest.matrices import is_matrix
from ..graph.new_edges import read_new_edges
from ..graph.node_tables.sources import get_side_index
from ..graph.subgraphs import symmetrize_graph
from ..options import check_integer
from ..runtime.partitioning import RowRange
from ..storage.arrow import to_arrow, to_filled_numpy, to_numpy
from ..tables.aggregation import sum_by_pair
from ..tables.partitioned_table import PartitionedTable, get_id_columns
from ..tables.sorted_selection import SortedSelection
from ..tables.top_k import find_top_candidates
from .member_index import SCORE_COLUMNS, read_indexed_members, score_members
from .tree import Tree, VertexList

if TYPE_CHECKING:
    from .result import HVSPResult

_PREDICTION_COLUMNS = ["community", "weight_fraction"]
# The codes of nodes without a community. The others are indices into the communities of a cut.
_UNPLACED = -1
_UNKNOWN = -2  # in the input, a node that is not in the tree; in the output, a node that is not reported


def get_members(result: HVSPResult, community: str | int, count: int | None, side: str) -> Any:
    """Return a Dask DataFrame of the first `count` members of `community`, in the order of `HVSPResult.top`."""
    return build_member_table(result, community, count, side).to_dask()


def build_member_table(result: HVSPResult, community: str | int, count: int | None, side: str) -> PartitionedTable:
    """Return the rows of `get_members`."""
    if count is not None:
        check_integer("count", count)
    nodes = result.get_node_table(side)
    node_vertices = result.get_vertex_table(side)
    tree = result.tree
    index = _find_vertex_index(tree, community)
    vertex = tree.vertices[index]
    component_path = community if isinstance(community, str) and community != vertex.path else None
    if result.indexes.directory and not component_path:
        indexed_members = read_indexed_members(result, index, count, side)
        if indexed_members is not None:
            return PartitionedTable.from_arrow(indexed_members)
    subtree = tree.get_subtree_bounds(index)
    # Decoding the column `community` is slow, and only the paths of small components are not those of vertices.
    has_small_components = tree.get_column("components")[slice(*subtree)].any()
    paths = None if has_small_components else tree.paths.take(to_arrow(np.arange(*subtree)))
    selection = (subtree, vertex.level, paths, component_path, None if component_path else count)
    select_rows = functools.partial(_select_members, nodes, node_vertices, *selection)
    members = SortedSelection(nodes, select_rows, SCORE_COLUMNS).build_table(vertex.size, count)
    if component_path and not len(members):
        raise _build_unknown_community_error(tree, community)
    return members


def rank_community_features(result: HVSPResult, features: Any, count: int, index: int) -> Any:
    """Return the rows of `HVSPResult.best_features` for the vertex `index` alone, which may be at any level."""
    return result._rank_features(features, count, result.tree.vertices[index : index + 1])


def predict_communities(result: HVSPResult, edges: Any, communities: VertexList, side: str) -> Any:
    """Return a Dask DataFrame of the one of `communities` that each node of `edges` has the most excess weight in."""
    side_index = get_side_index(side)
    fitted_graph = result.summary["graph"]
    result.get_node_table(side)  # checks that the side exists
    is_edge_list = not (isinstance(edges, Graph) or is_matrix(edges))
    reading = result.summary.get("reading", {})
    graph = read_new_edges(edges, fitted_graph["kind"], reading, weighted=fitted_graph["weighted"])
    if graph.facts.min_weight < 0:
        raise InputError(f"predict requires non-negative weights, but the minimum is {graph.facts.min_weight:g}.")
    if graph.kind == "directed" and graph.rows.stored_ids and "targets" not in result.tables:
        graph = symmetrize_graph(graph)  # as `hvsp` did
    new_axis, fitted_axis = (graph.columns, graph.rows) if side_index else (graph.rows, graph.columns)

    tree = result.tree
    vertex_codes = np.full(len(tree), _UNPLACED)
    vertex_codes[communities.indices] = np.arange(len(communities))
    vertex_codes = tree.topology.accumulate_from_root(vertex_codes, np.maximum)
    volume_fractions = tree.get_column("volume")[communities.indices] / (tree.root.volume or 1)
    assignments = result.build_assignment_table(result.side_names[side_index - 1])  # the other side, if there are two
    with graph.session("predict", 96) as session:
        joined = join_to_graph(assignments, ["vertex"], fitted_axis, session, "The new graph")
        (codes,) = save([joined.map(_encode_vertices, vertex_codes, width=1, dtype=np.int32)])
        # Both endpoints of an undirected edge are rows, but a fitted node that neighbours only new nodes is no query.
        omits_fitted = is_edge_list and graph.kind == "undirected"
        arguments = (new_axis.tiles, codes, volume_fractions, omits_fitted)
        (predictions,) = save([Tall.build(session, new_axis.axis, _predict_rows, *arguments, width=2, dtype=float)])
    table = new_axis.table((_PREDICTION_COLUMNS, predictions))
    frame = table.map_rows(_decode_predictions, tree.paths.take(to_arrow(communities.indices))).to_dask()
    return frame.map_partitions(_select_reported_rows)


def _find_vertex_index(tree: Tree, community: Any) -> int:
    """Return the index of the vertex with the path or `community_id` `community`, or with that small component."""
    if isinstance(community, str):
        index = tree.find_deepest_prefix(community)
        vertex = tree.vertices[index]
        if community == vertex.path or (vertex.components and community.startswith(vertex.path)):
            return index
    elif isinstance(community, numbers.Integral) and community:
        for index in np.flatnonzero(tree.get_column("community_id") == community).tolist():
            return index
    raise _build_unknown_community_error(tree, community)


def _build_unknown_community_error(tree: Tree, community: Any) -> InputError:
    id_hint = "" if tree.root.community_id is None else ", or a community_id"
    return InputError(
        f"The tree has no community {community!r}. Pass a path, such as {tree.leaves[0].path!r}{id_hint}."
    )


def _select_members(
    nodes: PartitionedTable,
    node_vertices: PartitionedTable,
    subtree: tuple[int, int],
    level: int,
    paths: pa.Array | None,
    component_path: str | None,
    count: int | None,
    start: int,
    stop: int,
) -> pa.Table:
    """Return the rows from `start` to `stop` whose vertex is in `subtree`, with their importance at `level`.

    `paths` has those of `subtree`, if they are the nodes' communities. Rows beyond the first `count` may be omitted.
    """
    vertices = to_numpy(node_vertices.read_rows(start, stop, ["vertex"])["vertex"])
    indices = np.flatnonzero((subtree[0] <= vertices) & (vertices < subtree[1]))
    columns = [*get_id_columns(nodes), *["community"] * (paths is None)]
    if level:
        importance = nodes.take_rows(start + indices, [f"importance{level}"])[0]
        if count is not None:
            scores = to_filled_numpy(importance, -np.inf)
            positions = find_top_candidates(scores, count)
            indices, importance = indices[positions], importance.take(to_arrow(positions))
    rows = nodes.take_rows(start + indices, columns)
    rows = rows.append_column("degree", node_vertices.take_rows(start + indices, ["degree"])[0])
    if paths is not None:
        rows = rows.append_column("community", paths.take(to_arrow(vertices[indices] - subtree[0])))
    rows = score_members(rows.append_column(f"importance{level}", importance) if level else rows, level)
    return rows.filter(pc.starts_with(rows["community"], component_path)) if component_path else rows


def _encode_vertices(joined: Array, vertex_codes: Array) -> Array:
    """Return the code of each row of `joined`, which has a vertex and a match indicator."""
    return np.where(joined[:, 1:] > 0, vertex_codes[joined[:, :1].astype(np.int64)], _UNKNOWN).astype(np.int32)


def _predict_rows(
    rows: RowRange, tiles: StoredTiles, stored_codes: StoredMatrix, volume_fractions: Array, omits_fitted: bool
) -> Array:
    """Return for each of `rows` the code that maximises weight fraction − volume fraction, and that weight fraction.

    A row without an edge to any community gets `_UNPLACED` or, if it is fitted and `omits_fitted`, `_UNKNOWN`.
    """
    codes = stored_codes.read_range(0, stored_codes.axis.size)[:, 0]
    predictions = np.zeros((rows.size, 2), order="F")
    predictions[:, 0] = (
        np.where(codes[rows.start : rows.stop] == _UNKNOWN, _UNPLACED, _UNKNOWN) if omits_fitted else _UNPLACED
    )
    for stripe in tiles.iter_stripes(rows):
        row, column, weights = stripe.to_coordinates()
        weights = np.ones(len(row)) if weights is None else weights
        column_codes = codes[column]
        degrees = np.bincount(row, weights * (column_codes != _UNKNOWN))
        is_placed = column_codes >= 0
        pair_rows, pair_codes, sums = sum_by_pair(
            row[is_placed], column_codes[is_placed], len(volume_fractions), weights[is_placed]
        )
        fractions = sums / degrees[pair_rows]
        order = np.lexsort((volume_fractions[pair_codes] - fractions, pair_rows))
        best_pairs = order[np.unique(pair_rows[order], return_index=True)[1]]
        block_rows = stripe.rows.start - rows.start + pair_rows[best_pairs]
        predictions[block_rows] = np.column_stack([pair_codes[best_pairs], fractions[best_pairs]])
    return predictions


def _decode_predictions(rows: pa.Table, paths: pa.Array) -> pa.Table:
    """Return the ids of `rows`, the predicted path among `paths` with its weight fraction, and `is_reported`."""
    codes, fractions = (to_numpy(rows[name]) for name in _PREDICTION_COLUMNS)
    ids = rows.select(get_id_columns(rows))
    arrays = [paths.take(to_arrow(codes.astype(np.int64), codes >= 0)), to_arrow(fractions, codes >= 0)]
    return pa.Table.from_arrays(
        [*ids.columns, *arrays, to_arrow(codes != _UNKNOWN)], [*ids.column_names, *_PREDICTION_COLUMNS, "is_reported"]
    )


def _select_reported_rows(frame: Any) -> Any:
    return frame[frame["is_reported"]].drop(columns="is_reported")
