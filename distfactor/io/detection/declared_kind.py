"""The direction that an edge list declares: in a comment, as SNAP and KONECT do, or in Gephi's column Type."""

import functools
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...engine import TaskExecutor
from ...errors import InputError
from ..source import InputSplit, TableSource, decode_column

_DIRECTED_COMMENT = re.compile(r"asym\b|directed\b(?!\W*(false|no|0)\b)|.*(?<!not )(?<!non-)\bdirected (graph|network)")
_DIRECTIONS = {"directed", "undirected"}


def find_declared_kind(table: TableSource) -> Any:
    """Return the kind of graph that `table` declares, or None. Raise `InputError` if it mixes directions."""
    if table.declared_kind:
        return table.declared_kind
    comments = [comment.lower() for comment in table.leading_comments]
    # "The undirected version of a directed graph" declares nothing, but SNAP's first line is definite.
    considered_comments = comments[:1] if any("undirected" in comment for comment in comments) else comments
    if any(_DIRECTED_COMMENT.match(comment) and "undirected" not in comment for comment in considered_comments):
        return "directed"
    column = next((name for name in table.types if name.lower() == "type" and name not in table.numeric_columns), None)
    if column is None or not table.splits or not _read_directions(column, table.splits[0], is_sample=True):
        return None
    executor = TaskExecutor(entry_count=table.row_count)
    executor = executor.to_in_process() if table.in_memory else executor
    directions = set().union(*executor.map("read-types", functools.partial(_read_directions, column), table.splits))
    if len(directions) > 1:
        raise InputError(
            f"Column {column!r} of {table.label} marks some edges as directed and some as undirected. Pass --kind "
            "undirected to ignore all directions, or --kind directed to read every edge from its source to its target."
        )
    return directions.pop()


def _read_directions(column: str, split: InputSplit, is_sample: bool = False) -> set[str]:
    """Return those of "directed" and "undirected" that occur in `column` of `split`, or of its first batch."""
    directions = set()
    for (values,) in split.iter_batches([column]):
        values = decode_column(values)
        if values.type in (pa.string(), pa.large_string()):
            directions |= _DIRECTIONS & set(pc.ascii_lower(values.unique()).to_pylist())
        if is_sample:
            break
    return directions
