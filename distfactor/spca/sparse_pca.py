"""`sparse_pca`: components with a fixed number of non-zero loadings."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from ..errors import DistfactorWarning, InputError
from ..options import check_integer, check_positive, validate_options
from ..results.result import serialize_options
from ..runtime.progress import track_progress
from .cardinality.bounds import Certificate
from .cardinality.branch_and_bound import PRUNING_TOLERANCE
from .cardinality.deflation import SIZE_LIMITS, BoundName, DeflationName, SearchOptions
from .cardinality.working_set import compute_principal_components, compute_variance_path, find_sparse_components
from .covariance.base import CovarianceSpectrum
from .data.dataset import open_dataset
from .result import SparsePCAResult
from .result_tables import build_result_tables


@track_progress("sparse-pca")
@validate_options
def sparse_pca(
    data: Any,
    rank: int | None = None,
    *,
    nonzeros: int | Sequence[int],
    covariance: bool | None = None,
    center: bool = True,
    scale: bool = False,
    method: Literal["search", "fast", "exact"] = "search",
    deflation: DeflationName = "schur",
    refine: bool = True,
    bounds: Sequence[BoundName] = (),
    time_limit: float = 60.0,
    random_state: int = 0,
) -> SparsePCAResult:
    """Compute principal components that each use a fixed number of features.

    Args:
        data: A matrix or table with a row for each observation, a graph, or anything else that `read_table` reads.
        rank: The number of components. By default, one for each entry of nonzeros.
        nonzeros: The maximum number of features in each component: one number for all, or one for each.
        covariance: Whether the input is a covariance or correlation matrix. Required for a symmetric input.
        center: Subtract each column's mean. Sparse data stays sparse.
        scale: Scale each column to variance 1.
        method: `search` finds components sequentially, by truncated power steps and swaps. `fast` only refines a
            truncated varimax rotation of the principal axes. `exact` proves each step of the search optimal.
        deflation: How a component is removed from the covariance before the search for the next.
        refine: After the search, increase the total variance of all components jointly.
        bounds: Upper bounds to compute besides the default ones: row, mdp, soc_l1, sdp_l1, soc_strong, sdp_strong.
        time_limit: The time limit of the exact method for each component, in seconds.
        random_state: The random seed.
    """
    nonzero_counts = _resolve_nonzero_counts(rank, nonzeros)
    rank = len(nonzero_counts)
    check_positive("time_limit", time_limit, allow_zero=False)
    bounds = [bounds] if isinstance(bounds, str) else list(bounds)  # type: ignore[list-item]
    if unknown_bounds := [name for name in bounds if name not in get_args(BoundName)]:
        raise InputError(f"bounds must contain only {', '.join(get_args(BoundName))}, not {unknown_bounds[0]!r}.")
    if method == "fast" and (bounds or not refine):
        raise InputError(
            f"method='fast' requires empty bounds and refine=True, not bounds={bounds} and refine={refine}. "
            "Pass method='search'."
        )
    dense_methods: tuple[str, ...] = (*bounds, "branch_and_bound") if method == "exact" else tuple(bounds)
    search_options = None if method == "fast" else SearchOptions(deflation, dense_methods, time_limit)

    column_limits = {name: SIZE_LIMITS[name] for name in dense_methods}
    with open_dataset(
        data, covariance, center, scale, random_state, column_limits, rank, max(nonzero_counts)
    ) as dataset:
        size = dataset.covariance.size
        if min(nonzero_counts) == size and not dense_methods:
            loadings, spectrum = compute_principal_components(dataset.covariance, rank)
            certificates = _certify_eigenvalues(spectrum) if search_options else ()
            summary, tables = build_result_tables(dataset, np.arange(size), loadings, None)
        else:
            counts = np.array(nonzero_counts, np.int64)
            components = find_sparse_components(dataset.covariance, counts, search_options, refine)
            certificates = components.certificates
            summary, tables = build_result_tables(dataset, components.columns, components.loadings, components.block)

    if method == "exact" and (gap := max(certificate.gap for certificate in certificates)) > 10 * PRUNING_TOLERANCE:
        message = f"Optimality was not proved within time_limit={time_limit:g} s; the optimality gap is {gap:.2%}."
        warnings.warn(message, DistfactorWarning, stacklevel=4)
    summary["options"] = serialize_options(
        rank=rank,
        nonzeros=nonzero_counts,
        covariance=bool(covariance),
        center=center,
        scale=scale,
        method=method,
        deflation=deflation,
        refine=refine,
        bounds=bounds,
        time_limit=time_limit,
        random_state=random_state,
    )
    summary["certificates"] = [certificate.to_json() for certificate in certificates]
    return SparsePCAResult(summary, tables)


@validate_options
def sparse_pca_path(
    data: Any,
    *,
    max_nonzeros: int,
    covariance: bool | None = None,
    center: bool = True,
    scale: bool = False,
    random_state: int = 0,
) -> Any:
    """Compute the first component's variance for each number of non-zeros, as a guide for choosing `nonzeros`.

    Returns a DataFrame of `nonzeros`, `explained_variance`, `explained_variance_ratio` and `features`.

    Args:
        data: As for `sparse_pca`.
        max_nonzeros: The largest number of non-zeros on the path.
        covariance: Whether the input is a covariance or correlation matrix.
        center: Subtract each column's mean.
        scale: Scale each column to variance 1.
        random_state: The random seed.
    """
    import pandas as pd

    with open_dataset(data, covariance, center, scale, random_state, {}, 1, max_nonzeros) as dataset:
        path = compute_variance_path(dataset.covariance, max_nonzeros)
        total_variance = dataset.covariance.trace
        columns = np.unique(np.concatenate([support for _, support in path]))
        names = dict(zip(columns.tolist(), dataset.get_column_names(columns), strict=True))
    rows = [
        (len(support), variance, variance / total_variance, [names[column] for column in support.tolist()])
        for variance, support in path
    ]
    return pd.DataFrame(rows, columns=["nonzeros", "explained_variance", "explained_variance_ratio", "features"])


def _resolve_nonzero_counts(rank: int | None, nonzeros: Any) -> list[int]:
    """Validate `rank` and `nonzeros`, and return the number of non-zeros of each component."""
    if rank is not None:
        check_integer("rank", rank)
    counts = list(nonzeros) if np.ndim(nonzeros) else [nonzeros] * (rank or 1)
    if not counts or rank not in (None, len(counts)):
        raise InputError(
            f"nonzeros has {len(counts)} entries for rank={rank}. Pass one number, or one for each component."
        )
    for count in counts:
        check_integer("nonzeros", count)
    return [int(count) for count in counts]


def _certify_eigenvalues(spectrum: CovarianceSpectrum) -> tuple[Certificate, ...]:
    """Return the certificates of ordinary PCA, which bound each variance by its eigenvalue plus the residual."""
    estimated = ("eigenvalue",) if spectrum.residual > 0 else ()
    values = spectrum.values.tolist()
    return tuple(Certificate(value, {"eigenvalue": value + spectrum.residual}, estimated) for value in values)
