"""ResourceQuotas: what each object costs them, and what they have left."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from gpuledger.cluster.admission import QuotaScope, ResourceQuota
from gpuledger.cluster.claims import ClaimSpec, ResourceClaim
from gpuledger.cluster.devices import CLASS_RESOURCE_PREFIX
from gpuledger.cluster.meta import Object, Ref, api_kind_of
from gpuledger.cluster.pods import Pod, PodSpec
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import Requirement
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import DEFAULT_CLASS_ANNOTATION, PersistentVolumeClaim, StorageClass, VolumeClaimSpec
from gpuledger.placement.group import amount
from gpuledger.placement.reasons import Reason
from gpuledger.policy.denials import Denial, denied
from gpuledger.policy.pod_admission import effective_limits
from gpuledger.policy.queues import total

_COMPUTE = ("cpu", "memory", "ephemeral-storage")
# A request for all devices is charged the most that a claim can hold.
_ALL_DEVICES = 32
_PER_CLASS = ".deviceclass.resource.k8s.io/devices"


class Charge(NamedTuple):
    """What one object takes, under the names that quotas use."""

    namespace: str
    amounts: Mapping[str, Exact]
    # For a pod. Only pods are under a quota that has scopes.
    spec: PodSpec | None = None


class ResourceQuotas:
    """Make it before the snapshot is changed, and tell it of each change."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_namespace: dict[str, list[ResourceQuota]] = defaultdict(list)
        for ref, quota in sorted(snapshot.table(ResourceQuota).items()):
            self._by_namespace[ref.namespace].append(quota)
        self._used: dict[Ref, dict[str, Exact]] = {}

    def covers(self, namespace: str) -> bool:
        return namespace in self._by_namespace

    def of_new_pod(self, pod: Pod) -> list[Charge]:
        """With the claims that will be made for it."""
        snapshot, namespace, spec = self._snapshot, pod.metadata.namespace, pod.spec
        made = [self._of_volume(each.ephemeral.volume_claim_template.spec) for each in spec.volumes if each.ephemeral]
        requests = spec.effective_requests()
        classes = {name: by for name in requests if "/" in name and (by := snapshot.class_serving(name))}
        if served := {by.ref.name + _PER_CLASS: requests[n] for n, by in classes.items() if n not in self._of_plugins}:
            made.append({"count/resourceclaims.resource.k8s.io": 1, **served})
        claims = self.of_templates(namespace, (each.resource_claim_template_name for each in spec.resource_claims))
        return [self.of(pod), *claims, *(Charge(namespace, each) for each in made)]

    def of_templates(self, namespace: str, names: Iterable[str]) -> list[Charge]:
        """For a claim made from each."""
        found = (self._snapshot.templates.get(Ref(namespace, name)) for name in names)
        return [Charge(namespace, self._of_claim(each.spec.spec)) for each in found if each]

    def of(self, obj: Object) -> Charge:
        namespace = obj.metadata.namespace
        if isinstance(obj, Pod):
            return Charge(namespace, _of_pod(obj.spec), obj.spec)
        if isinstance(obj, ResourceClaim):
            return Charge(namespace, self._of_claim(obj.spec))
        if isinstance(obj, PersistentVolumeClaim):
            return Charge(namespace, self._of_volume(obj.spec))
        group = obj.api_version.rpartition("/")[0]
        return Charge(namespace, {f"count/{api_kind_of(obj).lower()}s{'.' if group else ''}{group}": 1})

    def refusal(self, charges: Iterable[tuple[Charge, int]], who: str) -> Reason | None:
        """Each charge comes with how many times it is made."""
        charges = list(charges)
        for charge, _ in charges:
            for quota in self._over(charge):
                if charge.spec and (lacking := next(_unstated(charge.spec, quota), None)):
                    advice = "State it for each container, or give the namespace a LimitRange with a default"
                    return denied(Denial.RESOURCE_QUOTA, f"ResourceQuota {quota.ref} counts {lacking}", advice)
        for quota, name, left, asked in self._demands(charges):
            if asked > left:
                hard = quota.spec.hard[name].value
                figures = f"allows {amount(name, hard)} {name} and has {amount(name, max(0, left))} left"
                message = f"ResourceQuota {quota.ref} {figures}; {who} would take {amount(name, asked)}"
                advice = f"Raise it to {amount(name, hard - left + asked)}, or end other work in {quota.ref.namespace}"
                return denied(Denial.RESOURCE_QUOTA, message, advice)
        return None

    def room_for(self, charges: Iterable[tuple[Charge, int]]) -> float:
        """How many times over these charges can be made."""
        charges = list(charges)
        if self.refusal(charges, ""):
            return 0
        return min((left // asked for _, _, left, asked in self._demands(charges)), default=math.inf)

    def charge(self, charges: Iterable[tuple[Charge, int]], sign: int = 1) -> None:
        for quota, name, _, asked in list(self._demands(charges)):
            self._used_of(quota)[name] += sign * asked

    def _demands(self, charges: Iterable[tuple[Charge, int]]) -> Iterator[tuple[ResourceQuota, str, Exact, Exact]]:
        """For each bound that is touched, what is left and what is asked."""
        asked: dict[tuple[Ref, str], Exact] = defaultdict(int)
        for charge, times in charges:
            for quota in self._over(charge):
                for name in quota.spec.hard.keys() & charge.amounts.keys():
                    asked[quota.ref, name] += charge.amounts[name] * times
        for (ref, name), figure in sorted(asked.items(), key=lambda item: ("/" not in item[0][1], item[0])):
            if figure:
                quota = self._snapshot.table(ResourceQuota)[ref]
                yield quota, name, quota.spec.hard[name].value - self._used_of(quota)[name], figure

    def _over(self, charge: Charge) -> list[ResourceQuota]:
        return [quota for quota in self._by_namespace.get(charge.namespace, ()) if _in_scope(quota, charge.spec)]

    def _used_of(self, quota: ResourceQuota) -> dict[str, Exact]:
        """The API server goes by the status. A bound that is not in it yet is worked out from the objects."""
        if quota.ref not in self._used:
            snapshot, namespace, found = self._snapshot, quota.ref.namespace, list[Object]()
            if not quota.spec.hard.keys() <= quota.status.used.keys():
                claims = (*snapshot.claims.values(), *snapshot.table(PersistentVolumeClaim).values())
                found = [*snapshot.pods_by_namespace[namespace], *(e for e in claims if e.ref.namespace == namespace)]
            used = total(each.amounts for each in map(self.of, found) if _in_scope(quota, each.spec))
            used.update({name: each.value for name, each in quota.status.used.items()})
            self._used[quota.ref] = used
        return self._used[quota.ref]

    def _of_claim(self, spec: ClaimSpec) -> dict[str, Exact]:
        """Of a request's alternatives, each class is charged its largest."""
        devices: Counter[str] = Counter()
        for request in spec.devices.requests:
            largest: Counter[str] = Counter()
            for ask in request.alternatives:
                largest |= Counter({ask.device_class_name: _ALL_DEVICES if ask.wants_all else ask.least_devices})
            devices += largest
        amounts: dict[str, Exact] = {"count/resourceclaims.resource.k8s.io": 1}
        for name, count in devices.items():
            amounts[name + _PER_CLASS] = amounts[f"requests.{CLASS_RESOURCE_PREFIX}{name}"] = count
            if (found := self._snapshot.classes.get(name)) and (resource := found.spec.extended_resource_name):
                amounts[f"requests.{resource}"] = count
        return amounts

    def _of_volume(self, spec: VolumeClaimSpec) -> dict[str, Exact]:
        size, name = spec.resources.requests.get("storage"), spec.storage_class_name
        if name is None:
            classes = self._snapshot.table(StorageClass).items()
            name = next(
                (key for key, it in classes if it.metadata.annotations.get(DEFAULT_CLASS_ANNOTATION) == "true"), ""
            )
        amounts: dict[str, Exact] = {"persistentvolumeclaims": 1, "requests.storage": size.value if size else 0}
        of_class = {f"{name}.storageclass.storage.k8s.io/{key}": each for key, each in amounts.items()}
        return {**amounts, **of_class, "count/persistentvolumeclaims": 1}

    @cached_property
    def _of_plugins(self) -> set[str]:
        return {name for node in self._snapshot.nodes.values() for name, each in node.allocatable.items() if each.value}


def _of_pod(spec: PodSpec) -> dict[str, Exact]:
    requests = spec.effective_requests()
    return {
        "pods": 1,
        "count/pods": 1,
        **{name: each for name, each in requests.items() if "/" not in name},
        **{f"requests.{name}": each for name, each in requests.items()},
        **{f"limits.{name}": each for name, each in effective_limits(spec).items() if name in _COMPUTE},
    }


def _unstated(spec: PodSpec, quota: ResourceQuota) -> Iterator[str]:
    """A quota on CPU or memory admits only pods that state it for every container, or for the pod as a whole."""
    for key in (
        sorted(quota.spec.hard) if not (spec.resources and (spec.resources.limits or spec.resources.requests)) else ()
    ):
        side, _, name = key.rpartition(".")
        for each in spec.containers + spec.init_containers if name in ("cpu", "memory") and "/" not in key else ():
            if name not in (each.resources.limits if side == "limits" else each.requests):
                yield f"{key}, and container {each.name} does not state it"


def _in_scope(quota: ResourceQuota, spec: PodSpec | None) -> bool:
    scopes = (*map(QuotaScope, quota.spec.scopes), *quota.spec.scope_selector.match_expressions)
    return not scopes or (spec is not None and all(_matches(scope, spec) for scope in scopes))


def _matches(scope: QuotaScope, spec: PodSpec) -> bool:
    name = scope.scope_name
    if name == "PriorityClass":
        labels = {name: spec.priority_class_name} if spec.priority_class_name else {}
        return Requirement(name, scope.operator, scope.values).matches(labels)
    if name in ("Terminating", "NotTerminating"):
        return (spec.active_deadline_seconds is not None) == (name == "Terminating")
    if name in ("BestEffort", "NotBestEffort"):
        stated = [each.resources for each in spec.containers + spec.init_containers] + [spec.resources]
        amounts = (
            it.get(key) for each in stated if each for it in (each.requests, each.limits) for key in _COMPUTE[:2]
        )
        return any(each and each.value for each in amounts) == (name == "NotBestEffort")
    terms = (*spec.affinity.pod_affinity.required, *spec.affinity.pod_anti_affinity.required)
    is_across = any(term.namespaces or term.namespace_selector is not None for term in terms)
    return name == "CrossNamespacePodAffinity" and is_across
