"""Measures of localisation: the concentration of singular vectors on a subset of the nodes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import column_dots
from ..graph.read_graph import as_graph
from ..kernels.dense import combine_columns
from ..storage.arrow import to_numpy
from .svd import SpectralResult, svd


@dataclass(frozen=True)
class Localization:
    """Localisation measures of the left (`u`) and right (`v`) singular vectors.

    The inverse participation ratio Σ_i u_i⁴ is 1/n for a constant vector, and 1 for a vector on a single node.
    Cumulative participation, Σ_i (Σ_j U_ij²)², is the corresponding measure for all vectors together.
    """

    ipr_u: Array
    ipr_v: Array
    participation_u: float
    participation_v: float

    def to_columns(self) -> dict[str, Any]:
        """Return the measures by their column names in the result of `localization_sweep`."""
        return {
            "ipr_u": self.ipr_u,
            "ipr_v": self.ipr_v,
            "participation_u": self.participation_u,
            "participation_v": self.participation_v,
        }


def compute_localization(result: SpectralResult) -> Localization:
    """Return the localisation measures of the singular vectors of `result`."""
    u_sums = _sum_fourth_powers(result, is_row_axis=True)
    # For a symmetric matrix, v differs from u only in signs.
    v_sums = u_sums if result.summary["eigenvalue_signs"] else _sum_fourth_powers(result, is_row_axis=False)
    return Localization(u_sums[:-1], v_sums[:-1], float(u_sums[-1]), float(v_sums[-1]))


def localization_sweep(
    graph: Any, rank: int, *, taus: Sequence[float] | None = None, tol: float = 1e-3, random_state: int = 0
) -> Any:
    """Return a DataFrame of localisation measures for each regulariser τ, to find the τ that minimises localisation.

    Args:
        graph: A graph, or anything that `read_graph` reads.
        rank: The number of singular vectors.
        taus: The values of τ. By default 50 logarithmically spaced values from 0.01 to 10,000.
        tol: The tolerance of each SVD.
        random_state: The random seed.
    """
    import pandas as pd

    graph = as_graph(graph)
    result = None
    frames = []
    # In descending order, because the pass count falls as τ grows and each result is the warm start of the next.
    for tau in sorted(np.geomspace(1e-2, 1e4, 50) if taus is None else taus, reverse=True):
        result = svd(
            graph,
            rank,
            degree_normalize=True,
            tau_row=tau,
            tau_col=tau,
            tol=tol,
            start=result,
            random_state=random_state,
        )
        measures = compute_localization(result).to_columns()
        frames.append(pd.DataFrame({"tau": tau, "vector": range(1, rank + 1), **measures}))
    return pd.concat(frames[::-1], ignore_index=True)


def _sum_fourth_powers(result: SpectralResult, is_row_axis: bool) -> Array:
    """Return Σ_i u_i⁴ for each left singular vector (right unless `is_row_axis`), then cumulative participation."""
    table, columns, coefficients = result.get_stored_vectors(is_row_axis)
    sum_partition = functools.partial(_sum_partition_fourth_powers, coefficients)
    return np.sum(table.map_partitions("localization", sum_partition, columns), axis=0)


def _sum_partition_fourth_powers(coefficients: Array, rows: pa.Table) -> Array:
    """Return Σ_i u_i⁴ for each column u of `rows` @ `coefficients`, followed by their cumulative participation."""
    squares = combine_columns([to_numpy(column)[:, None] for column in rows.columns], coefficients)
    squares *= squares
    squared_row_norms = squares.sum(axis=1)
    return np.append(column_dots(squares, squares), squared_row_norms @ squared_row_norms)
