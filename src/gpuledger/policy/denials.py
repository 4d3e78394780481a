"""What stops a workload before any node is looked at."""

from enum import StrEnum

from gpuledger.cluster.scheduling import PriorityClass
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.placement.reasons import Reason, cannot_tell_reason


class Denial(StrEnum):
    SUSPENDED = "suspended"
    QUEUE_STOPPED = "queue-stopped"
    QUEUE_ORDER = "queue-order"
    NO_FLAVOR = "no-flavor"
    ADMISSION_CHECK = "admission-check"
    INVALID_POD = "invalid-pod"
    LIMIT_RANGE = "limit-range"
    MISSING_PRIORITY_CLASS = "missing-priority-class"
    MISSING_RUNTIME_CLASS = "missing-runtime-class"
    RESOURCE_QUOTA = "resource-quota"
    NOT_CREATED = "not-created"
    PREEMPTION = "needs-preemption"


def denied(code: StrEnum, message: str, advice: str = "") -> Reason:
    """Both texts come without a full stop."""
    return Reason(code.value, f"{message}.", f"{advice}." if advice else "", [])


def not_found(snapshot: Snapshot, code: StrEnum, kind: str, name: object) -> Reason:
    """Every real cluster has PriorityClasses, so a dump of one without any was taken without admission's kinds."""
    if snapshot.lacks(kind):
        return cannot_tell_reason(f"{kind} {name} was not found, and not every {kind} could be read")
    is_real = any(node.status.node_info.kubelet_version for node in snapshot.nodes.values())
    if is_real and not snapshot.table(PriorityClass) and not any(obj.kind == kind for obj in snapshot.objects()):
        return cannot_tell_reason(
            f"it names the {kind} {name}, and the input has none; `gpuledger snapshot` saves them"
        )
    return denied(code, f"{kind} {name} was not found", "Create it, or correct the name")
