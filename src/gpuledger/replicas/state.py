"""The ConfigMap in which learned capacities outlast a restart. Without them a replica would look larger than it is."""

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.variants import STATE_CONFIG
from gpuledger.connect.api_objects import Writer
from gpuledger.replicas.memory import ReplicaMemory
from gpuledger.replicas.variants import Scope
from gpuledger.runtime.store import ConfigMapStore


def restore(memory: ReplicaMemory, stored: ConfigMap | None, scope: Scope) -> str:
    """Returns a warning, or ""."""
    try:
        if stored and (text := stored.data.get(_key(scope))):
            memory.restore(text)
    except ValueError as error:
        return f"ConfigMap {stored and stored.ref} is neither used nor changed until it is deleted: {error}"
    return ""


class SavedCapacities:
    def __init__(self, writer: Writer, namespace: str, scope: Scope) -> None:
        self._store, self._scope, self._fault = ConfigMapStore(writer, Ref(namespace, STATE_CONFIG)), scope, ""

    def load(self, memory: ReplicaMemory) -> str:
        """Returns a warning, or ""."""
        self._fault = restore(memory, self._store.load(), self._scope)
        return self._fault

    def save(self, memory: ReplicaMemory) -> None:
        key, text = _key(self._scope), memory.stored()
        if text != self._store.stored.data.get(key, ReplicaMemory().stored()) and not (
            self._fault and self.load(ReplicaMemory())
        ):
            self._store.save({key: text})


def _key(scope: Scope) -> str:
    """Controllers with different variants may share the ConfigMap."""
    return ".".join(filter(None, ("capacities", *scope, "json")))
