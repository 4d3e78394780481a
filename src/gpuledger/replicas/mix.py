"""The cheapest set of replicas that covers a need."""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

# With many variants of nearly equal value the search is cut short, and the best set so far is taken.
_MAX_STEPS = 5000


class VariantChoice(NamedTuple):
    cost: Fraction
    capacity: int
    # How many more it may have.
    most: int


def cheapest_mix(need: int, choices: Sequence[VariantChoice]) -> list[int]:
    """How many of each. All of them, where that is not enough. Of equal sets, the one with the earlier choices."""
    if sum(each.capacity * each.most for each in choices) <= need:
        return [each.most for each in choices]
    order = sorted(
        (at for at, each in enumerate(choices) if each.most),
        key=lambda at: (choices[at].cost / choices[at].capacity, -choices[at].capacity),
    )
    counts, best = [0] * len(choices), [0] * len(choices)
    best_cost: Fraction | None = None
    steps = 0

    def search(depth: int, left: int, spent: Fraction) -> None:
        nonlocal best, best_cost, steps
        if left <= 0:
            if best_cost is None or spent < best_cost:
                best, best_cost = counts.copy(), spent
            return
        at, later = order[depth], [choices[each] for each in order[depth + 1 :]]
        cost, capacity, most = choices[at]
        rest = sum(each.capacity * each.most for each in later)
        for count in range(min(most, ceil(left / capacity)), -1, -1):
            uncovered, steps = left - count * capacity, steps + 1
            if uncovered > rest:
                break
            if uncovered > 0 and best_cost is not None:
                # No later choice is cheaper by the token than the next, so fewer of this one only raise the bound.
                bound = spent + count * cost + uncovered * later[0].cost / later[0].capacity
                if bound >= best_cost or steps > _MAX_STEPS:
                    break
            counts[at] = count
            search(depth + 1, uncovered, spent + count * cost)
        counts[at] = 0

    search(0, need, Fraction(0))
    return best
