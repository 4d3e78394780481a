"""What a pod would rather have, and may go without."""

from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import PodSpec


def dislike(spec: PodSpec, node: Node) -> tuple[int, int]:
    """How many of its soft taints the pod does not tolerate, then minus the weights of the affinities that it meets."""
    unwelcome = sum(
        taint.effect == "PreferNoSchedule" and not any(each.tolerates(taint) for each in spec.tolerations)
        for taint in node.spec.taints
    )
    name, labels, preferences = node.metadata.name, node.metadata.labels, spec.affinity.node_affinity.preferred
    return unwelcome, -sum(each.weight for each in preferences if each.preference.matches(name, labels))
