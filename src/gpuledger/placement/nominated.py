"""Room that a scheduler has promised to waiting pods."""

from gpuledger.cluster.pods import Pod
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.verdicts import Placement, Refusal


def keep_room_for_nominated(cluster: ClusterState, beside: Pod) -> None:
    """Put on their nodes the nominated pods that this one may not pass: those of its priority or a higher one."""
    snapshot = cluster.snapshot
    nominated = [pod for node in snapshot.pods_by_nominated_node for pod in snapshot.pods_by_nominated_node[node]]
    for pod in sorted(nominated, key=lambda pod: pod.ref):
        node = snapshot.nodes.get(pod.status.nominated_node_name)
        if node and pod.ref != beside.ref and (pod.spec.priority or 0) >= (beside.spec.priority or 0):
            pod_request = PodRequest(cluster, pod)
            verdict = pod_request.refusal or pod_request.try_node(node)
            # One that still waits for its victims to go takes its resources all the same.
            cluster.place(pod, Placement(node.metadata.name) if isinstance(verdict, Refusal) else verdict)
