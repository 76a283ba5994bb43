"""The first stage of ingestion: tasks read the input and write it as dictionary-encoded chunks.

A chunk gives each of its distinct ids a 32-bit code. A key is the 64-bit hash of an id, and a key range is the set of
keys with the same leading bits. The file of a chunk has these arrays:

- `codes-COLUMN`, and `weights`: the rows of the input.
- `keys-SIDE`: the keys of the distinct ids, with a section for each key range.
- `key-positions-SIDE`: the position in `keys-SIDE` of each code.
- `ids-SIDE` if ids are strings, and `names`: in the order of the keys.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...engine import ShuffleReader, TaskExecutor, partition_by_weight
from ...io.dataframes import DataFrameSplit
from ...io.source import InputSplit, TableSource
from ...kernels.buffers import empty, ensure_capacity
from ...kernels.jit import jit_kernel
from ...storage.arrow import from_string_buffers, get_string_buffers, to_arrow
from ...storage.location import Location
from ...storage.section_file import write_sections
from ...tables.id_hashing import Factorizer, hash_ids
from .validation import ColumnSpec, iter_validated_batches

MAX_CHUNK_BYTES = 1 << 30  # the cap on a chunk's memory budget in bytes; above it, the speedup is negligible
MIN_TASK_ROWS = 100_000


class EncodedChunk(NamedTuple):
    """The file of one chunk, its edge count, and the memory needed to index its ids."""

    file: Location
    edge_count: int  # 0 for a chunk of a node list
    key_range_bytes: dict[int, Array]  # for each side, the bytes needed to index the ids of each key range
    input_index: int  # the index of the chunk's input among the `inputs` of `write_chunks`
    split_row_counts: dict[int, int]  # the number of rows from each split, by its index in the input, in row order
    is_sorted: bool = False  # whether it has only keys and ids, which are distinct and in ascending order of key


@dataclass(frozen=True)
class _ChunkOptions:
    """The parameters that all chunks of one input share."""

    directory: Location
    key_range_bits: int  # the number of leading bits that define a key range
    memory_budget: int  # the estimated size in bytes above which a chunk is written
    salt: int


def write_chunks(
    executor: TaskExecutor, directory: Location, inputs: Sequence[tuple[TableSource, ColumnSpec]], salt: int
) -> list[EncodedChunk]:
    """Encode `inputs`, the edges and then any node lists, as chunks in `directory`. Strings are hashed with `salt`."""
    memory_budget = min(executor.resources.task_bytes // 2, MAX_CHUNK_BYTES)
    input_row_counts = [source.row_count for source, _ in inputs]
    row_count = sum(filter(None, input_row_counts))
    key_range_bits = 12 if None in input_row_counts else min(14, (row_count // MIN_TASK_ROWS).bit_length())
    if not all(spec.is_all_integers for _, spec in inputs):
        key_range_bits = max(key_range_bits, 12)  # the row count does not bound the bytes of strings
    options = _ChunkOptions(directory, key_range_bits, memory_budget, salt)
    chunks = []
    for input_index, (source, spec) in enumerate(inputs):
        if source.partitions:
            encode_partition = functools.partial(_encode_partition, options, spec, input_index)
            task_outputs = executor.map_partitions("read-edges", encode_partition, source.partitions)
        elif spec.sorted_under == (spec.id_types[spec.sides[0]], salt):
            encode_split = functools.partial(_encode_sorted_split, options, spec, input_index)
            task_outputs = executor.map("read-ids", encode_split, list(enumerate(source.splits)))
        else:
            read_executor = executor.to_in_process() if source.in_memory else executor
            row_counts = [split.row_count for split in source.splits]
            split_ranges = partition_by_weight(row_counts, read_executor.slot_count, memory_budget // 40, MIN_TASK_ROWS)
            tasks = [
                (split_range.start, source.splits[split_range.start : split_range.stop]) for split_range in split_ranges
            ]
            # A compressed file cannot be split, and would leave threads idle.
            prefetch = (
                2 * len(tasks) <= read_executor.resources.thread_count and (source.row_count or 0) > MIN_TASK_ROWS
            )
            encode_splits = functools.partial(_encode_splits, options, spec, input_index, prefetch=prefetch)
            task_outputs = read_executor.map("read-edges", encode_splits, tasks)
        chunks += [chunk for task_chunks in task_outputs for chunk in task_chunks]
    return chunks


def read_strings(reader: ShuffleReader, array_name: str) -> pa.Array:
    """Read and concatenate the strings that the chunks of `reader` store under `array_name`."""
    offsets = np.append(0, reader.read_by_sender(f"{array_name}-lengths").cumsum(dtype=np.int64))
    return from_string_buffers(offsets, reader.read_by_sender(array_name))


def _encode_partition(
    options: _ChunkOptions, spec: ColumnSpec, input_index: int, partition_index: int, frame: Any
) -> list[EncodedChunk]:
    """Encode `frame`, one partition of a Dask DataFrame, as chunks."""
    split = DataFrameSplit(frame, label=f"partition {partition_index} of the DataFrame")
    return _encode_splits(options, spec, input_index, (partition_index, [split]))


def _encode_splits(
    options: _ChunkOptions,
    spec: ColumnSpec,
    input_index: int,
    task: tuple[int, Sequence[InputSplit]],
    prefetch: bool = False,
) -> list[EncodedChunk]:
    """Encode the splits of `task`, which also has the index of the first, as chunks that fit the memory budget.

    If `prefetch`, other threads read ahead.
    """
    first_split_index, splits = task
    chunks: list[EncodedChunk] = []
    expected_rows = min(sum(split.row_count for split in splits), options.memory_budget // 25)
    writer = _ChunkWriter(options, spec, expected_rows)
    for split_index, split in enumerate(splits, first_split_index):
        for id_columns, values in iter_validated_batches(split, spec, prefetch, options.memory_budget // 4):
            writer.add_batch(split_index, id_columns, values)
            if writer.nbytes > options.memory_budget:
                chunks.append(writer.write_chunk(input_index, f"{first_split_index}-{len(chunks)}"))
                writer = _ChunkWriter(options, spec, expected_rows)
    if writer.row_count:
        chunks.append(writer.write_chunk(input_index, f"{first_split_index}-{len(chunks)}"))
    return chunks


def _encode_sorted_split(
    options: _ChunkOptions, spec: ColumnSpec, input_index: int, task: tuple[int, InputSplit]
) -> list[EncodedChunk]:
    """Write the ids of the split of `task` as one chunk. They are distinct and sorted, so they need no hash table."""
    split_index, split = task
    (side,) = spec.sides
    batches = [ids for (ids,), _ in iter_validated_batches(split, spec, False, options.memory_budget)]
    if not batches:
        return []
    ids = batches[0] if len(batches) == 1 else pa.concat_arrays(batches)
    keys = hash_ids(ids, options.salt)
    first_keys = np.array(
        [index << 64 - options.key_range_bits for index in range(1 << options.key_range_bits)], np.uint64
    )
    bounds = np.append(np.searchsorted(keys, first_keys), len(keys))
    arrays, key_range_bytes = _to_id_sections(side, keys, None if pa.types.is_integer(ids.type) else ids, bounds)
    file = options.directory.get_sharded_child(f"chunk-{input_index}-{split_index}")
    write_sections(file, arrays)
    return [EncodedChunk(file, 0, {side: key_range_bytes}, input_index, {split_index: len(keys)}, is_sorted=True)]


class _ChunkWriter:
    """Accumulates the batches of one chunk as codes, and writes its file."""

    def __init__(self, options: _ChunkOptions, spec: ColumnSpec, expected_rows: int) -> None:
        self._options = options
        self._spec = spec
        self._factorizers = {side: Factorizer(expected_rows // 8) for side in set(spec.sides)}
        self._codes = [empty(expected_rows, np.uint32) for _ in spec.sides]
        self._weights = empty(expected_rows if spec.is_weighted else 0, np.float64)
        self._names: list[pa.Array] = []
        self._name_bytes = 0
        self._split_row_counts: Counter[int] = Counter()
        self.row_count = 0

    @property
    def nbytes(self) -> int:
        """The chunk's estimated memory in bytes: the maximum over this writer and the shuffle task that reads it."""
        return (
            self.row_count * (56 if self._spec.is_weighted else 28)
            + 3 * self._name_bytes
            + sum(factorizer.nbytes for factorizer in self._factorizers.values())
        )

    def add_batch(self, split_index: int, id_columns: list[pa.Array], values: Any) -> None:
        """Encode and append `id_columns` of split `split_index`. `values` has the weights or names, or is None."""
        start = self.row_count
        self.row_count += len(id_columns[0])
        self._split_row_counts[split_index] += len(id_columns[0])
        self._codes = [ensure_capacity(codes, self.row_count) for codes in self._codes]
        for ids, side, codes in zip(id_columns, self._spec.sides, self._codes, strict=True):
            strings = None if pa.types.is_integer(ids.type) else ids
            self._factorizers[side].encode(hash_ids(ids, self._options.salt), strings, codes[start : self.row_count])
        if self._spec.is_weighted:
            self._weights = ensure_capacity(self._weights, self.row_count)
            self._weights[start : self.row_count] = values
        elif self._spec.name_column:
            self._names.append(values)
            self._name_bytes += values.nbytes

    def write_chunk(self, input_index: int, name: str) -> EncodedChunk:
        """Write the chunk, whose `name` is unique within input `input_index`. The writer cannot be used afterwards."""
        spec = self._spec
        key_range_bits = self._options.key_range_bits
        arrays: dict[str, Any] = {f"codes-{index}": codes[: self.row_count] for index, codes in enumerate(self._codes)}
        if spec.is_weighted:
            arrays["weights"] = self._weights[: self.row_count]
        key_range_bytes = {}
        for side in list(self._factorizers):
            factorizer = self._factorizers.pop(side)
            key_range_bounds = np.zeros((1 << key_range_bits) + 1, np.int64)
            keys = empty(factorizer.count, np.uint64)
            positions = empty(factorizer.count, np.uint32)
            order = empty(factorizer.count, np.uint32)
            _sort_by_key_range(factorizer.keys, key_range_bits, key_range_bounds, keys, positions, order)
            strings = None if pa.types.is_integer(spec.id_types[side]) else factorizer.strings.take(to_arrow(order))
            id_arrays, key_range_bytes[side] = _to_id_sections(side, keys, strings, key_range_bounds)
            arrays |= {f"key-positions-{side}": positions, **id_arrays}
            if spec.name_column:
                first_rows = np.unique(arrays["codes-0"], return_index=True)[1]
                arrays |= _to_string_sections(
                    "names", pa.concat_arrays(self._names).take(first_rows[order]), key_range_bounds
                )
                key_range_bytes[side] += 5 * np.diff(arrays["names"][1])
        file = self._options.directory.get_sharded_child(f"chunk-{input_index}-{name}")
        write_sections(file, arrays)
        edge_count = self.row_count if len(spec.sides) == 2 else 0
        return EncodedChunk(file, edge_count, key_range_bytes, input_index, dict(self._split_row_counts))


def _to_id_sections(side: int, keys: Array, strings: pa.Array | None, bounds: Array) -> tuple[dict[str, Any], Array]:
    """Return `keys` and any `strings` as arrays split at `bounds`, and the memory needed to index each key range."""
    arrays = {f"keys-{side}": (keys, bounds)}
    key_range_bytes = 80 * np.diff(bounds)
    if strings is not None:
        arrays |= _to_string_sections(f"ids-{side}", strings, bounds)
        key_range_bytes += 5 * np.diff(arrays[f"ids-{side}"][1])
    return arrays, key_range_bytes


def _to_string_sections(array_name: str, strings: pa.Array, bounds: Array) -> dict[str, Any]:
    """Return the bytes and the lengths of `strings` as arrays for `write_sections`, split at the indices `bounds`."""
    offsets, data = get_string_buffers(strings)
    return {
        array_name: (data[: offsets[-1]], offsets[bounds]),
        f"{array_name}-lengths": (np.diff(offsets).astype(np.uint32), bounds),
    }


@jit_kernel
def _sort_by_key_range(
    keys: Array, bit_count: int, bounds: Array, sorted_keys: Array, positions: Array, order: Array
) -> None:
    """Group `keys` by their leading `bit_count` bits with a counting sort, and fill `bounds` with the group bounds.

    Afterwards `sorted_keys = keys[order]` and `keys = sorted_keys[positions]`.
    """
    shift = np.uint64(63 - bit_count)  # after a shift by 1, because a shift by 64 is undefined
    for key in keys:
        bounds[np.int64(key >> np.uint64(1) >> shift) + 1] += 1
    for index in range(1, len(bounds)):
        bounds[index] += bounds[index - 1]
    cursors = bounds.copy()
    for index in range(len(keys)):
        key = keys[index]
        key_range = np.int64(key >> np.uint64(1) >> shift)
        position = cursors[key_range]
        positions[index] = position
        sorted_keys[position] = key
        order[position] = index
        cursors[key_range] += 1
