"""The interface of views, and what they share: search, lookups, and access to indexes that may be pending."""

import functools
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..._typing import Array
from ...engine import TaskExecutor
from ...errors import InputError
from ...graph.graph import Graph
from ...graph.lookup.id_index import open_id_index
from ...graph.node_tables.sources import SIDE_NAMES
from ...results.indexes.block_table import open_block_table, split_row_groups
from ...results.indexes.top_lists import TOP_LIST_LENGTH
from ...results.result import Result
from ...tables.partitioned_table import PartitionedTable
from ..model import NODE_COLUMN, Column, Community, Listing, Record, format_id, to_records
from ..tasks import TaskQueue

MAX_PART_COUNT = 16  # the number of communities in a map
LINKED_COMMUNITY_COUNT = 11  # the number of others in the link map of a community without parts
FEATURE_COUNT = 20

_EXPORT_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class ViewContext:
    """What the views of one explorer share."""

    graph: Graph | None
    features: Graph | None
    index_tasks: TaskQueue
    solver_tasks: TaskQueue  # a separate queue, so that a query does not wait for an index that it does not need


class _Catalog(Result):
    """The ids and names of the nodes that can be searched."""

    method = "explore"


class ResultView:
    """The contents of the pages about `result`. A subclass overrides the methods that apply to its kind of result."""

    noun = "Community"  # what a `Community` of this result is called
    plural_noun = "Communities"
    root_key = ""
    has_maps = False
    part_columns: tuple[Column, ...] = ()  # the statistics in a list of communities, whose keys are their headings

    def __init__(self, result: Any, context: ViewContext) -> None:
        self.result = result
        self.context = context
        self.is_bipartite = result.summary.get("graph", {}).get("kind") == "bipartite"
        self.table_sides = [side for side in SIDE_NAMES if side in result.tables]
        self.node_sides = list(SIDE_NAMES if self.is_bipartite else SIDE_NAMES[:1])  # the sides with distinct nodes
        self._index_builders: dict[tuple[str, str], tuple[str, Callable[[], Any]]] = {}
        self._token = uuid.uuid4()
        for side in self.node_sides:
            self.declare_index("ids", side, "Indexing the ids", functools.partial(self._build_id_indexes, side))
            self.declare_index("text", side, "Indexing the names", functools.partial(self._build_text_index, side))

    def get_statistics(self) -> dict[str, Any]:
        """Return the main figures of the result, by heading."""
        if not (graph := self.result.summary.get("graph")):
            return {}
        sizes = dict(zip(["Nodes", "Targets"][: len(self.node_sides)], graph["shape"], strict=False))
        return sizes | {"Edges": graph["edges"]}

    def get_community(self, key: str) -> Community:
        """Return the community `key`, or raise `InputError`."""
        for community in self.split_community(Community(self.root_key, ""), None):
            if community.key == key:
                return community
        raise InputError(f"The result has no {self.noun.lower()} {key!r}.")

    def split_community(self, community: Community, count: int | None) -> list[Community]:
        """Return the parts of `community`. A tree has up to `count` of them."""
        raise NotImplementedError

    def require_labels(self) -> None:
        """Raise `PendingError` while the communities have no `label` yet."""

    def list_ancestors(self, community: Community) -> list[Community]:
        """Return the communities between the root and `community` through which the maps zoom."""
        return []

    def read_links(self, community: Community) -> tuple[list[Community], Array]:
        """Return the communities in the link map of `community`, and the symmetric weights between them."""
        raise NotImplementedError

    def get_history_id(self, community: Community) -> int | None:
        """Return the number that identifies `community` in a job's runs, if there is one."""
        return None

    def build_community_listings(self, community: Community) -> list[Listing]:
        """Return the lists on the page of `community`."""
        raise NotImplementedError

    def build_node_listings(self, node: Any, side: str) -> list[Listing]:
        """Return the lists about the id `node`, or none if the result does not have it."""
        raise NotImplementedError

    @property
    def community_columns(self) -> list[Column]:
        """The column that `annotate_communities` fills, if nodes have a community."""
        return [Column("community", self.noun, "community")] if self.has_maps else []

    def build_label_table(self, side: str) -> PartitionedTable:
        """Return the `node` and the integer label of each row of `side`, if nodes have a community."""
        raise NotImplementedError

    def decode_label(self, label: int) -> Community:
        """Return the community of a `label` in `build_label_table`."""
        raise NotImplementedError

    def annotate_communities(self, side: str, records: list[Record]) -> None:
        """Set the `community` of the `records` whose node of `side` has one."""
        if not self.has_maps:
            return
        table = self.require_index("ids", side)
        rows = self.result.get_row_finder(side).find_rows([record["node"] for record in records])
        labels = table.take_rows(rows[rows >= 0]).column(0).to_pylist()
        decode_label = functools.cache(self.decode_label)
        for index, label in zip(np.flatnonzero(rows >= 0), labels, strict=True):
            records[index]["community"] = None if label is None else decode_label(label)

    def search_nodes(self, text: str, count: int, side: str) -> list[Record]:
        """Return the first `count` nodes of `side` that match `text`."""
        self.require_index("ids", side)
        self.require_index("text", side)
        records = to_records(self.catalog.search_nodes(text, count, side=side))
        if not records and isinstance(self._parse_id(text, side), bytes):
            return [record for record in [self.find_node(text, side)] if record]
        return records

    def find_node(self, text: str, side: str) -> Record | None:
        """Return the `node` and any `name` for the id or the name `text`, from the result or else from the graph."""
        self.require_index("ids", side)
        value = self._parse_id(text, side)
        finder = self.catalog.get_row_finder(side)
        if "query" in finder.table.schema.names:
            with suppress(InputError):
                return to_records(self.catalog.get_nodes(value, side=side).filter(["node", "name"]))[0]
        elif (rows := finder.find_rows([value]))[0] >= 0:
            return to_records(finder.read_ids(rows))[0]
        if graph := self.context.graph:
            id_index = open_id_index(graph.node_sets[SIDE_NAMES.index(side)])
            self.require_neighbors()
            if (rows := id_index.find_rows([value]))[0] >= 0:
                return to_records(id_index.read_ids(rows))[0]
        return None

    def read_node_rows(self, node: Any, side: str) -> list[Record]:
        """Return the rows of the id `node` in the table `side`, or none if it is unknown."""
        try:
            rows = to_records(self.result.get_nodes([node], side=side))
        except InputError:
            return []
        return [row for row in rows if format_id(row["node"]) == format_id(node)]  # it may have matched a name

    @functools.cached_property
    def catalog(self) -> Any:
        """The result whose nodes are searched."""
        return self.result

    def build_catalog(self, tables: list[PartitionedTable]) -> Result:
        """Return a catalog of `tables`, which have the ids of each of `node_sides`."""
        catalog = _Catalog({}, dict(zip(SIDE_NAMES, tables, strict=False)))
        # A temporary table has a new token in each process, so a persistent index of it would never be reused.
        if all(table.directories and not table.directories[0].lease for table in tables):
            return catalog.keep_indexes(self.result.indexes.directory)
        return catalog.keep_indexes(TaskExecutor().create_temporary_directory("explorer"))

    def declare_index(self, name: str, side: str, description: str, build_index: Callable[[], Any]) -> None:
        """Declare that `build_index` opens the index `name` of `side`, and builds it if necessary."""
        self._index_builders[name, side] = description, build_index

    def require_index(self, name: str, side: str = "nodes") -> Any:
        """Return the value of a declared index, or raise `PendingError` while it is being opened."""
        return self.context.index_tasks.get_result((self._token, name, side), *self._index_builders[name, side])

    def require_neighbors(self) -> Graph:
        """Return the graph, or raise `PendingError` while its indexes are being opened."""
        return self.context.index_tasks.get_result("neighbors", "Indexing the edges", self._build_neighbor_indexes)

    def queue_indexes(self) -> None:
        """Queue every index, so that it is ready before a page needs it."""
        for (name, side), (_, build_index) in self._index_builders.items():
            self.context.index_tasks.submit_task((self._token, name, side), build_index)
        if self.context.graph:
            self.context.index_tasks.submit_task("neighbors", self._build_neighbor_indexes)

    def build_ranking_listing(
        self,
        side: str,
        title: str,
        columns: list[Column],
        build_table: Callable[[int | None], PartitionedTable],
        **options: Any,
    ) -> Listing:
        """Return the list of the rows of `build_table(count)`, whose first `count` come from the index "members"."""

        def read_records(count: int | None) -> list[Record]:
            self.require_index("members", side)
            table = build_table(count)
            return to_records(table.read_rows(0, len(table)))

        def iter_tables() -> Iterator[pa.Table]:
            table = build_table(None)
            for row_range in table.partition_ranges:
                rows = table.read_rows(*row_range)
                yield from (
                    rows.slice(start, _EXPORT_BATCH_ROWS) for start in range(0, len(rows) or 1, _EXPORT_BATCH_ROWS)
                )

        if len(self.table_sides) > 1:
            title += " among the targets" if side == "targets" else " among the sources"
        return Listing(
            f"members-{side}",
            title,
            [NODE_COLUMN, *columns],
            read_records,
            side=self.get_node_side(side),
            max_count=TOP_LIST_LENGTH,
            iter_tables=iter_tables,
            **options,
        )

    def build_feature_listings(self, key: Any, rank_features: Callable[[Graph], list[Record]]) -> list[Listing]:
        """Return the list of `rank_features(features)`, which is the task `key`, if the explorer has features."""
        if (features := self.context.features) is None:
            return []

        def read_records(count: int | None) -> list[Record]:
            task = functools.partial(rank_features, features)
            records = self.context.solver_tasks.get_result((self._token, key), "Ranking the features", task)
            return [
                {"feature": record.get("name") or format_id(record["feature"]), "score": record["score"]}
                for record in records
                if record["score"] > 0
            ][:count]

        columns = [Column("feature", "Feature", "text"), Column("score", "Score", "bar")]
        description = "Frequent among the members, and rare elsewhere."
        return [Listing("features", "Best features", columns, read_records, description)]

    def get_node_side(self, table_side: str) -> str:
        """Return the one of `node_sides` that has the nodes of the table `table_side`."""
        return table_side if self.is_bipartite else "nodes"

    def iter_node_tables(self, side: str) -> Iterator[tuple[str, str]]:
        """Yield each table that has the nodes of `side`, and a suffix that tells the titles of its lists apart."""
        table_sides = [name for name in self.table_sides if self.get_node_side(name) == side]
        for name in table_sides:
            yield name, "" if len(table_sides) == 1 else " as a source" if name == "nodes" else " as a target"

    def _parse_id(self, text: str, side: str) -> Any:
        """Return the bytes of the hexadecimal `text` if the ids of `side` are binary, and otherwise `text`."""
        if self.catalog.get_node_table(side).schema.field("node").type == pa.large_binary():
            with suppress(ValueError):
                return bytes.fromhex(text)
        return text

    def _build_id_indexes(self, side: str) -> Any:
        """Build the indexes that map between ids and rows of `side`, and return any table of labels by row."""
        finders = [self.result.get_row_finder(name) for name, _ in self.iter_node_tables(side)]
        for finder in [self.catalog.get_row_finder(side), *finders]:
            if "query" not in finder.table.schema.names:
                first_ids = finder.read_ids(np.arange(min(1, len(finder.table))))
                finder.find_rows(first_ids["node"].to_pylist())
        if not self.has_maps:
            return None
        labels = self.build_label_table(side)
        labels = split_row_groups(labels.select_columns(labels.schema.names[1:]))
        return open_block_table(self.result.indexes, f"{side}-labels", lambda: labels)

    def _build_text_index(self, side: str) -> None:
        self.catalog.search_nodes("a", side=side)

    def _build_neighbor_indexes(self) -> Graph:
        """Build the graph's indexes of ids and of neighbours, and return the graph."""
        graph = self.context.graph
        assert graph
        for direction, axis in [("out", graph.rows), ("in", graph.columns)][: 1 + (graph.kind != "undirected")]:
            first_ids = axis.ids.read_rows(0, 1, ["node"])["node"].to_pylist()
            graph.get_neighbors(first_ids, direction=direction, count=1)  # type: ignore[arg-type]
        return graph
