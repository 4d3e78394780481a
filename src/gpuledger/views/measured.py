"""The columns that telemetry adds to a row."""

from collections import defaultdict
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict

from gpuledger.cluster.meta import Ref
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import plural
from gpuledger.telemetry.idleness import idle_findings
from gpuledger.telemetry.join import Measurements, Telemetry
from gpuledger.telemetry.readings import Reading
from gpuledger.views.result import View


class Measured(View, frozen=True, kw_only=True):
    """These fields are absent without telemetry, and None where it says nothing."""

    utilization: float | UnsetType | None = UNSET
    memory_used_bytes: float | UnsetType | None = UNSET
    memory_total_bytes: float | UnsetType | None = UNSET
    power_watts: float | UnsetType | None = UNSET
    temperature_celsius: float | UnsetType | None = UNSET
    healthy: bool | UnsetType | None = UNSET
    age_seconds: float | UnsetType | None = UNSET


def columns(reading: Reading | None) -> dict[str, Any]:
    return {} if reading is None else asdict(reading)


def measure(books: Books, telemetry: Telemetry | None) -> Measurements | None:
    return None if telemetry is None else Measurements(books, telemetry.gauges)


def telemetry_warnings(telemetry: Telemetry | None, measurements: Measurements | None) -> list[str]:
    lost = measurements.unjoined if measurements else 0
    unjoined = [f"the readings of {plural(lost, 'GPU')} match no node"] if lost else []
    return [*(telemetry.warnings if telemetry else ()), *unjoined]


def idle_pods(books: Books, telemetry: Telemetry | None) -> set[Ref]:
    """Those that `check` calls idle, and of which no measured card is in use."""
    if telemetry is None:
        return set()
    now, held = Measurements(books, telemetry.gauges), defaultdict(list)
    named = {each.object for each in idle_findings(books, telemetry, now)}
    for site, account in books.accounts.items():
        for holding in account.holdings:
            if str(holding.holder.ref) in named:
                held[holding.holder.ref].append((site, holding))
    return {ref for ref, own in held.items() if (now.of_holder(own).utilization or 0) < telemetry.idle_below}
