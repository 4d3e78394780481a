"""Which pods must start together, by every convention that we read.

A PodGroup that a pod names decides. Without one its workload does, and a pod with neither is a gang of one.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.meta import NEW, Object, Ref
from gpuledger.cluster.owners import Workload, owner_chain
from gpuledger.cluster.pods import Pod, PodStatus
from gpuledger.cluster.snapshot import UNBOUND, Snapshot
from gpuledger.workloads import segments
from gpuledger.workloads.gang import Gang, GangKey, Subgroup, stated_topology
from gpuledger.workloads.kinds import BY_NAME, GANG_MAKERS, kind_of
from gpuledger.workloads.pod_groups import GROUP_KINDS, group_key, read_group


def find_gangs(snapshot: Snapshot, takes: Callable[[Pod], bool] = lambda _: True) -> list[Gang]:
    """Every unfinished pod that `takes` accepts is in exactly one."""
    members: dict[GangKey, list[Pod]] = defaultdict(list)
    succeeded: dict[GangKey, list[Pod]] = defaultdict(list)
    for pod in filter(takes, snapshot.pods.values()):
        if pod.status.phase != "Failed":
            (succeeded if pod.finished else members)[key_of(snapshot, pod)].append(pod)
    return [_gang(snapshot, key, pods, succeeded.get(key, [])) for key, pods in members.items()]


def gangs_by_pod(snapshot: Snapshot, takes: Callable[[Pod], bool] = lambda _: True) -> dict[Ref, Gang]:
    """Only real gangs: a pod that is not in the result may start, and be moved, on its own."""
    real = (gang for gang in find_gangs(snapshot, takes) if gang.is_real or gang.problem or gang.is_indivisible)
    return {pod.ref: gang for gang in real for pod in gang.pods}


def gangs_of(snapshot: Snapshot, pods: Collection[Pod]) -> dict[Ref, Gang]:
    """The gang of each of these pods, by every member."""
    keys, namespaces = {key_of(snapshot, pod) for pod in pods}, {pod.metadata.namespace for pod in pods}

    # Which workload's gang a pod is in is slow to tell, so it is asked only if such a gang is wanted.
    is_of_workload = any(key.kind not in (*GROUP_KINDS, "Pod") for key in keys)
    has_groups, given = any(key.kind in GROUP_KINDS for key in keys), {pod.metadata.name for pod in pods}

    def is_member(pod: Pod) -> bool:
        if pod.metadata.namespace not in namespaces:
            return False
        if is_of_workload or pod.metadata.name in given:
            return key_of(snapshot, pod) in keys
        return has_groups and group_key(snapshot, pod) in keys

    return {pod.ref: gang for gang in find_gangs(snapshot, is_member) for pod in gang.pods} if pods else {}


def lone_gang(snapshot: Snapshot, pod: Pod) -> Gang:
    """A pod's gang without its other members, which are slow to find. Its minimum and its terms are right."""
    return _gang(snapshot, key_of(snapshot, pod), [pod], [])


def gang_around(snapshot: Snapshot, pod: Pod) -> GangKey | None:
    """The real gang that a pod is in."""
    gang = lone_gang(snapshot, pod)
    return gang.key if gang.is_real or gang.problem or gang.is_indivisible else None


def too_few_to_start(snapshot: Snapshot) -> set[tuple[str, str]]:
    """The namespace and scheduler of each waiting PodGroup that lacks members, which may be because they succeeded."""
    waiting = [pod for pod in snapshot.pods_by_node[UNBOUND] if group_key(snapshot, pod)]
    gangs = set(gangs_of(snapshot, waiting).values())
    short = (gang.pods[0] for gang in gangs if not gang.problem and gang.lacking() is None)
    return {(pod.metadata.namespace, pod.spec.scheduler_name) for pod in short}


def key_of(snapshot: Snapshot, pod: Pod) -> GangKey:
    if key := group_key(snapshot, pod):
        return key
    for kind in GANG_MAKERS:
        if key := kind.gang_key(snapshot, pod):
            return key
    return GangKey("Pod", pod.ref)


class NewPod(NamedTuple):
    """A pod that a workload would make."""

    pod: Pod
    workload: Object
    replica: int = 0

    @classmethod
    def like(cls, pod: Pod, name: str, workload: Object, replica: int = 0) -> "NewPod":
        """The name is marked as that of a pod which does not exist."""
        return cls(replace(pod, metadata=replace(pod.metadata, name=name + NEW), status=PodStatus()), workload, replica)


def gangs_of_new(snapshot: Snapshot, pods: Iterable[NewPod]) -> list[Gang]:
    """Their queues and topologies. A workload's minimum is not read, since all of its pods are asked for."""
    gangs: dict[GangKey, Gang] = {}
    for pod, workload, replica in pods:
        kind = kind_of(workload)
        part = {"pod": pod.metadata.name, "replica": str(replica)}.get(kind.gang_covers if kind else "", "")
        key = group_key(snapshot, pod) or GangKey(workload.kind, workload.ref, part)
        if key not in gangs:
            gangs[key] = Gang(key, [], owners=[(Workload(workload.kind, workload.ref), workload)])
        gangs[key].pods.append(pod)
    for gang in gangs.values():
        gang.root = Subgroup(pods=gang.pods)
        if gang.key.kind in GROUP_KINDS:
            read_group(snapshot, gang, [])
        _read_topology(gang)
        if any(segments.REQUIRED in pod.metadata.annotations for pod in gang.pods):
            gang.doubt = f"its {gang.key} has segments, which are worked out only for pods that exist"
    return list(gangs.values())


def _gang(snapshot: Snapshot, key: GangKey, pods: list[Pod], succeeded: list[Pod]) -> Gang:
    # Shorter names first, so that worker-2 comes before worker-10.
    pods.sort(key=lambda pod: (pod.metadata.creation_timestamp, len(pod.metadata.name), pod.metadata.name))
    if succeeded and not any(pod.spec.node_name for pod in pods):
        # A PodGroup may outlive a run, whose pods must not make up the numbers of the next.
        owners = {pod.metadata.owner for pod in pods} - {None}
        succeeded = [pod for pod in succeeded if pod.metadata.owner in owners]
    gang = Gang(key, pods, Subgroup(1, pods=pods), None, list(owner_chain(snapshot, pods[0])), len(succeeded))
    if key.kind in GROUP_KINDS:
        read_group(snapshot, gang, succeeded)
    else:
        BY_NAME[key.kind].read_gang(snapshot, gang, succeeded)
    _read_topology(gang)
    return gang


def _read_topology(gang: Gang) -> None:
    """A PodGroup's own constraint wins over annotations."""
    own = gang.root.topology
    if not (own.required_topology_level or own.preferred_topology_level) and (notes := gang.inherited("annotations")):
        # What the first pod says may be meant for its subgroup alone.
        stated = stated_topology(notes)
        is_the_pods = not gang.group and stated == stated_topology(gang.pods[0].metadata.annotations)
        if not is_the_pods or all(child.topology != stated for child in gang.root.children):
            gang.root.topology = stated
