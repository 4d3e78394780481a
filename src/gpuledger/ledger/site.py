"""The account of one site: its cards through every mechanism, their holders, and what is in doubt."""

from collections import defaultdict
from collections.abc import Iterator

from gpuledger.catalog import kai
from gpuledger.catalog.scheme import SharedPool
from gpuledger.catalog.vendor import PluginCards, Vendor
from gpuledger.cluster.devices import CLASS_RESOURCE_PREFIX, DeviceId
from gpuledger.cluster.links import Link, claims_of
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.pools import is_node
from gpuledger.cluster.quantity import ratio
from gpuledger.ledger.dra import DraCounter
from gpuledger.ledger.entries import Holding, Tally
from gpuledger.ledger.findings import finding
from gpuledger.ledger.fractions import is_placeholder, pass_to_sharers, reservations
from gpuledger.ledger.health import ill_devices
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.merge import from_holders_alone, merge
from gpuledger.ledger.plugin import Held, count_shared, count_units
from gpuledger.ledger.requests import unclaimed_requests
from gpuledger.ledger.shares import cards_needed, occupancy
from gpuledger.ledger.unexplained import held_unexplained, offered_unexplained
from gpuledger.ledger.wording import listing, plural


class Account(Tally):
    # A pod on this node names a claim that we lack, so any DRA device within its reach may be held.
    lacks_claim: bool = False
    # Something holds a part of its cards, and we cannot tell how much.
    has_unknown_holder: bool = False

    @property
    def has_two_allocators(self) -> bool:
        return any(each.code == "dual-allocators" for each in self.findings)


class SiteCounter:
    def __init__(self, inventory: Inventory, site: str) -> None:
        self._inventory = inventory
        self._snapshot = inventory.snapshot
        self._catalog = inventory.catalog
        self._site = site
        self._node = self._snapshot.nodes.get(site)
        self._account = Account()
        self._held: dict[Vendor, list[Held]] = defaultdict(list)
        self._unlisted: dict[DeviceId, list[Pod]] = defaultdict(list)
        self._ill: set[DeviceId] = set()
        self._unexplained: dict[str, Pod] = {}
        self._has_fractions = site in self._snapshot.fractional_pods_by_node
        self._lacks_slices = self._snapshot.lacks("ResourceSlice", node=site)

    def count(self, *, neighbour_lacks_claim: bool = False) -> Account:
        snapshot, account, node = self._snapshot, self._account, self._node
        for pod in snapshot.pods_by_node[self._site]:
            if pod.spec.resource_claims or pod.spec.names_extended_resource():
                self._read_pod(pod)
        reserved = reservations(snapshot, self._site) if self._has_fractions else []
        sharing = self._catalog.vendor_of_resource(kai.RESOURCE)
        if sharing and (lost := [Held(each.placeholder, kai.RESOURCE, 1) for each in reserved if not each.exists]):
            self._held[sharing] += lost
        dra: dict[Vendor, Tally] = defaultdict(Tally)
        if cards := self._inventory.dra_cards(self._site):
            counter = DraCounter(snapshot, self._catalog, snapshot.pools_at(self._site), self._ill)
            for card in cards:
                counter.count(card, dra[card.vendor])
            account.has_unknown_holder = counter.in_doubt
        plugin = self._inventory.plugin_cards(self._site)
        unlisted = {self._catalog.vendor_of_driver(device.driver) for device in self._unlisted}
        promised = self._inventory.promised(self._site)
        dra_in_doubt = account.lacks_claim or neighbour_lacks_claim or self._lacks_claims()
        dra_in_doubt = dra_in_doubt or account.has_unknown_holder or snapshot.lacks("DeviceTaintRule")
        pods_in_doubt = snapshot.lacks("Pod", node=self._site)
        is_down = self._is_down()

        for vendor in self._catalog.vendors:
            offered = vendor in dra or vendor in plugin
            if not offered and vendor in promised and node and not self._lacks_slices:
                self._note_no_driver(vendor, node)
            if offered or vendor in self._held or vendor in unlisted or (vendor in promised and self._lacks_slices):
                tally = self._count_vendor(vendor, dra.get(vendor))
                if reserved and vendor is sharing:
                    units = node.units(kai.RESOURCE) if node else None
                    pass_to_sharers(
                        tally, self._site, reserved, can_take_more=not units or units.healthy == units.installed
                    )
                # With nothing on offer, the rest of a card cannot be handed out, unless the offer was not read.
                if is_down or not (offered or node is None or self._lacks_slices):
                    tally.withhold_free("unavailable")
                elif (
                    not offered
                    or self._unexplained
                    or (vendor in dra and dra_in_doubt)
                    or (vendor in plugin and pods_in_doubt)
                ):
                    tally.withhold_free("unknown")
                account.extend(tally)
        self._note_unexplained()
        return account

    def _read_pod(self, pod: Pod) -> None:
        links = claims_of(self._snapshot, pod)
        for link in links:
            if link.claim is None:
                self._note_missing_claim(pod, _describe(link))
            elif self._lacks_slices:
                for result in link.claim.results:
                    if not result.admin_access and self._snapshot.offer(result.device_id) is None:
                        self._unlisted[result.device_id].append(pod)
        for name, device in ill_devices(self._catalog, pod, links):
            self._ill.update([device] if device else ())
            message = f"The kubelet reports it in the status of {pod.ref}, which holds it."
            self._account.findings.append(
                finding("unhealthy-device", "Device", device or name, message, node=self._site)
            )
        requests = unclaimed_requests(self._snapshot, pod, links)
        if requests and (what := held_unexplained(self._inventory, pod, requests)):
            self._unexplained[what] = min(pod, self._unexplained.get(what, pod), key=lambda each: each.ref)
        self._has_fractions |= bool(requests) and is_placeholder(pod)
        for resource, amount in requests.items():
            if vendor := self._catalog.vendor_of_resource(resource):
                self._held[vendor].append(Held(pod, resource, amount))
            elif resource.startswith(CLASS_RESOURCE_PREFIX):
                self._note_missing_claim(pod, f"the claim for {resource}")

    def _count_vendor(self, vendor: Vendor, dra: Tally | None) -> Tally:
        node, site = self._node, self._site
        cards = self._inventory.plugin_cards(site).get(vendor)
        held = sorted(self._held.get(vendor, []), key=lambda each: (each.pod.ref, each.resource))
        model = (cards and cards.model) or (node and vendor.labelled_model(node)) or vendor.unnamed_model
        tally, strays = dra, list[Holding]()
        # A plugin that has been removed leaves its capacity behind for some minutes, with nothing allocatable.
        if cards and node and (dra is None or any(node.units(resource).healthy for resource in cards.shares)):
            if cards.shared:
                tally, held = self._count_pool(node, vendor, cards, cards.shared, held, strays)
            else:
                offered = [each for each in held if each.resource in cards.shares]
                tally = count_units(node, vendor, cards, offered, model, alone=dra is None)
                held = [each for each in held if each.resource not in cards.shares]
            if dra:
                message = f"A device plugin and a DRA driver both offer its {vendor.brand} cards."
                self._account.findings.append(finding("dual-allocators", "Node", site, message, node=site))
                tally = merge(site, dra, tally)

        # Pods keep what they were given after a plugin is removed or renames its resource.
        shares = cards.shares if cards else {}
        strays += [
            Holding(each.pod, each.amount * (shares.get(each.resource) or vendor.share_by_name(each.resource) or 1), "")
            for each in held
        ]
        strays += self._unlisted_holdings(vendor)
        if tally is None:
            promised = vendor.labelled_count(node) if node and self._lacks_slices else 0
            return from_holders_alone(site, vendor.name, model, strays, promised) if strays or promised else Tally()
        return merge(site, tally, Tally(holdings=strays)) if strays else tally

    def _count_pool(
        self, node: Node, vendor: Vendor, cards: PluginCards, pool: SharedPool, held: list[Held], strays: list[Holding]
    ) -> tuple[Tally, list[Held]]:
        """The cards, and what is held beside the scheme. Holders of no known card are added to `strays`."""
        uses, unrecorded = occupancy(pool, self._snapshot.pods_by_node[self._site])
        tally = count_shared(node, vendor, cards, uses)
        strays += [Holding(pod, max(cards_needed(asked, card) for card in pool.cards), "") for pod, asked in unrecorded]
        # The annotation may lag behind what the plugin has told the kubelet.
        told = count_units(node, vendor, cards, [], cards.model or vendor.unnamed_model)
        if told.counts.unavailable > sum(not card.healthy for card in pool.cards):
            tally = merge(self._site, tally, told)
        counted = {holding.holder.ref for holding in (*tally.holdings, *strays)}
        return tally, [each for each in held if each.pod.ref not in counted]

    def _note_unexplained(self) -> None:
        account, site = self._account, self._site
        offered = offered_unexplained(self._inventory, self._node) if self._node else []
        if self._unexplained and account.lines:
            account.has_unknown_holder = True
            what, pod = min(self._unexplained.items())
            message = f"{pod.ref} holds {what}, which gpuledger cannot count there. Its other cards are unknown."
        elif offered:
            message = f"It offers {listing(offered)}, which the catalog does not know, and which adds to no count."
        else:
            return
        account.findings.append(finding("unknown-resource", "Node", site, message, node=site))

    def _unlisted_holdings(self, vendor: Vendor) -> Iterator[Holding]:
        """Devices whose slice could not be read count as what their names say."""
        for device, pods in self._unlisted.items():
            if self._catalog.vendor_of_driver(device.driver) is vendor:
                share = ratio(vendor.share_in_name(device.device), len(pods))
                yield from (Holding(pod, share, "", device) for pod in pods)

    def _lacks_claims(self) -> bool:
        gaps = [gap for gap in self._snapshot.gaps if gap.hides("ResourceClaim")]
        pools = {pool.id for pool in self._snapshot.pools_at(self._site)} if gaps else set()
        return any(gap.pools is None or pools.intersection(gap.pools) for gap in gaps)

    def _is_down(self) -> bool:
        nodes = [self._node] if self._node else []
        if not is_node(self._site):
            nodes = self._inventory.nodes_reaching(self._site)
        return bool(nodes) and all(node.state != "Ready" for node in nodes)

    def _note_missing_claim(self, pod: Pod, what: str) -> None:
        self._account.lacks_claim = True
        namespace = pod.metadata.namespace
        if not any(gap.hides("ResourceClaim", namespace=namespace) and not gap.object for gap in self._snapshot.gaps):
            message = f"It is on {self._site} with {what}, which was not found. Its other GPUs are counted."
            note = finding("missing-claim", "Pod", pod.ref, message, node=self._site, namespace=namespace)
            self._account.findings.append(note)

    def _note_no_driver(self, vendor: Vendor, node: Node) -> None:
        if (vendor, self._site) in self._inventory.reached_from_afar:
            return
        count = vendor.labelled_count(node)
        cards = plural(count, f"{vendor.brand} card") if count else f"{vendor.brand} cards"
        message = f"Its labels promise {cards}, but it offers none. Only those that pods hold are counted."
        self._account.findings.append(finding("driver-not-ready", "Node", self._site, message, node=self._site))


def _describe(link: Link) -> str:
    return f"claim {link.name}" if link.name else f"a claim from template {link.template}"
