"""Saving and reopening of graph stores and results."""

import gc
import json
import shutil

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import distfactor
from distfactor import DamagedFileError, InputError, read_graph
from distfactor.storage.fingerprint import compute_fingerprint
from tests.graph.expected import build_expected_entries, build_table, read_names
from tests.support import generate_planted_edges, read_entries

EDGE_ROWS = [(f"n{index}", f"n{index * 7 % 150}", index + 0.1) for index in range(150)]


def edit_json(path, mutate):
    """Apply `mutate` to the content of the JSON file `path`, and write it back."""
    content = json.loads(path.read_text())
    mutate(content)
    path.write_text(json.dumps(content))


def read_file_contents(directory):
    """Return the bytes of every file under `directory`, keyed by relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def store(tmp_path):
    """The path of a saved directed graph store of `EDGE_ROWS`."""
    read_graph(build_table(EDGE_ROWS), kind="directed").save(tmp_path / "store")
    return tmp_path / "store"


@pytest.fixture
def result_directory(tmp_path):
    """The path of a saved rank-2 `svd` result."""
    distfactor.svd(generate_planted_edges(), 2).save(tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("kind", ["undirected", "directed", "bipartite"])
def test_store_is_relocatable_and_unmodified_by_reads(tmp_path, kind):
    with distfactor.configure(bucket_rows=40):
        graph = read_graph(build_table(EDGE_ROWS), kind=kind, repeats="sum", nodes={"isolated": "Ann"})
    graph.save(tmp_path / "store")
    metadata = graph.facts
    del graph
    gc.collect()
    moved_directory = (tmp_path / "store").rename(tmp_path / "moved [1] ü")
    expected_contents = read_file_contents(moved_directory)
    reopened_graph = read_graph(moved_directory)
    assert (reopened_graph.facts, read_entries(reopened_graph)) == (metadata, build_expected_entries(EDGE_ROWS, kind))
    assert read_names(reopened_graph.rows)["isolated"] == "Ann"
    distfactor.vsp(reopened_graph, 2)
    del reopened_graph
    gc.collect()
    assert read_file_contents(moved_directory) == expected_contents


def test_store_written_in_process_is_copied_on_cluster(store, tmp_path, request):
    request.getfixturevalue("client")
    assert read_entries(read_graph(store).save(tmp_path / "copy")) == build_expected_entries(EDGE_ROWS, "directed")


def test_node_order_matches_format_version_1():
    """The hash keys are part of the store format, so changing them requires a new format version."""
    node_orders = [
        read_graph(build_table([(a, b), (c, d)])).nodes["node"].compute().tolist() for a, b, c, d in ["abcd", range(4)]
    ]
    assert node_orders == [["a", "d", "c", "b"], [0, 3, 1, 2]]


def test_save_replaces_store_and_invalidates_open_graph(store):
    stale_graph = read_graph(store)
    assert read_entries(stale_graph.save(store)) == build_expected_entries(EDGE_ROWS, "directed")
    assert read_entries(read_graph(build_table([(1, 2)])).save(store)) == build_expected_entries([(1, 2)])
    with pytest.raises(DamagedFileError, match="missing"):
        read_entries(stale_graph)


@pytest.mark.parametrize("options", [{"kind": "undirected"}, {"weight": False}, {"nodes": ["x"]}])
def test_read_graph_rejects_ingest_options_for_store(store, options):
    with pytest.raises(InputError, match="Read the edges again"):
        read_graph(store, **options)


def test_unsupported_format_version_is_rejected(store, result_directory):
    for manifest_path, reopen in [
        (store / "graph.json", read_graph),
        (result_directory / "summary.json", distfactor.load),
    ]:
        edit_json(manifest_path, lambda content: content.update(version=2))
        with pytest.raises(InputError, match=r"version 2.*Upgrade"):
            reopen(manifest_path.parent)


def test_store_ignores_unknown_manifest_fields(store):
    def add_unknown_fields(manifest):
        records = {name: manifest[name] for name in ("graph", "rows", "columns")}
        for record in [manifest, *records.values(), manifest["rows"]["ids"]]:
            record["future_field"] = 1
        manifest["checksum"] = compute_fingerprint(records)

    expected_metadata = read_graph(store).facts
    edit_json(store / "graph.json", add_unknown_fields)
    graph = read_graph(store)
    assert graph.facts == expected_metadata
    assert read_entries(graph) == build_expected_entries(EDGE_ROWS, "directed")


@pytest.mark.parametrize(
    "mutate",
    [
        lambda manifest: manifest["reading"].update(weight=False),
        lambda manifest: manifest.pop("reading"),
        lambda manifest: manifest.pop("reading_checksum"),
    ],
    ids=["changed option", "no options", "no checksum"],
)
def test_store_detects_damaged_read_options(store, mutate):
    edit_json(store / "graph.json", mutate)
    with pytest.raises(DamagedFileError, match="fails its checksum"):
        read_graph(store)


def flip_bit(path):
    """Invert one bit of the file `path`, at a third of its length."""
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


DAMAGE_FUNCTIONS = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "bit flipped": flip_bit,
}


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
@pytest.mark.parametrize("pattern", ["graph.json", "tiles-*/*", "transposed-*/*", "nodes/*"])
def test_damaged_store_file_is_detected(store, damage, pattern):
    DAMAGE_FUNCTIONS[damage](min(store.glob(pattern)))
    with pytest.raises(DamagedFileError, match="store"):
        distfactor.svd(store, 2, degree_normalize=True).nodes.compute()


@pytest.mark.parametrize("field", ["version", "files", "type", "tables", "documents"])
def test_load_rejects_manifest_with_missing_field(result_directory, field):
    edit_json(result_directory / "summary.json", lambda content: content.pop(field))
    with pytest.raises(DamagedFileError, match=r"summary\.json is damaged"):
        distfactor.load(result_directory)


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_damaged_result_table_is_detected(result_directory, damage):
    DAMAGE_FUNCTIONS[damage](min(result_directory.glob("nodes.parquet/*")))
    with pytest.raises(DamagedFileError, match=r"nodes\.parquet"):
        distfactor.load(result_directory).nodes.compute()


def test_directories_of_another_format_are_neither_read_nor_replaced(store, result_directory, tmp_path):
    unrelated_directory = tmp_path / "unrelated"
    unrelated_directory.mkdir()
    for name in ("graph.json", "summary.json"):
        (unrelated_directory / name).write_text('{"nodes": []}')
    graph = read_graph(store)
    result = distfactor.load(result_directory)
    expected_contents = read_file_contents(tmp_path)
    for save, directory in [
        (graph.save, result_directory),
        (graph.save, unrelated_directory),
        (result.save, store),
        (result.save, unrelated_directory),
    ]:
        with pytest.raises(InputError, match="contains unrelated files"):
            save(directory)
    with pytest.raises(InputError, match="not a distfactor result"):
        distfactor.load(store)
    with pytest.raises(InputError, match="Its columns are: node, u1, u2"):
        read_graph(result_directory)
    with pytest.raises(InputError, match="contains the store"):
        read_graph(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        distfactor.load(tmp_path / "nonexistent")
    for reopen in (read_graph, distfactor.load):
        with pytest.raises(DamagedFileError, match="not written by distfactor"):
            reopen(unrelated_directory)
    assert read_file_contents(tmp_path) == expected_contents


def test_save_does_not_replace_result_with_extra_files(result_directory):
    (result_directory / "notes.txt").write_text("user notes")
    with pytest.raises(InputError, match=r"notes\.txt"):
        distfactor.svd(generate_planted_edges(), 1).save(result_directory)
    assert (result_directory / "notes.txt").read_text() == "user notes"


@pytest.mark.parametrize(("method", "kind"), [("svd", "undirected"), ("vsp", "undirected"), ("vsp", "bipartite")])
def test_result_round_trips_through_save_and_load(tmp_path, method, kind):
    graph = read_graph(generate_planted_edges(), kind=kind, nodes={-1: "isolated"})
    result = getattr(distfactor, method)(graph, 3)
    result.save(tmp_path / "first")
    distfactor.load(tmp_path / "first").save(tmp_path / "first")
    loaded = distfactor.load(shutil.move(tmp_path / "first", tmp_path / "out"))
    assert type(loaded) is type(result)
    assert {**loaded.summary, "timings": 0, "method": 0} == {**result.summary, "timings": 0, "method": 0}
    assert_array_equal(loaded.v.compute(), result.v.compute())
    expected = result.nodes.compute()
    pd.testing.assert_frame_equal(loaded.nodes.compute(), expected)
    table_path = tmp_path / "out" / "nodes.parquet"
    for actual in (
        pd.read_parquet(table_path),
        pq.read_table(table_path).to_pandas(),
        duckdb.read_parquet(str(table_path)).df(),
    ):
        assert list(actual.columns) == list(expected.columns)
        assert_array_equal(actual.iloc[:, [0, -1]], expected.iloc[:, [0, -1]])


def test_temporary_files_are_removed_only_after_lazy_result_is_collected(tmp_path):
    with distfactor.configure(work_dir=tmp_path):
        nodes = distfactor.svd(generate_planted_edges(), 2).nodes
    gc.collect()
    assert sorted(nodes["node"].compute()) == list(range(300))
    del nodes
    gc.collect()
    assert not list(tmp_path.iterdir())
