"""The steps of a search: put the next pod of a kind on a node, and take it back."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import NEW
from gpuledger.cluster.pods import Pod
from gpuledger.placement.allocator import allocate
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.node_filters import copies_that_fit
from gpuledger.placement.pending_claims import PendingClaim
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.verdicts import Code, Grant, Placement, Refusal
from gpuledger.simulation.finder import PASSING, NodeFinder
from gpuledger.simulation.requests import Area
from gpuledger.simulation.state import Mark


class PodKind:
    """Pods that can stand in for each other, and the nodes that are worth trying for them, best first."""

    def __init__(
        self,
        finder: NodeFinder,
        pods: Sequence[Pod],
        area: Area,
        avoid: Collection[str],
        levels: Sequence[tuple[int, str]] = (),
    ) -> None:
        """`levels` has the label of each required topology that the pods are under, with a number for it."""
        self.state, self.pods, self.levels = finder.state, pods, levels
        self.shape = shape = finder.shape(pods[0])
        self.first = first = shape.request(pods[0])
        names = () if finder.refusal_of(shape, first) else finder.candidates(shape, first, area, avoid)
        verdicts = {name: finder.verdict(shape, first, name, explains=True) for name in names}
        self.fitting = {name: each for name, each in verdicts.items() if isinstance(each, Placement)}
        self.nodes = [name for name, each in verdicts.items() if isinstance(each, Placement) or each.code in PASSING]
        rules = first.neighbours
        self.is_monotone = shape.is_monotone
        # Whether taking the first node that fits, pod after pod, places as many as any other order would.
        self.greed_is_best = not levels and len(rules.spreads) + len({key for _, key in rules.apart}) <= 1
        self._alone_in = [key for pods, key in rules.apart if self.state.cluster.census.includes(pods, first.pod)]
        self.shares_a_claim = any(claim.is_shared for claim in first.pending_claims)
        self._most_on = {name: self._bound_on(name) for name in self.nodes}
        self.most_anywhere = sum(self._most_on.values())

    def pod(self, index: int) -> Pod:
        """Past its own, copies that are in no queue."""
        if index < len(self.pods):
            return self.pods[index]
        metadata = self.pods[0].metadata
        return replace(self.pods[0], metadata=replace(metadata, name=f"{metadata.name} {index}{NEW}"))

    def starts(self) -> Iterator[str | None]:
        """Where the first pod goes decides for the rest if they share a claim or volume, or want to be together."""
        keys = [key for _, key in self.first.neighbours.near]
        names_a_volume = any(volume.persistent_volume_claim for volume in self.first.pod.spec.volumes)
        shares = self.shares_a_claim or (names_a_volume and any(each.storage for each in self.fitting.values()))
        domains: dict[Hashable, str] = {}
        for name in self.fitting if keys or shares else ():
            labels = self.state.snapshot.nodes[name].metadata.labels
            domains.setdefault(name if shares else tuple(map(labels.get, keys)), name)
        yield from domains.values() or [None]

    def most_from(self, start: str | None) -> int:
        """An upper bound. A shared claim whose devices are a node's own ties all the pods to that node."""
        shared = {claim.link.key for claim in self.first.pending_claims if claim.is_shared}
        results = (r for g in self.fitting[start].grants if g.link.key in shared for r in g.results) if start else ()
        is_tied = any((offer := self.state.snapshot.offer(each.device_id)) and offer.site == start for each in results)
        return self._most_on[start] if start and is_tied else self.most_anywhere

    def _bound_on(self, name: str) -> int:
        node, least = self.state.snapshot.nodes[name], self.shape.least_cards
        most: float = copies_that_fit(self.state.cluster, self.first.needs_milli, node)
        if least and least == self.shape.gpus and (cards := self.state.headroom(name).most_cards) < most * least:
            most = cards // least
        return int(min(most, 1) if any(key in node.metadata.labels for key in self._alone_in) else most)

    @property
    def needs_only_resources(self) -> bool:
        first, rules = self.first, self.first.neighbours
        return not (
            any((first.pending_claims, first.ports, rules.apart, self.levels, self.state.job_of(first.pod)))
            or not self.shape.is_local
            or any(name in self.state.snapshot.fractional_pods_by_node for name in self.nodes)
            or any(each.grants or each.shares for each in self.fitting.values())
        )


class Assignment(NamedTuple):
    kind: PodKind
    pod: Pod
    node: str
    claims: Sequence[PendingClaim]
    # From before the pod was placed.
    mark: Mark


class Packer:
    def __init__(self, finder: NodeFinder) -> None:
        self._finder = finder
        self._state = finder.state
        self.assignments: list[Assignment] = []
        self.counts: Counter[PodKind] = Counter()
        self.on_node: dict[str, list[Assignment]] = defaultdict(list)
        self.doubt: Refusal | None = None
        self.steps = 0

    def next_of(self, kind: PodKind) -> PodRequest:
        return kind.shape.request(kind.pod(self.counts[kind]))

    def assign(self, kind: PodKind, request: PodRequest, name: str) -> Refusal | None:
        """Place the next pod of a kind on a node, if it fits there."""
        state, mark = self._state, self._state.mark()
        self.steps += 1
        if refusal := request.refusal or self._outside_domain(kind, name):
            return refusal
        verdict = self._finder.verdict(kind.shape, request, name)
        if isinstance(claims := request.claims_on(state.snapshot.nodes[name]), Refusal):
            return claims
        self.steps += sum(len(offers) for _, offers in state.cluster.devices_at(name)) // 16 if claims else 0
        if isinstance(verdict, Refusal) and claims and self.on_node[name] and not verdict.unsure:
            verdict = self._rearrange(request, name, claims) or verdict
        if refusal := verdict if isinstance(verdict, Refusal) else state.bind(request, verdict):
            self.doubt = self.doubt or (refusal if refusal.unsure else None)
            return refusal
        self.assignments.append(assignment := Assignment(kind, request.pod, name, claims, mark))
        self.on_node[name].append(assignment)
        self.counts[kind] += 1
        return None

    def take_back(self, keep: int = 0) -> None:
        while len(self.assignments) > keep:
            last = self.assignments.pop()
            self.on_node[last.node].pop()
            self.counts[last.kind] -= 1
            self._state.undo(last.mark)

    def fill(self, kind: PodKind, count: int, start: str | None = None) -> int:
        """Place up to `count` pods, each on the first node that takes it, and return how many were placed."""
        nodes = kind.nodes[::-1]
        for placed in range(count):
            request = self.next_of(kind)
            if start and not placed:
                if self.assign(kind, request, start):
                    return 0
                continue
            for at in reversed(range(len(nodes))):
                if (refusal := self.assign(kind, request, nodes[at])) is None:
                    break
                if refusal.code not in PASSING:
                    del nodes[at]
            else:
                return placed
        return count

    def _outside_domain(self, kind: PodKind, name: str) -> Refusal | None:
        """The first pod under a required topology chooses the domain for the rest."""
        nodes = self._state.snapshot.nodes
        for level in kind.levels:
            other = next((each.node for each in reversed(self.assignments) if level in each.kind.levels), name)
            if nodes[other].metadata.labels[level[1]] != nodes[name].metadata.labels[level[1]]:
                return Refusal(Code.TOPOLOGY_KEY, level[1])
        return None

    def _rearrange(self, request: PodRequest, name: str, claims: Sequence[PendingClaim]) -> Placement | Refusal | None:
        """The devices that our earlier pods took may be the only ones that suit this one, so choose for all at once."""
        cluster = self._state.cluster
        earlier = [(each.pod, claim) for each in self.on_node[name] for claim in each.claims]
        everything = [*(claim for _, claim in earlier), *claims]
        if not earlier or _all_alike(cluster, name, everything):
            return None
        node = cluster.snapshot.nodes[name]
        if isinstance(rest := request.try_all_but_devices(node), Refusal) or request.reach_refusal(node):
            return None
        self.steps += len(everything)
        with cluster.trial():
            links = [
                next(
                    link
                    for link in claims_of(cluster.snapshot, cluster.snapshot.pods[pod.ref])
                    if link.key == claim.link.key
                )
                for pod, claim in earlier
            ]
            for link in links:
                if link.claim:
                    cluster.put(replace(link.claim, status=replace(link.claim.status, allocation=None)))
            grants = allocate(cluster, name, everything)
        if isinstance(grants, Refusal):
            return grants if grants.unsure else None
        moved = [Grant(link, grant.results) for link, grant in zip(links, grants, strict=False)]
        return rest._replace(grants=(*moved, *grants[len(moved) :]))


def _all_alike(cluster: ClusterState, node: str, claims: list[PendingClaim]) -> bool:
    """Whether every claim is the same simple request, for which no choice of devices is better than another."""
    requests = [request for claim in claims for request in claim.requests]
    ask = requests[0][0].ask if requests else None
    devices = [offer for _, offers in cluster.devices_at(node) for offer in offers]
    return (
        all(len(request) == 1 and request[0].ask == ask and not request[0].constraints for request in requests)
        and not any(offer.counters for offer in devices)
        and (ask is None or ask.least_devices == 1 or not any(o.device.allow_multiple_allocations for o in devices))
    )
