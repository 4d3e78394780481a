"""Whom kube-scheduler would preempt for a pod: those of a lower priority, on the node where that hurts least.

It also weighs disruption budgets, and looks at only some of a large cluster's nodes, so it may choose others.
"""

from collections.abc import Collection

from gpuledger.cluster.pods import Pod
from gpuledger.ledger.charges import cards_by_pod
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.simulation.clearings import could_be_cleared
from gpuledger.simulation.finder import NO_ROOM
from gpuledger.simulation.greedy import GangPlacer
from gpuledger.simulation.requests import Area, GangRequest
from gpuledger.simulation.simulation import Simulation

_MOST_NODES_TRIED = 200


def preempt_by_priority(simulation: Simulation, request: GangRequest) -> list[Pod] | None:
    """On success the victims are evicted and the pods placed."""
    search = _PrioritySearch(simulation)
    with simulation.question():
        return search.victims if GangPlacer(simulation.finder, request, making_room=search.place).place() else None


class _PrioritySearch:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self.victims: list[Pod] = []
        self._estimates: dict[object, tuple[int, int] | None] = {}

    def place(self, pod: Pod, area: Area, avoid: Collection[str]) -> Refusal | None:
        simulation, finder = self._simulation, self._simulation.finder
        refusal = finder.place(pod, area, avoid)
        may_preempt = not pod.names_another_scheduler and pod.spec.preemption_policy != "Never"
        if refusal is None or refusal.code != Code.SHORTFALL or not may_preempt:
            return refusal
        names = (name for name in (simulation.snapshot.nodes if area is None else area) if name not in avoid)
        ranked = sorted((cost, name) for name in names if (cost := self._estimate(pod, name)))
        return None if any(self._clear(pod, name) for _, name in ranked[:_MOST_NODES_TRIED]) else NO_ROOM

    def _below(self, pod: Pod, name: str) -> list[Pod]:
        """The least important first: the lowest priority, then the youngest."""
        simulation, priority = self._simulation, pod.spec.priority or 0
        pods = [each for each in simulation.snapshot.pods_by_node[name] if (each.spec.priority or 0) < priority]
        pods.sort(key=lambda each: each.status.start_time, reverse=True)
        return sorted((each for each in pods if each.ref not in simulation.placed), key=lambda e: e.spec.priority or 0)

    def _estimate(self, pod: Pod, name: str) -> tuple[int, int] | None:
        """The highest priority among the victims and their number, as far as cards tell."""
        simulation, shape = self._simulation, self._simulation.finder.shape(pod)
        if (key := (shape, pod.spec.priority, simulation.versions[name])) not in self._estimates:
            below, cost = self._below(pod, name), None
            if below and could_be_cleared(simulation.finder, pod, name):
                held, short = cards_by_pod(simulation.count(name)), shape.gpus - simulation.headroom(name).free
                cost = below[0].spec.priority or 0, 1
                for at, each in enumerate(each for each in below if each.ref in held):
                    cost = (each.spec.priority or 0, at + 1) if short > 0 else cost
                    short -= sum(held[each.ref].values())
                cost = None if short > 0 else cost
            self._estimates[key] = cost
        return self._estimates[key]

    def _clear(self, pod: Pod, name: str) -> bool:
        """Take them all, then spare each that it can do without, the most important first."""
        simulation, mark = self._simulation, self._simulation.mark()

        def fits_without(victims: list[Pod]) -> bool:
            simulation.undo(mark)
            for each in victims:
                simulation.evict(each)
            return simulation.finder.place_on(pod, name) is None

        needed = self._below(pod, name)
        if not fits_without(needed):
            simulation.undo(mark)
            return False
        for spared in needed[::-1]:
            if fits_without(others := [each for each in needed if each is not spared]):
                needed = others
        fits_without(needed)
        for each in needed:
            self.victims.append(each)
            simulation.on_undo(self.victims.pop)
        return True
