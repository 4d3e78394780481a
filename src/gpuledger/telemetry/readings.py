"""Reduce series to one reading for each card or part. A shared card repeats its series, so none are added up."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct, field
from msgspec.structs import replace

from gpuledger.cluster.meta import Ref
from gpuledger.telemetry import metrics
from gpuledger.telemetry.metrics import (
    HEALTH,
    MEMORY_FREE,
    MEMORY_RESERVED,
    MEMORY_TOTAL,
    MEMORY_USED,
    POWER,
    TEMPERATURE,
    UTILIZATION,
    Identity,
)
from gpuledger.telemetry.scanner import Sample

FRESH_SECONDS = 300


class Reading(Struct, frozen=True, gc=False):
    """None is unknown, never zero."""

    utilization: float | None = None
    memory_used_bytes: float | None = None
    memory_total_bytes: float | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    healthy: bool | None = None
    # Of the oldest sample in it. One with no timestamp is as old as its scrape.
    age_seconds: float | None = None


class Gauge(Struct):
    """One card, or one part of a card, as an exporter sees it."""

    vendor: str
    identity: Identity
    # Names that may be its node's, the most trusted first.
    nodes: tuple[str, ...]
    pods: set[Ref] = set()
    reading: Reading = Reading()
    # Where the exporter measures each pod on a shared card.
    by_pod: dict[Ref, float] = {}
    # By measure, rank of the metric's name and facet.
    values: dict[int, dict[int, dict[tuple[str, str], float]]] = field(default_factory=dict)
    age_seconds: float = 0


def gauges_from(pages: Iterable[tuple[str, Iterable[Sample]]], now: float) -> list[Gauge]:
    """Each page comes with the node that it was scraped from, or ""."""
    gauges: dict[tuple[str, tuple[str, ...], str], Gauge] = {}
    for number, (node, samples) in enumerate(pages):
        for name, labels, raw, at in samples:
            metric, age = metrics.metric_called(name), 0 if at is None else now - at
            if metric is None or not abs(age) <= FRESH_SECONDS:
                continue
            nodes = (node, *metrics.nodes_named(labels)) if node else metrics.nodes_named(labels)
            identity = metrics.identify(
                metric.vendor, labels, nodes[0] if nodes else labels.get("instance", str(number))
            )
            if identity is None:
                continue
            gauge = gauges.get(key := (metric.vendor, identity.card, identity.part))
            if (
                gauge is None
                or (identity.device and not gauge.identity.device)
                or identity.part_uuid > gauge.identity.part_uuid
            ):
                gauge = gauges[key] = (
                    replace(gauge, identity=identity) if gauge else Gauge(metric.vendor, identity, nodes)
                )
            if pod := metrics.pod_named(labels):
                gauge.pods.add(pod)
            if (value := metrics.value_of(metric, labels, raw, identity)) is None:
                continue
            if pod and metric.name.startswith("DCGM_FI_DEV_GPU_UTIL") and metrics.is_per_pod(labels):
                gauge.by_pod[pod] = value
            facets = gauge.values.setdefault(metric.measure, {}).setdefault(metric.rank, {})
            facet = metrics.facet(labels)
            facets[facet] = (min if metric.measure == HEALTH else max)(facets.get(facet, value), value)
            gauge.age_seconds = max(gauge.age_seconds, age)
    for gauge in gauges.values():
        gauge.reading, gauge.values = _reading(gauge), {}
    return list(gauges.values())


def _reading(gauge: Gauge) -> Reading:
    def values(measure: int) -> list[float]:
        """Those of the preferred name. A card's own series stand before its tiles'."""
        by_rank = gauge.values.get(measure)
        facets = by_rank[min(by_rank)] if by_rank else {}
        return [value for (tile, _), value in facets.items() if not tile] or list(facets.values())

    def total(measure: int) -> float | None:
        return sum(found) if (found := values(measure)) else None

    used, free = total(MEMORY_USED), total(MEMORY_FREE)
    size = total(MEMORY_TOTAL) or (
        None if used is None or free is None else used + free + (total(MEMORY_RESERVED) or 0)
    )
    health = [value for facets in gauge.values.get(HEALTH, {}).values() for value in facets.values()]
    return Reading(
        utilization=fmean(busy) if (busy := values(UTILIZATION)) else None,
        memory_used_bytes=used,
        memory_total_bytes=size,
        power_watts=total(POWER),
        temperature_celsius=max(values(TEMPERATURE), default=None),
        healthy=all(health) if health else None,
        age_seconds=gauge.age_seconds if gauge.values else None,
    )


def combine(gauges: Iterable[Gauge], *, busiest: bool = False) -> Reading:
    """Several cards or parts as one: the mean utilisation of the cards, or the highest of all."""
    cards: dict[tuple[str, ...], list[Gauge]] = defaultdict(list)
    for gauge in gauges:
        cards[gauge.identity.card].append(gauge)
    # Where a card has series of its own beside its parts', those stand for it.
    groups = [
        [each for each in parts if not each.identity.part and each.reading.utilization is not None] or parts
        for parts in cards.values()
    ]
    readings = [gauge.reading for group in groups for gauge in group]
    if len(readings) == 1:
        return readings[0]

    def known(name: str, among: Iterable[Reading] = readings) -> list[float]:
        return [value for reading in among if (value := getattr(reading, name)) is not None]

    means = []
    for group in groups:
        measured = [gauge for gauge in group if gauge.reading.utilization is not None]
        if measured:
            weights = [metrics.weight_of(gauge.identity) for gauge in measured]
            means.append(fmean(known("utilization", [gauge.reading for gauge in measured]), weights))
    # The parts of a card each repeat its power.
    power = [max(found) for group in groups if (found := known("power_watts", [gauge.reading for gauge in group]))]
    return Reading(
        utilization=(max(known("utilization")) if busiest else fmean(means)) if means else None,
        memory_used_bytes=sum(found) if (found := known("memory_used_bytes")) else None,
        memory_total_bytes=sum(found) if (found := known("memory_total_bytes")) else None,
        power_watts=sum(power) if power else None,
        temperature_celsius=max(known("temperature_celsius"), default=None),
        healthy=all(found) if (found := known("healthy")) else None,
        age_seconds=max(known("age_seconds"), default=None),
    )


def aged(gauges: Iterable[Gauge], seconds: float) -> list[Gauge]:
    """The gauges as they stand some time after they were read, without those that have gone stale."""
    return [
        replace(gauge, reading=replace(gauge.reading, age_seconds=age))
        for gauge in gauges
        if (age := (gauge.reading.age_seconds or 0) + seconds) <= FRESH_SECONDS
    ]
