"""The plan as it is shown, and the writes that would carry it out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from gpuledger.cluster.controllers import DetailedCondition
from gpuledger.cluster.meta import Object
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.provisioning import ProvisioningRequest
from gpuledger.cluster.quantity import Exact
from gpuledger.nodes.memory import NodeMemory
from gpuledger.policy.node_groups import Member, NodeGroup, State
from gpuledger.policy.provided_groups import Instance
from gpuledger.views.result import Result, View

Outcome: TypeAlias = Literal["buy", "coming", "fits", "waits", "unhelped"]
Action: TypeAlias = Literal["taint", "evict", "wait", "mark", "lower", "cancel", "release"]


class GroupRow(View, frozen=True):
    name: str
    current: int
    target: int
    reason: str
    kind: str
    min: int
    max: int
    on_the_way: int
    # Where its template comes from, and that node's cards. None where it has no template.
    template: str | None
    gpus_per_node: Exact | None
    backing_off: bool


class NodeStateRow(View, frozen=True):
    name: str
    state: State
    utilization: Exact | None
    group: str | None
    reason: str


class PodRow(View, frozen=True):
    pod: str
    outcome: Outcome
    reason: str


class RemovalRow(View, frozen=True):
    node: str | None
    machine: str | None
    step: Action
    reason: str
    group: str | None


class RequestRow(View, frozen=True):
    request: str
    # The condition that it has, or is to get.
    condition: str
    status: bool
    reason: str
    message: str


class NodePlan(Result, frozen=True, kw_only=True):
    groups: list[GroupRow]
    unneeded: list[str]
    nodes: list[NodeStateRow]
    pods: list[PodRow]
    provisioning_requests: list[RequestRow]
    removals: list[RemovalRow]
    # Why no unneeded node is removed for now, if something holds them all back.
    scale_down_paused: str | None


class Purchase(NamedTuple):
    group: NodeGroup
    nodes: int
    pods: list[Pod]
    reason: str
    is_for_gang: bool = False


class RemovalStep(NamedTuple):
    """The next thing to do about one removal."""

    action: Action
    group: NodeGroup | None
    instance: Instance | None
    node: Node | None
    reason: str
    pods: tuple[Pod, ...] = ()
    # For a release: whether the removal failed, as opposed to being no longer wanted.
    failed: bool = False
    # For a cancellation: how many replicas.
    replicas: int = 0


@dataclass
class NodeDecision:
    plan: NodePlan
    memory: NodeMemory
    groups: list[NodeGroup]
    # Everything that could be a group, managed or not.
    group_objects: Sequence[Object]
    purchases: list[Purchase]
    steps: list[RemovalStep]
    unhelped: list[tuple[Pod, str]]
    conditions: list[tuple[ProvisioningRequest, DetailedCondition]]
    # By node, those in no group too.
    members: dict[str, Member]
    # Why all scaling is halted, if too many nodes are unready.
    unhealthy: str

    def to_data(self) -> dict[str, Any]:
        return self.plan.to_data()
