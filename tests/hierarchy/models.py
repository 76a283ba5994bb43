"""The block model and accuracy measure of the Hvsp paper, and other graphs whose communities are known."""

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.special

import distfactor
from tests.support import index_by_id

# The paper's β: the ratio between the edge rates at consecutive tree distances, for each block count.
BETAS = {4: 0.286206, 8: 0.415991, 16: 0.499976, 32: 0.607251, 64: 0.670190}


def generate_tree_model(node_count, rates, mean_degree, seed=0):
    """Sample a binary-tree block model with `rates` by tree distance, and return its matrix and each node's block."""
    block_count = 2 ** (len(rates) - 1)
    blocks = np.minimum(np.arange(node_count) // (node_count // block_count), block_count - 1)
    tree_distances = np.frexp(np.arange(block_count)[:, None] ^ np.arange(block_count))[1]
    block_rates = np.asarray(rates)[tree_distances]
    block_sizes = np.bincount(blocks)
    block_probabilities = (block_rates * mean_degree * node_count / (block_sizes @ block_rates @ block_sizes)).astype(
        np.float32
    )
    variates = np.random.default_rng(seed).random((node_count, node_count), np.float32)
    upper_triangle = scipy.sparse.coo_array(np.triu(variates < block_probabilities[blocks][:, blocks], 1))
    return scipy.sparse.csr_array(upper_triangle + upper_triangle.T, dtype=float), blocks


def generate_paper_graph(block_count, mean_degree, seed):
    """Sample the paper's model of 3,200 nodes, and return its matrix and each node's block."""
    return generate_tree_model(3200, BETAS[block_count] ** np.arange(block_count.bit_length()), mean_degree, seed)


def generate_null_graph(node_count, mean_degree, seed=0, heavy_tails=False):
    """Sample a graph without communities, whose expected degrees are equal or, if `heavy_tails`, Pareto distributed."""
    rng = np.random.default_rng(seed)
    node_weights = rng.pareto(1.5, node_count) + 1 if heavy_tails else np.ones(node_count)
    sources, targets = rng.choice(node_count, (2, node_count * mean_degree // 2), p=node_weights / node_weights.sum())
    return build_adjacency(sources[sources != targets], targets[sources != targets], node_count)


def build_adjacency(sources, targets, node_count=None):
    """Return the symmetric 0/1 matrix of the edges from `sources` to `targets`."""
    node_count = node_count or max(np.max(sources), np.max(targets)) + 1
    matrix = scipy.sparse.csr_array((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
    return ((matrix + matrix.T) > 0).astype(float)


def build_clique(node_count):
    """Return the adjacency matrix of the complete graph on `node_count` nodes."""
    return scipy.sparse.csr_array(1 - np.eye(node_count))


def build_disjoint_union(*matrices):
    """Return the block-diagonal adjacency matrix of the graphs in `matrices`."""
    return scipy.sparse.block_diag(matrices, "csr")


def find_communities(matrix, **options):
    """Run `hvsp` on `matrix`, and return the community paths in the order of the node ids."""
    return index_by_id(distfactor.hvsp(matrix, **options).nodes)["community"].to_numpy(str)


def compute_joint_nmi(first_labels, second_labels):
    """Return the paper's normalised mutual information (NMI) of two labellings, J = I(a; b) / H(a, b)."""
    first_codes = np.unique(first_labels, return_inverse=True)[1]
    second_codes = np.unique(second_labels, return_inverse=True)[1]
    joint_entropy = _compute_entropy(first_codes * (second_codes.max() + 1) + second_codes)
    mutual_information = _compute_entropy(first_codes) + _compute_entropy(second_codes) - joint_entropy
    return mutual_information / joint_entropy if joint_entropy else 1.0


def compute_nmi(first_labels, second_labels):
    """Return the arithmetic-mean NMI of two labellings, 2I / (H(a) + H(b)), which equals 2J / (1 + J)."""
    joint_nmi = compute_joint_nmi(first_labels, second_labels)
    return 2 * joint_nmi / (1 + joint_nmi)


def assert_same_partition(actual, expected):
    """Assert that two labellings are equal up to a renaming of the labels."""
    np.testing.assert_allclose(compute_joint_nmi(actual, expected), 1, rtol=1e-6)


def _compute_entropy(codes):
    """Return the entropy, in nats, of the empirical distribution of `codes`."""
    frequencies = np.unique(codes, return_counts=True)[1] / len(codes)
    return -frequencies @ np.log(frequencies)


def compute_partition_scores(matrix, labels):
    """Return the modularity and the map equation's code length of `labels` on the symmetric `matrix`."""
    codes = np.unique(labels, return_inverse=True)[1]
    membership = scipy.sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
    probabilities = scipy.sparse.csr_array(matrix) / matrix.sum()
    visits = probabilities.sum(axis=1)
    community_visits = visits @ membership
    exits = np.maximum(community_visits - (membership.T @ probabilities @ membership).diagonal(), 0)
    # Each codebook's length is the entropy of its words, weighted by how often it is used.
    module_rates = community_visits + exits
    code_length = -scipy.special.rel_entr(exits, exits.sum()).sum()
    code_length -= scipy.special.rel_entr(exits, module_rates).sum()
    code_length -= scipy.special.rel_entr(visits, module_rates[codes]).sum()
    return 1 - exits.sum() - community_visits @ community_visits, code_length / np.log(2)


def generate_planted_table(blocks, mean_degree=16, mixing=0.1, seed=0):
    """Sample an edge table in which node i is in block `blocks[i]`, with a fraction `mixing` of random targets."""
    rng = np.random.default_rng(seed)
    order = np.argsort(blocks, kind="stable")
    sizes = np.bincount(blocks)
    sources = np.arange(len(blocks)).repeat(mean_degree // 2)
    positions = (sizes.cumsum() - sizes)[blocks[sources]] + rng.integers(sizes[blocks[sources]])
    targets = np.where(
        rng.random(len(sources)) < mixing, rng.integers(len(blocks), size=len(sources)), order[positions]
    )
    return pd.DataFrame({"src": sources, "dst": targets})[sources != targets]
