"""HAMi, which lists a node's cards and a pod's shares of them in annotations."""

import re
from collections.abc import Callable, Mapping

import msgspec

from gpuledger.catalog.vendor import ListedCard, model_name, whole_number
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact, ratio

CARDS_ANNOTATION = "hami.io/node-nvidia-register"
GRANTS_ANNOTATION = "hami.io/vgpu-devices-allocated"


class _Card(msgspec.Struct):
    id: str
    count: int = 0
    devmem: int = 0
    devcore: int = 100
    type: str = ""
    health: bool = False  # Go leaves out a false value.


def listed_cards(node: Node) -> tuple[ListedCard, ...]:
    """Empty where the annotation is absent or garbled; the node is then counted from its labels."""
    text = node.metadata.annotations.get(CARDS_ANNOTATION, "").strip()
    try:
        cards = msgspec.json.decode(text, type=list[_Card]) if text.startswith("[") else _old_format(text)
    except (msgspec.DecodeError, RecursionError):
        return ()
    return tuple(
        ListedCard(
            card.id,
            model_name("NVIDIA", card.type),
            {"tasks": card.count, "memory": card.devmem, "cores": card.devcore},
            card.health,
        )
        for card in {card.id: card for card in cards}.values()
    )


def _old_format(text: str) -> list[_Card]:
    """`uuid,count,memory,cores,type,numa,health`, with colons between cards. The oldest releases have no NUMA node."""
    rows = [[field.strip() for field in row.split(",")] for row in text.split(":")]
    return [
        _Card(row[0], whole_number(row[1]), whole_number(row[2]), whole_number(row[3]), row[4], "false" not in row)
        for row in rows
        if len(row) >= 5
    ]


def grants(pod: Pod) -> list[tuple[str, Mapping[str, Exact]]]:
    """`uuid,type,memory,cores`, with colons after devices and semicolons after containers."""
    text = pod.metadata.annotations.get(GRANTS_ANNOTATION, "")
    rows = [row.strip().split(",") for row in text.replace(";", ":").split(":")]
    return [
        # In MIG mode the instance follows the card's UUID in brackets.
        (row[0].partition("[")[0], {"tasks": 1, "memory": whole_number(row[2]), "cores": whole_number(row[3])})
        for row in rows
        if len(row) >= 4
    ]


def would_take(card: ListedCard, requests: Mapping[str, Exact]) -> Mapping[str, Exact]:
    """A pod that names no amount of memory gets all of it."""
    percent = requests.get("nvidia.com/gpumem-percentage") or 100
    memory = requests.get("nvidia.com/gpumem") or ratio(card.capacities["memory"] * percent, 100)
    return {"tasks": 1, "memory": memory, "cores": requests.get("nvidia.com/gpucores", 0)}


def rename_cards(text: str, rename: Callable[[str], str]) -> str:
    """An id is not always a UUID: some hold the node's name."""
    pattern = r'("id"\s*:\s*")([^"]+)' if text.lstrip().startswith("[") else r"(^|[:;])([^,:;\[]+)"
    return re.sub(pattern, lambda match: match[1] + rename(match[2].strip()), text)
