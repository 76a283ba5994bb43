"""Graphs from SciPy, NumPy, pydata sparse and Dask arrays. A matrix keeps its values and its row order."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...engine import TaskExecutor, partition_by_weight
from ...errors import InputError
from ...limits import MAX_NODES, check_limit
from ...runtime.partitioning import AxisPartition
from ...runtime.progress import track_progress
from ..graph import Graph
from ..metadata import Kind
from .build_store import build_graph_store, scatter_edges
from .edge_shuffle import Coordinates, EdgeShuffle, ShuffleOutput
from .symmetry import symmetrize_dask_array_if_close, symmetrize_if_close
from .validation import check_weight_range

_MAX_BATCH_ENTRIES = 1 << 22


def is_matrix(data: Any) -> bool:
    """Return whether `data` is an array of any library: it has a shape and a dtype."""
    return hasattr(data, "shape") and hasattr(data, "dtype")


@track_progress("load")
def build_from_matrix(matrix: Any, kind: Kind | None) -> Graph:
    """Build a temporary store from `matrix`. If `kind` is None, it is inferred from shape and symmetry."""
    check_matrix(matrix, kind)
    dtype = matrix.dtype
    row_count, column_count = map(int, matrix.shape)
    is_square = row_count == column_count
    is_dask_array = hasattr(matrix, "dask")
    if is_dask_array:
        executor = TaskExecutor()
        # The number of non-zeros is unknown, so this estimate sizes the buckets.
        entry_count = min(row_count * column_count, matrix.npartitions * 1_000_000, 100 * max(row_count, column_count))
    else:
        matrix = to_canonical_csr(matrix)
        executor = TaskExecutor(entry_count=matrix.nnz)
        entry_count = matrix.nnz
    directory = executor.create_temporary_directory("graph")
    with executor.open_scratch_directory("shuffle") as scratch:
        rows = AxisPartition.choose(row_count, entry_count)
        columns = AxisPartition.choose(column_count, entry_count)
        shuffle = EdgeShuffle(scratch, rows, columns, undirected=False, detect_symmetry=is_square)
        if is_dask_array:
            outputs = _scatter_dask_array(executor, shuffle, matrix)
        else:
            outputs = _scatter_csr(executor.to_in_process(), shuffle, matrix)
        is_symmetric = is_square and sum(output.asymmetry_checksum for output in outputs) % 2**64 == 0
        if is_square and not is_symmetric and kind in (None, "undirected") and dtype.kind == "f":
            if is_dask_array:
                symmetric_matrix = symmetrize_dask_array_if_close(executor, matrix, to_canonical_csr)
            else:
                symmetric_matrix = symmetrize_if_close(matrix, dtype)
            if symmetric_matrix is not None:
                return build_from_matrix(symmetric_matrix, "undirected")
        kind = choose_kind(kind, is_square, is_symmetric)
        is_weighted = any(output.is_weighted for output in outputs)
        graph = build_graph_store(executor, directory, shuffle, outputs, kind, "sum" if is_weighted else "once")
    return replace(graph, facts=replace(graph.facts, duplicate_count=0, origin="a matrix"))


def choose_kind(kind: Kind | None, is_square: bool, is_symmetric: bool) -> Kind:
    """Return `kind` if a matrix with these properties allows it or, if it is None, the matrix's default kind."""
    if kind == "undirected" and not is_symmetric:
        raise InputError("The matrix is not symmetric. Add its transpose to it, or pass --kind directed.")
    return kind or ("undirected" if is_symmetric else "directed" if is_square else "bipartite")


def check_matrix(matrix: Any, kind: Kind | None) -> None:
    """Raise `InputError` unless the shape and dtype of `matrix` are valid for a graph of `kind`."""
    if len(matrix.shape) != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(f"A graph's matrix must be real and 2-D, not {matrix.dtype} of shape {matrix.shape}.")
    if hasattr(matrix, "dask") and np.isnan(matrix.shape).any():
        raise InputError("The Dask array's shape is unknown. Call its compute_chunk_sizes() first.")
    row_count, column_count = map(int, matrix.shape)
    check_limit(max(row_count, column_count), MAX_NODES, "rows or columns")
    shape_text = f"{row_count} × {column_count}"
    if kind in ("undirected", "directed") and row_count != column_count:
        raise InputError(f"A matrix of shape {shape_text} is not square, so kind must be 'bipartite', not {kind!r}.")
    if kind is None and _is_possible_edge_list(matrix):
        raise InputError(
            f"An array of integers of shape {shape_text} may be a list of edges, or a matrix. Pass a DataFrame "
            "with columns source and target for edges, or read_graph(array, kind='bipartite') for a matrix."
        )


def _is_possible_edge_list(matrix: Any) -> bool:
    """Return whether `matrix` is a NumPy integer array whose shape and values could also be those of an edge list."""
    if not isinstance(matrix, np.ndarray) or matrix.dtype.kind not in "iu":
        return False
    row_count, column_count = matrix.shape
    has_edge_list_shape = (column_count in (2, 3) or row_count == 2) and max(row_count, column_count) > 3
    return has_edge_list_shape and bool(matrix.max(initial=0) > 1)


def to_canonical_csr(matrix: Any) -> Any:
    """Return `matrix` as CSR without duplicates or stored zeros, for symmetry detection. The input is not modified."""
    import scipy.sparse

    if hasattr(matrix, "fill_value") and hasattr(matrix, "nnz"):
        if matrix.fill_value != 0:
            raise InputError(f"The sparse array's fill value is {matrix.fill_value}, and must be 0.")
        matrix = matrix.asformat("coo")
        matrix = scipy.sparse.coo_array((matrix.data.astype(np.float64), tuple(matrix.coords)), matrix.shape)
    if not scipy.sparse.issparse(matrix):
        return scipy.sparse.csr_array(np.asarray(matrix, np.float64))
    if matrix.format in ("csr", "csc") and matrix.has_canonical_format and matrix.data.all():
        return matrix.tocsr()
    entries = matrix.tocoo()
    # Duplicate coordinates are summed, which could overflow an integer dtype such as uint8.
    values = entries.data if entries.dtype == bool else entries.data.astype(np.float64)
    matrix = scipy.sparse.csr_array((values, entries.coords), entries.shape)
    matrix.eliminate_zeros()
    return matrix


def _scatter_csr(executor: TaskExecutor, shuffle: EdgeShuffle, matrix: Any) -> list[ShuffleOutput]:
    """Run the map stage of `shuffle` on the CSR `matrix`, with a task for each range of rows."""
    is_weighted = not (matrix.data == 1).all()
    check_weight_range(matrix.data, "The matrix")
    row_ranges = partition_by_weight(np.diff(matrix.indptr), executor.slot_count, _MAX_BATCH_ENTRIES, 100_000)
    sources = [functools.partial(_iter_csr_coordinates, matrix, rows, is_weighted) for rows in row_ranges]
    return scatter_edges(executor, shuffle, sources)


def _iter_csr_coordinates(matrix: Any, rows: range, is_weighted: bool) -> Iterator[Coordinates]:
    """Yield the entries in `rows` of the CSR `matrix` as one batch."""
    indptr = matrix.indptr[rows.start : rows.stop + 1]
    row = np.repeat(np.arange(rows.start, rows.stop, dtype=np.uint32), np.diff(indptr))
    entry_slice = slice(indptr[0], indptr[-1])
    yield Coordinates(row, matrix.indices[entry_slice], matrix.data[entry_slice] if is_weighted else None)


def _scatter_dask_array(executor: TaskExecutor, shuffle: EdgeShuffle, matrix: Any) -> list[ShuffleOutput]:
    """Run the map stage of `shuffle` on the Dask array `matrix`, with a task for each chunk."""
    row_starts, column_starts = (np.cumsum([0, *sizes[:-1]]) for sizes in matrix.chunks)
    scatter_chunk = functools.partial(_scatter_dask_chunk, shuffle, row_starts, column_starts)
    task_outputs = executor.map_partitions("shuffle-matrix", scatter_chunk, matrix.to_delayed().ravel())
    return [output for outputs in task_outputs for output in outputs]


def _scatter_dask_chunk(
    shuffle: EdgeShuffle, row_starts: Any, column_starts: Any, chunk_index: int, chunk: Any
) -> list[ShuffleOutput]:
    """Write the entries of `chunk` to the files of `shuffle`. `chunk_index` is its row-major index in the array."""
    i, j = divmod(chunk_index, len(column_starts))
    entries = to_canonical_csr(chunk).tocoo()
    check_weight_range(entries.data, f"Chunk ({i}, {j}) of the matrix")
    batch = Coordinates(entries.row + row_starts[i], entries.col + column_starts[j], entries.data)
    return shuffle.scatter_batches(chunk_index, [batch])
