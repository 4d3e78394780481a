"""Nodes and namespaces."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from msgspec import field

from gpuledger.cluster.meta import EMPTY, Condition, Object, Part, condition
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.taints import Taint


class Namespace(Object, frozen=True, kw_only=True):
    NAMESPACED: ClassVar[bool] = False


class NodeSpec(Part, frozen=True):
    provider_id: str = field(default="", name="providerID")
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeInfo(Part, frozen=True):
    # Only a node that a kubelet runs has one.
    kubelet_version: str = ""


class NodeStatus(Part, frozen=True):
    capacity: Mapping[str, Quantity] = EMPTY
    allocatable: Mapping[str, Quantity] = EMPTY
    conditions: tuple[Condition, ...] = ()
    node_info: NodeInfo = NodeInfo()
    declared_features: tuple[str, ...] = ()


class Units(NamedTuple):
    """An extended resource on a node. `capacity` includes a plugin's unhealthy devices and `allocatable` does not."""

    installed: int
    healthy: int


class Node(Object, frozen=True, kw_only=True):
    NAMESPACED: ClassVar[bool] = False

    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    @property
    def ready(self) -> bool:
        """A node with no Ready condition counts as Ready."""
        found = condition(self.status.conditions, "Ready")
        return found is None or found.is_true

    @property
    def state(self) -> str:
        if not self.ready:
            return "NotReady"
        return "Cordoned" if self.spec.unschedulable else "Ready"

    @property
    def allocatable(self) -> Mapping[str, Quantity]:
        """The API server defaults an absent `allocatable` to `capacity`."""
        return self.status.allocatable or self.status.capacity

    def units(self, resource: str) -> Units:
        capacity, allocatable = self.status.capacity.get(resource), self.allocatable.get(resource)
        healthy = int(allocatable.value) if allocatable else 0
        return Units(max(healthy, int(capacity.value) if capacity else 0), healthy)
