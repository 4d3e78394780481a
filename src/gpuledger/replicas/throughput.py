"""How many tokens a second one replica can serve.

A server that is short of compute keeps a nearly empty cache until it tips over, so its cache says little of the room
that is left. Two things say more. What it served while its queue stayed long is its real limit. And before that, the
speed at which it writes each answer falls in a straight line as it serves more, which points to that limit.
"""

from math import log, log2
from statistics import fmean, linear_regression, median
from typing import NamedTuple

from gpuledger.replicas.memory import ReplicaMemory, SpeedSample, Traits
from gpuledger.replicas.roster import VariantReplicas
from gpuledger.replicas.verdict import Team, Verdict

# Samples are kept by their speed, in steps of this share, so that a long steady time does not push out the others.
_SPEED_STEP = 0.04
_LEAST_STEPS = 3
# The weight of a new sample within its step.
_SAMPLE_WEIGHT = 0.2
# A line is trusted up to this many times the most that a replica was seen to serve.
_REACH = 3


class RequestSize(NamedTuple):
    """Mean tokens."""

    prompt: float
    output: float

    @property
    def total(self) -> float:
        return self.prompt + self.output


def limits_of(
    team: Team,
    verdict: Verdict,
    size: RequestSize,
    unevenness: float,
    memory: ReplicaMemory,
    now: float,
    *,
    learns: bool,
) -> dict[VariantReplicas, float]:
    """For one replica of each variant. Empty while it is known of none."""
    # Reading a token costs far less than writing one, so a limit holds only for a like mix of the two.
    mix, known = log2(size.prompt / size.output), {}
    # The mix may lie on the edge between two classes.
    classes = sorted((round(mix) + step for step in (-1, 0, 1)), key=lambda each: abs(each - mix))[:2]
    for roster in team.rosters:
        variant = roster.variant
        keys = [Traits(str(variant.model), variant.role, variant.hardware, each) for each in classes]
        if learns:
            _learn(team, roster, keys[0], size, memory, now, unevenness)
        if learned := [table[key] for table in (memory.rates, memory.estimates) for key in keys if key in table]:
            known[roster] = fmean(learned[0].values)
    if not known:
        return {}
    per_token = min(rate / verdict.capacities[roster] for roster, rate in known.items())
    return {roster: known.get(roster, per_token * verdict.capacities[roster]) for roster in team.rosters}


def _learn(
    team: Team,
    roster: VariantReplicas,
    traits: Traits,
    size: RequestSize,
    memory: ReplicaMemory,
    now: float,
    unevenness: float,
) -> None:
    long_queue = team.settings.queue_length_threshold
    working = [each for each in roster.readings.values() if each.tokens_per_second and each.least_waiting is not None]
    if flat_out := [each.tokens_per_second or 0 for each in working if (each.least_waiting or 0) >= long_queue]:
        memory.learn(memory.rates, traits, max(1, fmean(flat_out)), now)
    steady = [each for each in working if each.token_seconds and (each.waiting or 0) < long_queue]
    if not steady:
        return
    speed = median(1 / (each.token_seconds or 1) for each in steady)
    # Most tokens are written while the load is high, so the speed is that of a higher load than the mean.
    served = unevenness * median(each.tokens_per_second or 0 for each in steady)
    samples, step = memory.speeds.setdefault(traits, {}), round(log(speed) / _SPEED_STEP)
    old = samples.get(step, SpeedSample(now, speed, served))
    samples[step] = SpeedSample(
        now, old.speed + _SAMPLE_WEIGHT * (speed - old.speed), old.served + _SAMPLE_WEIGHT * (served - old.served)
    )
    kv_tokens = median(each.kv_tokens or 0 for each in steady) * team.settings.kv_cache_threshold
    sequences = min(roster.variant.flags.sequences, max(1, kv_tokens / size.total) if kv_tokens else 2**31)
    sequences *= median(each.engines for each in steady)
    if limit := _limit_from(list(samples.values()), sequences * size.total / size.output):
        memory.learn_slowly(memory.estimates, traits, limit, now)


def _limit_from(samples: list[SpeedSample], batch_tokens: float) -> float | None:
    """Where the line meets a full batch, which serves `batch_tokens` for each token that one of its answers gains."""
    if len(samples) < _LEAST_STEPS:
        return None
    slope, at_standstill = linear_regression([each.speed for each in samples], [each.served for each in samples])
    if slope >= 0:
        return None
    most = max(each.served for each in samples)
    return min(at_standstill * batch_tokens / (batch_tokens - slope), _REACH * most)
