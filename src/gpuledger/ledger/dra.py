"""Count the cards that DRA drivers offer."""

from collections.abc import Collection, Iterable

from gpuledger.catalog.cards import Card, Entry
from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.capacity import round_up
from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.devices import DeviceId, PoolId, qualify
from gpuledger.cluster.links import pods_using
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pools import CounterId, Offer, Pool, is_node
from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.usage import Use, counters_left, is_shared, uses_by_device
from gpuledger.ledger.entries import Counts, Holder, Holding, Line, Tally, balanced
from gpuledger.ledger.findings import finding
from gpuledger.ledger.packing import best_fit
from gpuledger.ledger.sharing import by_capacity, evenly, total_taken
from gpuledger.ledger.unlisted import blocked_by_unlisted
from gpuledger.ledger.wording import listing, number
from gpuledger.selection.taints import blocking_taints


def holders_of(snapshot: Snapshot, claim: ResourceClaim) -> list[Holder]:
    """A claim's bound, unfinished pods; with none, the claim itself."""
    return [pod for pod in pods_using(snapshot, claim) if pod.spec.node_name] or [claim]


class DraCounter:
    """Counts the cards of one site. It remembers counters, so that two cards never both count on the same one."""

    def __init__(self, snapshot: Snapshot, catalog: Catalog, pools: Iterable[Pool], ill: Collection[DeviceId]) -> None:
        """`ill` are the devices that a pod's status calls unhealthy."""
        self._snapshot = snapshot
        self._ill = ill
        self._blocked: set[DeviceId] = set()
        # Whether a held device may be on any of the cards.
        self.in_doubt = False
        self._uses: dict[PoolId, dict[str, list[Use]]] = {}
        self._counters: dict[PoolId, dict[CounterId, Exact]] = {}
        self._holders: dict[Ref, list[Holder]] = {}
        self._card_is_ill = False
        for pool in pools:
            self._uses[pool.id] = uses_by_device(snapshot, pool.id)
            self._counters[pool.id] = counters_left(pool, self._uses[pool.id])
            for name, held in blocked_by_unlisted(catalog, pool, self._uses[pool.id]).items():
                if held:
                    self._blocked.add(DeviceId(*pool.id, name))
                else:
                    self.in_doubt = True

    def count(self, card: Card, tally: Tally) -> None:
        # What is wrong with the whole card is wrong with its twin and its partitions too.
        self._card_is_ill = any(self._is_ill(entry) and entry.share == 1 for entry in card.entries)
        used = [(entry, uses) for entry in card.entries if (uses := self._uses_of(entry))]
        in_use = sum([entry.share for entry, _ in used])
        # Entries in use that overlap have to share the card.
        scale = ratio(1, max(1, in_use))
        counts = [(entry, self._count_used(entry, uses, entry.share * scale, tally)) for entry, uses in used]
        if used:
            self._check_overlap([entry for entry, _ in used], in_use, tally)

        unused = [entry for entry in card.entries if not self._uses_of(entry)]
        room = 1 - in_use * scale
        if room:
            counters = self._counters[unused[0].pool.id] if unused else {}
            free = best_fit([entry for entry in unused if self._can_hand_out(entry)], room, counters)
            for entry in free:
                counts.append((entry, balanced(entry.share, 0, entry.share)))
                room -= entry.share
                for key, amount in entry.offer.counters:
                    counters[key] = max(0, counters.get(key, 0) - amount)
            if not room and not used:
                tally.whole_free[card.model] += 1
            for entry in unused:
                if entry.share <= room and not self._can_hand_out(entry):
                    counts.append((entry, balanced(entry.share, 0, 0)))
                    room -= entry.share

        vendor, first = card.vendor.name, card.entries[0].name
        for entry, each in counts:
            tally.lines.append(Line(entry.name, vendor, card.model, each, card.exact, first, entry.offer.id))
        if room:
            tally.lines.append(
                Line(f"{first} (rest of card)", vendor, card.model, balanced(room, 0, 0), card.exact, first)
            )
        for entry in card.entries:
            if entry.about.illness:
                _note(tally, "unhealthy-device", entry.offer, f"The driver reports it: {entry.about.illness}.")

    def _uses_of(self, entry: Entry) -> list[Use]:
        return self._uses[entry.pool.id].get(entry.offer.id.device, [])

    def _count_used(self, entry: Entry, uses: list[Use], size: Exact, tally: Tally) -> Counts:
        offer = entry.offer
        can_take_more = False
        if is_shared(offer, uses):
            taken, capacities = [use.taken for use in uses], offer.capacities()
            division = by_capacity(taken, capacities)
            can_take_more = self._can_hand_out(entry) and _smallest_share_fits(offer, total_taken(taken, capacities))
            if division.exceeded:
                claims = listing(dict.fromkeys(use.claim.ref for use in uses))
                message = f"The shares of {claims} take more {division.exceeded} than the device has."
                _note(tally, "overcommitted", offer, message)
        else:
            uses = list({use.claim.ref: use for use in uses}.values())
            division = evenly(len(uses))
        line = entry.name
        for use, part in zip(uses, division.parts, strict=True):
            ref = use.claim.ref
            holders = self._holders.get(ref) or self._holders.setdefault(ref, holders_of(self._snapshot, use.claim))
            share = ratio(size * part, len(holders))
            tally.holdings += [Holding(holder, share, line, offer.id) for holder in holders]
        held = size * sum(division.parts)
        return balanced(size, held, size - held if can_take_more else 0)

    def _check_overlap(self, used: list[Entry], in_use: Exact, tally: Tally) -> None:
        offer, counters = used[0].offer, self._counters[used[0].pool.id]
        overdrawn = [key for entry in used for key, _ in entry.offer.counters if counters.get(key, 0) < 0]
        names = listing(entry.offer.id.device for entry in used) if in_use > 1 or overdrawn else ""
        if in_use > 1:
            message = f"{names} are one card, but are held as {number(in_use)}. The shares are scaled down."
            _note(tally, "overcommitted", offer, message)
        elif overdrawn and len(used) > 1:
            counter = f"{overdrawn[0].counter_set}/{overdrawn[0].counter}"
            _note(tally, "overcommitted", offer, f"{names} are held together, and take more {counter} than exists.")

    def _is_ill(self, entry: Entry) -> bool:
        return bool(entry.about.illness) or entry.offer.id in self._ill

    def _can_hand_out(self, entry: Entry) -> bool:
        pool, is_ill = entry.pool, self._card_is_ill or self._is_ill(entry) or entry.offer.id in self._blocked
        return pool.complete and not (pool.fault or is_ill or blocking_taints(self._snapshot, entry.offer))


def _smallest_share_fits(offer: Offer, taken: dict[str, Exact]) -> bool:
    for name, capacity in offer.device.capacity.items():
        least = min(round_up(capacity, 0) or 0, round_up(capacity, None) or 0)
        if least > capacity.value.value - taken[qualify(name, offer.id.driver)]:
            return False
    return offer.device.allow_multiple_allocations


def _note(tally: Tally, code: str, offer: Offer, message: str) -> None:
    tally.findings.append(finding(code, "Device", offer.id, message, node=offer.site if is_node(offer.site) else ""))
