"""The test of whether an explored subgraph contains the whole community, so that the push solver can stop."""

from typing import NamedTuple

import numpy as np

from ...._typing import Array
from ..size_rules import MIN_HELD_OUT_COUNT, SizeSelector
from ..sweep_cut import InMemoryProfile, PrefixCuts
from .scoring import LoadedScores

MAX_VOLUME_FRACTION = 0.5  # of the target volume, for a community that lies inside the subgraph

_MAX_CONDUCTANCE = 0.6  # a community below this conductance has a boundary
_MAX_CLUSTER_CONDUCTANCE = 0.5  # so has any community, if a prefix of the cohesive ranking is below this
# In a sparse graph any tree has a moderate conductance. A set counts only with this mean internal degree, or below
# this conductance.
_MIN_INTERNAL_DEGREE = 3
_MAX_TREE_CONDUCTANCE = 0.25
_MIN_TREE_SIZE = 50  # a smaller set among clusters need not be dense
# Any other community needs a stable size, and a modularity that falls at a multiple of that size.
_MAX_STABLE_SIZE_CHANGE = 0.1
_MIN_STABLE_MODULARITY = 0.2
_MODULARITY_DROP_RATIO = 0.7
_MODULARITY_DROP_SIZE_FACTOR = 4


class Ranking(NamedTuple):
    """An order of the loaded nodes by `scores`, seeds first, and the size that the default rule chooses."""

    scores: LoadedScores
    positions: Array
    profile: InMemoryProfile
    default_size: int


def has_clusters(cohesive_profile: InMemoryProfile, mean_weight: float) -> bool:
    """Return whether a prefix in the first half of `cohesive_profile` is dense, and has a low conductance."""
    prefixes = cohesive_profile.read_prefixes(np.arange(1, cohesive_profile.reachable_count // 2 + 1))
    return bool((_is_dense(prefixes, mean_weight) & (prefixes.cut < _MAX_CLUSTER_CONDUCTANCE * prefixes.volume)).any())


def is_community_resolved(
    selector: SizeSelector,
    ranking: Ranking,
    cohesive_ranking: Ranking,
    seed_degrees: Array,
    target_volume: float,
    mean_weight: float,
    previous_size: int,
) -> bool:
    """Return whether the default community of `ranking` lies well inside the subgraph, and has a boundary.

    `ranking` must be `cohesive_ranking` unless that has clusters. `target_volume` is in multiples of `mean_weight`.
    `previous_size` is the size at the previous target volume.
    """
    profile, cohesive_profile = ranking.profile, cohesive_ranking.profile
    size = ranking.default_size
    max_size = profile.reachable_count // 2
    # Seeds that do not reach each other indicate a larger community, and so does modularity that is still rising.
    connected_count = np.count_nonzero(seed_degrees)
    if (
        size > max_size
        or profile.volume[size - 1] > MAX_VOLUME_FRACTION * target_volume * mean_weight
        or (connected_count >= MIN_HELD_OUT_COUNT and 2 * len(ranking.scores.holdout.ranks) <= connected_count)
        or selector.choose_broad_size(cohesive_profile, len(seed_degrees)) > max_size
    ):
        return False
    if ranking is not cohesive_ranking:
        return True
    is_dense = _is_dense(profile.read_prefixes(np.array([size])), mean_weight).item()
    if (is_dense or size < _MIN_TREE_SIZE) and has_clusters(profile, mean_weight):
        return True
    if not is_dense:
        return False
    if profile.cut[size - 1] < _MAX_CONDUCTANCE * profile.volume[size - 1]:
        return True
    modularity = selector.read_modularity(profile, size)
    larger_size = min(_MODULARITY_DROP_SIZE_FACTOR * size, profile.reachable_count)
    return (
        abs(size - previous_size) <= _MAX_STABLE_SIZE_CHANGE * size
        and modularity >= _MIN_STABLE_MODULARITY
        and selector.read_modularity(profile, larger_size) <= _MODULARITY_DROP_RATIO * modularity
    )


def _is_dense(prefixes: PrefixCuts, mean_weight: float) -> Array:
    """Return whether each of `prefixes` is distinguishable from a tree in a sparse graph."""
    has_internal_edges = prefixes.volume - prefixes.cut >= _MIN_INTERNAL_DEGREE * mean_weight * prefixes.size
    return has_internal_edges | (prefixes.cut < _MAX_TREE_CONDUCTANCE * prefixes.volume)
