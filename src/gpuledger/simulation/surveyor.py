"""Where each of many waiting pods fits, and why not elsewhere, at a cost that does not grow with their shapes.

Pods that ask for the same devices on the same nodes share one survey of the cluster, made for a pod that has no CPU,
memory, volumes or rules about neighbours. What is left for each is to check those on the nodes that are still open.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache, partial
from heapq import nlargest
from itertools import compress, repeat
from operator import le
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.affinity import Affinity
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import ratio
from gpuledger.placement.group import Group, distinct
from gpuledger.placement.pending_claims import encoded
from gpuledger.placement.pod_request import SIZE_RESOURCES, PodRequest, Survey, without_size
from gpuledger.placement.reasons import Reason, reason_for_group, reasons, relevance_of
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.simulation.simulation import Simulation

# The refusals that give way to one for a volume or a neighbour, and those that give way to too little CPU or memory.
_LAST = frozenset({Code.ROOM_RESERVED, Code.DUAL_ALLOCATORS, Code.SHARED_BY_SCHEME, Code.CANNOT_TELL})
_AFTER_RESOURCES = _LAST | {Code.HOST_PORT, Code.RESOURCE_IN_USE}


class SurveySummary(NamedTuple):
    """What `NodeFinder.survey` and `reasons` give together."""

    schedulable: bool | None
    # In no order.
    fitting: list[str]
    # The one to act on first. Each is put into words when it is asked for, which must be before anything changes.
    reasons: Iterator[Reason]


class _Finding(NamedTuple):
    order: tuple[Any, ...]
    words: Callable[[], Reason]


class _Room(NamedTuple):
    cpu: int
    memory: int
    name: str


class _Rooms:
    """Nodes in order of their free CPU, so that those with enough are found with no loop in Python."""

    def __init__(self, rooms: Iterable[_Room]) -> None:
        in_order = sorted(rooms)
        self._cpu = [each.cpu for each in in_order]
        self._memory = [each.memory for each in in_order]
        self._names = [each.name for each in in_order]

    def with_at_least(self, cpu: int, memory: int) -> list[str]:
        first = bisect_left(self._cpu, cpu)
        return list(compress(self._names[first:], map(le, repeat(memory), self._memory[first:])))


class _Split(NamedTuple):
    """The nodes, for all pods that the same ones are too small for."""

    # By resource, what each node has of it in all.
    too_small: dict[str, list[tuple[int, str]]]
    settled: list[_Finding]
    # What each of the others has free.
    open: list[_Room]
    # The same, by whether a pod with no size fits there.
    fitting: _Rooms
    refusing: _Rooms


class Surveyor:
    def __init__(self, simulation: Simulation, *, closest_nodes: int = 50) -> None:
        """Advice on CPU and memory looks at that many nodes."""
        self._closest_nodes = closest_nodes
        self._simulation = simulation
        self._families: dict[Hashable, _Family] = {}
        self._keys: dict[Hashable, Hashable] = {}
        self._seen = len(simulation.changed)
        self._versions = dict(simulation.versions)
        self._reserved = dict(simulation.reserved)

    def summary(self, pod: Pod, *, running_gang: Hashable = None) -> SurveySummary:
        """For the pod alone. What is shared is kept for as long as the simulation is in the same state.

        Advice spares a pod's own gang, so one that is partly running shares a survey with no other.
        """
        finder = self._simulation.finder
        self._forget_if_changed()
        shape = finder.shape(pod)
        request = shape.request(pod)
        if not (request.refusal or (self._simulation.snapshot.gaps and request.reads_surroundings)):
            if shape.family not in self._keys:
                self._keys[shape.family] = _anonymous_spec(request), shape.devices, shape.profile.pool
            if (key := (self._keys[shape.family], running_gang)) not in self._families:
                self._families[key] = _Family(self._simulation, _bare(request))
            if summary := self._families[key].summary(request, self._closest_nodes):
                return summary
        survey = finder.survey(pod)
        return SurveySummary(survey.schedulable, list(survey.fitting), iter(reasons(request, survey)))

    def _forget_if_changed(self) -> None:
        simulation, versions = self._simulation, self._simulation.versions
        due, self._seen = set(simulation.changed[self._seen :]), len(simulation.changed)
        if self._reserved != simulation.reserved or any(self._versions.get(name) != versions[name] for name in due):
            self._families.clear()
            self._versions.update({name: versions[name] for name in due})
            self._reserved = dict(simulation.reserved)


def _bare(request: PodRequest) -> Pod:
    """The pod without its size, volumes and rules, and without the labels for which other pods keep it away."""
    pod, read = request.pod, {each.key for pods, _ in request.neighbours.repelling_terms()[1] for each in pods.labels}
    affinity = Affinity(node_affinity=pod.spec.affinity.node_affinity)
    spec = replace(without_size(pod.spec), volumes=(), affinity=affinity, topology_spread_constraints=())
    labels = {key: value for key, value in pod.metadata.labels.items() if key not in read}
    return replace(pod, spec=spec, metadata=replace(pod.metadata, labels=labels))


def _anonymous_spec(request: PodRequest) -> bytes:
    """The bare pod's spec, without the names that it gives to its own parts."""
    spec = _bare(request).spec
    parts = [[replace(e, name="", volume_mounts=()) for e in each] for each in (spec.containers, spec.init_containers)]
    return encoded((replace(spec, containers=(), init_containers=(), resource_claims=()), parts))


class _Family:
    def __init__(self, simulation: Simulation, bare: Pod) -> None:
        self._simulation, finder, nodes = simulation, simulation.finder, simulation.snapshot.nodes
        self._request = finder.shape(bare).request(bare)
        self._survey: Survey = finder.survey(bare)
        refused = self._survey.refused
        # An error counts only on a node that has the CPU and memory, and a repelling term may not hold for the others.
        is_own = self._request.reads_surroundings or any(each.fatal for each in refused.values())
        self._is_usable = bool(nodes) and not is_own
        self._totals = {
            name: tuple(nodes[name].allocatable[r].milli if r in nodes[name].allocatable else 0 for r in SIZE_RESOURCES)
            for name in sorted(nodes)
            if name not in refused or refused[name].code in _AFTER_RESOURCES
        }
        self._sizes = [sorted({totals[at] for totals in self._totals.values()}) for at in range(len(SIZE_RESOURCES))]
        self._splits: dict[tuple[int, ...], _Split] = {}

    def summary(self, request: PodRequest, closest_nodes: int) -> SurveySummary | None:
        if not self._is_usable:
            return None
        cpu, memory = needs = [request.needs_milli.get(name, 0) for name in SIZE_RESOURCES]
        if (key := tuple(map(bisect_left, self._sizes, needs))) not in self._splits:
            self._splits[key] = self._split(needs)
        split, refused = self._splits[key], self._survey.refused
        # A pod that asks for none of a resource is not refused for it, even where it is overcommitted.
        cpu, memory = cpu or -(2**100), memory or -(2**100)
        fitting = split.fitting.with_at_least(cpu, memory)
        late = {name: refused[name] for name in sorted(split.refusing.with_at_least(cpu, memory))}
        if request.reads_surroundings:
            nodes = self._simulation.snapshot.nodes
            for name in (*fitting, *(name for name, refusal in late.items() if refusal.code in _LAST)):
                if isinstance(verdict := request.try_surroundings(nodes[name]), Refusal):
                    late[name] = verdict
            fitting, late = [name for name in fitting if name not in late], dict(sorted(late.items()))

        def in_order() -> Iterator[Reason]:
            short = partial(_short, request, closest_nodes=closest_nodes)
            found = split.settled + _findings(request, late)
            for name, nodes in split.too_small.items():
                found += short(Code.RESOURCE_TOO_SMALL, name, [each for each in nodes if each[0]])
                found += short(Code.RESOURCE_NOT_OFFERED, name, [each for each in nodes if not each[0]])
            in_use = (
                [(max(0, has), name) for has, _, name in split.open if has < cpu],
                [(max(0, has), name) for has_cpu, has, name in split.open if has < memory and has_cpu >= cpu],
            )
            for name, nodes in zip(SIZE_RESOURCES, in_use, strict=True):
                found += short(Code.RESOURCE_IN_USE, name, nodes)
            yield from (each.words() for each in sorted(found, key=lambda each: each.order))

        is_unsure = any(each.unsure for each in late.values())
        return SurveySummary(True if fitting else None if is_unsure else False, fitting, in_order())

    def _split(self, needs: list[int]) -> _Split:
        cluster, settled = self._simulation.cluster, dict(self._survey.refused)
        too_small: dict[str, list[tuple[int, str]]] = defaultdict(list)
        rooms = []
        for name, totals in self._totals.items():
            refusal = settled.get(name)
            if totals[0] < needs[0] or totals[1] < needs[1]:
                at = totals[0] >= needs[0]
                too_small[SIZE_RESOURCES[at]].append((totals[at], name))
            elif refusal and refusal.code == Code.RESOURCE_IN_USE and "/" in str(refusal.subject):
                continue
            else:
                node = cluster.snapshot.nodes[name]
                rooms.append(_Room(cluster.free_milli(node, "cpu"), cluster.free_milli(node, "memory"), name))
            settled.pop(name, None)
        refused = self._survey.refused
        fitting, refusing = (_Rooms(e for e in rooms if (e.name in refused) is sort) for sort in (False, True))
        return _Split(too_small, _findings(self._request, settled), rooms, fitting, refusing)


def _findings(request: PodRequest, refused: dict[str, Refusal]) -> list[_Finding]:
    groups: dict[Hashable, dict[str, Refusal]] = defaultdict(dict)
    for name, refusal in refused.items():
        groups[refusal.code, refusal.subject][name] = refusal

    def words(refusals: dict[str, Refusal]) -> Reason:
        return reason_for_group(Group(request, refusals), list(refusals))

    return [
        _Finding((min(map(relevance_of, distinct(each).values())), -len(each), min(each)), cache(partial(words, each)))
        for each in groups.values()
    ]


def _short(
    request: PodRequest, code: Code, resource: str, nodes: list[tuple[int, str]], closest_nodes: int
) -> list[_Finding]:
    """For nodes that each have too little of a resource, given in order of name with what they have."""
    if not nodes:
        return []
    need = ratio(request.needs_milli[resource], 1000)
    best = Refusal(code, resource, ratio(max(nodes)[0], 1000), need)

    def words() -> Reason:
        closest = sorted(nlargest(closest_nodes, nodes, key=lambda each: each[0]), key=lambda each: each[1])
        refusals = {name: Refusal(code, resource, ratio(has, 1000), need) for has, name in closest}
        total = ratio(sum([has for has, _ in nodes]), 1000)
        return reason_for_group(Group(request, refusals, total), [name for _, name in nodes])

    return [_Finding((relevance_of(best), -len(nodes), nodes[0][1]), words)]
