"""Placement of a job's graph, from the previous run's communities and pass counts."""

from collections.abc import Collection
from contextlib import suppress

import pyarrow as pa

from ..errors import DamagedFileError, InputError
from ..graph.graph import Graph
from ..graph.placement.inherited_order import KEY_COLUMN
from ..graph.placement.selection import place_for_passes
from ..results.published_run import Run


def place_job_graph(graph: Graph, previous_run: Run, step_names: Collection[str]) -> Graph:
    """Return `graph` with a placement, if that pays for the passes that `step_names` took in `previous_run`."""
    if previous_run.manifest["graph"]["kind"] != graph.kind:
        return graph
    records = previous_run.manifest["steps"]
    # A walk on another kind of graph runs on a derived graph, which has no placement.
    methods = ("svd", "vsp", "hitting-times") if graph.kind == "undirected" else ("svd", "vsp")
    pass_count = sum(
        record["passes"] or 0 for name, record in records.items() if name in step_names and record["method"] in methods
    )
    hvsp_name = next((name for name, record in records.items() if record["method"] == "hvsp"), None)
    # A step that needs the previous run reports that it is damaged, or that its ids have another type.
    with suppress(DamagedFileError, InputError, FileNotFoundError):
        tables = None
        if pass_count and hvsp_name:
            result = previous_run[hvsp_name]
            # Vertices are numbered in preorder, so their indices sort the nodes by the tree.
            tables = [result.build_assignment_table(side).map_rows(_rename_vertex_column) for side in result.side_names]
        return place_for_passes(graph, pass_count, tables)
    return graph


def _rename_vertex_column(rows: pa.Table) -> pa.Table:
    return rows.rename_columns(["node", KEY_COLUMN])
