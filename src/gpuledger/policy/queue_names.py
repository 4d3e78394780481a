"""Which queue a pod or workload is in, under Kueue, KAI or Volcano, and how many cards that queue may have."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from gpuledger.cluster.kueue import QUEUE_NAME, ClusterQueue, KueueWorkload, LocalQueue
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.owners import Workload, identity_of, owner_chain, owner_identities
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact, Quantity
from gpuledger.cluster.scheduling import Queue
from gpuledger.cluster.volcano import VolcanoQueue
from gpuledger.ledger.books import Books
from gpuledger.policy.kueue_quotas import QuotaNode, quota_tree
from gpuledger.policy.queues import GPU, Queues
from gpuledger.policy.terms import terms_of
from gpuledger.policy.volcano import volcano_queue_of
from gpuledger.workloads.gangs import NewPod, gangs_of_new, lone_gang

KUEUE, KAI, VOLCANO = "Kueue", "KAI", "Volcano"


class QueueName(NamedTuple):
    name: str
    system: str


class QueueBounds(NamedTuple):
    """In cards. None where there is no such bound."""

    # What it is sure to get.
    quota: Exact | None = None
    # The most, with what it may borrow.
    limit: Exact | None = None
    # Its cohort, or the queue above it.
    parent: str | None = None


class QueueDirectory:
    def __init__(self, books: Books, has_kai_queues: Callable[[str], bool]) -> None:
        """`has_kai_queues` is asked of a scheduler's name."""
        self._books, self._snapshot = books, books.snapshot
        self._has_kai_queues = has_kai_queues

    def queue_of(self, pod: Pod, workload: Object | None = None) -> QueueName | None:
        """For a pod that does not exist, give its workload. Kueue stands in front, so its queue wins."""
        snapshot, source = self._snapshot, workload or pod
        if name := self._in_kueue(pod, source):
            return QueueName(name, KUEUE)
        if self._has_kai_queues(pod.spec.scheduler_name) and snapshot.table(Queue):
            gang = gangs_of_new(snapshot, [NewPod(pod, workload)])[0] if workload else lone_gang(snapshot, pod)
            return QueueName(terms_of(snapshot, gang).queue, KAI)
        return QueueName(name, VOLCANO) if (name := volcano_queue_of(snapshot, pod)) else None

    def bounds_of(self, queue: QueueName) -> QueueBounds:
        snapshot, demand = self._snapshot, self._books.demand
        if queue.system == KAI and (state := self._kai.by_name.get(queue.name)):
            return QueueBounds(
                state.quota.get(GPU), state.limit.get(GPU), state.path[1].name if state.path[1:] else None
            )
        if queue.system == VOLCANO and (found := snapshot.table(VolcanoQueue).get(queue.name)):
            quota, limit = (demand.of_amounts(_values(each)) for each in (found.spec.deserved, found.spec.capability))
            return QueueBounds(quota, limit, found.spec.parent or None)
        if queue.system == KUEUE and (node := self._kueue.get(queue.name)):
            spec = snapshot.table(ClusterQueue)[queue.name].spec
            figures = [
                [
                    demand.of_amounts({key.resource: each})
                    for each in (node.quota[key], node.available(key, if_empty=True))
                ]
                for key in node.stated
            ]
            quota, limit = (sum(each[at] or 0 for each in figures) for at in (0, 1))
            return QueueBounds(quota, limit, spec.cohort_name or spec.cohort or None)
        return QueueBounds()

    def _in_kueue(self, pod: Pod, source: Object) -> str:
        """Where its ClusterQueue is not known, a LocalQueue stands for itself."""
        snapshot = self._snapshot
        for identity in (identity_of(source), *owner_identities(snapshot, source)) if self._admitted else ():
            if identity in self._admitted:
                return self._admitted[identity]
        above = (source, pod, *(each for _, each in owner_chain(snapshot, source) if each))
        name = source.spec.queue_name if isinstance(source, KueueWorkload) else ""
        if not (name := name or next(filter(None, (each.metadata.labels.get(QUEUE_NAME) for each in above)), "")):
            return ""
        local = snapshot.table(LocalQueue).get(ref := Ref(source.metadata.namespace, name))
        return local.spec.cluster_queue if local else str(ref)

    @cached_property
    def _admitted(self) -> dict[Workload, str]:
        return {
            owner: each.status.admission.cluster_queue
            for each in self._snapshot.table(KueueWorkload).values()
            if each.status.admission and not each.finished
            for owner in list(owner_identities(self._snapshot, each))[:1]
        }

    @cached_property
    def _kai(self) -> Queues:
        return Queues(self._snapshot)

    @cached_property
    def _kueue(self) -> Mapping[str, QuotaNode]:
        return quota_tree(self._snapshot)


def _values(amounts: Mapping[str, Quantity]) -> dict[str, Exact]:
    return {name: each.value for name, each in amounts.items()}
