"""`explore`, which serves the explorer on loopback."""

import secrets
import threading
from html import escape
from typing import Any, Self

from ..errors import InputError
from ..options import check_integer
from ..runtime.config import get_local_memory_limit
from ..runtime.partitioning import Resources
from ..storage.location import PathLike

_MIN_MEMORY_LIMIT = 650_000_000
_GRAPH_ROW_BYTES = 256  # the most that a contraction or a symmetrisation uses for each node of a bucket


class Explorer:
    """A running explorer. Jupyter displays it as a frame, and a `with` block closes it.

    Attributes:
        url: The address of the overview, with the token.
    """

    def __init__(self, result: Any, graph: Any, features: Any, port: int, index_dir: PathLike | None) -> None:
        check_integer("port", port, minimum=0, maximum=65535)
        try:
            from .app import create_app
            from .http_server import HTTPServer
            from .source import Source
        except ModuleNotFoundError as error:
            raise InputError(f"The explorer needs {error.name}. Install distfactor[explorer].") from None
        self._source = Source(result, graph, features, index_dir)
        token = secrets.token_urlsafe(24)
        self._server = HTTPServer(create_app(self._source, token), port)
        threading.Thread(target=self._source.context.solver_tasks.run_tasks, daemon=True).start()
        self.url = f"{self._server.url}?token={token}"

    def build_indexes(self) -> None:
        """Build indexes in the calling thread as pages need them, until the explorer is closed."""
        self._source.context.index_tasks.run_tasks()

    def choose_memory_limit(self) -> int | None:
        """Return a memory limit that suffices for the explorer's tasks, or None if that depends on the features.

        Without a limit, building an index would cache its intermediate files in a quarter of the machine's memory.
        """
        context = self._source.context
        bucket_bytes = 0
        if graph := context.graph:  # the second term lets the neighbour index hold all degrees while it is built
            bucket_bytes = max(
                graph.estimate_bucket_bytes(_GRAPH_ROW_BYTES),
                2 * sum(side.axis.size for side in graph.node_sets) + 1024,
            )
        limit = max(_MIN_MEMORY_LIMIT, Resources(1, 1, 0).compute_required_memory(bucket_bytes))
        return None if context.features else min(limit, get_local_memory_limit())

    def close(self) -> None:
        """Stop the server, and free its port."""
        self._server.close()
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Explorer: {self.url if self._server.is_running else 'closed'}>"

    def _repr_html_(self) -> str | None:
        if not self._server.is_running:
            return None
        url = escape(self.url)
        return (
            f'<iframe src="{url}" title="distfactor explorer" width="100%" height="760" style="border: 0"></iframe>'
            f'<p><a href="{url}" target="_blank" rel="noreferrer">Open the explorer in a new tab</a></p>'
        )


def explore(
    result: Any, *, graph: Any = None, features: Any = None, port: int = 0, index_dir: PathLike | None = None
) -> Explorer:
    """Serve a local page that searches and maps a result, and return at once. It needs the extra `explorer`.

    Args:
        result: A result or a run; or the directory of a saved result, of a job's output, or of one run.
        graph: The edges or their store, for neighbours, links between communities, and local communities.
        features: Non-negative edges from nodes to features, for each community's best features.
        port: The port on 127.0.0.1. 0 selects a free one.
        index_dir: The directory that keeps the indexes. By default, those of a large saved result are kept in the
            user's cache, and others are temporary.
    """
    explorer = Explorer(result, graph, features, port, index_dir)
    threading.Thread(target=explorer.build_indexes, name="explorer-indexes", daemon=True).start()
    return explorer
