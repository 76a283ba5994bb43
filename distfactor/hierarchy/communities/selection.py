"""The partition of each granularity. `auto` compares several candidates by their description lengths."""

import functools
import math
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from ...graph.graph import Graph
from ..multilevel.connectivity import split_disconnected
from ..multilevel.contraction import contract_graph
from ..multilevel.level_graph import InputGraph
from ..multilevel.move_kernels import Objective
from ..multilevel.moves import RoundLimit, move_nodes
from ..multilevel.optimization import REFINEMENT_LIMIT, optimize_partition
from ..multilevel.workspace import Partition, Workspace
from ..options import HVSPOptions
from ..recursion.assignments import read_full_column
from .description_length import Candidate, evaluate_candidate
from .spectral import SpectralLeaves, find_spectral_leaves

OBJECTIVES = {"coarse": Objective(), "fine": Objective(uses_map_equation=True)}

_MAX_EXHAUSTIVE_ENTRIES = 1_000_000
# On a larger graph, the recursion is abandoned at these limits: it has too many communities to be worth its passes.
_PROBE_DEPTH = 9
_MIN_PROBE_PASSES = 16
_PROBE_PASSES_PER_LOG_SIZE = 1.5  # the passes of a split grow with ln n, as a random start's overlap falls with √n
_SPLIT_TOL = 3e-3  # the refinement corrects the errors that this residual leaves
_MIN_LARGE_VOLUME = 0.01  # above this typical volume, the map equation's communities may be too coarse
_MAX_WEAK_INTERNAL_FRACTION = 0.85  # below this, large communities may have parts that only the recursion detects
_LEAF_MERGE_RESOLUTION = 1.5  # relative to the fitted resolution: merges the parts of a block, but not sibling blocks
_MIN_EDGES_PER_PAIR = 10  # the mean edge count for each pair of leaves that the likelihood-ratio test needs
_MIN_BLOCK_SAVING_RATIO = 1.03  # the advantage under the block model for which the leaves replace a planted partition
_MIN_RESOLUTION = 0.01
_MAX_FRAGMENT_VOLUME = 0.05  # the volume of a fragment that is absorbed, relative to that of a typical community


@dataclass(frozen=True)
class PartitionSearch:
    """Finds partitions of `graph`, whose adjacency lists are `input_graph`. Every community is connected."""

    workspace: Workspace
    graph: Graph
    input_graph: InputGraph
    options: HVSPOptions

    @property
    def _is_exhaustive(self) -> bool:
        """Whether the graph is small enough to spend passes on every candidate, and on a second optimisation."""
        return self.input_graph.entry_count <= _MAX_EXHAUSTIVE_ENTRIES

    @functools.cached_property
    def _components(self) -> Candidate | None:
        """The baseline of the savings that `auto` compares: the connected components, if there are several."""
        return (
            self._evaluate_components()
            if self.options.granularity == "auto" and self.graph.components.count > 1
            else None
        )

    def optimize_objective(self, granularity: str) -> Candidate:
        """Return the partition of `granularity`, "coarse" or "fine"."""
        objective = OBJECTIVES[granularity]
        optimize = functools.partial(optimize_partition, self.workspace, self.input_graph, objective)
        partition = optimize(uses_subclusters=False)
        if self._is_exhaustive:
            partition = optimize(partition)
        return self.connect_communities(partition, objective)

    def select_best_partition(self) -> tuple[Candidate, str]:
        """Return the candidate that the data support best, and its origin: "recursion" or "multilevel"."""
        log_size = math.log1p(self.input_graph.node_count)
        max_passes = max(_MIN_PROBE_PASSES, math.ceil(_PROBE_PASSES_PER_LOG_SIZE * log_size))
        leaves = self._find_leaves({} if self._is_exhaustive else {"max_passes": max_passes, "depth": _PROBE_DEPTH})
        if leaves and not self._is_exhaustive:  # the stopping rule has tested each leaf, and found no structure in it
            return self._merge_divided_blocks(self.connect_communities(leaves.partition)), "recursion"
        best = self._improve_candidate(self.optimize_objective("fine"))
        if self._is_exhaustive or best.saving <= 0 or best.typical_volume > _MIN_LARGE_VOLUME:
            coarse = self._improve_candidate(self.optimize_objective("coarse"))
            best = max(best, coarse, key=attrgetter("saving"))
            if not self._is_exhaustive and (best.saving <= 0 or best.internal_fraction < _MAX_WEAK_INTERNAL_FRACTION):
                leaves = self._find_leaves({})
        if leaves and leaves.split_count:
            connected_leaves = self.connect_communities(leaves.partition)
            spectral = self._merge_divided_blocks(connected_leaves)
            # The description length errs towards few communities, so a finer partition that it prefers is real.
            is_finer = best.typical_volume < spectral.typical_volume and best.saving > max(spectral.block_saving, 0)
            if not is_finer and self._does_tree_model_fit(leaves, connected_leaves):
                return spectral, "recursion"
            best = max(best, spectral, self._improve_candidate(connected_leaves), key=attrgetter("saving"))
            if spectral.block_saving > _MIN_BLOCK_SAVING_RATIO * max(best.saving, best.block_saving, 0):
                return spectral, "recursion"
        return (
            (best, "multilevel") if best.saving > 0 else (self._components or self._evaluate_components(), "recursion")
        )

    def connect_communities(self, partition: Partition, objective: Objective | None = None) -> Candidate:
        """Split the communities of `partition` into connected parts, and let each small part join a neighbour.

        A part joins only if that improves `objective`, which is by default the fitted planted partition.
        """
        candidate = self._evaluate(split_disconnected(self.workspace, self.input_graph, partition))
        if candidate.partition.community_count == partition.community_count:
            return candidate
        max_volume = _MAX_FRAGMENT_VOLUME * candidate.typical_volume * self.input_graph.total_volume
        objective = (objective or candidate.objective)._replace(joins_only=True, max_volume=max_volume)
        groups = move_nodes(self.workspace, candidate.community_graph, objective, RoundLimit(2, 0.0))
        return self._group_communities(candidate, groups)

    def _evaluate_components(self) -> Candidate:
        """Return the partition into connected components with its fit."""
        partition = self.workspace.compute_partition("read-labels", read_full_column, self.graph.components.rows)
        return evaluate_candidate(self.workspace, self.input_graph, partition)

    def _evaluate(self, partition: Partition) -> Candidate:
        """Return `partition` of the input graph with its fit."""
        return evaluate_candidate(self.workspace, self.input_graph, partition, baseline=self._components)

    def _find_leaves(self, limits: dict[str, Any]) -> SpectralLeaves | None:
        """Return the leaves of the recursion with the options in `limits`, or None if it exceeds them."""
        options = replace(self.options, tol=max(self.options.tol, _SPLIT_TOL), **limits)
        return find_spectral_leaves(self.workspace, self.graph, self.input_graph, options)

    def _does_tree_model_fit(self, leaves: SpectralLeaves, candidate: Candidate) -> bool:
        """Return whether a likelihood-ratio test against the block model of `candidate` accepts the tree of `leaves`.

        The stopping rule is then reliable, and it detects weaker splits than the description length does.
        """
        pair_count = (leaves.split_count + 1) * (leaves.split_count + 2) / 2
        extra_rate_count = pair_count - (2 * leaves.split_count + 1)
        is_test_valid = self.input_graph.effective_edge_count >= _MIN_EDGES_PER_PAIR * pair_count
        # By chance, each extra rate adds 0.5. The bound is higher because the leaves were fitted to the same edges.
        return (
            is_test_valid and candidate.block_log_likelihood - leaves.tree_log_likelihood < 1.5 * extra_rate_count + 30
        )

    def _merge_divided_blocks(self, candidate: Candidate) -> Candidate:
        """Merge the leaves in `candidate` that are parts of one block, which happens if cliques dominate a split."""
        merged = self._merge(candidate, _LEAF_MERGE_RESOLUTION * candidate.objective.resolution)
        return self.connect_communities(merged.partition) if merged.block_saving > candidate.block_saving else candidate

    def _improve_candidate(self, candidate: Candidate) -> Candidate:
        """Merge the communities of `candidate` at resolutions that halve, and refine the level with the best score."""
        best = candidate
        resolution = candidate.objective.resolution
        while resolution > _MIN_RESOLUTION and candidate.community_graph.entry_count:
            candidate = self._merge(candidate, resolution)
            resolution /= 2
            if candidate.score > best.score or best.saving <= 0:
                best = candidate
            elif candidate.score < best.score or not candidate.community_graph.is_serial:
                break  # if nothing merged, a lower resolution is worth a pass only over a small graph
        return self.connect_communities(
            move_nodes(self.workspace, self.input_graph, best.objective, REFINEMENT_LIMIT, best.partition)
        )

    def _merge(self, candidate: Candidate, resolution: float) -> Candidate:
        """Merge the communities of `candidate` by modularity with `resolution`."""
        objective = Objective(resolution=resolution)
        return self._group_communities(
            candidate, optimize_partition(self.workspace, candidate.community_graph, objective)
        )

    def _group_communities(self, candidate: Candidate, groups: Partition) -> Candidate:
        """Return the candidate whose communities are the `groups` of the communities of `candidate`."""
        if groups.community_count == groups.node_count:
            return candidate
        partition = self.workspace.project_partition(candidate.partition, groups)
        community_graph = contract_graph(self.workspace, candidate.community_graph, groups)
        return evaluate_candidate(self.workspace, self.input_graph, partition, community_graph, self._components)
