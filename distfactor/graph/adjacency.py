"""A graph's tiles as a Dask array of `sparse.COO` chunks."""

import functools
import sys
import uuid
from typing import Any

import numpy as np

from ..engine import StoredTiles, register_worker_setup
from ..runtime.partitioning import RowRange

_CHUNK_ROW_BYTES = 1 << 24  # the target size in bytes of the stored tiles in one row of chunks


def build_adjacency_array(tiles: StoredTiles, stored_bytes: int) -> Any:
    """Return a lazy Dask array over `tiles`, with a number of chunks that grows with `stored_bytes`."""
    import dask.array as da
    import sparse

    # A worker that has read no chunk may still compute a reduction, so every worker needs the serializer.
    register_worker_setup("distfactor-fill-values", _register_sparse_serializer)
    row_chunk_count = -(-stored_bytes // _CHUNK_ROW_BYTES)
    row_ranges = tiles.rows.split(row_chunk_count)
    column_ranges = tiles.columns.split(-(-row_chunk_count // 32))
    array_name = f"adjacency-{uuid.uuid4().hex}"
    tasks = {
        (array_name, i, j): (functools.partial(_load_sparse_chunk, tiles, rows, columns),)
        for i, rows in enumerate(row_ranges)
        for j, columns in enumerate(column_ranges)
    }
    chunks = (tuple(rows.size for rows in row_ranges), tuple(columns.size for columns in column_ranges))
    return da.Array(tasks, array_name, chunks, meta=sparse.zeros((0, 0)))


def _load_sparse_chunk(tiles: StoredTiles, rows: RowRange, columns: RowRange) -> Any:
    """Load the entries of `tiles` in `rows` and `columns` as a float64 `sparse.COO`."""
    import sparse

    if "distributed" in sys.modules:  # the cluster may have started after the array was built
        _register_sparse_serializer()
    row, column, weights = tiles.load(rows, [columns.buckets]).to_coordinates(columns)
    data = np.ones(len(row)) if weights is None else weights.astype(np.float64)
    return sparse.COO(np.stack([row, column]), data, (rows.size, columns.size), has_duplicates=False)


@functools.cache
def _register_sparse_serializer() -> None:
    """Make Dask pickle a `sparse.COO` whose fill value is not 0.

    Dask's serializer drops the fill value. A scalar sum is stored as a fill value, so it would deserialize as 0.
    """
    import sparse
    from distributed.protocol import dask_serialize
    from distributed.protocol.sparse import serialize_sparse

    @dask_serialize.register(sparse.COO)
    def serialize_array(array: Any) -> Any:
        """Serialize `array` with Dask's sparse serializer, which is valid only for a fill value of 0."""
        if array.fill_value != 0:
            raise NotImplementedError  # Dask then falls back to pickle
        return serialize_sparse(array)
