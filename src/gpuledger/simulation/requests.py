"""What is asked of the simulation, and what it answers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import Topology, TopologyConstraint
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.verdicts import Code, Placement, Refusal
from gpuledger.policy.queues import Hold
from gpuledger.workloads.gang import Gang, Subgroup

# Some nodes, or None for all.
Area: TypeAlias = frozenset[str] | None
_OF_QUEUES = (Code.MISSING_QUEUE, Code.QUEUE_LIMIT, Code.QUEUE_QUOTA)


class GangRequest(NamedTuple):
    """Pods that are placed all together or not at all. Those with a topology of their own are in a child."""

    own_pods: Sequence[Pod]
    children: Sequence["GangRequest"] = ()
    # Node labels under one value of which the pods must be, and should be, narrowest first.
    required: str = ""
    preferred: Sequence[str] = ()
    # The nodes of the members that are bound already.
    bound_on: Collection[str] = ()
    name: str = ""

    @classmethod
    def of(cls, snapshot: Snapshot, gang: Gang, pods: Sequence[Pod]) -> "GangRequest":
        """For some of a gang's pods, beside the members that the snapshot shows as bound."""
        return _request(snapshot, gang.root, pods)._replace(name=str(gang.key))

    @classmethod
    def all_of(cls, requests: Sequence["GangRequest"]) -> "GangRequest":
        if len(requests) == 1:
            return requests[0]
        own = [pod for each in requests if not each.has_topology for pod in each.pods]
        return cls(own, [each for each in requests if each.has_topology])

    @property
    def pods(self) -> list[Pod]:
        return [*self.own_pods, *(pod for child in self.children for pod in child.pods)]

    @property
    def has_topology(self) -> bool:
        return bool(self.required or self.preferred or self.children)

    def domains(self, snapshot: Snapshot, label: str, within: Area) -> Iterator[frozenset[str]]:
        """The nodes of each value of the label that the pods could take."""
        for _, nodes in sorted(snapshot.nodes_by_label(label).items()):
            names = frozenset(node.metadata.name for node in nodes)
            if not (self.bound_on and names.isdisjoint(self.bound_on)):
                yield from filter(None, [names if within is None else names & within])


def _request(snapshot: Snapshot, group: Subgroup, pods: Sequence[Pod]) -> GangRequest:
    children = []
    for child in filter(_has_topology, group.children):
        refs = {pod.ref for pod in child.members()}
        if theirs := [pod for pod in pods if pod.ref in refs]:
            children.append(_request(snapshot, child, theirs))
            pods = [pod for pod in pods if pod.ref not in refs]
    if not _has_topology(group):
        return GangRequest(pods)
    members = (snapshot.pods.get(pod.ref) for pod in group.members())
    nodes = {pod.spec.node_name for pod in members if pod and not pod.metadata.deletion_timestamp}
    return GangRequest(pods, children, *_levels(snapshot, group.topology), nodes - {""})


def _has_topology(group: Subgroup) -> bool:
    own = group.topology
    return bool(own.required_topology_level or own.preferred_topology_level) or any(map(_has_topology, group.children))


def _levels(snapshot: Snapshot, constraint: TopologyConstraint) -> tuple[str, list[str]]:
    """The required label and the preferred ones. A level that no Topology object lists is taken as a node label."""
    topology = snapshot.table(Topology).get(constraint.topology)
    levels = topology.spec.levels if topology else ()
    labels = [each.node_label for each in levels]
    aliases = {each.alias: each.node_label for each in levels if each.alias}
    required = aliases.get(constraint.required_topology_level, constraint.required_topology_level)
    preferred = aliases.get(constraint.preferred_topology_level, constraint.preferred_topology_level)
    if preferred not in labels:
        return required, [preferred] if preferred else []
    widest = labels.index(required) + 1 if required in labels else 0
    return required, labels[widest : labels.index(preferred) + 1][::-1]


class Placed(NamedTuple):
    nodes: dict[Ref, str]


@dataclass(frozen=True)
class Unplaced:
    """How far the best try got. It can be explained until the simulation is changed."""

    request: GangRequest
    # The pod that got stuck, and why. The code is `shortfall` where no node had room for it.
    pod: Pod
    refusal: Refusal
    placed: Sequence[tuple[PodRequest, Placement]] = ()
    area: Area = None
    required: str = ""

    @property
    def is_held_by_queue(self) -> bool:
        return self.refusal.code in _OF_QUEUES

    @property
    def hold(self) -> Hold:
        """For one that is held by its queue."""
        hold: Hold = self.refusal.detail
        return hold

    @property
    def is_error(self) -> bool:
        """An error on one node keeps a pod off all of them."""
        return self.refusal.fatal


@dataclass(frozen=True)
class Refused(Unplaced):
    """There is no way to place them."""


@dataclass(frozen=True)
class CannotTell(Unplaced):
    cause: str = ""
    # Whether all that matters is known, and only the search ran out. No scheduler would place the gang then either.
    is_too_hard: bool = False


class Binding(NamedTuple):
    """A pod and its place."""

    pod: Pod
    node: str
    # Each as it is once the pod is there: allocated.
    claims: tuple[ResourceClaim, ...]
    # The same for the claim that stands for its extended resources, and the class that serves each of those.
    extended_claim: ResourceClaim | None
    classes: Mapping[str, str]
    # Volume claims and volumes that must change.
    storage: tuple[Object, ...]

    @property
    def all_claims(self) -> tuple[ResourceClaim, ...]:
        return (*self.claims, self.extended_claim) if self.extended_claim else self.claims

    @property
    def devices(self) -> list[str]:
        return sorted({str(result.device_id) for claim in self.all_claims for result in claim.results})
