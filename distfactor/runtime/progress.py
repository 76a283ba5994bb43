"""Progress messages on the `distfactor` logger, and the timing of stages.

A public function is wrapped in `track_progress`. Its stages start with `record_timing` or `enter_stage`, and advance
with the `Progress` of their loops. Each log record of such a call has an `OverallProgress` as its attribute `overall`.
"""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

from .displays import OverallProgress, ProgressDisplay
from .notebook import attach_status
from .stages import CallProgress, Stage, estimate_open_ended

log = logging.getLogger("distfactor")
notebook_status = attach_status(log)  # None outside a notebook

_REDRAW_INTERVAL_SECONDS = 0.25  # between the records of a call, if each replaces the previous one
_LOG_LINE_INTERVAL_SECONDS = 5.0  # between the records of a call, if each is a new line
_LOOP_INTERVAL_SECONDS = _REDRAW_INTERVAL_SECONDS if notebook_status else 2.0  # for a loop outside a tracked call
_HEARTBEAT_SECONDS = 1.0
_MAX_UNFINISHED_FRACTION = 0.99

_current_stage: ContextVar[str | None] = ContextVar("stage", default=None)
_current_tracker: ContextVar[_ProgressTracker | None] = ContextVar("tracker", default=None)


class _ProgressTracker:
    """Logs the progress of an outermost call, including the calls inside it."""

    def __init__(self, name: str) -> None:
        self.root = self.current_call = CallProgress(name, None)
        self.has_display = any(isinstance(handler, ProgressDisplay) for handler in log.handlers)
        self.loop_status = ""  # the suffix that describes the latest update of a loop in the current stage
        self._start_time = self._last_log_time = time.monotonic()

    def log_if_due(self, interval_seconds: float | None = None) -> None:
        """Log the progress if `interval_seconds`, by default those of the log's handlers, have elapsed."""
        if interval_seconds is None:
            interval_seconds = _REDRAW_INTERVAL_SECONDS if self.has_display else _LOG_LINE_INTERVAL_SECONDS
        if time.monotonic() - self._last_log_time >= interval_seconds:
            path = self.current_call.get_stage_path()
            activity = "/".join(path[1:] or path) + self.loop_status
            self._log_record(min(self.root.fraction, _MAX_UNFINISHED_FRACTION), activity)

    def log_completion(self) -> None:
        """Log that the call is complete, unless it was too short for any other record."""
        if self._last_log_time > self._start_time:
            self._log_record(1.0, "done")

    @contextmanager
    def run_heartbeat(self) -> Iterator[None]:
        """Redraw the display from a thread, so that it is current during a long task that reports nothing."""
        is_finished = threading.Event()

        def redraw_until_finished() -> None:
            while not is_finished.wait(_HEARTBEAT_SECONDS):
                self.log_if_due()

        thread = threading.Thread(target=redraw_until_finished, name="distfactor-progress", daemon=True)
        try:
            thread.start()
            yield
        finally:
            is_finished.set()
            if thread.is_alive():
                thread.join()

    def _log_record(self, fraction: float, activity: str) -> None:
        """Log that `fraction` of the call is complete, and that it is occupied with `activity`."""
        self._last_log_time = time.monotonic()
        root = self.root
        stage_names = tuple(stage.name for stage in root.stages)
        elapsed_seconds = self._last_log_time - self._start_time
        overall = OverallProgress(root.name, fraction, stage_names, root.stage_index, activity, elapsed_seconds)
        fields = {"progress": root.name, "fraction": round(fraction, 3), "overall": overall}
        log.info("%s %s, %s", root.name, overall.format_percentage(), activity, extra=fields)


class Progress:
    """A rate-limited logger for the progress of a loop. Inside `track_progress`, it reports the whole call."""

    def __init__(self, name: str, interval_seconds: float | None = None) -> None:
        self._name = name
        self._interval_seconds = interval_seconds
        self._last_log_time = time.monotonic()
        self._tracker = _current_tracker.get()  # pool threads call `update`, and do not inherit the context

    def update(self, message: str, fraction: float = 0.0) -> None:
        """Report that `fraction` of the loop is complete, and log `message` unless the previous one is too recent."""
        if tracker := self._tracker:
            call = tracker.current_call
            if call.stage and self._name in call.stage.loops:
                call.advance(fraction)
                tracker.loop_status = f": {message}"
            else:
                tracker.loop_status = f" ({self._name}): {message}"
            tracker.log_if_due(self._interval_seconds)
            return
        interval_seconds = _LOOP_INTERVAL_SECONDS if self._interval_seconds is None else self._interval_seconds
        if time.monotonic() - self._last_log_time >= interval_seconds:
            self._last_log_time = time.monotonic()
            log.info("%s: %s", self._name, message, extra={"progress": self._name})


@contextmanager
def track_progress(name: str, *stages: Stage) -> Iterator[None]:
    """Report the overall progress of a `with` block or a decorated function, whose first stages are `stages`.

    Inside another tracked call, it fills the stage `name` of that call, if there is one.
    """
    if tracker := _current_tracker.get():
        parent = tracker.current_call
        call = CallProgress(name, parent)
        call.add_stages(stages)
        try:
            tracker.current_call, tracker.loop_status = call, ""
            yield
        finally:
            tracker.current_call, tracker.loop_status = parent, ""
        return
    if not log.isEnabledFor(logging.INFO):
        yield
        return
    tracker = _ProgressTracker(name)
    tracker.root.add_stages(stages)
    reset_token = _current_tracker.set(tracker)
    try:
        with tracker.run_heartbeat() if tracker.has_display else nullcontext():
            yield
    finally:
        _current_tracker.reset(reset_token)
    tracker.log_completion()


def plan_stages(*stages: Stage) -> None:
    """Append `stages`, which depend on the arguments, to those of the innermost tracked call."""
    if tracker := _current_tracker.get():
        tracker.current_call.add_stages(stages)


def enter_stage(name: str) -> None:
    """Start the stage `name` of the innermost tracked call, if that call has planned it."""
    if (tracker := _current_tracker.get()) and tracker.current_call.enter_stage(name):
        tracker.loop_status = ""
        tracker.log_if_due()


def record_search_step(message: str, typical_step_count: int) -> None:
    """Advance the current stage, a search that usually ends after `typical_step_count` steps, and show `message`."""
    if tracker := _current_tracker.get():
        call = tracker.current_call
        call.step_count += 1
        call.advance(estimate_open_ended(call.step_count, typical_step_count))
        tracker.loop_status = f": {message}"
        tracker.log_if_due()


def iter_stage_parts[Item](items: Sequence[Item]) -> Iterator[Item]:
    """Yield `items`, each of which is an equal part of the current stage. The stage's loops measure one part."""
    tracker = _current_tracker.get()
    for index, item in enumerate(items):
        if tracker:
            tracker.current_call.enter_part(index, len(items))
            tracker.log_if_due()
        yield item


@contextmanager
def record_timing(timings: dict[str, float], stage: str) -> Iterator[None]:
    """Enter `stage`, and add the duration of the `with` block, in seconds, to `timings[stage]`."""
    start_time = time.perf_counter()
    enter_stage(stage)
    reset_token = _current_stage.set(stage)
    try:
        yield
    finally:
        _current_stage.reset(reset_token)
    timings[stage] = round(timings.get(stage, 0.0) + time.perf_counter() - start_time, 3)


def qualify_with_stage(name: str) -> str:
    """Append the stage of the enclosing `record_timing` to `name`, as in vsp-varimax, for the Dask dashboard."""
    stage = _current_stage.get()
    return name if stage is None or stage in name else f"{name}-{stage}"
