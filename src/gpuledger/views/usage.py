"""`usage`: GPU-hours over a period, from the series that `serve` exported.

Each step of the period takes all its figures from one scrape of one replica. So two replicas do not double anything,
and the hours add up to the capacity just as the books do.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import NamedTuple, TypeAlias

from gpuledger.errors import InputError
from gpuledger.telemetry import series
from gpuledger.views.result import Result, View

GROUPINGS = ("namespace", "workload", "model")
MAX_STEPS = 100_000
_USUAL_STEPS = 1440
# Prometheus would stretch a sample over 5 minutes. Past this age, or a step if that is longer, it is a gap.
_MAX_AGE_SECONDS = 120
_OWN_LABELS = frozenset({*series.GPU_LABELS, *series.HOLDER_LABELS, "__name__"})

# Takes an expression, the first time, the step and the number of steps.
RangeQuery: TypeAlias = Callable[[str, float, float, int], Sequence[tuple[dict[str, str], list[tuple[float, float]]]]]
_Replica: TypeAlias = frozenset[tuple[str, str]]


class UsageRow(View, frozen=True, kw_only=True):
    name: str
    kind: str
    gpu_hours: float
    # The part of gpuHours that had a utilisation, and the part of that which was idle; None if none had.
    measured_gpu_hours: float
    idle_gpu_hours: float | None
    # None without a price for each of its models.
    cost: float | None
    idle_cost: float | None


class UsageTotals(View, frozen=True, kw_only=True):
    """In GPU-hours, outside the gaps."""

    gpus: float
    allocated: float
    free: float
    unavailable: float
    unknown: float


class UsageGap(View, frozen=True, kw_only=True, rename={"start": "from", "end": "to"}):
    start: str
    end: str
    reason: str
    cluster: str | None


class Usage(Result, frozen=True, kw_only=True):
    by: str
    step_seconds: float
    totals: UsageTotals
    rows: list[UsageRow]
    gaps: list[UsageGap]


class Period(NamedTuple):
    start: float
    step: float
    steps: int

    @classmethod
    def between(cls, start: datetime, end: datetime, step_seconds: float | None) -> "Period":
        seconds = (end - start).total_seconds()
        if seconds < 1:
            raise InputError("--to must be after --from")
        if step_seconds and step_seconds < 1:
            raise InputError("--step must be at least 1s")
        steps = math.ceil(seconds / (step_seconds or max(60, seconds / _USUAL_STEPS)))
        if steps > MAX_STEPS:
            raise InputError(f"that is more than the limit of {MAX_STEPS:,} steps; give a longer --step")
        return cls(start.timestamp(), seconds / steps, steps)

    def time(self, step: int) -> str:
        return f"{datetime.fromtimestamp(round(self.start + step * self.step), UTC):%Y-%m-%dT%H:%M:%SZ}"


def usage(query: RangeQuery, period: Period, *, by: str, namespace: str | None, prices: Mapping[str, float]) -> Usage:
    def points(expression: str) -> Iterator[tuple[dict[str, str], _Replica, int, float]]:
        """Each step is read at its middle."""
        middle = period.start + period.step / 2
        for labels, values in query(expression, middle, period.step, period.steps):
            replica = frozenset(item for item in labels.items() if item[0] not in _OWN_LABELS)
            yield from ((labels, replica, round((at - middle) / period.step), value) for at, value in values)

    # By cluster and step: whether the best replica was stale, whether incomplete, and which it was.
    best: dict[tuple[str, int], tuple[float, float, list[tuple[str, str]]]] = {}
    recent = f"(time() - timestamp({series.STALE}) <= {max(_MAX_AGE_SECONDS, period.step):.0f})"
    for labels, replica, step, value in points(f"(2 * {series.STALE} + 1 - {series.COMPLETE}) and {recent}"):
        key, rank = (labels.get("cluster", ""), step), (value // 2, value % 2, sorted(replica))
        best[key] = min(best.get(key, rank), rank)
    chosen = {(frozenset(replica), step) for (_, step), (stale, _, replica) in best.items() if not stale}

    def hours(metric: str, keep: Sequence[str], *, strict: bool) -> dict[tuple[str, ...], float]:
        own = sorted(_OWN_LABELS - {"__name__"})
        # Without stale markers, a series that has ended would linger for 5 minutes.
        same_scrape = f"timestamp({metric}) == ignoring({','.join(own)}) group_left() timestamp({series.STALE})"
        dropped = ",".join(name for name in own if name not in keep)
        found: dict[tuple[str, ...], float] = defaultdict(float)
        selected = f"{metric} and ({same_scrape})" if strict else metric
        for labels, replica, step, value in points(f"sum without({dropped}) ({selected})"):
            if (replica, step) in chosen:
                found[tuple(labels.get(name, "") for name in keep)] += value * period.step / 3600
        return found

    keep = series.HOLDER_LABELS if by == "workload" else ("workload_namespace", "model")
    states = hours(series.GPUS, ["state"], strict=True)
    # timestamp() is slow on many series, so it is used on the holders only if one of them lingers.
    held, allocated = hours(series.ALLOCATED, keep, strict=False), states["allocated",]
    if strict := not math.isclose(sum(held.values()), allocated, rel_tol=1e-9):
        held = hours(series.ALLOCATED, keep, strict=True)
    measured, idle = (hours(metric, keep, strict=strict) for metric in (series.MEASURED, series.IDLE))
    gaps = list(_gaps(period, {key: rank[0] for key, rank in best.items()}))
    doubts = []
    if not best:
        doubts.append(f"Prometheus has no {series.STALE} in this period; does it scrape `gpuledger serve`?")
    if any(incomplete and not stale for stale, incomplete, _ in best.values()):
        doubts.append("for part of the period the ledger was incomplete, so some hours are `unknown`")
    if not math.isclose(in_rows := sum(held.values()), allocated, rel_tol=1e-6):
        doubts.append(f"the holders add up to {in_rows:,.2f} GPU-hours, but {allocated:,.2f} were allocated")
    models = {key[-1] for key in held if namespace in (None, key[0])}
    unpriced = sorted(model for model in models if prices and model.lower() not in prices and "*" not in prices)
    return Usage(
        complete=not (gaps or doubts),
        warnings=doubts + [f"a row has no cost if it held {model!r}, which has no --price" for model in unpriced],
        by=by,
        step_seconds=period.step,
        totals=UsageTotals(gpus=sum(states.values()), **{state: states[state,] for state in series.STATES}),
        rows=list(_rows(by, namespace, prices, held, measured, idle)),
        gaps=gaps,
    )


def _rows(
    by: str, namespace: str | None, prices: Mapping[str, float], *figures: dict[tuple[str, ...], float]
) -> Iterator[UsageRow]:
    """A key starts with the namespace and ends with the model."""
    held, measured, idle = figures

    def row_of(key: tuple[str, ...]) -> tuple[str, str]:
        if by == "workload":
            return f"{key[0]}/{key[2]}", key[1]
        return (key[0], "Namespace") if by == "namespace" else (key[-1], "Model")

    def cost(hours: dict[tuple[str, ...], float], keys: list[tuple[str, ...]]) -> float | None:
        rates = [prices.get(key[-1].lower(), prices.get("*")) for key in keys]
        return None if None in rates else sum(hours[key] * (rate or 0) for key, rate in zip(keys, rates, strict=True))

    for (name, kind), group in groupby(sorted((k for k in held if namespace in (None, k[0])), key=row_of), key=row_of):
        keys = list(group)
        seen = sum(measured[key] for key in keys)
        yield UsageRow(
            name=name,
            kind=kind,
            gpu_hours=sum(held[key] for key in keys),
            measured_gpu_hours=seen,
            idle_gpu_hours=sum(idle[key] for key in keys) if seen else None,
            cost=cost(held, keys),
            idle_cost=cost(idle, keys) if seen else None,
        )


def _gaps(period: Period, stale: Mapping[tuple[str, int], float]) -> Iterator[UsageGap]:
    reasons = {None: "no data", 1: "the ledger was stale"}
    for cluster in sorted({cluster for cluster, _ in stale} or {""}):
        states = [stale.get((cluster, step)) for step in range(period.steps)]
        for state, group in groupby(range(period.steps), key=states.__getitem__):
            steps = list(group)
            if state != 0:
                start, end = period.time(steps[0]), period.time(steps[-1] + 1)
                yield UsageGap(
                    start=start, end=end, reason=reasons[None if state is None else 1], cluster=cluster or None
                )
