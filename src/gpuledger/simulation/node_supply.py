"""The nodes that groups could add, and the fewest of them with which a gang can be placed."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import TypeAlias

from gpuledger.cluster.pods import Pod
from gpuledger.placement.pod_request import Survey
from gpuledger.placement.reasons import Reason, reasons
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.queues import CPU, MEMORY
from gpuledger.simulation.finder import PASSING
from gpuledger.simulation.requests import GangRequest, Placed, Unplaced
from gpuledger.simulation.shapes import PodShape
from gpuledger.simulation.simulation import Simulation

# What a pod takes of a node, as fractions: cards, CPU and memory.
Fractions: TypeAlias = tuple[float, float, float]
# Given the nodes that have been added, how many more a group may get, and what says so.
Bound: TypeAlias = Callable[[NodeGroup, Counter[NodeGroup]], tuple[float, str]]
_OF_DESCRIPTIONS = (Code.SELECTOR_ERROR, Code.NO_DEVICE_MATCHES, Code.DEVICE_TOO_SMALL)


class NodeSupply:
    """All that it adds is undone with the simulation."""

    def __init__(
        self, simulation: Simulation, groups: Iterable[NodeGroup], bound: Bound = lambda *_: (math.inf, "")
    ) -> None:
        self.simulation = simulation
        self.groups = [group for group in groups if group.template]
        self.bought: Counter[NodeGroup] = Counter()
        # By the name of every node that was ever added, those on their way included.
        self.group_of: dict[str, NodeGroup] = {}
        # How often a bound has kept a node from being added.
        self.times_limited = 0
        self._bound = bound
        self._numbers = count(1)
        self._refusals: dict[PodShape, dict[NodeGroup, Refusal]] = {}

    def room_for(self, group: NodeGroup) -> tuple[int, str]:
        """How many more nodes it may get, and what says so."""
        own = group.room - self.bought[group], f"its maximum size of {group.max_size}"
        room, bound = min(own, self._bound(group, self.bought), key=lambda each: each[0])
        return int(room), bound

    def add_coming(self, group: NodeGroup, *, unfilled: bool = True) -> list[str]:
        names = group.coming(unfilled=unfilled) if group.template else []
        for name in names:
            self._add(group, name)
        return names

    def add(self, group: NodeGroup) -> str | None:
        """The name of one more node, or None where a bound forbids it."""
        if self.room_for(group)[0] < 1:
            self.times_limited += 1
            return None
        self._add(group, name := f"{group.name} #{next(self._numbers)}")
        self.charge(group, 1)
        return name

    def charge(self, group: NodeGroup, nodes: int) -> None:
        """Count nodes as bought, without adding them."""
        self.bought[group] += nodes
        self.simulation.on_undo(partial(self.bought.subtract, {group: nodes}))

    def _add(self, group: NodeGroup, name: str) -> None:
        assert group.template is not None
        self.simulation.add_node(group.template, name)
        self.group_of[name] = group

    def try_samples(self, pods: Iterable[Pod]) -> None:
        """Find out what an empty node of each group says to each pod. It is quicker for many pods at once."""
        simulation, finder = self.simulation, self.simulation.finder
        if unknown := {shape: pod for pod in pods if (shape := finder.shape(pod)) not in self._refusals}:
            with simulation.trial():
                self._add_samples()
                # By family and group, the CPU and memory of a shape that fitted. So will one that asks for no more.
                fitted: dict[tuple[Hashable, NodeGroup], list[int]] = {}
                for shape, pod in sorted(unknown.items(), key=lambda item: item[0].size, reverse=True):
                    size, self._refusals[shape] = [shape.first.needs_milli.get(name, 0) for name in (CPU, MEMORY)], {}
                    for group in self.groups:
                        if (known := fitted.get((shape.family, group))) and all(map(operator.le, size, known)):
                            continue
                        if refusal := self._try_sample(shape, pod, group):
                            self._refusals[shape][group] = refusal
                        else:
                            fitted[shape.family, group] = size

    def _try_sample(self, shape: PodShape, pod: Pod, group: NodeGroup) -> Refusal | None:
        simulation, request = self.simulation, shape.request(pod)
        with simulation.question():
            verdict = request.refusal or request.try_node(simulation.snapshot.nodes[group.name], choosy=False)
        return verdict if isinstance(verdict, Refusal) else simulation.finder.closed(shape, group.name)

    def refusals(self, pod: Pod) -> Mapping[NodeGroup, Refusal]:
        self.try_samples([pod])
        return self._refusals[self.simulation.finder.shape(pod)]

    def suits(self, shape: PodShape, group: NodeGroup) -> bool:
        """For a shape that has been tried on samples."""
        return (refusal := self._refusals[shape].get(group)) is None or refusal.code in PASSING

    def explain(self, pod: Pod) -> tuple[list[Reason], bool]:
        """Why groups do not suit a pod, with their names for nodes; and whether a fuller description might help."""
        refusals, simulation = self.refusals(pod), self.simulation
        with simulation.trial():
            self._add_samples()
            survey = Survey({}, {group.name: refusal for group, refusal in refusals.items()})
            found = reasons(simulation.finder.shape(pod).request(pod), survey) if refusals else []
        described = (no for group, no in refusals.items() if group.template and group.template.source == "annotations")
        return found, any(refusal.code in _OF_DESCRIPTIONS for refusal in described)

    def _add_samples(self) -> None:
        for group in self.groups:
            self._add(group, group.name)

    def place(
        self, request: GangRequest, groups: Sequence[NodeGroup], avoid: Collection[str] = ()
    ) -> Placed | Unplaced | None:
        """Place a gang that needs new nodes, with as few as will do. None if no group has a node to offer it.

        The nodes of a failure are gone again, so it cannot be explained.
        """
        simulation, mark = self.simulation, self.simulation.mark()
        self.try_samples(request.pods)
        shapes = Counter(map(simulation.finder.shape, request.pods))
        suited = {group: {s: n for s, n in shapes.items() if self.suits(s, group)} for group in groups}
        most = +Counter({group: min(sum(pods.values()), self.room_for(group)[0]) for group, pods in suited.items()})
        nodes, step = Counter({group: min(most[group], _least_nodes(suited[group], group)) for group in most}), 1
        found = None
        while most:
            found, used = self._try(request, nodes, avoid)
            if isinstance(found, Placed) or nodes == most or found.is_held_by_queue:
                break
            nodes, step = most & (nodes + Counter(dict.fromkeys(most, step))), 2 * step
        if not isinstance(found, Placed):
            self.times_limited += any(most[group] < sum(pods.values()) for group, pods in suited.items())
            return found
        shape = next(iter(shapes))
        # First fit takes no needless node for equal pods that are free of each other.
        if len(shapes) == 1 and shape.is_local and not (request.has_topology or shape.profile.is_ours):
            return found
        for group in reversed(list(used)):
            while used[group] and used.total() > 1:
                simulation.undo(mark)
                found, fewer = self._try(request, used - Counter([group]), avoid)
                if not isinstance(found, Placed):
                    break
                used = fewer
        return found if isinstance(found, Placed) else self._try(request, used, avoid)[0]

    def _try(
        self, request: GangRequest, nodes: Counter[NodeGroup], avoid: Collection[str]
    ) -> tuple[Placed | Unplaced, Counter[NodeGroup]]:
        """On success, only the new nodes that it uses stay."""
        simulation, mark = self.simulation, self.simulation.mark()
        names = [name for group in nodes.elements() if (name := self.add(group))]
        found = simulation.place(request, avoid=avoid)
        if not isinstance(found, Placed):
            simulation.undo(mark)
            return found, Counter()
        used = set(found.nodes.values())
        for name in (name for name in names if name not in used):
            simulation.remove_node(name)
            self.charge(self.group_of[name], -1)
        return found, Counter(self.group_of[name] for name in names if name in used)


def fractions_of(shape: PodShape, group: NodeGroup) -> Fractions:
    template, needs = group.template, shape.first.needs_milli
    assert template is not None
    offered = template.node.allocatable
    parts = {
        name: need / offered[name].milli for name, need in needs.items() if name in offered and offered[name].milli
    }
    of_units = max((part for name, part in parts.items() if "/" in name), default=0)
    of_cards = float(shape.gpus / template.gpus) if template.gpus else 0
    return min(1, of_units or of_cards), parts.get("cpu", 0), parts.get("memory", 0)


def _least_nodes(pods: Mapping[PodShape, int], group: NodeGroup) -> int:
    """An estimate to start from."""
    columns = zip(
        *([count * part for part in fractions_of(shape, group)] for shape, count in pods.items()), strict=True
    )
    return max(1, math.ceil(max(map(sum, columns)) - 1e-9))
