"""Volcano's Jobs. Their pods name a PodGroup, which is what makes them a gang."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import ClaimSource, Volume
from gpuledger.cluster.volcano import QUEUE_ANNOTATIONS, SCHEDULER, VolcanoJob, VolcanoQueue
from gpuledger.errors import InputError
from gpuledger.workloads.kinds.base import Role, WorkloadKind, role


class VolcanoJobs(WorkloadKind):
    types = (VolcanoJob,)
    varying_labels = ("task-index", "partition-id")

    def roles(self, obj: VolcanoJob, snapshot: Snapshot) -> tuple[int, list[Role]]:
        job, roles = obj.spec, []
        if not job.tasks:
            raise InputError(f"Job {obj.ref} has no tasks")
        claims = dict.fromkeys(each.volume_claim_name for each in job.volumes if each.volume_claim_name)
        volumes = tuple(Volume(name, ClaimSource(name)) for name in claims)
        for at, task in enumerate(job.tasks):
            name = task.name or f"default{at}"
            labels = {"volcano.sh/job-name": obj.metadata.name, "volcano.sh/task-spec": name}
            pod = role(obj, name, task.template, task.replicas, labels).pod
            spec = replace(
                pod.spec,
                volumes=pod.spec.volumes + volumes,
                scheduler_name=pod.spec.scheduler_name or job.scheduler_name,
                priority_class_name=pod.spec.priority_class_name or job.priority_class_name,
            )
            metadata = replace(pod.metadata, annotations={**pod.metadata.annotations, QUEUE_ANNOTATIONS[1]: job.queue})
            roles.append(Role(name, replace(pod, metadata=metadata, spec=spec), task.replicas))
        return 1, roles

    def hidden_constraint(self, obj: VolcanoJob, snapshot: Snapshot) -> str:
        topologies = (obj.spec.network_topology, *(each.partition_policy.network_topology for each in obj.spec.tasks))
        return "a networkTopology" if any(each and each.mode == "hard" for each in topologies) else ""

    def is_suspended(self, obj: VolcanoJob) -> bool:
        """It has no pods until its queue lets it in, nor after `vcctl job suspend`."""
        return obj.status.state.phase in ("Pending", "Aborted")

    def is_finished(self, obj: VolcanoJob) -> bool:
        return obj.status.state.phase in ("Completing", "Completed", "Terminating", "Terminated", "Failed")


def at_minimum(job: VolcanoJob, roles: Sequence[Role]) -> tuple[Role, ...]:
    """The pods that it needs in order to start: those of each task's minimum first, then any others."""
    tasks = [each for each in job.spec.tasks if each.replicas]
    own = [each.replicas if each.min_available is None else min(each.replicas, each.min_available) for each in tasks]
    left, counts = job.spec.min_available or sum(own) or 1, [0] * len(tasks)
    for bounds in (own, [each.replicas for each in tasks]):
        for at, most in enumerate(bounds):
            more = min(left, most - counts[at])
            counts[at], left = counts[at] + more, left - more
    return tuple(each._replace(pods=count) for each, count in zip(roles, counts, strict=True) if count)


def in_volcano_queue(roles: list[Role], queue: str, snapshot: Snapshot, *, is_sure: bool = False) -> list[Role]:
    """For another operator's pods. Where a flag of that operator decides, a queue that exists is taken to be used."""
    if not queue:
        return roles
    scheduler = SCHEDULER if is_sure or queue in snapshot.table(VolcanoQueue) else ""

    def queued(pod: Pod) -> Pod:
        metadata = replace(pod.metadata, annotations={**pod.metadata.annotations, QUEUE_ANNOTATIONS[0]: queue})
        return replace(
            pod, metadata=metadata, spec=replace(pod.spec, scheduler_name=pod.spec.scheduler_name or scheduler)
        )

    return [each._replace(pod=queued(each.pod)) for each in roles]
