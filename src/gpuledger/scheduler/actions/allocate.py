"""Hand out the room that is free now. Nothing is evicted, and a job that does not fit is passed over."""

from collections.abc import Hashable

from gpuledger.policy.queues import Hold, HoldCode
from gpuledger.scheduler.cycle import IN_LINE, Cycle
from gpuledger.simulation.explain import reasons_for, shortfall
from gpuledger.simulation.requests import Placed, Unplaced
from gpuledger.simulation.turns import Turn, take_turns

_MOST_REASONS = 2


def run(cycle: Cycle) -> None:
    simulation = cycle.simulation
    failures: dict[Hashable, Hold] = {}
    explained: dict[Hashable, str] = {}

    def hold_for(unplaced: Unplaced) -> Hold:
        """In the words of `why`. They are worked out once for each shape and occasion."""
        if unplaced.is_held_by_queue:
            return unplaced.hold
        is_unsupported = unplaced.pod.asks_for_fraction
        if (key := (simulation.finder.key(unplaced.pod), unplaced.area, len(unplaced.placed))) not in explained:
            found = reasons_for(simulation, unplaced)[:_MOST_REASONS]
            explained[key] = " ".join(
                [*(each.message for each in found), *([found[0].advice] if is_unsupported else [])]
            )
        return Hold(
            HoldCode.UNSUPPORTED if is_unsupported else HoldCode.NO_ROOM,
            f"{shortfall(unplaced)} {explained[key]}".strip(),
        )

    def serve(turn: Turn) -> Turn | None:
        job = turn.job
        if cycle.is_full:
            cycle.hold(cycle.available[job].values(), IN_LINE)
            return None
        if (likeness := cycle.likeness(turn)) not in failures:
            request, setback = turn.request(simulation), cycle.memory.setbacks.get(job.gang.key)
            found = simulation.place(request, avoid=setback.nodes if setback else ())
            if setback and not isinstance(found, Placed):
                found = simulation.place(request)
            if isinstance(found, Placed):
                cycle.bind(turn)
                return cycle.next_turn(job)
            failures[likeness] = hold_for(found)
        # More nodes would not help a job that its queue cannot pay for.
        hold = job.refusal(turn.asked) or failures[likeness]
        cycle.hold(cycle.available[job].values() if turn.is_minimum else turn.pods, hold)
        cycle.unplaced.append(turn)
        return cycle.pass_over(turn)

    take_turns(simulation, cycle.first_turns(), serve)
