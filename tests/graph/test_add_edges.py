"""Adding edges to a stored graph gives the graph of both inputs."""

import pandas as pd
import pytest
from click.testing import CliRunner

import distfactor
from distfactor import InputError, add_edges, read_graph
from distfactor.cli import cli
from tests.support import read_entries


def generate_batches(rng):
    """Return two edge lists of the first and second of March, whose nodes and edges overlap."""
    return [
        pd.DataFrame(
            {
                "src": rng.integers(first_id, first_id + 90, 900),
                "dst": rng.integers(first_id, first_id + 90, 900),
                "price": rng.integers(-2, 9, 900) + 0.5,
                "day": day,
            }
        )
        for first_id, day in [(0, "2024-03-01"), (30, "2024-03-02")]
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "undirected"},
        {"kind": "undirected", "repeats": "sum"},
        {"kind": "directed", "weight": "price"},
        {"kind": "bipartite", "weight": "price", "repeats": "max"},
    ],
    ids=str,
)
def test_result_equals_graph_of_both_inputs(rng, request, options):
    if options["kind"] == "bipartite":
        request.getfixturevalue("client")
    old_edges, new_edges = generate_batches(rng)
    graph = add_edges(read_graph(old_edges, **options), new_edges)
    expected = read_graph(pd.concat([old_edges, new_edges]), **options)
    assert read_entries(graph) == read_entries(expected)
    assert (graph.shape, graph.facts.duplicate_count) == (expected.shape, expected.facts.duplicate_count)


def test_old_weights_decay_to_new_date(rng):
    old_edges, new_edges = generate_batches(rng)
    options = {"time": "day", "half_life": "3d"}
    old_graph = read_graph(old_edges, as_of="2024-03-02", **options)
    expected = read_graph(pd.concat([old_edges, new_edges]), as_of="2024-03-04", **options)
    assert read_entries(add_edges(old_graph, new_edges, as_of="2024-03-04")) == pytest.approx(read_entries(expected))
    with pytest.raises(InputError, match="decayed to 2024-03-02"):
        add_edges(old_graph, old_edges, as_of="2024-03-01")


def test_names_are_kept_and_integer_text_joins_string_ids(write_file):
    old_graph = read_graph(write_file("src,dst\nann,7\n", "old.csv"), nodes={"ann": "Ann", "eve": "Eve"})
    graph = add_edges(old_graph, write_file("src,dst\n7,8\n", "new.csv"), nodes=write_file("id,name\n7,Bond\n"))
    names = graph.nodes.compute().fillna("").set_index("node")["name"].to_dict()
    assert names == {"ann": "Ann", "eve": "Eve", "7": "Bond", "8": ""}
    assert set(read_entries(graph)) == {("ann", "7"), ("7", "ann"), ("7", "8"), ("8", "7")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "directed"}, "cannot change it"),
        ({"repeats": "sum"}, "was read with repeats=None"),
        ({"weight": "price", "repeats": None}, "Only one of"),
        ({"k_core": 2}, "new edges alone"),
        ({"source": "day", "target": "label"}, "all integers or all strings"),
    ],
)
def test_incompatible_edges_are_rejected(options, message):
    edges = pd.DataFrame({"src": [1], "dst": [2], "price": [3], "day": ["a"], "label": ["b"]})
    with pytest.raises(InputError, match=message):
        add_edges(read_graph(edges), edges, **options)


def test_ingest_appends_each_file_once(rng, tmp_path):
    def append(path, *options):
        return CliRunner().invoke(cli, ["ingest", str(path), "-o", str(tmp_path / "store"), "--append", *options])

    (tmp_path / "edges").mkdir()
    paths = [tmp_path / f"edges/{name}.parquet" for name in "abc"]
    for path, edges in zip(paths, generate_batches(rng), strict=False):
        edges.to_parquet(path)
    assert append(paths[0], "--repeats", "sum").exit_code == 0
    assert [append(paths[1]).exit_code for _ in range(2)] == [0, 0]
    expected = read_entries(read_graph(tmp_path / "edges", repeats="sum"))
    edges.to_parquet(paths[2])
    result = append(tmp_path / "edges")
    assert result.exit_code == 2 and "rows of 2 of the 3 files" in result.output
    assert read_entries(read_graph(tmp_path / "store")) == expected


def test_edges_are_added_to_stores_of_format_version_1(reference_data_directory):
    stores = sorted(path.parent for path in (reference_data_directory / "format-v1").rglob("graph.json"))
    assert stores
    for store in stores:
        graph = distfactor.read_graph(store)
        entries = read_entries(graph)
        source, target = next(iter(entries))
        edges = pd.DataFrame({"src": [source], "dst": [target], "weight": [2.0]})
        entries[source, target] += 2
        if graph.kind == "undirected":
            entries[target, source] = entries[source, target]
        assert read_entries(add_edges(store, edges)) == entries


def test_filtered_graph_does_not_count_its_file_twice(write_file):
    path = write_file("src,dst,weight\n1,2,5\n2,3,5\n3,1,5\n3,4,5\n", "edges.csv")
    graph = read_graph(path, min_degree=2)
    assert read_entries(add_edges(graph, path)) == read_entries(graph)


def test_weighted_matrix_file_is_not_added(write_file):
    path = write_file("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 2.5\n", "edges.mtx")
    with pytest.raises(InputError, match="is not an edge list"):
        add_edges(read_graph(path), path)
