"""When a job may evict another: reclaim between queues, and preemption inside one."""

from collections.abc import Callable, Hashable, Iterable

from gpuledger.cluster.quantity import Exact
from gpuledger.policy.node_pools import PREEMPT, RECLAIM
from gpuledger.policy.queues import CPU, GPU, MEMORY, RESOURCES, Amounts, MinimumRuntime, QueueState
from gpuledger.policy.quota import QueuedGang
from gpuledger.simulation.turns import Turn, saturation
from gpuledger.simulation.victims import EvictionPolicy


class Preemption:
    def __init__(self, turn: Turn) -> None:
        self._job = turn.job
        self.key: Hashable = turn.job.queue, turn.job.terms.priority

    def is_open(self, queues: Iterable[QueueState]) -> bool:
        return self._job.queue.lowest_priority < self._job.terms.priority

    def rank(self, victim: QueuedGang, held: Amounts) -> int | None:
        return 0 if victim.queue is self._job.queue and victim.terms.priority < self._job.terms.priority else None

    def minimum_runtime(self, victim: QueuedGang) -> MinimumRuntime | None:
        return victim.queue.preempt_after

    def holds_after(self, victims: Iterable[QueuedGang]) -> bool:
        return True

    def reason(self) -> str:
        return f"Preempted by {self._job.gang.key}, which has the higher priority {self._job.terms.priority}."


class Reclaim:
    def __init__(self, turn: Turn) -> None:
        self._job, self._asked = turn.job, turn.asked
        self._wanted = [each for each in RESOURCES if turn.asked.get(each)]
        # For the claimant's queue and each above it, the resources in which it stays inside its quota with this job.
        self._inside = {
            queue: frozenset(
                resource
                for resource in (*RESOURCES, *queue.quota)
                if queue.used[resource] + self._amount(resource) <= queue.quota_of(resource)
            )
            for queue in turn.job.queue.path
        }
        # Siblings that are inside their quotas take nothing from each other, and the same from everyone else.
        own = turn.job.queue
        side = own.path[1:] if self._inside[own].issuperset([*self._wanted, *own.quota]) else own
        self.key: Hashable = side, own.pool, tuple(self._wanted), tuple(self._inside.values())

    def is_open(self, queues: Iterable[QueueState]) -> bool:
        own = self._job.queue
        return all(own.used[each] + self._asked[each] <= own.fair_share[each] for each in self._wanted) and any(
            queue not in self._inside and any(queue.used[each] > quota for each, quota in queue.quota.items())
            for queue in queues
        )

    def rank(self, victim: QueuedGang, held: Amounts) -> int | None:
        if victim.queue is self._job.queue:
            return None
        ours, theirs = self._sides(victim.queue)
        contested = self._contested(held)
        inside = self._inside[ours]
        models = [each for each in held if each not in RESOURCES and each in theirs.quota] if GPU in contested else []
        if any(theirs.used[model] <= theirs.quota[model] for model in models):
            return None
        if any(model in inside for model in models):
            return 0
        above_quota = [each for each in contested if theirs.used[each] > theirs.quota_of(each)]
        is_owed = inside.issuperset(self._wanted)
        if not any(is_owed or theirs.used[each] > theirs.fair_share[each] for each in above_quota):
            return None
        # Of the queues on that side, those that have borrowed give back first.
        leaf = victim.queue
        return min(
            (leaf.used[each] <= leaf.fair_share[each]) + (leaf.used[each] <= leaf.quota_of(each)) for each in contested
        )

    def minimum_runtime(self, victim: QueuedGang) -> MinimumRuntime | None:
        """What a team has set counts against the other teams of its department, and not against other departments."""
        return victim.queue.reclaim_after and self._sides(victim.queue)[1].reclaim_after

    def holds_after(self, victims: Iterable[QueuedGang]) -> bool:
        own = self._job.queue
        return all(own.used[each] <= own.fair_share[each] for each in self._wanted) and all(
            ours.used[each] <= ours.fair_share[each] or saturation(ours, each) < saturation(theirs, each)
            for ours, theirs in {self._sides(victim.queue) for victim in victims}
            for each in self._contested(self._asked)
        )

    def reason(self) -> str:
        return f"Reclaimed for {self._job.gang.key}, because queue {self._job.queue.name} is below its fair share."

    def _amount(self, resource: str) -> Exact:
        """Any GPU that is asked for may turn out to be of a given model."""
        return self._asked.get(resource if resource in RESOURCES else GPU, 0)

    def _contested(self, held: Amounts) -> list[str]:
        """A queue that is inside its quota of GPUs does not lose them to another for using too much CPU."""
        if GPU in self._wanted and held.get(GPU):
            return [GPU]
        return [each for each in (CPU, MEMORY) if each in self._wanted and held.get(each)]

    def _sides(self, other: QueueState) -> tuple[QueueState, QueueState]:
        """The two queues at which the branches part."""
        pairs = zip(reversed(self._job.queue.path), reversed(other.path), strict=False)
        return next((ours, theirs) for ours, theirs in pairs if ours is not theirs)


# By the name of its action, in the order in which they are tried.
POLICIES: dict[str, Callable[[Turn], EvictionPolicy]] = {RECLAIM: Reclaim, PREEMPT: Preemption}
