"""KAI Scheduler's fractions. A reservation pod takes one unit from the plugin, and the pods of its group share it."""

import math

from gpuledger.catalog.scheme import NVIDIA_GPU, Renamer, Share, ShareRequest, unchanged
from gpuledger.catalog.vendor import whole_number
from gpuledger.cluster.meta import Metadata
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import FRACTION_ANNOTATIONS, Container, Pod, PodSpec, Resources
from gpuledger.cluster.quantity import Exact, Quantity, parse_quantity, ratio

NAME = "KAI Scheduler"
RESOURCE = NVIDIA_GPU
GROUP_LABEL = "runai-gpu-group"
MEMORY_LABEL = "nvidia.com/gpu.memory"
_FRACTION, _MEMORY = FRACTION_ANNOTATIONS
_DEVICES = "gpu-fraction-num-devices"
ANNOTATIONS: dict[str, Renamer] = dict.fromkeys((_FRACTION, _MEMORY, _DEVICES), unchanged)


def request(pod: Pod) -> ShareRequest | None:
    """A value that KAI would refuse asks for the whole card, so that it is never taken for less than it holds."""
    if not pod.asks_for_fraction:
        return None
    notes = pod.metadata.annotations
    try:
        part = parse_quantity(notes.get(_FRACTION, "0"))
    except ValueError:
        part = 0
    memory = 0 if part else whole_number(notes.get(_MEMORY))
    share = Share(memory, 0 if memory else part if 0 < part < 1 else 1)
    return ShareRequest(whole_number(notes.get(_DEVICES)) or 1, share)


def portion(share: Share, node: Node | None) -> Exact | None:
    """The part of one of the node's units that a share is, rounded as KAI does. None if no label gives their size."""
    if not share.memory:
        return share.memory_part
    text = node.metadata.labels.get(MEMORY_LABEL, "") if node else ""
    mib = int(text) if text.isascii() and text.isdigit() and len(text) < 19 else 0
    # Some releases of NVIDIA's labeller wrote bytes.
    mib = (mib if mib < 2**20 else mib // 2**20) // 100 * 100
    return ratio(math.ceil(ratio(100 * share.memory, mib)), 100) if mib else None


def groups(pod: Pod) -> list[str]:
    """A pod with several devices has a label for each."""
    labels = pod.metadata.labels
    return sorted({value for key, value in labels.items() if key.partition("/")[0] == GROUP_LABEL and value})


def group_labels(names: list[str]) -> dict[str, str]:
    return {f"{GROUP_LABEL}/{at}": name for at, name in enumerate(names)}


def reservation(node: str, group: str) -> Pod:
    """A pod like the one that KAI makes for a new group."""
    metadata = Metadata(f"gpu-reservation-{node}-{group}", "kai-resource-reservation", labels={GROUP_LABEL: group})
    container = Container(resources=Resources(limits={RESOURCE: Quantity("1")}))
    return Pod(metadata=metadata, spec=PodSpec(node_name=node, containers=(container,)))
