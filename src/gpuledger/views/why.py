"""`why`: where a pod fits now, and why it does not fit elsewhere."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.owners import top_owner
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import parse_selector
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.placement.group import nearest
from gpuledger.placement.reasons import Reason, cannot_tell_reason, reasons
from gpuledger.placement.verdicts import Code
from gpuledger.simulation.explain import reasons_for, shortfall
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.simulation.requests import CannotTell, GangRequest, Placed
from gpuledger.simulation.simulation import Simulation
from gpuledger.views.result import Result, View, gaps_of_placement
from gpuledger.workloads.gang import Gang
from gpuledger.workloads.gangs import gangs_of
from gpuledger.workloads.pod_groups import group_key


class Why(Result, frozen=True, kw_only=True):
    pod: str
    # None where we cannot tell.
    schedulable: bool | None
    nodes: list[str]
    reasons: list[Reason]
    bound_to: str | None = None


class PendingPod(View, frozen=True, kw_only=True):
    name: str
    workload: str
    gpus: Exact
    schedulable: bool | None
    fitting_nodes: int
    # The first reason alone, without its nodes. It is None for a pod that fits.
    code: str | None
    message: str | None
    advice: str | None


class Pending(Result, frozen=True, kw_only=True):
    # False if any pod does not fit, else None if we cannot tell for some.
    schedulable: bool | None
    pods: list[PendingPod]


_NOT_JUDGED = Why(
    complete=True,
    warnings=[],
    pod="",
    schedulable=None,
    nodes=[],
    reasons=[
        Reason(
            Code.CANNOT_TELL.value, "Too many different pods wait to judge them all here.", "Run `gpuledger why`.", []
        )
    ],
)


def why(
    books: Books, name: str, *, namespace: str = "default", profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES
) -> Why:
    given_namespace, _, pod_name = name.removeprefix("pod/").rpartition("/")
    ref = Ref(given_namespace or namespace, pod_name)
    if name.startswith("pod/") and Ref("pod", pod_name) in books.snapshot.pods:
        ref = Ref("pod", pod_name)
    pod = books.snapshot.pods.get(ref)
    if pod is None or pod.finished:
        waiting = nearest(str(ref), (str(each.ref) for each in list(books.snapshot.pods_by_node[""])[:2000]))
        raise InputError(
            f"there is no unfinished pod {ref}" + (f"; the nearest Pending one is {waiting}" if waiting else "")
        )
    return _Judge(books, profiles, [pod]).why(pod)


class _Judge:
    """Judges each pod with its gang, as if nothing else were waiting."""

    def __init__(self, books: Books, profiles: Sequence[SchedulerProfile], pods: list[Pod]) -> None:
        self._simulation = simulation = Simulation.for_pods(books, profiles, pods)
        members = [
            p for p in pods if simulation.profile(p.spec.scheduler_name).has_queues or group_key(books.snapshot, p)
        ]
        self._gangs = {ref: gang for ref, gang in gangs_of(books.snapshot, members).items() if simulation.heeds(gang)}
        self.warnings = gaps_of_placement(books.snapshot, with_gangs=bool(self._gangs))
        # Watches leave finished pods out.
        self._sees_finished = not books.follows
        self._of_gangs: dict[Hashable, tuple[bool | None, list[Reason]]] = {}

    def likeness(self, pod: Pod) -> Hashable:
        """Equal for pods that get the same answer."""
        simulation, gang, job = self._simulation, self._gangs.get(pod.ref), self._simulation.job_of(pod)
        is_alone = gang is None or (
            gang.key.kind == "Pod" and not GangRequest.of(simulation.snapshot, gang, [pod]).has_topology
        )
        queue = (job.queue, job.terms.preemptible) if job else simulation.is_without_queue(pod) and gang
        is_special = pod.status.nominated_node_name or (gang and gang.root.children)
        return simulation.finder.key(pod), queue, None if is_alone else gang, pod.ref if is_special else None

    def why(self, pod: Pod) -> Why:
        simulation, gang, node = self._simulation, self._gangs.get(pod.ref), pod.spec.node_name
        common: dict[str, Any] = {"complete": not self.warnings, "warnings": self.warnings, "pod": str(pod.ref)}
        if node:
            return Why(**common, schedulable=True, nodes=[node], reasons=[], bound_to=node)
        own, priority = {each.ref for each in (gang.pods if gang and gang.is_real else [pod])}, pod.spec.priority or 0
        with simulation.question(), simulation.trial():
            # It may not pass nominated pods of its own priority or a higher one.
            simulation.hold_nominated(lambda other: other.ref not in own and (other.spec.priority or 0) >= priority)
            survey, request = simulation.finder.survey(pod), simulation.finder.shape(pod).request(pod)
            schedulable, found = survey.schedulable, reasons(request, survey)
            if schedulable is False and not request.refusal and simulation.snapshot.lacks("Node"):
                schedulable, found = None, [cannot_tell_reason("not every Node could be read"), *found]
            if gang and not request.refusal:
                with_gang, more = self._with_gang(pod, gang, fits_alone=bool(survey.fitting))
                schedulable, found = (
                    schedulable if with_gang is None and schedulable is False else with_gang,
                    more + found,
                )
        return Why(**common, schedulable=schedulable, nodes=list(survey.fitting), reasons=found)

    def _with_gang(self, pod: Pod, gang: Gang, *, fits_alone: bool) -> tuple[bool | None, list[Reason]]:
        simulation, pods = self._simulation, gang.lacking(with_pod=pod)
        if pods is None:
            # Whether another scheduler waits for a PodGroup that is not in the input is not known.
            is_known = (
                not gang.problem or gang.key.kind == "PodGroup" or simulation.profile(pod.spec.scheduler_name).is_ours
            )
            if gang.problem and (gang.doubt or not is_known):
                return None, [cannot_tell_reason(gang.problem)]
            if gang.group and gang.bound and not self._sees_finished:
                return None, [
                    cannot_tell_reason(
                        f"{gang.key} lacks pods, unless they have succeeded; `gpuledger why` reads those"
                    )
                ]
            return False, [Reason(Code.GANG_INCOMPLETE.value, f"{gang.why_incomplete()}.", "", [])]
        if (key := (fits_alone, *(each.ref for each in pods))) not in self._of_gangs:
            found = simulation.place(GangRequest.of(simulation.snapshot, gang, pods))
            if isinstance(found, Placed):
                self._of_gangs[key] = (None, [cannot_tell_reason(gang.doubt)]) if gang.doubt else (True, [])
            elif isinstance(found, CannotTell):
                self._of_gangs[key] = None, [cannot_tell_reason(found.cause)]
            elif fits_alone or found.is_held_by_queue:
                first, lead = reasons_for(simulation, found)[0], shortfall(found)
                code, about = (
                    (Code.SHORTFALL.value, f"{lead} The next is {found.pod.ref}. ") if lead else (first.code, "")
                )
                self._of_gangs[key] = False, [Reason(code, about + first.message, first.advice, [])]
            else:
                self._of_gangs[key] = False, []
        return self._of_gangs[key]


def pending(
    books: Books,
    *,
    namespace: str | None = None,
    selector: str | None = None,
    most_shapes: float = math.inf,
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
) -> Pending:
    """Every waiting pod that asks for GPUs, each as if only its gang were waiting. Like pods share their answer."""
    snapshot, picks = books.snapshot, parse_selector(selector or "")
    pods = sorted(snapshot.pods_by_node[""], key=lambda pod: pod.ref)
    pods = [pod for pod in pods if namespace in (None, pod.metadata.namespace) and picks.matches(pod.metadata.labels)]
    judge = _Judge(books, profiles, pods)
    answers: dict[Hashable, Why] = {}
    rows = []
    for pod in pods:
        amounts = [need.amount for need in books.demand.of_pod(pod)]
        if not any(amount.gpus or amount.unresolved for amount in amounts):
            continue
        if (key := judge.likeness(pod)) not in answers and len(answers) < most_shapes:
            answers[key] = judge.why(pod)
        answer = answers.get(key, _NOT_JUDGED)
        first, workload = None if answer.schedulable else answer.reasons[0], top_owner(snapshot, pod)
        rows.append(
            PendingPod(
                name=str(pod.ref),
                workload=f"{workload.kind}/{workload.ref.name}",
                gpus=sum(amount.gpus for amount in amounts),
                schedulable=answer.schedulable,
                fitting_nodes=len(answer.nodes),
                code=first.code if first else None,
                message=first.message if first else None,
                advice=first.advice if first else None,
            )
        )
    verdicts = {row.schedulable for row in rows}
    return Pending(
        complete=not judge.warnings,
        warnings=judge.warnings,
        schedulable=False if False in verdicts else None if None in verdicts else True,
        pods=rows,
    )
