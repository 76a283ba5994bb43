"""Graphs and results within the file cache's budget stay in memory until another process needs them."""

import gc
import pickle
from pathlib import Path

import distributed
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import distfactor
from distfactor.storage.file_cache import FileCache


@pytest.fixture
def edges(rng):
    """An edge list of 3,000 random weighted edges between 300 string ids."""
    frame = pd.DataFrame(rng.integers(0, 300, (3000, 2)), columns=["src", "dst"]).map("n{}".format)
    return frame.assign(weight=rng.random(len(frame)))


def list_files(location):
    """Return the paths of the files on disk below the local `location`, which excludes cached files."""
    return [path for path in Path(location.path).rglob("*") if path.is_file()]


def test_graph_is_identical_when_cached_on_disk_and_saved(edges, tmp_path):
    cached_graph = distfactor.read_graph(edges, repeats="sum")
    with distfactor.configure(work_dir=str(tmp_path / "work")):
        disk_graph = distfactor.read_graph(edges, repeats="sum")
    assert not list_files(cached_graph.directory)
    assert list_files(disk_graph.directory)
    expected = distfactor.svd(cached_graph, 3).singular_values
    for graph in (disk_graph, cached_graph.save(tmp_path / "store"), cached_graph):
        assert graph.facts == cached_graph.facts
        assert np.array_equal(distfactor.svd(graph, 3).singular_values, expected)


def test_cached_graph_and_result_are_readable_by_later_cluster(edges, two_workers):
    with distfactor.configure(bucket_rows=64):
        graph = distfactor.read_graph(edges, repeats="sum")
        result = distfactor.svd(graph, 3, tol=1e-8)
        expected_nodes = result.nodes.compute()
        lazy_nodes = result.nodes
        assert not list_files(graph.directory)
        with distributed.Client(two_workers):
            pd.testing.assert_frame_equal(lazy_nodes.compute(), expected_nodes)
            assert_allclose(distfactor.svd(graph, 3, tol=1e-8).singular_values, result.singular_values)


def test_cached_graph_is_readable_after_pickling(edges):
    graph = distfactor.read_graph(edges, repeats="sum")
    expected = graph.adjacency.compute().todense()
    assert np.array_equal(pickle.loads(pickle.dumps(graph)).adjacency.compute().todense(), expected)


def test_shared_budget_is_released_when_cache_is_collected():
    gc.collect()
    budget_bytes = 10**12
    first_cache = FileCache.from_shared_budget(budget_bytes)
    assert first_cache.add_file("a", "content", budget_bytes // 2 + 1, print)
    assert not FileCache.from_shared_budget(budget_bytes).add_file("b", "content", budget_bytes // 2, print)
    del first_cache
    assert FileCache.from_shared_budget(budget_bytes).add_file("b", "content", budget_bytes // 2, print)


def test_add_file_discards_previous_content_when_over_budget():
    cache = FileCache(10)
    assert cache.add_file("a", "first", 6, print)
    assert cache.add_file("a", "second", 6, print)
    assert not cache.add_file("a", "third", 11, print)
    assert cache.get_content("a") is None


def test_flush_to_disk_keeps_content_when_write_fails():
    def fail_write():
        raise OSError("The disk is full.")

    cache = FileCache(10)
    cache.add_file("a", "content", 1, fail_write)
    with pytest.raises(OSError, match="full"):
        cache.flush_to_disk()
    assert cache.get_content("a") == "content"
