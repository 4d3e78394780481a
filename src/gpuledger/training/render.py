"""From a TrainJob and its runtime to the objects that run it."""

import hashlib
from typing import NamedTuple

import msgspec

from gpuledger.cluster.controllers import JobSet
from gpuledger.cluster.meta import Metadata
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.trainjobs import API_VERSION, TrainJob
from gpuledger.ledger.demand import Amount, Demand
from gpuledger.training.frameworks import NewSecret, Wiring
from gpuledger.training.gangs import pod_group
from gpuledger.workloads.json_types import Json
from gpuledger.workloads.train_checks import NODE, read_job
from gpuledger.workloads.train_patches import named
from gpuledger.workloads.trainjob import Merged, pod_spec

# On a JobSet: `v1:`, and two digests of the patches that it was made from.
PATCHES_ANNOTATION = "gpuledger/runtime-patches"
# All that JobSet's own webhook lets a suspended JobSet's pods change, beside their labels and annotations.
STEERING_FIELDS = ("nodeSelector", "tolerations", "schedulingGates")


class Rendering(NamedTuple):
    job_set: Json
    # What must exist before it: MPI's hostfile or Flux's scripts, and a PodGroup.
    companions: list[Json]
    secret: NewSecret | None
    processes: str
    # Why its process count is not known yet, or "".
    unknown: str


class Digests(NamedTuple):
    whole: str
    # Of the part that an existing JobSet cannot take in.
    fixed: str

    def __str__(self) -> str:
        return f"v1:{self.whole}:{self.fixed}"

    @classmethod
    def of(cls, job: TrainJob) -> "Digests":
        patches = read_job(job)[1].get("runtimePatches", [])
        templates = [patch.get("trainingRuntimeSpec", {}).get("template", {}) for patch in patches]
        jobs = [job for template in templates for job in template.get("spec", {}).get("replicatedJobs", [])]
        return cls(_digest(templates), _digest([part for job in jobs if (part := _fixed_part(job))]))

    @classmethod
    def on(cls, job_set: JobSet) -> "Digests | None":
        """None where another controller made it."""
        version, *parts = job_set.metadata.annotations.get(PATCHES_ANNOTATION, "").split(":")
        return cls(*parts) if version == "v1" and len(parts) == 2 else None


def render(merged: Merged, demand: Demand) -> Rendering:
    """It uses up `merged`, whose template becomes the JobSet."""
    job, template = merged.job, merged.template
    wiring, group = Wiring(merged, gpus_of_nodes(merged, demand)), pod_group(merged)
    kept = {key: value for key in ("labels", "annotations", "finalizers") if (value := template["metadata"].get(key))}
    kept.setdefault("annotations", {})[PATCHES_ANNOTATION] = str(Digests.of(job))
    job_set = owned(job, JobSet.VERSIONS[0], "JobSet", job.metadata.name)
    job_set["metadata"] |= kept
    job_set["spec"] = template["spec"] | {"suspend": merged.spec.suspend}
    companions = [owned(job, "v1", "ConfigMap", name) | {"data": data} for name, data in wiring.config_maps.items()]
    if group:
        companions.append(owned(job, group["apiVersion"], group["kind"], job.metadata.name) | group)
    return Rendering(job_set, companions, wiring.secret, wiring.processes, wiring.unknown)


def gpus_of_nodes(merged: Merged, demand: Demand) -> list[Amount]:
    """What the `node` container of each of `merged.nodes` gets."""
    amounts = []
    for job in merged.job_set().spec.replicated_jobs:
        if (template := job.template.spec.template) and named(merged.nodes, job.name):
            pod = Pod(metadata=Metadata(namespace=merged.job.metadata.namespace), spec=template.spec)
            amounts += [demand.of_container(pod, each) for each in template.spec.containers if each.name == NODE]
    return amounts


def owned(job: TrainJob, api_version: str, kind: str, name: str) -> Json:
    """The head of an object that goes when the job does. A job in a manifest has no UID to name."""
    metadata: Json = {"name": name, "namespace": job.metadata.namespace}
    if uid := job.metadata.uid:
        owner = {"apiVersion": API_VERSION, "kind": job.kind, "name": job.metadata.name, "uid": uid}
        metadata["ownerReferences"] = [owner | {"controller": True, "blockOwnerDeletion": True}]
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def steering_patch(current: Json, wanted: Json) -> list[Json]:
    """The JSON patch that gives a suspended JobSet the labels and steering of a new rendering, and leaves the rest."""
    changes = [_put("/metadata/resourceVersion", current["metadata"]["resourceVersion"])]
    for key in ("labels", "annotations"):
        changes.append(_put(f"/metadata/{key}", current["metadata"].get(key, {}) | wanted["metadata"].get(key, {})))
    for at, old in enumerate(current["spec"]["replicatedJobs"]):
        if new := named(wanted["spec"]["replicatedJobs"], old["name"]):
            path = f"/spec/replicatedJobs/{at}/template/spec/template"
            changes.append(_put(f"{path}/metadata", new["template"]["spec"]["template"].get("metadata", {})))
            for key in STEERING_FIELDS:
                if key in pod_spec(new):
                    changes.append(_put(f"{path}/spec/{key}", pod_spec(new)[key]))
                elif key in pod_spec(old):
                    changes.append({"op": "remove", "path": f"{path}/spec/{key}"})
    return [*changes, _put("/spec/suspend", False)]


def _put(path: str, value: object) -> Json:
    return {"op": "add", "path": path, "value": value}


def _fixed_part(job: Json) -> Json | None:
    template = job.get("template", {})
    pod = template.get("spec", {}).get("template", {}).get("spec", {})
    fields = {key: value for key, value in pod.items() if key not in STEERING_FIELDS}
    fields |= {f"metadata.{key}": value for key, value in template.get("metadata", {}).items()}
    return {job["name"]: fields} if any(value not in ({}, []) for value in fields.values()) else None


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
