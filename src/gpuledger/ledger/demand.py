"""What a pod that is not yet placed asks for, in cards."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import NamedTuple

from gpuledger.cluster.capacity import charges
from gpuledger.cluster.claims import Ask, ClaimSpec, DeviceClaim, Request, ResourceClaim
from gpuledger.cluster.devices import CLASS_RESOURCE_PREFIX, DeviceId, expressions
from gpuledger.cluster.links import ClaimKey, Link, claims_of
from gpuledger.cluster.meta import Metadata, Ref
from gpuledger.cluster.pods import Container, Pod, PodClaim, PodSpec
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.quantity import Exact, Quantity
from gpuledger.cluster.usage import Use, is_shared
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.requests import unclaimed_requests
from gpuledger.ledger.share_demand import ShareDemand
from gpuledger.ledger.sharing import largest_fraction
from gpuledger.selection.matching import drivers_singled_out, fingerprint, matcher, names_read_by, selects
from gpuledger.selection.syntax import drivers_named


class Amount(NamedTuple):
    gpus: Exact = 0
    # Why the true figure cannot be known. `gpus` is then only the part that can.
    doubt: str = ""
    # Whether the doubt comes from something that is missing or wrong, and not from the request's own nature.
    unresolved: bool = False


class Need(NamedTuple):
    """One claim of a pod, or one of its extended resources."""

    amount: Amount
    claim: ClaimKey | None = None
    shared: bool = False
    allocated: bool = False


def _unresolved(doubt: str) -> Amount:
    return Amount(0, doubt, unresolved=True)


def _combine(gpus: Exact, amounts: list[Amount]) -> Amount:
    doubtful = max(amounts, key=lambda amount: (amount.unresolved, bool(amount.doubt)), default=Amount())
    return doubtful._replace(gpus=gpus)


class Demand:
    """Answers are cached by the shape of the request, since many pods have the same."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._snapshot = inventory.snapshot
        self._catalog = inventory.catalog
        self._of_shares = ShareDemand(inventory)
        self._asks: dict[Hashable, Amount] = {}
        self._samples: dict[frozenset[str] | None, list[Offer]] = {}

    def of_pod(self, pod: Pod) -> list[Need]:
        links = claims_of(self._snapshot, pod)
        needs = [
            Need(self._of_link(pod, link), link.key, link.shared, bool(link.claim and link.claim.allocated))
            for link in links
        ]
        requests = unclaimed_requests(self._snapshot, pod, links)
        return needs + [Need(amount) for amount in self._of_resources(pod, requests)]

    def _of_resources(self, pod: Pod, requests: Mapping[str, Exact]) -> list[Amount]:
        amounts = []
        if (requests or pod.asks_for_fraction) and (shares := self._of_shares.of_pod(pod, requests)):
            amounts.append(Amount(shares.gpus, shares.doubt))
            requests = {name: amount for name, amount in requests.items() if name not in shares.resources}
        return amounts + [self._of_resource(name, requests) for name in requests]

    def of_amounts(self, amounts: Mapping[str, Exact]) -> Exact | None:
        """The cards in a list of resources, such as a quota. None if it has no accelerator."""
        named = [name for name in amounts if self._of_resource(name, {name: 1}).gpus]
        return sum([self._of_resource(name, amounts).gpus for name in named]) if named else None

    def warm_up(self) -> None:
        """Work out now what would otherwise fall on the first question."""
        for name in self._snapshot.classes:
            self._per_device(Ask(name))
        _ = self._unit_shares, self._of_shares.pools

    def of_container(self, pod: Pod, container: Container) -> Amount:
        """What one container gets: its own resources and, of each claim that it names, the named request or all."""
        namespace, entries = pod.metadata.namespace, {each.name: each for each in pod.spec.resource_claims}
        requests = {name: amount.value for name, amount in container.requests.items() if "/" in name and amount.value}
        alone = Pod(metadata=Metadata(), spec=PodSpec(containers=(container,)))
        amounts = self._of_resources(alone, requests)
        # Two entries may name one claim.
        asked: dict[Hashable, Request] = {}
        for use in container.resources.claims:
            entry = entries.get(use.name, PodClaim())
            claim = self._snapshot.claims.get(Ref(namespace, entry.resource_claim_name))
            template = self._snapshot.templates.get(Ref(namespace, entry.resource_claim_template_name))
            if spec := claim.spec if claim else template.spec.spec if template else None:
                wanted = [each for each in spec.devices.requests if use.request.partition("/")[0] in ("", each.name)]
                asked |= {(claim.ref if claim else use.name, each.name): each for each in wanted}
            else:
                kind = "ResourceClaim" if entry.resource_claim_name else "ResourceClaimTemplate"
                name = entry.resource_claim_name or entry.resource_claim_template_name
                amounts.append(_unresolved(f"{kind} {namespace}/{name} was not found"))
        amounts.append(self._of_spec(ClaimSpec(DeviceClaim(tuple(asked.values())))))
        return _combine(sum(amount.gpus for amount in amounts), amounts)

    def _of_link(self, pod: Pod, link: Link) -> Amount:
        namespace = pod.metadata.namespace
        if link.claim:
            asked = self._of_spec(link.claim.spec)
            return asked._replace(gpus=self._of_allocation(link.claim, asked.gpus)) if link.claim.allocated else asked
        entry = next((each for each in pod.spec.resource_claims if each.name == link.key.entry), None)
        name = entry.resource_claim_template_name if entry else ""
        if template := self._snapshot.templates.get(Ref(namespace, name)):
            return self._of_spec(template.spec.spec)
        if link.name:
            return _unresolved(f"ResourceClaim {namespace}/{link.name} was not found")
        return _unresolved(f"ResourceClaimTemplate {namespace}/{name} was not found")

    def _of_allocation(self, claim: ResourceClaim, asked: Exact) -> Exact:
        gpus: Exact = 0
        for result in claim.results:
            offer, use = self._snapshot.offer(result.device_id), Use(claim, result)
            if result.admin_access:
                continue
            if offer is None and self._catalog.vendor_of_driver(result.driver):
                return asked
            if offer is not None:
                part = largest_fraction(use.taken, offer.capacities()) if is_shared(offer, [use]) else 1
                gpus += self._shares.get(offer.id, 0) * (part or 1)
        return gpus

    def _of_spec(self, spec: ClaimSpec) -> Amount:
        requests = []
        for request in spec.devices.requests:
            amounts = [self._of_ask(ask) for ask in request.alternatives]
            requests.append(_combine(max((amount.gpus for amount in amounts), default=0), amounts))
        return _combine(sum(amount.gpus for amount in requests), requests)

    def _of_ask(self, ask: Ask) -> Amount:
        each = self._per_device(ask)
        if ask.admin_access:
            return each._replace(gpus=0)
        if each.gpus and not ask.has_known_mode:
            return _unresolved(f"allocationMode {ask.allocation_mode} is not one that gpuledger knows")
        if each.gpus and ask.wants_all and not each.doubt:
            return Amount(each.gpus, "allocationMode All takes as many devices as its node has")
        return each._replace(gpus=each.gpus * ask.least_devices)

    def _per_device(self, ask: Ask) -> Amount:
        key = (ask.device_class_name, ask.selectors, *ask.capacity.requests.items())
        if key not in self._asks:
            self._asks[key] = self._largest_share(ask)
        return self._asks[key]

    def _largest_share(self, ask: Ask) -> Amount:
        device_class = self._snapshot.classes.get(ask.device_class_name)
        if device_class is None:
            return _unresolved(f"DeviceClass {ask.device_class_name} was not found")
        of_class = expressions(device_class.spec.selectors)
        selectors = of_class + expressions(ask.selectors)
        in_class = self._selected(of_class)
        readable = all(matcher(expression).failure is None for expression in selectors)
        named = self._drivers_named(of_class)
        # Where the class has only whole cards, the request's own selectors cannot change the answer.
        whole_only = named and in_class and all(self._share_taken(offer, {}) == 1 for offer in in_class)
        if not (whole_only and readable and not ask.capacity.requests):
            shares = [self._share_taken(offer, ask.capacity.requests) for offer in self._selected(selectors)]
            if serving := [share for share in shares if share is not None]:
                return Amount(max(serving))

        # No device could serve it. It is still for an accelerator if its class or its driver is.
        drivers = named or self._drivers_named(selectors)
        if in_class and (named or not drivers):
            drivers = {offer.id.driver for offer in in_class if offer.id in self._shares}
        vendors = [vendor for driver in drivers if (vendor := self._catalog.vendor_of_driver(driver))]
        share = max((vendor.share_in_name(ask.device_class_name) for vendor in vendors), default=0)
        for expression in selectors:
            if (failure := matcher(expression).failure) is not None and (share or not drivers):
                return Amount(share, f"selector `{failure.expression}` cannot be read: {failure.cause}", True)
        return Amount(share)

    def _share_taken(self, offer: Offer, requests: Mapping[str, Quantity]) -> Exact | None:
        taken = charges(offer, requests)
        if taken is None:
            return None
        return self._shares.get(offer.id, 0) * (largest_fraction(taken, offer.capacities()) or 1)

    def _drivers_named(self, selectors: tuple[str, ...]) -> set[str]:
        candidates = [driver for vendor in self._catalog.vendors for driver in vendor.drivers]
        return drivers_named(selectors) or drivers_singled_out(selectors, candidates)

    def _of_resource(self, resource: str, requests: Mapping[str, Exact]) -> Amount:
        vendor, units = self._catalog.vendor_of_resource(resource), requests[resource]
        shares = list(self._unit_shares.get(resource, ())) if vendor else []
        through_dra = Amount()
        if device_class := self._snapshot.class_serving(resource):
            through_dra = self._per_device(Ask(device_class.metadata.name))
            # A class that selects nothing has no say where a plugin offers the resource.
            if through_dra.gpus and (not shares or self._selected(expressions(device_class.spec.selectors))):
                shares.append(through_dra.gpus)
        elif resource.startswith(CLASS_RESOURCE_PREFIX):
            return _unresolved(f"DeviceClass {resource.removeprefix(CLASS_RESOURCE_PREFIX)} was not found")
        elif self._catalog.is_unexplained(resource):
            return _unresolved(f"{resource} is not a resource that the catalog knows")
        gpus = units * max(shares, default=(vendor and vendor.share_by_name(resource)) or 0)
        if gpus and units != int(units):
            return Amount(gpus, f"{resource} must be a whole number, or Kubernetes rejects the pod", unresolved=True)
        return through_dra._replace(gpus=gpus)

    def _selected(self, selectors: tuple[str, ...]) -> list[Offer]:
        return [offer for offer in self._distinct_offers(names_read_by(selectors)) if selects(selectors, offer)]

    def kinds_of_device(self, selectors: tuple[str, ...]) -> list[tuple[Offer, bool]]:
        """One of each kind that these selectors can tell apart, and whether it is an accelerator."""
        return [(each, bool(self._shares.get(each.id))) for each in self._distinct_offers(names_read_by(selectors))]

    def _distinct_offers(self, names: frozenset[str] | None) -> list[Offer]:
        """One of each kind of device, as far as a request whose selectors read `names` can tell."""
        # Selectors mention many words that name no attribute, and differ mostly in those.
        names = names and names & self._attribute_names
        if names not in self._samples:
            kinds = {
                (fingerprint(offer, names), self._shares.get(offer.id), *offer.device.capacity.values()): offer
                for offer in self._offers
            }
            self._samples[names] = list(kinds.values())
        return self._samples[names]

    @cached_property
    def _offers(self) -> list[Offer]:
        return [offer for pool in self._snapshot.pools() for offer in pool.offers.values()]

    @cached_property
    def _attribute_names(self) -> frozenset[str]:
        names = {name for offer in self._offers for name in (*offer.device.attributes, *offer.device.capacity)}
        return frozenset(name.rpartition("/")[2] for name in names)

    @cached_property
    def _shares(self) -> dict[DeviceId, Exact]:
        cards = [card for site in self._snapshot.slices_by_site for card in self._inventory.dra_cards(site)]
        return {entry.offer.id: entry.share for card in cards for entry in card.entries}

    @cached_property
    def _unit_shares(self) -> dict[str, set[Exact]]:
        shares: dict[str, set[Exact]] = {}
        for site in self._snapshot.nodes:
            for cards in self._inventory.plugin_cards(site).values():
                for resource, share in cards.shares.items():
                    # A pod that names no amount takes the whole of a shared card.
                    shares.setdefault(resource, set()).add(1 if cards.shared else share)
        return shares
