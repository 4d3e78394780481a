"""A file of workloads that a user asks about, with the templates, claims and classes that come with them."""

from collections.abc import Sequence

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object, Other, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.workloads.shapes import KINDS, shape_of

# Kinds that make pods in a way that we do not work out.
_OTHER_WORKLOADS = ("DaemonSet", "TrainJob", "PyTorchJob", "MPIJob", "RayCluster", "RayJob", "Rollout", "Job")


class Manifest:
    def __init__(self, source: str, objects: Sequence[Object], gaps: Sequence[Gap]) -> None:
        self._objects = objects = list({(obj.kind, obj.ref): obj for obj in objects}.values())
        self._gaps = gaps
        workloads = {(obj.kind, obj.ref) for obj in objects if obj.kind in KINDS}
        try:
            # In a dump, a Deployment's ReplicaSets and pods are the Deployment over again.
            self.shapes = [shape for obj in objects if not _is_owned(obj, workloads) and (shape := shape_of(obj))]
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        self.warnings = [
            f"{source}: {obj.kind} {obj.ref} ({obj.api_version}) is not a kind that can be sized, and was left out"
            for obj in objects
            if obj.kind in _OTHER_WORKLOADS and isinstance(obj, Other)
        ]
        self.warnings += [
            f"{source}: {obj.kind} {obj.ref} has the field {path}, which gpuledger does not know"
            for obj in objects
            for path in obj.unread_fields
        ]
        if not self.shapes:
            problems = [gap.message for gap in gaps] + [each for each in self.warnings if "left out" in each]
            raise InputError(problems[0] if problems else f"{source}: it has no workload: no {', '.join(KINDS)}")

    def laid_over(self, cluster: Snapshot) -> Snapshot:
        """The cluster as it would be with the manifest's other objects applied. The workloads are not added."""
        snapshot = Snapshot(cluster.objects(), [*cluster.gaps, *self._gaps])
        for obj in self._objects:
            # Applying a claim that exists leaves its allocation alone.
            if not isinstance(obj, Pod) and not (isinstance(obj, ResourceClaim) and obj.ref in snapshot.claims):
                snapshot.put(obj)
        return snapshot


def _is_owned(obj: Object, workloads: set[tuple[str, Ref]]) -> bool:
    owner = obj.metadata.owner
    return owner is not None and (owner.kind, Ref(obj.metadata.namespace, owner.name)) in workloads
