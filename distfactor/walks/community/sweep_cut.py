"""The sweep profile of a ranking: the cut and the volume of every prefix."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...engine import ShuffleInput, StoredMatrix, TableShuffle, Tall, TaskExecutor, receive_table
from ...kernels.buffers import empty, take
from ...storage.arrow import to_arrow, to_numpy
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from ..query_results import add_query_column, save_columns
from ..random_walk import RandomWalk
from .cut_gains import compute_cut_gains

_SWEEP_EXPONENTS = np.linspace(0, 1, 512)  # a query's sweep table has these powers of its ranking's length


class PrefixCuts(NamedTuple):
    """The cut and the volume of selected prefixes of a ranking. Each array has one element per prefix."""

    size: Array
    cut: Array
    volume: Array
    total_volume: float  # the volume of all reachable nodes

    @property
    def conductance(self) -> Array:
        return self._divide_cut(np.minimum(self.volume, self.total_volume - self.volume))

    @property
    def normalized_cut(self) -> Array:
        return self._divide_cut(self.volume * (1 - self.volume / (self.total_volume or 1)))

    def _divide_cut(self, volume: Array) -> Array:
        """Return `cut / volume`. Where `volume` is not positive, return 0 if the cut is 0, and 1 otherwise."""
        return np.divide(self.cut, volume, out=np.sign(self.cut), where=volume > 0)


class SweepProfile(Protocol):
    """The cut and the volume of every prefix of one ranking. Searches omit the whole ranking, which may have no cut."""

    @property
    def reachable_count(self) -> int:
        """The number of nodes with a finite score, seeds included."""

    def read_prefixes(self, sizes: Array) -> PrefixCuts:
        """Read the prefixes with the given `sizes`, which must be ascending."""

    def find_minimum(self, objective: Callable[[PrefixCuts], Array], min_size: int, max_size: int) -> tuple[float, int]:
        """Return the minimum of `objective` from `min_size` to `max_size` inclusive, and its smallest minimizer."""

    def fold_segments[State](
        self, update: Callable[[State, PrefixCuts], tuple[State, bool]], state: State, min_size: int
    ) -> State:
        """Fold `update`, which returns (next state, whether to continue), over the segments from `min_size` on."""


@dataclass(frozen=True)
class InMemoryProfile:
    """A `SweepProfile` of one segment. Element i of `cut` and `volume` is for the prefix of size i + 1."""

    cut: Array
    volume: Array
    total_volume: float

    @property
    def reachable_count(self) -> int:
        return len(self.cut)

    def read_prefixes(self, sizes: Array) -> PrefixCuts:
        return PrefixCuts(sizes, self.cut[sizes - 1], self.volume[sizes - 1], self.total_volume)

    def find_minimum(self, objective: Callable[[PrefixCuts], Array], min_size: int, max_size: int) -> tuple[float, int]:
        if not len(sizes := np.arange(min_size, min(max_size + 1, self.reachable_count))):
            return np.inf, min_size
        values = objective(self.read_prefixes(sizes))
        index = int(values.argmin())
        return float(values[index]), min_size + index

    def fold_segments[State](
        self, update: Callable[[State, PrefixCuts], tuple[State, bool]], state: State, min_size: int
    ) -> State:
        sizes = np.arange(min_size, self.reachable_count)
        return update(state, self.read_prefixes(sizes))[0] if len(sizes) else state


def tabulate_sweep(profile: SweepProfile, query_name: Any, size: int) -> tuple[pa.Table, dict[str, float]]:
    """Return the sweep table of `profile`, at log-spaced sizes and at `size`, and the metrics at `size`."""
    sizes = max(profile.reachable_count - 1, 1) ** _SWEEP_EXPONENTS
    prefixes = profile.read_prefixes(np.union1d(sizes.round().astype(np.int64), [size]))
    metrics = {
        "cut": prefixes.cut,
        "volume": prefixes.volume,
        "conductance": prefixes.conductance,
        "normalized_cut": prefixes.normalized_cut,
    }
    table = pa.Table.from_arrays([to_arrow(prefixes.size), *map(to_arrow, metrics.values())], ["size", *metrics])
    index = prefixes.size.searchsorted(size)
    return add_query_column(table, query_name), {name: float(values[index]) for name, values in metrics.items()}


@dataclass(frozen=True)
class _ProfileSegment:
    """The prefixes with the given `sizes`. The file at `location` has cumulative sums from the segment's start."""

    location: Location
    sizes: range
    preceding_sums: Array  # the cut and the volume at the end of the previous segment
    total_volume: float

    def read_prefixes(self, sizes: Array) -> PrefixCuts:
        """Read the cut and the volume of the prefixes with the given `sizes`, which must lie in this segment."""
        indices = sizes - self.sizes.start
        with SectionFile(self.location) as file:
            cut = take(file.read("cut"), indices)
            volume = take(file.read("volume"), indices)
        cut += self.preceding_sums[0]
        volume += self.preceding_sums[1]
        return PrefixCuts(sizes, np.maximum(cut, 0, out=cut), volume, self.total_volume)


_SegmentRange = tuple[_ProfileSegment, range]  # a segment, and a range of its sizes


@dataclass(frozen=True)
class _StoredProfile:
    """A `SweepProfile` in segment files, which tasks read."""

    executor: TaskExecutor
    segments: list[_ProfileSegment]
    reachable_count: int

    def read_prefixes(self, sizes: Array) -> PrefixCuts:
        tasks = []
        for segment in self.segments:
            segment_sizes = sizes[(segment.sizes.start <= sizes) & (sizes < segment.sizes.stop)]
            if len(segment_sizes):
                tasks.append((segment, segment_sizes))
        results = self.executor.map("read-cuts", _read_prefixes_at_sizes, tasks)
        cut = np.concatenate([prefixes.cut for prefixes in results])
        volume = np.concatenate([prefixes.volume for prefixes in results])
        return PrefixCuts(sizes, cut, volume, results[0].total_volume)

    def find_minimum(self, objective: Callable[[PrefixCuts], Array], min_size: int, max_size: int) -> tuple[float, int]:
        tasks = list(self._iter_segment_ranges(min_size, max_size))
        minima = self.executor.map("search-cuts", functools.partial(_find_segment_minimum, objective), tasks)
        return min(minima, default=(np.inf, min_size))

    def fold_segments[State](
        self, update: Callable[[State, PrefixCuts], tuple[State, bool]], state: State, min_size: int
    ) -> State:
        for task in self._iter_segment_ranges(min_size, self.reachable_count):
            update_segment = functools.partial(_update_state_with_segment, update, state)
            state, should_continue = self.executor.map("scan-cuts", update_segment, [task])[0]
            if not should_continue:
                break
        return state

    def _iter_segment_ranges(self, min_size: int, max_size: int) -> Iterator[_SegmentRange]:
        """Split the sizes `min_size` to `max_size` by segment, omitting the entire reachable set, which has no cut."""
        for segment in self.segments:
            stop = min(max_size + 1, segment.sizes.stop, self.reachable_count)
            if sizes := range(max(min_size, segment.sizes.start), stop):
                yield segment, sizes


def build_sweep_profiles(
    walk: RandomWalk,
    shuffle: TableShuffle,
    ranks: Tall,
    stored_ranks: Sequence[StoredMatrix],
    reachable_counts: Array,
    total_volumes: Array,
) -> list[SweepProfile]:
    """Build the profile of each column of `ranks`, by summing the nodes' cut gains and degrees in rank order."""
    column_count = len(stored_ranks)
    (gains,) = save_columns([compute_cut_gains(walk, ranks)], column_count, shuffle.directory / "gains")
    (degrees,) = save_columns([walk.degrees], 1, shuffle.directory / "degrees")
    executor = walk.session.executor
    tasks = shuffle.list_tasks(column_count)
    executor.map(
        "scatter-cuts", functools.partial(_scatter_gains_by_rank, shuffle, stored_ranks, gains, degrees), tasks
    )
    inputs = shuffle.route_columns(executor, "gains", column_count)
    segment_sums = executor.map("sum-cuts", functools.partial(_write_segment, shuffle), inputs)
    profiles: list[SweepProfile] = []
    for column, column_sums in enumerate(np.reshape(segment_sums, (column_count, -1, 2))):
        preceding_sums = np.vstack([np.zeros(2), column_sums.cumsum(axis=0)])
        segments = [
            _ProfileSegment(
                _get_segment_location(shuffle, column, partition),
                range(rows.start + 1, rows.stop + 1),
                preceding_sums[partition],
                total_volumes[column],
            )
            for partition, rows in enumerate(shuffle.partitions)
        ]
        profiles.append(_StoredProfile(executor, segments, int(reachable_counts[column])))
    return profiles


def _get_segment_location(shuffle: TableShuffle, column: int, partition: int) -> Location:
    return shuffle.directory / f"profile-{column}-{partition}"


def _scatter_gains_by_rank(
    shuffle: TableShuffle,
    ranks: Sequence[StoredMatrix],
    gains: StoredMatrix,
    degrees: StoredMatrix,
    task: tuple[int, int],
) -> None:
    """Send the cut gain and the degree of the node with rank r to the partition that holds row r − 1."""
    column, partition = task
    rows = shuffle.partitions[partition]
    columns = {
        "rank": ranks[column].read(rows)[:, 0],
        "cut": gains.read(rows, [column])[:, 0],
        "volume": degrees.read(rows)[:, 0],
    }
    partition_count = len(shuffle.partitions)
    bucket_counts = [len(row_range.buckets) for row_range in shuffle.partitions]
    bucket_partitions = np.arange(partition_count, dtype=np.uint16).repeat(bucket_counts)
    receivers = bucket_partitions.take((columns["rank"] - 1) // rows.axis.bucket_rows)
    order = np.argsort(receivers, kind="stable")
    table = pa.Table.from_arrays([to_arrow(take(values, order)) for values in columns.values()], list(columns))
    bounds = [0, *np.bincount(receivers, minlength=partition_count).cumsum()]
    shuffle.send_table(f"gains-{column}", partition, table, bounds)


def _write_segment(shuffle: TableShuffle, task: tuple[int, ShuffleInput]) -> list[float]:
    """Write the cumulative cut and volume of the received nodes in rank order, and return the two totals."""
    column, shuffle_input = task
    partition = shuffle_input.receiver
    table = receive_table(shuffle_input)
    first_rank = shuffle.partitions[partition].start + 1
    indices = np.subtract(to_numpy(table["rank"]), first_rank, out=empty(len(table), np.int64))
    cumulative_sums = {}
    for name in ("cut", "volume"):
        values = empty(len(table), np.float64)
        values[indices] = to_numpy(table[name])
        cumulative_sums[name] = values.cumsum(out=values)
    write_sections(_get_segment_location(shuffle, column, partition), cumulative_sums)
    return [values[-1] for values in cumulative_sums.values()]


def _read_prefixes_at_sizes(task: tuple[_ProfileSegment, Array]) -> PrefixCuts:
    """Read the prefix cuts for `task`, a pair of a segment and an array of prefix sizes."""
    segment, sizes = task
    return segment.read_prefixes(sizes)


def _read_prefixes_in_range(task: _SegmentRange) -> PrefixCuts:
    """Read the prefix cuts for `task`, a pair of a segment and a range of prefix sizes."""
    segment, sizes = task
    return segment.read_prefixes(np.arange(sizes.start, sizes.stop))


def _find_segment_minimum(objective: Callable[[PrefixCuts], Array], task: _SegmentRange) -> tuple[float, int]:
    """Return the minimum of `objective` over the sizes in `task`, and its smallest minimizer."""
    _, sizes = task
    values = objective(_read_prefixes_in_range(task))
    return float(values.min()), sizes[values.argmin()]


def _update_state_with_segment[State](
    update: Callable[[State, PrefixCuts], tuple[State, bool]], state: State, task: _SegmentRange
) -> tuple[State, bool]:
    """Return `update(state, prefixes)` for the prefixes in the size range of `task`."""
    return update(state, _read_prefixes_in_range(task))
