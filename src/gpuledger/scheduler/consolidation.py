"""Move running pods to open a gap, by `defrag`'s search. Each must have a place, and the claimant then fit."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.policy.moving import cost_of_moving
from gpuledger.policy.node_pools import CONSOLIDATION
from gpuledger.scheduler.cycle import Cycle
from gpuledger.scheduler.plan import PendingMove
from gpuledger.simulation.consolidation import Consolidator, Move
from gpuledger.simulation.profiles import Strategy
from gpuledger.simulation.requests import GangRequest
from gpuledger.simulation.turns import Turn

# A tenth of what `defrag` may spend, for each search.
_STEPS = 400
# So that a backlog cannot stall a pass: how many searches may fail in all, and for pods that differ only in size.
_MOST_FAILURES, _MOST_FAILURES_ALIKE = 16, 2
_RETRY_SECONDS = 30
# How long after a pod has gone its place is still kept.
_SUCCESSOR_SECONDS = 60


class Mover:
    """Made for one pass."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._consolidator = Consolidator(cycle.simulation, self._cost_of, cycle.victims.budgets)
        self._failures = Counter[Hashable]()

    def make_room(self, turn: Turn) -> list[Move] | None:
        """On success the pods are moved, and the claimant is placed."""
        cycle, job, most = self._cycle, turn.job, self._cycle.settings.most_moves
        shape = cycle.simulation.finder.shape(turn.pods[0])
        alike = shape.family, len(turn.pods)
        if (
            not (most and job.terms.preemptible and cycle.allows(CONSOLIDATION, job))
            or Strategy.SPREAD in (shape.profile.gpu_placement, shape.profile.cpu_placement)
            or cycle.now < cycle.not_consolidated.get(job.gang.key, 0)
            or self._failures.total() >= _MOST_FAILURES
            or self._failures[alike] >= _MOST_FAILURES_ALIKE
            or job.refusal(turn.asked)
            or not self._can_move_any
        ):
            return None
        found = self._consolidator.make_room(turn.request(cycle.simulation), most_moves=most, steps=_STEPS)
        if found.moves is None:
            self._failures[alike] += 1
            cycle.not_consolidated[job.gang.key] = cycle.now + _RETRY_SECONDS
            cycle.victims.obstacle = found.obstacle
        return found.moves

    @cached_property
    def _can_move_any(self) -> bool:
        return any(self._cost_of(pod) for job in self._cycle.accounts.jobs for pod in job.gang.bound)

    def _cost_of(self, pod: Pod) -> Sequence[float] | None:
        """A move ends a pod as any eviction does, so either minimum runtime holds against it."""
        cycle, job = self._cycle, self._cycle.accounts.job_of.get(pod.ref)
        if job is None or not (pod.metadata.owner and job.terms.preemptible) or pod.ref in cycle.untouchable:
            return None
        safe_for = max([each.seconds for each in (job.queue.preempt_after, job.queue.reclaim_after) if each], default=0)
        if safe_for and cycle.now < cycle.victims.started(job) + safe_for:
            return None
        snapshot = cycle.simulation.snapshot
        cost = None if GangRequest.of(snapshot, job.gang, [pod]).has_topology else cost_of_moving(snapshot, pod)
        return cost and (cost[0], job.terms.priority)


def pending_move(snapshot: Snapshot, pod: Pod, to: str, now: float) -> PendingMove:
    """For a pod that has just been evicted. Most owners make the next only once it has gone."""
    others = snapshot.pods_by_namespace[pod.metadata.namespace]
    siblings = frozenset(each.metadata.uid for each in others if each.metadata.owner == pod.metadata.owner)
    return PendingMove(pod, to, siblings, now + pod.spec.termination_grace_period_seconds + _SUCCESSOR_SECONDS)
