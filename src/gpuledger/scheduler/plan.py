"""What goes into a decision and what comes out of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.policy.past_usage import PoolHistory
from gpuledger.policy.queues import Hold
from gpuledger.simulation.moves import DEFAULT_MOST_MOVES
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.simulation.requests import Binding
from gpuledger.views.result import Result, View
from gpuledger.workloads.gang import GangKey


class SharingSettings(NamedTuple):
    """How reservation pods are made."""

    image: str
    namespace: str
    service_account: str
    runtime_class: str
    # Whether the device plugin hands cards over through CDI.
    uses_cdi: bool


@dataclass(frozen=True)
class SchedulerSettings:
    profile: SchedulerProfile = SchedulerProfile()  # noqa: RUF009
    reserve_after_seconds: float = 600
    staleness_grace_seconds: float = 60
    # Of the pods that may be moved for one claimant.
    most_moves: float = DEFAULT_MOST_MOVES
    # Whether the plan will be carried out. A pod then waits until its claims and owners have been seen.
    applies: bool = False
    # A plan ends soon after this many, so that it is not out of date before it is carried out.
    most_bindings: int | None = None
    # Without it, a plan that is carried out binds no fraction.
    sharing: SharingSettings | None = None


class BindFailure(NamedTuple):
    """A binding that failed."""

    message: str
    until: float
    # How often. One that may have gone through counts for a fraction.
    times: float
    # Where it failed. Other nodes are tried first.
    nodes: frozenset[str]
    is_doubtful: bool = False


class PendingMove(NamedTuple):
    """A pod that was evicted so that its successor would start elsewhere."""

    pod: Pod
    to: str
    # The UIDs of the pods of its owner that are not its successor.
    siblings: frozenset[str]
    until: float


@dataclass
class SchedulerMemory:
    """Only `usage` is stored. Losing the rest only makes waits start again."""

    waiting_since: dict[GangKey, float] = field(default_factory=dict)
    # For gangs that have bound pods, but too few.
    short_since: dict[GangKey, float] = field(default_factory=dict)
    evicted_at: dict[GangKey, float] = field(default_factory=dict)
    setbacks: dict[GangKey, BindFailure] = field(default_factory=dict)
    # Pods whose eviction the API server refused, and until when they are left alone.
    spared: dict[Ref, float] = field(default_factory=dict)
    # By namespace. Watches leave finished pods out, so these are fetched where they could matter.
    succeeded: dict[str, list[Pod]] = field(default_factory=dict)
    moves: list[PendingMove] = field(default_factory=list)
    # Until when no moves are looked for again, for the gangs that none helped.
    not_consolidated: dict[GangKey, float] = field(default_factory=dict)
    # By node pool, for those in which past usage counts.
    usage: dict[str, PoolHistory] = field(default_factory=dict)


class Unit(NamedTuple):
    """Pods that are bound all together or not at all."""

    gang: GangKey
    bindings: list[Binding]
    # If so, the gang's later units depend on it.
    is_minimum: bool
    # For each pod that gets a fraction, the groups whose cards it shares. Those yet to be made are marked as new.
    groups: Mapping[Ref, Sequence[str]] = MappingProxyType({})


class Clearance(NamedTuple):
    """Evictions that help only all together."""

    victims: list[Pod]
    reason: str
    # Empty where pods are evicted for no other's sake.
    claimants: list[Pod]
    # For victims that are moved, where their successors go.
    destinations: Mapping[Ref, str] = MappingProxyType({})


class Wait(NamedTuple):
    pod: Pod
    hold: Hold
    # Where room is being made for it.
    nominated: str = ""
    is_marked: bool = True


class ObjectStatus(NamedTuple):
    object: Object
    # As a merge patch.
    status: dict[str, Any]


class BindingRow(View, frozen=True):
    pod: str
    node: str
    devices: list[str]


class Eviction(View, frozen=True):
    pod: str
    reason: str
    # For one that is moved, the node that is kept for its successor.
    moved_to: str | None


class WaitingRow(View, frozen=True):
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
    # Its part of its node pool's GPUs over the usage window. None where past usage does not count.
    past_usage: Exact | None


class SchedulePlan(Result, frozen=True, kw_only=True):
    bindings: list[BindingRow]
    evictions: list[Eviction]
    waiting: list[WaitingRow]
    queues: list[QueueRow]


@dataclass
class Decision:
    plan: SchedulePlan
    memory: SchedulerMemory
    units: list[Unit]
    clearances: list[Clearance]
    waits: list[Wait]
    # Waiting pods that an attempt which was cut short has left in some claim's `reservedFor`, or in a card's group.
    releases: list[Pod]
    # Those with a gang that seems short of pods, some of which may have succeeded.
    short_namespaces: set[str]
    statuses: list[ObjectStatus]

    def to_data(self) -> dict[str, Any]:
        return self.plan.to_data()
