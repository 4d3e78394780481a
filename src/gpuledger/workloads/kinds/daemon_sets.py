"""DaemonSets: a pod on each node that the template selects and tolerates."""

from msgspec.structs import replace

from gpuledger.cluster.controllers import DaemonSet
from gpuledger.cluster.pods import PodSpec
from gpuledger.cluster.selectors import LabelSelector
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.taints import Toleration, first_untolerated
from gpuledger.workloads.kinds.base import Role, UnknownPodsError, WorkloadKind, role

_ADDED_BY_CONTROLLER = {
    "NoExecute": ("not-ready", "unreachable"),
    "NoSchedule": ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"),
}


class DaemonSets(WorkloadKind):
    types = (DaemonSet,)
    gang_covers = "pod"

    def roles(self, obj: DaemonSet, snapshot: Snapshot) -> tuple[int, list[Role]]:
        pod = role(obj, "", obj.spec.template, 1).pod
        if not snapshot.nodes or snapshot.lacks("Node"):
            raise UnknownPodsError("it has a pod for each node, and the nodes were not read")
        added = tuple(
            Toleration(f"node.kubernetes.io/{key}", "Exists", effect=effect)
            for effect, keys in _ADDED_BY_CONTROLLER.items()
            for key in keys
        )
        spec = replace(pod.spec, tolerations=pod.spec.tolerations + added)
        return len(nodes_for(snapshot, spec)), [Role("", replace(pod, spec=spec), 1)]


def nodes_for(snapshot: Snapshot, spec: PodSpec) -> list[str]:
    """A node that is not Ready is taken to have its taint already."""
    selector = LabelSelector(spec.node_selector)
    return sorted(
        node.metadata.name
        for node in snapshot.nodes_selected_by(spec.affinity.node_affinity.required)
        if node.ready
        and spec.node_name in ("", node.metadata.name)
        and selector.matches(node.metadata.labels)
        and first_untolerated(node.spec.taints, spec.tolerations) is None
    )
