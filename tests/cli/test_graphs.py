"""Tests of the commands that read, generate and factor graphs."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.sparse.linalg
from dask.utils import format_bytes
from numpy.testing import assert_allclose

from tests.support import generate_planted_edges, index_by_id, run_command, to_symmetric_matrix


def read_summary(directory):
    """Return the `summary.json` of the result in `directory`."""
    return json.loads(Path(directory, "summary.json").read_text())


def parse_info_output(result):
    """Return the properties that `distfactor info` printed in `result`, by label."""
    return dict(re.split(r"\s{2,}", line) for line in result.stdout.splitlines())


@pytest.mark.parametrize(
    ("filename", "kind", "expected_shape"),
    [
        ("email-Eu-core.txt", None, [1005] * 2),
        ("email-Eu-core.txt", "directed", [1005] * 2),
        ("polblogs-edges.tsv", None, [1224] * 2),
        ("lastfm-asia-edges.csv", None, [7624] * 2),
        ("wikispeedia-links.tsv.gz", None, [4592] * 2),
        ("cora-full.edges.gz", None, [23_166] * 2),
        ("citeseer-doc-term.tsv.gz", None, [3312 + 3703] * 2),
        ("citeseer-doc-term.tsv.gz", "bipartite", [3312, 3703]),
        ("dblp.csv.gz", None, [317_080] * 2),
    ],
)
def test_vsp_command_matches_scipy_on_real_edge_lists(
    invoke_cli, reference_data_directory, filename, kind, expected_shape
):
    path = reference_data_directory / "graphs" / filename
    invoke_cli(f"vsp --rank 4 -o out {f'--kind {kind}' if kind else ''}", path)
    summary = read_summary("out")
    assert summary["graph"]["shape"] == expected_shape
    assert Path("out/targets.parquet").exists() == bool(kind)
    if filename.startswith("dblp"):
        assert summary["graph"]["edges"] == 1_049_866
        return

    text = (gzip.decompress(path.read_bytes()) if filename.endswith(".gz") else path.read_bytes()).decode()
    rows = [re.split(r"[\t ,]", line) for line in text.splitlines() if line and not line.startswith(("#", "id_1"))]
    axis_ids = [pd.read_parquet(f"out/{table}.parquet")["node"] for table in ("nodes", "targets" if kind else "nodes")]
    endpoint_ids = zip(*rows, strict=True)
    endpoint_indices = [
        pd.Index(ids.astype(str)).get_indexer(column) for ids, column in zip(axis_ids, endpoint_ids, strict=True)
    ]
    adjacency = scipy.sparse.csr_array((np.ones(len(rows)), endpoint_indices), expected_shape)
    adjacency = (adjacency if kind else adjacency + adjacency.T).sign()
    row_scales, column_scales = (
        (degrees + degrees.mean()) ** -0.5 for degrees in (adjacency.sum(axis=1), adjacency.sum(axis=0))
    )
    normalized_adjacency = adjacency * row_scales[:, None] * column_scales
    if kind:
        expected_values = scipy.sparse.linalg.svds(normalized_adjacency, 4, rng=0)[1]
    else:
        expected_values = abs(scipy.sparse.linalg.eigsh(normalized_adjacency, 4)[0])
    assert_allclose(summary["singular_values"], sorted(expected_values, reverse=True), rtol=1e-4)


def test_ingested_store_gives_same_info_and_factors_as_edges(invoke_cli):
    invoke_cli("generate -o edges --nodes 400 --edges 9000 --ids strings --files 3")
    edges = pd.read_parquet("edges")
    edge_count = len({frozenset(row) for row in edges.to_numpy()})
    log = invoke_cli("ingest edges -o store").stderr
    expected_counts = f"400 nodes, {edge_count:,} edges, {9000 - edge_count:,} repeats"
    assert f"(columns src and dst, no weights): undirected, {expected_counts}" in log
    properties = parse_info_output(invoke_cli("info store"))
    assert properties == parse_info_output(invoke_cli("info edges"))
    assert (properties["nodes"], properties["edges"], properties["ids"]) == ("400", f"{edge_count:,}", "string")
    assert properties["components"] == "1, the largest of 400 nodes"

    invoke_cli("vsp store --rank 4 -o out")
    assert not invoke_cli("vsp edges --rank 4 -o direct --quiet").stderr
    nodes = index_by_id(pd.read_parquet("out/nodes.parquet"))
    assert list(nodes.columns) == ["factor", "z1", "z2", "z3", "z4"]
    pd.testing.assert_frame_equal(nodes, index_by_id(pd.read_parquet("direct/nodes.parquet")))
    true_blocks = index_by_id(pd.read_parquet("edges/_labels.parquet"))["block"]
    assert len(set(zip(nodes["factor"], true_blocks, strict=True))) == 4
    assert sorted(path.name for path in Path().iterdir()) == ["direct", "edges", "out", "store"]


def test_info_plans_for_workers_without_starting_them(invoke_cli, monkeypatch):
    monkeypatch.setattr("distfactor.pipeline.execution_context.local_cluster", None)
    generate_planted_edges().to_parquet("edges.parquet")
    command_line = "info edges.parquet --workers 4 --rank"
    output = invoke_cli(f"{command_line} 16 --memory-limit 2GiB").stdout
    assert "4 × 1 thread(s), 2.00 GiB each" in output
    grid, block_width = re.search(r"grid +(\d × \d), \d+ blocks, (\d+) columns", output).groups()
    assert grid == "2 × 2"
    # On a 2 × 2 grid, each row crosses the network twice: as input, and as a partial sum.
    assert f"network per pass  {format_bytes(2 * 300 * int(block_width) * 8)}" in output
    assert "Increase --memory-limit" in invoke_cli(f"{command_line} 16 --memory-limit 100MB", expected_code=4).stderr
    assert "tol must be a fraction" in invoke_cli(f"{command_line} 16 --tol 0", expected_code=2).stderr


def test_vsp_command_chooses_rank_automatically(invoke_cli):
    generate_planted_edges(600, 3, 12_000).to_parquet("edges.parquet")
    invoke_cli("vsp edges.parquet --rank auto -o out")
    assert read_summary("out")["rank_choice"]["rank"] == 3
    assert list(pd.read_parquet("out/nodes.parquet")) == ["node", "factor", "z1", "z2", "z3"]
    assert "auto" in invoke_cli("vsp edges.parquet --rank many -o out", expected_code=2).stderr


def test_vsp_command_recovers_blocks_with_long_string_ids_under_600_mb_limit(invoke_cli):
    edges = generate_planted_edges(30_000, 3, 300_000)
    urls = f"https://example.org/{'a' * 100}/" + edges.astype(str)
    urls.to_parquet("edges.parquet", row_group_size=50_000)
    invoke_cli("vsp edges.parquet --rank 3 -o out --memory-limit 600MB")
    nodes = pd.read_parquet("out/nodes.parquet")
    assert sorted(nodes["node"]) == sorted({*urls["src"].tolist(), *urls["dst"].tolist()})
    assert read_summary("out")["graph"]["edges"] == scipy.sparse.triu(to_symmetric_matrix(edges)).nnz
    blocks = nodes["node"].str.rpartition("/")[2].astype(int) % 3
    assert pd.crosstab(nodes["factor"], blocks).max(axis=1).sum() > 0.99 * len(nodes)


def test_info_prints_properties_of_weighted_directed_graph(invoke_cli):
    Path("edges.txt").write_text("a b 2\na b 1\nb c -4\nc c 0.5\nx y 1\n")
    Path("nodes.txt").write_text("node\nalone\n")
    properties = parse_info_output(invoke_cli("info edges.txt --weight 3 --kind directed --nodes nodes.txt"))
    del properties["tiles"]
    assert properties == {
        "kind": "directed",
        "nodes": "6",
        "edges": "4",
        "self-loops": "1",
        "repeats merged": "1",
        "mean degree": f"{8.5 / 6:.4g}",
        "weights": "minimum -4, maximum magnitude 4",
        "ids": "string",
        "components": "3, the largest of 3 nodes",
    }


@pytest.mark.parametrize(
    ("options", "expected_singular_value"),
    [
        ("--no-weight", 1),
        ("--no-weight --repeats sum", 3),
        ("--weight --repeats sum", 10),
        ("--weight n --repeats max", 5),
        ("--weight N --kind directed", 7),
        ("--weight n --kind bipartite --delimiter ; --header --decimal , --no-quotes", 7),
    ],
)
def test_input_options_determine_edge_weights(invoke_cli, options, expected_singular_value):
    Path("edges.csv").write_text("a;b;n\n1;2;2\n1;2;5\n2;1;3\n")
    invoke_cli(f"svd edges.csv --rank 1 -o out --source a --target b {options}")
    assert read_summary("out")["singular_values"] == pytest.approx([expected_singular_value])


def test_svd_command_applies_filters_and_node_names(invoke_cli):
    generate_planted_edges().assign(day=[1, 2, 3, 4] * 1000).to_parquet("edges", partition_cols=["day"])
    Path("nodes.csv").write_text("id,name\n0,Zürich\n", "utf-8")
    invoke_cli("svd edges --rank 2 -o out --filter day>1 --filter day<4 --nodes nodes.csv --kind directed")
    selected_edges = pd.concat([generate_planted_edges()[1::4], generate_planted_edges()[2::4]])
    assert read_summary("out")["graph"]["edges"] == len(selected_edges.drop_duplicates())
    for table in ("nodes", "targets"):
        assert index_by_id(pd.read_parquet(f"out/{table}.parquet"))["name"].dropna().to_dict() == {0: "Zürich"}


@pytest.fixture
def input_files(invoke_cli):
    """Valid and invalid inputs, written to the working directory of `invoke_cli`."""
    edges = generate_planted_edges(30, edge_count=200)
    for directory in ("edges", "truncated", "occupied"):
        Path(directory).mkdir()
        edges.to_parquet(f"{directory}/part.parquet")
    Path("truncated/part.parquet").write_bytes(Path("edges/part.parquet").read_bytes()[:-9])
    edges.mask(edges.index.to_series() < 3).to_parquet("null.parquet")
    edges.assign(weight=[np.nan] * 2 + [1] * 198).to_parquet("nan.parquet")
    edges[:0].to_parquet("empty.parquet")
    edges.set_axis(["user_id", "item_id"], axis=1).to_parquet("ratings.parquet")
    Path("third.txt").write_text("1 2 5\n2 3 6\n")
    Path("both.csv").write_text("src,dst,weight\n1,2,5\n2,1,6\n")
    Path("words.csv").write_text("ann,bob\ncy,dee\n")


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_message"),
    [
        ("absent/ --rank 2 -o out", 7, "absent does not exist"),
        ("edges --rank 2 -o out --nodes absent.csv", 7, "absent.csv does not exist"),
        ("edges --rank 2 -o deep/er/out --source a", 2, "no column 'a'. Its columns are: src, dst"),
        ("null.parquet --rank 2 -o out", 2, "null.parquet has 3 null id(s) in column 'src'"),
        ("nan.parquet --rank 2 -o out", 2, "nan.parquet has 2 null, NaN or infinite weight(s) in column 'weight'"),
        ("truncated --rank 2 -o out", 2, "part.parquet is truncated"),
        ("empty.parquet --rank 2 -o out", 2, "The graph is empty"),
        ("edges --rank 0 -o out", 2, "rank must be an integer from 2"),
        ("edges --rank 31 -o out", 2, "rank=31 is out of range for a 30 × 30 matrix"),
        ("ratings.parquet --rank 2 -o out", 2, "--kind bipartite"),
        ("third.txt --rank 2 -o out", 2, "--weight 3 or --no-weight"),
        ("both.csv --rank 2 -o out", 2, "--repeats sum"),
        ("words.csv --rank 2 -o out", 2, "--header or --no-header"),
        ('edges --rank 2 -o out --delimiter "', 2, "without quotes"),
        ("edges --rank 2 -o occupied", 2, "contains unrelated files (part.parquet)"),
        ("edges --rank 2 -o third.txt", 2, "is a file"),
        ("edges --rank 2 -o third.txt/out", 2, "third.txt"),
        ("edges --rank 2 -o edges/out", 2, "is inside the input"),
        ("edges --rank 2 -o edges", 2, "is inside the input"),
        ("edges/* --rank 2 -o edges/out", 2, "is inside the input"),
        ("edges --rank 2 -o .", 2, "contains the input"),
        ("edges --rank 2 -o occupied/out --nodes occupied", 2, "is inside the input"),
        ("edges --rank 2 -o out --work-dir out/work", 2, "out/work is inside the output directory"),
        ("nosuch://edges --rank 2 -o out", 2, "Cannot open"),
    ],
)
def test_invalid_vsp_command_prints_one_error_and_writes_nothing(
    invoke_cli, input_files, arguments, expected_code, expected_message
):
    original_paths = sorted(Path().rglob("*"))
    result = invoke_cli(f"vsp --quiet {arguments}", expected_code=expected_code)
    assert result.stdout == "" and result.stderr.count("\n") == 1
    assert result.stderr.startswith("Error: ") and expected_message in result.stderr
    assert sorted(Path().rglob("*")) == original_paths


@pytest.mark.parametrize(
    "command_line",
    ["ingest truncated -o store", "ingest edges -o occupied", "ingest edges -o edges/store", "generate -o occupied"],
)
def test_invalid_ingest_or_generate_prints_one_error_and_writes_nothing(invoke_cli, input_files, command_line):
    original_paths = sorted(Path().rglob("*"))
    assert invoke_cli(command_line, expected_code=2).stderr.count("\n") == 1
    assert sorted(Path().rglob("*")) == original_paths


def test_output_is_replaced_only_by_successful_command(invoke_cli, input_files):
    invoke_cli("svd edges --rank 2 -o out --kind directed")
    original_summary = read_summary("out")
    invoke_cli("svd nan.parquet --rank 2 -o out", expected_code=2)
    assert read_summary("out") == original_summary
    invoke_cli("vsp edges --rank 3 -o out")
    assert read_summary("out")["method"] == "vsp" and not Path("out/targets.parquet").exists()


def test_damaged_store_exits_with_code_5(invoke_cli, input_files):
    invoke_cli("ingest edges -o store")
    min(Path("store").glob("tiles-*/*")).unlink()
    assert "is missing" in invoke_cli("svd store --rank 1 -o out", expected_code=5).stderr
    assert not Path("out").exists()


def test_input_error_in_subprocess_prints_no_traceback(input_files):
    process = run_command("vsp", "null.parquet", "--rank", 2, "-o", "out")
    assert (process.returncode, process.stdout) == (2, "")
    assert re.fullmatch(r"Error: .*3 null id\(s\).*\n", process.stderr)
