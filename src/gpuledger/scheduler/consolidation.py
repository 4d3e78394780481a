"""Move running pods to open a gap, by `defrag`'s search. Each must have a place, and the claimant then fit."""

from collections import Counter
from collections.abc import Hashable

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.policy.node_pools import CONSOLIDATION
from gpuledger.scheduler.cycle import Cycle
from gpuledger.scheduler.plan import PendingMove
from gpuledger.simulation.consolidation import Move
from gpuledger.simulation.moves import QueuedMoves
from gpuledger.simulation.turns import Turn

# So that a backlog cannot stall a pass: how many searches may fail in all, and for pods that differ only in size.
_MOST_FAILURES, _MOST_FAILURES_ALIKE = 16, 2
_RETRY_SECONDS = 30
# How long after a pod has gone its place is still kept.
SUCCESSOR_SECONDS = 60


class Mover:
    """Made for one pass."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._moves = QueuedMoves(cycle.victims)
        self._failures = Counter[Hashable]()

    def make_room(self, turn: Turn) -> list[Move] | None:
        """On success the pods are moved, and the claimant is placed."""
        cycle, job, most = self._cycle, turn.job, self._cycle.settings.most_moves
        alike = cycle.simulation.finder.shape(turn.pods[0]).family, len(turn.pods)
        if (
            not (most and cycle.allows(CONSOLIDATION, job))
            or cycle.now < cycle.not_consolidated.get(job.gang.key, 0)
            or self._failures.total() >= _MOST_FAILURES
            or self._failures[alike] >= _MOST_FAILURES_ALIKE
            or not self._moves.may_serve(turn)
        ):
            return None
        found = self._moves.make_room(turn, most)
        if found.moves is None:
            self._failures[alike] += 1
            cycle.not_consolidated[job.gang.key] = cycle.now + _RETRY_SECONDS
            cycle.victims.obstacle = found.obstacle
        return found.moves


def pending_move(snapshot: Snapshot, pod: Pod, to: str, now: float) -> PendingMove:
    """For a pod that has just been evicted. Most owners make the next only once it has gone."""
    others = snapshot.pods_by_namespace[pod.metadata.namespace]
    siblings = frozenset(each.metadata.uid for each in others if each.metadata.owner == pod.metadata.owner)
    return PendingMove(pod, to, siblings, now + pod.spec.termination_grace_period_seconds + SUCCESSOR_SECONDS)
