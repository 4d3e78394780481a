"""A check on `tokens` by what replicas get done.

A server that is short of compute keeps a nearly empty cache until it tips over. Its cache then says to remove replicas
that are needed, and its backlog says to add far more than are. What a replica served while its queue stayed long is its
real limit, so once that has been seen, it bounds both mistakes.
"""

from collections.abc import Mapping
from math import ceil, log2
from statistics import fmean

from gpuledger.replicas.memory import ReplicaMemory, Traits
from gpuledger.replicas.mix import VariantChoice, cheapest_mix
from gpuledger.replicas.roster import VariantReplicas
from gpuledger.replicas.verdict import Team, Verdict

# Replicas that are on their way are enough if they could clear the backlog in this time. Tuned in the simulation.
_DRAIN_SECONDS = 60


def by_throughput(
    team: Team,
    verdict: Verdict,
    targets: Mapping[VariantReplicas, int],
    memory: ReplicaMemory,
    now: float,
    *,
    learns: bool,
) -> dict[VariantReplicas, int]:
    """Counts between the current ones and the targets."""
    readings = team.readings
    sizes = [(each.prompt_tokens, each.output_tokens) for each in readings if each.prompt_tokens and each.output_tokens]
    # A model that is to go to zero has no demands.
    if not (sizes and verdict.demands and any(each.tokens_per_second for each in readings)):
        return dict(targets)
    prompt, output = map(fmean, zip(*sizes, strict=True))
    # Reading a token costs far less than writing one, so a limit holds only for a like mix of the two.
    limits = _limits(team, verdict, log2(prompt / output), memory, now, learns)
    if not limits:
        return dict(targets)
    served = sum(each.tokens_per_second or 0 for each in readings)
    backlog = (sum(each.waiting or 0 for each in readings) + team.backlog.size) * (prompt + output)
    needed = (served + backlog / _DRAIN_SECONDS) / team.settings.scale_down_boundary

    may_wait = any(roster.starting for roster in team.rosters)
    lows, highs = {}, {}
    for roster, target in targets.items():
        variant = roster.variant
        is_growing = target > variant.current
        lows[roster] = max(variant.current, min(target, variant.least)) if is_growing and may_wait else target
        highs[roster] = target if is_growing else max(target, min(variant.current - roster.withdrawable, variant.most))
    # A stuck replica serves nothing.
    working = {each: min(count, each.variant.current - len(each.stuck)) for each, count in lows.items()}
    supply = sum((working[each] + max(0, low - each.variant.current)) * limits[each] for each, low in lows.items())
    choices = [VariantChoice(each.variant.cost, limits[each], highs[each] - lows[each]) for each in lows]
    more = cheapest_mix(ceil(needed - supply), choices) if needed > supply else [0] * len(lows)
    return {roster: low + count for (roster, low), count in zip(lows.items(), more, strict=True)}


def _limits(
    team: Team, verdict: Verdict, mix: float, memory: ReplicaMemory, now: float, learns: bool
) -> dict[VariantReplicas, int]:
    """Tokens a second for one replica of each variant. Empty until one of them has been overloaded."""
    known = {}
    for roster in team.rosters:
        variant = roster.variant
        # The mix may lie on the edge between two classes.
        classes = sorted((round(mix) + step for step in (-1, 0, 1)), key=lambda each: abs(each - mix))[:2]
        keys = [Traits(str(variant.model), variant.role, variant.hardware, each) for each in classes]
        flat_out = [
            server.tokens_per_second
            for server in roster.readings.values()
            if server.tokens_per_second and (server.least_waiting or 0) >= team.settings.queue_length_threshold
        ]
        if flat_out and learns:
            memory.learn(memory.rates, keys[0], max(1, fmean(flat_out)), now)
        if learned := next(filter(None, map(memory.rates.get, keys)), None):
            known[roster] = fmean(learned.values)
    if not known:
        return {}
    per_token = min(rate / verdict.capacities[roster] for roster, rate in known.items())
    return {roster: ceil(known.get(roster, per_token * verdict.capacities[roster])) for roster in team.rosters}
