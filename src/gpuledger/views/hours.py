"""GPU-hours in one period, read from the series that `serve` exported or from a run of snapshots."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, TypeAlias

from gpuledger.cluster.nodes import Namespace
from gpuledger.cluster.times import timestamp
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.telemetry import series
from gpuledger.views.groupings import NONE, Grouping
from gpuledger.views.history import History, Period, RangeQuery
from gpuledger.views.holdings import held_cards

UNKNOWN = "(unknown)"
# A lone snapshot says nothing of how often they are taken.
_LONE_SNAPSHOT_SECONDS = 3600
# So many pauses in a row show a pace. The number is a guess.
_PAUSES_OF_A_PACE = 5


class HoursKey(NamedTuple):
    name: str
    kind: str
    namespace: str
    model: str


ByKey: TypeAlias = dict[HoursKey, float]


class Uncounted(NamedTuple):
    start: str
    end: str
    reason: str
    cluster: str = ""


class Hours(NamedTuple):
    # By state.
    totals: dict[str, float]
    held: ByKey
    measured: ByKey
    idle: ByKey
    gaps: list[Uncounted]
    doubts: list[str]


def hours_in_prometheus(query: RangeQuery, by: str, period: Period) -> Hours:
    history = History(query, period)
    totals = {state: hours for (state,), hours in history.hours(series.GPUS, ["state"]).items()}
    held, measured, idle = (_by_key(history, by, figure) for figure in range(3))
    gaps = [
        Uncounted(start, end, "the ledger was stale" if is_stale else "no data", cluster)
        for start, end, is_stale, cluster in history.outages()
    ]
    doubts = []
    if history.was_incomplete:
        doubts.append("for part of the period the ledger was incomplete, so some hours are `unknown`")
    if history.unlabelled:
        doubts.append(
            f"{listing(history.unlabelled)} show different figures at the same time, so they are added up as "
            "different clusters; give each cluster's series a `cluster` label"
        )
    allocated, in_rows = totals.get("allocated", 0), sum(held.values())
    if not math.isclose(in_rows, allocated, rel_tol=1e-6):
        if by.partition("=")[0] in ("queue", "label") and in_rows < allocated:
            held[HoursKey(UNKNOWN, "", "", "")] = allocated - in_rows
            doubts.append(f"hours from when `serve` exported no queues or labels are under {UNKNOWN}")
        else:
            doubts.append(f"the holders add up to {in_rows:,.2f} GPU-hours, but {allocated:,.2f} were allocated")
    return Hours(totals, held, measured, idle, gaps, doubts)


def _by_key(history: History, by: str, figure: int) -> ByKey:
    """`figure` is the position of allocated, measured or idle."""
    found: ByKey = defaultdict(float)
    of_holders = (series.ALLOCATED, series.MEASURED, series.IDLE)[figure]
    if by == "workload":
        for (namespace, kind, name, model), hours in history.hours(of_holders, series.HOLDER_LABELS).items():
            found[HoursKey(f"{namespace}/{name}", kind, namespace, model)] += hours
    elif by in ("namespace", "model"):
        for (namespace, model), hours in history.hours(of_holders, ("workload_namespace", "model")).items():
            found[HoursKey(namespace if by == "namespace" else model, by.title(), namespace, model)] += hours
    else:
        for (namespace, queue, model), hours in history.hours(series.BY_QUEUE[figure], series.QUEUE_LABELS).items():
            found[HoursKey(*((queue, "Queue") if by == "queue" else (NONE, "Label")), namespace, model)] += hours
    if by.startswith("label="):
        selector = f"{series.BY_LABEL[figure]}{{label_key={json.dumps(by.removeprefix('label='))}}}"
        for (namespace, _, value, model), hours in history.hours(selector, series.LABEL_LABELS).items():
            found[HoursKey(value, "Label", namespace, model)] += hours
            found[HoursKey(NONE, "Label", namespace, model)] -= hours
    # What is left of a difference between equal sums is no row.
    return {key: hours for key, hours in found.items() if hours > 1e-6 or (hours >= 0 and key.name != NONE)}


class Count(NamedTuple):
    """What one snapshot shows, in cards."""

    at: float
    totals: dict[str, float]
    held: ByKey
    is_complete: bool
    # The UID of kube-system, or "" if the file lacks it.
    cluster: str

    @classmethod
    def of(cls, books: Books, at: float, by: str, profiles: Sequence[SchedulerProfile]) -> "Count":
        grouping, held = Grouping(books, by, profiles), defaultdict[HoursKey, float](float)
        for holder, model, share, *_ in held_cards(books, None, None):
            name, kind = (model, "Model") if by == "model" else grouping.row_of(holder)
            held[HoursKey(name, "Queue" if by == "queue" else kind, holder.metadata.namespace, model)] += float(share)
        totals = {state: float(getattr(books.counts, state)) for state in series.STATES}
        system = books.snapshot.table(Namespace).get("kube-system")
        return cls(at, totals, held, books.complete, system.metadata.uid if system else "")


class Snapshots:
    """Each stands until the next. After a pause of over twice the usual one, it stands only for the usual one.

    The usual pause is that of all of them, or a longer one that was kept up around this snapshot.
    """

    def __init__(self, counts: Sequence[Count]) -> None:
        counts = sorted(counts, key=lambda each: each.at)
        for first, second in pairwise(counts):
            if first.at == second.at and first != second:
                raise InputError(f"two snapshots of {timestamp(first.at)} differ; give one cluster's at a time")
        turns = [uid for uid, _ in groupby(each.cluster for each in counts if each.cluster)]
        if len(turns) > len(set(turns)):
            raise InputError(
                "these are snapshots of two clusters, as the UIDs of kube-system differ; give one cluster's at a time"
            )
        counts = list({each.at: each for each in counts}.values())
        pauses = [second.at - first.at for first, second in pairwise(counts)]
        self.usual_seconds = statistics.median_low(pauses) if pauses else _LONE_SNAPSHOT_SECONDS
        self._spans: list[tuple[Count, float]] = []
        for at, count in enumerate(counts):
            runs = (
                pauses[start : start + _PAUSES_OF_A_PACE] for start in range(max(0, at - _PAUSES_OF_A_PACE), at + 1)
            )
            paces = (min(each) for each in runs if len(each) == _PAUSES_OF_A_PACE)
            usual, until = max([self.usual_seconds, *paces]), counts[at + 1].at if at < len(pauses) else math.inf
            self._spans.append((count, until if until - count.at <= 2 * usual else count.at + usual))

    def hours(self, period: Period) -> Hours:
        start, end = period.start, period.start + period.step * period.steps
        found = Hours(defaultdict(float), defaultdict(float), {}, {}, [], [])
        reached = start
        for count, until in self._spans:
            since, until = max(start, count.at), min(end, until)
            if since < until:
                found.gaps.extend(
                    [Uncounted(timestamp(reached), timestamp(since), "no snapshot")] if since > reached else []
                )
                reached = until
                for state, cards in count.totals.items():
                    found.totals[state] += cards * (until - since) / 3600
                for key, cards in count.held.items():
                    found.held[key] += cards * (until - since) / 3600
                found.doubts.extend(
                    [] if count.is_complete else ["some snapshots are incomplete, so some hours are `unknown`"]
                )
        found.gaps.extend(
            [Uncounted(timestamp(reached), timestamp(round(end)), "no snapshot")] if end - reached >= 1 else []
        )
        return found
