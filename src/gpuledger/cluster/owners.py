"""The top owner of an object: the workload that a person would name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuledger.cluster.decode import KINDS, type_of
from gpuledger.cluster.meta import Object, Other, Owner, Ref, api_kind_of
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot

# Real chains have four links at most; the limit ends a loop of owners.
_MAX_LINKS = 16
LWS_LABEL = "leaderworkerset.sigs.k8s.io/name"
JOBSET_LABEL = "jobset.sigs.k8s.io/jobset-name"
# By kind, what may own it, and the label of the pods that names that owner.
_ABOVE = {
    "StatefulSet": (("LeaderWorkerSet", LWS_LABEL), ("Notebook", "notebook-name")),
    "Job": (("JobSet", JOBSET_LABEL),),
    "Deployment": (("InferenceService", "serving.kserve.io/inferenceservice"),),
}


class Workload(NamedTuple):
    kind: str
    ref: Ref


def top_owner(snapshot: Snapshot, obj: Object) -> Workload:
    top = Workload(api_kind_of(obj), obj.ref)
    for workload, _ in owner_chain(snapshot, obj):
        top = workload
    return top


def owner_chain(snapshot: Snapshot, obj: Object) -> Iterator[tuple[Workload, Object | None]]:
    """Each owner in turn, with its object if the snapshot has it."""
    for owner, found in _links(snapshot, obj):
        yield Workload(owner.kind, Ref(obj.metadata.namespace, owner.name)), found


def identity_of(obj: Object) -> Workload:
    """Its kind is that of our type, so Volcano's Job and Kubernetes' of one name are two."""
    return Workload(obj.kind, obj.ref)


def owner_identities(snapshot: Snapshot, obj: Object) -> Iterator[Workload]:
    for owner, _ in _links(snapshot, obj):
        known = type_of(owner.kind, owner.api_version)
        foreign = f"{owner.kind}.{owner.api_version}" if owner.kind in KINDS else owner.kind
        yield Workload(known.__name__ if known else foreign, Ref(obj.metadata.namespace, owner.name))


def pods_by_owner(snapshot: Snapshot, namespaces: Iterable[str]) -> dict[Workload, list[Pod]]:
    """The unfinished pods of some namespaces, under the identity of each of their owners, near or far."""
    found: dict[Workload, list[Pod]] = defaultdict(list)
    for namespace in set(namespaces):
        siblings = defaultdict(list)
        for pod in snapshot.pods_by_namespace[namespace]:
            siblings[pod.metadata.owner].append(pod)
        for pods in siblings.values():
            for identity in dict.fromkeys(owner_identities(snapshot, pods[0])):
                found[identity] += pods
    return dict(found)


def pods_of(snapshot: Snapshot, workload: Workload) -> list[Pod]:
    """Its unfinished pods. A pod is one of its own."""
    pod = snapshot.pods.get(workload.ref) if workload.kind == "Pod" else None
    own = pods_by_owner(snapshot, [workload.ref.namespace]).get(workload, [])
    return [pod, *own] if pod and not pod.finished else own


def _links(snapshot: Snapshot, obj: Object) -> Iterator[tuple[Owner, Object | None]]:
    """Where the snapshot lacks an owner, controllers' labels say what is above it."""
    namespace, labels = obj.metadata.namespace, obj.metadata.labels
    owner = obj.metadata.owner
    for _ in range(_MAX_LINKS):
        # A static pod's mirror is owned by its node.
        if owner is None or owner.kind == "Node":
            break
        ref, known = Ref(namespace, owner.name), type_of(owner.kind, owner.api_version)
        found = snapshot.table(known).get(ref) if known else snapshot.table(Other).get((owner.kind, ref))
        yield owner, found
        if found:
            owner = found.metadata.owner
        elif owner.kind == "ReplicaSet" and owner.name.endswith(suffix := f"-{labels.get('pod-template-hash')}"):
            owner = Owner(kind="Deployment", name=owner.name.removesuffix(suffix))
        else:
            above = _ABOVE.get(owner.kind, ())
            owner = next((Owner(kind=kind, name=labels[label]) for kind, label in above if label in labels), None)
