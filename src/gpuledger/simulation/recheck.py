"""Whether the nodes that a plan chose still take its pods, just before they are bound."""

from collections import Counter

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import to_milli
from gpuledger.ledger.books import Books
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.node_filters import check_taints
from gpuledger.simulation.requests import Binding


class Recheck:
    """The bindings that it is asked about add up."""

    def __init__(self, books: Books) -> None:
        self._cluster = ClusterState(books.snapshot, books.catalog)
        self._taken = Counter[tuple[str, str]]()

    def what_changed(self, pod: Pod, binding: Binding) -> str:
        """Words for why the binding no longer holds, or ""."""
        node = self._cluster.snapshot.nodes.get(binding.node)
        if node is None or check_taints(pod.spec, node):
            return f"{binding.node} takes it no longer"
        for name, amount in pod.spec.effective_requests().items():
            if "/" in name and amount and name not in binding.classes:
                self._taken[binding.node, name] += to_milli(amount)
                if self._taken[binding.node, name] > self._cluster.free_milli(node, name):
                    return f"someone else has taken {name} on {binding.node}"
        return ""
