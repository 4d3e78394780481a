"""What one more node of a group would be like, and how to add it to a what-if cluster."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from gpuledger.catalog.catalog import SHARING_ANNOTATIONS, Catalog
from gpuledger.cluster.affinity import Affinity
from gpuledger.cluster.controllers import DaemonSet
from gpuledger.cluster.decode import convert
from gpuledger.cluster.devices import ResourceSlice
from gpuledger.cluster.machines import AUTOSCALER_PREFIX, MIRROR_ANNOTATION
from gpuledger.cluster.meta import Metadata, Object, Owner, Ref
from gpuledger.cluster.nodes import Node, NodeSpec, NodeStatus
from gpuledger.cluster.pods import Pod, PodSpec
from gpuledger.cluster.quantity import Exact, Quantity
from gpuledger.cluster.settings import decode_stored
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.taints import Taint
from gpuledger.ledger.entries import Line
from gpuledger.ledger.inventory import Inventory
from gpuledger.ledger.site import SiteCounter
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.node_filters import check_selection, check_taints
from gpuledger.placement.pod_request import PodRequest
from gpuledger.placement.verdicts import Placement

T = TypeVar("T", bound=Object)

FORMAT_VERSION = 1
HOSTNAME_LABEL = "kubernetes.io/hostname"
DRAIN_TAINT = "gpuledger/to-be-deleted"
AUTOSCALER_DRAIN_TAINT = "ToBeDeletedByClusterAutoscaler"
# The name of the node in every template.
NAME = "template"
STARTUP_TAINT_PREFIXES = (
    *(f"startup-taint.{AUTOSCALER_PREFIX}", f"ignore-taint.{AUTOSCALER_PREFIX}"),
    *("node.kubernetes.io/not-ready", "node.kubernetes.io/network-unavailable", "node.kubernetes.io/unreachable"),
    *("node.cloudprovider.kubernetes.io/uninitialized", "node.cluster.x-k8s.io/uninitialized"),
)
_STATUS_TAINT_PREFIXES = (
    *(f"status-taint.{AUTOSCALER_PREFIX}", "node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"),
    *("node.cluster.x-k8s.io/", DRAIN_TAINT, AUTOSCALER_DRAIN_TAINT),
)


class TaintRules(NamedTuple):
    """Which taints say something of one node at one time, and not of its group."""

    startup: tuple[str, ...] = ()
    startup_prefixes: tuple[str, ...] = ()
    status: tuple[str, ...] = ()

    def is_startup(self, taint: Taint) -> bool:
        return taint.key in self.startup or taint.key.startswith(STARTUP_TAINT_PREFIXES + self.startup_prefixes)

    def lasting(self, taints: Iterable[Taint]) -> tuple[Taint, ...]:
        return tuple(
            each
            for each in taints
            if each.blocks
            and not (self.is_startup(each) or each.key in self.status or each.key.startswith(_STATUS_TAINT_PREFIXES))
        )


class Cards(NamedTuple):
    vendor: str
    model: str
    gpus: Exact


@dataclass(frozen=True)
class Template:
    # Where it comes from: "node", "remembered", or "annotations" for what its provider says.
    source: str
    node: Node
    slices: tuple[ResourceSlice, ...]
    cards: tuple[Cards, ...]
    # The pods that every such node runs.
    pods: tuple[Pod, ...] = ()

    @property
    def gpus(self) -> Exact:
        return sum(each.gpus for each in self.cards)

    @cached_property
    def has_only_whole_cards(self) -> bool:
        """Whether each of its devices is one card, which one claim takes."""
        devices = [device for each in self.slices for device in each.spec.devices]
        return len(devices) == self.gpus and not any(
            d.allow_multiple_allocations or d.consumes_counters for d in devices
        )

    def add_to(self, cluster: ClusterState, name: str) -> Node:
        """Add one such node. Where the cluster has a node of that name, it becomes what it will be once it is up."""
        snapshot = cluster.snapshot
        labels = {key: name if value == NAME else value for key, value in self.node.metadata.labels.items()}
        slices = [_on_node(each, NAME, name) for each in self.slices]
        running: set[str] = set()
        if real := snapshot.nodes.get(name):
            labels |= real.metadata.labels
            running = {_role(pod) for pod in snapshot.pods_by_node[name] if belongs_to_node(pod)}
            drivers = {each.spec.driver for each in slices}
            for each in list(snapshot.slices_by_site[name]):
                if each.spec.node_name and each.spec.driver in drivers:
                    cluster.delete(each)
        node = replace(self.node, metadata=replace(self.node.metadata, name=name, labels=labels))
        cluster.add_node(node, slices)
        for pod in self.pods:
            if _role(pod) not in running:
                _run(cluster, replace(pod, metadata=replace(pod.metadata, name=f"{pod.ref.name} on {name}")), node)
        return node


def _run(cluster: ClusterState, pod: Pod, node: Node) -> None:
    if pod.spec.resource_claims:
        pod_request = PodRequest(cluster, pod)
        if isinstance(verdict := pod_request.refusal or pod_request.try_node(node), Placement):
            cluster.place(pod, verdict)
            return
    cluster.put(replace(pod, spec=replace(pod.spec, node_name=node.metadata.name, resource_claims=())))


def belongs_to_node(pod: Pod) -> bool:
    """A DaemonSet's pod or a static one, which comes and goes with its node."""
    owner = pod.metadata.owner
    return (owner is not None and owner.kind in ("DaemonSet", "Node")) or MIRROR_ANNOTATION in pod.metadata.annotations


def _role(pod: Pod) -> str:
    """The same for the pods that do one job on different nodes."""
    owner = pod.metadata.owner
    name = owner.name if owner and owner.kind == "DaemonSet" else pod.ref.name.removesuffix(f"-{pod.spec.node_name}")
    return f"{pod.metadata.namespace}/{name}"


def cards_in(lines: Iterable[Line]) -> tuple[Cards, ...]:
    totals: Counter[tuple[str, str]] = Counter()
    for line in lines:
        totals[line.vendor, line.model] += line.counts.gpus  # type: ignore[assignment]
    return tuple(Cards(*key, gpus) for key, gpus in totals.items())


def count_cards(node: Node, slices: Iterable[ResourceSlice], catalog: Catalog) -> tuple[Cards, ...]:
    return cards_in(SiteCounter(Inventory(Snapshot([node, *slices]), catalog), NAME).count().lines)


def from_node(snapshot: Snapshot, catalog: Catalog, real: Node, rules: TaintRules) -> Template:
    """What is wrong with this one node, such as an unhealthy card, is left out."""
    name, metadata = real.metadata.name, real.metadata
    own = (name, metadata.labels.get(HOSTNAME_LABEL))
    labels = {key: NAME if value in own else value for key, value in metadata.labels.items()}
    annotations = {key: metadata.annotations[key] for key in SHARING_ANNOTATIONS if key in metadata.annotations}
    installed = {key: amount for key, amount in real.status.capacity.items() if "/" in key and real.units(key).healthy}
    amounts = {**real.allocatable, **installed}
    node = Node(
        api_version="v1",
        metadata=Metadata(NAME, labels=labels, annotations=annotations),
        spec=NodeSpec(taints=rules.lasting(real.spec.taints)),
        status=NodeStatus(amounts),
    )
    slices = tuple(
        _on_node(each, name, NAME)
        for pool in snapshot.pools_at(name)
        for each in sorted(snapshot.slices_by_pool[pool.id], key=lambda each: each.ref)
        if each.spec.node_name == name and each.spec.pool.generation == pool.generation
    )
    healed = tuple(
        replace(each, spec=replace(each.spec, devices=tuple(replace(d, taints=()) for d in each.spec.devices)))
        for each in slices
    )
    known = {str(ref) for ref in snapshot.table(DaemonSet)}
    pods = tuple(
        _daemon(Ref(*_role(pod).split("/", 1)), pod.metadata.labels, pod.spec)
        for pod in sorted(snapshot.pods_by_node[name], key=lambda pod: pod.ref)
        if belongs_to_node(pod) and _role(pod) not in known
    )
    return Template("node", node, healed, count_cards(node, healed, catalog), pods)


def daemons_for(snapshot: Snapshot, template: Template) -> Iterator[Pod]:
    """The pods that the cluster's DaemonSets would add to those that the template has."""
    node, present = template.node, {pod.ref for pod in template.pods}
    for ref, daemon_set in sorted(snapshot.table(DaemonSet).items()):
        made = daemon_set.spec.template
        if made and ref not in present and not (check_selection(made.spec, node) or check_taints(made.spec, node)):
            yield _daemon(ref, made.metadata.labels, made.spec)


def _daemon(ref: Ref, labels: Mapping[str, str], spec: PodSpec) -> Pod:
    owner = Owner("apps/v1", "DaemonSet", ref.name, controller=True)
    metadata = Metadata(ref.name, ref.namespace, labels=labels, owner_references=(owner,))
    return Pod(api_version="v1", metadata=metadata, spec=replace(spec, node_name="", affinity=Affinity(), volumes=()))


def _on_node(slice_: ResourceSlice, old: str, new: str) -> ResourceSlice:
    def renamed(text: str) -> str:
        return text.replace(old, new, 1) if old in text else f"{new}-{text}"

    spec = slice_.spec
    pool = replace(spec.pool, name=renamed(spec.pool.name))
    return replace(slice_, metadata=Metadata(renamed(slice_.ref.name)), spec=replace(spec, node_name=new, pool=pool))


class _Stored(msgspec.Struct, rename="camel"):
    version: int
    # Tells whether the group still makes such nodes.
    made_from: str
    node: dict[str, Any]
    slices: list[dict[str, Any]]
    pods: list[dict[str, Any]]


def key_of(group: Object) -> str:
    """Under which a ConfigMap has the group's template."""
    key = f"{group.kind}_{group.metadata.namespace}_{group.metadata.name}"
    if (plain := re.sub(r"[^\w.-]", "-", key, flags=re.A)) != key:
        # A cloud's names may have any character.
        key = f"{plain}_{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    return key[-253:]


def encode(template: Template, made_from: str) -> str:
    def plain(value: object) -> object:
        return value.text if isinstance(value, Quantity) else dict(value)  # type: ignore[call-overload]

    parts = {"node": template.node, "slices": template.slices, "pods": template.pods}
    return msgspec.json.encode({"version": FORMAT_VERSION, "madeFrom": made_from, **parts}, enc_hook=plain).decode()


def decode(text: str, made_from: str, catalog: Catalog) -> Template | None:
    """None if the group has changed since. A ValueError says why the text cannot be read."""
    stored = decode_stored(text, _Stored, FORMAT_VERSION)
    if stored.made_from != made_from:
        return None
    node, slices = typed(stored.node, Node), tuple(typed(each, ResourceSlice) for each in stored.slices)
    pods = tuple(typed(each, Pod) for each in stored.pods)
    return Template("remembered", node, slices, count_cards(node, slices, catalog), pods)


def typed(data: dict[str, Any], kind: type[T]) -> T:
    found = convert(data, kind=kind.__name__, api_version=kind.VERSIONS[0], place="")
    if not isinstance(found, kind):
        raise ValueError(getattr(found, "message", "").partition("left out: ")[2])
    return found
