"""Synthetic problems with known structure, shared by the tests and the benchmarks."""

import itertools

import numpy as np
import scipy.sparse

# Each value is: seed, row count, column count, rank, support size
SYNTHETIC_DATASETS = {
    "synth100": (100, 400, 100, 4, 10),
    "synth500": (500, 1000, 500, 5, 25),
    "wide300": (300, 60, 300, 3, 15),
}


def generate_synthetic_data(name):
    """Generate the dataset `name`: unit noise plus components of decreasing variance on overlapping column ranges."""
    seed, row_count, column_count, rank, support_size = SYNTHETIC_DATASETS[name]
    generator = np.random.RandomState(seed)
    weights = np.zeros((rank, column_count))
    for j, row in enumerate(weights):
        start = j * (4 * support_size // 5)
        row[start : start + support_size] = generator.uniform(0.5, 1.0, support_size) * (1.5 - j / (2 * rank))
    return generator.standard_normal((row_count, rank)) @ weights + generator.standard_normal((row_count, column_count))


def build_tutorial_covariance():
    """Return the covariance in the R package's tutorial: three noisy copies each of two factors and their mixture."""
    factor_covariance = np.array([[290, 0, 87], [0, 300, 294], [87, 294, 315.22]])
    return np.kron(factor_covariance, np.ones((3, 3))) + np.eye(9)


def compute_covariance(data):
    """Return the covariance of the columns of `data`, with divisor n."""
    return np.cov(data, rowvar=False, bias=True)


def generate_covariance(seed, column_count, row_count=None):
    """Return the sample covariance of `row_count` random rows with `column_count` correlated columns."""
    generator = np.random.default_rng(seed)
    mixing_matrix = generator.standard_normal((column_count, column_count)) * (
        generator.random((column_count, column_count)) < 0.4
    ) + np.eye(column_count)
    return compute_covariance(generator.standard_normal((row_count or 3 * column_count, column_count)) @ mixing_matrix)


def find_optimum_by_enumeration(covariance, nonzeros):
    """Return the largest eigenvalue of `covariance` over all supports of `nonzeros` columns."""
    supports = np.array(list(itertools.combinations(range(len(covariance)), nonzeros)))
    return np.linalg.eigvalsh(covariance[supports[:, :, None], supports[:, None, :]])[:, -1].max()


def draw_supports(feature_count, rank, support_size, seed=0):
    """Draw `rank` disjoint, sorted sets of `support_size` columns."""
    return np.sort(np.random.default_rng(seed).choice(feature_count, (rank, support_size), replace=False), axis=1)


def generate_sparse_rows(row_count, feature_count, entries_per_row, supports, active_fraction, seed):
    """Generate sparse noise, plus a noisy component on each of `supports` in `active_fraction` of the rows."""
    generator = np.random.default_rng(seed)
    row_indices = [np.repeat(np.arange(row_count, dtype=np.int32), entries_per_row)]
    column_indices = [generator.integers(0, feature_count, row_count * entries_per_row, dtype=np.int32)]
    values = [generator.exponential(size=row_count * entries_per_row)]
    for j, support in enumerate(supports):
        active_rows = np.flatnonzero(generator.random(row_count) < active_fraction).astype(np.int32)
        row_indices.append(np.repeat(active_rows, len(support)))
        column_indices.append(np.tile(support, len(active_rows)).astype(np.int32))
        scores = generator.uniform(0.5, 1.5, len(active_rows)) * (2 - j / len(supports))
        values.append((scores[:, None] * generator.exponential(size=(len(active_rows), len(support)))).ravel())
    coordinates = (np.concatenate(row_indices), np.concatenate(column_indices))
    return scipy.sparse.csr_array((np.concatenate(values).astype(np.float32), coordinates), (row_count, feature_count))


def generate_dense_rows(row_count, feature_count, supports, seed):
    """Generate unit noise with mean 100, plus one factor on each of `supports`."""
    generator = np.random.default_rng(seed)
    data = generator.standard_normal((row_count, feature_count)) + 100
    for j, support in enumerate(supports):
        data[:, support] += (1 - j / (2 * len(supports))) * generator.standard_normal((row_count, 1))
    return data


def get_supports(result):
    """Return the columns of each component of `result`, sorted so that the order of the components does not matter."""
    return sorted(row.indices.tolist() for row in result.sparse_loadings)
