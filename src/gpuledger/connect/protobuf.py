"""Add to an object's metadata in Kubernetes' protobuf form, and leave every other byte as it is.

A claim keeps its drivers' parameters as the bytes that they came in, and its spec may not change. A JSON patch has the
server write them anew, so it is refused for any claim whose author spaced or ordered them differently from Go.
In protobuf, a message that is given twice is merged, so nothing needs to be understood but the envelope.
"""

from collections.abc import Iterable, Mapping

MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"
# Field numbers: in the envelope, in every object, and in ObjectMeta.
_OBJECT, _METADATA, _RESOURCE_VERSION, _ANNOTATIONS, _FINALIZERS = 2, 1, 6, 12, 14
_LAST_FIELD = 2**29 - 1


def with_metadata(message: bytes, version: str, annotations: Mapping[str, str], finalizers: Iterable[str]) -> bytes:
    """With no `version`, the message keeps its own. Raises ValueError for what is no such message."""
    notes = (_field(1, key.encode()) + _field(2, value.encode()) for key, value in annotations.items())
    more = [_field(_RESOURCE_VERSION, version.encode())] if version else []
    more += [_field(_ANNOTATIONS, each) for each in notes]
    more += [_field(_FINALIZERS, each.encode()) for each in finalizers]
    if not message.startswith(_MAGIC):
        raise ValueError("it is not protobuf")
    at, parts, numbers = len(_MAGIC), [_MAGIC], set()
    # Every field of the envelope has a length.
    while at < len(message):
        tag, at = _read_number(message, at)
        size, at = _read_number(message, at)
        if tag & 7 != 2 or not 0 < tag >> 3 <= _LAST_FIELD:
            raise ValueError("its envelope is not Kubernetes'")
        if at + size > len(message):
            raise ValueError("it is cut short")
        numbers.add(tag >> 3)
        addition = _field(_METADATA, b"".join(more)) if tag >> 3 == _OBJECT else b""
        parts.append(_field(tag >> 3, message[at : (at := at + size)] + addition))
    if _OBJECT not in numbers:
        raise ValueError("it holds no object")
    return b"".join(parts)


def _field(number: int, payload: bytes) -> bytes:
    return _number(number << 3 | 2) + _number(len(payload)) + payload


def _number(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _number(value >> 7)


def _read_number(message: bytes, at: int) -> tuple[int, int]:
    """A tag or a length, which has at most 32 bits."""
    value = 0
    for count, byte in enumerate(message[at : at + 5]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("it is cut short")
