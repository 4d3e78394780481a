"""Count the cards that device plugins offer as extended resources."""

import math
from typing import NamedTuple

from gpuledger.catalog.vendor import PluginCards, Vendor
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.ledger.entries import Holding, Line, Tally, balanced
from gpuledger.ledger.findings import finding
from gpuledger.ledger.shares import CAPACITIES, CardUse
from gpuledger.ledger.sharing import by_capacity
from gpuledger.ledger.wording import listing, number, plural


class Held(NamedTuple):
    """What one pod holds of one extended resource."""

    pod: Pod
    resource: str
    amount: Exact


def count_units(
    node: Node, vendor: Vendor, cards: PluginCards, held: list[Held], model: str, *, alone: bool = True
) -> Tally:
    """Cards that the plugin does not name. Every resource in `held` is one that it offers.

    Unless the plugin is `alone` on the cards, holdings are left unscaled, for `merge` to scale once with the others.
    """
    tally = Tally()
    name = node.metadata.name
    line = f"{name} ({', '.join(cards.shares)})"
    shares: list[tuple[Pod, Exact]] = []
    offered: list[Exact] = []
    healthy: list[Exact] = []
    free: Exact = 0
    # Each unit that is held or ill may be on a card of its own.
    touched = 0
    for resource, share in cards.shares.items():
        units = node.units(resource)
        asked = sum([each.amount for each in held if each.resource == resource])
        scale = ratio(units.installed, asked) if alone and asked > units.installed else 1
        shares += [(each.pod, each.amount * share * scale) for each in held if each.resource == resource]
        offered.append(units.installed * share)
        healthy.append(units.healthy * share)
        free += max(0, units.healthy - asked) * share
        touched += math.ceil(asked) + units.installed - units.healthy
        if scale != 1:
            message = f"Pods hold {number(asked)} {resource}, but it has {units.installed}. The shares are scaled down."
            tally.findings.append(finding("overcommitted", "Node", name, message, node=name))
        if units.healthy < units.installed:
            message = (
                f"Its device plugin calls {units.installed - units.healthy} of {units.installed} {resource} unhealthy."
            )
            tally.findings.append(finding("unhealthy-device", "Node", name, message, node=name))

    allocated = sum([share for _, share in shares])
    if cards.overlapping:
        free = max(0, min(filter(None, healthy), default=0) - allocated)
    scale = ratio(cards.count, allocated) if alone and allocated > cards.count else 1
    if scale != 1:
        message = f"Through {listing(cards.shares)} pods hold {number(allocated)} of {plural(cards.count, 'card')}."
        tally.findings.append(
            finding("overcommitted", "Node", name, f"{message} The shares are scaled down.", node=name)
        )
    allocated = min(allocated, cards.count)
    free = min(free, cards.count - allocated)
    # So may each part of a card that no unit covers.
    uncovered = max(0, cards.count - (max(offered) if cards.overlapping else sum(offered)))
    touched += math.ceil(uncovered * math.lcm(*(share.denominator for share in cards.shares.values())))

    tally.lines.append(Line(line, vendor.name, model, balanced(cards.count, allocated, free), cards.exact))
    tally.holdings += [Holding(pod, share * scale, line) for pod, share in shares]
    tally.whole_free[model] = max(0, min(cards.count - touched, math.floor(free)))
    return tally


def count_shared(node: Node, vendor: Vendor, cards: PluginCards, uses: list[CardUse]) -> Tally:
    """Cards that a scheme shares out. A pod whose share of them is not recorded is left to the caller."""
    name, tally = node.metadata.name, Tally()
    for card, key, holders in uses:
        line, model = f"{name} ({card.id or f'card {key}'})", card.model or cards.model or vendor.unnamed_model
        division = by_capacity([parts for _, parts in holders], CAPACITIES)
        held = sum(division.parts)
        tally.lines.append(Line(line, vendor.name, model, balanced(1, held, 1 - held if card.healthy else 0), True))
        for (pod, _), part in zip(holders, division.parts, strict=True):
            tally.holdings.append(Holding(pod, part, line, card_id=card.id))
        tally.whole_free[model] += card.healthy and not held
        if division.exceeded:
            message = f"The shares of card {key} take more {division.exceeded} than it has."
            tally.findings.append(finding("overcommitted", "Node", name, message, node=name))
        if not card.healthy:
            message = f"Its device plugin calls {f'card {key}' if card.id else 'a card'} unhealthy."
            tally.findings.append(finding("unhealthy-device", "Node", name, message, node=name))
    return tally
