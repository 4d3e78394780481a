"""The rules that a TrainJob, and a runtime, must keep when each is looked at alone."""

import re
from collections.abc import Iterator, Sequence

from gpuledger.cluster.controllers import JobSetSpec
from gpuledger.cluster.trainjobs import GROUP, Runtime, TrainJob
from gpuledger.workloads.json_types import Json
from gpuledger.workloads.train_specs import (
    MANAGER,
    ContainerPatch,
    OpenReplicatedJob,
    PodSpecPatch,
    Problem,
    ReplicatedJobPatch,
    RuntimeSpec,
    TrainJobSpec,
    plain,
    refuse,
    typed,
)

STEP_LABEL = f"{GROUP}/trainjob-ancestor-step"
NODE = "node"
# By the value of STEP_LABEL, the container that a TrainJob's own fields reach.
STEP_CONTAINERS = {
    "trainer": NODE,
    "dataset-initializer": "dataset-initializer",
    "model-initializer": "model-initializer",
}
POD_SPEC = "template.spec.template.spec"
CLAIMS_PER_NODE = "spec.trainer.resourceClaimsPerNode"
_MANAGERS = (MANAGER, "kueue.x-k8s.io/multikueue")
_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_LABEL_RULE = "at most 63 lower-case letters, digits and inner hyphens"
_OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://.+")


def read_job(job: TrainJob) -> tuple[TrainJobSpec, Json]:
    """Its spec, typed and as plain data. Raises InvalidError."""
    spec = typed(data := plain(job.spec), TrainJobSpec)
    refuse(_job_problems(job, spec))
    return spec, data


def read_runtime(runtime: Runtime) -> tuple[RuntimeSpec, Json]:
    """Its spec, typed and as plain data. Raises InvalidError."""
    spec = typed(data := plain(runtime.spec), RuntimeSpec)
    typed(data["template"]["spec"], JobSetSpec, "spec.template.spec")
    refuse(_runtime_problems(spec, data))
    return spec, data


def patched_jobs(spec: TrainJobSpec) -> Iterator[tuple[str, ReplicatedJobPatch]]:
    """With the path of each."""
    for number, patch in enumerate(spec.runtime_patches):
        for at, job in enumerate(patch.training_runtime_spec.template.spec.replicated_jobs):
            yield f"spec.runtimePatches[{number}].trainingRuntimeSpec.template.spec.replicatedJobs[{at}]", job


def pod_of(job: ReplicatedJobPatch | OpenReplicatedJob) -> PodSpecPatch:
    return job.template.spec.template.spec


def containers_of(job_path: str, job: ReplicatedJobPatch | OpenReplicatedJob) -> Iterator[tuple[str, ContainerPatch]]:
    """Init containers too, with the path of each."""
    for key, containers in (("containers", pod_of(job).containers), ("initContainers", pod_of(job).init_containers)):
        for at, container in enumerate(containers):
            yield f"{job_path}.{POD_SPEC}.{key}[{at}]", container


def dangling_claims(path: str, job: str, container: ContainerPatch, declared: Sequence[str]) -> Iterator[Problem]:
    for at, claim in enumerate(container.resources.claims):
        if claim.name not in declared:
            yield Problem(
                f"{path}.resources.claims[{at}].name",
                f"container {container.name} of job {job} uses the claim {claim.name}, which its pod does not declare"
                + (f"; it has {', '.join(declared)}" if declared else ""),
            )


def _job_problems(job: TrainJob, spec: TrainJobSpec) -> Iterator[Problem]:
    # In a manifest, the name may be a `generateName`.
    name = job.metadata.name if job.metadata.uid else job.metadata.name.rstrip("-")
    if not (_LABEL.fullmatch(name) and name[0].isalpha()):
        yield Problem("metadata.name", f"it must start with a letter, and be {_LABEL_RULE}")
    if spec.managed_by not in _MANAGERS:
        yield Problem("spec.managedBy", f"it must be {' or '.join(_MANAGERS)}")
    trainer = spec.trainer
    if trainer.resources_per_node.claims:
        yield Problem("spec.trainer.resourcesPerNode.claims", f"it must be empty; use {CLAIMS_PER_NODE}")
    yield from _repeats("spec.trainer.env", [each.name for each in trainer.env])
    yield from _claim_names(CLAIMS_PER_NODE, [each.name for each in trainer.resource_claims_per_node])
    for at, claim in enumerate(trainer.resource_claims_per_node):
        if not _OBJECT_NAME.fullmatch(claim.resource_claim_template_name):
            message = "it must be the name of a template in the job's own namespace"
            yield Problem(f"{CLAIMS_PER_NODE}[{at}].resourceClaimTemplateName", message)
    for key, initializer in (("dataset", spec.initializer.dataset), ("model", spec.initializer.model)):
        if initializer:
            names = [each.name for each in initializer.env]
            yield from _repeats(f"spec.initializer.{key}.env", names)
            if initializer.storage_uri and not _URI.fullmatch(initializer.storage_uri):
                yield Problem(f"spec.initializer.{key}.storageUri", "it must be a URI, such as s3://bucket/path")
            if initializer.storage_uri and "STORAGE_URI" in names:
                yield Problem(f"spec.initializer.{key}.env", "STORAGE_URI is already given as storageUri")
    yield from _repeats("spec.runtimePatches", [each.manager for each in spec.runtime_patches], "manager")
    for path, patch in patched_jobs(spec):
        yield from _pod_problems(path, patch)
        if STEP_LABEL in patch.template.metadata.labels:
            yield Problem(f"{path}.template.metadata.labels", f"only the runtime may set {STEP_LABEL}")
        for where, container in containers_of(path, patch):
            yield from _repeats(f"{where}.env", [each.name for each in container.env])
            if container.env and container.name in STEP_CONTAINERS.values():
                instead = "trainer" if container.name == NODE else f"initializer.{container.name.partition('-')[0]}"
                yield Problem(f"{where}.env", f"set the variables of {container.name} in spec.{instead}.env")


def _runtime_problems(spec: RuntimeSpec, data: Json) -> Iterator[Problem]:
    if len(policies := sorted(data.get("mlPolicy", {}).keys() - {"numNodes"})) > 1:
        yield Problem("spec.mlPolicy", f"it must name one framework, not {' and '.join(policies)}")
    if spec.pod_group_policy.coscheduling and spec.pod_group_policy.volcano:
        yield Problem("spec.podGroupPolicy", "it must name coscheduling or volcano, not both")
    root, jobs = "spec.template.spec.replicatedJobs", spec.template.spec.replicated_jobs
    yield from _repeats(root, [job.name for job in jobs])
    steps: list[str] = []
    for at, job in enumerate(jobs):
        path, pod = f"{root}[{at}]", pod_of(job)
        yield from _pod_problems(path, job)
        for where, container in containers_of(path, job):
            yield from dangling_claims(where, job.name, container, [each.name for each in pod.resource_claims])
        if not pod.containers:
            yield Problem(f"{path}.{POD_SPEC}.containers", "it is required")
        if (step := job.template.metadata.labels.get(STEP_LABEL, "")) in STEP_CONTAINERS:
            if step in steps:
                yield Problem(f"{path}.template.metadata.labels", f"another job is already the {step}")
            if job.replicas != 1:
                yield Problem(f"{path}.replicas", f"the {step} must have 1 replica")
            if STEP_CONTAINERS[step] not in [each.name for each in pod.containers]:
                yield Problem(f"{path}.{POD_SPEC}.containers", f"the {step} needs one named {STEP_CONTAINERS[step]}")
            if step == "trainer" and policies and job.template.spec.completion_mode != "Indexed":
                yield Problem(f"{path}.template.spec.completionMode", "nodes get their ranks only if it is Indexed")
            steps.append(step)
    if policies and "trainer" not in steps:
        yield Problem(root, f"the {policies[0]} policy needs a job whose template has the label {STEP_LABEL}=trainer")
    yield from _framework_problems(spec)


def _framework_problems(spec: RuntimeSpec) -> Iterator[Problem]:
    policy, jobs = spec.ml_policy, {job.name: job for job in spec.template.spec.replicated_jobs}
    if policy and policy.mpi:
        workers = jobs.get(NODE)
        if workers and (workers.replicas != 1 or NODE not in [each.name for each in pod_of(workers).containers]):
            yield Problem("spec.mlPolicy.mpi", f"the job {NODE} must have 1 replica, and a container named {NODE}")
        if not (workers or policy.mpi.run_launcher_as_node):
            yield Problem("spec.mlPolicy.mpi", f"it needs a job named {NODE}, or runLauncherAsNode")
    for at, target in enumerate(policy.torch.env_injection.targets if policy and policy.torch else ()):
        job = jobs.get(target.job_name)
        known = [container.name for _, container in containers_of("", job)] if job else []
        for name in (name for name in target.container_names if name not in known):
            message = f"there is no container {name} in a job {target.job_name}"
            yield Problem(f"spec.mlPolicy.torch.envInjection.targets[{at}]", message)


def _pod_problems(job_path: str, job: ReplicatedJobPatch | OpenReplicatedJob) -> Iterator[Problem]:
    pod, path = pod_of(job), f"{job_path}.{POD_SPEC}"
    yield from _repeats(f"{path}.containers", [each.name for each in pod.containers])
    yield from _repeats(f"{path}.initContainers", [each.name for each in pod.init_containers])
    yield from _repeats(f"{path}.volumes", [each.name for each in pod.volumes])
    yield from _claim_names(f"{path}.resourceClaims", [each.name for each in pod.resource_claims])
    for at, claim in enumerate(pod.resource_claims):
        if bool(claim.resource_claim_name) == bool(claim.resource_claim_template_name):
            message = "it must have either resourceClaimName or resourceClaimTemplateName"
            yield Problem(f"{path}.resourceClaims[{at}]", message)
    for where, container in containers_of(job_path, job):
        yield from _repeats(f"{where}.resources.claims", [each.name for each in container.resources.claims])
        yield from _repeats(f"{where}.volumeMounts", [each.mount_path for each in container.volume_mounts], "mountPath")


def _claim_names(path: str, names: list[str]) -> Iterator[Problem]:
    yield from _repeats(path, names)
    for at, name in enumerate(names):
        if not _LABEL.fullmatch(name):
            yield Problem(f"{path}[{at}].name", f"it must be a DNS label: {_LABEL_RULE}")


def _repeats(path: str, names: list[str], key: str = "name") -> Iterator[Problem]:
    seen = set()
    for at, name in enumerate(names):
        if name in seen:
            yield Problem(f"{path}[{at}].{key}", f"{name} is given twice")
        seen.add(name)
