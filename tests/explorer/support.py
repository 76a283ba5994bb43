"""Inputs and an HTTP client for the explorer's tests."""

import io
import re
from html import unescape
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import unquote, urlencode, urljoin
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pandas as pd

import distfactor
from tests.support import wait_until

SCRIPT_NAME = "<script>alert(1)</script>"
FORMULA_NAME = "=1+1"
DATES = ["2025-03-01", "2025-03-02", "2025-03-03"]
JOB_TOML = """
name = "{name}"
[input]
path = "edges/{{date}}.parquet"
kind = "{kind}"
nodes = "nodes.parquet"
[output]
path = "published"
report = false
[steps.factors]
run = "vsp"
rank = {rank}
[steps.tree]
run = "hvsp"
granularity = "coarse"
"""


class Reply(NamedTuple):
    status: int
    headers: object
    text: str


def send_request(url, **options):
    """Request `url` without a proxy, and return the reply whatever its status."""
    try:
        response = build_opener(ProxyHandler({})).open(Request(url, **options))
    except HTTPError as error:
        response = error
    with response:
        return Reply(response.status, response.headers, response.read().decode())


def build_url(explorer, page="", **arguments):
    """Return the URL of `page` of `explorer`, with `arguments` and the token."""
    return explorer.url.replace("?", f"{page}?{urlencode(arguments, doseq=True)}&")


def fetch_page(url):
    """Return the reply for `url`, once nothing in it is pending."""
    return wait_until(lambda: 'class="pending"' not in (reply := send_request(url)).text and reply, 240)


def list_links(url, html):
    """Return the absolute URL of each link in `html`, which is the page at `url`."""
    return [urljoin(url, unescape(link)) for link in re.findall(r'<a [^>]*href="([^"#]*)', html)]


def parse_csv(text):
    """Parse a downloaded list, with its ids as text."""
    return pd.read_csv(io.StringIO(text.removeprefix("\ufeff")), dtype={"node": str}, keep_default_na=False)


def download_list(explorer, page, name, **arguments):
    """Return the list `name` of `page` as a DataFrame."""
    reply = fetch_page(build_url(explorer, page, download=name, **arguments))
    assert reply.status == 200, reply.text
    return parse_csv(reply.text)


def read_wikispeedia(reference_data_directory):
    """Return Wikispeedia's links, its articles with their titles as names, and the articles' categories."""
    links, categories = (
        pd.read_csv(
            reference_data_directory / "graphs" / filename,
            sep="\t",
            comment="#",
            names=["source", "target"],
            keep_default_na=False,
        )
        for filename in ("wikispeedia-links.tsv.gz", "wikispeedia-categories.tsv")
    )
    nodes = pd.DataFrame({"node": sorted({*links["source"], *links["target"]})})
    nodes["name"] = nodes["node"].map(unquote).str.replace("_", " ")
    categories["target"] = categories["target"].str.split(".").str[-1].str.replace("_", " ")
    return links, nodes, categories


def generate_nights():
    """Return edges for each of `DATES`, nodes and features. Nodes 0 to 119 are one block, until the last night."""
    rng = np.random.default_rng(0)
    nights = []
    for block_bounds in ([0, 120, 180, 240, 300], [0, 120, 180, 240, 300], [0, 70, 120, 180, 240, 300]):
        blocks = np.searchsorted(block_bounds, np.arange(300), "right")
        probabilities = np.where(blocks[:, None] == blocks, 25 / np.bincount(blocks)[blocks], 0.01)
        sources, targets = np.nonzero(np.triu(rng.random((300, 300)) < probabilities, 1))
        nights.append(pd.DataFrame({"source": sources, "target": targets}))
    nodes = pd.DataFrame({"node": range(300), "name": [f"person {node}" for node in range(300)]})
    features = pd.DataFrame({"source": range(300), "target": [f"topic {node // 60}" for node in range(300)]})
    return nights, nodes, features


def publish_job(directory, name, nights, nodes, kind, rank):
    """Run a job with the steps `factors` and `tree` on each of `nights`, and return its output directory."""
    (directory / "edges").mkdir()
    nodes.to_parquet(directory / "nodes.parquet")
    (directory / "job.toml").write_text(JOB_TOML.format(name=name, kind=kind, rank=rank))
    for date, edges in zip(DATES, nights, strict=False):
        edges.to_parquet(directory / "edges" / f"{date}.parquet")
        distfactor.run_job(directory / "job.toml", date=date, ignore_gates=True)
    return directory / "published"
