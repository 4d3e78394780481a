"""The Spark operator's applications."""

from collections.abc import Mapping
from typing import ClassVar

from gpuledger.cluster.affinity import Affinity
from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.pods import Container, PodTemplate
from gpuledger.cluster.storage import Named, Volume
from gpuledger.cluster.taints import Toleration


class SparkGpu(Part, frozen=True):
    name: str = ""
    quantity: Count = 0


class SparkPods(Part, frozen=True):
    """The driver, or the executors. Memory is in the JVM's notation."""

    instances: Count | None = None
    template: PodTemplate | None = None
    cores: Count = 0
    core_request: str = ""
    core_limit: str = ""
    memory: str = ""
    memory_overhead: str = ""
    gpu: SparkGpu = SparkGpu()
    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY
    node_selector: Mapping[str, str] = EMPTY
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    scheduler_name: str = ""
    priority_class_name: str = ""
    sidecars: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    volume_mounts: tuple[Named, ...] = ()


class DynamicAllocation(Part, frozen=True):
    enabled: bool = False
    initial_executors: Count = 0
    min_executors: Count = 0


class BatchSchedulerOptions(Part, frozen=True):
    queue: str = ""


class SparkSpec(Part, frozen=True):
    type: str = ""
    driver: SparkPods | None = None
    executor: SparkPods = SparkPods()
    spark_conf: Mapping[str, str] = EMPTY
    node_selector: Mapping[str, str] = EMPTY
    memory_overhead_factor: str = ""
    dynamic_allocation: DynamicAllocation = DynamicAllocation()
    volumes: tuple[Volume, ...] = ()
    batch_scheduler: str = ""
    batch_scheduler_options: BatchSchedulerOptions = BatchSchedulerOptions()
    suspend: bool = False


class ApplicationState(Part, frozen=True):
    state: str = ""


class SparkStatus(Part, frozen=True):
    application_state: ApplicationState = ApplicationState()


class SparkApplication(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("sparkoperator.k8s.io/v1beta2",)

    spec: SparkSpec = SparkSpec()
    status: SparkStatus = SparkStatus()
