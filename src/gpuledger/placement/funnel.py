"""Which of a node's devices one request could take, and at which step the others dropped out."""

from collections.abc import Hashable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuledger.cluster.capacity import charges
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.taints import first_untolerated
from gpuledger.placement.cluster_state import PoolState
from gpuledger.placement.pending_claims import NOT_IN_CLASS, SELECTED, DeviceRequest, unread
from gpuledger.placement.verdicts import Code, Refusal, cannot_tell
from gpuledger.selection.matching import Failure
from gpuledger.selection.taints import blocking_taints

# The steps in order, by the code of the refusal that each gives.
STEPS = (
    Code.NO_DEVICE_MATCHES,
    Code.DEVICE_TOO_SMALL,
    Code.INCOMPLETE_POOL,
    Code.DEVICE_TAINT,
    Code.DEVICES_IN_USE,
    Code.CAPACITY_IN_USE,
    Code.PARTITION_CONFLICT,
    Code.CONSTRAINT,
)
_SELECTOR, _SIZE, _POOL, _TAINT, _IN_USE, _CAPACITY, _COUNTERS, _ATTRIBUTE = range(len(STEPS))


class Candidate(Struct, gc=False):
    offer: Offer
    state: PoolState
    # What it would take of a shared device; None for one that it would take whole.
    charges: dict[str, Exact] | None = None
    # For each of the option's constraints, the values of the device's attribute.
    values: tuple[frozenset[Hashable], ...] = ()
    # In place of a device on which a selector fails. The failure counts only if the search comes to it.
    failure: Failure | None = None


class Funnel(NamedTuple):
    option: DeviceRequest
    candidates: list[Candidate]
    need: int
    # Why the request cannot be met even on its own, if that is so.
    refusal: Refusal | None


def funnel(snapshot: Snapshot, option: DeviceRequest, devices: list[tuple[PoolState, list[Offer]]]) -> Funnel:
    ask = option.ask
    candidates: list[Candidate] = []
    dropped: dict[int, list[tuple[Offer, object]]] = {}
    in_class = 0
    for state, offers in devices:
        if ask.wants_all and (state.pool.fault or not state.pool.complete):
            cause = f"request {option.name} asks for all devices while pool {state.pool.id} is incomplete or invalid"
            return Funnel(option, [], 1, Refusal(Code.ALLOCATION_ERROR, cause, fatal=True))
        for offer in offers:
            answer = option.selects(offer)
            if answer == NOT_IN_CLASS:
                continue
            in_class += 1
            if answer == SELECTED:
                if offer.slice.unread_fields and (doubt := _unread_in_device(offer)):
                    return Funnel(option, [], 1, doubt)
                found = _try(snapshot, option, offer, state)
                if isinstance(found, Candidate) and offer.id.device in state.blocked and not ask.admin_access:
                    if (held := state.blocked[offer.id.device]) is None:
                        cause = f"a held device of pool {state.pool.id} is no longer listed, and may overlap any other"
                        return Funnel(option, [], 1, cannot_tell(cause))
                    found = _COUNTERS, held
            elif not isinstance(answer, Failure):
                found = _SELECTOR, None
            elif ask.wants_all:
                return Funnel(option, [], 1, selector_failure(answer, offer))
            elif state.pool.fault or not state.pool.complete:
                found = _POOL, state.pool
            elif offer.id.device in state.held and not ask.admin_access:
                found = _IN_USE, None
            else:
                found = Candidate(offer, state, failure=answer)
            if isinstance(found, Candidate):
                candidates.append(found)
            else:
                dropped.setdefault(found[0], []).append((offer, found[1]))

    need = ask.least_devices
    if ask.wants_all:
        need = max(1, in_class - sum(len(dropped.get(step, ())) for step in (_SELECTOR, _SIZE)))
    is_met = len(candidates) >= need
    return Funnel(option, candidates, need, None if is_met else _shortfall(option, in_class, dropped, need))


def _try(snapshot: Snapshot, option: DeviceRequest, offer: Offer, state: PoolState) -> Candidate | tuple[int, object]:
    ask, device, name = option.ask, offer.device, offer.id.device
    taken = None
    if device.allow_multiple_allocations or ask.capacity.requests:
        if (taken := charges(offer, ask.capacity.requests)) is None:
            return _SIZE, None
        taken = taken if device.allow_multiple_allocations else None
    if state.pool.fault or not state.pool.complete:
        return _POOL, state.pool
    if (device.taints or snapshot.taint_rules) and (
        taint := first_untolerated(blocking_taints(snapshot, offer), ask.tolerations)
    ):
        return _TAINT, taint
    has_shares = name in state.taken
    # Admin access is excused from this step alone: kube-scheduler still wants capacity and counters for it.
    if not ask.admin_access and (name in state.held or (has_shares and taken is None)):
        return _IN_USE, None
    if taken and has_shares:
        left = room_left(offer, state)
        if short := next((key for key, amount in taken.items() if amount > left[key]), None):
            return _CAPACITY, (short, taken[short], left[short])
    if not has_shares:
        for key, amount in offer.counters:
            if amount > max(0, state.counters.get(key, 0)):
                return _COUNTERS, key
    values = []
    for _, constraint in option.constraints:
        values.append(_values(offer, constraint.match_attribute or constraint.distinct_attribute))
        if not values[-1]:
            return _ATTRIBUTE, constraint
    return Candidate(offer, state, taken, tuple(values))


def room_left(offer: Offer, state: PoolState) -> dict[str, Exact]:
    taken = state.taken.get(offer.id.device, {})
    return {name: total - taken.get(name, 0) for name, total in offer.capacities().items()}


def _shortfall(
    option: DeviceRequest, in_class: int, dropped: dict[int, list[tuple[Offer, object]]], need: int
) -> Refusal:
    """The first step that leaves too few devices. `have` is how many pass every step, or else are large enough."""
    if not in_class:
        return Refusal(Code.NO_DEVICE_OF_CLASS, option.ask.device_class_name)
    usable = in_class - sum(map(len, dropped.values()))
    left = in_class
    for step, code in enumerate(STEPS):
        left -= len(dropped.get(step, ()))
        if left < need and step == _SELECTOR and left:
            return Refusal(Code.TOO_FEW_DEVICES, option, left, need)
        if left < need:
            # Under `All`, no choice of devices could avoid a broken constraint, so kube-scheduler calls it an error.
            is_error = step == _ATTRIBUTE and option.ask.wants_all
            return Refusal(code, option, left if step == _SIZE else usable, need, dropped[step], fatal=is_error)
    raise AssertionError("a request that is met has no shortfall")


def _values(offer: Offer, name: str) -> frozenset[Hashable]:
    """A single value is a list of one. Values of different types are never equal."""
    domain, _, short_name = name.partition("/")
    attributes = offer.device.attributes
    found = attributes.get(name) or (attributes.get(short_name) if domain == offer.id.driver else None)
    if found is None:
        return frozenset()
    typed = {
        "string": found.strings or [found.string],
        "int": found.ints or [found.integer],
        "bool": found.bools or [found.boolean],
        "version": found.versions or [found.version],
    }
    return frozenset((kind, value) for kind, values in typed.items() for value in values if value is not None)


def _unread_in_device(offer: Offer) -> Refusal | None:
    at = offer.slice.spec.devices.index(offer.device)
    paths = offer.slice.unread_fields
    own = tuple(path for path in paths if path.startswith(f"spec.devices[{at}]") or not path.startswith("spec.devices"))
    return unread(replace(offer.slice, unread_fields=own))


def selector_failure(failure: Failure, offer: Offer) -> Refusal:
    if failure.unsupported:
        return cannot_tell(f"gpuledger cannot run the selector `{failure.expression}`: {failure.cause}")
    return Refusal(Code.SELECTOR_ERROR, failure, detail=offer, fatal=True)
