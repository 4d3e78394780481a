"""InferencePools, the objectives that give a pool's requests their priority, and the rewrites of their models."""

from typing import ClassVar

from gpuledger.cluster.meta import Object, Part
from gpuledger.cluster.selectors import LabelSelector
from gpuledger.cluster.storage import Named


class TargetPort(Part, frozen=True):
    number: int = 0


class InferencePoolSpec(Part, frozen=True):
    selector: LabelSelector = LabelSelector()
    target_ports: tuple[TargetPort, ...] = ()


class InferencePool(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("inference.networking.k8s.io/v1",)

    spec: InferencePoolSpec = InferencePoolSpec()


class InferenceObjectiveSpec(Part, frozen=True):
    priority: int = 0
    pool_ref: Named | None = None


class InferenceObjective(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("llm-d.ai/v1alpha2", "inference.networking.x-k8s.io/v1alpha2")

    spec: InferenceObjectiveSpec = InferenceObjectiveSpec()


class ModelName(Part, frozen=True):
    type: str = "Exact"
    value: str = ""


class ModelMatch(Part, frozen=True):
    model: ModelName = ModelName()


class ModelTarget(Part, frozen=True):
    model_rewrite: str = ""
    weight: int = 0


class RewriteRule(Part, frozen=True):
    # With none, it is for every model.
    matches: tuple[ModelMatch, ...] = ()
    targets: tuple[ModelTarget, ...] = ()


class InferenceModelRewriteSpec(Part, frozen=True):
    pool_ref: Named | None = None
    rules: tuple[RewriteRule, ...] = ()


class InferenceModelRewrite(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = InferenceObjective.VERSIONS

    spec: InferenceModelRewriteSpec = InferenceModelRewriteSpec()


# A pod's list of the pool's ports that it really serves, under its present name and its former one.
ACTIVE_PORTS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")

KINDS: tuple[type[Object], ...] = (InferencePool, InferenceObjective, InferenceModelRewrite)
ANNOTATIONS = ACTIVE_PORTS
CONFIG_MAPS: tuple[str, ...] = ()
