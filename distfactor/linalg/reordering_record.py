"""The record "placement" of `graph.json`, which describes a store's `Reordering`."""

from typing import Any

from ..engine import ClusteredTiles, StoredTiles
from ..runtime.partitioning import AxisPartition
from ..storage.location import Location
from .reordering import Reordering

_TILE_FIELDS = ("tiles", "transposed_tiles", "permutation", "inverse_permutation")


def list_tile_directories(reordering: Reordering) -> list[Location]:
    """Return the directory of each of the `_TILE_FIELDS` of `reordering`, and then of any column permutations."""
    tile_sets = [*(getattr(reordering, name) for name in _TILE_FIELDS), *(reordering.column_permutations or ())]
    return [tiles.directory for tiles in tile_sets]


def encode_reordering(reordering: Reordering) -> dict[str, Any]:
    """Return the JSON record of `reordering`."""
    record = {
        "method": reordering.method,
        "tiles": reordering.tiles.directory.name,
        "transposed_tiles": reordering.transposed_tiles.directory.name,
        **_encode_permutations(reordering),
        "boundary_rows": [list(item) for item in reordering.boundary_rows.items()],
        "is_identity": reordering.is_identity,
        "fingerprint": reordering.fingerprint,
    }
    if reordering.column_permutations:
        record["columns"] = _encode_permutations(reordering.column_order)
    return record


def decode_reordering(record: dict[str, Any], directory: Location, original_tiles: StoredTiles) -> Reordering:
    """Open the reordering of `original_tiles` that `record` describes, whose files are in `directory`."""
    permutation, inverse_permutation = _decode_permutations(record, directory, original_tiles.rows)
    column_permutations = None
    if "columns" in record:
        column_permutations = _decode_permutations(record["columns"], directory, original_tiles.columns)
    rows = permutation.rows
    columns = column_permutations[0].rows if column_permutations else rows
    return Reordering(
        method=record["method"],
        original_tiles=original_tiles,
        tiles=ClusteredTiles(directory / record["tiles"], rows, columns),
        transposed_tiles=ClusteredTiles(directory / record["transposed_tiles"], columns, rows),
        permutation=permutation,
        inverse_permutation=inverse_permutation,
        boundary_rows=dict(record["boundary_rows"]),
        is_identity=record["is_identity"],
        fingerprint=record["fingerprint"],
        column_permutations=column_permutations,
    )


def _encode_permutations(reordering: Reordering) -> dict[str, Any]:
    axis = reordering.permutation.rows
    return {
        "permutation": reordering.permutation.directory.name,
        "inverse_permutation": reordering.inverse_permutation.directory.name,
        "bucket_rows": axis.bucket_rows,
        "bucket_loads": list(axis.bucket_loads),
    }


def _decode_permutations(
    record: dict[str, Any], directory: Location, original_axis: AxisPartition
) -> tuple[ClusteredTiles, ClusteredTiles]:
    axis = AxisPartition(original_axis.size, record["bucket_rows"], tuple(record["bucket_loads"]))
    return (
        ClusteredTiles(directory / record["permutation"], axis, original_axis),
        ClusteredTiles(directory / record["inverse_permutation"], original_axis, axis),
    )
