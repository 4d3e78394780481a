"""A workload as a number of replicas, each made of some pods."""

from typing import NamedTuple

from gpuledger.cluster.controllers import CronJob, Job, JobSet, JobSpec, LeaderWorkerSet, Replicated
from gpuledger.cluster.meta import Metadata, Object, Ref
from gpuledger.cluster.pods import Pod, PodTemplate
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
    return Shape(obj.kind, obj.ref, replicas, tuple(role for role in roles if role.pods))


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
        labels=template.metadata.labels,
        annotations=template.metadata.annotations,
    )
    return Role(name, Pod(api_version="v1", metadata=metadata, spec=template.spec), pods)
