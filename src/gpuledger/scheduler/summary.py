"""A decision as people and scripts read it."""

from collections.abc import Iterator, Sequence

from gpuledger.policy.queues import GPU, Queues, QueueState
from gpuledger.scheduler.plan import BindingRow, Clearance, Eviction, QueueRow, SchedulePlan, Unit, Wait, WaitingRow


def queue_rows(queues: Queues) -> list[QueueRow]:
    """Each parent is followed by its children."""

    def downwards() -> Iterator[QueueState]:
        todo = [queue for queue in reversed(queues.roots) if queue.name]
        while todo:
            yield (queue := todo.pop())
            todo += reversed(queue.children)

    return [
        QueueRow(
            queue.name,
            queue.path[1].name if len(queue.path) > 1 else None,
            queue.quota.get(GPU),
            queue.limit.get(GPU),
            queue.fair_share[GPU],
            queue.used[GPU],
            queue.asked[GPU],
            queue.past_usage.get(GPU, 0) if queues.settings(queue.pool).usage else None,
        )
        for queue in downwards()
    ]


def summarize(
    units: Sequence[Unit],
    clearances: Sequence[Clearance],
    waits: Sequence[Wait],
    queues: list[QueueRow],
    complete: bool,
    warnings: list[str],
) -> SchedulePlan:
    waiting = [WaitingRow(str(w.pod.ref), w.hold.message, w.hold.code.value, w.nominated or None) for w in waits]
    return SchedulePlan(
        complete=complete,
        warnings=warnings,
        bindings=[
            BindingRow(str(binding.pod.ref), binding.node, binding.devices)
            for unit in units
            for binding in unit.bindings
        ],
        evictions=[
            Eviction(str(pod.ref), each.reason, each.destinations.get(pod.ref))
            for each in clearances
            for pod in each.victims
        ],
        waiting=sorted(waiting, key=lambda each: each.pod),
        queues=queues,
    )
