"""Whether Kueue would admit a workload now, and in which flavors.

Kueue's own configuration is a file that we cannot see, so its defaults are assumed where no Workload shows otherwise.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.controllers import CronJob
from gpuledger.cluster.kueue import (
    POD_GROUP_NAME,
    POD_GROUP_SIZE,
    PREFIX,
    QUEUE_NAME,
    ClusterQueue,
    KueueTopology,
    KueueWorkload,
    LocalQueue,
    ResourceFlavor,
    ResourceGroup,
    WorkloadPriorityClass,
)
from gpuledger.cluster.meta import Metadata, Object, Ref
from gpuledger.cluster.nodes import Namespace
from gpuledger.cluster.pods import Pod, PodSpec
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import NodeSelector, NodeSelectorTerm, Requirement
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.taints import first_untolerated
from gpuledger.ledger.wording import listing
from gpuledger.placement.group import amount
from gpuledger.placement.reasons import Reason, cannot_tell_reason
from gpuledger.placement.verdicts import Code
from gpuledger.policy.denials import Denial, denied, not_found
from gpuledger.policy.kueue_quotas import QuotaKey, QuotaNode, QuotaUse, quota_tree, reserved_by

REQUIRED, PREFERRED, UNCONSTRAINED, SLICES = (
    f"{PREFIX}podset-{name}-topology" for name in ("required", "preferred", "unconstrained", "slice-required")
)
GROUP = f"{PREFIX}podset-group-name"
_PRIORITY_CLASS = f"{PREFIX}priority-class"


class PodSetRequest(NamedTuple):
    pod: Pod
    # For all its pods.
    amounts: Mapping[str, Exact]


class FlavorAssignment(NamedTuple):
    # For each pod set.
    flavors: list[tuple[ResourceFlavor, ...]]
    use: QuotaUse


class Kueue:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    @cached_property
    def tree(self) -> dict[str, QuotaNode]:
        return quota_tree(self._snapshot)

    def local_queue_of(self, workload: Object, pods: Sequence[Pod]) -> Ref | None:
        """None for a workload that Kueue leaves alone. A LocalQueue named `default` takes those that name none."""
        namespace = workload.metadata.namespace
        name = workload.spec.queue_name if isinstance(workload, KueueWorkload) else _label(QUEUE_NAME, workload, pods)
        ref = Ref(namespace, name or "default")
        return ref if name or (ref in self._snapshot.table(LocalQueue) and workload.kind != "DaemonSet") else None

    def obstacle(self, workload: Object, pods: Sequence[Pod]) -> Reason | None:
        """What keeps it from becoming a Workload in one queue."""
        if isinstance(workload, KueueWorkload):
            return None
        names = sorted({name for pod in pods if (name := pod.metadata.labels.get(QUEUE_NAME))})
        if len(names) > 1 and QUEUE_NAME not in _metadata_of(workload).labels:
            return cannot_tell_reason(f"its pods name several of Kueue's queues: {listing(names)}")
        name = _label(_PRIORITY_CLASS, workload, pods)
        if name and name not in self._snapshot.table(WorkloadPriorityClass):
            return not_found(self._snapshot, Denial.MISSING_PRIORITY_CLASS, "WorkloadPriorityClass", name)
        return None

    def cluster_queue_of(self, ref: Ref) -> ClusterQueue | Reason:
        snapshot, queues = self._snapshot, self._snapshot.table(ClusterQueue)
        local = (locals_ := snapshot.table(LocalQueue)).get(ref)
        queue = queues.get(local.spec.cluster_queue) if local else None
        if local is None or queue is None:
            kind, name = ("ClusterQueue", local.spec.cluster_queue) if local else ("LocalQueue", str(ref))
            if snapshot.lacks(kind, namespace=ref.namespace) or not (queues or locals_):
                return cannot_tell_reason(f"it is for Kueue's {kind} {name}, and Kueue's queues were not read")
            return denied(Code.MISSING_QUEUE, f"Kueue's {kind} {name} was not found", "Create it, or correct the name")
        for each in (local, queue):
            if each.spec.stop_policy not in ("", "None"):
                message = f"{each.kind} {each.ref} has the stopPolicy {each.spec.stop_policy}"
                return denied(Denial.QUEUE_STOPPED, message, "Set it to None")
        if unknown := [name for name in _flavor_names(queue) if name not in snapshot.table(ResourceFlavor)]:
            if snapshot.lacks("ResourceFlavor"):
                return cannot_tell_reason("not every ResourceFlavor could be read")
            message = f"ClusterQueue {queue.ref} is inactive, because its ResourceFlavor {unknown[0]} was not found"
            return denied(Denial.QUEUE_STOPPED, message, "Create it")
        topologies = (snapshot.table(ResourceFlavor)[name].spec.topology_name for name in _flavor_names(queue))
        if unknown := [name for name in topologies if name and name not in snapshot.table(KueueTopology)]:
            if snapshot.lacks("KueueTopology"):
                return cannot_tell_reason("not every Topology of Kueue could be read")
            # A queue that hands its work to other clusters does so by a check, and needs no Topology here.
            if not self.checks_on(queue, _flavor_names(queue)):
                message = f"ClusterQueue {queue.ref} is inactive, because the Topology {unknown[0]} was not found"
                return denied(Denial.QUEUE_STOPPED, message, "Create it")
        return self._closed_to(queue, ref.namespace) or queue

    def _closed_to(self, queue: ClusterQueue, namespace: str) -> Reason | None:
        selector, found = queue.spec.namespace_selector, self._snapshot.table(Namespace).get(namespace)
        labels = {"kubernetes.io/metadata.name": namespace, **(found.metadata.labels if found else {})}
        if selector and not found and any(each.key not in labels for each in selector.requirements):
            return cannot_tell_reason(f"ClusterQueue {queue.ref} selects namespaces, and {namespace} was not read")
        if selector is None or not selector.matches(labels):
            message = f"The namespaceSelector of ClusterQueue {queue.ref} does not take {namespace}"
            return denied(Denial.QUEUE_STOPPED, message, "Label the namespace, or set the selector to {} for all")
        return None

    def priority_of(self, workload: Object, pods: Sequence[Pod]) -> int:
        if isinstance(workload, KueueWorkload):
            return workload.spec.priority
        found = self._snapshot.table(WorkloadPriorityClass).get(_label(_PRIORITY_CLASS, workload, pods))
        return found.value if found else next(filter(None, (pod.spec.priority for pod in pods)), 0)

    def request_of(self, workload: Object, name: str, pod: Pod, count: int) -> PodSetRequest:
        stated = workload.status.resource_requests if isinstance(workload, KueueWorkload) else ()
        if found := next((each for each in stated if each.name == name), None):
            return PodSetRequest(pod, {key: each.value for key, each in found.resources.items()} | {"pods": count})
        amounts = {key: each * count for key, each in pod.spec.effective_requests().items()}
        return PodSetRequest(pod, {key: n for key, n in amounts.items() if key not in self._excluded} | {"pods": count})

    @cached_property
    def _excluded(self) -> set[str]:
        """The resources that some admitted Workload asks for and was not charged."""
        found: set[str] = set()
        for workload in self._snapshot.table(KueueWorkload).values():
            admission, sets = workload.status.admission, {each.name: each for each in workload.spec.pod_sets}
            for each in admission.pod_set_assignments if admission else ():
                if (pod_set := sets.get(each.name)) and pod_set.template and each.flavors:
                    asked = pod_set.template.spec.effective_requests()
                    found |= {name for name, figure in asked.items() if figure and name not in each.flavors}
        return found

    def ahead_of(self, queue: ClusterQueue, priority: int, own: Object, gone: Collection[Ref]) -> Reason | None:
        """Under StrictFIFO nothing passes a Workload that waits."""
        line = self._lines.get(queue.ref.name, ()) if queue.spec.queueing_strategy == "StrictFIFO" else ()
        first = next((each for each in line if each.ref not in gone), None)
        if first is None or first is own or first.spec.priority < priority:
            return None
        message = f"ClusterQueue {queue.ref} admits in strict order, and Workload {first.ref} is ahead of it"
        return denied(Denial.QUEUE_ORDER, message, "Wait for that one, or give this a higher priority")

    @cached_property
    def _lines(self) -> dict[str, list[KueueWorkload]]:
        lines, queues = defaultdict(list), self._snapshot.table(LocalQueue)
        for each in self._snapshot.table(KueueWorkload).values():
            local = queues.get(Ref(each.ref.namespace, each.spec.queue_name))
            if local and each.is_waiting and each.spec.active and not each.status.admission:
                lines[local.spec.cluster_queue].append(each)
        for line in lines.values():
            line.sort(key=lambda each: (-each.spec.priority, each.metadata.creation_timestamp, each.ref))
        return lines

    def assign(
        self, queue: ClusterQueue, requests: Sequence[PodSetRequest], avoid: Collection[str] = ()
    ) -> FlavorAssignment | Reason:
        """Nothing is charged. Each pod set gets, for each group of resources, the first flavor that has room."""
        groups, use = queue.spec.resource_groups, defaultdict[QuotaKey, Exact](int)
        covered, flavors = {name for group in groups for name in group.covered_resources}, []
        for request in requests:
            if lacking := [name for name, n in request.amounts.items() if n and name not in (*covered, "pods")]:
                message = f"ClusterQueue {queue.ref} has no quota for {listing(lacking)}, which the pods ask for"
                return denied(Code.QUEUE_QUOTA, message, "Add that to the queue's coveredResources")
            chosen = []
            for group in groups:
                if amounts := {name: n for name in group.covered_resources if (n := request.amounts.get(name))}:
                    flavor = self._flavor(queue, group, request.pod, amounts, use, avoid)
                    if isinstance(flavor, Reason):
                        return flavor
                    chosen.append(flavor)
                    for name, figure in amounts.items():
                        use[QuotaKey(flavor.ref.name, name)] += figure
            flavors.append(tuple(chosen))
        return FlavorAssignment(flavors, use)

    def _flavor(
        self,
        queue: ClusterQueue,
        group: ResourceGroup,
        pod: Pod,
        amounts: Mapping[str, Exact],
        use: QuotaUse,
        avoid: Collection[str],
    ) -> ResourceFlavor | Reason:
        node, table = self.tree[queue.ref.name], self._snapshot.table(ResourceFlavor)
        fitting, shortages, misfits = [], [], []
        for flavor in (table[each.name] for each in group.flavors if each.name not in avoid):
            wanted = {(key := QuotaKey(flavor.ref.name, name)): n + use.get(key, 0) for name, n in amounts.items()}
            if misfit := self._misfit(queue, flavor, pod):
                misfits.append(f"{flavor.ref} {misfit}")
            elif short := [key for key, figure in wanted.items() if figure > node.available(key)]:
                key = max(
                    short, key=lambda key: (wanted[key] > node.available(key, if_empty=True), "/" in key.resource)
                )
                shortages.append((wanted[key] > node.available(key, if_empty=True), key, wanted[key]))
            else:
                borrows = any(node.used[key] + figure > node.quota[key] for key, figure in wanted.items())
                fitting.append((borrows and queue.spec.flavor_fungibility.when_can_borrow == "TryNextFlavor", flavor))
        if fitting:
            return min(fitting, key=lambda each: each[0])[1]
        if not shortages:
            message = f"No flavor of ClusterQueue {queue.ref} suits its pods: {listing(misfits) or 'there is none'}"
            return denied(Denial.NO_FLAVOR, message, "Change the pod, or add a flavor")
        is_never, key, figure = min(shortages, key=lambda each: each[0])
        have = amount(key.resource, max(0, node.available(key, if_empty=is_never)))
        others = ", and no other flavor has enough" if len(shortages) > 1 else ""
        needs = f"{key.resource} in flavor {key.flavor}{others}; it needs {amount(key.resource, figure)}"
        if is_never:
            message = f"ClusterQueue {queue.ref} can never give more than {have} {needs}"
            return denied(Code.QUEUE_QUOTA, message, "Raise the quota, or ask for less")
        message = f"ClusterQueue {queue.ref} has quota left for {have} {needs}"
        return denied(Code.QUEUE_QUOTA, message, "Wait for the queue's other work to end, or raise the quota")

    def _misfit(self, queue: ClusterQueue, flavor: ResourceFlavor, pod: Pod) -> str:
        """Of the pod's selectors, only those on the flavor's own labels count."""
        spec, labels, notes = pod.spec, flavor.spec.node_labels, pod.metadata.annotations
        if taint := first_untolerated(flavor.spec.node_taints, spec.tolerations + flavor.spec.tolerations):
            return f"has the taint {taint}"
        required = spec.affinity.node_affinity.required
        terms = required.node_selector_terms if required else ()
        if any(labels.get(key, value) != value for key, value in spec.node_selector.items()) or (
            terms and not any(all(e.matches(labels) for e in t.match_expressions if e.key in labels) for t in terms)
        ):
            return "is for other nodes than it selects"
        level, name = notes.get(REQUIRED) or notes.get(PREFERRED), flavor.spec.topology_name
        if not (level or notes.get(UNCONSTRAINED) == "true" or SLICES in notes):
            table = self._snapshot.table(ResourceFlavor)
            is_implied = all(table[each].spec.topology_name for each in _flavor_names(queue))
            return "takes only pods that ask for a topology" if name and not is_implied else ""
        topology = self._snapshot.table(KueueTopology).get(name)
        if level and topology and all(each.node_label != level for each in topology.spec.levels):
            return f"has no topology level {level}"
        return "" if name else "has no topology"

    def checks_on(self, queue: ClusterQueue, flavors: Collection[str]) -> list[str]:
        rules = queue.spec.admission_checks_strategy.admission_checks
        named = (each.name for each in rules if not each.on_flavors or not set(each.on_flavors).isdisjoint(flavors))
        return [*queue.spec.admission_checks, *named]

    def victims_for(
        self, queue: ClusterQueue, requests: Sequence[PodSetRequest], priority: int, gone: Collection[Ref]
    ) -> list[KueueWorkload]:
        """The Workloads that Kueue would preempt for it, if any would do. The figures are left as they were."""
        taken: list[tuple[KueueWorkload, QuotaNode]] = []
        own = self.tree[queue.ref.name]

        def fits() -> bool:
            found = self.assign(queue, requests)
            if isinstance(found, Reason):
                return False
            # Quota is taken back from other queues only up to the queue's own.
            borrows = any(own.used[key] + figure > own.quota[key] for key, figure in found.use.items())
            return not (borrows and any(node is not own for _, node in taken))

        for workload, node in self._candidates(queue, priority):
            use = reserved_by(workload)
            may_go = node is own or any(node.used[key] > node.quota[key] for key in use)
            if may_go and workload.ref not in gone and not fits():
                node.charge(use, -1)
                taken.append((workload, node))
        is_enough = fits()
        for each in taken[::-1] if is_enough else ():
            each[1].charge(reserved_by(each[0]))
            taken.remove(each)
            if not fits():
                each[1].charge(reserved_by(each[0]), -1)
                taken.append(each)
        for workload, node in taken:
            node.charge(reserved_by(workload))
        return [workload for workload, _ in taken] if is_enough else []

    def _candidates(self, queue: ClusterQueue, priority: int) -> Iterator[tuple[KueueWorkload, QuotaNode]]:
        """Those of other queues first, then the lowest priority, then the newest."""
        own, policy, found = self.tree[queue.ref.name], queue.spec.preemption, []
        for each in self._snapshot.table(KueueWorkload).values():
            node = self.tree.get(each.status.admission.cluster_queue) if each.status.admission else None
            rule = policy.within_cluster_queue if node is own else policy.reclaim_within_cohort
            if node and node.root is own.root and rule != "Never" and (rule == "Any" or each.spec.priority < priority):
                found.append((each, node))
        found.sort(key=lambda each: each[0].metadata.creation_timestamp, reverse=True)
        return iter(sorted(found, key=lambda each: (each[1] is own, each[0].spec.priority)))

    def in_flavors(self, spec: PodSpec, flavors: Sequence[ResourceFlavor]) -> PodSpec:
        """As Kueue leaves it when it lets the pods start. A topology has only the nodes that have all its levels."""
        labels = {key: value for each in flavors for key, value in each.spec.node_labels.items()}
        tolerations = tuple(toleration for each in flavors for toleration in each.spec.tolerations)
        topologies = filter(None, (self._snapshot.table(KueueTopology).get(e.spec.topology_name) for e in flavors))
        if levels := tuple(Requirement(it.node_label, "Exists") for each in topologies for it in each.spec.levels):
            own = spec.affinity.node_affinity
            terms = own.required.node_selector_terms if own.required else (NodeSelectorTerm(),)
            required = NodeSelector(tuple(replace(e, match_expressions=e.match_expressions + levels) for e in terms))
            spec = replace(spec, affinity=replace(spec.affinity, node_affinity=replace(own, required=required)))
        return replace(spec, node_selector={**spec.node_selector, **labels}, tolerations=spec.tolerations + tolerations)


def pod_group_doubts(pods: Sequence[Pod]) -> Iterator[str]:
    """For bare pods that were admitted one by one. Kueue takes a group as one, which may come out otherwise."""
    groups: dict[Ref, list[Pod]] = defaultdict(list)
    for pod in pods:
        if name := pod.metadata.labels.get(POD_GROUP_NAME) or pod.metadata.annotations.get(POD_GROUP_NAME):
            groups[Ref(pod.metadata.namespace, name)].append(pod)
    for ref, own in groups.items():
        first = {frozenset(pod.spec.effective_requests().items()): pod.spec for pod in own}
        alike = [first[frozenset(pod.spec.effective_requests().items())] for pod in own]
        if (size := own[0].metadata.annotations.get(POD_GROUP_SIZE, "an unstated number of")) != str(len(own)):
            yield f"Kueue's pod group {ref} is to have {size} pods, and the file has {len(own)}"
        elif len(own) > 1 and any(REQUIRED in pod.metadata.annotations for pod in own):
            yield f"gpuledger does not implement the required topology of Kueue's pod group {ref}"
        elif any(pod.spec.node_selector != it.node_selector for pod, it in zip(own, alike, strict=True)):
            yield f"Kueue may give the pods of its pod group {ref} other flavors together than one by one"


def _metadata_of(workload: Object) -> Metadata:
    """Kueue never sees a CronJob, but only its Jobs."""
    return workload.spec.job_template.metadata if isinstance(workload, CronJob) else workload.metadata


def _label(key: str, workload: Object, pods: Sequence[Pod]) -> str:
    return next(
        filter(None, (each.labels.get(key) for each in (_metadata_of(workload), *(p.metadata for p in pods)))), ""
    )


def _flavor_names(queue: ClusterQueue) -> list[str]:
    return [each.name for group in queue.spec.resource_groups for each in group.flavors]
