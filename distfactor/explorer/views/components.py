"""The view of a result of sparse PCA, whose nodes are the features with a non-zero loading."""

import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...results.result import Result
from ...tables.partitioned_table import PartitionedTable
from ..model import Column, Community, Listing, build_static_listing, format_id, to_records
from .base import ResultView, ViewContext

_LOADING_COLUMN = Column("loading", "Loading", "bar")


class ComponentView(ResultView):
    """A community is a sparse component, and its key is its number."""

    noun = "Component"
    plural_noun = "Components"
    part_columns = (Column("Features", "Features"), Column("Explained variance", "Explained variance", "bar"))

    def __init__(self, result: Any, context: ViewContext) -> None:
        super().__init__(result, context)
        # The features of a bipartite graph are its targets.
        self.table_sides = []
        self._feature_side = self.node_sides[-1]
        table = result.tables["loadings"]
        self._loadings = table.read_rows(0, len(table)).rename_columns({"feature": "node"})

    @functools.cached_property
    def catalog(self) -> Result:
        """The graph's nodes if there is a graph, and otherwise the features that any component uses."""
        if graph := self.context.graph:
            return self.build_catalog([axis.ids for axis in graph.node_sets])
        ids = pc.unique(self._loadings["node"])
        table = pa.table({"node": ids.cast(pa.large_string()) if ids.type == pa.string() else ids})
        tables = [table if side == self._feature_side else table.slice(0, 0) for side in self.node_sides]
        return self.build_catalog(list(map(PartitionedTable.from_arrow, tables)))

    def get_statistics(self) -> dict[str, Any]:
        summary = self.result.summary
        return super().get_statistics() | {
            "Samples": summary["samples"],
            "Features": summary["features"],
            "Components": self.result.rank,
            "Explained variance": sum(summary["explained_variance_ratio"]),
        }

    def split_community(self, community: Community, count: int | None) -> list[Community]:
        return [] if community.key else [self.decode_label(number) for number in range(1, self.result.rank + 1)]

    def decode_label(self, label: int) -> Community:
        rows = self._select_loadings(label)
        variance_ratio = self.result.summary["explained_variance_ratio"][label - 1]
        top_features = ", ".join(map(format_id, rows["node"][:3].to_pylist()))
        statistics = {"Features": len(rows), "Explained variance": variance_ratio}
        return Community(str(label), f"Component {label}", top_features, None, statistics, label - 1)

    def build_community_listings(self, community: Community) -> list[Listing]:
        if not community.key:
            return []
        columns = [Column("node", "Feature", "node"), _LOADING_COLUMN]
        records = to_records(self._select_loadings(int(community.key)))
        description = "The non-zeros, largest in magnitude first."
        return [
            build_static_listing(
                "loadings", "Loadings", columns, records, description=description, side=self._feature_side
            )
        ]

    def build_node_listings(self, node: Any, side: str) -> list[Listing]:
        records = [
            {"community": self.decode_label(record["component"]), "loading": record["loading"]}
            for record in to_records(self._loadings)
            if side == self._feature_side and format_id(record["node"]) == format_id(node)
        ]
        columns = [Column("community", self.noun, "community"), _LOADING_COLUMN]
        return [build_static_listing("loadings", "Loadings", columns, records)] if records else []

    def _select_loadings(self, component: int) -> pa.Table:
        return self._loadings.filter(pc.equal(self._loadings["component"], component))
