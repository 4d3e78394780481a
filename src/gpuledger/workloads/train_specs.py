"""What a TrainJob and a runtime may say.

The parts that gpuledger interprets are closed: a field that it does not know is refused, since it would otherwise be
dropped. The JobSet template is open, and is checked only as far as rendering reaches into it.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

import msgspec
from msgspec import Meta

from gpuledger.cluster.coerce import explain
from gpuledger.cluster.meta import EMPTY, CheckedPart, Part
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.trainjobs import GROUP, TrainJob
from gpuledger.errors import InputError
from gpuledger.workloads.json_types import Json, with_json_types

T = TypeVar("T")

MANAGER = f"{GROUP}/trainjob-controller"
# Kubernetes' limit on the pods of an indexed Job.
MAX_NODES = 100_000
Name: TypeAlias = Annotated[str, Meta(min_length=1, max_length=253)]
NodeCount: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_NODES)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, lt=2**31)]


class Problem(NamedTuple):
    field: str
    message: str

    def __str__(self) -> str:
        return f"{self.field}: {self.message}"


class InvalidError(InputError):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("; ".join(map(str, problems)))
        self.problems = problems


class UnsupportedError(InvalidError):
    """No change in the cluster would let this job run."""


def refuse(problems: Iterable[Problem]) -> None:
    if found := list(dict.fromkeys(problems)):
        raise InvalidError(*found)


class NamedSpec(Part, frozen=True):
    name: Name


class Variable(CheckedPart, frozen=True):
    name: Name
    value: str = ""
    value_from: Json | None = None


class ContainerClaimSpec(CheckedPart, frozen=True):
    name: Name
    request: str = ""


class ResourcesSpec(CheckedPart, frozen=True):
    limits: Mapping[str, Quantity] = EMPTY
    requests: Mapping[str, Quantity] = EMPTY
    claims: tuple[ContainerClaimSpec, ...] = ()


class PodClaimSpec(CheckedPart, frozen=True):
    name: Name
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class MountSpec(Part, frozen=True):
    name: Name
    mount_path: str


class Labels(CheckedPart, frozen=True):
    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY


class ContainerPatch(CheckedPart, frozen=True):
    name: Name
    env: tuple[Variable, ...] = ()
    volume_mounts: tuple[MountSpec, ...] = ()
    security_context: Json | None = None
    resources: ResourcesSpec = ResourcesSpec()


class PodSpecPatch(CheckedPart, frozen=True):
    service_account_name: str = ""
    volumes: tuple[NamedSpec, ...] = ()
    image_pull_secrets: tuple[NamedSpec, ...] = ()
    security_context: Json | None = None
    termination_grace_period_seconds: Annotated[int, Meta(ge=0)] = 0
    containers: tuple[ContainerPatch, ...] = ()
    init_containers: tuple[ContainerPatch, ...] = ()
    resource_claims: Annotated[tuple[PodClaimSpec, ...], Meta(max_length=32)] = ()
    node_selector: Mapping[str, str] = EMPTY
    affinity: Json | None = None
    tolerations: tuple[Json, ...] = ()
    scheduling_gates: tuple[NamedSpec, ...] = ()


class PodPatch(CheckedPart, frozen=True):
    metadata: Labels = Labels()
    spec: PodSpecPatch = PodSpecPatch()


class JobSpecPatch(CheckedPart, frozen=True):
    template: PodPatch = PodPatch()


class JobPatch(CheckedPart, frozen=True):
    metadata: Labels = Labels()
    spec: JobSpecPatch = JobSpecPatch()


class ReplicatedJobPatch(CheckedPart, frozen=True):
    name: Name
    template: JobPatch = JobPatch()


class JobSetSpecPatch(CheckedPart, frozen=True):
    replicated_jobs: tuple[ReplicatedJobPatch, ...] = ()


class JobSetPatch(CheckedPart, frozen=True):
    metadata: Labels = Labels()
    spec: JobSetSpecPatch = JobSetSpecPatch()


class RuntimeSpecPatch(CheckedPart, frozen=True):
    template: JobSetPatch = JobSetPatch()


class RuntimePatch(CheckedPart, frozen=True):
    manager: Name
    time: str = ""
    training_runtime_spec: RuntimeSpecPatch = RuntimeSpecPatch()


class NodeClaim(CheckedPart, frozen=True):
    name: Name
    resource_claim_template_name: Name


class Trainer(CheckedPart, frozen=True):
    image: str | None = None
    command: tuple[str, ...] | None = None
    args: tuple[str, ...] | None = None
    env: tuple[Variable, ...] = ()
    num_nodes: NodeCount | None = None
    num_proc_per_node: Positive | None = None
    resources_per_node: ResourcesSpec = ResourcesSpec()
    resource_claims_per_node: Annotated[tuple[NodeClaim, ...], Meta(max_length=32)] = ()


class SecretRef(CheckedPart, frozen=True):
    name: Name


class Initializer(CheckedPart, frozen=True):
    storage_uri: str = ""
    env: tuple[Variable, ...] = ()
    secret_ref: SecretRef | None = None


class Initializers(CheckedPart, frozen=True):
    dataset: Initializer | None = None
    model: Initializer | None = None


class RuntimeRef(CheckedPart, frozen=True):
    name: Name
    kind: str = "ClusterTrainingRuntime"
    api_group: str = GROUP


class Steering(Part, frozen=True):
    """What a controller needs even of a job that it cannot render, so that any job can be suspended."""

    suspend: bool = False
    active_deadline_seconds: Annotated[int, Meta(ge=1)] | None = None
    managed_by: str = MANAGER


class TrainJobSpec(Steering, frozen=True, kw_only=True, forbid_unknown_fields=True):
    runtime_ref: RuntimeRef
    trainer: Trainer = Trainer()
    initializer: Initializers = Initializers()
    runtime_patches: Annotated[tuple[RuntimePatch, ...], Meta(max_length=16)] = ()


class InjectionTarget(CheckedPart, frozen=True):
    job_name: Name
    container_names: tuple[Name, ...]


class Injection(CheckedPart, frozen=True):
    targets: tuple[InjectionTarget, ...] = ()


class Torch(CheckedPart, frozen=True):
    env_injection: Injection = Injection()


class Mpi(CheckedPart, frozen=True):
    num_proc_per_node: Positive = 1
    mpi_implementation: Literal["OpenMPI", ""] = "OpenMPI"
    ssh_auth_mount_path: str = "/root/.ssh"
    run_launcher_as_node: bool = False


class Flux(CheckedPart, frozen=True):
    num_proc_per_node: Positive = 1


class NoSettings(CheckedPart, frozen=True):
    pass


class MlPolicy(CheckedPart, frozen=True):
    num_nodes: NodeCount = 1
    torch: Torch | None = None
    mpi: Mpi | None = None
    jax: NoSettings | None = None
    xgboost: NoSettings | None = None
    flux: Flux | None = None


class Coscheduling(CheckedPart, frozen=True):
    schedule_timeout_seconds: int = 60


class VolcanoTopology(CheckedPart, frozen=True):
    mode: Literal["hard", "soft"] = "hard"
    highest_tier_allowed: int = 1


class VolcanoPolicy(CheckedPart, frozen=True):
    network_topology: VolcanoTopology | None = None


class PodGroupPolicy(CheckedPart, frozen=True):
    coscheduling: Coscheduling | None = None
    volcano: VolcanoPolicy | None = None


class OpenMetadata(Part, frozen=True):
    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY


class OpenContainer(ContainerPatch, frozen=True, forbid_unknown_fields=False):
    command: tuple[str, ...] = ()
    env_from: tuple[Json, ...] = ()
    ports: tuple[Json, ...] = ()


class OpenPodSpec(PodSpecPatch, frozen=True, forbid_unknown_fields=False):
    containers: tuple[OpenContainer, ...] = ()
    init_containers: tuple[OpenContainer, ...] = ()


class OpenPod(Part, frozen=True):
    spec: OpenPodSpec
    metadata: OpenMetadata = OpenMetadata()


class OpenJobSpec(Part, frozen=True):
    template: OpenPod
    completion_mode: str = "Indexed"


class OpenJob(Part, frozen=True):
    spec: OpenJobSpec
    metadata: OpenMetadata = OpenMetadata()


class OpenReplicatedJob(Part, frozen=True):
    name: Name
    template: OpenJob
    replicas: int = 1


class Network(Part, frozen=True):
    subdomain: str = ""


class OpenJobSetSpec(Part, frozen=True):
    replicated_jobs: Annotated[tuple[OpenReplicatedJob, ...], Meta(min_length=1)]
    network: Network = Network()


class JobSetTemplate(CheckedPart, frozen=True):
    spec: OpenJobSetSpec
    metadata: OpenMetadata = OpenMetadata()


class RuntimeSpec(CheckedPart, frozen=True):
    template: JobSetTemplate
    ml_policy: MlPolicy | None = None
    pod_group_policy: PodGroupPolicy = PodGroupPolicy()


def plain(spec: Mapping[str, Any]) -> Json:
    """A copy that may be changed, and that is the same whether it came from YAML, JSON or the API server."""
    try:
        data: Json = with_json_types(dict(spec))
    except ValueError as error:
        raise InvalidError(Problem("spec", str(error))) from error
    return data


def typed(data: Json, wanted: type[T], path: str = "spec") -> T:
    try:
        return msgspec.convert(data, wanted, dec_hook=lambda _, value: Quantity(str(value)))
    except msgspec.ValidationError as error:
        inner, _, cause = explain(error).partition(": ") if " - at `$." in str(error) else ("", "", explain(error))
        if named := re.fullmatch(r"object (contains unknown|missing required) field (.*)", cause, re.S):
            inner = f"{inner}.{named[2]}".lstrip(".")
            cause = "it is required" if "missing" in named[1] else "there is no such field, or it cannot be set here"
        raise InvalidError(Problem(f"{path}.{inner}".rstrip(".").removesuffix("[...]"), cause)) from error


def steering_of(job: TrainJob) -> Steering:
    return typed(plain({key: job.spec.get(key) for key in Steering.__struct_encode_fields__}), Steering)
