"""Inference of the source, target, weight, id and name columns of a table from its column names and types.

An ambiguous table raises `InputError`, because a wrong inference would silently produce a wrong graph.
"""

import re
import shlex
from dataclasses import dataclass

from ..errors import InputError
from .column_names import (
    EDGE_NAME_PAIRS,
    ENTITY_WORDS,
    ID_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    PLACEHOLDER_NAME,
    POSSIBLE_WEIGHT_NAMES,
    STANDARD_NAME_PAIRS,
    WEIGHT_NAMES,
    find_paired_names,
    get_stem,
    is_likely_column_name,
    is_row_id_name,
    normalize_column_name,
    split_words,
)
from .source import TableSource
from .text.numeric_ids import NUMERIC_IDS_HINT

_NODE_WORDS = {"node", "vertex", *ENTITY_WORDS}
_KIND_OPTION_HINT = "Pass --kind bipartite for two node types, and otherwise --kind undirected or --kind directed."


@dataclass(frozen=True)
class EdgeColumns:
    """The source, target and weight columns of an edge list. The `repr` is part of a resumable load's fingerprint."""

    source: str
    target: str
    weight: str | None
    ignored: tuple[str, ...]


def infer_edge_columns(
    table: TableSource, source: str | None, target: str | None, weight: str | bool | None, kind: str | None
) -> EdgeColumns:
    """Resolve the options `source`, `target` and `weight` to columns of `table`, inferring those that are None.

    `weight=True` requires a weight column and `weight=False` ignores any. If `kind` is None and the table may be
    bipartite, raises `InputError`.
    """
    names = [name for name in table.types if name.strip()]
    weight_column = resolve_column(table, weight) if isinstance(weight, str) else None
    is_explicit = source is not None and target is not None
    source, target = _infer_endpoint_columns(table, [name for name in names if name != weight_column], source, target)
    hints = table.other_readings
    if kind is None:
        _check_single_node_type(table, source, target, is_explicit)
        if {source, target} <= table.numeric_columns and all(map(PLACEHOLDER_NAME.fullmatch, (source, target))):
            hints = (f"Also pass --kind bipartite if columns {source} and {target} number two node types.", *hints)
    remaining_names = [name for name in names if name not in (source, target)]
    if weight is None or weight is True:
        weight_column = _infer_weight_column(table, remaining_names, weight is True, hints)
    if len({source, target, weight_column}) < 3:
        raise InputError(
            f"source={source!r}, target={target!r} and weight={weight_column!r} must be different columns. "
            f"{_describe_columns(table)}"
        )
    return EdgeColumns(source, target, weight_column, tuple(name for name in remaining_names if name != weight_column))


def infer_node_columns(table: TableSource) -> tuple[str, str | None]:
    """Return the id column of the node list `table`, and its name column or None."""
    columns_by_normalized_name = {normalize_column_name(name): name for name in table.types}
    names = [name for name in table.types if name.strip()]
    standard_names = [
        columns_by_normalized_name[name] for name in ID_COLUMN_NAMES if name in columns_by_normalized_name
    ]
    names_with_id = [name for name in names if "id" in split_words(name)]
    id_column = (standard_names or names_with_id or names)[0]
    if not table.has_column_names:
        return id_column, names[1] if len(names) > 1 else None
    name_columns = [
        columns_by_normalized_name[name] for name in LABEL_COLUMN_NAMES if name in columns_by_normalized_name
    ]
    return id_column, next((name for name in name_columns if name != id_column), None)


def check_id_formatting(columns: list[tuple[TableSource, str]]) -> None:
    """Raise `InputError` if one of the id `columns` is formatted like 7.0 and another like 7.

    pandas writes 7 as 7.0 once a column has contained a null.
    """
    float_columns = [(table, name) for table, name in columns if name in table.float_formatted_columns]
    if float_columns and any(name in table.numeric_columns - table.float_formatted_columns for table, name in columns):
        table, name = float_columns[0]
        raise InputError(
            f"Column {name!r} of {table.label} formats ids like 7.0 and another column formats them like 7, "
            f"which would be two nodes. {NUMERIC_IDS_HINT}"
        )


def _infer_endpoint_columns(
    table: TableSource, names: list[str], source: str | None, target: str | None
) -> tuple[str, str]:
    """Return the source and target columns of `table`, inferring `source` or `target` from `names` if it is None."""
    source = None if source is None else resolve_column(table, source)
    target = None if target is None else resolve_column(table, target)
    if source is not None and target is not None:
        return source, target
    columns_by_normalized_name = {normalize_column_name(name): name for name in names}
    standard_pairs = [pair for pair in STANDARD_NAME_PAIRS if set(pair) <= columns_by_normalized_name.keys()]
    if len(standard_pairs) == 1:
        candidates = [columns_by_normalized_name[name] for name in standard_pairs[0]]
    elif not table.has_column_names:
        # Three string columns may be subject, relation and object, and then the endpoints are not the first two.
        numeric_columns = table.numeric_columns
        starts_with_endpoints = len(names) < 3 or names[2] in numeric_columns or {*names[:2]} <= numeric_columns
        candidates = names[:2] if starts_with_endpoints else []
    else:
        candidates = [name for name in names if normalize_column_name(name) not in POSSIBLE_WEIGHT_NAMES]
        if len(candidates) > 2:
            candidates = [name for name in candidates if "id" in split_words(name) and not is_row_id_name(name)]
        if len(candidates) != 2 and names[:2] in find_paired_names(names) and get_stem(names[0]) <= _NODE_WORDS:
            candidates = names[:2]
    if len(candidates) != 2 or (source or target or candidates[0]) not in candidates:
        raise InputError(
            f"Cannot infer which columns of {table.label} are the endpoints of an edge. {_describe_columns(table)} "
            + " ".join(("Pass --source and --target.", *table.other_readings))
        )
    if source == candidates[1] or target == candidates[0] or (not standard_pairs and _is_target_first(*candidates)):
        candidates.reverse()
    return candidates[0], candidates[1]


def _infer_weight_column(table: TableSource, names: list[str], is_required: bool, hints: tuple[str, ...]) -> str | None:
    """Return the weight column among the columns `names` of `table`, or None. An ambiguity error ends with `hints`."""
    if weight_names := [name for name in names if normalize_column_name(name) in WEIGHT_NAMES]:
        return weight_names[0]
    numeric_names = [name for name in names if name in table.numeric_columns]
    if is_required:
        if not numeric_names or (table.has_column_names and len(numeric_names) > 1):
            raise InputError(
                f"Cannot infer the weight column of {table.label}. {_describe_columns(table)} Pass --weight COLUMN."
            )
        return numeric_names[0]
    for name in numeric_names:
        if PLACEHOLDER_NAME.fullmatch(name) or {*split_words(name)} & POSSIBLE_WEIGHT_NAMES:
            raise InputError(
                f"Column {name!r} of {table.label} is numeric, and may contain weights. "
                + " ".join((f"Pass --weight {shlex.quote(name)} or --no-weight.", *hints))
            )
    return None


def _check_single_node_type(table: TableSource, source: str, target: str, is_explicit: bool) -> None:
    """Raise `InputError` if the names `source` and `target`, or a comment of `table`, suggest a bipartite graph."""
    if table.has_column_names:
        if _has_two_node_types(source, target, is_explicit):
            raise InputError(
                f"Columns {source!r} and {target!r} may refer to different node types, and then equal ids are not "
                f"the same node. {_KIND_OPTION_HINT}"
            )
    elif {source, target} <= table.numeric_columns and (comment := _find_bipartite_comment(table)):
        raise InputError(
            f"The comment {comment[:80]!r} of {table.label} suggests two node types, and then equal ids are not the "
            f"same node. {_KIND_OPTION_HINT}"
        )


def _has_two_node_types(source: str, target: str, is_explicit: bool) -> bool:
    """Return whether the column names `source` and `target` suggest different node types, as `user` and `item` do.

    If the user chose both columns (`is_explicit`), each name must also contain `id` or a known entity word.
    """
    if (normalize_column_name(source), normalize_column_name(target)) in EDGE_NAME_PAIRS:
        return False
    stems = [get_stem(source), get_stem(target)]
    if stems[0] == stems[1] or not all(stems):
        return False
    return not is_explicit or all(
        "id" in split_words(name) or get_stem(name) & ENTITY_WORDS for name in (source, target)
    )


def _find_bipartite_comment(table: TableSource) -> str | None:
    """Return the first leading comment of `table` that suggests a bipartite graph, or None.

    Examples are KONECT's "bip unweighted", and a commented-out header such as "user_id item_id".
    """
    for comment in table.leading_comments:
        if re.search(r"^bip\b|[Bb]ipartite", comment):
            return comment
        names = re.split(r"[\s,;|]+", comment)
        is_header = len(names) == len(table.types) and all(map(is_likely_column_name, names[:2]))
        if is_header and _has_two_node_types(names[0], names[1], is_explicit=True):
            return comment
    return None


def _is_target_first(first_name: str, second_name: str) -> bool:
    """Return whether `first_name` denotes a target column and `second_name` a source column."""
    is_first_target = {*split_words(first_name)} & {"dst", "dest", "target", "to"}
    is_second_source = {*split_words(second_name)} & {"src", "source", "from"}
    return bool(is_first_target and is_second_source)


def resolve_column(table: TableSource, name: str) -> str:
    """Return the column of `table` named `name`, or else its unique case-insensitive match or position."""
    matches = [name] if name in table.types else [column for column in table.types if column.lower() == name.lower()]
    if not matches and re.fullmatch(r"[1-9]\d*", name):
        matches = list(table.types)[int(name) - 1 : int(name)]
    if len(matches) != 1:
        raise InputError(f"{table.label} has no column {name!r}. {_describe_columns(table)}")
    return matches[0]


def _describe_columns(table: TableSource) -> str:
    """Return a sentence that lists the columns of `table`, for an error message."""
    return f"Its columns are{'' if table.has_column_names else ' unnamed, and numbered'}: {', '.join(table.types)}."
