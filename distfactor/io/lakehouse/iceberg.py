"""Apache Iceberg tables. `pyiceberg` reads the manifests, and tasks read the data files and their delete files."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from urllib.parse import urlparse

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError, NotInstalledError
from pyiceberg.io import FileIO
from pyiceberg.io import InputFile as IcebergInputFile
from pyiceberg.io.fsspec import FsspecFileIO
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StaticTable, Table
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform

from ..._typing import Array
from ...errors import DistfactorError, InputError, MissingInputError, StoreError
from ...storage.arrow import to_numpy
from ...storage.filesystems.remote_filesystem import RemoteFileSystem, get_retry_seconds
from ...storage.filesystems.store_errors import redact_urls
from ...storage.location import Location
from ..files.file_listing import InputFile
from ..filtering.bounds import ColumnBounds, simplify_filters
from ..filtering.filters import Filter
from ..parquet import ParquetSplit
from ..source import get_decoded_type
from .snapshot import Snapshot, SnapshotColumn, SnapshotFileFactory

PathResolver = Callable[[str], Location]  # converts a URL in the table's metadata


def list_static_snapshot(metadata_file: Location, snapshot: int | str | None, filters: Sequence[Filter]) -> Snapshot:
    """List `snapshot` of the table that `metadata_file` describes, on the file system of that file."""

    def resolve_path(url: str) -> Location:
        return Location(metadata_file.fs, metadata_file.fs._strip_protocol(url))

    file_io = _ReadOnlyFileIO(resolve_path)
    try:
        metadata = FromInputFile.table_metadata(file_io.new_input(metadata_file.path))
    except DistfactorError:
        raise
    except Exception as error:  # the JSON parser, the decompressor and the model have unrelated error classes
        raise InputError(f"{metadata_file} is not valid Iceberg metadata: {_describe_error(error)}.") from None
    table = StaticTable(("static",), metadata, metadata_file.path, file_io, NoopCatalog("static"))
    return _list_snapshot(repr(metadata_file), table, resolve_path, snapshot, filters)


def list_catalog_snapshot(
    catalog_name: str,
    table_name: str,
    snapshot: int | str | None,
    filters: Sequence[Filter],
    storage_options: dict[str, Any] | None,
) -> Snapshot:
    """List `snapshot` of a table in a catalog that pyiceberg's configuration defines.

    Data files are read with `storage_options` if it is set, and otherwise with the catalog's credentials.
    """
    label = f"{table_name} in catalog {catalog_name}"
    try:
        table = load_catalog(catalog_name).load_table(table_name)
    except NoSuchTableError, NoSuchNamespaceError:
        raise MissingInputError(f"There is no table {label}. Pass its name as NAMESPACE.TABLE.") from None
    except (ValueError, NotInstalledError) as error:
        raise InputError(
            f"Cannot open {label}: {_describe_error(error)}. Define the catalog in .pyiceberg.yaml, or in "
            "PYICEBERG_CATALOG__ variables."
        ) from None
    except Exception as error:  # each kind of catalog raises the errors of its own client library
        raise StoreError(f"Cannot open {label}: {_describe_error(error)}.") from error
    catalog_file_io = FsspecFileIO(table.io.properties)

    def resolve_path(url: str) -> Location:
        parts = urlparse(url)
        if storage_options or parts.scheme in ("", "file", "hdfs"):
            return Location.from_url(url, storage_options)
        filesystem = catalog_file_io.get_fs(parts.scheme, parts.hostname)
        return Location(RemoteFileSystem(filesystem, get_retry_seconds()), filesystem._strip_protocol(url))

    table.io = _ReadOnlyFileIO(resolve_path)
    return _list_snapshot(label, table, resolve_path, snapshot, filters)


def _list_snapshot(
    label: str, table: Table, resolve_path: PathResolver, snapshot: int | str | None, filters: Sequence[Filter]
) -> Snapshot:
    """List the data files of `snapshot` of `table`, except those whose statistics show that no row passes `filters`."""
    named_snapshot = None
    if snapshot is not None:
        named_snapshot = table.snapshot_by_id(snapshot) if isinstance(snapshot, int) else None
        if (named_snapshot := named_snapshot or table.snapshot_by_name(str(snapshot))) is None:  # a tag may be digits
            raise InputError(
                f"{label} has no snapshot {snapshot!r}. Pass the id of a snapshot that has not expired, or a tag or "
                f"branch: {', '.join(table.refs())}."
            )
    scan = table.scan(snapshot_id=named_snapshot.snapshot_id if named_snapshot else None)
    if (scanned_snapshot := scan.snapshot()) is None:
        raise MissingInputError(f"The Iceberg table {label} has no snapshot. Run again when it has data.")
    try:
        tasks = scan.plan_files()
    except (ValueError, NotImplementedError) as error:
        if isinstance(error, InputError):
            raise
        if "equality delete" in str(error):
            _raise_unsupported_error(label, "equality delete files")
        raise InputError(f"Cannot read the manifests of {label}: {_describe_error(error)}.") from None

    columns = _create_columns(table, scan.projection())
    factory = SnapshotFileFactory(columns)
    filtered_columns = [column for column in columns if any(column.name == condition.column for condition in filters)]
    identity_columns = {spec_id: _find_identity_columns(spec, columns) for spec_id, spec in table.specs().items()}
    files: list[InputFile] = []
    for task in tasks:
        data_file = task.file
        bounds = {column.name: value for column in filtered_columns if (value := _get_bounds(data_file, column))}
        if simplify_filters(filters, bounds) is None:
            continue
        if data_file.file_format != FileFormat.PARQUET or data_file.key_metadata:
            _raise_unsupported_error(label, "data files that are not plain Parquet")
        partition = {name: data_file.partition[index] for name, index in identity_columns[data_file.spec_id].items()}
        delete_files = sorted(task.delete_files, key=lambda delete_file: delete_file.file_path)
        readers = [_create_delete_reader(label, file, data_file.file_path, resolve_path) for file in delete_files]
        version = [delete_file.file_path for delete_file in delete_files]
        location = resolve_path(data_file.file_path)
        files.append(factory.create_file(location, data_file.file_size_in_bytes, partition, readers, version))
    return Snapshot(label, files, table_format="iceberg", snapshot_id=scanned_snapshot.snapshot_id)


def _create_columns(table: Table, schema: Any) -> list[SnapshotColumn]:
    """Convert the top-level fields of `schema`. The name mapping of `table` covers files without field ids."""
    mapped_names = {field.field_id: tuple(field.names) for field in table.name_mapping() or ()}
    return [
        SnapshotColumn(
            field.name,
            get_decoded_type(schema_to_pyarrow(field.field_type)),
            mapped_names.get(field.field_id, (field.name,)),
            field.field_id,
            field.initial_default,
        )
        for field in schema.fields
    ]


def _find_identity_columns(spec: Any, columns: Sequence[SnapshotColumn]) -> dict[str, int]:
    """Return the index in the partition `spec` of each of `columns` whose values are the partition values."""
    indices = {
        field.source_id: index
        for index, field in enumerate(spec.fields)
        if isinstance(field.transform, IdentityTransform)
    }
    return {
        column.name: indices[column.field_id]
        for column in columns
        if column.field_id in indices and "binary" not in str(column.data_type)
    }


def _get_bounds(data_file: DataFile, column: SnapshotColumn) -> ColumnBounds | None:
    """Return the bounds of `column` in the manifest entry of `data_file`, if it is a string, an integer or a time."""
    encoded = [(bounds or {}).get(column.field_id or 0) for bounds in (data_file.lower_bounds, data_file.upper_bounds)]
    lower, upper = encoded
    if lower is None or upper is None:
        return None
    data_type = column.data_type
    if data_type in (pa.string(), pa.large_string()):
        return ColumnBounds(pa.array([lower.decode(), upper.decode()], data_type), may_have_nulls=True)
    # The bounds of a column that was widened after the file was written are shorter.
    if (pa.types.is_integer(data_type) or pa.types.is_temporal(data_type)) and len(lower) == data_type.byte_width:
        values = [int.from_bytes(value, "little", signed=True) for value in (lower, upper)]
        return ColumnBounds(pa.array(values, data_type), may_have_nulls=True)
    return None


def _create_delete_reader(
    label: str, delete_file: DataFile, data_url: str, resolve_path: PathResolver
) -> Callable[[], Array]:
    """Return a function that reads the positions that `delete_file` deletes from the data file at `data_url`."""
    readers = {FileFormat.PARQUET: _read_position_deletes, FileFormat.PUFFIN: _read_deletion_vector}
    if delete_file.file_format not in readers:
        _raise_unsupported_error(label, f"{delete_file.file_format.name} delete files")
    file = InputFile(resolve_path(delete_file.file_path), delete_file.file_size_in_bytes, "", {})
    return functools.partial(readers[delete_file.file_format], file, data_url)


def _read_position_deletes(file: InputFile, data_url: str) -> Array:
    """Return the positions that the Parquet delete `file` lists for the data file at `data_url`."""
    batches = ParquetSplit(file, (), 0).iter_batches(["file_path", "pos"])
    position_lists = [to_numpy(positions.filter(pc.equal(urls, data_url))) for urls, positions in batches]
    return np.concatenate([np.empty(0, np.int64), *position_lists])


def _read_deletion_vector(file: InputFile, data_url: str) -> Array:
    """Return the positions that the Puffin `file` lists for the data file at `data_url`."""
    vectors = deletion_vectors_from_puffin_file(PuffinFile(_read_table_file(file.location)))
    position_lists = [
        to_numpy(vector.to_vector().cast(pa.int64())) for vector in vectors if vector.referenced_data_file == data_url
    ]
    return np.concatenate([np.empty(0, np.int64), *position_lists])


def _read_table_file(location: Location) -> bytes:
    """Return the content of the table's file at `location`, or raise `MissingInputError`."""
    try:
        return bytes(location.fs.cat_file(location.path))
    except FileNotFoundError:
        raise MissingInputError(
            f"The Iceberg file {location} does not exist. Check that the table is at the location in its metadata, "
            "and that the snapshot has not expired."
        ) from None


def _describe_error(error: Exception) -> str:
    """Return the first line of the message of `error`, without credentials."""
    return redact_urls(str(error)).partition("\n")[0].rstrip(".") or type(error).__name__


def _raise_unsupported_error(label: str, feature: str) -> NoReturn:
    raise InputError(
        f"The Iceberg table {label} has {feature}, which distfactor does not support. "
        "Rewrite its data files as Parquet, as Spark's rewrite_data_files does."
    ) from None


class _ReadOnlyFileIO(FileIO):
    """Makes pyiceberg read manifests through `Location`, with the same credentials and retries as the data files."""

    def __init__(self, resolve_path: PathResolver) -> None:
        super().__init__()
        self._resolve_path = resolve_path

    def new_input(self, location: str) -> IcebergInputFile:
        return _MetadataFile(self._resolve_path(location))

    def new_output(self, location: str) -> NoReturn:
        raise io.UnsupportedOperation(f"Cannot write {location}: the table is opened for reading.")

    def delete(self, location: Any) -> NoReturn:
        raise io.UnsupportedOperation(f"Cannot delete {location}: the table is opened for reading.")


class _MetadataFile(IcebergInputFile):
    """A metadata file, a manifest list or a manifest, which is read in one request."""

    def __init__(self, file: Location) -> None:
        super().__init__(file.path)
        self._file = file

    def __len__(self) -> int:
        return int(self._file.fs.size(self._file.path))

    def exists(self) -> bool:
        return self._file.exists()

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(_read_table_file(self._file))
