"""Divide what there is among queues: by quota, then priority, then weight, level by level."""

from collections.abc import Sequence
from itertools import groupby

from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.policy.queues import UNITS, Amounts, QueueState

# With past usage, holding the odd card lowers a queue's offer. Without this lead it would lose it again in moments.
_LEAD_OF_HOLDER = ratio(1, 4)


def divide(roots: Sequence[QueueState], pool: Amounts, k_value: Exact = 0) -> None:
    """Fills in each queue's `fair_share`. `k_value` is how much their `past_usage` counts."""
    levels = [(roots, pool)]
    for siblings, amounts in levels:
        for resource in UNITS:
            for queue, share in _shares(siblings, resource, max(0, amounts[resource]), k_value).items():
                queue.fair_share[resource] = share
        levels += [(queue.children, queue.fair_share) for queue in siblings if queue.children]


def _shares(queues: Sequence[QueueState], resource: str, pool: Exact, k_value: Exact) -> dict[QueueState, Exact]:
    unit = UNITS[resource]
    demand = {queue: queue.used[resource] + queue.asked[resource] for queue in queues}
    demand = {queue: min(amount, queue.limit.get(resource, amount)) for queue, amount in demand.items()}
    shares = {queue: min(queue.quota.get(resource, pool), demand[queue]) for queue in queues}
    surplus = pool - sum(shares.values())
    # What rounding took from the last offer to each queue that is still hungry.
    discarded: dict[QueueState, Exact] = {}
    for _, level in groupby(sorted(queues, key=lambda queue: -queue.priority), lambda queue: queue.priority):
        hungry = [queue for queue in level if queue.weight[resource] and shares[queue] < demand[queue]]
        while hungry and surplus > 0:
            weights = _weights(hungry, resource, k_value)
            on_offer, all_weights, is_left_over = surplus, sum(weights.values()), False
            for queue in filter(weights.get, hungry):
                offer, wanted = ratio(on_offer * weights[queue], all_weights), demand[queue] - shares[queue]
                taken = wanted if wanted <= offer else offer // unit * unit
                is_left_over |= wanted < offer
                shares[queue] += taken
                surplus -= taken
                discarded[queue] = offer - taken
            hungry = [queue for queue in hungry if is_left_over and shares[queue] < demand[queue]]
    for queue in (each for each in discarded if k_value and each.used[resource] > shares[each]):
        discarded[queue] += _LEAD_OF_HOLDER * unit
    for queue in sorted(discarded, key=lambda each: (-each.priority, -discarded[each], each.created, each.name)):
        taken = max(0, min(unit, surplus, demand[queue] - shares[queue]))
        shares[queue] += taken
        surplus -= taken
    return shares


def _weights(queues: Sequence[QueueState], resource: str, k_value: Exact) -> dict[QueueState, Exact]:
    """A queue that has had more than its weight's part of the pool gets less, and one that has had less gets more."""
    if not k_value:
        return {queue: queue.weight[resource] for queue in queues}
    stated = sum(queue.weight[resource] for queue in queues)
    parts = {queue: ratio(queue.weight[resource], stated) for queue in queues}
    return {queue: max(0, part + k_value * (part - queue.past_usage.get(resource, 0))) for queue, part in parts.items()}
