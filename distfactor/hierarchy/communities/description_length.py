"""How well the data support a partition: the nats that a block model saves over a model with degrees alone.

All models are degree-corrected. The *planted partition* has one rate between communities, and either one rate within
them or a rate within each. The *block model* has a rate for each pair of communities, and the *tree model* for each
vertex of a tree. A *saving* is a log-likelihood ratio, minus the cost of encoding the rates and the labels. Weights are
counted in `InputGraph.evidence_unit`, so their scale has no effect.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from ..._typing import Array
from ..multilevel.contraction import contract_graph
from ..multilevel.level_graph import InputGraph, LevelGraph
from ..multilevel.move_kernels import Objective
from ..multilevel.workspace import Partition, Workspace
from ..refinement.node_moves import factor_pair_volumes
from ..topology import TreeTopology
from ..vertex_statistics import VertexStatistics


class _Sums(NamedTuple):
    """Sums over the communities with edges. Weights are fractions of the total, and log-likelihoods are per edge.

    A *closed* community is an entire component, and needs no rate to the others. The rest are *open*.
    """

    community_count: float
    node_count: float
    size_term: float  # Σ n ln n over the sizes n
    closed_term: float  # the log-likelihood ratio of the edges in closed communities
    block_term: float  # the log-likelihood ratio of the block model
    open_count: float
    open_volume: float
    squared_volume: float  # Σ volume² over the open communities
    cut: float
    open_term: float  # the log-likelihood ratio of the edges within open communities, with a rate for each


@dataclass(frozen=True)
class Candidate:
    """A partition of the input graph, with its contraction and its fit."""

    partition: Partition
    community_graph: LevelGraph
    # The next two omit the communities that are entire components.
    internal_fraction: float  # the fraction of the weight that lies within communities
    typical_volume: float  # the volume-weighted mean volume of a community, as a fraction of the graph's
    saving: float  # the saving of the planted partition
    block_saving: float  # the saving of the block model
    block_log_likelihood: float
    objective: Objective  # the log-posterior of the planted partition with two fitted rates

    @property
    def score(self) -> float:
        """The saving, plus half of any further saving of the block model, which also rewards non-communities."""
        return (self.saving + max(self.saving, self.block_saving)) / 2


def evaluate_candidate(
    workspace: Workspace,
    graph: InputGraph,
    partition: Partition,
    community_graph: LevelGraph | None = None,
    baseline: Candidate | None = None,
) -> Candidate:
    """Fit the models to `partition` of `graph`. `community_graph` is its contraction, which is computed if None.

    The savings are relative to those of `baseline`, if it is given.
    """
    community_graph = community_graph or contract_graph(workspace, graph, partition)
    partial_sums = workspace.map_batches("fit-models", _sum_terms, len(community_graph.shards), community_graph)
    workspace.processed_entry_count += community_graph.entry_count
    # Rounding removes the dependence on the order of summation.
    sums = _Sums(*(float(f"{value:.10g}") for value in np.sum(partial_sums, axis=0)))
    edge_count = graph.effective_edge_count
    label_cost = _compute_label_cost(sums.community_count, sums.node_count, sums.size_term)
    closed_count = sums.community_count - sums.open_count
    block_cost = _compute_rate_cost(closed_count + sums.open_count * (sums.open_count + 1) / 2, edge_count)
    internal_weight = sums.open_volume - sums.cut
    saving = edge_count * sums.closed_term - _compute_rate_cost(closed_count, edge_count) if closed_count else 0.0
    objective = Objective()
    if sums.open_count:
        internal_rate = internal_weight / sums.squared_volume
        external_rate = sums.cut / max(sums.open_volume**2 - sums.squared_volume, 1e-300)
        saving = -math.inf  # disassortative groups are not communities
        if internal_rate > 1.001 * external_rate:
            uniform_term = internal_weight * math.log(internal_rate)
            saving = edge_count * (sums.closed_term + sums.cut * math.log(external_rate)) + max(
                edge_count * uniform_term - _compute_rate_cost(closed_count + 2, edge_count),
                edge_count * sums.open_term - _compute_rate_cost(sums.community_count + 1, edge_count),
            )
            log_ratio = math.log(internal_rate / external_rate)
            resolution = (internal_rate - external_rate) / log_ratio
            objective = Objective(resolution=resolution, size_prior=graph.evidence_unit / log_ratio)
    log_likelihood = edge_count * sums.block_term
    return Candidate(
        partition=partition,
        community_graph=community_graph,
        internal_fraction=internal_weight / sums.open_volume if sums.open_count else 1.0,
        typical_volume=sums.squared_volume / sums.open_volume if sums.open_count else 1.0,
        saving=saving - label_cost - (baseline.saving if baseline else 0),
        block_saving=log_likelihood - block_cost - label_cost - (baseline.block_saving if baseline else 0),
        block_log_likelihood=log_likelihood - (baseline.block_log_likelihood if baseline else 0),
        objective=objective,
    )


def compute_tree_log_likelihood(graph: InputGraph, topology: TreeTopology, statistics: VertexStatistics) -> float:
    """Return the log-likelihood ratio on `graph` of the tree model of `topology` to that of its components alone."""
    volumes = statistics.volumes / statistics.volumes[0]
    weights = statistics.internal_weights / statistics.volumes[0]
    has_weight = weights > 0
    rates = weights[has_weight] / factor_pair_volumes(topology, volumes).prod(axis=0)[has_weight]
    component_volumes = volumes[(topology.levels == 0) & (topology.is_leaf | topology.is_split)]
    log_likelihood = weights[has_weight] @ np.log(rates) + xlogy(component_volumes, component_volumes).sum()
    return float(graph.effective_edge_count * log_likelihood)


def _compute_label_cost(community_count: float, node_count: float, size_term: float) -> float:
    """Return the nats that encode a partition. `size_term` is the sum of n ln n over the community sizes n."""
    if community_count <= 1:
        return 0.0
    entropy = node_count * math.log(node_count) - size_term
    return entropy + _log_binomial(node_count - 1, community_count - 1) - math.lgamma(community_count + 1)


def _compute_rate_cost(rate_count: float, edge_count: float) -> float:
    """Return the nats that encode how `edge_count` edges divide among `rate_count` rates."""
    return _log_binomial(rate_count + edge_count - 1, edge_count)


def _log_binomial(total: float, selected: float) -> float:
    """Return ln C(`total`, `selected`), extended to real arguments."""
    return math.lgamma(total + 1) - math.lgamma(selected + 1) - math.lgamma(max(total - selected, 0) + 1)


def _sum_terms(community_graph: LevelGraph, shard_indices: range) -> Array:
    """Return the fields of `_Sums` for the communities in `shard_indices`."""
    partial_sums = []
    for lists in community_graph.iter_shards(shard_indices):
        has_edges = lists.sizes > 0
        sizes = lists.sizes[has_edges].astype(np.float64)
        volumes, cuts, weights = (
            values / np.float64(community_graph.total_volume)
            for values in (lists.volumes[has_edges], lists.cuts[has_edges], lists.weights)
        )
        internal = np.maximum(volumes - cuts, 0)
        diagonal_terms = xlogy(internal, internal / volumes**2)
        is_open = cuts > 0
        sums = _Sums(
            community_count=len(sizes),
            node_count=sizes.sum(),
            size_term=xlogy(sizes, sizes).sum(),
            closed_term=diagonal_terms[~is_open].sum(),
            block_term=float(weights @ np.log(weights) + np.sum(diagonal_terms - 2 * xlogy(cuts, volumes))),
            open_count=float(is_open.sum()),
            open_volume=volumes[is_open].sum(),
            squared_volume=np.square(volumes[is_open]).sum(),
            cut=cuts.sum(),
            open_term=diagonal_terms[is_open].sum(),
        )
        partial_sums.append(sums)
    return np.sum(partial_sums, axis=0)
