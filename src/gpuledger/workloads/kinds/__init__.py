"""The kinds of workload. To add one, write a module with a `WorkloadKind` and list it here."""

from gpuledger.cluster.meta import Object
from gpuledger.workloads.kinds.apps import Apps, BarePods
from gpuledger.workloads.kinds.base import WorkloadKind
from gpuledger.workloads.kinds.job_sets import JobSets
from gpuledger.workloads.kinds.jobs import Jobs
from gpuledger.workloads.kinds.kubeflow import KubeflowJobs
from gpuledger.workloads.kinds.leader_worker_sets import LeaderWorkerSets

# A pod's gang is that of the first kind that claims it, so those that make Jobs come before Jobs.
KINDS: tuple[WorkloadKind, ...] = (JobSets(), LeaderWorkerSets(), KubeflowJobs(), Jobs(), Apps(), BarePods())
BY_NAME = {each.__name__: kind for kind in reversed(KINDS) for each in kind.types}


def kind_of(obj: Object) -> WorkloadKind | None:
    return BY_NAME.get(type(obj).__name__)
