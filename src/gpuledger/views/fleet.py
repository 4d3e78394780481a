"""What the web page shows of one cluster. Its JSON is the page's own, and may change in any release."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.owners import top_owner
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.times import timestamp
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Holder
from gpuledger.policy.prices import Prices
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.telemetry.join import Telemetry
from gpuledger.views.card_map import CardMap, Piece
from gpuledger.views.groupings import Grouping
from gpuledger.views.holdings import HeldCards, held_cards
from gpuledger.views.measured import measure
from gpuledger.views.report import HolderRow, Row, Totals, holder_rows, report
from gpuledger.views.result import Result
from gpuledger.views.why import Pending, pending

_NO_PRICES = Prices()


class MapNode(NamedTuple):
    name: str
    state: str
    models: list[str]
    exact: bool
    # GPUs, allocated, free, unavailable and unknown.
    counts: tuple[Exact, ...]
    cards: list[list[Piece]]


class MapHolder(NamedTuple):
    namespace: str
    name: str
    kind: str
    workload_kind: str
    workload: str
    queue: str
    allocated: Exact
    measured: Exact
    idle: Exact
    # For an hour. None without a price for each model of which it has idle cards.
    idle_cost: float | None


class MapFinding(NamedTuple):
    code: str
    severity: str
    kind: str
    object: str
    message: str
    node: str | None
    namespace: str | None


class Fleet(Result, frozen=True, kw_only=True):
    cluster: str
    time: str
    totals: Totals
    models: list[Row]
    teams: list[HolderRow]
    queues: list[HolderRow]
    findings: list[MapFinding]
    # By a finding's code.
    advice: dict[str, str]
    # None without telemetry.
    idle_below: float | None
    currency: str
    holders: list[MapHolder]
    nodes: list[MapNode]


def fleet(
    books: Books,
    telemetry: Telemetry | None,
    *,
    cluster: str,
    now: float,
    prices: Prices = _NO_PRICES,
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
) -> Fleet:
    snapshot, measurements = books.snapshot, measure(books, telemetry)
    by_model, grouping = report(books, telemetry=telemetry), Grouping(books, "queue", profiles)
    held: dict[tuple[str, Ref], list[HeldCards]] = defaultdict(list)
    for each in held_cards(books, telemetry, measurements):
        held[each.holder.kind, each.holder.ref].append(each)
    positions = {key: at for at, key in enumerate(held)}
    rates = {row.name: prices.of_gpu(row.name) for row in by_model.rows}

    def position_of(holder: Holder) -> int:
        return positions[holder.kind, holder.ref]

    def described(own: list[HeldCards]) -> MapHolder:
        holder, top = own[0].holder, top_owner(snapshot, own[0].holder)
        idle = [(each.idle, rates.get(each.model)) for each in own if each.idle]
        cost = None if any(rate is None for _, rate in idle) else sum(float(n) * (rate or 0) for n, rate in idle)
        figures = (sum(column) for column in zip(*(each[2:] for each in own), strict=True))
        allocated, measured, unused = figures
        return MapHolder(
            *holder.ref,
            holder.kind,
            top.kind,
            top.ref.name,
            grouping.row_of(holder).name,
            allocated,
            measured,
            unused,
            cost,
        )

    cards, nodes = CardMap(books, measurements, position_of), []
    dead = {each.node for each in by_model.findings if each.code == "driver-not-ready"}
    for site, account in sorted(books.accounts.items()):
        if account.lines or site in dead:
            state, counts = node.state if (node := snapshot.nodes.get(site)) else "", account.counts
            nodes.append(
                MapNode(
                    site,
                    "Driver not ready" if site in dead else state,
                    sorted({line.model for line in account.lines}),
                    all(line.exact for line in account.lines),
                    (counts.gpus, counts.allocated, counts.free, counts.unavailable, counts.unknown),
                    cards.of_site(site),
                )
            )
    teams, queues = (
        [replace(row, nodes=[]) for row in holder_rows(books, by, profiles=profiles)] for by in ("namespace", "queue")
    )
    return Fleet(
        complete=by_model.complete,
        warnings=by_model.warnings[:20],
        cluster=cluster,
        time=timestamp(now),
        totals=by_model.totals,
        models=by_model.rows,
        teams=teams,
        queues=queues if any(row.kind for row in queues) else [],
        findings=[
            MapFinding(e.code, e.severity, e.kind, e.object, e.message, e.node, e.namespace) for e in by_model.findings
        ],
        advice={each.code: each.advice for each in by_model.findings},
        idle_below=telemetry.idle_below if telemetry else None,
        currency=prices.currency,
        holders=list(map(described, held.values())),
        nodes=nodes,
    )


def page_backlog(books: Books, telemetry: Telemetry | None, profiles: Sequence[SchedulerProfile]) -> Pending:
    return replace(pending(books, profiles=profiles, telemetry=telemetry, in_turn=True), pods=[])
