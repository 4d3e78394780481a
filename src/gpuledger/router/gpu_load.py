"""From an exporter's series to the load of each pod's own GPUs. The ledger says which those are."""

from collections.abc import Iterable, Iterator, Sequence

from gpuledger.cluster.pools import is_node
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Holding
from gpuledger.router.endpoints import GpuLoad, PoolMember, PoolMembers
from gpuledger.telemetry.join import Measurements
from gpuledger.telemetry.metrics import HEALTH, UTILIZATION, metric_called, pod_named
from gpuledger.telemetry.readings import Gauge, gauges_from
from gpuledger.telemetry.scanner import Sample, declared_types, scan

FAILED_GPU = "its GPU has failed"


def is_wanted(name: str) -> bool:
    return (metric := metric_called(name)) is not None and metric.measure in (UTILIZATION, HEALTH)


def check_types(text: str) -> None:
    """A federated page calls every metric untyped, so only a type that contradicts a gauge is refused."""
    for name, kind in declared_types(text).items():
        is_utilization = (metric := metric_called(name)) and metric.measure == UTILIZATION
        if is_utilization and kind not in ("gauge", "untyped", "unknown"):
            raise ValueError(f"{name} is a {kind}, not a gauge")


class Gpus:
    """Good for as long as the books do not change."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._far_sites = [site for site in books.snapshot.slices_by_site if not is_node(site)]

    def without_failed(self, roster: PoolMembers) -> PoolMembers:
        """Going by what DRA drivers publish, which needs no exporter."""
        members = [m._replace(trouble=FAILED_GPU) if not m.trouble and self._is_ill(m) else m for m in roster.members]
        return roster._replace(members=members)

    def on_page(
        self, text: str, members: Sequence[PoolMember], now: float, lifetime_seconds: float, *, is_sidecar: bool
    ) -> list[GpuLoad | None]:
        """For a page that was scraped from the members' own node. Raises ValueError where it has nothing to say."""
        check_types(text)
        namespace = members[0].pod.namespace
        samples = [
            # A name with no namespace would otherwise read as no pod at all, and so as the sidecar's own.
            each._replace(labels={**each.labels, "namespace": namespace})
            if each.labels.get("pod") and not pod_named(each.labels)
            else each
            for each in scan(text, is_wanted)
        ]
        if not samples:
            raise ValueError("it has no GPU metric that gpuledger knows")
        return self.loads(samples, members, now, lifetime_seconds, node=members[0].node, is_sidecar=is_sidecar)

    def loads(
        self,
        samples: Iterable[Sample],
        members: Sequence[PoolMember],
        now: float,
        lifetime_seconds: float,
        *,
        node: str = "",
        is_sidecar: bool = False,
    ) -> list[GpuLoad | None]:
        """None for a member of whose GPUs nothing is said."""
        fresh = [each for each in samples if each.at is None or abs(now - each.at) <= lifetime_seconds]
        gauges = gauges_from([(node, fresh)], now)
        measurements = Measurements(self._books, gauges, sites=[node, *self._far_sites] if node else None)
        loads = []
        for member in members:
            own = [g for site, holding in self._holdings(member) for g in measurements.gauges_of(site, holding)]
            own = own or [each for each in gauges if member.pod in each.pods and self._may_be_on(each, member.node)]
            # A listed address has no pod, so every GPU that its host shows is taken to be its own.
            own += [each for each in gauges if not (each.pods and member.pod.namespace)] if is_sidecar else []
            loads.append(_load(own, gauges, now, lifetime_seconds))
        return loads

    def _holdings(self, member: PoolMember) -> Iterator[tuple[str, Holding]]:
        for site in (member.node, *self._far_sites):
            account = self._books.accounts.get(site)
            for holding in account.holdings if account else ():
                if holding.holder.ref == member.pod and holding.holder.kind == "Pod":
                    yield site, holding

    def _is_ill(self, member: PoolMember) -> bool:
        for site, holding in self._holdings(member):
            for card in self._books.inventory.dra_cards(site) if holding.device else ():
                own = [entry for entry in card.entries if entry.offer.id == holding.device]
                if own and any(entry.about.illness and (entry in own or entry.share == 1) for entry in card.entries):
                    return True
        return False

    def _may_be_on(self, gauge: Gauge, node: str) -> bool:
        """A StatefulSet's pod keeps its name when it moves, and the old node's series may linger."""
        return next((name for name in gauge.nodes if name == node or name in self._books.snapshot.nodes), node) == node


def _load(own: Sequence[Gauge], gauges: Sequence[Gauge], now: float, lifetime_seconds: float) -> GpuLoad | None:
    busy = [each.reading.utilization for each in own if each.reading.utilization is not None]
    # A slice fails with its card, whose health may be a series of its own.
    cards = {each.identity.card for each in own if each.identity.part}
    parents = [each for each in gauges if each.identity.card in cards and not each.identity.part] if cards else []
    failed = any(each.reading.healthy is False for each in (*own, *parents))
    if not (busy or failed):
        return None
    read_at = now - max(each.reading.age_seconds or 0 for each in own)
    # 70 * 0.01 is a little more than 0.7, and would fail a threshold that it meets.
    return GpuLoad(round(max(busy), 6) if busy else None, failed, read_at, read_at + lifetime_seconds)
