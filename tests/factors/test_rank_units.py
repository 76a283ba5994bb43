"""The chosen rank and the tree of `hvsp` do not depend on the unit of the weights."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distfactor
from distfactor.errors import InputError
from tests.support import generate_planted_edges, index_by_id

WEIGHT_DISTRIBUTIONS = {
    "constant": lambda rng, count: np.ones(count),
    "ratings": lambda rng, count: rng.integers(1, 6, count),
    "cents": lambda rng, count: rng.integers(100, 5000, count),
    "lognormal": lambda rng, count: rng.lognormal(0, 2, count),
    "pareto": lambda rng, count: 1 + rng.pareto(1.5, count),
    "one-outlier": lambda rng, count: np.where(np.arange(count) == 5, 1e12, 1),
}


def generate_simple_edges(*arguments):
    """Return planted undirected edges without duplicates or self-loops."""
    endpoints = np.sort(generate_planted_edges(*arguments).to_numpy(), axis=1)
    return pd.DataFrame(endpoints, columns=["src", "dst"]).drop_duplicates().query("src != dst")


@pytest.mark.parametrize("kind", ["undirected", "bipartite"])
@pytest.mark.parametrize("distribution", WEIGHT_DISTRIBUTIONS)
def test_choose_rank_finds_planted_rank_in_every_unit(rng, distribution, kind):
    edges = generate_simple_edges(800, 4, 16_000) if kind == "undirected" else generate_planted_edges(800, 4, 24_000)
    edges = edges.drop_duplicates()
    weights = WEIGHT_DISTRIBUTIONS[distribution](rng, len(edges))
    graphs = [distfactor.read_graph(edges.assign(weight=weights * unit), kind=kind) for unit in (2, 1e-70, 1e40)]
    choices = [distfactor.choose_rank(graph, max_rank=8, repeats=2) for graph in graphs]
    assert [choice.rank for choice in choices] == [4, 4, 4]
    for choice in choices[1:]:
        assert_allclose(choice.z, choices[0].z, atol=1e-3)


def test_vsp_chooses_planted_rank_for_ratings_with_explicit_tau(rng):
    edges = generate_simple_edges(200, 2, 3000)
    edges["weight"] = 100 * rng.integers(1, 6, len(edges))
    assert distfactor.vsp(edges, "auto", tau_row=6000, tau_col=6000).rank == 2


def test_choose_rank_is_one_for_random_graph_with_integer_weights(rng):
    edges = generate_simple_edges(800, 1, 12_000)
    assert distfactor.choose_rank(edges.assign(weight=rng.integers(1, 6, len(edges))), max_rank=6, repeats=3).rank == 1


def test_choose_rank_counts_requires_integer_weights():
    with pytest.raises(InputError, match="positive integer weights"):
        distfactor.choose_rank(generate_simple_edges().assign(weight=0.5), counts=True)


@pytest.mark.parametrize("kind", ["undirected", "directed"])
@pytest.mark.parametrize("stop", ["bethe-hessian", "ecv"])
@pytest.mark.parametrize("distribution", ["constant", "ratings"])
def test_hvsp_finds_same_communities_in_every_unit(rng, distribution, stop, kind):
    edges = (
        generate_simple_edges(600, 4, 9000)
        if kind == "undirected"
        else generate_planted_edges(600, 4, 9000).drop_duplicates()
    )
    weights = WEIGHT_DISTRIBUTIONS[distribution](rng, len(edges))
    graphs = [distfactor.read_graph(edges.assign(weight=weights * unit), kind=kind) for unit in (1, 2, 1e-30)]
    expected, *actual = (index_by_id(distfactor.hvsp(graph, stop=stop).nodes)["community"].tolist() for graph in graphs)
    assert actual == [expected] * 2
