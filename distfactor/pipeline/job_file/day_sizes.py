"""Checks that no day of a job's input is empty, or has fewer than `min_day_ratio` times the typical row count.

The typical row count is that of the reference day, which is at `_REFERENCE_QUANTILE` of the day sizes.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...engine import TaskExecutor, partition_by_weight
from ...errors import MissingInputError
from ...io.files.file_listing import InputFile
from ...io.files.file_splits import group_splits_by_file
from ...io.filtering.bounds import simplify_filters
from ...io.filtering.periods import parse_period
from ...io.lakehouse.file_bounds import is_parquet_split, read_file_bounds
from ...io.source import InputSplit, TableSource, decode_column
from ...io.text.streams import LineSplit
from .windows import DateWindow

_MAX_DAYS_IN_MESSAGE = 5
# The size quantile of the reference day. The median day would be undersized if half of the days were undersized.
_REFERENCE_QUANTILE = 0.75
_MAX_COMPRESSION_RATIO = 4  # the assumed maximum ratio of bytes per row between uncompressed and compressed days
_MAX_HEADER_ONLY_FILE_BYTES = 1 << 12  # the size in bytes below which a text file may have no data rows
_MAX_BUFFERED_VALUES = 1 << 18  # the number of buffered date values above which they are assigned to days
_TICKS_PER_MINUTE = {"s": 60, "ms": 60 * 10**3, "us": 60 * 10**6, "ns": 60 * 10**9}
_MIN_TASK_ROWS = 1 << 20
_MAX_TASK_ROWS = 1 << 26


@dataclass(frozen=True)
class InputDay:
    """One day of a job's input, and its files."""

    label: str  # the day's name in error messages
    files: list[InputFile]  # empty if a column identifies the day, rather than the path or a partition
    is_complete: bool  # whether the day ends before the run's date
    is_required: bool = True  # false if the day is only a reference for the typical row count


def create_input_days(window: DateWindow) -> list[InputDay]:
    """Return an `InputDay` without files for each day of `window`."""
    return [InputDay(f"{window.column}={day.literal}", [], day.is_complete, day.is_required) for day in window.days]


def check_file_day_sizes(table: TableSource, days: Sequence[InputDay], min_ratio: float) -> None:
    """Raise `MissingInputError` if the files of one of `days` have under `min_ratio` times the typical row count."""
    splits_by_file: dict[str, list[InputSplit]] = {}
    for split in table.splits:
        splits_by_file.setdefault(split.label, []).append(split)
    splits_by_day = {
        day.label: [split for file in day.files for split in splits_by_file.get(repr(file.location), [])]
        for day in days
    }
    if table.splits and isinstance(table.splits[0], LineSplit):
        row_counts = _count_text_day_rows(table, days, splits_by_day, min_ratio)
        if row_counts is None:
            return
    else:  # Parquet footers store the row counts
        row_counts = {label: sum(split.row_count for split in splits) for label, splits in splits_by_day.items()}
    _check_row_counts(days, row_counts, min_ratio, table.label)


def check_column_day_sizes(table: TableSource, window: DateWindow, min_ratio: float) -> None:
    """Raise `MissingInputError` if a day of `window` has under `min_ratio` times the typical row count.

    Only rows that pass the filters of `table` count. Only the filtered columns are read, and only of the files whose
    statistics do not decide the count.
    """
    known_row_counts, unknown_splits = _count_rows_from_statistics(table, window)
    table = replace(table, splits=unknown_splits)
    executor = TaskExecutor(entry_count=table.row_count)
    split_ranges = partition_by_weight(
        [split.row_count for split in table.splits], executor.slot_count, _MAX_TASK_ROWS, _MIN_TASK_ROWS
    )
    split_groups = [table.splits[split_range.start : split_range.stop] for split_range in split_ranges]
    partial_counts = executor.map("count-days", functools.partial(_count_rows_by_day, window), split_groups)
    day_row_counts = sum(partial_counts, known_row_counts)
    days = create_input_days(window)
    row_counts = {day.label: int(row_count) for day, row_count in zip(days, day_row_counts, strict=True)}
    _check_row_counts(days, row_counts, min_ratio, table.label)


def check_no_missing_days(missing_labels: Sequence[str], day_count: int, input_label: str, hint: str = "") -> None:
    """Raise `MissingInputError` if `missing_labels` is not empty. The message lists those days and ends with `hint`."""
    if missing_labels:
        raise MissingInputError(
            f"No data for {len(missing_labels)} of {day_count} days in {input_label}: "
            f"{_format_day_labels(missing_labels)}. Run again when the input is complete.{hint}"
        )


def _count_rows_from_statistics(table: TableSource, window: DateWindow) -> tuple[Array, list[InputSplit]]:
    """Count the rows of the Parquet files that are within one day and pass every filter. Also return other splits."""
    day_row_counts = np.zeros(len(window.days), np.int64)
    splits_by_path = group_splits_by_file(table)
    if splits_by_path is None or not is_parquet_split(table.splits[0]):
        return day_row_counts, list(table.splits)
    filters = table.splits[0].filters
    files = [splits[0].file for splits in splits_by_path.values()]
    file_bounds = read_file_bounds([splits[0] for splits in splits_by_path.values()])
    unknown_splits = []
    for file, splits, bounds in zip(files, splits_by_path.values(), file_bounds, strict=True):
        remaining_filters = simplify_filters(filters, bounds)
        if remaining_filters == [] and window.column in bounds and not getattr(file, "deleted_row_readers", ()):
            first_day, last_day = window.assign_days(bounds[window.column].extremes)
            if first_day == last_day >= 0:
                day_row_counts[first_day] += sum(split.row_count for split in splits)
                continue
        if remaining_filters is not None:
            unknown_splits += splits
    return day_row_counts, unknown_splits


def _count_text_day_rows(
    table: TableSource, days: Sequence[InputDay], splits_by_day: dict[str, list[InputSplit]], min_ratio: float
) -> dict[str, int] | None:
    """Return the row counts of `days` by label, or None if every day's byte count implies that it meets `min_ratio`.

    Only the reference day and the days below the byte threshold are parsed. The others use the reference day's count.
    """
    byte_counts = {day.label: sum(file.size for file in day.files) for day in days}
    complete_days = [day for day in days if day.is_complete]
    reference_label = _choose_reference_day({day.label: byte_counts[day.label] for day in complete_days or days})
    min_bytes = _MAX_COMPRESSION_RATIO * min_ratio * byte_counts[reference_label]
    labels_to_parse = {
        day.label
        for day in days
        if byte_counts[day.label] < max(min_bytes, _MAX_HEADER_ONLY_FILE_BYTES * len(day.files))
    }
    if not labels_to_parse:
        return None
    labeled_splits = [(label, split) for label in {*labels_to_parse, reference_label} for split in splits_by_day[label]]
    splits = [split for _, split in labeled_splits]
    executor = TaskExecutor(entry_count=sum(split.row_count for split in splits))
    split_counts = executor.map("count-rows", functools.partial(_count_split_rows, next(iter(table.types))), splits)
    row_counts = Counter[str]()
    for (label, _), count in zip(labeled_splits, split_counts, strict=True):
        row_counts[label] += count
    return {day.label: row_counts[day.label if day.label in labels_to_parse else reference_label] for day in days}


def _check_row_counts(days: Sequence[InputDay], row_counts: dict[str, int], min_ratio: float, input_label: str) -> None:
    """Raise `MissingInputError` if a required day is empty, or is complete but below `min_ratio` of a typical day."""
    hint = f" If the input is correct, decrease input.min_day_ratio, which is {min_ratio:g}; 0 accepts any day."
    required_labels = [day.label for day in days if day.is_required]
    empty_labels = [label for label in required_labels if not row_counts[label]]
    check_no_missing_days(empty_labels, len(required_labels), input_label, hint)
    complete_counts = {day.label: row_counts[day.label] for day in days if day.is_complete and row_counts[day.label]}
    if not complete_counts:
        return
    reference_count = complete_counts[_choose_reference_day(complete_counts)]
    undersized_counts = {
        label: count for label, count in complete_counts.items() if count < min_ratio * reference_count
    }
    if undersized_days := [
        f"{label} has {undersized_counts[label]:,}" for label in required_labels if label in undersized_counts
    ]:
        raise MissingInputError(
            f"Too few rows for {len(undersized_days)} of {len(required_labels)} days in {input_label}, "
            f"where a typical day has {reference_count:,}: {_format_day_labels(undersized_days)}. "
            f"Run again when the input is complete.{hint}"
        )


def _choose_reference_day(day_sizes: dict[str, int]) -> str:
    """Return the label of the day at `_REFERENCE_QUANTILE` of `day_sizes`, which maps labels to row or byte counts."""
    return sorted(day_sizes, key=day_sizes.__getitem__)[round(_REFERENCE_QUANTILE * (len(day_sizes) - 1))]


def _count_split_rows(column: str, split: InputSplit) -> int:
    """Count the rows of `split` by parsing one `column`."""
    return sum(len(values) for (values,) in split.iter_batches([column]))


def _count_rows_by_day(window: DateWindow, splits: Sequence[InputSplit]) -> Array:
    """Count the rows of `splits` in each day of `window`."""
    day_row_counts = np.zeros(len(window.days), np.int64)
    for value_counts in _iter_value_counts(window, splits):
        values, counts = value_counts.flatten()
        day_indices = window.assign_days(values)
        is_in_window = day_indices >= 0
        np.add.at(day_row_counts, day_indices[is_in_window], counts.to_numpy()[is_in_window])
    return day_row_counts


def _iter_value_counts(window: DateWindow, splits: Sequence[InputSplit]) -> Iterator[pa.StructArray]:
    """Yield the distinct values of `window.column` in `splits`, with their counts.

    Batches are concatenated until they exceed `_MAX_BUFFERED_VALUES`, to amortize the per-day cost of `assign_days`.
    """
    periods = [parse_period(day.end_literal or "") for day in window.days]
    has_minute_bounds = all(period and not (period.start.second or period.start.microsecond) for period in periods)
    buffered_counts: list[pa.StructArray] = []
    for split in splits:
        for (column,) in split.iter_batches([window.column]):
            if pa.types.is_timestamp(column.type) and has_minute_bounds:
                # Truncating to minutes leaves at most 1440 distinct values per day.
                minute_ticks = _TICKS_PER_MINUTE[column.type.unit]
                column = pa.array(column.view(pa.int64()).to_numpy() // minute_ticks * minute_ticks).view(column.type)
            value_counts = pc.value_counts(decode_column(column))
            if buffered_counts and (
                value_counts.type != buffered_counts[0].type or sum(map(len, buffered_counts)) > _MAX_BUFFERED_VALUES
            ):
                yield pa.concat_arrays(buffered_counts)
                buffered_counts = []
            if len(column):
                buffered_counts.append(value_counts)
    if buffered_counts:
        yield pa.concat_arrays(buffered_counts)


def _format_day_labels(labels: Sequence[str]) -> str:
    """Join the first `_MAX_DAYS_IN_MESSAGE` of `labels` for an error message."""
    ellipsis = ", …" if len(labels) > _MAX_DAYS_IN_MESSAGE else ""
    return ", ".join(labels[:_MAX_DAYS_IN_MESSAGE]) + ellipsis
