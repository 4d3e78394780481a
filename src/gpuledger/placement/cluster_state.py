"""A snapshot in which pods can be placed and removed and nodes added, all with undo."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.catalog import kai
from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.claims import (
    ENTRY_ANNOTATIONS,
    EXTENDED_CLAIM_ANNOTATION,
    AllocatedDevices,
    Allocation,
    ClaimStatus,
    Consumer,
    DeviceResult,
    ResourceClaim,
)
from gpuledger.cluster.devices import PoolId, ResourceSlice, qualify
from gpuledger.cluster.draft import Draft
from gpuledger.cluster.footprint import footprint, is_as_specified
from gpuledger.cluster.links import Link, claims_of, pods_using
from gpuledger.cluster.meta import Metadata, Object, Owner, Ref
from gpuledger.cluster.nodes import Namespace, Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.pools import CounterId, Offer, Pool, is_node
from gpuledger.cluster.quantity import Exact, to_milli
from gpuledger.cluster.selectors import NodeSelector, NodeSelectorTerm, Requirement
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.usage import counters_left
from gpuledger.ledger.fractions import reservations
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.requests import unclaimed_requests
from gpuledger.ledger.unexplained import held_unexplained
from gpuledger.ledger.unlisted import blocked_by_unlisted
from gpuledger.placement.census import Census
from gpuledger.placement.pending_claims import ClaimReader
from gpuledger.placement.verdicts import Budget, Grant, Placement


class PoolState(Struct, gc=False):
    pool: Pool
    # The devices that are held whole, and what is taken of those that are shared.
    held: set[str]
    taken: dict[str, dict[str, Exact]]
    counters: dict[CounterId, Exact]
    # Devices that a held one, which the pool no longer lists, overlaps or may overlap.
    blocked: Mapping[str, str | None] = {}


class ClusterState(Draft):
    """Each figure is worked out when it is first needed, so a node that is refused early costs little."""

    def __init__(self, snapshot: Snapshot, catalog: Catalog, known: Inventory | None = None) -> None:
        """`known` is a current inventory of the same snapshot, which spares reading its cards again."""
        super().__init__(snapshot)
        self.inventory = known.copy() if known else Inventory(snapshot, catalog)
        self.census = Census(snapshot)
        self.claim_reader = ClaimReader(snapshot)
        self.budget = Budget()
        # The pods whose cards are known to be idle, which advice names first.
        self.idle: Collection[Ref] = ()
        self._requested: dict[str, dict[str, int]] = {}
        # By node and id, the pods whose claims have all been found.
        self._with_claims: dict[str, dict[int, Pod]] = defaultdict(dict)
        self._pools: dict[PoolId, PoolState] = {}

    def free_milli(self, node: Node, resource: str) -> int:
        """What the node has left of a resource, in thousandths. It is negative on an overcommitted node."""
        total = node.allocatable.get(resource)
        return (total.milli if total else 0) - self._requested_on(node.metadata.name).get(resource, 0)

    def _requested_on(self, node: str) -> dict[str, int]:
        requested = self._requested.get(node)
        if requested is None:
            requested = self._requested[node] = defaultdict(int)
            _add_requests(requested, self.snapshot.pods_by_node[node], 1)
        return requested

    def lacks_claim(self, node: str) -> bool:
        """Whether a pod there names a claim that the snapshot does not have."""
        sound = self._with_claims[node]
        for pod in self.snapshot.pods_by_node[node]:
            has_claims = pod.spec.resource_claims or pod.status.extended_resource_claim_status.resource_claim_name
            if has_claims and id(pod) not in sound:
                if not all(link.claim for link in claims_of(self.snapshot, pod)):
                    return True
                sound[id(pod)] = pod
        return False

    def unknown_holding(self, node: str) -> str:
        """Words for what a pod may hold of the node's cards and the ledger cannot count; else ""."""
        snapshot, inventory = self.snapshot, self.inventory
        held = [name for name, amount in self._requested_on(node).items() if amount and "/" in name]
        plugins = inventory.plugin_cards(node).values() if held else ()
        if all(any(not each.shared and each.shares.get(name) == 1 for each in plugins) for name in held):
            return ""
        for pod in snapshot.pods_by_node[node]:
            requests = pod.spec.names_extended_resource() and unclaimed_requests(
                snapshot, pod, claims_of(snapshot, pod)
            )
            if requests and (what := held_unexplained(inventory, pod, requests)):
                return what
        return ""

    @cached_property
    def declares_features(self) -> bool:
        """Where no node declares any, the cluster is too old to ask for them."""
        return any(node.status.declared_features for node in self.snapshot.nodes.values())

    def devices_at(self, node: str) -> list[tuple[PoolState, list[Offer]]]:
        """Every pool within the node's reach, in the scheduler's order, with the devices that it reaches."""
        snapshot = self.snapshot
        pools = snapshot.pools_at(node) if node in snapshot.slices_by_site else []
        found = {pool.id: [offer for offer in pool.offers.values() if offer.site == node] for pool in pools}
        if roaming := self._roaming.get(node):
            for offer in roaming:
                found.setdefault(offer.id.pool_id, []).append(offer)
            found = dict(sorted(found.items()))
        return [(self.pool_state(pool_id), offers) for pool_id, offers in found.items() if offers]

    @cached_property
    def has_roaming_devices(self) -> bool:
        """Whether some devices belong to no single node."""
        return not all(map(is_node, self.snapshot.slices_by_site))

    def reaches_far(self, node: str) -> bool:
        """Whether what happens on other nodes can change which devices this one may use."""
        pools = self.snapshot.pools_at(node) if self._has_wide_pools else ()
        return node in self._roaming or any(len(pool.sites) > 1 for pool in pools)

    @cached_property
    def _has_wide_pools(self) -> bool:
        """Whether any pool may have devices of several nodes. Those of added nodes never do."""
        by_pool = self.snapshot.slices_by_pool
        hosts = ({each.spec.node_name for each in by_pool[pool]} for pool in by_pool)
        return any(len(each) > 1 or "" in each for each in hosts)

    def pool_state(self, pool_id: PoolId) -> PoolState:
        state = self._pools.get(pool_id)
        if state is None:
            pool = self.snapshot.pool(pool_id)
            assert pool is not None
            state = self._pools[pool_id] = PoolState(pool, set(), {}, {})
            driver, pool_name = pool_id
            for claim in self.snapshot.claims_by_pool[pool_id]:
                for result in claim.results:
                    if result.pool == pool_name and result.driver == driver and not result.admin_access:
                        _add_result(state, result)
            if pool.counters:
                state.counters = counters_left(pool, state.held | state.taken.keys())
            state.blocked = blocked_by_unlisted(self.inventory.catalog, pool, (*state.held, *state.taken))
        return state

    def place(self, pod: Pod, placement: Placement) -> None:
        """Bind the pod, as the scheduler and the controllers would."""
        if pod.ref in self.snapshot.claims_by_owner and not any(grant.link.extended for grant in placement.grants):
            # A claim that stood for its extended resources elsewhere would hide what a plugin gives it here.
            for link in claims_of(self.snapshot, pod):
                if link.extended and link.claim and not link.claim.allocated:
                    self.delete(link.claim)
        for obj in placement.storage:
            self.put(obj)
        for grant in placement.grants:
            self.allocate(grant, placement.node)
        bound = replace(pod, spec=replace(pod.spec, node_name=placement.node))
        if shares := placement.shares:
            for obj in shares.placeholders:
                self.put(obj)
            metadata = pod.metadata
            labels = {key: value for key, value in metadata.labels.items() if not key.startswith(kai.GROUP_LABEL)}
            notes = {**metadata.annotations, **shares.annotations}
            bound = replace(bound, metadata=replace(metadata, labels={**labels, **shares.labels}, annotations=notes))
        self.put(bound)
        for link in claims_of(self.snapshot, bound):
            if link.claim and link.key.kind == "ResourceClaim":
                status = link.claim.status
                consumers = (*status.reserved_for, Consumer("pods", pod.metadata.name, pod.metadata.uid))
                self.put(replace(link.claim, status=replace(status, reserved_for=consumers)))

    def allocate(self, grant: Grant, node: str) -> None:
        claim = self.snapshot.stored(grant.link.claim) if grant.link.claim else None
        claim = claim or _new_claim(grant.link)
        offers = [offer for result in grant.results if (offer := self.snapshot.offer(result.device_id))]
        allocation = Allocation(AllocatedDevices(grant.results), _reach(offers, node))
        self.put(replace(claim, status=replace(claim.status, allocation=allocation)))

    def remove(self, pod: Pod) -> None:
        """Take a pod away. A claim is released only with its last pod, and so is the reservation of a shared card."""
        claims = [link.claim for link in claims_of(self.snapshot, pod) if link.claim]
        self.delete(pod)
        for each in reservations(self.snapshot, pod.spec.node_name) if pod.asks_for_fraction else ():
            if each.exists and not each.sharers and each.group in kai.groups(pod):
                self.delete(each.placeholder)
        for claim in claims:
            consumers = tuple(each for each in claim.status.reserved_for if each.name != pod.metadata.name)
            in_use = any(each.resource == "podgroups" for each in consumers) or any(
                each.spec.node_name for each in pods_using(self.snapshot, claim)
            )
            self.put(replace(claim, status=replace(claim.status, reserved_for=consumers) if in_use else ClaimStatus()))

    def add_node(self, node: Node, slices: Iterable[ResourceSlice] = (), pods: Iterable[Pod] = ()) -> None:
        for obj in (node, *slices, *pods):
            self.put(obj)

    @cached_property
    def _roaming(self) -> dict[str, list[Offer]]:
        """By node, the devices that it reaches and that belong to no single node."""
        snapshot = self.snapshot
        found: dict[str, list[Offer]] = defaultdict(list)
        for site in [site for site in snapshot.slices_by_site if not is_node(site)] if self.has_roaming_devices else ():
            by_selector = defaultdict(list)
            for offer in (each for pool in snapshot.pools_at(site) for each in pool.offers.values()):
                if offer.site == site:
                    by_selector[offer.node_selector].append(offer)
            for selector, offers in by_selector.items():
                for node in snapshot.nodes_selected_by(selector):
                    found[node.metadata.name] += offers
        return found

    def _changed(self, old: Object | None, new: Object | None) -> None:
        for obj, change in ((old, -1), (new, 1)):
            if isinstance(obj, Pod) and obj.spec.node_name and not obj.finished:
                self.census.record(obj, change)
                self._with_claims[obj.spec.node_name].pop(id(obj), None)
                if (total := self._requested.get(obj.spec.node_name)) is not None:
                    _add_requests(total, [obj], change)
            elif isinstance(obj, ResourceClaim):
                for result in obj.results:
                    self._pools.pop(PoolId(result.driver, result.pool), None)
            elif isinstance(obj, Node | ResourceSlice | Namespace):
                self.__dict__.pop("_roaming", None)
                if isinstance(obj, ResourceSlice) and not obj.spec.node_name:
                    self.__dict__.pop("has_roaming_devices", None)
                self.inventory.forget(obj)
                if isinstance(obj, ResourceSlice):
                    self._pools.pop(obj.pool_id, None)
                elif isinstance(obj, Namespace) or obj.metadata.name in self.snapshot.pods_by_node:
                    self.census = Census(self.snapshot)


def _add_requests(total: dict[str, int], pods: Collection[Pod], sign: int) -> None:
    """This runs for every pod of a cluster, so the common case builds nothing."""
    total["pods"] += sign * 1000 * len(pods)
    for pod in pods:
        spec = pod.spec
        if spec.init_containers or spec.overhead or not is_as_specified(pod):
            for name, value in (spec.effective_requests() if is_as_specified(pod) else footprint(pod)).items():
                total[name] += sign * to_milli(value)
            continue
        for container in spec.containers:
            requests, limits = container.resources.requests, container.resources.limits
            for name, amount in (limits if not requests else container.requests if limits else requests).items():
                total[name] += sign * amount.milli


def _add_result(state: PoolState, result: DeviceResult) -> None:
    if not (result.share_id or result.consumed_capacity):
        state.held.add(result.device)
        return
    taken = state.taken.setdefault(result.device, {})
    for name, amount in result.consumed_capacity.items():
        full_name = qualify(name, result.driver)
        taken[full_name] = taken.get(full_name, 0) + amount.value


def _new_claim(link: Link) -> ResourceClaim:
    """The claim that would be generated for a pod or its group."""
    key = link.key
    annotations = {EXTENDED_CLAIM_ANNOTATION: "true"} if link.extended else {ENTRY_ANNOTATIONS[0]: key.entry}
    metadata = Metadata(
        name=link.name or f"{key.owner.name} ({key.entry or 'extended resources'})",
        namespace=key.owner.namespace,
        annotations=annotations,
        owner_references=(Owner(kind=key.kind, name=key.owner.name, controller=True),),
    )
    return ResourceClaim(metadata=metadata)


def _reach(offers: list[Offer], node: str) -> NodeSelector | None:
    """Where an allocation of these devices can be used."""
    if any(is_node(offer.site) or offer.device.binds_to_node for offer in offers):
        return NodeSelector((NodeSelectorTerm(match_fields=(Requirement("metadata.name", "In", (node,)),)),))
    terms = {term: None for offer in offers if offer.node_selector for term in offer.node_selector.node_selector_terms}
    expressions = tuple(each for term in terms for each in term.match_expressions)
    fields = tuple(each for term in terms for each in term.match_fields)
    return NodeSelector((NodeSelectorTerm(expressions, fields),)) if terms else None
