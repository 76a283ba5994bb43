"""Random graphs, written by NetworkX, igraph, pandas, SciPy and Arrow, are read back exactly and never misread."""

import json
import random

import networkx as nx
import pytest

from distfactor import InputError, read_graph
from tests.io.support import get_content, get_error_message, get_expected_content, list_advised_options
from tests.io.writers import WRITERS, to_igraph

SEED_COUNT = 8  # covers each family twice, with and without weights, directions and string ids


def generate_network(seed, allows_directions=True, allows_weights=True, allows_strings=True):
    """Return a random, regular, ring or star graph on the nodes 0, 1, 2, … or on strings."""
    generator = random.Random(seed)
    size = 2 * generator.randint(3, 9)
    network = [
        nx.gnm_random_graph(size, size + 1, seed),
        nx.random_regular_graph(generator.choice([2, 3, 4]), size, seed),
        nx.cycle_graph(size),
        nx.star_graph(size),
    ][seed % 4]
    edges = list(network.edges)
    is_directed = allows_directions and seed % 3 == 0
    network = nx.empty_graph(len(network), nx.DiGraph if is_directed else nx.Graph)
    network.add_edges_from(edges)
    if allows_weights and seed // 4 % 2:
        weights = [2, 3, 5] if seed % 2 else [0.5, 2.25, 7.0]
        nx.set_edge_attributes(network, {edge: generator.choice(weights) for edge in edges}, "weight")
    if allows_strings and seed % 5 in (1, 2):
        names = [f"node{index}" if seed % 5 == 1 else "".join(generator.sample("abcdefghij", 6)) for index in network]
        network = nx.relabel_nodes(network, dict(enumerate(names)))
    return network


WEIGHT_OPTIONS = ({"weight": "3"}, {"weight": False})


def read_following_advice(path, options, is_weighted):
    """Read `path`, and answer each error with its first advice, or with the truth if it asks about weights."""
    for _ in range(3):
        try:
            return read_graph(path, **options)
        except InputError as error:
            advice = list_advised_options(str(error))
            if not advice:
                raise
            options = options | (advice[not is_weighted] if advice[0] in WEIGHT_OPTIONS else advice[0])
    raise AssertionError(f"The advice for {path} does not end: {options}")


@pytest.mark.parametrize("writer_name", WRITERS)
def test_random_graphs_are_read_exactly_under_any_suffix(tmp_path, writer_name):
    usual_suffix, write, limitations = WRITERS[writer_name]
    limitations = limitations.split()
    for seed in range(SEED_COUNT):
        network = generate_network(seed, *(name not in limitations for name in ("directed", "weights", "strings")))
        relabel = {node: node + 1 for node in network} if "from-1" in limitations else None
        expected = get_expected_content(network, relabel, "isolates" not in limitations)
        options = {"kind": expected[0]} if "direction" in limitations else {}
        for suffix in (usual_suffix, ".txt"):
            write(network, path := tmp_path / f"{seed}{suffix}")
            if (writer_name, suffix) == ("npz", ".txt"):
                options["format"] = "npz"
            graph = read_following_advice(path, options, nx.is_weighted(network))
            assert get_content(graph) == expected, path.read_bytes()


UNSUPPORTED_WRITERS = {
    "multiline adjlist": nx.write_multiline_adjlist,
    "graph6": lambda network, path: nx.write_graph6(nx.Graph(network), path),
    "sparse6": lambda network, path: nx.write_sparse6(nx.Graph(network), path),
    "dot": lambda network, path: to_igraph(network).write_dot(str(path)),
    "leda": lambda network, path: to_igraph(network).write_leda(str(path), "name", None),
    "node-link": lambda network, path: path.write_text(json.dumps(nx.node_link_data(network))),
}


@pytest.mark.parametrize("writer_name", UNSUPPORTED_WRITERS)
def test_unsupported_formats_are_refused_with_any_weight_option(tmp_path, writer_name):
    for seed in range(SEED_COUNT):
        UNSUPPORTED_WRITERS[writer_name](generate_network(seed), path := tmp_path / "graph.txt")
        for options in ({}, {"weight": False, "header": False}):
            assert "NetworkX" in get_error_message(path, **options)
