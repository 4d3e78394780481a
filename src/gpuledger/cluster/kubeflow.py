"""The jobs of Kubeflow's training and MPI operators, and its Notebooks."""

from collections.abc import Mapping
from typing import ClassVar

from gpuledger.cluster.controllers import Count
from gpuledger.cluster.meta import EMPTY, Condition, Object, Part
from gpuledger.cluster.pods import PodTemplate


class ReplicaSpec(Part, frozen=True):
    replicas: Count | None = None
    template: PodTemplate | None = None


class SchedulingPolicy(Part, frozen=True):
    min_available: int = 0
    queue: str = ""


class RunPolicy(Part, frozen=True):
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()
    suspend: bool = False


class ElasticPolicy(Part, frozen=True):
    min_replicas: int = 0


class KubeflowJobSpec(Part, frozen=True):
    """Each kind has one of the maps, by the type of replica."""

    pytorch_replica_specs: Mapping[str, ReplicaSpec] = EMPTY
    tf_replica_specs: Mapping[str, ReplicaSpec] = EMPTY
    mpi_replica_specs: Mapping[str, ReplicaSpec] = EMPTY
    xgb_replica_specs: Mapping[str, ReplicaSpec] = EMPTY
    jax_replica_specs: Mapping[str, ReplicaSpec] = EMPTY
    run_policy: RunPolicy = RunPolicy()
    elastic_policy: ElasticPolicy = ElasticPolicy()
    launcher_creation_policy: str = ""

    @property
    def replica_specs(self) -> Mapping[str, ReplicaSpec]:
        others = self.mpi_replica_specs or self.xgb_replica_specs or self.jax_replica_specs
        return self.pytorch_replica_specs or self.tf_replica_specs or others

    def replicas_of(self, name: str) -> int:
        """An MPIJob has no workers unless it says how many."""
        if (stated := self.replica_specs[name].replicas) is not None:
            return stated
        return 0 if name == "Worker" and self.mpi_replica_specs else 1


class ReplicaStatus(Part, frozen=True):
    succeeded: int = 0


class KubeflowJobStatus(Part, frozen=True):
    replica_statuses: Mapping[str, ReplicaStatus] = EMPTY
    conditions: tuple[Condition, ...] = ()


class KubeflowJob(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("kubeflow.org/v1",)

    spec: KubeflowJobSpec = KubeflowJobSpec()
    status: KubeflowJobStatus = KubeflowJobStatus()


class PyTorchJob(KubeflowJob, frozen=True):
    pass


class TFJob(KubeflowJob, frozen=True):
    pass


class XGBoostJob(KubeflowJob, frozen=True):
    pass


class JAXJob(KubeflowJob, frozen=True):
    pass


class MPIJob(KubeflowJob, frozen=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("kubeflow.org/v2beta1", "kubeflow.org/v1")


class NotebookSpec(Part, frozen=True):
    template: PodTemplate | None = None


class Notebook(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("kubeflow.org/v1", "kubeflow.org/v1beta1", "kubeflow.org/v1alpha1")

    spec: NotebookSpec = NotebookSpec()


KINDS: tuple[type[Object], ...] = (PyTorchJob, TFJob, MPIJob, XGBoostJob, JAXJob)
