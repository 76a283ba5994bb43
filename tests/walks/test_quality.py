"""Precision and F1 of local communities on real graphs. The benchmark `walks trials` covers every score and graph."""

import functools

import numpy as np
import pytest

import distfactor
from tests.walks.labelled import FILES, LabelledGraph, measure_quality


@functools.cache
def load_trials(reference_data_directory, name):
    """Return the labelled graph `name`, its distfactor graph, and its fixed trials."""
    labelled_graph = LabelledGraph.from_files(reference_data_directory / "graphs", name)
    return (
        labelled_graph,
        distfactor.read_graph(labelled_graph.matrix),
        labelled_graph.read_trials(reference_data_directory / "graphs"),
    )


@pytest.mark.parametrize(
    ("name", "options", "precision", "f1"),
    [
        ("email", {"score": "hitting-time", "rule": "first-valley"}, 0.661, 0.455),
        ("polblogs", {"score": "hitting-time", "rule": "sweep"}, 0.950, 0.937),
        ("lastfm", {"score": "pagerank", "rule": "sweep"}, 0.757, 0.559),
        ("citeseer", {"score": "pagerank", "rule": "first-valley"}, 0.328, 0.328),
        ("wiki", {"score": "plain-affinity"}, 0.410, 0.337),
    ],
)
def test_scores_reproduce_reference_precision_and_f1(reference_data_directory, name, options, precision, f1):
    assert measure_quality(*load_trials(reference_data_directory, name), **options) == pytest.approx(
        [precision, f1], abs=0.01
    )


def test_default_score_meets_minimum_precision_and_f1(reference_data_directory):
    actual = {name: measure_quality(*load_trials(reference_data_directory, name)) for name in FILES}
    assert (np.mean([*actual.values()], axis=0) >= [0.55, 0.48]).all()
    assert (actual["dblp"] >= [0.26, 0.15]).all()
