"""Words for the refusals that are about devices."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from gpuledger.cluster.claims import Constraint
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.usage import uses_by_device
from gpuledger.ledger.dra import holders_of
from gpuledger.ledger.entries import Holder
from gpuledger.ledger.wording import listing, number, plural
from gpuledger.placement.group import Explainer, Group, amount, nearest
from gpuledger.placement.holders import Held, cheapest_first, cheapest_relief
from gpuledger.placement.node_advice import describe, free_words
from gpuledger.placement.pending_claims import MAX_DEVICES_PER_CLAIM, DeviceRequest
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.selection.matching import selects
from gpuledger.selection.syntax import drivers_named, equalities, tokens


def _wants(group: Group) -> str:
    option: DeviceRequest = group.subject
    count = "all devices" if option.ask.wants_all else plural(option.ask.least_devices, "device")
    return f"Request {option.name} needs {count} of class {option.ask.device_class_name}"


def _offers(group: Group) -> list[Offer]:
    """The devices that dropped out at this step, on all of the group's nodes."""
    return [offer for refusal in group.refusals.values() for offer, _ in refusal.detail]


def _holders_of(group: Group, offer: Offer) -> list[Holder]:
    uses = uses_by_device(group.snapshot, offer.id.pool_id).get(offer.id.device, ())
    return [holder for use in uses for holder in holders_of(group.snapshot, use.claim)]


def _holders(group: Group, offers: Iterable[Offer]) -> str:
    return cheapest_first(group, (holder for offer in offers for holder in _holders_of(group, offer)))


def _no_class_device(group: Group) -> tuple[str, str]:
    inventory = group.pod_request.cluster.inventory
    message = f"These nodes have no device of class {group.subject}"
    selectors = group.snapshot.classes[group.subject].spec.selectors
    vendors = set(
        map(inventory.catalog.vendor_of_driver, drivers_named(each.cel.expression for each in selectors if each.cel))
    )
    for node in group.refusals:
        for vendor, cards in inventory.plugin_cards(node).items():
            if vendor in vendors:
                advice = f"Ask for {listing(cards.shares)} in the container's limits, or run the DRA driver there"
                return f"{message}; {node} offers its cards through a device plugin only", advice
    return message, "Add a node that has one, or check that the DRA driver runs"


def _no_match(group: Group) -> tuple[str, str]:
    option: DeviceRequest = group.subject
    offers = _offers(group)
    expression = next(each for each in option.own if not selects([each], offers[0]))
    # One side of an "or" need not be what fails.
    for name, wanted in equalities(expression) if "||" not in expression else ():
        values = {value for offer in offers if (value := _attribute(offer, name))}
        if values and wanted not in values:
            near = nearest(wanted, values)
            return f"No device there has {name} '{wanted}'; the nearest is '{near}'", f"Select '{near}'"
    capacities = [name for name in offers[0].device.capacity if name.rpartition("/")[2] in tokens(expression)]
    if capacities:
        name = capacities[0]
        most = max((o.device.capacity[name].value for o in offers if name in o.device.capacity), key=lambda q: q.value)
        return f"No device there passes `{expression}`; the most {name} is {most.text}", "Loosen the selector"
    read = [name for name in offers[0].device.attributes if name.rpartition("/")[2] in tokens(expression)]
    has = "; ".join(f"{name} is {listing(sorted({o.attribute(name) for o in offers} - {''}), most=3)}" for name in read)
    return f"No device there passes `{expression}`{'; their ' + has if has else ''}", "Loosen the selector"


def _attribute(offer: Offer, name: str) -> str:
    return next((each.text for key, each in offer.device.attributes.items() if key.rpartition("/")[2] == name), "")


def _selector_error(group: Group) -> tuple[str, str]:
    failure, offer = group.subject, group.detail
    message = (
        f"The selector `{failure.expression}` fails on {offer.id}: {failure.cause}. That keeps the pod off every node"
    )
    if key := re.search(r'no such key: "(.*)"', failure.cause):
        names = [name.rpartition("/")[2] for name in (*offer.device.attributes, *offer.device.capacity)]
        return (
            message,
            f"Guard it with has(...), or use one of that device's names: {', '.join(sorted(names)) or key[1]}",
        )
    return message, "Correct the selector"


def _too_small(group: Group) -> tuple[str, str]:
    asked = group.subject.ask.capacity.requests
    wanted = listing(f"{quantity.text} {name}" for name, quantity in asked.items()) or "the default share"
    sizes = {name: each.value for offer in _offers(group) for name, each in offer.device.capacity.items()}
    for offer in _offers(group):
        sizes |= {n: c.value for n, c in offer.device.capacity.items() if c.value.value > sizes[n].value}
    most = listing(f"{size.text} {name}" for name, size in sizes.items() if name in asked)
    if group.best.have:
        return (
            f"{_wants(group)} with {wanted}, and no node there has more than {group.best.have} that can give that",
            f"Ask for at most {group.best.have} in a pod" + (f", or for less: the rest have {most}" if most else ""),
        )
    return (
        f"{_wants(group)} with {wanted}, which is more than these have or their request policy allows",
        f"Ask for less: the largest has {most}"
        if most
        else f"Ask for a capacity that they have: {listing(sizes) or 'none'}",
    )


def _in_use(group: Group) -> tuple[str, str]:
    def held_on(_: str, refusal: Refusal) -> list[Held]:
        return [(holders, 1) for offer, _ in refusal.detail if (holders := _holders_of(group, offer))]

    node, short, held = cheapest_relief(group, held_on)
    smaller = f", or ask for {number(group.best.have)}" if group.best.have and not group.subject.ask.wants_all else ""
    return f"{_wants(group)}; {free_words(group)}", f"Free {number(short)} on {node}, from {held}{smaller}"


def _capacity_in_use(group: Group) -> tuple[str, str]:
    offer, (name, need, left) = max(
        (each for refusal in group.refusals.values() for each in refusal.detail),
        key=lambda each: each[1][2],
    )
    short_name, left = name.rpartition("/")[2], max(0, left)
    return (
        f"{_wants(group)} with {amount(name, need)} {short_name} each, and those that fall short have at most "
        f"{amount(name, left)} left",
        f"Free {amount(name, need - left)} on {offer.id}, from {_holders(group, [offer])}",
    )


def _partition_conflict(group: Group) -> tuple[str, str]:
    offer, key = group.detail[0]
    if isinstance(key, str):
        message = f"{_wants(group)}; {offer.id} is on the same card as {key}, which is held but no longer listed"
        return message, f"Free that, from {_holders(group, [replace(offer, id=offer.id._replace(device=key))])}"
    pool = group.pod_request.cluster.pool_state(offer.id.pool_id)
    rivals = [pool.pool.offers[name] for name in sorted({*pool.held, *pool.taken}) if name in pool.pool.offers]
    rivals = [each for each in rivals if key in dict(each.counters)]
    message = f"{_wants(group)}; {free_words(group)}. "
    message += f"{offer.id} is not allocated, but needs {key.counter} of {key.counter_set}"
    if not rivals:
        return f"{message}, and there is too little", "Ask for a smaller device"
    return (
        f"{message}, which {listing(each.id.device for each in rivals)} took",
        f"Free that, from {_holders(group, rivals)}",
    )


def _constraint_words(constraint: Constraint) -> str:
    return (
        f"the same {constraint.match_attribute}"
        if constraint.match_attribute
        else f"a different {constraint.distinct_attribute} each"
    )


def _constraint(group: Group) -> tuple[str, str]:
    if isinstance(group.subject, DeviceRequest):
        offer, constraint = group.detail[0]
        return (
            f"{_wants(group)} with {_constraint_words(constraint)}, an attribute that {offer.id} lacks",
            "Drop the constraint",
        )
    words = listing(map(_constraint_words, group.subject))
    return f"Enough devices are free, but not with {words}", "Free more devices, or drop the constraint"


def _share_asked(group: Group) -> str:
    return f"The pod asks for a share of {plural(group.best.need, 'card')}, in the way of {group.subject}"


def _cards_at_most(group: Group) -> str:
    return f"more than {group.best.have}" if group.best.have else "a card"


def _compete(group: Group) -> tuple[str, str]:
    message = "Each request could be met alone, but not all devices that the pod needs at once"
    if group.best.need:
        return f"{message}: they need {group.best.need} of the same {group.best.have}", f"Ask for {group.short} fewer"
    return f"{message}: they overlap or share a budget", "Ask for fewer or smaller devices"


EXPLAINERS: dict[str, Explainer] = {
    Code.CLAIM_UNUSABLE: lambda g: (g.subject, "Give the pod another claim"),
    Code.ALLOCATED_ELSEWHERE: lambda g: (
        f"Claim {g.subject} is already allocated, for {g.detail.only_node or describe(g.detail)}",
        "Make room for the pod there, or give it a claim of its own",
    ),
    Code.ALLOCATION_ERROR: lambda g: (
        f"Allocation fails, which keeps the pod off every node: {g.subject}",
        f"Ask for a count of at most {MAX_DEVICES_PER_CLAIM} in a claim",
    ),
    Code.SELECTOR_ERROR: _selector_error,
    Code.NO_DEVICE_OF_CLASS: _no_class_device,
    Code.NO_DEVICE_MATCHES: _no_match,
    Code.TOO_FEW_DEVICES: lambda g: (
        f"{_wants(g)}, and no node there has more than {g.best.have}",
        f"Ask for at most {g.best.have} in a pod",
    ),
    Code.DEVICE_TOO_SMALL: _too_small,
    Code.INCOMPLETE_POOL: lambda g: (
        f"{_wants(g)}, and pool {g.detail[0][1].id} is incomplete or invalid",
        "Wait for its driver to publish, or restart it",
    ),
    Code.DEVICE_TAINT: lambda g: (
        f"{_wants(g)}; {free_words(g)}, as {g.detail[0][0].id} has the taint {g.detail[0][1]}",
        "Mend the device, or tolerate the taint in the request",
    ),
    Code.DEVICES_IN_USE: _in_use,
    Code.CAPACITY_IN_USE: _capacity_in_use,
    Code.PARTITION_CONFLICT: _partition_conflict,
    Code.CONSTRAINT: _constraint,
    Code.REQUESTS_COMPETE: _compete,
    Code.SHARE_TOO_LARGE: lambda g: (
        f"{_share_asked(g)}, and no node there has {_cards_at_most(g)} that it accepts and that could give that much",
        "Ask for less, or for fewer cards",
    ),
    Code.SHARES_IN_USE: lambda g: (
        f"{_share_asked(g)}, and "
        + (
            f"no node there has {_cards_at_most(g)} with that much left" if g.short else "its containers do not all fit"
        ),
        f"Free a card on {g.node}, from {cheapest_first(g, g.detail)}",
    ),
    Code.ONE_UNIT_EACH: lambda g: (
        f"A container asks for {g.best.need} {g.subject}, and the plugin that shares these cards gives it only one",
        "Ask for one in each container, or use nodes that do not share their cards",
    ),
}
