"""What the API server does to a pod that is created: the defaults that it adds, and what it rejects.

Webhooks and admission policies are not run.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

from msgspec.structs import replace

from gpuledger.cluster.admission import LimitRange, LimitRangeItem, RuntimeClass
from gpuledger.cluster.owners import owner_chain
from gpuledger.cluster.pods import Container, Pod, PodSpec, Resources
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.scheduling import PriorityClass
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.taints import Toleration
from gpuledger.placement.group import amount
from gpuledger.placement.reasons import Reason
from gpuledger.policy.denials import Denial, denied, not_found

_BUILT_IN_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
# GKE, EKS and AKS turn on the ExtendedResourceToleration plugin.
_MANAGED_LABELS = ("cloud.google.com/gke-nodepool", "eks.amazonaws.com/", "kubernetes.azure.com/cluster")
_MANAGED_VERSIONS = ("-gke.", "-eks-")


class PodAdmission:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def admit(self, pod: Pod) -> Pod | Reason:
        """The pod as it would be stored."""
        namespace = pod.metadata.namespace
        ranges = [each for ref, each in sorted(self._snapshot.table(LimitRange).items()) if ref.namespace == namespace]
        spec = self._with_priority(_with_defaults(pod.spec, ranges))
        spec = spec if isinstance(spec, Reason) else self._with_runtime_class(spec)
        if isinstance(spec, Reason):
            return spec
        if fault := next(_faults(spec), None):
            return denied(Denial.INVALID_POD, f"The API server would reject its pods: {fault[0]}", fault[1])
        for each in ranges:
            if breach := next(_breaches(spec, each), None):
                advice = "Change the pod's resources, or the LimitRange"
                return denied(Denial.LIMIT_RANGE, f"LimitRange {each.ref} {breach}", advice)
        if spec.names_extended_resource() and self._adds_tolerations:
            added = [each for each in _tolerations_for(spec) if each not in spec.tolerations]
            spec = replace(spec, tolerations=(*spec.tolerations, *added))
        return replace(pod, spec=spec)

    def _with_priority(self, spec: PodSpec) -> PodSpec | Reason:
        classes, name = self._snapshot.table(PriorityClass), spec.priority_class_name
        defaults = (each for each in classes.values() if each.global_default)
        found = classes.get(name) if name else min(defaults, key=lambda each: each.value, default=None)
        # A pod that states its priority was saved from a cluster, and has been through this.
        if spec.priority is not None or not (name or found):
            return spec
        if found:
            policy = found.preemption_policy or spec.preemption_policy
            return replace(spec, priority_class_name=found.ref.name, priority=found.value, preemption_policy=policy)
        if name in _BUILT_IN_PRIORITIES:
            return replace(spec, priority=_BUILT_IN_PRIORITIES[name])
        return not_found(self._snapshot, Denial.MISSING_PRIORITY_CLASS, "PriorityClass", name)

    def _with_runtime_class(self, spec: PodSpec) -> PodSpec | Reason:
        if not (name := spec.runtime_class_name):
            return spec
        if (found := self._snapshot.table(RuntimeClass).get(name)) is None:
            return not_found(self._snapshot, Denial.MISSING_RUNTIME_CLASS, "RuntimeClass", name)
        for key, value in found.scheduling.node_selector.items():
            if (own := spec.node_selector.get(key, value)) != value:
                message = f"The pod selects {key}={own}, and its RuntimeClass {name} selects {key}={value}"
                return denied(Denial.INVALID_POD, message, "Drop one of the two")
        return replace(
            spec,
            overhead=found.overhead.pod_fixed or spec.overhead,
            node_selector={**spec.node_selector, **found.scheduling.node_selector},
            tolerations=spec.tolerations + found.scheduling.tolerations,
        )

    @cached_property
    def _adds_tolerations(self) -> bool:
        """No object says whether the plugin is on. Pods that exist show it, and failing that the cloud does."""
        snapshot, is_seen = self._snapshot, False
        stored = (pod for pod in snapshot.pods.values() if pod.metadata.resource_version)
        for pod in {pod.metadata.owner: pod for pod in stored if pod.spec.names_extended_resource()}.values():
            if not (wanted := set(_tolerations_for(pod.spec))) <= set(pod.spec.tolerations):
                return False
            specs = (getattr(owner, "spec", None) for _, owner in owner_chain(snapshot, pod))
            template = next(filter(None, (getattr(each, "template", None) for each in specs)), None)
            is_seen |= bool(template) and not wanted <= set(template.spec.tolerations if template else ())
        return is_seen or any(
            any(mark in node.status.node_info.kubelet_version for mark in _MANAGED_VERSIONS)
            or any(key.startswith(_MANAGED_LABELS) for key in node.metadata.labels)
            for node in snapshot.nodes.values()
        )


def is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def effective_limits(spec: PodSpec) -> dict[str, Exact]:
    """The pod's limits, added up as its requests are. Overhead adds only to a limit that exists."""

    def only_limits(containers: tuple[Container, ...]) -> tuple[Container, ...]:
        return tuple(replace(each, resources=Resources(each.resources.limits)) for each in containers)

    bare = PodSpec(containers=only_limits(spec.containers), init_containers=only_limits(spec.init_containers))
    limits = bare.effective_requests()
    limits |= {name: each.value for name, each in spec.resources.limits.items()} if spec.resources else {}
    return {name: n + (spec.overhead[name].value if n and name in spec.overhead else 0) for name, n in limits.items()}


def _tolerations_for(spec: PodSpec) -> list[Toleration]:
    names = {name for each in spec.containers + spec.init_containers for name in each.requests if is_extended(name)}
    return [Toleration(name, "Exists", effect="NoSchedule") for name in sorted(names)]


def _with_defaults(spec: PodSpec, ranges: list[LimitRange]) -> PodSpec:
    """A container's own limit is its request before any LimitRange is read."""
    items = [item for each in ranges for item in each.spec.limits[::-1] if item.type == "Container"]

    def filled(container: Container) -> Container:
        limits, requests = container.resources.limits, container.requests
        for item in items:
            limits = {**item.max, **item.default, **limits}
            requests = {**item.min, **item.max, **item.default, **item.default_request, **requests}
        return replace(container, resources=replace(container.resources, limits=limits, requests=requests))

    if not items:
        return spec
    containers, init_containers = (tuple(map(filled, each)) for each in (spec.containers, spec.init_containers))
    return replace(spec, containers=containers, init_containers=init_containers)


def _faults(spec: PodSpec) -> Iterator[tuple[str, str]]:
    """Each with advice."""
    if not spec.containers:
        yield "they have no container", "Check the indentation of the template"
    for container in spec.containers + spec.init_containers:
        who, limits = f"container {container.name}".strip(), container.resources.limits
        for name, asked in container.requests.items():
            limit, is_whole = limits.get(name), is_extended(name) or name.startswith("deviceclass.resource.")
            asks = f"{who} asks for {asked.text} {name}"
            if is_whole and asked.value != int(asked.value):
                yield (
                    f"{asks}, which is no whole number",
                    "Ask for whole units; to share a card, use a slice or a claim",
                )
            elif (is_extended(name) or name.startswith("hugepages-")) and limit != asked:
                yield f"{asks} with {f'a limit of {limit.text}' if limit else 'no limit'}", "Give it an equal limit"
            elif limit and asked.value > limit.value:
                yield f"{asks}, above its limit of {limit.text}", "Raise the limit, which may be a LimitRange's default"
        for use in container.resources.claims:
            if all(each.name != use.name for each in spec.resource_claims):
                yield f"{who} uses the claim {use.name}, which the pod lacks", "Add it to spec.resourceClaims"


def _breaches(spec: PodSpec, limit_range: LimitRange) -> Iterator[str]:
    for item in limit_range.spec.limits:
        if item.type == "Pod":
            requests = replace(spec, overhead={}).effective_requests()
            yield from _outside(item, "the pod", requests, effective_limits(replace(spec, overhead={})))
        for each in spec.containers + spec.init_containers if item.type == "Container" else ():
            asked, limits = ({k: v.value for k, v in it.items()} for it in (each.requests, each.resources.limits))
            yield from _outside(item, f"container {each.name}".strip(), asked, limits)


def _outside(
    item: LimitRangeItem, who: str, requests: Mapping[str, Exact], limits: Mapping[str, Exact]
) -> Iterator[str]:
    def has(figures: Mapping[str, Exact], name: str) -> str:
        return amount(name, figures[name]) if name in figures else "none"

    for name, least in item.min.items():
        if name not in requests or min(requests[name], limits.get(name, least.value)) < least.value:
            yield f"wants at least {least.text} {name} for each {item.type}, and {who} asks for {has(requests, name)}"
    for name, most in item.max.items():
        if name not in limits or max(limits[name], requests.get(name, 0)) > most.value:
            yield f"wants a limit of at most {most.text} {name} for each {item.type}, and {who} has {has(limits, name)}"
    for name, times in item.max_limit_request_ratio.items():
        if not (requests.get(name) and limits.get(name)) or limits[name] > requests[name] * times.value:
            figures = f"{who} has the request {has(requests, name)} and the limit {has(limits, name)}"
            yield f"wants a limit of {name} of at most {times.text} times the request, and {figures}"
