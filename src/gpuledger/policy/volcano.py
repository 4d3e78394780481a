"""Volcano's queues. Their hard bounds are read; how Volcano shares out what is below them is not."""

from collections.abc import Iterable, Iterator, Mapping

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.scheduling import VolcanoPodGroup
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.volcano import QUEUE_ANNOTATIONS, SCHEDULER, VolcanoQueue
from gpuledger.placement.group import amount
from gpuledger.placement.reasons import Reason, cannot_tell_reason
from gpuledger.placement.verdicts import Code
from gpuledger.policy.denials import Denial, denied
from gpuledger.policy.queues import total
from gpuledger.workloads.pod_groups import group_key


def volcano_queue_of(snapshot: Snapshot, pod: Pod) -> str:
    """Empty for a pod of another scheduler."""
    if pod.spec.scheduler_name != SCHEDULER:
        return ""
    key = group_key(snapshot, pod)
    group = snapshot.table(VolcanoPodGroup).get(key.ref) if key else None
    names = (group.spec.queue if group else "", *map(pod.metadata.annotations.get, QUEUE_ANNOTATIONS))
    return next(filter(None, names), "default")


class VolcanoQueues:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._queues = snapshot.table(VolcanoQueue)
        self._charged = {name: total([]) for name in self._queues}

    def asked_by(self, pods: Iterable[tuple[Pod, int]]) -> dict[str, dict[str, Exact]]:
        """By queue. Each pod comes with how many like it there are."""
        found: dict[str, dict[str, Exact]] = {}
        for pod, count in pods:
            if name := volcano_queue_of(self._snapshot, pod):
                own = {key: each * count for key, each in pod.spec.effective_requests().items()}
                found[name] = total([found.get(name, {}), own, {"pods": count}])
        return found

    def refusal(self, asked: Mapping[str, Mapping[str, Exact]]) -> Reason | None:
        for name, amounts in asked.items():
            if name not in self._queues and self._snapshot.lacks("VolcanoQueue"):
                return cannot_tell_reason("Volcano's queues could not be read")
            if self._queues and name not in self._queues:
                return denied(Code.MISSING_QUEUE, f"Volcano's queue {name} was not found", "Create it, or name another")
            for queue in self._path(name):
                if queue.status.state != "Open":
                    return denied(
                        Denial.QUEUE_STOPPED, f"Volcano's queue {queue.ref} is {queue.status.state}", "Open it"
                    )
                for key, most in queue.spec.capability.items():
                    held = queue.status.allocated.get(key)
                    used = (held.value if held else 0) + self._charged[queue.ref.name][key]
                    if amounts.get(key) and used + amounts[key] > most.value:
                        figures = f"with {amount(key, used)} in use, and it needs {amount(key, amounts[key])}"
                        message = f"Volcano's queue {queue.ref} has a capability of {most.text} {key}, {figures}"
                        return denied(Code.QUEUE_LIMIT, message, "Wait for the queue's other work to end, or raise it")
        return None

    def charge(self, asked: Mapping[str, Mapping[str, Exact]], sign: int = 1) -> None:
        for name, amounts in asked.items():
            for queue in self._path(name):
                for key, figure in amounts.items():
                    self._charged[queue.ref.name][key] += sign * figure

    def _path(self, name: str) -> Iterator[VolcanoQueue]:
        """The root's capability is only Volcano's note of the cluster's size."""
        seen = {"root"}
        while name not in seen and (queue := self._queues.get(name)):
            seen.add(name)
            yield queue
            name = queue.spec.parent
