"""Every object that we know of, indexed, and kept current by events."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

from gpuledger.cluster.claims import ResourceClaim, ResourceClaimTemplate
from gpuledger.cluster.devices import (
    CLASS_RESOURCE_PREFIX,
    DeviceClass,
    DeviceId,
    DeviceTaintRule,
    PoolId,
    ResourceSlice,
)
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object, Other, Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod, PodGroup
from gpuledger.cluster.pools import Offer, Pool, build_pool, site_of
from gpuledger.cluster.selectors import NodeSelector

K = TypeVar("K", bound=Hashable)
T = TypeVar("T", bound=Object)

UNBOUND = ""


class Event(NamedTuple):
    object: Object
    deleted: bool = False


class Index(Generic[K, T]):
    """Objects of one kind, filed under keys that are derived from them."""

    def __init__(self) -> None:
        self._entries: dict[K, dict[Ref, T]] = {}

    def __getitem__(self, key: K) -> Collection[T]:
        found = self._entries.get(key)
        return found.values() if found else ()

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def update(self, key: K, ref: Ref, obj: T, present: bool) -> None:
        found = self._entries.get(key)
        if present:
            if found is None:
                found = self._entries[key] = {}
            found[ref] = obj
        elif found and found.pop(ref, None) and not found:
            del self._entries[key]


class Snapshot:
    """Namespaced objects are looked up by Ref, cluster-scoped ones by name."""

    def __init__(self, objects: Iterable[Object] = (), gaps: Iterable[Gap] = ()) -> None:
        self.gaps = list(gaps)
        # When it was saved, if it comes from `gpuledger snapshot` and that says so.
        self.taken_at = ""
        # Told of each change, with the object that went and the one that came, once the indexes have it.
        self.observers: list[Callable[[Object | None, Object | None], None]] = []
        self._tables: dict[type[Object], dict[Any, Any]] = {}
        self.nodes: Mapping[str, Node] = self.table(Node)
        self.pods: Mapping[Ref, Pod] = self.table(Pod)
        self.pod_groups: Mapping[Ref, PodGroup] = self.table(PodGroup)
        self.claims: Mapping[Ref, ResourceClaim] = self.table(ResourceClaim)
        self.templates: Mapping[Ref, ResourceClaimTemplate] = self.table(ResourceClaimTemplate)
        self.classes: Mapping[str, DeviceClass] = self.table(DeviceClass)
        self.taint_rules: Mapping[str, DeviceTaintRule] = self.table(DeviceTaintRule)

        # The indexes of pods hold only unfinished ones.
        self.pods_by_node: Index[str, Pod] = Index()
        self.pods_by_claim_name: Index[Ref, Pod] = Index()
        self.pods_by_group: Index[Ref, Pod] = Index()
        self.pods_by_namespace: Index[str, Pod] = Index()
        self.fractional_pods_by_node: Index[str, Pod] = Index()
        # The unbound pods that a scheduler has promised a node to.
        self.pods_by_nominated_node: Index[str, Pod] = Index()
        # Under True, the bound pods that keep others away.
        self.pods_with_anti_affinity: Index[bool, Pod] = Index()
        self.groups_by_claim_name: Index[Ref, PodGroup] = Index()
        self.claims_by_owner: Index[Ref, ResourceClaim] = Index()
        self.claims_by_pool: Index[PoolId, ResourceClaim] = Index()
        self.slices_by_pool: Index[PoolId, ResourceSlice] = Index()
        self.slices_by_site: Index[str, ResourceSlice] = Index()
        # Under None, the rules that name no pool.
        self.taint_rules_by_pool: Index[str | None, DeviceTaintRule] = Index()
        self._pools: dict[PoolId, Pool] = {}
        self._nodes_by_label: dict[str, dict[str, list[Node]]] = {}
        for obj in objects:
            self.put(obj)

    def table(self, kind: type[T]) -> dict[Any, T]:
        table = self._tables.get(kind)
        if table is None:
            table = self._tables[kind] = {}
        return table

    def objects(self) -> Iterator[Object]:
        for table in self._tables.values():
            yield from table.values()

    def stored(self, obj: T) -> T | None:
        """The snapshot's own version of an object."""
        return self.table(type(obj)).get(_key(obj, obj.ref))

    def apply(self, event: Event) -> Object | None:
        """Take in a change, and return the object that it replaces."""
        return self.remove(event.object) if event.deleted else self.put(event.object)

    def put(self, obj: T) -> T | None:
        ref = obj.ref
        key, table = _key(obj, ref), self.table(type(obj))
        previous = table.get(key)
        if previous is not None:
            self._index(previous, ref, present=False)
        table[key] = obj
        self._index(obj, ref, present=True)
        for observer in self.observers:
            observer(previous, obj)
        return previous

    def remove(self, obj: T) -> T | None:
        previous = self.table(type(obj)).pop(_key(obj, obj.ref), None)
        if previous is not None:
            self._index(previous, obj.ref, present=False)
            for observer in self.observers:
                observer(previous, None)
        return previous

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """For changes that are all undone within the block. Books must not be read while any of them stands."""
        observers, self.observers = self.observers, []
        try:
            yield
        finally:
            self.observers = observers

    def pool(self, pool_id: PoolId) -> Pool | None:
        pool = self._pools.get(pool_id)
        if pool is None and pool_id in self.slices_by_pool:
            pool = self._pools[pool_id] = build_pool(pool_id, self.slices_by_pool[pool_id])
        return pool

    def pools(self) -> list[Pool]:
        return self._sorted_pools(self.slices_by_pool)

    def pools_at(self, site: str) -> list[Pool]:
        return self._sorted_pools({slice_.pool_id for slice_ in self.slices_by_site[site]})

    def offer(self, device: DeviceId) -> Offer | None:
        pool = self.pool(device.pool_id)
        return pool.offers.get(device.device) if pool else None

    def nodes_selected_by(self, selector: NodeSelector | None) -> list[Node]:
        """All nodes for None."""
        if selector is None:
            return list(self.nodes.values())
        found: dict[Ref, Node] = {}
        for term in selector.node_selector_terms:
            candidates: Iterable[Node] = self.nodes.values()
            if narrow := next((each for each in term.match_expressions if each.operator == "In"), None):
                by_value = self.nodes_by_label(narrow.key)
                candidates = [node for value in narrow.values for node in by_value.get(value, ())]
            found |= {node.ref: node for node in candidates if term.matches(node.metadata.name, node.metadata.labels)}
        return list(found.values())

    def nodes_by_label(self, key: str) -> Mapping[str, list[Node]]:
        if key not in self._nodes_by_label:
            by_value = self._nodes_by_label[key] = {}
            for node in self.nodes.values():
                if (value := node.metadata.labels.get(key)) is not None:
                    by_value.setdefault(value, []).append(node)
        return self._nodes_by_label[key]

    def class_serving(self, resource: str) -> DeviceClass | None:
        """The class behind an extended resource. Of several, the newest wins, then the first by name."""
        if resource.startswith(CLASS_RESOURCE_PREFIX):
            return self.classes.get(resource.removeprefix(CLASS_RESOURCE_PREFIX))
        names = sorted(name for name, each in self.classes.items() if each.spec.extended_resource_name == resource)
        return max((self.classes[name] for name in names), key=lambda c: c.metadata.creation_timestamp, default=None)

    def lacks(self, kind: str, *, node: str | None = None, namespace: str | None = None) -> bool:
        """Whether objects of this kind may exist that we could not read."""
        return any(gap.hides(kind, node=node, namespace=namespace) for gap in self.gaps)

    def _sorted_pools(self, ids: Iterable[PoolId]) -> list[Pool]:
        return [pool for pool_id in sorted(ids) if (pool := self.pool(pool_id))]

    def _index(self, obj: Object, ref: Ref, *, present: bool) -> None:
        if isinstance(obj, Pod):
            if obj.finished:
                return
            spec, status = obj.spec, obj.status
            self.pods_by_node.update(spec.node_name, ref, obj, present)
            self.pods_by_namespace.update(ref.namespace, ref, obj, present)
            if obj.metadata.annotations and obj.asks_for_fraction:
                self.fractional_pods_by_node.update(spec.node_name, ref, obj, present)
            if status.nominated_node_name and not spec.node_name:
                self.pods_by_nominated_node.update(status.nominated_node_name, ref, obj, present)
            if spec.affinity.pod_anti_affinity.required:
                self.pods_with_anti_affinity.update(bool(spec.node_name), ref, obj, present)
            for entry in spec.resource_claims + status.resource_claim_statuses:
                if entry.resource_claim_name:
                    self.pods_by_claim_name.update(Ref(ref.namespace, entry.resource_claim_name), ref, obj, present)
            if name := status.extended_resource_claim_status.resource_claim_name:
                self.pods_by_claim_name.update(Ref(ref.namespace, name), ref, obj, present)
            if name := spec.scheduling_group.pod_group_name:
                self.pods_by_group.update(Ref(ref.namespace, name), ref, obj, present)
        elif isinstance(obj, ResourceClaim):
            if owner := obj.metadata.owner:
                self.claims_by_owner.update(Ref(ref.namespace, owner.name), ref, obj, present)
            for result in obj.results:
                self.claims_by_pool.update(PoolId(result.driver, result.pool), ref, obj, present)
        elif isinstance(obj, ResourceSlice):
            self._pools.pop(obj.pool_id, None)
            self.slices_by_pool.update(obj.pool_id, ref, obj, present)
            for site in {site_of(obj, device) for device in obj.spec.devices}:
                self.slices_by_site.update(site, ref, obj, present)
        elif isinstance(obj, Node):
            self._nodes_by_label.clear()
        elif isinstance(obj, DeviceTaintRule):
            if selector := obj.spec.device_selector:
                self.taint_rules_by_pool.update(selector.pool, ref, obj, present)
        elif isinstance(obj, PodGroup):
            for entry in obj.status.resource_claim_statuses:
                self.groups_by_claim_name.update(Ref(ref.namespace, entry.resource_claim_name), ref, obj, present)


def _key(obj: Object, ref: Ref) -> Hashable:
    if isinstance(obj, Other):
        return obj.kind, ref
    return ref if obj.NAMESPACED else ref.name
