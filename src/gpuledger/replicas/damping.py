"""Time: how long a model has been quiet, and how long a target must hold before it is acted on."""

from collections import deque
from collections.abc import Sequence

from gpuledger.cluster.times import moment_of
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.replicas.roster import VariantReplicas
from gpuledger.replicas.settings import Tuning
from gpuledger.replicas.verdict import Team


def quiet_seconds(teams: Sequence[Team], memory: ReplicaMemory, now: float) -> float:
    """For how long all of a model's replicas are known to have had no request. Call it once in a pass."""
    rosters, model, backlog = [roster for team in teams for roster in team.rosters], teams[0].model, teams[0].backlog
    servers = {pod: server for roster in rosters for pod, server in roster.readings.items()}
    counts = {pod: server.requests for pod, server in servers.items() if server.requests is not None}
    # A counter that is still at 0 speaks for the whole life of its pod.
    births = [moment_of(pods[0].metadata.creation_timestamp) or now for r in rosters for pods in r.replicas.values()]
    since, earlier = memory.activity.get(model, (max(births, default=now), {}))
    is_idle = (
        0 < len(counts) == len(servers)
        and all(count == earlier.get(pod, 0) for pod, count in counts.items())
        and not any(server.running or server.waiting for server in servers.values())
        and not (any(backlog) or any(team.doubt for team in teams) or any(roster.starting for roster in rosters))
    )
    memory.activity[model] = (since := since if is_idle else now), counts
    return now - since if is_idle else -1


def damped(roster: VariantReplicas, target: int, memory: ReplicaMemory, tuning: Tuning, now: float) -> int:
    """Down only to the highest target of the last `down_delay`, and up to the lowest of the last `up_delay`."""
    current = roster.variant.current
    history = memory.targets.setdefault(roster.variant.ref, deque())
    # A count that is new to us, as at a start or after someone raised it, is given the full wait.
    if current > memory.counts.get(roster.variant.ref, -1):
        history.append((now, current))
    memory.counts[roster.variant.ref] = current
    history.append((now, target))
    while history[0][0] < now - max(tuning.up_delay, tuning.down_delay):
        history.popleft()
    if target <= current:
        return min(current, max(each for at, each in history if at >= now - tuning.down_delay))
    return max(current, min((each for at, each in history if at > now - tuning.up_delay), default=target))
