"""The search for an iterative peer's fastest configuration of threads, with a timeout."""

import functools
import math
import time
from typing import NamedTuple

from scipy.sparse.linalg import LinearOperator

from tests.benchmarks.harness import Measurement, measure_call, repeat_fast_call
from tests.benchmarks.reference.threaded_product import CONFIGURATIONS, MIN_THREADED_ENTRIES, use_configuration

# A configuration is stopped if it is behind the fastest one after this fraction of that one's time, and a second.
MIN_TRIAL_FRACTION = 0.25


class PeerTrial(NamedTuple):
    """A peer's measurement in its fastest configuration. If `is_timed_out`, the time is a lower bound."""

    name: str
    configuration: str
    measurement: Measurement
    is_timed_out: bool


class _ProductTimer:
    """Records the time of each product of a run. Raises `TimeoutError` if the run is behind `best_times` or late."""

    def __init__(self, to_operator, timeout_seconds, best_times):
        self._to_operator = to_operator
        self._timeout_seconds = timeout_seconds
        self._best_times = best_times
        self._start_time = time.perf_counter()
        self.product_times = []

    def wrap_matrix(self, matrix):
        """Return an operator for `matrix` whose products are recorded."""
        operator = self._to_operator(matrix)
        matvec, rmatvec = (functools.partial(self._multiply, operand) for operand in (operator, operator.T))
        return LinearOperator(matrix.shape, matvec, rmatvec, matvec, matrix.dtype, rmatvec)

    def _multiply(self, operand, x):
        seconds = time.perf_counter() - self._start_time
        index = len(self.product_times)
        is_behind = index < len(self._best_times) and seconds > max(
            self._best_times[index], MIN_TRIAL_FRACTION * self._best_times[-1], 1
        )
        if is_behind or seconds > self._timeout_seconds:
            raise TimeoutError
        self.product_times.append(seconds)
        return operand @ x


def tune_peer(name, function, entry_count, timeout_seconds=math.inf, configuration=None):
    """Return the trial of `function(to_operator)` in the fastest of `CONFIGURATIONS`, or in `configuration`.

    `entry_count` is that of the peer's matrix. A small one is neither threaded nor subject to `timeout_seconds`,
    because recording its products would slow them down.
    """
    if entry_count < MIN_THREADED_ENTRIES:
        best_name, best_run = "threaded BLAS", measure_call(lambda: function(lambda matrix: matrix))
    else:
        best_name, best_run = _search_configurations(function, timeout_seconds, configuration)
        name = f"{name}, {best_name}"
    if best_run is None:
        return PeerTrial(name, best_name, Measurement(timeout_seconds, 0), True)
    with use_configuration(best_name) as to_operator:
        return PeerTrial(name, best_name, repeat_fast_call(lambda: function(to_operator), best_run), False)


def _search_configurations(function, timeout_seconds, configuration):
    """Return the name and measurement of the fastest configuration. The latter is None if all of them time out."""
    names = [configuration] if configuration else list(CONFIGURATIONS)
    best_name, best_run, best_times = names[0], None, []
    for name in names:
        with use_configuration(name) as to_operator:
            timer = _ProductTimer(to_operator, timeout_seconds, best_times)
            try:
                run = measure_call(functools.partial(function, timer.wrap_matrix))
            except TimeoutError:
                best_times = best_times or timer.product_times
                continue
        if best_run is None or run.seconds < best_run.seconds:
            best_name, best_run, best_times = name, run, timer.product_times
            timeout_seconds = run.seconds
    return best_name, best_run
