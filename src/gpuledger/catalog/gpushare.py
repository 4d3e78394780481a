"""Aliyun's gpushare, whose nodes offer the number of their cards and the memory of them all."""

from gpuledger.catalog.scheme import (
    MAX_CARDS,
    NVIDIA_GPU,
    Scheme,
    Share,
    SharedCard,
    SharedPool,
    ShareGrant,
    ShareRequest,
    unchanged,
    unnamed_cards,
    whole_cards,
)
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import ratio

_COUNT, _MEMORY = "aliyun.com/gpu-count", "aliyun.com/gpu-mem"
_INDEX = "ALIYUN_COM_GPU_MEM_IDX"


class Gpushare(Scheme):
    name = "gpushare"
    resources = (_COUNT, _MEMORY)
    grants_annotation = _INDEX
    annotations = dict.fromkeys([_INDEX], unchanged)

    def pool(self, node: Node, labelled_cards: int) -> SharedPool | None:
        if not (memory := node.units(_MEMORY).installed):
            return None
        count = node.units(_COUNT).installed or labelled_cards
        if not 0 < count <= MAX_CARDS:
            return None
        return SharedPool(self, unnamed_cards(node, _MEMORY, count, SharedCard(memory=ratio(memory, count))), _MEMORY)

    def requests(self, pod: Pod, resource: str) -> list[ShareRequest]:
        """All containers of a pod are on one card."""
        memory = pod.spec.effective_requests().get(_MEMORY, 0)
        return [ShareRequest(1, Share(memory))] if memory else whole_cards(pod, NVIDIA_GPU, _COUNT)

    def names_a_card(self, pod: Pod) -> bool:
        return _INDEX in pod.metadata.annotations

    def grants(self, pod: Pod) -> list[ShareGrant]:
        index = pod.metadata.annotations.get(_INDEX, "")
        memory = pod.spec.effective_requests().get(_MEMORY, 0)
        return [ShareGrant(index, Share(memory))] if memory and index.isdigit() else []
