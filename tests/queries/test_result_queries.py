"""Lookups, members, similar nodes, recommendations and predictions, against pandas and scikit-learn."""

import uuid

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity

import distfactor
from distfactor import InputError
from distfactor.estimators import HVSP
from distfactor.graph.node_tables.shuffle_join import align_table
from distfactor.graph.node_tables.sources import NodeTable
from distfactor.pipeline.continuity.community_ids import assign_community_ids
from distfactor.results.indexes.store import IndexStore
from distfactor.results.row_finder import RowFinder
from distfactor.results.similarity.vector_index import VectorIndex
from distfactor.storage.arrow import ROW_GROUP_ROWS, to_arrow
from distfactor.storage.location import Location
from distfactor.storage.section_file import SectionFile
from distfactor.tables import sorted_selection
from distfactor.tables.id_hashing import hash_ids
from distfactor.tables.partitioned_table import PartitionedTable, append_matrix, make_column_names
from tests.support import generate_planted_edges, index_by_id, to_symmetric_matrix

EDGES = generate_planted_edges(600, 3, 9000)
# Nodes 600 and 601 have no edges, and share a name.
NODES = pd.DataFrame({"node": range(602), "name": [f"n{min(node, 600)}" for node in range(602)]}).assign(
    age=lambda frame: frame["node"] % 50
)


def split_table(table, partition_count):
    """Return the Arrow `table` as a `PartitionedTable` with `partition_count` partitions."""
    lengths = tuple(len(part) for part in np.array_split(np.arange(len(table)), partition_count))
    return PartitionedTable(PartitionedTable.from_arrow(table).read, lengths)


def check_top_rows(answer, score_name, scores, count):
    """Check that `answer` has the `count` largest values of each row of the DataFrame `scores`, which may have NaN."""
    assert list(answer["query"].unique()) == list(scores.index)
    for query, rows in answer.groupby("query"):
        np.testing.assert_allclose(rows[score_name], scores.loc[query].nlargest(count), atol=1e-12)
        np.testing.assert_allclose(rows[score_name], scores.loc[query, rows["node"]], atol=1e-12)
        assert rows["node"].is_unique


@pytest.fixture(scope="module")
def graph():
    return distfactor.read_graph(EDGES, nodes=NODES)


@pytest.fixture(scope="module")
def factors(graph):
    return distfactor.vsp(graph, 3)


@pytest.fixture(scope="module")
def hierarchy(graph):
    return distfactor.hvsp(graph)


@given(seed=st.integers(0, 1000), width=st.integers(1, 9), count=st.integers(1, 40), is_cosine=st.booleans())
def test_vector_search_equals_brute_force(seed, width, count, is_cosine):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([30, 30_000]))
    vectors = rng.normal(size=(row_count, width)) ** 3 * (rng.random((row_count, 1)) < 0.9)
    vectors = vectors.astype(np.float32) if seed % 2 else vectors
    table = append_matrix(pa.table({"node": rng.permutation(row_count)}), make_column_names("z", width), vectors)
    index = VectorIndex.open(IndexStore(len(table)), split_table(table, 2), make_column_names("z", width), is_cosine)
    queries = rng.normal(size=(5, width))
    scores = cosine_similarity(queries, vectors.astype(float)) if is_cosine else queries @ vectors.T
    if is_cosine:
        scores[:, ~vectors.any(axis=1)] = -np.inf
    excluded_rows = scores.argmax(axis=1)
    scores[np.arange(5), excluded_rows] = -np.inf
    matches = index.search(queries, count, np.arange(5), excluded_rows)
    np.testing.assert_allclose(matches.scores, scores[matches.queries, matches.rows], atol=1e-12)
    assert len(set(zip(matches.queries, matches.rows, strict=True))) == len(matches.rows)
    for query, query_scores in enumerate(scores):
        expected = np.sort(query_scores[np.isfinite(query_scores)])[-count:]
        np.testing.assert_allclose(np.sort(matches.scores[matches.queries == query])[-count:], expected, atol=1e-12)


def test_equal_similarities_are_ordered_by_id(rng):
    ids = [f"id{number:04d}" for number in rng.permutation(3000)]
    table = pa.table({"node": ids, "u1": np.full(3000, 0.3), "u2": np.full(3000, 0.7)})
    result = distfactor.SVDResult({"singular_values": [2, 1]}, {"nodes": split_table(table, 2)})
    assert list(result.find_similar("id0001", 3)["node"]) == ["id0000", "id0002", "id0003"]


@pytest.mark.parametrize("kind", ["undirected", "bipartite"])
def test_factor_queries_match_dense_computation(kind, execution_backend, tmp_path):
    edges = generate_planted_edges(150, 3, 1500)
    graph = distfactor.read_graph(edges, kind=kind)
    with distfactor.configure(bucket_rows=None):  # only the queries need to run on the workers
        distfactor.vsp(graph, 3).save(tmp_path / "result")
    result = distfactor.load(tmp_path / "result")
    nodes, targets = index_by_id(result.nodes), index_by_id(result.targets)
    queries = [7, 149, 0]
    for side, frame, prefix in [("nodes", nodes, "z"), ("targets", targets, "y")]:
        loadings = frame.filter(like=prefix)
        scores = pd.DataFrame(cosine_similarity(loadings.loc[queries], loadings), queries, frame.index)
        scores = scores.mask(np.equal.outer(queries, frame.index.to_numpy()))
        check_top_rows(result.find_similar(queries, 6, side=side), "similarity", scores, 6)
        expected_members = frame.loc[frame["factor"] == 2, f"{prefix}2"].sort_values(key=np.abs, ascending=False)
        members = result.get_members(2, side=side).compute()
        assert list(zip(members["node"], members["loading"], strict=True)) == list(expected_members.items())
        assert result.get_nodes(queries, side=side).set_index("node").equals(frame.loc[queries])

    scores = nodes.filter(like="z").loc[queries] @ result.B @ targets.filter(like="y").T.to_numpy()
    scores = scores.set_axis(targets.index, axis=1)
    is_known = pd.crosstab(edges["src"], edges["dst"]).reindex(index=range(150), columns=range(150), fill_value=0) > 0
    if kind == "undirected":
        scores = scores.mask(np.equal.outer(queries, targets.index.to_numpy()))
        is_known |= is_known.T.to_numpy()
    check_top_rows(result.recommend_targets(queries), "score", scores, 10)
    later_edges = pd.concat([edges, pd.DataFrame({"src": [7, 999], "dst": [999, 7]})])  # shifts the rows
    for known_edges in (graph, later_edges):
        answer = result.recommend_targets(queries, 8, known_edges)
        check_top_rows(answer, "score", scores.mask(is_known.loc[queries]), 8)


def test_svd_recommends_by_low_rank_approximation(rng):
    matrix = rng.random((20, 12))
    u, singular_values, vt = np.linalg.svd(matrix)
    answer = distfactor.svd(matrix, 3, tol=1e-10).recommend_targets(4, 100)
    expected = pd.Series(u[4, :3] * singular_values[:3] @ vt[:3]).sort_values(ascending=False)
    assert list(answer["node"]) == list(expected.index)
    np.testing.assert_allclose(answer["score"], expected, atol=1e-7)


def test_queries_accept_names_and_tables(factors):
    expected = factors.find_similar([5, 9])
    assert list(expected.columns) == ["query", "query_name", "node", "name", "similarity"]
    for nodes in (["n5", "9", 5], pd.DataFrame({"node": [5, 9]}), np.array([5, 9])):
        pd.testing.assert_frame_equal(factors.find_similar(nodes), expected)
    assert factors.find_similar(factors.get_members(1, 2), 1).shape[0] == 2
    assert factors.find_similar(600).empty and factors.find_similar([]).empty and factors.get_nodes([]).empty
    assert len(factors.find_similar(5, 10**6)) == 599


@pytest.mark.parametrize(
    ("method_name", "arguments", "message"),
    [
        ("get_nodes", ["n600"], "ambiguous"),
        ("find_similar", [[1, 777]], "no node 777"),
        ("find_similar", [1, 0], "count must be"),
        ("get_members", [4], "community must be an integer from 1 to 3"),
    ],
)
def test_invalid_queries_are_rejected(factors, method_name, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(factors, method_name)(*arguments)


def test_lookup_by_id_reads_one_row_group(tmp_path, monkeypatch):
    ids = np.arange(6 * ROW_GROUP_ROWS) * 7
    ids = ids[np.argsort(hash_ids(to_arrow(ids), 0))]
    directory = Location.from_url(tmp_path)
    table = PartitionedTable.open(directory, split_table(pa.table({"node": ids}), 2).write(directory))
    result = distfactor.SVDResult({"singular_values": []}, {"nodes": table})
    read_groups = []
    read_row_groups = pq.ParquetFile.read_row_groups

    def record_row_groups(file, indices, *arguments, **options):
        read_groups.append(indices)
        return read_row_groups(file, indices, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", record_row_groups)
    node = ids[9 * ROW_GROUP_ROWS // 2]
    assert list(result.get_nodes(node)["node"]) == [node]
    assert read_groups == [[1], [1]]  # the probe of the ids, and the row
    boundary_rows = [0, ROW_GROUP_ROWS - 1, ROW_GROUP_ROWS, 3 * ROW_GROUP_ROWS, len(ids) - 1]
    assert list(RowFinder(table).find_rows([*ids[boundary_rows], 1])) == [*boundary_rows, -1]
    unordered_table = split_table(pa.table({"node": np.sort(ids)}), 2)
    assert list(RowFinder(unordered_table).find_rows([7 * 500_000])) == [500_000]


def test_lookup_returns_row_of_each_walk_query(graph):
    result = distfactor.hitting_times(graph, queries={"a": [1], "b": [2]})
    rows = result.get_nodes(["n2", 1])
    assert list(zip(rows["node"], rows["query"], rows["hitting_time"] == 0, strict=True)) == [
        (2, "a", False),
        (2, "b", True),
        (1, "a", True),
        (1, "b", False),
    ]
    with pytest.raises(InputError, match="no node 'x'"):
        result.get_nodes("x")


def test_attributes_are_joined_to_results(graph, factors, hierarchy):
    subgraph_factors = distfactor.vsp(graph.extract_subgraph(range(300)), 3)
    for result, attributes in [(factors, graph), (subgraph_factors, graph), (factors, NODES[["name", "age"]][:600])]:
        joined = index_by_id(result.join_attributes(attributes))[:600]
        assert list(joined.columns) == ["name", "factor", "z1", "z2", "z3", "age"]
        assert list(joined["age"]) == list(joined.index % 50)
    communities = index_by_id(subgraph_factors.join_attributes(hierarchy))["community"]
    assert communities.equals(index_by_id(hierarchy.nodes)["community"][:300])


def test_join_matches_pandas_across_partitions(rng):
    nodes = NODES[:600].sample(frac=1, random_state=0)
    listed = nodes.sample(400, random_state=1)
    keys = np.where(rng.random(400) < 0.5, listed["name"], listed["node"].astype(str))
    table = pd.DataFrame({"node": [*keys, "unknown"], "age": [*listed["age"], 0]})
    ids = split_table(pa.Table.from_pandas(nodes[["node", "name"]], preserve_index=False), 4)
    aligned = align_table(ids, NodeTable.open(dd.from_pandas(table, 3)), ["age"])
    assert aligned[1:] == (400, 1, "unknown", None)
    expected = [listed["age"].get(node) for node in nodes["node"]]
    assert aligned.table.read_rows(0, 600)["age"].to_pylist() == expected


@pytest.mark.parametrize("solver", ["push", "exact"])
def test_local_result_answers_lookups(graph, solver):
    result = distfactor.local_community(graph, seeds=[0, 3, 6], solver=solver)
    expected = index_by_id(result.nodes).loc[[3, 601]]
    assert result.get_nodes(["n3", 601]).set_index("node").to_dict() == expected.to_dict()
    assert list(distfactor.evaluate_partition(graph, result).communities["size"]) == [602 - result.size, result.size]


def test_tree_members_are_sorted_at_every_level(hierarchy, monkeypatch):
    monkeypatch.setattr(sorted_selection, "PARTITION_ROWS", 128)
    nodes = hierarchy.nodes.compute()
    for vertex in hierarchy.tree:
        members = hierarchy.get_members(vertex.path).compute()
        expected = nodes[nodes["community"].str.startswith(vertex.path)]
        assert sorted(members["node"]) == sorted(expected["node"])
        assert list(members["node"][:10]) == [record["node"] for record in vertex.top]
        resorted = members.sort_values(["importance", "degree", "node"], ascending=[False, False, True])
        assert list(resorted["node"]) == list(members["node"])
        assert list(hierarchy.get_members(vertex.path, 7)["node"]) == list(members["node"][:7])
    assert hierarchy.get_members("r").npartitions > 2
    for community in ("r01010101", "x", 3):
        with pytest.raises(InputError, match="no community"):
            hierarchy.get_members(community)


def test_bipartite_tree_answers_for_both_sides():
    graph = distfactor.read_graph(EDGES, kind="bipartite")
    result = distfactor.hvsp(graph)
    evaluation = distfactor.evaluate_partition(graph, result)
    assert evaluation.modularity == pytest.approx(result.summary["modularity"])
    assert evaluation.communities["size"].sum() == 1200
    sides = {"nodes": index_by_id(result.nodes)["community"], "targets": index_by_id(result.targets)["community"]}
    for side, other_side, columns in [("nodes", "targets", ["src", "dst"]), ("targets", "nodes", ["dst", "src"])]:
        path = sides[other_side][1]
        members = result.get_members(path, side=other_side).compute()["node"]
        assert sorted(members) == list(sides[other_side].index[sides[other_side] == path])
        # The new node's id is also that of a fitted node on each side.
        new_edges = pd.DataFrame({columns[0]: 0, columns[1]: members[:3]})
        predictions = result.predict(new_edges, side=side).compute()
        assert predictions.to_dict("records") == [{"node": 0, "community": path, "weight_fraction": 1.0}]


def test_uuid_ids_are_returned_and_accepted():
    graph = distfactor.read_graph(EDGES.map(lambda number: uuid.UUID(int=number)))
    result = distfactor.vsp(graph, 3)
    members = result.get_members(1)
    answer = result.find_similar(members.head(1))
    assert {node.int % 3 for node in [*answer["query"], *answer["node"]]} == {members.head(1)["node"][0].int % 3}
    assert graph.extract_subgraph(members).shape[0] == len(members)
    assert not result.recommend_targets(str(answer["node"][0]), graph=graph.extract_subgraph(members)).empty


def test_members_are_found_by_community_id(hierarchy):
    numbered_hierarchy, _, _ = assign_community_ids(hierarchy, None, 1)
    nodes = numbered_hierarchy.nodes.compute()
    expected = nodes.loc[nodes["community_id"] == 2, "node"]
    assert sorted(numbered_hierarchy.get_members(2)["node"]) == sorted(expected) != []


def test_client_reads_no_rows_for_distributed_operations(client, monkeypatch, tmp_path):
    graph = distfactor.read_graph(EDGES, nodes=NODES)
    with distfactor.configure(bucket_rows=None):
        factors = distfactor.vsp(graph, 3)
    client_row_counts = []
    read_rows = PartitionedTable.read_rows

    def record_row_count(table, start, stop, columns=None):
        client_row_counts.append(stop - start)
        return read_rows(table, start, stop, columns)

    monkeypatch.setattr(PartitionedTable, "read_rows", record_row_count)
    monkeypatch.delattr(SectionFile, "read")  # in this process only
    assert graph.extract_subgraph(factors.get_members(1)).shape[0] == factors.summary["factor_sizes"][0]
    assert distfactor.evaluate_partition(graph, factors, "age").unlabelled == 2
    assert graph.get_degrees(weighted=False)["degree"].sum().compute() == 2 * len(graph.to_edge_table())
    graph.contract_communities(factors).to_graphml(tmp_path / "communities.graphml")
    assert not any(client_row_counts)


def test_saved_tree_predicts_like_the_estimator(execution_backend, tmp_path):
    matrix = to_symmetric_matrix(EDGES).tocsr()
    with distfactor.configure(bucket_rows=None):  # only the queries need to run on the workers
        estimator = HVSP().fit(matrix[:500, :500])
    estimator.result_.save(tmp_path / "tree")
    result = distfactor.load(tmp_path / "tree")
    expected = np.array(estimator.communities_)[estimator.predict(matrix[500:, :500])]
    assert len(set(expected)) == 3
    assert list(result.predict(matrix[500:, :500]).compute()["community"]) == list(expected)

    new_edges = pd.concat([EDGES[EDGES.max(axis=1) >= 500], pd.DataFrame({"src": [900], "dst": [901]})])
    predictions = index_by_id(result.predict(new_edges))
    assert list(predictions.index) == [*range(500, 600), 900, 901]
    assert list(predictions["community"][:100]) == list(expected)
    assert predictions["community"][100:].isna().all()
    expected_fractions = estimator.transform(matrix[500:, :500])[range(100), estimator.predict(matrix[500:, :500])]
    np.testing.assert_allclose(predictions["weight_fraction"][:100], expected_fractions)
    assert set(result.predict(new_edges, depth=1)["community"].dropna()) == {"r0", "r1"}

    leaf = result.tree.leaves[0]
    assert list(result.get_members(leaf.path).compute()["node"][:10]) == [record["node"] for record in leaf.top]
