"""What keeps a pod from being tried at all, and what is on its way out of the cluster."""

from collections.abc import Mapping

from gpuledger.catalog import kai
from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import PersistentVolumeClaim
from gpuledger.cluster.times import moment_of
from gpuledger.ledger.wording import listing
from gpuledger.policy.queues import Hold, HoldCode
from gpuledger.scheduler.plan import SchedulerMemory, SchedulerSettings
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.state import is_held_by_hand
from gpuledger.workloads.gang import Gang

# Watches are not in step, and controllers take a moment, so a new pod may be seen before what belongs to it.
_WATCH_LAG_SECONDS = 3
# How long a reservation pod that KAI made may be without a pod that names it.
_UNCLAIMED_SECONDS = 60
_PATIENT_TIMES = 4
# On the reservation pods that we have made.
MANAGED = {"app.kubernetes.io/managed-by": "gpuledger"}


def hold_of_gang(gang: Gang, settings: SchedulerSettings, memory: SchedulerMemory, now: float) -> Hold | None:
    is_new = settings.applies and _is_new(gang.pods[0], now)
    if gang.problem:
        return Hold(HoldCode.NOT_YET if is_new else HoldCode.INCOMPLETE, f"{gang.why_incomplete()}.")
    if is_new and (unseen := next((workload for workload, owner in gang.owners if owner is None), None)):
        return Hold(HoldCode.NOT_YET, f"Its {unseen.kind} {unseen.ref}, which may name a queue, has not been seen yet.")
    setback = memory.setbacks.get(gang.key)
    if setback is None or now >= setback.until:
        return None
    # A gang that is partly bound, or whose write may have gone through, keeps its room through the first few pauses.
    if setback.times <= _PATIENT_TIMES and (setback.is_doubtful or (gang.is_real and gang.bound)):
        return None
    return Hold(HoldCode.FAILED, f"It could not be bound, and will be tried again: {setback.message}")


def hold_of_pod(snapshot: Snapshot, pod: Pod, settings: SchedulerSettings, now: float) -> Hold | None:
    spec, namespace = pod.spec, pod.metadata.namespace
    if spec.scheduling_gates:
        return Hold(
            HoldCode.GATED, f"It is held by the scheduling gate {listing(each.name for each in spec.scheduling_gates)}."
        )
    if not settings.applies:
        return None
    if pod.asks_for_fraction and not kai.fault(pod) and (words := _lacking_for_fraction(pod, settings)):
        return Hold(HoldCode.UNSUPPORTED, f"It asks for a part of a GPU, and {words}.")
    recorded = {each.name for each in pod.status.resource_claim_statuses}
    absent = [
        f"a claim from the template {each.resource_claim_template_name}"
        for each in spec.resource_claims
        if not (each.resource_claim_name or each.name in recorded or spec.scheduling_group.pod_group_name)
    ]
    links = claims_of(snapshot, pod) if spec.resource_claims and not absent else ()
    absent += [f"the claim {link.name or link.key.entry}" for link in links if not (link.claim or link.extended)]
    volumes = (Ref(namespace, f"{pod.metadata.name}-{each.name}") for each in spec.volumes if each.ephemeral)
    absent += [f"the volume claim {ref.name}" for ref in volumes if ref not in snapshot.table(PersistentVolumeClaim)]
    return (
        Hold(HoldCode.NOT_YET if _is_new(pod, now) else HoldCode.WAITING, f"It waits for {absent[0]} to be created.")
        if absent
        else None
    )


def _lacking_for_fraction(pod: Pod, settings: SchedulerSettings) -> str:
    if settings.sharing is None:
        return "GPU sharing is off: its scheduler was started without --reservation-image"
    if kai.CONFIG_ANNOTATION not in pod.metadata.annotations:
        return "the webhook that prepares such pods has not seen it. Create it again while that runs"
    return ""


def hold_of_the_rest(gang: Gang, holds: Mapping[Ref, Hold]) -> Hold:
    """For those of a gang's pods that never had a turn."""
    blocked = next((pod for pod in gang.pending if pod.ref in holds), None)
    if blocked and gang.lacking() != []:
        hold = holds[blocked.ref]
        code = HoldCode.INCOMPLETE if hold.code == HoldCode.GATED else hold.code
        return Hold(code, f"It waits for {blocked.ref} of the same gang. {hold.message}")
    return Hold(HoldCode.INCOMPLETE, f"{gang.why_incomplete()}.")


def is_reserved(snapshot: Snapshot, pod: Pod) -> bool:
    """Whether an unbound pod is in some claim's `reservedFor`, or in the group of a shared card."""
    if pod.asks_for_fraction and kai.groups(pod):
        return True
    claims = (link.claim for link in claims_of(snapshot, pod) if link.claim) if pod.may_use_devices() else ()
    return any(lists(claim, pod) for claim in claims)


def lists(claim: ResourceClaim, pod: Pod) -> bool:
    metadata = pod.metadata
    return any((each.name, each.uid) == (metadata.name, metadata.uid) for each in claim.status.reserved_for)


def clear_leavers(simulation: Simulation, settings: SchedulerSettings, now: float) -> None:
    """Take away what will be gone without our doing anything more."""
    snapshot = simulation.snapshot
    simulation.evict_terminating(now)
    for pod in unneeded_reservations(snapshot, settings.sharing.namespace, now) if settings.sharing else ():
        simulation.evict(pod)
    # The controller manager releases a claim a moment after its last pod has gone.
    for claim in [each for each in snapshot.claims.values() if _is_abandoned(snapshot, each)]:
        simulation.release(claim)
    simulation.charge_queues()


def unneeded_reservations(snapshot: Snapshot, namespace: str, now: float) -> list[Pod]:
    """The reservation pods whose group has no pod, bound or not. KAI labels a pod only once its reservation runs."""
    pods = [pod for pod in snapshot.pods_by_namespace[namespace] if kai.is_reservation(pod)]
    sharers = snapshot.fractional_pods_by_node
    needed = {group for node in sharers for pod in sharers[node] for group in kai.groups(pod)} if pods else set()
    return [
        pod
        for pod in (() if snapshot.lacks("Pod") else pods)
        if needed.isdisjoint(kai.groups(pod))
        and not pod.metadata.deletion_timestamp
        and (MANAGED.items() <= pod.metadata.labels.items() or now > _created(pod) + _UNCLAIMED_SECONDS)
    ]


def _created(pod: Pod) -> float:
    return moment_of(pod.metadata.creation_timestamp) or 0


def _is_abandoned(snapshot: Snapshot, claim: ResourceClaim) -> bool:
    for user in claim.status.reserved_for:
        pod = snapshot.pods.get(Ref(claim.metadata.namespace, user.name))
        if user.resource != "pods" or (pod and not pod.finished and user.uid in ("", pod.metadata.uid)):
            return False
    return bool(claim.status.reserved_for) and not is_held_by_hand(claim) and not snapshot.lacks("Pod")


def _is_new(pod: Pod, now: float) -> bool:
    """The API server's clock may be ahead of ours."""
    return abs(now - _created(pod)) < _WATCH_LAG_SECONDS
