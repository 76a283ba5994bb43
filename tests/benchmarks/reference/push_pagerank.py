"""Personalised PageRank by the push method (Andersen, Chung and Lang, 2006) on a CSR matrix, in Numba."""

import numba
import numpy as np


class PushPageRank:
    """Local communities of the unweighted `matrix`. The work arrays are allocated once, and cleared by each query."""

    def __init__(self, matrix, discount=0.85, tol=1e-5):
        self._arguments = (matrix.indptr, matrix.indices, discount, tol)
        self._work_arrays = (*np.zeros((2, matrix.shape[0])), np.zeros(matrix.shape[0], bool))

    def find_members(self, seed_rows):
        """Return the rows up to the first valley of conductance, in order of PageRank divided by degree."""
        return _find_members(np.asarray(seed_rows, np.int64), *self._arguments, *self._work_arrays)


@numba.njit(cache=True)
def _find_members(seeds, offsets, neighbors, discount, tol, values, residuals, is_member):
    """Push from `seeds` until each residual is below `tol` × degree, and sweep. The last three arrays end as zeros."""
    queue = list(seeds)
    residuals[seeds] = 1 / len(seeds)
    position = 0
    while position < len(queue):
        node = queue[position]
        position += 1
        values[node] += (1 - discount) * residuals[node]
        share = discount * residuals[node] / (offsets[node + 1] - offsets[node])
        residuals[node] = 0
        for neighbor in neighbors[offsets[node] : offsets[node + 1]]:
            threshold = tol * (offsets[neighbor + 1] - offsets[neighbor])
            if residuals[neighbor] < threshold <= residuals[neighbor] + share:
                queue.append(np.int64(neighbor))
            residuals[neighbor] += share
    values[seeds] = np.inf
    nodes = np.unique(np.array(queue))
    order = nodes[np.argsort(-values[nodes] / (offsets[nodes + 1] - offsets[nodes]))]
    cut = volume = 0
    min_conductance, size = np.inf, len(seeds)
    for index, node in enumerate(order):
        is_member[node] = True
        for neighbor in neighbors[offsets[node] : offsets[node + 1]]:
            volume += 1
            cut += -1 if is_member[neighbor] else 1
        if cut / volume > 1.1 * min_conductance:
            break
        if index >= len(seeds) and cut / volume < min_conductance:
            min_conductance, size = cut / volume, index + 1
    for node in nodes:
        values[node] = 0
        is_member[node] = False
        for neighbor in neighbors[offsets[node] : offsets[node + 1]]:
            residuals[neighbor] = 0
        residuals[node] = 0
    return order[:size]
