"""The options that `svd` and `vsp` share: degree normalisation of the matrix, solver options and the rank."""

from dataclasses import dataclass
from typing import Any

from ..engine import Session, Tall
from ..errors import InputError
from ..graph.graph import Graph
from ..graph.placement.selection import find_reordering
from ..limits import MAX_RANK, MAX_WEIGHT
from ..linalg.operators import CenteredOperator, Operator, SparseOperator, compute_inverse_sqrt
from ..linalg.svd import SingularTriplets, compute_truncated_svd
from ..options import check_fraction, check_integer, check_positive
from .warm_start import load_warm_start


@dataclass(frozen=True)
class Scaling:
    """The degree normalisation L_ij = A_ij / √((r_i + τ_r)(c_j + τ_c)), or L = A without `degree_normalize`.

    r and c are the absolute row and column sums of A.
    """

    degree_normalize: bool
    tau_row: float | None
    tau_col: float | None

    def __post_init__(self) -> None:
        for name, tau in [("tau_row", self.tau_row), ("tau_col", self.tau_col)]:
            if tau is None:
                continue
            check_positive(name, tau)
            if not self.degree_normalize:
                raise InputError(f"{name}={tau} requires degree_normalize=True. Enable it, or omit {name}.")

    def to_json(self) -> dict[str, Any]:
        """Return the options by their keys in summary.json and in checkpoint fingerprints."""
        return {"degree_normalize": self.degree_normalize, "tau_row": self.tau_row, "tau_col": self.tau_col}

    def resolve_taus(self, degree_sum: float, shape: tuple[int, int]) -> tuple[float, float]:
        """Return `(tau_row, tau_col)`, with the mean row or column degree for each that is None."""
        tau_row = degree_sum / shape[0] if self.tau_row is None else self.tau_row
        tau_col = degree_sum / shape[1] if self.tau_col is None else self.tau_col
        return float(tau_row), float(tau_col)

    def divide_taus(self, weight_unit: float) -> Scaling:
        """Return the equivalent scaling for a matrix whose weights were divided by `weight_unit`."""
        return Scaling(
            self.degree_normalize,
            self.tau_row and self.tau_row / weight_unit,
            self.tau_col and self.tau_col / weight_unit,
        )

    def scale_operator(
        self, matrix: SparseOperator, row_degrees: Tall, column_degrees: Tall, degree_sum: float
    ) -> SparseOperator:
        """Return L for A = `matrix`, whose absolute row and column sums are `row_degrees` and `column_degrees`."""
        if not self.degree_normalize:
            return matrix
        tau_row, tau_col = self.resolve_taus(degree_sum, (matrix.rows.size, matrix.columns.size))
        row_scale = row_degrees.map(compute_inverse_sqrt, tau_row)
        if column_degrees is row_degrees and tau_row == tau_col:
            return matrix.with_scales(row_scale, row_scale)  # `SparseOperator.symmetric` compares scales by identity
        return matrix.with_scales(row_scale, column_degrees.map(compute_inverse_sqrt, tau_col))

    def build_operator(self, graph: Graph, session: Session) -> SparseOperator:
        """Return L for the matrix of `graph`."""
        row_degrees = graph.rows.load_degrees(session)
        column_degrees = row_degrees if graph.columns is graph.rows else graph.columns.load_degrees(session)
        return self.scale_operator(graph.matrix(session), row_degrees, column_degrees, graph.facts.degree_sum)


@dataclass(frozen=True)
class SolverOptions:
    """The validated options of the SVD solver."""

    tol: float
    max_passes: int
    random_state: int

    def __post_init__(self) -> None:
        check_fraction("tol", self.tol)
        check_integer("max_passes", self.max_passes)
        check_integer("random_state", self.random_state, minimum=0)

    def to_json(self) -> dict[str, Any]:
        """Return the options by their keys in summary.json and in checkpoint fingerprints."""
        return {"tol": self.tol, "max_passes": self.max_passes, "random_state": self.random_state}

    def compute_triplets(
        self, graph: Graph, scaling: Scaling, matrix: SparseOperator, center: bool, rank: int, start: Any
    ) -> SingularTriplets:
        """Return the `rank` leading singular triplets of `matrix`, which is centred first if `center` is set.

        `matrix` must be `scaling.build_operator(graph, ...)`. `start` is a previous result, its directory, or None.
        """
        max_magnitude = graph.facts.max_magnitude
        is_scale_invariant = scaling == Scaling(True, None, None)
        if 0 < max_magnitude < 1 / MAX_WEIGHT and not is_scale_invariant:  # fourth powers would underflow
            raise InputError(
                f"The largest weight has magnitude {max_magnitude:g}, below the limit of {1 / MAX_WEIGHT:g}. "
                "Multiply all weights by a constant."
            )
        if reordering := find_reordering(graph, matrix.session.placement):
            matrix = reordering.permute_operator(matrix)
        operator: Operator = CenteredOperator(matrix) if center else matrix
        start_vectors, start_token = load_warm_start(start, graph, rank, matrix.session)
        return compute_truncated_svd(
            operator,
            rank,
            tol=self.tol,
            max_passes=self.max_passes,
            start=start_vectors,
            seed=self.random_state,
            allow_float32=graph.is_float32_safe,
            checkpoint_key=(graph.facts.fingerprint, scaling.to_json(), center, start_token),
            reordering=reordering,
        )


def check_rank(rank: int, minimum: int, graph: Graph | None = None, margin: int = 0, name: str = "rank") -> None:
    """Raise `InputError` unless `minimum` ≤ `rank` ≤ `MAX_RANK` and, with a `graph`, `rank` ≤ min(shape) − `margin`.

    `name` is the option name in the error message.
    """
    check_integer(name, rank, minimum, MAX_RANK)
    if graph and rank > (max_rank := min(graph.shape) - margin):
        suggested_fix = (
            f"Set {name} to at most {max_rank}."
            if max_rank >= minimum
            else f"The minimum {name}, {minimum}, requires at least {minimum + margin} rows and columns."
        )
        raise InputError(
            f"{name}={rank} is out of range for a {graph.shape[0]:,} × {graph.shape[1]:,} matrix. {suggested_fix}"
        )
