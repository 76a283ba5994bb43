"""Sparse PCA against scikit-learn, EUSPCA against the recorded times of its R package, and both at scale."""

import functools
import os

import dask
import dask.array as da
import numpy as np
import scipy.sparse

import distfactor
from tests.benchmarks.harness import measure_call, print_table
from tests.spca import data

# By penalty: the converged objective and the CPU seconds of the R package euspca 1.0.0 (R 4.5.3, OpenBLAS, one AMD EPYC
# thread).
R_PACKAGE_RESULTS = {2: (-130.10928, 6.47), 8: (-102.29039, 4.97)}
RANK = 5
SUPPORT_SIZE = 20


def benchmark_euspca():
    """Compare the time and objective of `euspca` with `R_PACKAGE_RESULTS`."""
    covariance = data.compute_covariance(data.generate_synthetic_data("synth500"))
    print("\nEUSPCA of synth500, rank 5\n\n| penalty | seconds | objective | R seconds | R objective | ratio |")
    print("| --- " * 6 + "|")
    for penalty, (peer_objective, peer_seconds) in R_PACKAGE_RESULTS.items():
        run = measure_call(functools.partial(distfactor.euspca, covariance, 5, penalty=penalty, covariance=True), 5)
        print(
            f"| {penalty} | {run.seconds:.3g} | {run.value.objective:.5f} | {peer_seconds} | {peer_objective} | "
            f"{peer_seconds / run.seconds:.0f} |"
        )


def benchmark_scikit_learn():
    """Compare the time and explained variance of `sparse_pca` and scikit-learn at equal numbers of non-zeros."""
    from sklearn.decomposition import SparsePCA

    for name, rank, alpha in [("synth100", 4, 3), ("synth500", 5, 5), ("synth500", 5, 1)]:
        samples = data.generate_synthetic_data(name)
        covariance = data.compute_covariance(samples)
        rows = []
        for solver in ("lars", "cd"):
            model = SparsePCA(rank, alpha=alpha, method=solver, random_state=0)
            run = measure_call(functools.partial(model.fit, samples), 3)
            loadings = run.value.components_
            loadings = loadings[np.argsort(-np.vecdot(loadings @ covariance, loadings))]
            rows.append((f"scikit-learn, {solver}", run, describe_loadings(loadings, covariance)))
        nonzero_counts = np.count_nonzero(loadings, axis=1).tolist()
        for method in ("fast", "search"):
            fit_model = functools.partial(distfactor.sparse_pca, samples, nonzeros=nonzero_counts, method=method)
            run = measure_call(fit_model, 7)
            rows.insert(0, (f"distfactor, {method}", run, describe_loadings(run.value.loadings, covariance)))
        print_table(f"{name}, alpha {alpha}: non-zeros {nonzero_counts}", rows)


def compute_explained_fraction(loadings, covariance):
    """Return the adjusted variance that `loadings` explain, as a fraction of the trace of `covariance`."""
    return np.sum(np.diag(np.linalg.cholesky(loadings @ covariance @ loadings.T)) ** 2) / np.trace(covariance)


def describe_loadings(loadings, covariance):
    """Format the fraction of variance that `loadings` explain, and their number of non-zeros."""
    return f"{compute_explained_fraction(loadings, covariance):.2%} explained, {np.count_nonzero(loadings)} non-zeros"


def benchmark_sparse_data(dimension=1_000_000, chunk_count=20):
    """Recover planted components from a sparse `dimension` × `dimension` matrix on two 2 GB workers.

    A row has 50 entries, of which one belongs to the components. Generation and tiling are timed separately from the
    methods.
    """
    supports = data.draw_supports(dimension, RANK, SUPPORT_SIZE)
    chunk_rows = dimension // chunk_count
    generate_chunk = dask.delayed(data.generate_sparse_rows)
    chunks = [generate_chunk(chunk_rows, dimension, 49, supports, 0.01, seed) for seed in range(chunk_count)]
    meta = scipy.sparse.csr_array((0, 0), dtype=np.float32)
    matrix = da.concatenate([da.from_delayed(chunk, (chunk_rows, dimension), meta=meta) for chunk in chunks])
    with distfactor.local_cluster(2, "2GB") as client:
        tiling_run = measure_call(lambda: distfactor.read_graph(matrix))
        print(f"\n{tiling_run.value.describe()}: generated and tiled in {tiling_run.seconds:.1f} s")
        _print_support_recovery(client, tiling_run.value, supports, penalty=0.005)


def benchmark_dense_data(row_count=4_000_000, feature_count=200, chunk_count=100):
    """Recover planted components from a dense matrix (6.4 GB by default) that two 2 GB workers generate per pass."""
    supports = data.draw_supports(feature_count, RANK, SUPPORT_SIZE)
    chunk_rows = row_count // chunk_count
    generate_chunk = dask.delayed(data.generate_dense_rows)
    chunks = [generate_chunk(chunk_rows, feature_count, supports, seed) for seed in range(chunk_count)]
    matrix = da.concatenate([da.from_delayed(chunk, (chunk_rows, feature_count), np.float64) for chunk in chunks])
    with distfactor.local_cluster(2, "2GB") as client:
        print(f"\n{row_count:,} × {feature_count} dense, {matrix.nbytes / 1e9:.1f} GB")
        _print_support_recovery(client, matrix, supports, penalty=1.0)


def _print_support_recovery(client, matrix, supports, penalty):
    """Print the time and memory of each method on `matrix`, and whether it recovers the planted `supports`."""
    methods = {
        "sparse_pca": lambda: distfactor.sparse_pca(matrix, RANK, nonzeros=SUPPORT_SIZE),
        "sparse_pca, fast": lambda: distfactor.sparse_pca(matrix, RANK, nonzeros=SUPPORT_SIZE, method="fast"),
        f"euspca, penalty {penalty}": lambda: distfactor.euspca(matrix, RANK, penalty=penalty),
    }
    initial_process_ids = client.run(os.getpid)
    expected_supports = sorted(supports.tolist())
    print(
        "\n| | seconds | passes | non-zeros | planted supports | max off-support loading | client peak increase, MB |"
    )
    print("| --- " * 7 + "|")
    for name, method in methods.items():
        run = measure_call(method)
        components = [(row.indices, np.abs(row.data)) for row in run.value.sparse_loadings]
        actual_supports = sorted(
            np.sort(columns[np.argsort(-magnitudes)[:SUPPORT_SIZE]]).tolist() for columns, magnitudes in components
        )
        max_other_loading = max(np.sort(magnitudes)[:-SUPPORT_SIZE].max(initial=0) for _, magnitudes in components)
        status = "recovered" if actual_supports == expected_supports else "NOT RECOVERED"
        print(
            f"| {name} | {run.seconds:.1f} | {run.value.passes} | {run.value.sparse_loadings.nnz} | {status} | "
            f"{max_other_loading:.1g} | {run.peak_bytes / 1e6:.0f} |",
            flush=True,
        )
    peak_bytes = max(client.run(_get_peak_rss_bytes).values())
    has_restarted = client.run(os.getpid) != initial_process_ids
    print(f"\nMaximum worker peak RSS: {peak_bytes / 1e9:.2f} GB. Workers restarted: {has_restarted}.")


def _get_peak_rss_bytes():
    """Return the peak resident set size of this process in bytes."""
    import resource

    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


CASES = {
    "euspca": benchmark_euspca,
    "scikit-learn": benchmark_scikit_learn,
    "sparse": benchmark_sparse_data,
    "dense": benchmark_dense_data,
}


def main(arguments):
    """Run the `CASES` named in `arguments`, or all of them if `arguments` is empty."""
    for name in arguments or CASES:
        CASES[name]()
