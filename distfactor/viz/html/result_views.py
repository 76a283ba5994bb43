"""A view builder for each result class. All have the signature of `views.build_view`."""

from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...factors.svd import SpectralResult
from ...factors.vsp_result import VSPResult
from ...graph.graph import Graph
from ...hierarchy.result import HVSPResult
from ...io.input_record import InputRecord
from ...results.result import Result
from ...spca.result import SparseComponents
from ...storage.arrow import restore_uuids
from ...tables.top_k import select_top_rows
from ...walks.community.result import LocalCommunityResult
from ...walks.hitting_times import HittingTimesResult
from ...walks.query_results import WalkResult
from .. import plot
from ..labels import format_node_labels
from ..plots.density import compute_edge_histogram
from ..walk_queries import MAX_QUERIES, find_nearest_nodes, get_value_column
from . import quality
from .content import (
    MAX_NAME_LENGTH,
    Label,
    View,
    ViewLimits,
    ViewTable,
    build_chips,
    build_graph_statistics,
    build_title,
    describe_input,
)
from .tree_view import build_tree_view

_TITLE_BY_METHOD = {"svd": "Singular vectors", "vsp": "Factors", "hvsp": "Communities"}
_SPARSE_PCA_ACCURACY_KEYS = ("objective", "stationarity", "constraint_violation", "iterations", "passes")
# Maps each column heading to its key in a certificate.
_CERTIFICATE_COLUMNS = {"variance": "value", "upper bound": "upper_bound", "bound": "bound_name", "gap": "gap"}


def build_result_view(result: Result, limits: ViewLimits, graph: Any = None) -> View:
    """Build the base view of any `result`: its input, its graph's size, and its notes, options and timings."""
    summary = result.summary
    input_record = summary.get("graph", summary).get("input")  # results of release 0.1.0 lack it
    return View(
        _build_result_title(result, input_record),
        build_graph_statistics(summary["graph"]) if "graph" in summary else {},
        details=describe_input(input_record) | {"Method": result.method},
        notes=summary.get("notes", ()),
        diagnostics=[ViewTable.from_mapping("Options", summary.get("options", {}))],
        timings=summary.get("timings", {}),
    )


def build_svd_view(result: SpectralResult, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of an SVD `result`, with the singular value and the top nodes of each component."""
    view = _build_spectrum_view(result, limits)
    records = [
        {"component": component, "singular value": value}
        for component, value in enumerate(result.summary["singular_values"], 1)
    ]
    for name in _get_node_table_names(result):
        table, columns = result.singular_vectors(name == "nodes")
        top_rows = select_top_rows(table, columns, limits.top_count, "loading", by_magnitude=True)
        records = _add_top_nodes(records, f"top {name}", top_rows)
    view.tables.append(ViewTable.from_records("Components", records))
    view.plots = [partial(plot.scree, result), partial(plot.localization, result)]
    if result.rank > 1:
        view.plots.append(partial(plot.pairs, result))
    return view


def build_vsp_view(result: VSPResult, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of a `vsp` `result`, with the size, the label and the top nodes of each factor."""
    view = _build_spectrum_view(result, limits)
    summary = result.summary
    records: list[dict[str, Any]] = [
        {"factor": factor, "nodes": size} for factor, size in enumerate(summary["factor_sizes"], 1)
    ]
    for name, sizes in result.get_effective_sizes().items():
        for record, size in zip(records, sizes, strict=True):
            record[f"effective size in {name}"] = round(size)
    edge_counts = None
    if isinstance(graph, Graph):
        graph = compute_edge_histogram(result, graph)
        if summary["options"]["match_columns"] or "targets" not in result.tables:
            edge_counts = graph.sum_groups()
    view.quality = [*quality.measure_factors(result, edge_counts), *view.quality]
    for record, label in zip(records, result.factor_labels, strict=True):
        record["label"] = label and Label(label)
    view.notes = [*view.notes, *result.describe_localized_factors()]
    for name in _get_node_table_names(result):
        top_rows = result.get_hub_table(limits.top_count, name)  # type: ignore[arg-type]
        records = _add_top_nodes(records, f"top {name}", top_rows)
    view.tables.append(ViewTable.from_records("Factors", records))
    if not (summary["rows"]["varimax_converged"] and summary["columns"]["varimax_converged"]):
        view.notes = [*view.notes, "Varimax did not converge, so the factors may be too close to Gaussian."]

    if graph is not None:
        view.plots.append(partial(plot.adjacency, result, graph))
    view.plots += [partial(plot.mixing, result), partial(plot.scree, result), partial(plot.localization, result)]
    if result.rank > 1:
        view.plots.append(partial(plot.pairs, result))
    if summary["rank_choice"]:
        view.plots.insert(-1, partial(plot.cross_validation, result))
    return view


def build_hvsp_view(result: HVSPResult, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of an `hvsp` `result`, with its quality, its tree and any reasons why the recursion stopped."""
    view = build_result_view(result, limits)
    summary = result.summary
    view.statistics |= {
        "communities": summary["communities"],
        "depth": summary["depth"],
        "in no leaf": summary["unplaced"] or None,
    }
    if summary["symmetrized"]:
        view.notes = [*view.notes, "The graph was symmetrised: each edge counts in both directions."]
    tree_view = build_tree_view(result.tree, limits)
    view.quality = quality.measure_communities(result)
    view.tree = tree_view.tree
    view.tables = tree_view.tables
    view.plots = tree_view.plots
    if graph is not None:
        view.plots.append(partial(plot.adjacency, result, graph))
    if summary["options"].get("granularity"):  # its leaves all have the same reason, and there is no refinement
        return view
    reason_counts = pc.value_counts(result.tree.table["reason"].drop_null()).sort("descending", by="counts")
    reason_records = [{"reason": row["values"], "leaves": row["counts"]} for row in reason_counts.to_pylist()]
    view.diagnostics = [
        ViewTable.from_records("Stopping reasons of the leaves", reason_records),
        ViewTable.from_mapping("Refinement", summary["refinement"] or {}),
        *view.diagnostics,
    ]
    return view


def build_sparse_pca_view(result: SparseComponents, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of a sparse PCA `result`, with the largest loadings of each component and any certificates."""
    view = build_result_view(result, limits)
    summary = result.summary
    view.statistics = {
        "rows": summary["samples"],
        "features": summary["features"],
        "rank": result.rank,
        "non-zero loadings": sum(summary["nonzeros"]),
        "penalty": summary.get("penalty"),
    }
    view.tables = [_build_component_table(result, limits.top_count)]
    view.plots = [partial(plot.loadings, result)]
    view.quality = quality.measure_components(result)
    accuracy_metrics = {key.replace("_", " "): summary.get(key) for key in _SPARSE_PCA_ACCURACY_KEYS}
    view.diagnostics.insert(0, ViewTable.from_mapping("Solver", accuracy_metrics))
    if certificates := summary.get("certificates"):
        records = [
            {"component": component} | {heading: certificate[key] for heading, key in _CERTIFICATE_COLUMNS.items()}
            for component, certificate in enumerate(certificates, 1)
        ]
        view.diagnostics.insert(1, ViewTable.from_records("Optimality, before refinement", records))
    return view


def build_walk_view(result: WalkResult, limits: ViewLimits, graph: Any = None) -> View:
    """Build the view of a random-walk `result`, with the nodes nearest to the seeds of up to `MAX_QUERIES` queries."""
    view = build_result_view(result, limits)
    queries = result.summary["queries"]
    if len(queries) == 1:
        (query,) = queries
        view.statistics |= {"seeds": query.get("seeds"), "members": query.get("size")}
    else:
        view.statistics["queries"] = len(queries)
    view.statistics |= {"infinite times": result.summary.get("infinite") or None, "passes": result.passes}
    view.quality = quality.measure_walk(result)
    # An integer query name is converted to a string, so that it is not formatted as a number.
    query_records = [query | {"query": None if query["query"] is None else str(query["query"])} for query in queries]
    view.tables.append(
        _build_nearest_nodes_table(result, [record["query"] for record in query_records], 2 * limits.top_count)
    )
    if len(queries) == 1:
        query_values = {key.replace("_", " "): value for key, value in query_records[0].items()}
        view.diagnostics.insert(0, ViewTable.from_mapping("Query", query_values))
    else:
        view.diagnostics.insert(0, ViewTable.from_records("Queries", query_records))
    if isinstance(result, LocalCommunityResult):
        view.plots.append(partial(plot.sweep, result))
    elif isinstance(result, HittingTimesResult) and not result.summary["options"]["top"]:
        view.plots.append(partial(plot.times, result))
    return view


def _build_result_title(result: Result, input_record: InputRecord | None) -> str:
    """Return the kind of `result` in words, with the name in `input_record`."""
    if isinstance(result, LocalCommunityResult):
        subject = "Local community" if len(result.summary["queries"]) == 1 else "Local communities"
        return build_title(subject, input_record, "in")
    if isinstance(result, HittingTimesResult):
        return build_title("Hitting times", input_record, "in")
    if isinstance(result, SparseComponents):
        return build_title("Sparse components", input_record)
    return build_title(_TITLE_BY_METHOD.get(result.method, result.method), input_record)


def _build_spectrum_view(result: SpectralResult, limits: ViewLimits) -> View:
    """Build the base view of an `svd` or `vsp` `result`, with its rank, pass count and residuals."""
    view = build_result_view(result, limits)
    view.statistics |= {"rank": result.rank, "passes": result.passes}
    view.quality = quality.measure_spectrum(result)
    values_and_residuals = zip(result.summary["singular_values"], result.summary["residuals"], strict=True)
    records = [
        {"component": component, "singular value": value, "residual": residual}
        for component, (value, residual) in enumerate(values_and_residuals, 1)
    ]
    view.diagnostics.insert(0, ViewTable.from_records("Accuracy", records))
    return view


def _get_node_table_names(result: Result) -> list[str]:
    """Return those of the table names "nodes" and "targets" that `result` has."""
    return [name for name in ("nodes", "targets") if name in result.tables]


def _add_top_nodes(records: list[dict[str, Any]], heading: str, top_rows: pa.Table) -> list[dict[str, Any]]:
    """Return `records` with a column `heading` of chips, from consecutive equal-length slices of `top_rows`."""
    rows_per_record = len(top_rows) // len(records)
    extended_records = []
    for index, record in enumerate(records):
        columns = restore_uuids(top_rows.slice(index * rows_per_record, rows_per_record)).to_pydict()
        chips = build_chips(format_node_labels(columns, MAX_NAME_LENGTH), map("{:.3g}".format, columns["loading"]))
        extended_records.append(record | {heading: chips})
    return extended_records


def _build_component_table(result: SparseComponents, feature_count: int) -> ViewTable:
    """Build the table of the components of `result`, each with its `feature_count` largest loadings."""
    loadings = result.table
    ratios_and_counts = zip(result.explained_variance_ratio, result.summary["nonzeros"], strict=True)
    records = []
    for component, (variance_ratio, nonzero_count) in enumerate(ratios_and_counts, 1):
        rows = loadings[loadings["component"] == component].head(feature_count)
        records.append(
            {
                "component": component,
                "variance": f"{variance_ratio:.1%}",
                "features": nonzero_count,
                "largest loadings": build_chips(rows["feature"], rows["loading"].map("{:.2f}".format)),
            }
        )
    return ViewTable.from_records("Components", records)


def _build_nearest_nodes_table(result: WalkResult, query_names: list[str | None], node_count: int) -> ViewTable:
    """Build the table of the `node_count` nodes nearest to the seeds, for the first `MAX_QUERIES` of `query_names`."""
    column = get_value_column(result)
    records: list[dict[str, Any]] = [{"query": name} for name in query_names[:MAX_QUERIES]]
    for table_name in _get_node_table_names(result):
        heading = f"{table_name}, with their {column.replace('_', ' ')}"
        frames = find_nearest_nodes(result, result.tables[table_name], node_count)
        for record, frame in zip(records, frames, strict=True):
            names = format_node_labels(frame.to_dict("list"), MAX_NAME_LENGTH)
            seed_count = int(frame["seed"].sum()) if "seed" in frame else 0
            if seed_count:
                record["seeds" if table_name == "nodes" else "target seeds"] = build_chips(names[:seed_count])
            record[heading] = build_chips(names[seed_count:], frame[column].iloc[seed_count:])
    table = ViewTable.from_records("Nearest to the seeds", records)
    return replace(table, omitted_row_count=len(query_names) - len(records))
