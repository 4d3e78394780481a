"""The provider for Cluster API: it scales groups through their `scale` subresource."""

from collections.abc import Callable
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
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.api_objects import Address, Reply, Writer
from gpuledger.connect.client import StatusError
from gpuledger.connect.watching import Informer
from gpuledger.errors import ClusterError
from gpuledger.nodes.situation import Mark, mark_of
from gpuledger.policy.node_groups import MAX_SIZE_ANNOTATION, NodeGroup
from gpuledger.policy.node_templates import typed
from gpuledger.runtime.logs import log

_MACHINE_TYPE_SECONDS = 60


class ClusterApi:
    def __init__(self, informer: Informer, writer: Writer, clock: Callable[[], float], *, is_separate: bool) -> None:
        """`is_separate` says that the informer is that of a management cluster, which nobody else updates."""
        self._informer = informer
        self._writer = writer
        self._clock = clock
        self._is_separate = is_separate
        self._types_read_at: dict[Ref, float] = {}
        self._refused: set[str] = set()

    def read(self) -> Snapshot | None:
        if self._is_separate:
            self._informer.update(wait_seconds=0)
        if not self._informer.stale:
            self._read_machine_types()
        return self._informer.snapshot if self._is_separate else None

    def catch_up(self) -> None:
        if self._is_separate:
            self._informer.catch_up()

    def resize(self, group: NodeGroup, size: int) -> None:
        obj = group.object
        unchanged = {"resourceVersion": obj.metadata.resource_version}
        scale = self._writer.patch(obj, {"metadata": unchanged, "spec": {"replicas": size}}, "scale").data()
        metadata = replace(obj.metadata, resource_version=scale["metadata"]["resourceVersion"])
        self._informer.take(replace(obj, metadata=metadata, spec=replace(obj.spec, replicas=size)))

    def mark(self, machine: Machine, mark: Mark) -> None:
        self._annotate(machine, str(mark))

    def is_marked(self, machine: Machine) -> bool:
        reply = self._writer.get(machine)
        found = reply.typed(Machine) if reply else None
        return bool(found and found.metadata.uid == machine.metadata.uid and mark_of(found) == mark_of(machine))

    def unmark(self, group: NodeGroup | None, machine: Machine) -> None:
        # A write that lowered the replicas may have gone through although its answer was lost.
        reply = self._writer.get(group.object, "scale") if group else None
        if group and reply and reply.data()["spec"].get("replicas", 0) != group.size:
            raise StatusError(409, f"the size of {group.name} has changed")
        self._annotate(machine, None)

    def _annotate(self, machine: Machine, value: str | None) -> None:
        changes = {"resourceVersion": machine.metadata.resource_version, "annotations": {DELETE_ANNOTATION: value}}
        self._informer.take(self._writer.patch(machine, {"metadata": changes}).typed(Machine))

    def _read_machine_types(self) -> None:
        """Their kinds differ by provider and they hardly change, so they are read by name and not watched."""
        snapshot, now = self._informer.snapshot, self._clock()
        groups = [each for kind in SERVED_KINDS for each in snapshot.table(kind).values() if isinstance(each, Scalable)]
        wanted = {machine_type_ref(each): each for each in groups if MAX_SIZE_ANNOTATION in each.metadata.annotations}
        self._types_read_at = {ref: at for ref, at in self._types_read_at.items() if ref in wanted}
        for ref, group in wanted.items():
            if now >= self._types_read_at.get(ref, 0) + _MACHINE_TYPE_SECONDS:
                self._types_read_at[ref] = now
                try:
                    if found := self._machine_type(group):
                        snapshot.put(found)
                except (ClusterError, ValueError) as error:
                    if ref.name not in self._refused:
                        self._refused.add(ref.name)
                        log.warning(f"the capacity in {ref.name} is not used: {error}")

    def _machine_type(self, group: Scalable) -> MachineType | None:
        named = group.spec.template.spec.infrastructure_ref
        version = named.api_version
        if named.api_group and not version:
            try:
                body = self._writer.client.get(f"/apis/{quote(named.api_group, safe='')}")
            except StatusError as error:
                if error.status != 404:
                    raise
                return None
            version = Reply(body).data().get("preferredVersion", {}).get("groupVersion", "")
        address = Address(version, named.kind, Ref(group.metadata.namespace, named.name))
        reply = self._writer.get(address) if version and named.name else None
        data = as_machine_type(reply.data(), named.kind, version) if reply else None
        return typed(data, MachineType) if data else None
