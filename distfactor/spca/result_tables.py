"""The summary and tables of a result: normalized loadings, explained variance, scores and the regression on them."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..engine import save
from ..graph.graph import Graph
from ..results.result import summarize_graph
from ..runtime.progress import enter_stage
from ..storage.arrow import to_arrow
from ..tables.partitioned_table import PartitionedTable, make_column_names
from .covariance.tiled import TiledCovariance
from .covariance.vectors import FeatureVectors
from .data.dataset import Dataset, to_data_table
from .explained_variance import compute_generalized_inverse, decorrelate_scores
from .scores import LazyScores, ScoreProjection

_ZERO_TOLERANCE = 1e-14  # fraction of a row's largest magnitude up to which an entry is a rounding error


def build_result_tables(
    dataset: Dataset, columns: np.ndarray, components: np.ndarray, block: np.ndarray | None
) -> tuple[dict[str, Any], dict[str, PartitionedTable]]:
    """Return the summary and result tables of `components`, the unnormalized loadings on the sorted `columns`.

    `block` is Σ on `columns`, or None if it was not computed.
    """
    enter_stage("tables")
    covariance = dataset.covariance
    rank = len(components)
    mean, scale_factors = covariance.standardization.take_rows(columns).T
    loadings = _normalize_rows(components * (scale_factors != 0))
    products = covariance.multiply_rows(columns, loadings)
    score_covariance = loadings @ (products.take_rows(columns) if block is None else block @ loadings.T)
    score_covariance = (score_covariance + score_covariance.T) / 2
    adjusted_variances, _ = decorrelate_scores(score_covariance)
    score_covariance_inverse = compute_generalized_inverse(score_covariance)
    regression_variance = min(float(np.vdot(score_covariance_inverse, products.compute_gram())), covariance.trace)
    regression = (products @ score_covariance_inverse).map_blocks(
        _unscale_regression, covariance.standardization, rank + 1
    )

    is_selected = loadings.any(axis=0)
    columns = columns[is_selected]
    loadings = loadings[:, is_selected]
    mean = mean[is_selected]
    scale_factors = scale_factors[is_selected]
    names = _normalize_names(dataset.get_column_names(columns))
    tables = {
        "loadings": _build_loadings_table(loadings, names),
        "selected": build_memory_table(
            feature=names, position=columns, mean=mean, factor=scale_factors, **name_columns("loading", loadings.T)
        ),
    }
    if dataset.graph is not None:
        tables |= _build_tiled_tables(dataset, regression, columns, loadings)
    else:
        tables |= _build_local_tables(dataset, regression, ScoreProjection(columns, mean, (loadings * scale_factors).T))

    source = dataset.source
    is_lazy = isinstance(source, Graph) or source.is_lazy
    source_names = None if isinstance(source, Graph) else source.names
    summary = {
        **({"graph": summarize_graph(source)} if isinstance(source, Graph) else {"input": source.input_record}),
        "samples": covariance.sample_count,
        "features": covariance.size,
        "named": source_names is not None and _normalize_names(source_names) == list(source_names),
        "lazy_scores": is_lazy,
        "lazy_features": is_lazy and dataset.graph is not None,
        "nonzeros": np.count_nonzero(loadings, axis=1).tolist(),
        "nonzero_share": len(tables["loadings"]) / (rank * covariance.size),
        "total_variance": covariance.trace,
        "explained_variance": adjusted_variances.tolist(),
        "explained_variance_ratio": (adjusted_variances / covariance.trace).tolist(),
        "regression_variance": regression_variance,
        "regression_variance_ratio": regression_variance / covariance.trace,
        "score_covariance": score_covariance.tolist(),
        "passes": covariance.pass_count,
    }
    return summary, tables


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale `rows` to unit norm and zero their rounding errors. The first of the largest entries becomes positive."""
    magnitudes = np.abs(rows)
    max_magnitudes = magnitudes.max(axis=1, keepdims=True)
    pivots = np.argmax(magnitudes >= max_magnitudes * (1 - 1e-12), axis=1)
    signs = np.sign(rows[np.arange(len(rows)), pivots])[:, None]
    rows = np.where(magnitudes > _ZERO_TOLERANCE * max_magnitudes, rows * signs, 0.0)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1.0)


def _unscale_regression(slopes: np.ndarray, standardization: np.ndarray) -> np.ndarray:
    """Return each feature's mean, followed by its `slopes` on the scores in the units of the input."""
    mean = standardization[:, :1]
    scale_factors = standardization[:, 1:]
    return np.hstack([mean, np.divide(slopes, scale_factors, out=np.zeros(slopes.shape), where=scale_factors != 0)])


def _build_loadings_table(loadings: np.ndarray, names: list[Any]) -> PartitionedTable:
    """Return a row for each non-zero of `loadings`, by component and then by descending magnitude."""
    components, features = np.nonzero(loadings)
    order = np.lexsort((-np.abs(loadings[components, features]), components))
    components = components[order]
    features = features[order]
    return build_memory_table(
        component=components + 1,
        feature=[names[feature] for feature in features.tolist()],
        loading=loadings[components, features],
    )


def _build_tiled_tables(
    dataset: Dataset, regression: FeatureVectors, columns: np.ndarray, loadings: np.ndarray
) -> dict[str, PartitionedTable]:
    """Return the tables `features` and `scores` (`nodes` for a graph) of a tiled `dataset`, backed by files."""
    covariance = dataset.covariance
    graph = dataset.graph
    assert graph is not None and isinstance(covariance, TiledCovariance)
    rank = len(loadings)
    stored_regression, stored_scores = save([regression.tall, covariance.compute_scores(columns, loadings)])
    features = graph.columns.table((["mean", *make_column_names("slope", rank)], stored_regression))
    scores = graph.rows.table((make_column_names("score", rank), stored_scores))
    if isinstance(dataset.source, Graph):
        return {"features": features, "nodes": scores}
    names = None if dataset.source.names is None else _normalize_names(dataset.source.names)
    return {
        "features": features.map_rows(_replace_node_column, names),
        "scores": scores.map_rows(pa.Table.drop_columns, "node"),
    }


def _build_local_tables(
    dataset: Dataset, regression: FeatureVectors, projection: ScoreProjection
) -> dict[str, PartitionedTable]:
    """Return the table `features` and, unless the input was a covariance, `scores` of a `dataset` that is not tiled."""
    covariance = dataset.covariance
    table = to_data_table(dataset.source)
    names = np.arange(covariance.size) if table.names is None else _normalize_names(table.names)
    slope_columns = name_columns("slope", regression.array[:, 1:])
    tables = {"features": build_memory_table(feature=names, mean=regression.array[:, 0], **slope_columns)}
    if covariance.sample_count is not None:
        scores = projection.project_table(table)
        if table.is_lazy:
            tables["scores"] = LazyScores.from_dask_array(scores, covariance.sample_count)
        else:
            tables["scores"] = build_memory_table(**name_columns("score", scores))
    return tables


def _replace_node_column(rows: pa.Table, names: list[Any] | None) -> pa.Table:
    """Rename the column `node` of `rows` to `feature`, and map its indices to `names` unless `names` is None."""
    rows = rows.rename_columns({"node": "feature"})
    return rows if names is None else rows.set_column(0, "feature", pa.array(names).take(rows["feature"]))


def _normalize_names(names: Sequence[Any]) -> list[Any]:
    """Convert `names` to one type for a Parquet column: int if every name is an integer, and otherwise text."""
    if all(isinstance(name, numbers.Integral) and not isinstance(name, bool) for name in names):
        return [int(name) for name in names]
    return [name if isinstance(name, str | bytes) else str(name) for name in names]


def name_columns(prefix: str, matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns of `matrix` under the names `prefix`1, `prefix`2 and so on."""
    return dict(zip(make_column_names(prefix, matrix.shape[1]), matrix.T, strict=True))


def build_memory_table(**columns: Any) -> PartitionedTable:
    """Return a table of one partition over `columns`, which are arrays or lists of equal length."""
    row_count = len(next(iter(columns.values())))
    return PartitionedTable(_MemoryColumnReader(columns), (row_count,))


@dataclass(frozen=True, eq=False)
class _MemoryColumnReader:
    """The reader of an in-memory `PartitionedTable`, which converts the columns to Arrow on demand."""

    columns: dict[str, Any]

    def __call__(self, start: int, stop: int, requested_columns: list[str] | None) -> pa.Table:
        names = requested_columns or list(self.columns)
        return pa.Table.from_arrays([_to_arrow_column(self.columns[name])[start:stop] for name in names], names)


def _to_arrow_column(values: Any) -> pa.Array:
    """Convert an array or a list of `values` to Arrow, as uint64 for a list of integers beyond the int64 range."""
    if isinstance(values, np.ndarray):
        return to_arrow(values)
    is_unsigned = isinstance(values[0], int) and max(values) >= 2**63
    return pa.array(values, pa.uint64() if is_unsigned else None)
