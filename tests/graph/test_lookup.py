"""The neighbour index and the lookup of ids, against the edge lists that the graphs were read from."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import distfactor
from distfactor import DamagedFileError, InputError
from distfactor.graph.lookup import id_index, neighbor_index, record_files
from distfactor.graph.lookup.id_index import open_id_index
from tests.support import generate_planted_edges, read_entries


@pytest.fixture
def large_store_limits(monkeypatch):
    """Limits under which a small graph has indexes of several parts, which are read without a memory map."""
    monkeypatch.setattr(id_index, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(id_index, "_MIN_PART_ROWS", 37)
    monkeypatch.setattr(neighbor_index, "_MIN_PART_ENTRIES", 100)
    monkeypatch.setattr(record_files, "_MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(record_files, "_MAX_REQUEST_GAP_BYTES", 1000)


def assert_neighbors_match_entries(graph, node_limit=None):
    """Assert that `get_neighbors` lists the entries of the first `node_limit` rows and columns of `graph`, in order."""
    entries = read_entries(graph)
    for direction, step in (("out", 1), ("in", -1)):
        edges = sorted((*pair[::step], weight) for pair, weight in entries.items())
        nodes = sorted({edge[0] for edge in edges})[:node_limit]
        actual = graph.get_neighbors(nodes, direction=direction)[["node", "neighbor", "weight"]]
        assert [*actual.itertuples(index=False, name=None)] == [edge for edge in edges if edge[0] in nodes]


@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(["undirected", "directed", "bipartite"]),
    id_type=st.sampled_from([np.int32, np.int64, str]),
    is_weighted=st.booleans(),
)
def test_neighbors_match_matrix_entries(large_store_limits, seed, kind, id_type, is_weighted):
    rng = np.random.default_rng(seed)
    edges = pd.DataFrame(rng.integers(-60, 60, (300, 2)), columns=["src", "dst"]).astype(id_type)
    if is_weighted:
        edges["weight"] = rng.choice([1, -2.5, 0.1, 1e60], len(edges), p=[0.97, 0.01, 0.01, 0.01])
    with distfactor.configure(bucket_rows=16):
        assert_neighbors_match_entries(distfactor.read_graph(edges, kind=kind, repeats="max"))


def test_indexes_are_built_on_workers(client, large_store_limits):
    assert_neighbors_match_entries(distfactor.read_graph(generate_planted_edges(), kind="directed"))


def test_entries_hold_column_degrees_when_degrees_exceed_task_memory():
    with distfactor.configure(bucket_rows=64):
        graph = distfactor.read_graph(generate_planted_edges(), kind="directed")
    tiles = graph.rows.tiles
    batches = neighbor_index._iter_stripe_records(tiles, graph.columns.tiles, False, 500, tiles.rows.split(1)[0])
    words = np.concatenate([batch.data for batch in batches]).view(np.uint32).reshape(-1, 2)
    rows, columns, _ = tiles.load_rows(tiles.rows.split(1)[0]).to_coordinates()
    expected_columns = columns[np.lexsort((columns, rows))]
    assert_array_equal(words[:, 0], expected_columns)
    assert_array_equal(words[:, 1].view(np.float32), np.bincount(columns)[expected_columns])


def test_matrix_neighbors_are_row_indices():
    graph = distfactor.read_graph(np.array([[0, 2.0, 0], [2, 1, 0], [0, 0, 0]]))
    assert graph.get_neighbors([1, 2, "0", 1]).to_numpy().tolist() == [[1, 0, 2], [1, 1, 1], [0, 1, 2]]
    assert graph.get_neighbors([]).columns.tolist() == ["node", "neighbor", "weight"]
    with pytest.raises(InputError, match=r"no node 3, -1\. Example ids"):
        graph.get_neighbors([3, -1])
    with pytest.raises(InputError, match="direction must be"):
        graph.get_neighbors(0, direction="both")


@pytest.mark.parametrize("lookup", ["memory", "index", "scan"])
def test_names_resolve_unless_ambiguous(request, lookup):
    if lookup != "memory":
        request.getfixturevalue("large_store_limits")
    names = {node: f"name {node}" for node in range(290)} | {7: "twin", 8: "twin", 9: "10", 11: "é", 12: ""}
    graph = distfactor.read_graph(generate_planted_edges(), nodes=names)
    ids = open_id_index(graph.rows)
    rows = ids.find_rows(["name 5", np.int64(5), "10", "é", 12, "", "007", 300, None], should_scan=lookup == "scan")
    assert rows[5:].tolist() == [-1] * 4
    expected = {"node": [5, 5, 10, 11, 12], "name": ["name 5", "name 5", "name 10", "é", None]}
    assert pickle.loads(pickle.dumps(ids)).read_ids(rows[:5]).to_pydict() == expected
    with pytest.raises(InputError, match=r"'twin' is ambiguous: .* nodes 7, 8"):
        ids.find_rows(["twin"], should_scan=lookup == "scan")
    assert graph.get_neighbors("é").columns.tolist() == ["node", "name", "neighbor", "neighbor_name", "weight"]
    assert distfactor.local_community(graph, ["é", "name 5"], size=2).members == [5, 11]


@pytest.mark.parametrize("name", ["store", "bipartite-store"])
def test_index_is_kept_with_version_1_store(reference_data_directory, tmp_path, large_store_limits, monkeypatch, name):
    store = shutil.copytree(reference_data_directory / "format-v1" / name, tmp_path / name)
    for path in [store, *store.rglob("*")]:
        path.chmod(0o755)
    assert_neighbors_match_entries(distfactor.read_graph(store))
    with monkeypatch.context() as patch:
        patch.delattr(neighbor_index, "write_part")
        patch.delattr(id_index, "write_part")
        assert_neighbors_match_entries(distfactor.read_graph(store.rename(tmp_path / "moved")))
    distfactor.read_graph(tmp_path / "moved").save(tmp_path / "copy")
    distfactor.read_graph(tmp_path / "copy").save(tmp_path / "moved")
    assert_neighbors_match_entries(distfactor.read_graph(tmp_path / "moved"), 3)


def test_read_only_store_gets_temporary_index(tmp_path, large_store_limits, caplog):
    distfactor.read_graph(generate_planted_edges()).save(tmp_path / "store")
    archive = shutil.make_archive(tmp_path / "archive", "tar", tmp_path, "store")
    assert_neighbors_match_entries(distfactor.read_graph(f"tar://store::{archive}"), 20)
    assert "is read-only" in caplog.text


@pytest.mark.parametrize("max_resident_bytes", [0, 1 << 26])
def test_index_is_read_from_object_store(large_store_limits, monkeypatch, tmp_path, max_resident_bytes):
    monkeypatch.setattr(record_files, "_MAX_RESIDENT_BYTES", max_resident_bytes)
    graph = distfactor.read_graph(generate_planted_edges()).save(f"memory://{tmp_path.name}/store")
    assert_neighbors_match_entries(graph, 20)
    graph.directory.parent.remove()


def test_replaced_store_is_not_modified(tmp_path):
    graph = distfactor.read_graph(np.ones((3, 3))).save(tmp_path / "store")
    distfactor.read_graph(np.ones((4, 4))).save(tmp_path / "store")
    with pytest.raises(DamagedFileError, match="is missing"):
        graph.get_neighbors(0)
    assert len([*tmp_path.glob("store/tiles-*")]) == 1


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("records-00", lambda content: content[:-1]),
        ("records-00", lambda content: b"\x07" + content[1:]),
        ("records-00", lambda content: content[:-8] + b"\x7f" * 8),
        ("records-00", None),
        ("index.json", lambda content: content.replace(b": 3", b": 4", 1)),
        ("index.json", lambda content: content[:9]),
    ],
)
def test_damaged_index_raises(tmp_path, name, damage):
    distfactor.read_graph(np.ones((3, 3))).save(tmp_path / "store").get_neighbors(0)
    (path,) = tmp_path.glob(f"store/tiles-*/.indexes/neighbors-v1/{name}")
    content = path.read_bytes()
    path.unlink()
    if damage:
        path.write_bytes(damage(content))
    with pytest.raises(DamagedFileError, match="Delete that directory"):
        distfactor.read_graph(tmp_path / "store").get_neighbors([0, 1, 2])
    shutil.rmtree(path.parent)
    assert len(distfactor.read_graph(tmp_path / "store").get_neighbors([0, 1, 2])) == 9
