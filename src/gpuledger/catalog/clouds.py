"""What Karpenter, EKS and AKS write on a node about its accelerators and place, and what EC2 calls them."""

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
AWS_GPU_LABEL = "k8s.amazonaws.com/accelerator"
ZONE_LABEL = "topology.kubernetes.io/zone"
AWS_DISK_ZONE_LABEL = "topology.ebs.csi.aws.com/zone"
ZONE_LABELS = (ZONE_LABEL, AWS_DISK_ZONE_LABEL, "failure-domain.beta.kubernetes.io/zone")
# How the labels begin that differ between groups, or nodes, of the same hardware and purpose.
INCIDENTAL_LABELS = (
    *("kubernetes.io/hostname", "topology.", "failure-domain.", "kops.k8s.io/instancegroup", "lifecycle"),
    *("alpha.eksctl.io/", "eks.amazonaws.com/nodegroup", "eks.amazonaws.com/sourceLaunchTemplate", "nodegroup-name"),
    *("k8s.amazonaws.com/eniConfig", "k8s.io/cloud-provider-aws", "nvidia.com/gfd.timestamp", "nvidia.com/gpu.clique"),
)
# By manufacturer, as instance types and as instance requirements spell it: the resource of its device plugin.
_EC2_RESOURCES = {
    "nvidia": "nvidia.com/gpu",
    "amd": "amd.com/gpu",
    "habana": "habana.ai/gaudi",
    **dict.fromkeys(("aws", "amazon-web-services"), "aws.amazon.com/neuron"),
}
NEURON_CORE = "aws.amazon.com/neuroncore"


def ec2_resource(manufacturer: str) -> str:
    """Empty for one whose cards no plugin that we know would offer."""
    return _EC2_RESOURCES.get(manufacturer.lower(), "")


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
