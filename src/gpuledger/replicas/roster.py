"""The replicas that each variant has: which serve and report, which are on their way, and which never will be."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuledger.cluster.affinity import AffinityTerm, PodAffinity
from gpuledger.cluster.controllers import Deployment
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.owners import LWS_LABEL
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.selectors import LabelSelector, Requirement
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import moment_of
from gpuledger.replicas.bookings import Bookings, NoRoom
from gpuledger.replicas.variants import Variant
from gpuledger.telemetry.servers import Server
from gpuledger.workloads.gangs import NewPod
from gpuledger.workloads.kinds.leader_worker_sets import GROUP_INDEX, GROUP_KEY, WORKER_INDEX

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

    def place_unready(self, bookings: Bookings) -> None:
        for key in self.unready:
            pods = self.replicas.get(key, [])
            whole = new_replica(self.variant, key, pods[0].metadata.labels.get(GROUP_KEY, "") if pods else "")
            new = whole[bool(pods) and _leads(pods[0]) :][: max(0, len(whole) - len(pods))]
            # Whoever put a gate on a pod has yet to say where it may go.
            waiting = [pod for pod in pods if not (pod.spec.node_name or pod.spec.scheduling_gates)]
            if (new or waiting) and isinstance(found := bookings.take(new, waiting), NoRoom) and found.is_certain:
                self.stuck[key] = f"has no room: {found.cause}"

    def startups(self, since: Mapping[str, float], now: float, timeout_seconds: float) -> list[float]:
        """The seconds that each replica took which was not ready at the last pass, and now is."""
        ready = [key for key in since if key in self.replicas and all(pod.ready for pod in self.replicas[key])]
        born = (moment_of(self.replicas[key][0].metadata.creation_timestamp) or since[key] for key in ready)
        # An old pod that is ready again has not just started.
        return [now - at for at in born if 1 <= now - at <= timeout_seconds]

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


def new_replica(variant: Variant, name: str, group_key: str = "") -> list[NewPod]:
    """`name` tells it from the variant's other replicas."""
    pods, name = [], f"{variant.ref} {name}"
    topology = variant.shape.exclusive_topology
    for role in variant.shape.roles:
        pod = _exclusive(role.pod, topology, group_key or name) if topology else role.pod
        pods += [NewPod.like(pod, f"{name} {role.name} {index}", variant.target) for index in range(role.pods)]
    return pods


def _exclusive(pod: Pod, topology: str, group_key: str) -> Pod:
    """A group stays in one domain, which it shares with no other group."""

    def term(*requirements: Requirement) -> AffinityTerm:
        return AffinityTerm(topology, LabelSelector(match_expressions=requirements))

    affinity = pod.spec.affinity
    near = term(Requirement(GROUP_KEY, "In", (group_key,)))
    apart = term(Requirement(GROUP_KEY, "Exists"), Requirement(GROUP_KEY, "NotIn", (group_key,)))
    affinity = replace(
        affinity,
        pod_affinity=PodAffinity((*affinity.pod_affinity.required, near)),
        pod_anti_affinity=PodAffinity((*affinity.pod_anti_affinity.required, apart)),
    )
    metadata = replace(pod.metadata, labels={**pod.metadata.labels, GROUP_KEY: group_key})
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
    return pod.metadata.labels.get(GROUP_INDEX) or name.rpartition("-")[2]


def _leads(pod: Pod) -> bool:
    return pod.metadata.labels.get(WORKER_INDEX, "0") == "0"
