"""Staging of wide files in the work directory: every product is a pass, so the files are parsed only once."""

import functools
from dataclasses import replace

import numpy as np

from ...engine import TaskExecutor
from ...runtime.config import get_local_memory_limit
from ...storage.location import Location
from ...storage.section_file import SectionFile, write_sections
from .data_table import BLOCK_VALUE_COUNT, DataTable, FileRows, delay_call

MAX_MEMORY_FRACTION = 1 / 16  # fraction of this process's memory limit up to which a parsed table is loaded


def stage_table(table: DataTable) -> DataTable:
    """Parse a file-backed `table` once, into a NumPy array or a Dask array over binary files.

    The result is a Dask array if the table exceeds MAX_MEMORY_FRACTION of the memory limit.
    The Dask array keeps its temporary directory alive.
    """
    import dask.array as da

    file_rows = table.data
    column_count = len(file_rows.columns)
    executor = TaskExecutor()
    directory = executor.create_temporary_directory("rows")
    tasks = [
        (directory / f"part-{index}", FileRows([split], file_rows.columns))
        for index, split in enumerate(file_rows.splits)
    ]
    outputs = executor.map("parse-rows", _write_blocks, tasks)
    files = [(directory / name, row_count) for output in outputs for name, row_count in output]

    byte_count = 8 * column_count * sum(row_count for _, row_count in files)
    if byte_count <= MAX_MEMORY_FRACTION * get_local_memory_limit():
        blocks = [_read_block(location, column_count) for location, _ in files]
        return replace(table, data=np.concatenate([np.empty((0, column_count)), *blocks]))

    directory.lease.mark_referenced_by_dask()
    chunks = []
    for location, row_count in files:
        block = delay_call("read-rows", functools.partial(_read_block, location, column_count))
        chunks.append(da.from_delayed(block, (row_count, column_count), np.float64))
    return replace(table, data=da.concatenate(chunks))


def _write_blocks(task: tuple[Location, FileRows]) -> list[tuple[str, int]]:
    """Write the rows of `task` to files of about BLOCK_VALUE_COUNT values. Return each file's name and row count."""
    prefix, file_rows = task
    files: list[tuple[str, int]] = []
    buffered_blocks: list[np.ndarray] = []

    def flush_buffer() -> None:
        """Write `buffered_blocks` to the next file if they have any rows, and clear the list."""
        if row_count := sum(map(len, buffered_blocks)):
            name = f"{prefix.name}-{len(files)}"
            write_sections(prefix.parent / name, {"values": np.concatenate(buffered_blocks).ravel()})
            files.append((name, row_count))
        buffered_blocks.clear()

    for block in file_rows:
        buffered_blocks.append(block)
        if sum(buffered.size for buffered in buffered_blocks) >= BLOCK_VALUE_COUNT:
            flush_buffer()
    flush_buffer()
    return files


def _read_block(location: Location, column_count: int) -> np.ndarray:
    """Read the file at `location` as a dense block with `column_count` columns."""
    with SectionFile(location) as file:
        return file.read("values").reshape(-1, column_count)
