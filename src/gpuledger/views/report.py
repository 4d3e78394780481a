"""`report`: the books, added up by hardware or by holder."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import parse_selector
from gpuledger.errors import InputError, suggestion
from gpuledger.ledger.books import Books, Waiting
from gpuledger.ledger.entries import Counts, Holder, Holding, Line, add_up
from gpuledger.ledger.findings import Finding
from gpuledger.ledger.queued import Queued
from gpuledger.ledger.site import Account
from gpuledger.policy.queue_names import QueueName
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.telemetry.join import Measurements, Telemetry
from gpuledger.views.check import nodes_matching, relevant_findings
from gpuledger.views.groupings import Grouping, RowKey
from gpuledger.views.measured import Measured, columns, measure, telemetry_warnings
from gpuledger.views.result import ClusterStatus, Result, View

HARDWARE_GROUPINGS = ("model", "node", "device", "cluster")
HOLDER_GROUPINGS = ("namespace", "workload", "pod", "queue")


class Totals(View, frozen=True, kw_only=True):
    gpus: Exact
    allocated: Exact
    free: Exact
    unavailable: Exact
    unknown: Exact
    pending: Exact
    queued: Exact


class ReportRow(Measured, frozen=True, kw_only=True):
    name: str
    # Present only where several clusters are read, and the row is about one of them.
    cluster: str | UnsetType = UNSET


class HardwareRow(ReportRow, frozen=True, kw_only=True):
    gpus: Exact
    allocated: Exact
    free: Exact
    unavailable: Exact
    unknown: Exact
    # False where the number of cards had to be inferred.
    exact: bool
    # The part of `allocated` that the chosen namespace holds. Present only when one is chosen.
    in_namespace: Exact | UnsetType = UNSET


class ModelRow(HardwareRow, frozen=True, kw_only=True):
    vendor: str
    nodes: int
    largest_free_block: int


class NodeRow(HardwareRow, frozen=True, kw_only=True):
    models: list[str]
    state: str


class DeviceRow(HardwareRow, frozen=True, kw_only=True):
    node: str
    vendor: str
    model: str
    holders: list[str]


class ClusterRow(HardwareRow, frozen=True, kw_only=True):
    nodes: int
    largest_free_block: int
    pending: Exact
    queued: Exact


class HolderRow(ReportRow, frozen=True, kw_only=True):
    # The kind of the object that `name` is; "Label"; or whose queue it is: Kueue, KAI or Volcano.
    kind: str
    allocated: Exact
    pending: Exact
    queued: Exact
    # What it holds of each model.
    models: dict[str, Exact]
    nodes: list[str]


class QueueRow(HolderRow, frozen=True, kw_only=True):
    # In cards: what it is sure to get, and the most with what it may borrow. None where there is no such bound.
    quota: Exact | None
    limit: Exact | None
    parent: str | None


AnyHardwareRow: TypeAlias = ModelRow | NodeRow | DeviceRow | ClusterRow
Row: TypeAlias = AnyHardwareRow | HolderRow
_ROW_TYPES: dict[str, type[ReportRow]] = {
    "model": ModelRow,
    "node": NodeRow,
    "device": DeviceRow,
    "cluster": ClusterRow,
    "queue": QueueRow,
}


class Report(Result, frozen=True, kw_only=True):
    by: str
    totals: Totals
    rows: list[Row]
    findings: list[Finding]
    clusters: list[ClusterStatus] | UnsetType = UNSET


def row_type_of(by: str) -> type[ReportRow]:
    return _ROW_TYPES.get(by, HolderRow)


def totals_of(counts: Counts, waiting: Iterable[Waiting], queued: Iterable[Queued]) -> Totals:
    return Totals(**asdict(counts), pending=sum(e.gpus for e in waiting), queued=sum(e.gpus for e in queued))


def check_grouping(by: str) -> None:
    if by not in HARDWARE_GROUPINGS + HOLDER_GROUPINGS and not (by.startswith("label=") and by != "label="):
        known = HARDWARE_GROUPINGS + HOLDER_GROUPINGS
        advice = f"; use {', '.join(known)} or label=KEY"
        raise InputError(f"cannot group by {by!r}{suggestion(by, known) or advice}")


def report(
    books: Books,
    *,
    by: str = "model",
    namespace: str | None = None,
    selector: str | None = None,
    telemetry: Telemetry | None = None,
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
    cluster: str = "cluster",
    with_findings: bool = True,
) -> Report:
    """`selector` picks nodes when grouping by hardware, and pods otherwise. Only picking nodes changes the totals."""
    check_grouping(by)
    accounts, counts, nodes = books.accounts, books.counts, None
    measurements = measure(books, telemetry)
    rows: list[Row]
    if by in HARDWARE_GROUPINGS:
        if (nodes := nodes_matching(books, selector)) is not None:
            accounts = {site: account for site, account in accounts.items() if site in nodes}
            counts = add_up(account.counts for account in accounts.values())
        rows = [
            row
            for row in _HardwareRows(books, accounts, namespace, measurements).by(by, cluster)
            if by == "cluster" or (row.gpus and row.in_namespace != 0)
        ]
    else:
        rows = list(holder_rows(books, by, namespace, selector, measurements if by == "pod" else None, profiles))
    return Report(
        complete=books.complete,
        warnings=books.warnings + telemetry_warnings(telemetry, measurements),
        by=by,
        totals=totals_of(counts, books.waiting, books.queued),
        rows=sorted(rows, key=lambda row: row.name),
        findings=relevant_findings(books, namespace, nodes, telemetry, measurements) if with_findings else [],
    )


class _HardwareRows:
    def __init__(
        self, books: Books, accounts: Mapping[str, Account], namespace: str | None, measurements: Measurements | None
    ) -> None:
        self._measurements = measurements
        self._books, self._nodes = books, books.snapshot.nodes
        self._accounts = accounts
        self._in_namespace: dict[str, Exact] | None = None
        if namespace is not None:
            self._in_namespace = defaultdict(int)
            for account in accounts.values():
                for holding in account.holdings:
                    if holding.holder.metadata.namespace == namespace:
                        self._in_namespace[holding.line] += holding.share

    def by(self, grouping: str, cluster: str) -> Iterator[AnyHardwareRow]:
        if grouping == "cluster":
            return iter([self._as_one(cluster)])
        return {"model": self._by_model, "node": self._by_node, "device": self._by_device}[grouping]()

    def _as_one(self, name: str) -> ClusterRow:
        accounts = [each for each in self._accounts.values() if each.lines]
        return ClusterRow(
            name=name,
            nodes=len(accounts),
            largest_free_block=max((each for account in accounts for each in account.whole_free.values()), default=0),
            pending=sum(each.gpus for each in self._books.waiting),
            queued=sum(each.gpus for each in self._books.queued),
            **self._figures([line for account in accounts for line in account.lines]),
        )

    def _figures(self, lines: list[Line]) -> dict[str, Any]:
        figures = asdict(add_up(line.counts for line in lines))
        if self._in_namespace is not None:
            figures["in_namespace"] = sum(self._in_namespace.get(line.name, 0) for line in lines)
        return figures | {"exact": all(line.exact for line in lines)}

    def _by_model(self) -> Iterator[AnyHardwareRow]:
        lines: dict[str, list[Line]] = defaultdict(list)
        blocks: dict[str, dict[str, int]] = defaultdict(dict)
        for site, account in self._accounts.items():
            for line in account.lines:
                lines[line.model].append(line)
                blocks[line.model][site] = account.whole_free[line.model]
        for model, group in lines.items():
            yield ModelRow(
                name=model,
                vendor=group[0].vendor,
                nodes=len(blocks[model]),
                largest_free_block=max(blocks[model].values()),
                **self._figures(group),
            )

    def _by_node(self) -> Iterator[AnyHardwareRow]:
        for site, account in self._accounts.items():
            state = node.state if (node := self._nodes.get(site)) else ""
            models = sorted({line.model for line in account.lines})
            yield NodeRow(
                name=site,
                models=models,
                state=state,
                **self._figures(account.lines),
                **columns(self._measurements.of_node(site) if self._measurements else None),
            )

    def _by_device(self) -> Iterator[AnyHardwareRow]:
        for site, account in self._accounts.items():
            holders = defaultdict(set)
            for holding in account.holdings:
                holders[holding.line].add(str(holding.holder.ref))
            for line in account.lines:
                yield DeviceRow(
                    name=line.name,
                    node=site,
                    vendor=line.vendor,
                    model=line.model,
                    holders=sorted(holders[line.name]),
                    **self._figures([line]),
                    **columns(self._measurements.of_line(site, line) if self._measurements else None),
                )


def holder_rows(
    books: Books,
    by: str,
    namespace: str | None = None,
    selector: str | None = None,
    measurements: Measurements | None = None,
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
) -> Iterator[HolderRow]:
    grouping, picks = Grouping(books, by, profiles), parse_selector(selector or "")
    models: dict[RowKey, dict[str, Exact]] = defaultdict(lambda: defaultdict(int))
    holdings: dict[RowKey, list[tuple[str, Holding]]] = defaultdict(list)
    pending, queued = (defaultdict[RowKey, Exact](int) for _ in range(2))

    def chosen(holder: Holder) -> bool:
        return namespace in (None, holder.metadata.namespace) and picks.matches(holder.metadata.labels)

    for site, account in books.accounts.items():
        model_of = {line.name: line.model for line in account.lines}
        for holding in account.holdings:
            if chosen(holding.holder):
                key = grouping.row_of(holding.holder)
                models[key][model_of[holding.line]] += holding.share
                holdings[key].append((site, holding))
    for waiting in books.waiting:
        if waiting.gpus and chosen(waiting.pod):
            pending[grouping.row_of(waiting.pod)] += waiting.gpus
    for shape, gpus, _ in books.queued:
        if gpus and chosen(pod := shape.roles[-1].pod):
            queued[grouping.row_of(shape.source, pod)] += gpus
    for key in sorted({*models, *pending, *queued}):
        row_type, bounds = (
            (QueueRow, grouping.queues.bounds_of(QueueName(*key))._asdict()) if by == "queue" else (HolderRow, {})
        )
        yield row_type(
            name=key.name,
            kind=key.kind,
            allocated=sum(models[key].values()),
            pending=pending[key],
            queued=queued[key],
            models=dict(sorted(models[key].items())),
            nodes=sorted({site for site, _ in holdings[key]}),
            **columns(measurements.of_holder(holdings[key]) if measurements else None),
            **bounds,
        )
