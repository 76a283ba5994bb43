"""User-facing exceptions. Each message states the cause and the remedy."""


class DistfactorError(Exception):
    """The base class of the errors that the command line prints without a traceback."""

    can_resume = False  # whether checkpoints should be kept, so that another run can resume from them


class InputError(DistfactorError, ValueError):
    """The data or the options are invalid or ambiguous."""


class MissingInputError(InputError):
    """An input that a job expects does not exist, or is not complete yet."""


class GateError(DistfactorError, RuntimeError):
    """A job's result differs from the previous one by more than its gates allow."""


class ConvergenceError(DistfactorError, RuntimeError):
    """A solver did not reach the requested tolerance."""


class ResourceError(DistfactorError, RuntimeError):
    """The job exceeds the available memory or disk space, or the workers cannot access a path that it needs."""


class StoreError(ResourceError):
    """A remote or network file system is unreachable, or failed a request. The data may be intact."""

    can_resume = True
    is_transient = False  # whether the same request may succeed later


class DamagedFileError(DistfactorError, RuntimeError):
    """A file that distfactor wrote is missing, truncated or modified."""


class DistfactorWarning(UserWarning):
    """A result is correct, but may be misinterpreted by the caller."""
