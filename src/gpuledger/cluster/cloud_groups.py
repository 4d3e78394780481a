"""A cloud's node group, as its provider last described it.

No API server has this kind. It is an object so that a snapshot can hold it, and a plan replays without the cloud.
"""

import hashlib
from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec import field

from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.taints import Taint

DRA_DRIVER_KEY = "gpuledger/dra-driver"


class CloudInstance(Part, frozen=True):
    provider_id: str = field(name="providerID")
    # What the autoscaler's record calls it. A snapshot replaces the provider id, and keeps this.
    key: str = ""
    deleting: bool = False
    # Why it will never start.
    error: str = ""
    # Its Node, where the provider names one.
    node_name: str = ""
    # Made from earlier settings of its group; or, in a group of several types, larger than the smallest.
    differs: Literal["", "outdated", "larger"] = ""


def instance_key(provider_id: str) -> str:
    return hashlib.sha256(provider_id.encode()).hexdigest()[:12]


class CloudNode(Part, frozen=True):
    """The least that a new node of the group will have."""

    labels: Mapping[str, str] = EMPTY
    taints: tuple[Taint, ...] = ()
    allocatable: Mapping[str, Quantity] = EMPTY
    # Its physical cards, where the cloud tells.
    cards: Count = 0
    model: str = ""
    dra_driver: str = ""
    # The value of gpuledger/devices.
    devices: str | None = None
    # The keys of those labels that its user has stated, which a node lacks only until it has been set up.
    promised_labels: tuple[str, ...] = ()


class LaunchFailure(Part, frozen=True):
    message: str
    time: str = ""


class CloudGroupSpec(Part, frozen=True):
    size: Count = 0
    min_size: Count = 0
    max_size: Count = 0
    template: CloudNode = CloudNode()
    # By Cluster Autoscaler's names for them, such as `scaledownunneededtime`.
    options: Mapping[str, str] = EMPTY
    # The zones that the cloud chooses among for each new instance.
    zones: tuple[str, ...] = ()
    gpu_label: str = ""


class CloudGroupStatus(Part, frozen=True):
    instances: tuple[CloudInstance, ...] = ()
    # The latest, while the group has fewer instances than its size and is launching none.
    launch_failure: LaunchFailure | None = None
    # Why it cannot be managed.
    unsupported: str = ""
    warnings: tuple[str, ...] = ()


class CloudGroup(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("gpuledger/v1",)
    NAMESPACED: ClassVar[bool] = False

    spec: CloudGroupSpec = CloudGroupSpec()
    status: CloudGroupStatus = CloudGroupStatus()
