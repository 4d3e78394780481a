"""Nodes filed by what they have free, so that the few which are worth scoring are found without a look at the rest."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from gpuledger.simulation.headroom import CARD, FreeCards
from gpuledger.simulation.request_mix import PodSize, Suitability
from gpuledger.simulation.requests import Area
from gpuledger.simulation.state import SimulationState

# How little a pod likes a node, whatever room it has. Lower is better.
Tier: TypeAlias = tuple[int, int]
# The older of two equal nodes comes first, so that one which is yet to be named changes no choice.
# Its last item is the node's name.
Seniority: TypeAlias = tuple[bool, str, str]


class Vacancy(NamedTuple):
    """What a node has free, in thousandths. Nodes with the same share one score."""

    cpu: int
    memory: int
    cards: FreeCards
    suitability: Suitability
    # Its cards that are held or free.
    size: int
    # What `RequestMix.worth` makes of it.
    worth: float


class IndexedNode(NamedTuple):
    tier: Tier
    vacancy: Vacancy
    seniority: Seniority


class Bucket:
    """Nodes in order of their free CPU."""

    def __init__(self) -> None:
        self._vacancies: list[Vacancy] = []
        self._nodes: dict[Vacancy, list[Seniority]] = {}

    def __bool__(self) -> bool:
        return bool(self._vacancies)

    def add(self, node: IndexedNode) -> None:
        if (alike := self._nodes.get(node.vacancy)) is None:
            insort(self._vacancies, node.vacancy)
            alike = self._nodes[node.vacancy] = []
        insort(alike, node.seniority)

    def remove(self, node: IndexedNode) -> None:
        alike = self._nodes[node.vacancy]
        del alike[bisect_left(alike, node.seniority)]
        if not alike:
            del self._nodes[node.vacancy], self._vacancies[bisect_left(self._vacancies, node.vacancy)]

    def with_room(
        self, size: PodSize, takes: Callable[[str], bool], *, tightest_first: bool
    ) -> Iterator[tuple[Vacancy, Seniority]]:
        """The nodes that have the CPU and memory, and that `takes` accepts."""
        vacancies, memory = self._vacancies, size.memory
        places = range(bisect_left(vacancies, (size.cpu,)) if size.cpu else 0, len(vacancies))
        for at in places if tightest_first else reversed(places):
            vacancy = vacancies[at]
            if vacancy.memory >= memory or not memory:
                for node in self._nodes[vacancy]:
                    if takes(node[2]):
                        yield vacancy, node


class TierBuckets:
    def __init__(self) -> None:
        # By whole free cards, whether a part of another is free, suitability and size. Every node is in one.
        self.whole: dict[tuple[int, bool, Suitability, int], Bucket] = defaultdict(Bucket)
        # By what is free of a card in use, and suitability. A node is in one for each such card.
        self.partial: dict[tuple[int, Suitability], Bucket] = defaultdict(Bucket)
        # By a share, the keys of `partial` that have room for it, best first, and how many keys there were then.
        self.orders: dict[int, tuple[int, list[tuple[int, Suitability]]]] = {}

    def of(self, vacancy: Vacancy) -> list[Bucket]:
        cards, suitability = vacancy.cards, vacancy.suitability
        partial = [self.partial[free, suitability] for free in set(cards) if free < CARD]
        return [self.whole[cards.count(CARD), bool(partial), suitability, vacancy.size], *partial]


class NodeIndex:
    """A node that `read` gives None for is left out. Each is read again once the simulation has changed it."""

    def __init__(
        self, state: SimulationState, read: Callable[[str], IndexedNode | None], names: Iterable[str], area: Area = None
    ) -> None:
        self._state, self._read, self._area = state, read, area
        self._seen, self._node_changes = len(state.changed), state.node_changes
        self.tiers: dict[Tier, TierBuckets] = defaultdict(TierBuckets)
        self.nodes: dict[str, IndexedNode] = {}
        self._to_drop: list[str] = []
        # By a label and its value, the nodes that are dropped until any node with that value changes.
        self._by_domain: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in names:
            self._file(name, read(name))

    def copy(self) -> "NodeIndex":
        return NodeIndex(self._state, self._read, self.nodes, self._area)

    def drop(self, name: str, label: str = "") -> None:
        """From the next `update` until the node changes, or any node that has the same value of the label."""
        self._to_drop.append(name)
        if label:
            self._by_domain[label][self._state.snapshot.nodes[name].metadata.labels[label]].append(name)

    def update(self) -> None:
        """No bucket may be in use."""
        state = self._state
        while self._to_drop:
            self._file(self._to_drop.pop(), None)
        if self._seen == len(state.changed):
            return
        due, self._seen = set(state.changed[self._seen :]), len(state.changed)
        nodes = [state.snapshot.nodes[name] for name in due if name in state.snapshot.nodes] if self._by_domain else []
        for label, dropped in self._by_domain.items():
            values = [node.metadata.labels.get(label, "") for node in nodes]
            for value in values if self._node_changes == state.node_changes else list(dropped):
                due.update(dropped.pop(value, ()))
        self._node_changes = state.node_changes
        for name in due if self._area is None else due & self._area:
            self._file(name, self._read(name))

    def _file(self, name: str, new: IndexedNode | None) -> None:
        if (old := self.nodes.get(name)) is new:
            return
        if old:
            del self.nodes[name]
            for bucket in self.tiers[old.tier].of(old.vacancy):
                bucket.remove(old)
        if new:
            self.nodes[name] = new
            for bucket in self.tiers[new.tier].of(new.vacancy):
                bucket.add(new)
