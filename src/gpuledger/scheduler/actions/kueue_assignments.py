"""Honour the places that Kueue's topology-aware scheduling has chosen.

Kueue ties each pod to its domain with a node selector, and lifts the gates one by one. Pods that are tied go first,
and room is kept for those that cannot start yet, since they could go nowhere else.
"""

from collections import defaultdict
from collections.abc import Iterator

from gpuledger.cluster.kueue import PREFIX, KueueWorkload, TopologyAssignment
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.scheduler.cycle import Cycle
from gpuledger.simulation.requests import Placed
from gpuledger.simulation.reservations import keep_room_for
from gpuledger.simulation.turns import Turn, next_turn, take_turns

_WORKLOAD, _POD_SET, _GATE = (PREFIX + each for each in ("workload", "podset", "topology"))


def run(cycle: Cycle) -> None:
    simulation, snapshot = cycle.simulation, cycle.simulation.snapshot
    sets: dict[tuple[Ref, str], list[Pod]] = defaultdict(list)
    for pod in (pod for job in cycle.accounts.jobs for pod in job.gang.pods) if snapshot.table(KueueWorkload) else ():
        if (name := pod.metadata.annotations.get(_WORKLOAD)) and not pod.metadata.deletion_timestamp:
            sets[Ref(pod.metadata.namespace, name), pod.metadata.labels.get(_POD_SET, "main")].append(pod)
    assigned = [(found, pods) for key, pods in sets.items() if (found := _assignment(snapshot, *key))]
    tied = {pod.ref for _, pods in assigned for pod in pods}
    available = {job: {r: p for r, p in pods.items() if r in tied} for job, pods in cycle.available.items() if tied}
    tried: set[Ref] = set()

    def serve(turn: Turn) -> Turn | None:
        if cycle.is_full:
            return None
        for pod in turn.pods:
            tried.add(pod.ref)
            del available[turn.job][pod.ref]
        if isinstance(simulation.place(turn.request(simulation)), Placed):
            cycle.bind(turn)
        elif turn.is_minimum:
            return None
        return next_turn(simulation, turn.job, available[turn.job])

    take_turns(simulation, filter(None, (next_turn(simulation, *each) for each in available.items())), serve)
    for assignment, pods in assigned:
        for pod, selector in _domains(assignment, pods):
            gang = cycle.accounts.job_of[pod.ref].gang
            is_held_by_kueue = any(each.spec.scheduling_gates for each in gang.pending)
            if is_held_by_kueue and not (pod.spec.node_name or pod.ref in tried or pod.ref in simulation.placed):
                keep_room_for(simulation, pod, selector=selector)


def _assignment(snapshot: Snapshot, ref: Ref, pod_set: str) -> TopologyAssignment | None:
    workload = snapshot.table(KueueWorkload).get(ref)
    admission = workload.status.admission if workload and not (workload.is_waiting or workload.finished) else None
    sets = admission.pod_set_assignments if admission else ()
    return next((each.topology_assignment for each in sets if each.name == pod_set), None)


def _domains(assignment: TopologyAssignment, pods: list[Pod]) -> Iterator[tuple[Pod, dict[str, str]]]:
    """Each pod with the selector that it has, or one of those that are left for the pods behind the gate."""
    left, gated = assignment.pods_by_domain(), []
    for pod in pods:
        if any(gate.name == _GATE for gate in pod.spec.scheduling_gates):
            gated.append(pod)
        elif (domain := tuple(pod.spec.node_selector.get(level, "") for level in assignment.levels)) in left:
            left[domain] -= 1
            yield pod, {}
    places = (domain for domain, count in left.items() for _ in range(count))
    for pod, domain in zip(gated, places, strict=False):
        yield pod, dict(zip(assignment.levels, domain, strict=False))
