"""Join readings to cards by identity, and then to holders through the ledger."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.catalog.cards import Card
from gpuledger.catalog.mig import find_profile
from gpuledger.cluster.devices import DeviceId
from gpuledger.cluster.meta import Ref
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Holding, Line
from gpuledger.telemetry.readings import Gauge, Reading, combine

DEFAULT_IDLE_BELOW = 0.05


class Telemetry(NamedTuple):
    """What was read from exporters, before it is joined to any cluster."""

    gauges: Sequence[Gauge]
    warnings: Sequence[str] = ()
    idle_below: float = DEFAULT_IDLE_BELOW
    # For each step of the last window, oldest first, the highest utilisation in it. Empty where there is no history.
    history: Sequence[Sequence[Gauge]] = ()
    window_seconds: float = 0
    now: float = 0


class Measurements:
    def __init__(self, books: Books, gauges: Sequence[Gauge], *, sites: Iterable[str] | None = None) -> None:
        """`sites` saves looking through the whole cluster for the cards of one node's page."""
        self._books = books
        self._at_site: dict[str, list[Gauge]] = defaultdict(list)
        self._of_device: dict[DeviceId, list[Gauge]] = defaultdict(list)
        self._of_pod: dict[Ref, list[Gauge]] = defaultdict(list)
        self._unnamed: dict[tuple[str, str], list[Gauge]] = defaultdict(list)
        self.unjoined = 0
        sites = books.snapshot.slices_by_site if sites is None else sites
        by_uuid = {
            card_id: (site, card)
            for site in (sites if any(gauge.identity.uuid for gauge in gauges) else ())
            for card in books.inventory.dra_cards(site)
            for entry in card.entries
            for card_id in entry.about.card_ids
        }
        alike = Counter((gauge.identity.card, gauge.identity.profile) for gauge in gauges)
        for gauge in gauges:
            site, card = by_uuid.get(gauge.identity.uuid) or (self._site_of(gauge), None)
            if site not in books.accounts:
                self.unjoined += 1
                continue
            self._at_site[site].append(gauge)
            devices = list(self._devices(gauge, site, card, alike[gauge.identity.card, gauge.identity.profile]))
            for device in devices:
                self._of_device[device].append(gauge)
            if not devices:
                self._unnamed[site, gauge.vendor].append(gauge)
            for pod in gauge.pods:
                self._of_pod[pod].append(gauge)

    def of_node(self, site: str) -> Reading:
        return combine(self._at_site.get(site, ()))

    def of_line(self, site: str, line: Line) -> Reading:
        if line.device:
            return combine(self._of_device.get(line.device, ()))
        return combine(() if line.card else self._unnamed.get((site, line.vendor), ()))

    def of_holder(self, holdings: Sequence[tuple[str, Holding]]) -> Reading:
        """The highest utilisation among its own cards, each given with its site."""
        gauges = {id(gauge): gauge for site, holding in holdings for gauge in self.gauges_of(site, holding)}
        return combine(gauges.values(), busiest=True)

    def gauges_of(self, site: str, holding: Holding) -> list[Gauge]:
        ref = holding.holder.ref
        found = self._of_device.get(holding.device) if holding.device else None
        if found is None:
            here = self._at_site.get(site, [])
            found = [gauge for gauge in here if gauge.identity.uuid == holding.card_id] if holding.card_id else []
            found = found or [gauge for gauge in self._of_pod.get(ref, ()) if any(gauge is each for each in here)]
            # A plugin's exporter names only one of the pods that share a card, but a lone card leaves no doubt.
            is_lone = len(here) == 1 and not here[0].identity.part and self._books.accounts[site].counts.gpus == 1
            found = found or (here if is_lone and not holding.device else [])
        return [
            replace(gauge, reading=replace(gauge.reading, utilization=gauge.by_pod[ref]))
            if ref in gauge.by_pod
            else gauge
            for gauge in found
        ]

    def _site_of(self, gauge: Gauge) -> str:
        snapshot = self._books.snapshot
        if gauge.identity.device and (offer := snapshot.offer(gauge.identity.device)):
            return offer.site
        # The host name is often that of the exporter's container. Any pod that the series names is on its node.
        pods = (pod.spec.node_name for ref in sorted(gauge.pods) if (pod := snapshot.pods.get(ref)))
        return next((name for name in (*gauge.nodes, *pods) if name in self._books.accounts), "")

    def _devices(self, gauge: Gauge, site: str, card: Card | None, alike: int) -> Iterator[DeviceId]:
        identity, account = gauge.identity, self._books.accounts[site]
        if identity.device and self._books.snapshot.offer(identity.device):
            yield identity.device
            return
        cards = self._books.inventory.dra_cards(site)
        if card is None and identity.pci:
            card = next((each for each in cards if any(identity.pci in e.about.card_ids for e in each.entries)), None)
        if card and not identity.part:
            yield from (entry.offer.id for entry in card.entries if entry.share == 1)
            return
        offers = [entry.offer for entry in card.entries] if card else []
        if card and identity.part_uuid:
            for entry in (each for each in card.entries if identity.part_uuid in each.about.own_ids):
                yield entry.offer.id
                return
        if card and (wanted := find_profile(identity.profile)):
            # Of the placements that dynamic MIG lists, only those that are held exist.
            held = {holding.device for holding in account.holdings}
            profiles = ((each, find_profile(each.attribute("profile") or each.id.device)) for each in offers)
            offers = [o for o, own in profiles if own and own.is_like(wanted) and (o.id in held or not o.counters)]
            if alike == 1 and len(offers) == 1:
                yield offers[0].id
                return
        # Otherwise the pod that the series names tells, if it has just one device that could be meant.
        own = {
            holding.device
            for holding in account.holdings
            if holding.device and holding.holder.ref in gauge.pods
            if (vendor := self._books.catalog.vendor_of_driver(holding.device.driver)) and vendor.name == gauge.vendor
        }
        own = own & {offer.id for offer in offers} if card else own
        yield from own if len(own) == 1 else ()
