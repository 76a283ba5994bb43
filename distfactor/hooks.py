"""Callbacks that the package root installs, so that no module has to import from a higher layer."""

from collections.abc import Callable
from typing import Any

render_html: Callable[[object], str]  # returns the notebook view of a graph, tree, vertex, result or run
find_public_class: Callable[[str], object]  # returns the public distfactor object with the given name, or None
load_result: Callable[[Any], Any]  # opens the result or run in a directory
import_graph_operation: Callable[[str], Any]  # imports a module of `graph.operations`, which build new graphs
place_graph: Callable[[Any, str], Any]  # returns a graph with the named placement
find_communities: Callable[[Any], Any]  # returns each side's table of `node` and `community`, a coarse tree's path


class HTMLReprMixin:
    """A mixin that implements Jupyter's `_repr_html_` with `render_html`."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return render_html(self)  # noqa: F821  (assigned by the package root)
