"""Give claims their devices and their pods, and take them back. Every write is guarded by a resourceVersion."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from gpuledger.cluster.claims import EXTENDED_CLAIM_ANNOTATION, FINALIZER, Allocation, ResourceClaim
from gpuledger.cluster.devices import DeviceClass
from gpuledger.cluster.links import claims_of, pods_using
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.times import timestamp
from gpuledger.connect.api_objects import Reply
from gpuledger.connect.client import StatusError
from gpuledger.errors import GpuledgerError
from gpuledger.runtime.logs import log
from gpuledger.scheduler.allocations import Data, allocation_data, completed, consumer, extended_claim, renamed
from gpuledger.scheduler.readiness import lists
from gpuledger.scheduler.writes import ChangedError, Writes
from gpuledger.simulation.requests import Binding

_MOST_TRIES = 5
_WATCH_SECONDS = 10


class _Order(NamedTuple):
    claim: ResourceClaim
    # None for a claim that has its devices already.
    allocation: Allocation | None
    pods: list[Pod]


class Reserver:
    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._writer = writes.writer
        self._snapshot = writes.snapshot
        self._classes: dict[str, DeviceClass] = {}
        self._configs: dict[str, tuple[str, list[Data]]] = {}
        self._last_written = 0

    def reserve(self, bindings: Sequence[Binding]) -> dict[Ref, GpuledgerError]:
        """Returns what went wrong, by pod. A claim is written once, for all its pods."""
        failures: dict[Ref, GpuledgerError] = {}
        orders: dict[Ref, _Order] = {}
        self._classes = dict(self._snapshot.classes)
        extended = self._make_extended_claims(bindings, failures)
        for binding in (each for each in bindings if each.pod.ref not in failures):
            planned = [(claim.ref, claim.status.allocation) for claim in binding.claims] + extended.get(
                binding.pod.ref, []
            )
            for ref, allocation in planned:
                claim = self._snapshot.claims.get(ref)
                if claim is None or allocation is None:
                    failures[binding.pod.ref] = ChangedError(f"the claim {ref} has gone")
                elif ref in orders:
                    orders[ref].pods.append(binding.pod)
                elif not lists(claim, binding.pod):
                    fresh = None if claim.allocated else completed(self._snapshot, allocation)
                    orders[ref] = _Order(claim, fresh, [binding.pod])
        for order, outcome in self._writes.each(self._reserve, orders.values()):
            if isinstance(outcome, GpuledgerError):
                self._writes.doubt(order.claim, outcome)
                failures |= {pod.ref: outcome for pod in order.pods}
            elif outcome.metadata.resource_version.isdecimal():
                self._last_written = max(self._last_written, int(outcome.metadata.resource_version))
        named = [
            (binding, ref)
            for binding in bindings
            if binding.pod.ref not in failures
            for ref, _ in extended.get(binding.pod.ref, [])
        ]
        for (binding, _), answer in self._writes.each(lambda each: self._name_in_status(*each), named):
            failures |= {binding.pod.ref: answer} if isinstance(answer, GpuledgerError) else {}
        return failures

    def sees_earlier_writes(self) -> bool:
        """Of two schedulers that give out one device, the one that wrote later then sees the other's claim."""
        return self._writes.loop.informer.reach(ResourceClaim, str(self._last_written), _WATCH_SECONDS)

    def release(self, pods: Iterable[Pod]) -> None:
        """What cannot be released now is found again by the next plan."""
        leaving: dict[Ref, tuple[ResourceClaim, list[Pod]]] = {}
        for pod in pods:
            for link in claims_of(self._snapshot, self._snapshot.pods.get(pod.ref, pod)):
                if link.claim and (link.extended or lists(link.claim, pod)):
                    leaving.setdefault(link.claim.ref, (link.claim, []))[1].append(pod)
        # A pod that was bound by hand may be missing from `reservedFor`.
        in_use = {r for r, (it, _) in leaving.items() if any(p.spec.node_name for p in pods_using(self._snapshot, it))}
        done = self._writes.each(lambda ref: self._release(*leaving[ref], in_use=ref in in_use), leaving)
        for ref, outcome in done:
            if isinstance(outcome, GpuledgerError) and not isinstance(outcome, ChangedError):
                self._writes.doubt(leaving[ref][0], outcome)
                log.warning(f"the claim {ref} is not released yet: {outcome}")

    def _make_extended_claims(
        self, bindings: Sequence[Binding], failures: dict[Ref, GpuledgerError]
    ) -> dict[Ref, list[tuple[Ref, Allocation | None]]]:
        """A claim that an earlier attempt left unallocated was made for another node, and is replaced."""
        found: dict[Ref, list[tuple[Ref, Allocation | None]]] = {}
        todo = []
        for binding in (each for each in bindings if each.pod.spec.names_extended_resource()):
            owned = [each for each in self._snapshot.claims_by_owner[binding.pod.ref] if _is_extended(each)]
            if binding.extended_claim and binding.extended_claim.ref in [each.ref for each in owned if each.allocated]:
                found[binding.pod.ref] = [(binding.extended_claim.ref, binding.extended_claim.status.allocation)]
            elif (
                binding.extended_claim or owned or binding.pod.status.extended_resource_claim_status.resource_claim_name
            ):
                todo.append((binding, owned))

        def make(each: tuple[Binding, list[ResourceClaim]]) -> ResourceClaim | Pod | None:
            binding, leftovers = each
            for claim in leftovers:
                self._writer.delete(claim)
            if binding.extended_claim:
                return self._writer.create(extended_claim(binding, self._api_version).manifest).typed(ResourceClaim)
            return self._set_extended_status(binding.pod, None)

        for (binding, _), made in self._writes.each(make, todo):
            if isinstance(made, GpuledgerError):
                failures[binding.pod.ref] = made
            elif made and binding.extended_claim and (allocation := binding.extended_claim.status.allocation):
                found[binding.pod.ref] = [
                    (made.ref, renamed(allocation, extended_claim(binding, self._api_version).names))
                ]
        return found

    @property
    def _api_version(self) -> str:
        served = self._writes.loop.informer.serves(ResourceClaim)
        return served.api_version if served else ResourceClaim.VERSIONS[0]

    def _name_in_status(self, binding: Binding, claim: Ref) -> Pod | None:
        if binding.pod.status.extended_resource_claim_status.resource_claim_name == claim.name:
            return None
        mappings = extended_claim(binding, self._api_version).mappings
        return self._set_extended_status(binding.pod, {"resourceClaimName": claim.name, "requestMappings": mappings})

    def _set_extended_status(self, pod: Pod, status: Data | None) -> Pod:
        changes = {"metadata": {"uid": pod.metadata.uid}, "status": {"extendedResourceClaimStatus": status}}
        return self._writer.patch(pod, changes, "status").typed(Pod)

    def _reserve(self, order: _Order) -> ResourceClaim:
        def attempt(claim: ResourceClaim) -> ResourceClaim:
            if claim.metadata.deletion_timestamp or claim.status.allocation != order.claim.status.allocation:
                raise ChangedError(f"the claim {claim.ref} was changed by someone else")
            users = msgspec.to_builtins(claim.status.reserved_for)
            status: Data = {"reservedFor": [*users, *(consumer(pod) for pod in order.pods if not lists(claim, pod))]}
            if order.allocation:
                if FINALIZER in claim.metadata.finalizers:
                    reply = self._read(claim)
                else:
                    reply = self._writer.mark(claim, finalizer=FINALIZER)
                    claim = reply.typed(ResourceClaim)
                now = timestamp(self._writes.loop.clock())
                status["allocation"] = allocation_data(order.allocation, reply.data(), self._config_of, now)
            return self._patch_status(claim, status)

        return self._until_no_conflict(order.claim, attempt)

    def _release(self, claim: ResourceClaim, pods: list[Pod], *, in_use: bool) -> ResourceClaim:
        def attempt(claim: ResourceClaim) -> ResourceClaim:
            uids = {pod.metadata.uid for pod in pods}
            others = [each for each in claim.status.reserved_for if each.uid not in uids]
            if len(others) == len(claim.status.reserved_for):
                return claim
            status: Data = {"reservedFor": msgspec.to_builtins(others)}
            # The controller manager clears an allocation only when it removes the last user itself.
            if not (others or in_use) and FINALIZER in claim.metadata.finalizers:
                status |= {"allocation": None, "devices": None}
            return self._patch_status(claim, status)

        # Our view of the pods may be behind, and one that is bound must keep its devices.
        current = [self._writer.read(Pod, pod.ref) for pod in pods]
        bound = {each.metadata.uid for each in current if each and each.spec.node_name}
        pods = [pod for pod in pods if pod.metadata.uid not in bound]
        released = self._until_no_conflict(claim, attempt)
        if _is_extended(claim) and pods:
            self._writer.delete(claim)
        return released

    def _until_no_conflict(
        self, claim: ResourceClaim, attempt: Callable[[ResourceClaim], ResourceClaim]
    ) -> ResourceClaim:
        for _ in range(_MOST_TRIES):
            try:
                return attempt(claim)
            except StatusError as error:
                if error.status not in (404, 409):
                    raise
            claim = self._read(claim).typed(ResourceClaim)
        raise ChangedError(f"the claim {claim.ref} keeps being changed by someone else")

    def _read(self, claim: ResourceClaim) -> Reply:
        reply = self._writer.get(claim)
        if reply is None or reply.typed(ResourceClaim).metadata.uid != claim.metadata.uid:
            raise ChangedError(f"the claim {claim.ref} has gone")
        return reply

    def _patch_status(self, claim: ResourceClaim, status: Data) -> ResourceClaim:
        return self._writer.patch(claim, {"metadata": _unchanged(claim), "status": status}, "status").typed(
            ResourceClaim
        )

    def _config_of(self, name: str) -> list[Data]:
        known = self._classes.get(name)
        version, config = self._configs.get(name, ("", []))
        if known is None or version != known.metadata.resource_version:
            reply = self._writer.get(known) if known else None
            if known is None or reply is None:
                raise ChangedError(f"the DeviceClass {name} has gone")
            config = reply.data().get("spec", {}).get("config", [])
            self._configs[name] = known.metadata.resource_version, config
        return config


def _is_extended(claim: ResourceClaim) -> bool:
    return claim.metadata.annotations.get(EXTENDED_CLAIM_ANNOTATION) == "true"


def _unchanged(claim: ResourceClaim) -> Data:
    return {"resourceVersion": claim.metadata.resource_version}
