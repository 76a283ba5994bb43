"""The decision for one subgraph: stop, separate its components, or bisect it. Both tree builders use it."""

from dataclasses import dataclass

import numpy as np

from ..._typing import Array
from ...engine import Tall
from ..options import MAX_UNSPLIT_SIZE, HVSPOptions
from ..recursion.subgraph import Subgraph
from .bethe_hessian import BetheHessianTest
from .edge_cross_validation import has_cross_validated_structure, has_unequal_weights, has_weight_structure
from .non_backtracking import has_non_backtracking_structure
from .spectral_splits import ISOLATED, UNPLACED, bisect_subgraph

# The component count above which a subgraph may get a `ComponentSeparation`. A bisection separates only two.
_MAX_BISECTED_COMPONENTS = 8


@dataclass(frozen=True)
class LeafDecision:
    """The decision not to split a subgraph."""

    reason: str  # stored as `Vertex.reason`


@dataclass(frozen=True)
class ComponentSeparation:
    """The decision to split a subgraph into its connected components."""

    labels: Tall


@dataclass(frozen=True)
class Bisection:
    """A split of a subgraph into two children. Unplaced nodes are assigned to the side with fewer placed nodes."""

    children: Tall  # 0 for the smaller child, 1 for the larger, and −1 for an isolated node
    scores: Tall  # NaN for an isolated or unplaced node
    sizes: tuple[int, int]  # the children's node counts, including unplaced nodes
    is_tied: bool  # whether the two sizes are equal


type SplitDecision = LeafDecision | ComponentSeparation | Bisection


def decide_split(subgraph: Subgraph, options: HVSPOptions) -> SplitDecision:
    """Decide whether `subgraph` becomes a leaf, is separated into components, or is bisected by `options.split`.

    The caller must have checked that `options.get_stop_reason` returns None.
    """
    active_count = subgraph.active_count
    isolated_count = subgraph.size - active_count
    if active_count <= MAX_UNSPLIT_SIZE or active_count < 2 * options.min_size or isolated_count >= 5 * active_count:
        return LeafDecision("size")
    if not _has_structure(subgraph, options):
        return LeafDecision(options.stop)

    components = subgraph.find_components()
    # A depth limit already bounds the number of bisections.
    exceeds_component_limit = components.component_count > _MAX_BISECTED_COMPONENTS and options.depth is None
    if exceeds_component_limit and 2 * components.largest_size <= active_count:
        return ComponentSeparation(components.labels)
    sides_and_scores = bisect_subgraph(subgraph, components, options)
    *sizes, unplaced_count = sides_and_scores.reduce(_count_sides).tolist()
    if exceeds_component_limit and 2 * unplaced_count > active_count:
        return ComponentSeparation(components.labels)
    if not all(sizes):
        return LeafDecision("one-sided")

    unplaced_side = int(sizes[1] < sizes[0])
    sizes[unplaced_side] += unplaced_count
    smaller_side = int(sizes[1] < sizes[0])
    children = sides_and_scores.map(_assign_children, unplaced_side, smaller_side, width=1, dtype=np.int32)
    scores = sides_and_scores.map(_get_score_column, width=1)
    return Bisection(children, scores, (min(sizes), max(sizes)), is_tied=sizes[0] == sizes[1])


def _has_structure(subgraph: Subgraph, options: HVSPOptions) -> bool:
    """Return whether the stopping rule `options.stop` allows a split of `subgraph`."""
    seed = options.random_state
    if options.stop == "bethe-hessian":
        test = BetheHessianTest(subgraph.pattern, seed)
        if test.has_assortative_structure() if options.is_assortative else test.has_structure():
            return True
        return has_unequal_weights(subgraph) and has_weight_structure(subgraph, seed)
    if options.stop == "non-backtracking":
        return has_non_backtracking_structure(subgraph.pattern, seed)
    return options.stop == "depth" or has_cross_validated_structure(subgraph, seed)


def _count_sides(sides_and_scores: Array) -> Array:
    """Count the nodes on side 0, those on side 1, and the unplaced ones."""
    return np.array([np.count_nonzero(sides_and_scores[:, 0] == side) for side in (0, 1, UNPLACED)])


def _assign_children(sides_and_scores: Array, unplaced_side: int, smaller_side: int) -> Array:
    """Return a block of `Bisection.children`, counting the unplaced nodes as part of `unplaced_side`."""
    sides = sides_and_scores[:, :1]
    is_in_larger_child = sides == 1 - smaller_side
    if unplaced_side != smaller_side:
        is_in_larger_child |= sides == UNPLACED
    return is_in_larger_child.astype(np.int32) - (sides == ISOLATED)


def _get_score_column(sides_and_scores: Array) -> Array:
    """Return the score column of a block of the output of `bisect_subgraph`."""
    return sides_and_scores[:, 1:]
