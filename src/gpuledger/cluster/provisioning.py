"""ProvisioningRequests, with which a queue asks for room for pods that do not exist yet, and their PodTemplates."""

from collections.abc import Mapping
from typing import ClassVar

from gpuledger.cluster.controllers import Count, DetailedCondition
from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.pods import Pod, PodTemplate
from gpuledger.cluster.storage import Named

GROUP = "autoscaling.x-k8s.io"
CHECK_CAPACITY = f"check-capacity.{GROUP}"
ATOMIC_SCALE_UP = f"best-effort-atomic-scale-up.{GROUP}"
REQUIRED_TOPOLOGY_ANNOTATION = "kueue.x-k8s.io/podset-required-topology"
_CONSUMES = (f"{GROUP}/consume-provisioning-request", "cluster-autoscaler.kubernetes.io/consume-provisioning-request")


class PodTemplateObject(Object, frozen=True, kw_only=True, tag="PodTemplate"):
    template: PodTemplate | None = None


class RequestedPods(Part, frozen=True):
    pod_template_ref: Named = Named()
    count: Count = 0


class ProvisioningSpec(Part, frozen=True):
    provisioning_class_name: str = ""
    parameters: Mapping[str, str] = EMPTY
    pod_sets: tuple[RequestedPods, ...] = ()


class ProvisioningStatus(Part, frozen=True):
    conditions: tuple[DetailedCondition, ...] = ()


class ProvisioningRequest(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = (f"{GROUP}/v1", f"{GROUP}/v1beta1")

    spec: ProvisioningSpec = ProvisioningSpec()
    status: ProvisioningStatus = ProvisioningStatus()

    def condition(self, type_: str) -> DetailedCondition | None:
        return next((each for each in self.status.conditions if each.type == type_), None)

    def holds(self, type_: str) -> bool:
        return (found := self.condition(type_)) is not None and found.is_true


def request_consumed_by(pod: Pod) -> str | None:
    """The name of the request, in the pod's namespace."""
    notes = pod.metadata.annotations
    return notes.get(_CONSUMES[0], notes.get(_CONSUMES[1]))


KINDS: tuple[type[Object], ...] = (ProvisioningRequest, PodTemplateObject)
ANNOTATIONS = (*_CONSUMES, REQUIRED_TOPOLOGY_ANNOTATION)
