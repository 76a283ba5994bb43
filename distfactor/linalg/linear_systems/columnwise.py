"""Column-by-column arithmetic for solvers that treat each column of a tall matrix as a separate system."""

from typing import Any

import numpy as np

from ..._typing import Array
from ...engine import Reduction, Tall, compute
from ...kernels import buffers, cg_updates


def defer_column_max_norms(x: Tall) -> Reduction:
    """Return a deferred reduction to the largest magnitude in each column of `x`."""
    return x.defer_reduce(cg_updates.compute_max_norms, merge=np.maximum)


def compute_column_max_norms(x: Tall) -> Array:
    """Return the largest magnitude in each column of `x`, in one round trip."""
    return compute(defer_column_max_norms(x))[0]


def divide_where(numerators: Array, denominators: Array, mask: Array) -> Array:
    """Return `numerators / denominators`, with 0 where `mask` is False or the denominator is 0."""
    return np.divide(numerators, denominators, out=np.zeros(len(numerators)), where=mask & (denominators != 0))


def create_zero_block(block: Array) -> Array:
    """Return a float64 block of zeros with the shape of `block`."""
    return buffers.zeros(block.shape)


def compute_dots(block: Array, *operands: Array) -> Array:
    """Return one row for each of `operands`: the dot products of its columns with the same columns of `block`."""
    return np.array([np.einsum("ij,ij->j", block, operand) for operand in operands])


def add_scaled_blocks(block: Array, coefficients: Any, *operands: Array) -> Array:
    """Return `block` + Σ `coefficients[i]` × `operands[i]`, where a coefficient has one element for each column."""
    total = np.array(block, order="C")
    for coefficient, operand in zip(coefficients, operands, strict=True):
        total += coefficient * operand
    return total
