"""A view for each kind of result, which turns its queries into communities and lists."""

from importlib import import_module

from ...results.result import Result
from .base import ResultView, ViewContext

__all__ = ["ResultView", "ViewContext", "create_view"]

# By method. Only the module that is needed is imported, which shortens the start.
_VIEW_CLASSES = {
    "hvsp": "tree.TreeView",
    "vsp": "factors.FactorView",
    "svd": "factors.SpectralView",
    "local": "walks.WalkView",
    "hitting-times": "walks.WalkView",
}


def create_view(result: Result, context: ViewContext) -> ResultView:
    """Return the view of `result`."""
    module_name, class_name = _VIEW_CLASSES.get(result.method, "components.ComponentView").split(".")
    return getattr(import_module(f".{module_name}", __name__), class_name)(result, context)
