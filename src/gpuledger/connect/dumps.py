"""Whether files that were saved with kubectl show one cluster, and the whole of it."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object, api_kind_of
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError

_SYSTEM = "kube-system"


class Dump(NamedTuple):
    source: str
    objects: Sequence[Object]


def left_out(snapshot: Snapshot) -> list[Gap]:
    """A real cluster has pods in kube-system, so without those or a second namespace's the list is not whole."""
    namespaces = set()
    for ref in snapshot.pods:
        namespaces.add(ref.namespace)
        if len(namespaces) > 1 or _SYSTEM in namespaces:
            return []
    if not any(node.status.node_info.kubelet_version for node in snapshot.nodes.values()):
        return []
    seen = f"only the pods of namespace {min(namespaces)}" if namespaces else "no pods"
    advice = "add those of `kubectl get pods,resourceclaims -A -o json`, or save the cluster with `gpuledger snapshot`"
    gaps = [Gap(f"the input has real nodes and {seen}; {advice}", "Pod", except_namespaces=tuple(namespaces))]
    with_claims = namespaces | {ref.namespace for ref in snapshot.claims}
    if snapshot.pools() and len(with_claims) < 2:
        message = "the ResourceClaims of other namespaces may be missing from the input too"
        gaps.append(Gap(message, "ResourceClaim", except_namespaces=tuple(with_claims)))
    return gaps


def refuse_two_clusters(dumps: Sequence[Dump], twins: Sequence[tuple[Object, Object]]) -> None:
    """`twins` are objects of one name and two UIDs. In one cluster at two times, that is an object made again."""
    source_of = {id(obj): at for at, dump in enumerate(dumps) for obj in dump.objects}
    nodes = [Counter((obj.ref, obj.metadata.uid) for obj in dump.objects if isinstance(obj, Node)) for dump in dumps]
    hosts = [{obj.spec.node_name for obj in dump.objects if isinstance(obj, Pod)} - {""} for dump in dumps]
    are_apart = any(a and b and a.keys().isdisjoint(b) for a, b in combinations(nodes, 2))
    for first, second in twins:
        one, other = source_of[id(first)], source_of[id(second)]
        if one == other:
            is_moved = not isinstance(first, Pod) or len({_host(first), _host(second)} - {""}) == 2
            differ = is_moved and len(nodes[one]) > 1 and max(nodes[one].values()) == 1
        elif nodes[one] and nodes[other]:
            differ = nodes[one].keys().isdisjoint(nodes[other])
        else:
            differ = are_apart and hosts[one].isdisjoint(hosts[other])
        if differ:
            files = (
                f"{dumps[one].source} holds" if one == other else f"{dumps[one].source} and {dumps[other].source} hold"
            )
            raise InputError(
                f"{files} two clusters: their nodes differ, and each has its own {api_kind_of(first)} {first.ref}. "
                "Give one cluster at a time"
            )


def _host(obj: Object) -> str:
    return obj.spec.node_name if isinstance(obj, Pod) else ""
