"""What `kubectl apply` would do with a manifest: which workloads it replaces, and at what scale they then run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.catalog.compute_domains import implied_objects
from gpuledger.cluster.controllers import LeaderWorkerSet, Replicated
from gpuledger.cluster.draft import Draft
from gpuledger.cluster.meta import NEW, Object
from gpuledger.cluster.owners import identity_of
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.variants import HorizontalPodAutoscaler, ScaledObject
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.placement.reasons import Reason
from gpuledger.simulation.admission import Admission
from gpuledger.simulation.search import MAX_PODS
from gpuledger.workloads.manifest import Manifest
from gpuledger.workloads.shapes import WorkloadShape


class Applied(NamedTuple):
    # These know the classes and templates that came with the workloads.
    books: Books
    # At the scale that they will run at.
    shapes: list[WorkloadShape]
    # For each, words for what changed that scale, or "".
    scalers: list[str]
    # The objects, other than pods, that do not exist yet.
    new_objects: list[Object]

    @property
    def samples(self) -> list[Pod]:
        return [role.pod for shape in self.shapes for role in shape.roles]

    def make_way(self, admission: Admission) -> Reason | None:
        """Remove the workloads that are replaced, and charge the quotas for the new objects."""
        for shape in self.shapes:
            admission.remove(identity_of(shape.source))
        return admission.store(self.new_objects)


@contextmanager
def applied(books: Books, manifests: Sequence[Manifest], *, as_new: bool = False) -> Iterator[Applied]:
    """Within the block the snapshot has what comes with the workloads."""
    snapshot, draft = books.snapshot, Draft(books.snapshot)
    with snapshot.unobserved(), draft.trial():
        new = [obj for manifest in manifests for obj in manifest.apply_to(draft)]
        for obj in implied_objects(snapshot):
            draft.put(obj)
        shapes, scalers = [], []
        for manifest in manifests:
            for shape in manifest.shapes(snapshot):
                key, source = identity_of(shape.source), shape.source
                is_copy, stored = as_new or key in manifest.generated, snapshot.stored(source)
                if (
                    key in manifest.without_replicas
                    and isinstance(stored, Replicated | LeaderWorkerSet)
                    and not is_copy
                ):
                    # `kubectl apply` leaves alone a field that the file omits.
                    shape = shape._replace(replicas=stored.spec.replicas)
                replicas, scaler = _autoscaled(snapshot, shape)
                if is_copy:
                    source = replace(source, metadata=replace(source.metadata, name=source.metadata.name + NEW))
                new += [source] if (is_copy or not stored) and not isinstance(source, Pod) else []
                shapes.append(shape._replace(replicas=replicas, source=source))
                scalers.append(scaler)
            if sum(shape.replicas * shape.pods_per_replica for shape in shapes) > MAX_PODS:
                raise InputError(f"{manifest.source}: it asks for more than the limit of {MAX_PODS:,} pods")
        yield Applied(Books(snapshot, books.catalog) if draft.changes else books, shapes, scalers, new)


def _autoscaled(snapshot: Snapshot, shape: WorkloadShape) -> tuple[int, str]:
    """An HPA leaves a workload at zero alone, and KEDA does not."""
    scalers: list[HorizontalPodAutoscaler | ScaledObject] = [*snapshot.table(ScaledObject).values()]
    scalers += snapshot.table(HorizontalPodAutoscaler).values() if shape.replicas else ()
    for each in scalers:
        spec, target = each.spec, each.spec.scale_target_ref
        if (each.ref.namespace, target.name, target.kind) == (*shape.ref, shape.kind):
            replicas = max(spec.min_replicas, min(shape.replicas, spec.max_replicas or shape.replicas))
            return replicas, "" if replicas == shape.replicas else f"{each.kind} {each.ref}"
    return shape.replicas, ""
