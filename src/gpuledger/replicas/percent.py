"""The `percent` analyzer: one replica at a time, by how much of the KV cache and the queue is left."""

from statistics import fmean

from gpuledger.ledger.wording import plural
from gpuledger.replicas.verdict import Team, Verdict, one_more

# So that 0.8 - 0.7 is neither more nor less than 0.1.
_DECIMALS = 9


def analyze_percent(team: Team) -> Verdict:
    settings = team.settings
    if starting := sum(roster.starting for roster in team.rosters):
        return Verdict(f"waiting for {plural(starting, 'replica')} to start")
    loads = [(server.kv_usage or 0, server.waiting or 0) for server in team.readings]
    easy = [
        each for each in loads if each[0] < settings.kv_cache_threshold and each[1] < settings.queue_length_threshold
    ]
    if not easy:
        return one_more(team, "every replica that reports is saturated")
    usage, queue = (fmean(values) for values in zip(*easy, strict=True))

    def has_spare(factor: float) -> bool:
        return (
            round(settings.kv_cache_threshold - usage * factor, _DECIMALS) >= settings.kv_spare_trigger
            and round(settings.queue_length_threshold - queue * factor, _DECIMALS) >= settings.queue_spare_trigger
        )

    words = f"the KV cache is {usage:.0%} full and the mean queue is {queue:.1f}"
    words += f", without {plural(len(loads) - len(easy), 'saturated replica')}" if len(easy) < len(loads) else ""
    if not has_spare(1):
        verdict = one_more(team, words)
        verdict.spare_kv = settings.kv_cache_threshold - usage
        return verdict
    verdict = Verdict(words, is_covered=True)
    if len(easy) > 1 and has_spare(len(easy) / (len(easy) - 1)) and not team.backlog.size:
        able = [
            roster
            for roster in team.rosters
            if roster.variant.current > max(roster.variant.least, roster.least_serving) and not roster.variant.is_paused
        ]
        if dearest := max(able, key=lambda roster: (roster.variant.cost, roster.variant.ref), default=None):
            verdict.cuts = {dearest: dearest.variant.current - 1}
    return verdict
