"""Recognition of files that start with counts: METIS, and edge or adjacency lists below a count or size line."""

import re
from itertools import islice

from ..formats.adjacency_list import INTEGER, SAMPLE_LINES
from ..formats.metis import MetisHeader
from .file_prefix import FilePrefix, Reading

_COUNT_WORD = r"(?:(?:nodes?|vertices|edges?|arcs|links|[nmve])\b|[\s,;|:=])*+"
_COUNT_LINE = re.compile(rf"(?:{_COUNT_WORD}\d++){{1,3}}{_COUNT_WORD}", re.IGNORECASE)


def find_metis_reading(prefix: FilePrefix) -> Reading | None:
    """Return the METIS reading of `prefix` if its counts hold and its neighbour lists are symmetric."""
    header_index, header_line = prefix.indexed_lines[0]
    header = MetisHeader.parse(header_line)
    if header is None or header.node_count < len(prefix.indexed_lines) - 1 or len(prefix.indexed_lines) < 3:
        return None
    lines = (line for line in prefix.sample.text.rstrip().split("\n")[header_index + 1 :] if not line.startswith("%"))
    rows = [line.split() for line in islice(lines, SAMPLE_LINES)]
    neighbor_lists = list(map(header.get_neighbors, rows))
    is_complete = prefix.is_complete and next(lines, None) is None
    if not are_lists_symmetric(neighbor_lists, 1, len(rows) if is_complete else header.node_count):
        return None
    if is_complete:
        edge_count = sum(int(other) >= node for node, others in enumerate(neighbor_lists, 1) for other in others)
        is_metis = header.edge_count in (edge_count, 2 * edge_count) and len(rows) <= header.node_count
    else:
        is_metis = len(set(map(len, rows))) > 1 or prefix.has_line_count(header.node_count + 1)
    advice = "Its counts and neighbour lists are those of a METIS file: pass --format metis."
    return Reading(advice, excludes_edge_list=True) if is_metis else None


def are_lists_symmetric(neighbor_lists: list[list[str]], first_node: int, node_count: int) -> bool:
    """Return whether the nodes from `first_node` that have `neighbor_lists` list each other, and no invalid node."""
    nodes = range(first_node, first_node + node_count)
    if not all(INTEGER.fullmatch(other) and int(other) in nodes for others in neighbor_lists for other in others):
        return False
    pairs = {(node, int(other)) for node, others in enumerate(neighbor_lists, first_node) for other in others}
    return all((other, node) in pairs for node, other in pairs if other - first_node < len(neighbor_lists))


def count_leading_count_lines(prefix: FilePrefix) -> int:
    """Return how many of the first rows of `prefix` state its numbers of nodes and edges: 0, 1 or 2."""
    start = prefix.table_start
    lines = prefix.lines[start : start + 2]
    if prefix.dialect and prefix.dialect.header and not prefix.dialect.is_header_commented:
        return 0
    numbers = [list(map(int, re.findall(r"\d+", line[:200]))) if _COUNT_LINE.fullmatch(line) else [] for line in lines]
    if len(lines) < 2 or not numbers[0] or len(prefix.rows[start]) < len(numbers[0]) or not prefix.rows[start][0]:
        return 0
    if list(map(len, numbers)) == [1, 1] and _describes_rows(prefix, [*numbers[0], *numbers[1]], start + 2):
        return 2
    return int(_describes_rows(prefix, numbers[0], start + 1))


def _describes_rows(prefix: FilePrefix, counts: list[int], start: int) -> bool:
    """Return whether `counts` are the numbers of nodes, or of edges, of the rows of `prefix` from `start`."""
    if not counts[0] or start >= len(prefix.rows):
        return False
    rows = prefix.rows[start:]
    has_other_shape = len(prefix.rows[start - 1]) != len(rows[0]) or not INTEGER.fullmatch(prefix.rows[start - 1][0])
    if any(len(row) != len(rows[0]) for row in rows) or len(rows[0]) < 2:
        return len(counts) < 3 and prefix.has_line_count(start + counts[0])  # a line for each node
    sources, targets = ({row[index] for row in rows} for index in (0, 1))
    ids = sources | targets
    has_integer_ids = all(map(INTEGER.fullmatch, ids))
    max_source, max_target = (max(map(int, side)) if has_integer_ids else None for side in (sources, targets))
    max_id = max(max_source or 0, max_target or 0) if has_integer_ids else None

    def is_node_count(count: int) -> bool:
        """Return whether `count` bounds the ids, or is their number."""
        is_id_count = count == len(ids) if prefix.is_complete and has_integer_ids else count >= len(ids)
        return is_id_count or (max_id is not None and count >= max_id)

    def is_edge_count(count: int) -> bool:
        """Return whether the file has `count` edges, each on one line or on a line for each direction."""
        if prefix.has_line_count(start + count):
            return True
        pairs = {(row[0], row[1]) for row in rows}
        mirrored_count = sum((target, source) in pairs for source, target in pairs)
        may_be_mirrored = mirrored_count == len(pairs) if prefix.is_complete else has_other_shape or mirrored_count > 0
        return may_be_mirrored and prefix.has_line_count(start + 2 * count)

    if has_other_shape:  # it cannot be an edge, so weak evidence suffices
        return any(is_node_count(count) or is_edge_count(count) for count in counts)
    if len(counts) < 2:
        return False
    first, second = counts[:2]
    is_shape = max_source is not None and max_target is not None and first >= max_source and second >= max_target
    if len(counts) == 3 and is_shape and is_edge_count(counts[2]):  # the size line of a sparse matrix
        return True
    if counts[2:] in ([], [0], [1]) and is_node_count(first) and is_edge_count(second):  # a third number is a flag
        return True
    if max_id is None or len(counts) == 3:
        return False
    if first > max_id <= second and is_edge_count(first):  # the edges are counted first
        return True
    # Without a matching number of edges, the first count must be exactly the number of nodes.
    return prefix.is_complete and first - max_id in (0, 1) and (first == second or max_id < first < second)
