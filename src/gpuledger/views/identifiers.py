"""Replace what names a cloud account or a storage system. Answers depend only on which of them are equal."""

import re
from typing import Any

from gpuledger.policy.provided_groups import short_id

_OF_DISK = ("pdName", "volumeID", "iqn", "pool", "image")
_FIELDS = {
    **dict.fromkeys(("gcePersistentDisk", "awsElasticBlockStore", "iscsi", "rbd"), _OF_DISK),
    "csi": ("volumeHandle",),
}
_ACCOUNT_LABEL = re.compile(
    r"kubernetes\.azure\.com/(cluster|network-(subscription|resourcegroup)|.*(client-id|guid))|.*[/.-](account|project)-id"
)


class Identifiers:
    def __init__(self, items: list[dict[str, Any]]) -> None:
        self._aliases: dict[str, str] = {}
        # A selector may quote such a label, so its value is replaced wherever it stands.
        self._in_labels = {
            value
            for item in items
            for key, value in item["metadata"].get("labels", {}).items()
            if len(value) > 8 and _ACCOUNT_LABEL.fullmatch(key)
        }

    def replaced(self, value: Any, field: str = "", parent: str = "") -> Any:
        if isinstance(value, dict):
            return {key: self.replaced(item, key, field) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.replaced(item, field, parent) for item in value]
        if not (value and isinstance(value, str)):
            return value
        if field in ("providerID", "providerIDList"):
            return self._provider_id(value)
        return self._alias(value) if field in _FIELDS.get(parent, ()) or value in self._in_labels else value

    def _provider_id(self, text: str) -> str:
        """A Machine finds its Node by the short id, and by the whole where several have the same."""
        return f"hidden:///{self._alias(f'whole {text}')}/{self._alias(short_id(text))}"

    def _alias(self, text: str) -> str:
        return self._aliases.setdefault(text, f"hidden-{len(self._aliases) + 1}")
