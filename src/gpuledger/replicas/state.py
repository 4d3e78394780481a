"""The ConfigMap in which learned capacities outlast a restart. Without them a replica would look larger than it is."""

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.variants import STATE_CONFIG
from gpuledger.connect.api_objects import Writer
from gpuledger.replicas.memory import Memory
from gpuledger.replicas.variants import Scope


def restore(memory: Memory, stored: ConfigMap | None, scope: Scope) -> str:
    """Returns a warning, or ""."""
    try:
        if stored and (text := stored.data.get(_key(scope))):
            memory.restore(text)
    except ValueError as error:
        return f"ConfigMap {stored and stored.ref} is neither used nor changed until it is deleted: {error}"
    return ""


class Store:
    def __init__(self, writer: Writer, namespace: str, scope: Scope) -> None:
        self._writer, self._ref, self._scope = writer, Ref(namespace, STATE_CONFIG), scope
        self._written = self._fault = ""

    def load(self, memory: Memory) -> str:
        """Returns a warning, or ""."""
        stored = self._writer.read(ConfigMap, self._ref)
        self._fault = restore(memory, stored, self._scope)
        self._written = stored.data.get(_key(self._scope), "") if stored else Memory().stored()
        return self._fault

    def save(self, memory: Memory) -> None:
        if (text := memory.stored()) == self._written or (self._fault and self.load(Memory())):
            return
        self._writer.store(ConfigMap.empty(self._ref), {_key(self._scope): text})
        self._written = text


def _key(scope: Scope) -> str:
    """Controllers with different variants may share the ConfigMap."""
    return ".".join(filter(None, ("capacities", *scope, "json")))
