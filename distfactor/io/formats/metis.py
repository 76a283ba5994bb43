"""METIS input: a line of counts, and then the neighbours of node i on line i."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...engine import TaskExecutor
from ...limits import MAX_NODES, check_limit
from ...storage.arrow import to_arrow, to_numpy
from ...tables.id_hashing import hash_ids
from ..files.file_listing import InputFile
from ..source import TableSource
from ..text.dialect import TextOptions
from ..text.streams import LineSplit, read_sample, split_lines
from .registry import build_format_error
from .tokens import build_numbered_graph, parse_node_numbers, parse_numbers, tokenize

_FORMAT_NAME = "METIS"
_HEADER = re.compile(r"\s*(\d{1,20})\s+(\d{1,20})(?:\s+([01]{1,3})(?:\s+(\d{1,20}))?)?\s*")


class MetisHeader(NamedTuple):
    """The counts and the layout that the first line declares."""

    node_count: int
    edge_count: int
    prefix_length: int  # the number of node sizes and node weights that precede each list
    is_weighted: bool  # whether a weight follows each neighbour

    @classmethod
    def parse(cls, line: str) -> MetisHeader | None:
        """Return the header that `line` represents, or None."""
        if not (match := _HEADER.fullmatch(line)):
            return None
        has_sizes, has_node_weights, has_edge_weights = map(int, (match[3] or "").zfill(3))
        prefix_length = has_sizes + has_node_weights * int(match[4] or 1)
        return cls(int(match[1]), int(match[2]), prefix_length, bool(has_edge_weights))

    def get_neighbors(self, fields: list[str]) -> list[str]:
        """Return the neighbours among the `fields` of one line."""
        return fields[self.prefix_length :: 1 + self.is_weighted]


class _Checksums(NamedTuple):
    """Sums over the neighbours of a split."""

    edge_count: int  # each edge is counted at its lower endpoint
    asymmetry: int  # sums to 0 modulo 2⁶⁴ over all splits if every edge is listed at both endpoints


@dataclass(frozen=True)
class MetisSplit(LineSplit):
    """An `InputSplit` over lines of a METIS file. It yields each edge in both directions."""

    header: MetisHeader
    skipped_line_count: int  # the number of lines up to and including the header
    first_node: int = 1

    def iter_batches(self, columns: Sequence[str], numeric_columns: Sequence[str] = ()) -> Iterator[list[pa.Array]]:
        """Yield `columns`, out of source, target and weight, for each block of lines."""
        header = self.header
        first_node = self.first_node
        for block in self.iter_blocks(self.skipped_line_count):
            tokens = tokenize(_split_uncommented_lines(block))
            offsets = tokens.positions - header.prefix_length
            is_neighbor = (offsets >= 0) & (offsets % (1 + header.is_weighted) == 0)
            arrays = {
                "source": to_arrow(tokens.line_indices[is_neighbor] + first_node),
                "target": parse_node_numbers(tokens.select(is_neighbor), header.node_count, self.label, _FORMAT_NAME),
            }
            if "weight" in columns:
                if (np.maximum(tokens.line_lengths - header.prefix_length, 0) % 2).any():
                    raise build_format_error(self.label, _FORMAT_NAME, "a neighbour has no weight")
                weights = tokens.select((offsets >= 0) & ~is_neighbor)
                arrays["weight"] = parse_numbers(weights, pa.float64(), self.label, _FORMAT_NAME)
            first_node += len(tokens.line_lengths)
            yield [arrays[name] for name in columns]

    def count_lines(self) -> int:
        """Return the number of lines that are not comments."""
        blocks = self.iter_blocks(self.skipped_line_count)
        return sum(len(_split_uncommented_lines(block)) for block in blocks)

    def compute_checksums(self) -> _Checksums:
        """Parse the split, and return the values that `open_metis` compares with the header."""
        checksums = _Checksums(0, 0)
        for columns in self.iter_batches(["source", "target"]):
            sources, targets = map(to_numpy, columns)
            # The terms of an edge's two directions cancel, modulo 2⁶⁴.
            keys = hash_ids(to_arrow(np.minimum(sources, targets) << 32 | np.maximum(sources, targets)), 0)
            checksums = _Checksums(
                checksums.edge_count + int((sources <= targets).sum()),
                checksums.asymmetry + int(keys[sources < targets].sum()) - int(keys[sources > targets].sum()),
            )
        return checksums


def _split_uncommented_lines(block: str) -> pa.Array:
    """Return the lines of `block` other than comments. A blank line is a node without edges."""
    lines = split_lines(block)
    if "%" in block or "#" in block:
        return lines.filter(pc.invert(pc.match_substring_regex(lines, r"^\s*[%#]")))
    return lines


def open_metis(file: InputFile, options: TextOptions) -> TableSource:
    """Return a `TableSource` over `file`, after parallel passes that number its lines and validate its edges."""
    label = repr(file.location)
    lines = read_sample(file, options).text.split("\n")
    header_index = next((index for index, line in enumerate(lines) if re.match(r"\s*[^%#\s]", line)), 0)
    if (header := MetisHeader.parse(lines[header_index])) is None:
        cause = f"its first line, {lines[header_index][:80]!r}, does not give the numbers of nodes and edges"
        raise build_format_error(label, _FORMAT_NAME, cause)
    check_limit(header.node_count, MAX_NODES, "nodes")
    splits = MetisSplit(file, options, header, header_index + 1).divide()
    executor = TaskExecutor(entry_count=sum(split.row_count for split in splits))
    line_counts = executor.map("count-lines", MetisSplit.count_lines, splits[:-1]) if len(splits) > 1 else []
    first_nodes = accumulate(line_counts, initial=1)
    splits = [replace(split, first_node=first_node) for split, first_node in zip(splits, first_nodes, strict=True)]
    checksums = executor.map("check-edges", MetisSplit.compute_checksums, splits)
    edge_count, asymmetry = map(sum, zip(*checksums, strict=True))
    if asymmetry % 2**64:
        raise build_format_error(label, _FORMAT_NAME, "an edge is not listed at both of its endpoints")
    if header.edge_count not in (edge_count, 2 * edge_count):  # some writers count both directions
        cause = f"its first line declares {header.edge_count:,} edges, and it has {edge_count:,}"
        raise build_format_error(label, _FORMAT_NAME, cause)
    return build_numbered_graph(label, splits, header.node_count, header.is_weighted, "undirected")
