"""What one pass hands to the next. `Record` is the part that is kept in the cluster, and so outlasts a restart."""

import hashlib
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from gpuledger.cluster.pods import Pod
from gpuledger.cluster.settings import decode_stored
from gpuledger.cluster.times import backoff_seconds
from gpuledger.nodes.settings import NodeSettings

FORMAT_VERSION = 1
RECORD_KEY = "record"
# For how long after a failure the nodes that came are given back, if no pod is found to need them.
_GIVE_BACK_SECONDS = 120


class Order(Struct, frozen=True, rename="camel"):
    """The pods that a group's newest nodes were bought for."""

    pods: tuple[str, ...]
    # When the last of those nodes came up or was given up on.
    arrived_at: float | None = None


class Failure(NamedTuple):
    cause: str
    at: float
    timed_out: bool = False


class Backoff(Struct, frozen=True, rename="camel", omit_defaults=True):
    failed_at: float
    seconds: float
    until: float
    cause: str
    # Whether nodes were waited for in vain, as opposed to being refused.
    timed_out: bool = False


class Resize(Struct, frozen=True, rename="camel"):
    """A change of size that a cloud has been asked for, and does not show yet."""

    before: int
    after: int
    at: float
    # False where the process stopped at about that moment.
    was_sent: bool = False

    def is_shown_by(self, size: int) -> bool:
        return size >= self.after if self.after > self.before else size <= self.after


class Unjoined(Struct, frozen=True, rename="camel"):
    """A cloud's instance that has no Node."""

    first_seen: str
    # Whether it appeared after we had grown its group.
    was_bought: bool


class Record(Struct, rename="camel"):
    version: int = FORMAT_VERSION
    orders: dict[str, Order] = {}
    backoffs: dict[str, Backoff] = {}
    # By group: how many replicas have had no Machine, and since when.
    unfilled: dict[str, tuple[int, float]] = {}
    added_at: float = 0
    deleted_at: float = 0
    failed_at: float = 0
    # By group: when it was last grown; when last for a gang; and since when its new nodes are of a gang's purchase
    # that has failed in part.
    grown_at: dict[str, float] = {}
    grown_for_gang_at: dict[str, float] = {}
    half_bought: dict[str, float] = {}
    give_back_until: float = 0
    resizes: dict[str, Resize] = {}
    # By group, when it last refused to give up what never became a node.
    refused_at: dict[str, float] = {}
    # By the key of a cloud's instance. `deleted` has when that was asked for, or was last seen to be under way.
    unjoined: dict[str, Unjoined] = {}
    deleted: dict[str, float] = {}

    def copy(self) -> "Record":
        tables = {name: dict(each) for name, each in msgspec.structs.asdict(self).items() if isinstance(each, dict)}
        return msgspec.structs.replace(self, **tables)

    def fail_purchase(self, group: str, failure: Failure, now: float, settings: NodeSettings) -> None:
        """The group backs off, its pods are planned for anew, and what a gang got with it may be given back.

        Each failure counts once, by its time. That of a failed Machine is its deadline, which may lie ahead.
        """
        last, start = self.backoffs.get(group), min(failure.at, now)
        is_known = (
            last and failure.at <= last.failed_at and not last.until <= failure.at <= min(now, last.failed_at - 1)
        )
        if is_known or now - start >= settings.node_group_backoff_reset_timeout:
            return
        first = last.seconds if last else settings.initial_node_group_backoff_duration
        is_repeat = last is not None and start >= last.until
        seconds = backoff_seconds(is_repeat, first=first, most=max(first, settings.max_node_group_backoff_duration))
        self.backoffs[group] = Backoff(failure.at, seconds, start + seconds, failure.cause, failure.timed_out)
        if now < start + seconds:
            self.orders.pop(group, None)
            if (bought_at := self.grown_for_gang_at.get(group)) is not None:
                together = {name: at for name, at in self.grown_for_gang_at.items() if at == bought_at}
                self.half_bought, self.give_back_until = together | self.half_bought, now + _GIVE_BACK_SECONDS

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
