"""Fixtures for the plot and report tests: a graph whose names need escaping, and an offline browser."""

import shutil

import numpy as np
import pandas as pd
import pytest

import distfactor
from tests.support import generate_planted_edges

SCRIPT_TAG = "<script>alert(1)</script>"
# Names with HTML, mathtext, Jinja syntax and control characters.
SPECIAL_NAMES = [SCRIPT_TAG, '"><img src=x onerror=alert(2)>', r"$\frac{$ 5 & {{ 7 * 7 }}", "_東京\x00\x1b[31m"]


@pytest.fixture(scope="session")
def graph_files(tmp_path_factory):
    """The paths of an edge list and a node list. Nodes 0 to 3 have `SPECIAL_NAMES`, and are hubs of their blocks."""
    directory = tmp_path_factory.mktemp("graph-files")
    edges = generate_planted_edges(400, 4, 6000)
    hub_edges = pd.DataFrame({"src": np.arange(4, 400) % 4, "dst": np.arange(4, 400)})
    pd.concat([edges, hub_edges]).to_parquet(directory / "edges.parquet")
    names = SPECIAL_NAMES + [f"person {node}" for node in range(4, 400)]
    pd.DataFrame({"node": range(400), "name": names}).to_parquet(directory / "names.parquet")
    return directory / "edges.parquet", directory / "names.parquet"


@pytest.fixture
def graph(graph_files):
    """The graph of `graph_files`, with its node names."""
    edges_path, names_path = graph_files
    return distfactor.read_graph(edges_path, nodes=names_path)


@pytest.fixture(scope="session")
def special_names():
    return SPECIAL_NAMES


@pytest.fixture(scope="module")
def browser():
    """A headless Chromium instance. The test is skipped if Chromium is not installed."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page_opener(browser):
    """A function that opens an HTML file offline. The test fails on any script, request or console message."""
    unexpected_events = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("dialog", lambda dialog: (unexpected_events.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: unexpected_events.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or unexpected_events.append(request.url))

        def open_file(file):
            """Open the HTML `file`, assert that it has no scripts and that all images load, and return the page."""
            page.goto(file.as_uri())
            assert page.locator("script, img[onerror]").count() == 0
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page

        yield open_file
    assert not unexpected_events
