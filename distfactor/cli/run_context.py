"""What all commands share: the execution options, logging, and the conversion of errors to exit codes."""

import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from ..errors import DistfactorError
from ..pipeline.exit_codes import get_exit_code
from ..runtime.displays import TerminalDisplay
from ..runtime.progress import log
from ..storage.filesystems.store_errors import redact_urls


def build_execution_options() -> list[click.Parameter]:
    """Build the options that all commands share: cluster, memory limit, work directory and verbosity."""
    return [
        click.Option(["--scheduler"], metavar="ADDRESS", help="Run on this Dask cluster."),
        click.Option(["--workers"], type=click.IntRange(1), metavar="N", help="Run on N new local worker processes."),
        click.Option(
            ["--memory-limit"],
            metavar="SIZE",
            help="The memory limit of each new worker, or of this process without --workers, such as 4GB.",
        ),
        click.Option(
            ["--work-dir"],
            metavar="DIR",
            type=click.Path(readable=False),
            help="The directory for tiles and checkpoints, which all workers must be able to access. "
            "By default a hidden sibling of the output.",
        ),
        click.Option(["-q", "--quiet"], is_flag=True, help="Suppress progress messages."),
    ]


@contextmanager
def report_progress_and_errors(quiet: bool = False, formatter: logging.Formatter | None = None) -> Iterator[None]:
    """Log progress to standard error, and convert an expected error or an interrupt to a message and an exit code."""
    shows_bar = formatter is None and sys.stderr.isatty()
    handler = TerminalDisplay(sys.stderr) if shows_bar else logging.StreamHandler(sys.stderr)
    handler.setFormatter(formatter)
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    # distfactor reports a lost scheduler itself, so the client's traceback would be redundant.
    logging.getLogger("distributed.client").addFilter(_has_no_traceback)
    previous_signal_handler = signal.signal(signal.SIGTERM, _forward_to_sigint_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
            yield
    except KeyboardInterrupt as interrupt:
        _exit_with_error("Interrupted.", interrupt)
    except (DistfactorError, OSError, MemoryError) as error:
        message = (
            redact_urls(str(error)) or "Out of memory. Set --memory-limit to the memory available on this machine."
        )
        _exit_with_error(f"Error: {message}", error)
    finally:
        signal.signal(signal.SIGTERM, previous_signal_handler)
        log.removeHandler(handler)
        handler.close()


def _forward_to_sigint_handler(signal_number: int, frame: Any) -> None:
    """Handle SIGTERM with the current SIGINT handler, which may defer the interrupt until locks are released."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        handler = signal.default_int_handler
    handler(signal_number, frame)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Return whether the log `record` has no exception attached."""
    return not record.exc_info


def _exit_with_error(message: str, error: BaseException) -> None:
    """Log `message` followed by the notes of `error`, and exit with the code for `error`."""
    exit_code = get_exit_code(error)
    log.error("%s", " ".join([message, *getattr(error, "__notes__", [])]), extra={"exit_code": exit_code})
    sys.exit(exit_code)
