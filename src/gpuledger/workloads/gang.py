"""A gang: pods that must start together, as a tree of subgroups that each have a minimum."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.owners import Workload
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import TopologyConstraint
from gpuledger.cluster.snapshot import Snapshot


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

    def needed_by(self, ref: Ref, present: Collection[Ref], available: Collection[Ref]) -> list[Pod] | None:
        """The fewest pods with which this one can start, itself among them. None if they are too few."""
        own = self.lacking(present, available)
        if own is None or any(pod.ref == ref for pod in own):
            return own
        for child in self.children:
            if any(pod.ref == ref for pod in child.members()):
                more = child.needed_by(ref, {*present, *(pod.ref for pod in own)}, available)
                return None if more is None else own + more
        return next(([*own, pod] for pod in self.pods if pod.ref == ref), None)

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
    # Words for what could not be read, or for a rule that we do not implement. Either could change its verdict.
    doubt: str = ""
    # Whether evicting any of its pods, even an elastic one, takes all of them.
    is_indivisible: bool = False

    def inherited(self, field: Literal["labels", "annotations"]) -> dict[str, str]:
        """The top owner's win, and so on down to the PodGroup and the pod."""
        sources = (self.pods[0], self.group, *(owner for _, owner in self.owners))
        return {key: value for each in sources if each for key, value in getattr(each.metadata, field).items()}

    def note_absent(self, snapshot: Snapshot) -> None:
        """For a gang whose PodGroup or workload is not in the snapshot."""
        what = f"its {self.key._replace(replica='')}"
        if snapshot.lacks(self.key.kind, namespace=self.key.ref.namespace):
            self.doubt = f"{what} could not be read"
        self.problem = self.doubt or f"{what} was not found"

    @property
    def minimum(self) -> int:
        return max(1, self.root.minimum)

    @property
    def is_real(self) -> bool:
        """False for a lone pod, and for a workload whose pods may start one by one."""
        return self.root.minimum + self.succeeded > 1

    @property
    def is_short(self) -> bool:
        """Whether a real gang has fewer bound pods than its minimum."""
        return self.is_real and not self.problem and self.root.lacking({pod.ref for pod in self.bound}, ()) is None

    @cached_property
    def bound(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.spec.node_name and not pod.metadata.deletion_timestamp]

    @cached_property
    def pending(self) -> list[Pod]:
        return [pod for pod in self.pods if not (pod.spec.node_name or pod.metadata.deletion_timestamp)]

    def lacking(self, *, with_pod: Pod | None = None) -> list[Pod] | None:
        """The pending pods that must be bound together to meet the minimum. None while too few of them exist."""
        bound = {pod.ref for pod in self.bound}
        ungated = {pod.ref for pod in self.pending if not pod.spec.scheduling_gates}
        if self.problem:
            return None
        return self.root.needed_by(with_pod.ref, bound, ungated) if with_pod else self.root.lacking(bound, ungated)

    def why_incomplete(self) -> str:
        """A sentence for a gang, or a pod of it, that lacks pods to start with."""
        if self.problem:
            return f"{self.problem[0].upper()}{self.problem[1:]}"
        if self.lacking() is not None:
            return f"It is in no subgroup of {self.key} that can start; see kai.scheduler/subgroup-name"
        have = len(self.bound) + sum(not pod.spec.scheduling_gates for pod in self.pending)
        counts = f"has {have} of the {self.minimum} pods" if have < self.minimum else "lacks some of the pods"
        return f"{self.key} {counts} that it needs to start"


def stated_topology(annotations: Mapping[str, str]) -> TopologyConstraint:
    suffixes = ("", "-required-placement", "-preferred-placement")
    return TopologyConstraint(*(annotations.get(f"kai.scheduler/topology{each}", "") for each in suffixes))


def count_in(text: str) -> int:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else 0


def sorted_by(pods: Iterable[Pod], key: str) -> defaultdict[str, list[Pod]]:
    """By the value of a label, or else of an annotation."""
    found = defaultdict(list)
    for pod in pods:
        found[pod.metadata.labels.get(key) or pod.metadata.annotations.get(key, "")].append(pod)
    return found
