"""Date placeholders: `{date}`, `{date-1}`, `{date-30..date-1}`, with an optional format as in `{date:%Y/%m/%d}`."""

import datetime
import re
from dataclasses import dataclass

from ...errors import InputError

_PLACEHOLDER_PATTERN = re.compile(
    r"\{ *date *(?P<first>[+-] *\d{1,4})? *"
    r"(?P<range>\.\. *date *(?P<last>[+-] *\d{1,4})? *)?"
    r"(?::(?P<format>[^{}]+))?\}"
)


@dataclass(frozen=True)
class DatePlaceholder:
    """A parsed placeholder, which denotes one day or an inclusive range of days."""

    text: str  # the source text, including the braces
    first_offset: int  # the number of days from the run's date to the first day
    last_offset: int
    is_range: bool
    date_format: str  # a `strftime` format

    def format_day(self, date: datetime.date, offset: int) -> str:
        """Format the day that is `offset` days after `date`."""
        return (date + datetime.timedelta(offset)).strftime(self.date_format)

    def format_days(self, date: datetime.date) -> list[str]:
        """Format each day of the range for a run on `date`, without duplicates from a month or year format."""
        offsets = range(self.first_offset, self.last_offset + 1)
        return list(dict.fromkeys(self.format_day(date, offset) for offset in offsets))


def parse_placeholders(text: str) -> list[DatePlaceholder]:
    """Return the placeholders in `text`. Raise `InputError` if one is malformed, or if more than one is a range."""
    if malformed := re.search(r"\{[^{}]*\}|[{}]", _PLACEHOLDER_PATTERN.sub("", text)):
        raise InputError(
            f"{malformed[0]} is not a placeholder. Use {{date}}, {{date-1}}, {{date-30..date-1}} or {{date:%Y/%m/%d}}."
        )
    placeholders = []
    for match in _PLACEHOLDER_PATTERN.finditer(text):
        is_range = bool(match["range"])
        first_offset = _parse_day_offset(match["first"])
        last_offset = _parse_day_offset(match["last"]) if is_range else first_offset
        if first_offset > last_offset:
            raise InputError(f"The range {match[0]} ends before it starts. Specify the earlier date first.")
        date_format = match["format"] or "%Y-%m-%d"
        placeholders.append(DatePlaceholder(match[0], first_offset, last_offset, is_range, date_format))
    if sum(placeholder.is_range for placeholder in placeholders) > 1:
        raise InputError(
            "At most one date range is allowed. "
            "Its format may span multiple path segments, as in {date-7..date:%Y/%m/%d}."
        )
    return placeholders


def find_range_placeholder(text: str) -> DatePlaceholder | None:
    """Return the placeholder in `text` that is a range, or None if there is none."""
    return next((placeholder for placeholder in parse_placeholders(text) if placeholder.is_range), None)


def expand_placeholders(text: str, date: datetime.date) -> list[str]:
    """Substitute `date` into `text`, and return one string per day of a range placeholder, or else a single string."""
    expansions = [text]
    for placeholder in parse_placeholders(text):
        days = placeholder.format_days(date)
        expansions = [expansion.replace(placeholder.text, day, 1) for expansion in expansions for day in days]
    return expansions


def substitute_date(text: str, date: datetime.date) -> str:
    """Substitute `date` into the placeholders of `text`. Raise `InputError` if one of them is a range."""
    if date_range := find_range_placeholder(text):
        raise InputError(
            f"The date range {date_range.text} is not allowed in this option. Specify one date, as in {{date-1}}."
        )
    return expand_placeholders(text, date)[0]


def get_utc_date() -> datetime.date:
    """Return the current date in UTC."""
    return datetime.datetime.now(datetime.UTC).date()


def check_not_in_future(date: datetime.date) -> None:
    """Raise `InputError` if `date` is after tomorrow in UTC. The extra day allows for time zones.

    `latest.json` never moves to an earlier date, so a run with a mistyped year would block all updates until that date.
    """
    if date > get_utc_date() + datetime.timedelta(1):
        raise InputError(f"{date} is in the future, and every run until then would count as a backfill. Check --date.")


def _parse_day_offset(text: str | None) -> int:
    """Parse a day offset such as "- 30". An absent offset is 0."""
    return int(text.replace(" ", "")) if text else 0
