"""Rules that choose the size of a community from its sweep profile. Sizes include the seeds, which rank first."""

import functools
import math
import statistics
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..._typing import Array
from .sweep_cut import PrefixCuts, SweepProfile

Rule = Literal["window", "modularity", "first-valley", "sweep"]

MIN_HELD_OUT_COUNT = 3  # the number of ranked held-out seeds from which their median estimates the community's scale

_WINDOW_FACTOR = 3  # the window ends at this multiple of the held-out seeds' rank
_EXTENSION_CUT_RATIO = 0.75  # a size beyond the window must lower the normalized cut by this factor
_VALLEY_RISE_FACTOR = 1.1  # a valley ends where the conductance exceeds its minimum by this factor
# The exponent of the volume in the modularity rule, without and with a minimum size from held-out seeds.
_VOLUME_EXPONENT = 0.1
_HELD_OUT_VOLUME_EXPONENT = 0.4
# Seeds far apart suggest a large community but do not prove one, so ρ counts as at most √(this × seeds × ρ).
_MAX_SCALE_FACTOR = 16
# A size yields to a larger one that multiplies a modularity below `_LOW_MODULARITY` by the first of these factors.
# Under the modularity rule, a larger size with a sharp boundary needs only the second.
_MODULARITY_GAIN_FACTOR = 2
_SHARP_MODULARITY_GAIN_FACTOR = 1.2
_LOW_MODULARITY = 0.4
_SHARP_CUT_RATIO = 1.4  # a boundary is sharp if twice its size multiplies the normalized cut by this factor
_MIN_SCATTERED_MODULARITY = 0.1  # below this, the scattered variant has found high-degree nodes and no community


class Holdout(NamedTuple):
    """The ranks of one query's held-out seeds, and the variant of affinity that they selected."""

    ranks: Array
    variant: Literal["cohesive", "scattered"] | None = None

    @property
    def median_rank(self) -> int | None:
        return int(statistics.median(self.ranks.tolist())) if len(self.ranks) else None

    def estimate_scale(self, seed_count: int) -> int:
        """Return the median rank, reduced for the scattered variant, in which it overestimates the community's size."""
        rank = self.median_rank or 0
        return min(rank, math.isqrt(4 * seed_count * rank)) if self.variant == "scattered" else rank


@dataclass(frozen=True)
class SizeSelector:
    """The choice of a community's size: `size` if it is given, and otherwise by `rule` or by a default rule."""

    size: int | None
    rule: Rule | None
    graph_volume: float
    multi_seed_rule: Rule = "window"  # the default rule if `MIN_HELD_OUT_COUNT` held-out seeds have a rank
    max_volume_fraction: float = math.inf  # of the reachable volume, for the window rule

    def choose_size(self, profile: SweepProfile, seed_count: int, holdout: Holdout) -> tuple[str, int]:
        """Return the name of the rule that applies, and the community size that it chooses."""
        if self.size is not None:
            return "size", min(int(self.size), profile.reachable_count)
        has_scale = len(holdout.ranks) >= MIN_HELD_OUT_COUNT
        rule = self.rule or (self.multi_seed_rule if has_scale else "modularity")
        if rule == "sweep":
            return rule, choose_sweep_size(profile, seed_count)
        if rule == "first-valley" or (rule == "window" and not len(holdout.ranks)):
            return "first-valley", choose_first_valley_size(profile, seed_count)
        if rule == "modularity" and not has_scale:
            return rule, self.choose_broad_size(profile, seed_count)
        scale = holdout.estimate_scale(seed_count)
        if rule == "window":
            size = choose_window_size(profile, seed_count, scale, self.max_volume_fraction)
        else:
            scale = min(scale, math.isqrt(_MAX_SCALE_FACTOR * seed_count * scale))
            size = self._maximize_modularity(profile, seed_count + scale, _HELD_OUT_VOLUME_EXPONENT)
        if self.rule == "window" or holdout.variant == "scattered":
            return rule, size
        # Hubs, adjacent seeds and seeds in a clique rank each other first, so their ranks underestimate the scale.
        broad_size = self.choose_broad_size(profile, size)
        if broad_size > size:
            modularity, broad_modularity = (self.read_modularity(profile, count) for count in (size, broad_size))
            if (modularity < _LOW_MODULARITY and broad_modularity > _MODULARITY_GAIN_FACTOR * max(modularity, 0)) or (
                rule == "modularity"
                and broad_modularity > _SHARP_MODULARITY_GAIN_FACTOR * modularity
                and has_sharp_boundary(profile, broad_size)
            ):
                return "modularity", broad_size
        return rule, size

    def choose_broad_size(self, profile: SweepProfile, min_size: int) -> int:
        """Return the size from `min_size` on by the modularity rule for few seeds, which penalizes volume least."""
        return self._maximize_modularity(profile, min_size, _VOLUME_EXPONENT)

    def should_reject_scattered_variant(self, profile: SweepProfile, size: int, holdout: Holdout) -> bool:
        """Return whether the variant is scattered, and the `size` that a rule chose gives no community."""
        return (
            holdout.variant == "scattered"
            and self.size is None
            and self.rule in (None, "modularity")
            and self.read_modularity(profile, size) < _MIN_SCATTERED_MODULARITY
        )

    def read_modularity(self, profile: SweepProfile, size: int) -> float:
        """Return the modularity per unit of volume of the first `size` nodes."""
        return -_compute_modularity_loss(self.graph_volume, 0, profile.read_prefixes(np.array([size]))).item()

    def _maximize_modularity(self, profile: SweepProfile, min_size: int, volume_exponent: float) -> int:
        """Return the size from `min_size` on that minimizes `_compute_modularity_loss`."""
        objective = functools.partial(_compute_modularity_loss, self.graph_volume, volume_exponent)
        total_count = profile.reachable_count
        # A small connected component can be a community as a whole.
        total_loss = objective(profile.read_prefixes(np.array([total_count]))).item()
        return min(profile.find_minimum(objective, min_size, total_count), (total_loss, total_count))[1]


def has_sharp_boundary(profile: SweepProfile, size: int) -> bool:
    """Return whether the normalized cut at twice `size` exists, and is much higher than at `size`."""
    if 2 * size > profile.reachable_count:
        return False
    normalized_cut, doubled_size_cut = profile.read_prefixes(np.array([size, 2 * size])).normalized_cut
    return bool(doubled_size_cut > _SHARP_CUT_RATIO * normalized_cut)


def _compute_modularity_loss(graph_volume: float, volume_exponent: float, prefixes: PrefixCuts) -> Array:
    """Return −(1 − cut / volume − volume / `graph_volume`) / volume ** `volume_exponent`, or 0 at a volume of 0.

    The bracket is the fraction of a prefix's edges that stay inside it, minus that fraction in a random graph.
    """
    volume = np.where(prefixes.volume > 0, prefixes.volume, graph_volume)
    return (prefixes.cut / volume + volume / graph_volume - 1) * volume**-volume_exponent


def choose_window_size(
    profile: SweepProfile, seed_count: int, held_out_rank: int, max_volume_fraction: float = np.inf
) -> int:
    """Return the size with the minimum normalized cut among 1 to 3 times `held_out_rank` non-seeds.

    The size is then repeatedly extended, by up to a factor of 2, while that multiplies the normalized cut by less than
    `_EXTENSION_CUT_RATIO`. Prefixes with more than `max_volume_fraction` of the total volume are excluded.
    """

    def compute_constrained_cut(prefixes: PrefixCuts) -> Array:
        """Return the normalized cut of `prefixes`, with infinity above `max_volume_fraction` of the volume."""
        is_allowed = prefixes.volume <= max_volume_fraction * (prefixes.total_volume or 1)
        return np.where(is_allowed, prefixes.normalized_cut, np.inf)

    min_size = max(seed_count, min(seed_count + held_out_rank, profile.reachable_count - 1))
    normalized_cut, size = profile.find_minimum(
        compute_constrained_cut, min_size, seed_count + _WINDOW_FACTOR * held_out_rank
    )
    if normalized_cut == np.inf and max_volume_fraction < 1:  # no size in the window is allowed
        return choose_first_valley_size(profile, seed_count)
    while True:
        extended_cut, extended_size = profile.find_minimum(compute_constrained_cut, size, 2 * size)
        if not extended_cut < _EXTENSION_CUT_RATIO * normalized_cut:
            return size
        normalized_cut = extended_cut
        size = extended_size


def choose_first_valley_size(profile: SweepProfile, seed_count: int) -> int:
    """Return the size with the minimum conductance before the conductance first rises 10 % above its minimum."""
    _, size = profile.fold_segments(_update_valley_minimum, (np.inf, seed_count), seed_count + 1)
    return size


def choose_sweep_size(profile: SweepProfile, seed_count: int) -> int:
    """Return the size with the minimum conductance among the prefixes with at most half the volume."""
    conductance, size = profile.find_minimum(_compute_half_volume_conductance, seed_count + 1, profile.reachable_count)
    return size if conductance < np.inf else seed_count


def _compute_half_volume_conductance(prefixes: PrefixCuts) -> Array:
    """Return the conductance of `prefixes`, with infinity for those that have more than half the volume."""
    return np.where(prefixes.volume <= prefixes.total_volume / 2, prefixes.conductance, np.inf)


def _update_valley_minimum(minimum: tuple[float, int], prefixes: PrefixCuts) -> tuple[tuple[float, int], bool]:
    """Return the `minimum` (conductance, size) including `prefixes`, and whether the first valley extends past them."""
    conductances = _compute_half_volume_conductance(prefixes)
    running_minimum = np.minimum(np.minimum.accumulate(conductances), minimum[0])
    is_past_valley = (conductances > _VALLEY_RISE_FACTOR * running_minimum) | np.isinf(conductances)
    has_ended = is_past_valley.any()
    index = conductances[: is_past_valley.argmax() + 1 if has_ended else None].argmin()
    return min(minimum, (float(conductances[index]), int(prefixes.size[index]))), not has_ended
