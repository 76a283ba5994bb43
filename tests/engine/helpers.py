"""Workloads and assertions that several engine test modules use."""

from dataclasses import dataclass

import distributed
import numpy as np
import pandas as pd

import distfactor
from distfactor.engine import Checkpoints, Tall, column_dots
from tests.support import LOOPBACK_CLUSTER_OPTIONS, index_by_id, wait_until

SOLVER_OPTIONS = ("--rank", "4", "--tol", "1e-9")
SMALL_BUCKETS_ENV = {"DASK_DISTFACTOR__BUCKET_ROWS": "64"}
CHECKPOINT_EVERY_STEP_ENV = {"DASK_DISTFACTOR__CHECKPOINT_SECONDS": "0", **SMALL_BUCKETS_ENV}


@dataclass
class PowerIterationState:
    x: Tall


def run_power_iteration(graph, step_count, step_callback):
    """Return the largest eigenvalue of `graph`, calling `step_callback(step, session)` after each step."""
    with (
        graph.session("power", 64) as session,
        Checkpoints(session, PowerIterationState, graph.facts.fingerprint) as checkpoints,
    ):
        matrix = graph.matrix(session)
        state = PowerIterationState(Tall.random(session, matrix.rows, 4, 0, np.float64))
        for step in range(1, step_count + 1):
            product = matrix @ state.x
            norms = np.sqrt(product.reduce(column_dots, product))
            state = PowerIterationState(product / norms)
            checkpoints.offer(state)
            step_callback(step, session)
    return norms[0]


def assert_nodes_equal(actual_nodes, expected):
    pd.testing.assert_frame_equal(index_by_id(actual_nodes), expected, atol=1e-6)


def assert_saved_nodes_equal(output_directory, expected):
    assert_nodes_equal(distfactor.load(output_directory).nodes, expected)


def start_threaded_cluster(worker_count=1, **options):
    """Start a loopback cluster with `worker_count` workers that are threads of this process."""
    return distributed.LocalCluster(
        n_workers=worker_count, processes=False, protocol="tcp", **LOOPBACK_CLUSTER_OPTIONS, **options
    )


def pause_worker(worker, scheduler):
    """Make the memory monitor of the threaded `worker` pause it, and wait until `scheduler` has been told."""
    worker.memory_manager.memory_pause_fraction = 1e-9
    wait_until(lambda: scheduler.workers[worker.address].status == distributed.Status.paused)
