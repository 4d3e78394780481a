"""What is written to claims, in the form that kubelets and DRA drivers read.

The narrow types drop drivers' parameters, so those are taken from the objects as the server sent them.
"""

import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from gpuledger.cluster.claims import (
    EXTENDED_CLAIM_ANNOTATION,
    FINALIZER,
    AllocatedDevices,
    Allocation,
    DeviceResult,
    ResourceClaim,
)
from gpuledger.cluster.devices import qualify
from gpuledger.cluster.extended_claims import extended_requests
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.usage import counters_left, uses_by_device
from gpuledger.cluster.versions import even_out
from gpuledger.simulation.requests import Binding

Data: TypeAlias = dict[str, Any]


def completed(snapshot: Snapshot, allocation: Allocation) -> Allocation:
    """With what the plan leaves out: the names of shares, and what the devices themselves say."""

    def complete(result: DeviceResult) -> DeviceResult:
        offer = snapshot.offer(result.device_id)
        if offer is None:
            return result
        # Others add up what is consumed under the names that the slice uses.
        names = {qualify(name, result.driver): name for name in offer.device.capacity}
        return replace(
            result,
            share_id=result.share_id and str(uuid.uuid4()),
            consumed_capacity={names.get(name, name): amount for name, amount in result.consumed_capacity.items()},
            binding_conditions=offer.device.binding_conditions,
            binding_failure_conditions=offer.device.binding_failure_conditions,
        )

    return replace(allocation, devices=AllocatedDevices(tuple(map(complete, allocation.devices.results))))


def allocation_data(allocation: Allocation, claim: Data, config_of: Callable[[str], list[Data]], now: str) -> Data:
    """`config_of` gives the `config` of a DeviceClass."""
    devices = even_out("ResourceClaim", claim)["spec"].get("devices", {})
    asks: dict[str, Data] = {}
    for request in devices.get("requests", ()):
        asks |= {f"{request['name']}/{each['name']}": each for each in request.get("firstAvailable") or ()}
        asks |= {request["name"]: request["exactly"]} if request.get("exactly") else {}
    results = []
    requests_by_class: dict[str, dict[str, None]] = {}
    for result in allocation.devices.results:
        ask = asks[result.request]
        requests_by_class.setdefault(ask["deviceClassName"], {})[result.request] = None
        fields = {
            "adminAccess": result.admin_access,
            "tolerations": ask.get("tolerations"),
            "shareID": result.share_id,
            "consumedCapacity": {name: amount.text for name, amount in result.consumed_capacity.items()},
            "bindingConditions": result.binding_conditions,
            "bindingFailureConditions": result.binding_failure_conditions,
        }
        where = {"request": result.request, "driver": result.driver, "pool": result.pool, "device": result.device}
        results.append(where | {name: value for name, value in fields.items() if value})
    # Drivers let later entries win, so the claim's come after its classes'.
    config = [
        each | {"source": "FromClass", "requests": list(requests)}
        for name, requests in requests_by_class.items()
        for each in config_of(name)
    ]
    chosen = {name for each in allocation.devices.results for name in (each.request, each.request.partition("/")[0])}
    config += [
        each | {"source": "FromClaim"}
        for each in devices.get("config", ())
        if not each.get("requests") or not chosen.isdisjoint(each["requests"])
    ]
    data: Data = {"devices": {"results": results, "config": config}}
    if allocation.node_selector:
        data["nodeSelector"] = msgspec.to_builtins(allocation.node_selector)
    if any(each.binding_conditions for each in allocation.devices.results):
        data["allocationTimestamp"] = now
    return data


class ExtendedClaim(NamedTuple):
    """The claim that stands for a pod's extended resources where DRA serves them."""

    manifest: Data
    # For the pod's status: which request gives which container its devices.
    mappings: list[Data]
    # From the plan's names for the requests to the real ones.
    names: dict[str, str]


def extended_claim(binding: Binding, api_version: str) -> ExtendedClaim:
    pod = binding.pod
    containers = [*pod.spec.init_containers, *pod.spec.containers]
    wanted = extended_requests(pod, binding.classes)
    names, requests, mappings = {}, [], []
    for number, each in enumerate(wanted):
        position = containers.index(each.container) if each.container else 0
        name = names[each.name] = f"container-{position}-request-{number}"
        ask = {"deviceClassName": binding.classes[each.resource], "allocationMode": "ExactCount", "count": each.devices}
        requests.append({"name": name, **(ask if api_version.endswith("v1beta1") else {"exactly": ask})})
    for container in containers:
        for resource in (name for name in binding.classes if name in container.requests):
            left, of_resource = container.requests[resource].value, [e for e in wanted if e.resource == resource]
            # An init container has ended before the others start, so it borrows their devices.
            own = [each for each in of_resource if each.container == container]
            for each in own or sorted(of_resource, key=lambda each: (each.devices < left, abs(each.devices - left))):
                if left > 0:
                    left -= each.devices
                    mapping = {"containerName": container.name, "resourceName": resource}
                    mappings.append(mapping | {"requestName": names[each.name]})
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid, "controller": True}
    metadata = {
        "generateName": f"{pod.metadata.name[:38].rstrip('.-')}-extended-resources-",
        "namespace": pod.metadata.namespace,
        "annotations": {EXTENDED_CLAIM_ANNOTATION: "true"},
        "ownerReferences": [owner],
        "finalizers": [FINALIZER],
    }
    spec = {"devices": {"requests": requests}}
    manifest = {"apiVersion": api_version, "kind": "ResourceClaim", "metadata": metadata, "spec": spec}
    return ExtendedClaim(manifest, mappings, names)


def renamed(allocation: Allocation, names: dict[str, str]) -> Allocation:
    results = tuple(replace(each, request=names[each.request]) for each in allocation.devices.results)
    return replace(allocation, devices=AllocatedDevices(results))


def consumer(pod: Pod) -> Data:
    return {"resource": "pods", "name": pod.metadata.name, "uid": pod.metadata.uid}


def clashes(snapshot: Snapshot, claim: ResourceClaim) -> Iterator[str]:
    """Why a claim cannot have what its allocation says. The API server checks none of this."""
    for result in claim.results:
        device, pool = result.device_id, snapshot.pool(result.device_id.pool_id)
        offer = pool.offers.get(device.device) if pool else None
        if pool is None or offer is None:
            yield f"{device} is no longer offered"
            continue
        if result.admin_access:
            continue
        in_use = uses_by_device(snapshot, pool.id)
        uses = in_use.get(device.device, [])
        if all(use.result.share_id for use in uses):
            for name, capacity in offer.capacities().items():
                if sum(use.taken.get(name, 0) for use in uses) > capacity:
                    yield f"the shares of {device} take more {name} than it has"
        elif other := next((use.claim.ref for use in uses if use.claim.ref != claim.ref), None):
            yield f"{device} was also given to the claim {other}"
        left = counters_left(pool, in_use) if offer.counters else {}
        if any(left.get(key, 0) < 0 for key, _ in offer.counters):
            yield f"{device} overlaps a device that another claim was given"


def unmet_condition(claim: ResourceClaim) -> tuple[str, bool]:
    """A binding condition that is not true yet or a failure condition that is, and whether it is the latter."""
    unmet = ""
    for result in claim.results:
        true = {
            condition.type
            for status in claim.status.devices
            if (status.driver, status.pool, status.device) == result.device_id
            and status.share_id in ("", result.share_id)
            for condition in status.conditions
            if condition.is_true
        }
        if failed := true.intersection(result.binding_failure_conditions):
            return f"{result.device_id} reports {min(failed)}", True
        if waiting := set(result.binding_conditions) - true:
            unmet = f"{result.device_id} to report {min(waiting)}"
    return unmet, False
