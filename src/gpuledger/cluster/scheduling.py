"""Queues, node pools, other projects' PodGroups, and priority classes."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.quantity import Exact, parse_quantity

POOL_LABEL = "kai.scheduler/node-pool"


def exact(number: float | str) -> Exact:
    """A number as it was written: 0.1 is a tenth."""
    return parse_quantity(number if isinstance(number, str) else repr(number))


class Entitlement(Part, frozen=True):
    """An omitted number is 0, and a negative one has no bound. From YAML they come as text."""

    quota: float | str = 0
    limit: float | str = 0
    over_quota_weight: float | str = 0

    def __post_init__(self) -> None:
        for number in (self.quota, self.limit, self.over_quota_weight):
            exact(number)


class QueueResources(Part, frozen=True):
    gpu: Entitlement = Entitlement()
    # In millicores.
    cpu: Entitlement = Entitlement()
    # In megabytes.
    memory: Entitlement = Entitlement()


class QueueSpec(Part, frozen=True):
    parent_queue: str = ""
    priority: int = 100
    preempt_min_runtime: str = ""
    reclaim_min_runtime: str = ""
    resources: QueueResources = QueueResources()


class Queue(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("scheduling.run.ai/v2",)
    NAMESPACED: ClassVar[bool] = False

    spec: QueueSpec = QueueSpec()


class TopologyConstraint(Part, frozen=True):
    topology: str = ""
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class SubGroupSpec(Part, frozen=True):
    name: str = ""
    parent: str = ""
    min_member: int | None = None
    min_sub_group: int | None = None
    topology_constraint: TopologyConstraint = TopologyConstraint()


class KaiGroupSpec(SubGroupSpec, frozen=True):
    queue: str = ""
    priority_class_name: str = ""
    preemptibility: str = ""
    preemption_delay: str = ""
    staleness_grace_period: str = ""
    mark_unschedulable: bool = True
    sub_groups: tuple[SubGroupSpec, ...] = ()
    # Some of KAI's docs spell it so, although its API does not.
    subgroups: tuple[SubGroupSpec, ...] = ()


class KaiPodGroup(Object, frozen=True, kw_only=True, tag="PodGroup"):
    VERSIONS: ClassVar[tuple[str, ...]] = ("scheduling.run.ai/v2alpha2",)

    spec: KaiGroupSpec = KaiGroupSpec()


class NetworkTopology(Part, frozen=True):
    mode: str = "hard"


class PlainGroupSpec(Part, frozen=True):
    min_member: int = 1
    # The rest are Volcano's alone.
    min_task_member: Mapping[str, int] = EMPTY
    queue: str = ""
    priority_class_name: str = ""
    network_topology: NetworkTopology | None = None


class CoschedulingPodGroup(Object, frozen=True, kw_only=True, tag="PodGroup"):
    """That of scheduler-plugins."""

    VERSIONS: ClassVar[tuple[str, ...]] = ("scheduling.x-k8s.io/v1alpha1",)

    spec: PlainGroupSpec = PlainGroupSpec()


class VolcanoPodGroup(Object, frozen=True, kw_only=True, tag="PodGroup"):
    VERSIONS: ClassVar[tuple[str, ...]] = ("scheduling.volcano.sh/v1beta1",)

    spec: PlainGroupSpec = PlainGroupSpec()


class Level(Part, frozen=True):
    node_label: str = ""
    alias: str = ""


class TopologySpec(Part, frozen=True):
    # Widest first.
    levels: tuple[Level, ...] = ()


class Topology(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("kai.scheduler/v1alpha1",)
    NAMESPACED: ClassVar[bool] = False

    spec: TopologySpec = TopologySpec()


class UsageParams(Part, frozen=True):
    window_type: str = "sliding"
    window_size: str = "168h"
    half_life_period: str = ""
    tumbling_window_start_time: str = ""


class UsageConfig(Part, frozen=True):
    usage_params: UsageParams = UsageParams()


class ShardRuntimes(Part, frozen=True):
    preempt_min_runtime: str = ""
    reclaim_min_runtime: str = ""


class ShardPart(Part, frozen=True):
    """An action or a plugin."""

    enabled: bool = True
    priority: int | None = None
    arguments: Mapping[str, str] = EMPTY


class ShardSpec(Part, frozen=True):
    partition_label_value: str = ""
    k_value: float | str = 1
    usage: UsageConfig | None = field(default=None, name="usageDBConfig")
    min_runtime: ShardRuntimes = ShardRuntimes()
    placement_strategy: Mapping[str, str] = EMPTY
    actions: Mapping[str, ShardPart] = EMPTY
    plugins: Mapping[str, ShardPart] = EMPTY
    args: Mapping[str, str] = EMPTY
    queue_depth_per_action: Mapping[str, int] = EMPTY

    def __post_init__(self) -> None:
        exact(self.k_value)


class SchedulingShard(Object, frozen=True, kw_only=True):
    """The settings of one node pool."""

    VERSIONS: ClassVar[tuple[str, ...]] = ("kai.scheduler/v1",)
    NAMESPACED: ClassVar[bool] = False

    spec: ShardSpec = ShardSpec()


class PriorityClass(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("scheduling.k8s.io/v1",)
    NAMESPACED: ClassVar[bool] = False

    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


KINDS: tuple[type[Object], ...] = (Queue, KaiPodGroup, CoschedulingPodGroup, VolcanoPodGroup, Topology, PriorityClass)
# Each names a pod's PodGroup.
GROUP_ANNOTATIONS = ("pod-group-name", "scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
ANNOTATIONS = (
    *("kai.scheduler/", "gpu-fraction", "gpu-fraction-", "gpu-memory", "gpuledger/model-", *GROUP_ANNOTATIONS),
    *("kueue.x-k8s.io/pod-group-", "kueue.x-k8s.io/workload"),
    *("volcano.sh/task-spec", "leaderworkerset.sigs.k8s.io/size"),
)
USAGE_CONFIG_MAP = "gpuledger-schedule-usage"
CONFIG_MAPS: tuple[str, ...] = (USAGE_CONFIG_MAP,)
