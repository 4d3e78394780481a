"""Which pods keep their node. The tests are Cluster Autoscaler's, in its order, and two of ours for lost work."""

from collections.abc import Collection

from gpuledger.cluster.controllers import Job, ReplicaSet, StatefulSet
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.times import moment_of
from gpuledger.nodes.situation import Situation
from gpuledger.nodes.waiting import age_of
from gpuledger.policy.budgets import Budgets
from gpuledger.policy.moving import SAFE_TO_EVICT
from gpuledger.policy.node_templates import belongs_to_node
from gpuledger.workloads.gangs import gangs_by_pod, key_of

_CONTROLLERS: dict[str, type[Object]] = {"ReplicaSet": ReplicaSet, "StatefulSet": StatefulSet, "Job": Job}
_OVERDUE_SECONDS = 30


def occupants(pods: Collection[Pod], now: float) -> list[Pod]:
    """The pods that must be gone before their node goes. One that is long past its grace period never will be."""

    def is_overdue(pod: Pod) -> bool:
        deleted_at = moment_of(pod.metadata.deletion_timestamp) if pod.metadata.deletion_timestamp else None
        return (
            deleted_at is not None and now > deleted_at + pod.spec.termination_grace_period_seconds + _OVERDUE_SECONDS
        )

    return [pod for pod in pods if not (pod.finished or belongs_to_node(pod) or is_overdue(pod))]


def _is_among(pod: Pod, nodes: Collection[str], refs: Collection[Ref]) -> bool:
    """A member that has succeeded counts towards its gang's size."""
    return pod.spec.node_name in nodes and (pod.finished or pod.ref in refs)


class Blockers:
    def __init__(self, situation: Situation, budgets: Budgets, nodes: Collection[str]) -> None:
        """For the pods on `nodes`."""
        self._situation = situation
        self._budgets = budgets
        snapshot = situation.snapshot
        pods = (pod for node in nodes for pod in snapshot.pods_by_node[node])
        in_groups = {pod.ref for pod in pods if key_of(snapshot, pod).kind != "Pod"}
        self._gangs = gangs_by_pod(snapshot, lambda pod: _is_among(pod, nodes, in_groups)) if in_groups else {}

    def why(self, pod: Pod) -> str:
        """The end of a sentence that starts with the pod's name, or ""."""
        situation, settings = self._situation, self._situation.settings
        metadata, safe = pod.metadata, pod.metadata.annotations.get(SAFE_TO_EVICT)
        owner = next((each for each in metadata.owner_references if each.controller), None)
        is_built_in = owner is not None and "." not in owner.api_version.partition("/")[0]
        kind = _CONTROLLERS.get(owner.kind) if owner and is_built_in else None
        if owner and kind:
            found = situation.snapshot.table(kind).get(Ref(metadata.namespace, owner.name))
            if not (found and found.is_named_by(owner)):
                return f"would not come back: its {owner.kind} {owner.name} was not found"
        if safe == "true":
            return ""
        if safe in ("false", "on-completion"):
            return f"has safe-to-evict: {safe}"
        if owner is None:
            return "has no controller"
        if not (kind or owner.kind == "ReplicationController") and settings.skip_nodes_with_custom_controller_pods:
            return f"belongs to a {owner.kind}, which may not bring it back"
        if gang := self._gangs.get(pod.ref):
            return f"is a member of the gang {gang.key}"
        if kind is Job and self._has_gpus(pod):
            return f"is a GPU pod of the Job {owner.name}, whose work would be lost"
        is_system = metadata.namespace == "kube-system" and settings.skip_nodes_with_system_pods
        if is_system and not self._budgets.covering(pod):
            is_new = age_of(pod, situation.now) < settings.blocking_system_pod_distruption_timeout
            return "is a new system pod with no disruption budget" if is_new else ""
        return self._local_storage(pod) if settings.skip_nodes_with_local_storage else ""

    def _has_gpus(self, pod: Pod) -> bool:
        """Where the ledger knows of no card on the node, any device counts."""
        account = self._situation.accounts[pod.spec.node_name]
        return pod.may_use_devices() and (
            not account.lines or any(each.holder.ref == pod.ref for each in account.holdings)
        )

    def _local_storage(self, pod: Pod) -> str:
        expendable = {
            name.strip() for name in pod.metadata.annotations.get(f"{SAFE_TO_EVICT}-local-volumes", "").split(",")
        }
        for volume in pod.spec.volumes:
            is_local = volume.host_path is not None or (volume.empty_dir and volume.empty_dir.medium != "Memory")
            if is_local and volume.name not in expendable:
                return f"has the local volume {volume.name}"
        return ""
