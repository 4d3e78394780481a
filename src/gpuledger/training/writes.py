"""Carry out one step. Every object has a fixed name, so a write that is repeated after a crash makes nothing new."""

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.trainjobs import TrainJob
from gpuledger.connect.api_objects import JSON_PATCH, Address, Reply, Writer
from gpuledger.connect.client import StatusError
from gpuledger.errors import ClusterError
from gpuledger.training.frozen import belongs_to, copy_ref, freeze, name_taken
from gpuledger.training.plan import Step
from gpuledger.training.render import Rendering, owned, steering_patch
from gpuledger.workloads.json_types import Json

CONFLICT = 409


class OutdatedError(ClusterError):
    """The step was decided on a view that has since changed. The next pass will see that."""


def carry_out(writer: Writer, step: Step) -> Reply | None:
    """Returns the JobSet as it is now, if there is one."""
    job_set, rendering = step.job_set, step.rendering
    if job_set is None:
        assert rendering is not None
        return _create(writer, step, rendering)
    if step.action in ("delete", "replace"):
        if rendering:
            _try_out(writer, rendering.job_set)
        # The JobSet lasts until its Jobs have gone, so that those of a new one cannot clash with them.
        preconditions = {"uid": job_set.metadata.uid, "resourceVersion": job_set.metadata.resource_version}
        writer.delete(job_set, {"propagationPolicy": "Foreground", "preconditions": preconditions})
        return writer.get(job_set)
    if rendering is None:
        changes = {"metadata": {"uid": job_set.metadata.uid}, "spec": {"suspend": step.action == "suspend"}}
        return writer.patch(job_set, changes)
    current = writer.get(job_set)
    if current is None or current.data()["metadata"]["uid"] != job_set.metadata.uid:
        raise OutdatedError("its JobSet has gone")
    _prepare(writer, step, rendering)
    return writer.patch(job_set, steering_patch(current.data(), rendering.job_set), patch_type=JSON_PATCH)


def _create(writer: Writer, step: Step, rendering: Rendering) -> Reply:
    # Watches are not in step: a JobSet may be seen to go before its job is seen to go or to end.
    latest = writer.get(step.job)
    if latest is None or latest.typed(TrainJob).metadata.resource_version != step.job.metadata.resource_version:
        raise OutdatedError("the job has changed")
    # A runtime whose JobSet is refused must not be frozen, or mending it would not help the job.
    if not _try_out(writer, rendering.job_set):
        raise OutdatedError("its JobSet exists")
    _prepare(writer, step, rendering)
    return writer.create(rendering.job_set)


def _try_out(writer: Writer, job_set: Json) -> bool:
    """Raises if it would be refused. False if it is sound, but its name is in use."""
    return _created(writer, job_set, dry_run=True)


def _prepare(writer: Writer, step: Step, rendering: Rendering) -> None:
    job = step.job
    if step.to_freeze and not _created(writer, freeze(job, step.to_freeze)):
        copy = writer.read(ConfigMap, copy_ref(job))
        if copy and not belongs_to(copy, job):
            raise ClusterError(name_taken("ConfigMap", copy.ref))
        raise OutdatedError("its runtime was frozen already")
    if rendering.secret:
        # One that exists is kept as it is. To see whose it is would take the right to read every Secret.
        head = owned(job, "v1", "Secret", rendering.secret.name)
        _created(writer, head | rendering.secret.make())
    for obj in rendering.companions:
        if not _created(writer, obj):
            _refresh(writer, job, obj)


def _refresh(writer: Writer, job: TrainJob, obj: Json) -> None:
    address = Address(obj["apiVersion"], obj["kind"], Ref(job.metadata.namespace, obj["metadata"]["name"]))
    if (reply := writer.get(address)) is None:
        raise OutdatedError(f"its {address.kind} has just gone")
    metadata, key = reply.data()["metadata"], "data" if "data" in obj else "spec"
    if job.metadata.uid not in [owner["uid"] for owner in metadata.get("ownerReferences", [])]:
        raise ClusterError(name_taken(address.kind, address.ref))
    is_ours = {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]}
    writer.patch(address, [is_ours, {"op": "add", "path": f"/{key}", "value": obj[key]}], patch_type=JSON_PATCH)


def _created(writer: Writer, obj: Json, *, dry_run: bool = False) -> bool:
    try:
        writer.create(obj, dry_run=dry_run)
    except StatusError as error:
        if error.status != CONFLICT:
            raise
        return False
    return True
