"""Vintage sparse PCA (Rohe and Zeng): a truncated SVD, rotated by varimax so that A ≈ Z B Yᵀ with sparse Z and Y."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .._typing import Array
from ..engine import StoredMatrix, Tall, save
from ..errors import DistfactorWarning, InputError
from ..graph.axis import GraphAxis
from ..graph.graph import Graph
from ..graph.read_graph import as_graph
from ..linalg.eigen.block_lanczos import choose_block_width
from ..linalg.operators import compute_row_means
from ..linalg.svd import DEFAULT_MAX_PASSES, SingularTriplets, estimate_basis_bytes
from ..options import validate_options
from ..results.result import serialize_options, summarize_graph
from ..runtime.progress import plan_stages, record_timing, track_progress
from ..runtime.stages import Stage
from ..storage.location import PathLike
from ..tables.partitioned_table import PartitionedTable
from .labels import build_factor_table, count_labels, fit_kmeans_labels, scale_degrees
from .normalization import Scaling, SolverOptions, check_rank
from .rank_selection import estimate_rank
from .resource_plan import create_solver_session
from .rotation import AxisFactors, add_centering_shift, compute_loadings, rotate_vectors, sort_factors
from .svd import SpectralResult, summarize_triplets
from .vsp_result import VSPResult

if TYPE_CHECKING:
    from ..graph.components import ConnectedComponents


@track_progress("vsp")
@validate_options
def vsp(
    graph: Any,
    rank: int | Literal["auto"],
    *,
    degree_normalize: bool = True,
    tau_row: float | None = None,
    tau_col: float | None = None,
    center: bool = False,
    recenter: bool = False,
    renormalize: bool = False,
    kaiser_normalize_u: bool = False,
    kaiser_normalize_v: bool = False,
    match_columns: bool = True,
    labels: Literal["argmax", "kmeans"] = "argmax",
    features: PathLike | Any | None = None,
    tol: float = 1e-4,
    max_passes: int = DEFAULT_MAX_PASSES,
    start: SpectralResult | PathLike | None = None,
    random_state: int = 0,
) -> VSPResult:
    """Compute the varimax factors of a graph: A ≈ Z B Yᵀ, with a row of Z for each source and of Y for each target.

    Args:
        graph: A graph, or anything that `read_graph` reads.
        rank: The number of factors, or auto to choose it by cross-validated eigenvalues.
        degree_normalize: Divide each entry by √((its row's degree + tau_row)(its column's degree + tau_col)).
        tau_row: The regulariser added to each row degree. By default the mean row degree.
        tau_col: The regulariser added to each column degree. By default the mean column degree.
        center: Subtract the row and column means, after any normalisation.
        recenter: Add the means back to the factors. Requires center.
        renormalize: Multiply the factors by √(degree + tau), which undoes degree_normalize.
        kaiser_normalize_u: Compute the rotation of Z from rows scaled to unit norm.
        kaiser_normalize_v: Compute the rotation of Y from rows scaled to unit norm.
        match_columns: Order the columns of Y to maximise the diagonal of B.
        labels: Label each node by its largest loading, or by k-means on the directions of the loadings.
        features: A bipartite graph from nodes to features, or any input of `read_graph`. Each factor is labelled
            with up to 3 features that have the highest `best_features` scores.
        tol: The maximum residual of each singular triplet, relative to its singular value. Exceeding it is an error.
        max_passes: The maximum number of solver passes over the edges.
        start: A previous result on a similar graph, or its directory, for a warm start. Nodes are matched by id.
        random_state: The random seed.
    """
    scaling = Scaling(degree_normalize, tau_row, tau_col)
    solver_options = SolverOptions(tol, max_passes, random_state)
    if recenter and not center:
        raise InputError("recenter undoes centring, so it requires center=True. Enable center, or omit recenter.")
    if renormalize and not degree_normalize:
        raise InputError(
            "renormalize undoes degree normalisation, so it requires degree_normalize=True. "
            "Enable degree_normalize, or omit renormalize."
        )
    min_rank = 2 if rank == "auto" else rank
    check_rank(min_rank, 2)
    plan_stages(
        Stage("load", 10),
        Stage("rank", 30 * (rank == "auto"), ("rank",)),
        Stage("components", 1),
        Stage("svd", 10, ("vsp",)),
        Stage("varimax", 2, ("varimax",)),
        Stage("kmeans", 10 * (labels == "kmeans")),
        Stage("label", 2 * (features is not None)),
    )
    graph = as_graph(graph, row_bytes=estimate_basis_bytes(min_rank, tol))
    check_rank(min_rank, 2, graph, margin=1)
    features = None if features is None else as_graph(features, default_kind="bipartite")
    result = compute_varimax_factors(
        graph,
        scaling,
        solver_options,
        rank,
        center=center,
        kaiser_normalize_u=kaiser_normalize_u,
        kaiser_normalize_v=kaiser_normalize_v,
        recenter=recenter,
        renormalize=renormalize,
        match_columns=match_columns,
        labels=labels,
        start=start,
    )
    return result if features is None else result.labelled(features)


def compute_varimax_factors(
    graph: Graph,
    scaling: Scaling,
    solver_options: SolverOptions,
    rank: int | Literal["auto"],
    center: bool,
    kaiser_normalize_u: bool,
    kaiser_normalize_v: bool,
    recenter: bool = False,
    renormalize: bool = False,
    match_columns: bool = True,
    labels: str = "argmax",
    start: SpectralResult | PathLike | None = None,
) -> VSPResult:
    """Return the varimax factors of `graph`, for validated `vsp` options and a `rank` from 1 to min(`graph.shape`)."""
    timings = dict(graph.timings)
    rank_choice = None
    if rank == "auto":
        with record_timing(timings, "rank"):
            rank_choice = estimate_rank(graph, scaling, solver_options.random_state)
        rank = rank_choice.get_vsp_rank()
    with record_timing(timings, "components"):
        components = None if center else graph.components  # centring couples all connected components
    tau_row, tau_col = scaling.resolve_taus(graph.facts.degree_sum, graph.shape)

    with create_solver_session("vsp", graph, rank, solver_options.tol) as session:
        with record_timing(timings, "svd"):
            matrix = scaling.build_operator(graph, session)
            triplets = solver_options.compute_triplets(graph, scaling, matrix, center, rank, start)
            if _may_miss_multiplicity(triplets, min(graph.shape), solver_options.tol):
                next_value = solver_options.compute_triplets(graph, scaling, matrix, center, rank + 1, None).values[-1]
                triplets = replace(triplets, next_value=float(next_value))
        _check_identifiability(triplets, solver_options.tol)

        with record_timing(timings, "varimax"):
            singular_values = triplets.values
            checkpoint_key = (
                graph.facts.fingerprint,
                scaling.to_json(),
                solver_options.to_json(),
                center,
                singular_values.tolist(),
            )
            row_factors, column_factors = _rotate_triplets(
                graph,
                scaling,
                triplets,
                components,
                kaiser_normalize_u,
                kaiser_normalize_v,
                solver_options.tol,
                checkpoint_key,
            )
            row_factors, column_factors, mixing_matrix = sort_factors(
                row_factors, column_factors, singular_values, match_columns
            )
            if center:
                row_factors = add_centering_shift(row_factors, compute_row_means(matrix.T), triplets.v, singular_values)
                column_factors = add_centering_shift(
                    column_factors, compute_row_means(matrix), triplets.u, singular_values
                )
            axes = [(graph.rows, row_factors, tau_row)]
            if not _has_shared_rotation(triplets, kaiser_normalize_u, kaiser_normalize_v):
                axes.append((graph.columns, column_factors, tau_col))
            stored_matrices, label_counts = _save_loadings(axes, recenter, renormalize)

    tables = _build_result_tables(graph, stored_matrices)
    row_summary = row_factors.to_json(tau_row)
    column_summary = column_factors.to_json(tau_col)
    if labels == "kmeans":
        with record_timing(timings, "kmeans"):
            if "targets" in tables:
                tables["targets"], _, centers = fit_kmeans_labels(tables["targets"], "y", rank)
                column_summary["centres"] = centers.tolist()
            tables["nodes"], label_counts, centers = fit_kmeans_labels(tables["nodes"], "z", rank)
            row_summary["centres"] = centers.tolist()
    options = serialize_options(
        rank=rank,
        **scaling.to_json(),
        center=center,
        recenter=recenter,
        renormalize=renormalize,
        kaiser_normalize_u=kaiser_normalize_u,
        kaiser_normalize_v=kaiser_normalize_v,
        match_columns=match_columns,
        labels=labels,
        **solver_options.to_json(),
    )
    summary = {
        "graph": summarize_graph(graph),
        "reading": graph.facts.read_options,
        "options": options,
        **summarize_triplets(triplets),
        "B": mixing_matrix.tolist(),
        "factor_sizes": label_counts[1:].tolist(),
        "unlabelled": int(label_counts[0]),
        "rows": row_summary,
        "columns": column_summary,
        "rank_choice": rank_choice and rank_choice.to_json(),
        "timings": timings,
    }
    return VSPResult(summary, tables)


def _may_miss_multiplicity(triplets: SingularTriplets, max_rank: int, tol: float) -> bool:
    """Return whether the last singular value may have more copies, so that `next_value` underestimates the next one.

    That is possible if the copies fill a Lanczos block, as they do for identical connected components.
    """
    rank = len(triplets.values)
    signed_values = triplets.values * (1 if triplets.signs is None else triplets.signs)  # ±λ are not copies
    copy_count = np.count_nonzero(np.abs(signed_values - signed_values[-1]) < 1e-6 * abs(signed_values[-1]))
    return bool(rank < max_rank and copy_count >= choose_block_width(rank) and not _is_last_value_tied(triplets, tol))


def _is_last_value_tied(triplets: SingularTriplets, tol: float) -> bool:
    """Return whether the last singular value equals the next one, within the accuracy that `tol` provides."""
    return bool(triplets.next_value >= triplets.values[-1] * (1 - max(2 * tol, 1e-8)))


def _check_identifiability(triplets: SingularTriplets, tol: float) -> None:
    """Raise `InputError` if any singular value is 0, and warn if the last one is tied with the next."""
    rank = len(triplets.values)
    matrix_rank = int(np.count_nonzero(triplets.values))
    if matrix_rank < rank:
        suggested_fix = f"Use rank={matrix_rank}." if matrix_rank >= 2 else "vsp needs a matrix of rank 2 or higher."
        raise InputError(f"The matrix has rank {matrix_rank}, which is below rank={rank}. {suggested_fix}")
    if _is_last_value_tied(triplets, tol):
        warnings.warn(
            f"Singular values {rank} and {rank + 1} are nearly equal ({triplets.values[-1]:.6g}), so the graph does "
            f"not determine the last factors at rank={rank}. Increase or decrease rank.",
            DistfactorWarning,
            stacklevel=6,  # the caller of `vsp`
        )


def _has_shared_rotation(triplets: SingularTriplets, kaiser_normalize_u: bool, kaiser_normalize_v: bool) -> bool:
    """Return whether Y equals Z up to column order, so that only Z needs to be computed and stored."""
    return triplets.signs is not None and kaiser_normalize_u == kaiser_normalize_v


def _rotate_triplets(
    graph: Graph,
    scaling: Scaling,
    triplets: SingularTriplets,
    components: ConnectedComponents | None,
    kaiser_normalize_u: bool,
    kaiser_normalize_v: bool,
    tol: float,
    checkpoint_key: Any,
) -> tuple[AxisFactors, AxisFactors]:
    """Return the unsorted row and column factors, from the varimax rotations of `triplets.u` and `triplets.v`."""
    session = triplets.u.session
    taus = scaling.resolve_taus(graph.facts.degree_sum, graph.shape)
    scaled_row_degrees, scaled_column_degrees = (
        graph_axis.load_degrees(session).map(scale_degrees, tau if scaling.degree_normalize else None)
        for graph_axis, tau in zip((graph.rows, graph.columns), taus, strict=True)
    )
    row_components = components.rows if components else None
    row_factors = rotate_vectors(
        triplets.u, scaled_row_degrees, row_components, kaiser_normalize_u, tol, (checkpoint_key, "u")
    )
    if _has_shared_rotation(triplets, kaiser_normalize_u, kaiser_normalize_v):
        assert triplets.signs is not None
        rotation = triplets.signs[:, None] * row_factors.rotation
        return row_factors, replace(row_factors, vectors=triplets.v, rotation=rotation)
    column_components = components.columns if components else None
    column_factors = rotate_vectors(
        triplets.v, scaled_column_degrees, column_components, kaiser_normalize_v, tol, (checkpoint_key, "v")
    )
    return row_factors, column_factors


def _save_loadings(
    axes: list[tuple[GraphAxis, AxisFactors, float]], recenter: bool, renormalize: bool
) -> tuple[list[StoredMatrix], Array]:
    """Save the loadings, labels and degrees of each `(graph_axis, factors, tau)` in `axes`, in one round trip.

    Returns those three matrices for each axis, concatenated, and the label counts of the first axis.
    """
    matrices: list[Tall] = []
    for graph_axis, factors, tau in axes:
        degrees = graph_axis.load_degrees(factors.vectors.session)
        matrices += [*compute_loadings(factors, degrees, recenter, tau if renormalize else None), degrees]
    stored_matrices = save(matrices)
    loadings, labels = matrices[:2]
    return stored_matrices, labels.reduce(count_labels, loadings.width)


def _build_result_tables(graph: Graph, stored_matrices: list[StoredMatrix]) -> dict[str, PartitionedTable]:
    """Return the result's tables by name, from the `stored_matrices` of `_save_loadings`."""
    loadings, labels, degrees, *column_matrices = stored_matrices
    tables = {
        "nodes": build_factor_table(graph.rows, "z", loadings, labels),
        "node_degrees": graph.rows.table((["degree"], degrees)),
    }
    if column_matrices:
        loadings, labels, degrees = column_matrices
        tables["targets"] = build_factor_table(graph.columns, "y", loadings, labels)
        tables["target_degrees"] = graph.columns.table((["degree"], degrees))
    return tables
