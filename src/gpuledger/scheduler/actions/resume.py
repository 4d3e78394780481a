"""Finish what was begun: gangs that are partly bound or reserved go first, then pods for which room was made."""

from gpuledger.cluster.meta import Ref
from gpuledger.policy.quota import QueuedGang
from gpuledger.scheduler.cycle import Cycle
from gpuledger.scheduler.readiness import clear_leavers, is_reserved
from gpuledger.simulation.requests import Placed
from gpuledger.simulation.turns import Turn, next_turn


def run(cycle: Cycle) -> None:
    simulation, snapshot, waiting = cycle.simulation, cycle.simulation.snapshot, []
    fractions: list[Turn] = []

    def urgency(job: QueuedGang) -> int:
        pods = cycle.available[job].values()
        if any(is_reserved(snapshot, pod) for pod in pods) or (job.gang.bound and job.gang.lacking()):
            return 2
        return any(pod.status.nominated_node_name for pod in pods)

    def minimum(job: QueuedGang) -> Turn | None:
        return turn if (turn := cycle.next_turn(job)) and turn.is_minimum else None

    begun = [(level, job) for job in cycle.available if (level := urgency(job))]
    for level, job in sorted(begun, key=lambda each: (-each[0], -each[1].terms.priority, each[1].gang.key)):
        marked = {
            r: p for r, p in cycle.available[job].items() if p.status.nominated_node_name or is_reserved(snapshot, p)
        }
        while turn := next_turn(simulation, job, marked) or (level == 2 and minimum(job)) or None:
            for pod in turn.pods:
                marked.pop(pod.ref, None)
            if level == 1 and any(pod.asks_for_fraction for pod in turn.pods):
                fractions.append(turn)
            elif simulation.place_at(turn.pods, _nominations(turn)) or (
                level == 2 and isinstance(simulation.place(turn.request(simulation)), Placed)
            ):
                _bind(cycle, turn)
                continue
            else:
                waiting.append(turn)
            if turn.is_minimum:
                break
    waiting += _resume_fractions(cycle, fractions, waiting)
    if waiting:
        _keep_promises(cycle, waiting)


def _bind(cycle: Cycle, turn: Turn) -> None:
    cycle.bind(turn)
    cycle.untouchable.update(cycle.simulation.active[turn.job] if turn.is_minimum else (pod.ref for pod in turn.pods))


def _resume_fractions(cycle: Cycle, turns: list[Turn], waiting: list[Turn]) -> list[Turn]:
    """Returns those that wait. Where another pod does, a fraction could join the card that is being cleared for it."""
    simulation, left = cycle.simulation, []
    with simulation.trial():
        short = [turn for turn in turns if not simulation.place_at(turn.pods, _nominations(turn))]
    unsettled = {node for turn in (*waiting, *short) for node in _nominations(turn).values()}
    for turn in turns:
        if unsettled.isdisjoint(_nominations(turn).values()) and simulation.place_at(turn.pods, _nominations(turn)):
            _bind(cycle, turn)
        else:
            left.append(turn)
    return left


def _keep_promises(cycle: Cycle, waiting: list[Turn]) -> None:
    simulation = cycle.simulation
    with simulation.trial():
        clear_leavers(simulation, cycle.settings, cycle.now)
        promised = [turn for turn in waiting if simulation.place_at(turn.pods, _nominations(turn))]
    theirs = {node for turn in promised for node in _nominations(turn).values()}
    theirs |= {move.to for move in cycle.memory.moves if cycle.now < move.until}
    for turn in promised:
        # Room that has opened elsewhere in the meantime is as good, unless the gang is itself still to come.
        is_next = all(each.job is not turn.job for each in cycle.promised)
        if is_next and isinstance(simulation.place(turn.request(simulation), avoid=theirs), Placed):
            cycle.bind(turn)
        else:
            cycle.reservations.keep(turn, _nominations(turn))
            cycle.nominate(turn, _nominations(turn), "the pods that are terminating")
            cycle.promised.append(turn)


def _nominations(turn: Turn) -> dict[Ref, str]:
    return {pod.ref: pod.status.nominated_node_name for pod in turn.pods}
