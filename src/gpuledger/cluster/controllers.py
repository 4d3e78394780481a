"""The objects that make pods."""

from typing import Annotated, ClassVar, TypeAlias

from msgspec import Meta

from gpuledger.cluster.meta import Object, Part
from gpuledger.cluster.pods import PodTemplate
from gpuledger.cluster.storage import VolumeClaimTemplate

Count: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]


class ReplicatedSpec(Part, frozen=True):
    # Optional, so that an owner can be read from its metadata alone.
    template: PodTemplate | None = None
    replicas: Count = 1
    volume_claim_templates: tuple[VolumeClaimTemplate, ...] = ()


class Replicated(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("apps/v1",)

    spec: ReplicatedSpec = ReplicatedSpec()


class Deployment(Replicated, frozen=True):
    pass


class ReplicaSet(Replicated, frozen=True):
    pass


class StatefulSet(Replicated, frozen=True):
    pass


class JobSpec(Part, frozen=True):
    template: PodTemplate | None = None
    parallelism: Count = 1


class Job(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("batch/v1",)

    spec: JobSpec = JobSpec()


class JobTemplate(Part, frozen=True):
    spec: JobSpec = JobSpec()


class CronJobSpec(Part, frozen=True):
    job_template: JobTemplate = JobTemplate()


class CronJob(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("batch/v1",)

    spec: CronJobSpec = CronJobSpec()


class ReplicatedJob(Part, frozen=True):
    name: str = ""
    replicas: Count = 1
    template: JobTemplate = JobTemplate()


class JobSetSpec(Part, frozen=True):
    replicated_jobs: tuple[ReplicatedJob, ...] = ()


class JobSet(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("jobset.x-k8s.io/v1alpha2",)

    spec: JobSetSpec = JobSetSpec()


class LeaderWorkerTemplate(Part, frozen=True):
    worker_template: PodTemplate | None = None
    leader_template: PodTemplate | None = None
    size: Annotated[int, Meta(ge=1, lt=2**31)] = 1


class LeaderWorkerSetSpec(Part, frozen=True):
    leader_worker_template: LeaderWorkerTemplate = LeaderWorkerTemplate()
    replicas: Count = 1


class LeaderWorkerSet(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("leaderworkerset.x-k8s.io/v1",)

    spec: LeaderWorkerSetSpec = LeaderWorkerSetSpec()
