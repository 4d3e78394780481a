"""Each holding with its model, and how much of it is measured and idle."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Holder
from gpuledger.telemetry.idleness import measured_and_idle
from gpuledger.telemetry.join import Measurements, Telemetry


class HeldCards(NamedTuple):
    holder: Holder
    model: str
    allocated: Exact
    measured: Exact
    idle: Exact


def held_cards(books: Books, telemetry: Telemetry | None, measurements: Measurements | None) -> Iterator[HeldCards]:
    for site, account in books.accounts.items():
        model_of = {line.name: line.model for line in account.lines}
        for holding in account.holdings:
            gauges = measurements.gauges_of(site, holding) if measurements else []
            seen = measured_and_idle(gauges, holding, telemetry.idle_below) if telemetry and gauges else (0, 0)
            yield HeldCards(holding.holder, model_of[holding.line], holding.share, *seen)
