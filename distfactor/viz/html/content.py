"""The view model of notebook views and the report. All strings are plain text: only the templates produce markup."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ...io.input_record import InputRecord
from ..labels import format_label

MAX_NAME_LENGTH = 120  # the maximum length of a node or feature name, in characters
_MAX_TEXT_LENGTH = 4 * MAX_NAME_LENGTH  # the maximum length of any other string, in characters
_MAX_TABLE_ROWS = 200
_NUMBER_PATTERN = re.compile(r"(-?[\d,.]+(e[-+]\d+|%)?|inf)?")  # or an empty cell


class ViewLimits(NamedTuple):
    """The maximum numbers of top nodes and of communities in a view."""

    top_count: int  # the number of nodes or features shown for each factor or component
    max_communities: int  # the maximum number of communities shown for a tree
    largest_community_count: int  # the number of rows in the table of a tree's largest leaves


class ChipList(NamedTuple):
    """A table cell that lists nodes or features as chips: inline labels with an annotation, such as a loading."""

    items: list[tuple[str, str]]


class Label(NamedTuple):
    """A table cell with the features that describe a factor or a community."""

    text: str

    def split_words(self) -> list[str]:
        """Split the text where a line may break, since browsers keep a name such as a.b_c/d on one line."""
        return re.split(r"(?<=[._/])", format_value(self.text))


class QualityFigure(NamedTuple):
    """One measure of the quality of a result."""

    name: str
    value: str
    explanation: str


@dataclass(frozen=True)
class ViewTable:
    """A table in a view. Without a `header`, each row is a key and its value."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    omitted_row_count: int = 0

    @classmethod
    def from_records(cls, title: str, records: Sequence[Mapping[str, Any]]) -> ViewTable:
        """Build a table of the first `_MAX_TABLE_ROWS` `records`, with a column for each key that has a value."""
        included_records = records[:_MAX_TABLE_ROWS]
        keys = list(
            dict.fromkeys(key for record in included_records for key, value in record.items() if value is not None)
        )
        rows = [[record.get(key) for key in keys] for record in included_records]
        return cls(title, [key.replace("_", " ") for key in keys], rows, len(records) - len(included_records))

    @classmethod
    def from_mapping(cls, title: str, values: Mapping[str, Any]) -> ViewTable:
        """Build a key-value table of `values`, omitting each value that formats as an empty string."""
        return cls(title, (), [(key, text) for key, value in values.items() if (text := format_value(value))])

    def classify_columns(self) -> list[str]:
        """Return the CSS class of each column: "number" is right-aligned, "list" wraps, and the others are "text"."""
        return [_classify_values(column) for column in zip(*self.rows, strict=True)]


@dataclass
class TreeItem:
    """One community in a collapsible tree, with those of its children that are shown."""

    path: str
    node_fraction: float  # the community's node count divided by the root's
    description: str
    label: Label
    top_nodes: ChipList
    top_targets: ChipList
    leaf_count: int = 1
    children: list[TreeItem] = field(default_factory=list)
    is_expanded: bool = False


@dataclass
class View:
    """The content of a notebook view, or of one section of a report."""

    title: str
    statistics: dict[str, Any]  # shown below the title, except for values that are None
    details: Mapping[str, str | None] = field(default_factory=dict)  # text below the title, such as the input
    quality: list[QualityFigure] = field(default_factory=list)
    notes: Sequence[str] = ()
    tree: TreeItem | None = None
    tables: list[ViewTable] = field(default_factory=list)
    plots: list[partial[Any]] = field(default_factory=list)  # deferred calls that each return a figure
    diagnostics: list[ViewTable] = field(default_factory=list)  # shown only in the report
    timings: Mapping[str, float] = field(default_factory=dict)  # the duration of each stage, in seconds


def format_value(value: Any) -> str:
    """Format a scalar, list or mapping `value` for display."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return _format_float(value)
    if isinstance(value, Mapping):
        return ", ".join(f"{key} = {format_value(item)}" for key, item in value.items() if item is not None)
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    return format_label(value, _MAX_TEXT_LENGTH)


def build_chips(names: Sequence[Any], annotations: Iterable[Any] | None = None) -> ChipList:
    """Build a chip for each of `names`, with the corresponding element of `annotations` unless that is None."""
    pairs = zip(names, [None] * len(names) if annotations is None else annotations, strict=True)
    return ChipList([(format_label(name, MAX_NAME_LENGTH), format_value(annotation)) for name, annotation in pairs])


def build_graph_statistics(graph_summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the node and edge counts in `graph_summary`, the output of `summarize_graph`, by their display names."""
    row_count, column_count = graph_summary["shape"]
    kind = graph_summary["kind"]
    statistics = {"nodes": row_count}
    if kind == "bipartite":
        statistics["targets"] = column_count
    statistics[f"weighted {kind} edges" if graph_summary["weighted"] else f"{kind} edges"] = graph_summary["edges"]
    return statistics


def describe_input(input_record: InputRecord | None) -> dict[str, str | None]:
    """Return the name and the modification time in `input_record` as the `details` of a view."""
    if not input_record:
        return {}
    modified = input_record["modified"]
    return {"Input": input_record["name"], "Modified": modified and f"{modified[:10]} {modified[11:16]} UTC"}


def build_title(subject: str, input_record: InputRecord | None, preposition: str = "of") -> str:
    """Return `subject`, followed by `preposition` and the name in `input_record` if there is one."""
    return f"{subject} {preposition} {format_label(input_record['name'], MAX_NAME_LENGTH)}" if input_record else subject


def _classify_values(values: Sequence[Any]) -> str:
    """Return the CSS class of a column with `values`."""
    if any(isinstance(value, ChipList | Label) for value in values):
        return "list"
    is_numeric = all(_NUMBER_PATTERN.fullmatch(format_value(value)) for value in values)
    return "number" if is_numeric else "text"


def _format_float(value: float) -> str:
    """Format `value` as an integer, or in fixed-point, general or scientific notation, depending on its magnitude."""
    if value.is_integer() and abs(value) < 1e12:
        return f"{int(value):,}"
    if 100 <= abs(value) < 1e12:
        return f"{value:,.2f}"
    return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.4g}"
