"""What HAMi and Volcano vGPU have in common: how a container asks for a share, and how its grants are written."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gpuledger.catalog.scheme import Scheme, Share, SharedCard, ShareGrant, ShareRequest, unchanged
from gpuledger.cluster.pods import Container, Pod
from gpuledger.cluster.quantity import ratio

_USE_TYPES, _AVOID_TYPES = "nvidia.com/use-gputype", "nvidia.com/nouse-gputype"
# In MIG mode the instance follows the card's UUID in brackets.
_GRANT = re.compile(r"([^,\[]+)(?:\[[^,]*)?,[^,]*,(\d{1,9}),(\d{1,9})(?:,.*)?", re.A)
# What is written for a container that has no card.
_NO_CARD = ("", ",,0,0")


class Names(NamedTuple):
    """Of a scheme's resources, and then of the annotations with which a pod chooses among cards."""

    cards: str
    memory: str
    percentage: str
    cores: str
    use_ids: str
    avoid_ids: str
    mode: str


class VgpuScheme(Scheme):
    cores_exclude = True

    def __init__(self, names: Names, *lists_of_cards: str) -> None:
        self._names = names
        self.annotations = {
            **dict.fromkeys((self.grants_annotation, *lists_of_cards), rename_cards),
            **dict.fromkeys((names.use_ids, names.avoid_ids), rename_ids),
            **dict.fromkeys((_USE_TYPES, _AVOID_TYPES, names.mode), unchanged),
        }

    def requests(self, pod: Pod, resource: str) -> list[ShareRequest]:
        containers = [(each, each.restart_policy != "Always") for each in pod.spec.init_containers]
        containers += [(each, False) for each in pod.spec.containers]
        found = (self._request(each, resource or self._names.cards, transient) for each, transient in containers)
        return [each for each in found if each.cards]

    def _request(self, container: Container, resource: str, transient: bool) -> ShareRequest:
        names, asked = self._names, {name: amount.value for name, amount in container.requests.items()}
        memory, percentage, cores = (asked.get(name, 0) for name in (names.memory, names.percentage, names.cores))
        cards = int(asked.get(resource, 1 if memory or percentage or cores else 0))
        part = 0 if memory else min(1, ratio(percentage or 100, 100))
        if part == 1 and names.cores not in asked:
            cores = 100
        return ShareRequest(cards, Share(memory, part, min(cores, 100)), transient)

    def grants(self, pod: Pod) -> list[ShareGrant]:
        """`uuid,type,memory,cores`, with a colon after each card and a semicolon after each container.

        A record that is damaged anywhere gives nothing, so that the pod holds what it asks for.
        """
        entries = pod.metadata.annotations.get(self.grants_annotation, "").strip().removesuffix(";").split(";")
        # Only newer releases of HAMi have entries for init containers, which then come first.
        inits = pod.spec.init_containers if len(entries) > len(pod.spec.containers) else ()
        found = []
        for at, entry in enumerate(entries):
            transient = at < len(inits) and inits[at].restart_policy != "Always"
            for row in (each.strip() for each in entry.split(":")):
                if grant := _GRANT.fullmatch(row):
                    found.append(ShareGrant(grant[1], Share(memory=int(grant[2]), cores=int(grant[3])), transient))
                elif row not in _NO_CARD:
                    return []
        return found

    def accepts(self, pod: Pod, card: SharedCard) -> bool:
        def listed(key: str) -> list[str]:
            return [word for each in pod.metadata.annotations.get(key, "").split(",") if (word := each.strip())]

        def is_of_type(key: str) -> bool:
            return any(re.sub(r"[_-]", " ", each).upper() in card.model.upper() for each in listed(key))

        names = self._names
        return (
            (not listed(_USE_TYPES) or is_of_type(_USE_TYPES))
            and not is_of_type(_AVOID_TYPES)
            and card.id in (listed(names.use_ids) or [card.id])
            and card.id not in listed(names.avoid_ids)
            and card.mode in pod.metadata.annotations.get(names.mode, card.mode)
        )

    def unsupported(self, pod: Pod, card: SharedCard) -> str:
        return "cuts MIG instances to size" if card.mode == "mig" else ""


def rows(text: str) -> list[list[str]]:
    """A list of cards, with commas between fields and colons between cards."""
    return [[field.strip() for field in row.split(",")] for row in text.split(":")]


def rename_ids(text: str, rename: Callable[[str], str]) -> str:
    return ",".join(rename(each.strip()) for each in text.split(","))


def rename_cards(text: str, rename: Callable[[str], str]) -> str:
    """An id is not always a UUID: some hold the node's name."""
    pattern = r'("id"\s*:\s*")([^"]+)' if text.lstrip().startswith("[") else r"(^|[:;])([^,:;\[]+)"
    return re.sub(pattern, lambda match: match[1] + rename(match[2].strip()), text)
