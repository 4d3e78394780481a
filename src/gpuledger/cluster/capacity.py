"""How much of a device's capacities a request would take."""

import math
from collections.abc import Mapping

from gpuledger.cluster.devices import Capacity, qualify
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.quantity import Exact, Quantity, ratio


def charges(offer: Offer, requests: Mapping[str, Quantity]) -> dict[str, Exact] | None:
    """What a request takes of each capacity, or None if even the unused device could not serve it.

    On a device that cannot be shared, a request is only a minimum size and everything is taken.
    """
    driver = offer.id.driver
    asked = {qualify(name, driver): amount.value for name, amount in requests.items()}
    taken = {}
    for name, capacity in offer.device.capacity.items():
        full_name = qualify(name, driver)
        amount = asked.pop(full_name, None)
        if offer.device.allow_multiple_allocations:
            charge = round_up(capacity, amount)
        else:
            charge = max(capacity.value.value, amount or 0)
        if charge is None or charge > capacity.value.value:
            return None
        taken[full_name] = charge
    return None if asked else taken


def round_up(capacity: Capacity, amount: Exact | None) -> Exact | None:
    """The charge for `amount` under the capacity's request policy, or None if the policy forbids it."""
    policy = capacity.request_policy
    if amount is None:
        return (policy.default if policy and policy.default else capacity.value).value
    if policy and policy.valid_values:
        return min((valid.value for valid in policy.valid_values if valid.value >= amount), default=None)
    if policy and (valid := policy.valid_range):
        least = valid.min.value if valid.min else 0
        amount = max(amount, least)
        if valid.step and valid.step.value:
            amount = least + math.ceil(ratio(amount - least, valid.step.value)) * valid.step.value
        if valid.max and amount > valid.max.value:
            return None
    return amount
