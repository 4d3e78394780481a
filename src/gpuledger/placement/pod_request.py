"""One pod, tried on nodes. This is where the filters and the allocator come together."""

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.catalog import kai
from gpuledger.catalog.catalog import SHARING_ANNOTATIONS
from gpuledger.cluster.affinity import PodAffinity
from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.devices import CLASS_RESOURCE_PREFIX
from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import Object
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Container, Pod, PodSpec, Resources
from gpuledger.cluster.quantity import Quantity, to_milli
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.unexplained import unexplained
from gpuledger.placement.allocator import allocate
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.neighbours import Neighbours
from gpuledger.placement.node_filters import check_ports, check_resources, check_selection, check_taints, host_ports
from gpuledger.placement.pending_claims import DeviceRequest, PendingClaim, encoded, is_shared, missing
from gpuledger.placement.shares import as_fraction, free_units, in_pool
from gpuledger.placement.verdicts import Code, Grant, Placement, Refusal, Shares, cannot_tell
from gpuledger.placement.volumes import Volumes, uses_storage

SIZE_RESOURCES = ("cpu", "memory")
_NO_RULES = PodAffinity()
# By refusal, the kinds of which one more object could have lifted it.
_COULD_OVERTURN = {
    **dict.fromkeys(
        (
            Code.NO_DEVICE_OF_CLASS,
            Code.NO_DEVICE_MATCHES,
            Code.TOO_FEW_DEVICES,
            Code.DEVICE_TOO_SMALL,
            Code.INCOMPLETE_POOL,
        ),
        ("ResourceSlice",),
    ),
    Code.RESOURCE_NOT_OFFERED: ("DeviceClass",),
    Code.POD_AFFINITY: ("Pod",),
    Code.TOPOLOGY_SPREAD: ("Pod",),
}


class Survey(NamedTuple):
    """The verdict for every node."""

    fitting: dict[str, Placement]
    refused: dict[str, Refusal]

    @property
    def schedulable(self) -> bool | None:
        if self.fitting:
            return True
        return None if any(refusal.unsure for refusal in self.refused.values()) else False


class PodRequest:
    """It holds for the pod's claims and volumes as they were when it was made; `again` reads them anew."""

    def __init__(self, cluster: ClusterState, pod: Pod) -> None:
        self.cluster = cluster
        self.pod = pod
        snapshot, spec = cluster.snapshot, pod.spec
        self.neighbours = Neighbours(cluster, pod)
        self.ports = list(host_ports(spec))
        amounts = {name: amount for name, amount in spec.effective_requests().items() if amount}
        # Extended resources first, so that a node that is short of several is refused for its GPUs.
        self.requests = dict(sorted(amounts.items(), key=lambda item: ("/" not in item[0], item[0]))) | {"pods": 1}
        self.needs_milli = {name: to_milli(amount) for name, amount in self.requests.items()}
        self.classes = {
            name: by.metadata.name for name in amounts if "/" in name and (by := snapshot.class_serving(name))
        }
        self.features = spec.needed_features()
        self.fraction = None if kai.RESOURCE in amounts else kai.request(pod)
        catalog = cluster.inventory.catalog
        self._extended_names = [name for name in amounts if "/" in name]
        self._may_take_cards = bool(self.fraction) or any(
            catalog.vendor_of_resource(name) or catalog.is_unexplained(name) for name in self._extended_names
        )
        # What is free, in thousandths, of the card that its share should go on. None leaves that to the allocator.
        self.best_room: int | None = None
        self._read_own()

    def _read_own(self) -> None:
        self.volumes = Volumes(self.cluster.snapshot, self.pod) if uses_storage(self.pod) else None
        self.pending_claims: list[PendingClaim] = []
        self.allocated: list[ResourceClaim] = []
        self._extended: dict[tuple[str, ...], PendingClaim | Refusal] = {}
        self._has_extended_claim = False
        # What rules out every node.
        self.refusal = next(self._read(), None)

    @property
    def device_requests(self) -> list[DeviceRequest]:
        """Every alternative of every request that has no devices yet."""
        return [option for claim in self.pending_claims for request in claim.requests for option in request]

    def again(self, pod: Pod) -> "PodRequest":
        """For a pod that differs at most in its name and labels."""
        other = object.__new__(PodRequest)
        other.__dict__.update(self.__dict__, pod=pod)
        if pod.metadata.labels != self.pod.metadata.labels:
            other.neighbours = Neighbours(self.cluster, pod)
        other._read_own()
        return other

    @property
    def device_key(self) -> Hashable:
        """Equal for two pods that any node would give or refuse the same devices, whatever their claims are called."""
        claims = [(each.is_shared and each.link.key, each.requests) for each in self.pending_claims]
        extended = [(name, need) for name, need in self.needs_milli.items() if "/" in name]
        return *claims, *(claim.ref for claim in self.allocated), *extended, *share_notes(self.pod), repr(self.refusal)

    def _read(self) -> Iterator[Refusal]:
        snapshot, spec = self.cluster.snapshot, self.pod.spec
        if spec.scheduling_gates:
            yield Refusal(Code.SCHEDULING_GATE, tuple(gate.name for gate in spec.scheduling_gates))
        for link in claims_of(snapshot, self.pod):
            is_allocated = bool(link.claim and link.claim.allocated)
            if link.extended and not is_allocated:
                continue  # The scheduler makes a new one for each attempt.
            found = self.cluster.claim_reader.read(self.pod, link)
            if isinstance(found, Refusal):
                yield found
            elif found:
                self.pending_claims.append(found)
            elif link.claim:
                self.allocated.append(link.claim)
                self._has_extended_claim |= link.extended
        for name in self.requests:
            if name.startswith(CLASS_RESOURCE_PREFIX) and name not in self.classes:
                yield missing(snapshot, "DeviceClass", name.removeprefix(CLASS_RESOURCE_PREFIX), Code.MISSING_CLASS)
        if self.volumes and (refusal := self.volumes.check_pod()):
            yield refusal

    def try_node(self, node: Node, *, choosy: bool = True) -> Placement | Refusal:
        spec = self.pod.spec
        if refusal := check_selection(spec, node):
            return refusal
        if refusal := check_taints(spec, node):
            # Lifting a cordon is poor advice for a node that has no such GPUs.
            return (refusal.code == Code.CORDONED and self.unoffered_on(node)) or refusal
        if self.features and self.cluster.declares_features:
            for feature in (each for each in self.features if each not in node.status.declared_features):
                return Refusal(Code.NODE_FEATURE, feature)
        # kube-scheduler allocates last. Here it comes early, because it rules out most nodes without a look at their
        # pods, and a want of GPUs is what the user should hear first. An error counts only if all else passes.
        grants = self.try_devices(node, choosy=choosy)
        if isinstance(grants, Refusal) and not (grants.fatal or grants.unsure):
            return self._in_doubt(node, grants) or grants
        rest = self.try_all_but_devices(node)
        if isinstance(rest, Refusal):
            return self._in_doubt(node, rest) or rest
        if isinstance(grants, Refusal):
            return grants
        return self._in_doubt(node, None, takes_devices=bool(grants)) or rest._replace(grants=grants)

    def try_devices(self, node: Node, *, choosy: bool) -> tuple[Grant, ...] | Refusal:
        name = node.metadata.name
        pending_claims = self.claims_on(node)
        found = (
            pending_claims
            if isinstance(pending_claims, Refusal)
            else allocate(self.cluster, name, pending_claims, choosy=choosy, best_room=self.best_room)
            if pending_claims
            else ()
        )
        # kube-scheduler allocates even where another claim rules the node out, so an error there counts too.
        return found if isinstance(found, Refusal) and found.fatal else self.reach_refusal(node) or found

    def reach_refusal(self, node: Node) -> Refusal | None:
        for claim in self.allocated:
            reach = claim.status.allocation.node_selector if claim.status.allocation else None
            if reach and not reach.matches(node.metadata.name, node.metadata.labels):
                return Refusal(Code.ALLOCATED_ELSEWHERE, claim.ref, detail=reach)
        return None

    def try_all_but_devices(self, node: Node) -> Placement | Refusal:
        served = self.served_by_dra(node)
        shares = self._try_shares(node) if self._may_take_cards else None
        if isinstance(shares, Refusal) and not shares.unsure:
            return shares
        if shares:
            # A scheme's scheduler keeps from Kubernetes the amounts that are no resource of the node.
            served += tuple(name for name in self._extended_names if self._is_amount(name, node))
        needs = self.needs_milli
        needs = {name: need for name, need in needs.items() if name not in served} if served else needs
        refusal = check_resources(self.cluster, needs, node) or (
            self.ports and check_ports(self.cluster, self.ports, node)
        )
        storage = refusal or self.try_surroundings(node)
        if isinstance(storage, Refusal):
            return storage
        return shares if isinstance(shares, Refusal) else Placement(node.metadata.name, (), storage, shares)

    @property
    def reads_surroundings(self) -> bool:
        """Whether volumes or other pods could keep it off a node."""
        rules = self.neighbours
        return bool(self.volumes or rules.near or rules.spreads or any(rules.repelling_terms()))

    def try_surroundings(self, node: Node) -> tuple[Object, ...] | Refusal:
        storage = self.volumes.check(node) if self.volumes else ()
        return storage if isinstance(storage, Refusal) else self.neighbours.check(node) or storage

    def _is_amount(self, resource: str, node: Node) -> bool:
        return self.cluster.inventory.catalog.is_unexplained(resource) and resource not in node.allocatable

    def _try_shares(self, node: Node) -> Shares | Refusal | None:
        cluster, name = self.cluster, node.metadata.name
        if self.fraction:
            return as_fraction(cluster, self.pod, self.fraction, node, self.best_room)
        for cards in cluster.inventory.plugin_cards(name).values():
            if cards.shared:
                found = in_pool(cluster, self.pod, node, cards.shared)
                unknown = unexplained(cluster.inventory, name, self._extended_names) if found else ()
                return (
                    cannot_tell(f"the pod asks for {unknown[0]}, which the catalog does not know") if unknown else found
                )
            for container in self.pod.spec.containers + self.pod.spec.init_containers if cards.one_unit_each else ():
                for resource, amount in container.requests.items():
                    if resource in cards.shares and amount.value > 1:
                        return Refusal(Code.ONE_UNIT_EACH, resource, 1, amount.value)
        need = self.requests.get(kai.RESOURCE, 0)
        if name in cluster.snapshot.fractional_pods_by_node and (free := free_units(cluster, node)) < need:
            return Refusal(Code.RESOURCE_IN_USE, kai.RESOURCE, free, need)
        return None

    def unoffered_on(self, node: Node) -> Refusal | None:
        """Whether the node lacks altogether an accelerator resource or a class of device that the pod asks for."""
        catalog = self.cluster.inventory.catalog
        for name in self.requests:
            if catalog.vendor_of_resource(name) and name not in self.classes and not node.units(name).installed:
                return Refusal(Code.RESOURCE_NOT_OFFERED, name)
        found = self.try_devices(node, choosy=False)
        return found if isinstance(found, Refusal) and found.code == Code.NO_DEVICE_OF_CLASS else None

    def claims_on(self, node: Node) -> list[PendingClaim] | Refusal:
        served = self.served_by_dra(node)
        if not served or self._has_extended_claim:
            return self.pending_claims
        if served not in self._extended:
            classes = {name: self.classes[name] for name in served}
            self._extended[served] = self.cluster.claim_reader.extended(self.pod, classes)
        pending_claim = self._extended[served]
        return pending_claim if isinstance(pending_claim, Refusal) else [*self.pending_claims, pending_claim]

    def served_by_dra(self, node: Node) -> tuple[str, ...]:
        """The choice is made per node: a plugin serves whatever it has any of."""
        return tuple(name for name in self.classes if not node.units(name).healthy) if self.classes else ()

    def _in_doubt(self, node: Node, refusal: Refusal | None, *, takes_devices: bool = False) -> Refusal | None:
        """Whether what could not be read might overturn the verdict."""
        snapshot, name = self.cluster.snapshot, node.metadata.name
        if takes_devices and self.cluster.lacks_claim(name):
            return cannot_tell("a pod there names a claim that was not found, and may hold its devices")
        if refusal is None and (takes_devices or self._may_take_cards) and (what := self.cluster.unknown_holding(name)):
            inventory = self.cluster.inventory
            if inventory.plugin_cards(name) or inventory.dra_cards(name):
                return cannot_tell(f"a pod there holds {what}, which may be a part of any of its cards")
        if not snapshot.gaps:
            return None
        if refusal is None:
            kinds = ["Pod", *(["ResourceClaim", "DeviceTaintRule"] if takes_devices else [])]
        else:
            kinds = list(_COULD_OVERTURN.get(refusal.code, ()))
        kinds += ["Namespace"] if self.neighbours.selects_namespaces else []
        # Pods on other nodes matter only to the rules about neighbours.
        scope = None if self.neighbours.near or self.neighbours.apart or self.neighbours.spreads else name
        unread = next((kind for kind in kinds if snapshot.lacks(kind, node=scope)), None)
        return cannot_tell(f"not every {unread} could be read") if unread else None


def share_notes(pod: Pod) -> list[tuple[str, str]]:
    """The annotations with which a pod may ask for a share of a card, or choose among cards.

    A fraction may also have been promised some cards already, or be malformed.
    """
    notes = sorted(item for item in pod.metadata.annotations.items() if item[0] in SHARING_ANNOTATIONS)
    return [*notes, (",".join(kai.groups(pod)), kai.fault(pod))] if notes else notes


class ShapeKey(NamedTuple):
    """Equal for two pods that fit on the same nodes for the same reasons."""

    # All that a node decides alone, but for CPU and memory.
    family: bytes
    size: Hashable
    # What depends on the pod's own name and labels.
    identity: Hashable


def shape_key(snapshot: Snapshot, pod: Pod) -> ShapeKey:
    metadata, spec = pod.metadata, pod.spec
    claims = [
        (link.claim.spec, link.claim.unread_fields, link.extended)
        if link.claim
        and not (link.claim.allocated or link.claim.metadata.deletion_timestamp or is_shared(snapshot, pod, link))
        else (metadata.namespace, link.name, link.template, link.key if link.shared else link.key.entry)
        for link in claims_of(snapshot, pod)
    ]
    volumes = tuple(each for each in spec.volumes if each.persistent_volume_claim or each.ephemeral or each.disk)
    own_name = metadata.name if any(each.ephemeral for each in volumes) else ""
    # Labels such as a Job's index differ between its pods, and matter only to rules that select them.
    has_rules = spec.affinity.pod_affinity != _NO_RULES or spec.affinity.pod_anti_affinity != _NO_RULES
    reads_labels = has_rules or spec.topology_spread_constraints or list(snapshot.pods_with_anti_affinity)
    bare = replace(without_size(spec), volumes=volumes, resource_claims=())
    family = encoded((metadata.namespace if reads_labels or volumes else "", bare, claims, share_notes(pod)))
    requests = spec.effective_requests()
    identity = (own_name, *metadata.labels.items()) if reads_labels else own_name
    return ShapeKey(family, tuple([to_milli(requests.get(name, 0)) for name in SIZE_RESOURCES]), identity)


def without_size(spec: PodSpec) -> PodSpec:
    """The same, asking for no CPU and no memory."""

    def others(amounts: Mapping[str, Quantity]) -> Mapping[str, Quantity]:
        return {name: amount for name, amount in amounts.items() if name not in SIZE_RESOURCES}

    def bare(resources: Resources) -> Resources:
        return Resources(others(resources.limits), others(resources.requests), resources.claims)

    def stripped(containers: tuple[Container, ...]) -> tuple[Container, ...]:
        return tuple([replace(each, resources=bare(each.resources)) for each in containers])

    return replace(
        spec,
        containers=stripped(spec.containers),
        init_containers=stripped(spec.init_containers),
        overhead=others(spec.overhead),
        resources=spec.resources and bare(spec.resources),
    )
