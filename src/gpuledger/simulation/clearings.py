"""Sets of pods whose leaving a node may let another pod in: the smallest first, and of those the cheapest.

Adding up only chooses what is worth trying. Placement says whether the pod then fits.
"""

import heapq
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import count
from typing import NamedTuple, TypeAlias

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact, to_milli
from gpuledger.ledger.charges import cards_by_pod
from gpuledger.placement.verdicts import Refusal
from gpuledger.policy.queues import CPU, MEMORY
from gpuledger.simulation.finder import NodeFinder
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.victims import CURABLE

# Lower is cheaper, and a set costs the sum in each place. None is for a pod that must stay.
CostOf: TypeAlias = Callable[[Pod], Sequence[float] | None]
# Cards, and thousandths of CPU and of memory.
_Size: TypeAlias = tuple[Exact, int, int]


class Tenant(NamedTuple):
    cost: tuple[float, ...]
    ref: Ref
    size: _Size
    pod: Pod


class Clearing(NamedTuple):
    node: str
    tenants: tuple[Tenant, ...]


class Clearings:
    def __init__(self, simulation: Simulation, cost_of: CostOf) -> None:
        self._simulation = simulation
        self._cost_of = cost_of
        self._cards: dict[int, dict[Ref, Exact]] = {}
        self._known: dict[Ref, Tenant | None] = {}
        # What a search may still spend. A step is about the time of placing one pod.
        self.steps: float = 0

    def tenants(self, name: str, *, only_holders: bool = False) -> list[Tenant]:
        """The pods there that may move, cheapest first. One that the plan has placed moves no further."""
        simulation, cards, found = self._simulation, self._cards_on(name), list[Tenant]()
        for pod in simulation.snapshot.pods_by_node[name]:
            if (ref := pod.ref) not in simulation.placed and (ref in cards or not only_holders):
                if ref not in self._known:
                    self._known[ref] = self._tenant(pod, cards.get(ref, 0))
                    self.steps -= 0.2
                found += filter(None, [self._known[ref]])
        return sorted(found)

    def for_pod(
        self,
        pod: Pod,
        names: Collection[str],
        *,
        most: float,
        may_move: Callable[[Tenant], bool],
        least: int = 1,
        largest: float = math.inf,
    ) -> Iterator[Clearing]:
        """Of `least` to `most` pods each. A node that changes between two of them starts over.

        `may_move` must refuse a tenant with more than `largest` cards.
        """
        simulation, serials, gpus = self._simulation, count(), self._simulation.finder.shape(pod).gpus
        heap: list[tuple[int, tuple[float, ...], int, str, int, Clearing | None, Iterator[Clearing] | None]] = []

        def enter(name: str) -> None:
            if (fewest := max(least, self._fewest(name, gpus, largest))) <= most and fewest < math.inf:
                heapq.heappush(heap, (int(fewest), (), next(serials), name, simulation.versions[name], None, None))

        for name in sorted(names):
            enter(name)
        self.steps -= len(names) / 50
        while heap and self.steps > 0:
            size, _, _, name, version, clearing, rest = heapq.heappop(heap)
            if clearing and version == simulation.versions[name] and all(map(may_move, clearing.tenants)):
                yield clearing
            if version != simulation.versions[name]:
                enter(name)
            elif following := next(rest := rest or self._on_node(pod, name, size, most, may_move), None):
                cost = tuple(map(sum, zip(*(each.cost for each in following.tenants), strict=True)))
                heapq.heappush(heap, (len(following.tenants), cost, next(serials), name, version, following, rest))

    def _fewest(self, name: str, gpus: Exact, largest: float) -> float:
        """As far as cards tell, and as if every pod of up to `largest` cards could move."""
        short, fewest = gpus - self._simulation.headroom(name).free, 0
        for held in sorted(self._cards_on(name).values(), reverse=True) if short > 0 else ():
            if held <= largest:
                short, fewest = short - held, fewest + 1
            if short <= 0:
                break
        return fewest if short <= 0 else math.inf

    def _on_node(
        self, pod: Pod, name: str, least: int, most: float, may_move: Callable[[Tenant], bool]
    ) -> Iterator[Clearing]:
        simulation, shape = self._simulation, self._simulation.finder.shape(pod)
        node, needs, first = simulation.snapshot.nodes[name], shape.first.needs_milli, shape.first
        cpu, memory = (needs[e] - simulation.cluster.free_milli(node, e) if e in needs else 0 for e in (CPU, MEMORY))
        short = (shape.gpus - simulation.headroom(name).free, cpu, memory)
        lacks_only_cards = short[0] > 0 and max(cpu, memory) <= 0 and not (first.ports or first.neighbours.apart)
        tenants = list(filter(may_move, self.tenants(name, only_holders=lacks_only_cards)))
        self.steps -= 0.1
        is_checked = False
        for size in range(least, int(min(most, len(tenants))) + 1):
            seen: set[Hashable] = set()
            for chosen in self._covers(tenants, size, short):
                if not (is_checked := is_checked or could_be_cleared(simulation.finder, pod, name)):
                    return
                if (key := tuple(self._likeness(each) for each in chosen)) not in seen:
                    seen.add(key)
                    yield Clearing(name, chosen)

    def _covers(self, tenants: Sequence[Tenant], size: int, short: _Size) -> Iterator[tuple[Tenant, ...]]:
        """The sets of that many that free at least `short`."""
        self.steps -= 0.02
        if len(tenants) < size or self.steps <= 0:
            return
        for at in range(3):
            if short[at] > 0 and sum(heapq.nlargest(size, (each.size[at] for each in tenants))) < short[at]:
                return
        if not size:
            yield ()
        for at, first in enumerate(tenants if size else ()):
            left = (short[0] - first.size[0], short[1] - first.size[1], short[2] - first.size[2])
            yield from ((first, *rest) for rest in self._covers(tenants[at + 1 :], size - 1, left))

    def _likeness(self, tenant: Tenant) -> Hashable:
        """Pods of one controller are alike, unless the devices or volumes that they hold tell them apart."""
        spec, owner = tenant.pod.spec, tenant.pod.metadata.owner
        is_plain = owner and owner.kind == "ReplicaSet" and not (spec.resource_claims or tenant.size[0] % 1)
        return (owner, tenant.size, tenant.cost) if is_plain else tenant.ref

    def _cards_on(self, name: str) -> dict[Ref, Exact]:
        if (version := self._simulation.versions[name]) not in self._cards:
            held = cards_by_pod(self._simulation.count(name))
            self._cards[version] = {ref: sum(cards.values()) for ref, cards in held.items()}
        return self._cards[version]

    def _tenant(self, pod: Pod, cards: Exact) -> Tenant | None:
        if (cost := self._cost_of(pod)) is None:
            return None
        requests = pod.spec.effective_requests()
        size = (cards, to_milli(requests.get(CPU, 0)), to_milli(requests.get(MEMORY, 0)))
        return Tenant((*cost, float(cards)), pod.ref, size, pod)


def could_be_cleared(finder: NodeFinder, pod: Pod, name: str) -> bool:
    """Whether what keeps a pod off a node could leave with other pods."""
    verdict = finder.verdict(shape := finder.shape(pod), shape.request(pod), name)
    return not isinstance(verdict, Refusal) or verdict.code in CURABLE
