"""The overall progress that a log record carries, and the log handler that draws it in a terminal."""

import logging
import os
from typing import NamedTuple, TextIO

_BAR_WIDTH = 20  # in characters
_DEFAULT_TERMINAL_WIDTH = 80


class OverallProgress(NamedTuple):
    """The state of an outermost call at one time."""

    name: str
    fraction: float  # an estimate that never decreases, and is 1 only when the call has returned
    stage_names: tuple[str, ...]
    stage_index: int  # −1 before the first stage
    activity: str  # the innermost stage, and the latest message of its loop
    elapsed_seconds: float

    @property
    def is_complete(self) -> bool:
        return self.fraction == 1

    def format_percentage(self) -> str:
        return f"{self.fraction:.0%}"

    def format_elapsed_time(self) -> str:
        """Return the elapsed time as minutes and seconds, such as 75:03."""
        return "{}:{:02}".format(*divmod(int(self.elapsed_seconds), 60))


class ProgressDisplay(logging.Handler):
    """A log handler in which each progress record replaces the previous one, so that records may be frequent."""


class TerminalDisplay(ProgressDisplay):
    """A log handler that draws the overall progress as a bar on the last line of the terminal `stream`."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        self._bar_length = 0  # the number of characters of the bar that is on the screen

    def emit(self, record: logging.LogRecord) -> None:
        """Replace the bar by that of `record`, or by its message as a permanent line if it has no bar."""
        overall: OverallProgress | None = getattr(record, "overall", None)
        try:
            if overall is None:
                self._replace_bar("", self.format(record) + "\n")
            else:
                self._replace_bar("" if overall.is_complete else self._format_bar(overall))
        except OSError:  # a closed terminal must not fail the computation
            self.handleError(record)

    def close(self) -> None:
        """Erase the bar, so that a traceback starts on an empty line."""
        if self._bar_length:
            self._replace_bar("")
        super().close()

    def _format_bar(self, overall: OverallProgress) -> str:
        """Return the line that shows `overall`. It is truncated, because a wrapped line cannot be overwritten."""
        bar = "#" * int(_BAR_WIDTH * overall.fraction)
        line = (
            f"{overall.name} [{bar:-<{_BAR_WIDTH}}] {overall.format_percentage():>3} {overall.format_elapsed_time()} "
            f"{overall.activity}"
        )
        return line[: (os.get_terminal_size(self._stream.fileno()).columns or _DEFAULT_TERMINAL_WIDTH) - 1]

    def _replace_bar(self, bar: str, lines: str = "") -> None:
        """Erase the current bar, and write `lines` followed by the new `bar`."""
        eraser = f"\r{' ' * self._bar_length}\r" if self._bar_length else ""
        self._bar_length = len(bar)
        self._stream.write(eraser + lines + bar)
        self._stream.flush()
