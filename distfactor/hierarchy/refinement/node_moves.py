"""Moves each node to the leaf under which its edges are most likely, which corrects errors of upper-level splits.

The model is a degree-corrected block model on the tree: the expected weight between nodes i and j is dᵢdⱼω, where ω is
the rate of their lowest common ancestor. The model therefore has one rate for each tree vertex, and a
node's log-likelihood in a leaf is a sum along that leaf's path.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ..._typing import Array
from ...engine import StoredMatrix
from ...graph.graph import Graph
from ...runtime.partitioning import RowRange
from ...runtime.progress import Progress
from ..options import HVSPOptions
from ..recursion.assignments import StoredMatrixWriter, read_full_column
from ..topology import TreeTopology
from ..vertex_statistics import NodeAssignment, VertexStatistics, compute_vertex_statistics, plan_task_ranges
from .kernels import build_neighbour_lists, draw_random_mask, move_to_most_likely_leaves
from .rescoring import prune_leaves_and_update_scores

# The limit on refinement rounds. In each round a random half of the nodes may move, and then the other half. Further
# rounds add negligible accuracy, and reduce it where the model is misspecified, as on document-term graphs.
_MAX_ROUNDS = 3
_CONVERGED_MOVE_FRACTION = 1e-3  # the refinement stops when at most this fraction of the nodes moves in a round


@dataclass(frozen=True)
class RefinementResult:
    """The node assignment after the refinement, with its statistics."""

    assignment: NodeAssignment
    statistics: VertexStatistics
    round_count: int
    moved_count: int  # the number of nodes whose final vertex differs from their initial one


@dataclass(frozen=True)
class _TreeBlockModel:
    """The fitted block model, as arrays with a value for each tree vertex."""

    parents: Array
    # The nearest ancestor, or the vertex itself, that is a side of a split with ω below its parent's ω; otherwise −1.
    disassortative_ancestors: Array
    sibling_leaves: Array  # a leaf in the subtree of the sibling
    log_rate_ratios: Array  # log(ω / the parent's ω)
    # The expected weight of a node in this leaf, per unit of degree; infinite unless the vertex is a non-empty leaf.
    expected_weights: Array

    @classmethod
    def from_statistics(
        cls, topology: TreeTopology, statistics: VertexStatistics, mean_weight: float
    ) -> _TreeBlockModel:
        """Fit the rates to `statistics`. Half of `mean_weight` is added to each internal weight, so no rate is 0."""
        parents = topology.parents
        is_leaf = topology.is_leaf
        volumes = np.maximum(statistics.volumes, mean_weight)
        vertex_indices = np.arange(len(topology), dtype=np.int32)
        siblings: Array = topology.children[parents].sum(axis=1, dtype=np.int32) - vertex_indices
        siblings[0] = 0

        first_volumes, second_volumes = factor_pair_volumes(topology, volumes)
        rates = (statistics.internal_weights + mean_weight / 2) / first_volumes / second_volumes
        log_rate_ratios = np.log(rates / rates[parents])
        weights_to_siblings = np.where(parents >= 0, rates[parents] * volumes[siblings], 0)
        expected_weights = topology.accumulate_from_root(weights_to_siblings) + rates * volumes
        is_disassortative = (log_rate_ratios < 0) & topology.is_split_child
        return cls(
            parents=parents,
            disassortative_ancestors=topology.accumulate_from_root(
                np.where(is_disassortative, vertex_indices, -1), np.maximum
            ),
            sibling_leaves=topology.aggregate_subtrees(vertex_indices, np.maximum)[siblings],
            log_rate_ratios=log_rate_ratios,
            expected_weights=np.where(is_leaf & (statistics.sizes > 0), expected_weights, np.inf),
        )


def factor_pair_volumes(topology: TreeTopology, volumes: Array) -> Array:
    """Return two rows whose product is Σ dᵢdⱼ over the ordered node pairs with each lowest common ancestor.

    That sum is volume² in a leaf, and otherwise twice the product of the children's `volumes`.
    """
    return np.where(topology.is_leaf, volumes, volumes[topology.children.T] * [[1], [2]])


def refine_assignment(
    graph: Graph, assignment: NodeAssignment, statistics: VertexStatistics, options: HVSPOptions
) -> RefinementResult:
    """Move the nodes of `assignment` to their most likely leaves, then remove empty leaves and update the scores."""
    vertices, statistics, round_count = move_nodes_between_leaves(graph, assignment, statistics, options.random_state)
    assignment, statistics, moved_count = prune_leaves_and_update_scores(
        graph, assignment, vertices, statistics, options
    )
    return RefinementResult(assignment, statistics, round_count, moved_count)


def move_nodes_between_leaves(
    graph: Graph, assignment: NodeAssignment, statistics: VertexStatistics, random_state: int
) -> tuple[StoredMatrix, VertexStatistics, int]:
    """Move the nodes of `assignment` to their most likely leaves. Return the vertices, statistics and round count."""
    executor = graph.create_executor()
    topology = assignment.topology
    vertices = assignment.vertices
    mean_weight = graph.facts.degree_sum / graph.facts.entry_count
    row_ranges = plan_task_ranges(graph, 4)
    progress = Progress("refine")
    for round_number in range(1, _MAX_ROUNDS + 1):
        model = _TreeBlockModel.from_statistics(topology, statistics, mean_weight)
        directory = executor.create_temporary_directory("refinement")
        seed = random_state * _MAX_ROUNDS + round_number
        moved_count = 0
        for mask_value in (False, True):
            writer = StoredMatrixWriter.from_ranges(directory / f"vertices-{mask_value}", row_ranges, 1, np.int32)
            task = functools.partial(_move_nodes, graph, model, vertices, writer, seed, mask_value)
            moved_count += sum(executor.map("move-nodes", task, row_ranges))
            vertices = writer.matrix
        statistics = compute_vertex_statistics(graph, topology, vertices)
        progress.update(f"round {round_number}, {moved_count:,} nodes moved")
        if moved_count <= _CONVERGED_MOVE_FRACTION * graph.shape[0]:
            break
    return vertices, statistics, round_number


def _move_nodes(
    graph: Graph,
    model: _TreeBlockModel,
    stored_vertices: StoredMatrix,
    writer: StoredMatrixWriter,
    seed: int,
    mask_value: bool,
    rows: RowRange,
) -> int:
    """Reassign each node in `rows` whose random mask equals `mask_value` to its most likely leaf.

    Write the tree vertex of every node in `rows`, and return the number of reassigned nodes.
    """
    vertices = read_full_column(stored_vertices)
    new_vertices = vertices[rows.start : rows.stop].copy()
    moved_count = 0
    for stripe in graph.rows.tiles.iter_stripes(rows):
        is_selected = draw_random_mask(stripe.rows.start, stripe.rows.stop, seed) == mask_value
        moved_count += move_to_most_likely_leaves(
            build_neighbour_lists(stripe, vertices, is_selected),
            new_vertices[stripe.rows.start - rows.start : stripe.rows.stop - rows.start],
            model.parents,
            model.disassortative_ancestors,
            model.sibling_leaves,
            model.log_rate_ratios,
            model.expected_weights,
        )
    writer.write_rows(rows, new_vertices)
    return moved_count
