"""Volumes, as far as they tie a pod to nodes."""

from collections.abc import Mapping
from typing import ClassVar

from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.selectors import LabelSelector, NodeSelector

SELECTED_NODE_ANNOTATION = "volume.kubernetes.io/selected-node"
DEFAULT_CLASS_ANNOTATION = "storageclass.kubernetes.io/is-default-class"
_STORAGE_VERSIONS = ("storage.k8s.io/v1",)


class StorageRequests(Part, frozen=True):
    requests: Mapping[str, Quantity] = EMPTY


class VolumeClaimSpec(Part, frozen=True):
    access_modes: tuple[str, ...] = ()
    resources: StorageRequests = StorageRequests()
    selector: LabelSelector | None = None
    # None is the default class, and "" no class.
    storage_class_name: str | None = None
    volume_mode: str = "Filesystem"
    volume_name: str = ""


class Phase(Part, frozen=True):
    phase: str = ""


class PersistentVolumeClaim(Object, frozen=True, kw_only=True):
    spec: VolumeClaimSpec = VolumeClaimSpec()
    status: Phase = Phase()


class Named(Part, frozen=True):
    name: str = ""
    namespace: str = ""


class VolumeClaimTemplate(Part, frozen=True):
    metadata: Named = Named()
    spec: VolumeClaimSpec = VolumeClaimSpec()


class Ephemeral(Part, frozen=True):
    volume_claim_template: VolumeClaimTemplate = VolumeClaimTemplate()


class ClaimSource(Part, frozen=True):
    claim_name: str = ""


class Disk(Part, frozen=True, rename={"pd_name": "pdName", "volume_id": "volumeID", "read_only": "readOnly"}):
    """A disk that a pod names directly. Which fields are set depends on its type."""

    pd_name: str = ""
    volume_id: str = ""
    iqn: str = ""
    pool: str = ""
    image: str = ""
    read_only: bool = False


class EmptyDir(Part, frozen=True):
    medium: str = ""


class HostPath(Part, frozen=True):
    """Only that a pod has one matters."""


class Volume(Part, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Ephemeral | None = None
    gce_persistent_disk: Disk | None = None
    aws_elastic_block_store: Disk | None = None
    iscsi: Disk | None = None
    rbd: Disk | None = None
    empty_dir: EmptyDir | None = None
    host_path: HostPath | None = None

    @property
    def disk(self) -> Disk | None:
        return self.gce_persistent_disk or self.aws_elastic_block_store or self.iscsi or self.rbd


class CsiSource(Part, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class VolumeAffinity(Part, frozen=True):
    required: NodeSelector | None = None


class VolumeSpec(Part, frozen=True):
    access_modes: tuple[str, ...] = ()
    capacity: Mapping[str, Quantity] = EMPTY
    claim_ref: Named | None = None
    csi: CsiSource | None = None
    node_affinity: VolumeAffinity = VolumeAffinity()
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"


class PersistentVolume(Object, frozen=True, kw_only=True):
    NAMESPACED: ClassVar[bool] = False

    spec: VolumeSpec = VolumeSpec()
    status: Phase = Phase()


class TopologyValues(Part, frozen=True):
    key: str = ""
    values: tuple[str, ...] = ()


class TopologyTerm(Part, frozen=True):
    match_label_expressions: tuple[TopologyValues, ...] = ()


class StorageClass(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = _STORAGE_VERSIONS
    NAMESPACED: ClassVar[bool] = False

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


class AttachLimit(Part, frozen=True):
    count: int | None = None


class NodeDriver(Part, frozen=True):
    name: str = ""
    allocatable: AttachLimit = AttachLimit()


class CsiNodeSpec(Part, frozen=True):
    drivers: tuple[NodeDriver, ...] = ()


class CSINode(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = _STORAGE_VERSIONS
    NAMESPACED: ClassVar[bool] = False

    spec: CsiNodeSpec = CsiNodeSpec()


STORAGE_KINDS: tuple[type[Object], ...] = (PersistentVolumeClaim, PersistentVolume, StorageClass, CSINode)
