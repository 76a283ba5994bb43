"""What pages display: communities, links and lists. Templates render them, and `csv_export` writes lists as CSV."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from ..storage.arrow import restore_uuids

Record = dict[str, Any]

_LABEL_NODE_COUNT = 3


@dataclass(frozen=True)
class Community:
    """A vertex of a tree, a factor, a component, or a query of a walk."""

    key: str  # identifies it in a URL
    name: str  # such as "r010" or "Factor 3"
    label: str = ""  # its best features or top nodes
    size: int | None = None
    statistics: dict[str, Any] = field(default_factory=dict)  # by heading
    color_index: int | None = None
    other_top_nodes: str = ""  # those that are not in `label`


class Link(NamedTuple):
    """`text` that links to the page `endpoint` with the query `arguments`."""

    text: str
    endpoint: str
    arguments: dict[str, Any]


class Column(NamedTuple):
    """A column of a list. One of the kind "node" shows the fields `node` and `name` of a record."""

    key: str
    heading: str
    kind: Literal["node", "community", "number", "bar", "text", "action"] = "number"
    is_secondary: bool = False  # whether a narrow screen omits it


NODE_COLUMN = Column("node", "Node", "node")


@dataclass(frozen=True)
class Listing:
    """A list that is read only when it is displayed or downloaded."""

    name: str  # identifies it in a URL
    title: str
    columns: list[Column]
    read_records: Callable[[int | None], list[Record]]  # returns this many of the first records, or all for None
    description: str = ""
    side: str = "nodes"  # the side of its nodes
    step: str | None = None  # the step of its communities, if that is not the page's
    page_size: int = 20
    max_count: int | None = None  # the number of records that can be paged through
    annotate_records: Callable[[list[Record]], None] | None = None  # adds fields that are slow to read
    iter_tables: Callable[[], Iterable[pa.Table]] | None = None  # yields all rows, if they may not fit in memory


def build_static_listing(
    name: str, title: str, columns: list[Column], records: list[Record], **options: Any
) -> Listing:
    """Return the list of `records`. `options` are other fields of `Listing`."""
    return Listing(name, title, columns, lambda count: records[:count], **options)


def to_records(table: Any) -> list[Record]:
    """Convert an Arrow table or a pandas DataFrame to records, in which a missing value is None."""
    if isinstance(table, pa.Table):
        return restore_uuids(table).to_pylist()
    columns = [column.to_numpy(object, na_value=None).tolist() for _, column in table.items()]
    return [dict(zip(table.columns, row, strict=True)) for row in zip(*columns, strict=True)]


def format_id(node: Any) -> str:
    """Return the text of the id `node`. Bytes become hexadecimal, as in `tree.json`."""
    return node.hex() if isinstance(node, bytes) else str(node)


def format_node(record: Record) -> str:
    """Return the name of the node in `record`, or else its id."""
    return record.get("name") or format_id(record["node"])


def format_top_nodes(records: list[Record], label: str | None = None) -> tuple[str, str]:
    """Return `label`, by default the names of the first few `records`, and the names of the other `records`.

    Integer ids would describe nothing, so they are not used as a label.
    """
    names = [format_node(record) for record in records]
    label_count = 0 if label or all(name.removeprefix("-").isdecimal() for name in names) else _LABEL_NODE_COUNT
    return label or ", ".join(names[:label_count]), ", ".join(names[label_count:])


def format_number(value: Any) -> str:
    """Format an integer with separators, a float with three significant digits, and anything else as text."""
    if value is None or value != value:  # NaN
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int) or (value.is_integer() and abs(value) < 1e15):
        text = f"{int(value):,}"
    else:
        text = f"{value:,.1f}" if 100 <= abs(value) < 1e15 else f"{value:#.3g}".replace("inf", "∞")
    return text.replace("-", "−", 1) if value < 0 else text
