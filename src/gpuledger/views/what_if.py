"""`what-if`: the cluster after nodes are drained or added, workloads deleted and manifests applied."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from gpuledger.cluster.meta import EMPTY, NEW
from gpuledger.cluster.owners import identity_of, owner_identities
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import UNBOUND
from gpuledger.errors import InputError, suggestion
from gpuledger.ledger.books import Books, waiting_in
from gpuledger.ledger.entries import add_up, negated
from gpuledger.ledger.queued import Queued, asked_by
from gpuledger.ledger.wording import listing
from gpuledger.policy.moving import has_unread_job
from gpuledger.policy.node_templates import TaintRules, daemons_for, from_node
from gpuledger.simulation.admission import Admission
from gpuledger.simulation.applying import Applied, applied
from gpuledger.simulation.catching_up import start_new, start_queued, start_waiting
from gpuledger.simulation.draining import drain
from gpuledger.simulation.profiles import DEFAULT_PROFILES, SchedulerProfile
from gpuledger.simulation.simulation import Simulation
from gpuledger.simulation.starting import name_of
from gpuledger.views.gaps import gaps_of_placement
from gpuledger.views.report import Totals, totals_of
from gpuledger.views.result import Result, View
from gpuledger.workloads.manifest import Manifest
from gpuledger.workloads.subjects import find_subject

MAX_ADDED_NODES = 5000


class Changes(NamedTuple):
    drain: Sequence[str] = ()
    # By the name of a node, how many like it to add.
    add_nodes: Mapping[str, int] = EMPTY
    delete: Sequence[str] = ()
    apply: Sequence[Manifest] = ()


class PodMove(View, frozen=True, kw_only=True, rename={"source": "from"}):
    pod: str
    source: str
    to: str


class StuckPod(View, frozen=True, kw_only=True):
    pod: str
    reason: str


class PodStart(View, frozen=True, kw_only=True):
    pod: str
    node: str


class WhatIf(Result, frozen=True, kw_only=True):
    # False if a pod is stranded or blocked. None where a drained node's pods, or their Jobs, could not all be read.
    safe: bool | None
    before: Totals
    after: Totals
    moves: list[PodMove]
    stranded: list[StuckPod]
    blocked: list[StuckPod]
    starts: list[PodStart]
    # What of the manifests does not start: a pod that finds no node, or a workload whose pods are not created.
    waiting: list[StuckPod]


def node_counts(texts: Sequence[str]) -> Counter[str]:
    """From texts of the form NODE=N."""
    found: Counter[str] = Counter()
    for node, sign, count in (text.rpartition("=") for text in texts):
        if not (node and count.isascii() and count.isdecimal() and len(count) < 10):
            raise InputError(f"{node + sign + count!r} is not NODE=N, such as gpu-7=4")
        found[node] += int(count)
    return found


def what_if(
    books: Books,
    changes: Changes,
    *,
    namespace: str = "default",
    profiles: Sequence[SchedulerProfile] = DEFAULT_PROFILES,
) -> WhatIf:
    """Displaced pods go first, then those that wait, then the manifests'."""
    snapshot = books.snapshot
    for name in (*changes.drain, *changes.add_nodes):
        if name not in snapshot.nodes:
            raise InputError(f"there is no node {name}{suggestion(name, snapshot.nodes)}")
    if sum(changes.add_nodes.values()) > MAX_ADDED_NODES:
        raise InputError(f"that is more than the limit of {MAX_ADDED_NODES:,} added nodes")
    before, warnings = totals_of(books.counts, books.waiting, books.queued), books.warnings
    with applied(books, changes.apply) as file:
        queued, counts, accounts = file.books.queued, file.books.counts, file.books.accounts
        pods = [*snapshot.pods_by_node[UNBOUND], *(p for name in changes.drain for p in snapshot.pods_by_node[name])]
        samples = [*pods, *file.samples, *(role.pod for each in queued for role in each.shape.roles)]
        simulation = Simulation.for_pods(file.books, profiles, samples, lazy=False)
        with simulation.trial():
            admission = Admission(simulation)
            queued, waiting = _remove(admission, changes, file, queued, namespace)
            _add_nodes(simulation, changes.add_nodes)
            unbound = [pod for pod in snapshot.pods_by_node[UNBOUND] if not pod.metadata.deletion_timestamp]
            drained = drain(admission, dict.fromkeys(changes.drain))
            start_waiting(simulation, unbound)
            admitted = start_queued(admission, queued)
            queued = [each for each in queued if each.shape.source.ref not in admitted or each.shape.kind != "Workload"]
            for shape in () if waiting else file.shapes:
                pending, held, cause = start_new(admission, shape)
                waiting += [StuckPod(pod=name_of(pod), reason=_sentence(why)) for pod, why in pending]
                waiting += [StuckPod(pod=f"{shape.kind}/{shape.ref}", reason=_sentence(cause))] if held else []
                queued += [asked_by(simulation.demand, held)] if held and admission.local_queue_of(shape) else []
            moved, sites = {move.pod.ref for move in drained.moves}, set(simulation.changed) - {UNBOUND}
            starts = [(request.pod, at.node) for ref, (request, at) in simulation.placed.items() if ref not in moved]
            old = (negated(accounts[site].counts) for site in sites if site in accounts)
            counts = add_up([counts, *old, *(simulation.count(site).counts for site in sites)])
            after = totals_of(counts, waiting_in(snapshot, simulation.demand), queued)
    gaps = gaps_of_placement(simulation, samples, with_admission=bool(changes.apply))
    gaps += [gap.message for manifest in changes.apply for gap in manifest.gaps]
    notes = [f"the drain will wait for moved pods to be ready, as {drained.slowed_by}"] if drained.slowed_by else []
    if drained.with_empty_dirs:
        names = listing(map(str, drained.with_empty_dirs), 3)
        notes.append(f"`kubectl drain` needs --delete-emptydir-data, and the emptyDir data of {names} will be lost")
    is_blind = any(snapshot.lacks("Pod", node=name) for name in changes.drain)
    if unread := [pod for pod, _ in drained.moves if has_unread_job(snapshot, pod)]:
        is_blind = True
        gaps.append(f"the Job of {unread[0].ref} could not be read, so it may have no retries left")
    return WhatIf(
        safe=False if drained.stranded or drained.blocked else None if is_blind else True,
        complete=books.complete and not gaps,
        warnings=[*dict.fromkeys(gaps + warnings), *(w for each in changes.apply for w in each.warnings), *notes],
        before=before,
        after=after,
        moves=[PodMove(pod=str(pod.ref), source=pod.spec.node_name, to=to) for pod, to in drained.moves],
        stranded=[StuckPod(pod=str(ref), reason=_sentence(why)) for ref, why in sorted(drained.stranded.items())],
        blocked=[StuckPod(pod=str(ref), reason=_sentence(why)) for ref, why in sorted(drained.blocked.items())],
        starts=[PodStart(pod=name_of(pod), node=node) for pod, node in sorted(starts, key=_existing_first)],
        waiting=waiting,
    )


def _remove(
    admission: Admission, changes: Changes, file: Applied, queued: list[Queued], namespace: str
) -> tuple[list[Queued], list[StuckPod]]:
    """Delete and replace workloads. Returns what is still queued, and why the manifests cannot be applied, if so."""
    snapshot = admission.simulation.snapshot
    gone = {find_subject(snapshot, text, namespace).identity for text in changes.delete}
    for identity in sorted(gone):
        admission.remove(identity)
    denial = file.make_way(admission)
    gone.update(identity_of(shape.source) for shape in file.shapes)
    sources = ((each, each.shape.source) for each in queued)
    left = [each for each, obj in sources if gone.isdisjoint((identity_of(obj), *owner_identities(snapshot, obj)))]
    return left, [StuckPod(pod=f"{e.kind}/{e.ref}", reason=denial.message) for e in file.shapes] if denial else []


def _add_nodes(simulation: Simulation, wanted: Mapping[str, int]) -> None:
    snapshot = simulation.snapshot
    for like, count in wanted.items():
        template = from_node(snapshot, simulation.cluster.inventory.catalog, snapshot.nodes[like], TaintRules())
        template = replace(template, pods=(*template.pods, *daemons_for(snapshot, template)))
        names = (
            name
            for at in range(1, count + len(snapshot.nodes) + 1)
            if (name := f"{like}-new-{at}") not in snapshot.nodes
        )
        for name in list(islice(names, count)):
            simulation.add_node(template, name)


def _existing_first(start: tuple[Pod, str]) -> tuple[bool, str]:
    return NEW in start[0].metadata.name, name_of(start[0])


def _sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."
