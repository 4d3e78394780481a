"""The `tokens` analyzer: demand and capacity in tokens of KV cache, so that unlike replicas can be compared."""

from collections.abc import Iterable, Sequence
from math import ceil, floor
from statistics import fmean, median
from typing import NamedTuple

from gpuledger.replicas.memory import ReplicaMemory, Traits
from gpuledger.replicas.roster import VariantReplicas
from gpuledger.replicas.verdict import Team, Verdict

# Stands for a cache whose size nothing tells. Any figure gives the right share of such a replica in use.
_NOMINAL_KV_TOKENS = 100_000
_BYTES_PER_TOKEN = 4
_DECIMALS = 6


class _Request(NamedTuple):
    """Mean tokens."""

    prompt: float
    output: float


def analyze_tokens(team: Team, memory: ReplicaMemory, now: float, *, learns: bool) -> Verdict:
    """With `learns`, the readings are new and go into the memory."""
    settings, readings = team.settings, team.readings
    typical = _Request(_mean(each.prompt_tokens for each in readings), _mean(each.output_tokens for each in readings))
    verdict, limits = Verdict(""), list[tuple[Traits, float]]()
    for roster in (each for each in team.rosters if each.readings):
        size = _cache_size(roster, memory)
        if size is None:
            team.doubt = team.doubt or f"{roster.variant.ref} does not report the size of its KV cache"
        capacities, verdict.demands[roster] = [], 0
        for server in roster.readings.values():
            kv_tokens, waiting = server.kv_tokens or size or _NOMINAL_KV_TOKENS, server.waiting or 0
            request = _Request(server.prompt_tokens or typical.prompt, server.output_tokens or typical.output)
            in_use, traits = round((server.kv_usage or 0) * kv_tokens), _traits(roster, request)
            verdict.demands[roster] += in_use + waiting * (request.prompt + request.output * (team.role != "prefill"))
            is_overloaded = waiting >= settings.queue_length_threshold and in_use > 0
            limits += [(traits, in_use)] if is_overloaded and size is not None else []
            limit = in_use if is_overloaded else _batch_limit(roster, request, memory) if size else None
            capacities.append(_capacity(team, kv_tokens, limit))
        verdict.capacities[roster] = floor(median(capacities))
        if learns and size:
            memory.learn_capacity(roster.variant.ref, verdict.capacities[roster], size, now)
    measured = dict(verdict.capacities)
    for roster in (each for each in team.rosters if not each.readings):
        verdict.capacities[roster] = _estimate(team, roster, typical, measured, memory)
    for traits, tokens in limits if learns else ():
        memory.learn(memory.limits, traits, tokens, now)

    demand = sum(verdict.demands.values()) + _at_router(team, typical)
    supply = sum(roster.reporting * each for roster, each in verdict.capacities.items())
    expected = sum((roster.ready + roster.starting) * each for roster, each in verdict.capacities.items())
    verdict.need = max(0, ceil(round(demand / settings.scale_up_threshold - expected, _DECIMALS)))
    verdict.spare_tokens = max(0, round(supply - demand / settings.scale_down_boundary, _DECIMALS))
    verdict.words = f"demand is {demand:,.0f} tokens"
    verdict.words += f", {demand / expected:.0%} of capacity" if expected else ""
    verdict.words += " with the replicas that are starting" if any(roster.starting for roster in team.rosters) else ""
    if not verdict.need:
        dearest = sorted(team.rosters, key=lambda r: (-r.variant.cost, verdict.capacities[r], r.variant.ref))
        verdict.is_covered, verdict.cuts = demand <= supply * settings.scale_up_threshold, cuts_for(dearest, verdict)
    return verdict


def _mean(values: Iterable[float | None]) -> float:
    return fmean([each for each in values if each is not None] or [0])


def _cache_size(roster: VariantReplicas, memory: ReplicaMemory) -> float | None:
    reported = [server.kv_tokens for server in roster.readings.values() if server.kv_tokens]
    learned = memory.capacities.get(str(roster.variant.ref))
    return median(reported) if reported else roster.variant.flags.kv_tokens or (learned and learned.values[1])


def _traits(roster: VariantReplicas, request: _Request) -> Traits:
    variant = roster.variant
    return Traits(str(variant.model), variant.role, variant.hardware, (request.output >= 100) + (request.output >= 500))


def _batch_limit(roster: VariantReplicas, request: _Request, memory: ReplicaMemory) -> float | None:
    """The tokens in use at which a queue builds up: as seen before, or else as the engine's flags imply."""
    if learned := memory.limits.get(_traits(roster, request)):
        return fmean(learned.values)
    if not request.output:
        return None
    flags = roster.variant.flags
    sequences = min(flags.batched_tokens * request.output / (request.prompt + request.output), flags.sequences)
    return sequences * (request.prompt + request.output / 2)


def _capacity(team: Team, kv_tokens: float, limit: float | None) -> int:
    by_memory = kv_tokens * team.settings.kv_cache_threshold
    return max(1, floor(round(min(by_memory, limit or by_memory), _DECIMALS)))


def _estimate(
    team: Team, roster: VariantReplicas, typical: _Request, measured: dict[VariantReplicas, int], memory: ReplicaMemory
) -> int:
    """For a variant with no replica that reports. If nothing is known, it is taken to be like the weakest."""
    variant = roster.variant
    if learned := memory.capacities.get(str(variant.ref)):
        return floor(learned.values[0])
    limit = _batch_limit(roster, typical, memory)
    if variant.flags.kv_tokens:
        return _capacity(team, variant.flags.kv_tokens, limit)
    alike = [each for other, each in measured.items() if other.variant.hardware == variant.hardware]
    guess = min(alike or measured.values())
    return max(1, floor(min(guess, limit or guess)))


def _at_router(team: Team, typical: _Request) -> float:
    backlog, hit_rate = team.backlog, _mean(each.hit_rate for each in team.readings)
    prompts = max(backlog.bytes / _BYTES_PER_TOKEN, backlog.size * typical.prompt) * (1 - hit_rate)
    return prompts + backlog.size * typical.output * (team.role != "prefill")


def cuts_for(rosters: Sequence[VariantReplicas], verdict: Verdict) -> dict[VariantReplicas, int]:
    """The spare tokens are taken from the variants in this order."""
    spare, capacities = verdict.spare_tokens, verdict.capacities
    counts = {roster: roster.variant.current for roster in rosters}
    for roster in rosters:
        others_serve = any(each.ready and counts[each] >= each.least_serving for each in counts if each is not roster)
        least = max(roster.variant.least, 0 if others_serve else roster.least_serving)
        if (cut := min(int(spare // capacities[roster]), counts[roster] - least)) > 0 and not roster.variant.is_paused:
            counts[roster] -= cut
            spare -= cut * capacities[roster]
    return {roster: count for roster, count in counts.items() if count < roster.variant.current}
