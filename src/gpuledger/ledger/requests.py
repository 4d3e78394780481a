"""Which of a pod's extended resources a device plugin serves, as opposed to DRA."""

from gpuledger.cluster.links import Link
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot


def unclaimed_requests(snapshot: Snapshot, pod: Pod, links: list[Link]) -> dict[str, Exact]:
    """The pod's extended resources, without those that its generated claim already stands for."""
    if not pod.spec.names_extended_resource():
        return {}
    requests = {name: amount for name, amount in pod.spec.effective_requests().items() if "/" in name and amount}
    if not (links and links[-1].extended):
        return requests
    if mappings := pod.status.extended_resource_claim_status.request_mappings:
        served = {mapping.resource_name for mapping in mappings}
    else:
        # The choice is made per node: the plugin serves what the node has any of.
        node = snapshot.nodes.get(pod.spec.node_name)
        served = {name for name in requests if not (node and node.units(name).healthy)}
        claim = links[-1].claim
        classes = {ask.device_class_name for ask in claim.spec.asks()} if claim else set()
        served |= {name for name in requests if (by := snapshot.class_serving(name)) and by.metadata.name in classes}
    return {name: amount for name, amount in requests.items() if name not in served}
