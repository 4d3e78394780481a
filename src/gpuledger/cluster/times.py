"""Points and lengths of time, as Kubernetes and Go write them."""

import re
from datetime import UTC, datetime
from functools import lru_cache

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"(\d{{1,19}}(?:\.\d{{0,19}})?|\.\d{{1,19}})({'|'.join(_UNIT_SECONDS)})"
_DURATION = re.compile(rf"[+-]?(?:{_TERM}){{1,8}}", re.A)
_LAST_MOMENT = 2**35


def moment_of(timestamp: str) -> float | None:
    """An RFC 3339 time in Unix seconds. None where it is absent or is no time."""
    try:
        parsed = datetime.fromisoformat(timestamp.upper())
    except ValueError:
        return None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(min(max(moment, 0), _LAST_MOMENT), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds_of(duration: str) -> float | None:
    """Of a duration such as `1m30s`, `-1s` or `0`. None where it is absent or is no duration."""
    if duration != "0" and not _DURATION.fullmatch(duration):
        return None
    total = sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_TERM, duration))
    return -total if duration.startswith("-") else total


# The router asks on every request.
@lru_cache(maxsize=64)
def parse_duration(text: str) -> float:
    """The same for a setting, where anything but a length of 0 or more is a ValueError."""
    if (seconds := seconds_of(text)) is None or seconds < 0:
        raise ValueError(f"{text[:40]!r} is not a length of time, such as 30s or 1h30m")
    return seconds


def backoff_seconds(failures: float, *, first: float, most: float) -> float:
    """The wait after one more failure. It doubles with each earlier one."""
    return min(first * 2.0 ** min(int(failures), 30), most)
