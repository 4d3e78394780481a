"""The provider for whatever serves Cluster Autoscaler's `externalgrpc` protocol."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from gpuledger.cluster.cloud_groups import (
    DRA_DRIVER_KEY,
    CloudGroup,
    CloudGroupSpec,
    CloudGroupStatus,
    CloudInstance,
    CloudNode,
    instance_key,
)
from gpuledger.cluster.machines import DEVICES_ANNOTATION
from gpuledger.cluster.meta import Metadata
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.taints import Taint
from gpuledger.errors import ClusterError
from gpuledger.nodes.provider import CloudProvider, RefusedError, TryAgainError
from gpuledger.nodes.providers.grpc_client import GrpcClient, UnimplementedError
from gpuledger.nodes.providers.grpc_messages import CREATING, DELETING, MESSAGES
from gpuledger.nodes.situation import tainted_at
from gpuledger.policy.node_groups import GroupOptions, NodeGroup
from gpuledger.policy.node_templates import HOSTNAME_LABEL
from gpuledger.policy.provided_groups import Instance, NodesById

_KEEP_SECONDS = 60
# A guess at when a removal is long over.
_REMOVAL_SECONDS = 3600
_PLAIN = ("scale_down_utilization_threshold", "scale_down_gpu_utilization_threshold", "ignore_daemonsets_utilization")
_TIMES = ("scale_down_unneeded_time", "scale_down_unready_time", "max_node_provision_time")
# With this, Cluster Autoscaler tells a provider that a node stands for an instance that has none.
_STAND_IN_ANNOTATION = "k8s.io/cluster-autoscaler/fake-node-reason"


class _Details(NamedTuple):
    template: CloudNode
    options: Mapping[str, str]
    unsupported: str
    warnings: tuple[str, ...]


class ExternalGrpc(CloudProvider):
    """It never calls `Cleanup`, since the provider outlives this process and may be serving another replica."""

    def __init__(self, client: GrpcClient, defaults: GroupOptions, permit: Callable[[], float]) -> None:
        self._client, self._defaults, self._permit = client, defaults, permit
        self._gpu_label: str | None = None
        # What hardly changes is asked for again only after `_kept_until`.
        self._details: dict[str, _Details] = {}
        self._group_ids: dict[tuple[str, str], str] = {}
        self._kept_until = 0.0
        # The Nodes that it has listed by their own ids. Once it no longer does, their instances have gone.
        self._listed: set[tuple[str, str]] = set()

    def groups(self, nodes: Mapping[str, Node]) -> list[CloudGroup]:
        ask = self._client.ask
        with suppress(UnimplementedError):
            ask("Refresh")
        if self._gpu_label is None:
            try:
                self._gpu_label = ask("GPULabel").text
            except UnimplementedError:
                self._gpu_label = ""
        if time.monotonic() >= self._kept_until:
            self._details, self._group_ids, self._kept_until = {}, {}, time.monotonic() + _KEEP_SECONDS
        listed = {each.id: each for each in ask("NodeGroups").groups if each.id}
        sizes = {name: ask("NodeGroupTargetSize", text=name).size for name in listed}
        instances = self._with_nodes(
            {name: ask("NodeGroupNodes", text=name).instances for name in listed}, sizes, nodes
        )
        found = []
        for name, told in listed.items():
            if name not in self._details:
                self._details[name] = self._details_of(name)
            template, options, unsupported, warnings = self._details[name]
            numbers = sizes[name], told.min_size, told.max_size
            unsupported = "its provider gives it a size below 0" if min(numbers) < 0 else unsupported
            size, least, most = (max(0, each) for each in numbers)
            spec = CloudGroupSpec(size, least, most, template, options, gpu_label=self._gpu_label)
            status = CloudGroupStatus(tuple(instances[name]), None, unsupported, warnings)
            found.append(CloudGroup(metadata=Metadata(name), spec=spec, status=status))
        return found

    def increase(self, group: NodeGroup, nodes: int) -> None:
        self._write("NodeGroupIncreaseSize", id=group.name, delta=nodes)

    def cancel(self, group: NodeGroup, nodes: int) -> None:
        self._write("NodeGroupDecreaseTargetSize", id=group.name, delta=-nodes)

    def delete(self, group: NodeGroup, instances: Sequence[Instance], nodes: Mapping[str, Node]) -> None:
        named = []
        for instance in instances:
            if node := nodes.get(instance.name):
                try:
                    group_id = self._group_id(node)
                except ClusterError as error:
                    raise TryAgainError(str(error)) from error
                if group_id != group.name:
                    raise RefusedError(f"the provider does not have {node.metadata.name} in {group.name}")
                named.append(_named(node))
            else:
                why = {_STAND_IN_ANNOTATION: "create-error" if instance.failure else "unregistered"}
                named.append({"provider_id": instance.name, "name": instance.name, "annotations": why})
        self._write("NodeGroupDeleteNodes", id=group.name, nodes=named)

    def _write(self, method: str, **fields: object) -> None:
        self._permit()
        self._client.call(method, **fields)

    def _group_id(self, node: Node) -> str:
        return str(self._client.ask("NodeGroupForNode", node=_named(node)).group.id)

    def _with_nodes(
        self, listed: Mapping[str, Sequence[Any]], sizes: Mapping[str, int], nodes: Mapping[str, Node]
    ) -> dict[str, list[CloudInstance]]:
        """Most providers name an instance by its Node's provider id. Where that leaves a gap, they are asked."""
        index, matched = NodesById(nodes), set[str]()
        found = {name: {each.id: each for each in told if each.id} for name, told in listed.items()}
        unmatched: dict[str, set[str]] = defaultdict(set)
        for name, told in found.items():
            for each in told.values():
                matched.update(node.metadata.name for node in index.similar(each.id))
                if not (index.similar(each.id) or each.status.state in (CREATING, DELETING) or _error_of(each)):
                    unmatched[name].add(each.id)
        self._listed = {_key(node) for name, node in nodes.items() if name in matched or _key(node) in self._listed}
        has_gap = unmatched or any(len(found[name]) < size for name, size in sizes.items())
        others: dict[str, list[Node]] = defaultdict(list)
        # A provider may tell a group from a Node's labels, although that Node has outlasted its instance.
        for node in (each for each in nodes.values() if has_gap and not (_key(each) in self._listed or _is_gone(each))):
            if (key := _key(node)) not in self._group_ids:
                try:
                    self._group_ids[key] = self._group_id(node)
                except RefusedError:
                    # Providers fail on a node whose id is not of their cloud.
                    self._group_ids[key] = ""
            others[self._group_ids[key]].append(node)
        instances = {}
        for name, told in found.items():
            # It cannot be told which of the unmatched instances those nodes are, so none of them is taken for lost.
            hidden = unmatched[name] if others[name] else set()
            instances[name] = [_instance(each) for each in told.values() if each.id not in hidden]
            for node in others[name] if hidden or len(told) < sizes[name] else ():
                provider_id = node.spec.provider_id or node.metadata.name
                instances[name].append(CloudInstance(provider_id, instance_key(provider_id), node_name=node.ref.name))
        return instances

    def _details_of(self, name: str) -> _Details:
        details = _Details(CloudNode(), {}, "", ())
        try:
            with suppress(UnimplementedError):
                answer = self._client.ask("NodeGroupTemplateNodeInfo", text=name)
                details = details._replace(template=_template(answer.node or answer.old_node))
        except (RefusedError, DecodeError, ValueError) as error:
            details = details._replace(warnings=(f"its provider's template cannot be read: {error}",))
        try:
            with suppress(UnimplementedError):
                answer = self._client.ask("NodeGroupGetOptions", id=name, defaults=_as_message(self._defaults))
                if answer.options.zero_or_max:
                    return details._replace(
                        unsupported="it has zeroOrMaxNodeScaling, which gpuledger does not implement"
                    )
                if answer.HasField("options"):
                    details = details._replace(options=_own_options(answer.options, self._defaults))
        except RefusedError as error:
            details = details._replace(warnings=(*details.warnings, f"its options cannot be read: {error}"))
        return details


def _key(node: Node) -> tuple[str, str]:
    return node.metadata.name, node.metadata.uid


def _is_gone(node: Node) -> bool:
    """Whether it is what is left of a removal, which an earlier process may have made."""
    since = tainted_at(node)
    return since is not None and not node.ready and time.time() > since + _REMOVAL_SECONDS


def _named(node: Node) -> dict[str, object]:
    metadata = node.metadata
    labels, notes = dict(metadata.labels), dict(metadata.annotations)
    return {"provider_id": node.spec.provider_id, "name": metadata.name, "labels": labels, "annotations": notes}


def _error_of(instance: Any) -> str:
    error = instance.status.error
    text = " ".join(f"{error.code}: {error.message}".split()).removesuffix(":")
    return text[:300] if instance.status.state and error.code else ""


def _instance(told: Any) -> CloudInstance:
    return CloudInstance(told.id, instance_key(told.id), told.status.state == DELETING, _error_of(told))


def _template(message: bytes) -> CloudNode:
    node = MESSAGES["Node"].FromString(message)
    labels, notes = dict(node.metadata.labels), node.metadata.annotations
    labels.pop(HOSTNAME_LABEL, None)
    stated = node.status.allocatable or node.status.capacity
    amounts = {name: Quantity(each.text or "0") for name, each in stated.items()}
    found = CloudNode(labels, tuple(Taint(each.key, each.value, each.effect) for each in node.spec.taints), amounts)
    # Most providers let their users set a template's labels, and few its annotations.
    driver = notes.get(DRA_DRIVER_KEY) or labels.get(DRA_DRIVER_KEY, "")
    return replace(found, dra_driver=driver, devices=notes.get(DEVICES_ANNOTATION))


def _as_message(options: GroupOptions) -> dict[str, object]:
    message: dict[str, object] = {name: getattr(options, name) for name in _PLAIN}
    for name in _TIMES:
        seconds, rest = divmod(nanos := round(getattr(options, name) * 10**9), 10**9)
        message |= {name: {"seconds": seconds, "nanos": rest}, f"old_{name}": {"nanos": nanos}}
    return message


def _own_options(told: Any, defaults: GroupOptions) -> dict[str, str]:
    """Only those that are not our own, sent back. A time that is left out, or no time to provision, keeps ours."""
    found = {name: str(getattr(told, name)) for name in _PLAIN if getattr(told, name) != getattr(defaults, name)}
    for name in _TIMES:
        new, old = getattr(told, name), getattr(told, f"old_{name}")
        # A provider may change the field that it knows, and send the other back as it came.
        for field, seconds in ((f"old_{name}", old.nanos / 10**9), (name, new.seconds + new.nanos / 10**9)):
            is_own = told.HasField(field) and abs(seconds - getattr(defaults, name)) > 1e-6
            if is_own and (seconds or name != "max_node_provision_time"):
                found[name] = f"{seconds:.3f}s"
    return {name.replace("_", ""): text for name, text in found.items()}
