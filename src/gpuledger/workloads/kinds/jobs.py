"""Jobs and CronJobs. A Job's pods start one by one unless an annotation gives it a minimum."""

from gpuledger.cluster.controllers import CronJob, Job, JobSpec
from gpuledger.cluster.meta import Metadata, Ref, holds
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.workloads.gang import Gang, GangKey, count_in
from gpuledger.workloads.kinds.base import Role, WorkloadKind, role

_MIN_MEMBER = "kai.scheduler/batch-min-member"


class Jobs(WorkloadKind):
    types = (Job, CronJob)
    varying_labels = ("job-completion-index",)

    def roles(self, obj: Job | CronJob, snapshot: Snapshot) -> tuple[int, list[Role]]:
        name, spec = obj.metadata.name, obj.spec if isinstance(obj, Job) else obj.spec.job_template.spec
        labels = {"job-name": name if isinstance(obj, Job) else f"{name} (new)", "controller-uid": f"{name} (new)"}
        labels |= {f"batch.kubernetes.io/{key}": value for key, value in labels.items()}
        left = spec.parallelism
        if spec.completions is not None:
            left = max(0, spec.completions - (obj.status.succeeded if isinstance(obj, Job) else 0))
        return 1, [role(obj, "", spec.template, min(spec.parallelism, left), labels)]

    def is_suspended(self, obj: Job | CronJob) -> bool:
        # A suspended CronJob asks for nothing.
        return isinstance(obj, Job) and obj.spec.suspend

    def is_finished(self, obj: Job | CronJob) -> bool:
        ends = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")
        return isinstance(obj, Job) and holds(obj.status.conditions, *ends)

    def keeps_pods(self, obj: Job | CronJob) -> bool:
        # With no `completions`, the first success ends the making of pods.
        return isinstance(obj, Job) and not (obj.spec.completions is None and obj.status.succeeded)

    def gang_key(self, snapshot: Snapshot, pod: Pod) -> GangKey | None:
        owner = pod.metadata.owner
        if owner and owner.kind == "Job" and owner.api_version in ("", "batch/v1"):
            return GangKey("Job", Ref(pod.metadata.namespace, owner.name))
        return None

    def read_gang(self, snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:
        job = snapshot.table(Job).get(gang.key.ref)
        if job is None and snapshot.lacks("Job", namespace=gang.key.ref.namespace):
            gang.note_absent(snapshot)
        elif job and (stated := stated_minimum(gang, job.metadata)):
            gang.succeeded = max(gang.succeeded, job.status.succeeded)
            gang.root.min_pods = min(stated, at_once(job.spec)) - gang.succeeded
        else:
            gang.succeeded = 0


def at_once(job: JobSpec) -> int:
    return job.parallelism if job.completions is None else min(job.parallelism, job.completions)


def stated_minimum(gang: Gang, metadata: Metadata) -> int:
    text = metadata.annotations.get(_MIN_MEMBER)
    if text is not None and not count_in(text):
        gang.problem = f"the annotation {_MIN_MEMBER} of its {gang.key} must be a whole number above 0"
    return count_in(text or "")
