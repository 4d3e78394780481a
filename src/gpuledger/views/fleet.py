"""Everything that the web page shows. Its JSON is the page's own, and may change in any release."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.owners import top_owner
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Holding, Line
from gpuledger.ledger.findings import Finding
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.telemetry.join import Measurements, Telemetry
from gpuledger.views.measured import measure
from gpuledger.views.report import HolderRow, Row, Totals, holder_rows, report
from gpuledger.views.result import Result
from gpuledger.views.why import PendingPod, pending

MAX_FINDINGS = 500
_MAX_CARDS_DRAWN = 256


class Piece(NamedTuple):
    """A part of a card that has one state or one holder."""

    share: Exact
    # "free", "unavailable", "unknown", or the position of its holder.
    holder: int | str
    utilization: float | None
    # The device's name. It is empty where a plugin does not say which card this is.
    device: str


class MapNode(NamedTuple):
    name: str
    state: str
    models: str
    exact: bool
    cards: list[list[Piece]]


class MapHolder(NamedTuple):
    namespace: str
    name: str
    workload: str


class Fleet(Result, frozen=True, kw_only=True):
    totals: Totals
    models: list[Row]
    teams: list[HolderRow]
    findings: list[Finding]
    all_findings: int
    pending: list[PendingPod]
    has_telemetry: bool
    holders: list[MapHolder]
    nodes: list[MapNode]


def fleet(books: Books, telemetry: Telemetry | None, profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES) -> Fleet:
    measurements = measure(books, telemetry)
    by_model = report(books, telemetry=telemetry)
    holders: dict[MapHolder, int] = {}
    nodes = []
    for site, account in sorted(books.accounts.items()):
        by_line = defaultdict(list)
        for holding in account.holdings:
            by_line[holding.line].append(holding)
        cards: dict[str, list[Piece]] = defaultdict(list)
        for line in account.lines:
            cards[line.card or line.name] += _pieces(books, site, line, by_line[line.name], holders, measurements)
        if cards:
            state = node.state if (node := books.snapshot.nodes.get(site)) else ""
            models = ", ".join(sorted({line.model for line in account.lines}))
            drawn = [card for pieces in cards.values() for card in _cut_into_cards(pieces)]
            nodes.append(MapNode(site, state, models, all(line.exact for line in account.lines), drawn))
    return Fleet(
        complete=by_model.complete,
        warnings=by_model.warnings[:20],
        totals=by_model.totals,
        models=by_model.rows,
        teams=[replace(row, nodes=[]) for row in holder_rows(books, "namespace")],
        findings=by_model.findings[:MAX_FINDINGS],
        all_findings=len(by_model.findings),
        pending=pending(books, profiles=profiles, telemetry=telemetry).pods,
        has_telemetry=telemetry is not None,
        holders=list(holders),
        nodes=nodes,
    )


def _pieces(
    books: Books,
    site: str,
    line: Line,
    holdings: list[Holding],
    holders: dict[MapHolder, int],
    measurements: Measurements | None,
) -> Iterator[Piece]:
    device = line.device.device if line.device else ""
    for holding in holdings:
        ref, top = holding.holder.ref, top_owner(books.snapshot, holding.holder)
        position = holders.setdefault(MapHolder(*ref, f"{top.kind}/{top.ref.name}"), len(holders))
        utilization = measurements.of_holder([(site, holding)]).utilization if measurements else None
        yield Piece(holding.share, position, utilization, device)
    for state in ("free", "unavailable", "unknown"):
        if share := getattr(line.counts, state):
            yield Piece(share, state, None, device)


def _cut_into_cards(pieces: list[Piece]) -> list[list[Piece]]:
    """A plugin's cards are filled in turn, since nothing says which pod has which."""
    cards: list[list[Piece]] = []
    room: Exact = 0
    for piece in pieces:
        left = piece.share
        while left and (room or len(cards) < _MAX_CARDS_DRAWN):
            if not room:
                cards.append([])
                room = 1
            taken = min(left, room)
            cards[-1].append(piece if taken == piece.share else piece._replace(share=taken))
            left, room = left - taken, room - taken
    return cards
