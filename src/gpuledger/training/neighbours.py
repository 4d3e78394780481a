"""What else is installed: the APIs that `train` needs, and upstream's controller, which it must not work beside."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpuledger.cluster.controllers import JobSet
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.times import moment_of
from gpuledger.cluster.trainjobs import GROUP, KINDS
from gpuledger.connect.api_objects import Address, Reader, Reply
from gpuledger.connect.client import StatusError
from gpuledger.runtime.control import Loop

_CRD = Address("apiextensions.k8s.io/v1", "CustomResourceDefinition", Ref("", f"trainjobs.{GROUP}"))
_POD = "runtimePatches.trainingRuntimeSpec.template.spec.replicatedJobs.template.spec.template.spec"
_DRA_FIELDS = {
    "trainer.resourceClaimsPerNode": "resourceClaimsPerNode",
    f"{_POD}.resourceClaims": "resourceClaims in patches",
    f"{_POD}.containers.resources": "container resources in patches",
}
_UPSTREAM_NAMES = ("trainer", "kubeflow-trainer")
# Long enough for clocks that differ, and for upstream's controller to restart.
_LEASE_SECONDS = 60


def start_up_warnings(loop: Loop) -> Iterator[str]:
    if not loop.informer.serves(JobSet):
        yield f"the JobSet API ({JobSet.VERSIONS[0]}) is not installed; no job can start without it"
    if missing := [kind.__name__ for kind in KINDS if not loop.informer.serves(kind)]:
        yield f"the CRDs of {', '.join(missing)} are not installed"
    try:
        reply = Reader(loop.client).get(_CRD)
    except StatusError as error:
        yield f"cannot tell whether the TrainJob CRD has the DRA fields: {error}"
        return
    versions = [each for each in reply.data()["spec"]["versions"] if each["name"] == "v1alpha1"] if reply else []
    for schema in (each["schema"]["openAPIV3Schema"] for each in versions):
        if lacking := [words for path, words in _DRA_FIELDS.items() if not _keeps(schema, f"spec.{path}")]:
            yield (
                f"the installed TrainJob CRD lacks the DRA fields ({', '.join(lacking)}), so the API server drops or "
                "refuses them; install gpuledger's CRDs, or put the claims in the runtime"
            )


def upstream_controller(loop: Loop) -> str:
    """A sign that it runs, or ""."""
    for pod in loop.books.snapshot.pods.values():
        labels = pod.metadata.labels
        if labels.get("app.kubernetes.io/name") in _UPSTREAM_NAMES and not pod.finished:
            part = labels.get("app.kubernetes.io/part-of"), labels.get("app.kubernetes.io/component")
            if part == ("kubeflow", "manager"):
                return f"pod {pod.ref}"
    leases = []
    with suppress(StatusError):
        page = loop.client.get("/apis/coordination.k8s.io/v1/leases", {"fieldSelector": f"metadata.name={GROUP}"})
        leases = Reply(page).data()["items"]
    for lease in leases:
        spec = lease.get("spec", {})
        if spec.get("holderIdentity") and loop.clock() - (moment_of(spec.get("renewTime", "")) or 0) < _LEASE_SECONDS:
            return f"Lease {lease['metadata']['namespace']}/{GROUP}"
    return ""


def _keeps(schema: dict[str, Any], path: str) -> bool:
    for name in path.split("."):
        schema = schema.get("items", schema)
        if name not in schema.get("properties", {}):
            return bool(schema.get("x-kubernetes-preserve-unknown-fields"))
        schema = schema["properties"][name]
    return True
