"""What the API server consults before it creates a pod: quotas, limit ranges and runtime classes."""

from collections.abc import Mapping
from typing import ClassVar

from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.taints import Toleration


class QuotaScope(Part, frozen=True):
    scope_name: str = ""
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class ScopeSelector(Part, frozen=True):
    match_expressions: tuple[QuotaScope, ...] = ()


class ResourceQuotaSpec(Part, frozen=True):
    hard: Mapping[str, Quantity] = EMPTY
    scopes: tuple[str, ...] = ()
    scope_selector: ScopeSelector = ScopeSelector()


class ResourceQuotaStatus(Part, frozen=True):
    used: Mapping[str, Quantity] = EMPTY


class ResourceQuota(Object, frozen=True, kw_only=True):
    spec: ResourceQuotaSpec = ResourceQuotaSpec()
    status: ResourceQuotaStatus = ResourceQuotaStatus()


class LimitRangeItem(Part, frozen=True):
    type: str = ""
    min: Mapping[str, Quantity] = EMPTY
    max: Mapping[str, Quantity] = EMPTY
    default: Mapping[str, Quantity] = EMPTY
    default_request: Mapping[str, Quantity] = EMPTY
    max_limit_request_ratio: Mapping[str, Quantity] = EMPTY


class LimitRangeSpec(Part, frozen=True):
    limits: tuple[LimitRangeItem, ...] = ()


class LimitRange(Object, frozen=True, kw_only=True):
    spec: LimitRangeSpec = LimitRangeSpec()


class Overhead(Part, frozen=True):
    pod_fixed: Mapping[str, Quantity] = EMPTY


class RuntimeScheduling(Part, frozen=True):
    node_selector: Mapping[str, str] = EMPTY
    tolerations: tuple[Toleration, ...] = ()


class RuntimeClass(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("node.k8s.io/v1",)
    NAMESPACED: ClassVar[bool] = False

    overhead: Overhead = Overhead()
    scheduling: RuntimeScheduling = RuntimeScheduling()


KINDS: tuple[type[Object], ...] = (ResourceQuota, LimitRange, RuntimeClass)
