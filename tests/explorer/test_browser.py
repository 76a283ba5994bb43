"""Each task of the explorer, in headless Chromium, on Wikispeedia and on a job with three nights."""

import re
import shutil
from contextlib import closing
from typing import NamedTuple

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import distfactor
from distfactor.explorer.http_server import HTTPServer
from tests.explorer.support import (
    DATES,
    FORMULA_NAME,
    SCRIPT_NAME,
    build_url,
    fetch_page,
    generate_nights,
    parse_csv,
    publish_job,
    read_wikispeedia,
)


class Dataset(NamedTuple):
    """A running explorer, and its inputs. `node` has the name `name`, and edges to both special nodes."""

    explorer: object
    run: object
    graph: object
    features: pd.DataFrame
    edges: pd.DataFrame
    node: object
    name: str
    special_nodes: list  # the ids with the names `SCRIPT_NAME` and `FORMULA_NAME`

    def build_url(self, page="", **arguments):
        """Return the URL of `page`, once nothing on it is pending."""
        fetch_page(url := build_url(self.explorer, page, **arguments))
        return url

    @property
    def leaf(self):
        return self.run["tree"].get_nodes(self.node)["community"].item()


@pytest.fixture(scope="module", params=["wikispeedia", "nights"])
def dataset(request, tmp_path_factory):
    if request.param == "wikispeedia":
        edges, nodes, features = read_wikispeedia(request.getfixturevalue("reference_data_directory"))
        nights, kind, node, special_nodes = [edges], "directed", "Zebra", ["Animal", "Mammal"]
    else:
        nights, nodes, features = generate_nights()
        kind, node = "undirected", 7
        special_nodes = nights[-1].query("source == 7")["target"].tolist()[:2]
    for special_node, name in zip(special_nodes, [SCRIPT_NAME, FORMULA_NAME], strict=True):
        nodes.loc[nodes["node"] == special_node, "name"] = name
    output_directory = publish_job(tmp_path_factory.mktemp("job"), request.param, nights, nodes, kind, rank=4)
    files = {path: path.stat().st_mtime_ns for path in output_directory.rglob("*")}
    graph = distfactor.read_graph(nights[-1], kind=kind, nodes=nodes)
    name = nodes.set_index("node")["name"][node]
    with distfactor.explore(output_directory, graph=graph, features=features) as explorer:
        yield Dataset(
            explorer, distfactor.load(output_directory), graph, features, nights[-1], node, name, special_nodes
        )
    assert files == {path: path.stat().st_mtime_ns for path in output_directory.rglob("*")}


@pytest.fixture(scope="module")
def shared_page():
    """One tab for all tests, because each would start a process."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


@pytest.fixture
def page(shared_page, dataset):
    """The tab. The test fails on a dialog, a script error, a policy violation, or a request to another origin."""
    problems = []
    origin = dataset.explorer.url.partition("?")[0]
    listeners = {
        "dialog": lambda dialog: (problems.append(dialog.message), dialog.dismiss()),
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: "Failed to load resource" in message.text or problems.append(message.text),
        "request": lambda request: request.url.startswith(origin) or problems.append(request.url),
    }
    for event, listener in listeners.items():
        shared_page.on(event, listener)
    shared_page.set_viewport_size({"width": 1280, "height": 800})
    expect.set_options(timeout=120_000)  # a pending part may compile kernels
    shared_page.set_default_timeout(120_000)
    yield shared_page
    expect(shared_page.locator(".pending")).to_have_count(0)  # its reload would interrupt the next test
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    assert not problems


def read_column(page, list_name, kind):
    """Return the text in the first column of `kind` of the list `list_name`, once nothing is pending."""
    expect(page.locator(f"body:not(:has(.pending)) #{list_name} tbody")).to_be_visible()
    rows = page.locator(f"#{list_name} tbody tr")
    return rows.evaluate_all(f"rows => rows.map(row => row.querySelector('.is-{kind}').innerText.trim())")


def download_list(page, list_name):
    """Click the CSV button of the list `list_name`, and return the file as a DataFrame."""
    expect(page.locator(".pending")).to_have_count(0)
    with page.expect_download() as download:
        page.locator(f"#{list_name} .heading .button").click()
    return parse_csv(download.value.path().read_text())


def submit_search(page, text):
    page.fill("header input[name=q]", text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_search_by_name_or_id_leads_to_the_node_and_back(page, dataset):
    dataset.build_url("search", q="a")
    page.goto(dataset.build_url())
    for text in (dataset.name.upper(), str(dataset.node)):
        submit_search(page, text)
        assert read_column(page, "matches-nodes", "node")[0] == dataset.name
    page.locator("#matches-nodes .is-node a").first.click()
    expect(page.locator("h1")).to_have_text(dataset.name)
    page.go_back()
    expect(page.locator("h1")).to_have_text(f"Search for “{dataset.node}”")


def test_suggestions_are_text_and_follow_the_keyboard(page, dataset):
    page.goto(dataset.build_url("search", q="a"))
    page.fill("header input[name=q]", "<script")
    expect(page.locator(".suggestions a")).to_have_text([SCRIPT_NAME])
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(SCRIPT_NAME)
    assert page.title() == f"{SCRIPT_NAME} · distfactor"
    assert page.locator("script").count() == 1


def test_node_page_has_communities_loadings_similar_nodes_and_neighbors(page, dataset):
    page.goto(dataset.build_url("node", id=dataset.name))
    levels = download_list(page, "levels-nodes-0")
    assert levels["community"].iloc[-1] == dataset.leaf
    assert levels["nodes"].tolist() == [dataset.run["tree"].tree[path].size for path in levels["community"]]
    assert len(read_column(page, "levels-nodes-0", "community")) == len(levels)

    factors = dataset.run["factors"]
    loadings = download_list(page, "loadings-nodes-1").sort_values("community")["loading"]
    assert loadings.tolist() == pytest.approx(factors.get_nodes(dataset.node).filter(regex=r"z\d").iloc[0].tolist())
    assert read_column(page, "similar-nodes-1", "node") == factors.find_similar(dataset.node)["name"].tolist()

    edges = dataset.edges
    expected = {*edges["target"][edges["source"] == dataset.node]}
    if dataset.graph.kind == "undirected":
        expected |= {*edges["source"][edges["target"] == dataset.node]}
    neighbors = download_list(page, "neighbors-out")
    assert sorted(neighbors["node"]) == sorted(map(str, expected))
    assert {SCRIPT_NAME, f"'{FORMULA_NAME}"} <= {*neighbors["name"]}
    communities = dataset.run["tree"].get_nodes(neighbors["node"].tolist())["community"]
    assert neighbors["community"].tolist() == communities.tolist()
    assert read_column(page, "neighbors-out", "node") == neighbors["name"].str.removeprefix("'")[:10].tolist()


def test_treemap_zooms_and_has_areas_proportional_to_sizes(page, dataset):
    page.goto(dataset.build_url())
    tree = dataset.run["tree"].tree
    cells = page.locator(".treemap > .cell").evaluate_all(
        "cells => cells.map(cell => [new URL(cell.firstElementChild.href).searchParams.get('id'), "
        "(cell.offsetWidth + 4) * (cell.offsetHeight + 4)])"
    )
    paths, areas = zip(*cells, strict=True)
    assert [area / sum(areas) for area in areas] == pytest.approx(
        [tree[path].size / tree.root.size for path in paths], abs=0.005
    )
    page.locator(".caption").first.click()
    expect(page.locator(".statistics dd").first).to_have_text(f"{tree[paths[0]].size:,}")
    page.go_back()
    expect(page.locator(".treemap > .cell")).to_have_count(len(paths))

    page.goto(dataset.build_url("community", id="r1"))
    assert page.locator(".caption").evaluate_all("links => links.every(link => link.href.includes('id=r1'))")
    page.get_by_text("Zoom out").click()
    expect(page.locator(".treemap > .cell")).to_have_count(len(paths))


def test_link_map_has_the_edge_counts_between_communities(page, dataset):
    page.goto(dataset.build_url())
    paths = download_list(page, "parts")["community"]
    leaves = dataset.run["tree"].nodes.compute().set_index("node")["community"]
    parts = leaves.str.extract(f"^({'|'.join(paths)})")[0]
    pairs = zip(parts[dataset.edges["source"]], parts[dataset.edges["target"]], strict=True)
    expected = pd.Series([tuple(sorted(pair)) for pair in pairs if pair[0] != pair[1]]).value_counts().to_dict()
    links = download_list(page, "links")
    assert {(link.first, link.second): link.weight for link in links.itertuples()} == expected
    assert page.locator(".link-map path").count() == len(expected)
    page.locator("#point-1 i").click()
    expect(page).to_have_url(re.compile(f"id={sorted(paths)[1]}&"))


def test_community_page_has_members_and_best_features(page, dataset):
    page.goto(dataset.build_url("community", id=dataset.leaf))
    result = dataset.run["tree"]
    expected = result.get_members(dataset.leaf).compute()
    assert read_column(page, "members-nodes", "node") == expected["name"][:20].tolist()
    assert download_list(page, "members-nodes")["node"].tolist() == expected["node"].astype(str).tolist()
    features = result.best_features(dataset.features).query(f"community == '{dataset.leaf}' and score > 0")
    assert read_column(page, "features", "text")[:10] == features["feature"].tolist()
    page.locator("#members-nodes").get_by_text("Next").click()
    expect(page.locator("#members-nodes .pager")).to_contain_text("21–40")
    assert read_column(page, "members-nodes", "node") == expected["name"][20:40].tolist()


def test_factor_page_has_members(page, dataset):
    page.goto(dataset.build_url())
    page.locator(".tabs").get_by_text("factors").click()
    expect(page.locator("#parts tbody tr")).to_have_count(4)
    expect(page.locator(".pending")).to_have_count(0)
    page.locator("#parts .community").nth(2).click()
    expect(page.locator(".eyebrow")).to_contain_text("Factor 3")
    assert (
        read_column(page, "members-nodes", "node")
        == dataset.run["factors"].get_members(3, 20)["name"].compute().tolist()
    )


@pytest.mark.exhaustive_cases("nights")
def test_picked_seeds_give_their_local_community(page, dataset):
    page.goto(dataset.build_url("node", id=dataset.node))
    page.get_by_text("Find its local community").click()
    for seed_count, name in enumerate([SCRIPT_NAME, FORMULA_NAME], 1):
        expect(page.locator(".seeds li")).to_have_count(seed_count)
        expect(page.locator("#members-nodes tbody")).to_be_visible()
        page.get_by_label("Find a seed").fill(name)
        page.keyboard.press("Enter")
        page.locator("#matches-nodes").get_by_text("Add seed").first.click()
    expect(page.locator(".seeds a:first-child")).to_have_text([dataset.name, SCRIPT_NAME, FORMULA_NAME])
    expected = distfactor.local_community(dataset.graph, [dataset.node, *dataset.special_nodes]).members
    assert download_list(page, "members-nodes")["node"].tolist() == list(map(str, expected))
    page.get_by_label(f"Remove {SCRIPT_NAME}").click()
    expect(page.locator(".seeds a:first-child")).to_have_text([dataset.name, FORMULA_NAME])


def test_history_follows_a_community_through_the_runs(page, dataset):
    page.goto(dataset.build_url("community", id=dataset.leaf))
    history = download_list(page, "history")
    if dataset.run.manifest["job"] == "wikispeedia":
        assert history[["date", "event"]].to_numpy().tolist() == [[DATES[0], "First run"]]
        return
    assert history[["date", "size"]].to_numpy().tolist() == [[DATES[2], 70], [DATES[1], 120], [DATES[0], 120]]
    assert history["event"][0].startswith("Split into")
    page.locator("#history tbody tr").first.locator("a").last.click()
    expect(page.locator(".statistics dd").first).to_have_text("50")
    page.locator("#history tbody tr", has_text="Split from").locator("a").last.click()
    expect(page.locator(".statistics dd").first).to_have_text("120")
    expect(page.locator("summary")).to_have_text(f"Run of {DATES[1]}")
    expect(page.locator(".pending")).to_have_count(0)  # a completed part reloads the page, which closes the menu
    page.click("summary")
    page.locator(".menu").get_by_text(DATES[2]).click()
    expect(page.locator(".statistics dd").first).to_have_text("70")
    page.locator("header").get_by_text("Runs").click()
    assert read_column(page, "runs", "text") == DATES[::-1]
    assert download_list(page, "runs")["moved"][0] == "50"
    assert download_list(page, "changes")["nodes"].tolist() == [120]


def test_unknown_id_empty_search_and_missing_token_are_explained(page, dataset):
    assert page.goto(dataset.build_url("node", id=f"no {SCRIPT_NAME}")).status == 404
    expect(page.get_by_role("alert")).to_have_text(f"There is no node with the id or the name 'no {SCRIPT_NAME}'.")
    page.get_by_text("Search for it").click()
    expect(page.locator(".empty")).to_contain_text("Nothing matches")
    submit_search(page, " ")
    expect(page.locator(".empty")).to_contain_text("Type an id")

    url, token = dataset.build_url("node", id=FORMULA_NAME).split("&token=")
    assert page.goto(url).status == 403
    assert dataset.run.manifest["job"] not in page.content()
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(FORMULA_NAME)


def test_no_page_overflows_a_phone(page, dataset):
    page.set_viewport_size({"width": 390, "height": 800})
    for name, arguments in [
        ("", {}),
        ("community", {"id": dataset.leaf}),
        ("node", {"id": SCRIPT_NAME}),
        ("search", {"q": "x" * 200}),
        ("local", {"seed": dataset.node, "q": "a"}),
        ("runs", {}),
    ]:
        page.goto(dataset.build_url(name, **arguments))
        assert page.evaluate("document.documentElement.scrollWidth") == 390, name


def test_notebook_frame_of_another_origin_can_navigate(shared_page, dataset):
    dataset.build_url()

    def serve_notebook(environment, start_response):
        start_response("200 OK", [("Content-Type", "text/html")])
        return [dataset.explorer._repr_html_().encode()]

    with closing(HTTPServer(serve_notebook, 0)) as notebook_server:
        shared_page.goto(notebook_server.url.replace("127.0.0.1", "localhost"))
        frame = shared_page.frame_locator("iframe")
        frame.locator("header").get_by_text("Runs").click()
        expect(frame.locator("h1")).to_have_text("Runs")
