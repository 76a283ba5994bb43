"""Parsing of year-first dates and timestamps into the period that they denote: a year, month, day, hour or instant."""

import datetime
import functools
import re
from typing import NamedTuple

_SEPARATED_FORMAT = re.compile(
    r"(?P<year>\d{4})[-/._](?P<month>\d\d?)(?:[-/._](?P<day>\d\d?)"
    r"(?:[-T _/](?P<hour>\d\d?)(?:[-:](?P<minute>\d\d)(?:[-:](?P<second>\d\d)(?P<fraction>\.\d+)?)?)?"
    r" ?(?P<offset>Z|UTC|[+-]\d\d(?::?\d\d)?)?)?)?"
)
_COMPACT_FORMAT = re.compile(
    r"(?P<year>(?:19|2\d|99)\d\d)(?:(?P<month>\d\d)(?:(?P<day>\d\d)"
    r"(?:[-T_]?(?P<hour>\d\d)(?:(?P<minute>\d\d)(?P<second>\d\d)?)?(?P<offset>Z)?)?)?)?"
)
_DATETIME_FIELD_NAMES = ("year", "month", "day", "hour", "minute", "second")


class Period(NamedTuple):
    """A time interval, defined by its start and by the number of date and time fields that were specified."""

    start: datetime.datetime  # a naive datetime, which is in UTC if `has_offset`
    field_count: int  # 1 for a year, 3 for a day, 7 with a fraction of a second
    has_offset: bool

    def contains(self, instant: datetime.datetime) -> bool:
        """Return whether `instant` is in this period. A period specified to the minute contains only its start."""
        if self.field_count > 4:
            return instant == self.start
        return instant.timetuple()[: self.field_count] == self.start.timetuple()[: self.field_count]


@functools.lru_cache(maxsize=1 << 12)
def parse_period(text: str) -> Period | None:
    """Parse `text` such as `2027-01-03`, `2027/1/3`, `20270103`, `2027-01` or `2027-01-03T06:00Z`, or return None."""
    is_decimal = re.fullmatch(r"\d+\.\d+", text)
    if is_decimal or not (match := _SEPARATED_FORMAT.fullmatch(text) or _COMPACT_FORMAT.fullmatch(text)):
        return None
    groups = match.groupdict()
    fields = [int(groups[name]) for name in _DATETIME_FIELD_NAMES if groups[name]]
    if fraction := groups.get("fraction"):
        fields.append(int(fraction[1:7].ljust(6, "0")))
    default_month_and_day = [1] * (3 - len(fields))
    try:
        start = datetime.datetime(*fields, *default_month_and_day)  # type: ignore[arg-type]
        if (offset := groups["offset"]) not in (None, "Z", "UTC"):
            start -= datetime.datetime.strptime(offset.ljust(5, "0"), "%z").utcoffset() or datetime.timedelta()
    except ValueError, OverflowError:
        return None
    return Period(start, len(fields), offset is not None)
