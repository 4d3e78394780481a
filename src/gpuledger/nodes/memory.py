"""What one pass hands to the next. `Record` is the part that is kept in the cluster, and so outlasts a restart."""

import hashlib

import msgspec
from msgspec import Struct, field

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.settings import decode_stored
from gpuledger.cluster.times import backoff_seconds
from gpuledger.nodes.settings import NodeSettings

FORMAT_VERSION = 1
RECORD_KEY = "record"


class Order(Struct, frozen=True, rename="camel"):
    """The pods that a group's newest nodes were bought for."""

    pods: tuple[str, ...]
    # When the last of those nodes came up or was given up on.
    arrived_at: float | None = None


class Backoff(Struct, frozen=True, rename="camel"):
    failed_at: float
    seconds: float
    until: float
    cause: str


class Record(Struct, rename="camel"):
    version: int = FORMAT_VERSION
    orders: dict[str, Order] = {}
    backoffs: dict[str, Backoff] = {}
    # By group: how many replicas have had no Machine, and since when.
    unfilled: dict[str, tuple[int, float]] = {}
    added_at: float = 0
    deleted_at: float = 0
    failed_at: float = 0

    def copy(self) -> "Record":
        tables = {"orders": dict(self.orders), "backoffs": dict(self.backoffs), "unfilled": dict(self.unfilled)}
        return msgspec.structs.replace(self, **tables)

    def back_off(self, group: str, cause: str, failed_at: float, now: float, settings: NodeSettings) -> None:
        """Each failure counts once, by its time. That of a failed Machine is its deadline, which may lie ahead."""
        last, start = self.backoffs.get(group), min(failed_at, now)
        if (last and failed_at <= last.failed_at) or now - start >= settings.node_group_backoff_reset_timeout:
            return
        first = last.seconds if last else settings.initial_node_group_backoff_duration
        is_repeat = last is not None and start >= last.until
        seconds = backoff_seconds(is_repeat, first=first, most=max(first, settings.max_node_group_backoff_duration))
        self.backoffs[group] = Backoff(failed_at, seconds, start + seconds, cause)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "Record":
        """A ValueError says why the text cannot be read."""
        return decode_stored(text, cls, FORMAT_VERSION)


class NodeMemory(Struct):
    record: Record = field(default_factory=Record)
    # By node. These start again after a restart, since nobody watched the node meanwhile.
    unneeded_since: dict[str, float] = {}
    simulated_at: dict[str, float] = {}
    emptied_at: dict[str, float] = {}


def pod_id(pod: Pod) -> str:
    """Short, so that the pods of a very large scale-up fit in a ConfigMap."""
    return hashlib.sha256(f"{pod.ref}/{pod.metadata.uid}".encode()).hexdigest()[:10]
