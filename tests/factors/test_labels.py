"""Every code path that assigns labels labels a node only if its loading reaches the minimum for a label."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distfactor
from distfactor.pipeline.continuity.factor_alignment import align_factors
from tests.support import generate_planted_edges, index_by_id

CLIQUE = range(9000, 9030)


def generate_edges_with_clique():
    """Return a sparse random graph on ids below 3000, with one edge in each direction to a clique.

    The clique produces one factor. A separate component of two planted blocks, on ids 5000 to 5299, produces two more.
    """
    endpoints = np.random.default_rng(0).integers(3000, size=(3000, 2))
    ring = [(node, (node + 1) % 3000) for node in range(3000)]
    clique = [(source, target) for source in CLIQUE for target in CLIQUE if source != target]
    edges = pd.DataFrame([*endpoints, *ring, *clique, (0, CLIQUE[0]), (CLIQUE[0], 0)], columns=["src", "dst"])
    return pd.concat([edges, generate_planted_edges(300, 2, 9000) + 5000])


def generate_heavy_tailed_edges(rng, node_count, block_count, edge_count):
    """Return edges of a degree-corrected block model with Pareto-distributed degrees."""
    propensities = np.minimum(1 + rng.pareto(1.5, node_count), node_count**0.5)
    source, target = rng.choice(node_count, (2, edge_count), p=propensities / propensities.sum())
    is_internal = rng.random(edge_count) < 0.7
    for block in range(block_count):
        members = np.arange(block, node_count, block_count)
        edge_mask = is_internal & (source % block_count == block)
        target[edge_mask] = rng.choice(members, edge_mask.sum(), p=propensities[members] / propensities[members].sum())
    return pd.DataFrame({"src": source, "dst": target})


def get_labels(frame):
    """Return the column `factor` of `frame`, indexed by node id, with 0 for unlabelled nodes."""
    return index_by_id(frame)["factor"].fillna(0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("undirected", {}),
        ("directed", {}),
        ("undirected", {"labels": "kmeans"}),
        ("directed", {"renormalize": True}),
        ("directed", {"degree_normalize": False}),
    ],
    ids=str,
)
def test_vsp_does_not_assign_clique_factor_to_distant_nodes(kind, options, tmp_path):
    edges = generate_edges_with_clique()
    distfactor.vsp(distfactor.read_graph(edges, kind=kind), 3, tol=1e-8, **options).save(tmp_path / "out")
    result = distfactor.load(tmp_path / "out")
    for side in ("nodes", "targets"):
        labels = get_labels(getattr(result, side))
        assert labels.loc[:2999].astype(bool).sum() < 10  # node 0 and its neighbours
        assert (labels.loc[5000:] > 0).all()
        transformed_labels = get_labels(result.transform(edges, side=side))
        assert transformed_labels.equals(labels.loc[transformed_labels.index])
    assert result.summary["unlabelled"] == (get_labels(result.nodes) == 0).sum()


def test_vsp_labels_ignore_centering_offset():
    edges = generate_edges_with_clique()
    result = distfactor.vsp(edges, 2, center=True, tol=1e-8)
    labels = get_labels(result.nodes)
    assert (labels == labels[CLIQUE[1]]).sum() < 40
    assert get_labels(result.transform(edges)).equals(labels)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["undirected", "directed"])
def test_vsp_labels_nodes_of_heavy_tailed_graphs(rng, kind, weighted):
    edges = generate_heavy_tailed_edges(rng, 8000, 4, 60_000)
    if weighted:
        edges["weight"] = rng.integers(1, 6, len(edges))
    result = distfactor.vsp(distfactor.read_graph(edges, kind=kind, repeats="max"), 4)
    for frame in (result.nodes, result.targets):
        nodes = index_by_id(frame)
        has_loadings = nodes.iloc[:, 1:].any(axis=1)
        assert nodes.loc[has_loadings, "factor"].notna().mean() >= 0.999
    assert "Warning" not in str(result)


def test_vsp_labels_low_degree_members_with_loadings_below_fixed_threshold():
    edges = generate_planted_edges(300, 3, 9000).query("src >= 30 or dst >= 30")
    edges["weight"] = np.where(edges.min(axis=1) < 30, 1e-3, 1)
    nodes = index_by_id(distfactor.vsp(distfactor.read_graph(edges, repeats="max"), 3).nodes)
    assert nodes.loc[:29, "z1":].abs().max(axis=None) < 0.01
    assert nodes.loc[:29, "factor"].tolist() == nodes.loc[30:59, "factor"].tolist()


def test_describe_reports_effective_sizes_and_localized_factor():
    result = distfactor.vsp(generate_edges_with_clique(), 3)
    loadings = result.Z.compute()
    expected = (loadings**2).sum(axis=0) ** 2 / (loadings**4).sum(axis=0)
    assert_allclose(result.get_effective_sizes()["nodes"], expected, rtol=1e-4)
    assert f"effective size in nodes: {' '.join(f'{size:.0f}' for size in expected)}" in str(result)
    warning = f"factor {expected.argmin() + 1} is localised"
    assert warning in str(result)
    assert warning in result._repr_html_()


@pytest.mark.parametrize("labels", ["argmax", "kmeans"])
@pytest.mark.parametrize("kind", ["undirected", "directed"])
def test_align_factors_permutes_sizes_and_label_thresholds(kind, labels):
    edges = generate_edges_with_clique()
    result = distfactor.vsp(distfactor.read_graph(edges, kind=kind), 3, tol=1e-8, labels=labels)
    reweighted_edges = edges.assign(weight=np.where(edges["src"] >= CLIQUE[0], 0.2, 1))
    previous_result = distfactor.vsp(distfactor.read_graph(reweighted_edges, kind=kind, repeats="max"), 3)
    aligned_result, _ = align_factors(result, previous_result)
    assert aligned_result.summary["factor_sizes"] != result.summary["factor_sizes"]
    loadings = aligned_result.Z.compute()
    assert_allclose(
        aligned_result.get_effective_sizes()["nodes"], len(loadings) ** 2 / (loadings**4).sum(axis=0), rtol=1e-4
    )
    for side in ("nodes", "targets"):
        transformed_labels = get_labels(aligned_result.transform(edges, side=side))
        assert transformed_labels.equals(get_labels(getattr(aligned_result, side)).loc[transformed_labels.index])


def test_pairs_plot_draws_unlabeled_nodes_as_separate_series():
    result = distfactor.vsp(generate_edges_with_clique(), 3, tol=1e-8)
    figure = distfactor.plot.pairs(result, points=10_000)
    # Each node is drawn in three panels.
    unlabeled_count, *labeled_counts = (len(line.get_xdata()) // 3 for line in figure.axes[0].lines)
    assert unlabeled_count > 0
    assert sorted(labeled_counts) == sorted(result.summary["factor_sizes"])


def test_vsp_leaves_web_pages_with_negligible_loadings_unlabeled(reference_data_directory):
    result = distfactor.vsp(
        distfactor.read_graph(reference_data_directory / "graphs" / "cnr-2000.tsv.gz", kind="directed"), 16
    )
    for frame in (result.nodes, result.targets):
        labeled = index_by_id(frame).dropna(subset="factor")
        assert labeled.iloc[:, 1:].abs().max(axis=1).min() >= 0.01
    assert result.summary["factor_sizes"][-1] < 1000  # a 76 × 78 submatrix of pages, and its in-neighbours
    assert "localised" in str(result)
