"""`fit`: whether all pods of a manifest fit at once, where, and how many replicas would."""

from collections.abc import Sequence

from gpuledger.catalog.compute_domains import implied_objects
from gpuledger.cluster.draft import Draft
from gpuledger.cluster.meta import NEW
from gpuledger.cluster.pods import Pod
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.placement.reasons import Reason, cannot_tell_reason
from gpuledger.placement.verdicts import Code
from gpuledger.simulation.explain import reasons_for
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.simulation.requests import CannotTell, Placed, Unplaced
from gpuledger.simulation.search import MAX_PODS
from gpuledger.simulation.simulation import Simulation
from gpuledger.views.result import Result, View, gaps_of_placement
from gpuledger.workloads.gangs import gangs_of_new
from gpuledger.workloads.manifest import Manifest
from gpuledger.workloads.shapes import WorkloadShape


class PodPlacement(View, frozen=True, kw_only=True):
    pod: str
    node: str
    devices: list[str]


class WorkloadFit(View, frozen=True, kw_only=True):
    kind: str
    name: str
    replicas: int
    pods_per_replica: int
    # If it were the only workload in the file. None for one that has no pods, or a constraint that we do not work out.
    max_replicas: int | None
    # False where more might fit in an arrangement that was not found.
    max_replicas_exact: bool


class Fit(Result, frozen=True, kw_only=True):
    # None where we cannot tell.
    fits: bool | None
    placements: list[PodPlacement]
    # None where the file has several workloads.
    max_replicas: int | None
    reasons: list[Reason]
    workloads: list[WorkloadFit]


def fit(books: Books, manifest: Manifest, *, profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES) -> Fit:
    snapshot, draft = books.snapshot, Draft(books.snapshot)
    with snapshot.unobserved(), draft.trial():
        manifest.apply_to(draft)
        for obj in implied_objects(snapshot):
            draft.put(obj)
        shapes = manifest.shapes(snapshot)
        if sum(shape.replicas * shape.pods_per_replica for shape in shapes) > MAX_PODS:
            raise InputError(f"{manifest.source}: it asks for more than the limit of {MAX_PODS:,} pods")
        samples = [role.pod for shape in shapes for role in shape.roles]
        simulation = Simulation.for_pods(Books(snapshot, books.catalog), profiles, samples)
        with simulation.trial():
            priority = min((pod.spec.priority or 0 for pod in samples), default=0)
            simulation.hold_nominated(lambda other: (other.spec.priority or 0) >= priority)
            return _fit(simulation, manifest, shapes)


def _fit(simulation: Simulation, manifest: Manifest, shapes: list[WorkloadShape]) -> Fit:
    pods = [each for shape in shapes for each in shape.new_pods(shape.replicas)]
    gangs = gangs_of_new(simulation.snapshot, pods)
    heeded, placements, reasons = list(filter(simulation.heeds, gangs)), [], []
    with simulation.trial():
        request, position = simulation.request_for(gangs), {each.pod.ref: at for at, each in enumerate(pods)}
        found = simulation.place(request._replace(own_pods=sorted(request.own_pods, key=lambda pod: position[pod.ref])))
        if isinstance(found, Placed):
            bindings = (simulation.binding(each.pod.ref) for each in pods)
            placements = [PodPlacement(pod=_name(each.pod), node=each.node, devices=each.devices) for each in bindings]
        else:
            reasons = _reasons(simulation, found)
    fits = None if isinstance(found, CannotTell) else isinstance(found, Placed)
    doubts = [
        f"{shape.kind} {shape.ref} has a constraint that gpuledger does not implement: {shape.hidden_constraint}"
        for shape in shapes
        if shape.hidden_constraint
    ]
    doubts += filter(None, (gang.doubt or gang.problem for gang in heeded))
    if manifest.gaps:
        doubts.append("part of the manifest could not be read")
    if fits and doubts:
        fits, placements, reasons = None, [], [cannot_tell_reason(doubts[0])]
    gaps = gaps_of_placement(simulation.snapshot, with_gangs=bool(heeded)) + [gap.message for gap in manifest.gaps]
    risks = [
        f"a plugin and DRA both offer the cards of {node}, so pods placed there may get cards that are in use"
        for node in sorted({each.node for each in placements})
        if simulation.first_headroom(node).has_two_allocators
    ]
    workloads = [_workload(simulation, shape) for shape in shapes]
    return Fit(
        complete=not gaps,
        warnings=gaps + manifest.warnings + risks,
        fits=fits,
        placements=placements,
        max_replicas=workloads[0].max_replicas if len(workloads) == 1 else None,
        reasons=reasons,
        workloads=workloads,
    )


def _workload(simulation: Simulation, shape: WorkloadShape) -> WorkloadFit:
    most, is_sure = None, True
    if shape.roles:
        most, is_sure = simulation.most_replicas(lambda count: gangs_of_new(simulation.snapshot, shape.new_pods(count)))
    if most and shape.hidden_constraint:
        most, is_sure = None, False
    return WorkloadFit(
        kind=shape.kind,
        name=str(shape.ref),
        replicas=shape.replicas,
        pods_per_replica=shape.pods_per_replica,
        max_replicas=most,
        max_replicas_exact=is_sure,
    )


def _name(pod: Pod) -> str:
    return f"{pod.metadata.namespace}/{pod.metadata.name.partition('/')[2].removesuffix(NEW)}"


def _reasons(simulation: Simulation, unplaced: Unplaced) -> list[Reason]:
    found = reasons_for(simulation, unplaced)
    if not unplaced.is_held_by_queue:
        where = f" under one value of {unplaced.required}" if unplaced.required else ""
        room = f"There is room for {len(unplaced.placed)} of {len(unplaced.request.pods)} pods{where}."
        found.insert(
            0, Reason(Code.SHORTFALL.value, f"{room} The other reasons are about {_name(unplaced.pod)}.", "", [])
        )
    if isinstance(unplaced, CannotTell) and not any(reason.code == Code.CANNOT_TELL for reason in found):
        found.insert(0, cannot_tell_reason(unplaced.cause))
    return found
