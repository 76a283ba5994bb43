"""The page of a community, and the overview, which is that of the root."""

import functools
from typing import Any

import numpy as np

from ..maps import lay_out_links, lay_out_treemap
from ..model import (
    Column,
    Community,
    Listing,
    Record,
    build_static_listing,
)
from ..tasks import PendingError
from .page import Page, Scope


def build_community_page(scope: Scope, community: Community) -> Page:
    """Return the page of `community`, which is the overview if that is the root."""
    view = scope.view
    is_root = community.key == view.root_key
    label_status = ""
    try:
        view.require_labels()
    except PendingError as pending:
        label_status = str(pending)
    parts = view.split_community(community, None)
    page = Page("community.html", scope.source.title, view.get_statistics())
    if not is_root:
        page = Page("community.html", community.label or community.name, community.statistics)
    page.values = {"community": community, "is_root": is_root, "ancestors": view.list_ancestors(community)}
    page.values["label_status"] = label_status
    if parts:
        size_columns = [Column("Nodes", "Nodes", "bar")] if view.has_maps else []
        columns = [Column("community", view.noun, "community"), *size_columns, *view.part_columns]
        records = [{"community": part, **part.statistics} for part in parts]
        if view.root_key:  # unlike a factor's number, a path is no useful order
            records.sort(key=lambda record: -record["Nodes"])
        title = view.plural_noun if is_root else "Subcommunities"
        page.listings.append(build_static_listing("parts", title, columns, records))
        if view.has_maps:
            page.values["cells"] = lay_out_treemap(parts, view.split_community)
    if view.has_maps and view.context.graph:
        read_links = functools.cache(lambda: view.read_links(community))
        page.values["get_link_map"] = lambda: lay_out_links(*read_links())
        columns = [Column("first", "Between", "community"), Column("second", "and", "community")]
        page.values["link_listing"] = Listing(
            "links", "Links", [*columns, Column("weight", "Weight")], lambda count: _list_links(*read_links())
        )
    page.listings += view.build_community_listings(community)
    return page


def _list_links(communities: list[Community], weights: Any) -> list[Record]:
    """Return each pair of `communities` that has a weight in the symmetric `weights`, heaviest first."""
    records = [
        {"first": communities[first], "second": communities[second], "weight": float(weights[first, second])}
        for first, second in np.argwhere(np.triu(weights))
    ]
    return sorted(records, key=lambda record: -record["weight"])
