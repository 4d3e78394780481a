"""Start all that can start, in the order in which the schedulers would take it."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpuledger.cluster.kueue import KueueWorkload
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.queued import Queued
from gpuledger.placement.reasons import Reason
from gpuledger.simulation.admission import Admission
from gpuledger.simulation.backlog import heeded_gangs
from gpuledger.simulation.explain import in_short
from gpuledger.simulation.requests import GangRequest, Placed
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.starting import Started, admit_all, arrive, most_admitted, most_replicas, start
from gpuledger.simulation.turns import place_in_turn
from gpuledger.workloads.gang import Gang
from gpuledger.workloads.gangs import gangs_of_new
from gpuledger.workloads.shapes import WorkloadShape


class Unstarted(NamedTuple):
    """Of a new workload."""

    # Pods that are created and find no node, each with a clause that says why.
    pending: list[tuple[Pod, str]]
    # The replicas that get no pods, and why.
    held: WorkloadShape | None = None
    cause: str = ""


def start_waiting(simulation: Simulation, pods: Sequence[Pod]) -> None:
    """A scheduler with queues takes its pods in turn. Any other goes by priority, then by age."""
    place_in_turn(simulation, [pod for pod in pods if simulation.job_of(pod)])
    pods = [pod for pod in pods if not (simulation.job_of(pod) or simulation.is_without_queue(pod))]
    pods.sort(key=lambda pod: (-(pod.spec.priority or 0), pod.metadata.creation_timestamp, pod.ref))
    gangs = heeded_gangs(simulation, pods)
    is_met, refused = dict[Gang, bool](), set[Hashable]()
    for pod in pods:
        if (gang := gangs.get(pod.ref)) and gang not in is_met:
            lacking = None if gang.doubt else gang.lacking()
            request = GangRequest.of(simulation.snapshot, gang, lacking or [])
            is_met[gang] = lacking == [] or (lacking is not None and isinstance(simulation.place(request), Placed))
        key = simulation.finder.key(pod), gang
        if pod.ref not in simulation.placed and key not in refused and (gang is None or is_met[gang]):
            request = GangRequest.of(simulation.snapshot, gang, [pod]) if gang else GangRequest([pod])
            if not isinstance(simulation.place(request), Placed):
                refused.add(key)


def start_queued(admission: Admission, queued: Sequence[Queued]) -> dict[Ref, list[Pod]]:
    """By Workload, the pods of those that Kueue would admit and that would then have nodes."""
    started, refused = {}, set[Hashable]()
    line = [(each.shape.source, each.shape) for each in queued if isinstance(each.shape.source, KueueWorkload)]
    line.sort(key=lambda each: (-each[0].spec.priority, each[0].metadata.creation_timestamp))
    for workload, shape in line:
        key = workload.ref.namespace, repr(workload.spec)
        if workload.spec.active and not workload.status.admission and key not in refused:
            mark, found = admission.simulation.mark(), start(admission, [shape], explains=False)
            if isinstance(found, Started) and not found.doubts:
                started[workload.ref] = found.pods
                admission.withdraw(workload)
            else:
                admission.simulation.undo(mark)
                refused.add(key)
    return started


def start_new(admission: Admission, shape: WorkloadShape) -> Unstarted:
    """As many of its pods as would start. Those that are created and do not are left Pending."""
    simulation, mark = admission.simulation, admission.simulation.mark()
    found = start(admission, [shape], explains=False)
    if isinstance(found, Started):
        if not found.doubts:
            return Unstarted([])
        simulation.undo(mark)
        return Unstarted([], shape, f"cannot tell: {found.doubts[0]}")
    cause = found.reasons[0].message.removesuffix(".")
    if admission.local_queue_of(shape) or shape.kind == "DaemonSet":
        count = 0 if shape.kind == "DaemonSet" else min(shape.replicas, most_replicas(admission, shape)[0])
        start(admission, [shape._replace(replicas=count)], explains=False)
        return Unstarted([], shape._replace(replicas=shape.replicas - count), cause)
    part = shape._replace(replicas=most_admitted(admission, shape, shape.replicas))
    held = shape._replace(replicas=shape.replicas - part.replicas) if part.replicas < shape.replicas else None
    if isinstance(admitted := admit_all(admission, [part], set()), Reason):
        return Unstarted([], shape, cause)
    arrive(simulation, [part], admitted)
    pending, causes = [], dict[Hashable, str]()
    for gang in gangs_of_new(simulation.snapshot, admitted[0].pods):
        is_gang = simulation.heeds(gang)
        for pods in [gang.pods] if is_gang else [[pod] for pod in gang.pods]:
            key = tuple(map(simulation.finder.key, pods))
            request = GangRequest.of(simulation.snapshot, gang, pods) if is_gang else GangRequest(pods)
            if key not in causes and not isinstance(placed := simulation.place(request), Placed):
                causes[key] = in_short(simulation, placed)
            pending += [(pod, causes[key]) for pod in pods if key in causes]
    for pod, _ in pending:
        simulation.cluster.put(pod)
    return Unstarted(pending, held, cause if held else "")
