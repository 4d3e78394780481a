"""The objects that make a workload a variant of a model, and the names that llm-d gave to their annotations."""

from typing import ClassVar

from msgspec import field

from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import Object, Part

MANAGED = "llm-d.ai/managed"
MODEL_ID = "llm-d.ai/model-id"
COST = "llm-d.ai/variant-cost"
MIN_REPLICAS = "gpuledger/min-replicas"
MAX_REPLICAS = "gpuledger/max-replicas"
EXCLUDE = "wva.llmd.ai/exclude"
KEDA_PAUSED = "autoscaling.keda.sh/paused"
KEDA_PAUSED_AT = "autoscaling.keda.sh/paused-replicas"
EXCLUSIVE_TOPOLOGY = "leaderworkerset.sigs.k8s.io/exclusive-topology"

SATURATION_CONFIG = "wva-saturation-scaling-config"
ZERO_CONFIG = "wva-model-scale-to-zero-config"
STATE_CONFIG = "gpuledger-scale-replicas"


class ScaleTarget(Part, frozen=True):
    api_version: str = ""
    kind: str = "Deployment"
    name: str = ""


class MetricName(Part, frozen=True):
    name: str = ""


class ExternalMetric(Part, frozen=True):
    metric: MetricName = MetricName()


class HpaMetric(Part, frozen=True):
    type: str = ""
    external: ExternalMetric = ExternalMetric()


class HpaSpec(Part, frozen=True):
    scale_target_ref: ScaleTarget = ScaleTarget()
    min_replicas: Count = 1
    max_replicas: Count | None = None
    metrics: tuple[HpaMetric, ...] = ()


class HorizontalPodAutoscaler(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("autoscaling/v2", "autoscaling/v1")

    spec: HpaSpec = HpaSpec()


class TriggerSettings(Part, frozen=True):
    """The rest of a trigger's `metadata` may hold credentials."""

    ignore_null_values: str = "true"


class Trigger(Part, frozen=True):
    type: str = ""
    metadata: TriggerSettings = TriggerSettings()


class ScaledObjectSpec(Part, frozen=True):
    scale_target_ref: ScaleTarget = ScaleTarget()
    min_replicas: Count = field(default=0, name="minReplicaCount")
    max_replicas: Count = field(default=100, name="maxReplicaCount")
    triggers: tuple[Trigger, ...] = ()


class ScaledObject(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("keda.sh/v1alpha1",)

    spec: ScaledObjectSpec = ScaledObjectSpec()


class VariantSpec(Part, frozen=True):
    scale_target_ref: ScaleTarget = ScaleTarget()
    model_id: str = field(default="", name="modelID")
    variant_cost: str = ""
    min_replicas: Count = 0
    max_replicas: Count | None = None


class VariantAutoscaling(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("llmd.ai/v1alpha1",)

    spec: VariantSpec = VariantSpec()


KINDS: tuple[type[Object], ...] = (HorizontalPodAutoscaler, ScaledObject, VariantAutoscaling)
ANNOTATIONS = (
    *(MANAGED, MODEL_ID, COST, MIN_REPLICAS, MAX_REPLICAS),
    *(EXCLUDE, KEDA_PAUSED, KEDA_PAUSED_AT, EXCLUSIVE_TOPOLOGY),
)
CONFIG_MAPS = (SATURATION_CONFIG, ZERO_CONFIG, STATE_CONFIG)
