"""Choose devices for several requests at once, by backtracking.

Two things keep it short. Devices that no request or constraint can tell apart are tried once, and a state that has
failed is not entered again by another route.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gpuledger.cluster.devices import DeviceId
from gpuledger.cluster.quantity import Exact
from gpuledger.placement.funnel import Candidate, Funnel, room_left, selector_failure
from gpuledger.placement.pending_claims import MAX_DEVICES_PER_CLAIM
from gpuledger.placement.verdicts import Budget, Code, Refusal, cannot_tell

# Devices that a search on one node may look at before it draws on the budget. Real claims need a few hundred.
_FREE_STEPS = 2000


class Slot(NamedTuple):
    """One request: the position of its claim, and the options that could be met on their own."""

    claim: int
    options: Sequence[Funnel]


class Choice(NamedTuple):
    funnel: Funnel
    picks: tuple[Candidate, ...]


class _StopError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def without_search(slots: Sequence[Slot]) -> list[Choice] | None:
    """Nearly every real claim is one request for devices that do not affect each other, and any of them will do."""
    if len(slots) != 1 or not slots[0].options:
        return None
    funnel = slots[0].options[0]
    picks = tuple(funnel.candidates[: funnel.need])
    is_plain = not (funnel.refusal or funnel.option.constraints) and funnel.need <= MAX_DEVICES_PER_CLAIM
    return (
        [Choice(funnel, picks)]
        if is_plain and not any(e.offer.counters or e.failure is not None for e in picks)
        else None
    )


class Search:
    def __init__(self, slots: Sequence[Slot], budget: Budget, *, constrained: bool = True) -> None:
        self._slots = slots
        self._shared = budget
        self._budget = _FREE_STEPS + budget.steps
        self._constrained = constrained
        candidates = [each for slot in slots for funnel in slot.options for each in funnel.candidates]
        # Whether a failing selector matters depends on the order of the search, so then no short cut is taken.
        self._in_order = any(each.failure is not None for each in candidates)
        self._kinds = _kinds(slots)
        self._chosen: list[Choice] = []
        # By device, the claims that have picked it.
        self._users: dict[DeviceId, list[int]] = defaultdict(list)
        self._room = {each.offer.id: room_left(each.offer, each.state) for each in candidates if each.charges}
        self._drawn: dict[Hashable, Exact] = defaultdict(int)
        self._values: dict[tuple[int, int], list[frozenset[Hashable]]] = defaultdict(list)
        self._sizes: Counter[int] = Counter()
        self._failed: set[Hashable] = set()

    def run(self) -> list[Choice] | Refusal | None:
        """A choice for each slot, or None if there is no way."""
        try:
            stack = [self._choices(0)]
            while stack:
                if next(stack[-1], None) is None:
                    stack.pop()
                elif len(stack) == len(self._slots):
                    return self._chosen
                else:
                    stack.append(self._choices(len(stack)))
        except _StopError as stop:
            return stop.refusal
        finally:
            self._shared.steps = max(0, min(self._shared.steps, self._budget))
        return None

    def _choices(self, at: int) -> Iterator[bool]:
        """Yields with each choice for a slot in force."""
        claim, options = self._slots[at]
        state = self._state(at)
        if state in self._failed:
            return
        for funnel in options:
            if self._sizes[claim] + funnel.need <= MAX_DEVICES_PER_CLAIM:
                self._sizes[claim] += funnel.need
                for picks in self._combinations(claim, funnel, funnel.candidates, funnel.need):
                    self._chosen.append(Choice(funnel, picks))
                    yield True
                    self._chosen.pop()
                self._sizes[claim] -= funnel.need
        self._failed.add(state)

    def _combinations(
        self, claim: int, funnel: Funnel, candidates: list[Candidate], need: int
    ) -> Iterator[tuple[Candidate, ...]]:
        if not need:
            yield ()
            return
        self._budget -= len(candidates)
        if self._budget < 0:
            raise _StopError(cannot_tell("the search for devices ran out of steps"))
        if funnel.option.ask.wants_all:
            viable = self._next_of_all(claim, funnel, candidates[0])
        else:
            viable = [c for c in candidates if self._is_free(claim, funnel, c) and self._agrees(claim, funnel, c)]
            if not self._in_order and (len(viable) < need or self._too_few_values(funnel, viable, need)):
                return
        tried = set()
        for at, candidate in enumerate(viable):
            if candidate.failure is not None:
                raise _StopError(selector_failure(candidate.failure, candidate.offer))
            kind = self._kind_now(candidate.offer.id, claim)
            if kind not in tried:
                tried.add(kind)
                self._take(claim, funnel, candidate, 1)
                rest = candidates[1:] if funnel.option.ask.wants_all else viable[at + 1 :]
                for others in self._combinations(claim, funnel, rest, need - 1):
                    yield (candidate, *others)
                self._take(claim, funnel, candidate, -1)

    def _next_of_all(self, claim: int, funnel: Funnel, candidate: Candidate) -> list[Candidate]:
        if not self._is_free(claim, funnel, candidate):
            return []
        if not self._agrees(claim, funnel, candidate):
            cause = f"request {funnel.option.name} asks for all devices, and they break a constraint of its claim"
            raise _StopError(Refusal(Code.ALLOCATION_ERROR, cause, fatal=True))
        return [candidate]

    def _is_free(self, claim: int, funnel: Funnel, candidate: Candidate) -> bool:
        offer, state = candidate.offer, candidate.state
        users = self._users.get(offer.id)
        if candidate.charges is not None:
            room = self._room.get(offer.id, {})
            if any(amount > room[name] for name, amount in candidate.charges.items()):
                return False
            if users or offer.id.device in state.taken:
                return True
        elif users and (not funnel.option.ask.admin_access or claim in users):
            return False
        if candidate.failure is not None:
            return True
        pool = state.pool.id
        return all(
            amount <= max(0, state.counters.get(key, 0)) - self._drawn[pool, key] for key, amount in offer.counters
        )

    def _agrees(self, claim: int, funnel: Funnel, candidate: Candidate) -> bool:
        if self._constrained and candidate.failure is None:
            for (number, constraint), values in zip(funnel.option.constraints, candidate.values, strict=True):
                earlier = self._values[claim, number]
                if constraint.match_attribute and not values.intersection(*earlier):
                    return False
                if constraint.distinct_attribute and not all(map(values.isdisjoint, earlier)):
                    return False
        return True

    def _too_few_values(self, funnel: Funnel, viable: list[Candidate], need: int) -> bool:
        return self._constrained and any(
            constraint.distinct_attribute and len({each.values[at] for each in viable}) < need
            for at, (_, constraint) in enumerate(funnel.option.constraints)
        )

    def _take(self, claim: int, funnel: Funnel, candidate: Candidate, sign: int) -> None:
        offer = candidate.offer
        users = self._users[offer.id]
        if sign < 0:
            users.pop()
        # A shared device draws on its counters once, with its first share.
        if candidate.charges is None or not (users or offer.id.device in candidate.state.taken):
            for key, amount in offer.counters:
                self._drawn[candidate.state.pool.id, key] += sign * amount
        if sign > 0:
            users.append(claim)
        for name, amount in (candidate.charges or {}).items():
            self._room[offer.id][name] -= sign * amount
        for (number, _), values in zip(funnel.option.constraints, candidate.values, strict=True):
            if sign > 0:
                self._values[claim, number].append(values)
            else:
                self._values[claim, number].pop()

    def _kind_now(self, device: DeviceId, claim: int) -> Hashable:
        if self._in_order:
            return device
        users = self._users.get(device, [])
        if device in self._room:
            return self._kinds[device], tuple(self._room[device].values()), bool(users)
        return self._kinds[device], len(users), claim in users

    def _state(self, at: int) -> Hashable:
        """Equal for two states from which the remaining slots have the same chances."""
        claim = self._slots[at].claim
        self._budget -= len(self._users)
        used = Counter(self._kind_now(device, claim) for device, users in self._users.items() if users)
        values = frozenset((key, frozenset(each)) for key, each in self._values.items() if key[0] == claim and each)
        return at, self._sizes[claim], frozenset(used.items()), values


def _kinds(slots: Sequence[Slot]) -> dict[DeviceId, int]:
    """The same number for devices that every option would take in the same way."""
    traits: dict[DeviceId, list[Hashable]] = {}
    for at, slot in enumerate(slots):
        for funnel in slot.options:
            for each in funnel.candidates:
                offer = each.offer
                counters = offer.counters and (each.state.pool.id, offer.counters, offer.id.device in each.state.taken)
                charges = None if each.charges is None else tuple(each.charges.items())
                traits.setdefault(offer.id, [counters]).append((at, funnel.option, charges, each.values))
    numbers: dict[Hashable, int] = {}
    return {device: numbers.setdefault(tuple(found), len(numbers)) for device, found in traits.items()}
