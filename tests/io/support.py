"""Comparison of an ingested graph with a NetworkX graph, and extraction of the options that an error advises."""

import re
import shlex

import networkx as nx
import pytest

from distfactor import InputError, read_graph
from tests.graph.expected import read_ids
from tests.support import read_entries


def get_content(graph):
    """Return the kind, the set of ids and the entries of the ingested `graph`."""
    return graph.kind, set(read_ids(graph.rows)), read_entries(graph)


def get_expected_content(network, relabel=None, has_isolated_nodes=True):
    """Return what `get_content` must give for the NetworkX `network`, whose ids the mapping `relabel` replaces."""
    network = nx.relabel_nodes(network, relabel) if relabel else network
    entries = {(source, target): weight for source, target, weight in network.to_directed().edges.data("weight", 1)}
    ids = {node for node, degree in network.degree if degree or has_isolated_nodes}
    return "directed" if network.is_directed() else "undirected", ids, entries


def get_error_message(path, **options):
    """Return the message of the `InputError` that reading `path` with `options` must raise."""
    with pytest.raises(InputError) as error:
        read_graph(path, **options)
    return str(error.value)


def list_advised_options(message):
    """Return the `read_graph` options of each sequence of command-line options that `message` advises."""
    option_pattern = r"--(?:no-[a-z-]+|header|quotes|numeric-ids|[a-z-]+ (?!and )(?:'[^']*'|[\w-]+))"
    advice = []
    for sequence in re.findall(rf"{option_pattern}(?: {option_pattern})*", message):
        options = {}
        for option in re.findall(option_pattern, sequence):
            name, *value = shlex.split(option.removeprefix("--"))
            value = value[0] if value else not name.startswith("no-")
            options[name.removeprefix("no-").replace("-", "_")] = (
                int(value) if name in ("skip-rows", "first-id") else value
            )
        advice.append(options)
    return advice
