"""Who holds what of the cards that a scheme such as HAMi shares out. Counting and placement both start from this."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from msgspec import json

from gpuledger.catalog.scheme import (
    CORES,
    MEMORY,
    TASKS,
    Parts,
    Share,
    SharedCard,
    SharedPool,
    ShareGrant,
    ShareRequest,
)
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact

# The grants of a pod that a simulation has placed, whatever the scheme. It is never written to a cluster.
SIMULATED = "gpuledger/simulated shares"
CAPACITIES = dict.fromkeys((MEMORY, CORES, TASKS), 1)


class CardUse(NamedTuple):
    card: SharedCard
    # What its scheme calls it, or its position where neither the node nor a pod says.
    key: str
    holders: list[tuple[Pod, Parts]]

    @property
    def taken(self) -> dict[str, Exact]:
        return summed(parts for _, parts in self.holders)


class Occupancy(NamedTuple):
    cards: list[CardUse]
    # Pods that hold something, where no record says on which card.
    unrecorded: list[tuple[Pod, list[ShareRequest]]]


def occupancy(pool: SharedPool, pods: Iterable[Pod]) -> Occupancy:
    found = Occupancy([], [])
    ordered = sorted((pod for pod in pods if pod.spec.names_extended_resource()), key=lambda pod: pod.ref)
    granted = [(pod, _simulated(pod) or pool.scheme.grants(pod)) for pod in ordered]
    keys = [card.id for card in pool.cards]
    if not all(keys):
        named = sorted({grant.card for _, grants in granted for grant in grants})
        unused = (f"#{at}" for at in range(2 * len(keys)) if f"#{at}" not in named)
        keys = [*named, *unused][: len(keys)]
    uses = {key: CardUse(card, key, []) for key, card in zip(keys, pool.cards, strict=True)}
    for pod, grants in granted:
        if grants and all(grant.card in uses for grant in grants):
            for key in dict.fromkeys(grant.card for grant in grants):
                uses[key].holders.append((pod, held_by(uses[key].card, [each for each in grants if each.card == key])))
        elif requests := pool.scheme.requests(pod, pool.resource) or [ShareRequest(1, *each[1:]) for each in grants]:
            found.unrecorded.append((pod, requests))
    return found._replace(cards=list(uses.values()))


def summed(many: Iterable[Parts]) -> dict[str, Exact]:
    total: dict[str, Exact] = dict.fromkeys(CAPACITIES, 0)
    for parts in many:
        for name, part in parts.items():
            total[name] += part
    return total


def held_by(card: SharedCard, grants: Sequence[ShareGrant]) -> Parts:
    """What one pod's grants take of a card. An init container adds only what exceeds the rest."""
    steady = summed(card.parts(each.share) for each in grants if not each.transient)
    peaks = [card.parts(each.share) for each in grants if each.transient]
    return {name: max([part, *(peak[name] for peak in peaks)]) for name, part in steady.items()}


def cards_needed(requests: Sequence[ShareRequest], card: SharedCard) -> Exact:
    """What these requests would hold of cards like this one."""
    sizes = [(each.cards * min(1, max(card.parts(each.share).values()) or 1), each.transient) for each in requests]
    return max([sum(size for size, transient in sizes if not transient), *(size for size, _ in sizes)])


def simulated_record(grants: Sequence[ShareGrant]) -> dict[str, str]:
    return {SIMULATED: json.encode([(each.card, [*map(str, each.share)], each.transient) for each in grants]).decode()}


def _simulated(pod: Pod) -> list[ShareGrant]:
    rows = json.decode(pod.metadata.annotations.get(SIMULATED, "[]"))
    return [ShareGrant(card, Share(*map(Fraction, share)), transient) for card, share, transient in rows]
