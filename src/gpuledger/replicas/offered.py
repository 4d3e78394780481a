"""`tokens` over time: size a model by the load that it is offered, once it is known what a replica can serve."""

from collections.abc import Mapping
from math import ceil, sqrt
from statistics import fmean

from gpuledger.replicas.forecast import Forecast, LoadHistory, LoadReading
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.replicas.roster import VariantReplicas
from gpuledger.replicas.settings import ModelSettings, Tuning
from gpuledger.replicas.throughput import RequestSize, limits_of
from gpuledger.replicas.tokens import cuts_for
from gpuledger.replicas.verdict import Team, Verdict

# These four were tuned in the simulation.
# A change of load takes about this long to be scraped and decided on.
_NOTICE_SECONDS = 30
# Replicas are enough if they could also clear the backlog in this time.
_DRAIN_SECONDS = 300
# Room is kept for one standard deviation of the requests that come in this time.
_CHANCE_SECONDS = 60
# A replica is removed only if the rest would be no fuller than this.
_KEPT_SHARE = 0.97


def by_offered_load(
    team: Team, verdict: Verdict, memory: ReplicaMemory, tuning: Tuning, now: float, *, learns: bool, is_only_team: bool
) -> Verdict:
    """`verdict` goes by the caches. It stands where there is no history, as with a single page of metrics."""
    readings = team.readings
    sizes = [(each.prompt_tokens, each.output_tokens) for each in readings if each.prompt_tokens and each.output_tokens]
    if not (sizes and any(each.tokens_per_second is not None for each in readings)):
        return verdict
    size = RequestSize(*map(fmean, zip(*sizes, strict=True)))
    history = memory.loads.setdefault((team.model, team.role), LoadHistory(tuning.peak_window))
    startup = max(memory.startup_seconds(roster.variant.ref) for roster in team.rosters)
    waiting = sum(each.waiting_now or 0 for each in readings) + team.backlog.size
    if learns:
        # A replica that has only just begun has no rate for the whole window.
        served = sum(each.tokens_per_second or 0 for each in readings if each.least_waiting is not None)
        unfinished = waiting + sum(each.running or 0 for each in readings)
        # A router does not say which role gets its requests.
        at_routers = team.backlog.offered if is_only_team else None
        reading = LoadReading(size.total, served, unfinished, at_routers, bool(waiting or team.backlog.refused))
        history.add(reading, now, startup + _NOTICE_SECONDS)
    limits = limits_of(team, verdict, size, history.unevenness(now), memory, now, learns=learns)
    if not limits or len(history) < 2 or (verdict.need and _is_throttling(team)):
        return verdict

    forecast = history.forecast(now, startup + _NOTICE_SECONDS, tuning.burst_memory)
    began = [memory.unready_since[r.variant.ref][key] for r in team.rosters for key in r.unready if key not in r.stuck]
    wait_seconds = max(0, startup - (now - min(began, default=now)))
    shortfall = max(0, forecast.offered - sum(roster.ready * each for roster, each in limits.items()))
    backlog = waiting * size.total + shortfall * wait_seconds
    demand = max(forecast.offered + max(forecast.growth, backlog / _DRAIN_SECONDS), forecast.bursts)
    demand += sqrt(demand * size.total / _CHANCE_SECONDS)
    return _sized(team, verdict, limits, demand, forecast, _words(team, limits, forecast, backlog, startup))


def _is_throttling(team: Team) -> bool:
    """Clients that wait for one answer before they ask again offer only what is served. Only the queues show more."""
    long_queue = team.settings.queue_length_threshold
    is_flat_out = all((each.least_waiting or 0) >= long_queue for each in team.readings)
    return is_flat_out and not any(roster.starting for roster in team.rosters)


def _sized(
    team: Team,
    by_caches: Verdict,
    limits: Mapping[VariantReplicas, float],
    demand: float,
    forecast: Forecast,
    words: str,
) -> Verdict:
    """In the caches' unit, so that the needs of two models can still be compared."""
    scale = max(by_caches.capacities.values()) / max(limits.values())
    capacities = {roster: max(1, round(each * scale)) for roster, each in limits.items()}
    # A cache that is as full as the default thresholds allow is at its server's limit. Lower ones keep more room.
    settings, usual = team.settings, ModelSettings()
    wanted = scale * demand * max(1, usual.scale_up_threshold / settings.scale_up_threshold)
    kept = max(wanted, scale * demand * usual.scale_down_boundary / settings.scale_down_boundary) / _KEPT_SHARE
    supply = sum(roster.reporting * each for roster, each in capacities.items())
    expected = sum((roster.ready + roster.starting) * each for roster, each in capacities.items())
    share = scale * forecast.offered / (supply or 1)
    verdict = Verdict(words, max(0, ceil(wanted - expected)), capacities, spare_tokens=max(0, supply - kept))
    verdict.demands = {r: share * len(r.readings) * capacities[r] for r in team.rosters if r.readings}

    worst_first = sorted(team.rosters, key=lambda r: (-r.variant.cost / capacities[r], capacities[r], r.variant.ref))
    best = worst_first[-1]
    # Bit by bit, the cheapest step would always be the smallest replica, and the sum of such steps is dear.
    if wanted > capacities[best] and best.variant.current < best.variant.most:
        verdict.need = capacities[best] * ceil(verdict.need / capacities[best])
    # A queue that never empties says that a limit may be wrong.
    if not (verdict.need or any(each.least_waiting for each in team.readings)):
        verdict.is_covered, verdict.cuts = wanted <= supply, cuts_for(worst_first, verdict)
    return verdict


def _words(team: Team, limits: Mapping[VariantReplicas, float], load: Forecast, backlog: float, startup: float) -> str:
    expected = sum((roster.ready + roster.starting) * each for roster, each in limits.items())
    words = f"it is offered {load.offered:,.0f} tokens a second"
    words += f", {load.offered / expected:.0%} of capacity" if expected else ""
    words += " with the replicas that are starting" if any(roster.starting for roster in team.rosters) else ""
    notes = {
        f", and bursts have lately reached {load.bursts:,.0f}": load.bursts - load.offered,
        f", and will have {load.offered + load.growth:,.0f} after the {startup:.0f} s of a start": load.growth,
        f", and has {backlog:,.0f} tokens to catch up on": backlog / _DRAIN_SECONDS,
    }
    note = max(notes, key=notes.__getitem__)
    return words + note if notes[note] > load.offered / 20 else words
