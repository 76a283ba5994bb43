"""Parsing of seed sets from arguments and files, and their resolution to the rows of a walk."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from ..errors import InputError
from ..graph.lookup.id_index import open_id_index
from ..graph.lookup.id_values import format_id_list, to_builtin, to_id_list
from ..io.column_inference import infer_node_columns
from ..io.dataframes import is_dataframe
from ..io.open_table import open_table
from ..io.source import TableSource
from ..io.text.dialect import TextOptions
from ..storage.location import Location, PathLike
from .node_lookup import NodeLookup

_SIDE_INDICES = {"source": 0, "node": 0, "target": 1}
_SEED_FIELDS: tuple[str, ...] = ("seed", "query", "side", "payoff")


class Seed(NamedTuple):
    """One seed as the user specified it."""

    query: Any  # the name of its query, or None if there is only one
    id: Any
    side: int = 0  # 1 for a target of a bipartite graph
    payoff: float = 1.0


@dataclass(frozen=True)
class Query:
    """One seed set, resolved to rows of the walk."""

    name: Any
    rows: Array  # the row indices of its distinct seeds, in input order
    payoffs: Array


def read_seeds(seeds: Any, target_seeds: Any, seeds_file: PathLike | None, queries: Any) -> list[Seed]:
    """Collect the seeds from `seeds`, `target_seeds`, `seeds_file` and `queries`, and validate them without a graph."""
    seed_list = [*_parse_seeds(None, seeds, side=0), *_parse_seeds(None, target_seeds, side=1)]
    if queries is not None:
        if seed_list or seeds_file is not None:
            raise InputError("Pass either seeds or queries, not both.")
        if isinstance(queries, Mapping):
            seed_list = _parse_query_mapping(queries)
        else:
            seed_list = _read_seed_table(queries, has_queries=True)
    elif seeds_file is not None:
        seed_list += _read_seed_table(seeds_file, has_queries=False)
    if not seed_list:
        raise InputError("There are no seeds. Pass at least one node with --seeds, --seeds-file or --queries.")
    if len({type(seed.query) for seed in seed_list}) > 1:  # the result's query column has a single type
        return [seed._replace(query=str(seed.query)) for seed in seed_list]
    return seed_list


def resolve_queries(seeds: list[Seed], nodes: NodeLookup, *, should_scan: bool = True) -> list[Query]:
    """Look up `seeds` in `nodes`, and group them into queries in order of first occurrence, without duplicates.

    With `should_scan`, the lookup reads all ids, and builds no index.
    """
    rows = np.full(len(seeds), -1)
    for side in {seed.side for seed in seeds}:
        if side >= len(nodes.sides):
            raise InputError("Only a bipartite graph has target seeds. Use --seeds, or pass --kind bipartite.")
        indices = [index for index, seed in enumerate(seeds) if seed.side == side]
        rows[indices] = nodes.find_rows(side, [seeds[index].id for index in indices], should_scan=should_scan)
    if unknown_seeds := [seed for seed, row in zip(seeds, rows, strict=True) if row < 0]:
        raise InputError(_format_unknown_seeds(unknown_seeds, nodes))
    payoffs_by_query: dict[Any, dict[int, float]] = {}
    for seed, row in zip(seeds, rows.tolist(), strict=True):
        first_payoff = payoffs_by_query.setdefault(seed.query, {}).setdefault(row, seed.payoff)
        if first_payoff != seed.payoff:
            raise InputError(f"Seed {seed.id!r} has two payoffs, {first_payoff:g} and {seed.payoff:g}. Remove one.")
    return [
        Query(name, np.array([*payoffs_by_row]), np.array([*payoffs_by_row.values()]))
        for name, payoffs_by_row in payoffs_by_query.items()
    ]


def _parse_seeds(query_name: Any, ids: Any, side: int) -> list[Seed]:
    """Convert `ids` to seeds. `ids` may be None, one id, a collection of ids, or a mapping from ids to payoffs."""
    if ids is None:
        return []
    if isinstance(ids, Mapping):
        return [Seed(query_name, to_builtin(node_id), side, _parse_payoff(payoff)) for node_id, payoff in ids.items()]
    return [Seed(query_name, node_id, side) for node_id in to_id_list(ids)]


def _parse_payoff(value: Any) -> float:
    """Return `value` as a float, or raise `InputError` unless its magnitude is below 1e100."""
    try:
        if abs(payoff := float(value)) < 1e100:
            return payoff
    except TypeError, ValueError:
        pass
    raise InputError(f"A seed's payoff must be a finite number of magnitude below 1e100, not {value!r}.")


def _parse_query_mapping(queries: Mapping[Any, Any]) -> list[Seed]:
    """Return the seeds of all `queries`, a mapping from names to ids. Raises `InputError` for an empty query."""
    seed_list = []
    for name, ids in queries.items():
        if not (query_seeds := _parse_seeds(_normalize_query_name(name), ids, side=0)):
            raise InputError(f"Query {name!r} has no seeds. Add one, or remove the query.")
        seed_list += query_seeds
    return seed_list


def _normalize_query_name(name: Any) -> int | str:
    """Return `name` as an int if it fits int64, and otherwise as text."""
    name = to_builtin(name)
    return name if type(name) is int and abs(name) < 2**63 else str(name)


def _open_seed_table(source: Any) -> TableSource:
    """Open `source`, which is a path or a DataFrame, as a table with at least one split."""
    if isinstance(source, str | os.PathLike):
        source = Location.from_url(source)
    elif not (is_dataframe(source) or isinstance(source, Location)):
        raise InputError(
            "queries must be a mapping from names to seeds, a table with columns query and seed, or a path, "
            f"not {type(source).__name__}."
        )
    table = open_table(source.compute() if hasattr(source, "npartitions") else source, TextOptions(), 1)
    is_single_column_file = isinstance(source, Location) and len(table.types) == 1
    if is_single_column_file and _normalize_column_name(*table.types) not in ("seed", "node", ""):
        # The first line is a seed that was mistaken for a header.
        table = open_table(source, TextOptions(header=False), 1)
    if not table.splits:
        raise InputError(f"There are no seeds in {table.label}.")
    return table


def _read_seed_table(source: Any, *, has_queries: bool) -> list[Seed]:
    """Read one seed from each row of `source`, which must have a query column if and only if `has_queries`."""
    table = _open_seed_table(source)
    columns = _infer_seed_columns(table, has_queries)
    numeric_columns = [columns["payoff"]] if "payoff" in columns else []
    batches = (batch for split in table.splits for batch in split.iter_batches([*columns.values()], numeric_columns))
    seed_list = []
    for batch in batches:
        for values in zip(*(column.to_pylist() for column in batch), strict=True):
            row = dict(zip(columns, values, strict=True))
            if missing_fields := [field for field, value in row.items() if value is None]:
                raise InputError(
                    f"A row of {table.label} has no {missing_fields[0]}: {values}. Complete or remove the row."
                )
            if (side_index := _SIDE_INDICES.get(str(row.get("side", "source")).lower())) is None:
                raise InputError(f"A side in {table.label} must be source or target, not {row['side']!r}.")
            query_name = _normalize_query_name(row["query"]) if has_queries else None
            seed_list.append(Seed(query_name, row["seed"], side_index, _parse_payoff(row.get("payoff", 1.0))))
    return seed_list


def _normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without a plural "s" or a suffix such as "_id"."""
    return re.sub(r"(s|[\s_]?ids?)$", "", name.strip().lower())


def _infer_seed_columns(table: TableSource, has_queries: bool) -> dict[str, str]:
    """Map each of the fields `seed`, `query`, `side` and `payoff` that `table` has to the name of its column."""
    names = [name for name in table.types if name.strip()]
    if not table.has_column_names:
        fields = ["query", "seed"] if has_queries else ["seed"]
        if len(names) != len(fields):
            raise InputError(
                f"{table.label} has {len(names)} unnamed column(s). Add a header, or keep only: {', '.join(fields)}."
            )
        return dict(zip(fields, names, strict=True))
    names_by_field = {_normalize_column_name(name): name for name in names}
    columns = {field: names_by_field[field] for field in _SEED_FIELDS if field in names_by_field}
    if ("query" in columns) != has_queries:
        problem = "has no column query" if has_queries else "has a column query, so pass it as --queries"
        raise InputError(f"{table.label} {problem}. Its columns are: {', '.join(names)}.")
    if "seed" in columns:
        return columns
    unassigned_types = {name: table.types[name] for name in names if name not in columns.values()}
    if not unassigned_types:
        raise InputError(f"{table.label} has no column seed. Its columns are: {', '.join(names)}.")
    return {"seed": infer_node_columns(TableSource(table.label, unassigned_types, []))[0], **columns}


def _format_unknown_seeds(unknown_seeds: list[Seed], nodes: NodeLookup) -> str:
    """Return the error message for `unknown_seeds`, with example ids or the side to which the first one belongs."""
    labels = [repr(seed.id) + ("" if seed.query is None else f" (query {seed.query!r})") for seed in unknown_seeds]
    first_seed = unknown_seeds[0]
    if len(nodes.sides) == 2 and nodes.find_rows(1 - first_seed.side, [first_seed.id])[0] >= 0:
        side_name, option = ("source", "--seeds") if first_seed.side else ("target", "--target-seeds")
        hint = f"{first_seed.id!r} is a {side_name}: pass it with {option}, or with side {side_name} in a table."
    else:
        hint = open_id_index(nodes.sides[first_seed.side]).format_example_ids()
    return f"The graph has no {'target' if first_seed.side else 'node'} {format_id_list(labels)}. {hint}"
