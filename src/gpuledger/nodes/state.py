"""The two ConfigMaps in which the autoscaler keeps its status and record, and the last node seen of each group."""

from collections.abc import Callable

import msgspec

from gpuledger.cluster.machines import STATUS_CONFIG_MAP, TEMPLATES_CONFIG_MAP
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.times import timestamp
from gpuledger.connect.api_objects import Writer
from gpuledger.connect.client import StatusError
from gpuledger.errors import InputError
from gpuledger.nodes.memory import FORMAT_VERSION, RECORD_KEY, Record
from gpuledger.nodes.plan import NodeDecision
from gpuledger.policy.node_templates import encode, key_of
from gpuledger.runtime.logs import log
from gpuledger.runtime.store import ConfigMapStore

# The API server takes 1 MiB.
_MAX_CHARACTERS = 1_000_000
_HEARTBEAT_SECONDS = 60


class SavedState:
    def __init__(self, writer: Writer, namespace: str, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.status, self.templates = (
            ConfigMapStore(writer, Ref(namespace, name)) for name in (STATUS_CONFIG_MAP, TEMPLATES_CONFIG_MAP)
        )
        self._written_at = 0.0
        self._too_large: set[str] = set()

    def load(self) -> Record:
        status, _ = self.status.load(), self.templates.load()
        try:
            return Record.decode(text) if (text := status.data.get(RECORD_KEY)) else Record()
        except ValueError as error:
            raise InputError(f"the ConfigMap {status.ref} cannot be read: {error}; delete it to go on") from error

    def save_record(self, record: Record) -> None:
        self.status.save({RECORD_KEY: record.encode()})

    def save_status(self, decision: NodeDecision) -> None:
        plan, now = decision.to_data(), self._clock()
        shown = {key: plan[key] for key in ("groups", "unneeded", "removals", "scaleDownPaused", "complete")}
        text = msgspec.json.format(msgspec.json.encode({"version": FORMAT_VERSION, **shown})).decode()
        changes = {"status": text, RECORD_KEY: decision.memory.record.encode()}
        if not self.status.has(changes) or now >= self._written_at + _HEARTBEAT_SECONDS:
            self.status.save(changes | {"time": timestamp(now)})
            self._written_at = now

    def save_templates(self, decision: NodeDecision) -> None:
        stored = self.templates.stored.data
        known = {key_of(each) for each in decision.group_objects}
        changes: dict[str, str | None] = {key: None for key in stored if key not in known and decision.plan.complete}
        size = sum(len(text) for key, text in stored.items() if key not in changes)
        for group in decision.groups:
            key = key_of(group.object)
            if group.to_remember and (text := encode(group.to_remember, group.provided.made_from)) != stored.get(key):
                if (grown := size + len(text) - len(stored.get(key, ""))) <= _MAX_CHARACTERS:
                    size, changes[key] = grown, text
                elif key not in self._too_large:
                    self._too_large.add(key)
                    log.warning(f"the node of {group.name} is not remembered: {TEMPLATES_CONFIG_MAP} is full")
        self.templates.save(changes)


def read_optional(writer: Writer, ref: Ref) -> ConfigMap | None:
    """None also where it may not be read."""
    try:
        return writer.read(ConfigMap, ref)
    except StatusError as error:
        if error.status != 403:
            raise
        return None
