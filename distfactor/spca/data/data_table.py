"""A data matrix partitioned into blocks of complete rows: in memory, in a Dask array, or in files."""

import functools
import itertools
import operator
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from ...engine import TaskExecutor, get_active_client
from ...errors import InputError
from ...io.input_record import InputRecord
from ...io.parquet import ParquetSplit
from ...io.source import InputSplit
from ...runtime.threads import limit_blas_threads
from ...storage.arrow import to_numpy

BLOCK_VALUE_COUNT = 1 << 22  # values in each block of an in-memory array
_JOINED_CHUNK_VALUE_COUNT = 1 << 24  # values per partition of a dense Dask array that is also chunked by column
_TREE_FAN_IN = 4  # terms in each sum of the reduction tree
_FLOAT64 = pa.float64()

Block = Any  # a NumPy array or a SciPy CSR array


@dataclass(frozen=True, eq=False)
class FileRows:
    """Selected columns of files. Each iteration rereads the files and yields one float64 block per batch."""

    splits: Sequence[InputSplit]
    columns: Sequence[str]
    row_count: float = np.nan  # NaN unless the file metadata records it

    @property
    def shape(self) -> tuple[float, int]:
        return self.row_count, len(self.columns)

    def __iter__(self) -> Iterator[np.ndarray]:
        yield np.empty((0, len(self.columns)))
        for split in self.splits:
            for batch in split.iter_batches(self.columns, frozenset(self.columns)):  # type: ignore[arg-type]
                # Concatenate first: per-column calls would dominate the time for a wide table.
                values = pa.concat_arrays(
                    [column if column.type == _FLOAT64 else column.cast(_FLOAT64, safe=False) for column in batch]
                )
                yield to_numpy(pc.fill_null(values, np.nan) if values.null_count else values).reshape(len(batch), -1).T


@dataclass(frozen=True, eq=False, repr=False)
class DataTable:
    """A numeric matrix with optional column names, as returned by `distfactor.read_table`."""

    data: Any  # a NumPy array, a SciPy CSR array, a Dask array or `FileRows`
    names: Sequence[Any] | None = None
    input_record: InputRecord | None = None  # the name and date of the files that it was read from

    def __repr__(self) -> str:
        row_count, column_count = self.shape
        row_text = "" if np.isnan(row_count) else f"{row_count:,} rows, "
        return f"<DataTable: {row_text}{column_count:,} columns>"

    @property
    def shape(self) -> tuple[Any, int]:
        """The row and column counts. The row count is NaN if it is unknown without a pass."""
        return self.data.shape[0], int(self.data.shape[1])

    @property
    def is_file_backed(self) -> bool:
        return isinstance(self.data, FileRows)

    @property
    def is_lazy(self) -> bool:
        return self.is_file_backed or hasattr(self.data, "dask")

    @property
    def is_sparse(self) -> bool:
        return hasattr(getattr(self.data, "_meta", self.data), "nnz")

    def get_column_names(self, columns: np.ndarray) -> list[Any]:
        """Return the names of the column indices `columns`, or the indices themselves if the table has no names."""
        return columns.tolist() if self.names is None else [self.names[column] for column in columns.tolist()]

    def select_columns(self, columns: np.ndarray) -> DataTable:
        """Return a file-backed table that reads only the column indices `columns`."""
        names = self.get_column_names(columns)
        return DataTable(replace(self.data, columns=names), names)

    def to_delayed_partitions(self) -> list[Any]:
        """Return a delayed row partition for each chunk or split of a lazy table. Read it with `iter_blocks`."""
        import dask

        get_active_client()  # connects to a scheduler that is only named in Dask's configuration
        data = self.data
        if isinstance(data, FileRows):
            return [dask.delayed(FileRows([split], data.columns), traverse=False) for split in data.splits]
        if (lengths := self.get_partition_lengths()) != data.chunks[0]:
            data = data.rechunk({0: lengths}, method="tasks")
        return [
            chunks[0] if len(chunks) == 1 else delay_call("join-columns", _join_columns, *chunks)
            for chunks in data.to_delayed()
        ]

    def get_partition_lengths(self) -> tuple[Any, ...]:
        """Return the row count of each partition of a lazy table, with NaN where it is unknown."""
        data = self.data
        if isinstance(data, FileRows):
            is_exact = not np.isnan(data.row_count)
            return tuple(
                split.row_count if is_exact and isinstance(split, ParquetSplit) else np.nan for split in data.splits
            )
        if data.numblocks[1] == 1 or self.is_sparse or np.isnan(data.shape[0]):
            return tuple(data.chunks[0])
        max_partition_rows = max(1, _JOINED_CHUNK_VALUE_COUNT // data.shape[1])
        return tuple(
            min(max_partition_rows, length - start)
            for length in data.chunks[0]
            for start in range(0, length, max_partition_rows)
        )

    def sum_over_blocks(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the sum of `function(block, *arguments)` over all blocks, in one pass whose tasks are called `name`.

        The terms are added in a tree that depends only on the partitioning, and not on the thread or worker count.
        """
        if self.is_lazy:
            return _sum_delayed_partitions(name, self.to_delayed_partitions(), function, arguments)
        if self.data.size <= BLOCK_VALUE_COUNT:
            return _sum_partition(self.data, function, arguments)
        return _sum_array_blocks(name, self.data, function, arguments)

    def to_delayed_block(self) -> Any:
        """Return all rows as one delayed block, which tasks can share."""
        import dask

        if self.is_lazy:
            return delay_call("join-rows", _join_rows, *self.to_delayed_partitions())
        return dask.delayed(self.data, traverse=False)

    def load_block(self) -> Block:
        """Return all rows as one block in this process."""
        return _compute_delayed_value("load-rows", self.to_delayed_block()) if self.is_lazy else self.data


def delay_call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` as a delayed call that the Dask dashboard shows under `name`."""
    import dask

    return dask.delayed(function)(*arguments, dask_key_name=f"{name}-{uuid.uuid4().hex}")


def iter_blocks(partition: Any) -> Iterable[Block]:
    """Return the blocks of `partition`, which is `FileRows` or one array chunk."""
    return partition if isinstance(partition, FileRows) else [to_block(partition)]


def to_block(chunk: Any) -> Block:
    """Convert `chunk` to a NumPy array with NaN for masked values or, if it is sparse, to a canonical CSR array."""
    if isinstance(chunk, np.ma.MaskedArray):
        return np.ma.filled(chunk.astype(np.float64), np.nan)
    if not hasattr(chunk, "nnz"):
        return np.asarray(chunk)
    if not scipy.sparse.issparse(chunk):
        if chunk.fill_value != 0:
            raise InputError(f"The sparse array has fill_value={chunk.fill_value}. Pass one with fill_value=0.")
        chunk = chunk.asformat("coo").to_scipy_sparse()
    block = scipy.sparse.csr_array(chunk.astype(np.float64, copy=False))
    if not block.has_canonical_format:
        block = block.copy()
        block.sum_duplicates()
    return block


def _join_columns(*chunks: Any) -> Block:
    """Concatenate dense or sparse `chunks` horizontally into one block."""
    blocks = [to_block(chunk) for chunk in chunks]
    return np.hstack(blocks) if isinstance(blocks[0], np.ndarray) else scipy.sparse.hstack(blocks, format="csr")


def _join_rows(*partitions: Any) -> Block:
    """Concatenate the blocks of `partitions` vertically into one block."""
    blocks = [block for partition in partitions for block in iter_blocks(partition)]
    return np.vstack(blocks) if isinstance(blocks[0], np.ndarray) else scipy.sparse.vstack(blocks, format="csr")


def _sum_partition(partition: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Return the sum of `function(block, *arguments)` over the blocks of `partition`."""
    with limit_blas_threads(), np.errstate(invalid="ignore", over="ignore"):  # callers check that sums are finite
        return functools.reduce(operator.add, (function(block, *arguments) for block in iter_blocks(partition)))


def _sum_terms_in_tree(terms: Iterator[Any], term_count: int) -> Any:
    """Add the next `term_count` values of `terms` in a tree, keeping one partial sum for each level in memory."""
    if term_count == 1:
        return next(terms)
    subtree_size = 1
    while subtree_size * _TREE_FAN_IN < term_count:
        subtree_size *= _TREE_FAN_IN
    starts = range(0, term_count, subtree_size)
    subtotals = (_sum_terms_in_tree(terms, min(subtree_size, term_count - start)) for start in starts)
    return functools.reduce(operator.add, subtotals)


def _sum_array_blocks(name: str, array: Block, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Sum `function(block, *arguments)` over the row blocks of an in-memory `array`, on this process's threads."""
    executor = TaskExecutor(entry_count=0).to_in_process()
    block_row_count = -(-array.shape[0] * BLOCK_VALUE_COUNT // array.size)
    block_starts = range(0, array.shape[0], block_row_count)

    def sum_subtree(starts: Sequence[int]) -> Any:
        """Return the tree sum of `function` over the blocks that begin at the row indices `starts`."""
        terms = (_sum_partition(array[start : start + block_row_count], function, arguments) for start in starts)
        return _sum_terms_in_tree(terms, len(starts))

    # Each task sums one subtree: the largest that leaves at least four tasks for each thread.
    subtree_size = 1
    while len(block_starts) // (subtree_size * _TREE_FAN_IN) >= 4 * executor.slot_count:
        subtree_size *= _TREE_FAN_IN
    subtrees = list(itertools.batched(block_starts, subtree_size, strict=False))
    # A partial sum can be larger than a block, so only one batch of them is in memory at a time.
    batches = itertools.batched(subtrees, 2 * executor.slot_count, strict=False)
    subtotals = itertools.chain.from_iterable(executor.map(name, sum_subtree, batch) for batch in batches)
    return _sum_terms_in_tree(subtotals, len(subtrees))


def _sum_delayed_partitions(
    name: str, partitions: list[Any], function: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    """Sum `function(block, *arguments)` over delayed `partitions`.

    The reduction tree is part of the task graph, so workers add the partial sums and the client gets only the total.
    """
    import dask

    shared_arguments = dask.delayed(arguments, traverse=False)  # serialized once, not with every task
    terms = [delay_call(name, _sum_partition, partition, function, shared_arguments) for partition in partitions]
    while len(terms) > 1:
        groups = itertools.batched(terms, _TREE_FAN_IN, strict=False)
        terms = [delay_call(f"merge-{name}", functools.reduce, operator.add, list(group)) for group in groups]
    return _compute_delayed_value(name, terms[0])


def _compute_delayed_value(name: str, delayed_value: Any) -> Any:
    """Compute `delayed_value` on the active cluster or, if there is none, on this process's threads."""
    return TaskExecutor().map_partitions(name, _get_partition_value, [delayed_value])[0]


def _get_partition_value(_index: int, value: Any) -> Any:
    """Return `value` unchanged: the identity function for `map_partitions`."""
    return value
