"""What a node has left, as the ledger counts it. It orders nodes and rules some out, and never says that a pod fits."""

import math
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.fractions import is_placeholder, reservations
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.site import Account
from gpuledger.placement.shares import room_in

CARD = 1000
# The thousandths that are free of each card that has any, in rising order.
FreeCards: TypeAlias = tuple[int, ...]


class Headroom(NamedTuple):
    free: Exact
    # Those that are held or free.
    cards: Exact
    # No pod that needs more cards than this fits. It is infinite where counting cards proves nothing.
    most_cards: float
    # Equal for two nodes on which a pod is likely to cost its queue the same.
    models: Hashable
    has_two_allocators: bool
    has_only_whole_cards: bool
    free_cards: FreeCards
    # The model and the size of each line, where its cards are all whole, alike and sound, and nothing is in doubt.
    sole_kind: tuple[str, Exact] | None

    @classmethod
    def of(cls, inventory: Inventory, site: str, account: Account) -> "Headroom":
        counts, is_dual = account.counts, account.has_two_allocators
        models = frozenset([(line.model, line.counts.gpus) for line in account.lines if line.counts.free])
        entries = [entry for card in inventory.dra_cards(site) for entry in card.entries]
        plugins = inventory.plugin_cards(site).values()
        # A card that is shared may count as held, and still take another pod.
        is_shared = any(each.offer.device.allow_multiple_allocations for each in entries)
        unheld = counts.gpus - counts.allocated
        has_parts = any(
            [*(each.share != 1 for each in entries), *(set(each.shares.values()) != {1} for each in plugins)]
        )
        is_open = is_dual or is_shared or any(each.shared for each in plugins)
        most = math.inf if is_open or (has_parts and unheld) else math.ceil(unheld)
        is_whole, kinds = not (is_open or has_parts), {(line.model, line.counts.gpus) for line in account.lines}
        is_plain = is_whole and len(kinds) == 1 and unheld == counts.free and _is_sound(inventory, site, account)
        return cls(
            counts.free,
            counts.allocated + counts.free,
            most,
            models,
            is_dual,
            is_whole,
            _free_cards(inventory, site, account),
            kinds.pop() if is_plain else None,
        )

    def after(self, taken: int) -> "Headroom":
        """For one with a `sole_kind`. A negative number of cards is given back."""
        free = int(self.free) - taken
        models = frozenset([self.sole_kind] if free else [])
        return Headroom(free, self.cards, free, models, False, True, (CARD,) * free, self.sole_kind)


def _is_sound(inventory: Inventory, site: str, account: Account) -> bool:
    """Whether a card that is given back would be free."""
    snapshot, node = inventory.snapshot, inventory.snapshot.nodes.get(site)
    entries = [entry for card in inventory.dra_cards(site) for entry in card.entries]
    return not (
        node is None
        or node.state != "Ready"
        or any((snapshot.gaps, snapshot.taint_rules, account.findings, account.lacks_claim, account.has_unknown_holder))
        or len(entries) > len(account.lines)
        or any(e.offer.device.taints or e.pool.counters or e.pool.fault or not e.pool.complete for e in entries)
        or any(each.overlapping for each in inventory.plugin_cards(site).values())
        or site in snapshot.fractional_pods_by_node
        or any(isinstance(each.holder, Pod) and is_placeholder(each.holder) for each in account.holdings)
    )


def _free_cards(inventory: Inventory, site: str, account: Account) -> FreeCards:
    """A plugin's cards are counted together, so what is free of them is taken to be on as few as it can be."""
    by_card: dict[str, int] = {}
    for line in account.lines:
        if free := line.counts.free:
            name = line.card or line.name
            by_card[name] = by_card.get(name, 0) + CARD * free.numerator // free.denominator
    shared = reservations(inventory.snapshot, site) if site in inventory.snapshot.fractional_pods_by_node else ()
    cards = [int(CARD * room) for each in shared if each.sharers and (room := room_in(each)) > 0] if by_card else []
    for left in [max(0, sum(by_card.values()) - sum(cards))] if cards else by_card.values():
        cards += [CARD] * (left // CARD) + [left % CARD]
    return tuple(sorted(filter(None, cards)))
