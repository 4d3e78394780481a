"""Plan for the room that is coming free or that evictions could make. After this, nothing more may be bound."""

from collections.abc import Callable, Hashable

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.times import moment_of
from gpuledger.ledger.wording import listing
from gpuledger.policy.node_pools import PREEMPT, RECLAIM
from gpuledger.policy.queues import Hold, HoldCode
from gpuledger.policy.quota import QueuedGang
from gpuledger.scheduler.cycle import IN_LINE, Cycle
from gpuledger.scheduler.eviction_policies import Preemption, Reclaim
from gpuledger.scheduler.plan import Clearance
from gpuledger.scheduler.readiness import clear_leavers
from gpuledger.simulation.requests import Placed
from gpuledger.simulation.turns import Turn, take_turns
from gpuledger.simulation.victims import EvictionPolicy

_POLICIES: dict[str, Callable[[Turn], EvictionPolicy]] = {RECLAIM: Reclaim, PREEMPT: Preemption}


def run(cycle: Cycle) -> None:
    if cycle.is_full or not cycle.unplaced:
        return
    simulation, accounts = cycle.simulation, cycle.accounts
    disturbed: set[QueuedGang] = set()
    obstacles: dict[Hashable, str] = {}

    def evict(victims: list[Pod], reason: str, claimants: list[Pod]) -> None:
        disturbed.update(accounts.job_of[pod.ref] for pod in victims)
        cycle.displaced.update(pod.ref for pod in victims if pod.ref in accounts.asks)
        cycle.hold((pod for pod in victims if pod.ref in cycle.displaced), Hold(HoldCode.NOT_YET, reason))
        if running := [pod for pod in victims if pod.ref not in cycle.displaced]:
            cycle.clearances.append(Clearance(running, reason, claimants))

    def serve(turn: Turn) -> Turn | None:
        job, terms = turn.job, turn.job.terms
        if job in disturbed:
            return None
        since = max(moment_of(terms.created) or 0, cycle.memory.evicted_at.get(job.gang.key, 0))
        is_delayed = cycle.now < since + terms.preemption_delay_seconds and terms.preemption_delay_seconds > 0
        may_evict = cycle.may_evict and terms.may_evict and not is_delayed
        if (likeness := (cycle.likeness(turn), terms.priority, may_evict)) not in obstacles:
            cycle.victims.obstacle = ""
            victims: list[Pod] | None = [] if isinstance(simulation.place(turn.request(simulation)), Placed) else None
            for action, policy_for in _POLICIES.items() if may_evict and victims is None else ():
                policy = policy_for(turn)
                if cycle.allows(action, job) and (victims := cycle.victims.make_room(turn, policy)) is not None:
                    evict(victims, policy.reason(), turn.pods)
                    break
            if victims is not None:
                leavers = listing((pod.ref for pod in victims if pod.ref not in cycle.displaced), most=2)
                cycle.nominate(turn, simulation.nodes_of(turn.pods), leavers)
                return cycle.next_turn(job)
            obstacle = cycle.victims.obstacle
            obstacles[likeness] = obstacle and f" Nothing is evicted for it, because {obstacle}."
        note = " Its preemption delay has not passed." if is_delayed else obstacles[likeness]
        for pod in turn.pods if note else ():
            hold = cycle.holds.get(pod.ref, IN_LINE)
            cycle.holds[pod.ref] = hold._replace(message=hold.message + note)
        return cycle.pass_over(turn)

    cycle.start_over()
    clear_leavers(simulation, cycle.settings, cycle.now)
    for turn in cycle.promised:
        simulation.place_at(turn.pods, cycle.nominated)
    take_turns(simulation, cycle.first_turns(), serve)
