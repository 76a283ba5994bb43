"""Base classes of the estimators: input validation, parameter forwarding and pickling."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import dask
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ..errors import InputError
from ..graph.graph import Graph
from ..graph.ingest.matrices import to_canonical_csr
from ..graph.read_graph import read_graph
from ..options import get_options
from .arrays import is_dask_array
from .graph_input import FittedColumns, is_edge_table


class Estimator(BaseEstimator):
    """An estimator that returns NumPy arrays for in-memory input, and Dask arrays for Dask input or a `Graph`."""

    random_state: Any
    _fitted_columns: FittedColumns

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without `result_` and with lazy attributes loaded, so it needs no work directory files."""
        state = {name: value for name, value in super().__getstate__().items() if name != "result_"}
        if "_fitted_columns" in state:
            state["_fitted_columns"] = self._fitted_columns.load_ids()
        return {name: value.compute() if is_dask_array(value) else value for name, value in state.items()}

    def _prepare_matrix(self, X: Any, *, reset: bool, **check_options: Any) -> Any:
        """Convert `X` to a NumPy, SciPy or Dask array. Record its columns if `reset`, and otherwise check them."""
        is_graph = isinstance(X, Graph)
        if not reset:
            matrix = self._get_fitted_columns().align_adjacency(X) if is_graph else X
            return self._validate_matrix(matrix, reset, check_options)
        matrix = self._validate_matrix(X.adjacency if is_graph else X, reset, check_options)
        self._fitted_columns = FittedColumns.from_graph(X) if is_graph else FittedColumns(matrix.shape[1])
        return matrix

    def _get_fitted_columns(self) -> FittedColumns:
        """Return the columns that `fit` recorded. Raises `InputError` if the estimator was pickled without them."""
        check_is_fitted(self)
        if not hasattr(self, "_fitted_columns"):
            raise InputError(
                f"This {type(self).__name__} was pickled without its column ids, so it cannot match a graph's columns. "
                "Fit it again, or pass a matrix as X."
            )
        return self._fitted_columns

    def _validate_matrix(self, X: Any, reset: bool, check_options: dict[str, Any]) -> Any:
        """Apply scikit-learn's `validate_data` to `X`. For a Dask collection, only the shape and names are checked."""
        if not dask.is_dask_collection(X):
            if hasattr(X, "fill_value") and hasattr(X, "nnz"):  # a pydata sparse array
                X = to_canonical_csr(X)
            X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=np.float64, **check_options)
            return scipy.sparse.csr_array(X) if scipy.sparse.issparse(X) else X
        if X.ndim != 2:
            raise InputError(f"X must have two dimensions, not {X.ndim}.")
        if hasattr(X, "to_dask_array"):  # a Dask DataFrame
            validate_data(self, X.head(0, compute=False)._meta, reset=reset, skip_check_array=True)
            return X.astype(np.float64).to_dask_array(lengths=True)
        if np.isnan(X.shape).any():
            X = X.copy().compute_chunk_sizes()
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _build_options(self, function: Callable[..., Any], exclude: Sequence[str] = ()) -> dict[str, Any]:
        """Return the parameters that are not in `exclude` as type-checked keyword arguments of `function`."""
        options = {
            "rank" if name == "n_components" else name: value
            for name, value in self.get_params().items()
            if name not in exclude
        }
        if not isinstance(self.random_state, numbers.Integral):
            options["random_state"] = int(check_random_state(self.random_state).randint(2**31 - 1))
        for name, value in options.items():
            if value is not None:
                get_options(function)[name].check(value)
        return options


class GraphEstimator(Estimator):
    """An estimator that also accepts an edge table, which it reads as a `Graph`."""

    def read_edges(self, edges: Any) -> Graph:
        """Read `edges` with the fitted graph's options. The result's `nodes` gives the row order of `transform`."""
        return self._get_fitted_columns().read_edges(edges)

    def _convert_edge_table(self, X: Any, *, reset: bool) -> Any:
        """Return `X` as a `Graph` if it is an edge table, and otherwise unchanged. `reset` is True during `fit`."""
        if reset:
            return read_graph(X) if is_edge_table(X) else X
        has_fitted_names = hasattr(self, "_fitted_columns") and self._fitted_columns.has_endpoint_columns(X)
        return self.read_edges(X) if has_fitted_names or is_edge_table(X) else X
