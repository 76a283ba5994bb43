"""Estimates of the memory, disk and network traffic of a factorisation, from the engine's placement rules."""

from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from ..engine import Placement, Session, TaskExecutor, limit_threads_to_memory
from ..graph.graph import Graph
from ..graph.placement.selection import find_reordering
from ..graph.read_graph import as_graph
from ..linalg.eigen.block_lanczos import choose_basis_size, choose_block_width
from ..linalg.svd import choose_itemsize, estimate_basis_bytes
from ..options import check_fraction, check_integer, validate_options
from ..runtime.config import parse_byte_count
from ..runtime.partitioning import Resources
from .normalization import check_rank


@dataclass(frozen=True)
class ResourcePlan:
    """The result of `plan`. Sizes are in bytes, and a pass is one product with `block_width` columns."""

    rank: int
    resources: Resources
    grid: tuple[int, int]  # the shape of the process grid
    block_count: int
    block_width: int
    data_per_worker: int  # the peak size of tiles and tall matrices, in memory or spilled
    memory_per_worker: int
    spilled_per_worker: int
    work_directory_bytes: int  # the graph store and two checkpoints
    network_per_pass: int
    placement: str | None = None  # "id" or "communities", if the solver uses the placement of the store

    @property
    def network_per_worker(self) -> int:
        """The mean number of bytes that a worker receives in one pass. It sends the same mean number."""
        return self.network_per_pass // (self.grid[0] * self.grid[1])

    def __str__(self) -> str:
        resources = self.resources
        memory_limit = format_bytes(resources.memory_limit)
        network_per_worker = format_bytes(self.network_per_worker)
        values_by_label = {
            "workers": f"{resources.worker_count} × {resources.thread_count} thread(s), {memory_limit} each",
            "grid": f"{self.grid[0]} × {self.grid[1]}, {self.block_count} blocks, {self.block_width} columns per pass",
            "placement": f"by {self.placement}" if self.placement else "none",
            "tiles and basis": f"{format_bytes(self.data_per_worker)} per worker",
            "memory": f"{format_bytes(self.memory_per_worker)} per worker",
            "local disk": f"{format_bytes(self.spilled_per_worker)} per worker",
            "work directory": format_bytes(self.work_directory_bytes),
            "network per pass": f"{format_bytes(self.network_per_pass)}, {network_per_worker} per worker",
        }
        return "\n".join(
            [f"plan for rank {self.rank}", *(f"  {name:<18}{value}" for name, value in values_by_label.items())]
        )


@validate_options
def plan(
    graph: Any, rank: int, *, workers: int | None = None, memory_limit: str | int | None = None, tol: float = 1e-4
) -> ResourcePlan:
    """Estimate the memory, disk and network traffic of `svd` or `vsp`. Raises `ResourceError` if memory is too low.

    Args:
        graph: A graph, or anything that `read_graph` reads.
        rank: The rank of the factorisation.
        workers: The number of single-threaded workers to plan for. By default, the active cluster or this machine.
        memory_limit: The memory limit of each worker.
        tol: The solver's tolerance. Below 2e-5 the solver needs float64.
    """
    check_rank(rank, 1)
    check_fraction("tol", tol)
    if workers is not None:
        check_integer("workers", workers)
    graph = as_graph(graph)
    check_rank(rank, 1, graph)
    available_resources = TaskExecutor().resources
    worker_count = workers or available_resources.worker_count
    thread_count = 1 if workers else available_resources.thread_count
    if memory_limit:
        worker_bytes = parse_byte_count(memory_limit)
    else:
        worker_bytes = available_resources.memory_limit * available_resources.worker_count // worker_count
    return _estimate_resources(graph, rank, tol, Resources(worker_count, thread_count, worker_bytes))


def create_solver_session(name: str, graph: Graph, rank: int, tol: float) -> Session:
    """Return a session for an SVD of `graph`. Raises `ResourceError` if the SVD exceeds worker memory and disk."""
    executor = graph.create_executor()
    if spilled_bytes := _estimate_resources(graph, rank, tol, executor.resources).spilled_per_worker:
        executor.check_spill_space(spilled_bytes, f"Rank {rank} on this graph")
    return Session(graph.estimate_bucket_bytes(estimate_basis_bytes(rank, tol)), executor, name)


def _estimate_resources(graph: Graph, rank: int, tol: float, resources: Resources) -> ResourcePlan:
    """Return the plan for an SVD of `graph` on `resources`, from the graph's metadata alone."""
    rows = graph.rows.axis
    columns = graph.columns.axis
    is_symmetric = graph.kind == "undirected"
    tile_bytes = graph.facts.stored_bytes
    bucket_bytes = graph.estimate_bucket_bytes(estimate_basis_bytes(rank, tol))
    placement = Placement(limit_threads_to_memory(resources, bucket_bytes, f"Rank {rank}"), bucket_bytes)
    resources = placement.resources
    worker_count = placement.worker_count
    grid_width = placement.choose_grid_width(rows, columns)
    reordering = find_reordering(graph, placement)
    blocks = placement.get_blocks(reordering.tiles.rows if reordering else rows)

    min_axis_size, max_axis_size = sorted([rows.size, columns.size])
    width = choose_block_width(rank)
    itemsize = choose_itemsize(rank, tol, rows.size + columns.size)
    network_bytes = placement.count_rows_moved(rows, columns, grid_width) * width * itemsize
    if reordering:
        grid_width = 1
        boundary_rows = reordering.estimate_boundary_rows(worker_count)
        # A solve also permutes its start and its result, multiplies the result, and sends the uint32 indices of the
        # rows that each of those needs. These bytes are averaged over a typical pass count.
        permuted_values = min_axis_size * (width + rank) + (0 if is_symmetric else max_axis_size * rank)
        permuted_bytes = (permuted_values * itemsize + 4 * (rows.size + columns.size)) * (worker_count - 1)
        result_bytes = boundary_rows * (rank * itemsize + 4) * (1 if is_symmetric else 2)
        one_time_bytes = permuted_bytes // worker_count + result_bytes
        network_bytes = boundary_rows * width * itemsize + one_time_bytes // (16 + 2 * rank)
    basis_bytes = min_axis_size * (choose_basis_size(rank, width) + 2 * width) * itemsize
    vector_bytes = (2 * min_axis_size if is_symmetric else 2 * min_axis_size + 3 * max_axis_size) * rank * itemsize
    degree_bytes = 8 * (rows.size if is_symmetric else rows.size + columns.size)

    data_bytes = (tile_bytes + basis_bytes + vector_bytes + network_bytes) // worker_count
    # The block store reserves half of its budget for transient blocks, such as those sent over the network.
    half_budget = resources.resident_bytes // 2
    resident_bytes = min(data_bytes, half_budget + min(network_bytes // worker_count, half_budget))
    spilled_bytes = data_bytes - resident_bytes
    working_set_bytes = max(len(block.buckets) for block in blocks) * bucket_bytes * resources.thread_count
    return ResourcePlan(
        rank=rank,
        resources=resources,
        grid=(worker_count // grid_width, grid_width),
        block_count=len(blocks),
        block_width=width,
        data_per_worker=data_bytes,
        memory_per_worker=resources.process_bytes + resident_bytes + (working_set_bytes if spilled_bytes else 0),
        spilled_per_worker=spilled_bytes,
        work_directory_bytes=tile_bytes + degree_bytes + 2 * basis_bytes,
        network_per_pass=network_bytes,
        placement=reordering.method if reordering else None,
    )
