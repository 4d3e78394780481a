"""A held device that its slice no longer lists still takes its part of a card, and no counter says how much."""

from collections.abc import Iterable

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.pools import Pool


def blocked_by_unlisted(catalog: Catalog, pool: Pool, in_use: Iterable[str]) -> dict[str, str | None]:
    """The devices that may overlap such a one, each with its name, or with None where we cannot tell its card."""
    blocked: dict[str, str | None] = {}
    vendor = catalog.vendor_of_driver(pool.id.driver)
    for held in sorted(name for name in in_use if name not in pool.offers):
        card = vendor.card_in_name(held) if vendor else ""
        for name, offer in pool.offers.items():
            if not (vendor and card):
                if offer.counters:
                    blocked.setdefault(name, None)
            # Partitions that draw on no counter exist side by side, and overlap only the whole card.
            elif vendor.card_in_name(name) == card and (offer.counters or card in (name, held)):
                blocked[name] = held
    return blocked
