"""The tree of queues: what each may have, and what it has."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from gpuledger.catalog.vendor import names_model
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact, ratio, to_milli
from gpuledger.cluster.scheduling import Queue, exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import seconds_of
from gpuledger.ledger.charges import Cards
from gpuledger.ledger.wording import number, plural
from gpuledger.policy.node_pools import PoolSettings, pool_of, pool_words, settings_by_pool

GPU, CPU, MEMORY = RESOURCES = ("gpu", "cpu", "memory")
# What a Queue's figures are counted in: cards, millicores, and megabytes.
UNITS = {GPU: 1, CPU: 1, MEMORY: 10**6}
_MODEL = "model "
_NO_SHARD = PoolSettings()

# Cards, millicores and bytes; and cards again under each model that some queue names.
Amounts: TypeAlias = Mapping[str, Exact]
Bound: TypeAlias = Exact | float


class HoldCode(StrEnum):
    """The reason of a waiting pod's PodScheduled condition."""

    # Node autoscalers act on this one, so it is given only where more room would help.
    NO_ROOM = "Unschedulable"
    OVER_LIMIT = "OverLimit"
    OVER_QUOTA = "NonPreemptibleOverQuota"
    NO_QUEUE = "QueueDoesNotExist"
    INCOMPLETE = "GangIncomplete"
    UNSUPPORTED = "Unsupported"
    FAILED = "SchedulerError"
    WAITING = "WaitingForClaims"
    PREPARING = "Preparing"
    # These pass by themselves or are not ours to state, so no condition is written for them.
    GATED = "SchedulingGated"
    NOT_YET = "NotYet"


class Hold(NamedTuple):
    """Why a pod waits."""

    code: HoldCode
    message: str


class MinimumRuntime(NamedTuple):
    """How long a job is safe from eviction, and which field of which object says so."""

    seconds: float
    source: str


def _zeros() -> dict[str, Exact]:
    return defaultdict(int)


@dataclass(eq=False)
class QueueState:
    """A parent's figures cover its children."""

    name: str
    priority: int = 100
    created: str = ""
    pool: str = ""
    # What is absent has no bound.
    quota: dict[str, Exact] = field(default_factory=dict)
    limit: dict[str, Exact] = field(default_factory=dict)
    weight: dict[str, Exact] = field(default_factory=lambda: dict.fromkeys(RESOURCES, 1))
    # Its own, or else that of its nearest ancestor with one.
    preempt_after: MinimumRuntime | None = None
    reclaim_after: MinimumRuntime | None = None
    children: list["QueueState"] = field(default_factory=list)
    # Itself first, then its ancestors.
    path: tuple["QueueState", ...] = ()
    used: dict[str, Exact] = field(default_factory=_zeros)
    # The part of `used` that cannot be evicted.
    kept: dict[str, Exact] = field(default_factory=_zeros)
    asked: dict[str, Exact] = field(default_factory=_zeros)
    fair_share: dict[str, Exact] = field(default_factory=_zeros)
    # The part of its pool's capacity that it has held, where past usage counts.
    past_usage: Mapping[str, Exact] = field(default_factory=dict)
    # Among its own preemptible jobs.
    lowest_priority: float = math.inf

    def quota_of(self, resource: str) -> Bound:
        return self.quota.get(resource, math.inf)

    def charge(self, amounts: Amounts, sign: int, *, preemptible: bool) -> None:
        for queue in self.path:
            for resource, amount in amounts.items():
                queue.used[resource] += sign * amount
                if not preemptible:
                    queue.kept[resource] += sign * amount

    def refusal(self, amounts: Amounts, *, preemptible: bool, charged: bool = False) -> Hold | None:
        """Why it cannot take these amounts. With `charged`, they are in its figures already."""
        breach = self.breach(amounts, preemptible=preemptible, charged=charged)
        return _hold(breach) if breach else None

    def breach(self, amounts: Amounts, *, preemptible: bool, charged: bool = False) -> "Breach | None":
        for code in (HoldCode.OVER_LIMIT,) if preemptible else (HoldCode.OVER_QUOTA, HoldCode.OVER_LIMIT):
            for queue in self.path:
                bounds, totals = (queue.limit, queue.used) if code == HoldCode.OVER_LIMIT else (queue.quota, queue.kept)
                for resource, bound in bounds.items():
                    amount = amounts.get(resource, 0)
                    if amount > 0 and (before := totals[resource] - amount * charged) + amount > bound:
                        return Breach(code, queue, resource, bound, before, amount)
        return None


class Breach(NamedTuple):
    code: HoldCode
    queue: QueueState
    resource: str
    bound: Exact
    before: Exact
    amount: Exact


class Queues:
    """With no Queue in the cluster, work is in a queue that has no name and no bounds, and one more for each shard."""

    def __init__(self, snapshot: Snapshot) -> None:
        objects = snapshot.table(Queue)
        self._unread = snapshot.lacks("Queue")
        self._faults: dict[str, str] = {}
        self.pools = settings_by_pool(snapshot)
        self.by_name: dict[str, QueueState] = {}
        self.roots: list[QueueState] = []
        below = defaultdict(list)
        for _, queue in sorted(objects.items()):
            below[queue.spec.parent_queue].append(queue)
        todo: list[tuple[Queue, QueueState | None]] = [(queue, None) for queue in below[""]]
        for queue, parent in todo:
            try:
                state = self.by_name[queue.metadata.name] = _state(queue, parent, self.settings)
            except ValueError as error:
                self._faults[queue.metadata.name] = f"cannot be used: {error}"
                continue
            (parent.children if parent else self.roots).append(state)
            todo += [(child, state) for child in below[state.name]]
        for name in objects.keys() - self.by_name.keys() - self._faults.keys():
            self._faults[name] = f"cannot be used: its parent {objects[name].spec.parent_queue} is missing or unusable"
        # By the node pool of a shard, and under None for all other pools.
        self._nameless: dict[str | None, QueueState] = {}
        for pool, settings in () if objects or self._unread else ((None, _NO_SHARD), *self.pools.items()):
            state = self._nameless[pool] = QueueState("", preempt_after=_default_runtimes(settings)[0])
            state.path = (state,)
            self.roots.append(state)
        bounded = {each for state in self.by_name.values() for each in (*state.quota, *state.limit)}
        self.models = sorted(bounded - set(RESOURCES))

    @property
    def warnings(self) -> list[str]:
        of_shards = [warning for each in self.pools.values() for warning in each.warnings]
        return [f"Queue {name} {fault}" for name, fault in sorted(self._faults.items())] + of_shards

    def settings(self, pool: str) -> PoolSettings:
        return self.pools.get(pool, _NO_SHARD)

    def leaf(self, name: str, pool: str = "") -> QueueState | Hold:
        """A job that names no node pool is in that of its queue."""
        state = self._nameless.get(pool) or self._nameless.get(None) or self.by_name.get(name)
        if state and state.name and pool not in ("", state.pool):
            words = f"It is for {pool_words(pool)}, and its queue {name} is in {pool_words(state.pool)}."
            return Hold(HoldCode.NO_QUEUE, words)
        if state and not state.children:
            return state
        fault = self._faults.get(name) or ("could not be read" if self._unread else "does not exist")
        return Hold(HoldCode.NO_QUEUE, f"Its queue {name} {'has children, so it takes no jobs' if state else fault}.")

    def of_cards(self, cards: Cards) -> dict[str, Exact]:
        amounts = {GPU: sum(cards.values())}
        for resource in self.models:
            if held := sum(
                [share for model, share in cards.items() if names_model(resource.removeprefix(_MODEL), model)]
            ):
                amounts[resource] = held
        return amounts


def cpu_and_memory(pod: Pod) -> dict[str, Exact]:
    requests = pod.spec.effective_requests()
    return {CPU: to_milli(requests.get(CPU, 0)), MEMORY: math.ceil(requests.get(MEMORY, 0))}


def total(many: Iterable[Amounts]) -> dict[str, Exact]:
    summed = _zeros()
    for amounts in many:
        for resource, amount in amounts.items():
            summed[resource] += amount
    return summed


def _state(queue: Queue, parent: QueueState | None, settings_of: Callable[[str], PoolSettings]) -> QueueState:
    spec, metadata = queue.spec, queue.metadata
    if parent and pool_of(queue) not in ("", parent.pool):
        raise ValueError(f"its parent is in {pool_words(parent.pool)}")
    state = QueueState(
        metadata.name, spec.priority, metadata.creation_timestamp, parent.pool if parent else pool_of(queue)
    )
    state.path = (state, *(parent.path if parent else ()))
    for resource, unit in UNITS.items():
        stated = getattr(spec.resources, resource)
        state.weight[resource] = max(0, exact(stated.over_quota_weight))
        for bounds, bound in ((state.quota, exact(stated.quota)), (state.limit, exact(stated.limit))):
            bounds.update({resource: bound * unit} if bound >= 0 else {})
    for bounds, key in ((state.quota, "gpuledger/model-quota"), (state.limit, "gpuledger/model-limit")):
        for entry in filter(str.strip, metadata.annotations.get(key, "").split(",")):
            if not (match := re.fullmatch(r"\s*(\w[^=]*)=\s*(\d{1,9}(?:\.\d{1,9})?)\s*", entry, re.A)):
                raise ValueError(f"its annotation {key} must look like H100=8,L40S=4")
            bounds[_MODEL + match[1].strip().upper()] = exact(match[2])
    above = (parent.preempt_after, parent.reclaim_after) if parent else _default_runtimes(settings_of(state.pool))
    state.preempt_after = _runtime(state, "preemptMinRuntime", spec.preempt_min_runtime) or above[0]
    state.reclaim_after = _runtime(state, "reclaimMinRuntime", spec.reclaim_min_runtime) or above[1]
    return state


def _default_runtimes(pool: PoolSettings) -> tuple[MinimumRuntime | None, ...]:
    stated = {"preemptMinRuntime": pool.preempt_min_runtime, "reclaimMinRuntime": pool.reclaim_min_runtime}
    return tuple(
        MinimumRuntime(seconds, f"the {name} of SchedulingShard {pool.shard}") if seconds else None
        for name, seconds in stated.items()
    )


def _runtime(queue: QueueState, name: str, text: str) -> MinimumRuntime | None:
    seconds = seconds_of(text)
    if text and seconds is None:
        raise ValueError(f"its minimum runtime {text[:40]!r} is not a duration such as 90s")
    return None if seconds is None else MinimumRuntime(seconds, f"the {name} of queue {queue.name}")


def _hold(breach: Breach) -> Hold:
    code, state, resource, bound, before, amount = breach
    queue = state.name

    def words(value: Exact) -> str:
        if resource == MEMORY:
            return f"{number(ratio(value, UNITS[MEMORY]), 0)} MB of memory"
        if resource == CPU:
            return plural(ratio(value, 1000), "CPU")
        return plural(value, "GPU" if resource == GPU else f"{resource.removeprefix(_MODEL)} GPU")

    more = f"{words(before)} in use, and it needs {words(amount)}"
    if code == HoldCode.OVER_LIMIT:
        return Hold(code, f"Queue {queue} has a limit of {words(bound)}, with {more}.")
    return Hold(code, f"Work that is not preemptible must fit in queue {queue}'s quota of {words(bound)}, with {more}.")
