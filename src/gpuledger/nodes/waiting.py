"""Which unbound pods nodes may be bought for, and which of them must be served together."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

from gpuledger.cluster.links import claims_of
from gpuledger.cluster.machines import AUTOSCALER_PREFIX
from gpuledger.cluster.meta import Ref, condition
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.provisioning import request_consumed_by
from gpuledger.cluster.snapshot import UNBOUND
from gpuledger.cluster.times import moment_of, parse_duration
from gpuledger.nodes.plan import Outcome
from gpuledger.nodes.situation import Situation
from gpuledger.policy.node_templates import belongs_to_node
from gpuledger.simulation.estimator import Bundle
from gpuledger.simulation.requests import GangRequest
from gpuledger.workloads.gang import Gang
from gpuledger.workloads.gangs import gangs_of, key_of


@dataclass
class WaitingPods:
    bundles: list[Bundle] = field(default_factory=list)
    # Pods that nothing is bought for, but that are about to take room.
    arriving: list[Pod] = field(default_factory=list)
    nominated: list[Pod] = field(default_factory=list)
    notes: dict[Ref, tuple[Outcome, str]] = field(default_factory=dict)


def waiting_pods(situation: Situation, booked: Collection[Ref]) -> WaitingPods:
    """`booked` has the ProvisioningRequests that hold room for their own consumers."""
    simulation, snapshot, found = situation.simulation, situation.snapshot, WaitingPods()
    pods = [
        pod
        for pod in snapshot.pods_by_node[UNBOUND]
        if not (pod.metadata.deletion_timestamp or pod.spec.scheduling_gates or belongs_to_node(pod))
    ]
    pods.sort(key=lambda pod: (pod.metadata.creation_timestamp, pod.ref))
    excuses = {pod.ref: _excuse(situation, pod) for pod in pods}
    gangs = gangs_of(
        snapshot, [pod for pod in pods if not simulation.job_of(pod) and key_of(snapshot, pod).kind != "Pod"]
    )
    gangs |= {pod.ref: job.gang for pod in pods if (job := simulation.job_of(pod))}
    minimums: dict[Gang, Bundle] = {}
    sharing: dict[Hashable, list[Pod]] = defaultdict(list)

    def bundle(gang: Gang, members: list[Pod]) -> Bundle:
        return Bundle(simulation, GangRequest.of(snapshot, gang, members), minimums.get(gang))

    def wait(members: Iterable[Pod], why: str) -> None:
        found.notes |= {pod.ref: ("waits", why) for pod in members}

    for pod in pods:
        if (node := pod.status.nominated_node_name) in snapshot.nodes:
            wait([pod], f"its scheduler is making room for it on {node}")
            found.nominated.append(pod)
    taken = set(found.notes)
    for gang in dict.fromkeys(gangs[pod.ref] for pod in pods if pod.ref in gangs):
        together, rest = gang.lacking(), [pod for pod in gang.pending if pod.ref not in taken]
        if together is None:
            wait(
                rest, gang.problem or f"its {gang.key} has fewer than the {gang.minimum} pods that must start together"
            )
        elif gang.is_real and any(pod.ref in taken for pod in together):
            wait(rest, "its gang waits for evictions")
        # A gang scheduler may mark only the first member that finds no room.
        elif gang.is_real and together and not all(excuses.get(pod.ref) for pod in together):
            minimums[gang] = bundle(gang, together)
            found.bundles.append(minimums[gang])
            taken.update(pod.ref for pod in together)
        elif gang.is_real and together:
            excuses |= {pod.ref: excuses[together[0].ref] for pod in rest}

    for pod in pods:
        if pod.ref in taken or pod.ref in found.notes:
            continue
        of_gang = gangs.get(pod.ref)
        if excuses[pod.ref]:
            wait([pod], excuses[pod.ref])
            has_room = Ref(pod.metadata.namespace, request_consumed_by(pod) or "") in booked
            if (pod.spec.priority or 0) >= situation.settings.expendable_pods_priority_cutoff and not has_room:
                found.arriving.append(pod)
        elif of_gang and (of_gang.is_real or GangRequest.of(snapshot, of_gang, [pod]).has_topology):
            # An elastic pod, or a whole subgroup that is above the minimum.
            needed = of_gang.lacking(with_pod=pod) if of_gang.root.children else [pod]
            if members := [each for each in needed or () if each.ref not in taken]:
                found.bundles.append(bundle(of_gang, members))
                taken.update(each.ref for each in members)
            else:
                wait([pod], of_gang.why_incomplete())
        else:
            links = claims_of(snapshot, pod) if pod.spec.resource_claims else ()
            shared = (link.key for link in links if link.shared and not (link.claim and link.claim.allocated))
            sharing[next(shared, pod.ref)].append(pod)
    found.bundles += (Bundle(simulation, GangRequest(each)) for each in sharing.values())
    return found


def _excuse(situation: Situation, pod: Pod) -> str:
    settings, scheduled = situation.settings, condition(pod.status.conditions, "PodScheduled")
    if (request := request_consumed_by(pod)) is not None:
        return f"only its ProvisioningRequest {request[:253]} may buy nodes for it"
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
