"""The figures by which a reader judges a result, each with a sentence on how to read it. None reads the node tables."""

from typing import Any

import numpy as np

from ..._typing import Array
from ...factors.svd import SpectralResult
from ...factors.vsp_result import VSPResult
from ...graph.partition_scores import compute_modularity
from ...hierarchy.result import HVSPResult
from ...spca.result import SparseComponents
from ...walks.query_results import WalkResult
from .content import QualityFigure, format_value


def measure_spectrum(result: SpectralResult) -> list[QualityFigure]:
    """Return the accuracy of the singular triplets of `result`."""
    explanation = (
        f"The largest relative error of a singular triplet. The limit is {result.summary['options']['tol']:g}."
    )
    return [QualityFigure("max residual", f"{result.residuals.max():.1e}", explanation)]


def measure_factors(result: VSPResult, edge_counts: Array | None) -> list[QualityFigure]:
    """Return the quality of `result`. `edge_counts` is between its factors, followed by the nodes without one."""
    figures = []
    if edge_counts is not None:
        fractions = edge_counts / edge_counts.sum()
        chance_fraction = fractions.sum(axis=1)[:-1] @ fractions.sum(axis=0)[:-1]
        explanation = f"Both ends have the same factor. Random edges with these degrees give {chance_fraction:.1%}."
        figures.append(QualityFigure("edges within a factor", f"{fractions.diagonal()[:-1].sum():.1%}", explanation))
    if result.summary["options"]["match_columns"]:
        magnitudes = np.abs(result.B)
        explanation = "The diagonal's share of the matrix B. Near 100%, the factors are separate communities."
        figures.append(QualityFigure("diagonal of B", f"{magnitudes.trace() / magnitudes.sum():.1%}", explanation))
    labeled_fraction = 1 - result.summary["unlabelled"] / result.summary["graph"]["shape"][0]
    explanation = f"Nodes without one, because their loadings are negligible: {result.summary['unlabelled']:,}."
    return [*figures, QualityFigure("nodes with a factor", f"{labeled_fraction:.1%}", explanation)]


def measure_communities(result: HVSPResult) -> list[QualityFigure]:
    """Return the quality of the partition into the leaves of `result`."""
    tree = result.tree
    summary = result.summary
    total_volume = tree.root.volume
    volumes, cuts = (tree.get_column(name)[tree.is_leaf] for name in ("volume", "cut"))
    is_community = tree.is_leaf & (tree.get_column("components") == 0)  # one leaf may hold all small components
    modularity = summary.get("modularity")
    if modularity is None and not summary["unplaced"] and is_community.sum() == len(volumes):  # format version 1
        modularity = compute_modularity(volumes, cuts, total_volume)
    figures = []
    if modularity is not None:
        explanation = "The share of the edge weight within communities, minus the share that chance would give."
        figures.append(QualityFigure("modularity", f"{modularity:.3f}", explanation))
    internal_fraction = (volumes - cuts).sum() / total_volume
    explanation = "The share of the edge weight that has both ends in one community."
    figures.append(QualityFigure("edges within a community", f"{internal_fraction:.1%}", explanation))
    if (count := int(is_community.sum())) > 1:
        sizes = tree.get_column("size")[is_community]
        conductance = np.median(tree.get_column("conductance")[is_community])
        explanation = "The share of a typical community's edge ends that lead out of it. Lower is better."
        figures.append(QualityFigure("median conductance", f"{conductance:.2f}", explanation))
        explanation = f"The sizes of {count:,} communities range from {sizes.min():,} to {sizes.max():,} nodes."
        figures.append(QualityFigure("median size", f"{np.median(sizes):,.0f}", explanation))
    if "code_length" in summary:
        explanation = "The map equation, per step of a random walk. Of two partitions of a graph, the lower is better."
        figures.append(QualityFigure("code length", f"{summary['code_length']:.2f} bits", explanation))
    return figures


def measure_walk(result: WalkResult) -> list[QualityFigure]:
    """Return the accuracy of `result` and, for local communities, the median quality over its queries."""
    queries = result.summary["queries"]
    prefix = "median " if len(queries) > 1 else ""
    figures = []
    if (conductance := _compute_median(queries, "conductance")) is not None:
        explanation = "The share of the community's edge ends that lead out of it. Lower is better."
        figures.append(QualityFigure(f"{prefix}conductance", f"{conductance:.3f}", explanation))
    if (rank := _compute_median(queries, "hidden_rank")) is not None:
        explanation = "The median rank that the other seeds give it. Within the member count, the seeds agree."
        figures.append(QualityFigure("rank of a held-out seed", format_value(rank), explanation))
    if result.error_bound is not None:
        explanation = "No value of the solution is further than this from the exact one."
        figures.append(QualityFigure("error bound", f"{result.error_bound:.1e}", explanation))
    return figures


def measure_components(result: SparseComponents) -> list[QualityFigure]:
    """Return the variance that the components of `result` explain, their correlation, and any optimality gap."""
    summary = result.summary
    figures = [
        QualityFigure(
            "explained variance",
            f"{result.explained_variance_ratio.sum():.1%}",
            "The variance of the scores, with what they share counted once.",
        ),
        QualityFigure(
            "regression variance",
            f"{summary['regression_variance_ratio']:.1%}",
            "The variance of all features that a regression on the scores recovers.",
        ),
    ]
    if result.rank > 1:
        correlation = np.abs(np.triu(result.correlations, 1)).max()
        explanation = "Between the scores of two components. Ordinary principal components have 0."
        figures.append(QualityFigure("largest correlation", f"{correlation:.2f}", explanation))
    if certificates := summary.get("certificates"):
        gap = max(certificate["gap"] for certificate in certificates)
        explanation = "How far a component may be from the best one of its size, before the joint refinement."
        figures.append(QualityFigure("optimality gap", f"{gap:.1%}", explanation))
    return figures


def _compute_median(records: list[dict[str, Any]], key: str) -> float | None:
    """Return the median of the values of `key` in `records` that are not None, or None if there is none."""
    values = [record[key] for record in records if record.get(key) is not None]
    return float(np.median(values)) if values else None
