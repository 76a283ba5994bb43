"""Adjacency list input: each line has a node and its neighbours, as in `1 2 3`, `1: 2, 3` or `1<tab>[2:0.5, 3:1]`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ...storage.arrow import to_arrow
from ..column_names import is_likely_column_name
from ..files.file_listing import InputFile
from ..source import TEXT_TYPE, TableSource
from ..text.dialect import NULL_MARKER, Row, TextOptions, build_comment_error
from ..text.streams import LineSplit, read_sample, split_lines
from .registry import build_format_error
from .tokens import pad_with_nulls, parse_numbers, tokenize

SAMPLE_LINES = 1000  # the maximum number of lines from which a layout is detected
MAX_TITLE_LINES = 10  # including any header
INTEGER = re.compile(r"-?\d{1,20}")

_FORMAT_NAME = "an adjacency list"
# In order of preference. Python and RE2 must give these patterns the same meaning.
_NODE_SEPARATORS = ("\t", " *-+> *", ":(?: |$)", ";", ",", r"\|", " ", ":")
_NEIGHBOR_SEPARATORS = "\t;,|"
_WEIGHTED_NEIGHBOR = re.compile(r"-?\d+: ?[-+.\deE]+")
_NETWORKX_PREAMBLE = r"\A#.*\n(?=# GMT )"  # the command line of the program that wrote the file


@dataclass(frozen=True)
class ListSyntax:
    """The punctuation of an adjacency list."""

    node_separator: str  # a regular expression for the text between a node and its neighbours
    neighbor_separator: str  # a space stands for any whitespace
    padding: str  # the characters that are trimmed from each id
    is_weighted: bool = False  # whether each neighbour has the form `id:weight`
    is_ambiguous: bool = False  # whether the spaces among the neighbours may be separators, or parts of ids

    def split_line(self, line: str) -> Row:
        """Return the node of `line` and its neighbours, without weights."""
        line = self.neighbor_separator.join(re.split(self.node_separator, line.strip(" "), maxsplit=1))
        fields = line.split(None if self.neighbor_separator == " " else self.neighbor_separator)
        ids = [token for field in fields if (token := field.strip(self.padding)) and token != NULL_MARKER]
        return [token.partition(":")[0] for token in ids] if self.is_weighted else ids


@dataclass(frozen=True)
class AdjacencyListSplit(LineSplit):
    """An `InputSplit` over lines of an adjacency list."""

    syntax: ListSyntax
    has_integer_ids: bool
    header_lines: tuple[str, ...]  # the title and the header, which every file may repeat
    yields_nodes: bool = False  # whether the batches are the nodes that have no neighbours, instead of the edges

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns`, out of source, target and weight, for each block of lines."""
        syntax = self.syntax
        for block in self.iter_blocks():
            lines = pc.utf8_trim(split_lines(self._normalize(block)), " ")
            if syntax.node_separator != syntax.neighbor_separator:
                separator = syntax.neighbor_separator.replace("\\", "\\\\")
                lines = pc.replace_substring_regex(lines, syntax.node_separator, separator, max_replacements=1)
            tokens = tokenize(lines, syntax.neighbor_separator, syntax.padding)
            is_node = tokens.positions == 0
            if self.yields_nodes:
                yield pad_with_nulls(tokens.select(tokens.line_lengths[tokens.line_indices] == 1), len(columns))
                continue
            node_indices = (np.arange(len(is_node)) - tokens.positions)[~is_node]
            arrays = {"source": tokens.text.take(to_arrow(node_indices)), "target": tokens.select(~is_node)}
            if syntax.is_weighted:
                arrays |= self._split_weights(arrays["target"])
            yield [arrays[name] for name in columns]

    def _normalize(self, block: str) -> str:
        """Return `block` without comments, the header and nulls."""
        block = self.options.strip_trailing_comments(block.removeprefix("\ufeff"))
        markers = self.options.comment_markers
        if any(marker in block for marker in markers):
            block = re.sub(_NETWORKX_PREAMBLE, "", block) if "#" in markers else block
            block = re.sub(rf"(?m)^[ \t]*[{re.escape(markers)}].*", self._drop_comment, block)
        for line in filter(block.__contains__, self.header_lines):
            block = re.sub(rf"(?m)^{re.escape(line)}$", "", block)
        return re.sub(r"(?m)\t\\N$", "", block) if NULL_MARKER in block else block

    def _drop_comment(self, line: re.Match[str]) -> str:
        """Return "" for a comment, and `line` itself if its first id starts with a comment marker."""
        text = line[0].lstrip()
        if self.has_integer_ids or self.options.is_unambiguous_comment(text):
            return ""
        if re.match(r"%[0-9A-Fa-f]{2}", text):  # a URL-encoded id
            return text
        raise build_comment_error(text, self.label)

    def _split_weights(self, neighbors: pa.Array) -> dict[str, pa.Array]:
        """Split the `id:weight` tokens `neighbors` into the columns target and weight."""
        tokens = tokenize(neighbors, ":")
        if (tokens.line_lengths != 2).any():
            raise build_format_error(self.label, _FORMAT_NAME, "only some neighbours have the form id:weight")
        weights = parse_numbers(tokens.select(tokens.positions == 1), pa.float64(), self.label, _FORMAT_NAME)
        return {"target": tokens.select(tokens.positions == 0), "weight": weights}


def open_adjacency_lists(label: str, files: Sequence[InputFile], options: TextOptions) -> TableSource:
    """Return a `TableSource` over `files`, with the syntax of the first one that has rows."""
    for file in files:
        if lines := [line for _, line in list_data_lines(read_sample(file, options).text, options)][:SAMPLE_LINES]:
            break
    else:
        return TableSource(label, {}, [])
    header_line_count = count_header_lines(lines, options)
    header, lines = tuple(lines[:header_line_count]), lines[header_line_count:]
    syntax = detect_syntax(lines, options)
    rows = list(filter(None, map(syntax.split_line, lines)))
    if syntax.is_ambiguous:
        raise InputError(
            f"The neighbours in {file.location} contain spaces. Pass --delimiter space if those separate ids, or "
            "--delimiter tab if each line has one neighbour."
        )
    if options.allows_quotes and _has_divided_quote(lines, syntax):
        cause = "a quoted id contains the separator, so the ids must be separated by tabs"
        raise build_format_error(repr(file.location), _FORMAT_NAME, cause)
    has_integer_ids = all(INTEGER.fullmatch(row[0]) for row in rows)
    splits = [
        split for file in files for split in AdjacencyListSplit(file, options, syntax, has_integer_ids, header).divide()
    ]
    types = {name: {TEXT_TYPE} for name in ("source", "target", "weight")[: 2 + syntax.is_weighted]}
    nodes = TableSource(label, {"node": {TEXT_TYPE}}, [replace(split, yields_nodes=True) for split in splits])
    return TableSource(label, types, splits, numeric_columns=frozenset(types) & {"weight"}, implied_nodes=nodes)


def list_data_lines(text: str, options: TextOptions) -> list[tuple[int, str]]:
    """Return the index and text of the first lines of `text` that are neither blank nor marked as comments.

    The result has more than `SAMPLE_LINES` elements if and only if `text` has that many such lines.
    """
    markers = tuple(options.comment_markers)
    lines = (
        (index, options.strip_trailing_comments(line))
        for index, line in enumerate(text.split("\n"))
        if line.strip(" \t,;|") and not line.lstrip().startswith(markers)
    )
    return list(islice(lines, SAMPLE_LINES + 1))


def has_networkx_preamble(text: str) -> bool:
    """Return whether `text` starts with the comments that NetworkX's `write_adjlist` writes."""
    return bool(re.match(_NETWORKX_PREAMBLE, text))


def detect_syntax(lines: list[str], options: TextOptions) -> ListSyntax:
    """Return the syntax under which the tokens of `lines` are integers, or else the most neighbours have a line."""
    text = "\n".join(lines)
    candidates = []
    for node_separator in _NODE_SEPARATORS if options.delimiter is None else ("\t", _escape(options.delimiter)):
        if not re.search(node_separator, text, re.MULTILINE):
            continue
        parts = [re.split(node_separator, line.strip(" "), maxsplit=1) for line in lines]
        nodes_text = "\n".join(part[0] for part in parts)
        neighbors_text = "\n".join(part[1].strip(" ") for part in parts if len(part) > 1)
        # Punctuation that occurs in the nodes is part of the ids.
        padding = " " + '"' * options.allows_quotes
        if re.search(r'(?m)^"?[\[{]', neighbors_text) and not re.search(r"[\[{]", nodes_text):
            padding += "[]{}'"
        separators = [mark for mark in _NEIGHBOR_SEPARATORS if mark in neighbors_text and mark not in nodes_text]
        is_ambiguous = not separators and " " in neighbors_text and " " not in nodes_text and node_separator == "\t"
        separators.append(node_separator[-1] if node_separator[-1] in _NEIGHBOR_SEPARATORS else " ")
        for separator in [options.delimiter] if options.delimiter else dict.fromkeys([*separators, " "]):
            is_default = is_ambiguous and separator == "\t" and not options.delimiter
            candidates.append(ListSyntax(node_separator, separator, padding, is_ambiguous=is_default))
    if len(candidates) < 2 and ":" not in text:
        return next(iter(candidates), ListSyntax("\t", "\t", " "))
    scores = dict(_score_syntax(syntax, lines) for syntax in candidates)
    return max(scores, key=scores.__getitem__, default=ListSyntax("\t", "\t", " "))


def _escape(text: str) -> str:
    """Return a pattern that matches `text`. Unlike `re.escape`, this is also valid for RE2."""
    return re.sub(r"([!-/:-@\[-^`{-~])", r"\\\1", text)


def _score_syntax(syntax: ListSyntax, lines: list[str]) -> tuple[ListSyntax, tuple[bool, bool, int]]:
    """Return `syntax`, marked as weighted if `lines` have weights, and a score of how well it explains `lines`."""
    rows = list(filter(None, map(syntax.split_line, lines)))
    nodes = {row[0] for row in rows}
    neighbors = {token for row in rows for token in row[1:]}
    has_integer_nodes = all(map(INTEGER.fullmatch, nodes))
    if has_integer_nodes and neighbors and all(map(_WEIGHTED_NEIGHBOR.fullmatch, neighbors)):
        syntax = replace(syntax, is_weighted=True)
        neighbors = {token.partition(":")[0] for token in neighbors}
    has_integer_neighbors = bool(neighbors) and all(map(INTEGER.fullmatch, neighbors))
    # Where there are tabs, the spaces in a node such as "Ann Lee" are part of its id.
    listed_count = -1 if syntax.node_separator == " " and "\t" in lines[0] else len(nodes & neighbors)
    return syntax, (has_integer_nodes and has_integer_neighbors, has_integer_neighbors, listed_count)


def count_header_lines(lines: list[str], options: TextOptions) -> int:
    """Return how many of the first `lines` are a title and a header: words above integers, or above other ids."""
    if options.header is False:
        return 0
    line_words = [set(re.findall(r'[^\s,;|:"\[\]{}>]+', line)) - {NULL_MARKER} for line in lines]
    for count in range(1, min(MAX_TITLE_LINES + 1, len(lines))):
        words, other_words = set().union(*line_words[:count]), set().union(*line_words[count:])
        first_word = re.split(r'[\s,;|:"]+', lines[count - 1].strip(' "'))[0]
        if INTEGER.fullmatch(first_word) or words & other_words:
            break
        has_numeric_rows = not any(re.search(r"[^-+.\deE]", word) for word in other_words)
        is_name = len(line_words[count - 1]) > 1 and is_likely_column_name(first_word) and not first_word[-1].isdigit()
        if has_numeric_rows or is_name:
            return count
    return int(bool(options.header))


def _has_divided_quote(lines: list[str], syntax: ListSyntax) -> bool:
    """Return whether `syntax` divides a quoted id of `lines`. One pair of quotes around all neighbours is valid."""
    for line in lines:
        node, *neighbors = re.split(syntax.node_separator, line.strip(" "), maxsplit=1)
        quoted_fields = re.findall(r'"[^"]*"', "".join(neighbors))
        is_list_quoted = quoted_fields == [field.strip(f" {_NEIGHBOR_SEPARATORS}") for field in neighbors]
        if node.count('"') % 2 or (
            not is_list_quoted and any(syntax.neighbor_separator in field for field in quoted_fields)
        ):
            return True
    return False
