"""Component scores of data rows: eager for data in memory, and as a lazy Dask array otherwise."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..engine import TaskExecutor
from ..storage.arrow import write_parquet
from ..storage.location import Location
from ..tables.partitioned_table import PartitionedTable, append_matrix, format_part_name, make_column_names
from .covariance.row_blocks import project_block
from .data.data_table import DataTable, delay_call, iter_blocks


@dataclass(frozen=True)
class ScoreProjection:
    """The affine map from data X to scores: (X[:, columns] − mean) @ coefficients."""

    columns: np.ndarray
    mean: np.ndarray
    coefficients: np.ndarray

    def project_table(self, table: DataTable) -> Any:
        """Return the scores of `table`, as a Dask array if it is lazy and otherwise as a NumPy array."""
        if not table.is_lazy:
            return self.project_partition(table.data)
        import dask
        import dask.array as da

        projection = self
        if table.is_file_backed:
            table = table.select_columns(self.columns)
            projection = replace(self, columns=np.arange(len(self.columns)))
        shared_projection = dask.delayed(projection, traverse=False)
        chunks = []
        for partition, row_count in zip(table.to_delayed_partitions(), table.get_partition_lengths(), strict=True):
            scores = delay_call("scores", ScoreProjection.project_partition, shared_projection, partition)
            chunks.append(da.from_delayed(scores, (row_count, self.coefficients.shape[1]), np.float64))
        return da.concatenate(chunks)

    def project_partition(self, partition: Any) -> np.ndarray:
        """Return the scores of one row `partition`."""
        blocks = iter_blocks(partition)
        return np.concatenate([project_block(block, self.columns, self.mean, self.coefficients) for block in blocks])


@dataclass(frozen=True, eq=False)
class LazyScores(PartitionedTable):
    """A result table backed by a Dask array of scores. Reading or writing it takes one more pass over the data."""

    array: Any = None

    @classmethod
    def from_dask_array(cls, array: Any, row_count: int) -> LazyScores:
        """Return a table over the scores in `array`, which has `row_count` rows but may have unknown chunk sizes."""

        def read_range(start: int, stop: int, _: Any) -> pa.Table:
            """Compute rows `start` to `stop` of `array` as an Arrow table."""
            sized_array = array.compute_chunk_sizes() if np.isnan(array.shape[0]) else array
            return _to_score_table(sized_array[start:stop].compute())

        return cls(read_range, (row_count,), array=array)

    def to_dask_array(self, columns: Any) -> Any:
        return self.array

    def write(self, directory: Location) -> dict[str, Any]:
        """Write one Parquet file for each chunk to `directory`, and return the table's manifest entry."""
        directory.make_directory()
        write_chunk = functools.partial(_write_scores, directory, self.token)
        lengths = TaskExecutor().map_partitions("write-scores", write_chunk, list(self.array.to_delayed().ravel()))
        return {"token": self.token, "lengths": lengths}


def _to_score_table(scores: np.ndarray) -> pa.Table:
    """Convert `scores` to an Arrow table with one column for each component."""
    return append_matrix(pa.Table.from_arrays([], []), make_column_names("score", scores.shape[1]), scores)


def _write_scores(directory: Location, token: str, index: int, scores: np.ndarray) -> int:
    """Write `scores` as part `index` of the table in `directory`, and return their row count."""
    write_parquet(directory / format_part_name(index, token), _to_score_table(scores))
    return len(scores)
