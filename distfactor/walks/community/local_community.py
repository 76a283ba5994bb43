"""`local_community`: the community that contains a set of seed nodes."""

from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa

from ...errors import InputError
from ...graph.graph import Graph
from ...graph.read_graph import as_graph
from ...graph.subgraphs import symmetrize_graph
from ...options import check_fraction, check_integer, check_positive, validate_options
from ...results.result import serialize_options, summarize_graph
from ...runtime.progress import log, record_timing, track_progress
from ...runtime.stages import Stage
from ...storage.location import PathLike
from ...tables.partitioned_table import PartitionedTable
from ..node_lookup import NodeLookup
from ..query_results import QueryResultBuilder
from ..random_walk import DEFAULT_MAX_PASSES, open_random_walk
from ..seeds import Query, read_seeds, resolve_queries
from .push.batches import PushResults, concatenate_tables, run_push_queries
from .push.solver import PushSolver, find_push_obstacle, should_prefer_push
from .result import COMPLETE_TABLE_PREFIX, LocalCommunityResult, add_membership_columns
from .scores import Score, ScoreOptions
from .search import CommunitySearch
from .seed_folds import MAX_FOLDS
from .size_rules import MIN_HELD_OUT_COUNT, Rule

Solver = Literal["auto", "push", "exact"]

_MIN_DISTANT_RANK = 1000  # the median held-out rank above which a note may say that the seeds are far apart
_MAX_COMMUNITY_CONDUCTANCE = 0.9  # above this, a note says that the members are no community


@track_progress("local", Stage("load", 1), Stage("local", 1, ("local",)))
@validate_options
def local_community(
    graph: Any,
    seeds: Sequence[Any] | None = None,
    *,
    seeds_file: PathLike | None = None,
    target_seeds: Sequence[Any] | None = None,
    queries: PathLike | Any | None = None,
    top: int | None = None,
    score: Score = "affinity",
    size: int | None = None,
    rule: Rule | None = None,
    solver: Solver = "auto",
    discount: float | None = None,
    degree_exponent: float | None = None,
    symmetrize: bool = True,
    prune: bool = False,
    tol: float | None = None,
    max_passes: int = DEFAULT_MAX_PASSES,
) -> LocalCommunityResult:
    """Rank nodes by their random-walk proximity to the seeds, and cut the ranking at the community's boundary.

    Args:
        graph: A graph, or any input of `read_graph`.
        seeds: The ids or names of known members. With three or more, the run estimates the community's size from them.
        seeds_file: A table with one seed per row, and optionally a column side.
        target_seeds: Seeds among the targets of a bipartite graph.
        queries: Many seed sets: a table with columns query and seed, or in Python a mapping.
        top: The number of top-ranked nodes to keep for each query, seeds included.
        score: The score to rank by. hitting-time ranks in ascending order, the others in descending. pagerank is
            divided by the degree, regularized-pagerank by the degree plus the mean degree, and plain-pagerank
            is not divided.
        size: The number of members, seeds included. It overrides every rule.
        rule: The rule that chooses the size. By default modularity, or window for three or more seeds and the exact
            solver.
        solver: push reads only the seeds' surroundings, through an index that is built once and kept with the store.
            exact scores every node. auto uses push, except for small graphs, large communities, and options that need
            the exact solver.
        discount: The probability that the walk continues at each step. By default 0.9 for affinity, 0.98 for
            plain-affinity and 0.85 for PageRank.
        degree_exponent: The exponent of a node's degree in its affinity, from 0 to 1. By default it is chosen by
            cross-validation on the seeds.
        symmetrize: Follow a directed graph's edges in both directions.
        prune: For hitting-time along directed edges: let the walk avoid the nodes that have no path to a seed.
        tol: For hitting-time, the maximum absolute error, by default 0.01 steps. For other scores, the solver's error
            relative to the mean of its solution, by default 1e-6.
        max_passes: The maximum number of passes over the edges in one solve.
    """
    for name, count in {"top": top, "size": size, "max_passes": max_passes}.items():
        if count is not None:
            check_integer(name, count)
    score_options = ScoreOptions(score, discount, degree_exponent, prune, tol)
    _check_score_options(score_options, symmetrize)
    seed_list = read_seeds(seeds, target_seeds, seeds_file, queries)
    if non_default_payoffs := [seed.payoff for seed in seed_list if seed.payoff != 1]:
        raise InputError(
            f"A seed has payoff={non_default_payoffs[0]:g}, but local_community accepts no payoffs. "
            "Remove them, or call hitting_times with discount."
        )
    graph = as_graph(graph)
    if graph.kind == "directed" and not symmetrize and score.endswith("pagerank"):
        raise InputError(
            f"score={score!r} follows a directed graph's edges in both directions. "
            "Remove --no-symmetrize, or change --score."
        )
    obstacle = find_push_obstacle(graph, score_options, symmetrize, rule)
    if solver == "push" and obstacle:
        raise InputError(f"solver='push' does not support {obstacle}. Pass --solver exact, or remove --solver.")
    uses_push = solver == "push" or (solver == "auto" and not obstacle and should_prefer_push(graph))
    nodes = NodeLookup.from_graph(graph)
    timings = dict(graph.timings)
    query_list = resolve_queries(seed_list, nodes, should_scan=not uses_push)
    max_seed_count = max(len(query.rows) for query in query_list)
    if size is not None and size < max_seed_count:
        raise InputError(f"size includes the seeds, so it must be at least {max_seed_count}, not {size}.")
    search = CommunitySearch(nodes, score_options, size, rule, top)
    push_results = PushResults([], [], {}, query_list)
    with record_timing(timings, "local"):
        if uses_push:
            push_solver = PushSolver.open(graph, score_options, size, rule, top, can_defer=solver == "auto")
            push_results = run_push_queries(push_solver, graph, query_list)
        if (exact_queries := push_results.deferred_queries) and uses_push:
            log.info("No community is near the seeds of %d query(s), so the whole graph is solved.", len(exact_queries))
        pass_count = _run_exact_queries(search, graph, exact_queries, symmetrize, max_passes) if exact_queries else 0
    query_indices = {query.name: index for index, query in enumerate(query_list)}
    records = sorted(push_results.records + search.records, key=lambda record: query_indices[record.summary["query"]])
    query_summaries = [record.summary for record in records]
    error_bounds = [query["error_bound"] for query in query_summaries]
    summary = {
        "graph": summarize_graph(graph),
        "options": serialize_options(
            top=top,
            **score_options.to_json(),
            size=size,
            rule=rule,
            solver=solver,
            symmetrize=symmetrize,
            max_passes=max_passes,
        ),
        "error_bound": None if None in error_bounds else max(error_bounds),
        "passes": pass_count,
        "notes": _build_notes(query_summaries, size, rule, top, graph.kind == "directed" and not symmetrize),
        "queries": query_summaries,
        "timings": timings,
    }
    sweep = PartitionedTable.from_arrow(pa.concat_tables(record.sweep for record in records).combine_chunks())
    return LocalCommunityResult(summary, {**_build_node_tables(push_results, search, query_indices), "sweep": sweep})


def _run_exact_queries(
    search: CommunitySearch, graph: Graph, queries: list[Query], symmetrize: bool, max_passes: int
) -> int:
    """Run `search` for `queries` on all of `graph`, and return the number of passes."""
    walk_graph = symmetrize_graph(graph) if symmetrize and graph.kind == "directed" else graph
    min_width = max(map(search.count_columns, queries))
    with open_random_walk(walk_graph, "local", MAX_FOLDS * len(queries), max_passes, min_width) as walk:
        search.run_queries(walk, queries)
    return walk.session.passes


def _build_node_tables(
    push_results: PushResults, search: CommunitySearch, query_indices: dict[Any, int]
) -> dict[str, PartitionedTable]:
    """Return the node tables of both solvers' queries, by name. `query_indices` has the input order of the queries."""
    if not push_results.records:
        return search.result_builder.build_tables()
    tables = dict(push_results.tables)
    if search.records:
        exact_tables = search.result_builder.build_tables()
        tables = {name: concatenate_tables([table, exact_tables[name]]) for name, table in tables.items()}
    if search.top is None:
        query_values = [*push_results.query_values, *search.result_builder.stored_queries]
        query_values.sort(key=lambda query: query_indices[query.name])
        complete_tables = QueryResultBuilder(search.nodes, None, add_membership_columns, query_values).build_tables()
        tables |= {COMPLETE_TABLE_PREFIX + name: table for name, table in complete_tables.items()}
    return tables


def _check_score_options(options: ScoreOptions, symmetrize: bool) -> None:
    """Raise `InputError` if one of `options` is out of range, or does not apply to the score."""
    if options.tol is not None:
        check_positive("tol", options.tol, allow_zero=False)
    if options.discount is not None:
        check_fraction("discount", options.discount)
        if options.score == "hitting-time":
            raise InputError(
                f"score='hitting-time' takes no discount, but discount={options.discount}. "
                "Remove --discount, or pass --score affinity."
            )
    if options.degree_exponent is not None:
        if not options.score.endswith("affinity"):
            raise InputError(
                f"Only affinity takes a degree_exponent, but score={options.score!r}. "
                "Remove --degree-exponent, or pass --score affinity."
            )
        if options.degree_exponent != 0:
            check_fraction("degree_exponent", options.degree_exponent, allow_one=True)
    if options.prune and (symmetrize or options.score != "hitting-time"):
        raise InputError(
            f"prune requires --score hitting-time and --no-symmetrize, but score={options.score!r} and "
            f"symmetrize={symmetrize}. Pass both, or remove --prune."
        )


def _build_notes(
    query_summaries: list[dict[str, Any]], size: int | None, rule: Rule | None, top: int | None, is_directed: bool
) -> list[str]:
    """Return a note for each caveat that applies to at least one query."""
    symmetrize_hint = " Following edges in both directions (--symmetrize) may reach more nodes." if is_directed else ""
    caveats = [
        (
            lambda query: (
                query["rule"] not in ("size", rule)
                and query["held_out_seeds"] < MIN_HELD_OUT_COUNT
                and query["reached"] > query["seeds"]
            ),
            "Too few seeds have a finite held-out rank to estimate the community's scale, so its size is approximate. "
            "Pass three or more connected seeds, or --size.",
        ),
        (
            lambda query: (
                size is None and query["reached"] > query["seeds"] and query["conductance"] > _MAX_COMMUNITY_CONDUCTANCE
            ),
            "Nearly all edges of the members leave them, so they are not a community. Pass other seeds, or --size.",
        ),
        (
            lambda query: (
                query["rule"] == "modularity"
                and query["solver"] == "push"
                and (query["hidden_rank"] or 0) > max(2 * query["size"], _MIN_DISTANT_RANK)
            ),
            "The seeds are far apart, so the members may be part of a much larger community. "
            "Pass --solver exact to search the whole graph.",
        ),
        (
            lambda query: query["truncated"],
            "The push solver reached its limit before it found the community's boundary, so members may be missing. "
            "Increase --memory-limit, or pass --solver exact.",
        ),
        (
            lambda query: query["reached"] == query["seeds"] and not query["truncated"],
            f"No other node has a finite score, so the seeds are the only members.{symmetrize_hint}",
        ),
        (
            lambda query: size is not None and query["seeds"] < query["reached"] < size and not query["truncated"],
            f"Fewer nodes than --size {size} have a finite score, and only those nodes are members.{symmetrize_hint}",
        ),
        (
            lambda query: top is not None and query["size"] > top,
            f"The community size exceeds top={top}, so the table lists only the top-ranked members.",
        ),
    ]
    notes = []
    for is_affected, note in caveats:
        if affected_count := sum(map(is_affected, query_summaries)):
            notes.append(note if len(query_summaries) == 1 else f"In {affected_count:,} of the queries: {note}")
    return notes
