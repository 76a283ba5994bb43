"""One query of the push solver: explore a growing volume until it contains the community."""

import contextlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...._typing import Array
from ....errors import ResourceError
from ....graph.graph import Graph
from ....graph.lookup.id_index import IdIndex, open_id_index
from ....graph.lookup.neighbor_index import NeighborIndex, open_derived_neighbor_index, open_neighbor_index
from ....graph.lookup.record_files import ReadLimitError
from ....graph.subgraphs import symmetrize_graph
from ....storage.arrow import to_arrow, to_numpy
from ...node_lookup import NodeLookup, bipartite_to_undirected
from ...query_results import add_query_column, append_columns
from ...seeds import Query
from ..result import QueryRecord, add_membership_columns, record_query
from ..scores import ScoreOptions
from ..size_rules import Rule, SizeSelector, has_sharp_boundary
from ..sweep_cut import InMemoryProfile
from .scoring import WalkStatistics, score_loaded_nodes
from .stopping import MAX_VOLUME_FRACTION, Ranking, has_clusters, is_community_resolved
from .subgraph import MAX_ENTRIES, ExploredSubgraph

_MAX_EXACT_ENTRIES = 500_000  # up to this size a graph is solved exactly, because a query can read as much
_MAX_GRAPH_FRACTION = 1 / 2  # the fraction of the entries beyond which the exact solver is faster
_MAX_DISCOUNT = 0.99  # the number of pushes is proportional to 1 / (1 − discount)
_MAX_WEIGHT_MAGNITUDE = 1e15  # degrees, and their ratios, must fit float32
_BYTES_PER_ENTRY = 200  # the peak memory of a subgraph in which every entry leads to a new node

# The target volume, in mean weights. The push threshold is the number of seeds divided by it.
_INITIAL_VOLUME = 4000
_VOLUME_GROWTH_FACTOR = 5
_MAX_VOLUME_PER_ENTRY = 1000  # ends the growth where it loads few new nodes, as on a path
_LOADED_NODES_PER_GIVEN_SIZE = 20  # with this many loaded nodes, a given size needs no boundary
_SCATTERED_SIZE_FACTOR = 4  # the maximum size of a scattered community, relative to its minimum size
# The loaded nodes that each unit of the median held-out rank requires, and the most that it can require.
_RANKED_NODES_PER_RANK = 4
_MAX_REQUIRED_NODES = 2000
_MIN_KEPT_NODES = 1000  # without `top`, the result keeps this many ranked nodes, or twice the community


class PushAnswer(NamedTuple):
    """The record of a query, and for each side the result rows of its ranked nodes, with a column `row`."""

    record: QueryRecord
    tables: list[pa.Table]


def find_push_obstacle(graph: Graph, options: ScoreOptions, symmetrize: bool, rule: Rule | None) -> str | None:
    """Describe the option or the property of `graph` that requires the exact solver, if there is one."""
    facts = graph.facts
    has_supported_weights = (
        1 / _MAX_WEIGHT_MAGNITUDE <= facts.min_weight <= facts.max_magnitude <= _MAX_WEIGHT_MAGNITUDE
    )
    obstacles = {
        f"score={options.score!r}": options.score in ("hitting-time", "plain-affinity"),
        "rule='sweep', which searches the whole graph": rule == "sweep",
        "tol": options.tol is not None,
        f"a discount above {_MAX_DISCOUNT}": options.effective_discount > _MAX_DISCOUNT,
        "directed walks (--no-symmetrize)": graph.kind == "directed" and not symmetrize,
        f"weights outside {1 / _MAX_WEIGHT_MAGNITUDE:g} to {_MAX_WEIGHT_MAGNITUDE:g}": not has_supported_weights,
    }
    return next((description for description, applies in obstacles.items() if applies), None)


def should_prefer_push(graph: Graph) -> bool:
    """Return whether `graph` is so large that the push solver is the default."""
    return 2 * graph.edges > _MAX_EXACT_ENTRIES


@dataclass(frozen=True)
class PushSolver:
    """The indexes and the options that queries share. It is thread-safe, and can be sent to a task."""

    neighbors: NeighborIndex
    ids: list[IdIndex]  # by side
    walk: WalkStatistics
    options: ScoreOptions
    selector: SizeSelector
    top: int | None
    can_defer: bool  # whether the exact solver takes the queries that exceed the limits

    @classmethod
    def open(
        cls, graph: Graph, options: ScoreOptions, size: int | None, rule: Rule | None, top: int | None, can_defer: bool
    ) -> PushSolver:
        """Open the indexes of `graph`, and build those that do not exist."""
        facts = graph.facts
        if graph.kind == "undirected":
            neighbors = open_neighbor_index(graph)
        else:
            derive_graph = symmetrize_graph if graph.kind == "directed" else bipartite_to_undirected
            neighbors = open_derived_neighbor_index(graph, "undirected-neighbors", derive_graph)
        if facts.min_weight == facts.max_magnitude:  # symmetrizing merges reciprocal edges, and keeps the weight
            volume = neighbors.entry_count * facts.max_magnitude
        else:
            volume = facts.degree_sum * (1 if graph.kind == "undirected" else 2)
        ids = [open_id_index(side) for side in NodeLookup.from_graph(graph).sides]
        for side_ids in ids:
            side_ids.build()
        walk = WalkStatistics(neighbors.files.record_count, neighbors.entry_count, volume)
        return cls(neighbors, ids, walk, options, SizeSelector(size, rule, volume, "modularity"), top, can_defer)

    def solve(self, query: Query, max_bytes: int) -> PushAnswer | None:
        """Find the community of `query` within `max_bytes` of memory. Returns None to defer it to the exact solver."""
        max_entries = min(MAX_ENTRIES, max_bytes // _BYTES_PER_ENTRY)
        if self.can_defer:
            max_entries = min(max_entries, int(_MAX_GRAPH_FRACTION * self.walk.entry_count))
        subgraph = ranking = None
        with contextlib.suppress(ReadLimitError):
            discount = self.options.effective_discount
            subgraph = ExploredSubgraph(self.neighbors, query.rows, discount, self.walk.mean_weight, max_entries)
            seed_count = len(query.rows)
            volume = max(
                _INITIAL_VOLUME * seed_count / subgraph.fold_count, subgraph.degrees.sum() / MAX_VOLUME_FRACTION
            )
            while ranking is None or volume <= _MAX_VOLUME_PER_ENTRY * max_entries:
                subgraph.push(seed_count / volume)
                previous_size = ranking.default_size if ranking else 0
                ranking, cohesive_ranking = self._rank_nodes(subgraph, seed_count / volume)
                if self._is_resolved(subgraph, volume, ranking, cohesive_ranking, previous_size):
                    return self._build_answer(query, subgraph, ranking)
                volume *= _VOLUME_GROWTH_FACTOR
        if self.can_defer:
            return None
        if subgraph is None or ranking is None:
            raise ResourceError(
                f"The surroundings of the seeds exceed the push solver's limit of {max_entries:,} entries. "
                "Increase --memory-limit, or pass --solver exact."
            )
        answer = self._build_answer(query, subgraph, ranking)
        answer.record.summary["truncated"] = True
        return answer

    def _rank_nodes(self, subgraph: ExploredSubgraph, threshold: float) -> tuple[Ranking, Ranking]:
        """Return the ranking of the loaded nodes by the chosen variant of the score, and by the cohesive variant."""
        seed_count = len(subgraph.seed_folds)
        default_selector = replace(self.selector, size=None, rule=None)
        rankings = []
        for scores in score_loaded_nodes(subgraph, threshold, self.options, self.walk):
            positions = np.append(np.arange(seed_count), seed_count + np.argsort(-scores.values[seed_count:]))
            profile = self._build_profile(subgraph, positions)
            # Far down a scattered ranking the cut falls only because few other nodes are loaded.
            max_size = None
            if scores.holdout.variant == "scattered":
                max_size = _SCATTERED_SIZE_FACTOR * (seed_count + scores.holdout.estimate_scale(seed_count))
            candidates = replace(profile, cut=profile.cut[:max_size], volume=profile.volume[:max_size])
            _, size = default_selector.choose_size(candidates, seed_count, scores.holdout)
            rankings.append(Ranking(scores, positions, profile, size))
        preferred, cohesive = rankings[0], rankings[-1]
        size, cohesive_size = preferred.default_size, cohesive.default_size
        # A community is scattered only over clusters. In one with hubs, that variant finds just the high-degree part.
        if preferred is not cohesive and (
            not has_clusters(cohesive.profile, self.walk.mean_weight)
            or self.selector.should_reject_scattered_variant(preferred.profile, size, preferred.scores.holdout)
            or (
                cohesive_size >= size
                and cohesive.profile.volume[cohesive_size - 1] >= preferred.profile.volume[size - 1]
                and has_sharp_boundary(cohesive.profile, cohesive_size)
            )
        ):
            return cohesive, cohesive
        return preferred, cohesive

    def _build_profile(self, subgraph: ExploredSubgraph, positions: Array) -> InMemoryProfile:
        """Return the sweep profile of the loaded nodes at `positions`, in the graph's units of weight."""
        mean_weight = self.walk.mean_weight
        cut = mean_weight * subgraph.compute_prefix_cuts(positions)
        return InMemoryProfile(cut, mean_weight * subgraph.degrees[positions].cumsum(), self.walk.volume)

    def _choose_size(self, ranking: Ranking, seed_count: int) -> tuple[str, int]:
        """Return the rule and the size for the caller's options."""
        if self.selector.size is None and self.selector.rule is None:
            return "modularity", ranking.default_size
        return self.selector.choose_size(ranking.profile, seed_count, ranking.scores.holdout)

    def _is_resolved(
        self,
        subgraph: ExploredSubgraph,
        volume: float,
        ranking: Ranking,
        cohesive_ranking: Ranking,
        previous_size: int,
    ) -> bool:
        """Return whether exploring more than the target `volume` is unlikely to change the community."""
        loaded_count = subgraph.loaded_count
        if loaded_count == subgraph.node_count:  # the seeds' components are entirely loaded
            return bool(subgraph.degrees.sum() <= MAX_VOLUME_FRACTION * volume)
        if loaded_count < (self.top or 0) * len(self.ids):
            return False
        # The ranking should reach the members that the held-out seeds represent, even if the community does not.
        if loaded_count < min(_RANKED_NODES_PER_RANK * (ranking.scores.holdout.median_rank or 0), _MAX_REQUIRED_NODES):
            return False
        if self.selector.size and loaded_count >= _LOADED_NODES_PER_GIVEN_SIZE * self.selector.size:
            return True
        seed_degrees = subgraph.degrees[: len(subgraph.seed_folds)]
        _, size = self._choose_size(ranking, len(seed_degrees))
        return 2 * size <= loaded_count and is_community_resolved(
            self.selector, ranking, cohesive_ranking, seed_degrees, volume, self.walk.mean_weight, previous_size
        )

    def _build_answer(self, query: Query, subgraph: ExploredSubgraph, ranking: Ranking) -> PushAnswer:
        """Read the ids of the top nodes of `ranking`, break ties by id, and build the record and the tables."""
        seed_count = len(query.rows)
        rule, size = self._choose_size(ranking, seed_count)
        sort_keys = -ranking.scores.values[ranking.positions]
        sort_keys[:seed_count] = -np.inf
        rows = subgraph.rows[ranking.positions].astype(np.int64)
        side_offsets = np.cumsum([0, *(len(side_ids.table) for side_ids in self.ids)])
        sides = side_offsets.searchsorted(rows, "right") - 1
        kept_count = max(2 * size, self.top or _MIN_KEPT_NODES)
        if self.top and len(self.ids) > 1:  # `top` applies to each side
            kept_count = len(rows)
        kept_count = sort_keys.searchsorted(sort_keys[:kept_count][-1], "right")
        side_indices = [np.flatnonzero(sides[:kept_count] == side) for side in range(len(self.ids))]
        id_tables = [
            side_ids.read_ids(rows[indices] - offset)
            for side_ids, indices, offset in zip(self.ids, side_indices, side_offsets, strict=False)
        ]
        id_ranks = np.empty(kept_count, np.int64)
        for indices, table in zip(side_indices, id_tables, strict=True):
            id_ranks[indices[to_numpy(pc.sort_indices(table["node"]))]] = np.arange(len(indices))
        order = np.lexsort((id_ranks, sides[:kept_count], sort_keys[:kept_count]))
        ranks = np.empty(kept_count, np.int64)
        ranks[order] = np.arange(1, kept_count + 1)
        profile = self._build_profile(subgraph, ranking.positions[order])
        record = record_query(query, "push", profile, rule, size, ranking.scores.holdout, ranking.scores.error_bound)
        tables = []
        for indices, table in zip(side_indices, id_tables, strict=True):
            selection = np.argsort(ranks[indices])[: self.top]
            indices = indices[selection]
            values = {"score": ranking.scores.values[ranking.positions[indices]], "rank": ranks[indices]}
            columns = add_membership_columns(values, record.rank_limits) | {"row": rows[indices]}
            tables.append(add_query_column(append_columns(table.take(to_arrow(selection)), columns), query.name))
        return PushAnswer(record, tables)
