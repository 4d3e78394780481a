"""Start workloads that have no pods: admit them, then place all their pods at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuledger.cluster.meta import NEW
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.wording import plural
from gpuledger.placement.pod_request import Survey
from gpuledger.placement.reasons import Reason, cannot_tell_reason, reasons
from gpuledger.placement.verdicts import Code
from gpuledger.policy.kueue import pod_group_doubts
from gpuledger.simulation.admission import Admission, Admitted
from gpuledger.simulation.explain import reasons_for
from gpuledger.simulation.preemption import preempt_by_priority
from gpuledger.simulation.queue_preemption import preempt_in_queues
from gpuledger.simulation.requests import CannotTell, GangRequest, Placed, Refused, Unplaced
from gpuledger.simulation.simulation import Simulation
from gpuledger.workloads.gangs import gangs_of_new
from gpuledger.workloads.kinds.daemon_sets import nodes_for
from gpuledger.workloads.shapes import WorkloadShape

# Under Kueue each count that is tried is admitted and placed in full, so the search for the most stops here.
_MOST_QUEUED_PODS = 4096


class Started(NamedTuple):
    """The pods are in place, and the victims gone."""

    pods: list[Pod]
    # Clauses on what may stop them all the same.
    doubts: list[str]
    victims: list[Pod]


class Stopped(NamedTuple):
    """Nothing has changed."""

    reasons: list[Reason]
    is_certain: bool
    # How many pods had been placed.
    placed: int = 0
    # The one that then found no node, if that is what stopped them.
    stuck: Pod | None = None


class Arrival(NamedTuple):
    """Admitted pods, as the scheduler is asked for them."""

    pods: list[Pod]
    request: GangRequest
    doubts: list[str]


def name_of(pod: Pod) -> str:
    """Without the marks of one that does not exist yet."""
    name = pod.metadata.name
    return f"{pod.metadata.namespace}/{name.partition('/')[2].removesuffix(NEW) if NEW in name else name}"


def start(
    admission: Admission, shapes: Sequence[WorkloadShape], *, explains: bool = True, preempts_at: float | None = None
) -> Started | Stopped:
    """Where Kueue itself looks for nodes and finds none, it moves on to the next flavor. The first failure is told.

    Given a time to preempt at, it evicts the pods that stand in the way and may be evicted then.
    """
    simulation, avoid, first = admission.simulation, set[str](), None
    while True:
        mark, admitted = simulation.mark(), admit_all(admission, shapes, avoid, preempts=preempts_at is not None)
        if isinstance(admitted, Reason):
            simulation.undo(mark)
            return first or Stopped([admitted], admitted.code != Code.CANNOT_TELL)
        found = _place(simulation, shapes, admitted, explains=explains and not first, now=preempts_at)
        if isinstance(found, Started):
            return found
        simulation.undo(mark)
        first, checked = first or found, {name for each in admitted for name in each.checked_flavors}
        if not (checked and found.is_certain):
            return first._replace(is_certain=found.is_certain)
        avoid |= checked


def admit_all(
    admission: Admission, shapes: Sequence[WorkloadShape], avoid: set[str], *, preempts: bool = False
) -> list[Admitted] | Reason:
    found = []
    for shape in shapes:
        each = admission.prepare(shape) if shape.replicas else shape
        admitted = each if isinstance(each, Reason) else admission.admit(each, avoid_flavors=avoid, preempts=preempts)
        if isinstance(admitted, Reason):
            about = f"{shape.kind} {shape.ref}: " if len(shapes) > 1 else ""
            return Reason(admitted.code, about + admitted.message, admitted.advice, [])
        found.append(admitted)
    return found


def arrive(simulation: Simulation, shapes: Sequence[WorkloadShape], admitted: Sequence[Admitted]) -> Arrival:
    """Put the pods in their scheduler's queues. Those of DaemonSets are not in the request."""
    new = [pod for shape, each in zip(shapes, admitted, strict=True) if shape.kind != "DaemonSet" for pod in each.pods]
    gangs, position = gangs_of_new(simulation.snapshot, new), {each.pod.ref: at for at, each in enumerate(new)}
    request = simulation.request_for(gangs)
    doubts = [doubt for each in admitted for doubt in each.doubts]
    doubts += [f"{each.kind} {each.ref} cannot be sized: {each.doubt}" for each in shapes if each.doubt]
    doubts += [
        f"{shape.kind} {shape.ref} has a constraint that gpuledger does not implement: {shape.hidden_constraint}"
        for shape in shapes
        if shape.hidden_constraint
    ]
    doubts += filter(None, (gang.doubt or gang.problem for gang in gangs if simulation.heeds(gang)))
    doubts += pod_group_doubts(
        [new.pod for each in admitted if each.is_in_kueue for new in each.pods if new.workload.kind == "Pod"]
    )
    topologies = [each for one in admitted for each in one.topologies]
    if topologies and request.has_topology:
        doubts.append("both Kueue and the scheduler keep its pods in a topology")
    elif topologies:
        inside = {pod.ref for each in topologies for pod in each.pods}
        request = GangRequest([pod for pod in request.pods if pod.ref not in inside], topologies)
    request = request._replace(own_pods=sorted(request.own_pods, key=lambda pod: position[pod.ref]))
    return Arrival([each.pod for one in admitted for each in one.pods], request, doubts)


def _place(
    simulation: Simulation,
    shapes: Sequence[WorkloadShape],
    admitted: list[Admitted],
    *,
    explains: bool,
    now: float | None,
) -> Started | Stopped:
    pods, request, doubts = arrive(simulation, shapes, admitted)
    victims = [pod for each in admitted for pod in each.victims]
    priority = min((pod.spec.priority or 0 for pod in pods), default=0)
    simulation.hold_nominated(lambda other: (other.spec.priority or 0) >= priority)
    for shape, each in zip(shapes, admitted, strict=True):
        daemons = [new.pod for new in each.pods] if shape.kind == "DaemonSet" else []
        if daemons and (stopped := _place_daemons(simulation, shape, daemons)):
            return stopped
    found = simulation.place(request)
    if now is not None and isinstance(found, Refused):
        # A topology that Kueue adds is not part of the jobs in the scheduler's queues.
        is_queued = simulation.job_of(found.pod) and not any(each.topologies for each in admitted)
        more = (
            preempt_in_queues(simulation, request.pods, now) if is_queued else preempt_by_priority(simulation, request)
        )
        if more:
            return Started(pods, doubts, victims + more)
    if isinstance(found, Placed):
        return Started(pods, doubts, victims)
    return stopped_at(simulation, found, explains=explains)


def _place_daemons(simulation: Simulation, shape: WorkloadShape, pods: list[Pod]) -> Stopped | None:
    """Each has its one node, which the controller picks by the template, before admission adds anything to a pod."""
    finder, nodes = simulation.finder, nodes_for(simulation.snapshot, shape.roles[0].pod.spec)
    with simulation.question():
        refused = {name: no for pod, name in zip(pods, nodes, strict=False) if (no := finder.place_on(pod, name))}
        if not refused:
            return None
        room = f"There is room on {len(nodes) - len(refused)} of the DaemonSet's {plural(len(nodes), 'node')}."
        found = reasons(finder.shape(pods[-1]).request(pods[-1]), Survey({}, refused))
    is_certain = not all(each.unsure for each in refused.values())
    return Stopped([Reason(Code.SHORTFALL.value, room, "", []), *found], is_certain)


def stopped_at(simulation: Simulation, unplaced: Unplaced, *, explains: bool = True) -> Stopped:
    """How far a request got and, with `explains`, why the next pod has no node, which takes a look at every node."""
    is_short, wanted = unplaced.refusal.code == Code.SHORTFALL, len(unplaced.request.pods)
    found = reasons_for(simulation, unplaced) if explains or not is_short else []
    if not unplaced.is_held_by_queue:
        where = f" under one value of {unplaced.required}" if unplaced.required else ""
        room = f"There is room for {len(unplaced.placed)} of {plural(wanted, 'pod')}{where}."
        about = f" The other reasons are about {name_of(unplaced.pod)}." if explains else ""
        found.insert(0 if explains or is_short else 1, Reason(Code.SHORTFALL.value, room + about, "", []))
    if isinstance(unplaced, CannotTell) and not any(reason.code == Code.CANNOT_TELL for reason in found):
        found.insert(0, cannot_tell_reason(unplaced.cause))
    return Stopped(found, isinstance(unplaced, Refused), len(unplaced.placed), unplaced.pod if is_short else None)


def most_admitted(admission: Admission, shape: WorkloadShape, high: int) -> int:
    """How many replicas, up to `high`, would get as far as the scheduler."""

    def is_admitted(count: int) -> tuple[bool, int]:
        with admission.simulation.trial():
            return not isinstance(admit_all(admission, [shape._replace(replicas=count)], set()), Reason), 0

    if isinstance(prepared := admission.prepare(shape), Reason):
        return 0
    is_bounded = admission.local_queue_of(shape) or admission.volcano.asked_by((e.pod, 1) for e in shape.roles)
    if not (is_bounded or shape.kind == "StatefulSet"):
        return int(min(high, admission.room_in_quotas(prepared)))
    return _largest(is_admitted, high)


def most_replicas(admission: Admission, shape: WorkloadShape) -> tuple[int, bool]:
    """The most that were found to be admitted and to fit at once, and whether it is certain that no more do."""
    simulation, doubts = admission.simulation, []
    if isinstance(prepared := admission.prepare(shape), Reason):
        return 0, prepared.code != Code.CANNOT_TELL
    if not admission.local_queue_of(shape):
        with simulation.trial():
            priority = min(role.pod.spec.priority or 0 for role in prepared.roles)
            simulation.hold_nominated(lambda other: (other.spec.priority or 0) >= priority)
            most, is_sure = simulation.most_replicas(lambda n: gangs_of_new(simulation.snapshot, prepared.new_pods(n)))
        allowed = most_admitted(admission, shape, most)
        return allowed, is_sure or allowed < most

    def starts(count: int) -> tuple[bool, int]:
        with simulation.trial():
            found = start(admission, [shape._replace(replicas=count)], explains=False)
        if isinstance(found, Started):
            return True, 0
        doubts.append(not found.is_certain)
        return False, found.placed // shape.pods_per_replica

    limit = max(shape.replicas, _MOST_QUEUED_PODS // shape.pods_per_replica)
    most = _largest(starts, max(1, most_admitted(admission, shape, limit)))
    return most, most < limit and not any(doubts)


def _largest(holds: Callable[[int], tuple[bool, int]], high: int) -> int:
    """The largest count up to `high` that holds. One that does not may come with a guess at the answer."""
    low, guesses = 0, [high]
    while low < high:
        guesses = [each for each in guesses if low < each <= high]
        middle = guesses.pop() if guesses else (low + high + 1) // 2
        is_true, guess = holds(middle)
        low, high, guesses = (middle, high, guesses) if is_true else (low, middle - 1, [guess + 1, guess])
    return low
