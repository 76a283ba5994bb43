"""The SplitMix64 hash."""

import numpy as np

from .jit import jit_inline


@jit_inline
def splitmix64(value: np.uint64) -> np.uint64:
    """Hash `value` with the SplitMix64 finalizer, a fixed bijection on 64-bit integers."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))
