"""The page of a node, and that of a search."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...errors import InputError
from ...graph.lookup.id_index import open_id_index
from ...graph.node_tables.sources import get_side_index
from ..model import (
    NODE_COLUMN,
    Column,
    Link,
    Listing,
    Record,
    format_id,
    format_node,
    to_records,
)
from ..views import ResultView
from .page import Arguments, Page, Scope

_MAX_SEARCH_COUNT = 1000
_MAX_PAGED_NEIGHBORS = 1000


def build_node_page(scope: Scope, arguments: Arguments) -> Page:
    """Return the page of the node `id` of `side`, with the lists of every step."""
    text, side = arguments.get("id", ""), _get_side(scope, arguments)
    view = scope.view
    step_views = {scope.step: view} | {step: scope.source.get_view(scope.run, step) for step in scope.run or ()}
    if not (record := next(filter(None, (other.find_node(text, side) for other in step_views.values())), None)):
        raise InputError(f"There is no {side.removesuffix('s')} with the id or the name {text!r}.")
    node = record["node"]
    page = Page("node.html", format_node(record), values={"node": record, "side": side})
    for index, (step, step_view) in enumerate(step_views.items()):
        step_view.require_index("ids", side)
        for listing in step_view.build_node_listings(node, side):
            if len(step_views) > 1:
                listing = replace(listing, name=f"{listing.name}-{index}", step=step)
            page.listings.append(listing)
    page.values["is_in_result"] = bool(page.listings)
    if graph := view.context.graph:
        titles = {"out": "Neighbours"} if side == "nodes" else {"in": "Neighbours"}
        if graph.kind == "directed":
            titles = {"out": "Links to", "in": "Linked from"}
        neighbor_side = view.node_sides[-1 if side == "nodes" else 0]
        weight_columns = [Column("weight", "Weight", "bar")] if graph.facts.weighted else []
        page.listings += [
            Listing(
                f"neighbors-{direction}",
                title,
                [NODE_COLUMN, *weight_columns, *view.community_columns],
                functools.partial(_read_neighbors, view, node, side, direction),
                "The heaviest edges first." if weight_columns else "By descending degree.",
                side=neighbor_side,
                page_size=10,
                max_count=_MAX_PAGED_NEIGHBORS,
                annotate_records=functools.partial(view.annotate_communities, neighbor_side),
            )
            for direction, title in titles.items()
        ]
    return page


def build_search_page(scope: Scope, arguments: Arguments) -> Page:
    """Return the page of the nodes that match `q`."""
    text = arguments.get("q", "")
    title = f"Search for “{text.strip()}”" if text.strip() else "Search"
    return Page("search.html", title, listings=build_search_listings(scope.view, text))


def build_search_listings(
    view: ResultView, text: str, build_action: Callable[[str, str], Link] | None = None
) -> list[Listing]:
    """Return the list of the nodes that match `text` on each side, with a link `build_action(side, id)` if given."""

    def read_records(side: str, count: int | None) -> list[Record]:
        records = view.search_nodes(text, count or _MAX_SEARCH_COUNT, side)
        if build_action:
            return [record | {"action": build_action(side, format_id(record["node"]))} for record in records]
        return records

    return [
        Listing(
            f"matches-{side}",
            "Matches" if not view.is_bipartite else "Matching nodes" if side == "nodes" else "Matching targets",
            [NODE_COLUMN, *view.community_columns, *([Column("action", "", "action")] if build_action else [])],
            functools.partial(read_records, side),
            side=side,
            page_size=5 if build_action else 20,
            max_count=_MAX_SEARCH_COUNT,
            annotate_records=functools.partial(view.annotate_communities, side),
        )
        for side in (view.node_sides if text.strip() else [])
    ]


def _get_side(scope: Scope, arguments: Arguments) -> str:
    """Return the argument `side`, which must be a side of the result."""
    if (side := arguments.get("side", "nodes")) not in scope.view.node_sides:
        raise InputError(f"The result has no side {side!r}. Its sides are: {', '.join(scope.view.node_sides)}.")
    return side


def _read_neighbors(view: ResultView, node: Any, side: str, direction: Any, count: int | None) -> list[Record]:
    """Return the first `count` neighbours of `node` in `direction`, or none if the graph does not have it."""
    graph = view.require_neighbors()
    if open_id_index(graph.node_sets[get_side_index(side)]).find_rows([node], columns=["node"])[0] < 0:
        return []
    frame = graph.get_neighbors([node], direction=direction, count=count or max(graph.shape))
    frame = frame.drop(columns=["node", "name"], errors="ignore")
    return to_records(frame.rename(columns={"neighbor": "node", "neighbor_name": "name"}))
