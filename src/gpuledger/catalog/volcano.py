"""Volcano's vGPU plugin, which lists a node's cards and a pod's shares of them in annotations."""

from gpuledger.catalog.scheme import (
    MAX_CARDS,
    NVIDIA_GPU,
    SharedCard,
    SharedPool,
    ShareRequest,
    unnamed_cards,
    whole_cards,
)
from gpuledger.catalog.vendor import model_name, whole_number
from gpuledger.catalog.vgpu import Names, VgpuScheme, rows
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import ratio

_CARDS = "volcano.sh/node-vgpu-register"
_SUFFIXES = ("number", "memory", "memory-percentage", "cores", "use-gpuuuid", "nouse-gpuuuid", "mode")
_NAMES = Names(*(f"volcano.sh/vgpu-{suffix}" for suffix in _SUFFIXES))


class Volcano(VgpuScheme):
    name = "Volcano vGPU"
    resources = _NAMES[:4]
    grants_annotation = "volcano.sh/vgpu-ids-new"

    def __init__(self) -> None:
        super().__init__(_NAMES, _CARDS)

    def pool(self, node: Node, labelled_cards: int) -> SharedPool | None:
        if not (slots := node.units(_NAMES.cards).installed):
            return None
        # `uuid,count,memory,type,health,mode`, of which older releases have no mode.
        listed = {row[0]: row for row in rows(node.metadata.annotations.get(_CARDS, "")) if len(row) >= 5 and row[0]}
        cards = tuple(
            SharedCard(
                row[0],
                model_name("NVIDIA", row[3]),
                memory=whole_number(row[2]),
                tasks=whole_number(row[1]),
                healthy=row[4].lower() == "true",
                mode=row[5] if row[5:] else "hami-core",
            )
            for row in listed.values()
        )
        count = node.units(_NAMES.cores).installed // 100 or labelled_cards
        if not cards and 0 < count <= MAX_CARDS:
            memory = ratio(node.units(_NAMES.memory).installed, count)
            cards = unnamed_cards(node, _NAMES.cards, count, SharedCard(memory=memory, tasks=slots // count))
        return SharedPool(self, cards, _NAMES.cards) if cards else None

    def requests(self, pod: Pod, resource: str) -> list[ShareRequest]:
        return super().requests(pod, resource) + whole_cards(pod, NVIDIA_GPU)
