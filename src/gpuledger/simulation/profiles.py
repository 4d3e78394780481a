"""What a pod's own scheduler does: which nodes it uses, which rules it holds, and how it scores."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from gpuledger.cluster.nodes import Node
from gpuledger.cluster.selectors import LabelSelector
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.policy.node_pools import PoolSettings, pool_of

SCHEDULER_NAME = "gpuledger"
KAI_SCHEDULER = "kai-scheduler"
# Taints that come and go by themselves.
_PASSING_TAINTS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node.cluster.x-k8s.io/", "ToBeDeleted")


class Strategy(StrEnum):
    """How a node is chosen among those that a pod fits on and likes equally."""

    LEAST_WASTE = "least-waste"
    BINPACK = "binpack"
    SPREAD = "spread"


class SchedulerProfile(NamedTuple):
    """The defaults are those of `gpuledger schedule`."""

    name: str = SCHEDULER_NAME
    node_selector: LabelSelector = LabelSelector()
    # For the pods that ask for GPUs, and for the others.
    gpu_placement: Strategy = Strategy.LEAST_WASTE
    cpu_placement: Strategy = Strategy.LEAST_WASTE
    only_fenced_nodes: bool = False
    # Of another scheduler we do not know the scoring, and it may use any node and any way of sharing a card.
    is_ours: bool = True
    # Such a scheduler also makes a gang of a workload whose pods name no PodGroup.
    has_queues: bool = True
    # For the pods of one node pool, its name.
    pool: str | None = None

    def for_pool(self, pool: str, settings: PoolSettings) -> "SchedulerProfile":
        """The pool's own strategies hold where the default has not been changed."""
        gpu, cpu = (
            Strategy(stated) if own is Strategy.LEAST_WASTE and stated in (Strategy.BINPACK, Strategy.SPREAD) else own
            for own, stated in (
                (self.gpu_placement, settings.gpu_placement),
                (self.cpu_placement, settings.cpu_placement),
            )
        )
        return self._replace(pool=pool, gpu_placement=gpu, cpu_placement=cpu)

    def excludes(self, node: Node) -> Refusal | None:
        if not self.node_selector.matches(node.metadata.labels):
            return Refusal(Code.SCHEDULER_NODE_SELECTOR, self.name)
        if self.pool is not None and pool_of(node) != self.pool:
            return Refusal(Code.NODE_POOL, self.pool)
        return Refusal(Code.UNFENCED) if self.only_fenced_nodes and not is_fenced(node) else None


DEFAULT_PROFILES = (SchedulerProfile(),)
_KAI = SchedulerProfile(KAI_SCHEDULER, is_ours=False)
_ANY_OTHER = SchedulerProfile("", is_ours=False, has_queues=False)


def profile_named(name: str, ours: Iterable[SchedulerProfile]) -> SchedulerProfile:
    return next((each for each in (*ours, _KAI) if each.name == name), _ANY_OTHER)


def is_fenced(node: Node) -> bool:
    """Whether a taint keeps other schedulers' ordinary pods away."""
    return any(taint.blocks and not taint.key.startswith(_PASSING_TAINTS) for taint in node.spec.taints)
