"""A file of workloads that a user asks about, with the templates, claims and classes that come with them."""

from collections.abc import Sequence

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.controllers import DaemonSet
from gpuledger.cluster.draft import Draft
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object, Other, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import PersistentVolumeClaim
from gpuledger.cluster.trainjobs import RUNTIME_KINDS, TrainJob
from gpuledger.errors import InputError
from gpuledger.workloads.kinds import BY_NAME
from gpuledger.workloads.shapes import WorkloadShape, shape_of
from gpuledger.workloads.train_specs import InvalidError
from gpuledger.workloads.trainjob import Merged, runtime_of

_KINDS = (*BY_NAME, "TrainJob")
# Kinds that make pods in a way that we do not work out.
_OTHER_WORKLOADS = ("DaemonSet", "TrainJob", "PyTorchJob", "MPIJob", "RayCluster", "RayJob", "Rollout", "Job")


class Manifest:
    def __init__(self, source: str, objects: Sequence[Object], gaps: Sequence[Gap]) -> None:
        self._objects = objects = list({(obj.kind, obj.ref): obj for obj in objects}.values())
        self.source = source
        self.gaps = gaps
        workloads = {(obj.kind, obj.ref) for obj in objects if obj.kind in _KINDS}
        # In a dump, a Deployment's ReplicaSets and pods are the Deployment over again.
        tops = [obj for obj in objects if not _is_owned(obj, workloads)]
        try:
            # A TrainJob has no shape until its runtime is known.
            self._workloads = [each for obj in tops if (each := obj if isinstance(obj, TrainJob) else shape_of(obj))]
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        self.warnings = [
            f"{source}: {obj.kind} {obj.ref} ({obj.api_version}) is not a kind that can be sized, and was left out"
            for obj in objects
            if obj.kind in _OTHER_WORKLOADS and isinstance(obj, Other | DaemonSet)
        ]
        self.warnings += [
            f"{source}: {obj.kind} {obj.ref} has the field {path}, which gpuledger does not know"
            for obj in objects
            for path in obj.unread_fields
        ]
        if not self._workloads:
            problems = [gap.message for gap in gaps] + [each for each in self.warnings if "left out" in each]
            raise InputError(problems[0] if problems else f"{source}: it has no workload: no {', '.join(_KINDS)}")

    @property
    def needs(self) -> tuple[type[Object], ...]:
        """The kinds to read from a live cluster, beside those that counting and placement always need."""
        return RUNTIME_KINDS if any(isinstance(each, TrainJob) for each in self._workloads) else ()

    def shapes(self, snapshot: Snapshot) -> list[WorkloadShape]:
        """Call it after `apply_to`, since a TrainJob's runtime may come with it or from the cluster."""
        return [self._of_job(snapshot, each) if isinstance(each, TrainJob) else each for each in self._workloads]

    def _of_job(self, snapshot: Snapshot, job: TrainJob) -> WorkloadShape:
        try:
            return Merged(job, runtime_of(snapshot, job), snapshot.templates).shape()
        except InvalidError as error:
            unread = [gap.message for gap in (*self.gaps, *snapshot.gaps) if (gap.kind or "").endswith("Runtime")]
            hint = f" ({unread[0]})" if unread else "; it may be given in the same file"
            cause = f"{error}{hint}" if error.problems[0].field == "spec.runtimeRef.name" else error
            raise InputError(f"{self.source}: TrainJob {job.ref}: {cause}") from error

    def apply_to(self, draft: Draft) -> None:
        """Add the objects that come with the workloads. Applying a claim that exists leaves what it was given."""
        for obj in self._objects:
            exists = isinstance(obj, ResourceClaim | PersistentVolumeClaim) and draft.snapshot.stored(obj)
            if not (exists or isinstance(obj, Pod)):
                draft.put(obj)


def _is_owned(obj: Object, workloads: set[tuple[str, Ref]]) -> bool:
    owner = obj.metadata.owner
    return owner is not None and (owner.kind, Ref(obj.metadata.namespace, owner.name)) in workloads
