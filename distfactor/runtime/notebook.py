"""A live status display under the running Jupyter cell: recent log messages, progress and the dashboard link."""

import contextvars
import logging
import signal
import sys
import time
from collections import deque
from html import escape
from typing import Any

from .displays import OverallProgress, ProgressDisplay

_MAX_DISPLAYED_LOG_LINES = 6
_STATUS_CSS = "font: 12px/1.6 system-ui, sans-serif; border-left: 3px solid #0072b2; padding-left: 8px; opacity: .85"
_BAR_CSS = "width: 240px; max-width: 50%; margin: 0 6px; vertical-align: middle; accent-color: #0072b2"


class NotebookStatus(ProgressDisplay):
    """A log handler that renders the records of each cell in one display, which is updated in place."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.start_cell()

    def start_cell(self, *_: Any) -> None:
        """Reset the state for a new cell. This is the callback of IPython's `pre_run_cell` event."""
        self._lines: deque[str] = deque(maxlen=_MAX_DISPLAYED_LOG_LINES)
        self._progress = ""  # the latest progress message, or the outcome of the cell
        self._overall: OverallProgress | None = None
        self._dashboard_url = ""
        self._client_id = ""
        self._display_handle: Any = None
        self._start_time = time.monotonic()
        # Other threads log too, and IPython routes their output to a cell by context variable.
        self._cell_context = contextvars.copy_context()

    def end_cell(self, result: Any) -> None:
        """Show the elapsed time of the cell, and its outcome according to IPython's execution `result`."""
        with self.lock:  # type: ignore[union-attr]
            if self._display_handle:
                error = result and result.error_in_exec
                outcome = "Interrupted" if isinstance(error, KeyboardInterrupt) else "Failed" if error else "Done"
                self._progress = f"{outcome} after {time.monotonic() - self._start_time:.1f} s"
                self._update_display()

    def attach_client(self, client: Any) -> None:
        """Show the dashboard link of `client`, and make the workers of a `LocalCluster` ignore SIGINT."""
        from distributed import LocalCluster

        if self._client_id == client.id:
            return
        self._client_id = client.id
        if isinstance(client.cluster, LocalCluster) and client.cluster.processes:
            client.run(_ignore_interrupts, on_error="ignore")
        if "dashboard" in client.scheduler_info(0).get("services", ()):
            with self.lock:  # type: ignore[union-attr]
                self._dashboard_url = client.dashboard_link
                self._update_display()

    def emit(self, record: logging.LogRecord) -> None:
        """Replace the progress line if `record` is a progress update, and otherwise append `record` as a log line."""
        if hasattr(record, "progress"):
            self._progress = record.getMessage()
            if overall := getattr(record, "overall", None):
                self._overall, self._progress = overall, overall.activity
            elif self._overall and self._overall.is_complete:  # the loop belongs to a later call, which has no bar
                self._overall = None
        else:
            self._lines.append(record.getMessage())
        self._update_display()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """Render the status as plain text and as HTML, for IPython's display protocol."""
        url = self._dashboard_url
        link = url and f'<a href="{escape(url)}" target="_blank">Dask dashboard</a>'
        footer = " · ".join(filter(None, [escape(self._progress), link]))
        overall = self._overall
        body = "<br>".join(filter(None, [*map(escape, self._lines), overall and _render_bar(overall), footer]))
        percentage = overall and f"{overall.name} {overall.format_percentage()}"
        return {
            "text/plain": "\n".join(filter(None, [*self._lines, percentage, self._progress, url])),
            "text/html": f'<div style="{_STATUS_CSS}">{body}</div>',
        }

    def _update_display(self) -> None:
        """Redraw the cell's display, creating it on the first call."""
        from IPython.display import DisplayHandle

        if self._display_handle:
            self._cell_context.copy().run(self._display_handle.update, self)
        else:
            # Store the handle first, because an interrupt may arrive as soon as the status is visible.
            self._display_handle = DisplayHandle()
            self._cell_context.copy().run(self._display_handle.display, self)


def attach_status(logger: logging.Logger) -> NotebookStatus | None:
    """Add a `NotebookStatus` handler to `logger` and return the handler, or return None outside a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        return None
    status = NotebookStatus()
    shell.events.register("pre_run_cell", status.start_cell)  # type: ignore[union-attr]
    shell.events.register("post_run_cell", status.end_cell)  # type: ignore[union-attr]
    logger.addHandler(status)
    logger.setLevel(logger.level or logging.INFO)
    return status


def _render_bar(overall: OverallProgress) -> str:
    """Return the HTML of the bar of `overall`, followed by its stages: completed, current and pending."""
    stages = []
    for index, name in enumerate(map(escape, overall.stage_names)):
        if overall.is_complete and index > overall.stage_index:
            break
        if overall.is_complete or index < overall.stage_index:
            stages.append(f"✓&nbsp;{name}")
        else:
            stages.append(
                f"<b>{name}</b>" if index == overall.stage_index else f'<span style="opacity: .6">{name}</span>'
            )
    return (
        f'<b>{escape(overall.name)}</b><progress value="{overall.fraction:.3f}" style="{_BAR_CSS}"></progress>'
        f"<b>{overall.format_percentage()}</b> · {overall.format_elapsed_time()} · {' › '.join(stages)}"
    )


def _ignore_interrupts() -> None:
    """Ignore SIGINT in a worker process.

    Jupyter signals the kernel's entire process group, which would terminate the workers that the kernel started.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
