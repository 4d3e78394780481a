"""Keep room for a large job while the jobs that are in its way run to their end. Nothing is evicted for it."""

from collections.abc import Collection, Iterable

from gpuledger.cluster.pods import Pod
from gpuledger.policy.queues import OVER_LIMIT
from gpuledger.policy.quota import QueuedGang
from gpuledger.scheduler.board import Board
from gpuledger.scheduler.finder import Area, Finder
from gpuledger.scheduler.seating import Seating
from gpuledger.scheduler.turns import Turn

_NEVER_ENDING = frozenset({"Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "LeaderWorkerSet"})


def reserve(board: Board, finder: Finder, turn: Turn) -> bool:
    """False where waiting would not help."""
    start, job = board.mark(), turn.job
    emptiest = sorted(board.nodes, key=lambda name: (-board.rooms[name].free, name))

    def ending(pods: Iterable[Pod]) -> list[Pod]:
        jobs = ((pod, board.roster.job_of.get(pod.ref)) for pod in pods)
        return [
            pod
            for pod, its in jobs
            if its and its is not job and _NEVER_ENDING.isdisjoint(owner.kind for owner, _ in its.gang.owners)
        ]

    def put(job: QueuedGang, pod: Pod, area: Area, skip: Collection[str]) -> bool:
        if finder.put(job, pod, area, skip) is True:
            return True
        for name in emptiest:
            is_open = (
                (area is None or name in area) and name not in skip and not finder.is_closed(finder.shape(pod), name)
            )
            if is_open and (pods := ending(board.snapshot.pods_by_node[name])) and finder.could_be_cleared(pod, name):
                mark = board.mark()
                for each in pods:
                    board.remove(each)
                board.settle()
                if finder.put(job, pod, frozenset([name])) is True:
                    return True
                board.undo(mark)
        return False

    breach = job.queue.breach(turn.asked, preemptible=job.terms.preemptible)
    if breach and breach.code != OVER_LIMIT:
        return False
    for other in (each for each in board.roster.jobs if breach and breach.queue in each.queue.path):
        for pod in ending(list(board.active[other].values())) if job.refusal(turn.asked) else ():
            board.remove(pod)
        board.settle()
    would_fit = not job.refusal(turn.asked) and Seating(board, finder, job, put=put).seat(turn.pods)
    seats = {pod.ref: board.seats[pod.ref] for pod in turn.pods} if would_fit else {}
    board.undo(start)
    if would_fit and breach:
        board.keep_share(job, turn.asked)
    elif would_fit:
        board.keep(job, seats)
    return would_fit
