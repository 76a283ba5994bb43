"""The result classes of the sparse PCA methods."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from ..errors import InputError
from ..graph.graph import Graph
from ..io.dataframes import is_dataframe
from ..results.result import Result
from ..storage.arrow import to_numpy
from ..tables.partitioned_table import make_column_names, to_matrix
from ..tables.top_k import find_top_indices
from .cardinality.bounds import Certificate
from .data.dataset import to_data_table
from .data.read_table import is_path, read_table
from .explained_variance import compute_correlations
from .scores import ScoreProjection

_MAX_DISPLAYED_FEATURES = 6
_MAX_RECONSTRUCTION_CHUNK_VALUES = 1 << 24


class SparseComponents(Result):
    """Components whose loadings have exact zeros.

    The tables are `loadings` (the non-zeros), `selected` (the features that any component uses), `features` (every
    feature's mean and its regression on the scores), and `scores` or, for a graph, `nodes`.
    """

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.summary["explained_variance"])

    @property
    def loadings(self) -> np.ndarray:
        """A dense array with a unit row for each component and a column for each feature, built on each access."""
        return self.sparse_loadings.toarray()

    @property
    def sparse_loadings(self) -> scipy.sparse.csr_array:
        """The loadings as a CSR array, whose memory use does not grow with the number of features."""
        selected_loadings = scipy.sparse.csr_array(self._selected_loadings)
        indices = to_numpy(self._selected_features["position"])[selected_loadings.indices]
        return scipy.sparse.csr_array(
            (selected_loadings.data, indices, selected_loadings.indptr), (self.rank, self.summary["features"])
        )

    @property
    def table(self) -> Any:
        """A DataFrame of the non-zeros: `component` (from 1), `feature` and `loading`, largest magnitude first."""
        return self._read_table("loadings").to_pandas()

    @property
    def feature_names(self) -> Any:
        """The column names as a list, or None if there were none. For a graph, a Dask Series of the node ids."""
        if "graph" in self.summary:
            return self.tables["features"].to_dask()["node"]
        return self._read_table("features")["feature"].to_pylist() if self.summary["named"] else None

    @property
    def nonzero_share(self) -> float:
        """The fraction of all loadings that are non-zero."""
        return float(self.summary["nonzero_share"])

    @property
    def explained_variance(self) -> np.ndarray:
        """The adjusted variance of each score: its residual variance after regression on the earlier scores."""
        return np.array(self.summary["explained_variance"])

    @property
    def explained_variance_ratio(self) -> np.ndarray:
        """`explained_variance` as a fraction of the total variance."""
        return np.array(self.summary["explained_variance_ratio"])

    @property
    def regression_variance(self) -> float:
        """The variance of the data that regression on all the scores explains."""
        return float(self.summary["regression_variance"])

    @property
    def regression_variance_ratio(self) -> float:
        """`regression_variance` as a fraction of the total variance."""
        return float(self.summary["regression_variance_ratio"])

    @property
    def score_covariance(self) -> np.ndarray:
        """The covariance matrix of the scores."""
        return np.array(self.summary["score_covariance"])

    @property
    def correlations(self) -> np.ndarray:
        """The correlation matrix of the scores."""
        return compute_correlations(self.score_covariance)

    @property
    def passes(self) -> int:
        """The number of passes over the data."""
        return int(self.summary["passes"])

    @property
    def scores(self) -> Any:
        """The scores of each data row: a NumPy array if the data was in memory, and otherwise a Dask array."""
        name = "nodes" if "nodes" in self.tables else "scores"
        if name not in self.tables:
            raise InputError(
                "scores is unavailable for a fit with covariance=True. Pass the centered data to transform()."
            )
        return self._read_matrix(name, make_column_names("score", self.rank), self.summary["lazy_scores"])

    @property
    def nodes(self) -> Any:
        """For a graph, a Dask DataFrame of `node` and its scores."""
        if "nodes" not in self.tables:
            raise InputError("nodes is available only for graph input. For table input, use scores.")
        return super().nodes

    def transform(self, data: Any) -> Any:
        """Return the scores of the rows of `data`. Table columns are matched by name if the fitted data had names."""
        columns = to_numpy(self._selected_features["position"])
        names = self._selected_features["feature"].to_pylist() if self.summary["named"] else None
        is_matched_by_name = names is not None and (is_dataframe(data) or is_path(data))
        source = read_table(data, columns=names if is_matched_by_name else None)
        if isinstance(source, Graph):
            if self.summary.get("graph", {}).get("fingerprint") != source.facts.fingerprint:
                raise InputError(
                    "data is a different graph from the fitted one, so its nodes have different indices. "
                    "Pass a matrix with the columns of the fitted data."
                )
        elif names is not None and source.names is not None:
            index_by_name = {name: index for index, name in enumerate(source.names)}
            if missing_names := [name for name in names if name not in index_by_name]:
                raise InputError(f"data has no column {missing_names[0]!r}, which a component uses.")
            columns = np.array([index_by_name[name] for name in names])
        elif source.shape[1] != self.summary["features"]:
            raise InputError(
                f"data has {source.shape[1]:,} columns, but the result was fitted with {self.summary['features']:,}."
            )
        mean = to_numpy(self._selected_features["mean"])
        scale_factors = to_numpy(self._selected_features["factor"])
        projection = ScoreProjection(columns, mean, (self._selected_loadings * scale_factors).T)
        return projection.project_table(to_data_table(source))

    def inverse_transform(self, scores: Any) -> Any:
        """Return the least-squares reconstruction of rows from their `scores`, in the units of the input."""
        scores = scores if hasattr(scores, "dask") else np.asarray(scores, np.float64)
        if scores.shape[-1:] != (self.rank,):
            raise InputError(f"scores must have {self.rank} columns, one per component, not the shape {scores.shape}.")
        column_names = ["mean", *make_column_names("slope", self.rank)]
        regression = self._read_matrix("features", column_names, self.summary["lazy_features"])
        if hasattr(regression, "dask") or hasattr(scores, "dask"):
            import dask.array as da

            # The product is dense, so the row count of its chunks is limited by their column count.
            scores = da.asarray(scores)
            chunk_column_count = regression.chunksize[0] if hasattr(regression, "dask") else len(regression)
            if not np.isnan(scores.shape[0]):
                max_rows = _MAX_RECONSTRUCTION_CHUNK_VALUES // chunk_column_count
                scores = scores.rechunk({0: max(1, min(scores.chunksize[0], max_rows))})
        return scores @ regression[:, 1:].T + regression[:, 0]

    def describe(self) -> str:
        """Return a text summary of the explained variance, the largest loadings and the correlations."""
        summary = self.summary
        variance_ratios = self.explained_variance_ratio
        source = "a covariance matrix" if summary["samples"] is None else f"{summary['samples']:,} rows"
        regression_ratio = _format_percent(self.regression_variance_ratio)
        lines = [
            f"{self.method} of rank {self.rank}: {summary['features']:,} features, {source}{self._format_options()}",
            f"explained variance: {_format_percent(variance_ratios.sum())} ({regression_ratio} by regression)",
            f"non-zero loadings: {_format_percent(self.nonzero_share)} ({sum(summary['nonzeros']):,})",
            "component  variance  non-zeros  largest loadings",
        ]
        components = zip(self._selected_loadings, variance_ratios, summary["nonzeros"], strict=True)
        for component_number, (row, ratio, nonzero_count) in enumerate(components, 1):
            largest_loadings = self._format_largest_loadings(row, nonzero_count)
            lines.append(f"{component_number:>9}  {_format_percent(ratio):>8}  {nonzero_count:>9,}  {largest_loadings}")
        if 1 < self.rank <= 12:
            lines.append("correlations of the components:")
            correlations = self.correlations.round(3) + 0.0  # turns -0.0 into 0.0
            lines += ["".join(f"{value:8.3f}" for value in row) for row in correlations]
        elif self.rank > 1:
            lines.append(f"largest correlation of two components: {np.abs(np.triu(self.correlations, 1)).max():.3f}")
        return "\n".join(lines)

    def _format_largest_loadings(self, row: np.ndarray, nonzero_count: int) -> str:
        """Format the feature names and values of the largest magnitudes in a `row` of `_selected_loadings`."""
        names = self._selected_features["feature"]
        indices = find_top_indices(np.abs(row).round(12), _MAX_DISPLAYED_FEATURES)[:nonzero_count].tolist()
        text = ", ".join(f"{_format_name(names[index].as_py())} {row[index]:.3f}" for index in indices)
        return f"{text}, …" if nonzero_count > len(indices) else text

    def _format_options(self) -> str:
        """Return the method-specific suffix of the first line of `describe`."""
        return ""

    @cached_property
    def _selected_features(self) -> pa.Table:
        return self._read_table("selected")

    @cached_property
    def _selected_loadings(self) -> np.ndarray:
        """The loadings, with a column for each row of `_selected_features`."""
        return to_matrix(self._selected_features.select(make_column_names("loading", self.rank))).T

    def _read_table(self, name: str) -> pa.Table:
        return self.tables[name].read_rows(0, len(self.tables[name]))

    def _read_matrix(self, name: str, columns: list[str], lazy: bool) -> Any:
        """Return `columns` of the table `name`, as a Dask array if `lazy` and otherwise as a NumPy array."""
        table = self.tables[name]
        return table.to_dask_array(columns) if lazy else table.read_matrix(0, len(table), columns)


class SparsePCAResult(SparseComponents):
    """Components with fixed numbers of non-zero loadings."""

    method = "sparse-pca"

    @property
    def certificates(self) -> list[Certificate]:
        """The optimality bounds of each sequential component, before joint refinement. The fast method has none."""
        return [Certificate.from_json(record) for record in self.summary["certificates"]]

    def describe(self) -> str:
        """Return a text summary of the explained variance, loadings, correlations and optimality gaps."""
        gaps = [_format_gap(certificate) for certificate in self.certificates]
        qualifier = " before refinement" if self.rank > 1 and self.summary["options"]["refine"] else ""
        return super().describe() + (f"\noptimality gaps{qualifier}: {', '.join(gaps)}" if gaps else "")


class PenalizedComponents(SparseComponents):
    """Components whose zeros come from an L1 penalty."""

    @property
    def penalty(self) -> float:
        """The weight of the 1-norm in the objective."""
        return float(self.summary["penalty"])

    @property
    def objective(self) -> float:
        """The value of the objective at the solution, including the penalty term."""
        return float(self.summary["objective"])

    @property
    def iterations(self) -> int:
        """The number of iterations of the solver run that produced the solution."""
        return int(self.summary["iterations"])

    def _format_options(self) -> str:
        return f", penalty {self.penalty:.6g}"


class EUSPCAResult(PenalizedComponents):
    """Sparse components with exactly uncorrelated scores, by descending variance."""

    method = "euspca"

    @property
    def weights(self) -> np.ndarray:
        """V: the loadings scaled to give scores of variance 1, so that VΣVᵀ = I."""
        return self.loadings / np.sqrt(self.score_covariance.diagonal())[:, None]

    @property
    def stationarity(self) -> float:
        """The largest violation of the first-order conditions, relative to the gradient or the penalty."""
        return float(self.summary["stationarity"])

    @property
    def constraint_violation(self) -> float:
        """The largest magnitude in VΣVᵀ − I."""
        return float(self.summary["constraint_violation"])


class FantopeResult(PenalizedComponents):
    """The leading eigenvectors of a sparse estimate of the projection onto the principal subspace."""

    method = "fantope-pca"

    @property
    def projection(self) -> np.ndarray:
        """The estimated projection matrix, with a row and a column for each feature."""
        return self._read_matrix("projection", make_column_names("p", self.summary["features"]), lazy=False)

    @property
    def upper_bound(self) -> float:
        """An upper bound on the objective over the Fantope."""
        return float(self.summary["upper_bound"])


def _format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with two decimals, or with two significant digits in [1e-9, 1e-3)."""
    return f"{100 * fraction:.2f} %" if fraction >= 1e-3 or fraction < 1e-9 else f"{100 * fraction:.2g} %"


def _format_gap(certificate: Certificate) -> str:
    """Format the optimality gap of `certificate` as a percentage, followed by the name of its smallest bound."""
    suffix = ", numerical" if certificate.numerical else ""
    return f"{_format_percent(certificate.gap)} ({certificate.bound_name}{suffix})"


def _format_name(name: Any) -> str:
    """Return `name` as text, escaped if it has unprintable characters."""
    return str(name) if str(name).isprintable() else repr(name)
