"""The explorer's pages and lists for each kind of result, graph and id."""

import uuid
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import distfactor
from distfactor.explorer.views import tree as tree_view
from tests.explorer.support import build_url, download_list, fetch_page, list_links
from tests.support import generate_planted_edges

EDGES = generate_planted_edges(120, 3, 1500)
METHODS = {
    "svd": lambda graph: distfactor.svd(graph, 3),
    "vsp": lambda graph: distfactor.vsp(graph, 3),
    "hvsp": lambda graph: distfactor.hvsp(graph, granularity="coarse"),
    "local": lambda graph: distfactor.local_community(graph, [0, 3, 6]),
    "queries": lambda graph: distfactor.hitting_times(graph, queries={"a": [0], "<b>": [1, 4]}, symmetrize=True),
}


def crawl_pages(explorer):
    """Follow one link of each form from the overview on, assert that each works, and return the pages' names."""
    urls, forms = [explorer.url], set()
    while urls:
        reply = fetch_page(url := urls.pop())
        assert reply.status == 200, (url, reply.text)
        assert 'class="error"' not in reply.text, url
        for link in list_links(url, reply.text):
            arguments = parse_qs(urlsplit(link).query)
            form = (urlsplit(link).path, *arguments.get("download", ()), *arguments.get("side", ()))
            if (form := (*form, *arguments.get("step", ()) * (len(form) == 1))) not in forms:
                forms.add(form)
                urls.append(link)
    return {form[0] for form in forms}


@pytest.mark.parametrize(
    ("method", "kind"),
    [(method, "bipartite") for method in METHODS]
    + [("vsp", "directed"), ("svd", "directed"), ("queries", "undirected")],
)
def test_every_link_works(method, kind):
    graph = distfactor.read_graph(EDGES, kind=kind)
    with distfactor.explore(METHODS[method](graph), graph=None if kind == "undirected" else graph) as explorer:
        assert "/node" in crawl_pages(explorer)
        assert download_list(explorer, "search", "matches-nodes", q="7")["node"].tolist() == ["7"]
        assert fetch_page(build_url(explorer, "node", id="1000")).status == 404


@pytest.mark.parametrize("name", ["svd", "vsp", "hvsp", "hitting-times", "local", "sparse-pca", "euspca", "published"])
def test_every_link_works_in_format_version_1(reference_data_directory, name):
    with distfactor.explore(reference_data_directory / "format-v1" / name) as explorer:
        assert "/node" in crawl_pages(explorer)


def test_rankings_of_svd_and_of_queries_match_their_tables():
    graph = distfactor.read_graph(EDGES)
    result = METHODS["svd"](graph)
    expected = result.nodes.compute().sort_values("u2", key=np.abs, ascending=False)
    with distfactor.explore(result) as explorer:
        assert download_list(explorer, "community", "members-nodes", id=2)["loading"].tolist() == pytest.approx(
            expected["u2"].tolist()
        )
        html = fetch_page(build_url(explorer, "community", id=2)).text
        assert [link.split("id=")[1].split("&")[0] for link in list_links(explorer.url, html) if "/node" in link] == [
            *map(str, expected["node"][:20])
        ]
    result = METHODS["queries"](graph)
    expected = result.nodes.compute().query("query == '<b>'").sort_values(["hitting_time", "node"])
    with distfactor.explore(result) as explorer:
        assert download_list(explorer, "community", "members-nodes", id=2)["node"].tolist() == [
            *map(str, expected["node"])
        ]
        assert download_list(explorer, "node", "walk", id=4)["hitting_time"].tolist()[1] == 0


def test_sparse_components_of_a_graph_list_their_features():
    graph = distfactor.read_graph(EDGES, kind="bipartite")
    result = distfactor.sparse_pca(graph, rank=2, nonzeros=4)
    expected = result.table.query("component == 2")
    with distfactor.explore(result) as explorer:
        assert "/node" in crawl_pages(explorer)
        assert download_list(explorer, "community", "loadings", id=2)["node"].tolist() == [
            *map(str, expected["feature"])
        ]


@pytest.mark.parametrize(
    ("make_id", "id_type", "format_id"),
    [
        (lambda node: 2**64 - 1 - node, pa.uint64(), str),
        (lambda node: -1 - node, pa.int64(), str),
        (lambda node: f" a/b?c={node}&d=#é%20", pa.string(), str),
        (lambda node: uuid.UUID(int=node), pa.uuid(), str),
        (lambda node: bytes([255, node]), pa.binary(), bytes.hex),
    ],
    ids=["unsigned", "negative", "text", "uuid", "bytes"],
)
def test_ids_of_every_type_survive_links_and_downloads(make_id, id_type, format_id):
    edges = pa.table({name: pa.array(map(make_id, EDGES[name].tolist()), id_type) for name in EDGES})
    graph = distfactor.read_graph(edges)
    expected = {*EDGES.query("src == 5")["dst"], *EDGES.query("dst == 5")["src"]}
    node = format_id(make_id(5))
    with distfactor.explore(METHODS["vsp"](graph), graph=graph) as explorer:
        assert download_list(explorer, "search", "matches-nodes", q=node)["node"][0] == node
        neighbors = download_list(explorer, "node", "neighbors-out", id=node)
        assert {*neighbors["node"]} == {format_id(make_id(other)) for other in expected}
        members = download_list(explorer, "community", "members-nodes", id=neighbors["community"][0])
        assert neighbors["node"][0] in {*members["node"]}
        assert download_list(explorer, "local", "members-nodes", seed=node)["node"][0] == node


def test_csv_escapes_every_formula_reversibly():
    names = ["=1+1", "+1", "-1", "@A1", " =1", "\t1", "'=1", "'a", "a=1", 'a,"b"\n=1']
    nodes = pd.DataFrame({"node": range(len(names)), "name": names})
    with distfactor.explore(METHODS["svd"](distfactor.read_graph(EDGES, nodes=nodes))) as explorer:
        downloaded = download_list(explorer, "community", "members-nodes", id=1).set_index("node")["name"]
    assert downloaded[nodes["node"].astype(str)].tolist() == [f"'{name}" for name in names[:7]] + names[7:]


def test_coarse_links_equal_those_of_the_leaves(monkeypatch):
    graph = distfactor.read_graph(generate_planted_edges(900, 3, 9000))
    result = distfactor.hvsp(graph, stop="depth", depth=6, min_size=4)
    downloads = []
    for part_count in (1024, 20):
        monkeypatch.setattr(tree_view, "_COARSE_PART_COUNT", part_count)
        with distfactor.explore(result, graph=graph) as explorer:
            downloads.append([download_list(explorer, "community", "links", id=path) for path in ("r", "r1")])
    assert len(result.tree) > 40
    for expected, actual in zip(*downloads, strict=True):
        pd.testing.assert_frame_equal(actual, expected)


def test_nodes_that_only_the_graph_or_only_the_result_has():
    result = METHODS["hvsp"](distfactor.read_graph(EDGES))
    graph = distfactor.read_graph(EDGES.replace(0, 500))
    with distfactor.explore(result, graph=graph) as explorer:
        assert "differs" in fetch_page(explorer.url).text
        assert "has no row for it" in fetch_page(build_url(explorer, "node", id=500)).text
        assert download_list(explorer, "node", "neighbors-out", id=0).empty
