"""Which of Cluster API's objects are node groups, which Machines and Nodes each has, and what its annotations say."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from gpuledger.cluster import machines
from gpuledger.cluster.machines import (
    CAPACITY_PREFIX,
    CAPI_PREFIX,
    Machine,
    MachineDeployment,
    MachinePool,
    MachineSet,
    MachineType,
    MachineTypeStatus,
    Scalable,
)
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.taints import Taint
from gpuledger.ledger.wording import listing
from gpuledger.policy.node_capacity import Description
from gpuledger.policy.provided_groups import Host, Instance, NodesById, ProvidedGroup

ACCELERATOR_LABEL = "cluster-api/accelerator"
MIN_SIZE_ANNOTATION = f"{CAPI_PREFIX}cluster-api-autoscaler-node-group-min-size"
MAX_SIZE_ANNOTATION = f"{CAPI_PREFIX}cluster-api-autoscaler-node-group-max-size"
_OPTION = f"{CAPI_PREFIX}autoscaling-options-"
_REVISION = "machinedeployment.clusters.x-k8s.io/revision"
_RESOURCES = {"cpu": "cpu", "memory": "memory", "ephemeral-disk": "ephemeral-storage", "maxPods": "pods"}
# Cluster API copies the labels of these domains from a Machine to its Node.
_COPIED_DOMAINS = ("node-role.kubernetes.io", "node-restriction.kubernetes.io", "node.cluster.x-k8s.io")


class Discovery(NamedTuple):
    """One `--node-group-auto-discovery`. What is empty matches all."""

    namespace: str = ""
    cluster_name: str = ""
    labels: tuple[tuple[str, str], ...] = ()

    def matches(self, group: Scalable) -> bool:
        return (
            self.namespace in ("", group.metadata.namespace)
            and self.cluster_name in ("", cluster_of(group).name)
            and all(group.metadata.labels.get(key) == value for key, value in self.labels)
        )


@dataclass
class _Family:
    group: Scalable
    sets: list[MachineSet] = field(default_factory=list)
    hosts: list[Host] = field(default_factory=list)

    @property
    def is_rolling_out(self) -> bool:
        active = [each for each in self.sets if each.spec.replicas or each.status.replicas]
        return len(active) > 1 or any(map(self.is_outdated, active))

    def is_outdated(self, machine_set: MachineSet) -> bool:
        revision = machine_set.metadata.annotations.get(_REVISION)
        is_older = revision is not None and revision != self.group.metadata.annotations.get(_REVISION, revision)
        own, wanted = (each.spec.template.spec.infrastructure_ref for each in (machine_set, self.group))
        return is_older or own.name not in ("", wanted.name)


def cluster_of(obj: Scalable | Machine) -> Ref:
    return Ref(
        obj.metadata.namespace, obj.spec.cluster_name or obj.metadata.labels.get(f"{CAPI_PREFIX}cluster-name", "")
    )


def cluster_api_groups(
    management: Snapshot, nodes: Mapping[str, Node], discovery: Sequence[Discovery], names: Collection[str]
) -> tuple[list[ProvidedGroup], list[str]]:
    """Everything that could be a group, managed or not, and warnings."""
    families, our_clusters = _families(management, nodes)
    found, warnings = [_provided(family, management) for family in families], []
    managed: list[tuple[ProvidedGroup, Ref, tuple[int, int]]] = []
    for family, group in zip(families, found, strict=True):
        obj = family.group
        if (not names or group.name in names) and (not discovery or any(each.matches(obj) for each in discovery)):
            try:
                if bounds := _bounds(obj):
                    managed.append((group, cluster_of(obj), bounds))
            except ValueError as error:
                warnings.append(f"{obj.kind} {obj.ref} is left alone: {error}")
    clusters = our_clusters or {cluster for _, cluster, _ in managed}
    if not our_clusters and len(clusters) > 1:
        several = listing(sorted(map(str, clusters)), most=3)
        warnings.append(f"groups of {several} were found; choose one cluster with --node-group-auto-discovery")
        clusters = set()
    uses = Counter(group.name for group, cluster, _ in managed if cluster in clusters)
    warnings += [f"{name} is left alone: groups of two kinds have that name" for name in uses if uses[name] > 1]
    for group, cluster, bounds in managed:
        group.bounds = bounds if cluster in clusters and uses[group.name] == 1 else None
    return found, warnings


def _bounds(obj: Scalable) -> tuple[int, int] | None:
    notes, sizes = obj.metadata.annotations, []
    if f"{CAPI_PREFIX}paused" in notes or obj.spec.paused or obj.metadata.deletion_timestamp:
        return None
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
    return sizes[0], sizes[1]


def _provided(family: _Family, management: Snapshot) -> ProvidedGroup:
    obj = family.group
    spec, notes = obj.spec.template.spec, obj.metadata.annotations
    machine_type = management.table(MachineType).get(machines.machine_type_ref(obj))
    told = sorted(each for each in notes.items() if each[0].startswith((CAPACITY_PREFIX, "gpuledger/")))
    names = spec.infrastructure_ref.name, spec.bootstrap.config_ref.name, spec.failure_domain
    return ProvidedGroup(
        object=obj,
        size=obj.spec.replicas or 0,
        hosts=family.hosts,
        options={key.removeprefix(_OPTION): text for key, text in notes.items() if key.startswith(_OPTION)},
        options_prefix=_OPTION,
        is_rolling_out=family.is_rolling_out,
        describe=partial(_describe, obj, machine_type.status if machine_type else MachineTypeStatus()),
        made_from=hashlib.sha256(repr((names, list(map(str, spec.taints)), told)).encode()).hexdigest()[:16],
        gpu_type=notes.get(f"{CAPACITY_PREFIX}gpu-type", "").strip(),
        dra_driver=notes.get(f"{CAPACITY_PREFIX}dra-driver", "").strip(),
        gpu_label=ACCELERATOR_LABEL,
    )


def _describe(group: Scalable, machine_type: MachineTypeStatus) -> Description:
    notes, template, info = group.metadata.annotations, group.spec.template, machine_type.node_info
    told = {key.removeprefix(CAPACITY_PREFIX): text for key, text in notes.items() if key.startswith(CAPACITY_PREFIX)}
    amounts = {resource: _quantity(key, told[key]) for key, resource in _RESOURCES.items() if told.get(key)}
    if (count := _quantity("gpu-count", told.get("gpu-count") or "0").value) != int(count):
        raise ValueError(f"{CAPACITY_PREFIX}gpu-count: {told['gpu-count']!r} is not a whole number")
    copied = {k: v for k, v in template.metadata.labels.items() if k.partition("/")[0].endswith(_COPIED_DOMAINS)}
    platform = {
        "kubernetes.io/os": info.operating_system or "linux",
        "kubernetes.io/arch": info.architecture or "amd64",
    }
    labels = (item.partition("=") for item in told.get("labels", "").split(","))
    return Description(
        {**machine_type.capacity, **amounts},
        copied | platform,
        (*template.spec.taints, *_taints(told.get("taints", ""))),
        {key.strip(): value.strip() for key, sign, value in labels if sign},
        int(count),
        told.get("gpu-type", "").strip(),
        told.get("dra-driver", "").strip(),
        notes.get(machines.DEVICES_ANNOTATION),
    )


def _taints(text: str) -> Iterator[Taint]:
    for item in text.split(","):
        pair, _, effect = item.strip().rpartition(":")
        key, _, value = pair.partition("=")
        if key:
            yield Taint(key, value, effect)


def _quantity(key: str, text: str) -> Quantity:
    try:
        return Quantity(text)
    except ValueError as error:
        raise ValueError(f"{CAPACITY_PREFIX}{key}: {error}") from error


def _families(management: Snapshot, nodes: Mapping[str, Node]) -> tuple[list[_Family], set[Ref]]:
    """Everything that could be a group, and the clusters that some of these nodes belong to."""
    found: dict[tuple[str, Ref], _Family] = {}
    sets = management.table(MachineSet)
    for kind in (MachineDeployment, MachinePool):
        found |= {(each.kind, each.ref): _Family(each) for each in management.table(kind).values()}
    for each in sets.values():
        if (owner := _owner(each, "MachineDeployment")) is None:
            found[each.kind, each.ref] = _Family(each)
        elif family := found.get(owner):
            family.sets.append(each)
    groups = list(found.values())
    outdated = {each.ref for family in groups for each in family.sets if family.is_outdated(each)}
    found |= {(each.kind, each.ref): family for family in groups for each in family.sets}

    index, ours, taken = _NodeIndex(nodes), set(), set()
    for machine in management.table(Machine).values():
        if node := index.node_of(machine):
            ours.add(cluster_of(machine))
            taken.add(node.ref)
        owner = _owner(machine, "MachineSet") or _owner(machine, "MachinePool")
        if owner and (family := found.get(owner)):
            family.hosts.append(Host(_instance(machine), node, owner[0] == "MachineSet" and owner[1] in outdated))
    for family in groups:
        for provider_id in family.group.spec.provider_ids:
            if (node := index.by_id.get(provider_id)) and node.ref not in taken:
                ours.add(cluster_of(family.group))
                family.hosts.append(Host(None, node))
    return sorted(groups, key=lambda family: (family.group.ref, family.group.kind)), ours


def _instance(machine: Machine) -> Instance:
    metadata, node_name = machine.metadata, machine.status.node_ref.name
    is_deleting, mark = bool(metadata.deletion_timestamp), metadata.annotations.get(machines.DELETE_ANNOTATION)
    return Instance(machine, metadata.name, metadata.creation_timestamp, machine.failure, is_deleting, node_name, mark)


def _owner(obj: Object, kind: str) -> tuple[str, Ref] | None:
    for owner in obj.metadata.owner_references:
        if owner.kind == kind:
            return kind, Ref(obj.metadata.namespace, owner.name)
    return None


class _NodeIndex:
    """A match that is in any doubt is no match, because a node's Machine is what gets deleted."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self.by_id = NodesById(nodes)
        self._by_machine: dict[Ref, list[Node]] = defaultdict(list)
        for node in nodes.values():
            notes = node.metadata.annotations
            if name := notes.get(f"{CAPI_PREFIX}machine"):
                self._by_machine[Ref(notes.get(f"{CAPI_PREFIX}cluster-namespace", ""), name)].append(node)

    def node_of(self, machine: Machine) -> Node | None:
        named = machine.status.node_ref.name
        node = self.by_id.get(machine.spec.provider_id)
        if node is None and len(claiming := self._by_machine.get(machine.ref, [])) == 1:
            node = claiming[0]
        if node is None and (node := self._nodes.get(named)) and node.spec.provider_id and machine.spec.provider_id:
            return None  # Another cluster has a node of the same name.
        is_contradicted = node and (
            named not in ("", node.metadata.name)
            or node.metadata.annotations.get(f"{CAPI_PREFIX}machine", machine.ref.name) != machine.ref.name
        )
        return None if is_contradicted else node
