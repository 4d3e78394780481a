"""Whether an evicted pod comes back, whether it may be moved to make room, and what moving it costs."""

import math
from collections import defaultdict
from collections.abc import Iterable

from gpuledger.cluster.controllers import Job, Replicated
from gpuledger.cluster.decode import type_of
from gpuledger.cluster.machines import AUTOSCALER_PREFIX
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.owners import owner_chain
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.policy.node_templates import belongs_to_node
from gpuledger.workloads.gangs import gang_around

SAFE_TO_EVICT = f"{AUTOSCALER_PREFIX}safe-to-evict"
_KARPENTER_KEEP = "karpenter.sh/do-not-disrupt"
KEEP_ANNOTATIONS = (SAFE_TO_EVICT, _KARPENTER_KEEP)
_SERVICES = ("ReplicaSet", "StatefulSet", "ReplicationController")
# These make the pod again, but what it had computed is lost.
_JOBS = ("Job", "VolcanoJob", "RayCluster", "PyTorchJob", "TFJob", "MPIJob", "XGBoostJob", "JAXJob")
# Of a process that SIGTERM or SIGKILL has ended.
_EXITS_OF_EVICTED = (143, 137)
_DEFAULT_BACKOFF_LIMIT = 6


def why_not_recreated(snapshot: Snapshot, pod: Pod) -> str:
    """A clause, or "" if a controller would make another pod like it."""
    owner = pod.metadata.owner
    if owner is None or not owner.controller:
        return "it has no controller, so nothing would recreate it"
    kind, owners = _kind_of_owner(pod), [each for _, each in owner_chain(snapshot, pod)]
    found = owners[0] if owners else None
    if found and (found.metadata.deletion_timestamp or not found.is_named_by(owner)):
        return f"its {owner.kind} {owner.name} is gone or going, so nothing would recreate it"
    if isinstance(found, Job) and _evictions_survived(found) < 1:
        return f"its Job {owner.name} has no retries left, and would fail"
    for each in owners:
        if isinstance(each, Replicated | Job) and each.spec.template and (name := each.spec.template.spec.node_name):
            return f"the template of its {each.kind} {each.ref.name} names the node {name}, so it cannot run elsewhere"
    is_executor = kind == "Pod" and pod.metadata.labels.get("spark-role") == "executor"
    if kind in (*_SERVICES, *_JOBS) or is_executor:
        return ""
    return f"it belongs to a {owner.kind}, which is not known to recreate its pods"


def failing_with_their_jobs(snapshot: Snapshot, pods: Iterable[Pod]) -> dict[Ref, str]:
    """Those whose Job would fail if all of these were evicted, each with a clause that says so."""
    by_job: dict[Ref, list[Pod]] = defaultdict(list)
    for pod in pods:
        if (owner := pod.metadata.owner) and owner.kind == "Job" and _kind_of_owner(pod) == "Job":
            by_job[Ref(pod.metadata.namespace, owner.name)].append(pod)
    failing: dict[Ref, str] = {}
    for ref, own in by_job.items():
        if (job := snapshot.table(Job).get(ref)) and len(own) > (left := _evictions_survived(job)):
            cause = f"the Job {ref} would fail, as each eviction takes a retry and it has {left} left"
            failing |= dict.fromkeys((pod.ref for pod in own), cause)
    return failing


def has_unread_job(snapshot: Snapshot, pod: Pod) -> bool:
    owner, namespace = pod.metadata.owner, pod.metadata.namespace
    if not (owner and owner.kind == "Job" and snapshot.lacks("Job", namespace=namespace)):
        return False
    return _kind_of_owner(pod) == "Job" and Ref(namespace, owner.name) not in snapshot.table(Job)


def cost_of_moving(snapshot: Snapshot, pod: Pod) -> tuple[bool, int] | None:
    """Whether work is lost with it, and its priority. None for a pod that must stay."""
    notes = pod.metadata.annotations
    is_kept = notes.get(SAFE_TO_EVICT) in ("false", "on-completion") or notes.get(_KARPENTER_KEEP) == "true"
    if is_kept or pod.metadata.deletion_timestamp or belongs_to_node(pod) or why_not_recreated(snapshot, pod):
        return None
    if gang_around(snapshot, pod):
        return None
    return _kind_of_owner(pod) not in _SERVICES, pod.spec.priority or 0


def _kind_of_owner(pod: Pod) -> str:
    """Empty for another project's kind that has a familiar name."""
    if (owner := pod.metadata.owner) is None:
        return ""
    known = type_of(owner.kind, owner.api_version)
    return known.__name__ if known else owner.kind if owner.api_version in ("", "v1") else ""


def _evictions_survived(job: Job) -> float:
    """Of different pods. An evicted pod counts as a failure, unless a rule ignores disruptions."""
    spec = job.spec
    for rule in spec.pod_failure_policy.rules:
        codes = rule.on_exit_codes
        may_match = any((each in codes.values) == (codes.operator == "In") for each in _EXITS_OF_EVICTED)
        if may_match and rule.action in ("FailJob", "FailIndex"):
            return 0
        if any(each.type == "DisruptionTarget" for each in rule.on_pod_conditions):
            if rule.action != "Count":
                return 0 if rule.action in ("FailJob", "FailIndex") else math.inf
            break
    if spec.backoff_limit_per_index == 0:
        return 0
    # With a limit for each index, the one for the whole Job has no default.
    default = _DEFAULT_BACKOFF_LIMIT if spec.backoff_limit_per_index is None else math.inf
    return max(0, (default if spec.backoff_limit is None else spec.backoff_limit) - job.status.failed)
