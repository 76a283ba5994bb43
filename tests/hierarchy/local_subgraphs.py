"""Construction of a `LocalSubgraph` from a matrix, for tests of the internals."""

import numpy as np
import scipy.sparse

from distfactor.hierarchy.recursion.subgraph import LocalSubgraph
from distfactor.kernels.tile_block import TileBlock
from distfactor.kernels.tile_encoding import INDEX_BITS
from distfactor.runtime.partitioning import AxisPartition


def build_local_subgraph(matrix, bucket_rows=50, thread_count=1):
    """Return a `LocalSubgraph` of the symmetric `matrix`, tiled in memory without the ingestion code."""
    coo = scipy.sparse.coo_array(matrix)
    axis = AxisPartition(matrix.shape[0], bucket_rows)
    row_buckets, rows = np.divmod(coo.row.astype(np.int64), bucket_rows)
    column_buckets, columns = np.divmod(coo.col.astype(np.int64), bucket_rows)
    # A sort key has the tile index in its high 32 bits, and the encoded entry in its low 32 bits.
    keys = (row_buckets * axis.bucket_count + column_buckets) << 32 | columns << INDEX_BITS | rows
    order = np.argsort(keys)
    tile_indices = np.arange(axis.bucket_count)[:, None] * axis.bucket_count + np.arange(axis.bucket_count + 1)
    offsets = np.searchsorted(keys[order], tile_indices << 32)
    weights = None if (coo.data == 1).all() else coo.data[order]
    tiles = TileBlock(axis.split(1)[0], axis, offsets, keys[order].astype(np.uint32), weights, np.empty(0, np.int64))
    return LocalSubgraph(tiles, is_float32_safe=True, thread_count=thread_count)
