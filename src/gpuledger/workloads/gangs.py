"""Which pods must start together, by every convention that we read.

A PodGroup that a pod names decides. Without one its workload does, and a pod with neither is a gang of one.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpuledger.cluster.controllers import Job, JobSet, JobSpec, LeaderWorkerSet, ReplicatedJob
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.owners import JOBSET_LABEL, LWS_LABEL, Workload, owner_chain
from gpuledger.cluster.pods import Pod, PodGroup
from gpuledger.cluster.scheduling import (
    CoschedulingPodGroup,
    KaiPodGroup,
    SubGroupSpec,
    TopologyConstraint,
    VolcanoPodGroup,
)
from gpuledger.cluster.snapshot import Snapshot

_REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
_LWS = "leaderworkerset.sigs.k8s.io/"
_MIN_MEMBER = "kai.scheduler/batch-min-member"
_MAX_DEPTH = 16


class GangKey(NamedTuple):
    kind: str
    ref: Ref
    # Which of a LeaderWorkerSet's groups.
    replica: str = ""
    # Pods that are created only once others are ready or done cannot start with them, so each stage is a gang.
    stage: str = ""

    def __str__(self) -> str:
        kind = "PodGroup" if self.kind.endswith("PodGroup") else self.kind
        return f"{kind} {self.ref}" + (f" (group {self.replica})" if self.replica else "")


@dataclass
class Subgroup:
    """It is met once `min_pods` of all the pods below it are there, and `min_children` of its children are met."""

    min_pods: int = 0
    min_children: int = 0
    pods: list[Pod] = field(default_factory=list)
    children: list["Subgroup"] = field(default_factory=list)
    topology: TopologyConstraint = field(default_factory=TopologyConstraint)

    def members(self) -> list[Pod]:
        return [*self.pods, *(pod for child in self.children for pod in child.members())]

    @property
    def minimum(self) -> int:
        return max(self.min_pods, sum(sorted(child.minimum for child in self.children)[: self.min_children]))

    def lacking(self, present: Collection[Ref], available: Collection[Ref]) -> list[Pod] | None:
        """The fewest `available` pods that meet it together with those `present`. None if they are too few."""
        ways = [way for child in self.children if (way := child.lacking(present, available)) is not None]
        if len(ways) < self.min_children:
            return None
        chosen = {pod.ref: pod for way in sorted(ways, key=len)[: self.min_children] for pod in way}
        members = self.members()
        short = self.min_pods - len(chosen) - sum(pod.ref in present for pod in members)
        spare = [pod for pod in members if pod.ref in available and pod.ref not in chosen] if short > 0 else []
        return [*chosen.values(), *spare[:short]] if len(spare) >= short else None

    def growth(self, present: Collection[Ref], available: Collection[Ref]) -> list[Pod]:
        """The next pods that may join one that is met: a whole child, or a single pod."""
        for child in self.children:
            lacking = child.lacking(present, available)
            if lacking is not None and (found := lacking or child.growth(present, available)):
                return found
        return next(([pod] for pod in self.pods if pod.ref in available), [])

    def broken_without(self, ref: Ref, present: Collection[Ref]) -> "Subgroup | None":
        """The widest subgroup around a pod that is not met without it."""
        if all(pod.ref != ref for pod in self.members()):
            return None
        if self.lacking(set(present) - {ref}, ()) is None:
            return self
        return next(filter(None, (child.broken_without(ref, present) for child in self.children)), None)


@dataclass(eq=False)
class Gang:
    key: GangKey
    # Unfinished, bound or not, oldest first. Those that are terminating count towards no minimum.
    pods: list[Pod]
    root: Subgroup = field(default_factory=Subgroup)
    # Its PodGroup, of whichever kind.
    group: Object | None = None
    # Those of its first pod, nearest first. None stands for one that the snapshot lacks.
    owners: Sequence[tuple[Workload, Object | None]] = ()
    # How many of its pods have succeeded. They count towards the minimum, which `root` has been lowered for.
    succeeded: int = 0
    # Why its minimum cannot be known, or "".
    problem: str = ""

    @property
    def minimum(self) -> int:
        return max(1, self.root.minimum)

    @property
    def is_real(self) -> bool:
        """False for a lone pod, and for a workload whose pods may start one by one."""
        return self.root.minimum + self.succeeded > 1

    @cached_property
    def bound(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.spec.node_name and not pod.metadata.deletion_timestamp]

    @cached_property
    def pending(self) -> list[Pod]:
        return [pod for pod in self.pods if not (pod.spec.node_name or pod.metadata.deletion_timestamp)]

    def lacking(self) -> list[Pod] | None:
        """The pending pods that must be bound together to meet the minimum. None while too few of them exist."""
        ungated = {pod.ref for pod in self.pending if not pod.spec.scheduling_gates}
        return None if self.problem else self.root.lacking({pod.ref for pod in self.bound}, ungated)


def find_gangs(snapshot: Snapshot, takes: Callable[[Pod], bool] = lambda _: True) -> list[Gang]:
    """Every unfinished pod that `takes` accepts is in exactly one."""
    members: dict[GangKey, list[Pod]] = defaultdict(list)
    succeeded: dict[GangKey, list[Pod]] = defaultdict(list)
    for pod in filter(takes, snapshot.pods.values()):
        if pod.status.phase != "Failed":
            (succeeded if pod.finished else members)[key_of(snapshot, pod)].append(pod)
    return [_gang(snapshot, key, pods, succeeded.get(key, [])) for key, pods in members.items()]


def gangs_by_pod(snapshot: Snapshot, takes: Callable[[Pod], bool] = lambda _: True) -> dict[Ref, Gang]:
    """Only real gangs: a pod that is not in the result may start, and be moved, on its own."""
    real = (gang for gang in find_gangs(snapshot, takes) if gang.is_real or gang.problem)
    return {pod.ref: gang for gang in real for pod in gang.pods}


def key_of(snapshot: Snapshot, pod: Pod) -> GangKey:
    metadata = pod.metadata
    namespace, labels, notes, owner = metadata.namespace, metadata.labels, metadata.annotations, metadata.owner
    job_set = snapshot.table(JobSet).get(Ref(namespace, labels[JOBSET_LABEL])) if JOBSET_LABEL in labels else None
    stage = _stage(job_set, labels.get(_REPLICATED_JOB, "")) if job_set else ""
    if name := notes.get("pod-group-name"):
        return GangKey("KaiPodGroup", Ref(namespace, name))
    if name := labels.get("scheduling.x-k8s.io/pod-group"):
        return GangKey("CoschedulingPodGroup", Ref(namespace, name), stage=stage)
    if name := notes.get("scheduling.k8s.io/group-name") or notes.get("scheduling.volcano.sh/group-name"):
        return GangKey("VolcanoPodGroup", Ref(namespace, name), stage=stage)
    if name := pod.spec.scheduling_group.pod_group_name:
        return GangKey("PodGroup", Ref(namespace, name))
    if JOBSET_LABEL in labels:
        return GangKey("JobSet", Ref(namespace, labels[JOBSET_LABEL]), stage=stage)
    if LWS_LABEL in labels and (replica := labels.get(f"{_LWS}group-index")):
        ref = Ref(namespace, labels[LWS_LABEL])
        found = snapshot.table(LeaderWorkerSet).get(ref)
        if found and found.spec.startup_policy == "LeaderReady":
            stage = "leader" if labels.get(f"{_LWS}worker-index") == "0" else "workers"
        return GangKey("LeaderWorkerSet", ref, replica, stage)
    if owner and owner.kind == "Job" and owner.api_version in ("", "batch/v1"):
        return GangKey("Job", Ref(namespace, owner.name))
    return GangKey("Pod", pod.ref)


def _stage(job_set: JobSet, name: str) -> str:
    if job_set.spec.startup_policy.startup_policy_order == "InOrder":
        return name
    job = next((each for each in job_set.spec.replicated_jobs if each.name == name), ReplicatedJob())
    return ",".join(sorted(f"{each.name}={each.status}" for each in job.depends_on))


def _gang(snapshot: Snapshot, key: GangKey, pods: list[Pod], succeeded: list[Pod]) -> Gang:
    # Shorter names first, so that worker-2 comes before worker-10.
    pods.sort(key=lambda pod: (pod.metadata.creation_timestamp, len(pod.metadata.name), pod.metadata.name))
    if succeeded and not any(pod.spec.node_name for pod in pods):
        # A PodGroup may outlive a run, whose pods must not make up the numbers of the next.
        owners = {pod.metadata.owner for pod in pods} - {None}
        succeeded = [pod for pod in succeeded if pod.metadata.owner in owners]
    gang = Gang(key, pods, Subgroup(1, pods=pods), None, list(owner_chain(snapshot, pods[0])), len(succeeded))
    if key.kind == "Job":
        _read_job(snapshot, gang)
    elif key.kind == "JobSet":
        _read_job_set(snapshot, gang, succeeded)
    elif key.kind == "LeaderWorkerSet":
        _read_leader_and_workers(snapshot, gang)
    elif key.kind != "Pod":
        _read_group(snapshot, gang, succeeded)
    return gang


def _read_job(snapshot: Snapshot, gang: Gang) -> None:
    job = snapshot.table(Job).get(gang.key.ref)
    if job is None and snapshot.lacks("Job", namespace=gang.key.ref.namespace):
        gang.problem = f"its {gang.key} could not be read"
    elif job and (stated := _stated_minimum(gang, job)):
        gang.succeeded = max(gang.succeeded, job.status.succeeded)
        gang.root.min_pods = min(stated, _at_once(job.spec)) - gang.succeeded
    else:
        gang.succeeded = 0


def _read_job_set(snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:
    job_set = snapshot.table(JobSet).get(gang.key.ref)
    if job_set is None:
        gang.problem = f"its {gang.key} was not found"
        return
    pods, done = (_sorted_by(each, _REPLICATED_JOB) for each in (gang.pods, succeeded))
    finished = {each.name: each.succeeded for each in job_set.status.replicated_jobs_status}
    gang.root, gang.succeeded = Subgroup(), 0
    for job in _jobs_in(job_set, gang.key.stage):
        size = _at_once(job.template.spec)
        gone = max(len(done[job.name]), finished.get(job.name, 0) * size)
        gang.succeeded += gone
        gang.root.children.append(Subgroup(max(0, job.replicas * size - gone), pods=pods.pop(job.name, [])))
    gang.root.min_children = len(gang.root.children)
    gang.root.pods = [pod for others in pods.values() for pod in others]
    if stated := _stated_minimum(gang, job_set):
        gang.root = Subgroup(min(stated - gang.succeeded, gang.root.minimum), pods=gang.pods)


def _read_leader_and_workers(snapshot: Snapshot, gang: Gang) -> None:
    found = snapshot.table(LeaderWorkerSet).get(gang.key.ref)
    # During a rolling update the pods know their own group's size.
    size = _count(gang.pods[0].metadata.annotations.get(f"{_LWS}size", ""))
    if size := size or (found.spec.leader_worker_template.size if found else 0):
        gang.root.min_pods = {"leader": 1, "workers": size - 1}.get(gang.key.stage, size) - gang.succeeded
    else:
        gang.problem = f"its LeaderWorkerSet {gang.key.ref} was not found"


def _read_group(snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:
    kind = next(
        k for k in (KaiPodGroup, CoschedulingPodGroup, VolcanoPodGroup, PodGroup) if k.__name__ == gang.key.kind
    )
    gang.group = group = snapshot.table(kind).get(gang.key.ref)
    if isinstance(group, KaiPodGroup):
        label = "kai.scheduler/subgroup-name" if group.spec.sub_groups else ""
        pods, done = _sorted_by(gang.pods, label), _sorted_by(succeeded, label)

        def build(spec: SubGroupSpec, depth: int) -> Subgroup:
            below = [each for each in group.spec.sub_groups if each.parent == spec.name] if depth < _MAX_DEPTH else []
            if not below:
                least = (1 if spec.min_member is None else spec.min_member) - len(done[spec.name])
                return Subgroup(max(0, least), 0, pods.pop(spec.name, []), [], spec.topology_constraint)
            children = len(below) if spec.min_sub_group is None else spec.min_sub_group
            least = 0 if depth else (spec.min_member or 0) - gang.succeeded
            return Subgroup(least, children, [], [build(each, depth + 1) for each in below], spec.topology_constraint)

        names = [each.name for each in group.spec.sub_groups]
        if len({*names, group.spec.name}) <= len(names):
            gang.problem = f"the subgroups of its {gang.key} need names, and different ones"
        else:
            gang.root = build(group.spec, 0)
    elif isinstance(group, CoschedulingPodGroup | VolcanoPodGroup):
        least, tasks = group.spec.min_member, group.spec.min_task_member
        labels = gang.pods[0].metadata.labels
        job_set = snapshot.table(JobSet).get(Ref(gang.key.ref.namespace, labels.get(JOBSET_LABEL, "")))
        if job_set and len(jobs := _jobs_in(job_set, gang.key.stage)) < len(job_set.spec.replicated_jobs):
            least, tasks = min(least, sum(job.replicas * _at_once(job.template.spec) for job in jobs)), {}
        pods, done = (_sorted_by(each, "volcano.sh/task-spec") for each in (gang.pods, succeeded))
        children = [Subgroup(max(0, n - len(done[task])), pods=pods.pop(task, [])) for task, n in tasks.items()]
        others = [pod for each in pods.values() for pod in each]
        gang.root = Subgroup(least - gang.succeeded, len(children), others, children)
    elif isinstance(group, PodGroup):
        gang.root.min_pods = group.spec.scheduling_policy.gang.min_count - gang.succeeded
        for each in group.spec.scheduling_constraints.topology[:1]:
            gang.root.topology = TopologyConstraint(required_topology_level=each.key)
    else:
        gang.problem = f"its {gang.key} was not found"


def _jobs_in(job_set: JobSet, stage: str) -> list[ReplicatedJob]:
    return [job for job in job_set.spec.replicated_jobs if _stage(job_set, job.name) == stage]


def _at_once(job: JobSpec) -> int:
    return job.parallelism if job.completions is None else min(job.parallelism, job.completions)


def _stated_minimum(gang: Gang, workload: Object) -> int:
    text = workload.metadata.annotations.get(_MIN_MEMBER)
    if text is not None and not _count(text):
        gang.problem = f"the annotation {_MIN_MEMBER} of its {gang.key} must be a whole number above 0"
    return _count(text or "")


def _count(text: str) -> int:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else 0


def _sorted_by(pods: Iterable[Pod], key: str) -> defaultdict[str, list[Pod]]:
    """By the value of a label, or else of an annotation."""
    found = defaultdict(list)
    for pod in pods:
        found[pod.metadata.labels.get(key) or pod.metadata.annotations.get(key, "")].append(pod)
    return found
