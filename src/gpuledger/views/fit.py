"""`fit`: whether all pods of a manifest fit at once, where, and how many replicas would."""

from collections.abc import Iterator

from gpuledger.catalog.compute_domains import implied_objects
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.site import SiteCounter
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.gang import MAX_PODS, Gang, Outcome
from gpuledger.placement.nominated import keep_room_for_nominated
from gpuledger.placement.reasons import Reason
from gpuledger.placement.verdicts import Code
from gpuledger.views.result import Result, View
from gpuledger.workloads.kinds.base import Role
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


def fit(books: Books, manifest: Manifest) -> Fit:
    cluster = ClusterState(books.snapshot, books.catalog)
    with cluster.trial():
        manifest.apply_to(cluster)
        for obj in implied_objects(cluster.snapshot):
            cluster.put(obj)
        shapes = manifest.shapes(cluster.snapshot)
        roles = [(shape, role) for shape in shapes for role in shape.roles]
        counts = [shape.replicas * role.pods for shape, role in roles]
        if sum(counts) > MAX_PODS:
            raise InputError(f"{manifest.source}: it asks for more than the limit of {MAX_PODS:,} pods")
        if roles:
            keep_room_for_nominated(
                cluster, min((role.pod for _, role in roles), key=lambda pod: pod.spec.priority or 0)
            )
        gang = Gang(cluster, [role.pod for _, role in roles])
        outcome = gang.attempt(counts, explain=True)
        workloads = [_workload(gang, shape, [role.pods * (of is shape) for of, role in roles]) for shape in shapes]

    fits, reasons = outcome.fits, _reasons(outcome, roles, counts)
    doubts = [
        f"{shape.kind} {shape.ref} has a constraint that gpuledger does not implement: {shape.hidden_constraint}"
        for shape in shapes
        if shape.hidden_constraint
    ]
    doubts += ["part of the manifest could not be read"] * bool(manifest.gaps)
    if fits and doubts:
        fits, reasons = None, [Reason(Code.CANNOT_TELL, f"Cannot tell: {doubts[0]}.", "", [])]
    gaps = [*books.snapshot.gaps, *manifest.gaps]
    placements = list(_placements(outcome, roles)) if fits else []
    risks = [
        f"a plugin and DRA both offer the cards of {node}, so pods placed there may get cards that are in use"
        for node in sorted({each.node for each in placements})
        if SiteCounter(books.inventory, node).count().has_two_allocators
    ]
    return Fit(
        complete=not gaps,
        warnings=[gap.message for gap in gaps] + manifest.warnings + risks,
        fits=fits,
        placements=placements,
        max_replicas=workloads[0].max_replicas if len(workloads) == 1 else None,
        reasons=reasons,
        workloads=workloads,
    )


def _workload(gang: Gang, shape: WorkloadShape, per_replica: list[int]) -> WorkloadFit:
    most, is_sure = gang.most_replicas(per_replica) if shape.roles else (None, True)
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


def _placements(outcome: Outcome, roles: list[tuple[WorkloadShape, Role]]) -> Iterator[PodPlacement]:
    for (shape, role), placed in zip(roles, outcome.placed, strict=True):
        for index, (node, devices) in enumerate(placed):
            name = str(role.pod.ref) if shape.kind == "Pod" else f"{role.pod.ref}-{index}"
            yield PodPlacement(pod=name, node=node, devices=devices)


def _reasons(outcome: Outcome, roles: list[tuple[WorkloadShape, Role]], counts: list[int]) -> list[Reason]:
    found = []
    if outcome.stuck:
        position, placed, refusals = outcome.stuck
        name = roles[position][1].pod.ref
        message = f"There is room for {placed} of {sum(counts)} pods. The other reasons are about the next {name}."
        found = [Reason(Code.SHORTFALL, message, "", []), *refusals]
    if outcome.doubt and not any(reason.code == Code.CANNOT_TELL for reason in found):
        found.insert(0, Reason(Code.CANNOT_TELL, f"Cannot tell: {outcome.doubt.subject}.", "", []))
    return found
