"""What DRA drivers and administrators publish: slices, devices, classes and taint rules, in the v1 shape."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from gpuledger.cluster.meta import EMPTY, CheckedPart, Object, Part
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.selectors import NodeSelector
from gpuledger.cluster.taints import Taint

DRA_VERSIONS = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1")
CLASS_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"


class PoolId(NamedTuple):
    driver: str
    pool: str

    def __str__(self) -> str:
        return f"{self.driver}/{self.pool}"


class DeviceId(NamedTuple):
    driver: str
    pool: str
    device: str

    def __str__(self) -> str:
        return f"{self.driver}/{self.pool}/{self.device}"

    @property
    def pool_id(self) -> PoolId:
        return PoolId(self.driver, self.pool)


def qualify(name: str, driver: str) -> str:
    """An attribute or capacity name without a domain belongs to the driver's."""
    return name if "/" in name else f"{driver}/{name}"


class Attribute(CheckedPart, frozen=True, rename={"integer": "int", "boolean": "bool"}):
    string: str | None = None
    integer: int | None = None
    boolean: bool | None = None
    version: str | None = None
    strings: tuple[str, ...] | None = None
    ints: tuple[int, ...] | None = None
    bools: tuple[bool, ...] | None = None
    versions: tuple[str, ...] | None = None

    @property
    def text(self) -> str:
        """A single value as text; "" for a list."""
        if self.string is not None:
            return self.string
        if self.integer is not None:
            return str(self.integer)
        if self.boolean is not None:
            return str(self.boolean).lower()
        return self.version or ""


class ValidRange(CheckedPart, frozen=True):
    min: Quantity | None = None
    max: Quantity | None = None
    step: Quantity | None = None


class RequestPolicy(CheckedPart, frozen=True):
    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    valid_range: ValidRange | None = None


class Capacity(CheckedPart, frozen=True):
    value: Quantity
    request_policy: RequestPolicy | None = None


class Counter(CheckedPart, frozen=True):
    value: Quantity


class CounterSet(CheckedPart, frozen=True):
    name: str
    counters: Mapping[str, Counter] = EMPTY


class CounterUse(CheckedPart, frozen=True):
    counter_set: str
    counters: Mapping[str, Counter] = EMPTY


class Device(CheckedPart, frozen=True):
    name: str
    attributes: Mapping[str, Attribute] = EMPTY
    capacity: Mapping[str, Capacity] = EMPTY
    consumes_counters: tuple[CounterUse, ...] = ()
    taints: tuple[Taint, ...] = ()
    allow_multiple_allocations: bool = False
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()


class PoolSpec(Part, frozen=True):
    name: str
    generation: int = 0
    resource_slice_count: int = 0


class SliceSpec(Part, frozen=True):
    driver: str
    pool: PoolSpec
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    per_device_node_selection: bool = False
    devices: tuple[Device, ...] = ()
    shared_counters: tuple[CounterSet, ...] = ()


class ResourceSlice(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = DRA_VERSIONS
    NAMESPACED: ClassVar[bool] = False

    spec: SliceSpec

    @property
    def pool_id(self) -> PoolId:
        return PoolId(self.spec.driver, self.spec.pool.name)


class CelSelector(CheckedPart, frozen=True):
    expression: str


class Selector(CheckedPart, frozen=True):
    cel: CelSelector | None = None


def expressions(selectors: tuple[Selector, ...]) -> tuple[str, ...]:
    return tuple(selector.cel.expression for selector in selectors if selector.cel)


class ClassSpec(Part, frozen=True):
    selectors: tuple[Selector, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = DRA_VERSIONS
    NAMESPACED: ClassVar[bool] = False

    spec: ClassSpec = ClassSpec()


class TaintSelector(CheckedPart, frozen=True):
    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    # Kubernetes 1.33 and 1.34 only.
    device_class_name: str = ""
    selectors: tuple[Selector, ...] = ()


class TaintRuleSpec(Part, frozen=True):
    taint: Taint
    # An empty selector picks every device, an absent one none.
    device_selector: TaintSelector | None = None


class DeviceTaintRule(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = (*DRA_VERSIONS, "resource.k8s.io/v1alpha3")
    NAMESPACED: ClassVar[bool] = False

    spec: TaintRuleSpec
