"""In-memory input: pandas, Polars and Arrow tables, and Dask DataFrames."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import InputError
from ..storage.arrow import combine_chunks
from .batching import split_rows
from .column_names import make_names_unique
from .source import TableSource, get_column_type, is_numeric_type

_DATAFRAME_LABEL = "the DataFrame"
_SPLIT_ROWS = 1 << 20  # the maximum row count of one split
_TYPE_SAMPLE_ROWS = 1000  # the number of leading rows from which column types are inferred


@dataclass(frozen=True, eq=False)
class DataFrameSplit:
    """An `InputSplit` over `row_slice` of a pandas DataFrame or an Arrow table. None selects all rows."""

    frame: Any
    row_slice: slice | None = None
    label: str = _DATAFRAME_LABEL

    @property
    def row_count(self) -> int:
        return len(self._row_range)

    @property
    def _row_range(self) -> range:
        return range(len(self.frame))[self.row_slice or slice(None)]

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns` as Arrow arrays, in batches of bounded size. `numeric_columns` is ignored."""
        for start in self._row_range[::_SPLIT_ROWS]:
            rows = slice(start, min(start + _SPLIT_ROWS, self._row_range.stop))
            for batch_rows in _split_object_rows(self.frame, columns, rows):
                yield [_read_column(self.frame, name, batch_rows) for name in columns]

    def get_file_split(self) -> DataFrameSplit:
        """Return the split that covers the entire frame."""
        return replace(self, row_slice=None)


def is_dataframe(data: Any) -> bool:
    """Return whether `data` is a pandas, Polars, Arrow or Dask table, by duck typing, which avoids imports."""
    if hasattr(data, "collect_schema") or isinstance(data, pa.RecordBatchReader):  # Polars frames may be lazy
        return True
    return hasattr(data, "columns") and (hasattr(data, "__arrow_c_stream__") or hasattr(data, "npartitions"))


def open_dataframe(frame: Any) -> TableSource:
    """Wrap `frame` in a `TableSource`. A lazy Polars frame is collected, and a Dask DataFrame stays lazy."""
    if hasattr(frame, "npartitions"):
        return replace(_infer_schema(frame._meta_nonempty), partitions=frame.to_delayed())
    if not hasattr(frame, "iloc"):
        frame = pa.table(frame if hasattr(frame, "__arrow_c_stream__") else frame.collect())
    splits = [DataFrameSplit(frame, slice(start, start + _SPLIT_ROWS)) for start in range(0, len(frame), _SPLIT_ROWS)]
    return replace(_infer_schema(frame), splits=splits, in_memory=True)


def _infer_schema(frame: Any) -> TableSource:
    """Return a `TableSource` with the column names and types of `frame`, and no splits."""
    names = _get_column_names(frame)
    types = {}
    for name in names:
        try:
            sample = _read_column(frame, name, slice(0, _TYPE_SAMPLE_ROWS))
            if sample.type == pa.null():
                sample = _read_column(frame, name, slice(None))
            types[name] = get_column_type(sample.type)
        except InputError:
            types[name] = pa.string()  # mixed types are an error only if the column is used
    numeric_columns = frozenset(name for name in names if is_numeric_type(types[name]))
    return TableSource(
        _DATAFRAME_LABEL,
        {name: {types[name]} for name in names},
        splits=[],
        has_column_names=not _has_default_column_labels(frame),
        numeric_columns=numeric_columns,
    )


def _has_default_column_labels(frame: Any) -> bool:
    """Return whether `frame` has the labels 0, 1, 2, … that pandas assigns to unnamed columns."""
    return not isinstance(frame, pa.Table) and list(frame.columns) == list(range(len(frame.columns)))


def _get_column_names(frame: Any) -> list[str]:
    """Return the column names of `frame`. Unnamed columns are numbered, and repeats renamed, as in text files."""
    if isinstance(frame, pa.Table):
        return make_names_unique(frame.column_names)
    is_unnamed = _has_default_column_labels(frame)
    return make_names_unique([str(name + 1 if is_unnamed else name) for name in frame.columns])


def _split_object_rows(frame: Any, columns: Sequence[str], rows: slice) -> list[slice]:
    """Split `rows` into slices in which `columns` of `frame` occupy about `BATCH_BYTES` as Arrow arrays.

    Many rows may reference one Python string, which Arrow copies once per row.
    """
    if isinstance(frame, pa.Table):
        return [rows]
    column_sizes = []
    for name in columns:
        values = frame.iloc[rows, _get_column_names(frame).index(name)]
        if values.dtype == object or getattr(values.dtype, "storage", None) == "python":
            column_sizes.append(np.fromiter(map(operator.length_hint, values.to_numpy(object)), np.int64, len(values)))
    if not column_sizes:
        return [rows]
    row_ranges = split_rows(np.sum(column_sizes, axis=0))
    return [slice(rows.start + row_range.start, rows.start + row_range.stop) for row_range in row_ranges]


def _read_column(frame: Any, name: str, rows: slice) -> pa.Array:
    """Return `rows` of the column `name` of `frame` as one Arrow array."""
    if isinstance(frame, pa.Table):
        index = frame.schema.get_field_index(name)  # -1 for a name that `_get_column_names` made unique
        return combine_chunks(frame.column(index if index >= 0 else _get_column_names(frame).index(name))[rows])
    values = frame.iloc[rows, _get_column_names(frame).index(name)]
    try:
        with suppress(OverflowError):
            return combine_chunks(pa.array(values, from_pandas=True))
        return combine_chunks(pa.array(values, pa.uint64(), from_pandas=True))  # Python integers above 2⁶³
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise InputError(
            f"Column {name!r} of {_DATAFRAME_LABEL} mixes types ({error}). Convert it with astype."
        ) from None
