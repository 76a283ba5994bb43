"""The shuffle from coordinates to stored tiles: entries are grouped by row bucket, then sorted and merged."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes

from ..._typing import Array
from ...engine import ShuffleInput, ShuffleReader, StoredTiles, TaskExecutor, partition_by_weight, route_sections
from ...errors import DamagedFileError, ResourceError
from ...kernels.buffers import empty
from ...kernels.hashing import splitmix64
from ...kernels.jit import jit_inline, jit_kernel
from ...kernels.simd import prefetch, prefetch_sequential
from ...runtime.partitioning import AxisPartition
from ...storage.location import Location
from ...storage.section_file import write_sections
from .stripe_builder import MIRROR_FLAG, DuplicatePolicy, StripeStatistics, build_stripe, encode_shuffle_key

_MAX_TASK_INPUT_BYTES = 1 << 28
_WRITE_PREFETCH_BYTES = 256


class Coordinates(NamedTuple):
    """A batch of matrix entries in COO form."""

    row: Array
    column: Array
    weights: Array | None  # None if all weights are 1, in this batch and in every other of its shuffle


class ShuffleOutput(NamedTuple):
    """The map output of one batch, by orientation: 0 for A and, unless the shuffle is undirected, 1 for Aᵀ."""

    files: list[Location]
    bucket_counts: list[Array]  # the number of entries in each row bucket
    asymmetry_checksum: int  # sums to 0 modulo 2⁶⁴ over all outputs if every entry has its mirror image
    is_weighted: bool


@dataclass(frozen=True)
class EdgeShuffle:
    """The map stage of the shuffle, which writes files with a section for each row bucket."""

    scratch: Location
    rows: AxisPartition
    columns: AxisPartition
    undirected: bool  # whether each coordinate also represents its mirror image
    detect_symmetry: bool = False  # whether to compute `ShuffleOutput.asymmetry_checksum`

    def scatter_batches(self, task_index: int, batches: Iterable[Coordinates]) -> list[ShuffleOutput]:
        """Write each non-empty batch of `batches` to shuffle files whose names include `task_index`."""
        return [
            self._scatter_batch(f"{task_index}-{batch_index}", batch)
            for batch_index, batch in enumerate(batches)
            if len(batch.row)
        ]

    def _scatter_batch(self, batch_name: str, batch: Coordinates) -> ShuffleOutput:
        """Group the entries of `batch` by row bucket, and write a file for each orientation."""
        row = batch.row.astype(np.uint32, copy=False)
        column = batch.column.astype(np.uint32, copy=False)
        weights = np.empty(0) if batch.weights is None else np.require(batch.weights, np.float64, ["C", "W"])
        is_weighted = len(weights) > 0
        orientations = [(row, column, self.rows, self.columns)]
        if not self.undirected:
            orientations.append((column, row, self.columns, self.rows))
        files = []
        bucket_counts = []
        for orientation, (row_indices, column_indices, row_axis, column_axis) in enumerate(orientations):
            bucket_bounds = np.zeros(row_axis.bucket_count + 1, np.int64)
            _count_bucket_entries(row_indices, column_indices, row_axis.bucket_rows, self.undirected, bucket_bounds[1:])
            bucket_counts.append(bucket_bounds[1:].copy())
            bucket_bounds = bucket_bounds.cumsum()
            keys = empty(bucket_bounds[-1], np.uint64)
            key_weights = empty(bucket_bounds[-1] if is_weighted else 0, np.float64)
            _scatter_to_buckets(
                row_indices,
                column_indices,
                weights,
                row_axis.bucket_rows,
                column_axis.bucket_rows,
                self.undirected,
                bucket_bounds.copy(),
                keys,
                key_weights,
            )
            files.append(self.scratch.get_sharded_child(f"entries-{orientation}-{batch_name}"))
            write_sections(
                files[-1],
                {"keys": (keys, bucket_bounds), **({"weights": (key_weights, bucket_bounds)} if is_weighted else {})},
            )
        checksum = int(_compute_asymmetry_checksum(row, column, weights.view(np.uint64))) if self.detect_symmetry else 0
        return ShuffleOutput(files, bucket_counts, checksum, is_weighted)


def build_stripes(
    executor: TaskExecutor,
    scratch: Location,
    tiles: StoredTiles,
    outputs: Sequence[ShuffleOutput],
    orientation: int,
    duplicate_policy: DuplicatePolicy,
) -> StripeStatistics:
    """Run the reduce stage: sort one `orientation` of `outputs` (0 for A, 1 for Aᵀ) into the stripes of `tiles`."""
    bucket_counts = sum(
        (output.bucket_counts[orientation] for output in outputs), np.zeros(tiles.rows.bucket_count, np.int64)
    )
    is_weighted = any(output.is_weighted for output in outputs)
    if any(output.is_weighted != is_weighted for output in outputs):
        raise ValueError(
            "Some Coordinates of one shuffle have weights=None, and others have weights. Pass all or none."
        )
    required_bytes = int(bucket_counts.max()) * (72 if is_weighted else 36)
    if required_bytes > executor.resources.usable_bytes:
        raise ResourceError(
            f"A bucket of {tiles.rows.bucket_rows:,} nodes has {bucket_counts.max():,} entries, which require "
            f"{format_bytes(required_bytes)} to sort. Increase --memory-limit to {format_bytes(2 * required_bytes)} "
            "per worker."
        )
    max_task_entries = min(executor.resources.task_bytes // 4, _MAX_TASK_INPUT_BYTES) // (16 if is_weighted else 8)
    bucket_ranges = partition_by_weight(bucket_counts + 100, 2 * executor.slot_count, max_task_entries, 200_000)
    tiles.directory.make_directory()
    locations = [output.files[orientation] for output in outputs]
    inputs = route_sections(executor, scratch, locations, ["keys", "weights"], bucket_ranges)
    build_range = functools.partial(_build_stripe_range, tiles, duplicate_policy)
    statistics = sum(executor.map("sort-tiles", build_range, inputs), StripeStatistics())
    if statistics.input_count != bucket_counts.sum():
        raise DamagedFileError(
            f"The shuffle wrote {bucket_counts.sum():,} entries, but read {statistics.input_count:,}. Rerun the job."
        )
    return statistics


def _build_stripe_range(
    tiles: StoredTiles, duplicate_policy: DuplicatePolicy, shuffle_input: ShuffleInput
) -> StripeStatistics:
    """Write the stripes of the buckets that are the sections of `shuffle_input`, and return their statistics."""
    buckets = shuffle_input.sections
    reader = ShuffleReader(shuffle_input)
    statistics = StripeStatistics()
    if len(buckets) > 1 and reader.is_cached:  # cached files need no batched reads
        for bucket in buckets:
            bucket_input = shuffle_input._replace(sections=range(bucket, bucket + 1))
            statistics += _build_stripe_range(tiles, duplicate_policy, bucket_input)
        return statistics
    weight_sections = reader.iter_sections("weights") if "weights" in reader else [None] * len(buckets)
    for bucket, keys, weights in zip(buckets, reader.iter_sections("keys"), weight_sections, strict=True):
        statistics += build_stripe(tiles, bucket, keys, weights, duplicate_policy)
    return statistics


@jit_inline
def _precompute_divisor(bucket_rows: int) -> tuple[Any, Any]:
    """Return `bucket_rows` and its 32-bit fixed-point reciprocal, for `_compute_bucket_and_offset`."""
    return np.uint64(bucket_rows), np.uint64(2**32 // bucket_rows)


@jit_inline
def _compute_bucket_and_offset(index: Any, divisor: tuple[Any, Any]) -> tuple[Any, Any]:
    """Return the bucket of the 32-bit `index` and its offset in that bucket: `divmod` by a multiplication.

    The reciprocal in `divisor` is rounded down, so the initial quotient underestimates the bucket by at most 1.
    """
    bucket_rows, reciprocal = divisor
    bucket = np.uint64(index) * reciprocal >> np.uint64(32)
    offset = np.uint64(index) - bucket * bucket_rows
    return bucket + np.uint64(offset >= bucket_rows), min(offset, offset - bucket_rows)


@jit_kernel
def _count_bucket_entries(row: Array, column: Array, bucket_rows: int, include_mirrors: bool, counts: Array) -> None:
    """Add each row bucket's number of entries to `counts`, including mirror images if `include_mirrors`."""
    divisor = _precompute_divisor(bucket_rows)
    for index in range(len(row)):
        source = row[index]
        target = column[index]
        counts[_compute_bucket_and_offset(source, divisor)[0]] += 1
        if include_mirrors and source != target:
            counts[_compute_bucket_and_offset(target, divisor)[0]] += 1


@jit_inline
def _append_to_bucket(key: Any, weight: float, bucket: Any, cursors: Array, keys: Array, key_weights: Array) -> None:
    """Write `key`, and `weight` unless `key_weights` is empty, at the cursor of `bucket`, and advance that cursor."""
    position = cursors[bucket]
    cursors[bucket] = position + 1
    keys[np.uint64(position)] = key
    prefetch(np.int64(keys.ctypes.data) + 8 * position + _WRITE_PREFETCH_BYTES)
    if len(key_weights):
        key_weights[np.uint64(position)] = weight
        prefetch(np.int64(key_weights.ctypes.data) + 8 * position + _WRITE_PREFETCH_BYTES)


@jit_kernel
def _scatter_to_buckets(
    row: Array,
    column: Array,
    weights: Array,
    tile_height: int,
    tile_width: int,
    include_mirrors: bool,
    cursors: Array,
    keys: Array,
    key_weights: Array,
) -> None:
    """Fill `keys` and `key_weights` with the entries, grouped by row bucket. `cursors` has each bucket's start."""
    row_divisor = _precompute_divisor(tile_height)
    column_divisor = _precompute_divisor(tile_width)
    for index in range(len(row)):
        row_bucket, row_offset = _compute_bucket_and_offset(row[index], row_divisor)
        column_bucket, column_offset = _compute_bucket_and_offset(column[index], column_divisor)
        prefetch_sequential(row, index)
        prefetch_sequential(column, index)
        weight = weights[index] if len(weights) else 0.0
        key = encode_shuffle_key(row_offset, column_bucket, column_offset)
        _append_to_bucket(key, weight, row_bucket, cursors, keys, key_weights)
        if include_mirrors and row[index] != column[index]:
            mirror_key = encode_shuffle_key(column_offset, row_bucket, row_offset) | MIRROR_FLAG
            _append_to_bucket(mirror_key, weight, column_bucket, cursors, keys, key_weights)


@jit_kernel
def _compute_asymmetry_checksum(row: Array, column: Array, weight_bits: Array) -> Any:
    """Return the sum of hash(entry) − hash(its mirror image) over all entries, modulo 2⁶⁴."""
    checksum = np.uint64(0)
    for index in range(len(row)):
        source = np.uint64(row[index])
        target = np.uint64(column[index])
        bits = weight_bits[index] if len(weight_bits) else np.uint64(0)
        entry_hash = splitmix64(splitmix64(source << np.uint64(32) | target) + bits)
        mirror_hash = splitmix64(splitmix64(target << np.uint64(32) | source) + bits)
        checksum += entry_hash - mirror_hash
    return checksum
