"""How one device is divided among those who use it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuledger.cluster.quantity import Exact, ratio


class Division(NamedTuple):
    # The part of the device that each use holds. They add up to at most 1.
    parts: Sequence[Exact]
    # The capacity of which more was handed out than exists, if any.
    exceeded: str = ""


def evenly(uses: int) -> Division:
    return Division([ratio(1, uses)] * uses if uses else [])


def largest_fraction(taken: Mapping[str, Exact], capacities: Mapping[str, Exact]) -> Exact:
    return max((ratio(amount, capacities[name]) for name, amount in taken.items() if capacities.get(name)), default=0)


def total_taken(shares: Sequence[Mapping[str, Exact]], capacities: Mapping[str, Exact]) -> dict[str, Exact]:
    return {name: sum(share.get(name, 0) for share in shares) for name in capacities}


def by_capacity(shares: Sequence[Mapping[str, Exact]], capacities: Mapping[str, Exact]) -> Division:
    """A consumable device is held to the largest fraction that its shares together take of any capacity."""
    together = total_taken(shares, capacities)
    exceeded = next((name for name, total in sorted(together.items()) if total > capacities[name] > 0), "")
    own = [largest_fraction(share, capacities) for share in shares]
    if not all(own):
        # A share that takes nothing is not limited in what it uses.
        return Division(evenly(len(shares)).parts, exceeded)
    held, weight = min(1, largest_fraction(together, capacities)), sum(own)
    return Division([ratio(held * each, weight) for each in own], exceeded)
