"""The plan as it is shown, and the writes that would carry it out."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from gpuledger.cluster.machines import Machine, Scalable
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.nodes.memory import NodeMemory
from gpuledger.policy.node_groups import NodeGroup, State
from gpuledger.views.result import Result, View

Outcome: TypeAlias = Literal["buy", "coming", "fits", "waits", "unhelped"]
Action: TypeAlias = Literal["taint", "evict", "wait", "mark", "lower", "release"]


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


class NodePlan(Result, frozen=True, kw_only=True):
    groups: list[GroupRow]
    unneeded: list[str]
    nodes: list[NodeStateRow]
    pods: list[PodRow]
    removals: list[RemovalRow]
    # Why no unneeded node is removed for now, if something holds them all back.
    scale_down_paused: str | None


class Purchase(NamedTuple):
    group: NodeGroup
    nodes: int
    pods: list[Pod]
    reason: str


class RemovalStep(NamedTuple):
    """The next thing to do about one removal."""

    action: Action
    group: NodeGroup | None
    machine: Machine | None
    node: Node | None
    reason: str
    pods: tuple[Pod, ...] = ()
    # For a release: whether the removal failed, as opposed to being no longer wanted.
    failed: bool = False


@dataclass
class NodeDecision:
    plan: NodePlan
    memory: NodeMemory
    groups: list[NodeGroup]
    # Everything that could be a group, managed or not.
    scalables: list[Scalable]
    purchases: list[Purchase]
    steps: list[RemovalStep]
    unhelped: list[tuple[Pod, str]]

    def to_data(self) -> dict[str, Any]:
        return self.plan.to_data()
