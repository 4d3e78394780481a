"""Kubeflow's jobs. All replicas are one gang, unless the job states a smaller minimum."""

from gpuledger.cluster import kubeflow
from gpuledger.cluster.kubeflow import KubeflowJob
from gpuledger.cluster.meta import Ref, holds
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.workloads import segments
from gpuledger.workloads.gang import Gang, GangKey, count_in
from gpuledger.workloads.kinds.base import Role, WorkloadKind, role
from gpuledger.workloads.kinds.volcano import in_volcano_queue

_JOB, _TYPE, _INDEX, _ROLE, _OPERATOR = (
    f"training.kubeflow.org/{name}"
    for name in ("job-name", "replica-type", "replica-index", "job-role", "operator-name")
)
_BY_NAME = {each.__name__: each for each in kubeflow.KINDS}


class KubeflowJobs(WorkloadKind):
    types = kubeflow.KINDS
    varying_labels = ("replica-index",)

    def roles(self, obj: KubeflowJob, snapshot: Snapshot) -> tuple[int, list[Role]]:
        if not obj.spec.replica_specs:
            raise InputError(f"{obj.kind} {obj.ref} has no replica specs")
        job, labels = obj.spec, {_JOB: obj.metadata.name}
        roles = [
            role(obj, name.lower(), spec.template, job.replicas_of(name), labels | {_TYPE: name.lower()})
            for name, spec in job.replica_specs.items()
        ]
        return 1, in_volcano_queue(roles, job.run_policy.scheduling_policy.queue, snapshot)

    def is_suspended(self, obj: KubeflowJob) -> bool:
        return obj.spec.run_policy.suspend

    def is_finished(self, obj: KubeflowJob) -> bool:
        return holds(obj.status.conditions, "Succeeded", "Failed")

    def keeps_pods(self, obj: KubeflowJob) -> bool:
        return not any(each.succeeded for each in obj.status.replica_statuses.values())

    def gang_key(self, snapshot: Snapshot, pod: Pod) -> GangKey | None:
        labels, owner = pod.metadata.labels, pod.metadata.owner
        if labels.get(_OPERATOR) == "mpi-operator" and _JOB in labels:
            # That operator starts the launcher through a Job.
            key = GangKey("MPIJob", Ref(pod.metadata.namespace, labels[_JOB]))
        elif owner and owner.kind in _BY_NAME and owner.api_version.startswith("kubeflow.org/"):
            key = GangKey(owner.kind, Ref(pod.metadata.namespace, owner.name))
        else:
            return None
        job = _job(snapshot, key)
        if job and job.spec.launcher_creation_policy == "WaitForWorkersReady":
            return key._replace(stage="launcher" if labels.get(_ROLE) == "launcher" else "worker")
        return key

    def read_gang(self, snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:
        job = _job(snapshot, gang.key)
        if job is None or not job.spec.replica_specs:
            gang.note_absent(snapshot)
            return
        spec, statuses = job.spec, job.status.replica_statuses
        names = [name for name in spec.replica_specs if gang.key.stage in ("", name.lower())]
        size = sum(spec.replicas_of(name) for name in names)
        stated = spec.run_policy.scheduling_policy.min_available or spec.elastic_policy.min_replicas
        gang.succeeded = max(gang.succeeded, sum(statuses[name].succeeded for name in names if name in statuses))
        gang.root.min_pods = min(stated or size, size) - gang.succeeded
        if "Worker" in names:
            _read_segments(gang, job, size - spec.replicas_of("Worker"), size)


def _read_segments(gang: Gang, job: KubeflowJob, others: int, replicas: int) -> None:
    """Only workers are in segments, and an elastic job's minimum is rounded up to whole ones."""
    template = job.spec.replica_specs["Worker"].template
    notes = {**job.metadata.annotations, **(template.metadata.annotations if template else {})}
    if not (size := segments.segment_size(gang, notes)):
        return

    def segment_of(pod: Pod) -> int | None:
        labels = pod.metadata.labels
        return count_in(labels.get(_INDEX, "")) // size if labels.get(_TYPE) == "worker" else None

    segments.divide(gang, gang.pods, notes, segment_of)
    least = gang.root.min_pods + gang.succeeded
    gang.root.min_pods = min(replicas, least + -max(0, least - others) % size) - gang.succeeded


def _job(snapshot: Snapshot, key: GangKey) -> KubeflowJob | None:
    found = snapshot.table(_BY_NAME[key.kind]).get(key.ref)
    return found if isinstance(found, KubeflowJob) else None
