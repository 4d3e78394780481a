"""How many new nodes of a group the waiting pods would need, and how much of them would go to waste."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from gpuledger.cluster.pods import Pod
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.node_templates import HOSTNAME_LABEL
from gpuledger.policy.queues import CPU, MEMORY
from gpuledger.simulation.node_supply import Fractions, NodeSupply, fractions_of
from gpuledger.simulation.requests import GangRequest, Placed, Unplaced
from gpuledger.simulation.shapes import PodShape
from gpuledger.simulation.simulation import Simulation

Ordering: TypeAlias = Callable[[Fractions], tuple[float, ...]]

# Largest first, for several meanings of largest.
ORDERINGS: tuple[Ordering, ...] = (
    lambda parts: (max(parts), sum(parts)),
    lambda parts: parts,
    lambda parts: (sum(parts),),
    lambda parts: (parts[1], *parts),
    lambda parts: (parts[2], *parts),
)
# With more shapes than this, only the first ordering is tried.
_FEW_SHAPES = 12


class Bundle:
    """Waiting pods that get room all together or not at all: a gang's, or those that share a claim."""

    def __init__(self, simulation: Simulation, request: GangRequest, after: "Bundle | None" = None) -> None:
        """`after` is the minimum of their gang, without which they cannot start."""
        self.request, self.after, self.pods = request, after, request.pods
        self.shapes = [simulation.finder.shape(pod) for pod in self.pods]
        self.shape = max(self.shapes, key=lambda each: each.gpus)
        job = simulation.job_of(self.pods[0])
        self.priority = job.terms.priority if job else self.pods[0].spec.priority or 0
        # A queue with bounds serves the oldest first, so such pods are not sorted by size.
        self.is_rationed = job is not None and any(
            each.limit or (each.quota and not job.terms.preemptible) for each in job.queue.path
        )
        is_alone = len(self.pods) == 1 and not (request.has_topology or after or self.is_rationed)
        # Whether it takes the same of any new node, whatever else is placed.
        self.is_plain = is_alone and self.shape.is_local

    @property
    def needs_one_zone(self) -> bool:
        """Or some other domain that is wider than a node, and so lies within a zone or may."""
        keys = {key for shape in set(self.shapes) for _, key in shape.first.neighbours.near}
        return len(self.pods) > 1 and bool((keys | _required_labels(self.request)) - {"", HOSTNAME_LABEL})

    def may_start(self, simulation: Simulation) -> bool:
        return self.after is None or self.after.pods[0].ref in simulation.placed


def _required_labels(request: GangRequest) -> set[str]:
    return {request.required}.union(*map(_required_labels, request.children))


@dataclass
class Expansion:
    """One way to grow."""

    groups: Sequence[NodeGroup]
    ordering: Ordering = ORDERINGS[0]
    by_priority: bool = False
    nodes: Counter[NodeGroup] = field(default_factory=Counter)
    pods: dict[NodeGroup, list[Pod]] = field(default_factory=lambda: defaultdict(list))
    helped: list[Bundle] = field(default_factory=list)
    pod_count: int = 0
    # Whether a bound stopped it from adding a node.
    is_limited: bool = False
    # Of cards, CPU and memory on the new nodes.
    unused: list[float] = field(default_factory=lambda: [0, 0, 0])
    total: list[float] = field(default_factory=lambda: [0, 0, 0])

    @property
    def waste(self) -> tuple[float, float]:
        """The unused fraction of the cards, and then those of CPU and memory."""
        gpus, cpu, memory = (part / whole if whole else 0 for part, whole in zip(self.unused, self.total, strict=True))
        return round(gpus, 6), round(cpu + memory, 6)


class Estimator:
    def __init__(self, supply: NodeSupply, avoid: Collection[str]) -> None:
        self.supply, self.avoid = supply, avoid

    def offer(self, groups: Sequence[NodeGroup], bundles: Sequence[Bundle]) -> Expansion:
        """The best way that was found to serve the bundles from these groups. Nothing is changed."""
        best = self._try(Expansion(groups), bundles)
        if best.is_limited and len({bundle.priority for bundle in bundles}) > 1:
            return self._try(Expansion(groups, by_priority=True), bundles)
        shapes = {shape for bundle in best.helped for shape in bundle.shapes}
        for ordering in ORDERINGS[1:] if 1 < len(shapes) <= _FEW_SHAPES and len(bundles) > 1 else ():
            nodes = best.nodes.total()
            # A node can be saved only if a node's worth of everything is unused.
            if all(unused * nodes >= total - 1e-9 for unused, total in zip(best.unused, best.total, strict=True)):
                other = self._try(Expansion(groups, ordering), bundles)
                if (-other.pod_count, other.nodes.total()) < (-best.pod_count, nodes):
                    best = other
        return best

    def accept(self, offer: Expansion, *, places_all: bool) -> Expansion:
        """Unless it `places_all`, plain pods and their nodes may be only counted."""
        if not places_all and all(bundle.is_plain for bundle in offer.helped):
            for group, nodes in offer.nodes.items():
                self.supply.charge(group, nodes)
            return offer
        return _FirstFit(self, Expansion(offer.groups, offer.ordering, offer.by_priority), places_all).pack(
            offer.helped
        )

    def _try(self, expansion: Expansion, bundles: Sequence[Bundle]) -> Expansion:
        with self.supply.simulation.trial():
            return _FirstFit(self, expansion, places_all=False).pack(bundles)


class _FirstFit:
    def __init__(self, estimator: Estimator, expansion: Expansion, places_all: bool) -> None:
        self._supply, self._avoid, self._simulation = estimator.supply, estimator.avoid, estimator.supply.simulation
        self._expansion, self._places_all = expansion, places_all
        self._earlier = set(self._simulation.added)
        # For a node that stands for more than itself, how many others.
        self._copies: Counter[str] = Counter()

    def pack(self, bundles: Sequence[Bundle]) -> Expansion:
        supply, expansion = self._supply, self._expansion
        bought, times_limited = supply.bought.copy(), supply.times_limited
        shapes = {shape for bundle in bundles for shape in bundle.shapes}
        suited = (shape for shape in shapes if any(supply.suits(shape, group) for group in expansion.groups))
        sizes = {shape: expansion.ordering(fractions_of(shape, expansion.groups[0])) for shape in suited}
        bundles = [bundle for bundle in bundles if any(shape in sizes for shape in bundle.shapes)]

        def rank(bundle: Bundle) -> tuple[object, ...]:
            return (
                not bundle.after,
                bundle.is_rationed,
                (bundle.priority,) if bundle.is_rationed else sizes.get(bundle.shape, ()),
            )

        levels = sorted({bundle.priority for bundle in bundles}, reverse=True) if expansion.by_priority else [None]
        for level in levels:
            plain: dict[PodShape, list[Bundle]] = defaultdict(list)
            for bundle in sorted((each for each in bundles if level in (None, each.priority)), key=rank, reverse=True):
                if bundle.is_plain:
                    plain[bundle.shape].append(bundle)
                elif bundle.may_start(self._simulation):
                    self._place(bundle)
            repeats = level == levels[-1] and not self._places_all
            self._place_plain({shape: each[::-1] for shape, each in plain.items()}, repeats=repeats)
        for name, nodes in self._distinct_nodes():
            self._add_waste(name, nodes)
        expansion.nodes, expansion.is_limited = supply.bought - bought, supply.times_limited > times_limited
        expansion.pod_count = sum(map(len, expansion.pods.values()))
        return expansion

    def _new_nodes(self) -> list[str]:
        return [name for name in self._simulation.added if name not in self._earlier]

    def _place(self, bundle: Bundle) -> None:
        supply, groups = self._supply, self._expansion.groups
        has_new = len(self._simulation.added) > len(self._earlier) or bundle.after
        found: Placed | Unplaced | None = self._simulation.place(bundle.request, avoid=self._avoid) if has_new else None
        if not isinstance(found, Placed):
            usable = [group for group in groups if not (group.spans_zones and bundle.needs_one_zone)]
            found = supply.place(bundle.request, usable, self._avoid)
        if isinstance(found, Placed):
            owners = {ref: group for ref, name in found.nodes.items() if (group := supply.group_of.get(name)) in groups}
            for pod in bundle.pods:
                self._expansion.pods[owners.get(pod.ref) or next(filter(None, owners.values()), groups[0])].append(pod)
            self._expansion.helped.append(bundle)

    def _place_plain(self, left: dict[PodShape, list[Bundle]], *, repeats: bool) -> None:
        """One node is filled at a time. While there are pods for more of the same, those nodes are only counted."""
        supply, group = self._supply, self._expansion.groups[0]
        for name in self._new_nodes():
            self._fill(name, left)
        while left:
            mark = self._simulation.mark()
            if not ((fresh := supply.add(group)) and (pattern := self._fill(fresh, left))):
                self._simulation.undo(mark)
                return
            more = min(supply.room_for(group)[0], *(len(left.get(shape, ())) // n for shape, n in pattern.items()))
            if repeats and more:
                supply.charge(group, more)
                self._copies[fresh] += more
                for shape, each in pattern.items():
                    self._serve(group, [left[shape].pop() for _ in range(each * more)])
                    if not left[shape]:
                        del left[shape]

    def _fill(self, name: str, left: dict[PodShape, list[Bundle]]) -> Counter[PodShape]:
        """Shapes that it uses up are taken out of `left`. One that is plainly too large is not tried."""
        simulation, pattern = self._simulation, Counter[PodShape]()
        node, free_milli = simulation.snapshot.nodes[name], simulation.cluster.free_milli
        cpu, memory, version = free_milli(node, CPU), free_milli(node, MEMORY), simulation.versions[name]
        for shape, bundles in left.items():
            while bundles and version not in shape.devices.short:
                _, needs_cpu, needs_memory = shape.size
                if (needs_cpu and needs_cpu > cpu) or (needs_memory and needs_memory > memory):
                    break
                if not simulation.place_at(bundles[-1].pods, {bundles[-1].pods[0].ref: name}):
                    break
                self._serve(self._supply.group_of[name], [bundles.pop()])
                pattern[shape] += 1
                cpu, memory, version = free_milli(node, CPU), free_milli(node, MEMORY), simulation.versions[name]
        for shape in [shape for shape in pattern if not left[shape]]:
            del left[shape]
        return pattern

    def _serve(self, group: NodeGroup, bundles: list[Bundle]) -> None:
        self._expansion.helped += bundles
        self._expansion.pods[group] += [bundle.pods[0] for bundle in bundles]

    def _distinct_nodes(self) -> Iterator[tuple[str, int]]:
        """One of each set of new nodes that got the same pods in the same order, and how many it stands for."""
        simulation, alike = self._simulation, defaultdict[Hashable, list[str]](list)
        for name in self._new_nodes():
            placed = (simulation.placed.get(pod.ref) for pod in simulation.snapshot.pods_by_node[name])
            shapes = (simulation.finder.shape(each[0].pod) for each in placed if each)
            alike[self._supply.group_of[name], *shapes].append(name)
        return ((names[0], sum(1 + self._copies[name] for name in names)) for names in alike.values())

    def _add_waste(self, name: str, nodes: int) -> None:
        simulation, node = self._simulation, self._simulation.snapshot.nodes[name]
        counts = simulation.count(name).counts
        amounts = [(float(counts.gpus - counts.allocated), float(counts.gpus))]
        for resource in ("cpu", "memory"):
            total = node.allocatable.get(resource)
            amounts.append((max(0, simulation.cluster.free_milli(node, resource)), total.milli if total else 0))
        for at, (unused, whole) in enumerate(amounts):
            self._expansion.unused[at] += unused * nodes
            self._expansion.total[at] += whole * nodes
