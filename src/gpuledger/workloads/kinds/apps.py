"""Deployments, ReplicaSets, StatefulSets and bare pods, whose pods all start one by one."""

from msgspec.structs import replace

from gpuledger.cluster.controllers import Deployment, ReplicaSet, Replicated, StatefulSet
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import Ephemeral, Volume
from gpuledger.workloads.kinds.base import Role, Rollout, WorkloadKind, role, rolling

_HASH_LABELS = {"Deployment": "pod-template-hash", "StatefulSet": "controller-revision-hash"}


class BarePods(WorkloadKind):
    types = (Pod,)

    def roles(self, obj: Pod, snapshot: Snapshot) -> tuple[int, list[Role]]:
        return 1, [Role("", obj, 1)]


class Apps(WorkloadKind):
    types = (Deployment, ReplicaSet, StatefulSet)
    gang_covers = "pod"
    varying_labels = ("pod-name", "pod-index")

    def roles(self, obj: Replicated, snapshot: Snapshot) -> tuple[int, list[Role]]:
        labels = {_HASH_LABELS[obj.kind]: f"{obj.metadata.name} (new)"} if obj.kind in _HASH_LABELS else {}
        pod = role(obj, "", obj.spec.template, 1, labels).pod
        # Each pod of a StatefulSet gets claims of its own, as if it had ephemeral volumes.
        own = tuple(Volume(each.metadata.name, ephemeral=Ephemeral(each)) for each in obj.spec.volume_claim_templates)
        return obj.spec.replicas, [Role("", replace(pod, spec=replace(pod.spec, volumes=pod.spec.volumes + own)), 1)]

    def keeps_pods(self, obj: Replicated) -> bool:
        return not (isinstance(obj, ReplicaSet) and obj.metadata.owner)

    def rollout(self, obj: Replicated, replicas: int) -> Rollout | None:
        is_rolling = isinstance(obj, Deployment) and obj.spec.strategy.type != "Recreate"
        return rolling(obj.spec.strategy.rolling_update, replicas, "25%", "25%") if is_rolling else None
