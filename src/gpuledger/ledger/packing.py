"""The most of a card that could still be handed out, when its entries overlap."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from gpuledger.catalog.cards import Entry
from gpuledger.cluster.pools import CounterId
from gpuledger.cluster.quantity import Exact

# A card with every MIG placement needs a few hundred steps. Past the limit the best set so far stands, which can
# only understate what is free.
_MAX_STEPS = 50_000


def best_fit(entries: Sequence[Entry], room: Exact, counters: Mapping[CounterId, Exact]) -> list[Entry]:
    """The entries that can be allocated together and make up the most of `room`, the larger ones for choice."""
    keys = sorted({key for entry in entries for key, _ in entry.offer.counters})
    if not keys and sum([entry.share for entry in entries]) <= room:
        return list(entries)
    needs = tuple((entry.share, *map(dict(entry.offer.counters).get, keys, [0] * len(keys))) for entry in entries)
    left = (room, *(max(0, counters.get(key, 0)) for key in keys))
    return [entries[at] for at in _search(needs, left)]


@lru_cache(maxsize=4096)
def _search(needs: tuple[tuple[Exact, ...], ...], left: tuple[Exact, ...]) -> tuple[int, ...]:
    """The first figure of each need is its share, which is both limited and the thing to maximise."""
    room = left[0]
    best: tuple[int, ...] = ()
    least_room = room
    stack = [(best, left, tuple(range(len(needs))))]
    for _ in range(_MAX_STEPS):
        if not stack or not least_room:
            break
        chosen, left, candidates = stack.pop()
        if left[0] < least_room:
            best, least_room = chosen, left[0]
        fitting = tuple(at for at in candidates if all(a <= b for a, b in zip(needs[at], left, strict=True)))
        if left[0] - sum(needs[at][0] for at in fitting) >= least_room:
            continue
        need = needs[fitting[0]]
        # Leaving an entry out leaves out its equals too: taking one of them instead would change nothing.
        stack.append((chosen, left, tuple(at for at in fitting if needs[at] != need)))
        stack.append(((*chosen, fitting[0]), tuple(b - a for a, b in zip(need, left, strict=True)), fitting[1:]))
    return best
