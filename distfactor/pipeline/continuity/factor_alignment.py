"""Permutes and negates the factors of `svd` or `vsp`, so that each keeps its column and sign from the previous run."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...factors.labels import add_label_column, get_labels
from ...factors.svd import SpectralResult
from ...storage.arrow import to_arrow, to_numpy
from ...tables.partition_join import map_joined
from ...tables.partitioned_table import PartitionedTable, make_column_names, to_matrix
from .change_tables import ChangeEvent

_MIN_MATCH_COSINE = 0.5  # the minimum absolute cosine between a factor and its match in the previous run


@dataclass(frozen=True)
class SignedPermutation:
    """A column permutation with sign flips: output column j is `signs[j]` times input column `order[j]`."""

    order: Array
    signs: Array

    def permute_columns(self, matrix: Any) -> Array:
        """Apply the permutation and the signs to the last axis of `matrix`."""
        return np.asarray(matrix)[..., self.order] * self.signs


def align_factors(result: SpectralResult, previous_result: SpectralResult) -> tuple[SpectralResult, list[ChangeEvent]]:
    """Return `result` with the factor order and signs of `previous_result`, and a change event for each factor."""
    is_vsp = result.method == "vsp"
    cosines = _compute_factor_cosines(
        result.get_axis_table(left=True),
        result.rank,
        previous_result.get_axis_table(left=True),
        previous_result.rank,
        "z" if is_vsp else "u",
    )
    permutation, previous_columns = match_columns(cosines)
    column_pairs = zip(permutation.order, previous_columns.tolist(), strict=True)
    events = []
    for factor_number, (column, previous_column) in enumerate(column_pairs, 1):
        if previous_column < 0:
            events.append(ChangeEvent("factor_born", factor_number))
        else:
            drift = max(0.0, 1 - abs(float(cosines[column, previous_column])))
            events.append(ChangeEvent("factor_kept", factor_number, [previous_column + 1], drift=drift))
    for previous_column in range(previous_result.rank):
        if previous_column not in previous_columns:
            events.append(ChangeEvent("factor_ended", previous_column + 1))
    if is_vsp:
        return _permute_vsp_result(result, previous_result, permutation), events
    return _permute_svd_result(result, permutation), events


def match_columns(cosines: Array) -> tuple[SignedPermutation, Array]:
    """Match current with previous factors, maximizing the sum of the squared `cosines` of the matched pairs.

    `cosines[i, j]` is the cosine between current column i and previous column j.

    Returns the permutation that aligns the current columns, and for each aligned column its previous column, or −1.
    """
    from scipy.optimize import linear_sum_assignment

    rank = len(cosines)
    meets_cosine_threshold = np.abs(cosines) >= _MIN_MATCH_COSINE
    assignment = zip(*linear_sum_assignment(cosines**2 * meets_cosine_threshold, maximize=True), strict=True)
    matches = {
        column: previous_column
        for column, previous_column in assignment
        if meets_cosine_threshold[column, previous_column]
    }
    order = np.full(rank, -1)
    for column, previous_column in matches.items():
        if previous_column < rank:
            order[previous_column] = column
    order[order < 0] = np.setdiff1d(np.arange(rank), order)
    previous_columns = np.array([matches.get(column, -1) for column in order])
    is_negated = (previous_columns >= 0) & (cosines[order, previous_columns] < 0)
    return SignedPermutation(order, np.where(is_negated, -1.0, 1.0)), previous_columns


def _compute_factor_cosines(
    table: PartitionedTable, rank: int, previous_table: PartitionedTable, previous_rank: int, prefix: str
) -> Array:
    """Return the cosines between the factor columns, named by `prefix`, of `table` and those of `previous_table`.

    A node that is absent from a table has the value 0, so a factor supported on new nodes matches no previous factor.
    """
    column_names = make_column_names(prefix, rank)
    previous_column_names = make_column_names(prefix, previous_rank)
    partial_sums = map_joined(
        "match-factors", _compute_inner_products_and_norms, table, column_names, previous_table, previous_column_names
    )
    inner_products, squared_norms = (sum(terms) for terms in zip(*partial_sums, strict=True))
    previous_squared_norms = sum(
        previous_table.map_partitions("measure-factors", _compute_squared_column_norms, previous_column_names)
    )
    return inner_products / np.maximum(np.sqrt(np.outer(squared_norms, previous_squared_norms)), 1e-300)


def _compute_inner_products_and_norms(
    _partition_index: int, rows: pa.Table, previous_values: Array, _is_matched: Array
) -> tuple[Array, Array]:
    """Return the inner products of the columns of `rows` and `previous_values`, and the squared norms of `rows`."""
    return to_matrix(rows).T @ previous_values, _compute_squared_column_norms(rows)


def _compute_squared_column_norms(rows: pa.Table) -> Array:
    """Return the squared Euclidean norm of each column of `rows`."""
    return np.array([values @ values for values in map(to_numpy, rows.columns)])


def _permute_svd_result(result: SpectralResult, permutation: SignedPermutation) -> SpectralResult:
    """Apply `permutation` to the singular triplets of `result`."""
    summary = dict(result.summary)
    for key in ("singular_values", "eigenvalue_signs", "residuals"):
        summary[key] = summary[key] and [summary[key][index] for index in permutation.order]
    prefixes = {"nodes": "u", "targets": "v"}
    tables = {
        name: table.map_rows(permute_factor_columns, prefixes[name], permutation)
        for name, table in result.tables.items()
    }
    return type(result)(summary, tables, result.documents)


def _permute_vsp_result(
    result: SpectralResult, previous_result: SpectralResult, z_permutation: SignedPermutation
) -> SpectralResult:
    """Apply `z_permutation` to the factors Z of `result`, and align its factors Y with those of `previous_result`.

    Only the rotations change. The singular triplets keep their order.
    """
    summary = copy.deepcopy(result.summary)
    tables = dict(result.tables)
    tables["nodes"] = tables["nodes"].map_rows(permute_factor_columns, "z", z_permutation)
    if "targets" in tables:
        previous_targets = previous_result.get_axis_table(left=False)
        cosines = _compute_factor_cosines(tables["targets"], result.rank, previous_targets, previous_result.rank, "y")
        y_permutation, _ = match_columns(cosines)
        tables["targets"] = tables["targets"].map_rows(permute_factor_columns, "y", y_permutation)
    else:
        y_permutation = _derive_y_permutation(summary, z_permutation)
    for axis_summary, permutation in [(summary["rows"], z_permutation), (summary["columns"], y_permutation)]:
        for key in ("rotation", "shift"):
            axis_summary[key] = axis_summary[key] and permutation.permute_columns(axis_summary[key]).tolist()
        for key in ("member_loadings", "effective_sizes"):
            axis_summary[key] = [axis_summary[key][index] for index in permutation.order]
        if "centres" in axis_summary:
            axis_summary["centres"] = permutation.permute_columns(axis_summary["centres"])[permutation.order].tolist()
    summary["B"] = z_permutation.permute_columns(y_permutation.permute_columns(summary["B"]).T).T.tolist()
    for key in summary.keys() & {"factor_sizes", "factor_labels"}:
        summary[key] = [summary[key][index] for index in z_permutation.order]
    return type(result)(summary, tables, result.documents)


def _derive_y_permutation(summary: dict[str, Any], z_permutation: SignedPermutation) -> SignedPermutation:
    """Return the permutation of Y that corresponds to `z_permutation`, for an undirected graph.

    In an undirected graph, each column of Y equals a column of Z, so the two must be negated together.
    """
    z_rotation = np.array(summary["rows"]["rotation"])
    y_rotation = np.array(summary["columns"]["rotation"])
    equal_z_columns = (z_rotation.T * summary["eigenvalue_signs"] @ y_rotation).argmax(axis=0)
    signs_by_input_column = z_permutation.signs[np.argsort(z_permutation.order)]
    return SignedPermutation(z_permutation.order, signs_by_input_column[equal_z_columns[z_permutation.order]])


def permute_factor_columns(rows: pa.Table, prefix: str, permutation: SignedPermutation) -> pa.Table:
    """Apply `permutation` to the factor columns of `rows`, named by `prefix`, and renumber the `factor` labels."""
    column_names = make_column_names(prefix, len(permutation.order))
    permuted_columns = [rows[column_names[index]] for index in permutation.order]
    for name, column, sign in zip(column_names, permuted_columns, permutation.signs, strict=True):
        signed_column = column if sign > 0 else to_arrow(0 - to_numpy(column))  # unary minus would produce -0.0
        rows = rows.set_column(rows.column_names.index(name), name, signed_column)
    if "factor" in rows.column_names:
        label_mapping = np.append(0, np.argsort(permutation.order) + 1)  # 0 stands for no label
        rows = add_label_column(rows, label_mapping[get_labels(rows)])
    return rows
