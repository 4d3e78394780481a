"""The rules that depend on how gpuledger is set up, or on what a job was before: the feature gate, and updates."""

from collections.abc import Iterator, Mapping

from gpuledger.cluster.claims import ResourceClaimTemplate
from gpuledger.cluster.controllers import JobSet
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.trainjobs import Runtime, TrainJob
from gpuledger.errors import InputError
from gpuledger.training.frameworks import refuse_misuse
from gpuledger.training.render import STEERING_FIELDS
from gpuledger.workloads.json_types import Json
from gpuledger.workloads.train_checks import CLAIMS_PER_NODE, POD_SPEC, containers_of, patched_jobs, pod_of
from gpuledger.workloads.train_specs import Problem, TrainJobSpec, refuse
from gpuledger.workloads.trainjob import Merged

GATE_NAMES = ("DynamicResourceAllocation", "TrainJobDynamicResourceAllocation")
_FIXED_FIELDS = ("runtimeRef", "trainer", "initializer", "activeDeadlineSeconds", "managedBy")


def allows_dra(feature_gates: str) -> bool:
    """From the text of `--feature-gates`."""
    values = set()
    for setting in filter(None, map(str.strip, feature_gates.split(","))):
        name, _, value = (part.strip() for part in setting.partition("="))
        if name not in GATE_NAMES or value.lower() not in ("true", "false"):
            raise InputError(f"--feature-gates: {setting!r} is not {GATE_NAMES[0]}=true or {GATE_NAMES[0]}=false")
        values.add(value.lower() == "true")
    if len(values) > 1:
        raise InputError(f"--feature-gates: {GATE_NAMES[0]} is set to both true and false")
    return all(values)


def merge_checked(job: TrainJob, runtime: Runtime, templates: Mapping[Ref, ResourceClaimTemplate]) -> Merged:
    merged = Merged(job, runtime, templates)
    refuse_misuse(merged)
    return merged


def dra_fields(spec: TrainJobSpec) -> list[str]:
    paths = [CLAIMS_PER_NODE] if spec.trainer.resource_claims_per_node else []
    for path, patch in patched_jobs(spec):
        paths += [f"{path}.{POD_SPEC}.resourceClaims"] if pod_of(patch).resource_claims else []
        paths += [f"{where}.resources.claims" for where, each in containers_of(path, patch) if each.resources.claims]
    return paths


def refuse_dra(spec: TrainJobSpec) -> None:
    refuse(Problem(path, f"it needs the feature gate {GATE_NAMES[0]}, which is off") for path in dra_fields(spec))


def update_problems(old: Json, new: Json, job_set: JobSet | None) -> Iterator[Problem]:
    """Of two valid specs, as plain data."""
    yield from (Problem(f"spec.{key}", "it cannot be changed") for key in _FIXED_FIELDS if old.get(key) != new.get(key))
    before, after = _patched_fields(old), _patched_fields(new)
    for place, (path, value) in after.items():
        if place in before and before[place][1] != value:
            yield Problem(path, "it cannot be changed once it is set")
    if _without_times(old) == _without_times(new) or job_set is None:
        return
    if not (old.get("suspend") or new.get("suspend")):
        yield Problem("spec.runtimePatches", "they can be changed only while the job is suspended")
    elif active := [each.name for each in job_set.status.replicated_jobs_status if each.active]:
        yield Problem("spec.runtimePatches", f"they can be changed only once the job {active[0]} has stopped")


def _without_times(spec: Json) -> list[Json]:
    return [patch | {"time": ""} for patch in spec.get("runtimePatches", [])]


def _patched_fields(spec: Json) -> dict[tuple[str, str, str], tuple[str, object]]:
    """Those that are fixed once set: by manager, job and field, the path and the value."""
    found = {}
    for number, patch in enumerate(spec.get("runtimePatches", [])):
        jobs = patch.get("trainingRuntimeSpec", {}).get("template", {}).get("spec", {}).get("replicatedJobs", [])
        for at, job in enumerate(jobs):
            path = f"spec.runtimePatches[{number}].trainingRuntimeSpec.template.spec.replicatedJobs[{at}].{POD_SPEC}"
            for key, value in job.get("template", {}).get("spec", {}).get("template", {}).get("spec", {}).items():
                if key not in (*STEERING_FIELDS, "affinity"):
                    found[patch["manager"], job["name"], key] = f"{path}.{key}", value
    return found
