"""Sparse matrices stored as tiles.

A tile's entries are sorted by column (see `kernels/tile_encoding.py`), so a product reads its input sequentially, and
empty rows need no storage. A *stripe* is the tiles of one row bucket, and is stored as one file.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._typing import Array
from ..kernels.buffers import empty
from ..kernels.tile_block import TileBlock
from ..runtime.partitioning import AxisPartition, RowRange
from ..storage.location import Location
from ..storage.section_file import SectionFile, write_sections

_HIGH_DEGREE_THRESHOLD = 1024  # the entry count above which a row gets a float64 accumulator in products
_HIGH_DEGREE_ARRAY_NAME = "hubs"  # the name of the array of high-degree row indices in a stripe file


class Tiles(Hashable, Protocol):
    """A source of the tiles of a sparse matrix."""

    @property
    def rows(self) -> AxisPartition: ...

    @property
    def columns(self) -> AxisPartition: ...

    def load(self, rows: RowRange, column_ranges: Sequence[range]) -> TileBlock:
        """Load the tiles of `rows`. Those outside `column_ranges`, which are ranges of buckets, may be left empty."""


class Stripe(NamedTuple):
    """The tiles of one row bucket, and the statistics of its rows."""

    offsets: Array  # the bounds of each tile in `entries`
    entries: Array
    weights: Array | None
    entry_counts: Array  # the number of entries in each row
    degrees: Array  # the sum of absolute weights in each row

    @property
    def high_degree_rows(self) -> Array:
        return np.flatnonzero(self.entry_counts > _HIGH_DEGREE_THRESHOLD)

    def write(self, location: Location) -> int:
        """Write the stripe file at `location`, and return its checksum."""
        arrays: dict[str, Array | tuple[Array, Array]] = {"entries": (self.entries, self.offsets)}
        if self.weights is not None:
            arrays["weights"] = (self.weights, self.offsets)
        arrays[_HIGH_DEGREE_ARRAY_NAME] = self.high_degree_rows
        arrays["degrees"] = self.degrees
        return write_sections(location, arrays).checksum


@dataclass(frozen=True)
class StoredTiles:
    """The tiles in `directory`, which has one file per stripe."""

    directory: Location = field(compare=False)
    rows: AxisPartition
    columns: AxisPartition
    # All workers must recognise the tiles of an earlier plan, but unpickled file systems need not compare equal.
    path: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", self.directory.path)

    def get_stripe_location(self, bucket: int) -> Location:
        return self.directory / f"stripe-{bucket:06d}"

    def load_rows(self, rows: RowRange) -> TileBlock:
        """Load the tiles of `rows` in all columns."""
        return self.load(rows, [range(self.columns.bucket_count)])

    def iter_stripes(self, rows: RowRange) -> Iterator[TileBlock]:
        """Load the tiles of `rows` one row bucket at a time."""
        for bucket in rows.buckets:
            yield self.load_rows(rows.axis.get_range(bucket, bucket + 1))

    def read_degrees(self, rows: RowRange) -> Array:
        """Read the sum of absolute weights in each of `rows`, as a column vector."""
        bucket_degrees = []
        for bucket in rows.buckets:
            with SectionFile(self.get_stripe_location(bucket)) as file:
                bucket_degrees.append(file.read("degrees"))
        return np.concatenate(bucket_degrees)[:, None]

    def load(self, rows: RowRange, column_ranges: Sequence[range]) -> TileBlock:
        """Load the tiles of `rows` in `column_ranges`, which are ranges of buckets. The other tiles are left empty."""
        files = [SectionFile(self.get_stripe_location(bucket)) for bucket in rows.buckets]
        tile_sizes = np.zeros((len(files), self.columns.bucket_count + 1), np.int64)
        high_degree_rows = []
        for index, file in enumerate(files):
            with file:
                high_degree_rows.append(file.read(_HIGH_DEGREE_ARRAY_NAME) + index * self.rows.bucket_rows)
            for buckets in column_ranges:
                bounds = file.get_bounds("entries")[buckets.start : buckets.stop + 1]
                tile_sizes[index, buckets.start + 1 : buckets.stop + 1] = np.diff(bounds)
        offsets = tile_sizes.cumsum().reshape(tile_sizes.shape)
        entries = empty(offsets[-1, -1], np.uint32)
        weight_dtypes = {file.get_dtype("weights") for file in files if "weights" in file}
        weights = empty(len(entries), np.result_type(*weight_dtypes)) if weight_dtypes else None
        for file, tile_offsets in zip(files, offsets, strict=True):
            with file:
                for buckets in column_ranges:
                    span = slice(tile_offsets[buckets.start], tile_offsets[buckets.stop])
                    file.read("entries", buckets, entries[span])
                    if weights is not None and "weights" in file:
                        file.read("weights", buckets, weights[span])
                    elif weights is not None:
                        weights[span] = 1
        return TileBlock(rows, self.columns, offsets, entries, weights, np.concatenate(high_degree_rows))


@dataclass(frozen=True)
class ClusteredTiles(StoredTiles):
    """Stored tiles in which a range of rows has entries in few other columns, so workers exchange only those rows.

    A fold over them receives tiles with renumbered columns, so it must not depend on the column indices.
    """


@dataclass(frozen=True)
class MappedTiles:
    """The tiles `transform(tile_block, *arguments)` of `base`, computed once per worker.

    `arguments` must be hashable.
    """

    base: Tiles
    transform: Callable[..., TileBlock]
    arguments: tuple[Any, ...] = ()

    @property
    def rows(self) -> AxisPartition:
        return self.base.rows

    @property
    def columns(self) -> AxisPartition:
        return self.base.columns

    def load(self, rows: RowRange, column_ranges: Sequence[range]) -> TileBlock:
        return self.transform(self.base.load(rows, column_ranges), *self.arguments)
