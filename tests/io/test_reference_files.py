"""Published graph files and small files of known pitfalls, from the reference data."""

import pytest

from distfactor import read_graph
from distfactor.io.column_inference import infer_edge_columns
from distfactor.io.detection.declared_kind import find_declared_kind
from distfactor.io.open_table import open_table
from distfactor.io.text.dialect import TextOptions
from distfactor.storage.location import Location
from tests.io.support import get_error_message

# For each file: the options that its error must advise, if it is ambiguous, and its graph.
CASES = {
    "count-line.txt": ({"skip_rows": 1}, "undirected, 6 nodes, 7 edges"),
    "r-scientific.csv": ({"numeric_ids": True}, "undirected, 3 nodes, 3 edges"),
    "integer-with-exponent.mtx": ({}, "directed, 3 nodes, 2 weighted edges"),
    "comma-adjacency.tsv": ({"format": "adjlist"}, "undirected, 6 nodes, 8 edges"),
    "ring.graph": ({}, "undirected, 5 nodes, 5 edges"),
    "metis.graph": ({}, "undirected, 5 nodes, 5 edges"),
    "ragged.adjlist": ({}, "undirected, 5 nodes, 6 edges"),
    "pajek.net": ({}, "undirected, 3 nodes, 2 edges"),
    "matrix.txt": ({"format": "matrix"}, "undirected, 5 nodes, 5 edges"),
    "labelled-matrix.csv": ({"format": "matrix"}, "undirected, 4 nodes, 4 edges"),
    "gephi-directed.csv": ({}, "directed, 3 nodes, 3 weighted edges"),
    "konect-asym.txt": ({}, "directed, 3 nodes, 3 edges"),
    "konect-directory": ({}, "undirected, 3 nodes, 2 edges"),
    "biogrid.tab3.txt": ({"source": "2", "target": "3"}, "undirected, 6 nodes, 7 edges"),
    "string.tsv": ({"weight": "combined_score"}, "undirected, 3 nodes, 2 weighted edges"),
    "u.data": ({"kind": "bipartite", "weight": "3"}, "bipartite, 2 × 3 nodes, 4 weighted edges"),
    "knows.csv": ({}, "undirected, 3 nodes, 2 edges"),
    "quoted-newline.csv": ({}, "undirected, 3 nodes, 2 edges"),
    "title-with-comma.csv": ({}, "undirected, 3 nodes, 3 edges"),
    "excel-unicode.txt": ({"encoding": "utf-16"}, "undirected, 3 nodes, 2 edges"),
    "excel-1252.csv": ({"encoding": "cp1252"}, "undirected, 3 nodes, 2 edges"),
    "edges.arrow": ({}, "undirected, 3 nodes, 2 edges"),
}


@pytest.mark.parametrize("name", CASES)
def test_file_gives_expected_graph(reference_data_directory, name):
    options, description = CASES[name]
    path = reference_data_directory / "cases" / "files" / name
    for option in options:
        assert f"--{option.replace('_', '-')}" in get_error_message(path)
    assert read_graph(path, **options).describe() == description


def test_published_edge_lists_open_without_options(reference_data_directory):
    patterns = (
        "*core.txt",
        "*edges*",
        "*links*",
        "*term*",
        "dblp.csv.gz",
        "amazon.tsv.gz",
        "cnr*",
        "usroads*",
        "*0.5.tsv.gz",
    )
    paths = [path for pattern in patterns for path in (reference_data_directory / "graphs").glob(pattern)]
    assert len(paths) == 11
    for path in paths:
        table = open_table(Location.from_url(path), TextOptions(), 2)
        columns = infer_edge_columns(table, None, None, None, None)
        assert ([columns.source, columns.target], find_declared_kind(table)) == (list(table.types), None)
