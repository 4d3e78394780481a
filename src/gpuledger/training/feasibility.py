"""Whether a job could ever run: the same cluster with nothing running on it.

A job that only has to queue is no news at admission. One that no empty node could take would wait for ever.
"""

import threading
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.affinity import Affinity
from gpuledger.cluster.claims import ClaimStatus, ResourceClaim, ResourceClaimTemplate
from gpuledger.cluster.devices import DeviceClass, DeviceTaintRule, ResourceSlice, expressions
from gpuledger.cluster.meta import Metadata, Object, Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Container, Pod
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.books import Books
from gpuledger.ledger.demand import Demand
from gpuledger.ledger.sizing import size_of
from gpuledger.ledger.wording import number
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.node_filters import check_selection, check_taints
from gpuledger.placement.pod_request import PodRequest, Survey
from gpuledger.placement.reasons import reasons
from gpuledger.placement.verdicts import Code, Refusal
from gpuledger.selection.matching import fingerprint, names_read_by
from gpuledger.selection.taints import blocking_taints
from gpuledger.workloads.kinds.base import Role
from gpuledger.workloads.shapes import WorkloadShape
from gpuledger.workloads.trainjob import has_request

_HARDWARE: tuple[type[Object], ...] = (Node, ResourceSlice, DeviceClass, DeviceTaintRule)
_MAX_REMEMBERED, _MAX_LIKENESSES = 2000, 100


class Sources(NamedTuple):
    """Where a job's claims come from."""

    templates: Mapping[Ref, ResourceClaimTemplate]
    claims: Mapping[Ref, ResourceClaim]


class _Plain(NamedTuple):
    """A node's devices, where all are whole and sound, so that only their attributes and sizes matter."""

    offers: list[Offer]
    sizes: tuple[Exact, ...]


class Feasibility:
    """It is made by whoever owns the books, and has its own copy of their hardware, so any thread may then ask it."""

    def __init__(self, books: Books) -> None:
        real = books.snapshot
        hardware = Snapshot(obj for kind in _HARDWARE for obj in real.table(kind).values())
        self._cluster = ClusterState(hardware, books.catalog)
        self._demand = Demand(self._cluster.inventory)
        self._gpus = books.counts.gpus
        # Files with no nodes say nothing of the cluster.
        self._knows_nodes = bool(real.nodes) and not any(real.lacks(kind.__name__) for kind in _HARDWARE)
        self._answers: dict[str, str] = {}
        self._lock = threading.Lock()
        self._likenesses: dict[frozenset[str] | None, dict[str, int]] = {}
        # What is worked out on first use would otherwise fall on one admission.
        self._plain_devices = {name: self._plain_devices_at(name) for name in hardware.nodes}
        builds: dict[Hashable, int] = {}
        self._builds = {name: builds.setdefault(_build_of(node), len(builds)) for name, node in hardware.nodes.items()}
        self._demand.warm_up()

    def warnings(self, shape: WorkloadShape, sources: Sources) -> list[str]:
        found = [each for role in shape.roles for each in _unknown_requests(role.pod, sources)]
        with self._lock, self._cluster.trial():
            for role in shape.roles:
                for obj in _sources_of(role.pod, sources):
                    self._cluster.put(obj)
            needs = [need.amount for role in shape.roles for need in self._demand.of_pod(role.pod)]
            found += [amount.doubt for amount in needs if amount.unresolved]
            if self._knows_nodes and not found:
                found = [each for role in shape.roles if (each := self._never_fits(role, sources))]
                total = size_of(self._demand, shape).total or 0
                if total > self._gpus and not found:
                    found = [f"it needs {number(total)} GPUs, and the whole cluster has {number(self._gpus)}"]
        return list(dict.fromkeys(found))

    def _never_fits(self, role: Role, sources: Sources) -> str:
        pod = _alone(role.pod)
        key = repr((pod.spec, [(obj.spec, obj.unread_fields) for obj in _sources_of(pod, sources)]))
        if key not in self._answers:
            if len(self._answers) >= _MAX_REMEMBERED:
                self._answers.clear()
            self._answers[key] = self._refusal(pod)
        return (
            self._answers[key]
            and f"no node could take a pod of the job {role.name}, even if empty. {self._answers[key]}"
        )

    def _refusal(self, pod: Pod) -> str:
        """Nodes that this pod cannot tell apart are tried once."""
        pod_request, refused = PodRequest(self._cluster, pod), {}
        likeness = self._likeness(_attributes_read(pod_request))
        verdicts: dict[tuple[int, int], Refusal | None] = {}
        for name, node in self._cluster.snapshot.nodes.items():
            verdict = pod_request.refusal or check_selection(pod.spec, node)
            if verdict is None:
                if (key := (likeness[name], self._builds[name])) not in verdicts:
                    verdicts[key] = _verdict(pod_request, node)
                verdict = verdicts[key]
            if verdict is None or verdict.unsure:
                return ""
            refused[name] = verdict
        first = reasons(pod_request, Survey({}, refused))[0]
        return f"{first.message} {first.advice}".strip()

    def _likeness(self, attributes: frozenset[str] | None) -> dict[str, int]:
        """By node, a number that it shares with the nodes whose devices agree in these attributes."""
        if attributes not in self._likenesses:
            if len(self._likenesses) >= _MAX_LIKENESSES:
                self._likenesses.clear()
            numbers: dict[Hashable, int] = {}
            found = self._likenesses[attributes] = {}
            for name, plain in self._plain_devices.items():
                key = (
                    name if plain is None else (plain.sizes, *(fingerprint(each, attributes) for each in plain.offers))
                )
                found[name] = numbers.setdefault(key, len(numbers))
        return self._likenesses[attributes]

    def _plain_devices_at(self, node: str) -> _Plain | None:
        pools, snapshot = self._cluster.devices_at(node), self._cluster.snapshot
        offers = [offer for _, of_pool in pools for offer in of_pool]
        if any(state.pool.fault or state.pool.counters or not state.pool.complete for state, _ in pools) or any(
            each.device.allow_multiple_allocations or each.slice.unread_fields or blocking_taints(snapshot, each)
            for each in offers
        ):
            return None
        return _Plain(offers, tuple(size.value.value for each in offers for size in each.device.capacity.values()))


def _build_of(node: Node) -> Hashable:
    """All that an empty node's verdict depends on, but for its labels and devices."""
    return (
        node.spec.taints,
        node.spec.unschedulable,
        node.ready,
        *node.allocatable.items(),
        *node.status.capacity.items(),
    )


def _verdict(pod_request: PodRequest, node: Node) -> Refusal | None:
    """A cordon is named only where lifting it would help."""
    barred = check_taints(pod_request.pod.spec, node)
    if barred and barred.code != Code.CORDONED:
        return barred
    found: object = pod_request.try_devices(node, choosy=False)
    found = found if isinstance(found, Refusal) else pod_request.try_all_but_devices(node)
    return found if isinstance(found, Refusal) and not (barred and found.unsure) else barred


def _attributes_read(pod_request: PodRequest) -> frozenset[str] | None:
    """None where that cannot be told."""
    options = [
        option
        for pending_claim in pod_request.pending_claims
        for request in pending_claim.requests
        for option in request
    ]
    classes = [pod_request.cluster.snapshot.classes[name] for name in pod_request.classes.values()]
    selectors = [each for option in options for each in option.of_class + option.own]
    names = names_read_by([*selectors, *(text for each in classes for text in expressions(each.spec.selectors))])
    compared = [each.match_attribute or each.distinct_attribute for option in options for _, each in option.constraints]
    return None if names is None else names | {name.rpartition("/")[2] for name in compared}


def _sources_of(pod: Pod, sources: Sources) -> Iterator[ResourceClaim | ResourceClaimTemplate]:
    for entry in pod.spec.resource_claims:
        if template := sources.templates.get(Ref(pod.metadata.namespace, entry.resource_claim_template_name)):
            yield template
        elif claim := sources.claims.get(Ref(pod.metadata.namespace, entry.resource_claim_name)):
            yield replace(claim, status=ClaimStatus())


def _unknown_requests(pod: Pod, sources: Sources) -> Iterator[str]:
    """Requests that a container names and its claim's template lacks."""
    names = {entry.name: entry.resource_claim_template_name for entry in pod.spec.resource_claims}
    for container in (*pod.spec.containers, *pod.spec.init_containers):
        for use in container.resources.claims:
            template = sources.templates.get(Ref(pod.metadata.namespace, names.get(use.name, "")))
            if template and use.request and not has_request(template, use.request):
                yield f"template {template.ref} has no request {use.request}, which container {container.name} names"


def _alone(pod: Pod) -> Pod:
    """Without what depends on other pods, on volumes that may come, or on a queue's gate."""
    spec = replace(
        pod.spec,
        containers=tuple(Container(resources=each.resources) for each in pod.spec.containers),
        affinity=Affinity(node_affinity=pod.spec.affinity.node_affinity),
        topology_spread_constraints=(),
        volumes=(),
        scheduling_gates=(),
    )
    return Pod(metadata=Metadata("(new)", pod.metadata.namespace), spec=spec)
