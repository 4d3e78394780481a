"""The kinds of workload. To add one, write a module with a `WorkloadKind` and list it here."""

from gpuledger.cluster.meta import Object
from gpuledger.workloads.kinds.app_wrappers import AppWrappers
from gpuledger.workloads.kinds.apps import Apps, BarePods
from gpuledger.workloads.kinds.base import WorkloadKind
from gpuledger.workloads.kinds.daemon_sets import DaemonSets
from gpuledger.workloads.kinds.inference_services import InferenceServices
from gpuledger.workloads.kinds.job_sets import JobSets
from gpuledger.workloads.kinds.jobs import Jobs
from gpuledger.workloads.kinds.kubeflow import KubeflowJobs
from gpuledger.workloads.kinds.kueue import KueueWorkloads
from gpuledger.workloads.kinds.leader_worker_sets import LeaderWorkerSets
from gpuledger.workloads.kinds.llm_services import LlmServices
from gpuledger.workloads.kinds.notebooks import Notebooks
from gpuledger.workloads.kinds.ray import RayWorkloads
from gpuledger.workloads.kinds.spark import SparkApplications
from gpuledger.workloads.kinds.volcano import VolcanoJobs
from gpuledger.workloads.kinds.workflows import Workflows


def kind_of(obj: Object) -> WorkloadKind | None:
    return BY_NAME.get(type(obj).__name__)


# A pod's gang is that of the first kind that claims it, so those that make Jobs come before Jobs.
GANG_MAKERS: tuple[WorkloadKind, ...] = (JobSets(), LeaderWorkerSets(), KubeflowJobs(), RayWorkloads(), Jobs())
KINDS: tuple[WorkloadKind, ...] = (
    *GANG_MAKERS,
    *(Apps(), BarePods(), DaemonSets(), Notebooks(), VolcanoJobs(), InferenceServices(), LlmServices()),
    *(Workflows(), SparkApplications(), AppWrappers(kind_of), KueueWorkloads()),
)
BY_NAME: dict[str, WorkloadKind] = {each.__name__: kind for kind in KINDS for each in kind.types}
