"""ProvisioningRequests: which wait for an answer, which hold room, and the condition that each is to get."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.controllers import DetailedCondition
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.provisioning import (
    ATOMIC_SCALE_UP,
    CHECK_CAPACITY,
    REQUIRED_TOPOLOGY_ANNOTATION,
    PodTemplateObject,
    ProvisioningRequest,
    request_consumed_by,
)
from gpuledger.cluster.times import moment_of, timestamp
from gpuledger.nodes.plan import RequestRow
from gpuledger.nodes.situation import Situation
from gpuledger.simulation.requests import GangRequest
from gpuledger.workloads.gangs import NewPod
from gpuledger.workloads.kinds.base import role

# These two are Cluster Autoscaler's.
_BOOKING_SECONDS, _EXPIRY_SECONDS = 600, 7 * 86400
# Templates and requests come through different watches.
_TEMPLATE_WAIT_SECONDS = 120
MAX_PODS = 16_384
_WAITING = "WaitingForNodes"


class OpenRequest(NamedTuple):
    object: ProvisioningRequest
    gang: GangRequest

    @property
    def may_buy(self) -> bool:
        return self.object.spec.provisioning_class_name == ATOMIC_SCALE_UP

    @property
    def awaits_nodes(self) -> bool:
        return (found := self.object.condition("Provisioned")) is not None and found.reason == _WAITING


class Provisioning:
    def __init__(self, situation: Situation) -> None:
        self._snapshot, self._now = situation.snapshot, situation.now
        # The oldest first.
        self.open: list[OpenRequest] = []
        # By request, pods that stand for the consumers that are yet to be bound.
        self.booked: dict[Ref, GangRequest] = {}
        self._conditions: dict[Ref, tuple[ProvisioningRequest, DetailedCondition]] = {}
        is_enabled = situation.settings.enable_provisioning_requests
        requests = self._snapshot.table(ProvisioningRequest).values() if is_enabled else ()
        for request in sorted(requests, key=lambda each: (each.metadata.creation_timestamp, each.ref)):
            spec, is_over = request.spec, request.holds("Failed") or request.holds("BookingExpired")
            is_ours = spec.provisioning_class_name == ATOMIC_SCALE_UP or (
                spec.provisioning_class_name == CHECK_CAPACITY and not spec.parameters.get("processorInstance")
            )
            if is_ours and not (is_over or request.metadata.deletion_timestamp):
                (self._book if request.holds("Provisioned") else self._open)(request)

    def grant(self, request: OpenRequest) -> None:
        reason = "CapacityIsProvisioned" if request.awaits_nodes else "CapacityIsFound"
        self._set(request.object, "Provisioned", True, reason, "All its pods fit on nodes that are ready.")

    def await_nodes(self, request: OpenRequest) -> None:
        """Cluster Autoscaler says Provisioned here already, which would start a gang whose nodes may never come."""
        self._set(request.object, "Provisioned", False, _WAITING, "Its pods fit once new nodes are ready.")

    def deny(self, request: OpenRequest, why: str) -> None:
        is_final = not request.may_buy and request.object.spec.parameters.get("noRetry") == "true"
        self._set(request.object, "Failed" if is_final else "Provisioned", is_final, "CapacityIsNotFound", why)

    def doubt(self, request: OpenRequest, why: str) -> None:
        self._set(request.object, "Provisioned", False, "FailedToCheckCapacity", f"{why[0].upper()}{why[1:]}.")

    def rows(self) -> list[RequestRow]:
        return [
            RequestRow(str(ref), each.type, each.is_true, each.reason, each.message)
            for ref, (_, each) in sorted(self._conditions.items())
        ]

    def changes(self) -> list[tuple[ProvisioningRequest, DetailedCondition]]:
        return [(request, new) for request, new in self._conditions.values() if new != request.condition(new.type)]

    def _set(self, request: ProvisioningRequest, type_: str, status: bool, reason: str, message: str) -> None:
        old = request.condition(type_)
        since = old.last_transition_time if old and old.is_true == status else timestamp(self._now)
        self._conditions[request.ref] = request, DetailedCondition(type_, str(status), reason, message, since)

    def _open(self, request: ProvisioningRequest) -> None:
        age = self._now - (moment_of(request.metadata.creation_timestamp) or self._now)
        if age > _EXPIRY_SECONDS:
            self._set(request, "Failed", True, "Expired", "It was not provisioned within seven days.")
            return
        try:
            self.open.append(OpenRequest(request, self._gang(request)))
        except (LookupError, ValueError) as error:
            is_unread = self._snapshot.lacks("PodTemplateObject", namespace=request.metadata.namespace)
            is_final = isinstance(error, ValueError) or (age > _TEMPLATE_WAIT_SECONDS and not is_unread)
            self._set(request, "Failed" if is_final else "Provisioned", is_final, "FailedToCreatePods", str(error))

    def _book(self, request: ProvisioningRequest) -> None:
        granted = request.condition("Provisioned")
        assert granted is not None
        if self._now >= (moment_of(granted.last_transition_time) or 0) + _BOOKING_SECONDS:
            message = "Its room was kept for ten minutes."
            self._set(request, "BookingExpired", True, "CapacityReservationTimeExpired", message)
            return
        namespace, name = request.ref
        others = self._snapshot.pods_by_namespace[namespace]
        bound = [pod for pod in others if pod.spec.node_name and request_consumed_by(pod) == name]
        if len(bound) >= sum(each.count for each in request.spec.pod_sets):
            self._set(request, "BookingExpired", True, "CapacityBookingConsumed", "All its pods have been bound.")
            return
        self._conditions[request.ref] = request, granted
        try:
            sets = self._pod_sets(request)
        except (LookupError, ValueError):
            return
        bound_on: list[set[str]] = [set() for _ in sets]
        for pod in bound:
            # A consumer does not say which pod set it is of, and may have been given a sidecar.
            asked, left = pod.spec.effective_requests(), [at for at, each in enumerate(sets) if each]
            at = max(left, key=lambda at: (sets[at][0].spec.effective_requests() == asked, len(sets[at])))
            sets[at].pop()
            bound_on[at].add(pod.spec.node_name)
        self.booked[request.ref] = GangRequest.all_of(
            [_part(pods, nodes) for pods, nodes in zip(sets, bound_on, strict=True) if pods]
        )

    def _gang(self, request: ProvisioningRequest) -> GangRequest:
        parts = [_part(pods) for pods in self._pod_sets(request) if pods]
        return GangRequest.all_of(parts)._replace(name=f"ProvisioningRequest {request.ref}")

    def _pod_sets(self, request: ProvisioningRequest) -> list[list[Pod]]:
        """A LookupError names a template that is missing, and a ValueError what can never be served."""
        if not 0 < (total := sum(each.count for each in request.spec.pod_sets)) <= MAX_PODS:
            raise ValueError(f"It asks for {total:,} pods, and may ask for 1 to {MAX_PODS:,}.")
        sets = []
        for at, each in enumerate(request.spec.pod_sets):
            ref = Ref(request.metadata.namespace, each.pod_template_ref.name)
            if not ((found := self._snapshot.table(PodTemplateObject).get(ref)) and found.template):
                raise LookupError(f"The PodTemplate {ref} was not found.")
            pod = role(request, "", found.template, each.count).pod
            # A queue puts gates on the pods that wait for this very answer.
            pod = replace(pod, spec=replace(pod.spec, scheduling_gates=()))
            prefix = f"{request.kind}/{request.metadata.name}/{request.metadata.uid[:8]}/{at}"
            sets.append([NewPod.like(pod, f"{prefix}-{index}", request).pod for index in range(each.count)])
        return sets


def _part(pods: list[Pod], bound_on: Collection[str] = ()) -> GangRequest:
    required = pods[0].metadata.annotations.get(REQUIRED_TOPOLOGY_ANNOTATION, "")
    return GangRequest(pods, required=required, bound_on=bound_on if required else ())
