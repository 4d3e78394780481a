"""Put a site's DRA devices together into physical cards."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

from msgspec import Struct

from gpuledger.catalog.vendor import Accelerator, Vendor
from gpuledger.cluster.pools import CounterId, Offer, Pool
from gpuledger.cluster.quantity import Exact, ratio


class Entry(Struct, frozen=True, gc=False):
    """One DRA device as a part of a card."""

    offer: Offer
    pool: Pool
    about: Accelerator
    share: Exact
    name: str


class Card(Struct, frozen=True, gc=False):
    vendor: Vendor
    model: str
    # Largest first.
    entries: tuple[Entry, ...]
    exact: bool


def make_cards(vendor: Vendor, described: list[tuple[Offer, Pool, Accelerator]], labelled_model: str) -> list[Card]:
    cards = []
    for group in _groups([about for *_, about in described]):
        members = [described[at] for at in group]
        model = next((about.model for *_, about in members if about.model), "") or labelled_model
        shares = [_share(vendor, offer, about, pool.counters, model, len(members)) for offer, pool, about in members]
        entries = [Entry(*member, share, str(member[0].id)) for member, share in zip(members, shares, strict=True)]
        entries.sort(key=lambda entry: (-entry.share, entry.about.role, entry.offer.id))
        cards.append(
            Card(vendor, model or vendor.unnamed_model, tuple(entries), all(about.exact for *_, about in members))
        )
    return cards


def _share(
    vendor: Vendor, offer: Offer, about: Accelerator, counters: Mapping[CounterId, Exact], model: str, siblings: int
) -> Exact:
    if about.share is not None:
        # The share may depend on a model that only a sibling or the node gives.
        return about.share if about.model or about.share == 1 else vendor.share_on(offer, model) or about.share
    # The mean over the card's counters, and not the largest fraction: one of eight memory slices is all of its counter.
    first = offer.counters[0][0] if offer.counters else None
    totals = {key: total for key, total in counters.items() if first and key[:2] == first[:2] and total}
    taken = sum(min(1, ratio(amount, totals[key])) for key, amount in offer.counters if key in totals)
    return ratio(taken, len(totals)) if taken else ratio(1, siblings)


def _groups(devices: list[Accelerator]) -> list[list[int]]:
    """The positions of the devices on each card."""
    # Two whole cards in the same role are never one, whatever key they have in common.
    wholes = Counter((key, about.role) for about in devices if about.share == 1 for key in about.card_keys)
    useless = {key for (key, _), count in wholes.items() if count > 1}
    leader = list(range(len(devices)))

    def find(at: int) -> int:
        while leader[at] != at:
            leader[at] = leader[leader[at]]
            at = leader[at]
        return at

    first_with: dict[Hashable, int] = {}
    orphans: dict[Exact, list[int]] = defaultdict(list)
    for at, about in enumerate(devices):
        for key in about.card_keys:
            if key not in useless:
                leader[find(at)] = find(first_with.setdefault(key, at))
        if not about.card_keys and about.share and about.share < 1:
            orphans[about.share].append(at)
    # Partitions that name no parent are dealt onto as few cards as will take them.
    for share, positions in orphans.items():
        for count, at in enumerate(positions):
            leader[at] = positions[count - count % int(1 / share)]
    groups = defaultdict(list)
    for at in range(len(devices)):
        groups[find(at)].append(at)
    return list(groups.values())
