"""Whose turn it is: the queue that is furthest from its share, level by level, then the first of its jobs."""

import heapq
import math
from collections.abc import Callable, Iterable
from itertools import count, islice
from typing import Any, NamedTuple

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.policy.queues import GPU, RESOURCES, Amounts, QueueState
from gpuledger.policy.quota import QueuedGang
from gpuledger.scheduler.board import Board


class Turn(NamedTuple):
    job: QueuedGang
    pods: list[Pod]
    asked: Amounts
    # Whether these are the pods that a real gang lacks for its minimum.
    is_minimum: bool


def next_turn(board: Board, job: QueuedGang, available: dict[Ref, Pod]) -> Turn | None:
    """What the job lacks for its minimum, or else its next elastic pod. None where it has too few pods for that."""
    root, active = job.gang.root, board.active[job]
    if root.children:
        lacking = root.lacking(active, available)
        is_short, pods = lacking != [], lacking or ([] if lacking is None else root.growth(active, available))
    else:
        short = root.min_pods - len(active)
        is_short, pods = short > 0, list(islice(available.values(), max(1, short))) if len(available) >= short else []
    return Turn(job, pods, board.roster.asked_by(pods), is_short and job.gang.is_real) if pods else None


class _Entry(NamedTuple):
    key: tuple[Any, ...]
    serial: int
    turn: Turn
    # The child queue that the turn comes from; None in a leaf.
    queue: QueueState | None


def take_turns(board: Board, first: Iterable[Turn], serve: Callable[[Turn], Turn | None]) -> None:
    """`serve` returns the job's next turn, if it has one."""
    serials = count()
    lines: dict[QueueState | None, list[_Entry]] = {None: []}

    def add(turn: Turn) -> None:
        job = turn.job
        above = len(board.active[job]) - job.gang.minimum
        key = -job.terms.priority, (above >= 0) + (above > 0), job.terms.created, job.gang.pods[0].metadata.uid
        heapq.heappush(lines.setdefault(job.queue, []), _Entry((*key, job.gang.key), next(serials), turn, None))

    def enter(queue: QueueState) -> None:
        if line := lines.get(queue):
            parent, turn = queue.path[1] if len(queue.path) > 1 else None, line[0].turn
            heapq.heappush(
                lines.setdefault(parent, []), _Entry(_standing(queue, turn.asked), next(serials), turn, queue)
            )

    for turn in first:
        add(turn)
    for queue in sorted({each for leaf in lines if leaf for each in leaf.path}, key=lambda each: -len(each.path)):
        enter(queue)
    while lines[None]:
        entry = heapq.heappop(lines[None])
        while entry.queue:
            entry = heapq.heappop(lines[entry.queue])
        if following := serve(entry.turn):
            add(following)
        for queue in entry.turn.job.queue.path:
            enter(queue)


def saturation(queue: QueueState, resource: str) -> float:
    used, share = queue.used[resource], queue.fair_share[resource]
    return float(used / share) if share else math.inf if used > 0 else 0


def _standing(queue: QueueState, asked: Amounts) -> tuple[Any, ...]:
    """Lower is served first."""
    used, share = queue.used, queue.fair_share
    wanted = [each for each in RESOURCES if asked.get(each)]
    # Where every queue gets all the CPU that it asks for, the part of that in use says nothing about fairness.
    scarce = [each for each in RESOURCES if share[each] < used[each] + queue.asked[each]] or RESOURCES
    return (
        any(used[each] > share[each] for each in RESOURCES),
        any(used[each] + asked[each] > queue.quota_of(each) for each in wanted),
        -queue.priority,
        any(not share[each] for each in wanted),
        max(saturation(queue, each) for each in scarce),
        share[GPU],
        queue.created,
        queue.name,
    )
