"""UUID ids keep their type in every result, and match their text form in node lists and seeds."""

import uuid

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distfactor
from distfactor import InputError, read_graph
from tests.support import generate_planted_edges

IDS = [uuid.UUID(bytes=np.random.default_rng(index).bytes(16)) for index in range(90)]


@pytest.fixture(scope="module")
def edges_path(tmp_path_factory):
    """A Parquet file of edges among `IDS`, with the UUID logical type and no Arrow metadata, as DuckDB writes it."""
    edges = generate_planted_edges(len(IDS), edge_count=1500)
    table = pa.table({name: pa.array([IDS[index] for index in edges[name]], pa.uuid()) for name in edges})
    pq.write_table(table, path := tmp_path_factory.mktemp("uuids") / "edges.parquet", store_schema=False)
    return path


@pytest.mark.parametrize(
    ("method_name", "options"),
    [
        ("vsp", {"rank": 3}),
        ("hvsp", {}),
        ("hitting_times", {"seeds": [IDS[0], str(IDS[3])]}),
        ("local_community", {"seeds": [str(IDS[0]), str(IDS[3]).upper()], "size": 30}),
    ],
)
def test_results_have_uuid_ids(edges_path, tmp_path, method_name, options):
    store = read_graph(edges_path).save(tmp_path / "store")
    result = getattr(distfactor, method_name)(store, **options)
    result.save(tmp_path / "out")
    for nodes in (result.nodes, distfactor.load(tmp_path / "out").nodes):
        assert {IDS[0], IDS[3]} <= set(nodes["node"].compute()) <= set(IDS)
    query = f"select distinct node from '{tmp_path}/out/nodes.parquet/*.parquet' join '{edges_path}' on node = src"
    assert (IDS[0],) in duckdb.sql(query).fetchall()


def test_text_node_list_matches_uuid_ids(edges_path, write_file):
    graph = read_graph(edges_path, nodes=write_file(f"id,name,age\n{IDS[0]},Ann,30\n{uuid.UUID(int=1)},Bob,40\n"))
    nodes = graph.nodes.compute().dropna()
    assert set(nodes.itertuples(index=False)) == {(IDS[0], "Ann", 30), (uuid.UUID(int=1), "Bob", 40)}
    with pytest.raises(InputError, match="Some ids are UUIDs"):
        read_graph(edges_path, nodes=write_file("id\nann\n"))


def test_dataframe_of_uuid_objects_keeps_them():
    graph = read_graph(pd.DataFrame({"src": IDS[:2], "dst": IDS[1:3]}))
    assert set(graph.nodes["node"].compute()) == set(graph.to_networkx()) == set(IDS[:3])


def test_other_binary_ids_of_16_bytes_stay_bytes():
    ids = pa.array([node.bytes for node in IDS[:2]], pa.binary(16))
    assert set(read_graph(pa.table({"src": ids[:1], "dst": ids[1:]})).nodes["node"].compute()) == set(ids.to_pylist())
