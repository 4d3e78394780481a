"""What a bound pod takes of its node's CPU, memory and other resources, which its status can raise above its spec."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuledger.cluster.meta import condition
from gpuledger.cluster.pods import Container, ContainerStatus, Pod, Resources
from gpuledger.cluster.quantity import Exact, Quantity


def is_as_specified(pod: Pod) -> bool:
    """A quick test that is true of nearly every pod."""
    status, spec = pod.status, pod.spec
    if status.node_allocatable_resource_claim_statuses or spec.resources:
        return False
    for each in status.container_statuses + status.init_container_statuses:
        granted, in_force = each.allocated_resources, each.resources.requests
        if granted or in_force:
            asked = None
            for container in spec.containers + spec.init_containers:
                if container.name == each.name:
                    asked = container.resources.requests
            if (granted or asked) != asked or (in_force or asked) != asked:
                return False
    return True


def footprint(pod: Pod) -> dict[str, Exact]:
    """During a resize, the most of what is asked, granted and in force. A refused resize asks for nothing."""
    spec, status = pod.spec, pod.status
    statuses = {each.name: each for each in status.init_container_statuses + status.container_statuses}

    def as_reported(container: Container, in_force: bool) -> Container:
        found = statuses.get(container.name, ContainerStatus())
        amounts = (in_force and found.resources.requests) or found.allocated_resources
        # The kubelet may leave out extended resources, which cannot be resized.
        return replace(container, resources=Resources(requests={**container.requests, **amounts}))

    def total(in_force: bool, of_pod: Mapping[str, Quantity]) -> dict[str, Exact]:
        return replace(
            spec,
            containers=tuple(as_reported(each, in_force) for each in spec.containers),
            init_containers=tuple(as_reported(each, in_force) for each in spec.init_containers),
            resources=Resources(requests=of_pod) if spec.resources and of_pod else spec.resources,
        ).effective_requests()

    pending = condition(status.conditions, "PodResizePending")
    totals = [total(False, status.allocated_resources), total(True, status.resources.requests)]
    if not (pending and pending.reason == "Infeasible"):
        totals.append(spec.effective_requests())
    most = {name: max(each.get(name, 0) for each in totals) for one in totals for name in one}
    for name, amount in _through_claims(pod):
        # A request of the whole pod has to cover its claims too.
        if not (spec.resources and name in spec.resources.requests):
            most[name] = most.get(name, 0) + amount
    return most


def _through_claims(pod: Pod) -> list[tuple[str, Exact]]:
    found = []
    for claim in pod.status.node_allocatable_resource_claim_statuses:
        found += [(name, amount.value) for name, amount in claim.resources.items()]
        for each in claim.mapping + claim.overhead:
            amounts = (each.quantity, 1), (each.per_pod, 1), (each.per_container, len(claim.containers))
            found += [(each.name, amount.value * times) for amount, times in amounts if amount]
    return found
