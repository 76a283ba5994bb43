"""The block-model generator."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from distfactor import InputError, generate, read_graph


def generate_edges_and_labels(directory, **options):
    """Run `generate` with `options` in `directory`, and return the edge table and each node's block label."""
    generate(directory, **options)
    return pd.read_parquet(directory), pd.read_parquet(directory / "_labels.parquet").set_index("node")["block"]


@pytest.mark.parametrize(
    ("model", "distances"),
    [("flat", 1 - np.eye(4)), ("tree", np.array([[0, 1, 2, 2], [1, 0, 2, 2], [2, 2, 0, 1], [2, 2, 1, 0]]))],
)
@pytest.mark.parametrize("ids", ["sequential", "random", "strings"])
def test_generate_block_counts_follow_model(tmp_path, model, distances, ids):
    edges, blocks = generate_edges_and_labels(
        tmp_path, nodes=1002, edges=30_001, model=model, ratio=0.35, ids=ids, files=3
    )
    assert (len(edges), len(list(tmp_path.glob("part-*")))) == (30_001, 3)
    assert blocks.index.is_unique and sorted(blocks.value_counts()) == [250, 250, 251, 251]
    assert (edges["src"] != edges["dst"]).all()
    counts = pd.crosstab(edges["src"].map(blocks), edges["dst"].map(blocks)).to_numpy()
    rates = 0.35**distances
    assert scipy.stats.chisquare(counts.ravel(), (rates / rates.sum()).ravel() * 30_001).pvalue > 0.001


def test_heavy_tailed_degrees_follow_capped_pareto_distribution(tmp_path):
    edges, _ = generate_edges_and_labels(tmp_path, nodes=10_000, edges=400_000, blocks=1, heavy_tails=True)
    weights = np.minimum(((np.arange(10**6) + 0.5) / 10**6) ** (-2 / 3), 100).reshape(10_000, -1).sum(axis=1)
    degrees = np.bincount(edges["src"], minlength=10_000)
    assert scipy.stats.chisquare(degrees, weights / weights.sum() * 400_000).pvalue > 0.001


def test_generated_bipartite_graph_is_read_as_bipartite(tmp_path):
    edges, source_blocks = generate_edges_and_labels(tmp_path, nodes=90, targets=30, edges=3000, blocks=3, ratio=0)
    target_blocks = pd.read_parquet(tmp_path / "_target_labels.parquet").set_index("node")["block"]
    assert (edges["src"].map(source_blocks) == edges["dst"].map(target_blocks)).all()
    graph = read_graph(tmp_path)
    assert (graph.kind, graph.shape, graph.edges) == ("bipartite", (90, 30), len(edges.drop_duplicates()))


def test_generate_output_depends_only_on_seed(tmp_path, request):
    expected, _ = generate_edges_and_labels(tmp_path, edges=500, files=4, random_state=1)
    other_seed_edges, _ = generate_edges_and_labels(tmp_path, edges=500, files=4, random_state=2)
    request.getfixturevalue("client")
    assert generate_edges_and_labels(tmp_path, edges=500, files=4, random_state=1)[0].equals(expected)
    assert not other_seed_edges.equals(expected)


def test_generate_manifest_records_options(tmp_path):
    options = {"nodes": 40, "targets": 20, "blocks": 2, "model": "tree", "ratio": 0.5, "heavy_tails": True}
    options |= {"ids": "random", "random_state": 3, "edges": 100}
    generate(tmp_path, **options)
    manifest = json.loads((tmp_path / "_generated.json").read_text())
    del manifest["files"]
    assert manifest == {"format": "distfactor generated graph", "version": 1, **options}


@pytest.mark.parametrize(
    "options",
    [
        {"nodes": 7},
        {"nodes": 3 * 10**9},
        {"blocks": 0},
        {"blocks": 3, "model": "tree"},
        {"edges": 0},
        {"ratio": -1},
        {"ratio": np.nan},
        {"targets": 0},
        {"targets": -1},
        {"files": 0},
        {"random_state": -1},
        {"ids": "uuid"},
    ],
)
def test_generate_rejects_invalid_options_without_writing(tmp_path, options):
    with pytest.raises(InputError):
        generate(tmp_path / "edges", **options)
    assert not list(tmp_path.iterdir())
