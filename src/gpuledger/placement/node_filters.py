"""The filters that look at a node and its own pods: name, cordon, taints, affinity, resources and host ports."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import PodSpec
from gpuledger.cluster.quantity import ratio
from gpuledger.cluster.taints import Taint, first_untolerated
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.verdicts import Code, Refusal

_CORDON = (Taint("node.kubernetes.io/unschedulable", effect="NoSchedule"),)
_NOT_READY = (Taint("node.kubernetes.io/not-ready", effect="NoSchedule"),)
_ANY_ADDRESS = ("", "0.0.0.0")


class HostPort(NamedTuple):
    number: int
    protocol: str
    address: str

    def __str__(self) -> str:
        return f"{self.number}/{self.protocol}"


def check_selection(spec: PodSpec, node: Node) -> Refusal | None:
    name, labels = node.metadata.name, node.metadata.labels
    if spec.node_name not in ("", name):
        return Refusal(Code.NODE_NAME, spec.node_name)
    for key, value in spec.node_selector.items():
        if labels.get(key) != value:
            return Refusal(Code.NODE_SELECTOR, (key, value))
    required = spec.affinity.node_affinity.required
    return None if required is None or required.matches(name, labels) else Refusal(Code.NODE_AFFINITY, required)


def check_taints(spec: PodSpec, node: Node) -> Refusal | None:
    if node.spec.unschedulable and first_untolerated(_CORDON, spec.tolerations):
        return Refusal(Code.CORDONED)
    if node.spec.taints and (taint := first_untolerated(node.spec.taints, spec.tolerations)):
        return Refusal(Code.NODE_TAINT, taint)
    if node.ready:
        return None
    # A real cluster taints such a node within seconds, and the taint is what its scheduler goes by.
    has_taint = any(each.key.endswith(("/not-ready", "/unreachable")) for each in node.spec.taints)
    if not has_taint and first_untolerated(_NOT_READY, spec.tolerations):
        return Refusal(Code.NODE_TAINT, _NOT_READY[0])
    return None


def check_resources(cluster: ClusterState, needs_milli: Mapping[str, int], node: Node) -> Refusal | None:
    """Only what the pod asks for is looked at, so a node that is short of something else still takes it."""
    allocatable = node.allocatable
    for name, need in needs_milli.items():
        total = allocatable[name].milli if name in allocatable else 0
        if total < need:
            code = Code.RESOURCE_TOO_SMALL if total else Code.RESOURCE_NOT_OFFERED
            return Refusal(code, name, ratio(total, 1000), ratio(need, 1000))
    for name, need in needs_milli.items():
        if (free := cluster.free_milli(node, name)) < need:
            return Refusal(Code.RESOURCE_IN_USE, name, ratio(max(0, free), 1000), ratio(need, 1000))
    return None


def copies_that_fit(cluster: ClusterState, needs_milli: Mapping[str, int], node: Node) -> int:
    """By the resources that the node itself offers, and nothing else."""
    offered = [name for name in needs_milli if name in node.allocatable and node.allocatable[name].milli]
    return max(0, min((cluster.free_milli(node, name) // needs_milli[name] for name in offered), default=0))


def host_ports(spec: PodSpec) -> Iterator[HostPort]:
    for container in (*spec.containers, *(each for each in spec.init_containers if each.restart_policy == "Always")):
        for port in container.ports:
            # On the host's network, the API server makes every container port a host port.
            if number := port.host_port or (port.container_port if spec.host_network else 0):
                yield HostPort(number, port.protocol or "TCP", port.host_ip)


def check_ports(cluster: ClusterState, wanted: list[HostPort], node: Node) -> Refusal | None:
    for pod in cluster.snapshot.pods_by_node[node.metadata.name]:
        for used in host_ports(pod.spec):
            for port in wanted:
                overlaps = port.address == used.address or port.address in _ANY_ADDRESS or used.address in _ANY_ADDRESS
                if port[:2] == used[:2] and overlaps:
                    return Refusal(Code.HOST_PORT, port, detail=pod.ref)
    return None
