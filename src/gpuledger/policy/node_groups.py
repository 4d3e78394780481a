"""The node groups of a cluster: their bounds, the state of each member, and what a new node would be like."""

import dataclasses
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster import machines
from gpuledger.cluster.controllers import DaemonSet
from gpuledger.cluster.machines import CAPI_PREFIX, TEMPLATES_CONFIG_MAP, Machine, MachineType, Scalable
from gpuledger.cluster.meta import Object
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import moment_of, parse_duration
from gpuledger.ledger.wording import listing
from gpuledger.policy import node_templates
from gpuledger.policy.cluster_api import Discovery, Family, Host, cluster_of, families
from gpuledger.policy.node_capacity import described, labels_promised
from gpuledger.policy.node_templates import TaintRules, Template

State: TypeAlias = Literal["ready", "starting", "unready"]

# What to follow on a live cluster. The ConfigMap named TEMPLATES_CONFIG_MAP is read by name.
KINDS: tuple[type[Object], ...] = (*machines.SERVED_KINDS, DaemonSet)
ACCELERATOR_LABEL = "cluster-api/accelerator"
MIN_SIZE_ANNOTATION = f"{CAPI_PREFIX}cluster-api-autoscaler-node-group-min-size"
MAX_SIZE_ANNOTATION = f"{CAPI_PREFIX}cluster-api-autoscaler-node-group-max-size"
_OPTION = f"{CAPI_PREFIX}autoscaling-options-"


class GroupOptions(NamedTuple):
    """Each is a flag, which a group can override with an annotation."""

    scale_down_utilization_threshold: float = 0.5
    scale_down_gpu_utilization_threshold: float = 0.5
    scale_down_unneeded_time: float = 600
    scale_down_unready_time: float = 1200
    max_node_provision_time: float = 900
    max_node_startup_time: float = 900


class GroupRules(NamedTuple):
    options: GroupOptions = GroupOptions()
    taints: TaintRules = TaintRules()
    discovery: tuple[Discovery, ...] = ()
    # If any, the only groups to use, as `namespace/name`.
    names: tuple[str, ...] = ()


class Member(NamedTuple):
    machine: Machine | None
    node: Node | None
    state: State
    # What it lacks, unless it is ready.
    lack: str
    # Until when it may be starting.
    deadline: float
    outdated: bool
    # Young and ready, but not yet as its group describes it, as while its cards are being partitioned.
    is_initializing: bool = False

    @property
    def name(self) -> str:
        return (self.node or self.machine).metadata.name  # type: ignore[union-attr]

    @property
    def deleting(self) -> bool:
        return any(each.metadata.deletion_timestamp for each in (self.machine or self.node,) if each)


@dataclass(eq=False)
class NodeGroup:
    object: Scalable
    min_size: int
    max_size: int
    options: GroupOptions
    is_rolling_out: bool
    members: list[Member] = field(default_factory=list)
    template: Template | None = None
    # The template as it is to be stored, where it comes from a sound node.
    to_remember: Template | None = None

    @property
    def name(self) -> str:
        return str(self.object.ref)

    @property
    def size(self) -> int:
        """The nodes that it has been asked for, those on their way included."""
        return self.object.spec.replicas or 0

    @property
    def room(self) -> int:
        """How many more may be asked for."""
        return max(0, self.max_size - self.size)

    @property
    def staying(self) -> list[Member]:
        return [member for member in self.members if not member.deleting]

    @property
    def unfilled(self) -> int:
        """Replicas that have neither a Machine nor a Node yet."""
        return max(0, self.size - len(self.staying))

    @property
    def on_the_way(self) -> int:
        return self.unfilled + sum(member.state == "starting" for member in self.staying)

    @property
    def gpu_type(self) -> str:
        """The extended resource that its annotation names, which the catalog need not know."""
        return self.object.metadata.annotations.get(f"{machines.CAPACITY_PREFIX}gpu-type", "").strip()

    @property
    def made_from(self) -> str:
        """Changes with whatever may change the group's nodes."""
        spec, notes = self.object.spec.template.spec, self.object.metadata.annotations
        told = sorted(each for each in notes.items() if each[0].startswith((machines.CAPACITY_PREFIX, "gpuledger/")))
        names = spec.infrastructure_ref.name, spec.bootstrap.config_ref.name, spec.failure_domain
        return hashlib.sha256(repr((names, list(map(str, spec.taints)), told)).encode()).hexdigest()[:16]

    def coming(self, *, unfilled: bool = True) -> list[str]:
        """The names of the nodes on their way. Those that have none yet get a number below 0."""
        starting = [member.node for member in self.staying if member.state == "starting"]
        names = [node.metadata.name for node in starting if node]
        absent = min(self.max_size, len(starting) - len(names) + (self.unfilled if unfilled else 0))
        return names + [f"{self.name} #{-1 - number}" for number in range(absent)]


class Groups(NamedTuple):
    groups: list[NodeGroup]
    # Everything that could be a group, managed or not.
    families: list[Family]
    warnings: list[str]


def node_groups(
    snapshot: Snapshot,
    catalog: Catalog,
    now: float,
    rules: GroupRules = GroupRules(),  # noqa: B008
    *,
    management: Snapshot | None = None,
    remembered: ConfigMap | None = None,
) -> Groups:
    """`management` has Cluster API's objects, and `remembered` the stored templates, unless the snapshot does."""
    management = management or snapshot
    remembered = remembered or config_map_named(snapshot, TEMPLATES_CONFIG_MAP)
    found, our_clusters = families(management, snapshot.nodes)
    warnings: list[str] = []
    groups = []
    for family in found:
        try:
            if group := _managed(family, rules):
                groups.append((group, family))
        except ValueError as error:
            warnings.append(f"{family.group.kind} {family.group.ref} is left alone: {error}")
    clusters = our_clusters or {cluster_of(group.object) for group, _ in groups}
    if not our_clusters and len(clusters) > 1:
        names = listing(sorted(map(str, clusters)), most=3)
        warnings.append(f"groups of {names} were found; choose one cluster with --node-group-auto-discovery")
        clusters = set()
    groups = [(group, family) for group, family in groups if cluster_of(group.object) in clusters]
    uses = Counter(group.name for group, _ in groups)
    warnings += [f"{name} is left alone: groups of two kinds have that name" for name in uses if uses[name] > 1]
    warnings += [f"{name} is not a node group with a maximum size" for name in rules.names if name not in uses]
    reader = _Reader(snapshot, catalog, now, rules.taints, warnings)
    for group, family in groups:
        machine_type = management.table(MachineType).get(machines.machine_type_ref(group.object))
        reader.fill(group, family.hosts, machine_type, remembered.data if remembered else {})
    return Groups([group for group, _ in groups if uses[group.name] == 1], found, warnings)


def config_map_named(snapshot: Snapshot, name: str) -> ConfigMap | None:
    """In whichever namespace a saved cluster has it."""
    return next((each for ref, each in sorted(snapshot.table(ConfigMap).items()) if ref.name == name), None)


def _managed(family: Family, rules: GroupRules) -> NodeGroup | None:
    obj, notes = family.group, family.group.metadata.annotations
    is_chosen = (not rules.names or str(obj.ref) in rules.names) and (
        not rules.discovery or any(each.matches(obj) for each in rules.discovery)
    )
    if not is_chosen or f"{CAPI_PREFIX}paused" in notes or obj.spec.paused or obj.metadata.deletion_timestamp:
        return None
    sizes = []
    for key in (MIN_SIZE_ANNOTATION, MAX_SIZE_ANNOTATION):
        if not re.fullmatch(r"\d{1,9}", text := notes.get(key, "0").strip(), re.A):
            raise ValueError(f"{key}: {text[:40]!r} is not a whole number")
        sizes.append(int(text))
    if not sizes[1]:
        return None
    if sizes[0] > sizes[1]:
        raise ValueError(f"its minimum size of {sizes[0]} is above its maximum of {sizes[1]}")
    if obj.spec.replicas is None:
        raise ValueError("it has no spec.replicas")
    return NodeGroup(obj, sizes[0], sizes[1], rules.options._replace(**dict(_overrides(notes))), family.is_rolling_out)


def _overrides(annotations: Mapping[str, str]) -> Iterator[tuple[str, float]]:
    for name in GroupOptions._fields:
        if (text := annotations.get(key := _OPTION + name.replace("_", ""))) is not None:
            try:
                value = parse_duration(text) if name.endswith("time") else float(text)
                if not (name.endswith("time") or 0 <= value <= 1):
                    raise ValueError(f"{text[:40]} is not from 0 to 1")
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from error
            yield name, value


def ungrouped_members(
    snapshot: Snapshot, catalog: Catalog, now: float, rules: GroupRules, nodes: Iterable[Node]
) -> list[Member]:
    """The state of nodes that are in no group. Only their own labels promise anything."""
    reader = _Reader(snapshot, catalog, now, rules.taints, [])
    return [reader.member(Host(None, node), rules.options, {}) for node in nodes]


class _Reader:
    def __init__(self, snapshot: Snapshot, catalog: Catalog, now: float, taints: TaintRules, warnings: list[str]):
        self._snapshot = snapshot
        self._catalog = catalog
        self._now = now
        self._taints = taints
        self._warnings = warnings

    def fill(
        self, group: NodeGroup, hosts: list[Host], machine_type: MachineType | None, stored: Mapping[str, str]
    ) -> None:
        told = remembered = None
        try:
            status = machine_type.status if machine_type else machines.MachineTypeStatus()
            told = described(group.object, status, self._catalog, self._taints)
        except ValueError as error:
            self._warnings.append(f"the annotations of {group.name} describe no node: {error}")
        try:
            if text := stored.get(node_templates.key_of(group.object)):
                remembered = node_templates.decode(text, group.made_from, self._catalog)
        except ValueError as error:
            self._warnings.append(f"the remembered node of {group.name} cannot be read: {error}")

        expected = remembered or told
        driver = group.object.metadata.annotations.get(f"{machines.CAPACITY_PREFIX}dra-driver", "").strip()
        named = {group.gpu_type, driver}
        promise = self._offer(Snapshot(expected.slices), expected.node, named) if expected else {}
        offers = {host.node.ref: self._offer(self._snapshot, host.node, named) for host in hosts if host.node}
        seen = (offers[host.node.ref] for host in hosts if host.node and not host.outdated)
        promise = promise or max(seen, key=lambda offer: sum(offer.values()), default={})
        labels = labels_promised(group.object) if expected is told else {}
        for host in sorted(hosts, key=lambda host: (host.node or host.machine).ref):  # type: ignore[union-attr]
            offer = offers[host.node.ref] if host.node else {}
            member = self.member(host, group.options, {} if host.outdated else promise, offer)
            if host.node and member.state == "ready" and self._now < member.deadline and expected:
                is_alike = labels.items() <= host.node.metadata.labels.items() and _keeps(promise, offer)
                taints = set(self._taints.lasting(host.node.spec.taints))
                member = member._replace(is_initializing=not (is_alike and taints <= set(expected.node.spec.taints)))
            group.members.append(member)

        def rank(member: Member) -> tuple[object, ...]:
            assert member.node is not None
            taints, units = self._taints.lasting(member.node.spec.taints), sum(offers[member.node.ref].values())
            return not member.is_initializing, units, -len(taints), member.node.metadata.creation_timestamp

        best = max((m for m in group.staying if m.state == "ready" and not m.outdated), key=rank, default=None)
        template = remembered or (told if told and {"cpu", "memory"} <= told.node.allocatable.keys() else None)
        if best and best.node and not (best.is_initializing and remembered):
            template = node_templates.from_node(self._snapshot, self._catalog, best.node, self._taints)
            group.to_remember = None if best.is_initializing else template
        if template:
            daemons = node_templates.daemons_for(self._snapshot, template)
            group.template = dataclasses.replace(template, pods=(*template.pods, *daemons))

    def member(
        self, host: Host, options: GroupOptions, promise: Mapping[str, int], offer: Mapping[str, int] | None = None
    ) -> Member:
        machine, node, outdated = host
        if node is None:
            assert machine is not None
            deadline = (moment_of(machine.metadata.creation_timestamp) or self._now) + options.max_node_provision_time
            named = machine.status.node_ref.name
            lack = machine.failure or (f"its node {named} was not found" if named else "it has not joined the cluster")
            is_late = bool(machine.failure) or self._now >= deadline
            return Member(machine, None, "unready" if is_late else "starting", lack, deadline, outdated)
        deadline = (moment_of(node.metadata.creation_timestamp) or 0) + options.max_node_startup_time
        offer = self._offer(self._snapshot, node, set()) if offer is None else offer
        lack = ""
        if not node.ready:
            lack = "it is not Ready"
        elif taint := next(filter(self._taints.is_startup, node.spec.taints), None):
            lack = f"it has the startup taint {taint.key}"
        elif not offer and (promise or self._is_labelled(node)):
            lack = "its GPUs have not appeared"
        elif self._now < deadline and any(0 < offer.get(name, 0) < units for name, units in promise.items()):
            lack = "only some of its GPUs have appeared"
        state: State = "ready" if not lack else "starting" if self._now < deadline else "unready"
        return Member(machine, node, state, lack, deadline, outdated)

    def _is_labelled(self, node: Node) -> bool:
        """Whether its labels promise cards of its own."""
        has_label = ACCELERATOR_LABEL in node.metadata.labels or bool(self._catalog.promising(node))
        return has_label and not any(site.startswith("(") for site in self._snapshot.slices_by_site)

    def _offer(self, snapshot: Snapshot, node: Node, named: set[str]) -> dict[str, int]:
        """The units of each accelerator resource that a node has, and the devices of each driver as `driver/`."""
        catalog = self._catalog
        offer = {
            name: node.units(name).installed
            for name, amount in node.allocatable.items()
            if "/" in name and amount.milli and (name in named or catalog.vendor_of_resource(name))
        }
        for pool in snapshot.pools_at(node.metadata.name) if node.metadata.name in snapshot.slices_by_site else ():
            driver = pool.id.driver
            if pool.complete and (driver in named or catalog.vendor_of_driver(driver)):
                offer[f"{driver}/"] = offer.get(f"{driver}/", 0) + len(pool.offers)
        return offer


def _keeps(promise: Mapping[str, int], offer: Mapping[str, int]) -> bool:
    """Whether a node offers what was promised, or does so through the other mechanism."""
    by_dra = [{name.endswith("/") for name in names} for names in (promise, offer)]
    return promise.keys() <= offer.keys() or by_dra[0].isdisjoint(by_dra[1])
