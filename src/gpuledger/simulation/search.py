"""Whether a gang fits in some arrangement that placing its pods one by one has missed.

That is bin packing, so there is no quick method that is always right. A no is proved by counting where it can be, and
else by trying every arrangement, within the question's budget.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import TypeAlias

from msgspec.structs import replace

from gpuledger.cluster.meta import NEW
from gpuledger.cluster.pods import Container, Pod, PodSpec, Resources
from gpuledger.cluster.quantity import Quantity
from gpuledger.placement.neighbours import pods_read_by
from gpuledger.placement.verdicts import Refusal, cannot_tell
from gpuledger.simulation.device_supply import DeviceSupply
from gpuledger.simulation.finder import NodeFinder
from gpuledger.simulation.packer import Packer, PodKind
from gpuledger.simulation.requests import Area, GangRequest

# The most pods that Kubernetes supports in a cluster.
MAX_PODS = 150_000
UNFINISHED = cannot_tell("no arrangement was found, but not all of them were tried")
_Levels: TypeAlias = tuple[tuple[int, str], ...]


def search(finder: NodeFinder, request: GangRequest, within: Area, avoid: Collection[str]) -> bool | Refusal:
    """True with the pods in place, False where there is no way, and else why it cannot be told."""
    doubt: bool | Refusal = False
    for area in request.domains(finder.state.snapshot, request.required, within) if request.required else [within]:
        if (found := GangSearch(finder, request, area, avoid).run()) is True:
            return True
        doubt = doubt or found
    return doubt


class GangSearch:
    """The request's own topology is not looked at: `area` stands for it."""

    def __init__(self, finder: NodeFinder, request: GangRequest, area: Area, avoid: Collection[str]) -> None:
        self._finder, self._state = finder, finder.state
        self._request, self._area, self._avoid = request, area, avoid
        census = self._state.cluster.census
        samples = {(finder.shape(pod), *pod.metadata.labels.items()): pod for pod in request.pods}
        selected = {each for pod in samples.values() for each in pods_read_by(pod)}
        selected |= {each for pod in samples.values() for (each, _), _ in census.repellers_of(pod)}
        # Labels tell pods apart only where some rule reads them.
        seen_as = {
            key: (*pods_read_by(pod), *(census.includes(s, pod) for s in selected)) for key, pod in samples.items()
        }
        groups: dict[tuple[Hashable, Area, _Levels], list[Pod]] = defaultdict(list)
        for pod, own_area, levels in self._members(request, area, ()):
            shape, job, name = finder.shape(pod), self._state.job_of(pod), pod.metadata.name
            volumes = (
                name if shape.first.volumes and NEW not in name and any(v.ephemeral for v in pod.spec.volumes) else ""
            )
            traits = seen_as[shape, *pod.metadata.labels.items()], volumes, job and (job.queue, job.terms.preemptible)
            groups[(shape, traits), own_area, levels].append(pod)
        self.kinds = [PodKind(finder, pods, own, avoid, levels) for (_, own, levels), pods in groups.items()]
        if len(self.kinds) > 1:
            # Pods that want to be near others come after them.
            self.kinds.sort(
                key=lambda k: (
                    bool(k.first.neighbours.near),
                    -k.shape.gpus,
                    len(k.nodes),
                    -k.first.requests.get("cpu", 0),
                )
            )
        self._supply = DeviceSupply(self._state.cluster, self.kinds)
        self._packer = Packer(finder)

    def _members(self, group: GangRequest, area: Area, levels: _Levels) -> Iterator[tuple[Pod, Area, _Levels]]:
        yield from ((pod, area, levels) for pod in group.own_pods)
        for child in group.children:
            if child.required:
                nodes = frozenset[str]().union(*child.domains(self._state.snapshot, child.required, area))
                yield from self._members(child, nodes, (*levels, (id(child), child.required)))
            else:
                yield from self._members(child, area, levels)

    def run(self) -> bool | Refusal:
        kinds, packer = self.kinds, self._packer
        if self._is_hopeless():
            return False
        for start in kinds[0].starts():
            if kinds[0].most_from(start) >= len(kinds[0].pods):
                if all(packer.fill(k, len(k.pods), start if k is kinds[0] else None) == len(k.pods) for k in kinds):
                    return True
                packer.take_back()
        is_decided = len(kinds) == 1 and kinds[0].greed_is_best and not self._supply.choice_matters
        if is_decided or self._is_ruled_out():
            return packer.doubt or False
        found = self._try_all()
        return found or packer.doubt or (UNFINISHED if found is None else False)

    def most_of(self, kind: PodKind, limit: int = MAX_PODS) -> tuple[int, bool]:
        """How many pods of a kind fit if no others are placed, and whether that is certain to be the most."""
        if kind.needs_only_resources:
            return kind.most_anywhere, True
        packer, most = Packer(self._finder), 0
        for start in kind.starts():
            if most < min(limit, kind.most_from(start)):
                most = max(most, packer.fill(kind, min(limit, kind.most_from(start)), start))
                packer.take_back()
        is_sure = kind.greed_is_best and not (packer.doubt or self._supply.choice_matters) and most < limit
        return most, is_sure or most == kind.most_anywhere

    def bound(self, kind: PodKind, limit: int = MAX_PODS) -> int:
        """The most pods of a kind that could fit beside any others."""
        if len(self.kinds) > 1 and not kind.is_monotone:
            return kind.most_anywhere
        most, is_sure = self.most_of(kind, limit)
        return most if is_sure else kind.most_anywhere

    def _is_hopeless(self) -> bool:
        """Whether adding up says no."""
        kinds, cluster = self.kinds, self._state.cluster
        if any(len(kind.pods) > kind.most_anywhere for kind in kinds):
            return True
        if (len(kinds) > 1 or self._supply.choice_matters) and self._supply.is_short():
            return True
        nodes = [cluster.snapshot.nodes[name] for name in {name for kind in kinds for name in kind.nodes}]
        return len(kinds) > 1 and any(
            sum(max(0, cluster.free_milli(node, name)) for node in nodes)
            < sum(len(kind.pods) * kind.first.needs_milli.get(name, 0) for kind in kinds)
            for name in {name for kind in kinds for name in kind.first.requests if name not in kind.first.classes}
            if any(name in node.allocatable for node in nodes)
        )

    def _is_ruled_out(self) -> bool:
        """Whether some part of the gang does not fit even alone."""
        if any(len(kind.pods) > self.bound(kind, len(kind.pods)) for kind in self.kinds) or self._too_few_devices():
            return True
        for child in self._request.children if all(kind.is_monotone for kind in self.kinds) else ():
            with self._state.trial():
                if search(self._finder, child, self._area, self._avoid) is False:
                    return True
        return False

    def _too_few_devices(self) -> bool:
        """Kinds that ask for the same devices compete for them, whatever else they ask for."""
        groups: dict[object, list[PodKind]] = defaultdict(list)
        for kind in self.kinds:
            pod, extended = kind.first.pod, tuple(each for each in kind.first.requests.items() if "/" in each[0])
            if (pod.spec.resource_claims or extended) and not any(each.shares for each in kind.fitting.values()):
                groups[kind.shape.devices].append(kind)
        for group in (group for group in groups.values() if len(group) > 1):
            pod, wanted = group[0].first.pod, sum(len(kind.pods) for kind in group)
            limits = {name: Quantity.of(need) for name, need in group[0].first.requests.items() if "/" in name}
            spec = PodSpec(
                containers=(Container(resources=Resources(limits)),),
                resource_claims=pod.spec.resource_claims,
                scheduling_group=pod.spec.scheduling_group,
                tolerations=tuple(each for kind in group for each in kind.first.pod.spec.tolerations),
            )
            metadata = replace(pod.metadata, name=f"bare{NEW}", labels={}, uid="(not created)")
            allowed = frozenset(name for kind in group for name in kind.nodes)
            bare = PodKind(self._finder, [Pod(metadata=metadata, spec=spec)], allowed, ())
            if len(bare.nodes) == len(allowed) and wanted > self.bound(bare, wanted):
                return True
        return False

    def _try_all(self) -> bool | None:
        kinds, packer, budget = self.kinds, self._packer, self._state.cluster.budget
        limit, total = packer.steps + budget.tries, sum(len(kind.pods) for kind in kinds)
        failed: set[frozenset[object]] = set()
        in_any_order, twins = not all(kind.is_monotone for kind in kinds), self._twins()

        def moves() -> Iterator[bool]:
            """Yields with each possible next pod in place."""
            done, depth = packer.assignments, len(packer.assignments)
            state: frozenset[object] = frozenset(Counter((each.kind, each.node) for each in done).items())
            unfinished = [k for k in kinds if packer.counts[k] < len(k.pods)] if state not in failed else []
            for kind in unfinished if in_any_order else unfinished[:1]:
                request, nodes, tried = packer.next_of(kind), kind.nodes, set()
                if not in_any_order and done and done[-1].kind is kind:
                    # Equal pods in another order are the same arrangement.
                    nodes = nodes[nodes.index(done[-1].node) :]
                for name in nodes:
                    twin = name if packer.on_node[name] else twins.get(name, name)
                    if twin not in tried and packer.steps < limit:
                        tried.add(twin)
                        if packer.assign(kind, request, name) is None:
                            yield True
                            packer.take_back(depth)
            failed.add(state)

        stack = [moves()]
        while stack and packer.steps < limit and len(packer.assignments) < total:
            if next(stack[-1], None) is None:
                stack.pop()
            else:
                stack.append(moves())
        budget.tries = max(0, limit - packer.steps)
        if len(packer.assignments) == total:
            return True
        packer.take_back()
        return None if not budget.tries or self._supply.choice_matters else False

    def _twins(self) -> dict[str, Hashable]:
        """By node, a key that it shares with those that every pod of the gang would take in the same way."""
        kinds, state = self.kinds, self._state
        if not all(kind.shape.is_local and not (kind.first.ports or kind.first.fraction) for kind in kinds):
            return {}
        labels, twins = sorted({label for kind in kinds for _, label in kind.levels}), dict[str, Hashable]()
        for name in {name for kind in kinds for name in kind.nodes}:
            likes = [name in kind.fitting and self._finder.likeness(name, kind.shape.attributes) for kind in kinds]
            if None not in likes:
                own = state.snapshot.nodes[name].metadata.labels
                twins[name] = *likes, *map(own.get, labels), state.headroom(name).models
        return twins
