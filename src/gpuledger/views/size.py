"""`size`: how many GPUs the workloads of a manifest need."""

from gpuledger.catalog.compute_domains import implied_objects
from gpuledger.cluster.draft import Draft
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.books import Books
from gpuledger.ledger.sizing import size_of
from gpuledger.views.result import Result, View
from gpuledger.workloads.manifest import Manifest
from gpuledger.workloads.shapes import WorkloadShape


class RoleSize(View, frozen=True, kw_only=True):
    name: str
    pods: int
    gpus_per_pod: Exact | None


class WorkloadSize(View, frozen=True, kw_only=True):
    kind: str
    name: str
    replicas: int | None
    pods_per_replica: int | None
    gpus_per_replica: Exact | None
    shared_gpus: Exact | None
    total_gpus: Exact | None
    # Why a figure is None.
    reason: str | None
    roles: list[RoleSize]


class Size(Result, frozen=True, kw_only=True):
    workloads: list[WorkloadSize]


def size(books: Books, manifest: Manifest) -> Size:
    draft = Draft(books.snapshot)
    with books.snapshot.unobserved(), draft.trial():
        manifest.apply_to(draft)
        for obj in implied_objects(draft.snapshot):
            draft.put(obj)
        changed = Books(draft.snapshot, books.catalog)
        workloads = [_size(changed, shape) for shape in manifest.shapes(draft.snapshot)]
    gaps = [*books.gaps, *manifest.gaps]
    return Size(complete=not gaps, warnings=[gap.message for gap in gaps] + manifest.warnings, workloads=workloads)


def _size(books: Books, shape: WorkloadShape) -> WorkloadSize:
    sizing = size_of(books.demand, shape)
    return WorkloadSize(
        kind=shape.kind,
        name=str(shape.ref),
        replicas=None if shape.doubt else shape.replicas,
        pods_per_replica=None if shape.doubt else shape.pods_per_replica,
        gpus_per_replica=sizing.per_replica,
        shared_gpus=sizing.shared,
        total_gpus=sizing.total,
        reason="; ".join(sizing.doubts) or None,
        roles=[
            RoleSize(name=role.name, pods=role.pods, gpus_per_pod=gpus)
            for role, gpus in zip(shape.roles, sizing.per_pod, strict=True)
        ],
    )
