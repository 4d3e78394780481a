"""Make pods and claims agree, although they were listed at different moments.

A pod that starts between the two lists leaves a claim that seems unused, and one that ends leaves a pod that seems to
lack its claim. Whatever looks so is read again, so that only what is really wrong becomes a finding.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.links import claims_of, pods_using, possible_users
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import UNBOUND, Snapshot
from gpuledger.cluster.usage import is_shared, uses_by_device
from gpuledger.connect.client import PARALLEL_REQUESTS, StatusError
from gpuledger.connect.discovery import Resource
from gpuledger.connect.listing import Lister

_ROUNDS = 4
# More than this many at once is not a race, and reading each would only load the server.
_MAX_REREADS = 500


class Suspect(NamedTuple):
    kind: str
    # With no name, all pods of the namespace.
    ref: Ref


def settle(
    snapshot: Snapshot,
    lister: Lister,
    resources: Mapping[str, Resource],
    confirmed: Set[Suspect] = frozenset(),
    *,
    near: Sequence[Object] | None = None,
) -> set[Suspect]:
    """Looks at everything, or only around the objects in `near`.

    Returns what still disagrees after it was read again. Passing that back in saves reading it once more.
    """
    if not {"Pod", "ResourceClaim"} <= resources.keys():
        return set()
    done = set(confirmed)
    for _ in range(_ROUNDS):
        suspects = set(_suspects(snapshot, *_surroundings(snapshot, near, done)))
        if not suspects - done or len(done) > len(confirmed) + _MAX_REREADS:
            break
        # Pods go first: a claim is released after its pod has ended, and exists before its pod is bound.
        for kind in ("Pod", "ResourceClaim"):
            refs = sorted(each.ref for each in suspects - done if each.kind == kind)[:_MAX_REREADS]
            _read_again(snapshot, lister, resources[kind], refs)
        done |= suspects
    return suspects & done


def _surroundings(
    snapshot: Snapshot, near: Sequence[Object] | None, earlier: Set[Suspect]
) -> tuple[Iterable[Pod], Iterable[ResourceClaim]]:
    if near is None:
        return snapshot.pods.values(), snapshot.claims.values()
    pods = {each.ref for each in earlier if each.kind == "Pod"}
    claims = {each.ref for each in earlier if each.kind == "ResourceClaim"}
    for obj in near:
        if isinstance(obj, Pod) and obj.may_use_devices():
            pods.add(obj.ref)
            claims.update(link.claim.ref for link in claims_of(snapshot, obj) if link.claim)
        elif isinstance(obj, ResourceClaim):
            claims.add(obj.ref)
            pods.update(pod.ref for pod in possible_users(snapshot, obj))
    return filter(None, map(snapshot.pods.get, pods)), filter(None, map(snapshot.claims.get, claims))


def _suspects(snapshot: Snapshot, pods: Iterable[Pod], claims: Iterable[ResourceClaim]) -> Iterator[Suspect]:
    pools = set()
    for claim in claims:
        pools.update([result.device_id.pool_id for result in claim.results])
        if claim.allocated and not any(pod.spec.node_name for pod in pods_using(snapshot, claim)):
            yield Suspect("ResourceClaim", claim.ref)
            for user in claim.status.reserved_for:
                yield Suspect("Pod", Ref(claim.metadata.namespace, user.name if user.resource == "pods" else ""))
    for pod in pods:
        has_claims = pod.spec.resource_claims or pod.status.extended_resource_claim_status.resource_claim_name
        for link in claims_of(snapshot, pod) if pod.spec.node_name != UNBOUND and has_claims else ():
            if not (link.claim and link.claim.allocated):
                yield Suspect("Pod", pod.ref)
                if link.name:
                    yield Suspect("ResourceClaim", Ref(pod.metadata.namespace, link.name))
    # A claim that was read again may have a device that an older reading of another still holds.
    for pool_id in pools:
        for uses in uses_by_device(snapshot, pool_id).values():
            if len(uses) > 1 and not is_shared(None, uses):
                yield from (Suspect("ResourceClaim", use.claim.ref) for use in uses)


def _read_again(snapshot: Snapshot, lister: Lister, resource: Resource, refs: list[Ref]) -> None:
    def read(ref: Ref) -> list[Object] | None:
        """A list by name, because a role may allow `list` without `get`."""
        try:
            listing = lister.list_in(resource, ref.namespace, *([f"metadata.name={ref.name}"] if ref.name else []))
        except StatusError:
            return None
        return None if listing.gaps else listing.objects

    known: Mapping[Ref, Pod | ResourceClaim] = snapshot.pods if resource.kind == "Pod" else snapshot.claims
    refs = [ref for ref in refs if not snapshot.lacks(resource.kind, namespace=ref.namespace)]
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        for ref, found in zip(refs, pool.map(read, refs), strict=True):
            if found == [] and ref in known:
                snapshot.remove(known[ref])
            for obj in found or ():
                if ref.name or (isinstance(obj, Pod) and obj.spec.scheduling_group.pod_group_name):
                    snapshot.put(obj)
