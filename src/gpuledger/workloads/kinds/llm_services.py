"""KServe's LLMInferenceServices: decode and prefill, each a Deployment or, with a worker, a LeaderWorkerSet."""

from gpuledger.cluster.kserve import LLMInferenceService, LLMInferenceServiceConfig, LlmServiceSpec, LlmWorkload
from gpuledger.cluster.pods import PodSpec
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.workloads.kinds.base import Role, UnknownPodsError, WorkloadKind, as_one, role_of
from gpuledger.workloads.kinds.inference_services import STOP
from gpuledger.workloads.overlay import overlay


class LlmServices(WorkloadKind):
    types = (LLMInferenceService,)
    needs = (LLMInferenceServiceConfig,)
    gang_covers = "replica"

    def roles(self, obj: LLMInferenceService, snapshot: Snapshot) -> tuple[int, list[Role]]:
        spec = LlmServiceSpec()
        for base in obj.spec.base_refs:
            spec = overlay(spec, _config(obj, base.name, snapshot).spec)
        spec = overlay(spec, obj.spec)
        stages = {"decode": spec, "prefill": spec.prefill}
        replicas, roles = as_one([_stage(obj, name, stage) for name, stage in stages.items() if stage])
        return 0 if obj.metadata.annotations.get(STOP) == "true" else replicas, roles


def _config(obj: LLMInferenceService, name: str, snapshot: Snapshot) -> LLMInferenceServiceConfig:
    """One of its own namespace, or else of KServe's, which is known only where no other has that name."""
    named = [each for each in snapshot.table(LLMInferenceServiceConfig).values() if each.metadata.name == name]
    found = [each for each in named if each.ref.namespace == obj.ref.namespace] or named
    if len(found) != 1:
        problem = "is in several other namespaces" if found else "was not found"
        raise UnknownPodsError(f"its LLMInferenceServiceConfig {name} {problem}")
    return found[0]


def _stage(obj: LLMInferenceService, name: str, stage: LlmWorkload) -> tuple[int, list[Role]]:
    if stage.template is None:
        raise UnknownPodsError(f"its {name} pods have no template, so KServe's presets decide what they ask for")
    replicas = stage.replicas if stage.replicas is not None else stage.scaling.min_replicas or 1
    sizes = stage.parallelism
    size = (sizes.data or 1) // (sizes.data_local or 1) if sizes.data or sizes.data_local else sizes.pipeline

    def pods(suffix: str, spec: PodSpec, count: int) -> Role:
        labels = {**stage.labels, "app.kubernetes.io/name": obj.metadata.name}
        return role_of(obj, name + suffix, spec, count, labels, stage.annotations)

    workers = [pods("-worker", stage.worker, max(1, size) - 1)] if stage.worker else []
    return replicas, [pods("", stage.template, 1), *workers]
