"""Write images/explorer.png. Run `python -m docs.screenshot` with DISTFACTOR_TEST_DATA set, and Chromium installed.

The graph is SNAP's Wikispeedia: West and Leskovec (2012), and West, Pineau and Precup (2009).
"""

import os
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import distfactor
from tests.explorer.support import fetch_page, read_wikispeedia

IMAGE_PATH = Path(__file__).parent / "images" / "explorer.png"


def capture_overview(explorer: distfactor.Explorer) -> bytes:
    """Return a PNG of the top of the overview."""
    fetch_page(explorer.url)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 722})
        page.goto(explorer.url)
        return page.screenshot()


if __name__ == "__main__":
    links, articles, _ = read_wikispeedia(Path(os.environ["DISTFACTOR_TEST_DATA"]))
    graph = distfactor.read_graph(links, kind="directed", nodes=articles)
    with tempfile.TemporaryDirectory() as directory:
        distfactor.hvsp(graph).save(result_directory := Path(directory, "Wikispeedia"))
        with distfactor.explore(result_directory, graph=graph) as explorer:
            IMAGE_PATH.write_bytes(capture_overview(explorer))
