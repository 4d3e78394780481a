"""TrainJobs and their runtimes.

Their specs are not narrow. A JobSet is written from them, so they are kept whole, as plain data, and
`workloads.train_specs` checks them. They hold commands and variables, which may be secret.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from gpuledger.cluster.controllers import DetailedCondition, JobCounts
from gpuledger.cluster.meta import EMPTY, Object, Part, condition

GROUP = "trainer.kubeflow.org"
API_VERSION = f"{GROUP}/v1alpha1"


class NodeAllocation(Part, frozen=True):
    """What one pod of a job received. Its `name`, such as `node-1`, outlasts the pod."""

    name: str = ""
    pod: str = ""
    node: str = ""
    # Text, because Kubernetes' APIs have no fractions.
    gpus: str = ""
    devices: tuple[str, ...] = ()


class TrainJobStatus(Part, frozen=True):
    conditions: tuple[DetailedCondition, ...] = ()
    jobs_status: tuple[JobCounts, ...] = ()
    # These two are ours. Upstream's CRD drops them.
    waiting: str = ""
    allocations: tuple[NodeAllocation, ...] = ()

    def holds(self, type_: str) -> bool:
        found = condition(self.conditions, type_)
        return found is not None and found.is_true


class TrainJob(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = (API_VERSION,)

    spec: Mapping[str, Any] = EMPTY
    status: TrainJobStatus = TrainJobStatus()


class Runtime(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = (API_VERSION,)

    spec: Mapping[str, Any] = EMPTY


class TrainingRuntime(Runtime, frozen=True):
    pass


class ClusterTrainingRuntime(Runtime, frozen=True):
    NAMESPACED: ClassVar[bool] = False


RUNTIME_KINDS: tuple[type[Runtime], ...] = (TrainingRuntime, ClusterTrainingRuntime)
KINDS: tuple[type[Object], ...] = (TrainJob, *RUNTIME_KINDS)
# For a snapshot: those that a plan depends on, beside the scheduler's.
ANNOTATIONS = (
    *("gpuledger/runtime-patches", "scheduling.volcano.sh/queue-name"),
    *("alpha.jobset.sigs.k8s.io/exclusive-topology", "batch.kubernetes.io/job-completion-index"),
)
CONFIG_MAPS: tuple[str, ...] = ()
