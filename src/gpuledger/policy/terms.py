"""The terms on which a gang runs: its queue, its priority, and whether it may be evicted."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuledger.cluster.pods import PodGroup
from gpuledger.cluster.scheduling import (
    POOL_LABEL,
    KaiGroupSpec,
    KaiPodGroup,
    PriorityClass,
    Queue,
    VolcanoPodGroup,
)
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import seconds_of
from gpuledger.policy.node_pools import pool_of
from gpuledger.workloads.gang import Gang

QUEUE_LABEL = "kai.scheduler/queue"
DEFAULT_QUEUE = "default-queue"
_DEFAULT_PRIORITY = 50
_NOT_PREEMPTIBLE_FROM = 100
_NO_GROUP = KaiGroupSpec()


class Terms(NamedTuple):
    queue: str
    priority: int
    preemptible: bool
    may_evict: bool
    preemption_delay_seconds: float
    # None leaves it to the scheduler's flag.
    staleness_grace_seconds: float | None
    marks_unschedulable: bool
    created: str
    # The node pool that it names, or "".
    pool: str


def terms_of(snapshot: Snapshot, gang: Gang) -> Terms:
    """A PodGroup's own fields win, then the labels and annotations of the top owner, and so on down to the pod."""
    pod, group = gang.pods[0], gang.group
    labels, notes = gang.inherited("labels"), gang.inherited("annotations")
    spec = group.spec if isinstance(group, KaiPodGroup) else _NO_GROUP

    queue = spec.queue or labels.get(QUEUE_LABEL)
    # Volcano fills in a queue of its own where none is given.
    if not queue and isinstance(group, VolcanoPodGroup) and group.spec.queue in snapshot.table(Queue):
        queue = group.spec.queue
    if not queue and (project := labels.get("project")):
        queue = f"{project}-{pool_of(pod)}" if pool_of(pod) else project
    of_group = group.spec.priority_class_name if isinstance(group, KaiPodGroup | VolcanoPodGroup | PodGroup) else ""
    classes, kinds = snapshot.table(PriorityClass), [workload.kind for workload, _ in gang.owners]
    of_class = _first_class(classes, (of_group, labels.get("priorityClassName", ""), pod.spec.priority_class_name))
    if isinstance(group, PodGroup) and of_group and group.spec.priority is not None:
        priority = group.spec.priority
    elif of_class is None and pod.spec.priority_class_name and pod.spec.priority is not None:
        priority = pod.spec.priority
    elif of_class is None and "Notebook" in kinds:
        # Someone is working in it, so it is safe from eviction even where KAI's classes are not installed.
        of_class = classes.get("build")
        priority = of_class.value if of_class else _NOT_PREEMPTIBLE_FROM
    else:
        serves = "Deployment" in kinds
        defaults = (name for name, each in classes.items() if each.global_default)
        of_class = of_class or _first_class(classes, ("inference" if serves else "train", *defaults))
        priority = of_class.value if of_class else _DEFAULT_PRIORITY
    stated = spec.preemptibility or labels.get("kai.scheduler/preemptibility")
    return Terms(
        queue or DEFAULT_QUEUE,
        priority,
        stated == "preemptible" or (stated != "non-preemptible" and priority < _NOT_PREEMPTIBLE_FROM),
        "Never" not in (pod.spec.preemption_policy, of_class and of_class.preemption_policy),
        seconds_of(spec.preemption_delay or notes.get("kai.scheduler/preemption-delay", "")) or 0,
        seconds_of(spec.staleness_grace_period or notes.get("kai.scheduler/staleness-grace-period", "")),
        spec.mark_unschedulable,
        (group and group.metadata.creation_timestamp) or pod.metadata.creation_timestamp,
        (group and pool_of(group)) or labels.get(POOL_LABEL, ""),
    )


def _first_class(classes: Mapping[str, PriorityClass], names: Iterable[str]) -> PriorityClass | None:
    return next((classes[name] for name in names if name in classes), None)
