"""The answers that placement gives for one pod and one node."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct

from gpuledger.cluster.claims import DeviceResult
from gpuledger.cluster.links import Link
from gpuledger.cluster.meta import EMPTY, Object
from gpuledger.cluster.quantity import Exact


class Code(StrEnum):
    """Why a pod or gang cannot start. Decisions read the code, and words are made from it last."""

    CANNOT_TELL = "cannot-tell"
    SCHEDULING_GATE = "scheduling-gate"
    MISSING_CLAIM = "missing-claim"
    MISSING_TEMPLATE = "missing-template"
    MISSING_CLASS = "missing-class"
    CLAIM_UNUSABLE = "claim-unusable"
    SELECTOR_ERROR = "selector-error"
    ALLOCATION_ERROR = "allocation-error"
    NO_NODES = "no-nodes"
    NODE_NAME = "node-name"
    NODE_SELECTOR = "node-selector"
    NODE_AFFINITY = "node-affinity"
    CORDONED = "cordoned"
    NODE_TAINT = "node-taint"
    NODE_FEATURE = "node-feature"
    HOST_PORT = "host-port"
    ALLOCATED_ELSEWHERE = "allocated-elsewhere"
    NO_DEVICE_OF_CLASS = "no-device-of-class"
    NO_DEVICE_MATCHES = "no-device-matches"
    TOO_FEW_DEVICES = "too-few-devices"
    DEVICE_TOO_SMALL = "device-too-small"
    INCOMPLETE_POOL = "incomplete-pool"
    DEVICE_TAINT = "device-taint"
    DEVICES_IN_USE = "devices-in-use"
    CAPACITY_IN_USE = "capacity-in-use"
    PARTITION_CONFLICT = "partition-conflict"
    CONSTRAINT = "constraint"
    REQUESTS_COMPETE = "requests-compete"
    RESOURCE_NOT_OFFERED = "resource-not-offered"
    RESOURCE_TOO_SMALL = "resource-too-small"
    RESOURCE_IN_USE = "resource-in-use"
    SHARE_TOO_LARGE = "share-too-large"
    SHARES_IN_USE = "shares-in-use"
    ONE_UNIT_EACH = "one-unit-each"
    MISSING_VOLUME = "missing-volume"
    VOLUME_UNUSABLE = "volume-unusable"
    VOLUME_NODE_AFFINITY = "volume-node-affinity"
    VOLUME_BINDING = "volume-binding"
    VOLUME_LIMIT = "volume-limit"
    DISK_IN_USE = "disk-in-use"
    TOPOLOGY_KEY = "topology-key"
    TOPOLOGY_SPREAD = "topology-spread"
    POD_AFFINITY = "pod-affinity"
    POD_ANTI_AFFINITY = "pod-anti-affinity"
    REPELLED = "repelled"
    SHORTFALL = "shortfall"
    SCHEDULER_NODE_SELECTOR = "scheduler-node-selector"
    NODE_POOL = "node-pool"
    UNFENCED = "unfenced"
    DUAL_ALLOCATORS = "dual-allocators"
    SHARED_BY_SCHEME = "shared-by-scheme"
    ROOM_RESERVED = "room-reserved"
    UNSUPPORTED_FRACTION = "unsupported-fraction"
    GANG_INCOMPLETE = "gang-incomplete"
    MISSING_QUEUE = "missing-queue"
    QUEUE_LIMIT = "queue-limit"
    QUEUE_QUOTA = "queue-quota"


class Refusal(Struct, frozen=True, gc=False):
    """Why a pod does not go on a node. Refusals with the same code and subject make one reason."""

    code: Code
    subject: Hashable = None
    # How much the node has of what is wanted, and how much is wanted.
    have: Exact = 0
    need: Exact = 0
    # An example of what is in the way on this node.
    detail: Any = None
    # As in kube-scheduler, an error on one candidate node keeps the pod off all of them.
    fatal: bool = False

    @property
    def unsure(self) -> bool:
        return self.code == Code.CANNOT_TELL


def cannot_tell(cause: str) -> Refusal:
    return Refusal(Code.CANNOT_TELL, cause)


class Grant(NamedTuple):
    """The devices chosen for a claim that had none."""

    link: Link
    results: tuple[DeviceResult, ...]
    # The position of each alternative that was taken. Earlier ones are preferred.
    ranks: tuple[int, ...] = ()


class Shares(NamedTuple):
    """How a pod's shares of cards are recorded once it is placed."""

    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY
    placeholders: tuple[Object, ...] = ()


class Placement(NamedTuple):
    node: str
    grants: tuple[Grant, ...] = ()
    # Volume claims and volumes as they will be once the pod is there.
    storage: tuple[Object, ...] = ()
    shares: Shares | None = None


@dataclass
class Budget:
    """What all the searches for one question may spend."""

    # Devices looked at, which is under a second.
    steps: int = 200_000
    # Tries of a gang's pod on a node. One among many devices counts for more.
    tries: int = 10_000
