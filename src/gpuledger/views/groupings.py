"""Under which row a holder, a waiting pod or a queued workload is counted."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuledger.cluster.meta import Object, api_kind_of
from gpuledger.cluster.nodes import Namespace
from gpuledger.cluster.owners import owner_chain, top_owner
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.books import Books
from gpuledger.policy.queue_names import QueueDirectory
from gpuledger.simulation.profiles import SchedulerProfile, profile_named

NONE = "(none)"


class RowKey(NamedTuple):
    name: str
    kind: str


def inherited_labels(snapshot: Snapshot, obj: Object, template: Pod | None = None) -> Mapping[str, str]:
    """Its own win, then those of its workload from the top owner down, then its namespace's.

    For a workload that has no pods, `template` is one that it would make.
    """
    owners = [each for _, each in owner_chain(snapshot, obj)]
    namespace = snapshot.table(Namespace).get(obj.metadata.namespace)
    layers = [namespace, obj, *owners, template] if template else [namespace, *owners, obj]
    return {key: value for each in layers if each for key, value in each.metadata.labels.items() if value}


class Grouping:
    def __init__(self, books: Books, by: str, profiles: Sequence[SchedulerProfile]) -> None:
        self._snapshot, self._by = books.snapshot, by
        self.queues = QueueDirectory(books, lambda name: profile_named(name, profiles).has_queues)

    def row_of(self, obj: Object, template: Pod | None = None) -> RowKey:
        if self._by == "namespace":
            return RowKey(obj.metadata.namespace, "Namespace")
        if self._by == "pod" and not template:
            return RowKey(str(obj.ref), api_kind_of(obj))
        if self._by in ("pod", "workload"):
            top = top_owner(self._snapshot, obj)
            return RowKey(str(top.ref), top.kind)
        if self._by == "queue":
            pod = obj if isinstance(obj, Pod) else template
            found = self.queues.queue_of(pod, obj if template else None) if pod else None
            return RowKey(*found) if found else RowKey(NONE, "")
        return RowKey(
            inherited_labels(self._snapshot, obj, template).get(self._by.removeprefix("label="), NONE), "Label"
        )
