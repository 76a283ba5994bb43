"""Start vectors for the SVD solver, from the result of a previous run on a similar graph."""

import os
from typing import Any

import numpy as np

from .._typing import Array
from ..engine import Session, Tall
from ..errors import InputError
from ..graph.alignment import join_to_graph
from ..graph.graph import Graph
from ..kernels.dense import combine_columns
from ..linalg.eigen.krylov_basis import build_round_robin_matrix
from ..linalg.svd import choose_warm_block_width
from ..results.load import load


def load_warm_start(start: Any, graph: Graph, rank: int, session: Session) -> tuple[Tall | None, str | None]:
    """Return a start block from the singular vectors of `start`, joined to `graph` by node id, and `start`'s token.

    `start` is a result of `svd` or `vsp`, or its directory. If it is None, both return values are None.
    """
    if start is None:
        return None, None
    if isinstance(start, str | os.PathLike):
        start = load(start)
    if not hasattr(start, "singular_vectors"):
        raise InputError(f"start must be a result of svd or vsp, or its directory, not a {type(start).__name__}.")
    # The solver iterates on the shorter axis.
    uses_left_vectors = graph.shape[0] < graph.shape[1] or graph.kind == "undirected"
    graph_axis = graph.rows if uses_left_vectors else graph.columns
    table, columns, coefficients = start.get_stored_vectors(uses_left_vectors)
    joined_vectors = join_to_graph(table, columns, graph_axis, session, "The graph", strict=False, dtype=np.float32)
    coefficients = coefficients[:, np.argsort(-start.singular_values, kind="stable")]
    width = min(len(columns), choose_warm_block_width(rank, graph_axis.axis.size))
    block_coefficients = coefficients @ build_round_robin_matrix(len(columns), width)
    return joined_vectors.map(_combine_joined_vectors, block_coefficients, width=width), start.tables["nodes"].token


def _combine_joined_vectors(joined: Array, coefficients: Array) -> Array:
    """Return `joined` @ `coefficients`, ignoring the last column of `joined`, which flags the matched nodes."""
    return combine_columns([joined[:, :-1]], coefficients)
