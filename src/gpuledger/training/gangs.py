"""The PodGroup of a runtime's gang policy. gpuledger's own scheduler needs none: it groups the JobSet itself."""

from collections import defaultdict

from gpuledger.cluster.controllers import JobSetSpec, ReplicatedJob
from gpuledger.cluster.quantity import Exact, to_milli
from gpuledger.workloads.json_types import Json
from gpuledger.workloads.train_patches import merge
from gpuledger.workloads.trainjob import Merged

_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def pod_group(merged: Merged) -> Json | None:
    """Without metadata. Its members' pods are marked in the template of `merged`."""
    policy, name = merged.runtime.pod_group_policy, merged.job.metadata.name
    if not (policy.coscheduling or policy.volcano):
        return None
    members = _members(merged.job_set().spec, [job["name"] for job in merged.nodes])
    pods = [(job.template.spec.template, job.replicas * job.template.spec.parallelism) for job in members]
    totals: dict[str, Exact] = defaultdict(int)
    for template, count in pods:
        for resource, amount in template.spec.effective_requests().items() if template else ():
            totals[resource] += amount * count
    spec: Json = {
        "minMember": sum(count for _, count in pods),
        "minResources": {resource: _as_quantity(amount) for resource, amount in totals.items()},
    }
    inside: Json
    outside: Json = {}
    if policy.coscheduling:
        api_version, inside = "scheduling.x-k8s.io/v1alpha1", {"labels": {"scheduling.x-k8s.io/pod-group": name}}
        spec["scheduleTimeoutSeconds"] = policy.coscheduling.schedule_timeout_seconds
    else:
        api_version, inside = "scheduling.volcano.sh/v1beta1", {"annotations": {"scheduling.k8s.io/group-name": name}}
        if queue := merged.template["metadata"].get("annotations", {}).get(_VOLCANO_QUEUE):
            spec["queue"], outside = queue, {"annotations": {_VOLCANO_QUEUE: queue}}
        if classes := [each.spec.priority_class_name for each, _ in pods if each and each.spec.priority_class_name]:
            spec["priorityClassName"] = classes[-1]
        if topology := policy.volcano and policy.volcano.network_topology:
            spec["networkTopology"] = {"mode": topology.mode, "highestTierAllowed": topology.highest_tier_allowed}
    for job in merged.jobs:
        marks = inside if any(each.name == job["name"] for each in members) else outside
        for key, entries in marks.items():
            merge(job["template"]["spec"]["template"], {"metadata": {key: dict(entries)}})
    return {"apiVersion": api_version, "kind": "PodGroup", "spec": spec}


def _as_quantity(amount: Exact) -> str:
    return str(amount) if amount == int(amount) else f"{to_milli(amount)}m"


def _members(spec: JobSetSpec, nodes: list[str]) -> list[ReplicatedJob]:
    """The jobs that start together with the nodes. A gang that counted pods which start later would never start."""
    candidates = [job for job in spec.replicated_jobs if job.name in nodes] or spec.replicated_jobs
    largest = max(candidates, key=lambda job: job.replicas * job.template.spec.parallelism)
    if spec.startup_policy.startup_policy_order == "InOrder":
        return [largest]
    return [job for job in spec.replicated_jobs if set(job.depends_on) == set(largest.depends_on)]
