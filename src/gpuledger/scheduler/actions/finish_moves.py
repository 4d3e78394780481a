"""Give each pod that was moved the place that was found for it, and keep that place until its successor can start."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import POOL_LABEL
from gpuledger.policy.queues import Hold, HoldCode
from gpuledger.scheduler.consolidation import SUCCESSOR_SECONDS
from gpuledger.scheduler.cycle import Cycle
from gpuledger.scheduler.plan import PendingMove
from gpuledger.scheduler.readiness import clear_leavers
from gpuledger.simulation.reservations import pod_to_come
from gpuledger.simulation.turns import Turn, next_turn
from gpuledger.workloads.gangs import lone_gang


class _Arrival(NamedTuple):
    move: PendingMove
    # The successor, if it could be bound now, and else a copy of the old pod.
    pod: Pod
    turn: Turn | None


def run(cycle: Cycle) -> None:
    simulation, by_node = cycle.simulation, defaultdict[str, list[_Arrival]](list)
    for move, successor in _under_way(cycle):
        if successor and (successor.ref in simulation.placed or successor.ref in cycle.nominated):
            cycle.moves.append(move)
        else:
            by_node[move.to].append(_arrival(cycle, move, successor))
    # One that came while others wait for a node's pods to go could take a part of the very card that is being cleared.
    blocked = [node for node, each in by_node.items() if node in simulation.reserved or not _settle(cycle, each, node)]
    with simulation.trial():
        if blocked:
            clear_leavers(simulation, cycle.settings, cycle.now)
        clearing = {node for node in blocked if _place(cycle, [each.pod for each in by_node[node]], node)}
    for node in blocked:
        if node in clearing:
            _wait(cycle, by_node.pop(node), node)
        else:
            for arrival in by_node[node]:
                _settle(cycle, [arrival], node)
    cycle.moves += [each.move for arrivals in by_node.values() for each in arrivals]


def keep_later_places(cycle: Cycle) -> None:
    """For when the pods that are terminating have been taken away."""
    for job, amounts in cycle.later_charges:
        cycle.simulation.charge(job, amounts)
    for pods, node in cycle.later_places:
        _place(cycle, pods, node)
        cycle.untouchable.update(pod.ref for pod in pods)


def _under_way(cycle: Cycle) -> Iterator[tuple[PendingMove, Pod | None]]:
    """Each with its successor, if that exists."""
    moves = [each for each in cycle.memory.moves if cycle.now < each.until]
    by_owner: dict[tuple[str, object], list[Pod]] = defaultdict(list)
    for each in (pod for job in cycle.accounts.jobs for pod in job.gang.pods) if moves else ():
        by_owner[each.metadata.namespace, each.metadata.owner].append(each)
    matched: set[Ref] = set()

    def successor_of(move: PendingMove) -> Pod | None:
        siblings = by_owner[move.pod.metadata.namespace, move.pod.metadata.owner]
        new = [pod for pod in siblings if pod.metadata.uid not in move.siblings and pod.ref not in matched]
        return min(new, key=lambda pod: (pod.spec.node_name != move.to, bool(pod.spec.node_name)), default=None)

    # A successor that has arrived is no other move's.
    for move in sorted(moves, key=lambda each: not ((pod := successor_of(each)) and pod.spec.node_name == each.to)):
        if pod := successor_of(move):
            matched.add(pod.ref)
            if pod.spec.node_name:
                cycle.arrived.add(pod.metadata.uid)
                continue
        yield move, pod


def _arrival(cycle: Cycle, move: PendingMove, successor: Pod | None) -> _Arrival:
    simulation, accounts = cycle.simulation, cycle.accounts
    old = simulation.snapshot.pods.get(move.pod.ref)
    is_leaving = old is not None and old.metadata.uid == move.pod.metadata.uid
    if successor and successor.ref in cycle.available.get(job := accounts.job_of[successor.ref], ()):
        turn = next_turn(simulation, job, {successor.ref: successor})
        if turn and not (is_leaving and job.refusal(turn.asked)):
            return _Arrival(move, successor, turn)
        if turn:
            _set_aside(cycle, turn, f"It waits for {move.pod.ref}, which its queue still pays for, to go.")
    copy = pod_to_come(simulation, move.pod)
    # Its queue pays for it meanwhile, or the queue's other pods would leave it nothing under the limit.
    if payer := accounts.submit(gang := lone_gang(simulation.snapshot, copy), simulation.demand):
        asked, labels = accounts.asked_by([copy]), {POOL_LABEL: payer.pool}
        copy = replace(copy, metadata=replace(copy.metadata, labels={**copy.metadata.labels, **labels}))
        if is_leaving:
            cycle.later_charges.append((payer, asked))
        else:
            simulation.charge(payer, asked)
    accounts.withdraw(gang)
    return _Arrival(move, copy, None)


def _settle(cycle: Cycle, arrivals: Sequence[_Arrival], node: str) -> bool:
    if is_placed := _place(cycle, [each.pod for each in arrivals], node):
        for turn in (each.turn for each in arrivals if each.turn):
            cycle.bind(turn)
            cycle.untouchable.update(pod.ref for pod in turn.pods)
    return is_placed


def _wait(cycle: Cycle, arrivals: Sequence[_Arrival], node: str) -> None:
    """The pods that are leaving the node may have longer grace periods than those that are to come."""
    for move, pod, turn in arrivals:
        cycle.moves.append(move._replace(until=max(move.until, cycle.now + SUCCESSOR_SECONDS)))
        if turn:
            cycle.reservations.keep(turn, {pod.ref: node})
            _set_aside(cycle, turn, f"Room on {node} is kept for it, and it waits for the pods that are terminating.")
        else:
            cycle.reservations.keep_node(pod, node, f"the successor of {move.pod.ref}")
    cycle.later_places.append(([each.pod for each in arrivals], node))


def _place(cycle: Cycle, pods: Sequence[Pod], node: str) -> bool:
    """Fractions go last, since one on several cards takes empty ones where there are any."""
    simulation, nodes, mark = cycle.simulation, {pod.ref: node for pod in pods}, cycle.simulation.mark()
    whole, fractions = [p for p in pods if not p.asks_for_fraction], [p for p in pods if p.asks_for_fraction]
    if not (is_placed := simulation.place_at(whole, nodes) and simulation.place_at(fractions, nodes)):
        simulation.undo(mark)
    return is_placed


def _set_aside(cycle: Cycle, turn: Turn, reason: str) -> None:
    """It is not nominated, since a pod that is would be bound without regard to the other moves."""
    cycle.hold(turn.pods, Hold(HoldCode.NOT_YET, reason))
    for pod in turn.pods:
        del cycle.available[turn.job][pod.ref]
