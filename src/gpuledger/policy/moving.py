"""Whether an evicted pod comes back, whether it may be moved to make room, and what moving it costs."""

from gpuledger.cluster.controllers import Job
from gpuledger.cluster.decode import type_of
from gpuledger.cluster.machines import AUTOSCALER_PREFIX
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
_DEFAULT_BACKOFF_LIMIT = 6


def why_not_recreated(snapshot: Snapshot, pod: Pod) -> str:
    """A clause, or "" if a controller would make another pod like it."""
    owner = pod.metadata.owner
    if owner is None or not owner.controller:
        return "it has no controller, so nothing would recreate it"
    kind, found = _kind_of_owner(pod), next(owner_chain(snapshot, pod), (None, None))[1]
    if found and (found.metadata.deletion_timestamp or not found.is_named_by(owner)):
        return f"its {owner.kind} {owner.name} is gone or going, so nothing would recreate it"
    if isinstance(found, Job) and _would_fail(found):
        return f"its Job {owner.name} has no retries left, and would fail"
    is_executor = kind == "Pod" and pod.metadata.labels.get("spark-role") == "executor"
    if kind in (*_SERVICES, *_JOBS) or is_executor:
        return ""
    return f"it belongs to a {owner.kind}, which is not known to recreate its pods"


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


def _would_fail(job: Job) -> bool:
    """An evicted pod counts as a failure, unless a rule ignores disruptions."""
    spec = job.spec
    for rule in spec.pod_failure_policy.rules:
        if any(each.type == "DisruptionTarget" for each in rule.on_pod_conditions):
            return rule.action in ("FailJob", "FailIndex") or (rule.action == "Count" and _is_out_of_retries(job))
    return _is_out_of_retries(job)


def _is_out_of_retries(job: Job) -> bool:
    spec = job.spec
    if spec.backoff_limit_per_index is not None:
        return spec.backoff_limit_per_index == 0
    return job.status.failed >= (_DEFAULT_BACKOFF_LIMIT if spec.backoff_limit is None else spec.backoff_limit)
