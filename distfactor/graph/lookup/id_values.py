"""Conversion of the ids that a user passes to the type of an id column."""

import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...storage.arrow import UUID_STORAGE_TYPE, from_string_buffers, to_arrow

_MAX_IDS_IN_ERROR = 5


def to_id_list(ids: Any) -> list[Any]:
    """Convert `ids`, one id or a collection of ids from Python, NumPy, pandas or Arrow, to built-in values."""
    ids = to_builtin(ids)
    is_collection = isinstance(ids, Iterable) and not isinstance(ids, str | bytes)
    return [to_builtin(node_id) for node_id in (ids if is_collection else [ids])]


def to_builtin(value: Any) -> Any:
    """Convert a NumPy, pandas or Arrow `value` to the equivalent built-in object."""
    method_name = next((name for name in ("to_pylist", "as_py", "tolist") if hasattr(value, name)), None)
    return getattr(value, method_name)() if method_name else value


def coerce_id(raw_id: Any, id_type: pa.DataType) -> Any:
    """Convert `raw_id` to an int or to bytes, as `id_type` requires. Returns None if it cannot denote such an id."""
    if isinstance(raw_id, np.generic):
        raw_id = raw_id.item()
    if id_type == UUID_STORAGE_TYPE and not isinstance(raw_id, bytes):
        try:
            return uuid.UUID(str(raw_id)).bytes
        except ValueError:
            return None
    if isinstance(raw_id, float) and raw_id.is_integer() and abs(raw_id) < 2**53:
        raw_id = int(raw_id)
    if isinstance(raw_id, bool) or not isinstance(raw_id, int | str | bytes):
        return None
    if not pa.types.is_integer(id_type):
        return raw_id if isinstance(raw_id, bytes) else str(raw_id).encode(errors="replace")
    try:
        number = int(raw_id)
    except ValueError:
        return None
    minimum = 0 if pa.types.is_unsigned_integer(id_type) else -(1 << id_type.bit_width - 1)
    is_canonical = str(number) == str(raw_id)  # "007" does not denote 7
    return number if is_canonical and minimum <= number < minimum + (1 << id_type.bit_width) else None


def build_id_array(ids: list[Any], id_type: pa.DataType) -> pa.Array:
    """Convert the coerced `ids` to Arrow without `pa.array`, which would import pandas."""
    if pa.types.is_integer(id_type):
        return to_arrow(np.array(ids, np.uint64 if id_type == pa.uint64() else np.int64)).cast(id_type)
    return from_string_buffers(np.cumsum([0, *map(len, ids)]), np.frombuffer(b"".join(ids), np.uint8))


def format_id_list(labels: Sequence[str], total_count: int | None = None) -> str:
    """Join the first few `labels` for an error message, and count the rest of `total_count`, by default of `labels`."""
    omitted_count = (total_count or len(labels)) - _MAX_IDS_IN_ERROR
    return ", ".join(labels[:_MAX_IDS_IN_ERROR]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
