"""The list of cells, by section of the page."""

import functools
from enum import IntEnum
from typing import NamedTuple

from tests.benchmarks.cells import commands, communities, factors, queries, walks
from tests.benchmarks.cells.comparison import COMMAND_LINE, IN_PROCESS, JOB_FILE, TWO_WORKERS


class Priority(IntEnum):
    """The order in which cells are measured. A headline cell on 20 M follows one on 2 M, which loads its kernels."""

    HEADLINE = 0
    HIGH = 1
    NORMAL = 2
    LOW = 3
    LARGE = 4  # 100 million edges or more


HEADLINE, HIGH, NORMAL, LOW, LARGE = Priority


class Cell(NamedTuple):
    """A feature on one input and interface. `run()` returns a `Comparison` for each peer."""

    feature: str
    input_name: str
    interface: str
    priority: Priority
    run: functools.partial

    @property
    def name(self):
        """The key of the cell's saved result, which command-line patterns are matched against."""
        return f"{self.feature}/{self.input_name}/{self.interface}"


def define_cells(feature, compare, inputs_by_priority, *arguments, interface=IN_PROCESS):
    """Return a cell that calls `compare` with `arguments` for each input. Input names are separated by semicolons."""
    return [
        Cell(feature, name, interface, priority, functools.partial(compare, name, interface, *arguments))
        for priority, names in inputs_by_priority.items()
        for name in names.split("; ")
    ]


LOADING_CELLS = [
    *define_cells("load", factors.compare_loading, {HEADLINE: "2 M; 20 M", HIGH: "DBLP; Amazon; cnr; LFR"}),
    *define_cells("load", factors.compare_loading, {NORMAL: "strings; weighted; directed; bipartite; R-MAT"}),
    *define_cells("load", factors.compare_loading, {NORMAL: "1 k; 100 k; email; Cora; roads; wall", LARGE: "100 M"}),
    *define_cells("load", factors.compare_loading, {LOW: "20 M"}, interface=TWO_WORKERS),
]
FACTOR_CELLS = [
    *define_cells("svd, rank 2", factors.compare_svd, {HIGH: "DBLP; Amazon; cnr", NORMAL: "2 M; 1 k; blogs"}, 2),
    *define_cells("svd, rank 2", factors.compare_svd, {LOW: "mesh; roads"}, 2),
    *define_cells("svd, rank 16", factors.compare_svd, {HEADLINE: "2 M; 20 M", HIGH: "DBLP; Amazon; cnr; LFR"}, 16),
    *define_cells("svd, rank 16", factors.compare_svd, {NORMAL: "weighted; directed; bipartite; disconnected"}, 16),
    *define_cells("svd, rank 16", factors.compare_svd, {LOW: "R-MAT", NORMAL: "100 k; Cora; wall; CiteSeer"}, 16),
    *define_cells("svd, rank 16", factors.compare_svd, {HEADLINE: "20 M", NORMAL: "2 M"}, 16, interface=TWO_WORKERS),
    *define_cells("svd, rank 64", factors.compare_svd, {NORMAL: "64 blocks"}, 64),
    *define_cells("svd, rank 128", factors.compare_svd, {LOW: "128 blocks"}, 128),
    *define_cells("vsp, rank 2", factors.compare_vsp, {NORMAL: "2 M; blogs"}, 2),
    *define_cells("vsp, rank 16", factors.compare_vsp, {HEADLINE: "2 M; 20 M", HIGH: "DBLP; cnr"}, 16),
    *define_cells("vsp, rank 16", factors.compare_vsp, {NORMAL: "bipartite; disconnected; Cora"}, 16),
    *define_cells("vsp, rank 64", factors.compare_vsp, {NORMAL: "64 blocks"}, 64),
    *define_cells("rank choice", factors.compare_rank_selection, {NORMAL: "2 M", LOW: "LastFM"}),
]
COMMUNITY_CELLS = [
    *define_cells(
        "hvsp, coarse",
        communities.compare_granularity,
        {HEADLINE: "DBLP", HIGH: "Amazon; cnr, undirected; LFR", NORMAL: "roads; wall; Cora; email"},
        *("coarse", "PLM", "Leiden"),
    ),
    *define_cells("hvsp, coarse", communities.compare_granularity, {LOW: "20 M"}, "coarse", "PLM"),
    *define_cells(
        "hvsp, fine",
        communities.compare_granularity,
        {HEADLINE: "DBLP", HIGH: "LFR", NORMAL: "Amazon; cnr, undirected; Cora"},
        *("fine", "Infomap"),
    ),
    *define_cells("hvsp, auto", communities.compare_granularity, {HIGH: "DBLP; Amazon; cnr, undirected; LFR"}, "auto"),
    *define_cells("hvsp, auto", communities.compare_granularity, {NORMAL: "20 M; Cora"}, "auto"),
    *define_cells("hvsp, depth 4", communities.compare_recursion, {HEADLINE: "2 M; 20 M", NORMAL: "100 k"}, "depth"),
    *define_cells("hvsp, depth 4", communities.compare_recursion, {LOW: "2 M"}, "depth", interface=TWO_WORKERS),
    *define_cells("hvsp, Bethe Hessian", communities.compare_recursion, {NORMAL: "2 M"}, "bethe-hessian"),
    *define_cells("hvsp, non-backtracking", communities.compare_recursion, {LOW: "2 M"}, "non-backtracking"),
    *define_cells("hvsp, cross-validation", communities.compare_recursion, {LOW: "2 M"}, "ecv"),
]
WALK_CELLS = [
    *define_cells("hitting times", walks.compare_hitting_times, {HEADLINE: "2 M; 20 M", HIGH: "DBLP; Amazon; LFR"}),
    *define_cells("hitting times", walks.compare_hitting_times, {NORMAL: "cnr, undirected; weighted; R-MAT"}),
    *define_cells("hitting times", walks.compare_hitting_times, {NORMAL: "disconnected; 1 k; Cora", LOW: "roads"}),
    *define_cells("hitting times", walks.compare_hitting_times, {NORMAL: "2 M"}, interface=TWO_WORKERS),
    *define_cells("hitting times, 16 sets", walks.compare_hitting_times, {NORMAL: "2 M"}, 16),
    *define_cells("local, exact PageRank", walks.compare_exact_community, {NORMAL: "2 M; DBLP; Cora"}, "pagerank"),
    *define_cells("local, exact affinity", walks.compare_exact_community, {NORMAL: "2 M; DBLP; Cora"}, "affinity"),
    *define_cells("local, push", walks.compare_push_queries, {HIGH: "DBLP; Amazon; LFR"}),
]
SPARSE_PCA_CELLS = [
    *define_cells("sparse PCA", factors.compare_sparse_pca, {HIGH: "500 × 200"}, 500, 200),
    *define_cells("sparse PCA", factors.compare_sparse_pca, {HIGH: "20,000 × 300"}, 20_000, 300),
    *define_cells("sparse PCA", factors.measure_graph_components, {HIGH: "2 M; 20 M"}, "sparse_pca"),
    *define_cells("EUSPCA", factors.compare_euspca, {HIGH: "synth500"}, 2),
    *define_cells("EUSPCA", factors.measure_graph_components, {HIGH: "2 M; 20 M"}, "euspca"),
]
QUERY_CELLS = [
    *define_cells("get_nodes, one node", queries.compare_node_lookup, {HIGH: "20 M"}),
    *define_cells("get_members, the first 100", queries.compare_member_lookup, {HIGH: "20 M"}),
    *define_cells("get_neighbors, one node", queries.compare_neighbor_lookup, {HIGH: "20 M"}),
    *define_cells("find_similar, one node", queries.compare_similar_node, {HIGH: "20 M"}),
    *define_cells("load and find_similar, 1,000 nodes", queries.compare_similar_batch, {HIGH: "20 M"}),
    *define_cells("recommend_targets, one node", queries.measure_recommendations, {HIGH: "20 M"}),
    *define_cells("evaluate_partition", queries.measure_partition_scores, {NORMAL: "20 M"}),
    *define_cells("extract_subgraph, one community", queries.measure_subgraph_extraction, {NORMAL: "20 M"}),
    *define_cells("report", queries.compare_report, {NORMAL: "2 M; 20 M"}),
]
COMMAND_CELLS = [
    *define_cells(
        "vsp, rank 16", commands.compare_vsp_command, {HEADLINE: "2 M; 20 M", NORMAL: "100 k"}, interface=COMMAND_LINE
    ),
    *define_cells("vsp, compiling kernels", commands.measure_first_command, {NORMAL: "100 k"}, interface=COMMAND_LINE),
    *define_cells("vsp and report", commands.compare_vsp_command, {NORMAL: "2 M"}, interface=JOB_FILE),
    *define_cells("a night", commands.compare_incremental_night, {HIGH: "10 M in 30 days"}, 10**7, interface=JOB_FILE),
    *define_cells(
        "a night", commands.compare_incremental_night, {LARGE: "100 M in 30 days"}, 10**8, interface=JOB_FILE
    ),
]
SECTIONS = {
    "Loading": LOADING_CELLS,
    "Factors": FACTOR_CELLS,
    "Communities": COMMUNITY_CELLS,
    "Walks": WALK_CELLS,
    "Sparse PCA": SPARSE_PCA_CELLS,
    "Queries": QUERY_CELLS,
    "Commands and jobs": COMMAND_CELLS,
}
CELLS = [cell for cells in SECTIONS.values() for cell in cells]
