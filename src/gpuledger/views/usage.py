"""`usage`: GPU-hours over a period, by holder, and what they cost."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import TypeVar

from msgspec import UNSET, UnsetType, field
from msgspec.structs import replace

from gpuledger.catalog.vendor import names_model
from gpuledger.errors import suggestion
from gpuledger.policy.prices import ANY_MODEL, Prices
from gpuledger.telemetry import series
from gpuledger.views.history import Period
from gpuledger.views.hours import ByKey, Hours, HoursKey
from gpuledger.views.result import Result, View

GROUPINGS = ("namespace", "workload", "model", "queue")
K = TypeVar("K")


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


class UsagePeriod(View, frozen=True, kw_only=True, rename={"start": "from", "end": "to"}):
    start: str
    end: str
    totals: UsageTotals
    rows: list[UsageRow]


class Usage(
    Result,
    frozen=True,
    kw_only=True,
):
    by: str
    # In the time zone that was asked for.
    start: str = field(name="from")
    end: str = field(name="to")
    step_seconds: float
    currency: str
    totals: UsageTotals
    rows: list[UsageRow]
    gaps: list[UsageGap]
    # The same for each day, week or month, where that was asked for.
    periods: list[UsagePeriod] | UnsetType = UNSET


def usage(
    read: Callable[[Period], Hours],
    edges: Sequence[datetime],
    *,
    by: str,
    namespace: str | None,
    prices: Prices,
    step_seconds: float | None = None,
    with_periods: bool = False,
) -> Usage:
    """`edges` are the start, the times at which the period is cut, and the end."""
    step = Period.between(edges[0], edges[-1], step_seconds).step
    parts = [read(Period.between(start, end, max(1, step))) for start, end in pairwise(edges)]
    held, measured, idle = (_summed([getattr(each, name) for each in parts]) for name in ("held", "measured", "idle"))
    whole = Hours(_summed([each.totals for each in parts]), held, measured, idle, [], [])
    doubts, gaps = list(dict.fromkeys(doubt for each in parts for doubt in each.doubts)), _joined_gaps(parts)
    return Usage(
        complete=not (gaps or doubts),
        warnings=doubts
        + list(_price_warnings(prices, {key.model for key in held if namespace in (None, key.namespace)})),
        by=by,
        start=edges[0].isoformat(timespec="seconds"),
        end=edges[-1].isoformat(timespec="seconds"),
        step_seconds=step,
        currency=prices.currency,
        totals=_totals(whole),
        rows=list(_rows(whole, namespace, prices)),
        gaps=gaps,
        periods=[
            UsagePeriod(
                start=start.isoformat(timespec="seconds"),
                end=end.isoformat(timespec="seconds"),
                totals=_totals(each),
                rows=list(_rows(each, namespace, prices)),
            )
            for (start, end), each in zip(pairwise(edges), parts, strict=True)
        ]
        if with_periods
        else UNSET,
    )


def _summed(many: Sequence[Mapping[K, float]]) -> dict[K, float]:
    found: dict[K, float] = defaultdict(float)
    for each in many:
        for key, hours in each.items():
            found[key] += hours
    return found


def _totals(hours: Hours) -> UsageTotals:
    return UsageTotals(
        gpus=sum(hours.totals.values(), 0.0), **{each: hours.totals.get(each, 0.0) for each in series.STATES}
    )


def _joined_gaps(parts: Sequence[Hours]) -> list[UsageGap]:
    """One that runs over the edge of a day is one gap."""
    gaps: list[UsageGap] = []
    for start, end, reason, cluster in sorted(
        (gap for each in parts for gap in each.gaps), key=lambda e: (e.cluster, e.start)
    ):
        if gaps and (gaps[-1].end, gaps[-1].reason, gaps[-1].cluster) == (start, reason, cluster or None):
            gaps[-1] = replace(gaps[-1], end=end)
        else:
            gaps.append(UsageGap(start=start, end=end, reason=reason, cluster=cluster or None))
    return gaps


def _price_warnings(prices: Prices, models: set[str]) -> Iterator[str]:
    """A price that fits no model is worth a word only if it looks like a slip, since a price list may cover more."""
    for name in prices.gpus:
        is_used = name == ANY_MODEL or any(names_model(name, model) for model in models)
        if not is_used and (hint := suggestion(name, models)):
            yield f"no model is called {name!r}{hint}"
    for model in sorted(model for model in models if model and prices.gpus and prices.of_gpu(model) is None):
        yield f"a row has no cost if it held {model!r}, which has no --price, or two"


def _rows(hours: Hours, namespace: str | None, prices: Prices) -> Iterator[UsageRow]:
    rates = {model: prices.of_gpu(model) if model else None for model in {key.model for key in hours.held}}
    groups: dict[tuple[str, str], list[HoursKey]] = defaultdict(list)
    for key in sorted(key for key in hours.held if namespace in (None, key.namespace)):
        groups[key.name, key.kind].append(key)

    def cost(figures: ByKey, keys: list[HoursKey]) -> float | None:
        priced = [figures.get(key, 0) * rate for key in keys if (rate := rates[key.model]) is not None]
        return sum(priced) if len(priced) == len(keys) else None

    for (name, kind), keys in groups.items():
        seen = sum(hours.measured.get(key, 0.0) for key in keys)
        yield UsageRow(
            name=name,
            kind=kind,
            gpu_hours=sum(hours.held[key] for key in keys),
            measured_gpu_hours=seen,
            idle_gpu_hours=sum(hours.idle.get(key, 0.0) for key in keys) if seen else None,
            cost=cost(hours.held, keys),
            idle_cost=cost(hours.idle, keys) if seen else None,
        )


def short_time(text: str) -> str:
    """A time of the result as people write it, in its own zone."""
    return text[:16].replace("T", " ").removesuffix(" 00:00")
