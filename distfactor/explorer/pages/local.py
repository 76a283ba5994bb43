"""The page on which seeds are picked, and their local community is listed."""

import functools
from typing import Any, NamedTuple

from ...errors import DistfactorError, InputError
from ...graph.graph import Graph
from ...results.indexes.top_lists import take_top_rows
from ...storage.arrow import to_arrow, to_numpy
from ..model import NODE_COLUMN, Column, Link, Listing, Record, format_id, to_records
from ..tasks import PendingError
from .nodes import build_search_listings
from .page import Arguments, Page, Scope

_SEED_ARGUMENTS = {"nodes": "seed", "targets": "target_seed"}  # by side
_MAX_SEED_COUNT = 100
_MAX_PAGED_MEMBERS = 1000


class _Seed(NamedTuple):
    record: Record
    side: str
    removal_link: Link


def build_local_page(scope: Scope, arguments: Arguments) -> Page:
    """Return the page of the local community of the `seed` and `target_seed` arguments, with the matches of `q`."""
    view = scope.view
    if (graph := view.context.graph) is None:
        raise InputError("A local community needs the edges. Start the explorer again with --graph.")
    seed_keys = [
        (side, text) for side in view.node_sides for text in dict.fromkeys(arguments.getlist(_SEED_ARGUMENTS[side]))
    ]
    if len(seed_keys) > _MAX_SEED_COUNT:
        raise InputError(f"The explorer accepts {_MAX_SEED_COUNT} seeds. Pass more to the command distfactor local.")

    def link_seeds(text: str, keys: list[tuple[str, str]]) -> Link:
        seed_arguments = {name: [key[1] for key in keys if key[0] == side] for side, name in _SEED_ARGUMENTS.items()}
        return Link(text, "local", seed_arguments)

    seeds = []
    for side, text in seed_keys:
        if not (record := view.find_node(text, side)):
            raise InputError(f"There is no {side.removesuffix('s')} with the id or the name {text!r}.")
        seeds.append(_Seed(record, side, link_seeds("Remove", [key for key in seed_keys if key != (side, text)])))
    page = Page(
        "local.html", "Local community", values={"seeds": seeds, "seed_arguments": link_seeds("", seed_keys).arguments}
    )
    page.listings = build_search_listings(
        view, arguments.get("q", ""), lambda side, text: link_seeds("Add seed", [*seed_keys, (side, text)])
    )
    if not seeds:
        return page

    def get_community() -> Any:
        view.require_neighbors()
        seed_ids = [[seed.record["node"] for seed in seeds if seed.side == side] for side in _SEED_ARGUMENTS]
        task = functools.partial(find_local_community, graph, *seed_ids)
        return view.context.solver_tasks.get_result(("local", *seed_keys), "Finding the local community", task)

    def read_members(side: str, count: int | None) -> list[Record]:
        records = _read_members(get_community().tables[side], count)
        for record in records:
            key = (side, format_id(record["node"]))
            record["action"] = "Seed" if record["seed"] else link_seeds("Add seed", [*seed_keys, key])
        return records

    try:
        community = get_community()
    except PendingError as pending:
        page.values["pending"] = pending
        return page
    except DistfactorError as error:  # the seeds stay on the page, where they can be changed
        page.values["error"] = error
        return page
    page.statistics = {"Seeds": len(seeds), "Members": community.size, "Conductance": community.conductance}
    page.values["notes"] = community.summary["notes"]
    columns = [Column("rank", "Rank", is_secondary=True), NODE_COLUMN, Column("score", "Score", is_secondary=True)]
    page.listings += [
        Listing(
            f"members-{side}",
            "Members" if side == "nodes" else "Members among the targets",
            [*columns, *view.community_columns, Column("action", "", "action")],
            functools.partial(read_members, side),
            "The nearest to the seeds first.",
            side=side,
            max_count=_MAX_PAGED_MEMBERS,
            annotate_records=functools.partial(view.annotate_communities, side),
        )
        for side in view.node_sides
    ]
    return page


def find_local_community(graph: Graph, seeds: list[Any], target_seeds: list[Any]) -> Any:
    """Return the local community of `seeds` and `target_seeds`. A large graph is never solved as a whole."""
    from ...walks.community.local_community import local_community
    from ...walks.community.push.solver import should_prefer_push

    solver: Any = "push" if should_prefer_push(graph) else "auto"
    return local_community(graph, seeds or None, target_seeds=target_seeds or None, solver=solver)


def _read_members(table: Any, count: int | None) -> list[Record]:
    """Return the first `count` members in a local community's `table`, by rank."""
    rows = table.read_rows(0, len(table))
    rows = rows.filter(rows["member"])
    rows = rows.append_column("proximity", to_arrow(-1.0 * to_numpy(rows["rank"])))
    return to_records(take_top_rows(rows, ("proximity",), count or len(rows)))
