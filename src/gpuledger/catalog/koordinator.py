"""Koordinator, which counts a card as 100 and records a pod's shares in an annotation."""

from collections.abc import Callable, Mapping

import msgspec

from gpuledger.catalog.scheme import (
    MAX_CARDS,
    NVIDIA_GPU,
    Scheme,
    Share,
    SharedCard,
    SharedPool,
    ShareGrant,
    ShareRequest,
    unnamed_cards,
    whole_cards,
)
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact, Quantity, ratio

VENDOR_LABEL = "node.koordinator.sh/gpu-vendor"
_BOTH, _CARDS, _CORES, _MEMORY, _RATIO = _RESOURCES = tuple(
    f"koordinator.sh/gpu{suffix}" for suffix in ("", ".shared", "-core", "-memory", "-memory-ratio")
)
_AMD_GPU = "amd.com/gpu"
_GRANTS = "scheduling.koordinator.sh/device-allocated"


class _Device(msgspec.Struct):
    minor: int = 0
    resources: dict[str, str | int] = {}


class _Allocations(msgspec.Struct):
    gpu: list[_Device] = []


def _read(text: str) -> _Allocations:
    try:
        return msgspec.json.decode(text, type=_Allocations)
    except (msgspec.DecodeError, RecursionError):
        return _Allocations()


def _without_ids(text: str, _: Callable[[str], str]) -> str:
    return msgspec.json.encode(_read(text)).decode()


class Koordinator(Scheme):
    name = "Koordinator"
    resources = _RESOURCES
    grants_annotation = _GRANTS
    annotations = dict.fromkeys([_GRANTS], _without_ids)

    def pool(self, node: Node, labelled_cards: int) -> SharedPool | None:
        resource = next((name for name in (_RATIO, _CORES, _BOTH) if name in node.allocatable), "")
        count = node.units(resource).installed // 100
        if not 0 < count <= MAX_CARDS:
            return None
        card = SharedCard(memory=ratio(node.units(_MEMORY).installed, count))
        return SharedPool(self, unnamed_cards(node, resource, count, card), resource)

    def vendor(self, node: Node) -> str:
        return node.metadata.labels.get(VENDOR_LABEL, "amd" if node.units(_AMD_GPU).installed else "nvidia").lower()

    def requests(self, pod: Pod, resource: str) -> list[ShareRequest]:
        """The amounts are the whole pod's, over all its cards."""
        asked = pod.spec.effective_requests()
        if not any(map(asked.get, _RESOURCES)):
            return whole_cards(pod, NVIDIA_GPU, _AMD_GPU)
        hundredths = asked.get(_RATIO) or asked.get(_BOTH, 0)
        cards = int(asked.get(_CARDS, 0)) or max(1, -int(-hundredths // 100))
        return [ShareRequest(cards, _share({name: ratio(amount, cards) for name, amount in asked.items()}))]

    def grants(self, pod: Pod) -> list[ShareGrant]:
        try:
            return [
                ShareGrant(str(each.minor), _share({k: Quantity(str(v)).value for k, v in each.resources.items()}))
                for each in _read(pod.metadata.annotations.get(_GRANTS, "{}")).gpu
            ]
        except ValueError:
            return []


def _share(amounts: Mapping[str, Exact]) -> Share:
    both = amounts.get(_BOTH, 0)
    part = ratio(amounts.get(_RATIO, both), 100)
    return Share(0 if part else amounts.get(_MEMORY, 0), part, amounts.get(_CORES, both))
