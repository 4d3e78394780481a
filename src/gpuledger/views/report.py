"""`report`: the books, added up by hardware or by holder."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from gpuledger.cluster.owners import top_owner
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import parse_selector
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Holder, Holding, Line, add_up
from gpuledger.ledger.findings import Finding
from gpuledger.ledger.site import Account
from gpuledger.telemetry.join import Measurements, Telemetry
from gpuledger.views.check import nodes_matching, relevant_findings
from gpuledger.views.measured import Measured, columns, measure, telemetry_warnings
from gpuledger.views.result import Result, View

HARDWARE_GROUPINGS = ("model", "node", "device")
HOLDER_GROUPINGS = ("namespace", "workload", "pod")
NO_LABEL = "(none)"


class Totals(View, frozen=True, kw_only=True):
    gpus: Exact
    allocated: Exact
    free: Exact
    unavailable: Exact
    unknown: Exact
    pending: Exact


class HardwareRow(Measured, frozen=True, kw_only=True):
    name: str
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


class HolderRow(Measured, frozen=True, kw_only=True):
    name: str
    # The kind of the object that `name` is, or "Label".
    kind: str
    allocated: Exact
    pending: Exact
    # What it holds of each model.
    models: dict[str, Exact]
    nodes: list[str]


AnyHardwareRow: TypeAlias = ModelRow | NodeRow | DeviceRow
Row: TypeAlias = AnyHardwareRow | HolderRow


class Report(Result, frozen=True, kw_only=True):
    by: str
    totals: Totals
    rows: list[Row]
    findings: list[Finding]


def check_grouping(by: str) -> None:
    if by not in HARDWARE_GROUPINGS + HOLDER_GROUPINGS and not (by.startswith("label=") and by != "label="):
        raise InputError(f"cannot group by {by!r}; use {', '.join(HARDWARE_GROUPINGS + HOLDER_GROUPINGS)} or label=KEY")


def report(
    books: Books,
    *,
    by: str = "model",
    namespace: str | None = None,
    selector: str | None = None,
    telemetry: Telemetry | None = None,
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
            for row in _HardwareRows(books, accounts, namespace, measurements).by(by)
            if row.gpus and row.in_namespace != 0
        ]
    else:
        rows = list(holder_rows(books, by, namespace, selector, measurements if by == "pod" else None))
    return Report(
        complete=books.complete,
        warnings=books.warnings + telemetry_warnings(telemetry, measurements),
        by=by,
        totals=Totals(**asdict(counts), pending=sum(waiting.gpus for waiting in books.waiting)),
        rows=sorted(rows, key=lambda row: row.name),
        findings=relevant_findings(books, namespace, nodes, telemetry, measurements),
    )


class _HardwareRows:
    def __init__(
        self, books: Books, accounts: Mapping[str, Account], namespace: str | None, measurements: Measurements | None
    ) -> None:
        self._measurements = measurements
        self._nodes = books.snapshot.nodes
        self._accounts = accounts
        self._in_namespace: dict[str, Exact] | None = None
        if namespace is not None:
            self._in_namespace = defaultdict(int)
            for account in accounts.values():
                for holding in account.holdings:
                    if holding.holder.metadata.namespace == namespace:
                        self._in_namespace[holding.line] += holding.share

    def by(self, grouping: str) -> Iterator[AnyHardwareRow]:
        return {"model": self._by_model, "node": self._by_node, "device": self._by_device}[grouping]()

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
) -> Iterator[HolderRow]:
    group_of, picks = _grouping(books, by), parse_selector(selector or "")
    models: dict[tuple[str, str], dict[str, Exact]] = defaultdict(lambda: defaultdict(int))
    holdings: dict[tuple[str, str], list[tuple[str, Holding]]] = defaultdict(list)
    pending: dict[tuple[str, str], Exact] = defaultdict(int)

    def chosen(holder: Holder) -> bool:
        return namespace in (None, holder.metadata.namespace) and picks.matches(holder.metadata.labels)

    for site, account in books.accounts.items():
        model_of = {line.name: line.model for line in account.lines}
        for holding in account.holdings:
            if chosen(holding.holder):
                group = group_of(holding.holder)
                models[group][model_of[holding.line]] += holding.share
                holdings[group].append((site, holding))
    for waiting in books.waiting:
        if waiting.gpus and chosen(waiting.pod):
            pending[group_of(waiting.pod)] += waiting.gpus
    for group in sorted({*models, *pending}):
        yield HolderRow(
            name=group[0],
            kind=group[1],
            allocated=sum(models[group].values()),
            pending=pending[group],
            models=dict(sorted(models[group].items())),
            nodes=sorted({site for site, _ in holdings[group]}),
            **columns(measurements.of_holder(holdings[group]) if measurements else None),
        )


def _grouping(books: Books, by: str) -> Callable[[Holder], tuple[str, str]]:
    """From a holder to the name and kind of its row."""

    def workload(holder: Holder) -> tuple[str, str]:
        top = top_owner(books.snapshot, holder)
        return str(top.ref), top.kind

    match by:
        case "namespace":
            return lambda holder: (holder.metadata.namespace, "Namespace")
        case "pod":
            return lambda holder: (str(holder.ref), holder.kind)
        case "workload":
            return workload
    return lambda holder: (holder.metadata.labels.get(by.removeprefix("label=")) or NO_LABEL, "Label")
