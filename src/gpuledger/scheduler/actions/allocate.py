"""Hand out the room that is free now. Nothing is evicted, and a job that does not fit is passed over."""

from collections.abc import Hashable
from itertools import islice

from gpuledger.cluster.pods import Pod
from gpuledger.policy.queues import Hold, HoldCode
from gpuledger.scheduler.cycle import IN_LINE, Cycle
from gpuledger.simulation.explain import reasons_for, shortfall
from gpuledger.simulation.requests import Placed, Unplaced
from gpuledger.simulation.surveyor import Surveyor
from gpuledger.simulation.turns import Turn, take_turns

_MOST_REASONS = 2
_NO_ROOM = Hold(HoldCode.NO_ROOM, "No node has room for it.")


def run(cycle: Cycle) -> None:
    simulation = cycle.simulation
    failures: dict[Hashable, Hold] = {}
    explained: dict[Hashable, str] = {}
    # Lone pods that found no room. They are explained last, when they can all share one survey of the cluster.
    unexplained: dict[Hashable, tuple[Unplaced, list[Pod]]] = {}

    def hold_for(unplaced: Unplaced, likeness: Hashable) -> Hold:
        """In the words of `why`. They are worked out once for each shape and occasion."""
        if unplaced.is_held_by_queue:
            return unplaced.hold
        if unplaced.refusal.code == "unsupported-fraction":
            first = reasons_for(simulation, unplaced)[0]
            return Hold(HoldCode.UNSUPPORTED, f"{first.message} {first.advice}")
        is_plain = unplaced.refusal.code == "shortfall" and not unplaced.placed and unplaced.area is None
        if is_plain and simulation.finder.shape(unplaced.pod).is_monotone:
            unexplained[likeness] = unplaced, []
            return _NO_ROOM
        if (key := (simulation.finder.key(unplaced.pod), unplaced.area, len(unplaced.placed))) not in explained:
            found = reasons_for(simulation, unplaced)[:_MOST_REASONS]
            explained[key] = " ".join(each.message for each in found)
        return Hold(HoldCode.NO_ROOM, f"{shortfall(unplaced)} {explained[key]}".strip())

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
            failures[likeness] = hold_for(found, likeness)
        # More nodes would not help a job that its queue cannot pay for.
        hold = job.refusal(turn.asked) or failures[likeness]
        cycle.hold(pods := list(cycle.available[job].values()) if turn.is_minimum else turn.pods, hold)
        if hold is _NO_ROOM:
            unexplained[likeness][1].extend(pods)
        cycle.unplaced.append(turn)
        return cycle.pass_over(turn)

    take_turns(simulation, cycle.first_turns(), serve)
    surveyor = Surveyor(simulation, closest_nodes=1)
    for unplaced, pods in unexplained.values():
        with simulation.question():
            found = islice(surveyor.summary(unplaced.pod).reasons, _MOST_REASONS) if pods else ()
            message = " ".join([shortfall(unplaced), *(each.message for each in found)]).strip()
        cycle.hold(pods, _NO_ROOM._replace(message=message or _NO_ROOM.message))
