"""KServe's services, and the runtimes and configs from which their pods are made."""

from collections.abc import Mapping
from typing import ClassVar

from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.pods import Container, PodSpec
from gpuledger.cluster.storage import Named

FRAMEWORKS = (
    *("sklearn", "xgboost", "tensorflow", "pytorch", "triton"),
    *("onnx", "huggingface", "pmml", "lightgbm", "paddle"),
)


class ModelFormat(Part, frozen=True):
    name: str = ""
    version: str = ""
    # These two are a runtime's.
    auto_select: bool = False
    priority: int = 0


class ModelContainer(Container, frozen=True):
    model_format: ModelFormat = ModelFormat()
    runtime: str = ""


class ServingWorkers(PodSpec, frozen=True):
    pipeline_parallel_size: Count = 0
    tensor_parallel_size: Count = 0


class ServingComponent(PodSpec, frozen=True):
    """A predictor, transformer or explainer. The fields of its pod are inline."""

    min_replicas: Count = 1
    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY
    worker_spec: ServingWorkers | None = None
    model: ModelContainer | None = None
    # Each of these stands for a `model` of its format.
    sklearn: Container | None = None
    xgboost: Container | None = None
    tensorflow: Container | None = None
    pytorch: Container | None = None
    triton: Container | None = None
    onnx: Container | None = None
    huggingface: Container | None = None
    pmml: Container | None = None
    lightgbm: Container | None = None
    paddle: Container | None = None
    # An explainer's.
    art: Container | None = None


class Canary(Part, frozen=True):
    predictor: ServingComponent = ServingComponent()


class InferenceServiceSpec(Part, frozen=True):
    predictor: ServingComponent | None = None
    transformer: ServingComponent | None = None
    explainer: ServingComponent | None = None
    canary: tuple[Canary, ...] = ()


class InferenceService(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("serving.kserve.io/v1beta1",)

    spec: InferenceServiceSpec = InferenceServiceSpec()


class ServingRuntimeSpec(PodSpec, frozen=True):
    supported_model_formats: tuple[ModelFormat, ...] = ()
    disabled: bool = False
    multi_model: bool = False
    annotations: Mapping[str, str] = EMPTY
    worker_spec: ServingWorkers | None = None


class ServingRuntime(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("serving.kserve.io/v1alpha1",)

    spec: ServingRuntimeSpec = ServingRuntimeSpec()


class ClusterServingRuntime(ServingRuntime, frozen=True):
    NAMESPACED: ClassVar[bool] = False


class Parallelism(Part, frozen=True):
    pipeline: Count = 0
    data: Count = 0
    data_local: Count = 0


class LlmScaling(Part, frozen=True):
    min_replicas: Count | None = None


class LlmWorkload(Part, frozen=True):
    replicas: Count | None = None
    scaling: LlmScaling = LlmScaling()
    parallelism: Parallelism = Parallelism()
    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY
    template: PodSpec | None = None
    worker: PodSpec | None = None


class LlmServiceSpec(LlmWorkload, frozen=True):
    prefill: LlmWorkload | None = None
    base_refs: tuple[Named, ...] = ()


class LlmObject(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("serving.kserve.io/v1alpha2", "serving.kserve.io/v1alpha1")

    spec: LlmServiceSpec = LlmServiceSpec()


class LLMInferenceService(LlmObject, frozen=True):
    pass


class LLMInferenceServiceConfig(LlmObject, frozen=True):
    pass
