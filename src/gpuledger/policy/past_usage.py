"""What each queue has held over time, for fair share by past usage. It is small enough to keep in a ConfigMap."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import TypeAlias

import msgspec
from msgspec import Struct

from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.cluster.settings import ConfigMap, decode_stored
from gpuledger.errors import InputError
from gpuledger.policy.node_pools import UsageWindow
from gpuledger.policy.queues import RESOURCES, UNITS, Amounts

FORMAT_VERSION = 1
HISTORY_KEY = "history"
# The past is kept in this many periods, and is blurred by no more than one of them.
_PERIODS = 96
# After this many half-lives, under a thousandth of the weight is left.
_HALF_LIVES = 10
# Past this, nobody was watching, and the time counts for nothing.
_LONGEST_GAP_SECONDS = 300
_MOST_BYTES = 900_000
_PRECISION = 10**6

# Cards, millicores and megabytes; in a period, each times seconds.
Figures: TypeAlias = tuple[float, float, float]
_NOTHING = (0.0, 0.0, 0.0)


class UsagePeriod(Struct, frozen=True):
    start: float
    end: float
    capacity: Figures
    queues: dict[str, Figures]


class PoolHistory(Struct, frozen=True):
    periods: tuple[UsagePeriod, ...] = ()
    # What there was when the last period ended, which is taken to last until the next look.
    capacity: Figures = _NOTHING
    held: dict[str, Figures] = {}

    def after(self, window: UsageWindow, now: float, capacity: Amounts, held: Mapping[str, Amounts]) -> "PoolHistory":
        """With the time since the last look added, and what no longer counts left out."""
        since = _start_of(window, now)
        periods = [each for each in self.periods if each.end >= since]
        last = periods[-1] if periods else None
        if last and now < last.end:
            return self
        if last is None or now > last.end + _LONGEST_GAP_SECONDS:
            periods.append(UsagePeriod(now, now, _NOTHING, {}))
        else:
            seconds = now - last.end
            queues = {name: _scaled(each, seconds) for name, each in self.held.items()}
            new = UsagePeriod(last.end, now, _scaled(self.capacity, seconds), queues)
            periods[-1:] = [_merged(last, new)] if now - last.start <= _span(window) / _PERIODS else [last, new]
        figures = {name: _figures(each) for name, each in held.items()}
        return PoolHistory(tuple(periods), _figures(capacity), {name: it for name, it in figures.items() if any(it)})

    def usage(self, window: UsageWindow, now: float) -> dict[str, dict[str, Exact]]:
        """By queue and resource, its part of the pool's capacity over the window.

        The time before the history began counts as idle, so that its first minutes do not stand for a whole week.
        """
        since, totals = _start_of(window, now), defaultdict[str, Figures](lambda: _NOTHING)
        unseen = _weight(window, since, self.periods[0].start if self.periods else now, now)
        capacity = _scaled(self.capacity, unseen)
        for period in (each for each in self.periods if each.end > each.start):
            weight = _weight(window, max(since, period.start), min(now, period.end), now) / (period.end - period.start)
            capacity = _sum(capacity, _scaled(period.capacity, weight))
            for name, figures in period.queues.items():
                totals[name] = _sum(totals[name], _scaled(figures, weight))
        return {
            name: {
                resource: ratio(round(_PRECISION * min(1, used / whole)), _PRECISION) if whole else 0
                for resource, used, whole in zip(RESOURCES, figures, capacity, strict=True)
            }
            for name, figures in totals.items()
        }


class _StoredHistory(Struct):
    version: int
    pools: dict[str, PoolHistory]


def encode_history(pools: Mapping[str, PoolHistory]) -> str:
    """Where it would be too large for a ConfigMap, periods are merged."""
    stored = _StoredHistory(FORMAT_VERSION, {name: _rounded(each, 1) for name, each in pools.items()})
    together = 1
    while len(text := msgspec.json.encode(stored).decode()) > _MOST_BYTES and together < 4 * _PERIODS:
        together *= 2
        stored.pools = {name: _rounded(each, together) for name, each in pools.items()}
    return text


def history_in(config_map: ConfigMap) -> dict[str, PoolHistory]:
    try:
        return _decode(config_map.data[HISTORY_KEY]) if HISTORY_KEY in config_map.data else {}
    except ValueError as error:
        raise InputError(f"the ConfigMap {config_map.ref} cannot be read: {error}") from error


def _decode(text: str) -> dict[str, PoolHistory]:
    pools = decode_stored(text, _StoredHistory, FORMAT_VERSION).pools
    for pool in pools.values():
        figures = [pool.capacity, *pool.held.values()]
        figures += [each for it in pool.periods for each in (it.capacity, *it.queues.values(), (it.start, it.end, 0))]
        if not all(0 <= value < 1e30 for each in figures for value in each):
            raise ValueError("it has a figure that is out of range")
    return pools


def _span(window: UsageWindow) -> float:
    return min(window.seconds, _HALF_LIVES * window.half_life_seconds or math.inf)


def _start_of(window: UsageWindow, now: float) -> float:
    return now - min(_span(window), math.inf if window.anchor is None else (now - window.anchor) % window.seconds)


def _weight(window: UsageWindow, start: float, end: float, now: float) -> float:
    """The seconds between two moments, each at the weight that its age leaves it."""
    if end <= start or not window.half_life_seconds:
        return max(0, end - start)
    rate = math.log(2) / window.half_life_seconds
    return (math.exp(rate * min(0, end - now)) - math.exp(rate * min(0, start - now))) / rate


def _figures(amounts: Amounts) -> Figures:
    gpu, cpu, memory = (max(0.0, float(amounts.get(each, 0)) / UNITS[each]) for each in RESOURCES)
    return gpu, cpu, memory


def _scaled(figures: Figures, factor: float) -> Figures:
    return figures[0] * factor, figures[1] * factor, figures[2] * factor


def _sum(one: Figures, other: Figures) -> Figures:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2]


def _merged(first: UsagePeriod, second: UsagePeriod) -> UsagePeriod:
    added = {name: _sum(first.queues.get(name, _NOTHING), each) for name, each in second.queues.items()}
    return UsagePeriod(first.start, second.end, _sum(first.capacity, second.capacity), first.queues | added)


def _rounded(history: PoolHistory, together: int) -> PoolHistory:
    def short(figures: Figures) -> Figures:
        return round(figures[0], 1), round(figures[1]), round(figures[2])

    merged = (reduce(_merged, history.periods[at : at + together]) for at in range(0, len(history.periods), together))
    periods = (
        UsagePeriod(each.start, each.end, short(each.capacity), {name: short(it) for name, it in each.queues.items()})
        for each in merged
    )
    return PoolHistory(tuple(periods), history.capacity, history.held)
