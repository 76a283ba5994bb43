"""The report's title, input, quality figures, labels and layout, and the notebook view of a vertex."""

import dataclasses
import os
import pickle
import re

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import distfactor
from distfactor.pipeline.continuity.factor_alignment import (
    SignedPermutation,
    _permute_vsp_result,
)
from distfactor.viz.html import page as page_module
from distfactor.viz.html.page import render_report
from tests.support import generate_planted_edges, invoke_command

SCRIPT_TAG = "<script>alert(1)</script>"
# Block b has the feature FEATURES[b]. None has a space, at which a browser would break it.
FEATURES = [SCRIPT_TAG, "subject.Geography." * 8, "w" * 300, "plain"]


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    """Omit the figures, which take most of a report's time and are tested elsewhere."""
    monkeypatch.setattr(page_module, "run_parallel", lambda *_: [])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with edges, in which node i is in block i mod 4, their features, and results of vsp and hvsp."""
    directory = tmp_path_factory.mktemp("report-content")
    edges = generate_planted_edges(400, 4, 6000)
    edges[edges["src"] != edges["dst"]].to_parquet(directory / "links.parquet")
    os.utime(directory / "links.parquet", (1_700_000_000, 1_700_000_000))
    pd.DataFrame({"src": range(400), "dst": FEATURES * 100}).to_parquet(directory / "features.parquet")
    graph = distfactor.read_graph(directory / "links.parquet")
    distfactor.vsp(graph, 4).save(directory / "vsp")
    distfactor.hvsp(graph).save(directory / "hvsp")
    return directory


def read_quality(html):
    """Return the value of each quality figure in the report `html`, by name."""
    return {name: value for value, name in re.findall(r"<div><b>([^<]*)</b> <span>([^<]*)</span><p>", html)}


def read_groups(directory, method, column):
    """Return the NetworkX graph of the edges, and the node sets of each value of `column` in the result `method`."""
    network = nx.from_pandas_edgelist(pd.read_parquet(directory / "links.parquet"), "src", "dst")
    return network, pd.read_parquet(directory / method / "nodes.parquet").groupby(column)["node"].agg(set).tolist()


def test_quality_of_communities_matches_networkx(directory):
    network, groups = read_groups(directory, "hvsp", "community")
    result = distfactor.load(directory / "hvsp")
    expected_quality = {
        "modularity": f"{nx.community.modularity(network, groups):.3f}",
        "edges within a community": f"{nx.community.partition_quality(network, groups)[0]:.1%}",
        "median conductance": f"{np.median([nx.conductance(network, group) for group in groups]):.2f}",
        "median size": "100",
    }
    assert expected_quality.items() <= read_quality(render_report(result)).items()
    del result.summary["modularity"], result.summary["code_length"], result.summary["graph"]["input"]  # as in 0.1.0
    html = render_report(result)
    assert read_quality(html) == expected_quality and "<h1>Communities</h1>" in html


def test_edges_within_factors_match_networkx(directory):
    network, groups = read_groups(directory, "vsp", "factor")
    html = render_report(distfactor.load(directory / "vsp"), directory / "links.parquet")
    coverage = nx.community.partition_quality(network, groups)[0]
    assert read_quality(html)["edges within a factor"] == f"{coverage:.1%}"
    assert f"these degrees give {coverage - nx.community.modularity(network, groups):.1%}" in html


@pytest.mark.parametrize("method", ["vsp", "hvsp"])
def test_title_input_and_long_labels_are_text_and_fit_the_page(method, directory, tmp_path, page_opener):
    title = f"{SCRIPT_TAG} {'t' * 200}"
    options = ["--title", title, "--features", directory / "features.parquet", "-o", tmp_path / "page.html"]
    invocation = invoke_command("report", directory / method, *options)
    assert invocation.returncode == 0, invocation.stderr
    page = page_opener(tmp_path / "page.html")
    assert page.inner_text("h1") == title and page.title().startswith(title)
    assert page.locator(".details bdi").all_inner_texts() == ["links.parquet", "2023-11-14 22:13 UTC", method]
    assert set(FEATURES) <= {label.split(", ")[0] for label in page.locator(".label:visible").all_inner_texts()}
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        right_edges = page.eval_on_selector_all(
            "h1, .chip, .label", "elements => elements.map(element => element.getBoundingClientRect().right)"
        )
        assert len(right_edges) > 20 and max(right_edges) <= width


def test_default_title_names_result_and_input(directory):
    assert "<h1>Factors of links.parquet</h1>" in render_report(distfactor.load(directory / "vsp"), title=" ")
    result = distfactor.local_community(directory / "links.parquet", [0, 4, 8])
    html = render_report(result)
    assert "<h1>Local community in links.parquet</h1>" in html
    seed_cell = re.search(r'class="list" data-heading="seeds">(.*?)</td>', html, re.DOTALL)[1]
    assert sorted(re.findall(r"<bdi>(\d+)", seed_cell)) == ["0", "4", "8"]
    with pytest.raises(distfactor.InputError, match="Omit features"):
        render_report(result, features=directory / "features.parquet")


def get_expected_labels(result):
    """Return the feature of the block of each factor's top node."""
    return [FEATURES[node % 4] for node in result.hubs(1)["node"]]


def test_factor_labels_follow_their_factors(directory):
    result = distfactor.load(directory / "vsp")
    assert result.factor_labels == [None] * 4
    result = result.labelled(directory / "features.parquet", 1)
    assert result.factor_labels == get_expected_labels(result)
    permuted_result = _permute_vsp_result(result, result, SignedPermutation(np.array([2, 0, 3, 1]), np.ones(4)))
    assert permuted_result.factor_labels == get_expected_labels(permuted_result) != result.factor_labels


def test_job_report_has_input_quality_and_labels(directory, tmp_path):
    (directory / "job.toml").write_text(
        'input.path = "links.parquet"\nsteps.topics = { run = "vsp", rank = 4, features = "features.parquet" }\n'
        f'output.path = "{tmp_path}"'
    )
    run = distfactor.run_job(directory / "job.toml", date="2027-01-03")
    html = (tmp_path / "runs" / run.name / "report.html").read_text()
    assert "<h1>Run of links.parquet, 2027-01-03</h1>" in html and "2023-11-14 22:13 UTC" in html
    assert {"gates passed", "edges within a factor"} <= set(read_quality(html))
    assert [label.split(", ")[0] for label in run.factor_labels] == get_expected_labels(run)
    assert html.count('class="label"') == 4


@pytest.mark.parametrize("name", ["svd", "vsp", "hvsp", "hitting-times", "local", "sparse-pca", "euspca", "published"])
def test_results_of_format_version_1_have_title_and_quality(name, reference_data_directory):
    html = render_report(distfactor.load(reference_data_directory / "format-v1" / name))
    assert read_quality(html) and f"<h1>{name}</h1>" not in html and "None" not in html


def test_vertex_view_shows_its_subtree_only(directory):
    tree = distfactor.load(directory / "hvsp").tree
    for vertex in tree:
        expected_paths = [other.path for other in tree if other.path.startswith(vertex.path)]
        assert re.findall(r"<code>(r[01]*)</code>", vertex._repr_html_()) == expected_paths
    assert "tree_table" not in dataclasses.asdict(tree.root)
    copy = pickle.loads(pickle.dumps(tree.root))
    assert copy == tree.root and re.findall(r"<code>(r[01]*)</code>", copy._repr_html_()) == ["r"]


def test_view_of_large_tree_builds_only_the_vertices_that_it_shows():
    result = distfactor.hvsp(nx.ring_of_cliques(200, 5), granularity="fine")
    tree = type(result.tree)(result.tree.table)
    html = tree._repr_html_()
    assert len(tree.leaves) == 200 and html.count("<code>r") == len(tree._vertex_cache) == 63
    omitted_counts = [int(count) for count in re.findall(r"(\d+) leaves not shown", html)]
    assert sum(omitted_counts) + html.count('class="leaf"') - len(omitted_counts) == 200
    assert render_report(result).count('data-heading="community"') == 10
