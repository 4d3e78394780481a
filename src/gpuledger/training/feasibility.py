"""Whether a job could ever run: on the same cluster with nothing running, and its node groups at their maximum.

A job that only has to queue is no news at admission. One that the empty cluster could not take would wait for ever.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.affinity import PodAffinity
from gpuledger.cluster.claims import ClaimStatus, ResourceClaim, ResourceClaimTemplate
from gpuledger.cluster.devices import DeviceClass, DeviceTaintRule, ResourceSlice
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Container, Pod
from gpuledger.cluster.scheduling import PriorityClass, Queue, Topology
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.books import Books
from gpuledger.ledger.sizing import size_of
from gpuledger.ledger.wording import number
from gpuledger.policy.node_groups import node_groups
from gpuledger.simulation.explain import first_reason
from gpuledger.simulation.node_supply import NodeSupply
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.simulation.requests import CannotTell, Placed, Refused
from gpuledger.simulation.simulation import Simulation
from gpuledger.workloads.gangs import gangs_of_new
from gpuledger.workloads.kinds.base import Role
from gpuledger.workloads.kinds.job_sets import stage_of
from gpuledger.workloads.shapes import WorkloadShape
from gpuledger.workloads.trainjob import has_request

_HARDWARE: tuple[type[Object], ...] = (Node, ResourceSlice, DeviceClass, DeviceTaintRule)
QUEUE_KINDS: tuple[type[Object], ...] = (Queue, PriorityClass, Topology)
# Of a larger job only this many pods of each role are placed, so that admission stays quick.
_MAX_PODS = 1000


class ClaimSources(NamedTuple):
    """Where a job's claims come from."""

    templates: Mapping[Ref, ResourceClaimTemplate]
    claims: Mapping[Ref, ResourceClaim]


class Feasibility:
    """It is made by whoever owns the books, and has its own copy of their hardware, so any thread may then ask it."""

    def __init__(self, books: Books, now: float, profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES) -> None:
        real = books.snapshot
        empty = Snapshot(obj for kind in (*_HARDWARE, *QUEUE_KINDS) for obj in real.table(kind).values())
        queues = [*(each.name for each in profiles), "kai-scheduler"] if real.table(Queue) else []
        self._simulation = Simulation(Books(empty, books.catalog), profiles, queues_of=queues)
        groups = node_groups(real, books.catalog, now).groups
        self._groups = [each for each in groups if each.template]
        # A group whose nodes are not known, or that could not be read, might take anything.
        self._may_grow_unseen = any(each.room and not each.template for each in groups) or real.lacks(
            "MachineDeployment"
        )
        self.profiles = profiles
        self._gpus = books.counts.gpus
        # Files with no nodes say nothing of the cluster.
        self._knows_nodes = bool(real.nodes or self._groups) and not any(
            real.lacks(kind.__name__) for kind in _HARDWARE
        )
        self._lock = threading.Lock()
        # What is worked out on first use would otherwise fall on one admission.
        self._simulation.warm_up()

    def warnings(self, shape: WorkloadShape, sources: ClaimSources) -> list[str]:
        simulation, claims = self._simulation, [obj for role in shape.roles for obj in _sources_of(role.pod, sources)]
        found = [each for role in shape.roles for each in _unknown_requests(role.pod, sources)]
        with self._lock, simulation.trial():
            simulation.forget_pods()
            for obj in (*claims, shape.source):
                simulation.cluster.put(obj)
            needs = [need.amount for role in shape.roles for need in simulation.demand.of_pod(role.pod)]
            found += [amount.doubt for amount in needs if amount.unresolved]
            stages: dict[str, list[Role]] = defaultdict(list)
            for role in shape.roles if self._knows_nodes and not (found or self._may_grow_unseen) else ():
                pods = min(_MAX_PODS, shape.replicas * role.pods)
                stages[stage_of(simulation.snapshot, role.pod)].append(Role(role.name, _on_its_own(role.pod), pods))
            found += filter(
                None, (self._refusal(shape._replace(roles=tuple(each), replicas=1)) for each in stages.values())
            )
        return list(dict.fromkeys(found))

    def _refusal(self, stage: WorkloadShape) -> str:
        total = size_of(self._simulation.demand, stage).total or 0
        is_too_large = total > self._gpus and not self._groups
        # There is no need to fill the cluster to see that, but a pod that fits nowhere is the plainer reason.
        tried = stage._replace(roles=tuple(role._replace(pods=1) for role in stage.roles)) if is_too_large else stage
        found, words = self._place(tried) or (None, "")
        if found and found.is_held_by_queue:
            return words
        if found and not found.placed:
            name = next(role.name for role in stage.roles if role.pod.spec is found.pod.spec)
            return f"no node could take a pod of the job {name}, even if empty. {words}"
        if is_too_large:
            return f"it needs {number(total)} GPUs, and the whole cluster has {number(self._gpus)}"
        return (
            f"even when empty, there is room for {len(found.placed)} of its {stage.pods_per_replica} pods. {words}"
            if found
            else ""
        )

    def _place(self, stage: WorkloadShape) -> tuple[Refused, str] | None:
        """None unless it is certain that they cannot be placed."""
        simulation = self._simulation
        with simulation.trial():
            request = simulation.request_for(gangs_of_new(simulation.snapshot, stage.new_pods(1)))
            supply = NodeSupply(simulation, self._groups)
            for group in self._groups:
                supply.add_coming(group)
            found = simulation.place(request)
            if not isinstance(found, Refused) or (
                self._groups and isinstance(supply.place(request, self._groups), Placed | CannotTell)
            ):
                return None
            first = first_reason(simulation, found)
        more = "No node group could add what it lacks." if self._groups and not found.is_held_by_queue else ""
        return found, " ".join(filter(None, (first.message, first.advice, more)))


def _sources_of(pod: Pod, sources: ClaimSources) -> Iterator[ResourceClaim | ResourceClaimTemplate]:
    for entry in pod.spec.resource_claims:
        if template := sources.templates.get(Ref(pod.metadata.namespace, entry.resource_claim_template_name)):
            yield template
        elif claim := sources.claims.get(Ref(pod.metadata.namespace, entry.resource_claim_name)):
            yield replace(claim, status=ClaimStatus())


def _unknown_requests(pod: Pod, sources: ClaimSources) -> Iterator[str]:
    """Requests that a container names and its claim's template lacks."""
    names = {entry.name: entry.resource_claim_template_name for entry in pod.spec.resource_claims}
    for container in (*pod.spec.containers, *pod.spec.init_containers):
        for use in container.resources.claims:
            template = sources.templates.get(Ref(pod.metadata.namespace, names.get(use.name, "")))
            if template and use.request and not has_request(template, use.request):
                yield f"template {template.ref} has no request {use.request}, which container {container.name} names"


def _on_its_own(pod: Pod) -> Pod:
    """Without what depends on other workloads, on volumes that may come, or on a queue's gate."""
    affinity = replace(pod.spec.affinity, pod_affinity=PodAffinity())
    containers = tuple(Container(resources=each.resources, ports=each.ports) for each in pod.spec.containers)
    return replace(
        pod, spec=replace(pod.spec, containers=containers, affinity=affinity, volumes=(), scheduling_gates=())
    )
