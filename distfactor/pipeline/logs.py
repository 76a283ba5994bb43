"""The JSON Lines log format of `distfactor run --log-format json`."""

import datetime
import json
import logging

from ..storage.filesystems.store_errors import redact_urls

_EXTRA_FIELDS = ("event", "run", "step", "progress", "fraction", "exit_code")


class JSONLinesFormatter(logging.Formatter):
    """Formats each log record as a JSON object on one line."""

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as JSON, with credentials redacted from its traceback."""
        fields = {
            "time": format_utc_time(record.created),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: getattr(record, name) for name in _EXTRA_FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            fields["traceback"] = redact_urls(self.formatException(record.exc_info))
        return json.dumps(fields)


def format_utc_time(timestamp: float) -> str:
    """Format a POSIX `timestamp` as ISO 8601 in UTC, with milliseconds."""
    return datetime.datetime.fromtimestamp(timestamp, datetime.UTC).isoformat(timespec="milliseconds")
