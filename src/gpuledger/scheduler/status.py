"""The status of KAI Scheduler's Queues and PodGroups, as its own controllers would write it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuledger.catalog import kai
from gpuledger.cluster.meta import Object
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.scheduling import KaiPodGroup, Queue
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.policy.queues import CPU, GPU, MEMORY, Amounts, HoldCode, total
from gpuledger.policy.quota import QueueAccounts
from gpuledger.scheduler.plan import ObjectStatus, Wait

_MAX_MESSAGE_CHARACTERS = 1000


class Holdings(NamedTuple):
    """What Queues and PodGroups hold and ask for, before the plan."""

    queues: list[ObjectStatus]
    # Each PodGroup, with its waiting pods, its node pool and its `resourcesStatus`.
    groups: list[tuple[Object, Sequence[Pod], str, dict[str, Any]]]

    @classmethod
    def of(cls, snapshot: Snapshot, accounts: QueueAccounts, *, owns_queues: bool) -> "Holdings":
        """Without `owns_queues`, KAI itself runs too, and only the PodGroups of our own pods are reported."""
        queues = [
            ObjectStatus(
                snapshot.table(Queue)[name],
                {"childQueues": [each.name for each in queue.children] or None}
                | _resources(queue.used, queue.kept, queue.asked),
            )
            for name, queue in accounts.queues.by_name.items()
            if owns_queues
        ]
        groups: list[tuple[Object, Sequence[Pod], str, dict[str, Any]]] = []
        unseen = dict(snapshot.table(KaiPodGroup))
        for gang, group in ((each, each.group) for each in accounts.gangs if isinstance(each.group, KaiPodGroup)):
            unseen.pop(group.ref, None)
            bound = [pod for pod in gang.pods if pod.spec.node_name]
            cards = (accounts.cards.get(pod.spec.node_name, {}).get(pod.ref, {}) for pod in bound)
            used = total([*(accounts.sizes.get(pod.ref, {}) for pod in bound), *map(accounts.queues.of_cards, cards)])
            job = accounts.job_of.get(gang.pods[0].ref)
            kept = used if job and not job.terms.preemptible else {}
            resources = _resources(used, kept, accounts.asked_by(gang.pending) if job else {})
            groups.append((group, gang.pending, job.queue.pool if job else "", resources))
        groups += [(group, (), "", _resources({}, {}, {})) for group in unseen.values() if owns_queues]
        return cls(queues, groups)

    def with_reasons(self, waits: Sequence[Wait]) -> list[ObjectStatus]:
        holds = {wait.pod.ref: wait.hold for wait in waits if wait.hold.code not in (HoldCode.GATED, HoldCode.NOT_YET)}
        found = list(self.queues)
        for group, pending, pool, resources in self.groups:
            conditions = None
            if hold := next((holds[pod.ref] for pod in pending if pod.ref in holds), None):
                reason = {"reason": hold.code.value, "message": hold.message[:_MAX_MESSAGE_CHARACTERS]}
                about = {"type": "UnschedulableOnNodePool", "status": "True", "nodePool": pool or "default"}
                conditions = [about | reason | {"reasons": [reason]}]
            found.append(ObjectStatus(group, {"resourcesStatus": resources, "schedulingConditions": conditions}))
        return found


def _resources(used: Amounts, kept: Amounts, asked: Amounts) -> dict[str, Any]:
    return {"allocated": _list(used), "allocatedNonPreemptible": _list(kept), "requested": _list(total([used, asked]))}


def _list(amounts: Amounts) -> dict[str, str | None]:
    """For a merge patch, in which None removes a key. The cards of all vendors are under the one name that KAI has."""
    gpus, millicores, memory = (amounts.get(each, 0) for each in (GPU, CPU, MEMORY))
    return {
        kai.RESOURCE: _milli(round(1000 * gpus)),
        CPU: _milli(round(millicores)),
        MEMORY: Quantity.of(memory).text if memory > 0 else None,
    }


def _milli(amount: int) -> str | None:
    return None if amount <= 0 else f"{amount}m" if amount % 1000 else str(amount // 1000)
