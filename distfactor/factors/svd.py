"""The truncated SVD of a graph, and its result."""

from typing import Any

import numpy as np
import pyarrow as pa

from .._typing import Array
from ..engine import save
from ..graph.node_tables.sources import get_side_index
from ..graph.read_graph import as_graph
from ..linalg.svd import DEFAULT_MAX_PASSES, SingularTriplets, estimate_basis_bytes
from ..options import validate_options
from ..results.result import Result, SideName, serialize_options, summarize_graph
from ..results.similarity.vector_index import VectorIndex
from ..runtime.progress import record_timing, track_progress
from ..runtime.stages import Stage
from ..storage.location import PathLike
from ..tables.partitioned_table import PartitionedTable, append_matrix, get_id_columns, make_column_names, to_matrix
from . import queries
from .normalization import Scaling, SolverOptions, check_rank
from .resource_plan import create_solver_session


class SpectralResult(Result):
    """Base class of the results of `svd` and `vsp`. In its methods, `left` selects the rows rather than the columns."""

    @property
    def rank(self) -> int:
        """The number of singular values."""
        return len(self.summary["singular_values"])

    @property
    def singular_values(self) -> Array:
        """The singular values, as a NumPy array."""
        return np.array(self.summary["singular_values"])

    @property
    def residuals(self) -> Array:
        """The measured relative residual max(‖Mv − σu‖, ‖Mᵀu − σv‖) / σ of each singular triplet."""
        return np.array(self.summary["residuals"])

    @property
    def passes(self) -> int:
        """The number of passes that the solver made over the edges."""
        return int(self.summary["passes"])

    @property
    def u(self) -> Any:
        """The left singular vectors, as a Dask array."""
        table, columns = self.singular_vectors(left=True)
        return table.to_dask_array(columns)

    @property
    def v(self) -> Any:
        """The right singular vectors, as a Dask array."""
        table, columns = self.singular_vectors(left=False)
        return table.to_dask_array(columns)

    @property
    def targets(self) -> Any:
        """A Dask DataFrame like `nodes`, with a row for each column of the matrix."""
        return self.get_axis_table(left=False).to_dask()

    def find_similar(self, nodes: Any, count: int = 10, *, side: SideName = "nodes") -> Any:
        """Return a DataFrame of the `count` nodes whose loadings have the highest cosine with each of `nodes`.

        The search is exact. Its first call builds an index, which later calls reuse.

        Args:
            nodes: An id or a name, a collection of them, or a table with a column `node`.
            count: The number of similar nodes for each of `nodes`, which excludes that node itself.
            side: "targets" compares the loadings of the targets.
        """
        return queries.find_similar(self, nodes, count, left=not get_side_index(side))

    def recommend_targets(self, nodes: Any, count: int = 10, graph: Any = None) -> Any:
        """Return a DataFrame of the `count` targets with the largest fitted matrix entries for each of `nodes`.

        Args:
            nodes: An id or a name, a collection of them, or a table with a column `node`.
            count: The number of targets for each of `nodes`.
            graph: The known edges, whose targets are omitted: a graph, or any input of `read_graph`.
        """
        return queries.recommend_targets(self, nodes, count, graph)

    def get_node_table(self, side: str) -> PartitionedTable:
        """Return the table `side`, which is "nodes" or "targets"."""
        return self.get_axis_table(left=not get_side_index(side))

    def get_vector_index(self, left: bool, is_cosine: bool) -> VectorIndex:
        """Return the index of one side's loadings, by cosine or by inner product. The first call builds it."""
        return VectorIndex.open(self.indexes, self.get_axis_table(left), self.get_loading_columns(left), is_cosine)

    def get_loading_columns(self, left: bool) -> list[str]:
        """Return the names of the `rank` numeric columns of `get_axis_table(left)`."""
        raise NotImplementedError

    def get_mixing_matrix(self) -> Array:
        """Return the matrix between the two sides' loadings in the fitted product."""
        raise NotImplementedError

    def get_axis_table(self, left: bool) -> PartitionedTable:
        """Return the table of `nodes` if `left` is true, and otherwise that of `targets`."""
        raise NotImplementedError

    def singular_vectors(self, left: bool) -> tuple[PartitionedTable, list[str]]:
        """Return a table with the left singular vectors (the right ones if `left` is false), and their column names."""
        raise NotImplementedError

    def get_stored_vectors(self, left: bool) -> tuple[PartitionedTable, list[str], Array]:
        """Return `(table, columns, coefficients)` such that the singular vectors are table[columns] @ coefficients.

        The columns are faster to read than those of `singular_vectors`, which may be computed on each read.
        """
        return *self.singular_vectors(left), np.eye(self.rank)

    def describe(self) -> str:
        """Return a text summary of the graph, the solver's passes and residuals, and the singular values."""
        graph_summary = self.summary["graph"]
        sizes = graph_summary["shape"] if graph_summary["kind"] == "bipartite" else graph_summary["shape"][:1]
        node_counts = " × ".join(f"{size:,}" for size in sizes)
        return (
            f"{self.method} of rank {self.rank}: {node_counts} nodes, {graph_summary['edges']:,} edges, "
            f"{self.passes} passes, max residual {self.residuals.max():.1e}\n"
            f"singular values: {' '.join(f'{value:.4g}' for value in self.singular_values)}"
        )


class SVDResult(SpectralResult):
    """The result of `svd`: M ≈ u diag(singular_values) vᵀ."""

    method = "svd"

    def get_loading_columns(self, left: bool) -> list[str]:
        """Return the column names of the left singular vectors, or of the right ones if `left` is false."""
        return make_column_names("u" if left else "v", self.rank)

    def get_mixing_matrix(self) -> Array:
        """Return diag(singular_values)."""
        return np.diag(self.singular_values)

    def get_axis_table(self, left: bool) -> PartitionedTable:
        """Return the table of `nodes` if `left` is true, and otherwise that of `targets`."""
        if left or "targets" in self.tables:
            return self.tables["nodes" if left else "targets"]
        # For a symmetric matrix only u is stored, and v = u diag(signs).
        signs = np.diag(self.summary["eigenvalue_signs"]).astype(float)
        return self.tables["nodes"].map_rows(
            multiply_table_columns, make_column_names("u", self.rank), signs, make_column_names("v", self.rank)
        )

    def singular_vectors(self, left: bool) -> tuple[PartitionedTable, list[str]]:
        """Return a table with the left singular vectors (the right ones if `left` is false), and their column names."""
        return self.get_axis_table(left), self.get_loading_columns(left)


@track_progress("svd", Stage("load", 1), Stage("svd", 1, ("svd",)))
@validate_options
def svd(
    graph: Any,
    rank: int,
    *,
    degree_normalize: bool = False,
    tau_row: float | None = None,
    tau_col: float | None = None,
    center: bool = False,
    tol: float = 1e-4,
    max_passes: int = DEFAULT_MAX_PASSES,
    start: SpectralResult | PathLike | None = None,
    random_state: int = 0,
) -> SVDResult:
    """Compute the leading singular values and vectors of a graph's matrix.

    Args:
        graph: A graph, or anything that `read_graph` reads.
        rank: The number of singular values.
        degree_normalize: Divide each entry by √((its row's degree + tau_row)(its column's degree + tau_col)).
        tau_row: The regulariser added to each row degree. By default the mean row degree.
        tau_col: The regulariser added to each column degree. By default the mean column degree.
        center: Subtract the row and column means, after any normalisation.
        tol: The maximum residual of each singular triplet, relative to its singular value. Exceeding it is an error.
        max_passes: The maximum number of solver passes over the edges.
        start: A previous result on a similar graph, or its directory, for a warm start. Nodes are matched by id.
        random_state: The random seed.
    """
    scaling = Scaling(degree_normalize, tau_row, tau_col)
    solver_options = SolverOptions(tol, max_passes, random_state)
    check_rank(rank, 1)
    graph = as_graph(graph, row_bytes=estimate_basis_bytes(rank, tol))
    check_rank(rank, 1, graph)
    timings = dict(graph.timings)
    with record_timing(timings, "svd"), create_solver_session("svd", graph, rank, tol) as session:
        triplets = solver_options.compute_triplets(
            graph, scaling, scaling.build_operator(graph, session), center, rank, start
        )
        is_symmetric = triplets.signs is not None
        stored_vectors = save([triplets.u] if is_symmetric else [triplets.u, triplets.v])
    tables = {"nodes": graph.rows.table((make_column_names("u", rank), stored_vectors[0]))}
    if not is_symmetric:
        tables["targets"] = graph.columns.table((make_column_names("v", rank), stored_vectors[1]))
    summary = {
        "graph": summarize_graph(graph),
        "options": serialize_options(rank=rank, **scaling.to_json(), center=center, **solver_options.to_json()),
        **summarize_triplets(triplets),
        "timings": timings,
    }
    return SVDResult(summary, tables)


def summarize_triplets(triplets: SingularTriplets) -> dict[str, Any]:
    """Return the entries of summary.json that describe `triplets`."""
    return {
        "singular_values": triplets.values.tolist(),
        "eigenvalue_signs": None if triplets.signs is None else triplets.signs.astype(int).tolist(),
        "residuals": triplets.residuals.tolist(),
        "passes": triplets.pass_count,
    }


def multiply_table_columns(rows: pa.Table, columns: list[str], matrix: Array, output_columns: list[str]) -> pa.Table:
    """Return the id columns of `rows`, followed by rows[`columns`] @ `matrix` as `output_columns`."""
    ids = rows.select(get_id_columns(rows))
    return append_matrix(ids, output_columns, (matrix.T @ to_matrix(rows.select(columns)).T).T)
