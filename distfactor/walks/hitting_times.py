"""`hitting_times`: the number of steps that a random walk from each node takes to reach the seeds."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..engine import Tall
from ..errors import DistfactorWarning, InputError
from ..graph.read_graph import as_graph
from ..graph.subgraphs import symmetrize_graph
from ..options import check_fraction, check_integer, check_positive, validate_options
from ..results.result import serialize_options, summarize_graph
from ..runtime.progress import iter_stage_parts, record_timing, track_progress
from ..runtime.stages import Stage
from ..storage.location import PathLike
from . import hitting_solvers
from .node_lookup import NodeLookup
from .query_results import QueryResultBuilder, WalkResult
from .random_walk import DEFAULT_MAX_PASSES, RandomWalk, open_random_walk, pad_to_supported_width
from .seeds import Query, read_seeds, resolve_queries

_DISCOUNTED_RELATIVE_TOL = 1e-10  # the default absolute error, as a fraction of the maximum absolute payoff
_MAX_MOMENT_ORDER = 8


class HittingTimesResult(WalkResult):
    """The result of `hitting_times`: one value per node and query.

    `nodes` has the column `hitting_time`, with `variance` and `moment2`, … if requested; or else `discounted`.
    """

    method = "hitting-times"

    @property
    def infinite(self) -> int:
        """The number of infinite times, over all queries."""
        return int(self.summary["infinite"])

    def describe(self) -> str:
        """Return a text summary: the variant, the pass count, the error bound and the notes."""
        queries = self.summary["queries"]
        options = self.summary["options"]
        variant = "discounted" if options["discount"] else "truncated" if options["truncate"] else "mean"
        subject = f"{len(queries):,} queries" if len(queries) > 1 else f"{queries[0]['seeds']:,} seed(s)"
        if variant == "mean":
            subject += f", maximum {max(query['largest'] for query in queries):,.2f}"
        headline = f"{variant} hitting times for {subject}: {self.passes} passes, error at most {self.error_bound:.1e}"
        return "\n".join([headline, *self.summary["notes"]])


@track_progress("hitting-times", Stage("load", 1), Stage("hitting-times", 1, ("hitting-times",)))
@validate_options
def hitting_times(
    graph: Any,
    seeds: Sequence[Any] | None = None,
    *,
    seeds_file: PathLike | None = None,
    target_seeds: Sequence[Any] | None = None,
    queries: PathLike | Any | None = None,
    top: int | None = None,
    moments: int = 1,
    discount: float | None = None,
    truncate: int | None = None,
    symmetrize: bool = False,
    prune: bool = False,
    tol: float | None = None,
    max_passes: int = DEFAULT_MAX_PASSES,
) -> HittingTimesResult:
    """Compute the mean number of steps that a random walk from each node takes to reach a seed, with an error bound.

    Args:
        graph: A graph, or any input of `read_graph`.
        seeds: The ids of the seeds. In Python, a mapping assigns each seed its payoff for `discount`.
        seeds_file: A table with one seed per row, and optionally the columns side and payoff.
        target_seeds: Seeds among the targets of a bipartite graph.
        queries: Many seed sets, which share each pass: a table with columns query and seed, or in Python a mapping.
        top: The number of nearest nodes to keep for each query, seeds included.
        moments: With 2 or more, also compute the variance and the moments up to this order.
        discount: Compute instead the mean of discount ** time, for a discount between 0 and 1. It is always finite.
        truncate: Compute instead the mean of min(time, truncate), with truncate in steps.
        symmetrize: Let the walk follow a directed graph's edges in both directions.
        prune: Let the walk on a directed graph avoid the nodes that have no path to a seed.
        tol: The maximum absolute error. By default 0.01 steps or what float64 allows; 1e-10 if discounted.
        max_passes: The maximum number of passes over the edges in one solve.
    """
    options = _HittingOptions(moments, discount, truncate, prune, tol)
    if top is not None:
        check_integer("top", top)
    check_integer("max_passes", max_passes)
    seed_list = read_seeds(seeds, target_seeds, seeds_file, queries)
    if discount is None and any(seed.payoff != 1 for seed in seed_list):
        raise InputError(
            "Payoffs apply only to discounted hitting, but discount=None. Pass --discount, or remove the payoffs."
        )
    graph = as_graph(graph)
    nodes = NodeLookup.from_graph(graph)
    timings = dict(graph.timings)
    query_list = resolve_queries(seed_list, nodes)
    builder = QueryResultBuilder(nodes, top)
    query_summaries = []
    with record_timing(timings, "hitting-times"):
        walk_graph = symmetrize_graph(graph) if symmetrize and graph.kind == "directed" else graph
        with open_random_walk(walk_graph, "hitting-times", len(query_list), max_passes) as walk:
            for start in iter_stage_parts(range(0, len(query_list), walk.panel_width)):
                query_summaries += _solve_batch(walk, query_list[start : start + walk.panel_width], options, builder)
    notes = [
        *_report_infinite_times(query_summaries, walk_graph.kind, prune),
        *_report_exceeded_tolerance(query_summaries, options),
    ]
    summary = {
        "graph": summarize_graph(graph),
        "options": serialize_options(top=top, **options.to_json(), symmetrize=symmetrize, max_passes=max_passes),
        "error_bound": max(query["error_bound"] for query in query_summaries),
        "infinite": sum(query["infinite"] for query in query_summaries),
        "passes": walk.session.passes,
        "notes": notes,
        "queries": query_summaries,
        "timings": timings,
    }
    return HittingTimesResult(summary, builder.build_tables())


@dataclass(frozen=True)
class _HittingOptions:
    """The validated options that select the variant of the hitting time, and its accuracy."""

    moments: int
    discount: float | None
    truncate: int | None
    prune: bool
    tol: float | None

    def __post_init__(self) -> None:
        variants = []
        if self.discount is not None:
            check_fraction("discount", self.discount)
            variants.append(f"discount={self.discount}")
        if self.truncate is not None:
            check_integer("truncate", self.truncate)
            variants.append(f"truncate={self.truncate}")
        check_integer("moments", self.moments, maximum=_MAX_MOMENT_ORDER)
        if self.moments > 1 or self.prune:
            variants.append(f"moments={self.moments}" if self.moments > 1 else "prune=True")
        if self.tol is not None:
            check_positive("tol", self.tol, allow_zero=False)
        if len(variants) > 1:
            raise InputError(
                f"{variants[0]} cannot be combined with {variants[1]}. "
                "Pass only one of: discount, truncate, or moments and prune."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the options under their keys in `summary.json`."""
        return {
            "moments": self.moments,
            "discount": self.discount,
            "truncate": self.truncate,
            "prune": self.prune,
            "tol": self.tol,
        }


def _solve_batch(
    walk: RandomWalk, queries: list[Query], options: _HittingOptions, builder: QueryResultBuilder
) -> list[dict[str, Any]]:
    """Solve `queries`, which fit one pass, add their values to `builder`, and return the summary of each."""
    seed_sets = pad_to_supported_width([query.rows for query in queries])
    statistics = {"infinite": np.zeros(len(queries), int)}
    if options.discount is not None:
        payoffs = pad_to_supported_width([query.payoffs for query in queries])
        tol = options.tol or _DISCOUNTED_RELATIVE_TOL * np.array([np.abs(values).max() for values in payoffs])
        discounts = np.full(len(seed_sets), float(options.discount))
        solution = hitting_solvers.solve_discounted_payoffs(walk, seed_sets, payoffs, discounts, tol)
        has_negative_payoff = any((values < 0).any() for values in payoffs)
        columns = {"discounted": solution.values if has_negative_payoff else solution.values.map(np.maximum, 0.0)}
    elif options.truncate is not None:
        solution = hitting_solvers.compute_truncated_times(walk, seed_sets, options.truncate)
        columns = {"hitting_time": solution.values}
    else:
        mean_times = hitting_solvers.solve_mean_times(walk, seed_sets, tol=options.tol, prune=options.prune)
        solution = mean_times
        checkpoint_key = walk.compute_checkpoint_key(seed_sets, options.prune)
        moments = hitting_solvers.solve_moments(walk, mean_times, options.moments, checkpoint_key)
        higher_moments = (
            {"variance": hitting_solvers.compute_variance(mean_times, moments[1])} if options.moments > 1 else {}
        )
        higher_moments |= {f"moment{order}": moment for order, moment in enumerate(moments[1:], 2)}
        columns = {
            name: moment.values.map(hitting_solvers.fill_infinite_times, mean_times.finite_mask)
            for name, moment in {"hitting_time": mean_times, **higher_moments}.items()
        }
        statistics = {
            "infinite": mean_times.infinite_counts,
            "unreachable": mean_times.unreachable_counts,
            "largest": mean_times.max_times,
            "residual": mean_times.residuals,
            **{f"{name}_error_bound": moment.error_bounds for name, moment in higher_moments.items()},
        }
    sort_keys: Tall = columns["hitting_time"] if options.discount is None else columns["discounted"].map(np.negative)
    builder.add_queries([query.name for query in queries], columns, sort_keys, [None] * len(queries))
    statistics = {"error_bound": solution.error_bounds, **statistics}
    return [
        {"query": query.name, "seeds": len(query.rows)}
        | {name: values[index].item() for name, values in statistics.items()}
        for index, query in enumerate(queries)
    ]


def _report_infinite_times(query_summaries: list[dict[str, Any]], graph_kind: str, prune: bool) -> list[str]:
    """Return a note on why times are infinite, if any are. Also warn if some of those nodes have a path to a seed."""
    if not (infinite_count := sum(query["infinite"] for query in query_summaries)):
        return []
    if graph_kind != "directed":
        return [f"{infinite_count:,} time(s) are infinite: those nodes lie in components without a seed."]
    unreachable_count = sum(query["unreachable"] for query in query_summaries)
    if prune or infinite_count == unreachable_count:
        return [f"{infinite_count:,} time(s) are infinite: those nodes have no path to a seed."]
    note = (
        f"{infinite_count:,} times are infinite: {unreachable_count:,} node(s) have no path to a seed, and a walk from "
        f"{infinite_count - unreachable_count:,} more can enter one of those. For finite times, follow edges in both "
        "directions (--symmetrize), pass --discount or --truncate, or remove the nodes without a path (--prune)."
    )
    warnings.warn(note, DistfactorWarning, stacklevel=5)
    return [note]


def _report_exceeded_tolerance(query_summaries: list[dict[str, Any]], options: _HittingOptions) -> list[str]:
    """Warn and return a note if the error bound of a query exceeds `options.tol` or its default."""
    max_error_bound = max(query["error_bound"] for query in query_summaries)
    tol = options.tol or (np.inf if options.discount else hitting_solvers.DEFAULT_TOL)
    if max_error_bound <= tol:
        return []
    note = f"float64 cannot certify an error of {tol:g} for these values. The certified bound is {max_error_bound:.1e}."
    warnings.warn(note, DistfactorWarning, stacklevel=5)
    return [note]
