"""All that waits, by workload: pods with no node, jobs that are held back, and pods that were never created."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuledger.cluster.kueue import KueueWorkload
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.owners import Workload, identity_of, owner_identities
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import UNBOUND, Snapshot
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.queued import held_back
from gpuledger.simulation.simulation import Simulation
from gpuledger.workloads.absent import absent_pods
from gpuledger.workloads.gang import Gang
from gpuledger.workloads.gangs import gangs_of
from gpuledger.workloads.kinds import kind_of
from gpuledger.workloads.pod_groups import group_key
from gpuledger.workloads.shapes import WorkloadShape, shape_of
from gpuledger.workloads.subjects import Subject


@dataclass
class Waiter:
    """What of one workload waits."""

    pods: list[Pod] = field(default_factory=list)
    queued: list[WorkloadShape] = field(default_factory=list)
    absent: list[WorkloadShape] = field(default_factory=list)

    @property
    def samples(self) -> list[Pod]:
        return [*self.pods, *(role.pod for shape in (*self.queued, *self.absent) for role in shape.roles)]


def top_identity(snapshot: Snapshot, obj: Object) -> Workload:
    return [identity_of(obj), *owner_identities(snapshot, obj)][-1]


def backlog(books: Books, namespace: str | None = None) -> dict[Workload, Waiter]:
    """By top owner. The jobs that are held back are only those that ask for GPUs."""
    snapshot, found = books.snapshot, defaultdict[Workload, Waiter](Waiter)
    for pod in sorted(snapshot.pods_by_node[UNBOUND], key=lambda pod: pod.ref):
        if namespace in (None, pod.metadata.namespace):
            found[top_identity(snapshot, pod)].pods.append(pod)
    for each in books.queued:
        if namespace in (None, each.shape.ref.namespace):
            found[top_identity(snapshot, each.shape.source)].queued.append(each.shape)
    for shape in absent_pods(snapshot, namespace):
        if not (waiter := found[top_identity(snapshot, shape.source)]).queued:
            waiter.absent.append(shape)
    return dict(found)


def waiter_of(snapshot: Snapshot, subject: Subject, pods: Iterable[Pod]) -> Waiter:
    """For a workload at any level of ownership, given all its pods."""
    identity, pods = subject.identity, sorted(pods, key=lambda pod: pod.ref)
    above = [*owner_identities(snapshot, subject.obj)] if subject.obj else []

    def is_part(obj: Object) -> bool:
        return obj.ref.namespace == identity.ref.namespace and identity in (
            identity_of(obj),
            *owner_identities(snapshot, obj),
        )

    def stands_for_it(obj: Object) -> bool:
        own = next(owner_identities(snapshot, obj), None) if isinstance(obj, KueueWorkload) else identity_of(obj)
        return is_part(obj) or own in above

    queued = [shape for obj in filter(stands_for_it, held_back(snapshot)) if (shape := _shape(snapshot, obj))]
    absent = [] if queued else [each for each in absent_pods(snapshot, identity.ref.namespace) if is_part(each.source)]
    kind = kind_of(subject.obj) if subject.obj else None
    is_overdue = kind and not (pods or queued or absent or kind.is_finished(subject.obj) or subject.kind == "CronJob")
    if is_overdue and subject.obj and (shape := _shape(snapshot, subject.obj)) and (shape.replicas or shape.doubt):
        # The objects that make its pods are not in the input.
        absent = [] if isinstance(subject.obj, KueueWorkload) else [shape]
    return Waiter([pod for pod in pods if not pod.spec.node_name], queued, absent)


def _shape(snapshot: Snapshot, obj: Object) -> WorkloadShape | None:
    try:
        return shape_of(obj, snapshot)
    except InputError:
        return WorkloadShape(obj.kind, obj.ref, 0, (), obj, doubt="only its metadata is in the input")


def heeded_gangs(simulation: Simulation, pods: Iterable[Pod]) -> dict[Ref, Gang]:
    """By every member, the gangs of these pods that their schedulers take for gangs."""
    snapshot = simulation.snapshot
    members = [p for p in pods if simulation.profile(p.spec.scheduler_name).has_queues or group_key(snapshot, p)]
    return {ref: gang for ref, gang in gangs_of(snapshot, members).items() if simulation.heeds(gang)}
