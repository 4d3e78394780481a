"""First fit, for many pods on many nodes. Placement gives every verdict; this only spares it questions."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import EMPTY
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.demand import Demand
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.pod_request import PodRequest, shape_key
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.policy.node_templates import HOSTNAME_LABEL

# Refusals that placing more pods can lift.
PASSING = (Code.POD_AFFINITY, Code.TOPOLOGY_SPREAD)
_BY_NEIGHBOURS = (Code.POD_ANTI_AFFINITY, Code.REPELLED)


@dataclass(eq=False)
class Shape:
    """Pods that fit on the same nodes."""

    first: PodRequest
    gpus: Exact
    # The fewest it could take of a node that offers only whole cards.
    least_cards: int
    # Whether what fits on one node does not depend on what is put on others.
    is_local: bool
    # How many nodes the cluster had when `first` was made.
    nodes_seen: int

    def pod_request(self, pod: Pod) -> PodRequest:
        cluster = self.first.cluster
        if self.first.neighbours.spreads and self.nodes_seen != len(cluster.snapshot.nodes):
            self.first, self.nodes_seen = PodRequest(cluster, pod), len(cluster.snapshot.nodes)
        return self.first.again(pod)


class Want(NamedTuple):
    pod: Pod
    shape: Shape


class Shapes:
    def __init__(self, cluster: ClusterState, demand: Demand, *, has_roaming_devices: bool) -> None:
        self._cluster = cluster
        self._demand = demand
        self._has_roaming_devices = has_roaming_devices
        self._known: dict[Hashable, Shape] = {}

    def want(self, pod: Pod) -> Want:
        snapshot = self._cluster.snapshot
        key = shape_key(snapshot, pod)
        if key not in self._known:
            first = PodRequest(self._cluster, pod)
            rules, links = first.neighbours, claims_of(snapshot, pod)
            ties = (
                *(rules.near, rules.spreads, first.volumes, first.allocated),
                any(topology != HOSTNAME_LABEL for _, topology in rules.apart),
                any(link.shared for link in links),
                self._has_roaming_devices and (links or first.classes),
            )
            needs = self._demand.of_pod(pod) if pod.may_use_devices() else ()
            # Another pod may bring the claim that it shares, and then it needs no free card.
            gpus = sum([need.amount.gpus for need in needs if not (need.allocated or need.shared)])
            has_choice = any(
                len(options) > 1 for pending_claim in first.pending_claims for options in pending_claim.requests
            )
            least_cards = 0 if has_choice or first.refusal else math.ceil(gpus)
            self._known[key] = Shape(first, gpus, least_cards, not any(ties), len(snapshot.nodes))
        return Want(pod, self._known[key])


class Domain(NamedTuple):
    """The nodes that have one value of a label."""

    key: str
    value: str


class _Checkpoint(NamedTuple):
    cluster: int
    seats: int
    refusals: int
    nodes: int


class Seating:
    """Nodes in the order in which they are tried. One that has refused a shape is not asked again."""

    def __init__(
        self, cluster: ClusterState, nodes: Iterable[Node] = (), spare_cards: Mapping[str, int] = EMPTY
    ) -> None:
        """A node is not asked about a pod that needs more than its `spare_cards`."""
        self.cluster = cluster
        self.nodes = list(nodes)
        # Nodes that are passed over for now.
        self.closed: set[str] = set()
        self.seats: list[tuple[Pod, Node]] = []
        # By shape, a refusal that is no plain no: an error in a selector, or "cannot tell".
        self.doubts: dict[Shape, Refusal] = {}
        self._spare_cards = spare_cards
        self._refused: dict[Shape, set[int]] = {}
        self._first_open: dict[Shape, int] = {}
        self._refusals: list[tuple[Shape, int, str]] = []

    def seat(self, want: Want, within: Domain | None = None) -> Node | None:
        pod, shape = want
        nodes, refused = self.nodes, self._refused.setdefault(shape, set())
        start = self._first_open.get(shape, 0)
        spare, needed = self._spare_cards.get, shape.least_cards
        while start < len(nodes) and (start in refused or spare(nodes[start].metadata.name, needed) < needed):
            start += 1
        self._first_open[shape] = start
        pod_request = None
        for at in range(start, len(nodes)):
            node = nodes[at]
            name = node.metadata.name
            if at in refused or spare(name, needed) < needed or name in self.closed:
                continue
            if within and node.metadata.labels.get(within.key) != within.value:
                continue
            pod_request = pod_request or shape.pod_request(pod)
            early = pod_request.refusal or (None if shape.is_local else pod_request.neighbours.check(node))
            verdict = early or pod_request.try_node(node)
            if not isinstance(verdict, Refusal):
                self.cluster.place(pod, verdict)
                self.seats.append((pod, node))
                return node
            if verdict.fatal or verdict.unsure:
                self.doubts.setdefault(shape, verdict)
            if pod_request.refusal:
                return None
            # Where a claim or volume is shared, the first pod to take it changes the verdicts for the others.
            if verdict.code not in PASSING and (shape.gpus or shape.is_local or not pod_request.pending_claims):
                refused.add(at)
                self._refusals.append((shape, at, verdict.code))
        return None

    def checkpoint(self) -> _Checkpoint:
        return _Checkpoint(self.cluster.mark(), len(self.seats), len(self._refusals), len(self.nodes))

    def roll_back(self, to: _Checkpoint) -> None:
        """Take back the pods and nodes since then, and forget the refusals that they may have caused."""
        self.cluster.undo(to.cluster)
        touched = {node.metadata.name for _, node in self.seats[to.seats :]}
        for shape, at, code in self._refusals[to.refusals :]:
            is_lasting = shape.is_local and code not in _BY_NEIGHBOURS and at < to.nodes
            if not is_lasting or self.nodes[at].metadata.name in touched:
                self._refused[shape].discard(at)
                self._first_open[shape] = min(self._first_open[shape], at)
        del self.seats[to.seats :], self._refusals[to.refusals :], self.nodes[to.nodes :]
