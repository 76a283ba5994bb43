"""Deferral of SIGINT during critical sections.

`KeyboardInterrupt` can be raised just after a `with` statement has acquired a lock. The lock is then never released,
and the next thread that needs it deadlocks.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def defer_interrupt(on_interrupt: Callable[[], None] | None = None) -> Iterator[None]:
    """Delay the first SIGINT's exception until the `with` block exits. A second SIGINT raises immediately.

    `on_interrupt` is called when the first signal arrives, so that the block can stop early.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield
        return
    deferred_errors: list[BaseException] = []

    def handle_signal(*arguments: Any) -> None:
        """Call the previous SIGINT handler, storing its first exception and propagating any later one."""
        try:
            previous_handler(*arguments)
        except BaseException as interrupt:
            if deferred_errors:
                raise
            deferred_errors.append(interrupt)
            if on_interrupt:
                on_interrupt()

    signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if deferred_errors:
            raise deferred_errors.pop()
