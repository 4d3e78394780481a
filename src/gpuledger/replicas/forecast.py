"""The load that a model will have by the time a new replica is ready, from the load that it has been offered."""

from collections import deque
from itertools import pairwise
from math import sqrt
from statistics import fmean, median, median_low
from typing import NamedTuple

# The trend is the median of this many windows' changes, so that a step is not taken for a slope.
_TREND_WINDOWS = 5
# A load is a burst if it is this many times what it was when a replica for it would have had to start.
_BURST_FACTOR = 1.5
# A load of this many times the highest earlier burst is something else.
_UNUSUAL_FACTOR = 4
# If the servers see this many times what the routers do, requests are passing the routers by. And if the
# routers see this many times more while nothing waits, some of their requests are no work.
_BYPASS_FACTOR = 1.3


class LoadReading(NamedTuple):
    """Of all replicas of a model and role."""

    # The mean of a request.
    tokens_each: float
    # Tokens a second, over the last window.
    served: float
    # The requests that run or wait, at the servers and the routers.
    unfinished: float
    # Requests a second, just now. None where no router tells.
    at_routers: float | None
    # Whether any request waits or is refused, so that the servers show less than is offered.
    is_short: bool


class Forecast(NamedTuple):
    """In tokens a second."""

    offered: float
    # What the trend adds until a replica is ready.
    growth: float
    # The usual height of bursts that have lately come more than once, or 0.
    bursts: float


class _LoadSample(NamedTuple):
    at: float
    unfinished: float
    # Tokens a second: as the servers show them, as the routers do, and the one of the two that counts.
    at_servers: float
    at_routers: float
    offered: float
    is_short: bool


class _Burst(NamedTuple):
    seen_at: float
    # For how long the load was high.
    seconds: float
    # Its highest mean over a window. Queues take up what is shorter.
    height: float


class LoadHistory:
    """Of one model and role."""

    def __init__(self, window_seconds: float) -> None:
        """Loads are averaged over the window that the servers' rates have, which is a minute by default."""
        self._window = window_seconds
        self._samples: deque[_LoadSample] = deque()
        self._bursts: list[_Burst] = []
        # The last sample's load, less what chance explains.
        self._latest = 0.0
        # The part of the routers' requests that is work for the servers.
        self._work_share = 1.0

    def __len__(self) -> int:
        return len(self._samples)

    def add(self, reading: LoadReading, now: float, lead_seconds: float) -> None:
        """`lead_seconds` is how long it takes from a decision to a ready replica."""
        samples = self._samples
        # The clock may have been set back.
        while samples and samples[-1].at > now:
            samples.pop()
        while samples and samples[0].at < now - self._window - max(_TREND_WINDOWS * self._window, lead_seconds):
            samples.popleft()
        # What came is what was served and what has piled up. That shows a burst later than a router does.
        earlier = next((each for each in samples if now - self._window <= each.at < now), None)
        piled_up = (reading.unfinished - earlier.unfinished) / (now - earlier.at) if earlier else 0
        at_servers = max(0, reading.served + piled_up * reading.tokens_each)
        at_routers = (reading.at_routers or 0) * reading.tokens_each
        routed = at_routers + sum(each.at_routers for each in samples)
        seen = at_servers + sum(each.at_servers for each in samples)
        uses_routers = reading.at_routers is not None and seen < _BYPASS_FACTOR * routed
        self._learn_work_share(reading, seen, now)
        # That part may have grown since it could last be learned.
        working = at_routers if self._work_share == 1 else max(at_routers * self._work_share, at_servers)
        offered = working if uses_routers else at_servers
        since = max(1, now - samples[-1].at) if samples else self._window
        seconds = since if uses_routers else self._window
        # One standard deviation, for requests that come at random.
        self._latest = offered - sqrt(offered * reading.tokens_each / seconds)
        samples.append(_LoadSample(now, reading.unfinished, at_servers, at_routers, offered, reading.is_short))
        if (before := self._mean(now - lead_seconds)) is not None and self._latest > _BURST_FACTOR * before:
            goes_on = self._bursts and now - self._bursts[-1].seen_at <= self._window
            _, lasted, height = self._bursts.pop() if goes_on else _Burst(now, 0, 0)
            self._bursts.append(_Burst(now, lasted + since, max(height, self._mean(now) or 0)))

    def forecast(self, now: float, lead_seconds: float, burst_memory_seconds: float) -> Forecast:
        means = [self._mean(now - back * self._window) for back in range(_TREND_WINDOWS + 1)]
        changes = [later - earlier for later, earlier in pairwise(means) if later is not None and earlier is not None]
        trend = max(0, median(changes)) / self._window if len(changes) == _TREND_WINDOWS else 0
        bursts = self._bursts = [each for each in self._bursts if each.seen_at > now - burst_memory_seconds]
        # A single burst may never come again.
        height = median_low(each.height for each in bursts) if len(bursts) > 1 else 0
        if self._has_brief_bursts(lead_seconds):
            return Forecast(self._mean(now, lead_seconds) or 0, 0, height)
        return Forecast(max(self._latest, means[0] or 0), trend * lead_seconds, height)

    def unevenness(self, now: float) -> float:
        """How many times its mean the load of the last window was, as its requests met it."""
        found = [each.offered for each in self._samples if each.at > now - self._window]
        return fmean(each**2 for each in found) / fmean(found) ** 2 if any(found) else 1

    def _learn_work_share(self, reading: LoadReading, seen: float, now: float) -> None:
        """Routers also count requests that only count tokens, and those that a server rejects.

        Servers show a request up to a window later, so the last window counts for them and not for the routers.
        """
        earlier = [each for each in self._samples if each.at <= now - self._window]
        if earlier and not (reading.is_short or any(each.is_short for each in self._samples)):
            routed = sum(each.at_routers for each in earlier)
            self._work_share = seen / routed if _BYPASS_FACTOR * seen < routed else 1

    def _has_brief_bursts(self, lead_seconds: float) -> bool:
        """Whether a burst is likely to be over before a replica that is started for it is ready."""
        if len(earlier := self._bursts[:-1]) < 2:
            return False
        is_like_them = self._latest <= _UNUSUAL_FACTOR * max(each.height for each in earlier)
        return is_like_them and median(each.seconds for each in earlier) < lead_seconds

    def _mean(self, until: float, seconds: float = 0) -> float | None:
        found = [each.offered for each in self._samples if until - (seconds or self._window) < each.at <= until]
        return fmean(found) if found else None
