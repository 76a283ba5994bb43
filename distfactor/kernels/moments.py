"""The second and fourth moments of a block's rows, as sums over the rows of x_a x_b and x_a x_b x_c x_d.

A fourth moment is the dot product of two columns of pairwise products. It is symmetric in its indices, so only those
with a ≤ b ≤ c ≤ d are summed. At rank 16 they are a fifth of all such dot products.
"""

import functools
from typing import Any

import numpy as np

from .._typing import Array
from .buffers import as_read_only, empty
from .dense import accumulate_dot_products
from .jit import jit_kernel
from .simd import make_register_lanes, zero_vector

_CHUNK_BYTES = 2048  # the bytes per chunk of a column of products, chosen so that all chunks fit in the L2 cache


def sum_moments(block: Array, scale: float) -> Array:
    """Return the second and fourth moment sums of `scale` × `block`, in the packed form that `unpack_moments` reads.

    The results for different blocks can be added.
    """
    a, b = np.triu_indices(block.shape[1])
    pair_count = len(a)
    # One chunk of x_a x_b for each pair, and a final chunk of ones, whose dot products are the second moments.
    products = empty((pair_count + 1, _CHUNK_BYTES // block.itemsize), block.dtype)
    addresses = products.ctypes.data + _CHUNK_BYTES * np.arange(len(products))
    # The left pairs (a, b) are sorted by b. Each is multiplied by the right pairs (c, d) from the first with c = b.
    left_order = np.argsort(b, kind="stable")
    padded_count = -(-pair_count // 4) * 4
    left_addresses = addresses[left_order][np.minimum(np.arange(padded_count), pair_count - 1)]
    right_addresses = np.append(addresses, addresses[-1])
    right_starts = np.searchsorted(a, b[left_order])
    sums = np.zeros((len(left_addresses), len(right_addresses)))
    _accumulate_moments(
        as_read_only(block.T),
        block.dtype.type(scale),
        products,
        left_addresses,
        right_addresses,
        right_starts,
        make_register_lanes(block.dtype),
        sums,
    )
    return sums


def unpack_moments(sums: Array, rank: int) -> tuple[Array, Array]:
    """Convert the packed `sums` of `rank` columns to a vector of second moments and a matrix of fourth moments.

    Both are indexed by the pairs a ≤ b, in the order of `np.triu_indices(rank)`.
    """
    a, b = np.triu_indices(rank)
    return sums[_compute_pair_index(a, b), len(a)], sums.reshape(-1)[_compute_fourth_moment_indices(rank)]


@functools.lru_cache(4)
def _compute_fourth_moment_indices(rank: int) -> Array:
    """Return, for every two pairs of `rank` columns, the flat index of their fourth moment in the packed sums."""
    first_indices, second_indices = np.triu_indices(rank)
    # Sort the four indices of the two pairs into a ≤ b ≤ c ≤ d.
    middle_indices = (np.maximum.outer(first_indices, first_indices), np.minimum.outer(second_indices, second_indices))
    a = np.minimum.outer(first_indices, first_indices)
    b = np.minimum(*middle_indices)
    c = np.maximum(*middle_indices)
    d = np.maximum.outer(second_indices, second_indices)
    row_length = len(first_indices) + 2
    return _compute_pair_index(a, b) * row_length + np.searchsorted(first_indices, np.arange(rank))[c] + d - c


def _compute_pair_index(a: Array, b: Array) -> Array:
    """Return the index of the pair `a` ≤ `b` when the pairs are sorted by b, then by a."""
    return b * (b + 1) // 2 + a


@jit_kernel
def _accumulate_moments(
    columns: Array,
    scale: Any,
    products: Array,
    left_addresses: Array,
    right_addresses: Array,
    right_starts: Array,
    register_lanes: Any,
    sums: Array,
) -> None:
    """Add the second and fourth moment sums of `scale` × `columns` to the packed `sums`, overwriting `products`."""
    zero = zero_vector(products, register_lanes)
    chunk_rows = products.shape[1]
    products[-1] = 1
    for start in range(0, columns.shape[1], chunk_rows):
        row_count = min(chunk_rows, columns.shape[1] - start)
        pair_index = 0
        for a in range(len(columns)):
            for b in range(a, len(columns)):
                x_a = columns[a, start:]
                x_b = columns[b, start:]
                product = products[pair_index]
                for row in range(row_count):
                    product[row] = (scale * x_a[row]) * (scale * x_b[row])
                product[row_count:] = 0
                pair_index += 1
        for i in range(0, len(left_addresses), 4):
            for j in range(right_starts[i], len(right_addresses) - 1, 2):
                prefetch_address = right_addresses[min(j + 2, len(right_addresses) - 1)]
                accumulate_dot_products(
                    left_addresses, i, right_addresses, j, range(_CHUNK_BYTES), prefetch_address, zero, sums
                )
