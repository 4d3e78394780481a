"""A workload as a number of replicas, each made of some pods."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.affinity import Affinity, AffinityTerm, Spread
from gpuledger.cluster.meta import Object, Ref, api_kind_of
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.variants import EXCLUSIVE_TOPOLOGY
from gpuledger.workloads.gangs import NewPod
from gpuledger.workloads.kinds import kind_of
from gpuledger.workloads.kinds.base import Role, UnknownPodsError
from gpuledger.workloads.kinds.leader_worker_sets import WORKER_INDEX

_NOTHING = Snapshot()


class WorkloadShape(NamedTuple):
    kind: str
    ref: Ref
    replicas: int
    roles: tuple[Role, ...]
    # The object that makes the pods.
    source: Object
    # Words for a constraint on the pods that we do not work out. The roles are without it, so a no still holds.
    hidden_constraint: str = ""
    # The label of its exclusive topology, where that is the only such constraint.
    exclusive_topology: str = ""
    # Why its pods cannot be worked out. It then has no roles, and nothing is known of its size.
    doubt: str = ""
    other_steps: tuple[Role, ...] = ()

    @property
    def pods_per_replica(self) -> int:
        return sum(role.pods for role in self.roles)

    def new_pods(self, replicas: int) -> Iterator[NewPod]:
        """Role by role. The kind is in their names, since workloads of two kinds may have one name."""
        for role in self.roles:
            for index in range(replicas * role.pods):
                name = f"{self.kind}/{role.pod.metadata.name}" + ("" if self.kind == "Pod" else f"-{index}")
                yield NewPod.like(role.pod, name, self.source, index // role.pods)


def shape_of(obj: Object, snapshot: Snapshot = _NOTHING) -> WorkloadShape | None:
    """None for an object that makes no pods. The snapshot has the nodes and templates that some kinds depend on."""
    if (kind := kind_of(obj)) is None:
        return None
    try:
        replicas, roles = kind.roles(obj, snapshot)
        hidden, steps = kind.hidden_constraint(obj, snapshot), tuple(kind.other_steps(obj, snapshot))
    except UnknownPodsError as error:
        return WorkloadShape(api_kind_of(obj), obj.ref, 0, (), obj, doubt=str(error))
    notes = obj.metadata.annotations
    exclusive = [key for key in notes if key.endswith("exclusive-topology")]
    hidden = f"the annotation {exclusive[0]}" if exclusive else hidden
    read = [key for role in roles for key in _labels_read(role.pod) if key.rpartition("/")[2] in kind.varying_labels]
    if read:
        hidden = f"a rule on the label {read[0]}, whose value differs between its pods"
        roles = [role._replace(pod=_without_rules(role.pod)) for role in roles]
    topology = notes[EXCLUSIVE_TOPOLOGY] if exclusive == [EXCLUSIVE_TOPOLOGY] and not read else ""
    made = tuple(each for each in roles if each.pods)
    return WorkloadShape(api_kind_of(obj), obj.ref, replicas, made, obj, hidden, topology, other_steps=steps)


def _labels_read(pod: Pod) -> Iterator[str]:
    terms = (*pod.spec.affinity.pod_affinity.required, *pod.spec.affinity.pod_anti_affinity.required)
    spreads = [each for each in pod.spec.topology_spread_constraints if each.when_unsatisfiable == "DoNotSchedule"]
    rules: list[AffinityTerm | Spread] = [*terms, *spreads]
    for rule in rules:
        yield from rule.match_label_keys
        for each in rule.label_selector.requirements if rule.label_selector else ():
            # To select the leaders, or all but them, takes no worker's index.
            if (each.key, each.values) != (WORKER_INDEX, ("0",)):
                yield each.key
    yield from (key for term in terms for key in term.mismatch_label_keys)


def _without_rules(pod: Pod) -> Pod:
    affinity = Affinity(node_affinity=pod.spec.affinity.node_affinity)
    return replace(pod, spec=replace(pod.spec, affinity=affinity, topology_spread_constraints=()))
