"""The node groups of a cluster: their bounds, the state of each member, and what a new node would be like."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from msgspec.structs import replace

from gpuledger.catalog.catalog import Catalog
from gpuledger.catalog.clouds import ZONE_LABELS
from gpuledger.cluster import machines
from gpuledger.cluster.cloud_groups import CloudGroup
from gpuledger.cluster.controllers import DaemonSet
from gpuledger.cluster.machines import TEMPLATES_CONFIG_MAP, Scalable
from gpuledger.cluster.meta import EMPTY, Object
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import moment_of, parse_duration
from gpuledger.policy import node_templates
from gpuledger.policy.cloud_groups import cloud_groups
from gpuledger.policy.cluster_api import ACCELERATOR_LABEL, Discovery, cluster_api_groups
from gpuledger.policy.node_capacity import described
from gpuledger.policy.node_templates import TaintRules, Template
from gpuledger.policy.provided_groups import Host, Instance, ProvidedGroup

State: TypeAlias = Literal["ready", "starting", "unready"]

# What to follow on a live cluster. The ConfigMap named TEMPLATES_CONFIG_MAP is read by name.
KINDS: tuple[type[Object], ...] = (*machines.SERVED_KINDS, DaemonSet)
_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class GroupOptions(NamedTuple):
    """Each is a flag, which a group can override."""

    scale_down_utilization_threshold: float = 0.5
    scale_down_gpu_utilization_threshold: float = 0.5
    scale_down_unneeded_time: float = 600
    scale_down_unready_time: float = 1200
    max_node_provision_time: float = 900
    max_node_startup_time: float = 900
    ignore_daemonsets_utilization: bool = False


class GroupRules(NamedTuple):
    options: GroupOptions = GroupOptions()
    taints: TaintRules = TaintRules()
    discovery: tuple[Discovery, ...] = ()
    # If any, the only groups to use.
    names: tuple[str, ...] = ()


class Member(NamedTuple):
    instance: Instance | None
    node: Node | None
    state: State
    # What it lacks, unless it is ready.
    lack: str
    # Until when it may be starting.
    deadline: float
    # Young and ready, but not yet as its group describes it, as while its cards are being partitioned.
    is_initializing: bool = False

    @property
    def name(self) -> str:
        return Host(self.instance, self.node).name

    @property
    def deleting(self) -> bool:
        return self.instance.deleting if self.instance else bool(self.node and self.node.metadata.deletion_timestamp)


@dataclass(eq=False)
class NodeGroup:
    provided: ProvidedGroup
    min_size: int
    max_size: int
    options: GroupOptions
    members: list[Member] = field(default_factory=list)
    template: Template | None = None
    # The template as it is to be stored, where it comes from a sound node.
    to_remember: Template | None = None

    @property
    def object(self) -> Scalable | CloudGroup:
        return self.provided.object

    @cached_property
    def name(self) -> str:
        return self.provided.name

    @property
    def size(self) -> int:
        """The nodes that it has been asked for, those on their way included."""
        return self.provided.size

    @property
    def room(self) -> int:
        """How many more may be asked for."""
        return max(0, self.max_size - self.size)

    @property
    def is_cloud(self) -> bool:
        """A cloud deletes the instance that it is told to. Cluster API deletes those that have been marked."""
        return isinstance(self.object, CloudGroup)

    @property
    def spans_zones(self) -> bool:
        return len(self.provided.zones) > 1

    @cached_property
    def staying(self) -> list[Member]:
        return [member for member in self.members if not member.deleting]

    @property
    def unfilled(self) -> int:
        """Replicas that have neither an instance nor a Node yet."""
        return max(0, self.size - len(self.staying))

    @property
    def on_the_way(self) -> int:
        return self.unfilled + sum(member.state == "starting" for member in self.staying)

    def coming(self, *, unfilled: bool = True) -> list[str]:
        """The names of the nodes on their way. Those that have none yet get a number below 0."""
        starting = [member.node for member in self.staying if member.state == "starting"]
        names = [node.metadata.name for node in starting if node]
        absent = min(self.max_size, len(starting) - len(names) + (self.unfilled if unfilled else 0))
        return names + [f"{self.name} #{-1 - number}" for number in range(absent)]


class Groups(NamedTuple):
    groups: list[NodeGroup]
    # Everything that could be a group, managed or not.
    provided: list[ProvidedGroup]
    warnings: list[str]


def node_groups(
    snapshot: Snapshot,
    catalog: Catalog,
    now: float,
    rules: GroupRules = GroupRules(),  # noqa: B008
    *,
    management: Snapshot | None = None,
    remembered: ConfigMap | None = None,
    of_cloud: Iterable[CloudGroup] | None = None,
    first_seen: Mapping[str, str] = EMPTY,
) -> Groups:
    """The keywords have Cluster API's objects, the stored templates and a cloud's groups, unless the snapshot does."""
    remembered = remembered or config_map_named(snapshot, TEMPLATES_CONFIG_MAP)
    if of_cloud is None and not snapshot.table(CloudGroup):
        found, warnings = cluster_api_groups(management or snapshot, snapshot.nodes, rules.discovery, rules.names)
    else:
        of_cloud = snapshot.table(CloudGroup).values() if of_cloud is None else of_cloud
        found, warnings = cloud_groups(of_cloud, snapshot.nodes, catalog, first_seen)
    reader, groups = _Reader(snapshot, catalog, now, rules.taints, warnings), []
    for each in found:
        if each.bounds and (not rules.names or each.name in rules.names):
            try:
                groups.append(NodeGroup(each, *each.bounds, rules.options._replace(**dict(_overrides(each)))))
            except ValueError as error:
                warnings.append(f"{each.object.kind} {each.name} is left alone: {error}")
    names = {group.name for group in groups}
    warnings += [f"{name} is not a node group with a maximum size" for name in rules.names if name not in names]
    for group in groups:
        reader.fill(group, remembered.data if remembered else {})
    return Groups(groups, found, warnings)


def config_map_named(snapshot: Snapshot, name: str) -> ConfigMap | None:
    """In whichever namespace a saved cluster has it."""
    return next((each for ref, each in sorted(snapshot.table(ConfigMap).items()) if ref.name == name), None)


def _overrides(group: ProvidedGroup) -> Iterator[tuple[str, Any]]:
    for name in GroupOptions._fields:
        if (text := group.options.get(key := name.replace("_", ""))) is not None:
            try:
                yield name, _option(name, text)
            except ValueError as error:
                raise ValueError(f"{group.options_prefix}{key}: {error}") from error


def _option(name: str, text: str) -> float:
    if name.endswith("time"):
        return parse_duration(text)
    if name.endswith("threshold"):
        if not 0 <= float(text) <= 1:
            raise ValueError(f"{text[:40]} is not from 0 to 1")
        return float(text)
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{text[:40]!r} is neither true nor false")
    return _BOOLEANS[text.lower()]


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

    def fill(self, group: NodeGroup, stored: Mapping[str, str]) -> None:
        provided, told, remembered = group.provided, None, None
        hosts, labels = provided.hosts, EMPTY
        try:
            description = provided.describe()
            told, labels = described(description, self._catalog, self._taints), description.promised_labels
        except ValueError as error:
            self._warnings.append(f"the annotations of {group.name} describe no node: {error}")
        try:
            if text := stored.get(node_templates.key_of(group.object)):
                remembered = node_templates.decode(text, provided.made_from, self._catalog)
        except ValueError as error:
            self._warnings.append(f"the remembered node of {group.name} cannot be read: {error}")

        expected = remembered or told
        named = {provided.gpu_type, provided.dra_driver}
        promise = self._offer(Snapshot(expected.slices), expected.node, named) if expected else {}
        offers = {host.node.ref: self._offer(self._snapshot, host.node, named) for host in hosts if host.node}
        seen = (offers[host.node.ref] for host in hosts if host.node and not (host.outdated or host.is_larger))
        promise = promise or max(seen, key=lambda offer: sum(offer.values()), default={})
        labels = labels if expected is told else EMPTY
        for host in sorted(hosts, key=lambda host: host.name):
            offer = offers[host.node.ref] if host.node else {}
            member = self.member(host, group.options, {} if host.outdated else promise, offer)
            if host.node and member.state == "ready" and self._now < member.deadline and expected:
                is_alike = labels.items() <= host.node.metadata.labels.items() and _keeps(promise, offer)
                taints = set(self._taints.lasting(host.node.spec.taints))
                member = member._replace(is_initializing=not (is_alike and taints <= set(expected.node.spec.taints)))
            group.members.append(member)

        unlike = {host.name for host in hosts if host.outdated or host.is_larger}
        alike = [each.node for each in group.staying if each.node and each.name not in unlike]
        stated = self._offer(Snapshot(told.slices), told.node, named) if told else {}
        short = [node for node in alike if _is_short(offers[node.ref], promise) and offers[node.ref] != stated]

        def is_typical(member: Member) -> bool:
            """A node is often tainted as it is cordoned, and it takes two to show that a group now has fewer cards."""
            assert member.node is not None
            has_lost_cards = remembered is not None and len(short) == 1 and short[0] is member.node
            taints = set(self._taints.lasting(member.node.spec.taints))
            is_set_aside = member.node.spec.unschedulable and expected and not taints <= set(expected.node.spec.taints)
            return not (member.is_initializing or is_set_aside or has_lost_cards)

        def rank(member: Member) -> tuple[object, ...]:
            assert member.node is not None
            taints, units = self._taints.lasting(member.node.spec.taints), sum(offers[member.node.ref].values())
            created = member.node.metadata.creation_timestamp
            return member.name not in unlike, is_typical(member), units, -len(taints), created

        outdated = {host.name for host in hosts if host.outdated}
        best = max((m for m in group.staying if m.state == "ready" and m.name not in outdated), key=rank, default=None)
        template = remembered or (told if told and {"cpu", "memory"} <= told.node.allocatable.keys() else None)
        if best and best.node and (is_typical(best) or not remembered):
            live = node_templates.from_node(self._snapshot, self._catalog, best.node, self._taints)
            template = live if best.name not in unlike else template and _sized_as(live, template)
            group.to_remember = template if is_typical(best) else None
        if template:
            template = _in_zone(template, provided.zones[0]) if provided.zones else template
            daemons = node_templates.daemons_for(self._snapshot, template)
            group.template = dataclasses.replace(template, pods=(*template.pods, *daemons))

    def member(
        self, host: Host, options: GroupOptions, promise: Mapping[str, int], offer: Mapping[str, int] | None = None
    ) -> Member:
        instance, node = host.instance, host.node
        if node is None:
            assert instance is not None
            deadline = (moment_of(instance.created) or self._now) + options.max_node_provision_time
            named = instance.node_name
            lack = instance.failure or (f"its node {named} was not found" if named else "it has not joined the cluster")
            is_late = bool(instance.failure) or self._now >= deadline
            return Member(instance, None, "unready" if is_late else "starting", lack, deadline)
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
        return Member(instance, node, state, lack, deadline)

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


def _is_short(offer: Mapping[str, int], promise: Mapping[str, int]) -> bool:
    return offer.keys() == promise.keys() and any(offer[name] < units for name, units in promise.items())


def _sized_as(larger: Template, least: Template) -> Template:
    """A larger node of a mixed group is set up as the next will be. Its type and its labels' figures are its own."""
    shared = {
        key: value
        for key, value in larger.node.metadata.labels.items()
        if not (key.endswith("/instance-type") or ("/" in key and value.isdigit()))
    }
    metadata = replace(least.node.metadata, labels={**least.node.metadata.labels, **shared})
    node = replace(least.node, metadata=metadata, spec=larger.node.spec)
    return dataclasses.replace(larger, node=node, slices=least.slices, cards=least.cards)


def _in_zone(template: Template, zone: str) -> Template:
    metadata = template.node.metadata
    labels = {key: zone if key in ZONE_LABELS else value for key, value in metadata.labels.items()}
    return dataclasses.replace(template, node=replace(template.node, metadata=replace(metadata, labels=labels)))


def _keeps(promise: Mapping[str, int], offer: Mapping[str, int]) -> bool:
    """Whether a node offers what was promised, or does so through the other mechanism."""
    by_dra = [{name.endswith("/") for name in names} for names in (promise, offer)]
    return promise.keys() <= offer.keys() or by_dra[0].isdisjoint(by_dra[1])
