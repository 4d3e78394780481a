"""Volcano's Jobs. Their pods name a PodGroup, which is what makes them a gang."""

from msgspec.structs import replace

from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.volcano import QUEUE_ANNOTATIONS, VolcanoJob
from gpuledger.errors import InputError
from gpuledger.workloads.kinds.base import Role, WorkloadKind, role


class VolcanoJobs(WorkloadKind):
    types = (VolcanoJob,)
    varying_labels = ("task-index", "partition-id")

    def roles(self, obj: VolcanoJob, snapshot: Snapshot) -> tuple[int, list[Role]]:
        job, roles = obj.spec, []
        if not job.tasks:
            raise InputError(f"Job {obj.ref} has no tasks")
        for at, task in enumerate(job.tasks):
            name = task.name or f"default{at}"
            labels = {"volcano.sh/job-name": obj.metadata.name, "volcano.sh/task-spec": name}
            pod = role(obj, name, task.template, task.replicas, labels).pod
            spec = replace(
                pod.spec,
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
