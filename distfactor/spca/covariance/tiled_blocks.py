"""The block functions of `TiledCovariance`, which run on the workers and load one stripe at a time.

`tiles` are those of the data matrix X, and `transposed_tiles` those of Xᵀ, whose rows are the features.
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse

from ...engine import StoredTiles
from ...kernels.tile_block import TileBlock
from ...kernels.tile_encoding import INDEX_BITS, INDEX_MASK
from ...runtime.partitioning import RowRange
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from ..data.data_table import Block
from .neighbors import SKETCH_WIDTH
from .row_blocks import (
    CHUNK_VALUE_COUNT,
    MIN_BLAS_DENSITY,
    compute_max_mean_ratio,
    compute_scale_factors,
    shift_columns,
)
from .sketch import sketch_sparse_columns, sum_projection_rows
from .vectors import find_range_slice

# The columns of the feature statistics. IS_DENSE is 1 for a feature that is centered and mostly non-zero.
MEAN, SCALE_FACTOR, VARIANCE, IS_DENSE = range(4)


def embed_rows(features: RowRange, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the block `features` of the vectors that equal `rows` on `columns` and are zero elsewhere."""
    block = np.zeros((features.size, len(rows)), order="F")
    column_slice = find_range_slice(features, columns)
    block[columns[column_slice] - features.start] = rows[:, column_slice].T
    return block


def create_empty_block(rows: RowRange) -> np.ndarray:
    """Return a block for `rows` that has no columns."""
    return np.empty((rows.size, 0))


def add_tuples(left: tuple, right: tuple) -> tuple:
    """Return the elementwise sum of `left` and `right`."""
    return tuple(left_term + right_term for left_term, right_term in zip(left, right, strict=True))


def get_bucket_location(directory: Location, bucket: int) -> Location:
    """Return the file in `directory` for the extracted columns of one row `bucket`."""
    return directory / f"rows-{bucket}"


def _iter_buckets(rows: RowRange) -> Iterator[RowRange]:
    """Return an iterator over the row range of each bucket in `rows`."""
    return (rows.axis.get_range(bucket, bucket + 1) for bucket in rows.buckets)


def compute_statistics(features: RowRange, transposed_tiles: StoredTiles, center: bool, scale: bool) -> np.ndarray:
    """Return the columns MEAN, SCALE_FACTOR, VARIANCE (after scaling) and IS_DENSE for `features`."""
    with np.errstate(over="ignore", invalid="ignore"):  # the caller checks that the trace is finite
        stripes = transposed_tiles.iter_stripes(features)
        return np.concatenate([_compute_stripe_statistics(stripe, center, scale) for stripe in stripes], axis=1).T


def _compute_stripe_statistics(stripe: TileBlock, center: bool, scale: bool) -> np.ndarray:
    """Return the statistics of the features in one `stripe` of Xᵀ, with a column for each feature."""
    sample_count = stripe.columns.size
    feature_indices = (stripe.entries & INDEX_MASK).astype(np.intp)
    entry_counts = np.bincount(feature_indices, minlength=stripe.rows.size)
    zero_counts = sample_count - entry_counts

    def sum_deviations(origin: np.ndarray, power: int) -> np.ndarray:
        """Return the sum of (value − `origin`) ** `power` over all samples, for each feature."""
        if stripe.weights is None:
            entry_sums = entry_counts * (1 - origin) ** power
        else:
            deviations = stripe.weights - origin[feature_indices]
            entry_sums = np.bincount(feature_indices, deviations**power, minlength=stripe.rows.size)
        return entry_sums + zero_counts * (-origin) ** power

    mean = sum_deviations(np.zeros(stripe.rows.size), 1) * (center / sample_count)
    is_dense = (zero_counts < sample_count / 2) & center
    if is_dense.any():  # a second sum corrects the rounding error, and makes a constant column's mean exact
        mean += sum_deviations(mean, 1) / sample_count
    variance = sum_deviations(mean, 2) / sample_count
    scale_factor = compute_scale_factors(variance, scale)
    return np.array([mean, scale_factor, variance * scale_factor**2, is_dense])


def compute_mean_ratio(statistics: np.ndarray) -> float:
    """Return the largest |mean| / deviation in a block of `statistics`."""
    return compute_max_mean_ratio(statistics[:, MEAN] * statistics[:, SCALE_FACTOR], statistics[:, VARIANCE])


def sketch_constant_column(_: np.ndarray, rows: RowRange, seed: int) -> np.ndarray:
    """Return the contribution of `rows` to the sketch of a column of ones."""
    bucket_sums = (sum_projection_rows(bucket.start, bucket.stop, seed) for bucket in _iter_buckets(rows))
    return sum(bucket_sums, np.zeros(SKETCH_WIDTH))


def sketch_features(
    statistics: np.ndarray,
    features: RowRange,
    transposed_tiles: StoredTiles,
    columns: np.ndarray,
    constant_sketch: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Return the sketches of those `columns` that lie in `features`, loading only their buckets."""
    sketches = [np.empty((0, SKETCH_WIDTH))]
    for bucket in _iter_buckets(features):
        selected_columns = columns[find_range_slice(bucket, columns)]
        if not len(selected_columns):
            continue
        data_columns = _load_features(transposed_tiles, bucket, selected_columns - bucket.start)
        sketch = sketch_sparse_columns(data_columns, seed)
        del data_columns
        selected_statistics = statistics[selected_columns - features.start]
        sketch -= np.outer(selected_statistics[:, MEAN], constant_sketch)
        sketch *= selected_statistics[:, SCALE_FACTOR, None]
        sketches.append(sketch)
    return np.concatenate(sketches)


def _load_features(transposed_tiles: StoredTiles, bucket: RowRange, features: np.ndarray) -> scipy.sparse.csc_array:
    """Return the columns of X at the sorted indices `features`, which are relative to `bucket`."""
    is_selected = np.zeros(bucket.size, bool)
    is_selected[features] = True
    stripe = transposed_tiles.load_rows(bucket)
    stripe = stripe.select_entries(is_selected.take(stripe.entries & INDEX_MASK))
    feature_indices, sample_indices, weights = stripe.to_coordinates()
    values = np.ones(len(sample_indices)) if weights is None else weights.astype(np.float64, copy=False)
    column_indices = (np.cumsum(is_selected) - 1)[feature_indices]
    return scipy.sparse.csc_array((values, (sample_indices, column_indices)), (stripe.columns.size, len(features)))


def _compute_sparse_gram(block: Block) -> Block:
    """Return blockᵀ block, using BLAS for rows denser than MIN_BLAS_DENSITY. Without such rows it stays sparse."""
    is_dense_row = np.diff(block.indptr) > MIN_BLAS_DENSITY * block.shape[1]
    sparse_rows = block[~is_dense_row]
    dense_rows = block[is_dense_row]
    gram = sparse_rows.T @ sparse_rows
    if not dense_rows.shape[0]:
        return gram
    gram = gram.toarray()
    chunk_row_count = max(256, CHUNK_VALUE_COUNT // block.shape[1])
    for start in range(0, dense_rows.shape[0], chunk_row_count):
        chunk = dense_rows[start : start + chunk_row_count].toarray()
        gram += chunk.T @ chunk
    return gram


def write_columns(
    _: np.ndarray, rows: RowRange, tiles: StoredTiles, columns: np.ndarray, shift: np.ndarray, directory: Location
) -> tuple:
    """Write X[rows, columns] − `shift` to `directory`, and return its Gram matrix, column sums and entry count."""
    totals: tuple = ()
    for bucket in _iter_buckets(rows):
        block = shift_columns(_load_columns(tiles, bucket, columns), shift)
        arrays = {"data": block.data, "indices": block.indices, "indptr": block.indptr}
        write_sections(get_bucket_location(directory, bucket.buckets.start), arrays)
        terms = (_compute_sparse_gram(block), block.sum(axis=0), block.nnz)
        totals = add_tuples(totals, terms) if totals else terms
        del terms  # frees the Gram matrix before the next bucket is loaded
    return totals


def _load_columns(tiles: StoredTiles, bucket: RowRange, columns: np.ndarray) -> Block:
    """Return X[bucket, columns] as a CSR array, loading only the tiles that contain `columns`."""
    tile_indices, columns_in_tile = np.divmod(columns, tiles.columns.bucket_rows)
    required_tiles = np.unique(tile_indices).tolist()
    stripe = tiles.load(bucket, [range(tile, tile + 1) for tile in required_tiles])
    # A tile is sorted by column, so each column is one contiguous range of its entries.
    starts = np.empty(len(columns), np.int64)
    stops = np.empty(len(columns), np.int64)
    for tile in required_tiles:
        tile_start, tile_stop = stripe.offsets[0, tile : tile + 2]
        tile_entries = stripe.entries[tile_start:tile_stop]
        is_in_tile = tile_indices == tile
        min_entries = columns_in_tile[is_in_tile].astype(np.uint32) << INDEX_BITS
        starts[is_in_tile] = tile_start + np.searchsorted(tile_entries, min_entries)
        stops[is_in_tile] = tile_start + np.searchsorted(tile_entries, min_entries | INDEX_MASK, side="right")
    indptr = np.append(0, np.cumsum(stops - starts))
    entry_indices = np.arange(indptr[-1]) + np.repeat(starts - indptr[:-1], stops - starts)
    weights = stripe.weights
    values = np.ones(len(entry_indices)) if weights is None else weights[entry_indices].astype(np.float64)
    row_indices = (stripe.entries[entry_indices] & INDEX_MASK).astype(np.int32)
    return scipy.sparse.csc_array((values, row_indices, indptr), (bucket.size, len(columns))).tocsr()


def read_columns(files: list[Location], column_count: int) -> Block:
    """Read the `files` that `write_columns` wrote as one CSR array with `column_count` columns."""
    blocks = []
    for location in files:
        with SectionFile(location) as file:
            data, indices, indptr = (file.read(name) for name in ("data", "indices", "indptr"))
        blocks.append(scipy.sparse.csr_array((data, indices, indptr), (len(indptr) - 1, column_count)))
    return scipy.sparse.vstack(blocks, format="csr")


def multiply_columns(rows: RowRange, files: list[Location], vectors: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Return the block `rows` of X_J @ `vectors` − `offset`, where X_J is stored in `files`, one for each bucket."""
    block = read_columns(files[rows.buckets.start : rows.buckets.stop], len(vectors))
    return np.subtract(block @ vectors, offset, order="F")
