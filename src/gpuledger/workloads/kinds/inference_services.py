"""KServe's InferenceServices: each component at its minimum, with the model's container laid over its runtime's."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from gpuledger.cluster.kserve import (
    FRAMEWORKS,
    ClusterServingRuntime,
    InferenceService,
    ModelContainer,
    ModelFormat,
    ServingComponent,
    ServingRuntime,
    ServingRuntimeSpec,
    ServingWorkers,
)
from gpuledger.cluster.pods import Container, PodSpec
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.workloads.kinds.base import Role, Rollout, UnknownPodsError, WorkloadKind, as_one, role_of
from gpuledger.workloads.overlay import container_of, overlay

STOP = "serving.kserve.io/stop"
_MAIN = "kserve-container"
# KServe's default for a container that states nothing, and what its stock runtimes have.
_DEFAULT = container_of(_MAIN, {}, {"cpu": "1", "memory": "2Gi"})


class InferenceServices(WorkloadKind):
    types = (InferenceService,)
    needs = (ServingRuntime, ClusterServingRuntime)
    gang_covers = "replica"

    def roles(self, obj: InferenceService, snapshot: Snapshot) -> tuple[int, list[Role]]:
        spec, notes = obj.spec, obj.metadata.annotations
        if spec.predictor is None:
            raise InputError(f"InferenceService {obj.ref} has no predictor")
        if notes.get("serving.kserve.io/deploymentMode") == "ModelMesh":
            raise UnknownPodsError("ModelMesh serves it from pods that it shares with other models")
        components = {"predictor": spec.predictor, "transformer": spec.transformer, "explainer": spec.explainer}
        components |= {f"canary-{at}": each.predictor for at, each in enumerate(spec.canary)}
        # One that may scale to zero still needs a replica to serve anything.
        replicas, roles = as_one(
            [(max(1, it.min_replicas), _roles(obj, name, it, snapshot)) for name, it in components.items() if it]
        )
        return 0 if notes.get(STOP) == "true" else replicas, roles

    def rollout(self, obj: InferenceService, replicas: int) -> Rollout:
        """As a Deployment's defaults, or else as Knative, which starts a whole revision beside the last."""
        if obj.metadata.annotations.get("serving.kserve.io/deploymentMode") in ("RawDeployment", "Standard"):
            return Rollout(math.ceil(replicas / 4), replicas // 4)
        return Rollout(replicas, 0)


def _roles(obj: InferenceService, name: str, component: ServingComponent, snapshot: Snapshot) -> list[Role]:
    labels = {**obj.metadata.labels, **component.labels, "serving.kserve.io/inferenceservice": obj.metadata.name}
    notes = {**obj.metadata.annotations, **component.annotations}
    model, runtime = _model(component), None
    spec = overlay(PodSpec(), component)
    if model:
        runtime = _runtime(obj, model, snapshot, is_multi_node=component.worker_spec is not None)
        main = replace(overlay(Container(), model), name=_MAIN)
        spec = replace(spec, containers=(main, *spec.containers))
        if runtime:
            spec = overlay(overlay(PodSpec(), runtime), spec)
        elif not (spec.names_extended_resource() or spec.resource_claims):
            wanted = model.runtime or f"for {model.model_format.name or 'its model'}"
            raise UnknownPodsError(f"it names no GPU itself, and the ServingRuntime {wanted} was not found")
    elif component.art:
        spec = replace(spec, containers=(component.art, *spec.containers))
    if not spec.containers:
        raise UnknownPodsError(f"its {name} has neither a model of a known framework nor containers")
    spec = replace(spec, containers=(_with_defaults(spec.containers[0]), *spec.containers[1:]))
    spec = _on_accelerator(spec, notes)
    if component.worker_spec is None:
        return [role_of(obj, name, spec, 1, labels, notes)]
    if runtime is None or runtime.worker_spec is None:
        raise UnknownPodsError("how it spreads over nodes depends on a multi-node ServingRuntime, which was not found")
    head, worker, workers = _over_nodes(spec, overlay(runtime.worker_spec, component.worker_spec), runtime)
    head, worker = _on_accelerator(head, notes), _on_accelerator(worker, notes)
    return [role_of(obj, name, head, 1, labels, notes), role_of(obj, f"{name}-worker", worker, workers, labels, notes)]


def _on_accelerator(spec: PodSpec, notes: Mapping[str, str]) -> PodSpec:
    """KServe's webhook turns this annotation into a selector, for a pod with NVIDIA's GPUs."""
    model = notes.get("serving.kserve.io/gke-accelerator")
    if model is None or not any("nvidia.com/gpu" in each.resources.limits for each in spec.containers):
        return spec
    return replace(spec, node_selector={**spec.node_selector, "cloud.google.com/gke-accelerator": model})


def _with_defaults(container: Container) -> Container:
    absent = {key: each for key, each in _DEFAULT.resources.limits.items() if key not in container.requests}
    return replace(container, resources=replace(container.resources, limits={**absent, **container.resources.limits}))


def _model(component: ServingComponent) -> ModelContainer | None:
    for framework in FRAMEWORKS:
        if found := getattr(component, framework):
            return overlay(ModelContainer(model_format=ModelFormat(framework)), found)
    return component.model


def _runtime(
    obj: InferenceService, model: ModelContainer, snapshot: Snapshot, *, is_multi_node: bool
) -> ServingRuntimeSpec | None:
    """The namespace's runtimes come before the cluster's, then the format's priority, then the newest."""
    own = [each for each in snapshot.table(ServingRuntime).values() if each.ref.namespace == obj.ref.namespace]
    runtimes = [*own, *snapshot.table(ClusterServingRuntime).values()]
    if model.runtime:
        return next((each.spec for each in runtimes if each.metadata.name == model.runtime), None)
    wanted = model.model_format
    offers = [
        ((each.NAMESPACED, offered.priority, each.metadata.creation_timestamp), each.spec)
        for each in sorted(runtimes, key=lambda each: each.ref)
        if not (each.spec.disabled or each.spec.multi_model) and bool(each.spec.worker_spec) == is_multi_node
        for offered in each.spec.supported_model_formats
        if offered.auto_select and offered.name == wanted.name and wanted.version in ("", offered.version)
    ]
    return max(offers, key=lambda offer: offer[0])[1] if offers else None


def _over_nodes(head: PodSpec, workers: ServingWorkers, runtime: ServingRuntimeSpec) -> tuple[PodSpec, PodSpec, int]:
    """KServe sets the GPUs of the head and of each worker, and the number of workers, from the parallel sizes."""
    worker = overlay(PodSpec(), workers)
    stated = [each.containers[0].requests if each.containers else {} for each in (head, worker)]
    names = {name for each in stated for name in each if name.endswith("/gpu")}
    if len(names) != 1 or not worker.containers:
        raise UnknownPodsError("it has workers, and its containers do not name the one GPU resource that they use")
    resource, tensor, pipeline = names.pop(), workers.tensor_parallel_size or 1, workers.pipeline_parallel_size or 1
    on_head, on_worker = (int(each[resource].value) if resource in each else 0 for each in stated)
    total = tensor * pipeline
    if runtime.annotations.get("multinode/executor-backend") == "mp":
        on_head, on_worker, count = tensor, tensor, pipeline - 1
    elif not on_worker:
        on_head, on_worker = on_head or 1, 1
        count = max(0, total - on_head)
    elif max(on_head, on_worker) >= total:
        on_head, count = total, 0
    else:
        count = math.ceil(total / on_worker) - 1
        on_head = on_head or total - count * on_worker

    def given(spec: PodSpec, gpus: int) -> PodSpec:
        amount, first = {resource: Quantity.of(gpus)}, spec.containers[0]
        resources = overlay(first.resources, replace(first.resources, limits=amount, requests=amount))
        return replace(spec, containers=(replace(first, resources=resources), *spec.containers[1:]))

    return given(head, on_head), given(worker, on_worker), count
