"""Classifies the errors of remote file systems, and retries the transient ones with exponential backoff.

`StoreError` is not an `OSError`, so a handler for missing or malformed files never catches it.
"""

import errno
import random
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...errors import DistfactorError, StoreError

_INITIAL_DELAY_SECONDS = 0.25  # the maximum backoff delay before the first retry
_MAX_DELAY_SECONDS = 10.0
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_CONFLICT_STATUSES = {409, 412}  # the statuses of a failed conditional write, which the caller handles
_TRANSIENT_S3_CODES = {"InternalError", "RequestTimeout", "ServiceUnavailable", "SlowDown"}  # the status may not be 5xx
_TRANSIENT_ERRNOS = {
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.ESTALE,
}
_CLIENT_PACKAGES = {"aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "google", "requests", "urllib3"}
# Exception classes are matched by name, because these packages are optional.
_TRANSIENT_CLASS_NAMES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TransportError",
}
_PATH_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)


def redact_urls(text: str) -> str:
    """Return `text` with the credentials and query strings removed from its URLs."""
    # A query after a port goes first. If it contained "@", the port would be taken for the start of a password.
    text = re.sub(r"(://(?:[^\s/?]*@)?(?:[^\s/?@:]+|\[[^\s/]+\])(?::\d+)?/[^\s?]*)\?\S+", r"\1", text)
    without_credentials = re.sub(r"://[^\s/@:]*:\S*@|://[^\s/@]*@", "://", text)
    return re.sub(r"(://[^\s?]*)\?\S+", r"\1", without_credentials)


def is_transient_error(error: BaseException) -> bool:
    """Return whether `error` or one of its causes is throttling, a server error, a timeout or a network failure."""
    if isinstance(error, DistfactorError):
        return isinstance(error, StoreError) and error.is_transient
    causes = list(_iter_causes(error))
    # A response takes precedence: s3fs assigns EIO to every unrecognized error code.
    for cause in causes:
        if status := _get_http_status(cause):
            return status in _TRANSIENT_STATUSES or _get_s3_code(cause) in _TRANSIENT_S3_CODES
    return any(
        isinstance(cause, TimeoutError | socket.gaierror)
        or getattr(cause, "errno", None) in _TRANSIENT_ERRNOS
        or any(base.__name__ in _TRANSIENT_CLASS_NAMES for base in type(cause).__mro__)
        for cause in causes
    )


def raise_if_transient(error: BaseException, url: object) -> None:
    """Raise `StoreError` for `url` if `error` is transient. A local path on a network mount can have such errors."""
    if is_transient_error(error):
        raise _build_store_error(error, url) from None


@contextmanager
def translate_store_errors(url: object) -> Iterator[None]:
    """Convert the failures of a request to `url` into `StoreError`. Errors about the path itself are unchanged."""
    try:
        yield
    except DistfactorError:
        raise
    except Exception as error:
        if is_transient_error(error) or _is_permanent_store_error(error):
            # The cause is dropped: it may hold credentials, and may not survive pickling on a worker.
            raise _build_store_error(error, url) from None
        raise


class RetryPolicy:
    """Retries a transient `StoreError` for up to `timeout_seconds`."""

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        # A circuit breaker, so that each cleanup step after an outage does not wait for the full timeout again.
        self._circuit_open_until = 0.0

    def call_with_retries[Output](self, function: Callable[[], Output]) -> Output:
        """Call the idempotent `function`, with exponential backoff after transient errors, and return its result."""
        deadline = time.monotonic() + self.timeout_seconds
        delay_seconds = _INITIAL_DELAY_SECONDS
        while True:
            try:
                output = function()
            except StoreError as error:
                now = time.monotonic()
                if not error.is_transient or now < self._circuit_open_until:
                    raise
                if now >= deadline:
                    self._circuit_open_until = now + self.timeout_seconds
                    raise
                time.sleep(min(random.uniform(delay_seconds / 2, delay_seconds), deadline - now))
                delay_seconds = min(2 * delay_seconds, _MAX_DELAY_SECONDS)
            else:
                self._circuit_open_until = 0.0
                return output


def _is_permanent_store_error(error: Exception) -> bool:
    """Return whether `error`, which is not transient, comes from the store and not from the path or the data."""
    if isinstance(error, _PATH_ERRORS) or _get_http_status(error.__cause__) in _CONFLICT_STATUSES:
        return False
    # An OSError without errno or a client's cause comes from a format layer, such as an archive's decompressor.
    return (isinstance(error, OSError) and error.errno is not None) or any(
        type(cause).__module__.partition(".")[0] in _CLIENT_PACKAGES for cause in _iter_causes(error)
    )


def _build_store_error(error: BaseException, url: object) -> StoreError:
    """Return a `StoreError` that describes the root cause of `error` for `url`, with credentials redacted."""
    if is_transient := is_transient_error(error):
        failure_description = "is unavailable"
        remedy = "Check its address and the network, or run again later."
    else:
        failure_description = "failed a request"
        remedy = "Check its address and credentials."
    *_, root_cause = _iter_causes(error)
    cause_message = (str(root_cause).strip() or type(root_cause).__name__).splitlines()[0].rstrip(".")
    store_error = StoreError(
        f"The store of {redact_urls(str(url))} {failure_description}: {redact_urls(cause_message)}. {remedy}"
    )
    store_error.is_transient = is_transient
    return store_error


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and then its chain of `__cause__` exceptions."""
    while error is not None:
        yield error
        error = error.__cause__


def _get_http_status(error: BaseException | None) -> int | None:
    """Return the HTTP status code that a client library attached to `error`, or None."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # The attributes are those of Azure, aiohttp and gcsfs. aiohttp deprecates `code`, so it is read last.
    statuses = (getattr(error, name, None) for name in ("status_code", "status", "code"))
    return next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)


def _get_s3_code(error: BaseException) -> str | None:
    """Return the S3 error code of a botocore `error`, or None."""
    response = getattr(error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None
