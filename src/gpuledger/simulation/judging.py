"""Whether what waits could start now, and if not, what stops it first: its queue, a quota, its gang, or the nodes.

Each pod, gang or workload is judged as if nothing else were waiting.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from gpuledger.cluster.controllers import Replicated
from gpuledger.cluster.kueue import ADMISSION_GATE, KueueWorkload
from gpuledger.cluster.meta import Ref, condition
from gpuledger.cluster.owners import Workload, identity_of, owner_identities
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.volcano import VolcanoJob
from gpuledger.ledger.wording import listing
from gpuledger.placement.reasons import Reason, cannot_tell_reason
from gpuledger.placement.verdicts import Code
from gpuledger.policy.denials import Denial, denied
from gpuledger.simulation.admission import Admission
from gpuledger.simulation.backlog import Waiter, heeded_gangs
from gpuledger.simulation.explain import reasons_for, shortfall
from gpuledger.simulation.requests import CannotTell, GangRequest, Placed
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.starting import Started, start, stopped_at
from gpuledger.simulation.surveyor import Surveyor
from gpuledger.workloads.gang import Gang
from gpuledger.workloads.kinds.volcano import at_minimum
from gpuledger.workloads.shapes import WorkloadShape, shape_of


class Judgement(NamedTuple):
    # None where we cannot tell.
    schedulable: bool | None
    reasons: list[Reason]
    # Where a pod alone fits. A brief judgement has only their number.
    nodes: Sequence[str] = ()
    fitting_nodes: int = 0


_STARTS = Judgement(True, [])


def _because(reason: Reason) -> Judgement:
    return Judgement(None if reason.code == Code.CANNOT_TELL else False, [reason])


class Judge:
    """Use it inside a trial. One that is `brief` gives only the first reason, and is quick for thousands of pods."""

    def __init__(self, simulation: Simulation, pods: Sequence[Pod], *, brief: bool, sees_finished: bool) -> None:
        """Watches leave finished pods out, so a ledger that follows a cluster does not see them."""
        self._simulation, self._snapshot = simulation, simulation.snapshot
        self._admission = Admission(simulation)
        self._is_brief, self._surveyor = brief, Surveyor(simulation)
        by_node = self._snapshot.pods_by_nominated_node
        self._nominated = [pod for name in by_node for pod in by_node[name]]
        # Those of them that are in place, and the state without them.
        self._held, self._start_mark = frozenset[Ref](), simulation.mark()
        self._sees_finished = sees_finished
        self._gangs = heeded_gangs(simulation, pods)
        self._answers: dict[Hashable, Judgement] = {}

    def pod(self, pod: Pod) -> Judgement:
        if (workload := self._gate_of(pod)) and (shape := shape_of(workload, self._snapshot)):
            return self._queued(shape)
        if (key := self._likeness(pod)) not in self._answers:
            self._answers[key] = self._pod(pod)
        answer, gang = self._answers[key], self._gangs.get(pod.ref)
        together = (gang and gang.group and gang.lacking(with_pod=pod)) or [pod]
        if denial := self._admission.refusal_of_waiting(together):
            return answer._replace(schedulable=_because(denial).schedulable, reasons=[denial, *answer.reasons])
        return answer

    def workload(self, waiter: Waiter) -> Judgement:
        """A gang needs its minimum, and any other workload all its pods."""
        kinds = {self._likeness(pod): pod for pod in self.wanted(waiter)[::-1]}
        doubtful, first = [], _STARTS
        for found in chain(
            map(self._queued, waiter.queued), map(self.creation, waiter.absent), map(self.pod, kinds.values())
        ):
            if found.schedulable is False:
                return found
            doubtful += [found] if found.schedulable is None else []
            first = first if first.fitting_nodes else found
        together = self._together(waiter, first)
        answer = doubtful[0] if doubtful and together.schedulable is not False else together
        return answer._replace(nodes=first.nodes, fitting_nodes=first.fitting_nodes)

    def creation(self, shape: WorkloadShape) -> Judgement:
        """Whether pods that are absent could be created."""
        if shape.doubt:
            return _because(cannot_tell_reason(shape.doubt))
        with self._simulation.trial():
            found = self._admission.prepare(shape)
            pods = [] if isinstance(found, Reason) else [each.pod for each in found.new_pods(found.replicas)]
            denial = found if isinstance(found, Reason) else self._admission.create(pods, which="absent ")
        source = shape.source
        failure = condition(source.status.conditions, "ReplicaFailure") if isinstance(source, Replicated) else None
        if failure and failure.is_true and not denial:
            denial = denied(Denial.NOT_CREATED, f"Its controller cannot create pods: {failure.message.rstrip('.')}")
        return _because(denial) if denial else _STARTS

    def claim(
        self, waiter: Waiter, admission: Admission, *, is_one_pod: bool
    ) -> tuple[GangRequest, list[WorkloadShape]] | Reason:
        """What needs room: pods that wait, and workloads that have none yet. Pods at Kueue's gate become the latter."""
        pods, shapes = self.wanted(waiter), [*waiter.queued, *waiter.absent]
        for pod in list(pods):
            if (gang := self._gangs.get(pod.ref)) and not self._gate_of(pod):
                together = gang.lacking(with_pod=pod) if is_one_pod else gang.lacking()
                if gang.doubt or together is None:
                    return (
                        cannot_tell_reason(gang.doubt)
                        if gang.doubt
                        else denied(Code.GANG_INCOMPLETE, gang.why_incomplete())
                    )
                pods = together if is_one_pod else pods
        for workload in {each.ref: each for each in map(self._gate_of, pods) if each}.values():
            admission.delete(self._gated[identity_of(workload)])
            shapes += filter(None, [shape_of(workload, self._snapshot)])
        pods = [pod for pod in pods if not self._gate_of(pod)]
        return admission.refusal_of_waiting(pods) or (self.request_for(pods), shapes)

    def wanted(self, waiter: Waiter) -> list[Pod]:
        """The waiting pods, without those of a gang that are beyond the minimum it still lacks."""
        gangs = {self._gangs.get(pod.ref) for pod in waiter.pods}
        lacking: dict[Gang | None, set[Ref]] = {
            gang: {pod.ref for pod in gang.lacking() or ()} for gang in gangs if gang and gang.is_real
        }
        pods = [pod for pod in waiter.pods if not pod.metadata.deletion_timestamp]
        return [p for p in pods if not (own := lacking.get(self._gangs.get(p.ref))) or p.ref in own]

    def request_for(self, pods: Sequence[Pod]) -> GangRequest:
        by_gang: dict[Gang | None, list[Pod]] = {}
        for pod in pods:
            by_gang.setdefault(self._gangs.get(pod.ref), []).append(pod)
        return GangRequest.all_of(
            [GangRequest.of(self._snapshot, gang, own) if gang else GangRequest(own) for gang, own in by_gang.items()]
        )

    def _together(self, waiter: Waiter, alone: Judgement) -> Judgement:
        """Each of its pods fits alone, or may."""
        simulation, pods = self._simulation, [each for each in self.wanted(waiter) if not self._gate_of(each)]
        gangs = {self._gangs.get(pod.ref) for pod in pods}
        is_judged = len(pods) < 2 or (len(gangs) == 1 and (gang := gangs.pop()) and gang.lacking() and gang.is_real)
        if is_judged and not waiter.absent:
            return _STARTS
        request, likenesses = self.request_for(pods), Counter(map(self._likeness, pods))
        if len(likenesses) == 1 and not waiter.absent and self._have_a_node_each(request, alone.fitting_nodes):
            return _STARTS
        if (key := (id(waiter), None) if waiter.absent else frozenset(likenesses.items())) in self._answers:
            return self._answers[key]
        self.hold_nominated(pods)
        with simulation.question(), simulation.trial():
            found = simulation.place(request)
            if isinstance(found, Placed):
                self._answers[key] = self._start(waiter.absent) if waiter.absent else _STARTS
            else:
                stopped = stopped_at(simulation, found, explains=not self._is_brief)
                self._answers[key] = Judgement(False if stopped.is_certain else None, stopped.reasons)
        return self._answers[key]

    def _have_a_node_each(self, request: GangRequest, fitting_nodes: int) -> bool:
        """Whether the pods are alike, have nothing to do with each other on different nodes, and have enough nodes."""
        simulation, pods = self._simulation, request.pods
        if fitting_nodes < len(pods) or request.has_topology or len(set(map(simulation.finder.key, pods))) != 1:
            return False
        is_queued = any(simulation.job_of(pod) or simulation.is_without_queue(pod) for pod in pods)
        shape = simulation.finder.shape(pods[0])
        return shape.is_local and not (is_queued or simulation.finder.refusal_of(shape, shape.request(pods[0])))

    def _queued(self, shape: WorkloadShape) -> Judgement:
        source = shape.source
        if shape.doubt:
            return _because(cannot_tell_reason(shape.doubt))
        self.hold_nominated([role.pod for role in shape.roles])
        if isinstance(source, KueueWorkload):
            return self._in_kueue(shape, source)
        if isinstance(source, VolcanoJob) and source.status.state.phase == "Pending":
            found = self._start([shape._replace(roles=at_minimum(source, shape.roles))])
            return (
                _because(cannot_tell_reason("it has room, and Volcano has not let it in"))
                if found.schedulable
                else found
            )
        if self._admission.local_queue_of(shape):
            return self._start([shape])
        suspended = denied(Denial.SUSPENDED, f"{shape.kind} {shape.ref} is suspended", "Resume it")
        return Judgement(False, [suspended, *([] if self._is_brief else self._start([shape]).reasons)])

    def _in_kueue(self, shape: WorkloadShape, workload: KueueWorkload) -> Judgement:
        status = workload.status
        if not workload.spec.active:
            return _because(denied(Denial.SUSPENDED, f"Its Workload {shape.ref} is deactivated", "Set its spec.active"))
        if status.admission:
            checks = listing(each.name for each in status.admission_checks if each.state != "Ready")
            message = f"It has quota in ClusterQueue {status.admission.cluster_queue}, and waits for the check {checks}"
            return _because(
                denied(Denial.ADMISSION_CHECK, message, f"See `kubectl describe workload {shape.ref.name}`")
            )
        if (key := identity_of(workload)) not in self._answers:
            with self._simulation.trial():
                # Its own gated pods are what the Workload's pods would be.
                self._admission.delete(self._gated.get(key, []))
                found = self._start([shape])
            said = condition(status.conditions, "QuotaReserved")
            if found.schedulable and said and said.message:
                found = _because(
                    cannot_tell_reason(f"it seems to have room, and Kueue says: {said.message.rstrip('.')}")
                )
            self._answers[key] = found
        return self._answers[key]

    def _start(self, shapes: Sequence[WorkloadShape]) -> Judgement:
        with self._simulation.trial():
            found = start(self._admission, shapes, explains=not self._is_brief)
        if isinstance(found, Started):
            return _because(cannot_tell_reason(found.doubts[0])) if found.doubts else _STARTS
        stuck = found.stuck if self._is_brief and not found.placed else None
        summary = self._surveyor.summary(stuck) if stuck else None
        alone = next(summary.reasons, None) if summary and not summary.fitting else None
        return Judgement(False if found.is_certain else None, [alone] if alone and found.is_certain else found.reasons)

    @cached_property
    def _gates(self) -> dict[Workload, KueueWorkload]:
        """By each pod or object that owns one, the Workloads that wait."""
        found = {}
        for each in self._snapshot.table(KueueWorkload).values():
            for owner in each.metadata.owner_references if each.is_waiting else ():
                found[Workload(owner.kind, each.ref._replace(name=owner.name))] = each
        return found

    def _gate_of(self, pod: Pod) -> KueueWorkload | None:
        if all(each.name != ADMISSION_GATE for each in pod.spec.scheduling_gates):
            return None
        return next(
            filter(None, map(self._gates.get, (identity_of(pod), *owner_identities(self._snapshot, pod)))), None
        )

    @cached_property
    def _gated(self) -> dict[Workload, list[Pod]]:
        found: dict[Workload, list[Pod]] = {}
        for pod in self._snapshot.pods_by_node[""]:
            if workload := self._gate_of(pod):
                found.setdefault(identity_of(workload), []).append(pod)
        return found

    def _likeness(self, pod: Pod) -> Hashable:
        """Equal for pods that get the same answer."""
        simulation, gang, job = self._simulation, self._gangs.get(pod.ref), self._simulation.job_of(pod)
        is_alone = gang is None or (
            gang.key.kind == "Pod" and not GangRequest.of(self._snapshot, gang, [pod]).has_topology
        )
        queue = (job.queue, job.terms.preemptible) if job else simulation.is_without_queue(pod) and gang
        is_special = pod.status.nominated_node_name or pod.spec.scheduling_gates or (gang and gang.root.children)
        return (
            simulation.finder.key(pod),
            pod.spec.priority,
            queue,
            None if is_alone else gang,
            pod.ref if is_special else None,
        )

    def hold_nominated(self, pods: Sequence[Pod]) -> None:
        """These may not pass nominated pods of their own priority or a higher one. Call it outside other trials.

        They stay in place for as long as they are the right ones, so that what is known of the nodes stays true.
        """
        priority, own = min((pod.spec.priority or 0 for pod in pods), default=0), {pod.ref for pod in pods}
        for gang in set(map(self._gangs.get, own)) if self._nominated else ():
            own.update(each.ref for each in (gang.pods if gang and gang.is_real else ()))
        held = frozenset(e.ref for e in self._nominated if e.ref not in own and (e.spec.priority or 0) >= priority)
        if held != self._held:
            self._held = held
            self._simulation.undo(self._start_mark)
            self._simulation.hold_nominated(lambda other: other.ref in held)

    def _pod(self, pod: Pod) -> Judgement:
        simulation, gang = self._simulation, self._gangs.get(pod.ref)
        self.hold_nominated([pod])
        with simulation.question(), simulation.trial():
            request = simulation.finder.shape(pod).request(pod)
            schedulable, nodes, worded = self._surveyor.summary(pod, running_gang=gang if gang and gang.bound else None)
            found = list(islice(worded, 0 if nodes else 1) if self._is_brief else worded)
            if schedulable is False and not request.refusal and self._snapshot.lacks("Node"):
                schedulable, found = None, [cannot_tell_reason("not every Node could be read"), *found]
            if gang and not request.refusal:
                with_gang, more, *_ = self._with_gang(pod, gang, len(nodes), is_refused=schedulable is False)
                schedulable, found = (
                    schedulable if with_gang is None and schedulable is False else with_gang,
                    more + found,
                )
        return Judgement(schedulable, found, () if self._is_brief else sorted(nodes), len(nodes))

    def _with_gang(self, pod: Pod, gang: Gang, fitting_nodes: int, *, is_refused: bool) -> Judgement:
        simulation, pods, fits_alone = self._simulation, gang.lacking(with_pod=pod), fitting_nodes > 0
        if pods is None:
            # Whether another scheduler waits for a PodGroup that is not in the input is not known.
            is_known = (
                not gang.problem or gang.key.kind == "PodGroup" or simulation.profile(pod.spec.scheduler_name).is_ours
            )
            if gang.problem and (gang.doubt or not is_known):
                return _because(cannot_tell_reason(gang.problem))
            if gang.group and gang.bound and not self._sees_finished:
                cause = f"{gang.key} lacks pods, unless they have succeeded; `gpuledger why` reads those"
                return _because(cannot_tell_reason(cause))
            return _because(denied(Code.GANG_INCOMPLETE, gang.why_incomplete()))
        # Without a queue to hold it back or a neighbour to let it in, its gang adds nothing to its own refusal.
        if is_refused and simulation.finder.shape(pod).is_monotone and not simulation.job_of(pod):
            return Judgement(False, [])
        if (key := (fits_alone, *(each.ref for each in pods))) not in self._answers:
            request = GangRequest.of(self._snapshot, gang, pods)
            found = None if self._have_a_node_each(request, fitting_nodes) else simulation.place(request)
            if found is None or isinstance(found, Placed):
                self._answers[key] = _because(cannot_tell_reason(gang.doubt)) if gang.doubt else _STARTS
            elif isinstance(found, CannotTell):
                self._answers[key] = _because(cannot_tell_reason(found.cause))
            elif fits_alone and self._is_brief and (lead := shortfall(found)):
                self._answers[key] = _because(Reason(Code.SHORTFALL.value, lead, "", []))
            elif fits_alone or found.is_held_by_queue:
                first, lead = reasons_for(simulation, found)[0], shortfall(found)
                code, about = (
                    (Code.SHORTFALL.value, f"{lead} The next is {found.pod.ref}. ") if lead else (first.code, "")
                )
                self._answers[key] = Judgement(False, [Reason(code, about + first.message, first.advice, [])])
            else:
                self._answers[key] = Judgement(False, [])
        return self._answers[key]
