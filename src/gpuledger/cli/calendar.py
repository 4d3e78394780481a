"""Times as people type them, and the edges of days, weeks and months in a time zone."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from gpuledger.errors import InputError, suggestion

UNITS = ("hour", "day", "week", "month")
MAX_PERIODS = 750
# Nothing was recorded outside these, and arithmetic near the ends of the calendar overflows.
_YEARS = range(1970, 9000)
_AGO = re.compile(r"(?:now-|-)?(\d{1,5}(?:\.\d{1,3})?)([mhdw])", re.A)
_LENGTHS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_NAMED = {"today": ("day", 0), "yesterday": ("day", 1), "this-week": ("week", 0), "last-week": ("week", 1)}
_NAMED |= {"this-month": ("month", 0), "last-month": ("month", 1)}
# As `date +%Y%m%dT%H%M` or `date -Is` writes it, with any marks between the parts.
_IN_NAME = re.compile(
    r"(?<!\d)(20\d\d)[-_]?(\d\d)[-_]?(\d\d)"
    r"(?:[T_ -]?(\d\d)(?:[-_:.]?(\d\d)(?:[-_:.]?(\d\d))?)?(Z|[+-]\d\d:\d\d|\+\d{4})?)?(?!\d)",
    re.A,
)


def zone_named(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        hint = suggestion(name, available_timezones()) or "; give one such as Europe/Berlin"
        raise InputError(f"there is no time zone {name!r}{hint}") from error


def span_of(text: str, now: datetime, option: str) -> tuple[datetime, datetime]:
    """The month or day that is named, from that long ago until now, or one moment twice. `now` has the zone."""
    word = text.strip().lower()
    try:
        if word in _NAMED:
            unit, back = _NAMED[word]
            start = _floor(_floor(now, unit) - timedelta(seconds=back), unit)
            return start, min(now, _after(start, unit))
        if ago := _AGO.fullmatch(word):
            length = timedelta(**{_LENGTHS[ago[2]]: float(ago[1])})
            return (now.astimezone(UTC) - length).astimezone(now.tzinfo), now
        unit = "month" if re.fullmatch(r"\d{4}-\d\d", word) else "day" if re.fullmatch(r"\d{4}-\d\d-\d\d", word) else ""
        start = now if word == "now" else datetime.fromisoformat(word.upper() + ("-01" if unit == "month" else ""))
        start = start.astimezone(now.tzinfo) if start.tzinfo else start.replace(tzinfo=now.tzinfo)
        if start.year not in _YEARS:
            raise ValueError(f"the year {start.year} is out of range")
        return start, _after(start, unit) if unit else start
    except (ValueError, OverflowError) as error:
        forms = "2026-03, 2026-03-01, '2026-03-01 14:00', 7d, yesterday or an RFC 3339 time"
        raise InputError(f"{option} {text!r} is not a time, such as {forms}") from error


def edges_between(start: datetime, end: datetime, unit: str | None) -> list[datetime]:
    """The first and the last period may be parts of one."""
    edges = [start]
    while unit and (edge := _after(_floor(edges[-1], unit), unit)).timestamp() <= end.timestamp() - 1:
        edges.append(edge)
        if len(edges) > MAX_PERIODS:
            raise InputError(f"that is more than the limit of {MAX_PERIODS} periods; give a longer --every")
    if len(edges) > 1 and edges[1].timestamp() - start.timestamp() < 1:
        del edges[1]
    return [*edges, end]


def time_in_name(name: str, zone: tzinfo) -> datetime | None:
    if not (found := _IN_NAME.search(name)):
        return None
    year, month, day, hour, minute, second, offset = found.groups("")
    try:
        moment = datetime.fromisoformat(
            f"{year}-{month}-{day}T{hour or '00'}:{minute or '00'}:{second or '00'}{offset}"
        )
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=zone)


def _floor(moment: datetime, unit: str) -> datetime:
    """A week starts on Monday."""
    hour = moment.replace(minute=0, second=0, microsecond=0)
    day = hour.replace(hour=0, fold=0)
    return {"hour": hour, "day": day, "week": day - timedelta(day.weekday()), "month": day.replace(day=1)}[unit]


def _after(start: datetime, unit: str) -> datetime:
    """By the clock on the wall, so a day may have 23 or 25 hours."""
    if unit == "hour":
        return (start.astimezone(UTC) + timedelta(hours=1)).astimezone(start.tzinfo)
    return _floor(start + timedelta({"day": 1, "week": 7, "month": 31}[unit]), unit)
