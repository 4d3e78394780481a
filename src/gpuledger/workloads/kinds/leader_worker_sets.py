"""LeaderWorkerSets. Each group is a gang, whose leader goes first if the workers wait for it to be ready."""

from gpuledger.cluster.controllers import LeaderWorkerSet
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.owners import LWS_LABEL
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.workloads import segments
from gpuledger.workloads.gang import Gang, GangKey, count_in
from gpuledger.workloads.kinds.base import Role, Rollout, WorkloadKind, role, rolling

GROUP_INDEX, WORKER_INDEX, GROUP_KEY, _SIZE = (
    f"leaderworkerset.sigs.k8s.io/{name}" for name in ("group-index", "worker-index", "group-key", "size")
)


class LeaderWorkerSets(WorkloadKind):
    types = (LeaderWorkerSet,)
    gang_covers = "replica"
    varying_labels = (
        *("group-index", "group-key", "subgroup-index", "subgroup-key", "worker-index"),
        *("pod-name", "pod-index", "controller-revision-hash"),
    )

    def roles(self, obj: LeaderWorkerSet, snapshot: Snapshot) -> tuple[int, list[Role]]:
        group, labels = obj.spec.leader_worker_template, {LWS_LABEL: obj.metadata.name}
        leader = role(obj, "leader", group.leader_template or group.worker_template, 1, labels | {WORKER_INDEX: "0"})
        return obj.spec.replicas, [leader, role(obj, "worker", group.worker_template, group.size - 1, labels)]

    def rollout(self, obj: LeaderWorkerSet, replicas: int) -> Rollout | None:
        return rolling(obj.spec.rollout_strategy.rolling_update_configuration, replicas, "0", "1")

    def gang_key(self, snapshot: Snapshot, pod: Pod) -> GangKey | None:
        labels, stage = pod.metadata.labels, ""
        if not (LWS_LABEL in labels and (replica := labels.get(GROUP_INDEX))):
            return None
        found = snapshot.table(LeaderWorkerSet).get(ref := Ref(pod.metadata.namespace, labels[LWS_LABEL]))
        if found and found.spec.startup_policy == "LeaderReady":
            stage = "leader" if labels.get(WORKER_INDEX) == "0" else "workers"
        return GangKey("LeaderWorkerSet", ref, replica, stage)

    def read_gang(self, snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:
        found = snapshot.table(LeaderWorkerSet).get(gang.key.ref)
        # During a rolling update the pods know their own group's size.
        size = count_in(gang.pods[0].metadata.annotations.get(_SIZE, ""))
        if size := size or (found.spec.leader_worker_template.size if found else 0):
            gang.root.min_pods = {"leader": 1, "workers": size - 1}.get(gang.key.stage, size) - gang.succeeded
            if found:
                _read_segments(snapshot, gang, found, size)
        else:
            gang.note_absent(snapshot)


def _read_segments(snapshot: Snapshot, gang: Gang, found: LeaderWorkerSet, pods: int) -> None:
    """Where the workers alone fill whole segments, the leader is one more in the first, unless it is excluded."""
    group = found.spec.leader_worker_template
    template, policy = group.worker_template, group.sub_group_policy
    notes = {**found.metadata.annotations, **(template.metadata.annotations if template else {})}
    if not (size := segments.segment_size(gang, notes, policy.sub_group_size)):
        return
    is_excluded = policy.sub_group_policy_type == "LeaderExcluded"
    first = 1 if is_excluded or (pods - 1) % size == 0 else 0

    def segment_of(pod: Pod) -> int | None:
        index = count_in(pod.metadata.labels.get(WORKER_INDEX, ""))
        return None if is_excluded and not index else max(0, index - first) // size

    # A leader that went first is no member of this gang, but the first segment must join it.
    leader = snapshot.pods.get(Ref(found.metadata.namespace, f"{found.metadata.name}-{gang.key.replica}"))
    earlier = [leader] if leader and gang.key.stage == "workers" and not is_excluded else []
    segments.divide(gang, [*earlier, *gang.pods], notes, segment_of)
