"""A running job's pods: what they received, and why some still wait."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuledger.cluster.controllers import JobSet
from gpuledger.cluster.links import claims_of
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.owners import JOBSET_LABEL
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import moment_of
from gpuledger.cluster.trainjobs import NodeAllocation
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import number, plural
from gpuledger.simulation.explain import reasons_for
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.simulation.requests import CannotTell, GangRequest, Placed
from gpuledger.simulation.simulation import Simulation
from gpuledger.workloads.gangs import gangs_of

_PREFIX = "jobset.sigs.k8s.io"
# How long controllers and a scheduler may take before their silence is worth a word. It is a guess.
PATIENCE_SECONDS = 30
# Keeps a status far below etcd's limit on an object.
MAX_ALLOCATIONS = 1000


class WaitNote(NamedTuple):
    text: str
    pods: int
    at: float


def pods_by_job_set(snapshot: Snapshot, job_sets: Iterable[JobSet]) -> dict[Ref, list[Pod]]:
    uids = {each.ref: each.metadata.uid for each in job_sets}
    found: dict[Ref, list[Pod]] = {ref: [] for ref in uids}
    for namespace in {ref.namespace for ref in uids}:
        for pod in snapshot.pods_by_namespace[namespace]:
            labels = pod.metadata.labels
            if JOBSET_LABEL in labels and (ref := Ref(namespace, labels[JOBSET_LABEL])) in uids:
                is_of_this_one = labels.get(f"{_PREFIX}/jobset-uid", uids[ref]) == uids[ref]
                found[ref] += [pod] if is_of_this_one and not pod.metadata.deletion_timestamp else []
    return found


def allocations(books: Books, pods: list[Pod], earlier: tuple[NodeAllocation, ...]) -> tuple[NodeAllocation, ...]:
    """A pod that has ended stays on record until another takes its place."""
    found, recorded = {each.name: each for each in earlier}, {each.pod for each in earlier}
    for pod in pods:
        if pod.spec.node_name and pod.metadata.name not in recorded and pod.may_use_devices():
            name = _rank(pod)
            if (name in found or len(found) < MAX_ALLOCATIONS) and (entry := _allocation(books, name, pod)):
                found[name] = entry
    return tuple(found[name] for name in sorted(found, key=lambda name: (len(name), name)))


def why_waiting(books: Books, profiles: Sequence[SchedulerProfile], waiting: list[Pod], now: float) -> str:
    """Of a job's unbound pods. Empty while they fit and are new."""
    simulation, count = Simulation.for_pods(books, profiles, waiting), plural(len(waiting), "waiting pod")
    gang = gangs_of(books.snapshot, waiting[:1])[waiting[0].ref]
    with simulation.trial():
        found = simulation.place(
            GangRequest.of(books.snapshot, gang, waiting) if simulation.heeds(gang) else GangRequest(waiting)
        )
        if isinstance(found, Placed):
            if all(is_new(pod.metadata.creation_timestamp, now) for pod in waiting):
                return ""
            return f"There is room for its {count}; the scheduler {waiting[0].spec.scheduler_name} has not placed them."
        if isinstance(found, CannotTell):
            return f"Cannot tell if there is room for its {count}: {found.cause}."
        first = reasons_for(simulation, found)[0]
    lead = "" if found.is_held_by_queue else f"There is room for {len(found.placed)} of its {count}."
    return " ".join(filter(None, (lead, first.message, first.advice)))


def is_new(timestamp: str, now: float) -> bool:
    return now - (moment_of(timestamp) or now) < PATIENCE_SECONDS


def _rank(pod: Pod) -> str:
    labels, notes = pod.metadata.labels, pod.metadata.annotations
    job = labels.get(f"{_PREFIX}/job-index", "0")
    index = notes.get("batch.kubernetes.io/job-completion-index")
    parts = labels.get(f"{_PREFIX}/replicatedjob-name"), job if job != "0" else "", index
    return "-".join(filter(None, parts)) if index else pod.metadata.name


def _allocation(books: Books, name: str, pod: Pod) -> NodeAllocation | None:
    """None until all its claims are seen to be allocated, since what is recorded is not looked at again."""
    claims = [link.claim for link in claims_of(books.snapshot, pod)]
    if not all(claim and claim.allocated for claim in claims):
        return None
    devices = sorted({str(result.device_id) for claim in claims if claim for result in claim.results})
    gpus = sum(need.amount.gpus for need in books.demand.of_pod(pod))
    if not (gpus or devices):
        return None
    return NodeAllocation(name, pod.metadata.name, pod.spec.node_name, number(gpus, 4), tuple(devices))
