"""Which groups are worth a simulation, when there are too many groups and pods to simulate them all.

Shares of a node are only added up here. That ranks groups well enough, and decides nothing about what fits.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuledger.policy.node_groups import NodeGroup
from gpuledger.simulation.estimator import Bundle, Estimator, Expansion
from gpuledger.simulation.node_supply import fractions_of
from gpuledger.simulation.shapes import PodShape

# Pods, summed over the groups that suit them. Plain pods are mostly counted, and any other is placed, which costs more.
_ALL_UP_TO = 500
_COST_OF_PLACING = 4
_SHORTLIST = 2
_TOLERANCE = 1e-9


def best_offer(
    estimator: Estimator, groups: Sequence[NodeGroup], bundles: Sequence[Bundle], key: Callable[[Expansion], Any]
) -> Expansion | None:
    """The one with the lowest key."""
    supply, wanted = estimator.supply, Counter(shape for bundle in bundles for shape in bundle.shapes)
    suited = {group: {s: n for s, n in wanted.items() if supply.suits(s, group)} for group in groups}
    groups = [group for group, pods in suited.items() if pods and supply.room_for(group)[0] > 0]
    placed = {shape for bundle in bundles if not bundle.is_plain for shape in bundle.shapes}
    costs = (n * (_COST_OF_PLACING if s in placed else 1) for group in groups for s, n in suited[group].items())
    if sum(costs) <= _ALL_UP_TO:
        return min(
            (offer for group in groups if (offer := estimator.offer([group], bundles)).nodes), key=key, default=None
        )
    offers: list[Expansion] = []
    for estimate in sorted((_estimate(group, suited[group], supply.room_for(group)[0]) for group in groups), key=key):
        # An estimate overlooks what is in the way, so a group seldom does better than its own.
        if len(offers) == _SHORTLIST or any(key(each) <= key(estimate) for each in offers):
            break
        if (offer := estimator.offer(estimate.groups, bundles)).nodes:
            offers.append(offer)
    return min(offers, key=key, default=None)


def _estimate(group: NodeGroup, wanted: Mapping[PodShape, int], room: int) -> Expansion:
    option = Expansion([group])
    shares = {shape: fractions_of(shape, group) for shape in wanted}
    left = {
        shape: wanted[shape] for shape in sorted(wanted, key=lambda each: option.ordering(shares[each]), reverse=True)
    }
    has_cards = bool(group.template and group.template.gpus)
    least = [min(column) - _TOLERANCE for column in zip(*shares.values(), strict=True)]
    while left and room:
        free, pattern = [1.0, 1.0, 1.0], {}
        for shape, count in left.items():
            cards, cpu, memory = shares[shape]
            if cpu > free[1] + _TOLERANCE or cards > free[0] + _TOLERANCE or memory > free[2] + _TOLERANCE:
                continue
            fitting = (int(rest / share + _TOLERANCE) for rest, share in zip(free, shares[shape], strict=True) if share)
            if (taken := min([1 if shape.first.neighbours.apart else count, *fitting])) > 0:
                pattern[shape] = taken
                free = [rest - taken * share for rest, share in zip(free, shares[shape], strict=True)]
                if any(rest < share for rest, share in zip(free, least, strict=True)):
                    break
        if not pattern:
            break
        nodes = min(room, *(left[shape] // taken for shape, taken in pattern.items()))
        for shape, taken in pattern.items():
            left[shape] -= nodes * taken
            if not left[shape]:
                del left[shape]
        room -= nodes
        option.nodes[group] += nodes
        option.pod_count += nodes * sum(pattern.values())
        for at in range(0 if has_cards else 1, 3):
            option.unused[at] += nodes * free[at]
            option.total[at] += nodes
    return option
