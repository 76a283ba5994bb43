"""Rank selection by cross-validated eigenvalues (Chen, Roch, Rohe and Yu).

A fraction of the edges is held out as a matrix T. A singular pair (u, v) of the remaining edges is significant if
z = uᵀTv / s exceeds the normal quantile at 1 − alpha, where s is the standard deviation of uᵀTv. For a noise pair, z is
approximately standard normal.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from .._typing import Array
from ..engine import IN_PROCESS_MAX_ENTRIES, MappedTiles, Session, Tall, Tiles, column_dots, multiply_tiles, sum_columns
from ..errors import InputError
from ..graph.edge_sampling import Holdout, sample_entries
from ..graph.graph import Graph
from ..graph.read_graph import as_graph
from ..kernels.tile_block import TileBlock, to_absolute_weights
from ..limits import MAX_RANK
from ..linalg.operators import SparseOperator, build_constant_column
from ..linalg.svd import compute_truncated_svd, estimate_basis_bytes
from ..options import check_fraction, check_integer, validate_options
from ..runtime.progress import Progress, enter_stage, log, track_progress
from ..runtime.stages import Stage
from .normalization import Scaling, check_rank
from .weights import find_outlier_limit, normalize_weights, square_weights

_INITIAL_PAIR_COUNT = 10
_SVD_TOL = 1e-2  # the relative residual of the singular pairs; the test is valid for any vectors independent of T
_EARLY_STOP_MIN_ENTRIES = 1_000_000  # the entry count above which decisive z-scores skip the remaining splits
_MAX_CONCURRENT_SPLITS = 4  # the number of splits solved at a time, each with its own Lanczos basis in memory


@dataclass(frozen=True)
class RankChoice:
    """The result of `choose_rank`."""

    rank: int  # the number of leading significant pairs, which may be 0 or 1
    z: Array  # the z-score of each tested pair, averaged over the splits
    repeats: int  # the number of splits

    @property
    def p_values(self) -> Array:
        """The one-sided p-value of each z-score."""
        return np.array([NormalDist().cdf(-z) for z in self.z])

    def get_vsp_rank(self) -> int:
        """Return `rank`, or raise `InputError` if it is below the minimum of 2 that `vsp` needs."""
        if self.rank < 2:
            detail = "only the first singular pair, which reflects the degrees," if self.rank else "no singular pair"
            raise InputError(
                f"Cross-validation found no structure in this graph: {detail} is significant (z = {self.z[0]:.1f}, "
                f"then {self.z[1]:.1f}). To skip rank selection, pass an integer --rank."
            )
        return self.rank

    def to_json(self) -> dict[str, Any]:
        """Return the value of `rank_choice` in summary.json."""
        return {"rank": self.rank, "z": self.z.tolist(), "p_values": self.p_values.tolist(), "repeats": self.repeats}


@track_progress("choose-rank", Stage("load", 1), Stage("rank", 5, ("rank",)))
@validate_options
def choose_rank(
    graph: Any,
    *,
    max_rank: int | None = None,
    degree_normalize: bool = True,
    holdout: float = 0.1,
    repeats: int = 10,
    alpha: float = 0.05,
    counts: bool = False,
    random_state: int = 0,
) -> RankChoice:
    """Choose a rank: the number of leading singular pairs that are significant on held-out edges.

    Args:
        graph: A graph, or anything that `read_graph` reads.
        max_rank: The number of pairs to test. By default 10, doubled while all tested pairs are significant.
        degree_normalize: Compute the pairs from the normalised matrix, as `vsp` does. Otherwise hubs dominate them.
        holdout: The fraction of the edges to hold out.
        repeats: The number of splits to average over. Above a million entries, fewer if the z-scores are decisive.
        alpha: The significance level of each test.
        counts: Model the weights as Poisson counts, and split each binomially. By default an edge is held out with its
            entire weight, which is valid for any weights in any unit.
        random_state: The random seed.
    """
    check_fraction("holdout", holdout)
    check_fraction("alpha", alpha)
    check_integer("repeats", repeats)
    graph = as_graph(graph)
    check_rank(max_rank or 2, 2, graph, margin=1, name="max_rank")
    if counts and not (graph.facts.has_integer_weights and graph.facts.min_weight > 0):
        raise InputError("counts=True requires positive integer weights. Omit it to hold out entire edges.")
    scaling = Scaling(degree_normalize, None, None)
    enter_stage("rank")
    return estimate_rank(graph, scaling, random_state, max_rank, holdout, repeats, alpha, counts)


@dataclass(frozen=True)
class _RankValidation:
    """The matrix to cross-validate, and the options for splitting it."""

    graph: Graph
    scaling: Scaling
    holdout_fraction: float
    has_poisson_weights: bool
    weight_limit: float | None  # the magnitude at which `normalize_weights` clips the weights


def estimate_rank(
    graph: Graph,
    scaling: Scaling,
    seed: int,
    max_rank: int | None = None,
    holdout: float = 0.1,
    repeats: int = 10,
    alpha: float = 0.05,
    counts: bool = False,
) -> RankChoice:
    """Cross-validate the rank of `graph` under `scaling`. The options are those of `choose_rank`, already validated."""
    # An outlying weight produces a singular pair that is not significant, which would exclude all later pairs.
    weight_limit = find_outlier_limit(graph) if graph.facts.weighted and not counts else None
    validation = _RankValidation(graph, scaling, holdout, counts, weight_limit)
    critical_z = NormalDist().inv_cdf(1 - alpha)
    max_pair_count = max_rank or min(MAX_RANK, min(graph.shape) - 1)
    pair_count = max_rank or min(_INITIAL_PAIR_COUNT, max_pair_count)
    previous_pair_count = 0  # these pairs were significant, so they are not retested before doubling `pair_count`
    progress = Progress("rank")
    while True:
        split_scores = []
        for scores in _iter_split_scores(validation, pair_count, range(seed * repeats, (seed + 1) * repeats)):
            split_scores.append(scores)
            split_count = len(split_scores)
            z = np.mean(split_scores, axis=0)
            rank = int(np.argmax(np.append(z <= critical_z, True)))  # the index of the first insignificant pair
            progress.update(
                f"split {split_count}, {rank} of {pair_count} singular pairs significant", split_count / repeats
            )
            is_decisive = split_count > 1 and (np.abs(z - critical_z)[: rank + 1] > 2.5 / np.sqrt(split_count)).all()
            needs_more_pairs = pair_count < max_pair_count and (z[previous_pair_count:] > critical_z).all()
            if needs_more_pairs or (is_decisive and graph.facts.entry_count > _EARLY_STOP_MIN_ENTRIES):
                break
        if not needs_more_pairs:
            log.info("Cross-validation found %d of %d singular pairs significant.", rank, pair_count)
            return RankChoice(rank, z, split_count)
        previous_pair_count = pair_count
        pair_count = min(2 * pair_count, max_pair_count)


def _iter_split_scores(validation: _RankValidation, pair_count: int, seeds: range) -> Iterator[Array]:
    """Yield the z-scores of the leading `pair_count` pairs, for the split of each of `seeds`."""
    graph = validation.graph

    def score_split(seed: int) -> Array:
        """Return the held-out z-scores of the split with `seed`, computed in a new session."""
        with graph.session("choose-rank", 2 * estimate_basis_bytes(pair_count, _SVD_TOL)) as session:
            return _compute_z_scores(validation, session, pair_count, seed)

    # Up to `IN_PROCESS_MAX_ENTRIES` entries, run one split on each thread instead of parallelising each solve.
    executor = graph.create_executor().to_in_process()
    runs_in_process = graph.facts.entry_count <= IN_PROCESS_MAX_ENTRIES
    batch_size = min(executor.slot_count, _MAX_CONCURRENT_SPLITS) if runs_in_process else 1
    for start in range(0, len(seeds), batch_size):
        yield from executor.map("choose-rank", score_split, seeds[start : start + batch_size])


def _compute_z_scores(validation: _RankValidation, session: Session, pair_count: int, seed: int) -> Array:
    """Split the edges with `seed`, and return the held-out z-scores of the leading `pair_count` training pairs."""
    graph = validation.graph
    holdout_fraction = validation.holdout_fraction
    weight_limit = validation.weight_limit
    is_symmetric = graph.kind == "undirected"
    split = Holdout(seed, holdout_fraction, validation.has_poisson_weights, is_symmetric)
    row_tiles = normalize_weights(graph.rows.tiles, weight_limit)
    column_tiles = normalize_weights(graph.columns.tiles, weight_limit)

    def select_edges(tiles: Tiles, *, transposed: bool, held_out: bool) -> MappedTiles:
        """Return the `held_out` or the training entries of `tiles`, which store Aᵀ if `transposed`."""
        return MappedTiles(tiles, sample_entries, (split, transposed and not is_symmetric, held_out))

    def compute_degrees(tiles: Tiles) -> Tall:
        """Return the absolute row sums of `tiles`."""
        absolute_tiles = MappedTiles(tiles, to_absolute_weights) if graph.facts.min_weight < 0 else tiles
        return multiply_tiles(absolute_tiles, build_constant_column(session, tiles.columns, 1))

    training_operator = SparseOperator(
        session,
        select_edges(row_tiles, transposed=False, held_out=False),
        select_edges(column_tiles, transposed=True, held_out=False),
    )
    row_degrees = compute_degrees(training_operator.tiles)
    column_degrees = row_degrees if is_symmetric else compute_degrees(training_operator.transposed_tiles)
    degree_sum = float(row_degrees.reduce(sum_columns)[0])
    scaling = validation.scaling.divide_taus(weight_limit or 1)
    scaled_operator = scaling.scale_operator(training_operator, row_degrees, column_degrees, degree_sum)
    allow_float32 = weight_limit is not None or graph.is_float32_safe
    triplets = compute_truncated_svd(
        scaled_operator, pair_count, tol=_SVD_TOL, seed=seed, allow_float32=allow_float32, strict=False
    )
    u = triplets.u
    v = triplets.v

    held_out_tiles = select_edges(row_tiles, transposed=False, held_out=True)
    test_statistics = multiply_tiles(held_out_tiles, v).reduce(column_dots, u)  # uᵀTv
    variance_tiles = row_tiles if validation.has_poisson_weights else MappedTiles(row_tiles, square_weights)
    variances = holdout_fraction * multiply_tiles(variance_tiles, v * v).reduce(column_dots, u * u)
    if is_symmetric:  # an edge enters the sum twice, and a self-loop once
        loop_variances = 0
        if graph.facts.loop_count:
            loop_tiles = MappedTiles(variance_tiles, _select_diagonal_entries)
            loop_variances = multiply_tiles(loop_tiles, v * v).reduce(column_dots, u * u)
        variances = 2 * variances - holdout_fraction * loop_variances
    is_testable = (variances > 0) & (triplets.values > 0)
    return np.divide(test_statistics, np.sqrt(variances), out=np.zeros(pair_count), where=is_testable)


def _select_diagonal_entries(tiles: TileBlock) -> TileBlock:
    rows, columns, _ = tiles.to_coordinates()
    return tiles.select_entries(rows + tiles.rows.start == columns)
