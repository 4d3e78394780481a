"""A pod's claims, made ready for the allocator once and then tried on many nodes."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeAlias

import msgspec

from gpuledger.cluster.claims import Ask, ClaimSpec, Constraint, DeviceClaim, Request, ResourceClaim
from gpuledger.cluster.devices import expressions
from gpuledger.cluster.extended_claims import extended_requests
from gpuledger.cluster.links import ClaimKey, Link
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.taints import first_untolerated
from gpuledger.placement.verdicts import Code, Refusal, cannot_tell
from gpuledger.selection.matching import Failure, fingerprint, names_read_by, selects
from gpuledger.selection.taints import blocking_taints

MAX_DEVICES_PER_CLAIM = 32
MAX_CONSUMERS_PER_CLAIM = 256
NOT_IN_CLASS, NOT_SELECTED, SELECTED = range(3)
# Equal for two parts of objects that say the same, and far quicker than `repr`.
encoded = msgspec.msgpack.Encoder(enc_hook=lambda each: each.text if isinstance(each, Quantity) else dict(each)).encode


class DeviceRequest:
    """A request, or one alternative of it."""

    def __init__(self, name: str, ask: Ask, of_class: tuple[str, ...], constraints: tuple[Constraint, ...]) -> None:
        self.name = name
        self.ask = ask
        self.of_class = of_class
        self.own = expressions(ask.selectors)
        scopes = (name, name.partition("/")[0])
        # Each with its position in the claim.
        self.constraints = [
            (at, each) for at, each in enumerate(constraints) if not each.requests or set(scopes) & set(each.requests)
        ]
        self._names = names_read_by(of_class + self.own)
        self._answers: dict[Hashable, int | Failure] = {}

    def selects(self, offer: Offer) -> int | Failure:
        key = fingerprint(offer, self._names)
        answer = self._answers.get(key)
        if answer is None:
            answer = SELECTED
            for selectors, refused in ((self.of_class, NOT_IN_CLASS), (self.own, NOT_SELECTED)):
                if (result := selects(selectors, offer)) is not True:
                    answer = result if isinstance(result, Failure) else refused
                    break
            self._answers[key] = answer
        return answer


Requests: TypeAlias = tuple[tuple[DeviceRequest, ...], ...]


class PendingClaim(NamedTuple):
    """A claim that has no devices yet."""

    link: Link
    # The options of each request, in order of preference.
    requests: Requests
    # Whether another pod may use it too.
    is_shared: bool


class ClaimReader:
    """Claims that ask for the same get the very same requests, and so share what their selectors have answered."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._requests: dict[bytes, Requests | Refusal] = {}

    def read(self, pod: Pod, link: Link) -> PendingClaim | Refusal | None:
        """None for a claim that has its devices already."""
        snapshot, claim, namespace = self._snapshot, link.claim, pod.metadata.namespace
        if claim is not None:
            if claim.metadata.deletion_timestamp:
                return Refusal(Code.CLAIM_UNUSABLE, f"Claim {claim.ref} is being deleted")
            if claim.allocated:
                return _check_allocated(snapshot, pod, claim)
            return unread(claim) or self._pending(pod, link, claim.spec)
        if link.name:
            return missing(snapshot, "ResourceClaim", Ref(namespace, link.name), Code.MISSING_CLAIM)
        template = snapshot.templates.get(Ref(namespace, link.template))
        if template is None:
            return missing(snapshot, "ResourceClaimTemplate", Ref(namespace, link.template), Code.MISSING_TEMPLATE)
        return unread(template) or self._pending(pod, link, template.spec.spec)

    def extended(self, pod: Pod, classes: Mapping[str, str]) -> PendingClaim | Refusal:
        """The claim that the scheduler would generate for these extended resources, given with their classes."""
        wanted = extended_requests(pod, classes)
        requests = [Request(each.name, Ask(classes[each.resource], count=each.devices)) for each in wanted]
        link = Link(ClaimKey("Pod", pod.ref), None, extended=True)
        return self._pending(pod, link, ClaimSpec(DeviceClaim(tuple(requests))))

    def _pending(self, pod: Pod, link: Link, spec: ClaimSpec) -> PendingClaim | Refusal:
        if (found := self._requests.get(key := encoded(spec))) is None:
            found = self._requests[key] = _requests_of(self._snapshot, spec)
        return found if isinstance(found, Refusal) else PendingClaim(link, found, is_shared(self._snapshot, pod, link))


def is_shared(snapshot: Snapshot, pod: Pod, link: Link) -> bool:
    """A claim that exists, and that only this pod names, is as much its own as one from a template."""
    if link.key.kind != "ResourceClaim" or link.claim is None:
        return link.shared
    users = snapshot.pods_by_claim_name[link.key.owner]
    return len(users) != 1 or next(iter(users)).metadata.name != pod.metadata.name


def _requests_of(snapshot: Snapshot, spec: ClaimSpec) -> Requests | Refusal:
    requests = []
    constraints = spec.devices.constraints
    for request in spec.devices.requests:
        options = []
        for ask in request.alternatives:
            device_class = snapshot.classes.get(ask.device_class_name)
            if device_class is None:
                return missing(snapshot, "DeviceClass", ask.device_class_name, Code.MISSING_CLASS)
            if doubt := unread(device_class) or (not ask.has_known_mode and _unknown_mode(ask)):
                return doubt
            if not all(each.cel for each in ask.selectors + device_class.spec.selectors):
                return cannot_tell(f"a selector of request {request.name} or of its class has no `cel`")
            name = request.name if request.exactly else f"{request.name}/{ask.name}"
            options.append(DeviceRequest(name, ask, expressions(device_class.spec.selectors), constraints))
        if not options:
            return cannot_tell(f"request {request.name} has neither `exactly` nor `firstAvailable`")
        requests.append(tuple(options))
    if any(bool(each.match_attribute) == bool(each.distinct_attribute) for each in constraints):
        return cannot_tell("a constraint needs exactly one of `matchAttribute` and `distinctAttribute`")
    return tuple(requests)


def _check_allocated(snapshot: Snapshot, pod: Pod, claim: ResourceClaim) -> Refusal | None:
    consumers = claim.status.reserved_for
    if len(consumers) >= MAX_CONSUMERS_PER_CLAIM and pod.metadata.name not in (each.name for each in consumers):
        return Refusal(Code.CLAIM_UNUSABLE, f"Claim {claim.ref} has the most users that it can, {len(consumers)}")
    for result in claim.results:
        offer = snapshot.offer(result.device_id)
        if offer and any("nodeAllocatable" in path for path in offer.slice.unread_fields):
            return unread(offer.slice)
        evicting = [taint for taint in blocking_taints(snapshot, offer) if taint.effect == "NoExecute"] if offer else []
        if taint := first_untolerated(evicting, result.tolerations):
            return Refusal(
                Code.CLAIM_UNUSABLE, f"Claim {claim.ref} holds {result.device_id}, which has the taint {taint}"
            )
    return None


def unread(obj: Object) -> Refusal | None:
    if not obj.unread_fields:
        return None
    return cannot_tell(f"{obj.kind} {obj.ref} has the field {obj.unread_fields[0]}, which gpuledger does not implement")


def _unknown_mode(ask: Ask) -> Refusal:
    return cannot_tell(f"allocationMode {ask.allocation_mode} is not one that gpuledger implements")


def missing(snapshot: Snapshot, kind: str, name: Ref | str, code: Code) -> Refusal:
    if snapshot.lacks(kind, namespace=name.namespace if isinstance(name, Ref) else None):
        return cannot_tell(f"{kind} {name} may be among the objects that could not be read")
    return Refusal(code, (kind, name))
