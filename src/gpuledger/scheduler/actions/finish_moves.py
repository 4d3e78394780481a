"""Give each pod that was moved the place that was found for it, and keep that place until its successor exists."""

from collections import defaultdict

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.scheduler.cycle import Cycle
from gpuledger.scheduler.plan import PendingMove
from gpuledger.simulation.reservations import keep_room_for
from gpuledger.simulation.turns import next_turn


def run(cycle: Cycle) -> None:
    simulation, moves = cycle.simulation, [each for each in cycle.memory.moves if cycle.now < each.until]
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
        cycle.moves.append(move)
        job = cycle.accounts.job_of[pod.ref] if pod else None
        turn = (
            next_turn(simulation, job, {pod.ref: pod})
            if job and pod and pod.ref in cycle.available.get(job, ())
            else None
        )
        if turn and simulation.place_at(turn.pods, {turn.pods[0].ref: move.to}):
            cycle.bind(turn)
        elif not turn:
            keep_room_for(simulation, move.pod, node=move.to)
