"""What Karpenter, EKS and AKS write on a node about its accelerators."""

from typing import NamedTuple

from gpuledger.catalog.vendor import whole_number
from gpuledger.cluster.nodes import Node

GKE_COUNT_LABEL = "cloud.google.com/gke-accelerator-count"
_PREFIXES = (
    "karpenter.k8s.aws/instance-gpu-",
    "karpenter.k8s.aws/instance-accelerator-",
    "eks.amazonaws.com/instance-gpu-",
    "eks.amazonaws.com/instance-accelerator-",
    "karpenter.azure.com/sku-gpu-",
)
PUBLIC_LABELS = (
    *_PREFIXES,
    *("cloud.google.com/gke-accelerator", "cloud.google.com/gke-gpu-", "cloud.google.com/gke-max-shared-clients"),
    *("k8s.amazonaws.com/accelerator", "kubernetes.azure.com/accelerator", "accelerator"),
)


class CloudLabels(NamedTuple):
    name: str = ""
    cards: int = 0
    memory_mib: int = 0
    on_aws: bool = False


_NONE = CloudLabels()


def cloud_labels(node: Node, manufacturers: tuple[str, ...]) -> CloudLabels:
    """The labels about one manufacturer's cards. Put "" among them to accept labels that name none."""
    labels = node.metadata.labels
    for prefix in _PREFIXES:
        name, count = labels.get(prefix + "name", ""), labels.get(prefix + "count", "")
        if (name or count) and labels.get(prefix + "manufacturer", "" if "gpu" in prefix else "aws") in manufacturers:
            memory = whole_number(labels.get(prefix + "memory"))
            return CloudLabels(name, whole_number(count), memory, on_aws="aws" in prefix)
    return _NONE


def aks_vendor(node: Node) -> str:
    labels = node.metadata.labels
    return labels.get("kubernetes.azure.com/accelerator") or labels.get("accelerator", "")
