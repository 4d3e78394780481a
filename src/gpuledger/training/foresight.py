"""Whether a job could ever run: the same cluster with nothing running on it.

A job that only has to queue is no news at admission. One that no empty node could take would wait for ever.
"""

import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.affinity import Affinity
from gpuledger.cluster.claims import ClaimStatus, ResourceClaim, ResourceClaimTemplate
from gpuledger.cluster.devices import DeviceClass, DeviceTaintRule, ResourceSlice
from gpuledger.cluster.meta import Metadata, Object, Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Container, Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.books import Books
from gpuledger.ledger.demand import Demand
from gpuledger.ledger.sizing import size_of
from gpuledger.ledger.wording import number
from gpuledger.placement.applicant import Applicant, Survey
from gpuledger.placement.reasons import reasons
from gpuledger.placement.verdicts import Refusal
from gpuledger.placement.world import World
from gpuledger.workloads.shapes import Role, Shape
from gpuledger.workloads.trainjob import has_request

_HARDWARE: tuple[type[Object], ...] = (Node, ResourceSlice, DeviceClass, DeviceTaintRule)
_MAX_REMEMBERED = 2000


class Sources(NamedTuple):
    """Where a job's claims come from."""

    templates: Mapping[Ref, ResourceClaimTemplate]
    claims: Mapping[Ref, ResourceClaim]


class Foresight:
    """It is made by whoever owns the books, and has its own copy of their hardware, so any thread may then ask it."""

    def __init__(self, books: Books) -> None:
        real = books.snapshot
        hardware = Snapshot(obj for kind in _HARDWARE for obj in real.table(kind).values())
        self._world = World(hardware, books.catalog)
        self._demand = Demand(self._world.inventory)
        self._gpus = books.counts.gpus
        # Files with no nodes say nothing of the cluster.
        self._knows_nodes = bool(real.nodes) and not any(real.lacks(kind.__name__) for kind in _HARDWARE)
        self._answers: dict[str, str] = {}
        self._lock = threading.Lock()
        self._warm_up()

    def warnings(self, shape: Shape, sources: Sources) -> list[str]:
        found = [each for role in shape.roles for each in _missing(role.pod, sources)]
        with self._lock, self._world.trial():
            for role in shape.roles:
                for obj in _sources_of(role.pod, sources):
                    self._world.put(obj)
            needs = [need.amount for role in shape.roles for need in self._demand.of_pod(role.pod)]
            found += [amount.doubt for amount in needs if amount.unresolved]
            if self._knows_nodes and not found:
                found = [each for role in shape.roles if (each := self._never_fits(role, sources))]
                total = size_of(self._demand, shape).total or 0
                if total > self._gpus and not found:
                    found = [f"it needs {number(total)} GPUs, and the whole cluster has {number(self._gpus)}"]
        return list(dict.fromkeys(found))

    def _warm_up(self) -> None:
        """What is worked out on first use would otherwise fall on one admission."""
        snapshot = self._world.snapshot
        for name in snapshot.nodes:
            self._world.devices_at(name)
        self._demand.warm_up()

    def _never_fits(self, role: Role, sources: Sources) -> str:
        pod = _alone(role.pod)
        key = repr((pod.spec, [(obj.spec, obj.unread_fields) for obj in _sources_of(pod, sources)]))
        if key not in self._answers:
            if len(self._answers) >= _MAX_REMEMBERED:
                self._answers.clear()
            self._answers[key] = self._refusal(pod)
        return self._answers[key] and f"no node could take a pod of {role.name}, even if empty. {self._answers[key]}"

    def _refusal(self, pod: Pod) -> str:
        applicant, refused = Applicant(self._world, pod), {}
        for name, node in self._world.snapshot.nodes.items():
            verdict = applicant.refusal or applicant.try_node(node, choosy=False)
            if not isinstance(verdict, Refusal) or verdict.unsure:
                return ""
            refused[name] = verdict
        first = reasons(applicant, Survey({}, refused))[0]
        return f"{first.message} {first.advice}".strip()


def _sources_of(pod: Pod, sources: Sources) -> Iterator[ResourceClaim | ResourceClaimTemplate]:
    for entry in pod.spec.resource_claims:
        if template := sources.templates.get(Ref(pod.metadata.namespace, entry.resource_claim_template_name)):
            yield template
        elif claim := sources.claims.get(Ref(pod.metadata.namespace, entry.resource_claim_name)):
            yield replace(claim, status=ClaimStatus())


def _missing(pod: Pod, sources: Sources) -> Iterator[str]:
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
