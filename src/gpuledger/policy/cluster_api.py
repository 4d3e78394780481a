"""Which of Cluster API's objects are node groups, and which Machines and Nodes each one has."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.cluster.machines import CAPI_PREFIX, Machine, MachineDeployment, MachinePool, MachineSet, Scalable
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.snapshot import Snapshot

_REVISION = "machinedeployment.clusters.x-k8s.io/revision"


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


class Host(NamedTuple):
    """A Machine that has no Node yet, a Node of a pool that keeps no Machines, or both."""

    machine: Machine | None
    node: Node | None
    # Made from an earlier revision of the group, so it says nothing of new nodes.
    outdated: bool = False


@dataclass
class Family:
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


def families(management: Snapshot, nodes: Mapping[str, Node]) -> tuple[list[Family], set[Ref]]:
    """Everything that could be a group, and the clusters that some of these nodes belong to."""
    found: dict[tuple[str, Ref], Family] = {}
    sets = management.table(MachineSet)
    for kind in (MachineDeployment, MachinePool):
        found |= {(each.kind, each.ref): Family(each) for each in management.table(kind).values()}
    for each in sets.values():
        if (owner := _owner(each, "MachineDeployment")) is None:
            found[each.kind, each.ref] = Family(each)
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
            family.hosts.append(Host(machine, node, owner[0] == "MachineSet" and owner[1] in outdated))
    for family in groups:
        for provider_id in family.group.spec.provider_ids:
            if (node := index.with_id(provider_id)) and node.ref not in taken:
                ours.add(cluster_of(family.group))
                family.hosts.append(Host(None, node))
    return sorted(groups, key=lambda family: (family.group.ref, family.group.kind)), ours


def _owner(obj: Object, kind: str) -> tuple[str, Ref] | None:
    for owner in obj.metadata.owner_references:
        if owner.kind == kind:
            return kind, Ref(obj.metadata.namespace, owner.name)
    return None


class _NodeIndex:
    """A match that is in any doubt is no match, because a node's Machine is what gets deleted."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._by_id: dict[str, list[Node]] = defaultdict(list)
        self._by_machine: dict[Ref, list[Node]] = defaultdict(list)
        for node in nodes.values():
            notes = node.metadata.annotations
            self._by_id[_short_id(node.spec.provider_id)].append(node)
            if name := notes.get(f"{CAPI_PREFIX}machine"):
                self._by_machine[Ref(notes.get(f"{CAPI_PREFIX}cluster-namespace", ""), name)].append(node)

    def with_id(self, provider_id: str) -> Node | None:
        similar = self._by_id.get(_short_id(provider_id), []) if provider_id else []
        found = similar if len(similar) < 2 else [node for node in similar if node.spec.provider_id == provider_id]
        return found[0] if len(found) == 1 else None

    def node_of(self, machine: Machine) -> Node | None:
        named = machine.status.node_ref.name
        node = self.with_id(machine.spec.provider_id)
        if node is None and len(claiming := self._by_machine.get(machine.ref, [])) == 1:
            node = claiming[0]
        if node is None and (node := self._nodes.get(named)) and node.spec.provider_id and machine.spec.provider_id:
            return None  # Another cluster has a node of the same name.
        is_contradicted = node and (
            named not in ("", node.metadata.name)
            or node.metadata.annotations.get(f"{CAPI_PREFIX}machine", machine.ref.name) != machine.ref.name
        )
        return None if is_contradicted else node


def _short_id(provider_id: str) -> str:
    """Providers and their cloud controllers agree only on the last part. In an Azure scale set that is a mere index."""
    return provider_id.lower() if "virtualmachinescalesets" in provider_id.lower() else provider_id.rpartition("/")[2]
