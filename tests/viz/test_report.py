"""The HTML report and notebook views, checked in a browser, and shell completion."""

import base64
from contextlib import chdir
from itertools import combinations
from xml.etree import ElementTree

import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from click.testing import CliRunner

import distfactor
from distfactor.cli import cli
from distfactor.options import parse_docstring
from distfactor.viz.html.page import render_report
from tests.support import generate_planted_edges, invoke_command

SCRIPT_TAG = "<script>alert(1)</script>"


def read_figure_texts(page):
    """Return the text of each SVG figure in `page`, keyed by the part of its title before the first colon."""
    images = page.eval_on_selector_all("img", "images => images.map(image => [image.alt, image.src])")
    return {
        title.split(":")[0]: " ".join(ElementTree.fromstring(base64.b64decode(url.split(",")[1])).itertext())
        for title, url in images
    }


def test_report_command_writes_collapsible_tree_with_escaped_names(graph, graph_files, tmp_path, page_opener):
    distfactor.hvsp(graph).save(tmp_path / "out")
    with chdir(tmp_path):
        invocation = invoke_command("report", "out", "--graph", graph_files[0])
    assert invocation.returncode == 0, invocation.stderr
    page = page_opener(tmp_path / "out-report.html")
    leaf = page.locator(".leaf").get_by_text(SCRIPT_TAG, exact=True)
    assert leaf.is_visible()
    page.locator("summary").first.click()
    assert not leaf.is_visible()
    figure_texts = read_figure_texts(page)
    assert (
        set(figure_texts) == {"Tree of communities", "Reordered adjacency"}
        and SCRIPT_TAG in figure_texts["Tree of communities"]
    )
    assert {"Timings", "Options"} <= set(page.locator("h2").all_inner_texts())


def test_vsp_report_has_names_and_figures_and_fits_narrow_viewport(graph, special_names, tmp_path, page_opener):
    result = distfactor.vsp(graph, "auto")
    distfactor.report(result, tmp_path / "report.html")
    page = page_opener(tmp_path / "report.html")
    assert set(special_names[:3]) <= set(page.locator(".chip bdi").all_inner_texts())
    figure_texts = read_figure_texts(page)
    assert len(figure_texts) == 5
    assert "Cross-validated eigenvalues" in figure_texts
    assert r"$\frac{$" in figure_texts["Links between factors (B)"]
    assert f"{result.singular_values[1]:.4g}" in page.inner_text("body")
    page.set_viewport_size({"width": 400, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.parametrize("method", ["graph", "svd", "hitting_times", "local_community", "sparse_pca", "euspca"])
def test_report_and_notebook_view_escape_names(method, graph, rng, tmp_path, page_opener):
    table = pd.DataFrame(rng.normal(size=(40, 3)) * [5, 2, 1], columns=[SCRIPT_TAG, "b", "c"])
    subject = {
        "graph": lambda: distfactor.read_graph(pd.DataFrame({"src": [SCRIPT_TAG], "dst": ["b"]})),
        "svd": lambda: distfactor.svd(graph, 4),
        "hitting_times": lambda: distfactor.hitting_times(graph, queries={SCRIPT_TAG: [4, 8], "_b": [5]}),
        "local_community": lambda: distfactor.local_community(graph, [4, 8, 12]),
        "sparse_pca": lambda: distfactor.sparse_pca(table, 2, nonzeros=2),
        "euspca": lambda: distfactor.euspca(table, 2, penalty=0.1),
    }[method]()
    distfactor.report(subject, tmp_path / "report.html")
    (tmp_path / "view.html").write_text(subject._repr_html_(), "utf-8")
    for name in ("report.html", "view.html"):
        assert page_opener(tmp_path / name).get_by_text(SCRIPT_TAG, exact=True).first.is_visible()


def test_job_run_publishes_report_with_changes(tmp_path, page_opener):
    job_file = tmp_path / "job.toml"
    job_file.write_text(
        f'name = "{SCRIPT_TAG}"\ninput.path = "{{date}}.parquet"\noutput.path = "out"\nsteps.tree.run = "hvsp"'
    )
    for date, new_node_count in [("2027-01-03", 0), ("2027-01-04", 30)]:
        clique_edges = pd.DataFrame(
            combinations(range(300, 300 + new_node_count), 2), columns=["src", "dst"], dtype=int
        )
        pd.concat([generate_planted_edges(edge_count=6000), clique_edges]).to_parquet(tmp_path / f"{date}.parquet")
        invocation = CliRunner().invoke(cli, ["run", str(job_file), "--date", date])
        assert invocation.exit_code == 0, invocation.output
    latest_run = distfactor.load(tmp_path / "out")
    page = page_opener(tmp_path / "out" / "runs" / latest_run.name / "report.html")
    assert page.locator("h1").all_inner_texts() == [f"{SCRIPT_TAG}, 2027-01-04", "tree (hvsp)"]
    change_text = read_figure_texts(page)["Change in tree, 2027-01-03 to 2027-01-04"]
    assert {"300", "30"} <= set(change_text.split())
    assert page.locator("tr", has_text="community born").locator("td").last.inner_text() == "30"
    assert "2027-01-03" in latest_run._repr_html_()


# The adjacency matrix of 70 disjoint 4-cliques and 3 isolated nodes.
CLIQUES = scipy.sparse.block_diag([scipy.sparse.coo_array(np.ones((4, 4)))] * 70 + [np.zeros((3, 3))])
DEGENERATE_CASES = {
    "one leaf": lambda graph: distfactor.hvsp(graph),
    "no other node is reached": lambda graph: distfactor.hitting_times(graph, [282]),
    "only the seed is a member": lambda graph: distfactor.local_community(graph, [282]),
    "discounted": lambda graph: distfactor.hitting_times(graph, [0], discount=0.5),
    "zero singular values": lambda graph: distfactor.svd(np.ones((5, 4)), 2),
    "one component": lambda graph: distfactor.svd(graph, 1),
}


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # the garbage of any earlier test can raise that
@pytest.mark.parametrize("case", DEGENERATE_CASES)
def test_report_renders_degenerate_results(case):
    graph = np.ones((3, 3)) if case == "one leaf" else CLIQUES
    html = render_report(DEGENERATE_CASES[case](graph), graph)
    assert "<figure" in html and ">nan" not in html


@pytest.mark.parametrize("name", distfactor.plot.__all__)
def test_plot_docstring_has_caption_paragraph(name):
    description, _ = parse_docstring(getattr(distfactor.plot, name))
    summary, caption = description.split("\n\n")
    assert summary.startswith("Plot ")
    assert "`" not in caption  # the report shows the caption as plain text


def test_report_overwrites_only_earlier_report(graph, tmp_path):
    file = tmp_path / "page.html"
    file.write_text("unrelated content")
    for output in (file, tmp_path):
        with pytest.raises(distfactor.InputError, match="not an earlier report"):
            distfactor.report(graph, output)
    assert file.read_text() == "unrelated content"
    distfactor.report(graph, tmp_path / "new" / "page.html")
    distfactor.report(distfactor.read_graph(np.ones((77, 77))), tmp_path / "new" / "page.html")
    assert "<b>77</b>" in (tmp_path / "new" / "page.html").read_text()


def test_report_replaces_earlier_report_on_s3(graph, s3):
    pages = []
    for rank in (2, 3):
        distfactor.report(distfactor.svd(graph, rank), f"{s3}/report.html")
        pages.append(fsspec.filesystem("s3").cat_file(f"{s3}/report.html"))
    assert pages[1].startswith(b"<!doctype html>")
    assert pages[1] != pages[0]


def test_report_command_rejects_directory_without_result(tmp_path):
    invocation = CliRunner().invoke(cli, ["report", str(tmp_path), "-o", str(tmp_path / "page.html")])
    assert invocation.exit_code == 2 and "no summary.json" in invocation.output and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rep", "plain,report"),
        ("vsp ed", "file,ed"),
        ("vsp x --rank ", "plain,auto"),
        ("report x --gr", "plain,--graph"),
    ],
)
def test_shell_completion_suggests_expected_word(line, expected):
    environment = {"COMP_WORDS": f"distfactor {line}", "COMP_CWORD": str(line.count(" ") + 1)}
    invocation = CliRunner().invoke(
        cli, prog_name="distfactor", env={"_DISTFACTOR_COMPLETE": "bash_complete", **environment}
    )
    assert invocation.output.split() == [expected]
