"""Which endpoints a pool has, and what is known of each."""

import ipaddress
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from gpuledger.cluster.inference import ACTIVE_PORTS, InferenceModelRewrite, InferenceObjective, InferencePool
from gpuledger.cluster.meta import EMPTY, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.selectors import LabelSelector
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.router.rewrites import Split, splits_of


class PoolMember(NamedTuple):
    """One port of one pod. A listed address stands for a pod of that name, with no namespace."""

    pod: Ref
    ip: str
    port: int
    uid: str = ""
    labels: Mapping[str, str] = EMPTY
    node: str = ""
    node_ip: str = ""
    # Why it takes no requests, or "".
    trouble: str = ""
    # Its port's place among the pool's.
    rank: int = 0

    @property
    def name(self) -> str:
        """As llm-d names an endpoint."""
        return f"{self.pod.name}-rank-{self.rank}" if self.pod.namespace else self.pod.name

    @property
    def address(self) -> str:
        return joined(self.ip, self.port) if self.ip else ""


class PoolMembers(NamedTuple):
    members: Sequence[PoolMember]
    # By the name of an objective.
    priorities: Mapping[str, int] = EMPTY
    # By the model that a request names. See `rewrites.splits_of`.
    splits: Mapping[str | None, Split] = EMPTY  # type: ignore[assignment]

    def split_for(self, model: str) -> Split | None:
        return self.splits.get(model) or self.splits.get(None)


class Load(Struct, frozen=True, gc=False):
    """What a model server says of itself. None is unknown, never zero."""

    waiting: float | None = None
    running: float | None = None
    kv_usage: float | None = None
    block_tokens: int = 0
    cache_tokens: int = 0
    running_adapters: frozenset[str] = frozenset()
    waiting_adapters: frozenset[str] = frozenset()
    max_adapters: int = 0
    models: frozenset[str] = frozenset()
    custom: Mapping[str, float] = EMPTY
    read_at: float = -math.inf
    good_until: float = -math.inf


class GpuLoad(Struct, frozen=True, gc=False):
    """Of a pod's own GPUs: the highest utilisation, and whether an exporter calls one of them failed."""

    utilization: float | None = None
    failed: bool = False
    read_at: float = -math.inf
    good_until: float = -math.inf


NO_LOAD, NO_GPU_LOAD = Load(), GpuLoad()


class Endpoint:
    """A member with its last readings, however old."""

    def __init__(self, member: PoolMember) -> None:
        self.member = member
        self.address = member.address
        self.load = NO_LOAD
        self.gpu = NO_GPU_LOAD
        # Its port refused the last scrape, which shows a dead server long before its pod turns unready.
        self.refuses = False
        # The last scrape failed, for whatever cause.
        self.is_silent = False
        self.in_flight = self.in_flight_tokens = 0
        self.picks = 0
        # The requests that it was given since its last reading.
        self.given = 0

    @property
    def unseen(self) -> int:
        """Its requests that no reading can show yet."""
        return min(self.given, self.in_flight)


class EndpointPool(NamedTuple):
    """An InferencePool by name; or, with a selector and ports, some pods of a namespace."""

    ref: Ref
    selector: LabelSelector | None = None
    ports: tuple[int, ...] = ()

    def roster(self, snapshot: Snapshot) -> PoolMembers | None:
        """None where there is no such InferencePool."""
        selector, ports, priorities, rewrites = self.selector, self.ports, {}, []
        if selector is None:
            if (pool := snapshot.table(InferencePool).get(self.ref)) is None:
                return None
            selector, ports = pool.spec.selector, tuple(each.number for each in pool.spec.target_ports)
            # An empty selector would send requests to every pod of the namespace.
            ports = ports if selector.requirements else ()
            objectives = filter(self._is_named_by, snapshot.table(InferenceObjective).values())
            priorities = {each.ref.name: each.spec.priority for each in objectives}
            rewrites = list(filter(self._is_named_by, snapshot.table(InferenceModelRewrite).values()))
        pods = [pod for pod in snapshot.pods_by_namespace[self.ref.namespace] if selector.matches(pod.metadata.labels)]
        pods.sort(key=lambda pod: pod.ref)
        members = [_member(pod, port, ports.index(port)) for pod in pods for port in _active(pod, ports)]
        return PoolMembers(members, priorities, splits_of(rewrites))

    def _is_named_by(self, obj: InferenceObjective | InferenceModelRewrite) -> bool:
        return obj.spec.pool_ref is not None and Ref(obj.ref.namespace, obj.spec.pool_ref.name) == self.ref


def joined(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def canonical(ip: str) -> str:
    """Empty for anything but an IP address."""
    try:
        return "" if "%" in ip else str(ipaddress.ip_address(ip))
    except ValueError:
        return ""


def port_in(text: str) -> int:
    """0 for anything but a port."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 6 and int(text) < 65536 else 0


def listed_member(address: str) -> PoolMember:
    host, _, digits = address.rpartition(":")
    ip, port = canonical(host.strip("[]")), port_in(digits)
    if not (ip and port):
        raise InputError(f"{address!r} is not IP:PORT; Envoy takes no host name as a destination")
    return PoolMember(Ref("", joined(ip, port)), ip, port)


def listed_pool(addresses: Iterable[str]) -> PoolMembers:
    """Addresses of one host are its ranks, in the order given."""
    members, ranks = [], Counter[str]()
    for member in {each.address: each for each in map(listed_member, addresses)}.values():
        members.append(member._replace(rank=ranks[member.ip]))
        ranks[member.ip] += 1
    return PoolMembers(members)


def _active(pod: Pod, ports: Sequence[int]) -> list[int]:
    annotations = pod.metadata.annotations
    text = next((annotations[key] for key in ACTIVE_PORTS if key in annotations), None)
    active = ports if text is None else [port_in(each.strip()) for each in text.split(",")]
    return [port for port in dict.fromkeys(ports) if port in active and 0 < port < 65536]


def _member(pod: Pod, port: int, rank: int) -> PoolMember:
    metadata, ip = pod.metadata, canonical(pod.status.pod_ip)
    troubles = {"being deleted": metadata.deletion_timestamp, "not Ready": not pod.ready, "no address": not ip}
    trouble = next((text for text, applies in troubles.items() if applies), "")
    return PoolMember(
        pod.ref,
        ip,
        port,
        metadata.uid,
        metadata.labels,
        pod.spec.node_name,
        canonical(pod.status.host_ip),
        trouble,
        rank,
    )
