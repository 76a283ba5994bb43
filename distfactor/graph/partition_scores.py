"""Scores of a partition, from each community's volume (the sum of its degrees) and cut (the weight that leaves it)."""

import numpy as np

from .._typing import Array


def compute_modularity(volumes: Array, cuts: Array, total_volume: float) -> float:
    """Return the modularity of the communities with `volumes` and `cuts`, in a graph of `total_volume`."""
    fractions = volumes / total_volume
    return float(np.sum(fractions - cuts / total_volume - fractions * fractions))


def compute_entropy(values: Array, total: float) -> float:
    """Return −Σ p log₂ p over the positive fractions p = `values` / `total`. It is additive over parts of `values`."""
    fractions = values / total
    fractions = fractions[fractions > 0]
    return float(-np.sum(fractions * np.log2(fractions)))


def compute_module_length(volumes: Array, cuts: Array, total_volume: float) -> float:
    """Return the terms of `compute_code_length` that are additive over communities."""
    return 2 * compute_entropy(cuts, total_volume) - compute_entropy(cuts + volumes, total_volume)


def compute_code_length(volumes: Array, cuts: Array, total_volume: float, degree_entropy: float) -> float:
    """Return the two-level map equation, in bits per step. `degree_entropy` is `compute_entropy` of the degrees."""
    index_term = compute_entropy(np.array([cuts.sum()]), total_volume)
    return degree_entropy + compute_module_length(volumes, cuts, total_volume) - index_term
