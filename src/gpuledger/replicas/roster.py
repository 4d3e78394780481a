"""The replicas that each variant has: which serve and report, which are on their way, and which never will be."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuledger.cluster.affinity import AffinityTerm, PodAffinity
from gpuledger.cluster.controllers import Deployment, LeaderWorkerSet
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.owners import LWS_LABEL
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.selectors import LabelSelector, Requirement
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.variants import EXCLUSIVE_TOPOLOGY
from gpuledger.placement.room import Room, Wanted
from gpuledger.replicas.variants import Variant
from gpuledger.telemetry.servers import Server

_GROUP_INDEX, _WORKER_INDEX, _GROUP_KEY = (
    f"leaderworkerset.sigs.k8s.io/{name}" for name in ("group-index", "worker-index", "group-key")
)
_VARIANT_LABEL = "llm-d.ai/variant"


@dataclass(eq=False)
class VariantReplicas:
    """Ready, starting and stuck replicas add up to the variant's count."""

    variant: Variant
    # The pods of each replica, by its number where it has one, else by its name. A leader comes first.
    replicas: dict[str, list[Pod]]
    # By pod, of the ready replicas.
    readings: dict[str, Server] = field(default_factory=dict)
    ready: int = 0
    # Ready replicas whose load is not known.
    silent: int = 0
    unready: list[str] = field(default_factory=list)
    # By replica, why it is not expected to come.
    stuck: dict[str, str] = field(default_factory=dict)
    overdue: int = 0

    @property
    def starting(self) -> int:
        return len(self.unready) - len(self.stuck)

    @property
    def reporting(self) -> int:
        """During a rollout, or just after a cut, there are more pods than will stay."""
        return min(len(self.readings), self.variant.current)

    @property
    def withdrawable(self) -> int:
        """How many stuck replicas would be the first to go. Numbered ones go from the top, whatever their state."""
        current = self.variant.current
        if isinstance(self.variant.target, Deployment):
            return 0 if self.starting else len(self.stuck)
        return next((at for at in range(current) if str(current - 1 - at) not in self.stuck), current)

    @property
    def least_serving(self) -> int:
        """The lowest count that keeps a ready replica."""
        is_numbered = not isinstance(self.variant.target, Deployment)
        return 1 + next((at for at in range(self.variant.current * is_numbered) if str(at) not in self.unready), 0)

    def read(self, servers: Mapping[Ref, Server]) -> None:
        variant, ready = self.variant, list[str]()
        for key, pods in self.replicas.items():
            (ready if all(pod.ready for pod in pods) and _leads(pods[0]) else self.unready).append(key)
        for leader in (self.replicas[key][0] for key in ready):
            by_address = None if leader.spec.host_network else servers.get(Ref("", leader.status.pod_ip))
            server = servers.get(leader.ref) or by_address or Server()
            if server.kv_usage is not None or server.waiting is not None:
                self.readings[leader.metadata.name] = server
            self.silent += server.kv_usage is None or server.waiting is None
        is_numbered = not isinstance(variant.target, Deployment)
        keys = (str(at) for at in range(variant.current) if not (is_numbered and str(at) in self.replicas))
        absent = list(keys)[: max(0, variant.current - len(self.replicas))]
        # The workload may know of ready pods that we were not shown.
        unseen = min(len(absent), max(0, variant.target.status.ready_replicas - len(ready)))
        self.silent += unseen
        self.ready = min(variant.current, len(ready) + unseen)
        self.unready.sort(key=lambda key: not self.replicas[key][0].spec.node_name)
        self.unready = (self.unready + absent[unseen:])[: variant.current - self.ready]

    def lacking(self, key: str) -> list[Wanted]:
        """The pods of a replica that have no node yet."""
        pods, whole = self.replicas.get(key, []), new_replica(self.variant, key)
        waiting = [Wanted(pod, whole[0 if _leads(pod) else -1].gpus, True) for pod in pods if not pod.spec.node_name]
        has_leader = bool(pods) and _leads(pods[0])
        if pods and (group_key := pods[0].metadata.labels.get(_GROUP_KEY)):
            whole = new_replica(self.variant, key, group_key)
        return waiting + whole[has_leader:][: max(0, len(whole) - len(pods))]

    def seat_unready(self, room: Room) -> None:
        for key in self.unready:
            # Whoever put a gate on a pod has yet to say where it may go.
            wanted = [each for each in self.lacking(key) if not (each.exists and each.pod.spec.scheduling_gates)]
            if wanted and isinstance(cause := room.take(wanted), str) and not cause.startswith("cannot tell"):
                self.stuck[key] = f"has no room: {cause}"

    def note_overdue(self, since: Mapping[str, float], now: float, timeout_seconds: float) -> dict[str, float]:
        """Returns since when each replica has been unready, for the next pass."""
        since = {key: now if key in self.stuck else since.get(key, now) for key in self.unready}
        late = [key for key, at in since.items() if now - at > timeout_seconds]
        self.stuck |= dict.fromkeys(late, "has not become ready in time")
        self.overdue = len(late)
        return since


def rosters_of(snapshot: Snapshot, variants: Iterable[Variant]) -> list[VariantReplicas]:
    rosters = [VariantReplicas(variant, defaultdict(list)) for variant in variants]
    by_owner = {(r.variant.ref.namespace, r.variant.target.kind, r.variant.target.ref.name): r for r in rosters}
    by_name = {roster.variant.ref: roster for roster in rosters}
    for namespace in {ref.namespace for ref in by_name}:
        for pod in snapshot.pods_by_namespace[namespace]:
            metadata = pod.metadata
            if (metadata.owner_references or _VARIANT_LABEL in metadata.labels) and not metadata.deletion_timestamp:
                roster = by_owner.get((namespace, *_workload(pod)))
                if not metadata.owner_references:
                    roster = by_name.get(Ref(namespace, metadata.labels[_VARIANT_LABEL]))
                if roster:
                    roster.replicas[_replica_key(roster.variant, pod)].append(pod)
    for roster in rosters:
        ordered = sorted(roster.replicas.items())
        roster.replicas = {key: sorted(pods, key=lambda pod: not _leads(pod)) for key, pods in ordered}
    return rosters


def new_replica(variant: Variant, name: str, group_key: str = "") -> list[Wanted]:
    """`name` tells it from the variant's other replicas."""
    return list(_pods_of_replica(variant, group_key or f"{variant.ref} {name}"))


def unknown_constraint(variant: Variant) -> str:
    """Words for a rule on its pods that placement does not know."""
    annotations = variant.target.metadata.annotations
    is_known = variant.shape.hidden_constraint.endswith(EXCLUSIVE_TOPOLOGY) and isinstance(
        variant.target, LeaderWorkerSet
    )
    is_alone = sum(key.endswith("exclusive-topology") for key in annotations) == 1
    return "" if is_known and is_alone else variant.shape.hidden_constraint


def _pods_of_replica(variant: Variant, group_key: str) -> Iterator[Wanted]:
    topology = variant.target.metadata.annotations.get(EXCLUSIVE_TOPOLOGY)
    for role, gpus in zip(variant.shape.roles, variant.sizing.per_pod, strict=True):
        yield from [Wanted(_exclusive(role.pod, topology, group_key) if topology else role.pod, gpus or 0)] * role.pods


def _exclusive(pod: Pod, topology: str, group_key: str) -> Pod:
    """A group stays in one domain, which it shares with no other group."""

    def term(*requirements: Requirement) -> AffinityTerm:
        return AffinityTerm(topology, LabelSelector(match_expressions=requirements))

    affinity = pod.spec.affinity
    near = term(Requirement(_GROUP_KEY, "In", (group_key,)))
    apart = term(Requirement(_GROUP_KEY, "Exists"), Requirement(_GROUP_KEY, "NotIn", (group_key,)))
    affinity = replace(
        affinity,
        pod_affinity=PodAffinity((*affinity.pod_affinity.required, near)),
        pod_anti_affinity=PodAffinity((*affinity.pod_anti_affinity.required, apart)),
    )
    metadata = replace(pod.metadata, labels={**pod.metadata.labels, _GROUP_KEY: group_key})
    return replace(pod, metadata=metadata, spec=replace(pod.spec, affinity=affinity))


def _workload(pod: Pod) -> tuple[str, str]:
    """A ReplicaSet is named after its Deployment, so a dump need not hold it."""
    owner, labels = pod.metadata.owner, pod.metadata.labels
    if LWS_LABEL in labels:
        return "LeaderWorkerSet", labels[LWS_LABEL]
    if owner and owner.kind == "ReplicaSet":
        return "Deployment", owner.name.rpartition("-")[0]
    return (owner.kind, owner.name) if owner else ("", "")


def _replica_key(variant: Variant, pod: Pod) -> str:
    name = pod.metadata.name
    if isinstance(variant.target, Deployment):
        return name
    return pod.metadata.labels.get(_GROUP_INDEX) or name.rpartition("-")[2]


def _leads(pod: Pod) -> bool:
    return pod.metadata.labels.get(_WORKER_INDEX, "0") == "0"
