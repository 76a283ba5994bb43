"""Search, and the indexes that a result keeps, against scans of its tables."""

import pickle
import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import distfactor
from distfactor.hierarchy import member_index
from distfactor.results.indexes import block_table, text_search
from distfactor.results.indexes.store import IndexStore
from distfactor.results.result import Result
from distfactor.tables.partitioned_table import PartitionedTable
from tests.support import generate_planted_edges

TEXTS = st.text("aAé_ b1=東", max_size=7)


@pytest.fixture
def _small_blocks(monkeypatch):
    """Sizes with which the tests' tables have several blocks, partitions and batches."""
    monkeypatch.setattr(block_table, "_BLOCK_ROWS", 16)
    monkeypatch.setattr(block_table, "_SORT_PARTITION_BYTES", 2000)
    monkeypatch.setattr(text_search, "_BATCH_ROWS", 3)
    monkeypatch.setattr("distfactor.tables.sorted_selection._SAMPLES_PER_PARTITION", 1 << 16)
    monkeypatch.setattr("distfactor.tables.partitioned_table.ROW_GROUP_ROWS", 100)


def build_result(names):
    """Return a result whose nodes 0, 1, 2, … have `names`."""
    table = pa.table({"node": np.arange(len(names)), "name": pa.array(names, pa.large_string())})
    return Result({}, {"nodes": PartitionedTable.from_arrow(table)})


def normalize_text(text):
    return unicodedata.normalize("NFKD", text).replace("\u0301", "").lower().replace("_", " ")


@pytest.mark.usefixtures("_small_blocks")
@given(st.lists(TEXTS | st.none(), min_size=1, max_size=60), st.lists(TEXTS, max_size=5))
@example(["ab", "b a", "Éa", None, "", "=1", "a東b"], ["a", "ea", "=", "東B", "", "1"])
def test_search_finds_the_starts_of_words(names, queries):
    result = build_result(names)
    texts = {node: normalize_text(name) for node, name in enumerate(names) if name}
    for query in [*queries, *(name[1:3] for name in names[:3] if name)]:
        key = normalize_text(query).strip()
        prefix_matches = sorted((text.encode(), node) for node, text in texts.items() if key and text.startswith(key))
        word_matches = sorted(
            (text[start:].encode(), node)
            for node, text in texts.items()
            for start in [match.start() for match in re.finditer(r"(?<=[ =])[^ =]|(?<=.)東", text)]
            if key and text[start:].startswith(key)
        )
        id_matches = [node for node in range(len(names)) if str(node) == query.strip()]
        expected = [*dict.fromkeys(id_matches + [node for _, node in prefix_matches + word_matches])]
        for count in (2, 100):
            assert result.search_nodes(query, count)["node"].tolist() == expected[:count]


def test_search_verifies_text_beyond_the_length_of_a_key():
    result = build_result([f"a {'b' * 60}{suffix}" for suffix in "xyz"])
    assert result.search_nodes("b" * 60 + "y")["node"].tolist() == [1]


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("kind", ["undirected", "bipartite"])
def test_kept_indexes_give_the_same_answers_and_are_reused(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(member_index, "_MAX_SMALL_COMMUNITY_SIZE", 150)
    monkeypatch.setattr("distfactor.graph.lookup.id_index._MAX_IN_MEMORY_BYTES", 0)
    graph = distfactor.read_graph("n" + generate_planted_edges().astype(str), kind=kind)
    tree, factors = distfactor.hvsp(graph, granularity="coarse"), distfactor.vsp(graph, 3)
    side = "targets" if kind == "bipartite" else "nodes"

    def run_queries(tree, factors):
        members = [tree.get_members(vertex.path, count, side=side) for vertex in tree.tree for count in (7, 500)]
        members += [factors.get_members(factor, 7, side=side) for factor in (1, 3)]
        lookups = [factors.find_similar("n5", side=side), tree.get_nodes("n7"), tree.search_nodes("N1", side=side)]
        return [frame.compute() for frame in members] + lookups

    expected = run_queries(tree, factors)
    for _ in range(2):
        answers = run_queries(tree.keep_indexes(tmp_path), factors.keep_indexes(tmp_path))
        for answer, expected_answer in zip(answers, expected, strict=True):
            pd.testing.assert_frame_equal(answer, expected_answer)
        monkeypatch.setattr(
            "distfactor.engine.TaskExecutor.map",
            lambda _, name, function, items: [*map(function, items)] if name == "search-vectors" else pytest.fail(name),
        )


def test_kept_indexes_work_on_a_cluster(client, tmp_path):
    factors = distfactor.vsp(distfactor.read_graph("n" + generate_planted_edges().astype(str)), 3)
    indexed = factors.keep_indexes(tmp_path)
    assert indexed.search_nodes("n29", 3)["node"].tolist() == ["n29", "n290", "n291"]
    pd.testing.assert_frame_equal(indexed.get_members(2, 5).compute(), factors.get_members(2, 5).compute())


def test_damaged_manifest_is_reported_and_a_store_can_be_pickled(tmp_path):
    result = build_result(["a", "b"])
    result.keep_indexes(tmp_path).search_nodes("a")
    assert isinstance(pickle.loads(pickle.dumps(result.indexes)), IndexStore)
    (manifest_file,) = tmp_path.glob("*/node-text-v1/index.json")
    manifest_file.write_text(manifest_file.read_text().replace("2", "3", 1))
    with pytest.raises(distfactor.DamagedFileError, match="Delete its directory"):
        result.keep_indexes(tmp_path).search_nodes("a")


@pytest.mark.parametrize("is_weighted", [False, True])
def test_first_neighbors_are_the_heaviest_and_then_those_of_highest_degree(is_weighted, rng):
    edges = generate_planted_edges(40, 2, 400).query("src < dst").drop_duplicates()
    edges["weight"] = rng.integers(1, 4, len(edges)) if is_weighted else 1
    graph = distfactor.read_graph(edges)
    expected = graph.get_neighbors(range(5))
    expected["degree"] = expected["neighbor"].map(graph.get_degrees().compute().set_index("node")["degree"])
    expected = expected.sort_values(["node", "weight", "degree", "neighbor"], ascending=[True, False, False, True])
    expected = expected.groupby("node").head(4).drop(columns="degree").reset_index(drop=True)
    pd.testing.assert_frame_equal(graph.get_neighbors(range(5), count=4), expected)
