"""Validation of input batches: each side's ids get one type, and invalid ids and weights are rejected."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...errors import InputError
from ...io.batching import split_batches
from ...io.parquet import ParquetSplit
from ...io.source import TEXT_TYPE, InputSplit, decode_column, get_decoded_type, is_numeric_type
from ...io.text.integer_parser import parse_integers
from ...io.text.reader import TextSplit
from ...limits import MAX_ID_BYTES, MAX_WEIGHT
from ...runtime.threads import read_ahead
from ...storage.arrow import UUID_STORAGE_TYPE, parse_uuids, to_numpy
from .event_weights import EventWeights


class IdTypeError(InputError):
    """An id does not fit the candidate type of `side`."""

    side = 0


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read from a table of edges or nodes, and the types of their ids."""

    id_columns: tuple[str, ...]  # two names for an edge list, and one for a node list
    sides: tuple[int, ...]  # each id column's side: 1 for the targets of a bipartite graph, else 0
    id_types: tuple[pa.DataType, ...] = ()  # the id type of each side, once it has been chosen
    weight_column: str | None = None
    name_column: str | None = None
    event_weights: EventWeights | None = None
    # The id type and the salt under which the ids are distinct and in key order. Such an input must be its side's last.
    sorted_under: tuple[pa.DataType, int] | None = None

    @property
    def is_weighted(self) -> bool:
        return bool(self.weight_column or self.event_weights)

    @property
    def is_all_integers(self) -> bool:
        """Whether all ids are integers and there are no names."""
        return not self.name_column and all(map(pa.types.is_integer, self.id_types))


def list_id_type_candidates(column_types: dict[str, set[Any]]) -> list[pa.DataType]:
    """Return the id types to try, in order, for a side whose id columns have `column_types`."""
    known_types = {
        data_type
        for types in column_types.values()
        for data_type in types
        if data_type is not TEXT_TYPE and data_type != pa.null()
    }
    if pa.uuid() in known_types and all(
        data_type == pa.uuid() or "string" in str(data_type) for data_type in known_types
    ):
        return [UUID_STORAGE_TYPE]
    known_types = set(map(get_decoded_type, known_types))
    flat_types = {data_type for data_type in known_types if not pa.types.is_nested(data_type)}
    numeric_types = set(filter(is_numeric_type, known_types)) - {pa.bool_()}
    string_types = {data_type for data_type in flat_types if "string" in str(data_type)}
    binary_types = {data_type for data_type in flat_types if "binary" in str(data_type)}
    non_numeric_types = known_types - numeric_types
    if non_numeric_types - string_types - binary_types or (numeric_types and non_numeric_types):
        description = "; ".join(
            f"{name} is {' and '.join(sorted(map(str, types)))}" for name, types in column_types.items()
        )
        raise InputError(f"Ids must be all integers or all strings, but {description}. Convert them to one type.")
    if string_types or binary_types:
        return [pa.large_binary() if binary_types else pa.large_string()]
    if not numeric_types:
        return [pa.int64(), pa.uint64(), pa.large_string()]
    types_64_bit = [pa.uint64(), pa.int64()] if pa.uint64() in numeric_types else [pa.int64(), pa.uint64()]
    if len(numeric_types) == 1 and all(map(pa.types.is_integer, numeric_types)):
        return [*numeric_types, *types_64_bit]
    return types_64_bit


def iter_validated_batches(
    split: InputSplit, spec: ColumnSpec, prefetch: bool, memory_bytes: int
) -> Iterator[tuple[list[pa.Array], Any]]:
    """Yield `(id columns, values)` for each batch of `split`, where `values` is the weights, the names or None.

    Ids are cast to their side's type in `spec`. If `prefetch`, background threads read ahead. `memory_bytes` bounds
    one decoded batch of a Parquet file.
    """
    if isinstance(split, TextSplit):
        split = replace(split, allows_integer_columns=spec.is_all_integers, prefetch=prefetch)
        prefetch = False  # the text reader prefetches in its own threads
    elif isinstance(split, ParquetSplit):
        split = replace(split, memory_bytes=memory_bytes)
    column_names = list(spec.id_columns)
    if value_column := spec.weight_column or spec.name_column:
        column_names.append(value_column)
    event_columns = spec.event_weights.stored_columns if spec.event_weights else []
    column_names += [name for name in dict.fromkeys(event_columns) if name not in column_names]
    batches = split.iter_batches(column_names, [spec.weight_column] if spec.weight_column else [])
    for batch in split_batches(read_ahead(batches) if prefetch else batches):
        if not len(batch[0]):
            continue
        ids = []
        for column, column_name, side in zip(batch, spec.id_columns, spec.sides, strict=False):
            column = decode_column(column)
            _check_no_null_ids(column, split, column_name)
            if isinstance(split, TextSplit):
                column = split.normalize_ids(column, column_name, spec.id_types[side])
            ids.append(_cast_ids(column, spec.id_types[side], side, f"column {column_name!r} of {split.label}"))
        if spec.is_weighted:
            yield ids, _compute_weights(dict(zip(column_names, batch, strict=True)), split, spec)
        elif spec.name_column:
            yield ids, decode_column(batch[-1]).cast(pa.large_string()).fill_null("")
        else:
            yield ids, None


def check_weight_range(weights: Array, label: str) -> None:
    """Raise `InputError` unless all `weights` are finite and within `MAX_WEIGHT`. `label` names their source."""
    if len(weights) and not -MAX_WEIGHT <= float(weights.min()) <= float(weights.max()) <= MAX_WEIGHT:
        if non_finite_count := int((~np.isfinite(weights)).sum()):
            raise InputError(f"{label} has {non_finite_count:,} NaN or infinite value(s). Drop or fill them.")
        raise InputError(f"{label} has values above the limit of {MAX_WEIGHT:g}. Divide them all by a constant.")


def _check_no_null_ids(column: pa.Array, split: InputSplit, column_name: str) -> None:
    """Raise `InputError` if the batch `column` has a null id, reporting the file's null count in `column_name`."""
    if _count_null_ids(column):
        file_batches = split_batches(split.get_file_split().iter_batches([column_name]))
        null_count = sum(_count_null_ids(file_column) for (file_column,) in file_batches)
        raise InputError(
            f"{split.label} has {null_count:,} null id(s) in column {column_name!r}. Drop or fill those rows."
        )


def _count_null_ids(column: pa.Array) -> int:
    """Count the null and NaN values in `column`."""
    column = decode_column(column)
    nan_count = pc.sum(pc.is_nan(column)).as_py() if pa.types.is_floating(column.type) else 0
    return int(column.null_count + (nan_count or 0))


def _cast_ids(column: pa.Array, id_type: pa.DataType, side: int, label: str) -> pa.Array:
    """Cast `column` to an integer `id_type`, or else to bytes. Raise `IdTypeError` for `side` if ids do not fit."""
    if not pa.types.is_integer(id_type):
        if is_numeric_type(column.type):
            raise InputError(f"Ids must be all integers or all strings, but {label} has both.")
        if id_type == UUID_STORAGE_TYPE and column.type != id_type and (column := parse_uuids(column)) is None:
            raise InputError(f"Some ids are UUIDs, but those in {label} are not. Convert them to one type.")
        column = column.cast(pa.large_binary())
        max_length = pc.max(pc.binary_length(column)).as_py()
        if max_length > MAX_ID_BYTES:
            raise InputError(f"An id in {label} has {max_length:,} bytes, above the limit of {MAX_ID_BYTES:,}.")
        return column
    if pa.types.is_floating(column.type) and _exceeds_integer_precision(to_numpy(column)):
        raise InputError(
            f"The ids in {label} are floats too large to represent integers exactly. Save them as integers."
        )
    try:
        numeric_ids = column if is_numeric_type(column.type) else parse_integers(column, id_type)
        if numeric_ids is not None:
            return numeric_ids.cast(id_type)
    except pa.ArrowInvalid:
        pass
    error = IdTypeError(f"The ids in {label} are not all integers that fit one 64-bit type. Save all ids as strings.")
    error.side = side
    raise error


def _exceeds_integer_precision(floats: Array) -> bool:
    """Return whether any magnitude in `floats` reaches 2^p, where p is the significand precision of their dtype."""
    return bool(np.abs(floats).max() >= 2.0 ** (int(np.finfo(floats.dtype).nmant) + 1))


def _cast_to_floats(column: pa.Array) -> tuple[Array, int]:
    """Return `column` in float64, and the number of its values that are null, NaN or infinite."""
    floats = decode_column(column).cast(pa.float64(), safe=False)
    return to_numpy(floats), len(floats) - (pc.sum(pc.is_finite(floats)).as_py() or 0)


def _compute_weights(batch: dict[str, pa.Array], split: InputSplit, spec: ColumnSpec) -> Array:
    """Return the validated weight of each row of `batch`, which has columns of `split` by name."""
    if spec.weight_column:
        weights = _convert_weights(batch[spec.weight_column], split, spec.weight_column)
    else:
        weights = np.ones(len(batch[spec.id_columns[0]]))
    if event_weights := spec.event_weights:
        event_batch = {name: batch[name] for name in event_weights.stored_columns}
        weights = weights * event_weights.compute_factors(split, event_batch)
        check_weight_range(weights, f"The product of the weights and the decay in {split.label}")
    return weights


def _convert_weights(column: pa.Array, split: InputSplit, column_name: str) -> Array:
    """Convert `column`, a batch of `column_name` from `split`, to validated float64 weights."""
    try:
        weights, invalid_count = _cast_to_floats(column)
    except pa.ArrowException:
        raise InputError(
            f"Column {column_name!r} of {split.label} has type {column.type}, and weights must be numbers."
        ) from None
    if invalid_count:
        file_batches = split.get_file_split().iter_batches([column_name], [column_name])
        invalid_count = sum(_cast_to_floats(file_column)[1] for (file_column,) in file_batches)
        raise InputError(
            f"{split.label} has {invalid_count:,} null, NaN or infinite weight(s) in column {column_name!r}. "
            "Drop or fill those rows, or pass --no-weight."
        )
    check_weight_range(weights, f"Column {column_name!r} of {split.label}")
    return weights
