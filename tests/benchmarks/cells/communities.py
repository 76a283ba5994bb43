"""Cells for `hvsp`: the granularities against Leiden, PLM and Infomap, and the recursion against SciPy."""

import functools

import numpy as np
import pandas as pd

import distfactor
from tests.benchmarks import communities
from tests.benchmarks.cells.comparison import Comparison, measure_on_interface
from tests.benchmarks.harness import copy_without_cache, measure_fastest_call, to_scipy
from tests.benchmarks.inputs import load_input_graph
from tests.benchmarks.reference import baselines
from tests.benchmarks.reference.tuning import tune_peer
from tests.hierarchy.models import compute_nmi, compute_partition_scores

# The name in `communities.GRAPH_FILES` of each input whose name differs by more than its case.
GRAPH_NAMES = {"roads": "usroads", "cnr, undirected": "cnr", "20 M": "standard"}
STOP_RULE_BASELINES = {
    "depth": None,
    "bethe-hessian": baselines.compute_bethe_hessian_statistics,
    "non-backtracking": baselines.compute_non_backtracking_statistics,
    "ecv": baselines.compute_cross_validation_statistics,
}


def compare_granularity(input_name, interface, granularity, *peers):
    """Compare the time and scores of `hvsp` at `granularity` with those of each of `peers`."""
    graph, truth = communities.load_graph(GRAPH_NAMES.get(input_name, input_name.lower()))
    matrix = to_scipy(graph, np.float64)

    def measure_method(method):
        """Return the seconds of `method`, the score that `granularity` optimises, and the accuracy of its labels."""
        run_method, get_labels = communities.prepare_method(method, graph)
        run = measure_fastest_call(run_method)
        labels = pd.factorize(get_labels(run.value))[0]
        modularity, code_length = compute_partition_scores(matrix, labels)
        score = code_length if granularity == "fine" else modularity
        return run.seconds, f"{score:.3f}", communities.describe_accuracy(truth, labels)

    score_name = "code length" if granularity == "fine" else "modularity"
    seconds, score, label_accuracy = measure_method(granularity)
    if not peers:
        return [Comparison(graph.edges, seconds, accuracy=f"{score_name} {score}; {label_accuracy}".rstrip("; "))]
    comparisons = []
    for peer in peers:
        peer_seconds, peer_score, peer_label_accuracy = measure_method(peer)
        accuracy = f"{score_name} {score} and {peer_score}"
        if label_accuracy:
            accuracy += f"; {label_accuracy} and {peer_label_accuracy.split()[-1]}"
        comparisons.append(Comparison(graph.edges, seconds, peer_seconds, peer, accuracy))
    return comparisons


def compare_recursion(input_name, interface, stop_rule):
    """Time the unrefined recursion under `stop_rule` against a SciPy recursion that is given the true depth."""
    graph = load_input_graph(input_name)
    matrix = to_scipy(graph)
    options = {"depth": 4} if stop_rule == "depth" else {"stop": stop_rule}
    run = measure_on_interface(lambda: distfactor.hvsp(copy_without_cache(graph), refine=False, **options), interface)
    run_peer = functools.partial(baselines.build_tree, matrix, 4, STOP_RULE_BASELINES[stop_rule])
    trial = tune_peer("SciPy, given the depth", run_peer, matrix.nnz)
    nmi = compute_nmi(pd.factorize(run.value.nodes["community"].compute())[0], trial.measurement.value)
    return [Comparison.from_trial(graph.edges, run.seconds, trial, f"NMI {nmi:.3f} between the two")]
