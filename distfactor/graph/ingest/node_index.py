"""The map from ids to row indices, built in bounded memory and without a join.

1. `encoded_chunks` writes the input as chunks, each with its own codes for its distinct ids.
2. A task gathers consecutive key ranges from all chunks. Their distinct ids, sorted by key, are one part of the id
   table. The task also writes an index file, with a section for each chunk: the positions of its keys in that part.
3. The index files convert a chunk's codes to row indices, which `edge_shuffle` takes as input.
"""

import functools
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...engine import ShuffleInput, ShuffleReader, TaskExecutor, partition_by_weight, route_sections
from ...kernels.buffers import concatenate, empty, take
from ...kernels.jit import jit_kernel
from ...storage.arrow import to_arrow, write_parquet
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from ...tables.id_hashing import Factorizer, KeyCollisionError, decode_integer_keys
from ...tables.partitioned_table import PartitionedTable, format_part_name
from .edge_shuffle import Coordinates
from .encoded_chunks import MAX_CHUNK_BYTES, MIN_TASK_ROWS, EncodedChunk, read_strings

ID_DIRECTORY_NAMES = ("nodes", "targets")  # for each side, the store subdirectory of its id table

_LONG_ID_BYTES = 256  # the mean id size in bytes above which ids determine the sizes of buckets and table parts


@dataclass(frozen=True)
class ChunkIndex:
    """The sections of the index files of one side that belong to one chunk."""

    positions: ShuffleInput  # the senders are the parts of the id table
    first_rows: Array  # the row index at which each part starts

    def read_row_indices(self, key_positions: Array | None) -> Array:
        """Return the row index of each code of the chunk, from the codes' `key_positions` in it, or of each key."""
        reader = ShuffleReader(self.positions)
        row_indices = reader.read_by_sender("positions")
        bounds = np.append(0, reader.get_sizes("positions").cumsum()).tolist()
        for first_row, (start, stop) in zip(self.first_rows, pairwise(bounds), strict=True):
            row_indices[start:stop] += first_row
        return row_indices if key_positions is None else take(row_indices, key_positions)


@dataclass(frozen=True)
class NodeIndex:
    """The id table of one side, and each chunk's sections of the index files."""

    ids: PartitionedTable
    chunk_inputs: list[ShuffleInput]
    checksum: int  # the sum of the keys modulo 2⁶⁴
    is_list_disjoint: bool  # whether there is a node list, and none of its ids is in another chunk

    def get_chunk_index(self, chunk_index: int) -> ChunkIndex:
        return ChunkIndex(self.chunk_inputs[chunk_index], np.cumsum([0, *self.ids.lengths[:-1]], dtype=np.uint32))


def build_node_index(
    executor: TaskExecutor,
    scratch: Location,
    store_directory: Location,
    chunks: list[EncodedChunk],
    side: int,
    id_type: pa.DataType,
    has_names: bool,
    is_listed: Sequence[bool],
) -> NodeIndex:
    """Number the ids of `side` in `chunks`. Write the id table to `store_directory`, and index files to `scratch`.

    `is_listed` marks the chunks of a node list that should overlap the others.
    """
    range_bytes = np.sum([chunk.key_range_bytes[side] for chunk in chunks if side in chunk.key_range_bytes], axis=0)
    max_task_bytes = min(executor.resources.task_bytes // 2, MAX_CHUNK_BYTES // 4)
    part_key_ranges = partition_by_weight(range_bytes, executor.slot_count, max_task_bytes, 50 * MIN_TASK_ROWS)
    token = uuid.uuid4().hex[:12]
    id_directory = store_directory / ID_DIRECTORY_NAMES[side]
    chunk_files = [chunk.file if side in chunk.key_range_bytes else None for chunk in chunks]
    array_names = [f"keys-{side}", f"ids-{side}", f"ids-{side}-lengths", "names", "names-lengths"]
    key_inputs = route_sections(executor, scratch, chunk_files, array_names, part_key_ranges)
    index_files = [scratch.get_sharded_child(f"index-{side}-{part}") for part in range(len(key_inputs))]
    tasks = [
        (key_input, id_directory.make_directory() / format_part_name(part, token), index_files[part])
        for part, key_input in enumerate(key_inputs)
    ]
    is_sorted = np.array([chunk.is_sorted for chunk in chunks])
    write_part = functools.partial(_write_index_part, np.array(is_listed), is_sorted, side, id_type, has_names)
    part_results = executor.map("number-ids", write_part, tasks)
    part_lengths, checksums, part_bytes, listed_counts, shared_counts = zip(*part_results, strict=True)
    ids = PartitionedTable.open(id_directory, {"token": token, "lengths": part_lengths})
    row_bytes = sum(part_bytes) // max(1, len(ids))
    if row_bytes > _LONG_ID_BYTES:
        ids = replace(ids, row_bytes=row_bytes)
    chunk_sections = [range(index, index + 1) for index in range(len(chunks))]
    chunk_inputs = route_sections(executor, scratch, index_files, ["positions"], chunk_sections)
    return NodeIndex(ids, chunk_inputs, sum(checksums) % 2**64, any(listed_counts) and not any(shared_counts))


def iter_chunk_coordinates(
    chunk_indexes: Sequence[ChunkIndex], chunk_file: Location, rows: slice
) -> Iterator[Coordinates]:
    """Yield `rows` of `chunk_file` as one batch, with codes converted to row and column indices by `chunk_indexes`."""
    with SectionFile(chunk_file) as file:
        indices_by_code = [
            chunk_index.read_row_indices(file.read(f"key-positions-{side}"))
            for side, chunk_index in enumerate(chunk_indexes)
        ]
        weights = file.read("weights")[rows] if "weights" in file else None
        row = take(indices_by_code[0], file.read("codes-0")[rows])
        column = take(indices_by_code[-1], file.read("codes-1")[rows])
    del indices_by_code
    yield Coordinates(row, column, weights)


def _write_index_part(
    is_listed: Array,
    is_sorted_chunk: Array,
    side: int,
    id_type: pa.DataType,
    has_names: bool,
    task: tuple[ShuffleInput, Location, Location],
) -> tuple[int, int, int, int, int]:
    """Write the id table part and the index file for the key ranges of `task`.

    Returns the part's row count, checksum and bytes, the number of its ids in the chunks that `is_listed` marks, and
    how many of those are also in another chunk.
    """
    key_input, part_file, index_file = task
    chunk_count = len(is_listed)
    reader = ShuffleReader(key_input)
    keys = reader.read_by_sender(f"keys-{side}")
    key_counts = np.zeros(chunk_count, np.int64)
    key_counts[reader.senders] = reader.get_sizes(f"keys-{side}").sum(axis=1)
    chunk_bounds = np.append(0, np.cumsum(key_counts))
    strings = None if pa.types.is_integer(id_type) else read_strings(reader, f"ids-{side}")
    # The sorted chunks are the last ones, and together they are still sorted.
    split_index = int(key_counts[~is_sorted_chunk].sum())
    unsorted_ids = _KeyedIds(keys, strings).slice(0, split_index)
    part, positions = _sort_distinct_ids(unsorted_ids, int(key_counts[~is_sorted_chunk].max(initial=0)))
    if split_index < len(keys):
        part, part_positions, sorted_positions = _merge_ids(
            part, _KeyedIds(keys, strings).slice(split_index, len(keys))
        )
        positions = concatenate([take(part_positions, positions), sorted_positions])
    write_sections(index_file, {"positions": (positions, chunk_bounds)})

    ids = decode_integer_keys(part.keys, id_type) if part.strings is None else part.strings
    table = pa.Table.from_arrays([ids.cast(id_type)], ["node"])
    if has_names:
        names = read_strings(reader, "names").cast(pa.large_string())
        is_named_chunk = np.zeros(chunk_count, bool)
        is_named_chunk[reader.senders] = reader.get_sizes("names-lengths").any(axis=1)
        named_rows = positions[is_named_chunk.repeat(key_counts)]
        names = names.take(pc.index_in(pa.array(np.arange(len(ids), dtype=np.uint32)), pa.array(named_rows)))
        table = table.append_column("name", pc.if_else(pc.equal(names, ""), None, names))
    write_parquet(part_file, table)
    occurs = np.zeros((2, len(ids)), bool)  # in the other chunks, and in the listed ones
    if is_listed.any():
        occurs[is_listed.repeat(key_counts).view(np.uint8), positions] = True
    return len(ids), int(part.keys.sum()), table.nbytes, int(occurs[1].sum()), int(occurs.all(axis=0).sum())


class _KeyedIds(NamedTuple):
    """Ids with their keys."""

    keys: Array
    strings: pa.Array | None  # None for integer ids, which their keys determine

    def slice(self, start: int, stop: int) -> _KeyedIds:
        return _KeyedIds(self.keys[start:stop], None if self.strings is None else self.strings[start:stop])


def _sort_distinct_ids(ids: _KeyedIds, expected_count: int) -> tuple[_KeyedIds, Array]:
    """Return the distinct `ids` in order of key, and the position among them of each of `ids`."""
    factorizer = Factorizer(expected_count)
    codes = empty(len(ids.keys), np.uint32)
    factorizer.encode(*ids, codes)
    order = factorizer.argsort_keys()
    positions = np.empty(len(order), np.uint32)
    positions[order] = np.arange(len(order), dtype=np.uint32)
    strings = None if ids.strings is None else factorizer.strings.take(to_arrow(order))
    return _KeyedIds(take(factorizer.keys, order), strings), take(positions, codes)


def _merge_ids(left: _KeyedIds, right: _KeyedIds) -> tuple[_KeyedIds, Array, Array]:
    """Return the union of the sorted, distinct ids `left` and `right`, and the positions of each in that union."""
    keys = empty(len(left.keys) + len(right.keys), np.uint64)
    left_positions = empty(len(left.keys), np.uint32)
    right_positions = empty(len(right.keys), np.uint32)
    keys = keys[: _merge_keys(left.keys, right.keys, keys, left_positions, right_positions)]
    strings = None
    if left.strings is not None:
        sources = np.empty(len(keys), np.int64)
        sources[left_positions] = np.arange(len(left.keys))
        sources[right_positions] = len(left.keys) + np.arange(len(right.keys))
        strings = pa.concat_arrays([left.strings, right.strings]).take(to_arrow(sources))
        if not strings.take(to_arrow(left_positions)).equals(left.strings):
            raise KeyCollisionError
    return _KeyedIds(keys, strings), left_positions, right_positions


@jit_kernel
def _merge_keys(left: Array, right: Array, union: Array, left_positions: Array, right_positions: Array) -> int:
    """Fill `union` with the keys of the sorted sets `left` and `right`, record their positions, and return its size."""
    left_index = right_index = count = 0
    while left_index < len(left) and right_index < len(right):
        left_key = left[np.uint64(left_index)]
        right_key = right[np.uint64(right_index)]
        # A position is overwritten until its key is consumed, which avoids an unpredictable branch.
        union[np.uint64(count)] = min(left_key, right_key)
        left_positions[np.uint64(left_index)] = right_positions[np.uint64(right_index)] = count
        left_index += left_key <= right_key
        right_index += right_key <= left_key
        count += 1
    for keys, positions, start in ((left, left_positions, left_index), (right, right_positions, right_index)):
        for index in range(start, len(keys)):
            union[count] = keys[index]
            positions[index] = count
            count += 1
    return count
