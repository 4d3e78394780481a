"""The volume filters: where a bound volume is, where one could be bound or made, and how many a node can attach."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpuledger.cluster.meta import NEW, Metadata, Object, Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import (
    DEFAULT_CLASS_ANNOTATION,
    SELECTED_NODE_ANNOTATION,
    STORAGE_KINDS,
    CSINode,
    Named,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    Volume,
)
from gpuledger.placement.pending_claims import missing
from gpuledger.placement.verdicts import Code, Refusal, cannot_tell

_ZONE_LABELS = {
    f"{old_or_new}/{level}": f"topology.kubernetes.io/{level}"
    for old_or_new in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for level in ("zone", "region")
}
_NO_PROVISIONER = ("", "kubernetes.io/no-provisioner")


def uses_storage(pod: Pod) -> bool:
    return any(each.persistent_volume_claim or each.ephemeral or each.disk for each in pod.spec.volumes)


class Volumes:
    """The volumes of one pod, as the snapshot is now."""

    def __init__(self, snapshot: Snapshot, pod: Pod) -> None:
        self._snapshot = snapshot
        self._pod = pod
        self._claims = dict(_claims_of(snapshot, pod))
        self._free: dict[Ref, list[PersistentVolume]] = {}

    def check_pod(self) -> Refusal | None:
        """What rules out every node."""
        snapshot = self._snapshot
        for ref, claim in self._claims.items():
            if claim is None:
                return missing(snapshot, "PersistentVolumeClaim", ref, Code.MISSING_VOLUME)
            if unread := next((kind for kind in STORAGE_KINDS[1:] if snapshot.lacks(kind.__name__)), None):
                return cannot_tell(f"it has volumes, and not every {unread.__name__} could be read")
            if cause := self._fault(claim):
                return Refusal(Code.VOLUME_UNUSABLE, f"Volume claim {ref} {cause}")
            if claim.spec.volume_name and self._bound(claim) is None:
                return missing(snapshot, "PersistentVolume", claim.spec.volume_name, Code.MISSING_VOLUME)
        return None

    def _fault(self, claim: PersistentVolumeClaim) -> str:
        if claim.metadata.deletion_timestamp:
            return "is being deleted"
        if claim.status.phase == "Lost":
            return "has lost its volume"
        if "ReadWriteOncePod" in claim.spec.access_modes and self._snapshot.stored(claim):
            for pod in self._snapshot.pods_by_namespace[claim.metadata.namespace]:
                if pod.spec.node_name and claim.ref in dict(_claims_of(self._snapshot, pod)):
                    user = "another pod of the workload" if pod.metadata.name.endswith(NEW) else pod.ref
                    return f"is ReadWriteOncePod, and {user} uses it"
        of_class = self._class_of(claim)
        if claim.spec.volume_name or (of_class and of_class.volume_binding_mode == "WaitForFirstConsumer"):
            return ""
        # A claim that does not exist yet will be bound as soon as it does, though we cannot know to what.
        will_bind = of_class and of_class.provisioner not in _NO_PROVISIONER and not claim.metadata.uid
        return "" if will_bind and not claim.status.phase else "is not bound, and its class does not wait for a pod"

    def check(self, node: Node) -> tuple[Object, ...] | Refusal:
        """The claims and volumes that change if the pod goes there."""
        changed: list[Object] = []
        claims = [claim for claim in self._claims.values() if claim]
        for claim in sorted(claims, key=_size):
            if volume := self._bound(claim):
                if not _reaches(volume, node) or not _in_zone(volume, node):
                    return Refusal(Code.VOLUME_NODE_AFFINITY, claim.ref, detail=volume)
            elif found := self._bind_or_provision(claim, node, changed):
                changed += found
            else:
                return Refusal(Code.VOLUME_BINDING, claim.ref)
        return self._check_disks(node) or self._check_limits(claims, node) or tuple(changed)

    @property
    def has_unbound_shared_claim(self) -> bool:
        """Whether the node that this pod gets may decide where other pods can go."""
        names = {
            each.persistent_volume_claim.claim_name for each in self._pod.spec.volumes if each.persistent_volume_claim
        }
        return any(claim and ref.name in names and not claim.spec.volume_name for ref, claim in self._claims.items())

    def has_rival_volumes(self, nodes: Iterable[Node]) -> bool:
        """Whether on some node a claim could be bound to either of two volumes that reach different nodes."""
        unbound = [claim for claim in self._claims.values() if claim and not claim.spec.volume_name]
        by_reach = {repr(each.spec.node_affinity): each for claim in unbound for each in self._free_volumes(claim)}
        return len(by_reach) > 1 and any(sum(_reaches(each, node) for each in by_reach.values()) > 1 for node in nodes)

    def _bind_or_provision(self, claim: PersistentVolumeClaim, node: Node, taken: list[Object]) -> list[Object]:
        name, selected = node.metadata.name, claim.metadata.annotations.get(SELECTED_NODE_ANNOTATION)
        if selected not in (None, name):
            return []
        for volume in () if selected else self._free_volumes(claim):
            if _reaches(volume, node) and not any(
                each.kind == volume.kind and each.ref == volume.ref for each in taken
            ):
                held = replace(volume.spec, claim_ref=Named(claim.metadata.name, claim.metadata.namespace))
                return [
                    replace(volume, spec=held),
                    replace(claim, spec=replace(claim.spec, volume_name=volume.ref.name)),
                ]
        of_class, labels = self._class_of(claim), node.metadata.labels
        if of_class is None or of_class.provisioner in _NO_PROVISIONER:
            return []
        topologies = [each.match_label_expressions for each in of_class.allowed_topologies]
        if topologies and not any(all(labels.get(each.key) in each.values for each in terms) for terms in topologies):
            return []
        if {"ReadWriteMany", "ReadOnlyMany"} & set(claim.spec.access_modes) and not selected:
            return [claim]  # The volume that is made for it will serve other nodes too.
        annotations = {**claim.metadata.annotations, SELECTED_NODE_ANNOTATION: name}
        return [replace(claim, metadata=replace(claim.metadata, annotations=annotations))]

    def _free_volumes(self, claim: PersistentVolumeClaim) -> list[PersistentVolume]:
        """Those that would serve the claim, smallest first. One that is kept for it rules out the others."""
        if claim.ref not in self._free:
            spec, of_class = claim.spec, self._class_of(claim)
            large = [
                volume
                for volume in self._snapshot.table(PersistentVolume).values()
                if _size(volume) >= _size(claim)
                and volume.spec.volume_mode == spec.volume_mode
                and not volume.metadata.deletion_timestamp
            ]
            kept = [each for each in large if each.spec.claim_ref == Named(claim.ref.name, claim.ref.namespace)]
            free = [
                volume
                for volume in large
                if volume.spec.claim_ref is None
                and volume.status.phase in ("", "Available")
                and volume.spec.storage_class_name == (of_class.metadata.name if of_class else "")
                and set(spec.access_modes) <= set(volume.spec.access_modes)
                and (spec.selector is None or spec.selector.matches(volume.metadata.labels))
            ]
            self._free[claim.ref] = kept or sorted(free, key=lambda volume: (_size(volume), volume.ref))
        return self._free[claim.ref]

    def _check_disks(self, node: Node) -> Refusal | None:
        for own in filter(lambda volume: volume.disk, self._pod.spec.volumes):
            for pod in self._snapshot.pods_by_node[node.metadata.name]:
                if any(_conflict(own, other) for other in pod.spec.volumes):
                    return Refusal(Code.DISK_IN_USE, own.name, detail=pod.ref)
        return None

    def _check_limits(self, claims: list[PersistentVolumeClaim], node: Node) -> Refusal | None:
        csi_node = self._snapshot.table(CSINode).get(node.metadata.name)
        limits = {each.name: each.allocatable.count for each in csi_node.spec.drivers} if csi_node else {}
        wanted = {each for each in self._attachments(claims) if limits.get(each[0]) is not None}
        pods = self._snapshot.pods_by_node[node.metadata.name] if wanted else ()
        attached = set(
            self._attachments(claim for pod in pods for _, claim in _claims_of(self._snapshot, pod) if claim)
        )
        for driver in sorted({driver for driver, _ in wanted - attached}):
            used, new = (sum(each[0] == driver for each in group) for group in (attached, wanted - attached))
            if used + new > (limit := limits[driver] or 0):
                return Refusal(Code.VOLUME_LIMIT, driver, max(0, limit - used), new)
        return None

    def _attachments(self, claims: Iterable[PersistentVolumeClaim]) -> Iterator[tuple[str, object]]:
        for claim in claims:
            if volume := self._bound(claim):
                yield from [(volume.spec.csi.driver, volume.spec.csi.volume_handle)] if volume.spec.csi else []
            elif of_class := self._class_of(claim):
                yield of_class.provisioner, claim.ref

    def _bound(self, claim: PersistentVolumeClaim) -> PersistentVolume | None:
        return self._snapshot.table(PersistentVolume).get(claim.spec.volume_name)

    def _class_of(self, claim: PersistentVolumeClaim) -> StorageClass | None:
        classes = self._snapshot.table(StorageClass)
        if claim.spec.storage_class_name is not None:
            return classes.get(claim.spec.storage_class_name)
        defaults = [
            each for each in classes.values() if each.metadata.annotations.get(DEFAULT_CLASS_ANNOTATION) == "true"
        ]
        return max(defaults, key=lambda each: (each.metadata.creation_timestamp, each.ref), default=None)


def _claims_of(snapshot: Snapshot, pod: Pod) -> Iterator[tuple[Ref, PersistentVolumeClaim | None]]:
    claims, namespace = snapshot.table(PersistentVolumeClaim), pod.metadata.namespace
    for volume in pod.spec.volumes:
        if volume.persistent_volume_claim:
            ref = Ref(namespace, volume.persistent_volume_claim.claim_name)
            yield ref, claims.get(ref)
        elif volume.ephemeral:
            ref, spec = (
                Ref(namespace, f"{pod.metadata.name}-{volume.name}"),
                volume.ephemeral.volume_claim_template.spec,
            )
            yield ref, claims.get(ref) or PersistentVolumeClaim(metadata=Metadata(ref.name, namespace), spec=spec)


def _size(obj: PersistentVolume | PersistentVolumeClaim) -> Exact:
    amounts = obj.spec.capacity if isinstance(obj, PersistentVolume) else obj.spec.resources.requests
    return amounts["storage"].value if "storage" in amounts else 0


def _reaches(volume: PersistentVolume, node: Node) -> bool:
    required = volume.spec.node_affinity.required
    return required is None or required.matches(node.metadata.name, node.metadata.labels)


def _in_zone(volume: PersistentVolume, node: Node) -> bool:
    """The older way to place a volume, by its labels. It does not apply to a node with no such label at all."""
    labels, wanted = node.metadata.labels, volume.metadata.labels
    return labels.keys().isdisjoint(_ZONE_LABELS) or all(
        labels.get(key, labels.get(new_key)) in wanted[key].split("__")
        for key, new_key in _ZONE_LABELS.items()
        if key in wanted
    )


def _conflict(own: Volume, other: Volume) -> bool:
    first, second = own.disk, other.disk
    if not (first and second) or replace(first, read_only=False) != replace(second, read_only=False):
        return False
    return bool(own.aws_elastic_block_store) or not (first.read_only and second.read_only)
