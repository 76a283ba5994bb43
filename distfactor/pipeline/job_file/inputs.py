"""Lists a job's input files for one date, checks that no day is missing, and fingerprints the files' metadata."""

import datetime
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import pyarrow as pa

from ... import __version__
from ...errors import InputError, MissingInputError
from ...graph.graph import STORE_FORMAT, Graph
from ...graph.ingest.build_store import EdgeList, build_from_edges
from ...graph.ingest.edge_lists import build_or_resume_store
from ...graph.read_graph import CustomBuild, read_graph
from ...io.files.file_listing import FileListing, InputFile, get_input_root, list_files, parse_partition
from ...io.files.partitions import is_partition_key, prune_partitions
from ...io.filtering.filters import ORDERINGS, Filter
from ...io.filtering.predicates import select_values
from ...io.lakehouse.open_snapshot import open_snapshot
from ...io.lakehouse.snapshot import Snapshot
from ...io.open_table import list_input, open_table
from ...io.text.dialect import TextOptions
from ...storage.filesystems.store_errors import redact_urls
from ...storage.fingerprint import compute_fingerprint
from ...storage.location import Location
from .dates import expand_placeholders, parse_placeholders
from .day_sizes import InputDay, check_column_day_sizes, check_file_day_sizes, check_no_missing_days, create_input_days
from .job import Job, select_path_options
from .markers import check_completion_markers
from .sample import SAMPLE_SCHEME, generate_sample_edges
from .windows import DateWindow, find_windows, is_complete_period, resolve_filter

# The options that do not invalidate an edge cache: it handles the first two itself, and the rest apply after it.
_WINDOW_OPTIONS = (
    "filters",
    "as_of",
    "nodes",
    "target_nodes",
    "min_degree",
    "max_degree",
    "k_core",
    "largest_component",
)


@dataclass(frozen=True)
class ExpectedDays:
    """The days whose rows are counted before the graph is read."""

    file_days: list[list[InputDay]] = field(default_factory=list)  # a list per path range or partition key
    column_windows: list[DateWindow] = field(default_factory=list)
    min_ratio: float = 0  # the minimum row count of a day, divided by the typical row count

    def check_row_counts(self, listing: FileListing, read_options: dict[str, Any]) -> None:
        """Raise `MissingInputError` if a day in `listing` has fewer than `min_ratio` times the typical row count."""
        if not (self.min_ratio and (self.file_days or self.column_windows)):
            return
        text_options = TextOptions(**{option.name: read_options.get(option.name) for option in fields(TextOptions)})
        filters = [Filter.parse(condition) for condition in read_options.get("filters", [])]
        # The skipped files are omitted, because `read_graph` logs them.
        table = open_table(FileListing(listing.label, listing.files), text_options, 2, filters)
        for days in self.file_days:
            check_file_day_sizes(table, days, self.min_ratio)
        for window in self.column_windows:
            check_column_day_sizes(table, window, self.min_ratio)


@dataclass(frozen=True)
class ResolvedInput:
    """A job's input for one date, with its placeholders expanded and its files listed."""

    edges: FileListing | Location | list[str]  # the input files, one path, or a list of `sample://` names
    read_options: dict[str, Any]  # keyword arguments of `read_graph`
    record: dict[str, Any]  # the `input` entry of the manifest
    expected_days: ExpectedDays
    can_reuse_files: bool = False  # whether the next day's input may have some, but not all, of these files

    @property
    def row_options(self) -> list[Any]:
        """The release and the options that determine the rows of every file, which an edge cache depends on."""
        return [
            __version__,
            {name: value for name, value in self.record["options"].items() if name not in _WINDOW_OPTIONS},
        ]

    def load_graph(self, build_store: Callable[..., Graph] = build_from_edges) -> Graph:
        """Check the row count of each day, and read the graph. `build_store` builds the tiles of an edge list."""
        if isinstance(self.edges, FileListing):
            self.expected_days.check_row_counts(self.edges, self.read_options)
        return self.read_edges(functools.partial(build_or_resume_store, build_store=build_store))

    def read_edges(self, build_graph: Callable[[EdgeList], Graph]) -> Graph:
        """Call `read_graph` on the input, with `build_graph` for the edge list that it opens."""
        edges = generate_sample_edges(self.edges) if isinstance(self.edges, list) else self.edges
        return read_graph(CustomBuild(edges, build_graph), **self.read_options)


def resolve_input(job: Job) -> ResolvedInput:
    """List and fingerprint the input of `job`. Raise `MissingInputError` if a day or a marker is missing."""
    settings = job.input
    paths = expand_placeholders(settings.path, job.date)
    input_label = redact_urls(settings.path)
    edges: FileListing | Location | list[str] = paths
    files: list[InputFile] = []
    read_options = dict(settings.read_options)
    expected_days = ExpectedDays()
    snapshot = None
    if not settings.path.startswith(SAMPLE_SCHEME):
        catalog = read_options.pop("catalog", None)
        locations = [] if catalog else [Location.from_url(path, settings.storage_options) for path in paths]
        for directory in (job.output.directory, job.output.cache_directory):
            _check_output_outside_input(directory, locations)
        filters = [resolve_filter(text, job.date) for text in settings.filters]
        if len(paths) == 1:
            table = paths[0] if catalog else locations[0]
            version = read_options.pop("snapshot", None)
            snapshot = open_snapshot(table, filters, version, catalog, settings.storage_options)
        listing, row_filters, expected_days = _select_input_files(job, input_label, snapshot or locations, filters)
        files = listing.files
        if settings.marker_name and snapshot:
            raise InputError(
                f"input.marker does not apply to the table {input_label}, whose commits are atomic. Remove it."
            )
        if settings.marker_name:
            static_prefix = re.sub(r"/[^/]*[{*?\[].*", "", settings.path)
            static_root = Location.from_url(static_prefix or "/", settings.storage_options)
            check_completion_markers(files, settings.marker_name, static_root.path)
        if row_filters:
            # Filters become tuples, because the options are stored in the manifest and in each step's fingerprint.
            read_options["filters"] = [
                (condition.column, condition.comparison, condition.value) for condition in row_filters
            ]
        # A single unfiltered path may be a store or a matrix file, which `read_graph` recognizes only from its path.
        edges = locations[0] if len(locations) == 1 and not (settings.filters or snapshot) else listing
    elif settings.filters:
        raise InputError(
            f"input.filters cannot be applied to {input_label}. "
            "Specify the date range in input.path, as in sample://{date-30..date-1}."
        )
    option_file_versions = list_file_versions(select_path_options(read_graph, read_options), settings.storage_options)
    record: dict[str, Any] = {
        "path": input_label,
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "fingerprint": compute_fingerprint([_serialize_file_versions(files) or paths, option_file_versions]),
        "options": redact_options(read_options),
    }
    if snapshot:
        record["snapshot"] = {"format": snapshot.table_format, "id": snapshot.snapshot_id}
        record["fingerprint"] = compute_fingerprint(record["fingerprint"], record["snapshot"])
    # A path such as edges/{date} names other files every day. A path with the month does so only once a month.
    adjacent_paths = [expand_placeholders(settings.path, job.date + datetime.timedelta(offset)) for offset in (-1, 1)]
    can_reuse_files = len(files) > 1 and any(set(paths).intersection(other_paths) for other_paths in adjacent_paths)
    read_options["storage_options"] = settings.storage_options
    return ResolvedInput(edges, read_options, record, expected_days, can_reuse_files)


def list_file_versions(path_options: dict[str, str], storage_options: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the path, size and version of each file that `path_options` refer to, by option name."""
    return {
        name: _serialize_file_versions(list_input(Location.from_url(path, storage_options)).files)
        for name, path in path_options.items()
    }


def redact_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with credentials removed from their string values."""
    return {name: redact_urls(value) if isinstance(value, str) else value for name, value in options.items()}


def _serialize_file_versions(files: Sequence[InputFile]) -> list[tuple[str, int, str]]:
    """Return the path or redacted URL, the size and the version token of each of `files`, for a fingerprint."""
    return [(str(file.location), file.size, file.version_token) for file in files]


def _check_output_outside_input(output_directory: Location, input_locations: list[Location]) -> None:
    """Raise `InputError` if one of `input_locations` would include the files in `output_directory`."""
    for location in input_locations:
        if location == get_input_root(location) and location.contains(output_directory):
            raise InputError(
                f"The output {output_directory} is inside the input {location}. Set output.path outside the input."
            )
        STORE_FORMAT.check_outside_glob(output_directory / "runs/run/step", location)


def _select_input_files(
    job: Job, input_label: str, source: Snapshot | list[Location], filters: list[Filter]
) -> tuple[FileListing, list[Filter], ExpectedDays]:
    """Return the files in `source` that pass the `filters` of `job`, the row-level filters, and the expected days."""
    listing, path_days = (
        (source, []) if isinstance(source, Snapshot) else _list_input_files(job, input_label, source, filters)
    )
    file_days = [path_days] if path_days else []
    column_windows = []
    for window in find_windows(job.input.filters, job.date):
        if _is_partitioned_by(listing, window.column):
            # A day is present only if some of its files pass the other filters.
            other_filters = [condition for condition in filters if condition.column != window.column]
            pruned_listing, _ = prune_partitions(listing, other_filters)
            file_days.append(_group_files_by_day(pruned_listing, window))
        else:
            column_windows.append(window)
    listing, row_filters = prune_partitions(listing, filters)

    # A filter on another partition key may intentionally exclude all of a day's files.
    selected_paths = {file.location.path for file in listing.files}
    selected_file_days = []
    for days in file_days:
        if selected_days := [day for day in days if any(file.location.path in selected_paths for file in day.files)]:
            selected_file_days.append(selected_days)
    return listing, row_filters, ExpectedDays(selected_file_days, column_windows, job.input.min_day_ratio)


def _is_partitioned_by(listing: FileListing, column: str) -> bool:
    """Return whether `column` is a Hive partition key of every non-empty file in `listing`."""
    return is_partition_key(listing.files, column) and all(
        column in file.partition for file in listing.files if file.size
    )


def _list_input_files(
    job: Job, input_label: str, locations: list[Location], filters: list[Filter]
) -> tuple[FileListing, list[InputDay]]:
    """List the files in all `locations`, and also group them by day if the job's path has a date range."""
    if len(locations) == 1:
        listing = list_files(locations[0])
        return FileListing(input_label, listing.files, listing.skipped), []
    (date_range,) = [placeholder for placeholder in parse_placeholders(job.input.path) if placeholder.is_range]
    # An equality such as lang=en must match some files of each day. Other filters may intentionally exclude days.
    equality_filters = [
        condition
        for text, condition in zip(job.input.filters, filters, strict=True)
        if not (parse_placeholders(text) or condition.is_negated or condition.comparison in ORDERINGS)
    ]
    files_by_path: dict[str, InputFile] = {}
    skipped_files: dict[str, str] = {}
    checked_directories: set[str] = set()
    days = []
    for location, day_literal in zip(locations, date_range.format_days(job.date), strict=True):
        try:
            listing = list_files(location, checked_directories)
        except MissingInputError:
            listing = FileListing(input_label, [])
        files_by_path |= {file.location.path: file for file in listing.files}
        skipped_files |= listing.skipped
        if _is_day_selected(location, day_literal, filters):
            try:
                day_files = prune_partitions(listing, equality_filters)[0].files
            except MissingInputError:
                day_files = []
            days.append(InputDay(repr(location), day_files, is_complete_period(day_literal, date_range, job.date)))
    _check_days_have_files(days, input_label)
    return FileListing(input_label, list(files_by_path.values()), skipped_files), days


def _is_day_selected(location: Location, literal: str, filters: list[Filter]) -> bool:
    """Return whether `location` passes the `filters` on those partition keys whose value contains the day `literal`."""
    partition = parse_partition(get_input_root(location).path) if filters else {}
    day_filters = [condition for condition in filters if literal in str(partition.get(condition.column))]
    return all(select_values(condition, [partition[condition.column]]) for condition in day_filters)


def _group_files_by_day(listing: FileListing, window: DateWindow) -> list[InputDay]:
    """Assign the files of `listing` to the days of `window` by partition value, and check that no day is missing."""
    values = pa.array([file.partition.get(window.column) for file in listing.files], pa.string())
    days = create_input_days(window)
    for file, day_index in zip(listing.files, window.assign_days(values, is_partition=True), strict=True):
        if day_index >= 0:
            days[day_index].files.append(file)
    _check_days_have_files(days, listing.label)
    return days


def _check_days_have_files(days: list[InputDay], input_label: str) -> None:
    """Raise `MissingInputError` unless each required day in `days` has a non-empty file."""
    required_days = [day for day in days if day.is_required]
    missing_labels = [day.label for day in required_days if not any(file.size for file in day.files)]
    check_no_missing_days(missing_labels, len(required_days), input_label)
