"""Readings from Prometheus. Series are asked for by metric alone, so no model's or namespace's name is in a query."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuledger.cluster.meta import Ref
from gpuledger.connect.prometheus import Prometheus, matcher
from gpuledger.telemetry.scanner import Sample
from gpuledger.telemetry.series import NO_ENDPOINT
from gpuledger.telemetry.servers import (
    FAILED,
    GAPS,
    MEANINGS,
    PEAKS,
    QUEUES,
    SENT,
    TOKENS,
    TOTALS,
    WANTED,
    Backlog,
    Figures,
    Recent,
    Server,
    backlogs_of,
    figures_of,
    is_usable,
    server_from,
)


class Windows(NamedTuple):
    """In seconds."""

    peak: float = 60
    rate: float = 300
    max_age: float = 300


class Queries:
    def __init__(self, prometheus: Prometheus, labels: Mapping[str, str], windows: Windows) -> None:
        """Only series with these labels are read."""
        self.prometheus = prometheus
        self._matchers = [matcher(*each) for each in labels.items()]
        self._windows = windows

    def servers(self, now: float) -> dict[Ref, Server]:
        latest, windows = self._fresh(MEANINGS, now), self._windows
        names = sorted({sample.name for sample in latest})

        def over(form: str, measures: tuple[str, ...], seconds: float) -> dict[Ref, Figures]:
            # A function drops the metric's name, so each needs a query of its own.
            return figures_of(
                sample
                for name in names
                if MEANINGS[name].measure in measures
                for sample in self._ask(form.format(series=self._series(name), window=_duration(seconds)), now, name)
            )

        # A rate is spread over the whole window, even for a server that is younger. So that this is not taken for its
        # limit, such a server has no speed, and its queue counts as empty before it began.
        if_old = " and {series} offset {window}"
        rates = over("rate({series}[{window}])", TOKENS, windows.peak)
        gaps = over("rate({series}[{window}])" + if_old, GAPS, windows.peak)
        recent = (
            over("max_over_time({series}[{window}])", PEAKS, windows.peak),
            over("min_over_time({series}[{window}])" + if_old + " or {series} * 0", ("waiting",), windows.peak),
            {server: {**rates.get(server, {}), **gaps.get(server, {})} for server in rates | gaps},
            over("increase({series}[{window}])", TOTALS, windows.rate),
        )
        return {
            server: server_from(figures, Recent(*(each.get(server, {}) for each in recent)))
            for server, figures in figures_of(latest).items()
        }

    def backlogs(self, now: float) -> dict[Ref, Backlog]:
        latest = self._fresh([*QUEUES, NO_ENDPOINT], now)
        jobs = sorted({sample.labels.get("job", "") for sample in latest if sample.name == NO_ENDPOINT})
        window = _duration(self._windows.peak)
        for name in sorted({SENT, FAILED}.intersection(self.prometheus.names(now - self._windows.peak, now))):
            latest += self._ask(f"irate({self._series(name)}[{window}])", now, name)
        return backlogs_of([latest], [each for job in jobs for each in self._ask(self._risen(job), now, NO_ENDPOINT)])

    def _risen(self, job: str) -> str:
        """A counter is born with its first request. It is new only if a scrape succeeded without it, so that its
        return after an outage wakes nothing."""
        counter, up = (self._series(name, matcher("job", job)) for name in (NO_ENDPOINT, "up"))
        window, target = _duration(self._windows.peak), "(job, instance)"
        return (
            f"({counter} != {counter} offset {window})"
            f" or (({counter} unless {counter} offset {window}) and on {target} ({up} offset {window} == 1))"
            f" or ({counter} and (changes({counter}[{window}]) > 0 or count_over_time({counter}[{window}])"
            f" < on {target} group_left () min by {target} (sum_over_time({up}[{window}]))))"
        )

    def _fresh(self, names: Iterable[str], now: float) -> list[Sample]:
        """The first half leaves out what is too old, the second what Prometheus knows to have ended."""
        age, found = self._windows.max_age, []
        for name in sorted(set(names).intersection(self.prometheus.names(now - age, now))):
            series = self._series(name)
            found += self._ask(f"last_over_time({series}[{_duration(age)}]) and {series}", now, name)
        return found

    def _series(self, name: str, *matchers: str) -> str:
        return f"{name}{{{','.join((*matchers, *self._matchers))}}}"

    def _ask(self, expression: str, now: float, name: str = "") -> list[Sample]:
        found = self.prometheus.query(expression, now)
        samples = (
            Sample(name or labels.get("__name__", ""), labels, points[0][1]) for labels, points in found if points
        )
        return [each for each in samples if is_usable(each, now, 0) and each.name in WANTED]


def _duration(seconds: float) -> str:
    return f"{max(1, round(seconds * 1000))}ms"
