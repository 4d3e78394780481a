"""A node's account drawn as cards. The pieces add up to its figures, and a slice is never cut across two cards.

A device plugin does not say which card a pod has. Its units are laid out so that exactly as many cards are wholly free
as the ledger is sure of.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Holder, Holding, Line, add_up
from gpuledger.telemetry.join import Measurements

# A whole free card, and what is free of one that is divided or partly held.
FREE, FREE_PART = "free", "part"
_MOST_TRIES = 2000


class Piece(NamedTuple):
    """A part of a card that has one state or one holder."""

    share: Exact
    # A state, or the position of its holder.
    holder: int | str
    utilization: float | None = None
    # The device's name or the card's id. It is empty where a plugin does not say which card this is.
    device: str = ""


class CardMap:
    def __init__(self, books: Books, measurements: Measurements | None, position_of: Callable[[Holder], int]) -> None:
        self._books, self._measurements, self._position_of = books, measurements, position_of

    def of_site(self, site: str) -> list[list[Piece]]:
        account = self._books.accounts[site]
        holdings, groups = defaultdict[str, list[Holding]](list), _whole_cards(account.lines)
        for holding in account.holdings:
            holdings[holding.line].append(holding)
        whole, drawn = account.whole_free.copy(), {}
        # Of two free cards, one that is offered only in parts is not the one that is free as a whole.
        for name, lines in sorted(groups.items(), key=lambda item: len(item[1])):
            counts = add_up(line.counts for line in lines) if len(lines) > 1 else lines[0].counts
            free = min(whole[lines[0].model], math.floor(counts.free))
            whole[lines[0].model] -= free
            if counts.gpus > 1:
                units = [unit for line in lines for each in holdings[line.name] for unit in self._units(site, each)]
                rest = {"unavailable": counts.unavailable, "unknown": counts.unknown, FREE_PART: counts.free - free}
                drawn[name] = [
                    *_laid_out(units, rest, math.ceil(counts.gpus) - free),
                    *([Piece(1, FREE)] for _ in range(free)),
                ]
            elif free:
                drawn[name] = [[Piece(1, FREE, None, _device_of(lines[0]) if len(lines) == 1 else "")]]
            else:
                drawn[name] = [[each for line in lines for each in self._of_line(site, line, holdings[line.name])]]
        return [card for name in groups for card in drawn[name] if card]

    def _of_line(self, site: str, line: Line, holdings: Sequence[Holding]) -> Iterator[Piece]:
        for holding in holdings:
            reading = self._measurements.of_holder([(site, holding)]).utilization if self._measurements else None
            yield Piece(holding.share, self._position_of(holding.holder), reading, _device_of(line) or holding.card_id)
        counts = line.counts
        for state, share in (
            (FREE_PART, counts.free),
            ("unavailable", counts.unavailable),
            ("unknown", counts.unknown),
        ):
            if share:
                yield Piece(share, state, None, _device_of(line))

    def _units(self, site: str, holding: Holding) -> list[Piece]:
        """One piece for each unit that the pod has, each with the reading of one of its cards."""
        holder, shares = holding.holder, list[Exact]()
        for cards in self._books.inventory.plugin_cards(site).values() if isinstance(holder, Pod) else ():
            if set(cards.shares.values()) != {1} and isinstance(holder, Pod):
                requests = holder.spec.effective_requests()
                shares += [
                    share for name, share in cards.shares.items() for _ in range(min(1024, int(requests.get(name, 0))))
                ]
        if sum(shares) != holding.share:
            whole, part = divmod(holding.share, 1)
            shares = [*([1] * int(whole)), *([part] if part else [])]
        gauges = self._measurements.gauges_of(site, holding) if self._measurements else []
        readings = [each.reading.utilization for each in sorted(gauges, key=lambda each: each.identity.uuid)]
        if len(readings) == 1 and holding.share <= 1:
            readings *= len(shares)
        readings += [None] * (len(shares) - len(readings))
        position = self._position_of(holder)
        return [
            Piece(share, position, reading, holding.card_id) for share, reading in zip(shares, readings, strict=False)
        ]


def _whole_cards(lines: Sequence[Line]) -> dict[str, list[Line]]:
    """The lines in groups that each make up whole cards.

    On a node with both allocators, the rest of a DRA card may be counted in one line with the plugin's cards.
    """
    by_card, groups = defaultdict[str, list[Line]](list), defaultdict[str, list[Line]](list)
    for line in lines:
        by_card[line.card or line.name].append(line)
    for name, own in by_card.items():
        groups[own[0].model if sum(line.counts.gpus for line in own) % 1 else name] += own
    return groups


def _device_of(line: Line) -> str:
    return line.device.device if line.device else ""


def _laid_out(units: Sequence[Piece], rest: dict[str, Exact], count: int) -> list[list[Piece]]:
    """`rest` is what no pod holds, by state. It fills the empty cards first, and then the gaps."""
    together: dict[object, list[Piece]] = defaultdict(list)
    for at, unit in enumerate(units):
        together[unit.device or at].append(unit)
    blocks = sorted(together.values(), key=lambda block: -sum(each.share for each in block))
    places = _arrangement([sum(each.share for each in block) for block in blocks], count)
    cards: list[list[Piece]] = [[] for _ in range(count)]
    for block, at in zip(blocks, places or (), strict=False):
        cards[at] += block
    loose = [*(units if places is None else ()), *(Piece(share, state) for state, share in rest.items() if share)]
    for card in sorted(cards, key=bool):
        room = 1 - sum(each.share for each in card)
        while loose and room > 0:
            piece = loose.pop(0)
            card.append(piece._replace(share=min(room, piece.share)))
            loose[:0] = [piece._replace(share=piece.share - room)] if piece.share > room else []
            room -= card[-1].share
    return cards


def _arrangement(sizes: Sequence[Exact], count: int) -> list[int] | None:
    """A card for each size, largest first. An empty card is preferred, since none of these is known to be untouched."""
    if len(sizes) <= count and all(size <= 1 for size in sizes):
        return list(range(len(sizes)))
    rooms: list[Exact] = [1] * count
    places: list[int] = []
    options: list[list[int]] = []
    for _ in range(_MOST_TRIES + len(sizes)):
        if len(places) == len(sizes):
            return places
        if len(options) == len(places):
            distinct = {room: at for at, room in reversed(list(enumerate(rooms))) if room >= sizes[len(places)]}
            options.append([at for room, at in sorted(distinct.items(), key=lambda each: (each[0] == 1, -each[0]))])
        if options[-1]:
            places.append(options[-1].pop())
            rooms[places[-1]] -= sizes[len(places) - 1]
        elif not places:
            break
        else:
            options.pop()
            rooms[places[-1]] += sizes[len(places) - 1]
            places.pop()
    return None
