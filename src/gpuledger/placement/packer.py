"""Put pods on nodes one after another, and find out how many of one kind there is room for."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import NEW
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod, PodStatus
from gpuledger.ledger.site import SiteCounter
from gpuledger.placement.allocator import allocate
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.node_filters import copies_that_fit
from gpuledger.placement.pending_claims import PendingClaim
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.search import Allowance
from gpuledger.placement.verdicts import Code, Grant, Placement, Refusal

# Refusals that placing more pods can lift.
_PASSING = (Code.POD_AFFINITY, Code.TOPOLOGY_SPREAD)


class Kind:
    """Equal pods, and the nodes that are worth trying for them, best first."""

    def __init__(self, cluster: ClusterState, pod: Pod, number: int) -> None:
        self.cluster = cluster
        self._template = replace(pod, status=PodStatus())
        self._number = number
        self.first = first = PodRequest(cluster, self.pod(0))
        self.survey = first.survey()
        self.doubts = [refusal for refusal in self.survey.refused.values() if refusal.unsure]
        nodes, fitting = cluster.snapshot.nodes, self.survey.fitting
        is_hopeless = first.refusal or any(refusal.fatal for refusal in self.survey.refused.values())
        later = [] if is_hopeless else [name for name, each in self.survey.refused.items() if each.code in _PASSING]

        def preference(name: str) -> tuple[object, ...]:
            """Sound nodes, earlier alternatives, then the fewest free cards, which leaves whole nodes whole."""
            ranks = [rank for grant in fitting[name].grants for rank in grant.ranks] if name in fitting else []
            account = SiteCounter(cluster.inventory, name).count()
            counts = account.counts
            return account.has_two_allocators, sum(ranks), counts.free == counts.gpus > 0, counts.free, name

        self.nodes = [nodes[name] for name in sorted([*fitting, *later], key=preference)]
        rules = first.neighbours
        self.is_monotone = not (rules.near or rules.spreads)
        # Whether taking the first node that fits, pod after pod, places as many as any other order would.
        self.greed_is_best = len(rules.spreads) + len({key for _, key in rules.apart}) <= 1
        self._alone_in = [key for pods, key in rules.apart if cluster.census.includes(pods, first.pod)]
        self.shares_a_claim = any(pending_claim.link.shared for pending_claim in first.pending_claims)

    def pod(self, index: int) -> Pod:
        metadata = self._template.metadata
        return replace(self._template, metadata=replace(metadata, name=f"{self._number}.{index}{NEW}"))

    def starts(self) -> Iterator[Node | None]:
        """Where the first pod goes decides for the rest if they share a claim or volume, or want to be together."""
        keys = [key for _, key in self.first.neighbours.near]
        shares_a_volume = any(volume.persistent_volume_claim for volume in self._template.spec.volumes) and any(
            placement.storage for placement in self.survey.fitting.values()
        )
        if not (keys or self.shares_a_claim or shares_a_volume):
            yield None
            return
        seen: set[Hashable] = set()
        for node in self.nodes:
            domain = node.ref if self.shares_a_claim or shares_a_volume else tuple(map(node.metadata.labels.get, keys))
            if domain not in seen and node.metadata.name in self.survey.fitting:
                seen.add(domain)
                yield node
        if not seen:
            yield None

    def most_on(self, node: Node) -> int:
        """An upper bound for one node."""
        most = copies_that_fit(self.cluster, self.first.needs_milli, node)
        return min(most, 1) if any(key in node.metadata.labels for key in self._alone_in) else most

    def most_anywhere(self) -> int:
        """An upper bound for all its nodes."""
        return sum(map(self.most_on, self.nodes))

    @property
    def needs_only_resources(self) -> bool:
        first, rules = self.first, self.first.neighbours
        others = (
            first.pending_claims,
            first.allocated,
            first.ports,
            first.volumes,
            rules.near,
            rules.apart,
            rules.spreads,
        )
        fractions = self.cluster.snapshot.fractional_pods_by_node
        return (
            not any(others)
            and not any(node.metadata.name in fractions for node in self.nodes)
            and not any(each.grants or each.shares for each in self.survey.fitting.values())
        )


class Seat(NamedTuple):
    kind: Kind
    pod: Pod
    node: str
    pending_claims: Sequence[PendingClaim]
    # The cluster's mark from before the pod was placed.
    mark: int


class Packer:
    def __init__(self, cluster: ClusterState, allowance: Allowance) -> None:
        self.cluster = cluster
        self._allowance = allowance
        self.seats: list[Seat] = []
        self.doubts: list[Refusal] = []
        self.steps = 0
        self._seats_on: dict[str, list[Seat]] = defaultdict(list)
        self._counts: dict[Kind, int] = defaultdict(int)

    def pod_request(self, kind: Kind) -> PodRequest:
        return kind.first.again(kind.pod(self._counts[kind]))

    def seat(self, kind: Kind, pod_request: PodRequest, node: Node) -> Refusal | None:
        """Place the next pod of a kind on a node, if it fits there."""
        self.steps += 1
        name, mark = node.metadata.name, self.cluster.mark()
        verdict = pod_request.refusal or pod_request.try_node(node)
        pending_claims = [] if pod_request.refusal else pod_request.claims_on(node)
        if isinstance(pending_claims, Refusal):
            return pending_claims
        self.steps += sum(len(offers) for _, offers in self.cluster.devices_at(name)) // 16 if pending_claims else 0
        if isinstance(verdict, Refusal) and pending_claims and self._seats_on[name] and not verdict.unsure:
            verdict = self._rearrange(pod_request, node, pending_claims) or verdict
        if isinstance(verdict, Refusal):
            self.doubts += [verdict] * verdict.unsure
            return verdict
        self.cluster.place(pod_request.pod, verdict)
        self.seats.append(seat := Seat(kind, pod_request.pod, name, pending_claims, mark))
        self._seats_on[name].append(seat)
        self._counts[kind] += 1
        return None

    def unseat(self, keep: int) -> None:
        """Take back all but the first `keep` pods."""
        while len(self.seats) > keep:
            seat = self.seats.pop()
            self._seats_on[seat.node].pop()
            self._counts[seat.kind] -= 1
            self.cluster.undo(seat.mark)

    def fill(self, kind: Kind, count: int, start: Node | None = None) -> int:
        """Place up to `count` pods, each on the first node that takes it, and return how many were placed."""
        nodes = kind.nodes[::-1]
        for placed in range(count):
            pod_request = self.pod_request(kind)
            if start and not placed:
                if self.seat(kind, pod_request, start):
                    return 0
                if self.is_tied_to(start, kind):
                    nodes = [start]
                continue
            for at in reversed(range(len(nodes))):
                node = nodes[at]
                refusal = (not kind.is_monotone and pod_request.neighbours.check(node)) or self.seat(
                    kind, pod_request, node
                )
                if refusal is None:
                    break
                if refusal.code not in _PASSING:
                    del nodes[at]
            else:
                return placed
        return count

    def is_tied_to(self, node: Node, kind: Kind) -> bool:
        reaches = (claim.status.allocation for claim in self.pod_request(kind).allocated)
        return any(
            each and each.node_selector and each.node_selector.only_node == node.metadata.name for each in reaches
        )

    def _rearrange(
        self, pod_request: PodRequest, node: Node, pending_claims: Sequence[PendingClaim]
    ) -> Placement | Refusal | None:
        """The devices that our earlier pods took may be the only ones that suit this one, so choose for all at once."""
        cluster, name = self.cluster, node.metadata.name
        earlier = [(seat, pending_claim) for seat in self._seats_on[name] for pending_claim in seat.pending_claims]
        everything = [*(pending_claim for _, pending_claim in earlier), *pending_claims]
        rest = pod_request.try_all_but_devices(node)
        if not earlier or isinstance(rest, Refusal) or _all_alike(cluster, name, everything):
            return None
        self.steps += len(everything)
        with cluster.trial():
            links = [
                next(link for link in claims_of(cluster.snapshot, seat.pod) if link.key == pending_claim.link.key)
                for seat, pending_claim in earlier
            ]
            for link in links:
                if link.claim:
                    cluster.put(replace(link.claim, status=replace(link.claim.status, allocation=None)))
            grants = allocate(cluster, name, everything, allowance=self._allowance)
        if isinstance(grants, Refusal):
            return grants if grants.unsure else None
        moved = [Grant(link, grant.results) for link, grant in zip(links, grants, strict=False)]
        return rest._replace(grants=(*moved, *grants[len(moved) :]))


def _all_alike(cluster: ClusterState, node: str, pending_claims: list[PendingClaim]) -> bool:
    """Whether every claim is the same simple request, for which no choice of devices is better than another."""
    requests = [request for pending_claim in pending_claims for request in pending_claim.requests]
    options = {option for request in requests for option in request}
    ask = next(iter(options)).ask if options else None
    devices = [offer for _, offers in cluster.devices_at(node) for offer in offers]
    return (
        all(len(request) == 1 and request[0].ask == ask and not request[0].constraints for request in requests)
        and not any(offer.counters for offer in devices)
        and (ask is None or ask.least_devices == 1 or not any(o.device.allow_multiple_allocations for o in devices))
    )
