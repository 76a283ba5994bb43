"""The exact solver: score all nodes, rank them and choose a size, for one batch of queries at a time."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..._typing import Array
from ...engine import TableShuffle, Tall, hstack
from ...runtime.progress import Progress, iter_stage_parts
from ...storage.location import Location
from ...tables.sample_sort import compute_ranks
from ..node_lookup import NodeLookup
from ..query_results import QueryResultBuilder, save_columns
from ..random_walk import RandomWalk, pad_to_supported_width
from ..seeds import Query
from .affinity import compute_affinity
from .result import QueryRecord, add_membership_columns, record_query
from .scores import NodeScores, ScoreOptions, compute_scores
from .seed_folds import MAX_FOLDS, assign_folds, group_ranks_by_query, rank_held_out_seeds
from .size_rules import Holdout, Rule, SizeSelector
from .sweep_cut import SweepProfile, build_sweep_profiles

_HELD_OUT_TOL = 1e-3  # the relative solver tolerance for held-out ranks, which estimate only an order of magnitude
# The maximum fraction of the reachable volume in a community. A set has the same normalized cut as its complement.
_MAX_VOLUME_FRACTION = 0.75


@dataclass
class CommunitySearch:
    """Finds the community of each query, and accumulates its nodes and its record."""

    nodes: NodeLookup
    score_options: ScoreOptions
    size: int | None
    rule: Rule | None
    top: int | None
    records: list[QueryRecord] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.result_builder = QueryResultBuilder(self.nodes, self.top, add_membership_columns)

    def count_columns(self, query: Query) -> int:
        """Return the number of columns that `query` occupies in a pass."""
        return min(len(query.rows), MAX_FOLDS) if self.score_options.score == "affinity" else 1

    def run_queries(self, walk: RandomWalk, queries: list[Query]) -> None:
        """Find and record the community of each of `queries`, in order, in batches that each fit one pass."""
        batches: list[list[Query]] = [[]]
        for query in queries:
            if sum(map(self.count_columns, [*batches[-1], query])) > walk.panel_width:
                batches.append([])
            batches[-1].append(query)
        progress = Progress("local")
        for batch in iter_stage_parts(batches):
            self._run_batch(walk, batch, np.ones(len(batch), bool))
            if len(queries) > 1:
                progress.update(f"{len(self.records):,} of {len(queries):,} queries solved on the whole graph")

    def _run_batch(self, walk: RandomWalk, queries: list[Query], allows_scattered: Array) -> None:
        """Score and rank all nodes for each of `queries`, choose the community sizes, and record the results."""
        seed_sets = [query.rows for query in queries]
        max_volume_fraction = _MAX_VOLUME_FRACTION if self.score_options.score == "affinity" else np.inf
        selector = SizeSelector(self.size, self.rule, walk.graph.facts.degree_sum, "window", max_volume_fraction)
        scores, holdouts = self._score_nodes(walk, seed_sets, allows_scattered)
        with walk.session.executor.open_scratch_directory("ranking", memory_fraction=1 / 16) as directory:
            ranks, profiles = self._rank_nodes(walk, seed_sets, scores, directory)
            records = []
            is_rejected = np.zeros(len(queries), bool)
            for index, (query, profile, holdout) in enumerate(zip(queries, profiles, holdouts, strict=True)):
                rule, size = selector.choose_size(profile, len(query.rows), holdout)
                is_rejected[index] = selector.should_reject_scattered_variant(profile, size, holdout)
                error_bound = float(scores.error_bounds[index])
                records.append(record_query(query, "exact", profile, rule, size, holdout, error_bound))
            if not is_rejected.any():
                self.records += records
                names = [query.name for query in queries]
                rank_limits = [record.rank_limits for record in records]
                self.result_builder.add_queries(names, {"score": scores.values, "rank": ranks}, ranks, rank_limits)
                return
            del scores, ranks
        self._run_batch(walk, queries, allows_scattered & ~is_rejected)

    def _rank_nodes(
        self, walk: RandomWalk, seed_sets: list[Array], scores: NodeScores, scratch_directory: Location
    ) -> tuple[Tall, list[SweepProfile]]:
        """Return the ranks by `scores` with the seeds first, and each ranking's profile in `scratch_directory`."""
        executor = walk.session.executor
        distances = scores.distances.map(_move_seeds_first, walk.build_indicators(pad_to_supported_width(seed_sets)))
        (sort_keys,) = save_columns([distances], len(seed_sets), scratch_directory / "keys")
        del distances
        shuffle = TableShuffle.from_axis(executor, scratch_directory, sort_keys.axis, self.nodes.id_bytes)
        stored_ranks = compute_ranks(executor, shuffle, sort_keys, self.nodes)
        ranks = hstack([stored.open(walk.session) for stored in stored_ranks]).map(np.ascontiguousarray)
        reachable = scores.reachable
        return ranks, build_sweep_profiles(walk, shuffle, ranks, stored_ranks, reachable.node_counts, reachable.volumes)

    def _score_nodes(
        self, walk: RandomWalk, seed_sets: list[Array], allows_scattered: Array
    ) -> tuple[NodeScores, list[Holdout]]:
        """Return the scores for `seed_sets`, and the ranks of each set's held-out seeds if the size rule needs them."""
        options = self.score_options
        if options.score == "affinity":
            affinity = compute_affinity(walk, seed_sets, options, allows_scattered)
            return affinity.scores, [
                Holdout(ranks, "scattered" if is_scattered else "cohesive")
                for ranks, is_scattered in zip(affinity.held_out_ranks, affinity.is_scattered, strict=True)
            ]
        uses_ranks = self.size is None and self.rule in (None, "window", "modularity")
        folds = [fold for fold in assign_folds(walk, seed_sets) if uses_ranks and len(fold.training_rows)]
        holdout_options = options if options.score == "hitting-time" else replace(options, tol=_HELD_OUT_TOL)
        fold_ranks = []
        for start in range(0, len(folds), walk.panel_width):
            batch = folds[start : start + walk.panel_width]
            training_sets = pad_to_supported_width([fold.training_rows for fold in batch])
            fold_ranks += rank_held_out_seeds(
                compute_scores(walk, training_sets, holdout_options).distances, batch, seed_sets
            )
        holdouts = [Holdout(ranks) for ranks in group_ranks_by_query(fold_ranks, folds, len(seed_sets))]
        return compute_scores(walk, pad_to_supported_width(seed_sets), options), holdouts


def _move_seeds_first(distances: Array, is_seed: Array) -> Array:
    """Return `distances` with negative infinity at the seeds, so that they rank first."""
    return np.where(is_seed, -np.inf, distances)
