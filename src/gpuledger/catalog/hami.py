"""HAMi, which lists a node's cards and a pod's shares of them in annotations."""

import msgspec

from gpuledger.catalog.scheme import NVIDIA_GPU, SharedCard, SharedPool, unchanged
from gpuledger.catalog.vendor import model_name, whole_number
from gpuledger.catalog.vgpu import Names, VgpuScheme, rename_ids, rows
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod

_CARDS, _CORDONED = "hami.io/node-nvidia-register", "hami.io/device-cordon"
_NUMA, _POLICY = "nvidia.com/numa-bind", "hami.io/gpu-scheduler-policy"
_NAMES = Names(
    *(NVIDIA_GPU, "nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores"),
    *("nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid", "nvidia.com/vgpu-mode"),
)


class _RegisteredCard(msgspec.Struct):
    id: str
    count: int = 0
    devmem: int = 0
    devcore: int = 100
    type: str = ""
    # Absent when it is false.
    health: bool = False
    mode: str = ""


class Hami(VgpuScheme):
    name = "HAMi"
    resources = (_NAMES.memory, _NAMES.percentage, _NAMES.cores, "nvidia.com/priority")
    grants_annotation = "hami.io/vgpu-devices-allocated"

    def __init__(self) -> None:
        super().__init__(_NAMES, _CARDS)
        self.annotations = {**self.annotations, _CORDONED: rename_ids, _NUMA: unchanged, _POLICY: unchanged}

    def pool(self, node: Node, labelled_cards: int) -> SharedPool | None:
        notes = node.metadata.annotations
        listed = _read(notes[_CARDS].strip()) if _CARDS in notes else []
        if not listed or not (resource := _resource(node, listed)):
            return None
        cordoned = {each.strip() for each in notes.get(_CORDONED, "").split(",")}
        cards = tuple(
            SharedCard(
                each.id,
                model_name("NVIDIA", each.type),
                memory=max(0, each.devmem),
                cores=max(0, each.devcore),
                tasks=max(0, each.count),
                healthy=each.health and each.id not in cordoned,
                mode=each.mode or "hami-core",
            )
            for each in listed
        )
        return SharedPool(self, cards, resource)

    def unsupported(self, pod: Pod, card: SharedCard) -> str:
        notes = pod.metadata.annotations
        if notes.get(_NUMA, "").lower() in ("true", "t", "1"):
            return f"follows the annotation {_NUMA}"
        return "keeps mutex pods apart" if "mutex" in notes.get(_POLICY, "") else super().unsupported(pod, card)


def _read(text: str) -> list[_RegisteredCard]:
    """JSON, or `uuid,count,memory,cores,type,numa,health`, of which the oldest releases have no NUMA node."""
    try:
        cards = (
            msgspec.json.decode(text, type=list[_RegisteredCard])
            if text.startswith("[")
            else map(_from_row, _rows(text))
        )
    except (msgspec.DecodeError, RecursionError):
        return []
    return list({card.id: card for card in cards if card.id}.values())


def _rows(text: str) -> list[list[str]]:
    return [row for row in rows(text) if len(row) >= 5]


def _from_row(row: list[str]) -> _RegisteredCard:
    count, memory, cores = map(whole_number, row[1:4])
    # A damaged row must not pass for a free card.
    is_healthy = "false" not in row and all(map(str.isdigit, row[1:4]))
    return _RegisteredCard(row[0], count, memory, cores, row[4], is_healthy, "mig" if "mig" in row[5:] else "")


def _resource(node: Node, cards: list[_RegisteredCard]) -> str:
    """Its name is a setting, but it has a unit for each task slot. The annotation outlives an uninstalled HAMi."""
    slots = sum(card.count for card in cards)
    offered = {name: node.units(name).installed for name in node.status.capacity or node.allocatable if "/" in name}
    if offered.get(NVIDIA_GPU) == slots or offered.get(NVIDIA_GPU, 0) > len(cards):
        return NVIDIA_GPU
    renamed = [name for name, units in offered.items() if units == slots > 0 and not name.startswith("volcano.sh/")]
    return min(renamed, key=lambda name: ("gpu" not in name.lower(), name), default="")
