"""One variant's target, from its team's verdict and what it was granted, with the reason in words."""

from statistics import fmean

from gpuledger.ledger.wording import listing
from gpuledger.replicas.damping import damped
from gpuledger.replicas.limiter import Claim
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.replicas.plan import VariantPlan
from gpuledger.replicas.roster import VariantReplicas
from gpuledger.replicas.settings import Tuning


def rows_for(claim: Claim, memory: ReplicaMemory, tuning: Tuning, now: float) -> dict[VariantReplicas, VariantPlan]:
    rows = {}
    for roster in claim.team.rosters:
        target, action = _target(roster, claim)
        desired = damped(roster, target, memory, tuning, now)
        rows[roster] = _row(roster, claim, target, target if claim.verdict.is_wake else desired, action)
    return rows


def _row(roster: VariantReplicas, claim: Claim, target: int, desired: int, action: str) -> VariantPlan:
    variant, verdict, servers = roster.variant, claim.verdict, list(roster.readings.values())
    notes = [verdict.words, action, *(f"a replica {each}" for each in list(roster.stuck.values())[:1])]
    if roster in claim.refusals:
        notes.append(f"it cannot have {'more' if target > variant.current else 'another'}: {claim.refusals[roster]}")
    sizes = [(server.kv_usage or 0, server.kv_tokens) for server in servers if server.kv_tokens]
    utilization = fmean(server.kv_usage or 0 for server in servers) if servers else None
    if roster in verdict.demands:
        utilization = verdict.demands[roster] / len(servers) / verdict.capacities[roster]
    reason = "; ".join(filter(None, notes))
    return VariantPlan(
        name=str(variant.ref),
        model=variant.model.name,
        role=variant.role,
        current=variant.current,
        ready=roster.ready,
        target=target,
        desired=desired,
        gpus_per_replica=variant.gpus,
        shared_gpus=variant.sizing.shared,
        accelerator=variant.accelerator,
        cost=variant.cost,
        limited=roster in claim.refusals,
        reason=f"{reason[0].upper()}{reason[1:]}.",
        scaled_by=variant.actor,
        workload=f"{variant.target.kind}/{variant.target.metadata.name}",
        utilization=utilization,
        kv_tokens_used=round(sum(usage * size for usage, size in sizes)) if sizes else None,
        kv_tokens=round(sum(size for _, size in sizes)) if sizes else None,
        required_tokens=verdict.need if verdict.demands else None,
        spare_tokens=round(verdict.spare_tokens) if verdict.demands else None,
    )


def _target(roster: VariantReplicas, claim: Claim) -> tuple[int, str]:
    """With words for what is done."""
    variant, team, verdict, bookings = roster.variant, claim.team, claim.verdict, claim.bookings[roster]
    current = variant.current
    if variant.is_paused:
        return current, "it is paused or being deleted"
    if bookings:
        why = f"for its minimum of {variant.least}" if current < variant.least else "as the cheapest way to meet that"
        groups = listing(sorted({name for booking in bookings for name in booking.groups}))
        return current + len(bookings), f"adding {len(bookings)}, {why}" + (
            groups and f", counting on {groups} to grow"
        )
    enough = min(verdict.cuts.get(roster, current), current - roster.withdrawable * verdict.is_covered)
    enough = min(max(enough, variant.least), variant.most) if team.readings else current
    if enough < current:
        why = f", for its maximum of {variant.most}" if enough == variant.most else ""
        return (
            (current, f"none is removed while {team.doubt}")
            if team.doubt
            else (enough, f"removing {current - enough}{why}")
        )
    if verdict.need and roster not in claim.refusals:
        return current, "it is at its maximum" if current >= variant.most else "another variant grows at less cost"
    is_held_up = (verdict.spare_tokens or verdict.cuts) and 0 < current == variant.least
    return current, "it is at its minimum" if is_held_up else ""
