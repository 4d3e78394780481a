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
_CONTAINER = "gpu-fraction-container-name"
RESERVATION_APP = RESERVATION_NAMESPACE = "kai-resource-reservation"
# On a reservation pod. Despite the name, it is the card's UUID.
CARD_ANNOTATION = "run.ai/reserve_for_gpu_index"
# On a sharer: how the names of its two ConfigMaps begin.
CONFIG_ANNOTATION = "runai/shared-gpu-configmap"
# What a sharer's container reads from the first of them: its cards, and twice its part of each.
VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "GPU_PORTION", "RUNAI_NUM_OF_GPUS")
# And the memory of that part, to which HAMi-core holds the container where it is installed. It may be absent.
MEMORY_LIMIT_VARIABLE = "CUDA_DEVICE_MEMORY_LIMIT"
# This has the container runtime mount NVML.
RESERVATION_VARIABLES = {"NVIDIA_DRIVER_CAPABILITIES": "utility"}
_CDI_PREFIX = "k8s.device-plugin.nvidia.com/gpu="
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


def fault(pod: Pod) -> str:
    """Why KAI's webhook would refuse the pod, or ""."""
    notes, asked = pod.metadata.annotations, request(pod)
    if asked is None:
        return f"{_DEVICES} needs {_FRACTION} or {_MEMORY}" if _DEVICES in notes else ""
    if _FRACTION in notes and _MEMORY in notes:
        return f"{_FRACTION} does not go with {_MEMORY}"
    if RESOURCE in pod.spec.effective_requests():
        return f"{_FRACTION if _FRACTION in notes else _MEMORY} does not go with a request for {RESOURCE}"
    if _FRACTION in notes and not 0 < asked.share.memory_part < 1:
        return f"{_FRACTION} must be a number between 0 and 1"
    for key in (_MEMORY, _DEVICES):
        if key in notes and not whole_number(notes[key]):
            return f"{key} must be a whole number above 0{', in MiB' if key == _MEMORY else ''}"
    return "" if container_of(pod) else f"{_CONTAINER} names no container of the pod"


def container_of(pod: Pod) -> tuple[str, int] | None:
    """The field of the spec that has the container which gets the fraction, and its position there."""
    if (name := pod.metadata.annotations.get(_CONTAINER)) is None:
        return "containers", 0
    lists = {"initContainers": pod.spec.init_containers, "containers": pod.spec.containers}
    return next(
        ((key, at) for key, of_key in lists.items() for at, each in enumerate(of_key) if each.name == name), None
    )


def config_maps(pod: Pod) -> tuple[str, str]:
    """For a pod that the webhook has seen."""
    field, at = container_of(pod) or ("containers", 0)
    name = f"{pod.metadata.annotations[CONFIG_ANNOTATION]}-{'' if field == 'containers' else 'i'}{at}"
    return name, f"{name}-evar"


def variables(cards: list[str], part: str, *, cdi: bool) -> dict[str, str]:
    devices = ",".join(_CDI_PREFIX + each if cdi else each for each in cards)
    return dict(zip(VARIABLES, (devices, part, part), strict=True))


def memory_limit(part: Exact, node: Node | None) -> dict[str, str]:
    mib = math.floor(part * _memory_mib(node))
    return {MEMORY_LIMIT_VARIABLE: f"{mib}m"} if mib else {}


def has_mig_units(node: Node) -> bool:
    """A reservation pod there would name the whole card that its slice is on."""
    return "-MIG-" in node.metadata.labels.get("nvidia.com/gpu.product", "")


def portion(share: Share, node: Node | None) -> Exact | None:
    """The part of one of the node's units that a share is, rounded as KAI does. None if no label gives their size."""
    if not share.memory:
        return share.memory_part
    mib = _memory_mib(node) // 100 * 100
    return ratio(math.ceil(ratio(100 * share.memory, mib)), 100) if mib else None


def _memory_mib(node: Node | None) -> int:
    text = node.metadata.labels.get(MEMORY_LABEL, "") if node else ""
    size = int(text) if text.isascii() and text.isdigit() and len(text) < 19 else 0
    # Some releases of NVIDIA's labeller wrote bytes.
    return size if size < 2**20 else size // 2**20


def groups(pod: Pod) -> list[str]:
    """A pod with several devices has a label for each."""
    labels = pod.metadata.labels
    return sorted({value for key, value in labels.items() if key.partition("/")[0] == GROUP_LABEL and value})


def group_labels(names: list[str]) -> dict[str, str]:
    if len(names) == 1:
        return {GROUP_LABEL: names[0]}
    return {f"{GROUP_LABEL}/{name}": name for name in names}


def is_reservation(pod: Pod) -> bool:
    return pod.metadata.labels.get("app") == RESERVATION_APP and GROUP_LABEL in pod.metadata.labels


def reservation(node: str, group: str, namespace: str = RESERVATION_NAMESPACE) -> Pod:
    """A pod like the one that KAI makes for a new group."""
    metadata = Metadata(f"gpu-reservation-{node[:180].rstrip('.')}-{group}", namespace, labels={GROUP_LABEL: group})
    container = Container(resources=Resources(limits={RESOURCE: Quantity("1")}))
    return Pod(metadata=metadata, spec=PodSpec(node_name=node, containers=(container,)))
