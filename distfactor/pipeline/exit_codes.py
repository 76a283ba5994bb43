"""The exit codes of commands, which are also the outcome of an attempt in a job's metrics."""

from ..errors import (
    ConvergenceError,
    DamagedFileError,
    DistfactorError,
    GateError,
    InputError,
    MissingInputError,
    ResourceError,
)

# The exit code of each error class. The first matching class applies, so a subclass must precede its base.
EXIT_CODES = {
    MissingInputError: 7,
    InputError: 2,
    ConvergenceError: 3,
    ResourceError: 4,
    DamagedFileError: 5,
    GateError: 6,
}
INTERNAL_ERROR_EXIT_CODE = 1
INTERRUPT_EXIT_CODE = 130


def get_exit_code(error: BaseException) -> int:
    """Return the exit code for `error`. `OSError` and `MemoryError` count as resource errors."""
    if isinstance(error, DistfactorError | OSError | MemoryError):
        matching_codes = (code for error_class, code in EXIT_CODES.items() if isinstance(error, error_class))
        return next(matching_codes, EXIT_CODES[ResourceError])
    return INTERRUPT_EXIT_CODE if isinstance(error, KeyboardInterrupt) else INTERNAL_ERROR_EXIT_CODE
