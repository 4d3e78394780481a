"""Allocate all of a pod's claims on one node, or none."""

from collections.abc import Sequence

from gpuledger.cluster.claims import DeviceResult
from gpuledger.cluster.devices import DeviceId
from gpuledger.cluster.pools import is_node
from gpuledger.cluster.quantity import Exact, Quantity
from gpuledger.placement.bounds import too_many, too_much
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.funnel import Candidate, Funnel, funnel, room_left
from gpuledger.placement.pending_claims import MAX_DEVICES_PER_CLAIM, DeviceRequest, PendingClaim
from gpuledger.placement.search import Choice, Search, Slot, without_search
from gpuledger.placement.verdicts import Budget, Code, Grant, Refusal

# The refusals of a request's options, from the one that got least far to the one that got furthest.
_PROGRESS = (Code.NO_DEVICE_OF_CLASS, Code.NO_DEVICE_MATCHES, Code.DEVICE_TOO_SMALL, Code.TOO_FEW_DEVICES)


def allocate(
    cluster: ClusterState,
    node: str,
    pending_claims: Sequence[PendingClaim],
    *,
    choosy: bool = True,
    best_room: int | None = None,
) -> tuple[Grant, ...] | Refusal:
    """With `choosy` off, any valid answer will do, which is quicker where only the verdict matters.

    A share goes on a card that has `best_room` thousandths free, if there is one, and else on the fullest.
    """
    devices = cluster.devices_at(node)
    options = {option for pending_claim in pending_claims for request in pending_claim.requests for option in request}
    funnels = {option: funnel(cluster.snapshot, option, devices) for option in options}
    claims = [
        [[funnels[option] for option in request] for request in pending_claim.requests]
        for pending_claim in pending_claims
    ]
    requests = [request for claim in claims for request in claim]
    if refusal := _error_before_search(claims):
        return refusal

    has_failures = any(each.failure is not None for found in funnels.values() for each in found.candidates)
    slots = []
    for at, claim in enumerate(claims):
        for request in claim:
            # A failing selector can be reached even in an option that has too few devices.
            viable = [f for f in request if not f.refusal or (has_failures and not f.option.ask.wants_all)]
            if not viable and not has_failures:
                return _furthest(request)
            slots.append(Slot(at, viable))
    if not has_failures:
        viable_options = [slot.options for slot in slots]
        if len(slots) > 1 and (counts := too_many(viable_options)):
            return Refusal(Code.REQUESTS_COMPETE, None, *counts)
        if not without_search(slots) and too_much(viable_options):
            return Refusal(Code.REQUESTS_COMPETE)
        if choosy:
            _put_best_first(cluster, node, list(funnels.values()), best_room)

    found = (without_search(slots) or Search(slots, cluster.budget).run()) if slots else []
    if found is None:
        return _why_not(slots, requests, cluster.budget)
    return found if isinstance(found, Refusal) else _grants(pending_claims, slots, found)


def _error_before_search(claims: list[list[list[Funnel]]]) -> Refusal | None:
    for claim in claims:
        for found in (each for request in claim for each in request):
            if found.refusal and (found.refusal.unsure or found.refusal.fatal):
                return found.refusal
        least = sum(min(each.need for each in request) for request in claim)
        if least > MAX_DEVICES_PER_CLAIM:
            cause = f"one claim asks for {least} devices, and Kubernetes allows {MAX_DEVICES_PER_CLAIM}"
            return Refusal(Code.ALLOCATION_ERROR, cause, fatal=True)
    return None


def _furthest(request: list[Funnel]) -> Refusal:
    refusals = [each.refusal for each in request if each.refusal]
    return max(refusals, key=lambda each: _PROGRESS.index(each.code) if each.code in _PROGRESS else len(_PROGRESS))


def _why_not(slots: list[Slot], requests: list[list[Funnel]], budget: Budget) -> Refusal:
    for request in requests:
        if all(each.refusal for each in request):
            return _furthest(request)
    constraints = [each for slot in slots for found in slot.options for _, each in found.option.constraints]
    if constraints and isinstance(Search(slots, budget, constrained=False).run(), list):
        return Refusal(Code.CONSTRAINT, tuple(dict.fromkeys(constraints)))
    return Refusal(Code.REQUESTS_COMPETE)


def _put_best_first(cluster: ClusterState, node: str, funnels: list[Funnel], best_room: int | None) -> None:
    """Healthy before ill, local before what other nodes could use, and parts of cards in use before whole cards."""
    if all(len(each.candidates) <= 1 for each in funnels):
        return
    ranks: dict[DeviceId, tuple[bool, bool, Exact, int]] = {}
    for number, card in enumerate(cluster.inventory.dra_cards(node)):
        states = [(entry, cluster.pool_state(entry.pool.id)) for entry in card.entries]
        is_untouched = not any(entry.offer.id.device in (*state.held, *state.taken) for entry, state in states)
        for entry in card.entries:
            ranks[entry.offer.id] = (bool(entry.about.illness), is_untouched, entry.share, number)

    def rank(candidate: Candidate) -> tuple[bool, bool, bool, bool, Exact, Exact, int]:
        offer = candidate.offer
        is_ill, is_untouched, share, card = ranks.get(offer.id, (False, True, 1, 0))
        left = room_left(offer, candidate.state) if candidate.charges else {}
        totals = offer.capacities() if left and best_room else {}
        is_best = totals and min(1000 * left[name] // (total or 1) for name, total in totals.items()) == best_room
        return is_ill, not is_node(offer.site), not is_best, is_untouched, share, sum(left.values()), card

    for found in funnels:
        if not found.option.ask.wants_all:
            found.candidates.sort(key=rank)


def _grants(pending_claims: Sequence[PendingClaim], slots: list[Slot], choices: list[Choice]) -> tuple[Grant, ...]:
    grants = []
    for at, pending_claim in enumerate(pending_claims):
        own = [choice for slot, choice in zip(slots, choices, strict=True) if slot.claim == at]
        results = tuple(_result(choice.funnel.option, pick) for choice in own for pick in choice.picks)
        ranks = tuple(
            request.index(choice.funnel.option) for request, choice in zip(pending_claim.requests, own, strict=True)
        )
        grants.append(Grant(pending_claim.link, results, ranks))
    return tuple(grants)


def _result(option: DeviceRequest, pick: Candidate) -> DeviceResult:
    return DeviceResult(
        *pick.offer.id,
        request=option.name,
        admin_access=option.ask.admin_access,
        share_id="" if pick.charges is None else "(new)",
        consumed_capacity={name: Quantity.of(amount) for name, amount in (pick.charges or {}).items()},
        tolerations=option.ask.tolerations,
    )
