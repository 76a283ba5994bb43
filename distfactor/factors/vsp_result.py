"""The result of `vsp`, and the queries on it that do not need the fitted graph."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import MappedTiles, Session, StoredMatrix, multiply_tiles, save
from ..graph.alignment import join_to_graph
from ..graph.graph import Graph
from ..graph.ingest.matrices import is_matrix
from ..graph.metadata import Kind
from ..graph.new_edges import read_new_edges
from ..graph.node_tables.sources import get_side_index
from ..kernels.tile_block import to_absolute_weights
from ..linalg.operators import SparseOperator, compute_inverse_sqrt
from ..options import check_integer
from ..results.best_features import join_feature_names, rank_features
from ..results.result import SideName
from ..runtime.progress import enter_stage
from ..storage.arrow import to_arrow, to_numpy
from ..tables.partitioned_table import (
    PartitionedTable,
    append_matrix,
    get_id_columns,
    make_column_names,
    to_matrix,
    to_pandas,
)
from ..tables.top_k import select_top_rows
from .labels import (
    add_label_column,
    assign_to_centers,
    build_factor_table,
    compute_hard_labels,
    get_labels,
    scale_degrees,
)
from .localization import Localization, compute_localization
from .queries import build_member_table
from .svd import SpectralResult, multiply_table_columns

# A factor is reported as localised if its effective size is below both limits.
_MAX_LOCALIZED_NODE_COUNT = 100
_MAX_LOCALIZED_FRACTION = 0.1  # the effective size as a fraction of (node count / rank)


class VSPResult(SpectralResult):
    """The result of `vsp`: A ≈ Z B Yᵀ.

    `nodes` has the rows of Z as columns `z1`, `z2`, …, and a hard label in column `factor`. `targets` has Y likewise.
    """

    method = "vsp"

    @property
    def Z(self) -> Any:
        """The factors of the rows, as a Dask array."""
        return self.get_axis_table(left=True).to_dask_array(self.get_loading_columns(left=True))

    @property
    def Y(self) -> Any:
        """The factors of the columns, as a Dask array."""
        return self.get_axis_table(left=False).to_dask_array(self.get_loading_columns(left=False))

    @property
    def B(self) -> Array:
        """The mixing matrix: entry (i, j) is the coefficient of row factor i and column factor j in A ≈ Z B Yᵀ."""
        return np.array(self.summary["B"])

    @property
    def factor_labels(self) -> list[str | None]:
        """The best features of each factor, separated by commas, or None. They are set by `features` or `labelled`."""
        return list(self.summary.get("factor_labels") or [None] * self.rank)

    def hubs(self, count: int = 10, *, side: SideName = "nodes") -> Any:
        """Return a DataFrame of the `count` nodes with the largest loadings, in magnitude, on each factor."""
        return to_pandas(self.get_hub_table(count, side))

    def get_members(self, community: int, count: int | None = None, *, side: SideName = "nodes") -> Any:
        """Return a Dask DataFrame of the nodes with one label, by descending magnitude of their `loading` on it.

        Args:
            community: The factor, from 1.
            count: Return only this many members.
            side: "nodes" for the factors Z, or "targets" for Y.
        """
        return build_member_table(self, community, count, _is_row_side(side)).to_dask()

    def get_hub_table(self, count: int, side: SideName = "nodes") -> pa.Table:
        """Return `hubs` as an Arrow table. The table for the largest `count` is cached, to avoid a full scan."""
        is_row_axis = _is_row_side(side)
        cached_count, hub_table = self._hub_cache.get(is_row_axis, (0, None))
        if not 1 <= count <= cached_count:
            columns = self.get_loading_columns(is_row_axis)
            hub_table = select_top_rows(self.get_axis_table(is_row_axis), columns, count, "loading", by_magnitude=True)
            self._hub_cache[is_row_axis] = count, hub_table
        return hub_table.filter(to_arrow(to_numpy(hub_table["rank"]) <= count))

    def best_features(self, features: Any, count: int = 10, *, side: SideName = "nodes") -> Any:
        """Return a DataFrame of the `count` features that most distinguish each factor's nodes from all other nodes.

        Args:
            features: Non-negative edges from nodes to features, or a matrix with rows in the order of `Z`.
            count: The number of features for each factor.
            side: "nodes" for the factors Z, or "targets" for Y.
        """
        is_row_axis = _is_row_side(side)
        return rank_features(self.get_axis_table(is_row_axis), self.get_loading_columns(is_row_axis), features, count)

    def labelled(self, features: Any, count: int = 3) -> VSPResult:
        """Return a copy whose `factor_labels` list the `count` highest-scoring `features` of each factor."""
        check_integer("count", count)
        enter_stage("label")
        labels = join_feature_names(self.best_features(features, count), "factor")
        factor_labels = [labels.get(factor) for factor in range(1, self.rank + 1)]
        return replace(self, summary=self.summary | {"factor_labels": factor_labels})

    def localization(self) -> Localization:
        """Return the inverse participation ratios of the singular vectors, which measure their localisation."""
        return compute_localization(self)

    def transform(self, graph: Any, *, side: SideName = "nodes") -> Any:
        """Return the factors of new rows, as a Dask DataFrame like `nodes`. A fitted row reproduces its factors.

        Args:
            graph: Edges from new nodes to fitted targets, matched by id; edges to other targets are ignored.
                They are read with the options of the fitted graph. Or a `Graph`, which is used as it was read, or a
                matrix whose columns are in the order of `Y`.
            side: With "targets", the new nodes are the columns, and their sources are the fitted rows.
        """
        is_row_axis = _is_row_side(side)
        fitted_graph_summary = self.summary["graph"]
        is_edge_list = not (isinstance(graph, Graph) or is_matrix(graph))
        kind: Kind = "undirected" if fitted_graph_summary["kind"] == "undirected" else "bipartite"
        graph = read_new_edges(graph, kind, self.summary.get("reading", {}), weighted=fitted_graph_summary["weighted"])
        new_axis = graph.rows if is_row_axis else graph.columns
        # Both endpoints of an undirected edge are rows, but a fitted node that only neighbours new nodes has no score.
        needs_score_mask = bool(is_edge_list and graph.kind == "undirected" and new_axis.stored_ids)
        with graph.session("transform", 64 * self.rank) as session:
            loadings, labels, *masks = self._project_graph(graph, session, is_row_axis, needs_score_mask)
        prefix = "z" if is_row_axis else "y"
        table = build_factor_table(new_axis, prefix, loadings, labels, *((["is_scored"], mask) for mask in masks))
        if (centers := self._get_kmeans_centers(is_row_axis)) is not None:
            table = assign_to_centers(table, prefix, centers)
        frame = table.to_dask()
        return frame.map_partitions(_select_scored_rows) if "is_scored" in frame.columns else frame

    def get_loading_columns(self, left: bool) -> list[str]:
        """Return the column names of Z, or of Y if `left` is false."""
        return make_column_names("z" if left else "y", self.rank)

    def get_mixing_matrix(self) -> Array:
        """Return `B`."""
        return self.B

    def get_axis_table(self, left: bool) -> PartitionedTable:
        """Return the table of `nodes` if `left` is true, and otherwise that of `targets`."""
        if left or "targets" in self.tables:
            return self.tables["nodes" if left else "targets"]
        return self.tables["nodes"].map_rows(_convert_nodes_to_targets, self._find_target_order())

    def singular_vectors(self, left: bool) -> tuple[PartitionedTable, list[str]]:
        """Return a table with the left singular vectors (the right ones if `left` is false), and their column names."""
        table = self._get_raw_factors(left)
        vector_columns = make_column_names("u" if left else "v", self.rank)
        coefficients = self._compute_inverse_rotation(left, len(table))
        vectors = table.map_rows(multiply_table_columns, self.get_loading_columns(left), coefficients, vector_columns)
        return vectors, vector_columns

    def get_stored_vectors(self, left: bool) -> tuple[PartitionedTable, list[str], Array]:
        """Return `(table, columns, coefficients)` such that the singular vectors are table[columns] @ coefficients."""
        if self.summary["options"]["recenter"] or self.summary["options"]["renormalize"]:
            return super().get_stored_vectors(left)
        table = self.get_axis_table(left)
        return table, self.get_loading_columns(left), self._compute_inverse_rotation(left, len(table))

    def describe(self) -> str:
        """Return a text summary of the singular values and the factor sizes, with a warning for localised factors."""
        factor_sizes = " ".join(f"{size:,}" for size in self.summary["factor_sizes"])
        unlabeled_count = self.summary["unlabelled"]
        suffix = f" ({unlabeled_count:,} unlabelled)" if unlabeled_count else ""
        lines = [super().describe(), f"nodes in each factor: {factor_sizes}{suffix}"]
        for side, effective_sizes in self.get_effective_sizes().items():
            lines.append(f"effective size in {side}: {' '.join(f'{size:,.0f}' for size in effective_sizes)}")
        lines += [f"factor {factor}: {label!r}" for factor, label in enumerate(self.factor_labels, 1) if label]
        return "\n".join([*lines, *self.describe_localized_factors()])

    def get_effective_sizes(self) -> dict[str, list[float]]:
        """Return each factor's effective node count (Σz²)² / Σz⁴, under "nodes" and, if Y differs from Z, "targets"."""
        effective_sizes: dict[str, list[float]] = {}
        for side in ("nodes", "targets"):
            axis_summary = self._get_axis_summary(is_row_axis=side == "nodes")
            if side in self.tables and "effective_sizes" in axis_summary:  # older results lack the key
                effective_sizes[side] = axis_summary["effective_sizes"]
        return effective_sizes

    def describe_localized_factors(self) -> list[str]:
        """Return a warning for each of "nodes" and "targets" that has factors below both effective size limits."""
        messages = []
        for side, effective_sizes in self.get_effective_sizes().items():
            size_limit = min(_MAX_LOCALIZED_NODE_COUNT, _MAX_LOCALIZED_FRACTION * len(self.tables[side]) / self.rank)
            if labels := [str(label) for label, size in enumerate(effective_sizes, 1) if size < size_limit]:
                subject = f"factors {', '.join(labels)} are" if len(labels) > 1 else f"factor {labels[0]} is"
                messages.append(
                    f"Warning: {subject} localised (effective size in {side} below {size_limit:.3g}), for example on "
                    "a clique, a link farm or an outlying weight. Inspect hubs()."
                )
        return messages

    def _project_graph(
        self, graph: Graph, session: Session, is_row_axis: bool, needs_score_mask: bool
    ) -> list[StoredMatrix]:
        """Project the rows of `graph` (columns unless `is_row_axis`) onto the fitted factors, and save the result.

        Returns the loadings, the labels and, with `needs_score_mask`, a column that flags the nodes with a score.
        """
        rank = self.rank
        options = self.summary["options"]
        axis_summary = self._get_axis_summary(is_row_axis)
        tau = axis_summary["tau"]
        new_axis, fitted_axis = (graph.rows, graph.columns) if is_row_axis else (graph.columns, graph.rows)
        # The columns of `fitted_data` are the `rank` raw factors, the degree, and a flag for the ids that were matched.
        columns = [*self.get_loading_columns(not is_row_axis), "degree"]
        fitted_data = join_to_graph(
            self._get_raw_factors(not is_row_axis), columns, fitted_axis, session, "The new matrix"
        )
        operator = SparseOperator(session, new_axis.tiles, fitted_axis.tiles)
        absolute_tiles = (
            MappedTiles(operator.tiles, to_absolute_weights) if graph.facts.min_weight < 0 else operator.tiles
        )
        degrees = multiply_tiles(absolute_tiles, fitted_data.slice_columns(rank + 1, rank + 2))
        if options["degree_normalize"]:
            fitted_tau = self._get_axis_summary(not is_row_axis)["tau"]
            fitted_scale = fitted_data.slice_columns(rank, rank + 1).map(compute_inverse_sqrt, fitted_tau)
            operator = operator.with_scales(degrees.map(compute_inverse_sqrt, tau), fitted_scale)

        # z = ℓᵀ Y B⁻¹ / d, for a scaled row ℓ and the d rows of the raw factors Y.
        projection = np.linalg.inv(self.B if is_row_axis else self.B.T) / len(self.get_axis_table(not is_row_axis))
        loadings = operator @ (fitted_data.slice_columns(0, rank) @ projection)
        offset = np.array(axis_summary["shift"]) if options["center"] and not options["recenter"] else np.zeros(rank)
        if offset.any():
            loadings = loadings - offset
        scaled_degrees = degrees.map(scale_degrees, tau if options["degree_normalize"] else None)
        member_loadings = np.array(axis_summary.get("member_loadings", np.zeros(rank)))
        labels = loadings.map(compute_hard_labels, scaled_degrees, member_loadings, offset, width=1, dtype=np.int32)
        if options["renormalize"]:
            loadings = loadings * (degrees + tau).map(np.sqrt)
        outputs = [loadings, labels]
        if needs_score_mask:
            outputs.append(degrees.map(_is_scored, fitted_data.slice_columns(rank + 1, rank + 2), dtype=bool))
        return save(outputs)

    def _find_target_order(self) -> Array:
        """Return the permutation with Y = Z[:, order], for a result that stores only Z because A is symmetric."""
        row_rotation = np.array(self._get_axis_summary(is_row_axis=True)["rotation"])
        column_rotation = np.array(self._get_axis_summary(is_row_axis=False)["rotation"])
        return np.asarray((row_rotation.T * self.summary["eigenvalue_signs"] @ column_rotation).argmax(axis=0))

    def _get_kmeans_centers(self, is_row_axis: bool) -> Array | None:
        """Return the k-means centres of the rows or of the columns, or None if the labels are not from k-means."""
        is_derived_from_rows = not is_row_axis and "targets" not in self.tables
        if (centers := self._get_axis_summary(is_row_axis or is_derived_from_rows).get("centres")) is None:
            return None
        order = self._find_target_order() if is_derived_from_rows else np.arange(self.rank)
        return np.array(centers)[np.ix_(order, order)]

    def _compute_inverse_rotation(self, is_row_axis: bool, row_count: int) -> Array:
        """Return Rᵀ / √`row_count`, which maps raw factors back to singular vectors."""
        return np.array(self._get_axis_summary(is_row_axis)["rotation"]).T / np.sqrt(row_count)

    @functools.cached_property
    def _hub_cache(self) -> dict[bool, tuple[int, Any]]:
        """The largest count and its hub table, for each value of `is_row_axis`."""
        return {}

    def _get_axis_summary(self, is_row_axis: bool) -> dict[str, Any]:
        return dict(self.summary["rows" if is_row_axis else "columns"])

    def _get_raw_factors(self, is_row_axis: bool) -> PartitionedTable:
        """Return a lazy table of ids, degrees and raw factors: those before `recenter` and `renormalize`."""
        options = self.summary["options"]
        axis_summary = self._get_axis_summary(is_row_axis)
        table = self.get_axis_table(is_row_axis)
        degree_table = self.tables["target_degrees" if not is_row_axis and "targets" in self.tables else "node_degrees"]
        shift = np.array(axis_summary["shift"]) if options["recenter"] else 0.0
        tau = axis_summary["tau"] if options["renormalize"] else None
        reader = functools.partial(
            _read_raw_factors, table, degree_table, self.get_loading_columns(is_row_axis), shift, tau
        )
        return PartitionedTable(reader, table.lengths, table.directories)


def _is_row_side(side: str) -> bool:
    """Return True if `side` is "nodes" and False if it is "targets". Raises `InputError` for any other value."""
    return get_side_index(side) == 0


def _is_scored(degrees: Array, is_fitted: Array) -> Array:
    """Return a mask of the nodes that `transform` reports: new nodes, and nodes with an edge to a fitted node."""
    return (degrees > 0) | (is_fitted == 0)


def _select_scored_rows(frame: Any) -> Any:
    """Return the rows of `frame` whose `is_scored` is True, without that column."""
    return frame[frame["is_scored"]].drop(columns="is_scored")


def _convert_nodes_to_targets(rows: pa.Table, factor_order: Array) -> pa.Table:
    """Return the rows of `targets` from the same `rows` of `nodes`, given that Y = Z[:, `factor_order`]."""
    shared_columns = [*get_id_columns(rows), "factor"]
    table = rows.select([*shared_columns, *(f"z{index + 1}" for index in factor_order)])
    table = table.rename_columns([*shared_columns, *make_column_names("y", len(factor_order))])
    label_map = np.append(0, np.argsort(factor_order) + 1)
    return add_label_column(table, label_map[get_labels(rows)])


def _read_raw_factors(
    table: PartitionedTable,
    degree_table: PartitionedTable,
    columns: list[str],
    shift: Any,
    tau: float | None,
    start: int,
    stop: int,
    _requested_columns: Any,
) -> pa.Table:
    """Read rows `start` to `stop` of `table`, undoing `renormalize` (by `tau`) and `recenter` (by `shift`)."""
    rows = table.read_rows(start, stop)
    degrees = degree_table.read_rows(start, stop, ["degree"])["degree"]
    factors = to_matrix(rows.select(columns))
    if tau is not None:
        factors *= compute_inverse_sqrt(to_numpy(degrees), tau)[:, None]
    factors -= shift
    return append_matrix(rows.select(["node"]).append_column("degree", degrees), columns, factors)
