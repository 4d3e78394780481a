"""Plan for the room that is coming free or that evictions could make. After this, nothing more may be bound."""

from collections.abc import Hashable, Mapping

from gpuledger.catalog import kai
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.times import moment_of
from gpuledger.ledger.wording import listing
from gpuledger.policy.queues import Hold, HoldCode
from gpuledger.policy.quota import QueuedGang
from gpuledger.scheduler.actions.finish_moves import keep_later_places
from gpuledger.scheduler.consolidation import Mover
from gpuledger.scheduler.cycle import IN_LINE, Cycle
from gpuledger.scheduler.plan import Clearance
from gpuledger.scheduler.readiness import clear_leavers
from gpuledger.simulation.eviction_policies import POLICIES
from gpuledger.simulation.requests import Placed
from gpuledger.simulation.turns import Turn, take_turns


def run(cycle: Cycle) -> None:
    if cycle.is_full or not cycle.unplaced:
        return
    simulation, accounts = cycle.simulation, cycle.accounts
    disturbed: set[QueuedGang] = set()
    obstacles: dict[Hashable, str] = {}

    mover, pending = Mover(cycle), {pod.ref for job in cycle.available for pod in job.gang.pending}

    def evict(victims: list[Pod], reason: str, claimants: list[Pod], destinations: Mapping[Ref, str]) -> list[Pod]:
        disturbed.update(accounts.job_of[pod.ref] for pod in victims)
        cycle.untouchable.update(destinations)
        cycle.displaced.update(pod.ref for pod in victims if pod.ref in pending)
        cycle.hold((pod for pod in victims if pod.ref in cycle.displaced), Hold(HoldCode.NOT_YET, reason))
        if running := [pod for pod in victims if pod.ref not in cycle.displaced]:
            cycle.clearances.append(Clearance(running, reason, claimants, destinations))
        return running

    def clear(turn: Turn) -> list[Pod] | None:
        """Returns the running pods that must go, or None if no action can make room."""
        if (moves := mover.make_room(turn)) is not None:
            reason = f"Moved to make room for {turn.job.gang.key}."
            return evict([each.pod for each in moves], reason, turn.pods, {pod.ref: to for pod, to in moves})
        for action, policy_for in POLICIES.items():
            policy = policy_for(turn)
            if cycle.allows(action, turn.job) and (victims := cycle.victims.make_room(turn, policy)) is not None:
                return evict(victims, policy.reason(), turn.pods, {})
        return None

    def serve(turn: Turn) -> Turn | None:
        job, terms = turn.job, turn.job.terms
        if job in disturbed:
            return None
        since = max(moment_of(terms.created) or 0, cycle.memory.evicted_at.get(job.gang.key, 0))
        is_delayed = cycle.now < since + terms.preemption_delay_seconds and terms.preemption_delay_seconds > 0
        may_evict = cycle.accounts.may_evict and terms.may_evict and not is_delayed
        if (likeness := (cycle.likeness(turn), terms.priority, may_evict)) not in obstacles:
            cycle.victims.obstacle = ""
            is_placed = isinstance(simulation.place(turn.request(simulation)), Placed)
            if (leaving := [] if is_placed else clear(turn) if may_evict else None) is not None:
                cycle.nominate(turn, simulation.nodes_of(turn.pods), listing((pod.ref for pod in leaving), most=2))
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
    keep_later_places(cycle)
    spared = _sharers_that_must_stay(cycle) - cycle.untouchable
    cycle.untouchable.update(spared)
    take_turns(simulation, cycle.first_turns(), serve)
    cycle.untouchable.difference_update(spared)


def _sharers_that_must_stay(cycle: Cycle) -> set[Ref]:
    """With sharing off, nothing would delete the reservation pods of their cards, or bind their successors."""
    is_off = cycle.settings.applies and cycle.settings.sharing is None
    by_node = cycle.simulation.snapshot.fractional_pods_by_node
    return {pod.ref for node in by_node for pod in by_node[node] if kai.groups(pod)} if is_off else set()
