"""An index of a table's vectors, for exact top-k search.

Each partition of the table is split into the cells of a k-d tree, and stored as a section file. A search bounds the
score in each cell from its bounding box, and reads only the cells that can improve on the best rows so far.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._typing import Array
from ...engine import TaskExecutor
from ...kernels.buffers import empty
from ...storage.arrow import ROW_GROUP_ROWS, to_numpy
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from ...tables.partitioned_table import PartitionedTable
from ..indexes.store import IndexStore
from .kernels import compute_score_bounds, gather_cells, scan_cells, split_into_cells

_MAX_BATCH_QUERIES = 2048
_MAX_BATCH_CANDIDATES = 1 << 22  # the limit on queries × count × partitions, which the client merges
_ROUND_CELL_COUNTS = (2, 16)  # early rounds scan the cells with the highest score bounds, to raise the threshold
_GROUP_GROWTH = 3  # the factor by which the number of searched files grows
_MAX_SKIPPED_CELLS = 4  # a gap of up to this many cells costs less than another read
_ROW_MASK = (1 << 32) - 1


class Matches(NamedTuple):
    """Each query's top rows, in no order. It may also have rows that tie with the last of those."""

    queries: Array
    rows: Array
    scores: Array


@dataclass(frozen=True)
class VectorIndex:
    """The index in `files` of vectors with `width` dimensions. If `is_cosine`, it omits zero vectors."""

    files: tuple[Location, ...]
    row_count: int
    width: int
    is_cosine: bool

    @classmethod
    def open(cls, store: IndexStore, table: PartitionedTable, columns: Sequence[str], is_cosine: bool) -> VectorIndex:
        """Return the index of `columns` of `table` in `store`. The first call builds it."""

        def write_index(directory: Location) -> list[str]:
            tasks = [(directory / f"cells-{index}", *rows) for index, rows in enumerate(table.partition_ranges)]
            executor = TaskExecutor(entry_count=len(table) * len(columns))
            files = executor.map("index-vectors", functools.partial(_write_cells, table, columns, is_cosine), tasks)
            return [file.name for file in files if file]

        def load_index(directory: Location, filenames: list[str]) -> VectorIndex:
            return cls(tuple(directory / name for name in filenames), len(table), len(columns), is_cosine)

        return store.open_index(f"{columns[0]}-{'cosines' if is_cosine else 'products'}", write_index, load_index)

    def search(self, queries: Array, count: int, excluded_queries: Array, excluded_rows: Array) -> Matches:
        """Return the `count` rows with the highest scores for each row of `queries`, or none if that row is zero.

        Row `excluded_rows[i]` is not returned for query `excluded_queries[i]`.
        """
        norms = np.linalg.norm(queries, axis=1)
        active_queries = np.flatnonzero(norms)
        queries = queries[active_queries] / (norms[active_queries, None] if self.is_cosine else 1)
        is_active = norms[excluded_queries] > 0
        excluded_pairs = np.sort(
            active_queries.searchsorted(excluded_queries[is_active]) << 32 | excluded_rows[is_active]
        )
        count = min(count, self.row_count)
        batch_size = int(np.clip(_MAX_BATCH_CANDIDATES // (count * len(self.files)), 1, _MAX_BATCH_QUERIES))
        executor = TaskExecutor(entry_count=self.row_count * self.width)
        batches = [Matches(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
        for start in range(0, len(queries), batch_size):
            offset, end = start << 32, (start + batch_size) << 32
            batch_pairs = excluded_pairs[slice(*excluded_pairs.searchsorted([offset, end]))] - offset
            batch_queries = np.ascontiguousarray(queries[start : start + batch_size])
            search_file = functools.partial(_search_cells, batch_queries, count, batch_pairs, self.is_cosine)
            thresholds = np.full((len(batch_queries), 1), -np.inf)
            file_matches: list[tuple[Array, Array]] = []
            # The files are searched in growing groups, so that the best rows so far exclude cells of the later ones.
            while len(file_matches) < len(self.files):
                files = self.files[len(file_matches) : max(_GROUP_GROWTH * len(file_matches), executor.slot_count)]
                file_matches += executor.map("search-vectors", functools.partial(search_file, thresholds), files)
                scores, keys = map(np.hstack, zip(*file_matches, strict=True))
                thresholds = np.partition(scores, -count)[:, -count, None]
            is_match = (scores >= thresholds) & np.isfinite(scores)
            match_queries = active_queries[start + np.nonzero(is_match)[0]]
            batches.append(Matches(match_queries, keys[is_match] & _ROW_MASK, scores[is_match]))
        return Matches(*map(np.concatenate, zip(*batches, strict=True)))


def _write_cells(
    table: PartitionedTable, columns: Sequence[str], is_cosine: bool, task: tuple[Location, int, int]
) -> Location | None:
    """Write the index file of `task` for its range of rows, and return it, or None if it would have no vectors."""
    file, start, stop = task
    vectors = empty((len(columns), stop - start), np.float64)
    for offset in range(0, stop - start, ROW_GROUP_ROWS):  # the Arrow table of all rows would double the memory
        end = min(offset + ROW_GROUP_ROWS, stop - start)
        for vector, column in zip(vectors, table.read_rows(start + offset, start + end, columns).columns, strict=True):
            vector[offset:end] = to_numpy(column)
    ids = table.read_rows(start, stop, ["node"])["node"]
    scales = np.ones(len(ids))
    if is_cosine:
        norms = np.sqrt(np.einsum("ij,ij->j", vectors, vectors))
        scales = np.divide(1, norms, out=np.zeros(len(ids)), where=norms > 0)
    if not len(indices := np.flatnonzero(scales).astype(np.uint32)):
        return None
    cell_offsets = split_into_cells(vectors, scales, indices)
    with np.errstate(over="ignore"):  # solvers usually work in float32
        is_single_precision = all(np.array_equal(vector.astype(np.float32), vector) for vector in vectors)
    cells = empty(len(indices) * len(columns), np.float32 if is_single_precision else np.float64)
    boxes = np.empty((2, len(columns), len(cell_offsets) - 1))
    gather_cells(vectors, scales, indices, cell_offsets, cells, boxes)
    # A key orders equal scores by id, and its low bits are the row.
    id_order = np.argsort(to_numpy(ids)) if pa.types.is_integer(ids.type) else to_numpy(pc.sort_indices(ids))
    keys = np.arange(start, stop)
    keys[id_order] |= np.arange(len(ids)) << 32
    cell_bounds = cell_offsets * len(columns)
    write_sections(file, {"boxes": boxes.ravel(), "keys": (keys[indices], cell_offsets), "cells": (cells, cell_bounds)})
    return file


def _search_cells(
    queries: Array, count: int, excluded_pairs: Array, is_cosine: bool, thresholds: Array, location: Location
) -> tuple[Array, Array]:
    """Return the top `count` scores of each of `queries` in the index file `location`, and their keys.

    Scores below a query's value in `thresholds` may be omitted.
    """
    width = queries.shape[1]
    top_scores = np.full((len(queries), count), -np.inf)
    top_keys = np.zeros((len(queries), count), np.int64)
    with SectionFile(location) as file:
        cell_offsets = file.get_bounds("keys").copy()
        cell_count = len(cell_offsets) - 1
        score_bounds = compute_score_bounds(queries, file.read("boxes").reshape(2, width, cell_count), is_cosine)
        sorted_bounds = np.sort(score_bounds)
        limits = () if np.isfinite(thresholds).all() else _ROUND_CELL_COUNTS
        cutoffs = [sorted_bounds[:, -limit, None] for limit in limits if limit < cell_count]
        # Only the pages of the cells that are read become resident.
        cells = empty(cell_offsets[-1] * width, file.get_dtype("cells"))
        keys = empty(cell_offsets[-1], np.int64)
        is_loaded = np.zeros(cell_count, bool)
        for cutoff in [*cutoffs, thresholds]:
            is_selected = score_bounds >= np.maximum(cutoff, top_scores[:, :1])
            for sections in _group_into_ranges(np.flatnonzero(is_selected.any(axis=0) & ~is_loaded)):
                start, stop = cell_offsets[sections.start], cell_offsets[sections.stop]
                file.read("cells", sections, cells[start * width : stop * width])
                file.read("keys", sections, keys[start:stop])
                is_loaded[sections.start : sections.stop] = True
            scan_cells(
                queries,
                cells,
                keys,
                cell_offsets,
                is_cosine,
                is_selected,
                score_bounds,
                excluded_pairs,
                top_scores,
                top_keys,
            )
            score_bounds[is_selected] = np.nan  # fails every comparison, so that no cell is scanned twice
    return top_scores, top_keys


def _group_into_ranges(indices: Array) -> list[range]:
    """Return ranges that cover the ascending `indices`, with no gap above `_MAX_SKIPPED_CELLS` inside a range."""
    groups = np.split(indices, np.flatnonzero(np.diff(indices) > _MAX_SKIPPED_CELLS + 1) + 1)
    return [range(group[0], group[-1] + 1) for group in groups if len(group)]
