"""`sparse_pca` and `euspca` as scikit-learn transformers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ..errors import InputError
from ..spca.data.data_table import DataTable
from ..spca.data.read_table import read_table
from ..spca.euspca import MAX_ITERATIONS, euspca
from ..spca.result import SparseComponents
from ..spca.sparse_pca import sparse_pca
from ..tables.partitioned_table import PartitionedTable
from .base import Estimator
from .graph_input import MAX_EDGE_COLUMNS, get_column_names, is_edge_table


class _SparseComponentsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """The base class of `SparsePCA` and `EUSPCA`, which differ only in `_compute_components`."""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Compute the components of `X`, which has a row for each observation. `y` is ignored."""
        if is_edge_table(X) and len(columns := get_column_names(X)) <= MAX_EDGE_COLUMNS:
            raise InputError(
                f"X has columns {', '.join(columns)}, which suggest an edge list. Pass distfactor.read_graph(X) to "
                "use its adjacency matrix, or X.to_numpy() if the columns are features."
            )
        X = self._prepare_matrix(X, reset=True, ensure_min_samples=2)
        names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        result = self._compute_components(replace(cast(DataTable, read_table(X)), names=names))
        self.result_ = result
        self.components_ = result.loadings
        self._n_features_out = result.rank
        self.explained_variance_ = result.explained_variance
        self.explained_variance_ratio_ = result.explained_variance_ratio
        # `transform` uses an in-memory copy of the result without the fitted rows' scores, so that it can be pickled.
        tables = {name: _load_table_into_memory(result.tables[name]) for name in ("selected", "features")}
        self._model = type(result)(result.summary | {"lazy_features": False, "named": False}, tables)
        return self

    def transform(self, X: Any) -> Any:
        """Return the scores of the rows of `X`, which must have the fitted columns."""
        check_is_fitted(self)
        return self._model.transform(self._prepare_matrix(X, reset=False))

    def inverse_transform(self, X: Any) -> Any:
        """Return the least-squares reconstruction of rows from their scores `X`."""
        check_is_fitted(self)
        return self._model.inverse_transform(X)

    def _compute_components(self, data: DataTable) -> SparseComponents:
        """Return the sparse components of `data`, from `sparse_pca` or `euspca`."""
        raise NotImplementedError


class SparsePCA(_SparseComponentsTransformer):
    """Principal components with `nonzeros` features each, by default the square root of the feature count.

    The parameters are those of `distfactor.sparse_pca`.

    Attributes:
        components_: The loadings, with a row of unit norm for each component.
        explained_variance_: The variance that each component adds to the preceding ones.
        explained_variance_ratio_: `explained_variance_` as a fraction of the total variance.
        result_: The result of `sparse_pca`.
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        nonzeros: int | Sequence[int] | None = None,
        center: bool = True,
        scale: bool = False,
        method: str = "search",
        deflation: str = "schur",
        refine: bool = True,
        time_limit: float = 60.0,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.nonzeros = nonzeros
        self.center = center
        self.scale = scale
        self.method = method
        self.deflation = deflation
        self.refine = refine
        self.time_limit = time_limit
        self.random_state = random_state

    def _compute_components(self, data: DataTable) -> SparseComponents:
        options = self._build_options(sparse_pca)
        if self.nonzeros is None:
            options["nonzeros"] = math.ceil(np.sqrt(data.shape[1]))
        return sparse_pca(data, covariance=False, **options)


class EUSPCA(_SparseComponentsTransformer):
    """Sparse principal components with exactly uncorrelated scores. By default half of the loadings are zero.

    The parameters are those of `distfactor.euspca`, and the attributes are those of `SparsePCA`, plus `penalty_`.
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        penalty: float | None = None,
        nonzero_share: float | None = None,
        center: bool = True,
        scale: bool = False,
        starts: int | None = None,
        max_iterations: int = MAX_ITERATIONS,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.penalty = penalty
        self.nonzero_share = nonzero_share
        self.center = center
        self.scale = scale
        self.starts = starts
        self.max_iterations = max_iterations
        self.random_state = random_state

    def _compute_components(self, data: DataTable) -> SparseComponents:
        options = self._build_options(euspca)
        if self.penalty is None and self.nonzero_share is None:
            options["nonzero_share"] = 0.5
        result = euspca(data, covariance=False, **options)
        self.penalty_ = result.penalty
        return result


def _load_table_into_memory(table: PartitionedTable) -> PartitionedTable:
    return PartitionedTable.from_arrow(table.read_rows(0, len(table)))
