"""What goes into a decision and what comes out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import LabelSelector
from gpuledger.policy.queues import Hold
from gpuledger.policy.quota import SCHEDULER_NAME
from gpuledger.views.result import Result, View
from gpuledger.workloads.gang import GangKey

# Node autoscalers act on this reason, so it is given only where more room would help.
NO_ROOM = "Unschedulable"
# These pass by themselves or are not ours to state, so no condition is written for them.
GATED, NOT_YET = "SchedulingGated", "NotYet"
# Taints that come and go by themselves.
_PASSING_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node.cluster.x-k8s.io/", "ToBeDeleted")


@dataclass(frozen=True)
class Settings:
    scheduler_name: str = SCHEDULER_NAME
    node_selector: LabelSelector = field(default_factory=LabelSelector)
    spread_gpus: bool = False
    spread_cpus: bool = False
    reserve_after_seconds: float = 600
    staleness_grace_seconds: float = 60
    only_fenced_nodes: bool = False
    # Whether the plan will be carried out. A pod then waits until its claims and owners have been seen.
    applies: bool = False
    # A plan ends soon after this many, so that it is not out of date before it is carried out.
    most_bindings: int | None = None


def is_fenced(node: Node) -> bool:
    """Whether a taint keeps other schedulers' ordinary pods away."""
    return any(taint.blocks and not taint.key.startswith(_PASSING_TAINTS) for taint in node.spec.taints)


class Setback(NamedTuple):
    """A binding that failed."""

    message: str
    until: float
    # How often. One that may have gone through counts for a fraction.
    times: float
    # Where it failed. Other nodes are tried first.
    nodes: frozenset[str]
    is_doubtful: bool = False


@dataclass
class Memory:
    """Losing it only makes waits start again."""

    waiting_since: dict[GangKey, float] = field(default_factory=dict)
    # For gangs that have bound pods, but too few.
    short_since: dict[GangKey, float] = field(default_factory=dict)
    evicted_at: dict[GangKey, float] = field(default_factory=dict)
    setbacks: dict[GangKey, Setback] = field(default_factory=dict)
    # Pods whose eviction the API server refused, and until when they are left alone.
    spared: dict[Ref, float] = field(default_factory=dict)
    # By namespace. Watches leave finished pods out, so these are fetched where they could matter.
    succeeded: dict[str, list[Pod]] = field(default_factory=dict)


class Binding(NamedTuple):
    """A pod and its place."""

    pod: Pod
    node: str
    # Each as it is once the pod is there: allocated.
    claims: tuple[ResourceClaim, ...]
    # The same for the claim that stands for its extended resources, and the class that serves each of those.
    extended_claim: ResourceClaim | None
    classes: Mapping[str, str]
    # Volume claims and volumes that must change.
    storage: tuple[Object, ...]

    @property
    def all_claims(self) -> tuple[ResourceClaim, ...]:
        return (*self.claims, self.extended_claim) if self.extended_claim else self.claims


class Unit(NamedTuple):
    """Pods that are bound all together or not at all."""

    gang: GangKey
    seats: list[Binding]
    # If so, the gang's later units depend on it.
    is_minimum: bool


class Clearance(NamedTuple):
    """Evictions that help only all together."""

    victims: list[Pod]
    reason: str
    # Empty where a gang is evicted for being short of its minimum.
    claimants: list[Pod]


class Wait(NamedTuple):
    pod: Pod
    hold: Hold
    # Where room is being made for it.
    nominated: str = ""
    is_marked: bool = True


class BindingRow(View, frozen=True):
    pod: str
    node: str
    devices: list[str]


class Eviction(View, frozen=True):
    pod: str
    reason: str


class Waiting(View, frozen=True):
    pod: str
    reason: str
    code: str
    nominated_node: str | None


class QueueRow(View, frozen=True):
    """In GPUs, before the plan. None has no bound."""

    name: str
    parent: str | None
    quota: Exact | None
    limit: Exact | None
    fair_share: Exact
    allocated: Exact
    pending: Exact


class Plan(Result, frozen=True, kw_only=True):
    bindings: list[BindingRow]
    evictions: list[Eviction]
    waiting: list[Waiting]
    queues: list[QueueRow]


@dataclass
class Decision:
    plan: Plan
    memory: Memory
    units: list[Unit]
    clearances: list[Clearance]
    waits: list[Wait]
    # Waiting pods that an attempt which was cut short has left in some claim's `reservedFor`.
    releases: list[Pod]
    # Those with a gang that seems short of pods, some of which may have succeeded.
    short_namespaces: set[str]

    def to_data(self) -> dict[str, Any]:
        return self.plan.to_data()
