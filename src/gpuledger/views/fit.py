"""`fit`: whether, once a manifest is applied, all its pods are admitted and can run at once, and how many could."""

from collections.abc import Sequence

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from gpuledger.cluster.owners import identity_of, pods_of, top_owner
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing, plural
from gpuledger.placement.reasons import Reason, cannot_tell_reason
from gpuledger.policy.denials import Denial, denied
from gpuledger.simulation.admission import Admission
from gpuledger.simulation.applying import Applied, applied
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.starting import Started, Stopped, most_admitted, most_replicas, name_of, start
from gpuledger.views.gaps import gaps_of_placement
from gpuledger.views.result import ClusterStatus, Result, View
from gpuledger.workloads.kinds import kind_of
from gpuledger.workloads.manifest import Manifest
from gpuledger.workloads.shapes import WorkloadShape


class PodPlacement(View, frozen=True, kw_only=True):
    pod: str
    node: str
    devices: list[str]


class RolloutFit(View, frozen=True, kw_only=True):
    """How an update gets from the old pods to the new, in replicas."""

    surge: int
    max_unavailable: int
    # Whether the surge can start beside the old pods. None where we cannot tell.
    surge_fits: bool | None
    # Whether no new replica can start and no old one may stop, so that the update never begins.
    stalls: bool


class WorkloadFit(View, frozen=True, kw_only=True):
    kind: str
    name: str
    # Both are None for a workload whose pods cannot be worked out.
    replicas: int | None
    pods_per_replica: int | None
    # The autoscaler whose bounds made `replicas` differ from the file's.
    scaled_by: str | None
    # How many of them its queue and the quotas let in. Like the next, as if it were the only workload in the file.
    admitted_replicas: int | None
    # None for a DaemonSet, and for one that has no pods or a constraint that we do not work out.
    max_replicas: int | None
    # False where more might fit in an arrangement that was not found.
    max_replicas_exact: bool
    # The pods that it has now, and that the new ones replace.
    replaced_pods: int
    rollout: RolloutFit | None


class Victim(View, frozen=True, kw_only=True):
    pod: str
    node: str
    workload: str
    priority: int


class ClusterFit(ClusterStatus, frozen=True, kw_only=True):
    fits: bool | None
    max_replicas: int | None
    reason: str | None


class Fit(Result, frozen=True, kw_only=True):
    # None where we cannot tell.
    fits: bool | None
    placements: list[PodPlacement]
    # None where the file has several workloads.
    max_replicas: int | None
    reasons: list[Reason]
    workloads: list[WorkloadFit]
    # Where it fits only by preemption, the pods that would be evicted.
    victims: list[Victim]
    # Present only where several were asked: the one that the fields above are about, and the answer of each.
    cluster: str | UnsetType = UNSET
    clusters: list[ClusterFit] | UnsetType = UNSET


def fit(
    books: Books,
    manifest: Manifest,
    now: float,
    *,
    as_new: bool = False,
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
) -> Fit:
    with applied(books, [manifest], as_new=as_new) as file:
        simulation = Simulation.for_pods(file.books, profiles, file.samples)
        with simulation.trial():
            found = _fit(Admission(simulation), manifest, file)
        if found.fits is not False:
            return found
        names = {pod.spec.scheduler_name for pod in file.samples}
        if any(simulation.profile(name).has_queues for name in names):
            # Such a scheduler evicts even where there is no Queue, and its search needs every node counted.
            simulation = Simulation(file.books, profiles, queues_of=names)
        victims = _victims(simulation, file, now)
    if not victims:
        return found
    message = f"It fits only by preempting {plural(len(victims), 'pod')}: {listing(each.pod for each in victims)}"
    return replace(found, victims=victims, reasons=[denied(Denial.PREEMPTION, message), *found.reasons])


def placements_of(simulation: Simulation, pods: Sequence[Pod]) -> list[PodPlacement]:
    bindings = (simulation.binding(pod.ref) for pod in pods)
    return [PodPlacement(pod=name_of(each.pod), node=each.node, devices=each.devices) for each in bindings]


def _fit(admission: Admission, manifest: Manifest, file: Applied) -> Fit:
    simulation, shapes = admission.simulation, file.shapes
    replaced = [len(pods_of(simulation.snapshot, identity_of(shape.source))) for shape in shapes]
    rollouts = [_rollout(admission, shape, old) for shape, old in zip(shapes, replaced, strict=True)]
    denial = file.make_way(admission)
    with simulation.trial():
        found = Stopped([denial], is_certain=True) if denial else start(admission, shapes)
        placements = placements_of(simulation, found.pods if isinstance(found, Started) else [])
    fits: bool | None = True
    reasons = []
    if isinstance(found, Stopped):
        fits, reasons = False if found.is_certain else None, found.reasons
    elif doubts := found.doubts + (["part of the manifest could not be read"] if manifest.gaps else []):
        fits, placements, reasons = None, [], [cannot_tell_reason(doubts[0])]

    gaps = gaps_of_placement(simulation, file.samples, with_admission=True) + [gap.message for gap in manifest.gaps]
    risks = [
        f"a plugin and DRA both offer the cards of {node}, so pods placed there may get cards that are in use"
        for node in sorted({each.node for each in placements})
        if simulation.first_headroom(node).has_two_allocators
    ]
    for shape in shapes:
        if (kind := kind_of(shape.source)) and kind.is_suspended(shape.source) and not admission.local_queue_of(shape):
            risks.append(f"{shape.kind} {shape.ref} is suspended, so the answer is for when it is resumed")
    rows = [_workload(admission, *each) for each in zip(shapes, file.scalers, replaced, rollouts, strict=True)]
    return Fit(
        complete=not gaps,
        warnings=gaps + manifest.warnings + risks,
        fits=fits,
        placements=placements,
        max_replicas=rows[0].max_replicas if len(rows) == 1 else None,
        reasons=reasons,
        workloads=rows,
        victims=[],
    )


def _victims(simulation: Simulation, file: Applied, now: float) -> list[Victim]:
    with simulation.trial():
        admission = Admission(simulation)
        found = file.make_way(admission) or start(admission, file.shapes, explains=False, preempts_at=now)
    return [
        Victim(
            pod=str(pod.ref),
            node=pod.spec.node_name,
            workload=f"{(top := top_owner(simulation.snapshot, pod)).kind}/{top.ref.name}",
            priority=pod.spec.priority or 0,
        )
        for pod in (sorted(found.victims, key=lambda pod: pod.ref) if isinstance(found, Started) else ())
    ]


def _rollout(admission: Admission, shape: WorkloadShape, old_pods: int) -> RolloutFit | None:
    """Call it while the old pods are there."""
    kind = kind_of(shape.source)
    rollout = kind.rollout(shape.source, shape.replicas) if kind and old_pods and shape.roles else None
    if rollout is None:
        return None

    def has_room(replicas: int) -> bool | None:
        with admission.simulation.trial():
            found = start(admission, [shape._replace(replicas=replicas)], explains=False)
        return (None if found.doubts else True) if isinstance(found, Started) else False if found.is_certain else None

    old = max(1, old_pods // shape.pods_per_replica)
    surge_fits = has_room(max(0, min(shape.replicas, shape.replicas + rollout.surge - old)))
    stalls = surge_fits is False and old <= shape.replicas - rollout.unavailable
    return RolloutFit(
        surge=rollout.surge,
        max_unavailable=rollout.unavailable,
        surge_fits=surge_fits,
        stalls=stalls and has_room(1) is False,
    )


def _workload(
    admission: Admission, shape: WorkloadShape, scaler: str, replaced: int, rollout: RolloutFit | None
) -> WorkloadFit:
    most, is_sure = None, not shape.doubt
    if shape.roles and shape.kind != "DaemonSet":
        most, is_sure = most_replicas(admission, shape)
    if most and shape.hidden_constraint:
        most, is_sure = None, False
    return WorkloadFit(
        kind=shape.kind,
        name=str(shape.ref),
        replicas=None if shape.doubt else shape.replicas,
        pods_per_replica=None if shape.doubt else shape.pods_per_replica,
        scaled_by=scaler or None,
        admitted_replicas=None if shape.doubt else most_admitted(admission, shape, shape.replicas),
        max_replicas=most,
        max_replicas_exact=is_sure,
        replaced_pods=replaced,
        rollout=rollout,
    )
