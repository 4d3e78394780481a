"""ConfigMaps, in which other projects' controllers keep their settings, and ours what must outlast a restart."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from gpuledger.cluster.meta import EMPTY, Metadata, Object, Ref

T = TypeVar("T")


class ConfigMap(Object, frozen=True, kw_only=True):
    data: Mapping[str, str] = EMPTY

    @classmethod
    def empty(cls, ref: Ref) -> "ConfigMap":
        return cls(api_version="v1", metadata=Metadata(ref.name, ref.namespace))


def decode_stored(text: str, kind: type[T], version: int) -> T:
    """JSON of ours that has a format version. A ValueError says why it cannot be read."""
    try:
        if (found := msgspec.json.decode(text, type=dict).get("version")) != version:
            raise ValueError(f"its format version is {found}, and this gpuledger reads {version}")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error
