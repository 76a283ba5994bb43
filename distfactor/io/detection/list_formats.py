"""Recognition of neighbour lists, whose rows may all have the same length and then also parse as a table."""

import re
from collections import Counter
from statistics import median

from ..column_names import is_standard_header
from ..formats.adjacency_list import INTEGER, count_header_lines, detect_syntax, has_networkx_preamble
from ..text.dialect import WHITESPACE, Row
from ..text.header_detection import NUMBER
from .counted_formats import are_lists_symmetric
from .file_prefix import FilePrefix, Reading

_LIST_PUNCTUATION = re.compile(r"[\s,;|:>\[{]")
_LGL_TEXT = re.compile(r"(?:# \S+\n(?:[^#\s]\S*(?: [-+.\deE]+)?\n)*+)++")
_MIN_COMPARED_ROWS = 10  # with fewer rows, a resemblance to neighbours may be a coincidence
_MAX_MEDIAN_RATIO = 4
_MIN_UNNUMBERED_ROWS = 5


def find_adjacency_list_reading(prefix: FilePrefix, count_line_count: int = 0) -> Reading | None:
    """Return the reading of `prefix` as an adjacency list, below `count_line_count` lines of counts, or None."""
    start = _find_first_list(prefix) + count_line_count
    options = "--format adjlist"
    if count_line_count or start > 1:
        options += f" --skip-rows {prefix.get_line_number(start - 1)}"
    advice = f"If each line has a node and its neighbours, pass {options}."
    lines = prefix.lines[start:]
    table_rows = prefix.rows[start:]
    dialect = prefix.dialect
    is_table = dialect is not None and all(len(row) == len(dialect.column_names) for row in table_rows)
    if has_networkx_preamble(prefix.sample.text):
        return Reading(advice, excludes_edge_list=True)
    if not lines or (is_table and not _has_distinct_nodes(table_rows)):
        return None
    has_standard_header = any(map(is_standard_header, prefix.rows[: max(start, 1 if dialect else 10)]))
    rows = table_rows = [[field for field in row if field] or [""] for row in table_rows]
    if not is_table or any(_LIST_PUNCTUATION.search(field) for row in table_rows for field in row[:2]):
        syntax = detect_syntax(lines, prefix.options)
        rows = [syntax.split_line(line) or [""] for line in lines]
        if not _has_distinct_nodes(rows):
            return None
        if has_standard_header and len(rows) < _MIN_COMPARED_ROWS and not _has_integer_ids(rows):
            return None
        if is_table and (syntax.is_weighted or _has_packed_lists(rows, table_rows)):
            return Reading(advice, excludes_edge_list=_has_integer_ids(rows) and max(map(len, rows)) > 3)
    if has_standard_header:
        return None
    if 2 * sum(map(_has_repeated_neighbor, rows)) >= len(rows):  # as the rows of a matrix have
        return None
    if not is_table:
        has_fractions = any(NUMBER.fullmatch(token) and "." in token for row in rows for token in row[1:])
        is_ragged = len(set(map(len, rows))) > 1 or (dialect is not None and rows != table_rows)
        return Reading(advice) if is_ragged and not has_fractions else None
    if max(map(len, table_rows)) < 3 or any(map(_has_repeated_neighbor, table_rows)):
        return None
    neighbors = [token for row in table_rows for token in row[1:]]
    if not all(map(INTEGER.fullmatch, neighbors)) and any(map(NUMBER.fullmatch, neighbors)):
        return None
    is_closed = _is_closed(table_rows)
    has_zero_diagonal = all(row[index : index + 1] == ["0"] for index, row in enumerate(table_rows))
    is_likely = not has_zero_diagonal and (is_closed or _has_similar_columns(table_rows))
    if dialect and dialect.header and not INTEGER.fullmatch(dialect.header[-1]):  # the user must choose the columns
        return Reading(advice, is_likely=False) if is_likely else None
    return Reading(advice, is_likely, excludes_edge_list=is_closed and len(table_rows[0]) > 4)


def find_unnumbered_list_reading(prefix: FilePrefix) -> Reading | None:
    """Return a reading if line i of `prefix` lists the neighbours of node i, as in METIS without its first line."""
    rows = prefix.rows
    if not prefix.is_complete or len(rows) < _MIN_UNNUMBERED_ROWS:
        return None
    if not any(are_lists_symmetric(rows, first_node, len(rows)) for first_node in (0, 1)):
        return None
    return Reading("If line i has the neighbours of node i, start each line with its node, and pass --format adjlist.")


def find_lgl_reading(prefix: FilePrefix) -> Reading | None:
    """Return the LGL reading of `prefix` if each comment is a node, which is followed by its neighbours."""
    text = prefix.sample.text
    if prefix.dialect and prefix.dialect.delimiter != WHITESPACE:
        return None
    if not text.startswith("# ") or not _LGL_TEXT.fullmatch(text.rstrip("\n") + "\n"):
        return None
    nodes = set(re.findall(r"(?m)^# (\S+)", text))
    rows = [line.split() for line in prefix.lines]
    neighbors = {row[0] for row in rows}
    node_patterns, neighbor_patterns = (
        {re.sub(r"\d+", "0", token) for token in tokens} for tokens in (nodes, neighbors)
    )
    has_weights = all(len(row) == 1 or NUMBER.fullmatch(row[1]) for row in rows)
    has_word_ids = has_weights and not any(map(NUMBER.fullmatch, neighbors)) and len(neighbors) == len(rows)
    if node_patterns & neighbor_patterns or has_word_ids:
        return Reading("If each line '# node' precedes that node's neighbours, pass --format lgl.")
    return None


def _find_first_list(prefix: FilePrefix) -> int:
    """Return the index of the first line of `prefix` that is not a title or a header."""
    if prefix.dialect is None:
        return 0 if prefix.options.header else count_header_lines(prefix.lines, prefix.options)
    start = prefix.table_start
    if start == 1 and len(prefix.rows[0]) > 2 and _has_integer_ids(prefix.rows[:1]):  # a header only by request
        return 0
    if prefix.dialect.numeric_columns:
        return start
    # A list may resemble a title or a header, but its ids have rows of their own.
    skipped_tokens = {token for line in prefix.lines[:start] for token in _LIST_PUNCTUATION.split(line)} - {""}
    return 0 if any(row[0].rstrip(":") in skipped_tokens for row in prefix.rows[start:]) else start


def _has_distinct_nodes(rows: list[Row]) -> bool:
    return len({row[0] for row in rows}) == len(rows)


def _has_repeated_neighbor(row: Row) -> bool:
    return len(set(row[1:])) < len(row) - 1


def _has_integer_ids(rows: list[Row]) -> bool:
    return all(INTEGER.fullmatch(token) for row in rows for token in row)


def _count_listed_neighbors(rows: list[Row]) -> int:
    """Count the distinct neighbours in `rows` that have a row of their own."""
    return len({row[0] for row in rows} & {token for row in rows for token in row[1:]})


def _has_packed_lists(rows: list[Row], table_rows: list[Row]) -> bool:
    """Return whether `rows` are better tokens than `table_rows`, whose fields would then be lists such as `2,3`."""
    if rows == table_rows:
        return False
    if all(INTEGER.fullmatch(token) for row in rows for token in row[1:]) and not _has_integer_ids(table_rows):
        return _has_integer_ids(rows) or [row[0] for row in rows] == [row[0] for row in table_rows]
    split_rows = [row for row, table_row in zip(rows, table_rows, strict=True) if row != table_row]
    known_ids = {row[0] for row in rows} | {row[-1] for row in table_rows}
    if 2 * sum(len(row) > 2 and known_ids.issuperset(row) for row in split_rows) >= len(split_rows):
        return True
    if 4 * len(split_rows) < len(rows):
        return False
    if _count_listed_neighbors(rows) > _count_listed_neighbors(table_rows) + 1:
        return True
    if any(len(table_row) > 2 or row[0] != table_row[0] for row, table_row in zip(rows, table_rows, strict=True)):
        return False
    # The neighbours of a bipartite graph have no rows, but they recur in different lists.
    token_counts = Counter(token for neighbors in {tuple(row[1:]) for row in rows} for token in neighbors)
    return max(token_counts.values(), default=0) > 1 and not any(" " in row[-1] for row in table_rows)


def _is_closed(rows: list[Row]) -> bool:
    """Return whether every neighbour in `rows` has a row, and few rows or all of them list their own node."""
    loop_count = sum(row[0] in row[1:] for row in rows)
    has_usual_loops = loop_count == len(rows) or 4 * loop_count <= len(rows)
    return has_usual_loops and {token for row in rows for token in row} == {row[0] for row in rows}


def _has_similar_columns(rows: list[Row]) -> bool:
    """Return whether the third column of `rows` resembles the second, as neighbours do and weights or times do not."""
    rows = [row for row in rows if len(row) > 2]
    if len(rows) < (_MIN_COMPARED_ROWS if len(rows[0]) == 3 else 4):
        return False
    first, second, third = ([row[index] for row in rows] for index in range(3))
    if 2 * len(set(third)) < len(set(second)):
        return False
    if not _has_integer_ids([row[1:] for row in rows]):
        return not set(third).isdisjoint({*first, *second})
    medians = [1 + median(abs(int(token)) for token in column) for column in (second, third)]
    max_id = max(abs(int(token)) for token in (*second, *third, *filter(INTEGER.fullmatch, first)))
    has_outlier_column = median(abs(int(row[-1])) for row in rows) > 1000 * (1 + max_id)  # such as Unix times
    return max(medians) <= _MAX_MEDIAN_RATIO * min(medians) and not has_outlier_column
