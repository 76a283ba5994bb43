"""The covariance of every input format against NumPy, and the errors for invalid input."""

import gc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import sparse
from numpy.testing import assert_allclose

import distfactor
from distfactor.errors import InputError
from distfactor.spca.covariance import row_blocks
from distfactor.spca.data import data_table, dataset, read_table, staging
from distfactor.spca.data.dataset import open_dataset
from tests.spca.data import (
    build_tutorial_covariance,
    compute_covariance,
    find_optimum_by_enumeration,
    generate_covariance,
    generate_synthetic_data,
)


def generate_edge_case_data():
    """Generate sparse data with a zero column, a constant one, one with mean 1e7 and one with only five zeros."""
    generator = np.random.default_rng(0)
    data = generator.standard_normal((300, 150)) * (generator.random((300, 150)) < 0.02)
    data[:, 10:16] += 2 * generator.standard_normal((300, 1)) * (generator.random((300, 1)) < 0.4)
    data[:, 70] = 0
    data[:, 71] = 1e5 / 3
    data[:, 72] = 1e7 + data[:, 10] + generator.standard_normal(300)
    data[5:, 140] = 3 + generator.standard_normal(295)
    return data


INPUT_FORMATS = {
    "numpy": lambda data: data,
    "scipy": scipy.sparse.csc_matrix,
    "dask": lambda data: da.from_array(data, ((100, 0, 130, 70), 64)),
    "dask-sparse": lambda data: da.from_array(sparse.COO.from_numpy(data), (128, 64)),
    "graph": distfactor.read_graph,
}


def check_covariance(source, center, scale):
    """Compare the covariance of the edge-case data in `source` with NumPy's. Return the covariance's class name."""
    data = generate_edge_case_data()
    columns = np.array([0, 10, 11, 63, 64, 70, 71, 72, 140, 149])
    centered = data - data[0] - (data - data[0]).mean(axis=0) if center else data
    deviations = np.sqrt(np.mean(centered**2, axis=0))
    centered = centered / np.where(deviations > 0, deviations, 1) if scale else centered
    expected = centered.T @ centered / len(data)
    with open_dataset(source, None, center, scale, 0, {}) as dataset:
        covariance = dataset.covariance
        vectors = np.random.default_rng(1).standard_normal((2, len(columns)))
        assert covariance.trace == pytest.approx(np.trace(expected), rel=1e-9)
        assert_allclose(covariance.compute_block(columns), expected[np.ix_(columns, columns)], atol=1e-8)
        assert_allclose(covariance.compute_square_block(columns), expected[columns] @ expected[:, columns], atol=1e-6)
        product = covariance.multiply_vectors(covariance.embed_rows(columns, vectors))
        assert_allclose(product.take_rows(np.arange(150)), expected[:, columns] @ vectors.T, atol=1e-6)
        assert (
            product.find_largest_entries(3)[0] == np.argsort(-np.abs(expected[:, columns] @ vectors.T), axis=0)[:3]
        ).all()
        assert_allclose(covariance.compute_spectrum(2).values, np.linalg.eigvalsh(expected)[:-3:-1], rtol=1e-4)
        return type(covariance).__name__


@pytest.mark.usefixtures("interpreted_sparse_kernels")
@pytest.mark.parametrize(("center", "scale"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("input_format", INPUT_FORMATS)
@pytest.mark.parametrize("is_explicit", [True, False])
def test_covariance_operator_matches_numpy(monkeypatch, input_format, is_explicit, center, scale):
    if not is_explicit:
        monkeypatch.setattr(row_blocks, "MAX_EXPLICIT_COLUMNS", 0)
        monkeypatch.setattr(dataset, "MAX_EXPLICIT_COLUMNS", 0)
        distfactor.configure(bucket_rows=64)
    class_name = check_covariance(INPUT_FORMATS[input_format](generate_edge_case_data()), center, scale)
    if input_format == "graph" or (input_format == "dask-sparse" and not is_explicit):
        assert class_name == "TiledCovariance"
    else:
        assert class_name == ("MatrixCovariance" if is_explicit else "TableCovariance")


@pytest.mark.parametrize("input_format", ["numpy", "scipy"])
def test_covariance_of_array_in_multiple_blocks_matches_numpy(monkeypatch, input_format):
    monkeypatch.setattr(data_table, "BLOCK_VALUE_COUNT", 500)
    check_covariance(INPUT_FORMATS[input_format](generate_edge_case_data()), True, True)


@pytest.mark.parametrize("input_format", ["dask", "graph"])
def test_covariance_operator_on_cluster_matches_numpy(client, input_format):
    check_covariance(INPUT_FORMATS[input_format](generate_edge_case_data()), True, True)


METHODS = {
    "search": lambda data, **options: distfactor.sparse_pca(data, rank=2, nonzeros=7, **options),
    "fast": lambda data, **options: distfactor.sparse_pca(data, rank=2, nonzeros=7, method="fast", **options),
    "pca": lambda data, **options: distfactor.sparse_pca(data, rank=2, nonzeros=data.shape[1], **options),
    "euspca": lambda data, **options: distfactor.euspca(data, rank=2, penalty=0.3, starts=2, **options),
    "fantope": lambda data, **options: distfactor.fantope_pca(data, rank=2, penalty=0.1, **options),
}


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_loadings_ignore_constant_columns_and_large_means(method, scale):
    data = generate_synthetic_data("synth100")[:, :25]
    expected = METHODS[method](data, scale=scale)
    shifted = np.column_stack([np.full(len(data), 0.1), data + 1e8, np.full(len(data), -1e9 / 7)])
    for source in (shifted, scipy.sparse.csr_array(shifted), distfactor.read_graph(shifted)):
        result = METHODS[method](source, scale=scale)
        assert not result.loadings[:, [0, -1]].any()
        assert_allclose(result.loadings[:, 1:-1], expected.loadings, atol=1e-5)
        assert_allclose(np.asarray(result.scores), expected.scores, atol=1e-3)


@pytest.mark.parametrize("factor", [1e-4, 1e4, 1e-40, 1e40])
@pytest.mark.parametrize("method", ["search", "fast"])
def test_sparse_pca_is_scale_invariant(method, factor):
    covariance = compute_covariance(generate_synthetic_data("wide300"))
    expected = METHODS[method](covariance, covariance=True)
    actual = METHODS[method](factor * covariance, covariance=True)
    assert_allclose(actual.loadings, expected.loadings, atol=1e-6)
    assert_allclose(actual.explained_variance_ratio, expected.explained_variance_ratio)


def test_methods_support_single_feature_and_rank_one_covariance():
    assert distfactor.sparse_pca([[1.0], [3.0]], nonzeros=1).explained_variance.tolist() == [1.0]
    assert distfactor.euspca([[1.0], [3.0]], rank=1, penalty=1).loadings.tolist() == [[1.0]]
    covariance = np.outer([3, -4, 1.0], [3, -4, 1.0])
    assert_allclose(distfactor.sparse_pca(covariance, nonzeros=2, covariance=True).loadings, [[-0.6, 0.8, 0]])
    assert distfactor.euspca(covariance, rank=1, penalty=1, covariance=True).loadings.tolist() == [[0, 1, 0]]


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(
        generate_synthetic_data("synth100")[:120, :12].round(4), columns=[f"gene {letter}" for letter in "abcdefghijkl"]
    )


def write_parquet_directory(frame, path):
    dd.from_pandas(frame, npartitions=3).to_parquet(path)


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "row-labels": lambda frame, path: frame.to_csv(path),
    "spreadsheet": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-8-sig"),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=50),
    "parquet-directory": write_parquet_directory,
}


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("input_format", WRITERS)
def test_file_input_keeps_column_names(frame, tmp_path, monkeypatch, input_format, lazy):
    if lazy:
        monkeypatch.setattr(read_table, "_MAX_EAGER_VALUES", 0)
    WRITERS[input_format](frame, tmp_path / "data")
    result = distfactor.sparse_pca(tmp_path / "data", rank=2, nonzeros=4)
    expected = distfactor.sparse_pca(frame, rank=2, nonzeros=4)
    assert result.feature_names == list(frame.columns)
    pd.testing.assert_frame_equal(result.table, expected.table)
    assert isinstance(result.scores, da.Array) == lazy
    assert_allclose(np.asarray(result.scores), expected.scores, atol=1e-12)


@pytest.mark.parametrize("fits_in_memory", [False, True])
@pytest.mark.parametrize("input_format", ["row-labels", "parquet-directory"])
@pytest.mark.exhaustive_cases("cluster-row-labels")
def test_wide_files_are_parsed_once(execution_backend, frame, tmp_path, monkeypatch, input_format, fits_in_memory):
    expected = distfactor.sparse_pca(frame, rank=2, nonzeros=4)
    for module, name in [
        (read_table, "_MAX_EAGER_VALUES"),
        (dataset, "MAX_EXPLICIT_COLUMNS"),
        (row_blocks, "MAX_EXPLICIT_COLUMNS"),
    ]:
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(staging, "MAX_MEMORY_FRACTION", float(fits_in_memory))
    WRITERS[input_format](frame, path := tmp_path / "data")
    result = distfactor.sparse_pca(path, rank=2, nonzeros=4)
    path.rename(tmp_path / "moved")
    gc.collect()
    pd.testing.assert_frame_equal(result.table, expected.table, atol=1e-6)
    assert isinstance(result.scores, np.ndarray) == fits_in_memory
    assert_allclose(np.asarray(result.scores), expected.scores, atol=1e-5)


def test_wide_parquet_file_is_read_in_bounded_batches(tmp_path):
    values = np.arange(5_000_000).reshape(10_000, 500) % 127
    pd.DataFrame(values.astype(np.int8)).add_prefix("x").to_parquet(tmp_path / "wide.parquet")
    table = distfactor.read_table(tmp_path / "wide.parquet")
    blocks = list(table.data)
    assert table.shape == values.shape and max(block.size for block in blocks) < 4_200_000
    assert np.array_equal(np.concatenate(blocks), values)


def test_read_table_rejects_totals_row(frame, tmp_path):
    pd.concat([frame, frame.sum().to_frame("Total").T]).to_csv(path := tmp_path / "data.csv")
    with pytest.raises(InputError, match="total of the others"):
        distfactor.read_table(path)


@pytest.mark.parametrize(
    "convert",
    [
        pa.table,
        lambda frame: dd.from_pandas(frame, npartitions=3),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(pd.SparseDtype(float, 0)),
    ],
)
def test_dataframe_input_keeps_column_names(frame, convert):
    result = distfactor.sparse_pca(convert(frame), rank=2, nonzeros=4)
    expected = distfactor.sparse_pca(frame, rank=2, nonzeros=4)
    pd.testing.assert_frame_equal(result.table, expected.table)
    assert_allclose(np.asarray(result.scores), expected.scores, atol=1e-12)


def test_read_table_validates_column_selection(frame, tmp_path):
    frame.assign(sample_id=range(120), label="x").to_csv(path := tmp_path / "data.csv", index=False)
    with pytest.raises(InputError, match=r"'sample_id' .* id column name"):
        distfactor.read_table(path)
    with pytest.raises(InputError, match="are not numeric: label"):
        distfactor.read_table(path, exclude=["sample_id"])
    with pytest.raises(InputError, match="no column 'gene z'"):
        distfactor.read_table(path, columns=["gene z"])
    assert distfactor.read_table(path, exclude=["sample_id", "label"]).names == list(frame.columns)
    assert_allclose(distfactor.read_table(path, columns=["gene c", "gene a"]).data, frame[["gene c", "gene a"]])


def test_read_table_requires_header_option_for_numeric_header(frame, tmp_path):
    for names in (range(12), range(1900, 2020, 10), np.linspace(4000.5, 650.5, 12).round(2)):
        frame.set_axis(names, axis=1).to_csv(path := tmp_path / "data.csv", index=False)
        with pytest.raises(InputError, match="--header"):
            distfactor.read_table(path)
        assert distfactor.read_table(path, header=True).shape == (120, 12)
    np.savetxt(path, frame)
    assert distfactor.read_table(path).shape == (120, 12)


def test_sparse_pca_rejects_edge_list(tmp_path):
    (path := tmp_path / "edges.csv").write_text("src,dst\n1,2\n2,3\n3,1\n")
    with pytest.raises(InputError, match="edge list"):
        distfactor.sparse_pca(path, nonzeros=1)


@pytest.mark.parametrize(
    "convert", [np.asarray, pd.DataFrame, scipy.sparse.csr_array, da.from_array, lambda array: dd.from_array(array, 4)]
)
def test_symmetric_input_requires_covariance_option(convert):
    with pytest.raises(InputError, match="covariance=True or covariance=False"):
        distfactor.sparse_pca(convert(build_tutorial_covariance()), nonzeros=3)
    for is_covariance, covariance in [
        (True, build_tutorial_covariance()),
        (False, compute_covariance(build_tutorial_covariance())),
    ]:
        result = distfactor.sparse_pca(convert(build_tutorial_covariance()), nonzeros=9, covariance=is_covariance)
        assert result.explained_variance[0] == pytest.approx(np.linalg.eigvalsh(covariance)[-1])


def test_square_matrix_with_zero_corner_is_treated_as_data():
    data = np.random.default_rng(0).standard_normal((150, 150))
    data[:128, :128] = 0
    assert distfactor.sparse_pca(data, nonzeros=1).explained_variance[0] == pytest.approx(data.var(axis=0).max())


def test_sparse_adjacency_matrix_is_treated_as_data():
    ring_adjacency = scipy.sparse.csr_array(np.roll(np.eye(6), 1, axis=0) + np.roll(np.eye(6), -1, axis=0))
    optimum = find_optimum_by_enumeration(compute_covariance(ring_adjacency.toarray()), 3)
    assert distfactor.sparse_pca(ring_adjacency, nonzeros=3).explained_variance[0] == pytest.approx(optimum)


def replace_entry(matrix, index, value):
    """Return a copy of `matrix` with `value` at `index`."""
    matrix = matrix.copy()
    matrix[index] = value
    return matrix


DATA = generate_synthetic_data("synth100")[:20, :6]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (replace_entry(DATA, (3, 2), np.nan), {}, "Column 2 has missing or infinite"),
        (da.from_array(replace_entry(DATA, (0, 4), np.inf), 7), {}, "Column 4 has missing or infinite"),
        (scipy.sparse.csr_array(replace_entry(DATA, (3, 2), -np.inf)), {}, "Column 2 has missing or infinite"),
        (pd.DataFrame({"a": [1, 2, 4], "b": pd.array([1, None, 2])}), {}, "Column 'b' has missing"),
        (pa.table({"a": [1, 2, 4], "b": [1, None, 2]}), {}, "Column 'b' has missing"),
        (np.ma.masked_greater(DATA, 3), {}, "has missing"),
        (replace_entry(build_tutorial_covariance(), (1, 1), np.nan), {"covariance": True}, "missing or infinite"),
        (replace_entry(build_tutorial_covariance(), (0, 1), 289), {"covariance": True}, "not symmetric"),
        (build_tutorial_covariance() - 1.5 * np.eye(9), {"covariance": True}, "eigenvalue near -0.5"),
        (DATA, {"covariance": True}, "is square"),
        (DATA[:3], {"rank": 3}, "covariance's rank, 2"),
        (DATA, {"rank": 7}, "rank must be an integer from 1 to 6"),
        (DATA, {"rank": 0}, "rank must be"),
        (np.ones((5, 3)), {}, "Every column is constant"),
        (DATA[:1], {}, "at least two rows"),
        (DATA[0], {}, "2-D"),
        (DATA.astype(complex), {}, "real"),
        (pd.DataFrame(DATA, columns=list("abcdea")), {}, "is duplicated"),
    ],
)
def test_invalid_data_raises_input_error(data, options, message):
    with pytest.raises(InputError, match=message):
        distfactor.sparse_pca(data, **{"rank": 1, "nonzeros": 2, **options})
    with pytest.raises(InputError, match=message):
        distfactor.euspca(data, **{"rank": 1, "penalty": 0.1, **options})


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("sparse_pca", {"nonzeros": 0}, "nonzeros must be"),
        ("sparse_pca", {"nonzeros": 7}, "from 1 to 6"),
        ("sparse_pca", {"nonzeros": 2.5}, "nonzeros must be an integer"),
        ("sparse_pca", {"nonzeros": [2, 2], "rank": 3}, "one for each"),
        ("sparse_pca", {"nonzeros": 2, "bounds": ["best"]}, "bounds must contain only .* not 'best'"),
        ("sparse_pca", {"nonzeros": 2, "deflation": "none"}, "schur"),
        ("euspca", {"rank": 1}, "either penalty or nonzero_share"),
        ("euspca", {"rank": 1, "penalty": -1}, "at least 0"),
        ("euspca", {"rank": 1, "penalty": np.nan}, "finite"),
        ("euspca", {"rank": 1, "nonzero_share": 20}, "between 0 and 1"),
    ],
)
def test_invalid_options_raise_input_error(function, options, message):
    with pytest.raises(InputError, match=message):
        getattr(distfactor, function)(DATA, **options)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("sparse_pca", {"nonzeros": 5, "method": "exact"}),
        ("sparse_pca", {"nonzeros": 5, "bounds": ["sdp_l1"]}),
        ("sparse_pca", {"nonzeros": 5, "bounds": ["mdp"]}),
        ("fantope_pca", {"rank": 1, "penalty": 1}),
        ("detect_sparse_component", {"nonzeros": 5, "statistic": "mdp"}),
    ],
)
def test_dense_method_rejects_wide_input_before_any_pass(function, options):
    unreadable_array = da.zeros((10, 10**6)).map_blocks(lambda _: 1 / 0, meta=np.empty((0, 0)))
    with pytest.raises(InputError, match="not 1,000,000"):
        getattr(distfactor, function)(unreadable_array, **options)


def test_semidefinite_check_tolerates_rounding_errors():
    covariance = generate_covariance(0, 30, row_count=5)
    for source in (covariance - 1e-11 * np.linalg.eigvalsh(covariance)[-1] * np.eye(30), covariance.astype(np.float32)):
        assert distfactor.euspca(source, rank=2, penalty=1, covariance=True).constraint_violation < 1e-10
