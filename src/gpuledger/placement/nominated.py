"""Room that a scheduler has promised to waiting pods."""

from gpuledger.cluster.pods import Pod
from gpuledger.placement.applicant import Applicant
from gpuledger.placement.verdicts import Placement, Refusal
from gpuledger.placement.world import World


def keep_room_for_nominated(world: World, beside: Pod) -> None:
    """Put on their nodes the nominated pods that this one may not pass: those of its priority or a higher one."""
    snapshot = world.snapshot
    nominated = [pod for node in snapshot.pods_by_nominated_node for pod in snapshot.pods_by_nominated_node[node]]
    for pod in sorted(nominated, key=lambda pod: pod.ref):
        node = snapshot.nodes.get(pod.status.nominated_node_name)
        if node and pod.ref != beside.ref and (pod.spec.priority or 0) >= (beside.spec.priority or 0):
            applicant = Applicant(world, pod)
            verdict = applicant.refusal or applicant.try_node(node)
            # One that still waits for its victims to go takes its resources all the same.
            world.place(pod, Placement(node.metadata.name) if isinstance(verdict, Refusal) else verdict)
