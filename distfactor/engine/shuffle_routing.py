"""Delivery of the sections of many senders' files to many receivers, with few requests to an object store.

Reading directly takes a request for each pair of a sender and a receiver. Above `_MAX_DIRECT_PAIRS_PER_TASK`, rounds of
merge tasks come first. Each merges a share of the sections of up to `_MAX_MERGE_FAN_IN` files into one file, which
divides the number of files that a receiver reads by that fan-in. Requests then grow as T log T for T tasks.
`reduce_files` does the same for files that every receiver reads in full.
"""

import functools
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from ..kernels.buffers import concatenate, empty
from ..storage.location import Location
from ..storage.section_file import SectionFile, write_sections
from .executor import TaskExecutor

_MAX_DIRECT_PAIRS_PER_TASK = 16  # the limit of senders × receivers / (senders + receivers) without a merge round
_MAX_MERGE_FAN_IN = 32
_MAX_CONCURRENT_REQUESTS = 16  # the maximum number of parallel reads from a remote file system


class ShuffleFile(NamedTuple):
    """A file whose arrays have the sections from `first_section` on, each with one subsection for each of `senders`."""

    location: Location
    senders: tuple[int, ...]  # in ascending order
    first_section: int = 0


class ShuffleInput(NamedTuple):
    """The `sections` that one receiver reads, and the `files` that contain them."""

    files: Sequence[ShuffleFile]
    sections: range

    @property
    def receiver(self) -> int:
        """The index of the receiver, if each has one section."""
        return self.sections.start


class ShuffleReader:
    """Reads a `ShuffleInput`. A sender whose file lacks an array has sent empty sections of it."""

    def __init__(self, shuffle_input: ShuffleInput) -> None:
        self._files, self._sections = shuffle_input
        self._section_files = [SectionFile(file.location) for file in self._files]
        self.is_cached = all(file.is_cached for file in self._section_files)
        file_senders = np.concatenate([file.senders for file in self._files])
        self._sender_order = np.argsort(file_senders)
        self.senders = file_senders[self._sender_order]  # in ascending order
        self._is_merged = len(self.senders) > len(self._files) or not np.array_equal(self.senders, file_senders)
        self._apply_concurrently(_read_header, self._section_files)

    def __contains__(self, name: str) -> bool:
        return any(name in file for file in self._section_files)

    def get_sizes(self, name: str) -> Array:
        """Return the element counts of the array `name`, with a row for each of `senders` and a column per section."""
        return self._locate_sections(name)[1]

    def read_by_sender(self, name: str) -> Array:
        """Return a new array with the sections of the array `name`, ordered by sender and then by section."""
        values = self._read_files(name)
        return _concatenate_slices(values, *self._locate_sections(name)) if self._is_merged else values

    def split_by_sender(self, name: str) -> list[Array]:
        """Return the sections of the array `name` as an array for each of `senders`. They must not be modified."""
        if self.is_cached and not self._is_merged and all(name in file for file in self._section_files):
            return [file.read(name, self._get_subsections(index)) for index, file in enumerate(self._section_files)]
        return np.split(self.read_by_sender(name), self.get_sizes(name).sum(axis=1).cumsum()[:-1])

    def iter_sections(self, name: str) -> Iterator[Array]:
        """Yield a new array for each section of the array `name`, ordered by sender."""
        if len(self._sections) == 1:
            yield self.read_by_sender(name)
            return
        values = self._read_files(name)
        starts, sizes = self._locate_sections(name)
        for section_starts, section_sizes in zip(starts.T, sizes.T, strict=True):
            yield _concatenate_slices(values, section_starts, section_sizes)

    def read_by_section(self, name: str) -> tuple[Array, Array]:
        """Return the array `name` in the layout of a `ShuffleFile`, and the bounds of its subsections."""
        starts, sizes = self._locate_sections(name)
        return _concatenate_slices(self._read_files(name), starts.T, sizes.T), np.append(0, sizes.T.cumsum())

    def _get_subsections(self, file_index: int) -> range:
        """Return the indices, in file `file_index`, of the subsections that this reader reads."""
        _, senders, first_section = self._files[file_index]
        return range(
            (self._sections.start - first_section) * len(senders), (self._sections.stop - first_section) * len(senders)
        )

    def _get_subsection_sizes(self, file_index: int, name: str) -> Array:
        subsections = self._get_subsections(file_index)
        if name not in (file := self._section_files[file_index]):
            return np.zeros(len(subsections), np.int64)
        bounds = file.get_bounds(name)[subsections.start : subsections.stop + 1]
        return bounds[1:] - bounds[:-1]

    def _locate_sections(self, name: str) -> tuple[Array, Array]:
        """Return the offset in `_read_files(name)` and the size of each section, indexed by sender and section."""
        starts = []
        sizes = []
        offset = 0
        for file_index in range(len(self._files)):
            file_sizes = self._get_subsection_sizes(file_index, name).reshape(len(self._sections), -1)
            starts.append((offset + file_sizes.cumsum().reshape(file_sizes.shape) - file_sizes).T)
            sizes.append(file_sizes.T)
            offset += int(file_sizes.sum())
        return np.concatenate(starts)[self._sender_order], np.concatenate(sizes)[self._sender_order]

    def _read_files(self, name: str) -> Array:
        """Return the subsections of the array `name` of all files, concatenated in file order."""
        file_indices = range(len(self._files))
        offsets = np.cumsum([0, *(self._get_subsection_sizes(index, name).sum() for index in file_indices)])
        dtypes = {file.get_dtype(name) for file in self._section_files if name in file}
        values = empty(offsets[-1], np.result_type(*dtypes))

        def read_file(index: int) -> None:
            if offsets[index] < offsets[index + 1]:
                with self._section_files[index] as file:
                    file.read(name, self._get_subsections(index), values[offsets[index] : offsets[index + 1]])

        self._apply_concurrently(read_file, file_indices)
        return values

    def _apply_concurrently(self, function: Callable[[Any], None], items: Sequence[Any]) -> None:
        """Call `function` on each of `items`, on several threads if the files are remote."""
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            map_items: Any = map if self._files[0].location.is_local else pool.map
            list(map_items(function, items))


def route_sections(
    executor: TaskExecutor,
    directory: Location,
    locations: Sequence[Location | None],
    array_names: Sequence[str],
    section_ranges: Sequence[range],
) -> list[ShuffleInput]:
    """Return the input of each receiver, after any merge rounds.

    Args:
        executor: Runs the merge tasks.
        directory: The directory for merged files, which the caller removes.
        locations: The section file of each sender, or None if it sends nothing.
        array_names: The arrays to deliver. They have the same number of sections in every file that has them.
        section_ranges: The consecutive ranges of sections that the receivers read.
    """
    files = [ShuffleFile(location, (sender,)) for sender, location in enumerate(locations) if location]
    groups: list[tuple[Sequence[ShuffleFile], Sequence[range]]] = [(files, section_ranges)]
    while directory.is_object_store and (fan_in := _choose_fan_in(*map(len, groups[0]))) > 1:
        name_prefix = f"merged-{uuid.uuid4().hex[:8]}"
        tasks: list[tuple[ShuffleInput, Location]] = []
        merged_groups: list[tuple[Sequence[ShuffleFile], Sequence[range]]] = []
        for group_files, ranges in groups:
            # Consecutive senders of sorted input fill the same sections, so each merge takes every k-th file.
            stride = -(-len(group_files) // fan_in)
            file_sets = [group_files[start::stride] for start in range(stride)]
            sender_sets = [tuple(sorted(sender for file in inputs for sender in file.senders)) for inputs in file_sets]
            for start, stop in pairwise(sorted({-(-len(ranges) * index // fan_in) for index in range(fan_in + 1)})):
                sections = range(ranges[start].start, ranges[stop - 1].stop)
                merged_files = []
                for inputs, senders in zip(file_sets, sender_sets, strict=True):
                    location = directory.get_sharded_child(f"{name_prefix}-{len(tasks)}")
                    tasks.append((ShuffleInput(inputs, sections), location))
                    merged_files.append(ShuffleFile(location, senders, sections.start))
                merged_groups.append((merged_files, ranges[start:stop]))
        executor.map("merge-shuffle", functools.partial(_merge_files, array_names), tasks)
        groups = merged_groups
    return [ShuffleInput(group_files, sections) for group_files, ranges in groups for sections in ranges]


def reduce_files(
    executor: TaskExecutor,
    directory: Location,
    locations: Sequence[Location],
    merge_files: Callable[[Sequence[Location], Location], object],
) -> list[Location]:
    """Return files that stand for `locations`, in order: on an object store, at most `_MAX_MERGE_FAN_IN`.

    `merge_files(inputs, output)` writes one file for consecutive `inputs` to `directory`, which the caller removes.
    """
    files = list(locations)
    while directory.is_object_store and len(files) > _MAX_MERGE_FAN_IN:
        name_prefix = f"reduced-{uuid.uuid4().hex[:8]}"
        tasks = [
            (inputs, directory.get_sharded_child(f"{name_prefix}-{index}"))
            for index, inputs in enumerate(batched(files, _MAX_MERGE_FAN_IN, strict=False))
        ]
        executor.map("merge-shuffle", lambda task: merge_files(*task), tasks)
        files = [output for _, output in tasks]
    return files


def _choose_fan_in(file_count: int, receiver_count: int) -> int:
    """Return the fan-in of the next merge round, or 1 if the receivers should read the files directly."""
    if file_count * receiver_count <= _MAX_DIRECT_PAIRS_PER_TASK * (file_count + receiver_count):
        return 1
    # The square root divides the requests evenly between the merge tasks and the receivers.
    return min(_MAX_MERGE_FAN_IN, math.isqrt(min(file_count, receiver_count) - 1) + 1)


def _merge_files(array_names: Sequence[str], task: tuple[ShuffleInput, Location]) -> None:
    """Write the arrays `array_names` of the input of `task` as one `ShuffleFile`, at the location of `task`."""
    shuffle_input, location = task
    reader = ShuffleReader(shuffle_input)
    write_sections(location, {name: reader.read_by_section(name) for name in array_names if name in reader})


def _read_header(file: SectionFile) -> None:
    with file:
        pass


def _concatenate_slices(values: Array, starts: Array, sizes: Array) -> Array:
    """Concatenate the slices of `values` that have `starts` and `sizes`, in row-major order."""
    bounds = zip(starts.ravel().tolist(), (starts + sizes).ravel().tolist(), strict=True)
    return concatenate([values[start:stop] for start, stop in bounds])
