"""A workload as a number of replicas, each made of some pods."""

from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.controllers import CronJob, Deployment, Job, JobSet, JobSpec, LeaderWorkerSet, Replicated
from gpuledger.cluster.meta import Metadata, Object, Ref
from gpuledger.cluster.owners import JOBSET_LABEL, LWS_LABEL
from gpuledger.cluster.pods import Pod, PodTemplate
from gpuledger.cluster.storage import Ephemeral, Volume
from gpuledger.errors import InputError

KINDS = ("Pod", "Deployment", "ReplicaSet", "StatefulSet", "Job", "CronJob", "JobSet", "LeaderWorkerSet")


class Role(NamedTuple):
    """Equal pods of one replica."""

    name: str
    pod: Pod
    pods: int


class Shape(NamedTuple):
    kind: str
    ref: Ref
    replicas: int
    roles: tuple[Role, ...]
    # An annotation by which a webhook will add constraints to the pods, which we do not work out.
    hidden_constraint: str = ""

    @property
    def pods_per_replica(self) -> int:
        return sum(role.pods for role in self.roles)


def shape_of(obj: Object) -> Shape | None:
    """None for an object that makes no pods."""
    replicas = 1
    match obj:
        case Pod():
            roles = [Role("", obj, 1)]
        case Replicated(spec=spec):
            replicas, roles = spec.replicas, [_role(obj, "", spec.template, 1)]
        case Job():
            roles = [_job(obj, "", obj.spec)]
        case CronJob():
            roles = [_job(obj, "", obj.spec.job_template.spec)]
        case JobSet(spec=spec) if len(spec.replicated_jobs) == 1:
            (job,) = spec.replicated_jobs
            replicas, roles = job.replicas, [_job(obj, job.name, job.template.spec)]
        case JobSet(spec=spec):
            # Jobs of different shapes have no replica in common, so the whole set is one.
            roles = [_job(obj, job.name, job.template.spec, job.replicas) for job in spec.replicated_jobs]
        case LeaderWorkerSet(spec=spec):
            group = spec.leader_worker_template
            leader = _role(obj, "leader", group.leader_template or group.worker_template, 1)
            replicas, roles = spec.replicas, [leader, _role(obj, "worker", group.worker_template, group.size - 1)]
        case _:
            return None
    hidden = next((key for key in obj.metadata.annotations if key.endswith("exclusive-topology")), "")
    return Shape(obj.kind, obj.ref, replicas, tuple(role for role in roles if role.pods), hidden)


def _job(obj: Object, name: str, spec: JobSpec, jobs: int = 1) -> Role:
    return _role(obj, name, spec.template, jobs * spec.parallelism)


def _role(obj: Object, name: str, template: PodTemplate | None, pods: int) -> Role:
    if template is None:
        raise InputError(f"{obj.kind} {obj.ref} has no pod template")
    metadata = Metadata(
        name=f"{obj.metadata.name}-{name}" if name else obj.metadata.name,
        namespace=obj.metadata.namespace,
        # Keeps the claims of an existing pod of the same name from being taken for this one's.
        uid="(not created)",
        labels={**template.metadata.labels, **_controller_labels(obj, name)},
        annotations=template.metadata.annotations,
    )
    # Each pod of a StatefulSet gets claims of its own, as if it had ephemeral volumes.
    templates = obj.spec.volume_claim_templates if isinstance(obj, Replicated) else ()
    volumes = template.spec.volumes + tuple(Volume(each.metadata.name, ephemeral=Ephemeral(each)) for each in templates)
    return Role(name, Pod(api_version="v1", metadata=metadata, spec=replace(template.spec, volumes=volumes)), pods)


def _controller_labels(obj: Object, role: str) -> dict[str, str]:
    """The labels that a controller adds to all its pods, and that their affinity terms may select."""
    name = obj.metadata.name
    match obj:
        case Deployment():
            return {"pod-template-hash": "(new)"}
        case Job():
            return {"job-name": name, "batch.kubernetes.io/job-name": name}
        case JobSet():
            return {JOBSET_LABEL: name, "jobset.sigs.k8s.io/replicatedjob-name": role}
        case LeaderWorkerSet():
            return {LWS_LABEL: name} | ({"leaderworkerset.sigs.k8s.io/worker-index": "0"} if role == "leader" else {})
    return {}
