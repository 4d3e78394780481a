"""The fewest moves after which a request is placed, and so is every pod that was moved. `defrag` and the scheduler ask.

A first pass clears a node for each pod in turn, and moves pods only into room that is free. It is quick on any cluster.
A second looks for a shorter plan, in which a moved pod may displace another. That one tries everything, and so is
stopped after a fixed number of steps.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from heapq import nlargest
from typing import NamedTuple

from gpuledger.cluster.affinity import Affinity
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.placement.verdicts import Code, Placement, Refusal
from gpuledger.placement.volumes import uses_storage
from gpuledger.policy.budgets import Budgets
from gpuledger.policy.moving import failing_with_their_jobs
from gpuledger.simulation.clearings import Clearing, Clearings, CostOf, Tenant
from gpuledger.simulation.finder import NO_ROOM
from gpuledger.simulation.greedy import GangPlacer
from gpuledger.simulation.requests import Area, GangRequest, Placed
from gpuledger.simulation.simulation import Simulation

# About a second for each pass.
DEFAULT_STEPS = 4000
_STEPS_FOR_EACH_POD = 40
# Past these the second pass could not finish, whatever it was given.
_MOST_PODS_SEARCHED = _MOST_MOVES_SEARCHED = 16


class Move(NamedTuple):
    # As it was on its old node.
    pod: Pod
    to: str


class Consolidation(NamedTuple):
    # None where no plan was found.
    moves: list[Move] | None
    # Whether it is certain that no shorter plan exists or, with no moves, that none does.
    is_proven: bool
    # What a disruption budget, or a Job's limit on retries, last had against a set of moves.
    obstacle: str


class Consolidator:
    """One serves any number of requests in a simulation that is not lazy."""

    def __init__(self, simulation: Simulation, cost_of: CostOf, budgets: Budgets) -> None:
        self.simulation = simulation
        self.budgets = budgets
        self.clearings = Clearings(simulation, cost_of)
        self._successors: dict[Ref, Pod] = {}

    def make_room(
        self, request: GangRequest, *, most_moves: float = math.inf, steps: int = DEFAULT_STEPS
    ) -> Consolidation:
        """For a request that is short of room. A plan is left in place, and its budgets spent."""
        simulation, search = self.simulation, _Search(self, request)
        with simulation.question():
            found = search.run(most_moves, steps)
        self.budgets.spend(each.pod for each in found.moves or ())
        return found

    def successor(self, pod: Pod) -> Pod:
        """The pod that stands for one that has been evicted."""
        if pod.ref not in self._successors:
            self._successors[pod.ref] = self.simulation.unbound(pod)
        return self._successors[pod.ref]


class _Search:
    def __init__(self, shared: Consolidator, request: GangRequest) -> None:
        self._shared, self._simulation, self._clearings = shared, shared.simulation, shared.clearings
        self._finder, self._request = shared.simulation.finder, request
        self._levels = {pod.ref: groups for pod, groups in _required_levels(request)}
        self._moved: list[Pod] = []
        self._obstacle = ""
        self._most_moves = math.inf
        # For the first pass: the shapes that found no free room, and where the search stands for each shape and area.
        self._homeless: set[Hashable] = set()
        self._cursors: dict[Hashable, Iterator[Clearing]] = {}
        # For the second: with how many moves left each state has failed.
        self._failed: dict[Hashable, int] = {}
        self._is_cut_short = False
        self._wants_more_moves = False

    def run(self, most_moves: float, steps: int) -> Consolidation:
        simulation, pods, start = self._simulation, self._request.pods, self._simulation.mark()
        if self._lacks_cards():
            return Consolidation(None, True, "")
        self._most_moves, self._clearings.steps = most_moves, steps + _STEPS_FOR_EACH_POD * len(pods)
        is_found = GangPlacer(self._finder, self._request, making_room=self._place).place()
        moved = list(self._moved)
        placements = [simulation.placed[each.ref] for each in (*pods, *moved)] if is_found else []
        simulation.undo(start)

        longest = min(len(moved) - 1 if is_found else most_moves, _MOST_MOVES_SEARCHED)
        self._clearings.steps = steps if len(pods) <= _MOST_PODS_SEARCHED else 0
        self._wants_more_moves = True
        for allowance in range(1, int(longest) + 1):
            self._wants_more_moves = False
            if self._solve(simulation.hardest_first(pods), allowance):
                return self._result(is_proven=not self._is_cut_short)
            if self._clearings.steps <= 0 or not self._wants_more_moves:
                break
        is_whole = longest < _MOST_MOVES_SEARCHED or not self._wants_more_moves
        is_proven = longest < 1 or (is_whole and self._clearings.steps > 0 and not self._is_cut_short)
        if not is_found:
            return Consolidation(None, is_proven, self._obstacle)
        self._evict(moved)
        for request, placement in placements:
            simulation.bind(self._finder.shape(request.pod).request(request.pod), placement)
        return self._result(is_proven=is_proven)

    def _result(self, *, is_proven: bool) -> Consolidation:
        nodes = self._simulation.nodes_of(self._moved)
        return Consolidation([Move(pod, nodes[pod.ref]) for pod in self._moved], is_proven, "")

    def _lacks_cards(self) -> bool:
        """Moving pods between whole cards frees none."""
        simulation, free = self._simulation, 0.0
        for name in simulation.snapshot.nodes:
            room = simulation.headroom(name)
            free += room.most_cards if room.has_only_whole_cards else math.inf
        return free < sum(self._finder.shape(pod).least_cards for pod in self._request.pods)

    def _evict(self, pods: Sequence[Pod]) -> None:
        for pod in pods:
            self._simulation.evict(pod)
            self._moved.append(pod)
            self._simulation.on_undo(self._moved.pop)

    def _is_allowed(self, pods: Sequence[Pod]) -> bool:
        refusal = self._shared.budgets.refusal([*self._moved, *pods]) if pods else ""
        if not refusal and any((owner := pod.metadata.owner) and owner.kind == "Job" for pod in pods):
            failing = failing_with_their_jobs(self._simulation.snapshot, [*self._moved, *pods])
            refusal = next(iter(failing.values()), "")
        self._obstacle = refusal or self._obstacle
        return not refusal

    def _enter(self, pod: Pod, clearing: Clearing) -> list[Pod] | None:
        """Evict its tenants and put the pod there. Returns their successors, or None with nothing changed."""
        pods, mark = [each.pod for each in clearing.tenants], self._simulation.mark()
        if not self._is_allowed(pods):
            return None
        self._clearings.steps -= 1 + len(pods) / 2
        self._evict(pods)
        if refusal := self._finder.place_on(pod, clearing.node):
            self._is_cut_short |= refusal.unsure
            self._simulation.undo(mark)
            return None
        return [self._shared.successor(each) for each in pods]

    def _place(self, pod: Pod, area: Area, avoid: Collection[str]) -> Refusal | None:
        """The first pass."""
        simulation, refusal = self._simulation, self._finder.place(pod, area, avoid)
        if refusal is None or refusal.code != Code.SHORTFALL:
            return refusal
        if (key := (self._finder.shape(pod), area)) not in self._cursors:
            self._cursors[key] = self._into_free_room(pod, area, avoid)
            simulation.on_undo(self._forget)
        for clearing in self._cursors[key]:
            if len(self._moved) + len(clearing.tenants) > self._most_moves:
                break
            mark = simulation.mark()
            if (movers := self._enter(pod, clearing)) is not None and self._rehome(movers):
                return None
            simulation.undo(mark)
        return NO_ROOM

    def _forget(self) -> None:
        self._cursors.clear()
        self._homeless.clear()

    def _into_free_room(self, pod: Pod, area: Area, avoid: Collection[str]) -> Iterator[Clearing]:
        simulation, nodes = self._simulation, self._simulation.snapshot.nodes
        rooms = ((simulation.headroom(name), name) for name in nodes if not nodes[name].spec.unschedulable)
        roomiest = nlargest(2, ((room.most_cards, name) for room, name in rooms))

        def may_move(tenant: Tenant) -> bool:
            room = next((cards for cards, name in roomiest if name != tenant.pod.spec.node_name), 0)
            is_homeless = self._homeless and self._likeness(tenant.pod) in self._homeless
            return tenant.size[0] <= room and not is_homeless and self._may_evict(tenant)

        names = [name for name in (nodes if area is None else area) if name not in avoid]
        largest = roomiest[0][0] if roomiest else 0
        return self._clearings.for_pod(pod, names, most=self._most_moves, may_move=may_move, largest=largest)

    def _may_evict(self, tenant: Tenant) -> bool:
        return not self._shared.budgets.covering(tenant.pod) or self._is_allowed([tenant.pod])

    def _likeness(self, pod: Pod) -> Hashable:
        """It only steers the first pass, so it need not be exact."""
        spec = pod.spec
        if spec.resource_claims or spec.affinity != Affinity() or spec.topology_spread_constraints:
            return pod.ref.namespace, pod.metadata.owner
        return *spec.effective_requests().items(), *spec.node_selector.items(), spec.tolerations, spec.scheduler_name

    def _rehome(self, movers: list[Pod]) -> bool:
        simulation = self._simulation
        found = simulation.place(GangRequest(movers))
        self._clearings.steps -= len(movers) + (0 if isinstance(found, Placed) else len(simulation.snapshot.nodes) / 50)
        if not isinstance(found, Placed) and not found.placed and not uses_storage(found.pod):
            self._homeless.add(self._likeness(found.pod))
        return isinstance(found, Placed)

    def _solve(self, todo: list[Pod], allowance: int) -> bool:
        """The second pass: each pod in turn goes to some node, from which just enough others leave."""
        simulation = self._simulation
        if not todo:
            return True
        placed = (each for each in (*self._request.pods, *self._moved) if each.ref in simulation.placed)
        where = Counter((self._role(each), _place_of(simulation.placed[each.ref][1])) for each in placed)
        state = frozenset(where.items()), frozenset(pod.ref for pod in self._moved)
        if self._failed.get(state, -1) >= allowance:
            self._wants_more_moves = True
            return False
        pod, worked = todo[0], list[tuple[str, set[Ref]]]()
        options = self._clearings.for_pod(pod, self._area_of(pod), most=math.inf, may_move=self._may_evict, least=0)
        for clearing in options:
            refs, mark = {each.ref for each in clearing.tenants}, simulation.mark()
            if any(node == clearing.node and fewer <= refs for node, fewer in worked):
                continue
            if len(refs) > allowance:
                self._wants_more_moves = True
                break
            if (movers := self._enter(pod, clearing)) is not None:
                worked.append((clearing.node, refs))
                if self._solve([*todo[1:], *simulation.hardest_first(movers)], allowance - len(refs)):
                    return True
                simulation.undo(mark)
        self._failed[state] = allowance
        return False

    def _role(self, pod: Pod) -> Hashable:
        """Equal for pods that can stand in for each other."""
        if pod.ref not in self._levels:
            return pod.ref
        return self._finder.key(pod), tuple(map(id, self._levels[pod.ref]))

    def _area_of(self, pod: Pod) -> Collection[str]:
        """The first member of a group that has a required topology chooses the domain for the rest."""
        simulation, nodes = self._simulation, self._simulation.snapshot.nodes
        area: Collection[str] = nodes
        for group in self._levels.get(pod.ref, ()):
            placed = simulation.nodes_of(each for each in group.pods if each.ref in simulation.placed).values()
            domains = group._replace(bound_on={*group.bound_on, *placed}).domains(
                simulation.snapshot, group.required, None
            )
            area = {name for domain in domains for name in domain if name in area}
        return area


def _place_of(placement: Placement) -> Hashable:
    return placement.node, *(result.device for grant in placement.grants for result in grant.results)


def _required_levels(
    group: GangRequest, above: tuple[GangRequest, ...] = ()
) -> Iterator[tuple[Pod, tuple[GangRequest, ...]]]:
    levels = (*above, group) if group.required else above
    yield from ((pod, levels) for pod in group.own_pods)
    for child in group.children:
        yield from _required_levels(child, levels)
