"""Read what `serve` exported over a period, so that each moment of each cluster is taken from one replica.

Which replica was current is read minute by minute. What it showed is averaged over all its scrapes in a step, so a
job that is shorter than a step counts for as long as it was seen.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import NamedTuple, TypeAlias

from gpuledger.cluster.times import timestamp
from gpuledger.errors import InputError
from gpuledger.telemetry import series

MAX_STEPS = 100_000
_USUAL_STEPS = 1440
# Prometheus would stretch a sample over 5 minutes. Past this age it is a gap.
_MAX_AGE_SECONDS = 120
_OWN_LABELS = frozenset(
    {
        *series.GPU_LABELS,
        *series.HOLDER_LABELS,
        *series.QUEUE_LABELS,
        *series.LABEL_LABELS,
        series.CLUSTER_LABEL,
        "__name__",
    }
)

# Takes an expression, the first time, the step and the number of steps.
RangeQuery: TypeAlias = Callable[[str, float, float, int], Sequence[tuple[dict[str, str], list[tuple[float, float]]]]]
# The labels that Prometheus gave one scraped `serve`.
Target: TypeAlias = tuple[tuple[str, str], ...]
Key: TypeAlias = tuple[str, ...]
# By target and step, the mean of each series.
_Means: TypeAlias = dict[Target, dict[int, dict[Key, float]]]


class Period(NamedTuple):
    start: float
    step: float
    steps: int

    @classmethod
    def between(cls, start: datetime, end: datetime, step_seconds: float | None) -> "Period":
        seconds = end.timestamp() - start.timestamp()
        if seconds < 1:
            raise InputError("--to must be after --from; `--for 2026-03` takes a whole month or day")
        if step_seconds and step_seconds < 1:
            raise InputError("--step must be at least 1s")
        steps = math.ceil(seconds / (step_seconds or max(60, seconds / _USUAL_STEPS)))
        if steps > MAX_STEPS:
            raise InputError(f"that is more than the limit of {MAX_STEPS:,} steps; give a longer --step")
        return cls(start.timestamp(), seconds / steps, steps)

    def time(self, step: int) -> str:
        return timestamp(round(self.start + step * self.step))


class Outage(NamedTuple):
    start: str
    end: str
    is_stale: bool
    cluster: str


class History:
    def __init__(self, query: RangeQuery, period: Period) -> None:
        self._query, self._period = query, period
        self._ticks_per_step = max(1, min(math.ceil(period.step / 60), MAX_STEPS // period.steps))
        self._ticks = Period(period.start, period.step / self._ticks_per_step, period.steps * self._ticks_per_step)
        # A scrape from before the period may stand for its start.
        self._steps_before = math.ceil(_MAX_AGE_SECONDS / period.step)
        self._scrapes: dict[Target, dict[int, float]] = defaultdict(dict)
        for _, target, step, count in self._over_steps(f"count_over_time({series.STALE}[{{}}])"):
            self._scrapes[target][step] = count
        # Until one of several clusters has been read, its scrapes have no figures, and are no part of a mean.
        with_figures = f'sum without(code,severity) (count_over_time({series.FINDINGS}{{code="overcommitted"}}[{{}}]))'
        for _, target, step, count in self._over_steps(with_figures):
            self._scrapes[target][step] = count
        # By target and tick: 2 if it was stale, plus 1 if it was incomplete.
        self._states = self._read_states()
        # Clusters that nothing but their figures tells apart.
        self.unlabelled: list[str] = []
        self._best = {name: self._choose(targets) for name, targets in self._clusters().items()}

    @property
    def is_empty(self) -> bool:
        return not self._states

    @property
    def was_incomplete(self) -> bool:
        return any(state == 1 for best in self._best.values() for state, _ in best.values())

    def hours(self, metric: str, keep: Sequence[str]) -> dict[Key, float]:
        """The GPU-hours of a metric, by the labels in `keep`."""
        means, found = self._means(metric, keep), defaultdict[Key, float](float)
        for best in self._best.values():
            shown = Counter((each[1], self._last_scraped(each[1], tick)) for tick, each in best.items() if each[0] < 2)
            for (target, step), ticks in shown.items():
                for key, mean in means[target].get(step, {}).items():
                    found[key] += mean * ticks * self._ticks.step / 3600
        return found

    def outages(self) -> Iterator[Outage]:
        for cluster, best in sorted(self._best.items()) or [("", {})]:
            states = [best[tick][0] // 2 if tick in best else None for tick in range(self._ticks.steps)]
            for state, group in groupby(range(self._ticks.steps), key=states.__getitem__):
                if state != 0:
                    ticks = list(group)
                    yield Outage(self._ticks.time(ticks[0]), self._ticks.time(ticks[-1] + 1), state == 1, cluster)

    def _read_states(self) -> dict[Target, dict[int, float]]:
        window = f"[{max(_MAX_AGE_SECONDS, math.ceil(self._ticks.step))}s]"
        state = f"2 * last_over_time({series.STALE}{window}) + 1 - last_over_time({series.COMPLETE}{window})"
        found: dict[Target, dict[int, float]] = defaultdict(dict)
        middle = self._ticks.start + self._ticks.step / 2
        for _, target, tick, value in self._points(state, middle, self._ticks.step, self._ticks.steps):
            found[target][tick] = value
        return found

    def _choose(self, targets: Sequence[Target]) -> dict[int, tuple[float, Target]]:
        """For each tick, the best state and a replica in it. One that was scraped in that step is preferred."""
        ranks: dict[int, tuple[float, bool, Target]] = {}
        for target in targets:
            for tick, state in self._states[target].items():
                rank = state, tick // self._ticks_per_step not in self._scrapes[target], target
                ranks[tick] = min(ranks.get(tick, rank), rank)
        return {tick: (state, target) for tick, (state, _, target) in ranks.items()}

    def _last_scraped(self, target: Target, tick: int) -> int:
        step = tick // self._ticks_per_step
        earlier = range(step, step - self._steps_before - 2, -1)
        return next((each for each in earlier if each in self._scrapes[target]), step)

    def _clusters(self) -> dict[str, list[Target]]:
        """By a `cluster` label, then by the UID that `serve` exports, and last by whether their figures agree."""
        uids = {
            target: labels.get(series.CLUSTER_LABEL, "")
            for labels, target, _, _ in self._over_steps(f"count_over_time({series.CLUSTER}[{{}}])")
        }
        groups: list[list[Target]] = []
        figures: list[_Means] = []

        def is_same(one: Target, other: Target) -> bool | None:
            """None where the two never ran at once."""
            if dict(one).get("cluster") != dict(other).get("cluster"):
                return False
            if uids.get(one) and uids.get(other):
                return uids[one] == uids[other]
            if "cluster" in dict(one):
                return True
            ticks = (tick for tick, state in self._states[one].items() if state == self._states[other].get(tick) == 0)
            steps = (
                {tick // self._ticks_per_step for tick in ticks}
                & self._scrapes[one].keys()
                & self._scrapes[other].keys()
            )
            if steps and not figures:
                figures.extend(
                    (self._means(series.GPUS, ["model"]), self._means(series.ALLOCATED, series.HOLDER_LABELS))
                )
            return all(_agree(each[one], each[other], steps) for each in figures) if steps else None

        for target in sorted(self._states, key=lambda each: (min(self._states[each]), each)):
            verdicts = [({is_same(target, other) for other in group}, group) for group in groups]
            fitting = [
                group for found, group in sorted(verdicts, key=lambda each: True not in each[0]) if False not in found
            ]
            if fitting:
                fitting[0].append(target)
            else:
                groups.append([target])
        return self._named(groups, uids)

    def _named(self, groups: list[list[Target]], uids: Mapping[Target, str]) -> dict[str, list[Target]]:
        labels = [dict(group[0]).get("cluster", "") for group in groups]
        named = {}
        for label, group in zip(labels, groups, strict=True):
            name = label
            if labels.count(label) > 1:
                name = next(filter(None, map(uids.get, group)), "")
                if not name:
                    self.unlabelled.append(name := ",".join(f"{key}={value}" for key, value in group[0]))
            named[f"{label} ({name})" if label not in ("", name) else name] = group
        return named

    def _means(self, metric: str, keep: Sequence[str]) -> _Means:
        """A series that a scrape lacks is 0 there, so the divisor is the number of scrapes."""
        dropped = ",".join(sorted(_OWN_LABELS - {"__name__", *keep}))
        found: _Means = defaultdict(lambda: defaultdict(dict))
        for labels, target, step, total in self._over_steps(f"sum without({dropped}) (sum_over_time({metric}[{{}}]))"):
            if scrapes := self._scrapes[target].get(step):
                found[target][step][tuple(labels.get(name, "") for name in keep)] = total / scrapes
        return found

    def _over_steps(self, template: str) -> Iterator[tuple[dict[str, str], Target, int, float]]:
        """Each window ends a millisecond before its step does, since stores differ on a sample at its very start."""
        start, step, steps = self._period
        before, expression = self._steps_before, template.replace("[{}]", f"[{round(step * 1000)}ms]")
        for labels, target, at, value in self._points(
            expression, start + (1 - before) * step - 0.001, step, steps + before
        ):
            yield labels, target, at - before, value

    def _points(
        self, expression: str, first: float, step: float, count: int
    ) -> Iterator[tuple[dict[str, str], Target, int, float]]:
        for labels, values in self._query(expression, first, step, count):
            target = tuple(sorted(item for item in labels.items() if item[0] not in _OWN_LABELS))
            yield from ((labels, target, round((at - first) / step), value) for at, value in values)


def _agree(one: Mapping[int, Mapping[Key, float]], other: Mapping[int, Mapping[Key, float]], steps: set[int]) -> bool:
    """Replicas are scraped seconds apart, so theirs differ only a little. The tenth that is allowed is a guess."""
    apart = total = 0.0
    for step in steps:
        first, second = one.get(step, {}), other.get(step, {})
        for key in first.keys() | second.keys():
            apart += abs(first.get(key, 0) - second.get(key, 0))
            total += max(first.get(key, 0), second.get(key, 0))
    # In the moment of a hand-over, one job that starts or ends makes a large difference.
    return apart <= total * (0.1 + 1 / len(steps) if len(steps) > 2 else 0.6)
