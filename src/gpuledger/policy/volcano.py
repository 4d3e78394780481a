"""Volcano's queues. Their hard bounds are read; how Volcano shares out what is below them is not."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from gpuledger.cluster.links import Link, claims_of
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.scheduling import VolcanoPodGroup
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.volcano import QUEUE_ANNOTATIONS, SCHEDULER, VolcanoJob, VolcanoQueue
from gpuledger.placement.group import amount
from gpuledger.placement.reasons import Reason, cannot_tell_reason
from gpuledger.placement.verdicts import Code
from gpuledger.policy.denials import Denial, denied
from gpuledger.policy.queues import total
from gpuledger.workloads.pod_groups import group_key

_ROOT = "root"
# A class's devices are bounded as deviceclass/CLASS, and one of their capacities as CAPACITY.deviceclass/CLASS.
_OF_CLASS = "deviceclass/"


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
        shared: set[object] = set()
        for pod, count in pods:
            if name := volcano_queue_of(self._snapshot, pod):
                own = {key: each * count for key, each in pod.spec.effective_requests().items()}
                found[name] = total([found.get(name, {}), own, {"pods": count}])
                for link in claims_of(self._snapshot, pod) if pod.spec.resource_claims else ():
                    if not link.shared:
                        found[name] = total([found[name], *self._devices(pod, link, count)])
                    elif link.key not in shared and not (link.claim and link.claim.status.allocation):
                        shared.add(link.key)
                        found[name] = total([found[name], *self._devices(pod, link, 1)])
        return found

    def _devices(self, pod: Pod, link: Link, times: int) -> list[dict[str, Exact]]:
        template = self._snapshot.templates.get(Ref(pod.metadata.namespace, link.template))
        spec = link.claim.spec if link.claim else template.spec.spec if template else None
        asks = (each.alternatives for each in spec.devices.requests) if spec else ()
        return [{_OF_CLASS + ask.device_class_name: ask.least_devices * times} for each in asks for ask in each[:1]]

    def rejection(self, job: Object) -> Reason | None:
        """Why Volcano's webhook would not let a new Job of its own be created."""
        if not isinstance(job, VolcanoJob) or job.status.state.phase:
            return None
        spec = job.spec
        bounds = [(spec.min_available, sum(each.replicas for each in spec.tasks))]
        for least, replicas in bounds + [(each.min_available or 0, each.replicas) for each in spec.tasks]:
            if least > replicas:
                message = f"Volcano would reject it: a minAvailable of {least} is above the replicas, {replicas}"
                return denied(Denial.INVALID_POD, message, "Lower minAvailable")
        if spec.queue == _ROOT or any(each.spec.parent == spec.queue for each in self._queues.values()):
            message = f"Volcano's queue {spec.queue} is above other queues, and so takes no jobs"
            return denied(Denial.QUEUE_STOPPED, message, "Name a queue that has none below it")
        return None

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
                if excess := self._excess(queue, amounts):
                    return excess
        return None

    def _excess(self, queue: VolcanoQueue, amounts: Mapping[str, Exact]) -> Reason | None:
        def over(key: str, most: Exact) -> str:
            held = queue.status.allocated.get(key)
            used = (held.value if held else 0) + self._charged[queue.ref.name][key]
            if amounts.get(key) and used + amounts[key] > most:
                return f"with {amount(key, used)} in use, and it needs {amount(key, amounts[key])}"
            return ""

        for key, most in queue.spec.capability.items():
            if figures := over(key, most.value):
                message = f"Volcano's queue {queue.ref} has a capability of {most.text} {key}, {figures}"
                return denied(Code.QUEUE_LIMIT, message, "Wait for the queue's other work to end, or raise it")
        for key, kept in self._kept_from[queue.ref.name].items():
            # Where the nodes have none, they tell it better.
            if kept and (offered := self._offered[key]) and (figures := over(key, left := max(0, offered - kept))):
                message = f"Other queues' guarantees leave Volcano's queue {queue.ref} {amount(key, left)} {key}"
                return denied(Code.QUEUE_LIMIT, f"{message}, {figures}", "Lower a guarantee, or ask for less")
        for key in queue.spec.capability:
            _, is_capacity, name = key.partition(f".{_OF_CLASS}")
            if is_capacity and amounts.get(_OF_CLASS + name):
                return cannot_tell_reason(f"Volcano's queue {queue.ref} bounds {key}, which gpuledger does not count")
        return None

    @cached_property
    def _kept_from(self) -> dict[str, dict[str, Exact]]:
        """By queue, what is guaranteed to the queues beside it and beside each one above it, used or not."""
        own = {name: {k: n.value for k, n in it.spec.guarantee.resource.items()} for name, it in self._queues.items()}
        below: dict[str, dict[str, Exact]] = {}
        for name, queue in self._queues.items():
            if name != _ROOT:
                parent = queue.spec.parent or _ROOT
                below[parent] = total([below.get(parent, {}), own[name]])
        return {
            name: total(
                {key: n - own[each.ref.name].get(key, 0) for key, n in below[each.spec.parent or _ROOT].items()}
                for each in self._path(name)
            )
            for name in self._queues
        }

    @cached_property
    def _offered(self) -> dict[str, Exact]:
        return total({key: n.value for key, n in node.allocatable.items()} for node in self._snapshot.nodes.values())

    def charge(self, asked: Mapping[str, Mapping[str, Exact]], sign: int = 1) -> None:
        for name, amounts in asked.items():
            for queue in self._path(name):
                for key, figure in amounts.items():
                    self._charged[queue.ref.name][key] += sign * figure

    def _path(self, name: str) -> Iterator[VolcanoQueue]:
        """The root's capability is only Volcano's note of the cluster's size."""
        seen = {_ROOT}
        while name not in seen and (queue := self._queues.get(name)):
            seen.add(name)
            yield queue
            name = queue.spec.parent
