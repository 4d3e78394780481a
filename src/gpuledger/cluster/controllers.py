"""The objects that make pods."""

from typing import Annotated, ClassVar, TypeAlias

from msgspec import Meta

from gpuledger.cluster.meta import Condition, Metadata, Object, Part
from gpuledger.cluster.pods import PodTemplate
from gpuledger.cluster.selectors import LabelSelector
from gpuledger.cluster.storage import VolumeClaimTemplate

Count: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]


class DetailedCondition(Condition, frozen=True):
    message: str = ""
    last_transition_time: str = ""


class RollingUpdate(Part, frozen=True):
    """Each is a number of replicas, or a percentage."""

    max_surge: str | int | None = None
    max_unavailable: str | int | None = None


class Strategy(Part, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: RollingUpdate = RollingUpdate()
    # A LeaderWorkerSet's name for the same.
    rolling_update_configuration: RollingUpdate = RollingUpdate()


class ReplicatedSpec(Part, frozen=True):
    # Optional, so that an owner can be read from its metadata alone.
    template: PodTemplate | None = None
    replicas: Count = 1
    volume_claim_templates: tuple[VolumeClaimTemplate, ...] = ()
    selector: LabelSelector | None = None
    strategy: Strategy = Strategy()


class ReplicaCounts(Part, frozen=True):
    replicas: int | None = None
    ready_replicas: int = 0
    conditions: tuple[DetailedCondition, ...] = ()


class Replicated(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("apps/v1",)

    spec: ReplicatedSpec = ReplicatedSpec()
    status: ReplicaCounts = ReplicaCounts()


class Deployment(Replicated, frozen=True):
    pass


class ReplicaSet(Replicated, frozen=True):
    pass


class StatefulSet(Replicated, frozen=True):
    pass


class DaemonSetSpec(Part, frozen=True):
    template: PodTemplate | None = None


class DaemonSet(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("apps/v1",)

    spec: DaemonSetSpec = DaemonSetSpec()


class ExitCodes(Part, frozen=True):
    operator: str = "In"
    values: tuple[int, ...] = ()


class FailureRule(Part, frozen=True):
    action: str = ""
    on_exit_codes: ExitCodes = ExitCodes()
    on_pod_conditions: tuple[Condition, ...] = ()


class PodFailurePolicy(Part, frozen=True):
    rules: tuple[FailureRule, ...] = ()


class JobSpec(Part, frozen=True):
    template: PodTemplate | None = None
    parallelism: Count = 1
    completions: Count | None = None
    suspend: bool = False
    backoff_limit: Count | None = None
    backoff_limit_per_index: Count | None = None
    pod_failure_policy: PodFailurePolicy = PodFailurePolicy()


class JobStatus(Part, frozen=True):
    succeeded: int = 0
    failed: int = 0
    conditions: tuple[Condition, ...] = ()


class Job(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("batch/v1",)

    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()


class JobTemplate(Part, frozen=True):
    spec: JobSpec = JobSpec()
    metadata: Metadata = Metadata()


class CronJobSpec(Part, frozen=True):
    job_template: JobTemplate = JobTemplate()


class CronJob(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("batch/v1",)

    spec: CronJobSpec = CronJobSpec()


class Dependency(Part, frozen=True):
    name: str = ""
    status: str = ""


class ReplicatedJob(Part, frozen=True):
    name: str = ""
    replicas: Count = 1
    template: JobTemplate = JobTemplate()
    depends_on: tuple[Dependency, ...] = ()


class StartupPolicy(Part, frozen=True):
    startup_policy_order: str = ""


class JobSetSpec(Part, frozen=True):
    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    startup_policy: StartupPolicy = StartupPolicy()
    suspend: bool = False


class JobCounts(Part, frozen=True):
    name: str = ""
    ready: int = 0
    succeeded: int = 0
    failed: int = 0
    active: int = 0
    suspended: int = 0


class JobSetStatus(Part, frozen=True):
    conditions: tuple[DetailedCondition, ...] = ()
    replicated_jobs_status: tuple[JobCounts, ...] = ()


class JobSet(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("jobset.x-k8s.io/v1alpha2",)

    spec: JobSetSpec = JobSetSpec()
    status: JobSetStatus = JobSetStatus()


class SubGroupPolicy(Part, frozen=True):
    sub_group_size: Count = 0
    sub_group_policy_type: str = ""


class LeaderWorkerTemplate(Part, frozen=True):
    worker_template: PodTemplate | None = None
    leader_template: PodTemplate | None = None
    size: Annotated[int, Meta(ge=1, lt=2**31)] = 1
    sub_group_policy: SubGroupPolicy = SubGroupPolicy()


class LeaderWorkerSetSpec(Part, frozen=True):
    leader_worker_template: LeaderWorkerTemplate = LeaderWorkerTemplate()
    replicas: Count = 1
    startup_policy: str = ""
    rollout_strategy: Strategy = Strategy()


class LeaderWorkerSet(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("leaderworkerset.x-k8s.io/v1",)

    spec: LeaderWorkerSetSpec = LeaderWorkerSetSpec()
    status: ReplicaCounts = ReplicaCounts()
