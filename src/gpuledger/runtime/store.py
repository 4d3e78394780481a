"""A ConfigMap in which a controller keeps what must outlast a restart."""

from collections.abc import Mapping

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import ConfigMap
from gpuledger.connect.api_objects import Writer
from gpuledger.connect.client import StatusError


class ConfigMapStore:
    def __init__(self, writer: Writer, ref: Ref) -> None:
        self._writer = writer
        # As it was last read or written.
        self.stored = ConfigMap.empty(ref)

    def load(self) -> ConfigMap:
        self.stored = self._writer.read(ConfigMap, self.stored.ref) or ConfigMap.empty(self.stored.ref)
        return self.stored

    def has(self, changes: Mapping[str, str | None]) -> bool:
        return all(self.stored.data.get(key) == text for key, text in changes.items())

    def save(self, changes: Mapping[str, str | None]) -> None:
        """None removes a key. Nothing is sent if nothing differs. One that was deleted is made again, whole."""
        if self.has(changes):
            return
        try:
            reply = self._writer.patch(self.stored, {"data": changes})
        except StatusError as error:
            if error.status != 404:
                raise
            data = {key: text for key, text in {**self.stored.data, **changes}.items() if text is not None}
            reply = self._writer.create(
                {"apiVersion": "v1", "kind": "ConfigMap", "metadata": self.stored.ref._asdict(), "data": data}
            )
        self.stored = reply.typed(ConfigMap)
