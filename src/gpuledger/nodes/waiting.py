"""Which unbound pods nodes may be bought for, and which of them must be served together."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from gpuledger.cluster.links import claims_of
from gpuledger.cluster.machines import AUTOSCALER_PREFIX
from gpuledger.cluster.meta import Ref, condition
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import Topology
from gpuledger.cluster.snapshot import UNBOUND, Snapshot
from gpuledger.cluster.times import moment_of, parse_duration
from gpuledger.nodes.plan import Outcome
from gpuledger.nodes.seating import Shapes, Want
from gpuledger.nodes.situation import Situation
from gpuledger.policy.node_templates import belongs_to_node
from gpuledger.workloads.gang import Gang
from gpuledger.workloads.gangs import gangs_by_pod


@dataclass(eq=False)
class Bundle:
    """Pods that get room all together or not at all."""

    wants: list[Want]
    gang: Gang | None = None
    # A label that all their nodes must have one value of, and that value if a bound member has settled it.
    topology: str = ""
    domain: str | None = None

    def __post_init__(self) -> None:
        self.wants.sort(key=lambda want: (bool(want.shape.first.neighbours.near), -want.shape.gpus))

    @property
    def pods(self) -> list[Pod]:
        return [want.pod for want in self.wants]

    @property
    def priority(self) -> int:
        return self.wants[0].pod.spec.priority or 0

    @property
    def is_plain(self) -> bool:
        return len(self.wants) == 1 and self.wants[0].shape.is_local and not self.topology

    def split(self) -> "list[Bundle]":
        return [Bundle([want]) for want in self.wants]


@dataclass
class Waiting:
    bundles: list[Bundle] = field(default_factory=list)
    # Pods that nothing is bought for, but that are about to take room.
    arriving: list[Want] = field(default_factory=list)
    nominated: list[Want] = field(default_factory=list)
    notes: dict[Ref, tuple[Outcome, str]] = field(default_factory=dict)


def waiting_pods(situation: Situation, shapes: Shapes, held_back: Mapping[Ref, str]) -> Waiting:
    snapshot, found = situation.snapshot, Waiting()
    pods = [
        pod
        for pod in snapshot.pods_by_node[UNBOUND]
        if not (pod.metadata.deletion_timestamp or pod.spec.scheduling_gates or belongs_to_node(pod))
    ]
    pods.sort(key=lambda pod: (pod.metadata.creation_timestamp, pod.ref))
    excuses = {pod.ref: _excuse(situation, pod) for pod in pods}
    gangs = _gangs(snapshot) if pods else {}
    bundled: set[Ref] = set()
    for gang in dict.fromkeys(gangs[pod.ref] for pod in pods if pod.ref in gangs):
        together = gang.lacking()
        if together is None:
            why = gang.problem or f"its {gang.key} has fewer than the {gang.minimum} pods that must start together"
            found.notes |= {pod.ref: ("waits", why) for pod in gang.pending}
        # A gang scheduler may mark only the first member that finds no room.
        elif together and not any(pod.ref in held_back or pod.status.nominated_node_name for pod in together):
            bundled.update(pod.ref for pod in together)
            reasons = [excuses.get(pod.ref, "") for pod in together]
            if all(reasons):
                found.notes |= {pod.ref: ("waits", reasons[0]) for pod in together}
                found.arriving += map(shapes.want, together)
            else:
                found.bundles.append(_of_gang(snapshot, gang, list(map(shapes.want, together))))
        elif together:
            excuses |= {pod.ref: "its gang waits for quota or for evictions" for pod in gang.pending}

    sharing: dict[Hashable, list[Want]] = defaultdict(list)
    for pod in pods:
        if pod.ref in held_back:
            found.notes[pod.ref] = "waits", f"it waits for its queue: {held_back[pod.ref]}"
        elif pod.ref in bundled or pod.ref in found.notes:
            continue
        elif (node := pod.status.nominated_node_name) in snapshot.nodes:
            found.notes[pod.ref] = "waits", f"its scheduler is making room for it on {node}"
            found.nominated.append(shapes.want(pod))
        elif excuses[pod.ref]:
            found.notes[pod.ref] = "waits", excuses[pod.ref]
            if (pod.spec.priority or 0) >= situation.settings.expendable_pods_priority_cutoff:
                found.arriving.append(shapes.want(pod))
        elif of_gang := gangs.get(pod.ref):
            found.bundles.append(_of_gang(snapshot, of_gang, [shapes.want(pod)]))
        else:
            links = claims_of(snapshot, pod) if pod.spec.resource_claims else ()
            shared = (link.key for link in links if link.shared and not (link.claim and link.claim.allocated))
            sharing[next(shared, pod.ref)].append(shapes.want(pod))
    found.bundles += map(Bundle, sharing.values())
    return found


def _gangs(snapshot: Snapshot) -> dict[Ref, Gang]:
    """Bound members are looked for only in the namespaces where a gang waits."""
    namespaces = {ref.namespace for ref in gangs_by_pod(snapshot, lambda pod: not pod.spec.node_name)}
    return gangs_by_pod(snapshot, lambda pod: pod.metadata.namespace in namespaces) if namespaces else {}


def _of_gang(snapshot: Snapshot, gang: Gang, wants: list[Want]) -> Bundle:
    constraint = gang.root.topology
    key = constraint.required_topology_level
    if topology := snapshot.table(Topology).get(constraint.topology):
        key = next((level.node_label for level in topology.spec.levels if key and level.alias == key), key)
    nodes = (snapshot.nodes.get(pod.spec.node_name) for pod in gang.bound)
    return Bundle(wants, gang, key, next((node.metadata.labels.get(key) for node in nodes if node), None))


def _excuse(situation: Situation, pod: Pod) -> str:
    settings, scheduled = situation.settings, condition(pod.status.conditions, "PodScheduled")
    if scheduled is None or scheduled.is_true or scheduled.reason != "Unschedulable":
        return "no scheduler has marked it Unschedulable"
    if (pod.spec.priority or 0) < settings.expendable_pods_priority_cutoff:
        return f"its priority is below {settings.expendable_pods_priority_cutoff}"
    delay = settings.new_pod_scale_up_delay
    if text := pod.metadata.annotations.get(key := f"{AUTOSCALER_PREFIX}pod-scale-up-delay"):
        try:
            delay = max(delay, parse_duration(text))
        except ValueError as error:
            situation.warnings.append(f"{pod.ref}: {key}: {error}")
    return f"it is less than {delay:g} s old" if delay and age_of(pod, situation.now) < delay else ""


def age_of(pod: Pod, now: float) -> float:
    return now - (moment_of(pod.metadata.creation_timestamp) or 0)
