"""Factors and communities of graphs that exceed the memory of one machine.

Names are imported on first use, to reduce the startup time of the command line.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import hooks
from .errors import (
    ConvergenceError,
    DamagedFileError,
    DistfactorError,
    DistfactorWarning,
    GateError,
    InputError,
    MissingInputError,
    ResourceError,
    StoreError,
)

if TYPE_CHECKING:
    from .engine import local_cluster
    from .explorer.server import Explorer, explore
    from .factors.localization import localization_sweep
    from .factors.rank_selection import choose_rank
    from .factors.resource_plan import plan
    from .factors.svd import SVDResult, svd
    from .factors.vsp import vsp
    from .factors.vsp_result import VSPResult
    from .graph.generators.block_model import generate
    from .graph.generators.graphon import sample_graphon
    from .graph.graph import Graph
    from .graph.incremental.add_edges import add_edges
    from .graph.operations.evaluation import PartitionEvaluation, evaluate_partition
    from .graph.read_graph import read_graph
    from .hierarchy.hvsp import hvsp
    from .hierarchy.result import HVSPResult
    from .pipeline.attempts import run_job
    from .results.load import load
    from .results.published_run import Run
    from .runtime.config import configure
    from .spca.data.read_table import read_table
    from .spca.detection import detect_sparse_component
    from .spca.euspca import euspca, euspca_path
    from .spca.fantope_pca import fantope_pca
    from .spca.null_distribution import detection_thresholds
    from .spca.result import EUSPCAResult, FantopeResult, SparsePCAResult
    from .spca.sparse_pca import sparse_pca, sparse_pca_path
    from .viz import plot
    from .viz.html.page import html_view, report
    from .walks.community.local_community import local_community
    from .walks.community.result import LocalCommunityResult
    from .walks.graphon_limit import GraphonLimit, graphon_hitting_times
    from .walks.hitting_times import HittingTimesResult, hitting_times

__version__ = "0.1.0"

_DEFINING_MODULES = {
    "Graph": "graph.graph",
    "Run": "results.published_run",
    "SVDResult": "factors.svd",
    "VSPResult": "factors.vsp_result",
    "add_edges": "graph.incremental.add_edges",
    "choose_rank": "factors.rank_selection",
    "configure": "runtime.config",
    "evaluate_partition": "graph.operations.evaluation",
    "PartitionEvaluation": "graph.operations.evaluation",
    "explore": "explorer.server",
    "Explorer": "explorer.server",
    "generate": "graph.generators.block_model",
    "hvsp": "hierarchy.hvsp",
    "HVSPResult": "hierarchy.result",
    "load": "results.load",
    "html_view": "viz.html.page",
    "plot": "viz",
    "report": "viz.html.page",
    "local_cluster": "engine",
    "localization_sweep": "factors.localization",
    "plan": "factors.resource_plan",
    "read_graph": "graph.read_graph",
    "run_job": "pipeline.attempts",
    "svd": "factors.svd",
    "vsp": "factors.vsp",
    "EUSPCAResult": "spca.result",
    "FantopeResult": "spca.result",
    "SparsePCAResult": "spca.result",
    "detect_sparse_component": "spca.detection",
    "detection_thresholds": "spca.null_distribution",
    "euspca": "spca.euspca",
    "euspca_path": "spca.euspca",
    "fantope_pca": "spca.fantope_pca",
    "read_table": "spca.data.read_table",
    "sparse_pca": "spca.sparse_pca",
    "sparse_pca_path": "spca.sparse_pca",
    "HittingTimesResult": "walks.hitting_times",
    "LocalCommunityResult": "walks.community.result",
    "GraphonLimit": "walks.graphon_limit",
    "graphon_hitting_times": "walks.graphon_limit",
    "sample_graphon": "graph.generators.graphon",
    "hitting_times": "walks.hitting_times",
    "local_community": "walks.community.local_community",
}

__all__ = [
    "ConvergenceError",
    "DamagedFileError",
    "DistfactorError",
    "DistfactorWarning",
    "GateError",
    "InputError",
    "MissingInputError",
    "ResourceError",
    "StoreError",
]
__all__ += _DEFINING_MODULES


def __getattr__(name: str) -> Any:
    """Import the module that defines the public `name`, and return that object."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'distfactor' has no attribute {name!r}")
    return getattr(import_module(f".{_DEFINING_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted(__all__)


def _find_coarse_communities(graph: Any) -> list[Any]:
    result = __getattr__("hvsp")(graph, granularity="coarse")
    return [result.tables[name] for name in result.side_names]


hooks.render_html = lambda subject: str(__getattr__("html_view")(subject))
hooks.find_public_class = lambda name: __getattr__(name) if name in _DEFINING_MODULES else None
hooks.load_result = lambda directory: __getattr__("load")(directory)
hooks.import_graph_operation = lambda name: import_module(f".graph.operations.{name}", __name__)
hooks.place_graph = lambda graph, name: import_module(".graph.placement.selection", __name__).place_graph(graph, name)
hooks.find_communities = _find_coarse_communities
