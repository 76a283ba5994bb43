"""Preconditioned solves in a single task, for graphs that fit in memory and on which iteration converges slowly.

Eliminating a node connects its neighbours in a clique. Approximate Cholesky factorisation (Kyng and Sachdeva) keeps a
random spanning tree of that clique, so the factor stays sparse. It is exact on paths and trees, and it never subtracts,
so weights of any magnitude cause no cancellation. With the factor as the preconditioner, CG takes tens of iterations on
any graph. Directed graphs use SuperLU's incomplete LU factorisation instead.
"""

from dataclasses import dataclass

import numpy as np

from ..._typing import Array
from ...engine import StoredMatrix, Tall, Tiles, save, write_block
from ...kernels.jit import jit_inline, jit_kernel
from ...storage.location import Location
from .correction_problem import CorrectionProblem
from .dirichlet_system import DirichletSystem

_BYTES_PER_ENTRY = 200  # the task's memory for each matrix entry and for each row, including the factor
_RELATIVE_TOL = 1e-12
_MAX_ITERATIONS = 300
_ILU_FILL_FACTOR = 8
_NEXT, _TARGET = range(2)  # the columns of `half_edges`
_PREVIOUS, _KEY = 1, 2  # with `_NEXT`, the columns of `queue`


def can_factorize_in_one_task(system: DirichletSystem) -> bool:
    """Return whether `system` and its factor fit the memory of a single task."""
    row_bytes = _BYTES_PER_ENTRY + 32 * system.free_mask.width
    transitions = system.transitions
    required_bytes = row_bytes * transitions.tiles.rows.size + _BYTES_PER_ENTRY * transitions.entry_count
    # No other task of the session runs concurrently, so this task gets the memory of all threads, `usable_bytes` / 3.
    # The session's blocks use the remainder.
    return required_bytes <= system.free_mask.session.executor.resources.usable_bytes // 3


def solve_with_factorization(problem: CorrectionProblem) -> Tall:
    """Return an approximate solution of `problem`, computed in one task with a sparse factor as the preconditioner."""
    b = problem.b
    system = problem.system
    transitions = system.transitions
    executor = b.session.executor
    directory = executor.create_temporary_directory("elimination")
    inputs = save([matrix.map(np.asarray) for matrix in (b, system.free_mask, transitions.degrees)], directory)
    task = _FactorizationTask(transitions.tiles, transitions.is_reversible, inputs, system.discounts, directory / "x")
    executor.map("eliminate", _FactorizationTask.solve_columns, [task])
    solution = StoredMatrix(task.output_prefix, b.axis, b.width, b.dtype, (0,))
    return solution.open(b.session).map(np.ascontiguousarray)


@dataclass(frozen=True)
class _FactorizationTask:
    """A `DirichletSystem` and its right-hand sides in files, so that any worker can solve it."""

    tiles: Tiles
    is_reversible: bool
    inputs: list[StoredMatrix]  # b, the free mask and the degrees
    discounts: Array
    output_prefix: Location

    def solve_columns(self) -> None:
        """Load the entire matrix, solve the system of each column, and write the solutions to `output_prefix`."""
        (rows,) = self.tiles.rows.split(1)
        sources, targets, weights = self.tiles.load(rows, [range(self.tiles.columns.bucket_count)]).to_coordinates()
        weights = np.ones(len(sources)) if weights is None else weights.astype(np.float64)
        b, free_masks, degree_columns = (matrix.read(rows) for matrix in self.inputs)
        x = np.zeros(b.shape)
        for column, discount in enumerate(self.discounts):
            is_free = free_masks[:, column]
            degrees = degree_columns[:, column % degree_columns.shape[1]]
            # Select the edges between free nodes, and each undirected edge only once.
            is_interior = is_free[sources] & is_free[targets] & ((sources < targets) | (not self.is_reversible))
            endpoints = sources[is_interior], targets[is_interior]
            interior_weights = discount * weights[is_interior]
            with np.errstate(all="ignore"):  # refinement rejects a correction that overflows, by its residual
                if self.is_reversible:
                    # Multiplied by the degrees, the system is a Laplacian plus a non-negative diagonal.
                    boundary_weights = np.bincount(sources, weights * ~is_free[targets], rows.size)
                    diagonal_excess = np.where(is_free, discount * boundary_weights + (1 - discount) * degrees, 1)
                    scaled_b = degrees * b[:, column]
                    x[:, column] = _solve_laplacian_system(*endpoints, interior_weights, diagonal_excess, scaled_b)
                else:
                    probabilities = interior_weights / degrees[endpoints[0]]
                    x[:, column] = _solve_directed_system(*endpoints, probabilities, b[:, column])
        write_block(x, rows, self.output_prefix, x.dtype)


def _solve_directed_system(sources: Array, targets: Array, probabilities: Array, b: Array) -> Array:
    """Solve (I − P) x = `b` by GMRES with an incomplete LU preconditioner, for P in coordinate form."""
    from scipy.sparse import csc_array, eye_array
    from scipy.sparse.linalg import LinearOperator, gmres, spilu

    size = len(b)
    system_matrix = eye_array(size, format="csc") - csc_array((probabilities, (sources, targets)), (size, size))
    try:
        factor = spilu(system_matrix, drop_tol=1e-10, fill_factor=_ILU_FILL_FACTOR, diag_pivot_thresh=0)
    except RuntimeError:  # the matrix is singular in float64
        return np.zeros(size)
    preconditioner = LinearOperator(system_matrix.shape, factor.solve, dtype=float)
    return gmres(
        system_matrix, b, M=preconditioner, rtol=_RELATIVE_TOL**0.5, restart=_MAX_ITERATIONS // 10, maxiter=10
    )[0]


def _solve_laplacian_system(sources: Array, targets: Array, weights: Array, diagonal_excess: Array, b: Array) -> Array:
    """Solve (L + diag(`diagonal_excess`)) x = `b` by preconditioned CG, for the Laplacian L of the weighted edges."""
    from scipy.sparse.linalg import LinearOperator, cg

    size = len(b)
    order, pivots, offsets, neighbors, multipliers = _factorize_laplacian(
        sources, targets, weights.copy(), diagonal_excess.copy()
    )
    # CG runs in the order of elimination, in which the substitutions are sequential and neighbours are often close.
    steps = np.empty(size, np.int64)
    steps[order] = np.arange(size)
    laplacian_terms = steps[sources], steps[targets], weights, diagonal_excess[order]
    factor = pivots, offsets, steps[neighbors], multipliers
    laplacian = LinearOperator((size, size), lambda x: _multiply_laplacian(*laplacian_terms, x), dtype=float)
    preconditioner = LinearOperator((size, size), lambda r: _solve_factored_system(*factor, r.copy()), dtype=float)
    return cg(laplacian, b[order], M=preconditioner, rtol=_RELATIVE_TOL, maxiter=_MAX_ITERATIONS)[0][steps]


@jit_kernel
def _multiply_laplacian(sources: Array, targets: Array, weights: Array, diagonal_excess: Array, x: Array) -> Array:
    """Return (L + diag(`diagonal_excess`)) @ `x`, for the Laplacian L of the weighted edges."""
    product = diagonal_excess * x
    for edge in range(len(sources)):
        source, target = sources[edge], targets[edge]
        flow = weights[edge] * (x[source] - x[target])  # subtracting first avoids rounding errors of order |x|
        product[source] += flow
        product[target] -= flow
    return product


@jit_inline
def _link_half_edge(half_edges: Array, heads: Array, half_edge: int, node: int, target: int) -> None:
    """Insert `half_edge`, which leads to `target`, at the head of the adjacency list of `node`."""
    half_edges[half_edge, _TARGET] = target
    half_edges[half_edge, _NEXT] = heads[node]
    heads[node] = half_edge


@jit_inline
def _enqueue_node(queue: Array, bucket_heads: Array, node: int, edge_count: int) -> int:
    """Insert `node` at the head of the bucket for `edge_count`, and return that bucket's key."""
    key = min(edge_count, len(bucket_heads) - 1)
    queue[node, _KEY] = key
    queue[node, _NEXT] = bucket_heads[key]
    queue[node, _PREVIOUS] = -1
    if bucket_heads[key] >= 0:
        queue[bucket_heads[key], _PREVIOUS] = node
    bucket_heads[key] = node
    return key


@jit_inline
def _dequeue_node(queue: Array, bucket_heads: Array, node: int) -> None:
    """Remove `node` from the doubly linked list of its bucket."""
    successor, predecessor = queue[node, _NEXT], queue[node, _PREVIOUS]
    if predecessor >= 0:
        queue[predecessor, _NEXT] = successor
    else:
        bucket_heads[queue[node, _KEY]] = successor
    if successor >= 0:
        queue[successor, _PREVIOUS] = predecessor


@jit_kernel
def _factorize_laplacian(sources: Array, targets: Array, weights: Array, diagonal_excess: Array) -> tuple[Array, ...]:
    """Return the approximate Cholesky factor of a Laplacian, eliminating nodes in minimum-degree order.

    The result is `(order, pivots, offsets, neighbors, multipliers)`. Step k eliminates node `order[k]` with
    `pivots[k]`, and its column of the factor is the range `offsets[k]:offsets[k + 1]` of the last two arrays.
    Overwrites `weights` and `diagonal_excess`.
    """
    np.random.seed(0)  # noqa: NPY002  (this seeds Numba's thread-local generator)
    node_count = len(diagonal_excess)
    # Edge e has the half-edges 2e and 2e + 1, one in the list of each endpoint. A removed one has the target -1.
    half_edges = np.empty((2 * len(sources), 2), np.int64)
    heads = np.full(node_count, -1)
    edge_counts = np.zeros(node_count, np.int64)
    for edge in range(len(sources)):
        _link_half_edge(half_edges, heads, 2 * edge, sources[edge], targets[edge])
        _link_half_edge(half_edges, heads, 2 * edge + 1, targets[edge], sources[edge])
        edge_counts[sources[edge]] += 1
        edge_counts[targets[edge]] += 1
    queue = np.empty((node_count, 3), np.int64)  # a bucket queue, whose keys are edge counts
    bucket_heads = np.full(node_count + 1, -1)
    for node in range(node_count):
        _enqueue_node(queue, bucket_heads, node, edge_counts[node])

    order = np.empty(node_count, np.int64)
    pivots = np.empty(node_count)
    offsets = np.zeros(node_count + 1, np.int64)
    factor_neighbors = [0][:0]  # an empty list whose element type Numba can infer
    multipliers = [0.0][:0]
    neighbor_half_edges = np.full(node_count, -1)  # the half-edge from the current node to each neighbour
    neighbor_buffer = np.empty(node_count, np.int64)
    min_key = 0
    for step in range(node_count):
        while bucket_heads[min_key] < 0:
            min_key += 1
        node = bucket_heads[min_key]
        _dequeue_node(queue, bucket_heads, node)

        # List the node's neighbours, and merge parallel edges.
        neighbor_count = 0
        half_edge = heads[node]
        while half_edge >= 0:
            endpoint = half_edges[half_edge, _TARGET]
            if endpoint >= 0 and neighbor_half_edges[endpoint] < 0:
                neighbor_half_edges[endpoint] = half_edge
                neighbor_buffer[neighbor_count] = endpoint
                neighbor_count += 1
            elif endpoint >= 0:
                weights[neighbor_half_edges[endpoint] >> 1] += weights[half_edge >> 1]
                half_edges[half_edge ^ 1, _TARGET] = -1
                edge_counts[endpoint] -= 1
            half_edge = half_edges[half_edge, _NEXT]

        # Append the node's column to the factor, and connect its neighbours with a random tree.
        neighbor_weights = weights[neighbor_half_edges[neighbor_buffer[:neighbor_count]] >> 1]
        weight_order = np.argsort(neighbor_weights)
        neighbors = neighbor_buffer[weight_order]
        neighbor_weights = neighbor_weights[weight_order]
        cumulative_weights = np.cumsum(neighbor_weights)
        pivot = diagonal_excess[node] + neighbor_weights.sum()
        for index, neighbor in enumerate(neighbors):
            multiplier = neighbor_weights[index] / pivot
            half_edge = neighbor_half_edges[neighbor]
            neighbor_half_edges[neighbor] = -1
            factor_neighbors.append(neighbor)
            multipliers.append(multiplier)
            diagonal_excess[neighbor] += diagonal_excess[node] * multiplier
            if index + 1 < neighbor_count:
                # One edge, sampled by weight, replaces the clique's edges to all neighbours after `index`. It reuses
                # the edge from `node` to `neighbor`, whose other half is already in the list of `neighbor`.
                remaining_weight = cumulative_weights[-1] - cumulative_weights[index]
                sampled_weight = cumulative_weights[index] + np.random.random() * remaining_weight  # noqa: NPY002
                sampled_index = np.searchsorted(cumulative_weights, sampled_weight)
                sampled_neighbor = neighbors[min(max(sampled_index, index + 1), neighbor_count - 1)]
                weights[half_edge >> 1] = max(remaining_weight * multiplier, 1e-300)
                half_edges[half_edge ^ 1, _TARGET] = sampled_neighbor
                _link_half_edge(half_edges, heads, half_edge, sampled_neighbor, neighbor)
                edge_counts[sampled_neighbor] += 1
            else:
                half_edges[half_edge ^ 1, _TARGET] = -1
                edge_counts[neighbor] -= 1
            _dequeue_node(queue, bucket_heads, neighbor)
            min_key = min(min_key, _enqueue_node(queue, bucket_heads, neighbor, edge_counts[neighbor]))
        order[step] = node
        pivots[step] = pivot
        offsets[step + 1] = len(multipliers)
    return order, pivots, offsets, np.array(factor_neighbors), np.array(multipliers)


@jit_kernel
def _solve_factored_system(pivots: Array, offsets: Array, neighbors: Array, multipliers: Array, x: Array) -> Array:
    """Solve in place for the right-hand side `x` by substitution. `x` and `neighbors` are in elimination order."""
    for step in range(len(x)):
        value = x[step]
        for index in range(offsets[step], offsets[step + 1]):
            x[neighbors[index]] += multipliers[index] * value
    for step in range(len(x) - 1, -1, -1):
        value = x[step] / pivots[step]
        for index in range(offsets[step], offsets[step + 1]):
            value += multipliers[index] * x[neighbors[index]]
        x[step] = value
    return x
