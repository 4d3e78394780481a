"""Which claims a pod uses, and which pods use a claim."""

from typing import NamedTuple

from gpuledger.cluster.claims import ENTRY_ANNOTATIONS, EXTENDED_CLAIM_ANNOTATION, ResourceClaim
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.pods import Pod, PodClaim, PodGroup
from gpuledger.cluster.snapshot import Snapshot


class ClaimKey(NamedTuple):
    """Equal for two pods exactly when they share the claim, whether or not it exists yet."""

    kind: str
    owner: Ref
    entry: str = ""


class Link(NamedTuple):
    """One claim of a pod."""

    key: ClaimKey
    claim: ResourceClaim | None
    # The claim's name, where the pod or its group gives one.
    name: str = ""
    # Set while the claim is still to be generated.
    template: str = ""
    # Made by the scheduler for extended resources that DRA serves.
    extended: bool = False

    @property
    def shared(self) -> bool:
        """Whether other replicas of the pod would use the same claim."""
        return self.key.kind != "Pod"


def claims_of(snapshot: Snapshot, pod: Pod) -> list[Link]:
    links = {link.key: link for entry in pod.spec.resource_claims if (link := _link(snapshot, pod, entry))}
    extended = _extended_link(snapshot, pod)
    return [*links.values(), extended] if extended else list(links.values())


def pods_using(snapshot: Snapshot, claim: ResourceClaim) -> list[Pod]:
    """The claim's unfinished pods, bound or not. `reservedFor` lags behind and may name a group, so it is not used."""
    pods = possible_users(snapshot, claim)
    return [pod for pod in pods if any(link.claim is claim for link in claims_of(snapshot, pod))]


def possible_users(snapshot: Snapshot, claim: ResourceClaim) -> list[Pod]:
    """The unfinished pods that name or own a claim, or whose group does, in order."""
    ref = claim.ref
    candidates = list(snapshot.pods_by_claim_name[ref])
    groups = [group.ref for group in snapshot.groups_by_claim_name[ref]]
    if owner := claim.metadata.owner:
        owner_ref = Ref(ref.namespace, owner.name)
        if owner.kind == "PodGroup":
            groups.append(owner_ref)
        elif (pod := snapshot.pods.get(owner_ref)) and not pod.finished:
            candidates.append(pod)
    candidates += [pod for group in groups for pod in snapshot.pods_by_group[group]]
    by_name = {pod.metadata.name: pod for pod in candidates}
    return [by_name[name] for name in sorted(by_name)]


def _link(snapshot: Snapshot, pod: Pod, entry: PodClaim) -> Link | None:
    namespace = pod.metadata.namespace
    if name := entry.resource_claim_name:
        ref = Ref(namespace, name)
        return Link(ClaimKey("ResourceClaim", ref), snapshot.claims.get(ref), name)
    group_name = pod.spec.scheduling_group.pod_group_name
    group = snapshot.pod_groups.get(Ref(namespace, group_name)) if group_name else None
    owner = group if group and entry in group.spec.resource_claims else pod
    key = ClaimKey(owner.kind, owner.ref, entry.name)
    statuses = pod.status.resource_claim_statuses + (() if owner is pod else owner.status.resource_claim_statuses)
    for status in statuses:
        if status.name == entry.name:
            if not status.resource_claim_name:
                return None  # The controller decided that no claim is needed.
            claim = _generated(snapshot, pod, status.resource_claim_name)
            if claim and (claim_owner := claim.metadata.owner) and claim_owner.kind == "PodGroup":
                key = ClaimKey("PodGroup", Ref(namespace, claim_owner.name), entry.name)
            return Link(key, claim, status.resource_claim_name)
    if claim := _owned(snapshot, owner, ENTRY_ANNOTATIONS, entry.name):
        return Link(key, claim, claim.metadata.name)
    return Link(key, None, template=entry.resource_claim_template_name)


def _extended_link(snapshot: Snapshot, pod: Pod) -> Link | None:
    if name := pod.status.extended_resource_claim_status.resource_claim_name:
        return Link(ClaimKey("Pod", pod.ref), _generated(snapshot, pod, name), name, extended=True)
    if pod.ref in snapshot.claims_by_owner and (claim := _owned(snapshot, pod, (EXTENDED_CLAIM_ANNOTATION,), "true")):
        return Link(ClaimKey("Pod", pod.ref), claim, claim.metadata.name, extended=True)
    return None


def _generated(snapshot: Snapshot, pod: Pod, name: str) -> ResourceClaim | None:
    """The claim of that name, unless it was generated for another pod."""
    claim = snapshot.claims.get(Ref(pod.metadata.namespace, name))
    owner = claim.metadata.owner if claim else None
    return None if owner and owner.kind == "Pod" and not pod.is_named_by(owner) else claim


def _owned(snapshot: Snapshot, owner: Pod | PodGroup, annotations: tuple[str, ...], value: str) -> ResourceClaim | None:
    """A generated claim is written before the status that names it, so it is also found from its owner."""
    found = [
        claim
        for claim in snapshot.claims_by_owner[owner.ref]
        if value in map(claim.metadata.annotations.get, annotations)
        and any(map(owner.is_named_by, claim.metadata.owner_references))
    ]
    return min(found, key=lambda claim: (not claim.allocated, claim.metadata.name)) if found else None
