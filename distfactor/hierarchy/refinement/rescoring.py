"""The last step of the refinement: remove emptied leaves, and estimate the scores that moved nodes lack.

A missing score is predicted by a linear regression on the nodes that did not move; see `kernels.regress_scores`.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ..._typing import Array
from ...engine import StoredMatrix
from ...graph.graph import Graph
from ...runtime.partitioning import RowRange
from ..options import HVSPOptions
from ..recursion.assignments import StoredMatrixWriter, read_full_column
from ..vertex_statistics import NodeAssignment, VertexStatistics, plan_task_ranges
from .kernels import build_neighbour_lists, copy_valid_scores, regress_scores

_MAX_REGRESSION_SAMPLE_SIZE = 20_000  # the approximate limit on the nodes sampled from each leaf


def prune_leaves_and_update_scores(
    graph: Graph,
    initial_assignment: NodeAssignment,
    vertices: StoredMatrix,
    statistics: VertexStatistics,
    options: HVSPOptions,
) -> tuple[NodeAssignment, VertexStatistics, int]:
    """Remove the leaves without nodes in `vertices`, and give each node a score for every split on its new path.

    `vertices` and `statistics` refer to the topology of `initial_assignment`. Returns the new assignment, its
    statistics, and the number of nodes that moved.
    """
    executor = graph.create_executor()
    old_topology = initial_assignment.topology
    sizes = statistics.sizes
    children = old_topology.children
    topology, new_indices = old_topology.rearrange_children(np.where(sizes[children] > 0, children, -1))
    is_kept = (new_indices >= 0) & (new_indices != new_indices[old_topology.parents])  # False if removed or merged
    new_levels = np.where(is_kept & old_topology.is_split_child, topology.levels[new_indices], 0).astype(np.int32)
    mean_degrees = old_topology.aggregate_subtrees(statistics.internal_weights) / np.maximum(sizes, 1)
    regression = _ScoreRegression(
        graph,
        initial_assignment,
        vertices,
        new_levels,
        taus=mean_degrees * (options.split == "hvsp"),
        sampling_strides=1 + sizes // _MAX_REGRESSION_SAMPLE_SIZE,
    )
    row_ranges = plan_task_ranges(graph, 9 * initial_assignment.scores.width + 32)
    partial_equations = np.array(executor.map("fit-scores", regression.sum_normal_equations, row_ranges))
    coefficients = _solve_normal_equations(partial_equations)

    directory = executor.create_temporary_directory("result")
    depth = int(topology.levels.max())
    vertex_writer = StoredMatrixWriter.from_ranges(directory / "vertices", row_ranges, 1, np.int32)
    score_writer = StoredMatrixWriter.from_ranges(directory / "scores", row_ranges, depth, np.float32)
    task = functools.partial(regression.write_assignment, coefficients, new_indices, vertex_writer, score_writer)
    moved_count = sum(executor.map("write-scores", task, row_ranges))
    assignment = NodeAssignment(topology, vertex_writer.matrix, score_writer.matrix)
    return assignment, statistics.remap_vertices(new_indices, len(topology)), moved_count


def _solve_normal_equations(partial_equations: Array) -> Array:
    """Merge the tasks' `partial_equations`, and return each vertex's two ridge coefficients and its maximum score."""
    xx, xy, yy, xs, ys = partial_equations[..., :5].sum(axis=0).T
    ridge = 1e-6 * (xx + yy) + (xx + yy == 0)
    determinant = (xx + ridge) * (yy + ridge) - xy * xy
    slopes = np.array([(yy + ridge) * xs - xy * ys, (xx + ridge) * ys - xy * xs]) / determinant
    return np.column_stack([*slopes, partial_equations[..., 5].max(axis=0)])


@dataclass(frozen=True)
class _ScoreRegression:
    """The tasks that fit and apply the regression of scores on edge weights. Vertex indices refer to `initial`."""

    graph: Graph
    initial: NodeAssignment
    vertices: StoredMatrix  # each node's vertex after the moves
    new_levels: Array  # each vertex's level after pruning, or 0 unless it is a side of a split that remains
    taus: Array  # the degree regulariser of each vertex's split
    sampling_strides: Array  # for each vertex, the fit uses the rows whose index is a multiple of its stride

    def sum_normal_equations(self, rows: RowRange) -> Array:
        """Return the normal equations of each vertex, summed over a sample of `rows`."""
        normal_equations = np.zeros((len(self.taus), 6))
        self._regress_rows(rows, normal_equations, coefficients=np.empty((0, 3)))
        return normal_equations

    def write_assignment(
        self,
        coefficients: Array,
        new_indices: Array,
        vertex_writer: StoredMatrixWriter,
        score_writer: StoredMatrixWriter,
        rows: RowRange,
    ) -> int:
        """Write the final vertices and scores of `rows`, predicting with `coefficients`, and return the move count."""
        row_vertices, scores, moved_count = self._regress_rows(rows, np.empty((0, 6)), coefficients)
        vertex_writer.write_rows(rows, new_indices[row_vertices])
        score_writer.write_rows(rows, scores)
        return moved_count

    def _regress_rows(self, rows: RowRange, normal_equations: Array, coefficients: Array) -> tuple[Array, Array, int]:
        """Accumulate `normal_equations` over `rows` if `coefficients` is empty, or else predict their missing scores.

        Returns the rows' vertices, their scores, and the number of rows that moved.
        """
        topology = self.initial.topology
        parents = topology.parents
        vertices = read_full_column(self.vertices)
        old_vertices = self.initial.vertices.read(rows)[:, 0]
        row_vertices = vertices[rows.start : rows.stop]
        scores = copy_valid_scores(
            self.initial.scores.read(rows), old_vertices, row_vertices, parents, topology.levels, self.new_levels
        )
        if len(coefficients):
            # Scores are missing for moved nodes, and for those that a split on their path left unplaced.
            split_counts = topology.accumulate_from_root(np.sign(self.new_levels))
            is_selected = scores.shape[1] - np.isnan(scores).sum(axis=1) < split_counts[row_vertices]
        else:
            is_selected = np.arange(rows.start, rows.stop) % self.sampling_strides[row_vertices] == 0
        for stripe in self.graph.rows.tiles.iter_stripes(rows):
            span = slice(stripe.rows.start - rows.start, stripe.rows.stop - rows.start)
            regress_scores(
                build_neighbour_lists(stripe, vertices, is_selected[span]),
                row_vertices[span],
                scores[span],
                parents,
                self.new_levels,
                self.taus,
                normal_equations,
                coefficients,
            )
        return row_vertices, scores, int(np.count_nonzero(row_vertices != old_vertices))
