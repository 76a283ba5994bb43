"""Ingestion of ids, weights and duplicate edges, from Parquet and from in-memory tables."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import distfactor
from distfactor import InputError, read_graph
from distfactor.graph.ingest import edge_shuffle
from tests.graph.expected import build_expected_entries, build_table, read_ids, read_names, write_parts
from tests.support import generate_planted_edges, index_by_id, normalize_degrees, read_entries, to_symmetric_matrix

INDEX_PAIRS = [(0, 1), (1, 2), (2, 0), (2, 3), (3, 3), (1, 0)]
ID_CASES = {
    "negative": ([-1, -(2**63), 0, 1], pa.int64()),
    "sparse": ([5, 10**6, 10**12, 10**18], pa.int64()),
    "above 2^53": ([2**53, 2**53 + 1, 2**53 + 2, 2**63 - 1], pa.int64()),
    "above 2^63": ([2**63, 2**63 + 1, 2**64 - 1, 0], pa.uint64()),
    "int8": ([-128, 127, 0, -1], pa.int8()),
    "uint32": ([2**32 - 1, 2**31, 0, 1], pa.uint32()),
    "URLs": ([f"https://example.org/{'long/' * 900}{end}" for end in ("a", "b", "a/", "")], pa.string()),
    "digits": (["007", "7", "7.0", ""], pa.large_string()),
    "Unicode": (["é", "e\u0301", "É", "é\0"], pa.string()),
    "bytes": ([b"\xff", b"\0", b"\0\0", b""], pa.binary()),
}


@pytest.mark.parametrize("name", ID_CASES)
def test_ids_keep_their_type_in_results(tmp_path, name):
    ids, id_type = ID_CASES[name]
    rows = [(ids[source], ids[target]) for source, target in INDEX_PAIRS]
    parts = [build_table(part_rows, id_type, id_type) for part_rows in (rows[:2], rows[2:])]
    graph = read_graph(write_parts(tmp_path / "edges", *parts))
    assert read_entries(graph) == build_expected_entries(rows)
    result = distfactor.svd(graph, 1, tol=1e-9)
    result.save(tmp_path / "out")
    saved_table = pq.read_table(tmp_path / "out" / "nodes.parquet")
    assert str(saved_table["node"].type).removeprefix("large_") == str(id_type).removeprefix("large_")
    dense = to_symmetric_matrix(pd.DataFrame(INDEX_PAIRS, columns=["src", "dst"])).toarray()
    leading_vector = np.abs(np.linalg.eigh(dense)[1][:, -1])
    expected = dict(zip(ids, leading_vector, strict=True))
    for table in (saved_table.to_pydict(), result.nodes.compute().to_dict("list")):
        assert dict(zip(table["node"], np.abs(table["u1"]), strict=True)) == pytest.approx(expected)


@pytest.mark.parametrize("bucket_rows", [8, 100], ids=["sparse tiles", "dense tiles"])
def test_edge_and_loop_counts_are_exact_in_sparse_and_dense_tiles(bucket_rows):
    pairs = np.random.default_rng(0).integers(0, 200, (5000, 2))
    with distfactor.configure(bucket_rows=bucket_rows):
        graph = read_graph(pd.DataFrame(pairs, columns=["src", "dst"]))
    distinct_pairs = np.unique(np.sort(pairs), axis=0)
    assert read_entries(graph) == build_expected_entries(list(map(tuple, distinct_pairs.tolist())))
    assert (graph.edges, graph.facts.loop_count) == (len(distinct_pairs), np.equal(*distinct_pairs.T).sum())


@given(st.integers(2**12, 2**16), st.integers(0, 2**32 - 1), st.integers(-1, 1))
def test_count_bucket_entries_matches_integer_division(bucket_rows, row, offset):
    boundary_row = min(max(row // bucket_rows * bucket_rows + offset, 0), 2**32 - 1)
    rows = np.array([row, boundary_row, 2**32 - 1], np.uint32)
    counts = np.zeros(2**32 // bucket_rows + 1, np.int64)
    edge_shuffle._count_bucket_entries(rows, rows, bucket_rows, False, counts)
    assert np.array_equal(counts, np.bincount(rows // bucket_rows, minlength=len(counts)))


def encode_dictionaries(table):
    """Return `table` with every column dictionary-encoded."""
    return pa.table({name: table[name].dictionary_encode() for name in table.column_names})


def test_read_graph_accepts_parts_with_different_schemas(tmp_path, execution_backend):
    rows = [(index - 100, index * 7 % 150) for index in range(250)] + [(2**40, -(2**40))]
    directory = write_parts(
        tmp_path,
        build_table([], pa.null(), pa.null()),
        build_table(rows[:50], pa.int32(), pa.int64()),
        build_table([], pa.string(), pa.float64()),
        build_table(rows[50:100], pa.int16(), pa.uint8()).select(["dst", "src"]),
        encode_dictionaries(build_table(rows[100:150])),
        build_table(rows[150:200], pa.float64(), pa.uint64(), names=("SRC", "Dst")),
        pa.table({}),
        build_table(rows[200:]),
    )
    for name in ("_SUCCESS", "_metadata", ".part-0.parquet.crc"):
        (directory / name).touch()
    write_parts(directory / "_temporary", build_table([(999, 998)]))
    assert read_entries(read_graph(directory, kind="directed")) == build_expected_entries(rows, "directed")


def test_read_graph_merges_dictionaries_and_ignores_unused_values(tmp_path, execution_backend):
    rows = [(f"n{index}", f"n{index * 7 % 150}") for index in range(200)]
    frame = pd.DataFrame(rows, columns=["src", "dst"]).astype("category")
    frame[:50].to_parquet(tmp_path / "first.parquet")
    write_parts(tmp_path, encode_dictionaries(build_table(rows[50:100])), build_table(rows[100:150]))
    graph = read_graph(tmp_path)
    assert read_entries(graph) == build_expected_entries(rows[:150])
    assert sorted(read_ids(graph.rows)) == sorted({node for row in rows[:150] for node in row})


def test_uint8_weights_sum_without_overflow(tmp_path, execution_backend):
    parts = [build_table([(1, 2, 1)] * 128 + [(3, 3, 255)] * 2, None, None, pa.uint8())] * 2
    assert read_entries(read_graph(write_parts(tmp_path, *parts))) == {(1, 2): 256, (2, 1): 256, (3, 3): 1020}


WEIGHTS = st.integers(-8, 16).map(lambda quarters: quarters / 4)
ROWS = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), WEIGHTS), min_size=1)
LABELS = st.one_of(
    st.lists(label, min_size=10, max_size=10, unique=True) for label in (st.integers(-(2**63), 2**63 - 1), st.text())
)


@settings(max_examples=60)
@given(
    ROWS,
    LABELS,
    st.sampled_from(["undirected", "directed", "bipartite"]),
    st.sampled_from([(False, None), (False, "sum"), (False, "max"), (True, "sum"), (True, "max")]),
    st.sampled_from([3, 8, None]),
)
def test_read_graph_matches_reference_on_random_rows(rows, labels, kind, merge_options, bucket_rows):
    weighted, repeats = merge_options
    rows = [(labels[source], labels[target], weight)[: 2 + weighted] for source, target, weight in rows]
    rows += [(labels[0], labels[1], 1e4)[: 2 + weighted]]
    with distfactor.configure(bucket_rows=bucket_rows):
        graph = read_graph(build_table(rows), kind=kind, repeats=repeats)
    expected = build_expected_entries(rows, kind, repeats)
    assert read_entries(graph) == expected
    sources, targets = ({row[column] for row in rows} for column in (0, 1))
    expected_ids = (sources, targets) if kind == "bipartite" else (sources | targets,) * 2
    assert [sorted(read_ids(side)) for side in (graph.rows, graph.columns)] == list(map(sorted, expected_ids))
    to_edge_key = frozenset if kind == "undirected" else tuple
    assert graph.edges == len({to_edge_key(pair) for pair in expected})
    assert graph.facts.duplicate_count == len(rows) - len({to_edge_key(row[:2]) for row in rows})


def test_reciprocal_weights_count_once_only_if_edge_list_is_symmetric(execution_backend):
    rows = [(index, index + 1, index + 0.1) for index in range(200)] + [(0, 1, 2.0)]
    reversed_rows = [(target, source, weight) for source, target, weight in rows]
    loop_rows = [(5, 5, 3.0)]
    assert read_entries(read_graph(build_table(rows + loop_rows))) == build_expected_entries(rows + loop_rows)
    assert read_entries(read_graph(build_table(rows + reversed_rows + loop_rows))) == build_expected_entries(
        rows + loop_rows
    )
    for asymmetric_rows in (rows + reversed_rows[3:], rows + reversed_rows[:-1] + [(1, 0, 2.5)]):
        with pytest.raises(InputError, match="--repeats sum"):
            read_graph(build_table(asymmetric_rows))
    directed_graph = read_graph(build_table(asymmetric_rows), kind="directed")
    assert read_entries(directed_graph) == build_expected_entries(asymmetric_rows, "directed")


def test_result_includes_isolated_nodes_and_names(tmp_path, execution_backend):
    edges = generate_planted_edges()
    names = {node: f"Node <{node}>" for node in range(5, 310)}
    pd.DataFrame({"Id": list(names), "Label": list(names.values())}).to_csv(tmp_path / "nodes.csv", index=False)
    result = distfactor.vsp(read_graph(edges, nodes=tmp_path / "nodes.csv"), 3, tol=1e-7)
    dense = np.pad(to_symmetric_matrix(edges).toarray(), (0, 10))
    assert_allclose(result.singular_values, np.linalg.svd(normalize_degrees(dense), compute_uv=False)[:3], rtol=1e-6)
    result.save(tmp_path / "out")
    nodes = index_by_id(distfactor.load(tmp_path / "out").nodes)
    assert nodes.index.tolist() == list(range(310))
    assert nodes["name"].dropna().to_dict() == names
    assert nodes["factor"].isna().tolist() == [False] * 300 + [True] * 10
    assert_allclose(nodes.loc[300:, ["z1", "z2", "z3"]], 0, atol=1e-6)
    hubs = result.hubs(5).query("node >= 5")
    assert hubs["name"].tolist() == [names[node] for node in hubs["node"]]


def test_bipartite_sides_have_separate_ids_and_names():
    rows = [(1, "a"), (2, "a"), (2, "1")]
    graph = read_graph(build_table(rows), kind="bipartite", nodes={1: "Ann", 3: "Cy"}, target_nodes={"z": "Zed"})
    assert read_entries(graph) == build_expected_entries(rows, "bipartite")
    assert read_names(graph.rows) == {1: "Ann", 2: None, 3: "Cy"}
    assert index_by_id(distfactor.svd(graph, 1).targets)["name"].dropna().to_dict() == {"z": "Zed"}


@pytest.mark.parametrize(
    "nodes",
    [
        [1, 9],
        {9},
        range(9, 10),
        np.array([9], np.uint8),
        pd.Series([9, 9]),
        pl.Series([9]),
        dd.from_pandas(pd.Series([9])),
    ],
)
def test_nodes_option_accepts_collections(nodes):
    assert sorted(read_ids(read_graph(build_table([(1, 2)]), nodes=nodes).rows)) == [1, 2, 9]


FRAME_CONVERTERS = {
    "pandas": lambda table: table.to_pandas().set_axis([7] * len(table)),
    "pandas objects": lambda table: table.to_pandas().astype({"src": object, "dst": object}),
    "pandas nullable": lambda table: table.to_pandas().convert_dtypes(),
    "pandas Arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categories": lambda table: table.to_pandas().astype("category"),
    "Dask": lambda table: dd.from_pandas(table.to_pandas(), npartitions=3),
    "Arrow chunks": lambda table: pa.concat_tables([table[:1], table[1:1], table[1:]]),
    "Arrow batch": lambda table: table.to_batches()[0],
    "Arrow stream": lambda table: table.to_reader(2),
    "Polars": pl.from_arrow,
    "Polars lazy": lambda table: pl.from_arrow(table).lazy(),
    "Polars categories": lambda table: pl.from_arrow(table).cast({pl.String: pl.Categorical}),
}


@pytest.mark.parametrize("frame", FRAME_CONVERTERS)
@pytest.mark.parametrize("ids", [[2**53 + 1, 2**53, -1, 4], ["007", "7", "a string that is long", "Zürich"]])
def test_read_graph_accepts_in_memory_tables(frame, ids):
    rows = [(ids[source], ids[target], index + 0.5) for index, (source, target) in enumerate(INDEX_PAIRS)]
    graph = read_graph(FRAME_CONVERTERS[frame](build_table(rows)), kind="directed")
    assert read_entries(graph) == build_expected_entries(rows, "directed")


def test_read_graph_accepts_empty_dask_partitions(execution_backend):
    edges = generate_planted_edges()
    frame = dd.from_pandas(edges.assign(position=range(len(edges))), npartitions=5)
    frame = frame.query("position < 900 or position > 3000")
    expected_edges = edges[(edges.index < 900) | (edges.index > 3000)]
    assert read_entries(read_graph(frame)) == build_expected_entries(expected_edges.to_numpy().tolist())


def test_vsp_is_independent_of_files_tiles_and_workers(tmp_path, rng, request):
    edges = generate_planted_edges().map(lambda node: f"n{node}")
    expected = distfactor.vsp(edges, 3, tol=1e-8)
    for case_index, (part_count, bucket_rows) in enumerate([(1, 37), (7, 150), (4, None)]):
        shuffled = edges.sample(frac=1, random_state=rng)
        shuffled.iloc[::2] = shuffled.iloc[::2, ::-1].to_numpy()
        parts = [pa.table(shuffled[start::part_count]) for start in range(part_count)]
        directory = write_parts(tmp_path / str(case_index), *parts)
        if bucket_rows is None:
            request.getfixturevalue("client")
        with distfactor.configure(bucket_rows=bucket_rows or 64):
            actual = distfactor.vsp(directory, 3, tol=1e-8)
        assert_allclose(actual.B, expected.B, atol=1e-9)
        pd.testing.assert_frame_equal(actual.nodes.compute(), expected.nodes.compute(), atol=1e-6)


@pytest.mark.parametrize(
    "names",
    [("SRC", "DST"), ("Source", "Target"), ("from", "to"), ("id_1", "id_2"), ("u", "v"), ("user_a", "user_b")],
)
def test_standard_column_names_are_inferred(names):
    table = build_table([(1, 2, 0.5)], names=(*names, "WEIGHT"))
    assert read_entries(read_graph(table.select([2, 0, 1]), kind=None)) == build_expected_entries([(1, 2, 0.5)])


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (("user_id", "item_id"), {}, "--kind bipartite"),
        (("userId", "movieId"), {"source": "userId", "target": "movieId"}, "--kind bipartite"),
        (("a", "b", "c"), {}, "Its columns are: a, b, c. Pass --source and --target"),
        (("src", "dst", "from", "to"), {}, "--source and --target"),
        (("src", "dst", "rating"), {}, "--weight rating or --no-weight"),
        (("_c0", "_c1", "_c2"), {"source": "_c0", "target": "_c1"}, "--weight _c2 or --no-weight"),
        (("src", "dst"), {"weight": "w"}, "no column 'w'. Its columns are: src, dst"),
        (("src", "dst"), {"source": "a"}, "no column 'a'. Its columns are: src, dst"),
        (("src", "dst"), {"source": "src", "target": "src"}, "different columns"),
        (("src", "dst"), {"kind": "both"}, "kind must be"),
        (("src", "dst"), {"target_nodes": [1]}, "target_nodes requires kind"),
        (("src", "dst"), {"nodes": ["a"]}, "all integers or all strings"),
    ],
)
def test_read_graph_rejects_ambiguous_or_missing_columns(names, options, message):
    with pytest.raises(InputError, match=message):
        read_graph(pa.table({name: [1, 2] for name in names}), **options)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(1, None), (2, 3), (4, None)], r"part-1\.parquet has 2 null id\(s\) in column 'dst'"),
        ([(None, 1)], r"part-1\.parquet has 1 null id\(s\) in column 'src'"),
        ([(np.nan, 1), (2.0, 3)], r"1 null id\(s\) in column 'src'"),
        ([(1, 2, np.nan), (2, 3, None), (3, 4, np.inf)], r"part-1\.parquet has 3 null, NaN .* column 'weight'"),
        ([(1, 2, 1e100)], "above the limit"),
        ([(1, 2, [1.0])], "weights must be numbers"),
        ([(1.5, 2)], "not all integers"),
        ([(2.0**53, 2)], "too large to represent"),
        ([("1", "2")], "all integers or all strings"),
        ([(True, False)], "all integers or all strings"),
    ],
)
def test_read_graph_rejects_invalid_ids_and_weights(tmp_path, rows, message):
    directory = write_parts(tmp_path, build_table([(1, 2, 1.0)[: len(rows[0])]]), build_table(rows))
    with pytest.raises(InputError, match=message):
        read_graph(directory)


def test_input_error_from_worker_reaches_client_unchanged(tmp_path, client):
    with pytest.raises(InputError, match=r"^\S+part-0\.parquet has 1 null id\(s\) in column 'dst'\. Drop"):
        read_graph(write_parts(tmp_path, build_table([(1, 2), (2, None)])))


def test_read_graph_rejects_negative_ids_with_ids_above_int64(tmp_path):
    parts = [build_table([(-1, 0)]), build_table([(2**64 - 1, 0)], pa.uint64(), pa.uint64())]
    with pytest.raises(InputError, match="one 64-bit type"):
        read_graph(write_parts(tmp_path, *parts))


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (pd.DataFrame({"src": [], "dst": []}), "empty"),
        (pd.DataFrame({"src": [1], "dst": [2], "weight": [0]}), "all of its weights are zero"),
        (pd.DataFrame({"src": [1, "1"], "dst": [2, 3]}), "mixes types|all integers or all strings"),
        (pd.DataFrame({"src": [1, 2], "dst": [2, "3"]}).astype(object), "mixes types|all integers or all strings"),
        (pd.DataFrame({"src": [1, None], "dst": [2, 3]}), r"1 null id\(s\) in column 'src'"),
        (pd.DataFrame([[1, 2, 3]]), "--weight 3 or --no-weight"),
        (pd.DataFrame({"src": ["x" * 70_000], "dst": ["y"]}), "above the limit"),
        ([(1, 2)], "Cannot read a list"),
    ],
)
def test_read_graph_rejects_invalid_dataframes(edges, message):
    with pytest.raises(InputError, match=message):
        read_graph(edges)


def test_read_graph_accepts_python_integers_above_int64():
    rows = [(2**64 - 1, 2**63), (1, 2**63)]
    graph = read_graph(pd.DataFrame(rows, columns=["src", "dst"], dtype=object))
    assert read_entries(graph) == build_expected_entries(rows)
