"""Recognition of Delta and Iceberg tables, whose libraries are optional and are imported on first use."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any

from ...errors import InputError, MissingInputError
from ...runtime.progress import log
from ...storage.location import Location
from ..files.file_listing import get_input_root
from ..filtering.filters import Filter
from .snapshot import Snapshot

_METADATA_NAME_PATTERN = re.compile(r"v?(\d*).*\.metadata\.json(?:\.gz)?")
_VERSION_HINT_FILENAME = "version-hint.text"


def open_snapshot(
    table: Any,
    filters: Sequence[Filter] = (),
    snapshot: int | str | None = None,
    catalog: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Snapshot | None:
    """List the data files of `table` if it is a Delta or Iceberg table, and otherwise return None.

    Args:
        table: Any input. A table is the `Location` of its root or of an Iceberg metadata file, or a name in `catalog`.
        filters: Files are omitted if their statistics show that no row passes these conditions.
        snapshot: The version to read, or None for the current one.
        catalog: The name of the Iceberg catalog that contains `table`.
        storage_options: Options for the file system of a table in `catalog`.
    """
    if isinstance(snapshot, str) and snapshot.isdecimal():
        snapshot = int(snapshot)
    listing: Snapshot | None = None
    if catalog is not None:
        if not isinstance(table, str | os.PathLike):
            raise InputError(f"With catalog={catalog!r}, pass the table's name as NAMESPACE.TABLE.")
        list_snapshot = _import_format("iceberg").list_catalog_snapshot
        listing = list_snapshot(catalog, os.fspath(table), snapshot, filters, storage_options)
    elif (
        isinstance(table, Location) and _METADATA_NAME_PATTERN.fullmatch(table.name) and table == get_input_root(table)
    ):
        listing = _import_format("iceberg").list_static_snapshot(table, snapshot, filters)
    elif isinstance(table, Location) and _has_directory(table, "_delta_log"):
        listing = _import_format("delta").list_delta_snapshot(table, snapshot, filters)
    elif isinstance(table, Location) and (metadata_file := _find_iceberg_metadata(table)):
        listing = _import_format("iceberg").list_static_snapshot(metadata_file, snapshot, filters)
    if listing is None:
        if snapshot is not None:
            raise InputError("snapshot applies only to a Delta or Iceberg table. Pass the table's root, or omit it.")
        return None
    if not listing.files:
        condition_text = f" with {' and '.join(map(str, filters))}" if filters else ""
        raise MissingInputError(f"Snapshot {listing.snapshot_id} of {listing} has no rows{condition_text}.")
    log.info("Opened snapshot %s of %s.", listing.snapshot_id, listing)
    return replace(listing, files=sorted(listing.files, key=lambda file: file.location.path))


def _import_format(name: str) -> ModuleType:
    """Import the module of the table format `name`, which is also the name of the extra that it requires."""
    try:
        return import_module(f".{name}", __package__)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Reading {name.capitalize()} tables requires {error.name}. Install distfactor[{name}]."
        ) from None


def _has_directory(root: Location, name: str) -> bool:
    """Return whether `root` is a directory with the subdirectory `name`."""
    if repr(root).startswith(("http://", "https://")):  # a web server has no directories
        return False
    with suppress(PermissionError):  # listing the input reports this error
        return bool(root.fs.isdir((root / name).path))
    return False


def _find_iceberg_metadata(root: Location) -> Location | None:
    """Return the current metadata file of the Iceberg table at `root`, or None if there is no table.

    Without a version hint, only the catalog knows which file is current: a failed commit leaves a newer one.
    """
    if not _has_directory(root, "metadata"):
        return None
    files = {file.name: file for file in (root / "metadata").list_children()}
    versions = {name: int(match[1] or 0) for name in files if (match := _METADATA_NAME_PATTERN.fullmatch(name))}
    if not versions:
        return None
    if hint_file := files.get(_VERSION_HINT_FILENAME):
        hint = hint_file.fs.cat_file(hint_file.path).decode(errors="replace").strip()
        # A writer commits vN by renaming it, and updates the hint afterwards.
        if hint.isdecimal() and (committed_names := [name for name in versions if re.match(r"v\d+\.", name)]):
            return files[max(committed_names, key=versions.__getitem__)]
        if hinted_file := files.get(hint) or files.get(f"{hint}.metadata.json"):
            return hinted_file
    newest_file = files[max(versions, key=versions.__getitem__)]
    raise InputError(
        f"{root} is the root of an Iceberg table, and only its catalog knows which version is committed. Pass the "
        f"table's name with --catalog, or a metadata file. The newest is {newest_file}."
    )
