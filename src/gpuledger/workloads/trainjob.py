"""The pods that a TrainJob stands for: its runtime's template, then its patches, then its own fields.

This is all of rendering that needs no count of GPUs. `training` adds the frameworks' variables and the gang.
"""

import copy
from collections.abc import Iterator, Mapping

from gpuledger.cluster.claims import ResourceClaimTemplate
from gpuledger.cluster.controllers import JobSet, JobSetSpec
from gpuledger.cluster.meta import Metadata, Ref
from gpuledger.cluster.quantity import parse_quantity
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.trainjobs import GROUP, RUNTIME_KINDS, Runtime, TrainJob
from gpuledger.workloads.json_types import Json
from gpuledger.workloads.shapes import WorkloadShape, shape_of
from gpuledger.workloads.train_checks import (
    NODE,
    STEP_CONTAINERS,
    STEP_LABEL,
    containers_of,
    dangling_claims,
    patched_jobs,
    read_job,
    read_runtime,
)
from gpuledger.workloads.train_patches import merge, named, put_entries
from gpuledger.workloads.train_specs import (
    InvalidError,
    MlPolicy,
    Problem,
    RuntimeRef,
    RuntimeSpec,
    Trainer,
    UnsupportedError,
    refuse,
    typed,
)

RENDEZVOUS_PORT = 29500


def runtime_named(job: TrainJob, ref: RuntimeRef) -> tuple[type[Runtime], Ref]:
    kind = next((each for each in RUNTIME_KINDS if (GROUP, each.__name__) == (ref.api_group, ref.kind)), None)
    if kind is None:
        raise UnsupportedError(Problem("spec.runtimeRef", f"{ref.kind}.{ref.api_group} is not a kind of runtime"))
    return kind, Ref(job.metadata.namespace if kind.NAMESPACED else "", ref.name)


def stored_runtime(snapshot: Snapshot, kind: type[Runtime], ref: Ref) -> Runtime | None:
    return snapshot.table(kind).get(ref if kind.NAMESPACED else ref.name)


def no_such_runtime(kind: type[Runtime], ref: Ref) -> InvalidError:
    return InvalidError(Problem("spec.runtimeRef.name", f"{kind.__name__} {ref} was not found"))


def runtime_of(snapshot: Snapshot, job: TrainJob) -> Runtime:
    """Raises InvalidError."""
    kind, ref = runtime_named(job, read_job(job)[0].runtime_ref)
    if runtime := stored_runtime(snapshot, kind, ref):
        return runtime
    raise no_such_runtime(kind, ref)


def pod_spec(job: Json) -> Json:
    """Of a replicated job."""
    spec: Json = job["template"]["spec"]["template"]["spec"]
    return spec


def container_of(job: Json, name: str = NODE) -> Json:
    """One that the checks have shown to be there."""
    found = named(pod_spec(job)["containers"] + pod_spec(job).get("initContainers", []), name)
    assert found is not None
    return found


def pods_in(job: Json) -> int:
    return int(job["template"]["spec"].get("parallelism", 1))


class Merged:
    """A job laid over its runtime. Raises InvalidError where they do not go together."""

    def __init__(self, job: TrainJob, runtime: Runtime, templates: Mapping[Ref, ResourceClaimTemplate]) -> None:
        self.job = job
        self.spec, data = read_job(job)
        self.runtime, runtime_data = self._read(runtime)
        self.policy = self.runtime.ml_policy or MlPolicy()
        # What the user should know, although the job may run.
        self.warnings: list[str] = []
        # The JobSet's `metadata` and `spec`.
        self.template: Json = {"metadata": {}} | runtime_data["template"]
        self.jobs: list[Json] = self.template["spec"]["replicatedJobs"]
        self.steps = {job["template"].get("metadata", {}).get("labels", {}).get(STEP_LABEL): job for job in self.jobs}
        self.trainer = self.steps.get("trainer")
        # The replicated jobs whose pods are the job's nodes, in the JobSet's order.
        self.nodes = self._find_nodes()
        self._templates = templates

        refuse(self._missing_targets())
        for patch in data.get("runtimePatches", []):
            merge(self.template, patch.get("trainingRuntimeSpec", {}).get("template", {}))
        if self.trainer:
            self._set_counts(self.trainer)
            self._set_trainer(self.trainer, data.get("trainer", {}))
        for key, settings in data.get("initializer", {}).items():
            self._set_initializer(f"{key}-initializer", settings)
        refuse((*self._dangling_claims(), *self._impossible_amounts(), *self._long_names()))
        try:
            self._job_set_spec = typed(self.template["spec"], JobSetSpec, "template.spec")
        except InvalidError as error:
            raise InvalidError(Problem("spec.runtimePatches", f"the patched runtime is invalid: {error}")) from error

    def job_set(self) -> JobSet:
        """As far as counting and placement read one. Its queue and topology may come from the job, its top owner."""
        own, made = self.job.metadata, self.template["metadata"]
        notes = {
            **made.get("annotations", {}),
            **{k: v for k, v in own.annotations.items() if k.startswith("kai.scheduler/")},
        }
        metadata = Metadata(own.name, own.namespace, labels={**made.get("labels", {}), **own.labels}, annotations=notes)
        return JobSet(metadata=metadata, spec=self._job_set_spec)

    def shape(self) -> WorkloadShape:
        shape = shape_of(self.job_set())
        assert shape is not None
        return shape._replace(kind=self.job.kind)

    def _read(self, runtime: Runtime) -> tuple[RuntimeSpec, Json]:
        try:
            return read_runtime(runtime)
        except InvalidError as error:
            message = f"{runtime.kind} {runtime.ref} is invalid: {error.problems[0]}"
            raise InvalidError(Problem("spec.runtimeRef", message)) from error

    def _find_nodes(self) -> list[Json]:
        if not (mpi := self.policy.mpi):
            return [self.trainer] if self.trainer else []
        return [job for job in self.jobs if job["name"] == NODE or (job is self.trainer and mpi.run_launcher_as_node)]

    def _missing_targets(self) -> Iterator[Problem]:
        given = {
            "trainer": ("spec.trainer", self.spec.trainer != Trainer()),
            "dataset-initializer": ("spec.initializer.dataset", self.spec.initializer.dataset),
            "model-initializer": ("spec.initializer.model", self.spec.initializer.model),
        }
        for step, (path, is_given) in given.items():
            if is_given and step not in self.steps:
                yield Problem(path, f"the runtime has no job with the label {STEP_LABEL}={step}")
        for path, patch in patched_jobs(self.spec):
            job = named(self.jobs, patch.name)
            if job is None:
                names = ", ".join(each["name"] for each in self.jobs)
                yield Problem(f"{path}.name", f"the runtime has no job {patch.name}; it has {names}")
                continue
            for where, container in containers_of(path, patch):
                key = where.rpartition(".")[2].partition("[")[0]
                if not named(pod_spec(job).get(key, []), container.name):
                    yield Problem(f"{where}.name", f"the runtime's job {patch.name} has no {container.name} in {key}")

    def _set_counts(self, trainer: Json) -> None:
        count = self.spec.trainer.num_nodes
        if count is None:
            if not self.runtime.ml_policy:
                return
            count = self.policy.num_nodes
        workers = named(self.jobs, NODE) if self.policy.mpi else trainer
        if workers is None:
            if count != 1:
                raise InvalidError(Problem("spec.trainer.numNodes", f"it must be 1: the runtime has no job {NODE}"))
            return
        if len(self.nodes) > 1:
            if count < 2:
                self.warnings.append(f"numNodes is {count}, but this runtime's launcher and one worker are both nodes")
            count = max(count - 1, 1)
        job_spec = workers["template"]["spec"]
        if self.spec.trainer.num_nodes is None and job_spec.get("parallelism", count) != count:
            self.warnings.append(f"the runtime's numNodes replaces the parallelism of its job {workers['name']}")
        job_spec |= {"parallelism": count, "completions": count}

    def _set_trainer(self, trainer: Json, settings: Json) -> None:
        main = container_of(trainer)
        main |= {key: settings[key] for key in ("image", "command", "args") if key in settings}
        put_entries(main, "env", settings.get("env", []))
        if self.policy.torch or self.policy.jax or self.policy.xgboost:
            ports = main.setdefault("ports", [])
            ports += [] if named(ports, RENDEZVOUS_PORT, "containerPort") else [{"containerPort": RENDEZVOUS_PORT}]
        for job in self.nodes:
            container, own = container_of(job), copy.deepcopy(settings)
            put_entries(container, "env", own.get("env", []))
            for key, amounts in own.get("resourcesPerNode", {}).items():
                if amounts:
                    container.setdefault("resources", {}).setdefault(key, {}).update(amounts)
            self._set_claims(job, own.get("resourceClaimsPerNode", []))
            if "image" in own and container.get("image") != own["image"]:
                self.warnings.append("spec.trainer.image is the launcher's; MPI workers keep the runtime's image")

    def _set_claims(self, job: Json, claims: list[Json]) -> None:
        if not claims:
            return
        put_entries(pod_spec(job), "resourceClaims", claims)
        resources = container_of(job).setdefault("resources", {})
        others = {each["name"]: each for each in resources.get("claims", [])}
        first = [others.pop(claim["name"], {"name": claim["name"]}) for claim in claims]
        for entry, claim in zip(first, claims, strict=True):
            template = self._templates.get(Ref(self.job.metadata.namespace, claim["resourceClaimTemplateName"]))
            if template and "request" in entry and not has_request(template, entry["request"]):
                self.warnings.append(
                    f"template {template.metadata.name} has no request {entry.pop('request')}, "
                    f"so the container {NODE} gets all of the claim {claim['name']}"
                )
        resources["claims"] = [*first, *others.values()]

    def _set_initializer(self, step: str, settings: Json) -> None:
        container = container_of(self.steps[step], STEP_CONTAINERS[step])
        uri = [{"name": "STORAGE_URI", "value": settings["storageUri"]}] if settings.get("storageUri") else []
        put_entries(container, "env", uri + settings.get("env", []))
        if "secretRef" in settings:
            container.setdefault("envFrom", []).append({"secretRef": settings["secretRef"]})

    def _dangling_claims(self) -> Iterator[Problem]:
        """The runtime's own were checked with it, and no patch can take a pod's claim away."""
        jobs = {job["name"]: job for job in self.jobs}
        last = {
            (patch.name, container.name): (where, container)
            for path, patch in patched_jobs(self.spec)
            for where, container in containers_of(path, patch)
            if container.resources.claims
        }
        for (name, _), (where, container) in last.items():
            # A later patch may have emptied the list.
            if container_of(jobs[name], container.name)["resources"]["claims"]:
                declared = [each["name"] for each in pod_spec(jobs[name]).get("resourceClaims", [])]
                yield from dangling_claims(where, name, container, declared)

    def _impossible_amounts(self) -> Iterator[Problem]:
        """Kubernetes would accept the JobSet, and then refuse its Jobs where nobody looks."""
        for job in self.jobs:
            for container in pod_spec(job)["containers"] + pod_spec(job).get("initContainers", []):
                resources = container.get("resources", {})
                requests, limits = resources.get("requests", {}), resources.get("limits", {})
                for name in requests | limits:
                    if fault := _fault_in(name, requests.get(name), limits.get(name)):
                        message = f"{name} of container {container['name']} in job {job['name']} {fault}"
                        yield Problem(self._source_of(job, container["name"], name), message)

    def _source_of(self, job: Json, container: str, resource: str) -> str:
        """The path of what had the last word on a resource."""
        sources = [
            (f"{where}.resources", each.resources)
            for path, patch in patched_jobs(self.spec)
            for where, each in containers_of(path, patch)
            if (patch.name, each.name) == (job["name"], container)
        ]
        if container == NODE and job in self.nodes:
            sources.append(("spec.trainer.resourcesPerNode", self.spec.trainer.resources_per_node))
        paths = [path for path, each in sources if resource in each.requests or resource in each.limits]
        return paths[-1] if paths else "spec.runtimeRef"

    def _long_names(self) -> Iterator[Problem]:
        for job in self.jobs:
            last_job, last_pod = job.get("replicas", 1) - 1, job["template"]["spec"].get("completions", 1) - 1
            longest = f"{self.job.metadata.name}-{job['name']}-{max(0, last_job)}-{max(0, last_pod)}-xxxxx"
            if len(longest) > 63:
                yield Problem("metadata.name", f"it is {len(longest) - 63} too long for pod names such as {longest}")
                return


def has_request(template: ResourceClaimTemplate, name: str) -> bool:
    return any(request.name == name.partition("/")[0] for request in template.spec.spec.devices.requests)


def _fault_in(resource: str, request: str | None, limit: str | None) -> str:
    asked, most = (None if text is None else parse_quantity(text) for text in (request, limit))
    domain, slash, _ = resource.partition("/")
    if slash and not domain.endswith("kubernetes.io"):
        if most is None:
            return "has a request and no limit"
        if asked not in (None, most):
            return f"has the request {request} and the limit {limit}, which must be equal"
        if most != int(most):
            return "must be a whole number"
    if asked is not None and most is not None and asked > most:
        return f"has the request {request}, which is above its limit of {limit}"
    return ""
