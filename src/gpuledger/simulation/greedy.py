"""Place a gang pod by pod, each on its best node, inside the topology domains that it asks for."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.simulation.finder import NodeFinder
from gpuledger.simulation.requests import Area, GangRequest, Refused

# As `NodeFinder.place`.
PlacePod: TypeAlias = Callable[[Pod, Area, Collection[str]], Refusal | None]


class GangPlacer:
    """One attempt. If it fails nothing is changed, and `closest` says how far it got."""

    def __init__(
        self, finder: NodeFinder, request: GangRequest, avoid: Collection[str] = (), making_room: PlacePod | None = None
    ) -> None:
        self._finder = finder
        self._state = finder.state
        self._request = request
        self._avoid = avoid
        self._place_pod = making_room or finder.place
        # A preference is no reason to evict anything.
        self._has_preferences = making_room is None
        self._required = ""
        self.closest: Refused | None = None

    def place(self, within: Area = None) -> bool:
        return self._place_group(self._request, within)

    def _place_group(self, group: GangRequest, within: Area) -> bool:
        self._required = self._required or group.required
        for area in self._areas(group, within):
            mark = self._state.mark()
            if all(self._place_group(each, area) for each in group.children) and self._place_pods(group.own_pods, area):
                return True
            self._state.undo(mark)
        if self.closest is None:
            refusal = Refusal(Code.TOPOLOGY_KEY, group.required)
            self.closest = Refused(self._request, group.pods[0], refusal, required=group.required)
        return False

    def _areas(self, group: GangRequest, within: Area) -> Iterator[Area]:
        if not (group.required or group.preferred):
            yield within
            return
        need = sum(self._finder.shape(pod).gpus for pod in group.pods)
        # The first pods choose the domain for the elastic ones that follow.
        whole = need + (self._gpus_to_follow() if group is self._request and not group.bound_on else 0)
        for outer in self._domains(group, group.required, within, whole) if group.required else [within]:
            for label in group.preferred if self._has_preferences else ():
                yield from (each for each in self._domains(group, label, outer, whole) if self._free(each) >= whole)
            if group.preferred and self._has_preferences:
                # It must span several, so as few as it can.
                few: frozenset[str] = frozenset()
                domains = self._domains(group._replace(bound_on=()), group.preferred[0], outer, need)
                for domain in sorted(domains, key=self._free)[::-1]:
                    few |= domain if self._free(few) < need else set()
                yield from [few] if few else []
            yield outer

    def _gpus_to_follow(self) -> Exact:
        refs = {pod.ref for pod in self._request.pods}
        job = self._state.job_of(self._request.pods[0])
        later = (pod for pod in job.gang.pending if pod.ref not in refs) if job else ()
        return sum([self._finder.shape(pod).gpus for pod in later if pod.ref not in self._state.placed])

    def _domains(self, group: GangRequest, label: str, within: Area, need: Exact) -> list[frozenset[str]]:
        """The tightest that seems large enough first, then the others from the roomiest down."""
        domains = [(self._free(each), each) for each in group.domains(self._state.snapshot, label, within)]
        return [domain for _, domain in sorted(domains, key=lambda each: (each[0] < need, abs(each[0] - need)))]

    def _free(self, area: Collection[str]) -> Exact:
        return sum([self._state.headroom(name).free for name in area if name not in self._avoid])

    def _place_pods(self, pods: Sequence[Pod], area: Area) -> bool:
        """Then again with the pod that got stuck first, or with another start where that ties the rest."""
        state, shape_of, order = self._state, self._finder.shape, hardest_first(self._finder, pods)
        promoted, not_first = {shape_of(pod) for pod in order[:1]}, self._avoid
        while True:
            mark = state.mark()
            attempts = (pod for pod in order if not self._one(pod, area, not_first if pod is order[0] else self._avoid))
            if (stuck := next(attempts, None)) is None:
                return True
            start = state.placed.get(order[0].ref)
            state.undo(mark)
            if start is None:
                return False
            if tied := self._tied_by(order[0], start[1].node):
                not_first = {*not_first, *tied}
            elif (shape := shape_of(stuck)) not in promoted:
                promoted.add(shape)
                order.sort(key=lambda pod: shape_of(pod) is not shape)
            else:
                return False

    def _one(self, pod: Pod, area: Area, avoid: Collection[str]) -> bool:
        refusal = self._place_pod(pod, area, avoid)
        if refusal:
            placed = self._state.placed
            refs = {each.ref for each in self._request.pods if each.ref in placed}
            if self.closest is None or len(refs) > len(self.closest.placed):
                steps = [placed[ref] for ref in islice(reversed(placed), len(refs))][::-1]
                self.closest = Refused(self._request, pod, refusal, steps, area, self._required)
        return refusal is None

    def _tied_by(self, pod: Pod, name: str) -> Collection[str]:
        """The nodes that are no better a start than this one, if the first pod's place decides for the rest."""
        first, snapshot = self._finder.shape(pod).request(pod), self._state.snapshot
        shares_a_volume = first.volumes and first.volumes.has_unbound_shared_claim
        if shares_a_volume or any(claim.is_shared for claim in first.pending_claims):
            return [name]
        labels = snapshot.nodes[name].metadata.labels
        domains = [
            {each.ref.name for each in snapshot.nodes_by_label(key)[labels[key]]} for _, key in first.neighbours.near
        ]
        return set.intersection(*domains) if domains else ()


def hardest_first(finder: NodeFinder, pods: Sequence[Pod]) -> list[Pod]:
    """Pods that want to be near others come after them."""
    shapes = dict.fromkeys(map(finder.shape, pods))
    if len(shapes) < 2:
        return list(pods)
    keys = {
        each: (bool(each.first.neighbours.near), -each.gpus, -each.first.needs_milli.get("cpu", 0)) for each in shapes
    }
    return sorted(pods, key=lambda pod: keys[finder.shape(pod)])
