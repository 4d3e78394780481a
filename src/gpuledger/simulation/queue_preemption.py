"""Whom a scheduler with queues would evict for new jobs: by moving pods, by reclaim or by preemption, in that order."""

from collections import defaultdict
from functools import partial

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.policy.node_pools import CONSOLIDATION, RECLAIM
from gpuledger.policy.queues import RESOURCES
from gpuledger.policy.quota import QueueAccounts, QueuedGang
from gpuledger.simulation.eviction_policies import POLICIES
from gpuledger.simulation.moves import QueuedMoves
from gpuledger.simulation.requests import Placed
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.turns import Turn, next_turn, share_out, take_turns
from gpuledger.simulation.victims import Victims


def preempt_in_queues(simulation: Simulation, pods: list[Pod], now: float) -> list[Pod] | None:
    """For pods that have been submitted to one scheduler. On success the victims are evicted and the pods placed."""
    name, mark = pods[0].spec.scheduler_name, simulation.mark()
    accounts, waiting = simulation.accounts.get(name), defaultdict[QueuedGang, dict[Ref, Pod]](dict)
    if not (accounts and accounts.may_evict) or any(pod.ref not in accounts.job_of for pod in pods):
        return None
    for pod in pods:
        waiting[accounts.job_of[pod.ref]][pod.ref] = pod
    for job, own in waiting.items():
        job.ask(asked := accounts.asked_by(own.values()))
        simulation.on_undo(partial(job.ask, asked, -1))
    share_out(simulation, name)
    simulation.evict_terminating(now)
    simulation.charge_queues()
    search = _Search(simulation, accounts, now)

    def serve(turn: Turn) -> Turn | None:
        if not search.place(turn):
            return None
        for pod in turn.pods:
            del waiting[turn.job][pod.ref]
        return next_turn(simulation, turn.job, waiting[turn.job])

    take_turns(simulation, filter(None, (next_turn(simulation, job, own) for job, own in waiting.items())), serve)
    if any(waiting.values()) or not search.evicted:
        simulation.undo(mark)
        return None
    return search.evicted


class _Search:
    def __init__(self, simulation: Simulation, accounts: QueueAccounts, now: float) -> None:
        self._simulation = simulation
        self._victims = Victims(simulation, accounts, set(simulation.placed), now)
        self._moves = QueuedMoves(self._victims)
        self._has_failed = False
        self.evicted: list[Pod] = []

    def place(self, turn: Turn) -> bool:
        """One failure is the answer, so nothing is tried after it."""
        if self._has_failed:
            return False
        is_placed = isinstance(self._simulation.place(turn.request(self._simulation)), Placed)
        leaving = [] if is_placed else self._make_room(turn) if turn.job.terms.may_evict else None
        self._has_failed = leaving is None
        self.evicted += leaving or []
        self._victims.untouchable.update(pod.ref for pod in (*turn.pods, *(leaving or ())))
        return not self._has_failed

    def _make_room(self, turn: Turn) -> list[Pod] | None:
        job = turn.job
        disabled = set(job.pool_settings.disabled)
        is_in_quota = all(q.used[r] + turn.asked[r] <= q.quota_of(r) for q in job.queue.path for r in RESOURCES)
        if job.pool_settings.usage and not is_in_quota:
            # Its share above its quota depends on a history that only the scheduler has.
            disabled.add(RECLAIM)
        may_move = CONSOLIDATION not in disabled and self._moves.may_serve(turn)
        if may_move and (moves := self._moves.make_room(turn).moves) is not None:
            return [each.pod for each in moves]
        tries = (self._victims.make_room(turn, policy(turn)) for key, policy in POLICIES.items() if key not in disabled)
        return next((found for found in tries if found is not None), None)
