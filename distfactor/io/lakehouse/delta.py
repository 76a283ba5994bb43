"""Delta Lake tables. `deltalake` replays the log, and tasks read the data files and their deletion vectors."""

import base64
import datetime
import functools
import struct
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError
from pyroaring import BitMap64

from ..._typing import Array
from ...errors import InputError
from ...storage.filesystems.store_errors import redact_urls
from ...storage.location import Location
from ..files.file_listing import InputFile
from ..filtering.bounds import ColumnBounds, simplify_filters
from ..filtering.filters import Filter
from ..source import get_decoded_type
from .snapshot import Snapshot, SnapshotColumn, SnapshotFileFactory

_MAX_READER_VERSION = 3
_SUPPORTED_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_BITMAP_MAGIC = struct.pack("<I", 1681511377)
_ENCODED_UUID_LENGTH = 20  # the length of a UUID in Z85
_STATISTICS_PREFIX_LENGTH = 32  # the length to which writers truncate the bounds of strings
# The name in `deltalake` of each option of s3fs, adlfs and gcsfs that has an equivalent there.
_STORAGE_OPTION_NAMES = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "anon": "skip_signature",
    **{name: name for name in ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")},
    **{name: name for name in ("account_name", "account_key", "sas_token", "tenant_id", "client_id", "client_secret")},
}


def list_delta_snapshot(root: Location, snapshot: int | str | None, filters: Sequence[Filter]) -> Snapshot:
    """List the data files of the table at `root`, except those whose statistics show that no row passes `filters`.

    `snapshot` is a version, an ISO timestamp with an offset, or None for the latest version.
    """
    try:
        url = root.path if root.is_local else root.fs.unstrip_protocol(root.path)
        table = DeltaTable(url, snapshot if isinstance(snapshot, int) else None, _translate_storage_options(root))
        if isinstance(snapshot, str):
            table.load_as_version(snapshot)
        _check_protocol(root, table.protocol())
        actions = pa.table(table.get_add_actions())
        mapping_mode = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
        columns = [_create_column(field, mapping_mode) for field in pa.schema(table.schema().to_arrow())]
    except (DeltaError, ValueError, OverflowError) as error:
        if isinstance(error, InputError):
            raise
        version_text = "" if snapshot is None else f" at snapshot={snapshot!r}"
        reason = redact_urls(str(error)).splitlines()[0].rstrip(".")
        raise InputError(f"Cannot read the Delta table {root}{version_text}: {reason}.") from None

    factory = SnapshotFileFactory(columns)
    filtered_columns = [column for column in columns if any(column.name == condition.column for condition in filters)]
    files: list[InputFile] = []
    for action in _iter_actions(actions):
        bounds = {column.name: value for column in filtered_columns if (value := _get_bounds(action, column))}
        if simplify_filters(filters, bounds) is None:
            continue
        vector = action.get("deletion_vector")
        readers = [functools.partial(_read_deletion_vector, root, vector)] if vector else []
        location = _resolve_path(root, action["path"])
        version = (action["modification_time"], vector)
        files.append(factory.create_file(location, action["size_bytes"], action.get("partition", {}), readers, version))
    return Snapshot(repr(root), files, table_format="delta", snapshot_id=table.version())


def _iter_actions(actions: pa.Table) -> Any:
    """Yield each of the add `actions` as a dict, converting a bounded number at a time."""
    for batch in actions.to_batches(1 << 10):
        yield from batch.to_pylist()


def _translate_storage_options(root: Location) -> dict[str, str]:
    """Return the credentials and the endpoint of the fsspec file system of `root`, as options of `deltalake`."""
    options = root.fs.storage_options | (root.fs.storage_options.get("client_kwargs") or {})
    names = _STORAGE_OPTION_NAMES
    if "gs" in root.fs.protocol:  # the token of gcsfs is the name of a method, or the path of a key file
        names = {"token": "google_service_account"} if str(options.get("token")).endswith(".json") else {}
    translated = {
        names[name]: "true" if value is True else str(value)
        for name, value in options.items()
        if name in names and value
    }
    if translated.get("aws_endpoint_url", "").startswith("http://"):
        translated["allow_http"] = "true"
    return translated


def _check_protocol(root: Location, protocol: Any) -> None:
    """Raise `InputError` if the table's `protocol` requires a reader feature that this module does not implement."""
    unsupported_features = sorted(set(protocol.reader_features or ()) - _SUPPORTED_READER_FEATURES)
    if protocol.min_reader_version > _MAX_READER_VERSION:
        unsupported_features.append(f"reader version {protocol.min_reader_version}")
    if unsupported_features:
        raise InputError(
            f"The Delta table {root} requires {', '.join(unsupported_features)}, which distfactor does not support. "
            "Export the table as plain Parquet."
        )


def _create_column(field: pa.Field, mapping_mode: str) -> SnapshotColumn:
    """Convert `field` of the table's schema, whose column `mapping_mode` is "none", "name" or "id"."""
    metadata = field.metadata or {}
    stored_name = field.name if mapping_mode == "none" else metadata[b"delta.columnMapping.physicalName"].decode()
    field_id = int(metadata[b"delta.columnMapping.id"]) if mapping_mode == "id" else None
    return SnapshotColumn(field.name, get_decoded_type(field.type), (stored_name,), field_id)


def _get_bounds(action: dict[str, Any], column: SnapshotColumn) -> ColumnBounds | None:
    """Return the bounds of `column` in the statistics of the add `action`, or None if they are absent or truncated."""
    lower, upper = ((action.get(key) or {}).get(column.stored_names[0]) for key in ("min", "max"))
    if isinstance(upper, datetime.datetime) and upper.year < datetime.MAXYEAR:
        upper += datetime.timedelta(milliseconds=1)  # the log truncates timestamps to milliseconds
    elif isinstance(upper, str):
        upper = upper if len(upper.encode()) < _STATISTICS_PREFIX_LENGTH else None
    elif not isinstance(upper, int | datetime.date):
        upper = None
    if lower is None or upper is None:
        return None
    return ColumnBounds(pa.array([lower, upper], column.data_type), may_have_nulls=True)


def _resolve_path(root: Location, path: str) -> Location:
    """Return the file at the URI `path` of the log, which is relative to `root` unless the table is a shallow clone."""
    path = unquote(path)
    if path.startswith(("/", "file:")) or "://" in path:
        return replace(root, path=root.fs._strip_protocol(path))
    return root / path


def _read_deletion_vector(root: Location, descriptor: dict[str, Any]) -> Array:
    """Return the row positions in the deletion vector of the table at `root` that `descriptor` refers to."""
    reference = descriptor["pathOrInlineDv"]
    size = descriptor["sizeInBytes"]
    location = root
    if descriptor["storageType"] == "i":
        data = base64.z85decode(reference)[:size]
    else:
        if descriptor["storageType"] == "u":  # an optional directory, followed by the UUID in the file's name
            file_id = uuid.UUID(bytes=base64.z85decode(reference[-_ENCODED_UUID_LENGTH:]))
            location = (root / reference[:-_ENCODED_UUID_LENGTH]) / f"deletion_vector_{file_id}.bin"
        else:
            location = _resolve_path(root, reference)
        start = (descriptor["offset"] or 1) + 4  # the file starts with a version byte, and a vector with its size
        try:
            framed_data = location.fs.cat_file(location.path, start=start, end=start + size + 4)
        except FileNotFoundError:
            framed_data = b""
        data = framed_data[:size] if framed_data[size:] == struct.pack(">I", zlib.crc32(framed_data[:size])) else b""
    positions = BitMap64.deserialize(data[len(_BITMAP_MAGIC) :]) if data.startswith(_BITMAP_MAGIC) else BitMap64()
    if len(positions) != descriptor["cardinality"]:
        raise InputError(f"A deletion vector in {location} is missing or damaged. Read another snapshot of the table.")
    return np.array(positions.to_array(), np.int64)
