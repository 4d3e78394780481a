"""The PodGroups of KAI, scheduler-plugins, Volcano and Kubernetes itself, and Kueue's groups of plain pods."""

from gpuledger.cluster.kueue import POD_GROUP_NAME, POD_GROUP_SIZE, PREFIX, KueueWorkload
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod, PodGroup
from gpuledger.cluster.scheduling import (
    CoschedulingPodGroup,
    KaiPodGroup,
    SubGroupSpec,
    TopologyConstraint,
    VolcanoPodGroup,
)
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.workloads.gang import Gang, GangKey, Subgroup, count_in, sorted_by
from gpuledger.workloads.kinds.job_sets import pods_in_stage, stage_of

GROUP_KINDS: dict[str, type[Object]] = {
    each.__name__: each for each in (KaiPodGroup, CoschedulingPodGroup, VolcanoPodGroup, PodGroup, KueueWorkload)
}
_MAX_DEPTH = 16
# Kueue puts these on the pods of a controller that may make them one at a time.
_KUEUE_ONE_BY_ONE = (f"{PREFIX}pod-group-fast-admission", f"{PREFIX}pod-group-serving")


def group_key(snapshot: Snapshot, pod: Pod) -> GangKey | None:
    """None for a pod that names no PodGroup."""
    namespace, labels, notes = pod.metadata.namespace, pod.metadata.labels, pod.metadata.annotations
    if name := notes.get("pod-group-name"):
        return GangKey("KaiPodGroup", Ref(namespace, name))
    if name := labels.get("scheduling.x-k8s.io/pod-group"):
        return GangKey("CoschedulingPodGroup", Ref(namespace, name), stage=stage_of(snapshot, pod))
    if name := notes.get("scheduling.k8s.io/group-name") or notes.get("scheduling.volcano.sh/group-name"):
        return GangKey("VolcanoPodGroup", Ref(namespace, name), stage=stage_of(snapshot, pod))
    if name := pod.spec.scheduling_group.pod_group_name:
        return GangKey("PodGroup", Ref(namespace, name))
    if POD_GROUP_SIZE in notes and pod.names_another_scheduler and "true" not in map(notes.get, _KUEUE_ONE_BY_ONE):
        name = labels.get(POD_GROUP_NAME) or notes.get(POD_GROUP_NAME)
        return GangKey("KueueWorkload", Ref(namespace, name)) if name else None
    return None


def read_group(snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:
    if gang.key.kind == "KueueWorkload":
        gang.root.min_pods = count_in(gang.pods[0].metadata.annotations.get(POD_GROUP_SIZE, "")) - gang.succeeded
        return
    gang.group = group = snapshot.table(GROUP_KINDS[gang.key.kind]).get(gang.key.ref)
    if isinstance(group, KaiPodGroup):
        label = "kai.scheduler/subgroup-name" if group.spec.sub_groups else ""
        pods, done = sorted_by(gang.pods, label), sorted_by(succeeded, label)

        def build(spec: SubGroupSpec, depth: int) -> Subgroup:
            below = [each for each in group.spec.sub_groups if each.parent == spec.name] if depth < _MAX_DEPTH else []
            if not below:
                least = (1 if spec.min_member is None else spec.min_member) - len(done[spec.name])
                return Subgroup(max(0, least), 0, pods.pop(spec.name, []), [], spec.topology_constraint)
            children = len(below) if spec.min_sub_group is None else spec.min_sub_group
            least = 0 if depth else (spec.min_member or 0) - gang.succeeded
            return Subgroup(least, children, [], [build(each, depth + 1) for each in below], spec.topology_constraint)

        names = [each.name for each in group.spec.sub_groups]
        if group.spec.subgroups:
            gang.problem = f"its {gang.key} has the field subgroups, which must be spelt subGroups"
        elif len({*names, group.spec.name}) <= len(names):
            gang.problem = f"the subgroups of its {gang.key} need names, and different ones"
        else:
            gang.root = build(group.spec, 0)
    elif isinstance(group, CoschedulingPodGroup | VolcanoPodGroup):
        least, tasks = group.spec.min_member, group.spec.min_task_member
        if (in_stage := pods_in_stage(snapshot, gang.pods[0])) is not None:
            least, tasks = min(least, in_stage), {}
        if group.spec.network_topology and group.spec.network_topology.mode == "hard":
            gang.doubt = f"its {gang.key} has a networkTopology, which gpuledger does not implement"
        pods, done = (sorted_by(each, "volcano.sh/task-spec") for each in (gang.pods, succeeded))
        children = [Subgroup(max(0, n - len(done[task])), pods=pods.pop(task, [])) for task, n in tasks.items()]
        others = [pod for each in pods.values() for pod in each]
        gang.root = Subgroup(least - gang.succeeded, len(children), others, children)
    elif isinstance(group, PodGroup):
        gang.root.min_pods = group.spec.scheduling_policy.gang.min_count - gang.succeeded
        for each in group.spec.scheduling_constraints.topology[:1]:
            gang.root.topology = TopologyConstraint(required_topology_level=each.key)
        gang.is_indivisible = group.spec.disruption_mode in ("PodGroup", {"all": {}})
        if group.spec.parent_composite_pod_group_name:
            gang.doubt = f"its {gang.key} is part of a CompositePodGroup, which gpuledger does not implement"
    else:
        gang.note_absent(snapshot)
