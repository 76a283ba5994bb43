"""`hvsp` as a scikit-learn clusterer of the nodes of a graph."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ..errors import InputError
from ..graph.graph import Graph
from ..hierarchy.hvsp import hvsp
from ..linalg.svd import DEFAULT_MAX_PASSES
from ..options import check_integer
from .arrays import compute_row_degrees, is_dask_array, multiply_by_dense_matrix, read_columns_like
from .base import GraphEstimator


class HVSP(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, GraphEstimator):
    """Communities of a graph, from its square adjacency matrix. The parameters are those of `distfactor.hvsp`.

    With `n_clusters`, the tree is cut to at most `n_clusters` communities.

    Attributes:
        labels_: Each node's index in `communities_`, or −1 if it is in none of them.
        communities_: The communities' paths in the tree.
        tree_: The complete tree.
        result_: The result of `hvsp`.
    """

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        granularity: str | None = None,
        stop: str | None = None,
        depth: int | None = None,
        min_size: int | None = None,
        split: str | None = None,
        regularize: bool = False,
        refine: bool = True,
        tol: float = 1e-4,
        max_passes: int = DEFAULT_MAX_PASSES,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.granularity = granularity
        self.stop = stop
        self.depth = depth
        self.min_size = min_size
        self.split = split
        self.regularize = regularize
        self.refine = refine
        self.tol = tol
        self.max_passes = max_passes
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = True
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the communities of `X`, a square matrix, a graph or an edge table. `y` is ignored."""
        if self.n_clusters is not None:
            check_integer("n_clusters", self.n_clusters)
        X = self._convert_edge_table(X, reset=True)
        matrix = self._prepare_matrix(X, reset=True, ensure_non_negative=True)
        if matrix.shape[0] != matrix.shape[1]:
            raise InputError(f"HVSP requires a square adjacency matrix, but X has shape {matrix.shape}.")
        self.result_ = hvsp(X if isinstance(X, Graph) else matrix, **self._build_options(hvsp, exclude=["n_clusters"]))
        self.tree_ = self.result_.tree
        leaf_count = len(self.tree_.leaves)
        community_count = min(self.n_clusters or leaf_count, leaf_count)
        vertices = self.tree_.cut(communities=community_count)
        self.communities_ = [vertex.path for vertex in vertices]
        self._n_features_out = community_count
        self._volume_fractions = np.array([vertex.volume for vertex in vertices]) / (self.tree_.root.volume or 1)
        label_table = self.result_.build_cut_table(communities=community_count).map_rows(
            _encode_labels, self.communities_
        )
        self.labels_ = read_columns_like(matrix, label_table, ["label"])[:, 0].astype(np.int64)
        return self

    def transform(self, X: Any) -> Any:
        """Return the fraction of each row's weight in each community, for rows `X` of edges to the fitted nodes."""
        check_is_fitted(self)
        X = self._prepare_matrix(self._convert_edge_table(X, reset=False), reset=False, ensure_non_negative=True)
        community_count = len(self.communities_)
        degrees = compute_row_degrees(X)
        if is_dask_array(X):
            community_weights = multiply_by_dense_matrix(X, self.labels_[:, None] == np.arange(community_count))
        else:
            # A tree can have thousands of leaves, so the membership matrix is sparse. Label −1 selects a row of zeros.
            indicators = scipy.sparse.eye_array(community_count + 1, community_count, format="csr")
            community_weights = (scipy.sparse.csr_array(X) @ indicators[np.asarray(self.labels_)]).toarray()
        return community_weights / (degrees + (degrees == 0))

    def predict(self, X: Any) -> Any:
        """Return, for each row of `X`, the community that maximises weight fraction minus volume fraction.

        A row without weight in any community is assigned −1.
        """
        weight_fractions = self.transform(X)
        return np.where(weight_fractions.any(axis=1), (weight_fractions - self._volume_fractions).argmax(axis=1), -1)


def _encode_labels(rows: pa.Table, community_paths: list[str]) -> pa.Table:
    """Return a column `label` with the index in `community_paths` of each row's `community`, or −1."""
    indices = pc.index_in(rows["community"], pa.array(community_paths, rows["community"].type))
    return pa.table({"label": pc.fill_null(indices, -1)})
