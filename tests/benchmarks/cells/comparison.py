"""The result of a cell, and the interfaces through which distfactor is run."""

from typing import NamedTuple

import distfactor
from tests.benchmarks.harness import measure_fastest_call

IN_PROCESS = "Python"
TWO_WORKERS = "Python, 2 workers"
COMMAND_LINE = "command"
JOB_FILE = "job file"


class Comparison(NamedTuple):
    """The run times of distfactor and one peer, if there is any, and a description of their results."""

    edge_count: int
    seconds: float
    peer_seconds: float | None = None
    peer: str = ""
    accuracy: str = ""
    is_timed_out: bool = False  # the peer was stopped, so `peer_seconds` is a lower bound
    is_equivalent: bool = True  # the peer is another program, and reaches the same accuracy

    @classmethod
    def from_trial(cls, edge_count, seconds, trial, accuracy, extra_seconds=0):
        """Return the comparison with the `PeerTrial` `trial`, whose time is increased by `extra_seconds`."""
        peer_seconds = trial.measurement.seconds + extra_seconds
        return cls(edge_count, seconds, peer_seconds, trial.name, accuracy, trial.is_timed_out)


def measure_on_interface(function, interface):
    """Measure the fastest call of `function`, in this process or on two workers according to `interface`."""
    if interface != TWO_WORKERS:
        return measure_fastest_call(function)
    with distfactor.local_cluster(2):
        function()  # the new worker processes load their kernels
        return measure_fastest_call(function)


def choose_peer_timeout(seconds):
    """Return the seconds after which an iterative peer is stopped, if distfactor took `seconds`."""
    return max(20, 6 * seconds)
