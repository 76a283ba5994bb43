"""Conversion of node ids, names and tree vertices to single-line labels of bounded length."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from ..hierarchy.tree import Vertex

_DEFAULT_MAX_LABEL_LENGTH = 28  # the default maximum length of a label, in characters


def format_label(value: Any, max_length: int = _DEFAULT_MAX_LABEL_LENGTH) -> str:
    """Format the id or name `value` as one printable line of at most `max_length` characters.

    URLs, paths and numbers usually differ in their suffix, so they are truncated at the start.
    """
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = "".join(map(_replace_unprintable_character, text))
    if len(text) <= max_length:
        return text
    return f"…{text[1 - max_length :]}" if "/" in text or text.isdigit() else f"{text[: max_length - 1]}…"


def format_node_labels(columns: Mapping[str, list[Any]], max_length: int = _DEFAULT_MAX_LABEL_LENGTH) -> list[str]:
    """Return a label for each row of the node table `columns`: its `name` if it has one, or else its id."""
    names = [name if isinstance(name, str) else None for name in columns.get("name", ())]
    return [format_label(name or node, max_length) for node, name in zip_longest(columns["node"], names)]


def format_top_nodes(top_nodes: list[dict[str, Any]], max_length: int) -> list[str]:
    """Return the label of each of `top_nodes`, which are records in the top list of a vertex."""
    return [format_label(node.get("name") or node["node"], max_length) for node in top_nodes]


def format_vertex_label(vertex: Vertex, node_count: int, max_length: int) -> str:
    """Return the features in the label of `vertex` that fit in `max_length`, or else `node_count` top nodes.

    Features are not truncated, because long ones often differ only at the end.
    """
    if vertex.label and (label := _join_within_length(vertex.label.split(", "), max_length)):
        return format_label(label, max_length)
    if vertex.components:
        return format_label(f"{vertex.components:,} small components", max_length)
    top_nodes = vertex.top or vertex.top_targets or []
    return _join_within_length(format_top_nodes(top_nodes[:node_count], min(max_length, 36)), max_length)


def _join_within_length(names: list[str], max_length: int) -> str:
    """Join as many of the leading `names` as fit in `max_length` characters."""
    prefixes = [", ".join(names[:stop]) for stop in range(len(names) + 1)]
    return max((text for text in prefixes if len(text) <= max_length), key=len)


def _replace_unprintable_character(character: str) -> str:
    """Return `character` if it is printable, or else a space for whitespace and U+FFFD for any other character."""
    if character.isprintable():
        return character
    return " " if character.isspace() else "\ufffd"
