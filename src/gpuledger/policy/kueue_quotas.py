"""Kueue's quota: ClusterQueues that lend to each other through a tree of cohorts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from gpuledger.cluster.kueue import ClusterQueue, Cohort, FlavorResource, KueueWorkload, ResourceGroup
from gpuledger.cluster.quantity import Exact, Quantity, ratio
from gpuledger.cluster.snapshot import Snapshot


class QuotaKey(NamedTuple):
    flavor: str
    resource: str


QuotaUse: TypeAlias = Mapping[QuotaKey, Exact]
_NO_QUOTA = FlavorResource()


@dataclass(eq=False)
class QuotaNode:
    """A ClusterQueue or a cohort. A cohort's figures cover what its members lend to it, and draw from it."""

    stated: dict[QuotaKey, FlavorResource]
    parent: "QuotaNode | None" = None
    quota: dict[QuotaKey, Exact] = field(default_factory=lambda: defaultdict(int))
    used: dict[QuotaKey, Exact] = field(default_factory=lambda: defaultdict(int))

    @property
    def root(self) -> "QuotaNode":
        return self.parent.root if self.parent else self

    def available(self, key: QuotaKey, *, if_empty: bool = False) -> Exact:
        """With what it may borrow. `if_empty` gives the most that it could ever have."""
        used, kept = 0 if if_empty else self.used[key], self._kept(key)
        if self.parent is None:
            return self.quota[key] - used
        shared = self.parent.available(key, if_empty=if_empty)
        if limit := self.stated.get(key, _NO_QUOTA).borrowing_limit:
            shared = min(shared, self.quota[key] + limit.value - max(used, kept))
        return max(0, kept - used) + shared

    def charge(self, use: QuotaUse, sign: int = 1) -> None:
        for key, figure in use.items():
            self._change(key, self.used, sign * figure, is_quota=False)

    def grant(self, key: QuotaKey, figure: Exact) -> None:
        self._change(key, self.quota, figure, is_quota=True)

    def _change(self, key: QuotaKey, figures: dict[QuotaKey, Exact], by: Exact, *, is_quota: bool) -> None:
        """What goes beyond the part that it keeps for itself is passed up."""
        before = max(0, figures[key] - self._kept(key))
        figures[key] += by
        if (parent := self.parent) and (passed := max(0, figures[key] - self._kept(key)) - before):
            parent._change(key, parent.quota if is_quota else parent.used, passed, is_quota=is_quota)

    def _kept(self, key: QuotaKey) -> Exact:
        limit = self.stated.get(key, _NO_QUOTA).lending_limit
        return max(0, self.quota[key] - limit.value) if limit else 0


def quota_tree(snapshot: Snapshot) -> dict[str, QuotaNode]:
    """By ClusterQueue, charged with the larger of what its status says and what its Workloads have reserved."""
    objects, cohorts = snapshot.table(Cohort), dict[str, QuotaNode]()

    def cohort(name: str, below: tuple[str, ...] = ()) -> QuotaNode | None:
        if name and name not in cohorts and name not in below:
            spec = objects[name].spec if name in objects else None
            parent = cohort(spec.parent_name or spec.parent, (*below, name)) if spec else None
            cohorts[name] = _node(spec.resource_groups if spec else (), parent)
        return cohorts.get(name)

    queues = snapshot.table(ClusterQueue)
    tree = {
        name: _node(each.spec.resource_groups, cohort(each.spec.cohort_name or each.spec.cohort))
        for name, each in queues.items()
    }
    for workload in snapshot.table(KueueWorkload).values():
        if (admission := workload.status.admission) and (node := tree.get(admission.cluster_queue)):
            node.charge(reserved_by(workload))
    for name, each in queues.items():
        totals = {
            QuotaKey(flavor.name, it.name): _value(it.total)
            for flavor in each.status.flavors_reservation
            for it in flavor.resources
        }
        tree[name].charge({key: max(0, figure - tree[name].used[key]) for key, figure in totals.items()})
    return tree


def reserved_by(workload: KueueWorkload) -> QuotaUse:
    """Less the pods that have finished and will not be replaced."""
    use: dict[QuotaKey, Exact] = defaultdict(int)
    admission, done = workload.status.admission, {each.name: each.count for each in workload.status.reclaimable_pods}
    for each in admission.pod_set_assignments if admission and not workload.finished else ():
        left = ratio(max(0, each.count - done.get(each.name, 0)), each.count) if each.count else 1
        for resource, flavor in each.flavors.items():
            use[QuotaKey(flavor, resource)] += _value(each.resource_usage.get(resource)) * left
    return use


def _node(groups: Iterable[ResourceGroup], parent: QuotaNode | None) -> QuotaNode:
    stated = {QuotaKey(each.name, it.name): it for group in groups for each in group.flavors for it in each.resources}
    node = QuotaNode(stated, parent)
    for key, each in stated.items():
        node.grant(key, _value(each.nominal_quota))
    return node


def _value(quantity: Quantity | None) -> Exact:
    return quantity.value if quantity else 0
