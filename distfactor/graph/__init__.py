"""Stored graphs: ingestion of edge lists and matrices, connected components, subgraphs and generators.

The exported names are imported on first use, so importing one submodule does not load the ingestion kernels.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .alignment import join_to_graph
    from .ingest.build_store import build_graph_store, scatter_edges

__all__ = ["build_graph_store", "join_to_graph", "scatter_edges"]

_MODULE_BY_NAME = {
    "build_graph_store": ".ingest.build_store",
    "join_to_graph": ".alignment",
    "scatter_edges": ".ingest.build_store",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name], __name__), name)
