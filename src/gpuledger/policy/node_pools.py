"""Node pools: parts of a cluster with queues and settings of their own, as KAI Scheduler's shards are."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import astuple

from gpuledger.cluster.meta import Object
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.scheduling import POOL_LABEL, SchedulingShard, ShardSpec, exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import moment_of, seconds_of

# Those that a shard can switch off.
ACTIONS = CONSOLIDATION, RECLAIM, PREEMPT, STALE_GANGS = ("consolidation", "reclaim", "preempt", "stalegangeviction")
_DAY_HOURS = {"d": 24, "w": 168}


class UsageWindow(NamedTuple):
    """Which of the past counts against a queue, and how much."""

    seconds: float
    # 0 for no decay.
    half_life_seconds: float
    # For a tumbling window, when one of them began. None for a sliding one.
    anchor: float | None
    k_value: Exact


class PoolSettings(NamedTuple):
    """The defaults are those of a pool that has no SchedulingShard."""

    shard: str = ""
    usage: UsageWindow | None = None
    preempt_min_runtime: float | None = None
    reclaim_min_runtime: float | None = None
    gpu_placement: str = ""
    cpu_placement: str = ""
    disabled: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()


def pool_of(obj: Object) -> str:
    """The default pool has no name."""
    return obj.metadata.labels.get(POOL_LABEL, "")


def pool_words(pool: str) -> str:
    return f"node pool {pool}" if pool else "the default node pool"


def settings_by_pool(snapshot: Snapshot) -> dict[str, PoolSettings]:
    """Of two shards for one pool, the first by name counts."""
    found: dict[str, PoolSettings] = {}
    for name, shard in sorted(snapshot.table(SchedulingShard).items()):
        if first := found.get(pool := shard.spec.partition_label_value):
            note = f"SchedulingShard {name} is not used, since {first.shard} is for the same node pool"
            found[pool] = first._replace(warnings=(*first.warnings, note))
        else:
            found[pool] = _settings(name, shard.spec)
    return found


def _settings(name: str, spec: ShardSpec) -> PoolSettings:
    faults = [f"{field} is not supported, and is passed over" for field in _unsupported(spec)]
    disabled = {action for action, part in spec.actions.items() if not part.enabled}
    runtimes = []
    for action, text in zip((PREEMPT, RECLAIM), astuple(spec.min_runtime), strict=True):
        runtimes.append(_seconds(text))
        if text and runtimes[-1] is None:
            faults.append(f"minRuntime {text[:40]!r} is not a duration such as 90s, so {action} evicts nothing")
            disabled |= {action, CONSOLIDATION}
    try:
        usage = _window(spec)
    except ValueError as error:
        usage = None
        faults.append(f"{error}, so past usage is not counted")
    gpu, cpu = (spec.placement_strategy.get(each, "") for each in ("gpu", "cpu"))
    warnings = tuple(f"SchedulingShard {name}: {fault}" for fault in faults)
    return PoolSettings(name, usage, runtimes[0], runtimes[1], gpu, cpu, frozenset(disabled), warnings)


def _unsupported(spec: ShardSpec) -> Iterator[str]:
    yield from (f"{name}.{key}" for name, keys in (("args", spec.args), ("plugins", spec.plugins)) for key in keys)
    yield from ["queueDepthPerAction"] if spec.queue_depth_per_action else []
    for action, part in spec.actions.items():
        if part.priority is not None or not (part.enabled or action in ACTIONS):
            yield f"actions.{action}" + ("" if part.priority is None else ".priority")
    yield from (f"placementStrategy {each}" for each in set(spec.placement_strategy.values()) - {"binpack", "spread"})


def _window(spec: ShardSpec) -> UsageWindow | None:
    if spec.usage is None or exact(spec.k_value) <= 0:
        return None
    params = spec.usage.usage_params
    if params.window_type not in ("sliding", "tumbling"):
        raise ValueError(f"windowType {params.window_type[:40]} is not supported")
    size, half_life = _seconds(params.window_size), _seconds(params.half_life_period or "0")
    if size is None or half_life is None or size < 1 or not (half_life == 0 or half_life >= 1):
        raise ValueError("windowSize or halfLifePeriod is not a duration such as 168h")
    anchor = moment_of(params.tumbling_window_start_time) if params.window_type == "tumbling" else None
    if params.window_type == "tumbling" and anchor is None:
        raise ValueError("a tumbling window needs tumblingWindowStartTime")
    return UsageWindow(size, half_life, anchor, exact(spec.k_value))


def _seconds(text: str) -> float | None:
    """KAI's docs also write days and weeks."""
    return seconds_of(re.sub(r"^(\d{1,6})([dw])", lambda found: f"{int(found[1]) * _DAY_HOURS[found[2]]}h", text))
