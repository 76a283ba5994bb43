"""`evaluate_partition`, which scores communities against the graph, and against true labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...storage.arrow import to_arrow, to_numpy
from ...tables.partitioned_table import to_pandas
from ..graph import Graph
from ..node_tables.degrees import build_degree_table
from ..partition_scores import compute_entropy, compute_modularity, compute_module_length
from ..read_graph import as_graph
from ..subgraphs import symmetrize_graph
from .agreement import compare_partitions
from .community_statistics import compute_community_statistics
from .partitions import read_partition


@dataclass(frozen=True, eq=False, repr=False)
class PartitionEvaluation:
    """The scores from `evaluate_partition`.

    `modularity` and `code_length` (the two-level map equation, in bits per step) describe the partition, and
    `unlabelled` counts the nodes without a community. `nmi`, `ami` and `f1` are None unless there is a `truth`.
    """

    modularity: float
    code_length: float
    unlabelled: int
    nmi: float | None
    ami: float | None
    f1: float | None
    community_table: pa.Table

    @property
    def communities(self) -> Any:
        """A pandas DataFrame of each community's `size`, `volume`, `cut`, `conductance`, `components` and `connected`.

        With a `truth`, it also has the `best_match` among the true labels, and its `f1`.
        """
        return to_pandas(self.community_table, ["best_match"])

    @property
    def summary(self) -> dict[str, Any]:
        """The scores and the counts of communities, as JSON values."""
        summary = {
            "communities": len(self.community_table),
            "disconnected": self.community_table["connected"].to_pylist().count(False),
            "unlabelled": self.unlabelled,
            "modularity": self.modularity,
            "code_length": self.code_length,
        }
        return summary if self.nmi is None else summary | {"nmi": self.nmi, "ami": self.ami, "f1": self.f1}

    def describe(self) -> str:
        """Return the scores as text."""
        summary = self.summary
        lines = [
            f"communities: {summary['communities']:,} ({summary['disconnected']:,} disconnected), "
            f"unlabelled nodes: {self.unlabelled:,}",
            f"modularity {self.modularity:.4f}, code length {self.code_length:.4f} bits",
        ]
        if self.nmi is not None:
            lines.append(f"NMI {self.nmi:.4f}, AMI {self.ami:.4f}, best-match F1 {self.f1:.4f}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.describe()


def evaluate_partition(graph: Any, labels: Any, truth: Any = None) -> PartitionEvaluation:
    """Score a partition of a graph's nodes: modularity, code length, conductance, and agreement with true labels.

    Args:
        graph: A graph, or anything that `read_graph` reads. A directed graph is symmetrised.
        labels: A result of `hvsp`, `vsp` or `local_community`, or its directory; a table or file of ids or names, and
            labels; the name of a node attribute; a dictionary or Series of labels by id; a list of sets of ids; or an
            array in the order of `graph.nodes`. For a bipartite graph, a tuple has the labels of each side. A node
            without a label is a community of one.
        truth: The true labels, in any of the same forms. Nodes without one are not compared.
    """
    graph = as_graph(graph)
    if graph.facts.min_weight < 0:
        raise InputError(
            f"evaluate_partition requires non-negative weights, but the minimum is {graph.facts.min_weight:g}. Drop "
            "the negative edges, or pass --no-weight."
        )
    if graph.kind == "directed":
        graph = symmetrize_graph(graph)
    partition = read_partition(graph, labels)
    true_partition = None if truth is None else read_partition(graph, truth, "truth")
    total_volume = _compute_total_volume(graph)
    statistics = compute_community_statistics(graph, partition, total_volume)
    volumes, cuts = statistics.volumes, statistics.cuts
    module_length = compute_module_length(volumes, cuts, total_volume) + statistics.unlabelled_module_length
    index_length = compute_entropy(np.array([cuts.sum() + statistics.unlabelled_cut]), total_volume)
    smaller_volumes = np.minimum(volumes, total_volume - volumes)
    has_conductance = smaller_volumes > 1e-12 * total_volume * (volumes > total_volume / 2)  # excludes rounding error
    columns = {
        "community": partition.labels,
        "size": to_arrow(statistics.sizes),
        "volume": to_arrow(volumes),
        "cut": to_arrow(cuts),
        "conductance": to_arrow(cuts / np.where(has_conductance, smaller_volumes, 1), has_conductance),
        "components": to_arrow(statistics.component_counts.astype(np.int64)),
        "connected": to_arrow(statistics.component_counts == 1),
    }
    agreement = true_partition and compare_partitions(graph.create_executor(), partition, true_partition)
    if true_partition and agreement:
        has_match = agreement.best_matches >= 0
        columns["best_match"] = true_partition.labels.take(to_arrow(agreement.best_matches, has_match))
        columns["f1"] = to_arrow(agreement.best_f1_scores, has_match)
    return PartitionEvaluation(
        modularity=compute_modularity(volumes, cuts, total_volume) + float(statistics.unlabelled_modularity),
        code_length=float(statistics.degree_entropy + module_length - index_length),
        unlabelled=int(statistics.unlabelled_count),
        nmi=agreement.nmi if agreement else None,
        ami=agreement.ami if agreement else None,
        f1=agreement.f1 if agreement else None,
        community_table=pa.Table.from_arrays(list(columns.values()), list(columns)),
    )


def _compute_total_volume(graph: Graph) -> float:
    """Return twice the total edge weight of the undirected or bipartite `graph`."""
    if graph.kind == "bipartite":
        return 2 * graph.facts.degree_sum
    if not graph.facts.loop_count:
        return graph.facts.degree_sum
    degrees = build_degree_table(graph, 0, weighted=True)
    return float(sum(degrees.map_partitions("sum-degrees", _sum_column, ["degree"])))


def _sum_column(rows: pa.Table) -> float:
    return float(to_numpy(rows.column(0)).sum())
