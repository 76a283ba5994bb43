"""DIMACS input: a problem line `p TYPE NODES EDGES`, and a line `e u v` for each edge or `a u v w` for each arc."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ...engine import TaskExecutor
from ...limits import MAX_NODES, check_limit
from ...storage.arrow import to_numpy
from ..files.file_listing import InputFile
from ..source import TableSource
from ..text.dialect import TextOptions
from ..text.streams import LineSplit, read_sample, split_lines
from .registry import build_format_error
from .tokens import build_numbered_graph, parse_node_numbers, parse_numbers, tokenize

_FORMAT_NAME = "DIMACS"
_PROBLEM_LINE = re.compile(r"(?m)^[ \t]*p[ \t]+(?!cnf\b)\S+[ \t]+(\d+)[ \t]+(\d+)")
_EDGE_LINE = re.compile(r"(?m)^[ \t]*(?:([ae])[ \t]+)?(\d.*)")  # the PACE variant omits the letter
# Comments, the problem line, and the lines that describe nodes or the instance.
_OTHER_LINE = r"^\s*([c#%]|[pnvdx]\s|$)"
_COLUMN_NAMES = ("source", "target", "weight")


@dataclass(frozen=True)
class DimacsSplit(LineSplit):
    """An `InputSplit` over lines of a DIMACS file."""

    node_count: int
    letter: str  # the first token of every edge: "e", "a", or "" for none
    is_weighted: bool

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns`, out of source, target and weight, for each block of lines."""
        first_position = len(self.letter)
        for lines in self._iter_edge_lines():
            tokens = tokenize(lines)
            is_valid = tokens.line_lengths == first_position + 2 + self.is_weighted
            if self.letter:
                is_valid &= to_numpy(pc.starts_with(tokens.select(tokens.positions == 0), self.letter))
            if not is_valid.all():
                cause = f"the line {lines[int(is_valid.argmin())].as_py()[:80]!r} does not match the first edge"
                raise build_format_error(self.label, _FORMAT_NAME, cause)
            fields = [tokens.select(tokens.positions == first_position + _COLUMN_NAMES.index(name)) for name in columns]
            yield [
                parse_numbers(text, pa.float64(), self.label, _FORMAT_NAME)
                if name == "weight"
                else parse_node_numbers(text, self.node_count, self.label, _FORMAT_NAME)
                for name, text in zip(columns, fields, strict=True)
            ]

    def count_edges(self) -> int:
        """Return the number of lines that are edges."""
        return sum(map(len, self._iter_edge_lines()))

    def _iter_edge_lines(self) -> Iterator[pa.Array]:
        for lines in map(split_lines, self.iter_blocks()):
            yield lines.filter(pc.invert(pc.match_substring_regex(lines, _OTHER_LINE)))


def open_dimacs(file: InputFile, options: TextOptions) -> TableSource:
    """Return a `TableSource` over `file`, after a parallel pass that checks its number of edges."""
    label = repr(file.location)
    text = read_sample(file, options).text
    if not (problem := _PROBLEM_LINE.search(text)):
        raise build_format_error(label, _FORMAT_NAME, "it has no line such as 'p edge NODES EDGES'")
    node_count, declared_count = map(int, problem.groups())
    check_limit(node_count, MAX_NODES, "nodes")
    blocks = LineSplit(file, options).iter_blocks()  # a line for each node may precede the edges
    if (first_edge := next(filter(None, map(_EDGE_LINE.search, blocks)), None)) is None:
        return TableSource(label, {}, [])
    if (number_count := len(first_edge[2].split())) not in (2, 3):
        cause = f"the line {first_edge[0][:80]!r} is not two nodes and an optional weight"
        raise build_format_error(label, _FORMAT_NAME, cause)
    letter = first_edge[1] or ""
    splits = DimacsSplit(file, options, node_count, letter, number_count == 3).divide()
    executor = TaskExecutor(entry_count=sum(split.row_count for split in splits))
    edge_count = sum(executor.map("count-edges", DimacsSplit.count_edges, splits))
    # Published colouring instances list or count each undirected edge either once or twice.
    if edge_count != declared_count and (
        letter != "e" or 2 * min(edge_count, declared_count) != max(edge_count, declared_count)
    ):
        raise build_format_error(label, _FORMAT_NAME, f"it declares {declared_count:,} edges, and has {edge_count:,}")
    kind = "directed" if letter == "a" else "undirected"
    return build_numbered_graph(label, splits, node_count, number_count == 3, kind)
