"""Cells for loading, `svd`, `vsp`, rank selection and sparse PCA."""

import functools

import numpy as np

import distfactor
from tests.benchmarks.cells.comparison import IN_PROCESS, Comparison, choose_peer_timeout, measure_on_interface
from tests.benchmarks.harness import copy_without_cache, measure_fastest_call
from tests.benchmarks.inputs import INPUTS, load_input_graph, load_peer_matrix
from tests.benchmarks.reference import baselines, vsp_script
from tests.benchmarks.reference.svd_solvers import find_fastest_solver, normalize_matrix
from tests.benchmarks.reference.tuning import tune_peer
from tests.benchmarks.spca import R_PACKAGE_RESULTS, compute_explained_fraction
from tests.spca import data

RESIDUAL_ACCURACY = "residuals ≤ 1e-4"


def compare_loading(input_name, interface):
    """Compare the load time of `read_graph` with that of pyarrow, pandas and SciPy."""
    source = INPUTS[input_name]
    path = source.get_path()
    run = measure_on_interface(source.read_graph, interface)
    peer_run = measure_fastest_call(lambda: baselines.load_matrix(path, source.kind, source.text_format))
    graph, (_, matrix) = run.value, peer_run.value
    assert (matrix.shape, matrix.nnz) == (graph.shape, graph.facts.entry_count)
    return [Comparison(graph.edges, run.seconds, peer_run.seconds, "pyarrow, pandas, SciPy", "same shape and entries")]


@functools.cache
def measure_svd(input_name, rank):
    """Return the seconds of `svd`, the fastest peer's trial, and that peer's seconds of varimax.

    The trial includes normalisation. Its vectors are released, since this cache keeps it for the cells that share it.
    """
    graph = load_input_graph(input_name)
    run = measure_fastest_call(lambda: distfactor.svd(graph, rank, degree_normalize=True))
    is_symmetric = graph.kind == "undirected"
    matrix, _ = load_peer_matrix(input_name)
    normalization_run = measure_fastest_call(lambda: normalize_matrix(matrix))
    timeout_seconds = choose_peer_timeout(run.seconds)
    trial = find_fastest_solver(normalization_run.value, is_symmetric, run.value.singular_values, timeout_seconds)
    varimax_seconds = 0
    if not trial.is_timed_out:
        u, _, v = trial.measurement.value
        varimax_seconds = measure_fastest_call(
            lambda: [
                vsp_script.rotate_varimax(vectors * np.float32(len(vectors) ** 0.5))
                for vectors in ([u] if is_symmetric else [u, v])
            ]
        ).seconds
    trial.measurement.value = None
    trial.measurement.seconds += normalization_run.seconds
    return run.seconds, trial, varimax_seconds


def compare_svd(input_name, interface, rank):
    """Compare the time of `svd` at `rank` with that of the fastest SVD peer."""
    graph = load_input_graph(input_name)
    seconds, trial, _ = measure_svd(input_name, rank)
    if interface != IN_PROCESS:
        seconds = measure_on_interface(lambda: distfactor.svd(graph, rank, degree_normalize=True), interface).seconds
    return [Comparison.from_trial(graph.edges, seconds, trial, RESIDUAL_ACCURACY)]


def compare_vsp(input_name, interface, rank):
    """Compare the time of `vsp` at `rank` with that of the fastest SVD peer followed by varimax in NumPy."""
    graph = load_input_graph(input_name)
    _, trial, varimax_seconds = measure_svd(input_name, rank)
    run = measure_on_interface(lambda: distfactor.vsp(copy_without_cache(graph), rank), interface)
    trial = trial._replace(name=f"{trial.name}; NumPy varimax")
    return [Comparison.from_trial(graph.edges, run.seconds, trial, RESIDUAL_ACCURACY, varimax_seconds)]


def compare_rank_selection(input_name, interface):
    """Time `choose_rank` against a SciPy baseline that is given the maximum rank and split count of the result."""
    graph = load_input_graph(input_name)
    matrix, _ = load_peer_matrix(input_name)
    run = measure_on_interface(lambda: distfactor.choose_rank(graph), interface)
    run_peer = functools.partial(baselines.cross_validate_eigenvalues, matrix, len(run.value.z), run.value.repeats)
    trial = tune_peer("SciPy, given the maximum rank", run_peer, matrix.nnz)
    peer_rank = np.argmax(np.append(trial.measurement.value <= 1.645, True))
    return [Comparison.from_trial(graph.edges, run.seconds, trial, f"ranks {run.value.rank} and {peer_rank}")]


def compare_sparse_pca(input_name, interface, row_count, feature_count):
    """Compare the time and explained variance of `sparse_pca` and scikit-learn at equal numbers of non-zeros."""
    from sklearn.decomposition import SparsePCA

    samples = data.generate_dense_rows(row_count, feature_count, data.draw_supports(feature_count, 5, 20), 0)
    model = SparsePCA(5, alpha=row_count**0.5 / 10, method="cd", random_state=0)
    peer_run = measure_fastest_call(lambda: model.fit(samples))
    nonzero_counts = np.maximum(np.count_nonzero(model.components_, axis=1), 1).tolist()
    run = measure_on_interface(lambda: distfactor.sparse_pca(samples, nonzeros=nonzero_counts), interface)
    covariance = np.cov(samples.T)
    explained_fraction = compute_explained_fraction(run.value.loadings, covariance)
    peer_explained_fraction = compute_explained_fraction(model.components_, covariance)
    accuracy = f"{explained_fraction:.2%} and {peer_explained_fraction:.2%} explained"
    return [Comparison(samples.size, run.seconds, peer_run.seconds, "scikit-learn", accuracy)]


def compare_euspca(input_name, interface, penalty):
    """Compare the time and objective of `euspca` at `penalty` with those recorded for the R package."""
    covariance = data.compute_covariance(data.generate_synthetic_data(input_name))
    peer_objective, peer_seconds = R_PACKAGE_RESULTS[penalty]
    run = measure_on_interface(lambda: distfactor.euspca(covariance, 5, penalty=penalty, covariance=True), interface)
    accuracy = f"objectives {run.value.objective:.3f} and {peer_objective:.3f}"
    return [Comparison(covariance.size, run.seconds, peer_seconds, "R's euspca, as recorded", accuracy)]


def measure_graph_components(input_name, interface, method_name):
    """Time `sparse_pca` or `euspca` for four components of an adjacency matrix, with about 50 features each."""
    graph = load_input_graph(input_name)
    options = {"nonzeros": 50} if method_name == "sparse_pca" else {"nonzero_share": 50 / graph.shape[1]}
    run = measure_on_interface(lambda: getattr(distfactor, method_name)(graph, 4, **options), interface)
    accuracy = f"{run.value.sparse_loadings.nnz} non-zeros, {run.value.passes} passes"
    return [Comparison(graph.edges, run.seconds, accuracy=accuracy)]
