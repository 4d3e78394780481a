"""What users ask of DRA and what they were given: claims and their templates, in the v1 shape."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from msgspec import Meta, field

from gpuledger.cluster.devices import DRA_VERSIONS, DeviceId, Selector
from gpuledger.cluster.meta import EMPTY, CheckedPart, Condition, Object, Part
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.selectors import NodeSelector
from gpuledger.cluster.taints import Toleration

# The controller manager takes an allocation back only from a claim that has this.
FINALIZER = "resource.kubernetes.io/delete-protection"
EXTENDED_CLAIM_ANNOTATION = "resource.kubernetes.io/extended-resource-claim"
# The entry of its owner's `resourceClaims` that a claim was generated for.
ENTRY_ANNOTATIONS = ("resource.kubernetes.io/pod-claim-name", "resource.kubernetes.io/podgroup-claim-name")


class CapacityRequests(CheckedPart, frozen=True):
    requests: Mapping[str, Quantity] = EMPTY


class Ask(CheckedPart, frozen=True):
    """The `exactly` of a request, or one of its `firstAvailable` alternatives."""

    device_class_name: str
    name: str = ""
    selectors: tuple[Selector, ...] = ()
    allocation_mode: str = ""
    count: Annotated[int, Meta(ge=0)] = 0
    admin_access: bool = False
    capacity: CapacityRequests = CapacityRequests()
    tolerations: tuple[Toleration, ...] = ()

    @property
    def wants_all(self) -> bool:
        return self.allocation_mode == "All"

    @property
    def has_known_mode(self) -> bool:
        return self.allocation_mode in ("", "ExactCount", "All")

    @property
    def least_devices(self) -> int:
        """An omitted count is 1, and `All` needs at least one device."""
        return 1 if self.wants_all else self.count or 1


class Request(CheckedPart, frozen=True):
    name: str = ""
    exactly: Ask | None = None
    first_available: tuple[Ask, ...] = ()

    @property
    def alternatives(self) -> tuple[Ask, ...]:
        return (self.exactly,) if self.exactly else self.first_available


class Constraint(CheckedPart, frozen=True):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class OpaqueConfig(Part, frozen=True):
    """A driver's parameters. They do not change an allocation and may be secret, so they are not read."""


class DeviceClaim(CheckedPart, frozen=True):
    requests: tuple[Request, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    config: tuple[OpaqueConfig, ...] = ()


class ClaimSpec(CheckedPart, frozen=True):
    devices: DeviceClaim = DeviceClaim()

    def asks(self) -> list[Ask]:
        return [ask for request in self.devices.requests for ask in request.alternatives]


class DeviceResult(Part, frozen=True):
    """One device, or one share of a device, in an allocation."""

    driver: str
    pool: str
    device: str
    request: str = ""
    admin_access: bool = False
    share_id: str = field(default="", name="shareID")
    consumed_capacity: Mapping[str, Quantity] = EMPTY
    tolerations: tuple[Toleration, ...] = ()
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()

    @property
    def device_id(self) -> DeviceId:
        return DeviceId(self.driver, self.pool, self.device)


class AllocatedDevices(Part, frozen=True):
    results: tuple[DeviceResult, ...] = ()


class Allocation(Part, frozen=True):
    devices: AllocatedDevices = AllocatedDevices()
    node_selector: NodeSelector | None = None


class Consumer(Part, frozen=True):
    resource: str = ""
    name: str = ""
    uid: str = ""
    api_group: str = ""


class DeviceStatus(Part, frozen=True):
    """What a driver says of an allocated device."""

    driver: str = ""
    pool: str = ""
    device: str = ""
    share_id: str = field(default="", name="shareID")
    conditions: tuple[Condition, ...] = ()


class ClaimStatus(Part, frozen=True):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()
    devices: tuple[DeviceStatus, ...] = ()


class ResourceClaim(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = DRA_VERSIONS

    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()

    @property
    def allocated(self) -> bool:
        return self.status.allocation is not None

    @property
    def results(self) -> tuple[DeviceResult, ...]:
        allocation = self.status.allocation
        return allocation.devices.results if allocation else ()


class TemplateSpec(Part, frozen=True):
    spec: ClaimSpec


class ResourceClaimTemplate(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = DRA_VERSIONS

    spec: TemplateSpec
