"""How many new nodes some pods would need, and how much of them would go to waste."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.site import SiteCounter
from gpuledger.nodes.limits import Limits
from gpuledger.nodes.seating import Domain, Seating, Shape, Want
from gpuledger.nodes.waiting import Bundle
from gpuledger.policy.node_groups import NodeGroup

# What a shape takes of a node, as fractions: cards, CPU and memory.
Shares: TypeAlias = tuple[float, float, float]
Ordering: TypeAlias = Callable[[Shares], tuple[float, ...]]

# Largest first, for several meanings of largest.
ORDERINGS: tuple[Ordering, ...] = (
    lambda shares: (max(shares), sum(shares)),
    lambda shares: shares,
    lambda shares: (sum(shares),),
    lambda shares: (shares[1], *shares),
    lambda shares: (shares[2], *shares),
)
# With more shapes than this, only the first ordering is tried.
_FEW_SHAPES = 12


@dataclass
class Option:
    groups: Sequence[NodeGroup]
    ordering: Ordering
    by_priority: bool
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


class Market:
    """What may still be bought in this pass."""

    def __init__(self, existing: Seating, limits: Limits, suits: dict[NodeGroup, set[Shape]], most_nodes: int) -> None:
        self.existing = existing
        self.limits = limits
        self.suits = suits
        self.bought: Counter[NodeGroup] = Counter()
        self.numbers = count(1)
        self._most_nodes = most_nodes

    def room_for(self, group: NodeGroup) -> tuple[int, str]:
        """How many more nodes it may get, and what says so."""
        room, bound = min(
            (group.room - self.bought[group], f"its maximum size of {group.max_size}"),
            (self._most_nodes - self.bought.total(), f"--max-nodes-per-scaleup {self._most_nodes}"),
            self.limits.room_for(group),
            key=lambda each: each[0],
        )
        return int(room), bound

    def charge(self, group: NodeGroup, nodes: int) -> None:
        self.bought[group] += nodes
        self.limits.add(group, nodes)

    def offer(self, groups: Sequence[NodeGroup], bundles: Sequence[Bundle]) -> Option:
        """The best way that was found to serve the bundles from these groups. Nothing is changed."""
        best = self._try(Option(groups, ORDERINGS[0], by_priority=False), bundles)
        if best.is_limited and len({bundle.priority for bundle in bundles}) > 1:
            return self._try(Option(groups, ORDERINGS[0], by_priority=True), bundles)
        shapes = {want.shape for bundle in best.helped for want in bundle.wants}
        for ordering in ORDERINGS[1:] if 1 < len(shapes) <= _FEW_SHAPES else ():
            nodes = best.nodes.total()
            # A node can be saved only if a node's worth of everything is unused.
            if all(unused * nodes >= total - 1e-9 for unused, total in zip(best.unused, best.total, strict=True)):
                other = self._try(Option(groups, ordering, by_priority=False), bundles)
                if (-other.pod_count, other.nodes.total()) < (-best.pod_count, nodes):
                    best = other
        return best

    def accept(self, option: Option) -> Option:
        """Pods whose place matters to other pods stay in the cluster."""
        if all(bundle.is_plain for bundle in option.helped):
            for group, nodes in option.nodes.items():
                self.charge(group, nodes)
            return option
        packer = _Packer(self, Option(option.groups, option.ordering, option.by_priority))
        packer.pack(option.helped)
        self.existing.nodes += packer.new.nodes
        return packer.option

    def _try(self, option: Option, bundles: Sequence[Bundle]) -> Option:
        checkpoint = self.existing.checkpoint()
        _Packer(self, option).pack(bundles)
        self.existing.roll_back(checkpoint)
        for group, nodes in option.nodes.items():
            self.charge(group, -nodes)
        return option


def shares_of(shape: Shape, group: NodeGroup) -> Shares:
    template, needs = group.template, shape.first.needs_milli
    assert template is not None
    offered = template.node.allocatable
    shares = {
        name: need / offered[name].milli for name, need in needs.items() if name in offered and offered[name].milli
    }
    of_units = max((share for name, share in shares.items() if "/" in name), default=0)
    of_cards = float(shape.gpus / template.gpus) if template.gpus else 0
    return min(1, of_units or of_cards), shares.get("cpu", 0), shares.get("memory", 0)


def seat_together(bundle: Bundle, seat: Callable[[Want, Domain | None], Node | None], value: str | None) -> bool:
    """With no `value`, the first pod's node decides the domain. The caller takes back what a failure leaves."""
    for want in bundle.wants:
        node = seat(want, Domain(bundle.topology, value) if bundle.topology and value is not None else None)
        if node is None or (bundle.topology and (value := node.metadata.labels.get(bundle.topology)) is None):
            return False
    return True


class _Packer:
    def __init__(self, market: Market, option: Option) -> None:
        self.option = option
        self.new = Seating(market.existing.cluster)
        self._market = market
        self._cluster = market.existing.cluster
        self._group_of: dict[str, NodeGroup] = {}
        # How many nodes each stands for.
        self._copies: dict[str, int] = {}
        self._suited = set().union(*(market.suits[group] for group in option.groups))

    def pack(self, bundles: Sequence[Bundle]) -> None:
        suited = [each for each in bundles if any(want.shape in self._suited for want in each.wants)]
        levels = sorted({bundle.priority for bundle in suited}, reverse=True) if self.option.by_priority else [None]
        sizes = {shape: self.option.ordering(shares_of(shape, self.option.groups[0])) for shape in self._suited}
        for level in levels:
            plain: dict[Shape, list[Bundle]] = defaultdict(list)
            chosen = (bundle for bundle in suited if level in (None, bundle.priority))
            for bundle in sorted(chosen, key=lambda each: sizes.get(each.wants[0].shape, ()), reverse=True):
                if bundle.is_plain:
                    plain[bundle.wants[0].shape].append(bundle)
                else:
                    self._seat_bundle(bundle)
            self._seat_plain({shape: each[::-1] for shape, each in plain.items()}, repeat=level == levels[-1])
        for node in self.new.nodes:
            self._add_waste(node)
        self.option.pod_count = sum(map(len, self.option.pods.values()))

    def _open(self, group: NodeGroup) -> Node | None:
        if self._market.room_for(group)[0] < 1:
            self.option.is_limited = True
            return None
        node = group.add_node(self._cluster, next(self._market.numbers))
        self.new.nodes.append(node)
        self._group_of[node.metadata.name], self._copies[node.metadata.name] = group, 1
        self._charge(group, 1)
        return node

    def _charge(self, group: NodeGroup, nodes: int) -> None:
        self._market.charge(group, nodes)
        self.option.nodes = +Counter({**self.option.nodes, group: self.option.nodes[group] + nodes})

    def _close_after(self, kept: int) -> None:
        for node in self.new.nodes[kept:]:
            self._charge(self._group_of[node.metadata.name], -1)

    def _seat_on_new(self, want: Want, within: Domain | None) -> Node | None:
        if node := self.new.seat(want, within):
            return node
        for group in self.option.groups:
            checkpoint = self.new.checkpoint()
            if want.shape in self._market.suits[group] and self._open(group):
                if node := self.new.seat(want, within):
                    return node
                self._close_after(checkpoint.nodes)
                self.new.roll_back(checkpoint)
        return None

    def _seat_bundle(self, bundle: Bundle) -> None:
        existing, template = self._market.existing, self.option.groups[0].template
        assert template is not None

        def anywhere(want: Want, within: Domain | None) -> Node | None:
            return existing.seat(want, within) or self._seat_on_new(want, within)

        # Room that exists is used first. That may tie the rest to a place with no room, so it is also tried without.
        attempts = [(anywhere, bundle.domain or template.node.metadata.labels.get(bundle.topology))]
        for seat, value in [*attempts[: bundle.gang is not None], (self._seat_on_new, bundle.domain)]:
            before, checkpoint = existing.checkpoint(), self.new.checkpoint()
            if seat_together(bundle, seat, value) and (seats := self.new.seats[checkpoint.seats :]):
                group_of = {pod.ref: self._group_of[node.metadata.name] for pod, node in seats}
                for pod in bundle.pods:
                    self.option.pods[group_of.get(pod.ref) or group_of[seats[0][0].ref]].append(pod)
                self.option.helped.append(bundle)
                return
            self._close_after(checkpoint.nodes)
            self.new.roll_back(checkpoint)
            existing.roll_back(before)

    def _seat_plain(self, left: dict[Shape, list[Bundle]], *, repeat: bool) -> None:
        """One node is filled at a time. While there are pods for more of the same, those nodes are only counted."""
        for node in self.new.nodes:
            self._fill(node, left)
        group = self.option.groups[0]
        while any(left.values()):
            checkpoint = self.new.checkpoint()
            if (fresh := self._open(group)) is None:
                return
            if not (pattern := self._fill(fresh, left)):
                self._close_after(checkpoint.nodes)
                self.new.roll_back(checkpoint)
                return
            more = min(self._market.room_for(group)[0], *(len(left[shape]) // n for shape, n in pattern.items()))
            if repeat and more:
                self._charge(group, more)
                self._copies[fresh.metadata.name] += more
                for shape, each in pattern.items():
                    self._serve(group, [left[shape].pop() for _ in range(each * more)])

    def _fill(self, node: Node, left: dict[Shape, list[Bundle]]) -> Counter[Shape]:
        pattern: Counter[Shape] = Counter()
        only = Seating(self._cluster, [node])
        for shape, bundles in left.items():
            while bundles and only.seat(bundles[-1].wants[0]):
                self._serve(self._group_of[node.metadata.name], [bundles.pop()])
                pattern[shape] += 1
        return pattern

    def _serve(self, group: NodeGroup, bundles: Iterable[Bundle]) -> None:
        for bundle in bundles:
            self.option.helped.append(bundle)
            self.option.pods[group].append(bundle.wants[0].pod)

    def _add_waste(self, node: Node) -> None:
        name, option = node.metadata.name, self.option
        counts = SiteCounter(self._cluster.inventory, name).count().counts
        amounts = [(float(counts.gpus - counts.allocated), float(counts.gpus))]
        for resource in ("cpu", "memory"):
            total = node.allocatable.get(resource)
            amounts.append((max(0, self._cluster.free_milli(node, resource)), total.milli if total else 0))
        for at, (unused, whole) in enumerate(amounts):
            option.unused[at] += unused * self._copies[name]
            option.total[at] += whole * self._copies[name]
