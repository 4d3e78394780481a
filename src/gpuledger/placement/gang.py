"""Do all these pods fit at once, and how many replicas would?

That is bin packing, so there is no quick method that is always right. Placing the hardest pods first finds most
answers that are yes. A no is proved by counting where it can be, and else by trying every arrangement, within a budget.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.links import claims_of
from gpuledger.cluster.pods import Container, Pod, PodSpec, Resources
from gpuledger.cluster.quantity import Quantity
from gpuledger.ledger.demand import Demand
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.neighbours import pods_read_by
from gpuledger.placement.packer import Kind, Packer
from gpuledger.placement.pod_request import share_notes
from gpuledger.placement.reasons import Reason, reasons
from gpuledger.placement.search import BUDGET, Allowance
from gpuledger.placement.supply import Supply
from gpuledger.placement.verdicts import Refusal, cannot_tell

# The most pods that Kubernetes supports in a cluster.
MAX_PODS = 150_000
# Tries of a pod on a node, for the verdict and again for the most replicas. One among many devices counts for more.
SEARCH_BUDGET = 10_000


class Placed(NamedTuple):
    node: str
    devices: list[str]


class Outcome(NamedTuple):
    fits: bool | None
    # If it fits: for each kind of pod, where each of them goes.
    placed: Sequence[list[Placed]] = ()
    # If not: the position of the kind that ran out of room, how many pods were placed, and why the next was not.
    stuck: tuple[int, int, list[Reason]] | None = None
    doubt: Refusal | None = None


class Gang:
    """Several kinds of pod in one cluster, which is left as it was."""

    def __init__(self, cluster: ClusterState, pods: Sequence[Pod]) -> None:
        self._cluster = cluster
        self._kinds: list[Kind] = []
        self._kind_of: list[Kind] = []
        selected = {each for pod in pods for each in pods_read_by(pod)} | {
            each for each, _ in cluster.census.repelled()
        }
        traits: list[object] = []
        for pod in pods:
            # Labels tell pods apart only where some rule reads them.
            seen_as = [cluster.census.includes(each, pod) for each in selected]
            own = pod.metadata.namespace, pod.spec, pods_read_by(pod), seen_as, share_notes(pod)
            if own not in traits:
                traits.append(own)
                self._kinds.append(Kind(cluster, pod, len(self._kinds)))
            self._kind_of.append(self._kinds[traits.index(own)])
        demand = Demand(cluster.inventory)

        def hardness(kind: Kind) -> tuple[object, ...]:
            """Pods that want to be near others come after them."""
            gpus = sum(need.amount.gpus for need in demand.of_pod(kind.first.pod))
            return bool(kind.first.neighbours.near), -gpus, len(kind.nodes), -kind.first.requests.get("cpu", 0)

        if len(self._kinds) > 1:
            self._kinds.sort(key=hardness)
        self._capacities: dict[Kind, tuple[int, bool]] = {}
        self._supply = Supply(cluster, self._kinds)
        self._choice_matters = self._supply.choice_matters
        # For all searches that choose anew the devices of pods already placed.
        self._allowance = Allowance(5 * BUDGET)
        self._tries_left = SEARCH_BUDGET
        self._doubts = [doubt for kind in self._kinds for doubt in kind.doubts]
        if cluster.snapshot.lacks("Node"):
            self._doubts.append(cannot_tell("not every Node could be read"))

    def attempt(self, counts: Sequence[int], *, explain: bool = False) -> Outcome:
        """Place this many of each kind. With `explain`, say where they go or why they do not."""
        kinds, wanted = self._by_kind(counts)
        packer = Packer(self._cluster, self._allowance)
        with self._cluster.trial():
            if not self._is_hopeless(kinds, wanted):
                fits = self._greedily(packer, kinds, wanted) or self._exhaustively(packer, kinds, wanted)
                if fits:
                    return Outcome(True, self._placed(packer, counts) if explain else ())
                if fits is None:
                    packer.doubts.append(cannot_tell("no arrangement was found, but not all of them were tried"))
            packer.unseat(0)
            doubt = next(iter(self._doubts + packer.doubts), None)
            if any(kind.first.refusal and not kind.first.refusal.unsure for kind in kinds):
                doubt = None
            return Outcome(None if doubt else False, (), self._stuck(packer, kinds, wanted) if explain else None, doubt)

    def most_replicas(self, per_replica: Sequence[int]) -> tuple[int, bool]:
        """The most that were found to fit, and whether it is certain that no more do."""
        kinds, wanted = self._by_kind(per_replica)
        if len(kinds) == 1:
            most, is_sure = self._capacity(kinds[0])
            if is_sure or self._doubts:
                return most // wanted[kinds[0]], is_sure and not self._doubts
        low, high, is_sure = 0, min(self._bound(kind) // wanted[kind] for kind in kinds), True
        middle, self._tries_left = high, SEARCH_BUDGET
        while low < high:
            fits = self.attempt([count * middle for count in per_replica]).fits
            low, high = (middle, high) if fits else (low, middle - 1)
            is_sure = is_sure if fits else fits is False
            middle = (low + high + 1) // 2
        return low, is_sure and not self._doubts

    def _by_kind(self, counts: Sequence[int]) -> tuple[list[Kind], Counter[Kind]]:
        """The kinds that have pods, hardest first, and how many each has."""
        wanted: Counter[Kind] = Counter()
        for kind, count in zip(self._kind_of, counts, strict=True):
            wanted[kind] += count
        return [kind for kind in self._kinds if wanted[kind]], wanted

    def _capacity(self, kind: Kind) -> tuple[int, bool]:
        """How many pods of a kind fit if no others are placed, and whether that is certain to be the most."""
        if kind not in self._capacities:
            packer, most = Packer(self._cluster, self._allowance), 0
            if kind.needs_only_resources:
                most = kind.most_anywhere()
            else:
                for start in kind.starts():
                    if (
                        start
                        and kind.shares_a_claim
                        and most >= kind.most_on(start)
                        and _is_local(kind, start.ref.name)
                    ):
                        continue
                    most = max(most, packer.fill(kind, MAX_PODS, start))
                    packer.unseat(0)
            is_sure = kind.greed_is_best and not (packer.doubts or self._choice_matters) and most < MAX_PODS
            self._capacities[kind] = most, is_sure or (most == kind.most_anywhere() < MAX_PODS)
        return self._capacities[kind]

    def _bound(self, kind: Kind) -> int:
        """The most pods of a kind that could fit beside any others."""
        if len(self._kinds) > 1 and not kind.is_monotone:
            return kind.most_anywhere()
        most, is_sure = self._capacity(kind)
        return most if is_sure else kind.most_anywhere()

    def _is_hopeless(self, kinds: list[Kind], wanted: Counter[Kind]) -> bool:
        """Whether counting alone says no."""
        if any(wanted[kind] > kind.most_anywhere() for kind in kinds if wanted[kind] > len(kind.nodes)):
            return True
        if (len(kinds) > 1 or self._choice_matters) and self._supply.is_short(wanted):
            return True
        if len(kinds) < 2:
            return False
        nodes = {node.ref: node for kind in kinds for node in kind.nodes}.values()
        return any(
            sum(max(0, self._cluster.free_milli(node, name)) for node in nodes)
            < sum(wanted[kind] * kind.first.needs_milli.get(name, 0) for kind in kinds)
            for name in {name for kind in kinds for name in kind.first.requests if name not in kind.first.classes}
            if any(name in node.allocatable for node in nodes)
        )

    def _greedily(self, packer: Packer, kinds: list[Kind], wanted: Counter[Kind]) -> bool:
        for start in kinds[0].starts() if kinds else [None]:
            if all(
                packer.fill(kind, wanted[kind], start if kind is kinds[0] else None) == wanted[kind] for kind in kinds
            ):
                return True
            packer.unseat(0)
        return False

    def _exhaustively(self, packer: Packer, kinds: list[Kind], wanted: Counter[Kind]) -> bool | None:
        if len(kinds) == 1 and kinds[0].greed_is_best and not self._choice_matters:
            return False
        if any(wanted[kind] > self._bound(kind) for kind in kinds) or self._too_few_devices(kinds, wanted):
            return False
        limit = packer.steps + self._tries_left
        failed: set[frozenset[object]] = set()
        in_any_order = not all(kind.is_monotone for kind in kinds)

        def moves() -> Iterator[bool]:
            """Yields with each possible next pod in place."""
            seats = packer.seats
            depth, done = len(seats), Counter(seat.kind for seat in seats)
            state: frozenset[object] = frozenset(Counter((seat.kind, seat.node) for seat in seats).items())
            unfinished = [kind for kind in kinds if done[kind] < wanted[kind]] if state not in failed else []
            for kind in unfinished if in_any_order else unfinished[:1]:
                pod_request, nodes = packer.pod_request(kind), kind.nodes
                if not in_any_order and seats and seats[-1].kind is kind:
                    # Equal pods in another order are the same arrangement.
                    nodes = nodes[nodes.index(self._cluster.snapshot.nodes[seats[-1].node]) :]
                for node in nodes:
                    if packer.steps < limit and packer.seat(kind, pod_request, node) is None:
                        yield True
                        packer.unseat(depth)
            failed.add(state)

        stack = [moves()]
        while stack and (left := limit - packer.steps) > 0:
            self._tries_left = left
            if next(stack[-1], None) is None:
                stack.pop()
            elif len(packer.seats) == wanted.total():
                return True
            else:
                stack.append(moves())
        self._tries_left = max(0, limit - packer.steps)
        return None if packer.steps >= limit or self._choice_matters else False

    def _too_few_devices(self, kinds: list[Kind], wanted: Counter[Kind]) -> bool:
        """Kinds that ask for the same devices compete for them, whatever else they ask for."""
        groups: dict[object, list[Kind]] = {}
        for kind in kinds:
            spec, requests = kind.first.pod.spec, kind.first.requests
            extended = tuple((name, need) for name, need in requests.items() if "/" in name)
            if (spec.resource_claims or extended) and not any(each.shares for each in kind.survey.fitting.values()):
                key = kind.first.pod.metadata.namespace, spec.resource_claims, spec.scheduling_group, extended
                groups.setdefault(key, []).append(kind)
        for group in (group for group in groups.values() if len(group) > 1):
            first = group[0].first
            limits = {name: Quantity.of(need) for name, need in first.requests.items() if "/" in name}
            tolerations = tuple(each for kind in group for each in kind.first.pod.spec.tolerations)
            containers = (Container(resources=Resources(limits)),)
            spec = PodSpec(
                containers=containers,
                resource_claims=first.pod.spec.resource_claims,
                scheduling_group=first.pod.spec.scheduling_group,
                tolerations=tolerations,
            )
            bare = Kind(
                self._cluster, replace(first.pod, spec=spec, metadata=replace(first.pod.metadata, labels={})), -1
            )
            allowed = {node.ref for kind in group for node in kind.nodes}
            if allowed <= {node.ref for node in bare.nodes}:
                bare.nodes = [node for node in bare.nodes if node.ref in allowed]
                if sum(wanted[kind] for kind in group) > self._bound(bare):
                    return True
        return False

    def _placed(self, packer: Packer, counts: Sequence[int]) -> list[list[Placed]]:
        snapshot = self._cluster.snapshot
        seats = {kind: iter([seat for seat in packer.seats if seat.kind is kind]) for kind in self._kinds}

        def placed(kind: Kind) -> Placed:
            seat = next(seats[kind])
            claims = [link.claim for link in claims_of(snapshot, seat.pod) if link.claim]
            return Placed(seat.node, sorted({str(result.device_id) for claim in claims for result in claim.results}))

        return [[placed(kind) for _ in range(count)] for kind, count in zip(self._kind_of, counts, strict=True)]

    def _stuck(self, packer: Packer, kinds: list[Kind], wanted: Counter[Kind]) -> tuple[int, int, list[Reason]] | None:
        """Go as far as the hardest-first order gets."""
        for kind in sorted(kinds, key=lambda kind: bool(kind.nodes)):
            placed = packer.fill(kind, min(wanted[kind], MAX_PODS), next(kind.starts()))
            if placed < wanted[kind]:
                pod_request = packer.pod_request(kind)
                survey = pod_request.survey() if packer.seats else kind.survey
                return self._kind_of.index(kind), len(packer.seats), reasons(pod_request, survey)
        return None


def _is_local(kind: Kind, node: str) -> bool:
    """Whether the claim that a kind shares would tie all its pods to this node."""
    snapshot = kind.cluster.snapshot
    grants = [grant for grant in kind.survey.fitting[node].grants if grant.link.shared]
    return any(
        (offer := snapshot.offer(result.device_id)) and offer.site == node
        for grant in grants
        for result in grant.results
    )
