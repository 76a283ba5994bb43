"""Pajek, GML, LGL, GraphML and GEXF input, which igraph and NetworkX parse in this process."""

import html
import math
import re
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from ...errors import InputError
from ..files.file_listing import InputFile
from ..text.dialect import TextOptions
from ..text.streams import open_decompressed, read_text
from .networks import Network, extract_network, parse_integer_labels
from .registry import build_format_error

_FORMAT_NAMES = {"pajek": "Pajek", "gml": "GML", "lgl": "LGL", "graphml": "GraphML", "gexf": "GEXF"}
_PAJEK_SECTION = re.compile(r"(?im)^[ \t]*\*(arcs|edges|matrix)(list)?\b.*\n?((?:(?![ \t]*\*).*\n?)*)")


def read_network_file(file: InputFile, format_name: str, options: TextOptions, kind: str | None) -> Network:
    """Read `file`. LGL does not store a direction, so it is directed if `kind` is."""
    label = repr(file.location)
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # about unused attributes
            if format_name in ("graphml", "gexf"):
                network = _read_with_networkx(file, format_name)
            else:
                network = _read_with_igraph(read_text(file, options), format_name, kind, label)
    except ImportError:
        raise InputError(
            f"Reading {_FORMAT_NAMES[format_name]} requires igraph and NetworkX. Install distfactor[formats]."
        ) from None
    return replace(network, ids=parse_integer_labels(network.ids), label=label)


def _read_with_networkx(file: InputFile, format_name: str) -> Network:
    """Read the GraphML or GEXF `file`. XML declares its own encoding."""
    import networkx as nx

    with open_decompressed(file.location) as stream:
        try:
            graph = nx.read_gexf(stream) if format_name == "gexf" else nx.read_graphml(stream, force_multigraph=True)
        except (nx.NetworkXError, ParseError, KeyError, TypeError, ValueError) as error:
            raise build_format_error(repr(file.location), _FORMAT_NAMES[format_name], str(error)[:200]) from None
    network = extract_network(graph)
    for name, default in graph.graph.get("edge_default", {}).items():
        values = network.edge_attributes.get(name, [None] * len(network.endpoints))
        network.edge_attributes[name] = [default if value is None else value for value in values]
    if network.ids == [f"n{index}" for index in range(len(network.ids))]:  # as igraph numbers its vertices
        return _use_names_as_ids(network)
    return replace(network, names=[None] * len(network.ids)) if network.names == network.ids else network


def _read_with_igraph(text: str, format_name: str, kind: str | None, label: str) -> Network:
    """Parse `text`, the content of the Pajek, GML or LGL file `label`."""
    import igraph

    text = text.removeprefix("\ufeff")
    with tempfile.TemporaryDirectory() as directory:  # igraph reads only from the local disk
        path = Path(directory, "graph")
        path.write_text(_normalize_pajek(text, label) if format_name == "pajek" else f"{text}\n", "utf-8")
        try:
            keywords = {"directed": kind == "directed"} if format_name == "lgl" else {}
            graph = igraph.Graph.Read(str(path), format_name, **keywords)
        except igraph.InternalError as error:
            cause = re.sub(r"Error at \S+: | -- [^-]*$", "", str(error))
            raise build_format_error(label, _FORMAT_NAMES[format_name], cause) from None
    attributes = {name: graph.vs[name] for name in graph.vs.attributes()}
    network = extract_network(graph)
    # igraph represents a missing number as NaN, and a missing string as "".
    edge_attributes = {
        name: [None if isinstance(value, float) and math.isnan(value) else value for value in values]
        for name, values in network.edge_attributes.items()
    }
    network = replace(network, edge_attributes=edge_attributes)
    if format_name == "lgl":
        return network
    names = [_format_name(name) for name in attributes.get("name", attributes.get("label", network.names))]
    if format_name == "pajek":
        ids = list(range(1, graph.vcount() + 1))
        return _use_names_as_ids(replace(network, ids=ids, names=names, is_bipartite="type" in attributes))
    if any(map(math.isnan, attributes.get("id", [math.nan]))):
        raise build_format_error(label, "GML", "every node must have an id")
    network = replace(
        network,
        ids=list(map(int, attributes["id"])),
        names=[name and re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), name) for name in names],
        sides=attributes.get("bipartite", network.sides),
    )
    # NetworkX and igraph write the ids 0, 1, 2, and store each node's own id as its label or name.
    return _use_names_as_ids(network) if network.ids == list(range(len(names))) else network


def _normalize_pajek(text: str, label: str) -> str:
    """Return `text` without the blank lines and empty sections that would change what igraph reads."""
    text = "".join(f"{line}\n" for line in text.split("\n") if re.match(r"\s*[^%\s]", line))
    text = _PAJEK_SECTION.sub(lambda section: section[0] if section[3] else "", text)
    section_names = {section[1].lower() for section in _PAJEK_SECTION.finditer(text)}
    if "edges" in section_names and len(section_names) > 1:
        cause = "it has both *Arcs and *Edges, but a graph is either directed or undirected"
        raise build_format_error(label, "Pajek", cause)
    if len(re.findall(r"(?im)^[ \t]*\*network\b", text)) > 1:
        raise build_format_error(label, "Pajek", "it has several networks")
    return text


def _format_name(value: Any) -> str | None:
    """Return the attribute `value` from igraph as text, or None if it is missing."""
    if isinstance(value, float):
        return None if math.isnan(value) else str(int(value) if value.is_integer() else value)
    return value or None


def _use_names_as_ids(network: Network) -> Network:
    """Replace the ids of `network`, which are only positions in its file, by its names if those identify the nodes."""
    names: Sequence[Any] = network.names
    if None in names or len(set(names)) < len(names):
        return network
    return replace(network, ids=list(map(str, names)), names=[None] * len(names))
