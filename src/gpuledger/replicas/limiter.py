"""Hand out new replicas one at a time, to the model that needs one most, and only where they can be placed."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from gpuledger.cluster.meta import Ref
from gpuledger.replicas.bookings import Booking, Bookings
from gpuledger.replicas.mix import VariantChoice, cheapest_mix
from gpuledger.replicas.quotas import Quotas
from gpuledger.replicas.roster import VariantReplicas, new_replica
from gpuledger.replicas.verdict import Team, Verdict


class Claim:
    """One team's growth: what it has been granted, and which variants were refused."""

    def __init__(self, team: Team, verdict: Verdict, *, keeps_minimums: bool) -> None:
        self.team, self.verdict = team, verdict
        self.bookings: dict[VariantReplicas, list[Booking]] = {roster: [] for roster in team.rosters}
        self.refusals: dict[VariantReplicas, str] = {}
        self._floors = {
            roster: max(0, roster.variant.least - roster.variant.current)
            if keeps_minimums and not roster.variant.is_paused
            else 0
            for roster in team.rosters
        }
        self._wanted = self._cheapest()

    @property
    def unmet(self) -> int:
        granted = sum(len(self.bookings[roster]) * each for roster, each in self.verdict.capacities.items())
        return max(0, self.verdict.need - granted)

    @property
    def is_below_minimum(self) -> bool:
        return any(len(self.bookings[each]) < min(floor, self._wanted[each]) for each, floor in self._floors.items())

    def next_variant(self) -> VariantReplicas | None:
        """A minimum comes first. Large replicas are the hardest to place, so they come before small ones."""
        short = [roster for roster, count in self._wanted.items() if len(self.bookings[roster]) < count]
        return max(short, key=lambda r: (len(self.bookings[r]) < self._floors[r], r.variant.gpus or 0), default=None)

    def step(self, room: Bookings, quotas: Quotas) -> None:
        roster = self.next_variant()
        assert roster is not None
        variant, bookings = roster.variant, self.bookings[roster]
        found = _objection(roster) or quotas.refusal(variant) or room.take(new_replica(variant, f"+{len(bookings)}"))
        if isinstance(found, Booking):
            bookings.append(found)
            quotas.charge(variant, 1)
            return
        # Without more of this variant, the cheapest set may have no use for some that were granted.
        self.refusals[roster] = found if isinstance(found, str) else found.cause
        self._wanted = self._cheapest()
        for each, granted in self.bookings.items():
            while len(granted) > self._wanted[each]:
                room.release(granted.pop())
                quotas.charge(each.variant, -1)

    def _cheapest(self) -> dict[VariantReplicas, int]:
        capacities = self.verdict.capacities
        wanted = {roster: min(floor, self._most(roster)) for roster, floor in self._floors.items()}
        need = self.verdict.need - sum(wanted[roster] * each for roster, each in capacities.items())
        if need > 0:
            choices = [
                VariantChoice(r.variant.cost, capacities[r], self._most(r) - wanted[r]) for r in self.team.rosters
            ]
            for roster, count in zip(self.team.rosters, cheapest_mix(need, choices), strict=True):
                wanted[roster] += count
        return wanted

    def _most(self, roster: VariantReplicas) -> int:
        variant = roster.variant
        if roster in self.refusals or variant.is_paused:
            return len(self.bookings[roster])
        return max(0, variant.most - variant.current)


def hand_out(claims: Sequence[Claim], room: Bookings, quotas: Quotas, *, by_tokens: bool) -> None:
    models: dict[Ref, list[Claim]] = defaultdict(list)
    for claim in claims:
        models[claim.team.model].append(claim)
    # A model with nothing to serve it needs a replica as much as any other does.
    largest = max((sum(claim.unmet for claim in each) for each in models.values()), default=0)

    def urgency(model: Ref) -> tuple[tuple[float, ...], Ref]:
        own = models[model]
        priority, is_waking = own[0].team.settings.priority, any(c.verdict.is_wake and c.unmet for c in own)
        unmet = largest if is_waking else sum(claim.unmet for claim in own)
        is_short = any(claim.is_below_minimum for claim in own)
        cheapest = min(float(roster.variant.cost) for claim in own for roster in claim.team.rosters)
        spare = min(claim.verdict.spare_kv for claim in own)
        return (-is_short, -priority * (unmet if by_tokens else 1), -is_waking, spare, cheapest), model

    heap = list(map(urgency, models))
    heapq.heapify(heap)
    while heap:
        _, model = heapq.heappop(heap)
        # Prefill is of no use without decode, so where GPUs are short both get a like share of their need.
        growing = [claim for claim in models[model] if claim.next_variant() and not _is_useless(claim, models[model])]
        if growing:
            max(growing, key=lambda c: (c.is_below_minimum, c.unmet / (c.verdict.need or 1))).step(room, quotas)
            heapq.heappush(heap, urgency(model))


def _is_useless(claim: Claim, of_model: list[Claim]) -> bool:
    is_waking_prefill = claim.verdict.is_wake and claim.team.role == "prefill"
    return is_waking_prefill and any(each.verdict.is_wake and each.unmet for each in of_model if each is not claim)


def _objection(roster: VariantReplicas) -> str:
    # One bad pod or node must not stop a variant, and a bad image must not take ever more GPUs.
    if roster.overdue > min(1, roster.ready):
        return "its last replicas have not become ready"
    shape = roster.variant.shape
    constraint = "" if shape.exclusive_topology else shape.hidden_constraint
    return constraint and f"cannot tell where it fits: gpuledger does not implement {constraint}"
