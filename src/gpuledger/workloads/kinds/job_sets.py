"""JobSets. The jobs that start at once are one gang, and `dependsOn` or `InOrder` makes a gang of each stage."""

from gpuledger.cluster.controllers import JobSet, ReplicatedJob
from gpuledger.cluster.meta import Ref, holds
from gpuledger.cluster.owners import JOBSET_LABEL
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.workloads.gang import Gang, GangKey, Subgroup, sorted_by, stated_topology
from gpuledger.workloads.kinds.base import Role, WorkloadKind, as_one, role
from gpuledger.workloads.kinds.jobs import at_once, stated_minimum

_REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
_JOB_INDEX = "jobset.sigs.k8s.io/job-index"


class JobSets(WorkloadKind):
    types = (JobSet,)
    varying_labels = ("job-completion-index", "job-name", "controller-uid", "job-index", "job-global-index", "job-key")

    def roles(self, obj: JobSet, snapshot: Snapshot) -> tuple[int, list[Role]]:
        def of_job(job: ReplicatedJob) -> Role:
            spec, labels = job.template.spec, {JOBSET_LABEL: obj.metadata.name, _REPLICATED_JOB: job.name}
            return role(obj, job.name, spec.template, at_once(spec), labels)

        return as_one([(job.replicas, [of_job(job)]) for job in obj.spec.replicated_jobs])

    def is_suspended(self, obj: JobSet) -> bool:
        return obj.spec.suspend

    def is_finished(self, obj: JobSet) -> bool:
        return holds(obj.status.conditions, "Completed", "Failed")

    def gang_key(self, snapshot: Snapshot, pod: Pod) -> GangKey | None:
        name = pod.metadata.labels.get(JOBSET_LABEL)
        return GangKey("JobSet", Ref(pod.metadata.namespace, name), stage=stage_of(snapshot, pod)) if name else None

    def read_gang(self, snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:
        job_set = snapshot.table(JobSet).get(gang.key.ref)
        if job_set is None:
            gang.note_absent(snapshot)
            return
        pods, done = (sorted_by(each, _REPLICATED_JOB) for each in (gang.pods, succeeded))
        finished = {each.name: each.succeeded for each in job_set.status.replicated_jobs_status}
        gang.root, gang.succeeded = Subgroup(), 0
        for job in _jobs_in(job_set, gang.key.stage):
            size = at_once(job.template.spec)
            gone = max(len(done[job.name]), finished.get(job.name, 0) * size)
            gang.succeeded += gone
            gang.root.children.append(_subgroup(gang, job, pods.pop(job.name, []), gone))
        jobs = len(gang.root.children)
        gang.root.min_children = min(jobs, stated_minimum(gang, job_set.metadata) or jobs)
        gang.root.pods = [pod for others in pods.values() for pod in others]


def _subgroup(gang: Gang, job: ReplicatedJob, pods: list[Pod], gone: int) -> Subgroup:
    """The annotations of its template give each of its Jobs a minimum and a topology."""
    metadata, size = job.template.metadata, at_once(job.template.spec)
    least, topology = min(size, stated_minimum(gang, metadata) or size), stated_topology(metadata.annotations)
    in_all = max(0, job.replicas * least - gone)
    if least == size and not (topology.required_topology_level or topology.preferred_topology_level):
        return Subgroup(in_all, pods=pods)
    jobs = [Subgroup(0 if gone else least, 0, each, [], topology) for each in sorted_by(pods, _JOB_INDEX).values()]
    return Subgroup(in_all, 0 if gone else job.replicas, [], jobs)


def stage_of(snapshot: Snapshot, pod: Pod) -> str:
    job_set = _job_set_of(snapshot, pod)
    return _stage(job_set, pod.metadata.labels.get(_REPLICATED_JOB, "")) if job_set else ""


def pods_in_stage(snapshot: Snapshot, pod: Pod) -> int | None:
    """None unless the pod is of a JobSet that has several stages."""
    job_set = _job_set_of(snapshot, pod)
    if job_set and len(jobs := _jobs_in(job_set, stage_of(snapshot, pod))) < len(job_set.spec.replicated_jobs):
        return sum(job.replicas * at_once(job.template.spec) for job in jobs)
    return None


def _job_set_of(snapshot: Snapshot, pod: Pod) -> JobSet | None:
    return snapshot.table(JobSet).get(Ref(pod.metadata.namespace, pod.metadata.labels.get(JOBSET_LABEL, "")))


def _stage(job_set: JobSet, name: str) -> str:
    if job_set.spec.startup_policy.startup_policy_order == "InOrder":
        return name
    job = next((each for each in job_set.spec.replicated_jobs if each.name == name), ReplicatedJob())
    return ",".join(sorted(f"{each.name}={each.status}" for each in job.depends_on))


def _jobs_in(job_set: JobSet, stage: str) -> list[ReplicatedJob]:
    return [job for job in job_set.spec.replicated_jobs if _stage(job_set, job.name) == stage]
