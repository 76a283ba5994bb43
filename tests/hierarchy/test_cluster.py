"""`hvsp` builds the same tree on a cluster as in one process, also after a worker failure."""

import contextlib
import logging
import os
import signal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import distfactor
from distfactor.hierarchy.recursion import distributed_builder, session_split
from tests.hierarchy.models import generate_tree_model
from tests.support import index_by_id


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("stop", ["bethe-hessian", "ecv"])
@pytest.mark.exhaustive_cases("ecv-False")
def test_hvsp_result_is_independent_of_tiling_and_workers(stop, weighted, request, rng):
    upper_triangle = scipy.sparse.triu(generate_tree_model(560, [1, 0.15, 0.03], 30)[0]).tocsr()
    if weighted:
        upper_triangle.data = rng.uniform(1, 2, upper_triangle.nnz)
    matrix = (upper_triangle + upper_triangle.T)[20:-10, 20:-10]
    expected = index_by_id(distfactor.hvsp(matrix, stop=stop).nodes)
    request.getfixturevalue("client")
    actual = index_by_id(distfactor.hvsp(matrix, stop=stop).nodes)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)


def inject_worker_kill(monkeypatch, marker_path):
    """Make one of the two concurrent splits below the root kill its worker, and create `marker_path`.

    A block function sends the signal, so exactly one worker is killed, during an evaluation of the split's session.
    """
    decide_split = session_split.decide_split
    client_pid = os.getpid()

    def kill_worker_once(_):
        """Kill this worker process unless `marker_path` exists."""
        assert os.getpid() != client_pid
        with contextlib.suppress(FileExistsError):
            marker_path.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    def kill_worker_and_decide_split(subgraph, options):
        """Trigger `kill_worker_once` in the session of `subgraph`, then return its split decision."""
        if subgraph.session.placement.worker_count == 1:
            subgraph.degrees.reduce(kill_worker_once)
        return decide_split(subgraph, options)

    monkeypatch.setattr(session_split, "decide_split", kill_worker_and_decide_split)


def test_hvsp_result_is_identical_after_worker_kill(tmp_path, caplog, monkeypatch):
    # Bit-identical results need the worker to restart before the timeout, which a loaded machine can exceed.
    monkeypatch.setattr(distributed_builder, "_WORKER_RESTART_TIMEOUT_SECONDS", 120.0)
    distfactor.generate(tmp_path / "edges", nodes=12_000, edges=100_000, blocks=4, model="tree", ratio=0.25)
    marker_path = tmp_path / "killed"
    with (
        distfactor.local_cluster(2, "2GB"),
        distfactor.configure(bucket_rows=1000),
        caplog.at_level(logging.WARNING, "distfactor"),
    ):
        graph = distfactor.read_graph(tmp_path / "edges")
        expected = distfactor.hvsp(graph, stop="bethe-hessian")
        inject_worker_kill(monkeypatch, marker_path)
        actual = distfactor.hvsp(graph, stop="bethe-hessian")
        assert marker_path.exists()
        assert "A worker was lost" in caplog.text
        assert actual.documents == expected.documents
        assert len(actual.tree.leaves) == 4
        np.testing.assert_array_equal(actual.nodes.compute().to_numpy(), expected.nodes.compute().to_numpy())
