"""Drain nodes as `kubectl drain` does: cordon them, evict their pods, and place the pods that replace those."""

import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.policy.budgets import Budgets
from gpuledger.policy.moving import failing_with_their_jobs, why_not_recreated
from gpuledger.policy.node_templates import belongs_to_node
from gpuledger.simulation.admission import Admission
from gpuledger.simulation.backlog import heeded_gangs
from gpuledger.simulation.consolidation import Move
from gpuledger.simulation.explain import in_short
from gpuledger.simulation.requests import GangRequest, Placed, Unplaced
from gpuledger.simulation.simulation import Simulation
from gpuledger.workloads.gang import Gang

# A search for room for all pods at once tries each shape on each node. Past this they are only taken one by one.
_MOST_PAIRS_SEARCHED = 20_000


class Drained(NamedTuple):
    moves: list[Move]
    # Each with a clause that says why.
    stranded: dict[Ref, str]
    blocked: dict[Ref, str]
    # Why the drain would have to wait for some pods to be ready again before it could evict the others, or "".
    slowed_by: str
    # kubectl evicts nothing from a node that has one of these, unless it is told that their data may be lost.
    with_empty_dirs: list[Ref]


def drain(admission: Admission, nodes: Collection[str]) -> Drained:
    """A budget that allows one eviction at a time only slows a drain, unless a pod that it counts never comes back."""
    simulation, snapshot = admission.simulation, admission.simulation.snapshot
    for node in [snapshot.nodes[name] for name in nodes]:
        simulation.update_node(replace(node, spec=replace(node.spec, unschedulable=True)))
    pods = sorted((pod for name in nodes for pod in snapshot.pods_by_node[name]), key=lambda pod: pod.ref)
    pods = [pod for pod in pods if not belongs_to_node(pod)]
    admission.delete([pod for pod in pods if pod.metadata.deletion_timestamp])
    pods, budgets = [pod for pod in pods if not pod.metadata.deletion_timestamp], Budgets(snapshot)
    blocked = {pod.ref: refusal for pod in pods if (refusal := budgets.refusal([pod]))}
    others = frozenset(snapshot.nodes).difference(nodes)
    while True:
        mark, leaving = simulation.mark(), [pod for pod in pods if pod.ref not in blocked]
        stranded, before = _displace(admission, leaving, others), len(blocked)
        spent = Budgets(snapshot)
        for pod in (pod for pod in leaving if pod.ref in stranded):
            if refusal := spent.refusal([pod]):
                blocked[pod.ref] = f"{refusal}, once other pods that it counts are stranded"
            else:
                spent.spend([pod])
        if len(blocked) == before:
            moved = [pod for pod in leaving if pod.ref not in stranded]
            homes = simulation.nodes_of(moved)
            moves = [Move(pod, homes[pod.ref]) for pod in moved]
            with_empty_dirs = [pod.ref for pod in pods if any(each.empty_dir is not None for each in pod.spec.volumes)]
            return Drained(moves, stranded, blocked, budgets.refusal(leaving), with_empty_dirs)
        simulation.undo(mark)


def _displace(admission: Admission, pods: Sequence[Pod], others: frozenset[str]) -> dict[Ref, str]:
    """Returns those that are stranded. One that is made again and finds no node is left Pending."""
    simulation, snapshot = admission.simulation, admission.simulation.snapshot
    stranded = failing_with_their_jobs(snapshot, pods)
    stranded |= {pod.ref: cause for pod in pods if (cause := why_not_recreated(snapshot, pod))}
    gangs = {ref: gang for ref, gang in heeded_gangs(simulation, pods).items() if gang.is_real}
    admission.delete(pods)
    groups: dict[Gang | Ref, list[Pod]] = {}
    for pod in simulation.hardest_first([simulation.unbound(pod) for pod in pods if pod.ref not in stranded]):
        if denial := admission.create([pod]):
            stranded[pod.ref] = denial.message.removesuffix(".")
        else:
            groups.setdefault(gangs.get(pod.ref) or pod.ref, []).append(pod)
    requests = [
        GangRequest.of(snapshot, key, own) if isinstance(key, Gang) else GangRequest(own) for key, own in groups.items()
    ]
    shapes = {simulation.finder.key(pod) for request in requests for pod in request.pods}
    is_searched = 0 < len(shapes) * len(snapshot.nodes) <= _MOST_PAIRS_SEARCHED
    if not (is_searched and isinstance(simulation.place(GangRequest.all_of(requests)), Placed)):
        stranded |= _one_by_one(simulation, requests, others)
    return stranded


def _among(unplaced: Unplaced, nodes: frozenset[str]) -> Unplaced:
    area = nodes if unplaced.area is None else nodes.intersection(unplaced.area)
    return dataclasses.replace(unplaced, area=area) if area else unplaced


def _one_by_one(simulation: Simulation, requests: Sequence[GangRequest], others: frozenset[str]) -> dict[Ref, str]:
    """A cause is about the `others`, which are not drained, unless the pod can use none of them."""
    stranded, causes = {}, dict[Hashable, str]()
    for request in requests:
        key = tuple((simulation.finder.key(pod), simulation.job_of(pod)) for pod in request.pods)
        if key not in causes and not isinstance(found := simulation.place(request), Placed):
            causes[key] = in_short(simulation, _among(found, others))
        for pod in request.pods if key in causes else ():
            stranded[pod.ref] = causes[key]
            simulation.cluster.put(pod)
    return stranded
