"""`svd` and `vsp` as scikit-learn transformers of the rows of a matrix."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ..factors.normalization import Scaling, SolverOptions, check_rank
from ..factors.svd import svd
from ..factors.vsp import compute_varimax_factors, vsp
from ..graph.graph import Graph
from ..graph.read_graph import as_graph
from ..linalg.operators import compute_inverse_sqrt
from ..linalg.svd import DEFAULT_MAX_PASSES
from ..tables.partitioned_table import make_column_names
from .arrays import compute_row_degrees, is_dask_array, multiply_by_dense_matrix, read_columns_like
from .base import GraphEstimator


class _SpectralTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, GraphEstimator):
    """The base class of `SVD` and `VSP`, whose scores are a linear function of a degree-normalised row."""

    degree_normalize: bool
    tau_row: float | None
    tau_col: float | None
    center: bool
    result_: Any

    def fit(self, X: Any, y: Any = None) -> Self:
        """Factorise `X`, a matrix, a graph or an edge table. `y` is ignored."""
        self._fit_projection(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Factorise `X`, and return the scores from the factorisation without another product."""
        return self._read_fitted_scores(self._fit_projection(X))

    def transform(self, X: Any) -> Any:
        """Return the scores of the rows of `X`. The columns of a graph or an edge table are matched by id."""
        check_is_fitted(self)
        X = self._prepare_matrix(self._convert_edge_table(X, reset=False), reset=False)
        return self._project_rows(X) - (self._offset if is_dask_array(X) else np.asarray(self._offset))

    def _fit_projection(self, X: Any) -> Any:
        """Factorise `X`, set the projection and the other fitted attributes, and return `X` as a validated matrix."""
        X = self._convert_edge_table(X, reset=True)
        matrix = self._prepare_matrix(X, reset=True)
        graph = X if isinstance(X, Graph) else as_graph(matrix)
        self._projection = self._factorize_graph(graph, matrix)
        self.singular_values_ = self.result_.singular_values
        self.residuals_ = self.result_.residuals
        self._n_features_out = len(self.singular_values_)
        self._tau_row = None
        self._offset = 0.0
        if self.degree_normalize:
            scaling = Scaling(True, self.tau_row, self.tau_col)
            self._tau_row, tau_col = scaling.resolve_taus(graph.facts.degree_sum, graph.shape)
            self._projection = self._projection * _compute_row_scales(matrix.T, tau_col)
        if self.center:
            # Only the column means need a correction. Row means cancel, because each column of a centred V sums to 0.
            self._offset = self._project_rows(matrix).mean(axis=0)
        return matrix

    def _project_rows(self, X: Any) -> Any:
        """Return the scores of the rows of `X` before centring."""
        product = multiply_by_dense_matrix(X, self._projection)
        return product if self._tau_row is None else product * _compute_row_scales(X, self._tau_row)

    def _factorize_graph(self, graph: Graph, X: Any) -> Any:
        """Set `result_` and `components_` from `graph`, and return the matrix that maps a scaled row to its scores."""
        raise NotImplementedError

    def _read_fitted_scores(self, X: Any) -> Any:
        """Return the scores in `result_`, as a Dask array if `X` is one."""
        raise NotImplementedError


class SVD(_SpectralTransformer):
    """The truncated SVD, to a certified residual. The parameters are those of `distfactor.svd`.

    Attributes:
        components_: The right singular vectors, one in each row. The scores are U Σ.
        singular_values_: The singular values, in descending order.
        residuals_: The residual norm of each singular triplet, relative to its singular value.
        result_: The result of `svd`.
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        degree_normalize: bool = False,
        tau_row: float | None = None,
        tau_col: float | None = None,
        center: bool = False,
        tol: float = 1e-4,
        max_passes: int = DEFAULT_MAX_PASSES,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.degree_normalize = degree_normalize
        self.tau_row = tau_row
        self.tau_col = tau_col
        self.center = center
        self.tol = tol
        self.max_passes = max_passes
        self.random_state = random_state

    def _factorize_graph(self, graph: Graph, X: Any) -> Any:
        self.result_ = svd(graph, **self._build_options(svd))
        self.components_ = read_columns_like(X, *self.result_.singular_vectors(left=False)).T
        return self.components_.T

    def _read_fitted_scores(self, X: Any) -> Any:
        return read_columns_like(X, *self.result_.singular_vectors(left=True)) * self.singular_values_


class VSP(_SpectralTransformer):
    """Varimax factors, X ≈ Z B Yᵀ. The parameters are those of `distfactor.vsp`, and `n_components` may be "auto".

    Attributes:
        components_: Yᵀ, with one column factor in each row. The scores are Z.
        mixing_: The mixing matrix B.
        singular_values_: The singular values, in descending order.
        residuals_: The residual norm of each singular triplet, relative to its singular value.
        result_: The result of `vsp`.
    """

    def __init__(
        self,
        n_components: int | str = 2,
        *,
        degree_normalize: bool = True,
        tau_row: float | None = None,
        tau_col: float | None = None,
        center: bool = False,
        kaiser_normalize_u: bool = False,
        kaiser_normalize_v: bool = False,
        tol: float = 1e-4,
        max_passes: int = DEFAULT_MAX_PASSES,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.degree_normalize = degree_normalize
        self.tau_row = tau_row
        self.tau_col = tau_col
        self.center = center
        self.kaiser_normalize_u = kaiser_normalize_u
        self.kaiser_normalize_v = kaiser_normalize_v
        self.tol = tol
        self.max_passes = max_passes
        self.random_state = random_state

    def _factorize_graph(self, graph: Graph, X: Any) -> Any:
        options = self._build_options(vsp)
        scaling = Scaling(*map(options.pop, ["degree_normalize", "tau_row", "tau_col"]))
        solver_options = SolverOptions(*map(options.pop, ["tol", "max_passes", "random_state"]))
        # Unlike `vsp`, allow rank 1 and full rank, which are degenerate for a graph but common in a parameter search.
        check_rank(2 if options["rank"] == "auto" else options["rank"], 1, graph)
        self.result_ = compute_varimax_factors(graph, scaling, solver_options, **options)
        column_table = self.result_.get_axis_table(left=False)
        factors = read_columns_like(X, column_table, make_column_names("y", self.result_.rank))
        self.components_ = factors.T
        self.mixing_ = self.result_.B
        return factors @ np.linalg.inv(self.mixing_) / graph.shape[1]

    def _read_fitted_scores(self, X: Any) -> Any:
        return read_columns_like(X, self.result_.get_axis_table(left=True), make_column_names("z", self.result_.rank))


def _compute_row_scales(X: Any, tau: float) -> Any:
    """Return 1/√(degree + tau) for each row of `X`, as a column."""
    degrees = compute_row_degrees(X)
    if is_dask_array(X):
        return degrees.map_blocks(compute_inverse_sqrt, tau, meta=np.empty((0, 0)))
    return compute_inverse_sqrt(degrees, tau)
