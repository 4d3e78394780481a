"""What a node has left, as the ledger counts it. It orders nodes and rules some out, and never says that a pod fits."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.site import Account


class Headroom(NamedTuple):
    free: Exact
    # Those that are held or free.
    cards: Exact
    # No pod that needs more cards than this fits. It is infinite where counting cards proves nothing.
    most_cards: float
    # Equal for two nodes on which a pod is likely to cost its queue the same.
    models: Hashable
    has_two_allocators: bool

    @classmethod
    def of(cls, inventory: Inventory, site: str, account: Account) -> "Headroom":
        counts, is_dual = account.counts, account.has_two_allocators
        models = frozenset([(line.model, line.counts.gpus) for line in account.lines if line.counts.free])
        entries = [entry for card in inventory.dra_cards(site) for entry in card.entries]
        plugins = inventory.plugin_cards(site).values()
        # A card that is shared may count as held, and still take another pod.
        is_shared = any(each.offer.device.allow_multiple_allocations for each in entries)
        unheld = counts.gpus - counts.allocated
        has_parts = unheld and any(
            [*(each.share != 1 for each in entries), *(set(each.shares.values()) != {1} for each in plugins)]
        )
        is_open = is_dual or is_shared or has_parts or any(each.shared for each in plugins)
        most = math.inf if is_open else math.ceil(unheld)
        return cls(counts.free, counts.allocated + counts.free, most, models, is_dual)
