"""Which groups are worth a simulation, when there are too many groups and pods to simulate them all.

Shares of a node are only added up here. That ranks groups well enough, and decides nothing about what fits.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpuledger.nodes.expanders import Expanders
from gpuledger.nodes.packing import ORDERINGS, Market, Option, shares_of
from gpuledger.nodes.seating import Shape
from gpuledger.nodes.waiting import Bundle
from gpuledger.policy.node_groups import NodeGroup

# Pods, summed over the groups that suit them.
_ALL_UP_TO = 500
_SHORTLIST = 2
_TOLERANCE = 1e-9


def best_offer(market: Market, expanders: Expanders, bundles: Sequence[Bundle]) -> Option | None:
    wanted = Counter(want.shape for bundle in bundles for want in bundle.wants)
    suited = {group: {s: n for s, n in wanted.items() if s in shapes} for group, shapes in market.suits.items()}
    groups = [group for group, pods in suited.items() if pods and market.room_for(group)[0] > 0]
    most = len(groups)
    if sum(sum(suited[group].values()) for group in groups) > _ALL_UP_TO:
        estimates = (_estimate(group, suited[group], market.room_for(group)[0]) for group in groups)
        groups, most = [each.groups[0] for each in sorted(estimates, key=expanders.key)], _SHORTLIST
    offers: list[Option] = []
    for group in groups:
        if len(offers) < most and (offer := market.offer([group], bundles)).nodes:
            offers.append(offer)
    return min(offers, key=expanders.key, default=None)


def _estimate(group: NodeGroup, wanted: Mapping[Shape, int], room: int) -> Option:
    option = Option([group], ORDERINGS[0], by_priority=False)
    shares = {shape: shares_of(shape, group) for shape in wanted}
    left = {
        shape: wanted[shape] for shape in sorted(wanted, key=lambda each: option.ordering(shares[each]), reverse=True)
    }
    has_cards = bool(group.template and group.template.gpus)
    while left and room:
        free, pattern = [1.0, 1.0, 1.0], {}
        for shape, count in left.items():
            fitting = (int(rest / share + _TOLERANCE) for rest, share in zip(free, shares[shape], strict=True) if share)
            if (taken := min([1 if shape.first.neighbours.apart else count, *fitting])) > 0:
                pattern[shape] = taken
                free = [rest - taken * share for rest, share in zip(free, shares[shape], strict=True)]
        if not pattern:
            break
        nodes = min(room, *(left[shape] // taken for shape, taken in pattern.items()))
        left = {shape: rest for shape, count in left.items() if (rest := count - nodes * pattern.get(shape, 0))}
        room -= nodes
        option.nodes[group] += nodes
        option.pod_count += nodes * sum(pattern.values())
        for at in range(0 if has_cards else 1, 3):
            option.unused[at] += nodes * free[at]
            option.total[at] += nodes
    return option
