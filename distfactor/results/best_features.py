"""Ranking of the features that are frequent among the nodes of a factor and rare among the other nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import save
from ..errors import InputError
from ..graph.alignment import join_to_graph
from ..graph.read_graph import as_graph
from ..tables.partitioned_table import PartitionedTable, make_column_names, to_matrix, to_pandas
from ..tables.top_k import select_top_rows


def rank_features(loadings: PartitionedTable, columns: Sequence[str], features: Any, count: int) -> Any:
    """Return a pandas DataFrame of the `count` highest-scoring `features` of each factor.

    The score is √(the feature's loading-weighted mean over the factor's nodes) − √(its mean over the other nodes).

    Args:
        loadings: A node table.
        columns: The columns of `loadings`, one for each factor. A node belongs to the factors where it is positive.
        features: A bipartite graph from nodes to features, or a matrix with a row for each node. Must be non-negative.
        count: The number of features for each factor.
    """
    rank = len(columns)
    graph = as_graph(features, default_kind="bipartite")
    if graph.facts.min_weight < 0:
        raise InputError(f"features must not be negative, but the minimum is {graph.facts.min_weight:g}.")
    weight_sums = sum(loadings.map_partitions("sum-loadings", _sum_membership_weights, columns))
    with graph.session("best-features", 64 * rank) as session:
        joined = join_to_graph(loadings, columns, graph.rows, session, "The features")
        weights = joined.map(_compute_matched_weights, width=2 * rank)
        feature_means = (graph.matrix(session).T @ weights) / np.where(weight_sums, weight_sums, 1)
        (scores,) = save([feature_means.map(functools.partial(_compute_feature_scores, rank=rank), width=rank)])
    names = make_column_names("score", rank)
    top_rows = select_top_rows(graph.columns.table((names, scores)), names, count, "score", by_magnitude=False)
    return to_pandas(top_rows).rename(columns={"node": "feature"})


def join_feature_names(ranked_features: Any, group_column: str) -> dict[Any, str]:
    """Return a label for each value of `group_column`: the names of its `ranked_features` with a positive score."""
    frame = ranked_features[ranked_features["score"] > 0]
    names = frame["name"].fillna(frame["feature"]) if "name" in frame else frame["feature"]
    return dict(names.astype(str).groupby(frame[group_column]).agg(", ".join).to_dict())


def _compute_membership_weights(loadings: Array) -> Array:
    """Return the positive part of `loadings` (members), followed by the indicator of `loadings <= 0` (non-members)."""
    return np.hstack([np.maximum(loadings, 0), loadings <= 0])


def _sum_membership_weights(partition: pa.Table) -> Array:
    """Return the column sums of the member and non-member weights of the loadings in `partition`."""
    return _compute_membership_weights(to_matrix(partition)).sum(axis=0)


def _compute_matched_weights(joined: Array) -> Array:
    """Return the membership weights of the loadings in `joined`, multiplied by its last column, the match indicator."""
    return np.asfortranarray(_compute_membership_weights(joined[:, :-1]) * joined[:, -1:])


def _compute_feature_scores(means: Array, rank: int) -> Array:
    """Return √(member mean) − √(non-member mean), from the first and the last `rank` columns of `means`."""
    return np.sqrt(means[:, :rank]) - np.sqrt(means[:, rank:])
