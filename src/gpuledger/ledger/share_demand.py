"""What a pod that is not yet placed asks for through a sharing scheme: the most on any card that could serve it."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from gpuledger.catalog import kai
from gpuledger.catalog.scheme import NVIDIA_GPU, Scheme, SharedCard, ShareRequest
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.shares import cards_needed

_NO_CARD = "it asks for an amount of a card's memory, and no card that could be shared is known"


class SharesAsked(NamedTuple):
    gpus: Exact
    # The extended resources that this stands for.
    resources: Collection[str]
    # Why `gpus` is only the most that it could be.
    doubt: str = ""


class ShareDemand:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory

    def of_pod(self, pod: Pod, requests: Mapping[str, Exact]) -> SharesAsked | None:
        """None for a pod that asks only for a plugin's ordinary units."""
        if kai.RESOURCE not in requests and (fraction := kai.request(pod)):
            is_known = self._fractional_nodes or not fraction.share.memory
            return SharesAsked(fraction.cards * self._largest_portion(fraction), (), "" if is_known else _NO_CARD)
        catalog = self._inventory.catalog
        foreign = [name for name in requests if not catalog.vendor_of_resource(name)]
        for (scheme, resource), cards in self.pools.items() if foreign else ():
            if resource in foreign or (resource in requests and any(name in scheme.resources for name in foreign)):
                return self._on(pod, scheme, resource, cards)
        for scheme in filter(None, map(catalog.scheme_of_resource, foreign)):
            cards = {card for (each, _), of_pool in self.pools.items() if each is scheme for card in of_pool}
            return self._on(pod, scheme, "", cards)
        return None

    def _on(self, pod: Pod, scheme: Scheme, resource: str, cards: set[SharedCard]) -> SharesAsked:
        asked = scheme.requests(pod, resource)
        serving = [
            card
            for card in cards
            if scheme.accepts(pod, card) and all(max(card.parts(each.share).values()) <= 1 for each in asked)
        ]
        gpus = max(cards_needed(asked, card) for card in serving or [SharedCard()])
        is_known = cards or not any(each.share.memory for each in asked)
        return SharesAsked(gpus, (NVIDIA_GPU, resource, *scheme.resources), "" if is_known else _NO_CARD)

    def _largest_portion(self, request: ShareRequest) -> Exact:
        portions = [(kai.portion(request.share, node), unit) for node, unit in self._fractional_nodes]
        serving = [portion * unit for portion, unit in portions if portion and portion <= 1]
        return max(serving, default=request.share.memory_part or 1)

    @cached_property
    def pools(self) -> dict[tuple[Scheme, str], set[SharedCard]]:
        """By scheme and resource, the different cards that are shared out."""
        found: dict[tuple[Scheme, str], set[SharedCard]] = {}
        for site in self._inventory.snapshot.nodes:
            if pool := self._inventory.shared_pool(site):
                found.setdefault((pool.scheme, pool.resource), set()).update(pool.cards)
        return {key: _one_of_each(cards) for key, cards in found.items()}

    @cached_property
    def _fractional_nodes(self) -> list[tuple[Node, Exact]]:
        """One node for each size of unit, with the part of a card that a unit is."""
        kinds = {
            (node.metadata.labels.get(kai.MEMORY_LABEL), unit): (node, unit)
            for site, node in self._inventory.snapshot.nodes.items()
            for cards in self._inventory.plugin_cards(site).values()
            if not cards.shared and (unit := cards.shares.get(kai.RESOURCE))
        }
        return list(kinds.values())


def _one_of_each(cards: set[SharedCard]) -> set[SharedCard]:
    ordered = sorted(cards, key=lambda card: card.id)
    return set({(card.model, card.memory, card.cores, card.tasks, card.mode): card for card in ordered}.values())
