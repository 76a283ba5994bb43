"""Hard labels from factor loadings. Labels start at 1; a node without one has 0 in arrays and null in tables."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import StoredMatrix, Tall
from ..graph.axis import GraphAxis
from ..linalg.operators import compute_inverse_sqrt
from ..storage.arrow import to_arrow, to_numpy
from ..tables.partitioned_table import PartitionedTable, make_column_names, to_matrix

# The contribution to ‖U‖² below which a connected component holds only solver error. One that supports a singular
# vector contributes about 1.
_MIN_ACTIVE_SQUARED_NORM = 1e-3
# The minimum loading for a label is _NEGLIGIBLE_LOADING, clipped to _MEMBER_FRACTIONS times the expected loading of a
# factor member of the same degree. A fixed threshold would leave low-degree nodes unlabelled.
_NEGLIGIBLE_LOADING = 0.01
_MEMBER_FRACTIONS = (0.02, 0.2)


def zero_inactive_components(vectors: Tall, components: Tall) -> Tall:
    """Return `vectors` with exact zeros on the connected `components` where their squared norm is negligible."""
    min_block_squared_norm = _MIN_ACTIVE_SQUARED_NORM / (2 * vectors.axis.bucket_count)
    squared_norms = vectors.reduce(_sum_squares_by_component, components, min_block_squared_norm)
    active_components = [
        component for component, squared_norm in squared_norms.items() if squared_norm >= _MIN_ACTIVE_SQUARED_NORM
    ]
    return vectors.map(_mask_components, components, np.array(active_components))


def scale_degrees(degrees: Array, tau: float | None) -> Array:
    """Return `degrees` / √(`degrees` + `tau`), or `degrees` if `tau` is None because the matrix is not normalised.

    In a degree-corrected block model, a member's loading is proportional to this value.
    """
    return degrees if tau is None else degrees * compute_inverse_sqrt(degrees, tau)


def compute_hard_labels(loadings: Array, scaled_degrees: Array, member_loadings: Array, offset: Array) -> Array:
    """Return the 1-based column of each row's largest loading, or 0 if it is below the minimum for a label.

    Args:
        loadings: One block of loadings, before any renormalisation.
        scaled_degrees: Each node's degree, as scaled by `scale_degrees`.
        member_loadings: For each factor, a typical member's loading per unit of scaled degree.
        offset: For each factor, the constant that centring subtracted, which is not evidence about any node.
    """
    labels = np.zeros(len(loadings), np.int32)
    max_magnitudes = np.zeros(len(loadings), loadings.dtype)
    for label, column in enumerate(loadings.T, 1):
        magnitudes = np.abs(column)
        np.maximum(labels, (magnitudes > max_magnitudes) * np.int32(label), out=labels)
        np.maximum(max_magnitudes, magnitudes, out=max_magnitudes)
    if offset.any():
        max_magnitudes = np.abs(loadings[np.arange(len(labels)), labels - 1] + offset[labels - 1])
    expected_loadings = member_loadings[labels - 1] * scaled_degrees[:, 0]
    threshold = np.clip(_NEGLIGIBLE_LOADING, *(fraction * expected_loadings for fraction in _MEMBER_FRACTIONS))
    return (labels * ((max_magnitudes >= threshold) & (scaled_degrees[:, 0] > 0)))[:, None]


def count_labels(labels: Array, rank: int) -> Array:
    """Count the occurrences of each of the `labels` 0 to `rank`."""
    return np.bincount(labels.ravel(), minlength=rank + 1)


def build_factor_table(
    graph_axis: GraphAxis,
    prefix: str,
    loadings: StoredMatrix,
    labels: StoredMatrix,
    *extra_columns: tuple[list[str], StoredMatrix],
) -> PartitionedTable:
    """Return the ids of `graph_axis` with `labels` as column `factor`, and `loadings` as `prefix`1, `prefix`2, …."""
    loading_columns = make_column_names(prefix, loadings.width)
    table = graph_axis.table((["factor"], labels), (loading_columns, loadings), *extra_columns)
    return table.map_rows(_replace_zero_labels_with_null)


def add_label_column(rows: pa.Table, labels: Array) -> pa.Table:
    """Return `rows` with its column `factor` set to `labels`, and null where a label is 0."""
    column = to_arrow(labels.astype(np.int32, copy=False), labels > 0)
    return rows.set_column(rows.column_names.index("factor"), "factor", column)


def get_labels(rows: pa.Table) -> Array:
    """Return the column `factor` of `rows`, with 0 for null."""
    return to_numpy(rows["factor"]) * to_numpy(rows["factor"].is_valid())


def fit_kmeans_labels(table: PartitionedTable, prefix: str, rank: int) -> tuple[PartitionedTable, Array, Array]:
    """Relabel `table` by k-means on its loadings scaled to unit norm. Returns `(table, label_counts, centers)`.

    Cluster j starts from the mean direction of the nodes that have label j.
    """
    from dask_ml.cluster import KMeans

    columns = make_column_names(prefix, rank)
    partition_sums = table.map_partitions(
        "sum-directions", lambda rows: np.eye(rank + 1)[get_labels(rows)].T @ _compute_directions(rows, columns)
    )
    direction_sums = np.sum(partition_sums, axis=0)[1:]
    norms = np.linalg.norm(direction_sums, axis=1, keepdims=True)
    initial_centers = np.where(norms > 0, direction_sums / np.where(norms, norms, 1), np.eye(rank))
    directions = table.map_rows(_build_direction_table, columns).to_dask_array(columns)
    nonzero_directions = directions.map_blocks(_select_nonzero_rows, dtype=float)
    centers = (
        KMeans(rank, init=initial_centers, tol=1e-8).fit(nonzero_directions.compute_chunk_sizes()).cluster_centers_
    )
    relabeled_table = assign_to_centers(table, prefix, centers)
    partition_counts = relabeled_table.map_partitions("count-labels", lambda rows: count_labels(get_labels(rows), rank))
    return relabeled_table, np.sum(partition_counts, axis=0), centers


def assign_to_centers(table: PartitionedTable, prefix: str, centers: Array) -> PartitionedTable:
    """Replace each non-null label in `table` with that of the nearest of the k-means `centers`."""
    return table.map_rows(_assign_nearest_center, make_column_names(prefix, len(centers)), centers)


def _sum_squares_by_component(block: Array, components: Array, min_sum: float) -> Counter[Any]:
    """Return the sum of squares of `block` by component, omitting non-dominant components below `min_sum`."""
    squared_norms = np.einsum("ij,ij->i", block, block)
    component_ids = components[:, 0]
    # Rows usually belong to one giant component, and excluding it avoids sorting them.
    dominant_id = component_ids[squared_norms.argmax()]
    minor_rows = np.flatnonzero(component_ids != dominant_id)
    minor_ids, inverse = np.unique(component_ids[minor_rows], return_inverse=True)
    minor_sums = np.bincount(inverse, squared_norms[minor_rows], len(minor_ids))
    is_reported = minor_sums >= min_sum
    sums = dict(zip(minor_ids[is_reported].tolist(), minor_sums[is_reported].tolist(), strict=True))
    return Counter({int(dominant_id): float(squared_norms.sum(dtype=np.float64) - minor_sums.sum()), **sums})


def _mask_components(block: Array, components: Array, active_components: Array) -> Array:
    """Zero the rows of `block` whose component is not in `active_components`."""
    is_active = np.isin(components, active_components, kind="sort")
    return block if is_active.all() else block * is_active


def _replace_zero_labels_with_null(rows: pa.Table) -> pa.Table:
    return add_label_column(rows, to_numpy(rows["factor"]))


def _compute_directions(rows: pa.Table, columns: list[str]) -> Array:
    """Return the loadings in `columns` with each row scaled to unit norm, and zeros for unlabelled rows."""
    loadings = to_matrix(rows.select(columns)) * (get_labels(rows) > 0)[:, None]
    norms = np.linalg.norm(loadings, axis=1, keepdims=True)
    return loadings / np.where(norms, norms, 1)


def _build_direction_table(rows: pa.Table, columns: list[str]) -> pa.Table:
    """Return a table of the loadings in `columns`, with unit-norm rows, and zeros for unlabelled rows."""
    return pa.Table.from_arrays([to_arrow(column) for column in _compute_directions(rows, columns).T], columns)


def _select_nonzero_rows(block: Array) -> Array:
    return np.ascontiguousarray(block[block.any(axis=1)])


def _assign_nearest_center(rows: pa.Table, columns: list[str], centers: Array) -> pa.Table:
    """Relabel each labelled row of `rows` with the nearest of `centers` to the direction of its loadings."""
    center_indices = (2 * _compute_directions(rows, columns) @ centers.T - (centers**2).sum(axis=1)).argmax(axis=1)
    return add_label_column(rows, (center_indices + 1) * (get_labels(rows) > 0))
