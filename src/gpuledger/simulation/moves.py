"""Which pods a scheduler with queues may move to open a gap, and for whom."""

from collections.abc import Sequence
from functools import cached_property

from gpuledger.cluster.pods import Pod
from gpuledger.policy.moving import cost_of_moving
from gpuledger.simulation.consolidation import Consolidation, Consolidator
from gpuledger.simulation.profiles import Strategy
from gpuledger.simulation.requests import GangRequest
from gpuledger.simulation.turns import Turn
from gpuledger.simulation.victims import Victims

DEFAULT_MOST_MOVES = 16
# A tenth of what `defrag` may spend, for each search.
_STEPS = 400


class QueuedMoves:
    def __init__(self, victims: Victims) -> None:
        self._victims, self._simulation = victims, victims.simulation
        self._consolidator = Consolidator(victims.simulation, self._cost_of, victims.budgets)

    def may_serve(self, turn: Turn) -> bool:
        profile = self._simulation.finder.shape(turn.pods[0]).profile
        is_packed = Strategy.SPREAD not in (profile.gpu_placement, profile.cpu_placement)
        return turn.job.terms.preemptible and is_packed and not turn.job.refusal(turn.asked) and self._can_move_any

    def make_room(self, turn: Turn, most_moves: float = DEFAULT_MOST_MOVES) -> Consolidation:
        """On success the pods are moved, and the claimant is placed."""
        return self._consolidator.make_room(turn.request(self._simulation), most_moves=most_moves, steps=_STEPS)

    @cached_property
    def _can_move_any(self) -> bool:
        return any(self._cost_of(pod) for job in self._victims.accounts.jobs for pod in job.gang.bound)

    def _cost_of(self, pod: Pod) -> Sequence[float] | None:
        """A move ends a pod as any eviction does, so either minimum runtime holds against it."""
        victims, snapshot, job = self._victims, self._simulation.snapshot, self._victims.accounts.job_of.get(pod.ref)
        if job is None or not (pod.metadata.owner and job.terms.preemptible) or pod.ref in victims.untouchable:
            return None
        safe_for = max([each.seconds for each in (job.queue.preempt_after, job.queue.reclaim_after) if each], default=0)
        if safe_for and victims.now < victims.started(job) + safe_for:
            return None
        cost = None if GangRequest.of(snapshot, job.gang, [pod]).has_topology else cost_of_moving(snapshot, pod)
        return cost and (cost[0], job.terms.priority)
