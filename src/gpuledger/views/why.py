"""`why`: whether a pod or workload could start now, what stops it, and the same in short for all that waits."""

from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from gpuledger.cluster.owners import Workload, pods_of, top_owner
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import parse_selector
from gpuledger.ledger.books import Books
from gpuledger.ledger.queued import OF_BACKLOG, asked_by
from gpuledger.placement.reasons import Reason
from gpuledger.placement.verdicts import Code
from gpuledger.simulation.backlog import Waiter, backlog, waiter_of
from gpuledger.simulation.catching_up import start_waiting
from gpuledger.simulation.judging import Judge, Judgement
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.simulation.simulation import Simulation
from gpuledger.telemetry.join import Telemetry
from gpuledger.views.gaps import gaps_of_placement
from gpuledger.views.measured import idle_pods
from gpuledger.views.result import Result, View
from gpuledger.workloads.subjects import api_name, find_subject


class PodCounts(View, frozen=True, kw_only=True):
    """Of a workload."""

    bound: int
    pending: int
    # Pods that do not exist, because the workload is held back or its controller has not made them.
    absent: int


class Why(Result, frozen=True, kw_only=True):
    # The pod or workload that was asked about, and its kind.
    pod: str
    kind: str
    # None where we cannot tell.
    schedulable: bool | None
    nodes: list[str]
    reasons: list[Reason]
    bound_to: str | None = None
    pods: PodCounts | None = None


class BacklogRow(View, frozen=True, kw_only=True):
    name: str
    gpus: Exact
    schedulable: bool | None
    # The first reason alone, without its nodes. It is None for one that fits.
    code: str | None
    message: str | None
    advice: str | None


class PendingPod(BacklogRow, frozen=True, kw_only=True):
    workload: str
    fitting_nodes: int


class WaitingWorkload(BacklogRow, frozen=True, kw_only=True):
    kind: str
    # "queued", "not-created" or "pending": the earliest stage at which any of its pods is.
    state: str
    pods: int
    # For the page: how many of them get a node if all that waits is taken in turn.
    starting: int | UnsetType = UNSET


class Pending(Result, frozen=True, kw_only=True):
    # False if anything cannot start, else None if we cannot tell for some.
    schedulable: bool | None
    pods: list[PendingPod]
    workloads: list[WaitingWorkload]


def why(
    books: Books,
    name: str,
    *,
    namespace: str = "default",
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
    telemetry: Telemetry | None = None,
) -> Why:
    subject, idle = find_subject(books.snapshot, name, namespace), idle_pods(books, telemetry)
    pod, counts = subject.obj if isinstance(subject.obj, Pod) else None, None
    if pod:
        waiter = Waiter([pod])
    else:
        pods = pods_of(books.snapshot, subject.identity)
        waiter = waiter_of(books.snapshot, subject, pods)
        counts = PodCounts(bound=len(pods) - len(waiter.pods), pending=len(waiter.pods), absent=_absent(waiter))
    simulation = Simulation.for_pods(books, profiles, waiter.samples)
    simulation.cluster.idle, node = idle, pod.spec.node_name if pod else ""
    warnings = gaps_of_placement(simulation, waiter.samples, with_admission=bool(waiter.queued or waiter.absent))
    with simulation.trial():
        judge = Judge(simulation, waiter.pods, brief=False, sees_finished=not books.follows)
        found = Judgement(True, [], [node]) if node else judge.pod(pod) if pod else judge.workload(waiter)
    return Why(
        complete=not warnings,
        warnings=warnings,
        pod=str(subject.identity.ref),
        kind=subject.kind,
        schedulable=found.schedulable,
        nodes=list(found.nodes),
        reasons=found.reasons,
        bound_to=node or None,
        pods=counts,
    )


def pending(
    books: Books,
    *,
    namespace: str | None = None,
    selector: str | None = None,
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
    telemetry: Telemetry | None = None,
    in_turn: bool = False,
) -> Pending:
    """Every waiting pod and workload that asks for GPUs, each as if it alone were waiting.

    With `in_turn`, the workloads that fit alone are then placed one after another, as their schedulers would.
    """
    snapshot, picks, demand = books.snapshot, parse_selector(selector or ""), books.demand
    shares = {each.pod.ref: each.gpus for each in books.waiting}
    of_queued = {id(each.shape): each.gpus for each in books.queued}
    waiters: dict[Workload, tuple[Waiter, Exact]] = {}
    everything = backlog(books, namespace)
    asks = {pod.ref: _asks(books, pod) for waiter in everything.values() for pod in waiter.pods}
    for key, waiter in sorted(everything.items(), key=lambda item: (item[0].ref, item[0].kind)):
        absent = [each for shape in waiter.absent if (each := asked_by(demand, shape)).gpus or each.problems]
        is_for_gpus = waiter.queued or absent or any(asks[pod.ref] is not None for pod in waiter.pods)
        if is_for_gpus and (not selector or any(picks.matches(pod.metadata.labels) for pod in waiter.samples)):
            waiters[key] = waiter, sum(each.gpus for each in absent)
    samples = [pod for waiter, _ in waiters.values() for pod in waiter.samples]
    simulation, idle = Simulation.for_pods(books, profiles, samples, lazy=False), idle_pods(books, telemetry)
    simulation.cluster.idle, pods, workloads = idle, [], []
    with simulation.trial():
        waiting = [pod for waiter, _ in waiters.values() for pod in waiter.pods]
        judge = Judge(simulation, waiting, brief=True, sees_finished=not books.follows)
        for key, (waiter, absent_gpus) in waiters.items():
            for pod in waiter.pods:
                if (gpus := asks[pod.ref]) is not None and picks.matches(pod.metadata.labels):
                    answer, top = judge.pod(pod), top_owner(snapshot, pod)
                    where: dict[str, Any] = {
                        "workload": f"{top.kind}/{top.ref.name}",
                        "fitting_nodes": answer.fitting_nodes,
                    }
                    pods.append(PendingPod(name=str(pod.ref), gpus=gpus, **where, **_verdict(answer)))
            # Pods that nothing keeps from being created are only late, and no part of the backlog.
            if all(judge.creation(shape).schedulable for shape in waiter.absent):
                waiter.absent, absent_gpus = [], 0
            if waiter.queued or waiter.absent or any(asks[pod.ref] is not None for pod in waiter.pods):
                gpus = sum([shares.get(pod.ref, 0) for pod in waiter.pods] + [of_queued[id(e)] for e in waiter.queued])
                workloads.append(
                    WaitingWorkload(
                        name=str(key.ref),
                        kind=api_name(key),
                        state="queued" if waiter.queued else "not-created" if waiter.absent else "pending",
                        pods=len(waiter.pods) + _absent(waiter),
                        gpus=gpus + absent_gpus,
                        **_verdict(judge.workload(waiter)),
                    )
                )
        if in_turn:
            workloads = _in_turn(
                simulation, judge, workloads, {(api_name(k), str(k.ref)): w for k, (w, _) in waiters.items()}
            )
    verdicts = {row.schedulable for row in (*pods, *workloads)}
    warnings = gaps_of_placement(simulation, samples, with_admission=any(e.state != "pending" for e in workloads))
    warnings += [gap.message for gap in snapshot.gaps if gap.kind in OF_BACKLOG and gap.message not in warnings]
    return Pending(
        complete=not warnings,
        warnings=warnings,
        schedulable=False if False in verdicts else None if None in verdicts else True,
        pods=sorted(pods, key=lambda row: row.name),
        workloads=workloads,
    )


def _in_turn(
    simulation: Simulation, judge: Judge, rows: list[WaitingWorkload], waiters: dict[tuple[str, str], Waiter]
) -> list[WaitingWorkload]:
    """Each row gets how many of its pods start, and one that others leave no room for gets the reason."""
    hopeful = {
        at: waiters[row.kind, row.name].pods
        for at, row in enumerate(rows)
        if row.schedulable or row.code == Code.SHORTFALL
    }
    pods = [pod for own in hopeful.values() for pod in own if not pod.metadata.deletion_timestamp]
    judge.hold_nominated(pods)
    start_waiting(simulation, [pod for pod in pods if pod.ref not in simulation.placed])
    after, rows = (
        Judge(simulation, [p for p in pods if p.ref not in simulation.placed], brief=True, sees_finished=False),
        list(rows),
    )
    for at, own in hopeful.items():
        left = [pod for pod in own if pod.ref not in simulation.placed]
        rows[at] = replace(rows[at], starting=len(own) - len(left))
        if left and (verdict := _verdict(after.pod(left[0])))["code"]:
            lead = (
                f"{len(own) - len(left)} of its {len(own)} Pending pods can start."
                if len(left) < len(own)
                else "Others are ahead of it."
            )
            is_elastic = rows[at].schedulable and len(left) < len(own) and len(judge.wanted(Waiter(own))) < len(own)
            if not is_elastic and (rows[at].schedulable or len(left) < len(own)):
                rows[at] = replace(rows[at], **verdict | {"message": f"{lead} {verdict['message']}"})
    return rows


def _asks(books: Books, pod: Pod) -> Exact | None:
    """With all of any claim that it shares. None for a pod that wants no GPU."""
    amounts = [need.amount for need in books.demand.of_pod(pod)]
    return sum(each.gpus for each in amounts) if any(each.gpus or each.unresolved for each in amounts) else None


def _absent(waiter: Waiter) -> int:
    return sum(shape.replicas * shape.pods_per_replica for shape in (*waiter.queued, *waiter.absent))


def _verdict(answer: Judgement) -> dict[str, Any]:
    first = answer.reasons[0] if answer.reasons and not answer.schedulable else None
    words = {name: getattr(first, name, None) for name in ("code", "message", "advice")}
    return {"schedulable": answer.schedulable, **words}
