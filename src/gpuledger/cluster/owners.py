"""The top owner of an object: the workload that a person would name."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuledger.cluster.decode import KINDS
from gpuledger.cluster.meta import Object, Other, Owner, Ref
from gpuledger.cluster.snapshot import Snapshot

# Real chains have four links at most; the limit ends a loop of owners.
_MAX_LINKS = 16
LWS_LABEL = "leaderworkerset.sigs.k8s.io/name"
JOBSET_LABEL = "jobset.sigs.k8s.io/jobset-name"


class Workload(NamedTuple):
    kind: str
    ref: Ref


def top_owner(snapshot: Snapshot, obj: Object) -> Workload:
    top = Workload(obj.kind, obj.ref)
    for workload, _ in owner_chain(snapshot, obj):
        top = workload
    return top


def owner_chain(snapshot: Snapshot, obj: Object) -> Iterator[tuple[Workload, Object | None]]:
    """Each owner in turn. Where the snapshot lacks one, controllers' labels say what is above it."""
    namespace, labels = obj.metadata.namespace, obj.metadata.labels
    owner = obj.metadata.owner
    for _ in range(_MAX_LINKS):
        # A static pod's mirror is owned by its node.
        if owner is None or owner.kind == "Node":
            break
        top = Workload(owner.kind, Ref(namespace, owner.name))
        found = snapshot.table(Other).get(top) or snapshot.table(KINDS.get(owner.kind, Other)).get(top.ref)
        yield top, found
        suffix = f"-{labels.get('pod-template-hash')}"
        if found:
            owner = found.metadata.owner
        elif owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
            owner = Owner(kind="Deployment", name=owner.name.removesuffix(suffix))
        elif owner.kind == "StatefulSet" and LWS_LABEL in labels:
            owner = Owner(kind="LeaderWorkerSet", name=labels[LWS_LABEL])
        elif owner.kind == "Job" and JOBSET_LABEL in labels:
            owner = Owner(kind="JobSet", name=labels[JOBSET_LABEL])
        else:
            break
