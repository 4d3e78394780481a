"""Cluster API's groups and Machines. Where v1beta1 and v1beta2 differ, both spellings are read."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import field

from gpuledger.cluster import provisioning
from gpuledger.cluster.cloud_groups import CloudGroup
from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import EMPTY, Metadata, Object, Part, Ref
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.storage import Named
from gpuledger.cluster.taints import Taint

CAPI_PREFIX = "cluster.x-k8s.io/"
CAPI_VERSIONS = (f"{CAPI_PREFIX}v1beta2", f"{CAPI_PREFIX}v1beta1")
DELETE_ANNOTATION = f"{CAPI_PREFIX}delete-machine"
AUTOSCALER_PREFIX = "cluster-autoscaler.kubernetes.io/"
CAPACITY_PREFIX = f"capacity.{AUTOSCALER_PREFIX}"
DEVICES_ANNOTATION = "gpuledger/devices"
MIRROR_ANNOTATION = "kubernetes.io/config.mirror"

TEMPLATES_CONFIG_MAP = "gpuledger-node-templates"
STATUS_CONFIG_MAP = "gpuledger-scale-nodes-status"
PRIORITIES_CONFIG_MAP = "cluster-autoscaler-priority-expander"


class ObjectRef(Part, frozen=True):
    kind: str = ""
    name: str = ""
    api_group: str = ""
    api_version: str = ""


class Bootstrap(Part, frozen=True):
    config_ref: ObjectRef = ObjectRef()


class MachineSpec(Part, frozen=True):
    cluster_name: str = ""
    provider_id: str = field(default="", name="providerID")
    infrastructure_ref: ObjectRef = ObjectRef()
    bootstrap: Bootstrap = Bootstrap()
    failure_domain: str = ""
    taints: tuple[Taint, ...] = ()


class MachineFailure(Part, frozen=True):
    failure_message: str = ""


class Deprecated(Part, frozen=True):
    v1beta1: MachineFailure = MachineFailure()


class MachineStatus(Part, frozen=True):
    phase: str = ""
    node_ref: Named = Named()
    failure_message: str = ""
    deprecated: Deprecated = Deprecated()


class Machine(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = CAPI_VERSIONS

    spec: MachineSpec = MachineSpec()
    status: MachineStatus = MachineStatus()

    @property
    def failure(self) -> str:
        status = self.status
        message = status.failure_message or status.deprecated.v1beta1.failure_message
        return message or ("its phase is Failed" if status.phase == "Failed" else "")


class MachineTemplate(Part, frozen=True):
    metadata: Metadata = Metadata()
    spec: MachineSpec = MachineSpec()


class ScalableSpec(Part, frozen=True):
    cluster_name: str = ""
    replicas: Count | None = None
    paused: bool = False
    template: MachineTemplate = MachineTemplate()
    provider_ids: tuple[str, ...] = field(default=(), name="providerIDList")


class ScalableStatus(Part, frozen=True):
    replicas: int = 0


class Scalable(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = CAPI_VERSIONS

    spec: ScalableSpec = ScalableSpec()
    status: ScalableStatus = ScalableStatus()


class MachineDeployment(Scalable, frozen=True):
    pass


class MachineSet(Scalable, frozen=True):
    pass


class MachinePool(Scalable, frozen=True):
    pass


class TemplateNodeInfo(Part, frozen=True):
    architecture: str = ""
    operating_system: str = ""


class MachineTypeStatus(Part, frozen=True):
    capacity: Mapping[str, Quantity] = EMPTY
    node_info: TemplateNodeInfo = TemplateNodeInfo()


class MachineType(Object, frozen=True, kw_only=True):
    """What a group's `infrastructureRef` names. Each provider has a kind of its own, which here is part of the name."""

    VERSIONS: ClassVar[tuple[str, ...]] = ("gpuledger/v1",)

    status: MachineTypeStatus = MachineTypeStatus()


def machine_type_ref(group: Scalable) -> Ref:
    named = group.spec.template.spec.infrastructure_ref
    return Ref(group.metadata.namespace, f"{named.kind}/{named.name}")


def as_machine_type(data: dict[str, Any], kind: str, api_version: str) -> dict[str, Any] | None:
    """A provider's object as the data of a MachineType. None for any other object."""
    metadata, status = data.get("metadata"), data.get("status")
    is_ours = api_version.startswith(f"infrastructure.{CAPI_PREFIX}") and kind.endswith(("Template", "MachinePool"))
    if not (is_ours and isinstance(metadata, dict) and isinstance(status, dict)):
        return None
    named = {"name": f"{kind}/{metadata.get('name')}", "namespace": metadata.get("namespace")}
    return {"metadata": named, "status": status}


SERVED_KINDS: tuple[type[Object], ...] = (MachineDeployment, MachineSet, MachinePool, Machine)
KINDS: tuple[type[Object], ...] = (*SERVED_KINDS, MachineType, CloudGroup, *provisioning.KINDS)
ANNOTATIONS = (
    *(CAPI_PREFIX, CAPACITY_PREFIX, AUTOSCALER_PREFIX, f"delay-deletion.{AUTOSCALER_PREFIX}"),
    *(DEVICES_ANNOTATION, MIRROR_ANNOTATION, "machinedeployment.clusters.x-k8s.io/revision"),
    *provisioning.ANNOTATIONS,
)
CONFIG_MAPS = (TEMPLATES_CONFIG_MAP, STATUS_CONFIG_MAP, PRIORITIES_CONFIG_MAP)
