"""GKE's time-sharing and MPS, whose plugin fails a container that was scheduled with more than one unit."""

from gpuledger.cluster.nodes import Node

STRATEGY_LABEL = "cloud.google.com/gke-gpu-sharing-strategy"
CLIENTS_LABEL = "cloud.google.com/gke-max-shared-clients-per-gpu"


def gives_one_unit(node: Node, cards: int) -> bool:
    """Under MPS a container may have several units if the node has only one card for them to be on."""
    strategy = node.metadata.labels.get(STRATEGY_LABEL, "").lower()
    return strategy == "time-sharing" or (strategy == "mps" and cards > 1)
