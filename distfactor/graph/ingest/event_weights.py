"""Weights of rows that are events: exponential decay with their age, and a factor for each type of event."""

import datetime
import math
import numbers
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...errors import InputError
from ...io.column_inference import resolve_column
from ...io.filtering.periods import parse_period
from ...io.parquet import ParquetSplit
from ...io.source import TEXT_TYPE, InputSplit, TableSource, decode_column
from ...options import parse_date
from ...storage.arrow import to_numpy

EVENT_OPTION_NAMES = ("time", "half_life", "as_of", "time_unit", "event", "event_weights")

_DAY_SECONDS = 86400
_DURATION_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": _DAY_SECONDS, "w": 7 * _DAY_SECONDS}
_DURATION_PATTERN = re.compile(
    r"(\d+(?:\.\d+)?) *(s|seconds?|min|minutes?|h|hours?|d|days?|w|weeks?)", re.IGNORECASE | re.ASCII
)
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EPOCH = datetime.datetime(1970, 1, 1)


@dataclass(frozen=True)
class EventWeights:
    """The factor of each row's weight: that of its `event`, times 0.5 to the power of its age in half-lives."""

    time_column: str | None = None
    half_life_seconds: float = math.inf
    as_of: datetime.date = datetime.date.min  # ages are measured from midnight UTC at the start of this date
    time_unit: str | None = None  # the unit of numeric times since the Unix epoch
    event_column: str | None = None
    weights_by_event: tuple[tuple[str, float], ...] = ()
    partition_keys: tuple[str, ...] = ()  # those of the two columns whose values are in the paths of the files

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> EventWeights | None:
        """Validate the `EVENT_OPTION_NAMES` in the `read_graph` `options`. Return None if none of them is set."""
        time, half_life, as_of, time_unit, event, event_weights = map(options.get, EVENT_OPTION_NAMES)
        for name, required_name in [
            ("time", "half_life"),
            ("half_life", "time"),
            ("as_of", "half_life"),
            ("time_unit", "time"),
            ("event", "event_weights"),
            ("event_weights", "event"),
        ]:
            if options.get(name) is not None and options.get(required_name) is None:
                raise InputError(f"{name} requires {required_name}. Set {required_name}, or omit {name}.")
        if time is None and event is None:
            return None
        weighting = cls() if event is None else cls(event_column=event, weights_by_event=_parse_weights(event_weights))
        if time is None:
            return weighting
        as_of = datetime.datetime.now(datetime.UTC).date() if as_of is None else parse_date("as_of", as_of)
        seconds = _parse_half_life(half_life)
        return replace(weighting, time_column=time, half_life_seconds=seconds, as_of=as_of, time_unit=time_unit)

    def to_options(self) -> dict[str, Any]:
        """Return the options of `read_graph` that give these weights, as JSON values."""
        options: dict[str, Any] = {}
        if self.time_column:
            options |= {"time": self.time_column, "half_life": f"{self.half_life_seconds:f}s"}
            options |= {"as_of": self.as_of.isoformat(), "time_unit": self.time_unit}
        if self.event_column:
            options |= {"event": self.event_column, "event_weights": dict(self.weights_by_event)}
        return options

    @property
    def stored_columns(self) -> list[str]:
        """The columns that `compute_factors` needs from the rows of the input."""
        return [name for name in (self.time_column, self.event_column) if name and name not in self.partition_keys]

    def describe(self) -> str:
        """Return a phrase that names the columns and the decay, for the log."""
        phrases = [f"weighted by {self.event_column}"] if self.event_column else []
        if self.time_column:
            half_life_days = self.half_life_seconds / _DAY_SECONDS
            phrases.append(f"decayed by {self.time_column} to {self.as_of} with a half-life of {half_life_days:g} d")
        return " and ".join(phrases)

    def resolve_columns(self, table: TableSource) -> EventWeights:
        """Return these weights with their columns matched to the columns or partition keys of `table`."""
        resolved_names = {}
        partition_keys = []
        for name in filter(None, (self.time_column, self.event_column)):
            is_in_paths = bool(table.splits) and all(name in _get_partition(split) for split in table.splits)
            # Among Parquet files, only a partition key has the type of unparsed text.
            is_parquet_key = (
                is_in_paths and isinstance(table.splits[0], ParquetSplit) and table.types.get(name) == {TEXT_TYPE}
            )
            if is_parquet_key or (is_in_paths and name not in table.types):
                partition_keys.append(name)
            resolved_names[name] = name if name in partition_keys else resolve_column(table, name)
        resolved = replace(
            self,
            time_column=resolved_names.get(self.time_column or ""),
            event_column=resolved_names.get(self.event_column or ""),
            partition_keys=tuple(partition_keys),
        )
        resolved._check_column_types(table)
        return resolved

    def hide_columns(self, table: TableSource, requested_names: Collection[Any]) -> TableSource:
        """Return `table` without the time and event columns, unless they are `requested_names`, for inference."""
        hidden_names = {self.time_column, self.event_column}.difference(requested_names)
        return replace(table, types={name: types for name, types in table.types.items() if name not in hidden_names})

    def compute_decay_to(self, as_of: datetime.date) -> float:
        """Return the factor that converts weights as of `self.as_of` to weights as of the later date `as_of`."""
        return float(0.5 ** ((as_of - self.as_of).days * _DAY_SECONDS / self.half_life_seconds))

    def compute_factors(self, split: InputSplit, batch: Mapping[str, pa.Array]) -> Array:
        """Return the factor of each row of `batch`, which has the `stored_columns` of `split`, or one for all rows."""
        columns = {name: decode_column(column) for name, column in batch.items()}
        columns |= {name: pa.array([_get_partition(split)[name]], pa.string()) for name in self.partition_keys}
        factors = np.ones(1)
        if self.time_column:
            factors = self._compute_decay(columns[self.time_column], split.label)
        if self.event_column:
            factors = factors * self._look_up_weights(columns[self.event_column], split.label)
        return factors

    def _check_column_types(self, table: TableSource) -> None:
        """Raise `InputError` if the schema of `table`, or a partition value, shows that a row will be rejected."""
        for data_type in table.types.get(self.time_column or "", set()) - {TEXT_TYPE, pa.null()}:
            if not (_is_time_type(data_type) or _is_string_type(data_type) or pa.types.is_integer(data_type)):
                if not pa.types.is_floating(data_type):
                    self._raise_time_error(table.label, f"has type {data_type}")
                if not self.time_unit:
                    self._raise_time_error(table.label, "is numeric")
        for data_type in table.types.get(self.event_column or "", set()) - {TEXT_TYPE, pa.null()}:
            if not (_is_string_type(data_type) or pa.types.is_integer(data_type) or pa.types.is_boolean(data_type)):
                raise InputError(
                    f"Column {self.event_column!r} of {table.label} has type {data_type}, and event types must be "
                    "strings, integers or booleans."
                )
        for name in self.partition_keys:
            convert = self._compute_decay if name == self.time_column else self._look_up_weights
            for value, split in {_get_partition(split)[name]: split for split in table.splits}.items():
                if not (isinstance(split, ParquetSplit) and split.filters):  # a row filter may exclude the partition
                    convert(pa.array([value], pa.string()), split.label)

    def _compute_decay(self, times: pa.Array, label: str) -> Array:
        """Return the decay of each of `times`, from the file `label`. Reject nulls, and times after `as_of`."""
        if times.null_count or (pa.types.is_floating(times.type) and not pc.all(pc.is_finite(times)).as_py()):
            raise InputError(
                f"{label} has null times in column {self.time_column!r}, so their age is unknown. Fill them, or drop "
                "those rows. Any filter on that column drops them from Parquet files."
            )
        reference_seconds = (self.as_of - _EPOCH.date()).days * _DAY_SECONDS
        ages = reference_seconds - self._convert_to_seconds(times, label)
        if ages.min() <= -_DAY_SECONDS:
            unit_hint = f" Check that time_unit={self.time_unit!r} is correct." if self.time_unit else ""
            raise InputError(
                f"{label} has times after {self.as_of} in column {self.time_column!r}, which decay would turn into the "
                f"largest weights. Exclude them with a filter such as "
                f"'{self.time_column}<{self.as_of + datetime.timedelta(1)}', or use a later date.{unit_hint}"
            )
        with np.errstate(over="ignore"):  # the caller rejects infinite weights
            return np.exp2(ages / -self.half_life_seconds)

    def _convert_to_seconds(self, times: pa.Array, label: str) -> Array:
        """Convert `times` to seconds since the Unix epoch. A time without a zone is in UTC, like `as_of`."""
        if pa.types.is_date(times.type):
            return to_numpy(times.cast(pa.date32()).view(pa.int32())) * float(_DAY_SECONDS)
        if pa.types.is_timestamp(times.type):
            return to_numpy(times.view(pa.int64())) / _TICKS_PER_SECOND[times.type.unit]
        if self.time_unit:
            try:
                counts = to_numpy(times.cast(pa.float64(), safe=False))
            except pa.ArrowInvalid:
                counts = np.full(1, np.nan)
            if not np.isfinite(counts).all():
                raise InputError(f"Column {self.time_column!r} of {label} is not numeric. Omit time_unit.")
            return counts / _TICKS_PER_SECOND[self.time_unit]
        # Timestamps have as many distinct values as rows, so Arrow parses them if they are all in one ISO format.
        encoded = times.cast(pa.large_string()).dictionary_encode()
        for timestamp_type in (pa.timestamp("us", "UTC"), pa.timestamp("us")):
            try:
                seconds = self._convert_to_seconds(encoded.dictionary.cast(timestamp_type), label)
                break
            except pa.ArrowInvalid:
                continue
        else:
            seconds = np.array([self._parse_seconds(text, label) for text in encoded.dictionary.to_pylist()])
        return seconds[to_numpy(encoded.indices)]

    def _parse_seconds(self, text: str, label: str) -> float:
        """Return the start of the day or the time `text`, in seconds since the Unix epoch."""
        period = parse_period(text)
        # Ten digits, such as 2027010312, are also seconds since the epoch.
        if period is None or period.field_count < 3 or (text.isdigit() and len(text) != len("20270103")):
            self._raise_time_error(label, f"contains {text[:40]!r}")
        return (period.start - _EPOCH).total_seconds()

    def _raise_time_error(self, label: str, reason: str) -> NoReturn:
        raise InputError(
            f"Column {self.time_column!r} of {label} {reason}. Times must be dates, timestamps, or year-first text "
            "such as 2027-01-03. For numbers since 1970, pass --time-unit s, ms, us or ns."
        )

    def _look_up_weights(self, events: pa.Array, label: str) -> Array:
        """Return the weight of each of `events`, from the file `label`. Reject a type that has no weight."""
        names, weights = zip(*self.weights_by_event, strict=True)
        events = events.cast(pa.large_string())
        indices = pc.index_in(events, pa.array(names, pa.large_string()))
        if indices.null_count:
            unknown_events = pc.unique(events.filter(indices.is_null()))[:3].to_pylist()
            raise InputError(
                f"{label} has event types without a weight in column {self.event_column!r}: "
                f"{', '.join('null' if name is None else repr(name[:40]) for name in unknown_events)}. Add them to "
                f"event_weights, where 0 ignores a type, or filter with '{self.event_column} in {','.join(names)}'."
            )
        return np.array(weights)[to_numpy(indices)]


def _get_partition(split: InputSplit) -> dict[str, str | None]:
    """Return the partition values of the file of `split`, or none for a DataFrame."""
    return split.file.partition if hasattr(split, "file") else {}


def _is_time_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_date(data_type) or pa.types.is_timestamp(data_type))


def _is_string_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string())


def _parse_half_life(half_life: Any) -> float:
    """Convert `half_life`, a `timedelta` or text such as "7d", to seconds."""
    seconds = 0.0
    if isinstance(half_life, datetime.timedelta):
        seconds = half_life.total_seconds()
    elif isinstance(half_life, str) and (match := _DURATION_PATTERN.fullmatch(half_life.strip())):
        unit = match[2].lower()
        seconds = float(match[1]) * _DURATION_UNIT_SECONDS["min" if unit.startswith("min") else unit[0]]
    if not 0 < seconds < math.inf:
        raise InputError(f"half_life must be a positive duration such as 90min, 12h, 7d or 2w, not {half_life!r}.")
    return seconds


def _parse_weights(event_weights: Any) -> tuple[tuple[str, float], ...]:
    """Convert `event_weights`, a mapping or text such as "view=1,buy=5", to sorted pairs of a type and its weight."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(event_weights, Mapping):
        pairs = [
            (str(name).lower() if isinstance(name, bool) else name, weight) for name, weight in event_weights.items()
        ]
    elif isinstance(event_weights, str):
        try:
            items = (item.rsplit("=", 1) for item in event_weights.split(","))
            pairs = [(name.strip(), float(weight)) for name, weight in items]
        except ValueError:
            pairs = []
    weights = {
        str(name): float(weight) for name, weight in pairs if isinstance(weight, numbers.Real) and math.isfinite(weight)
    }
    if not weights or len(weights) < len(pairs):
        raise InputError(
            f"event_weights must give each event type one finite number, as in view=1,buy=5, not {event_weights!r}."
        )
    return tuple(sorted(weights.items()))
