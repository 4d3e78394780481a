"""The provider for Cluster API: it scales groups through their `scale` subresource."""

from collections.abc import Callable, Mapping, Sequence
from urllib.parse import quote

from msgspec.structs import replace

from gpuledger.cluster.machines import (
    DELETE_ANNOTATION,
    SERVED_KINDS,
    Machine,
    MachineType,
    Scalable,
    as_machine_type,
    machine_type_ref,
)
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.api_objects import Address, Reader, Reply, Writer
from gpuledger.connect.client import StatusError
from gpuledger.connect.watching import Informer
from gpuledger.errors import ClusterError
from gpuledger.nodes.provider import Provider, ProviderObjects, TryAgainError, api_server_refusals
from gpuledger.nodes.situation import Mark
from gpuledger.policy.cluster_api import MAX_SIZE_ANNOTATION
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.node_templates import typed
from gpuledger.policy.provided_groups import Instance
from gpuledger.runtime.logs import log

_MACHINE_TYPE_SECONDS = 60


class ClusterApi(Provider):
    """Each write holds only if its object is still as the plan saw it."""

    def __init__(self, informer: Informer, writer: Writer, clock: Callable[[], float], *, is_separate: bool) -> None:
        """`is_separate` says that the informer is that of a management cluster, which nobody else updates."""
        self._informer = informer
        self._writer = writer
        self._clock = clock
        self._is_separate = is_separate
        self._types_read_at: dict[Ref, float] = {}
        self._refused: set[str] = set()

    def read(self, nodes: Mapping[str, Node]) -> ProviderObjects:
        if self._is_separate:
            self._informer.update(wait_seconds=0)
        if not self._informer.stale:
            self._read_machine_types()
        return ProviderObjects(self._informer.snapshot if self._is_separate else None)

    def catch_up(self) -> None:
        if self._is_separate:
            self._informer.catch_up()

    def increase(self, group: NodeGroup, nodes: int) -> None:
        self._resize(group, group.size + nodes)

    def cancel(self, group: NodeGroup, nodes: int) -> None:
        self._resize(group, group.size - nodes)

    def delete(self, group: NodeGroup, instances: Sequence[Instance], nodes: Mapping[str, Node]) -> None:
        """They must be all the marked Machines of the group, since Cluster API chooses among those."""
        for instance in instances:
            with api_server_refusals():
                reply = self._writer.get(machine := _machine(instance))
            found = reply.typed(Machine).metadata if reply else None
            is_same = found and found.uid == machine.metadata.uid and not found.deletion_timestamp
            if not (found and is_same and instance.mark and found.annotations.get(DELETE_ANNOTATION) == instance.mark):
                raise TryAgainError(f"the Machine {machine.ref} is no longer marked")
        self._resize(group, group.size - len(instances))

    def mark(self, instance: Instance, mark: Mark) -> None:
        self._annotate(_machine(instance), str(mark))

    def unmark(self, group: NodeGroup | None, instance: Instance) -> None:
        # A write that lowered the replicas may have gone through although its answer was lost.
        reply = self._writer.get(group.object, "scale") if group else None
        if group and reply and reply.data()["spec"].get("replicas", 0) != group.size:
            raise TryAgainError(f"the size of {group.name} has changed")
        self._annotate(_machine(instance), None)

    def _resize(self, group: NodeGroup, size: int) -> None:
        obj = group.object
        assert isinstance(obj, Scalable)
        unchanged = {"resourceVersion": obj.metadata.resource_version}
        with api_server_refusals():
            scale = self._writer.patch(obj, {"metadata": unchanged, "spec": {"replicas": size}}, "scale").data()
        metadata = replace(obj.metadata, resource_version=scale["metadata"]["resourceVersion"])
        self._informer.take(replace(obj, metadata=metadata, spec=replace(obj.spec, replicas=size)))

    def _annotate(self, machine: Machine, value: str | None) -> None:
        changes = {"resourceVersion": machine.metadata.resource_version, "annotations": {DELETE_ANNOTATION: value}}
        with api_server_refusals():
            self._informer.take(self._writer.patch(machine, {"metadata": changes}).typed(Machine))

    def _read_machine_types(self) -> None:
        """Their kinds differ by provider and they hardly change, so they are read by name and not watched."""
        snapshot, now = self._informer.snapshot, self._clock()
        wanted = autoscaled_groups(snapshot)
        self._types_read_at = {ref: at for ref, at in self._types_read_at.items() if ref in wanted}
        for ref, group in wanted.items():
            if now >= self._types_read_at.get(ref, 0) + _MACHINE_TYPE_SECONDS:
                self._types_read_at[ref] = now
                try:
                    if found := read_machine_type(self._writer, group):
                        snapshot.put(found)
                except (ClusterError, ValueError) as error:
                    if ref.name not in self._refused:
                        self._refused.add(ref.name)
                        log.warning(f"the capacity in {ref.name} is not used: {error}")


def autoscaled_groups(snapshot: Snapshot) -> dict[Ref, Scalable]:
    """One for each machine type that such groups name."""
    groups = [each for kind in SERVED_KINDS for each in snapshot.table(kind).values() if isinstance(each, Scalable)]
    return {machine_type_ref(each): each for each in groups if MAX_SIZE_ANNOTATION in each.metadata.annotations}


def read_machine_type(reader: Reader, group: Scalable) -> MachineType | None:
    """What the group's `infrastructureRef` names. A ValueError says why it cannot be read."""
    named = group.spec.template.spec.infrastructure_ref
    version = named.api_version
    if named.api_group and not version:
        try:
            body = reader.client.get(f"/apis/{quote(named.api_group, safe='')}")
        except StatusError as error:
            if error.status != 404:
                raise
            return None
        version = Reply(body).data().get("preferredVersion", {}).get("groupVersion", "")
    address = Address(version, named.kind, Ref(group.metadata.namespace, named.name))
    reply = reader.get(address) if version and named.name else None
    data = as_machine_type(reply.data(), named.kind, version) if reply else None
    return typed(data, MachineType) if data else None


def _machine(instance: Instance) -> Machine:
    assert isinstance(instance.object, Machine)
    return instance.object
