"""Cells for hitting times and local communities."""

import numpy as np

import distfactor
from distfactor.graph.lookup.id_index import open_id_index
from tests.benchmarks import local_queries
from tests.benchmarks.cells.comparison import Comparison, measure_on_interface
from tests.benchmarks.harness import copy_without_cache, measure_fastest_call
from tests.benchmarks.inputs import load_input_graph, load_peer_matrix
from tests.benchmarks.reference import walk_solvers
from tests.benchmarks.reference.threaded_product import use_configuration
from tests.benchmarks.reference.tuning import tune_peer

QUERY_COUNT = 50
MAX_TIMED_ITERATIONS = 300  # the time of a longer CG solve is extrapolated
F1_TOLERANCE = 0.02  # a peer whose mean F1 is lower by more than this does not reach the same accuracy


def _sample_seed_sets(input_name, set_count):
    """Return the peer's float64 matrix, and the rows and the ids of `set_count` disjoint sets of five seeds."""
    matrix, ids = load_peer_matrix(input_name)
    seed_sets = np.random.default_rng(0).choice(len(ids), (set_count, 5), replace=False)
    return matrix.astype(np.float64), seed_sets, ids[seed_sets].tolist()


def compare_hitting_times(input_name, interface, set_count=1):
    """Time `hitting_times` for `set_count` seed sets against SciPy's connected components and CG."""
    graph = load_input_graph(input_name)
    matrix, seed_sets, seed_ids = _sample_seed_sets(input_name, set_count)
    queries = dict(enumerate(seed_ids))
    run = measure_on_interface(lambda: distfactor.hitting_times(copy_without_cache(graph), queries=queries), interface)
    setup_run = measure_fastest_call(lambda: walk_solvers.compute_degrees_and_components(matrix))

    def build_system(to_operator, rows):
        return walk_solvers.build_hitting_time_system(to_operator(matrix), *setup_run.value, rows)

    with use_configuration("threaded product") as to_operator:
        iteration_count = walk_solvers.count_cg_iterations(build_system(to_operator, seed_sets[0]))

    timed_count = min(iteration_count, MAX_TIMED_ITERATIONS)

    def solve_systems(to_operator):
        return [walk_solvers.run_cg(build_system(to_operator, rows), timed_count) for rows in seed_sets]

    trial = tune_peer("SciPy CG", solve_systems, matrix.nnz)
    trial.measurement.seconds *= iteration_count / timed_count
    trial = trial._replace(is_timed_out=iteration_count == walk_solvers.MAX_ITERATIONS)
    accuracy = f"error ≤ {max(run.value.error_bound, walk_solvers.HITTING_TIME_TOL):.1g} steps"
    return [Comparison.from_trial(graph.edges, run.seconds, trial, accuracy, setup_run.seconds)]


def compare_exact_community(input_name, interface, score):
    """Time the exact solver of `local_community` under `score` against PageRank by SciPy's CG and a sweep cut."""
    graph = load_input_graph(input_name)
    matrix, (seed_rows,), (seeds,) = _sample_seed_sets(input_name, 1)
    is_pagerank = score == "pagerank"
    options = {"seeds": seeds, "score": score, "rule": "sweep" if is_pagerank else None, "solver": "exact"}
    run = measure_on_interface(lambda: distfactor.local_community(copy_without_cache(graph), **options), interface)
    seed_sets = [seed_rows] if is_pagerank else seed_rows[:, None]
    discount = 0.85 if is_pagerank else 0.9

    def build_systems(to_operator):
        """Return the personalised PageRank system of each of `seed_sets`."""
        operator = to_operator(matrix)
        degrees = walk_solvers.compute_degrees(operator)
        return [walk_solvers.build_pagerank_system(operator, degrees, rows, discount) for rows in seed_sets]

    with use_configuration("threaded product") as to_operator:
        iteration_counts = [
            walk_solvers.count_cg_iterations(system, walk_solvers.compute_residual_norm, 1e-6 / matrix.nnz)
            for system in build_systems(to_operator)
        ]

    def find_peer_community(to_operator):
        """Return the row indices of the sweep cut of the summed PageRank scores."""
        scores = sum(map(walk_solvers.run_cg, build_systems(to_operator), iteration_counts, strict=True))
        return walk_solvers.find_sweep_cut(matrix, scores)

    trial = tune_peer(f"SciPy CG{'' if is_pagerank else ' for each seed'} and sweep", find_peer_community, matrix.nnz)
    accuracy = "distfactor also cross-validates"
    if is_pagerank:
        accuracy = f"{len(run.value.members):,} and {len(trial.measurement.value):,} members"
    return [Comparison.from_trial(graph.edges, run.seconds, trial, accuracy)]


def compare_push_queries(input_name, interface, query_count=QUERY_COUNT):
    """Compare the mean time and F1 of `query_count` five-seed queries with those of each local method."""
    graph = load_input_graph(input_name)
    communities = local_queries.sample_communities(input_name.lower(), query_count)
    row_communities = [open_id_index(graph.rows).resolve_rows(community) for community in communities]
    f1, milliseconds = local_queries.measure_queries(
        lambda seeds: distfactor.local_community(graph, seeds, solver="push").members, communities, 5
    ).mean(axis=0)
    comparisons = []
    for peer, find_members in local_queries.build_peers(graph).items():
        peer_f1, peer_milliseconds = local_queries.measure_queries(find_members, row_communities, 5).mean(axis=0)
        comparison = Comparison(graph.edges, milliseconds / 1000, peer_milliseconds / 1000, peer)
        is_equivalent = bool(peer_f1 >= f1 - F1_TOLERANCE)
        comparisons.append(comparison._replace(accuracy=f"F1 {f1:.2f} and {peer_f1:.2f}", is_equivalent=is_equivalent))
    return comparisons
