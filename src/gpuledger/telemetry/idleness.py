"""Cards that are held and do nothing."""

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction

from msgspec.structs import replace

from gpuledger.cluster.pools import is_node
from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.cluster.times import moment_of
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Holding
from gpuledger.ledger.findings import Finding, finding
from gpuledger.ledger.wording import plural
from gpuledger.telemetry.join import Measurements, Telemetry
from gpuledger.telemetry.readings import Gauge


def measured_and_idle(gauges: list[Gauge], holding: Holding, below: float) -> tuple[Exact, Exact]:
    """How much of a holding has a utilisation, and how much of that is idle. A plugin's holding may span cards."""
    readings = [gauge.reading.utilization for gauge in gauges if gauge.reading.utilization is not None]
    each = ratio(holding.share, max(1, len(gauges), int(holding.share)))
    return each * len(readings), each * sum(value < below for value in readings)


def idle_findings(books: Books, telemetry: Telemetry, now: Measurements) -> Iterator[Finding]:
    """One for each holder and node."""
    steps = [Measurements(books, gauges) for gauges in telemetry.history]
    for site, account in books.accounts.items():
        idle: dict[tuple[object, bool], list[tuple[Holding, Exact]]] = defaultdict(list)
        for holding in account.holdings:
            share, is_lasting = _idle_share(site, holding, now, steps, telemetry)
            if share:
                idle[holding.holder.ref, is_lasting].append((holding, share))
        for (_, is_lasting), found in idle.items():
            holder, gpus = found[0][0].holder, sum(share for _, share in found)
            names = ", ".join(holding.device.device for holding, _ in found if holding.device)
            message = f"It holds {plural(gpus, 'GPU')} on {site}{f' ({names})' if names else ''}"
            if is_lasting:
                hours = Fraction(telemetry.window_seconds) / 3600
                window = plural(hours, "hour") if hours > 1 else "hour" if hours == 1 else plural(hours * 60, "minute")
                message += f", idle through the whole of the last {window}: {plural(gpus * hours, 'GPU-hour')} lost."
            else:
                message += ", idle now. Nothing says for how long."
            node = site if is_node(site) else ""
            yield finding("idle-gpu", holder.kind, holder.ref, message, node=node, namespace=holder.ref.namespace)


def _idle_share(
    site: str, holding: Holding, now: Measurements, steps: list[Measurements], telemetry: Telemetry
) -> tuple[Exact, bool]:
    """The part that is idle, and whether it is known to have been so through the window."""
    gauges = now.gauges_of(site, holding)
    if not measured_and_idle(gauges, holding, telemetry.idle_below)[1]:
        return 0, False
    if steps and _is_younger(holding, telemetry):
        return 0, False
    earlier = [
        {gauge.identity[:2]: gauge.reading.utilization for gauge in step.gauges_of(site, holding)} for step in steps
    ]
    is_lasting, judged = bool(steps), []
    for gauge in gauges:
        values = [step.get(gauge.identity[:2]) for step in earlier]
        peak = max((value for value in (gauge.reading.utilization, *values) if value is not None), default=None)
        is_idle = gauge.reading.utilization is not None and peak is not None and peak < telemetry.idle_below
        is_lasting = is_lasting and not (is_idle and None in values)
        judged.append(replace(gauge, reading=replace(gauge.reading, utilization=0 if is_idle else 1)))
    return measured_and_idle(judged, holding, 0.5)[1], is_lasting


def _is_younger(holding: Holding, telemetry: Telemetry) -> bool:
    created = moment_of(holding.holder.metadata.creation_timestamp)
    return created is not None and created > telemetry.now - telemetry.window_seconds
