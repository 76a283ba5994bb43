"""Arrow IPC (Feather) and ORC input. Both are adapted to the Parquet reader, whose filters and partitions apply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any, ClassVar

import pyarrow as pa

from ...storage.filesystems.store_errors import raise_if_transient, redact_urls
from ..files.file_listing import InputFile
from ..filtering.filters import Filter
from ..parquet import Footer, ParquetSplit, list_fields, open_parquet
from ..source import TableSource
from .registry import build_format_error

_ESTIMATED_ROW_BYTES = 16


class _IpcReader:
    """Reads the record batches of an IPC file as row groups. An IPC stream has no index, and is one row group."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._is_stream = stream.read(6) != b"ARROW1"
        self._reader = self._open()
        self.schema_arrow = self._reader.schema

    def estimate_group_sizes(self, file_bytes: int) -> list[int]:
        """Return the approximate row count of each row group."""
        if self._is_stream:
            return [1 + file_bytes // _ESTIMATED_ROW_BYTES]
        return _divide_evenly(self._reader.count_rows(), self._reader.num_record_batches)

    def iter_groups(self, groups: range | None, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield `columns` of the row groups `groups`, or of all of them."""
        indices = [self.schema_arrow.get_all_field_indices(name)[0] for name in columns]
        reader = self._open(pa.ipc.IpcReadOptions(included_fields=indices, use_threads=False))
        for batch in reader if self._is_stream else map(reader.get_batch, groups or range(reader.num_record_batches)):
            batch.validate(full=True)  # IPC has no checksums, and the kernels trust the offsets of strings
            yield batch

    def _open(self, options: pa.ipc.IpcReadOptions | None = None) -> Any:
        self._stream.seek(0)
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(self._stream, options=options)


class _OrcReader:
    """Reads the stripes of an ORC file as row groups."""

    def __init__(self, stream: IO[bytes]) -> None:
        import pyarrow.orc

        self._reader = pyarrow.orc.ORCFile(stream)
        self.schema_arrow = self._reader.schema

    def estimate_group_sizes(self, file_bytes: int) -> list[int]:
        """Return the approximate row count of each row group."""
        return _divide_evenly(self._reader.nrows, self._reader.nstripes)

    def iter_groups(self, groups: range | None, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield `columns` of the row groups `groups`, or of all of them."""
        for index in groups or range(self._reader.nstripes):
            yield self._reader.read_stripe(index, list(columns))


class IpcSplit(ParquetSplit):
    """An `InputSplit` over record batches of an Arrow IPC file."""

    reader_type: ClassVar[type[_IpcReader | _OrcReader]] = _IpcReader
    format_name: ClassVar[str] = "Arrow IPC"

    @classmethod
    def read_footer(cls, file: InputFile) -> Footer:
        """Read the schema of `file`, and the approximate sizes of its row groups."""
        with cls.open_file(file) as reader:
            return Footer(list_fields(reader.schema_arrow), reader.estimate_group_sizes(file.size))

    @classmethod
    @contextmanager
    def open_file(cls, file: InputFile, column_count: int = 1) -> Iterator[Any]:
        """Open `file`, and translate read errors into `InputError`."""
        try:
            with file.location.open() as stream:
                yield cls.reader_type(stream)
        except (pa.ArrowException, OSError) as error:
            raise_if_transient(error, file.location)
            cause = redact_urls(str(error).partition("\n")[0])
            raise build_format_error(repr(file.location), cls.format_name, cause) from None

    def read_batches(self, reader: Any, batch_rows: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield `columns` of this split's row groups from `reader`, in slices of at most `batch_rows`."""
        for group in reader.iter_groups(self.row_groups, columns):
            yield from (group.slice(start, batch_rows) for start in range(0, len(group), batch_rows))


class OrcSplit(IpcSplit):
    """An `InputSplit` over stripes of an ORC file."""

    reader_type = _OrcReader
    format_name = "ORC"


def open_arrow_files(label: str, files: Sequence[InputFile], filters: Sequence[Filter], name: str) -> TableSource:
    """Return a `TableSource` over `files` in the format `name`, "arrow" or "orc", with the row `filters`."""
    table = open_parquet(label, files, filters, OrcSplit if name == "orc" else IpcSplit)
    return replace(table, is_row_count_exact=False)


def _divide_evenly(total: int, part_count: int) -> list[int]:
    """Return `part_count` nearly equal integers whose sum is `total`."""
    return [total * (index + 1) // part_count - total * index // part_count for index in range(part_count)]
