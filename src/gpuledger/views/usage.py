"""`usage`: GPU-hours over a period, from the series that `serve` exported."""

import math
from collections.abc import Iterator, Mapping
from itertools import groupby

from gpuledger.ledger.wording import listing
from gpuledger.telemetry import series
from gpuledger.views.history import History, Period, RangeQuery
from gpuledger.views.result import Result, View

GROUPINGS = ("namespace", "workload", "model")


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


def usage(query: RangeQuery, period: Period, *, by: str, namespace: str | None, prices: Mapping[str, float]) -> Usage:
    history = History(query, period)
    keep = series.HOLDER_LABELS if by == "workload" else ("workload_namespace", "model")
    states = history.hours(series.GPUS, ["state"])
    held, measured, idle = (history.hours(each, keep) for each in (series.ALLOCATED, series.MEASURED, series.IDLE))
    allocated = states["allocated",]
    gaps = [
        UsageGap(
            start=start, end=end, reason="the ledger was stale" if is_stale else "no data", cluster=cluster or None
        )
        for start, end, is_stale, cluster in history.outages()
    ]

    doubts = []
    if history.is_empty:
        doubts.append(f"Prometheus has no {series.STALE} in this period; does it scrape `gpuledger serve`?")
    if history.was_incomplete:
        doubts.append("for part of the period the ledger was incomplete, so some hours are `unknown`")
    if history.unlabelled:
        doubts.append(
            f"{listing(history.unlabelled)} show different figures at the same time, so they are added up as "
            "different clusters; give each cluster's series a `cluster` label"
        )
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
