"""Read JSON: one document or several, each a List, an array or an object.

An indented List, which is what kubectl writes, is decoded a block at a time, so that memory goes to the objects and
not to the text. Everything else is read whole.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from gpuledger.cluster.decode import Text, decode_clean, decode_clean_array
from gpuledger.connect.collector import UNTYPED, Collector, ListType
from gpuledger.errors import InputError

_INDENTED_LIST = re.compile(rb'\s*\{\r?\n(?:[^\n\[]*\n){0,12}?([ \t]+)"items": ?\[\r?\n([ \t]+)(?=\{)')
_DOCUMENT_MARKER = re.compile(rb"^---(?=\s*$)", re.M)
_STREAMED_FROM_BYTES = 4 * 2**20
# An item this large is not one of Kubernetes', so the layout is not what it seemed.
_MAX_ITEM_BYTES = 32 * 2**20
# Stands in for the streamed items, to show afterwards that the array which they came from is the List's own.
_STREAMED = b'"streamed"'


class _Document(msgspec.Struct, rename="camel"):
    kind: Any = None
    api_version: Any = None
    metadata: Any = None
    schema_version: Any = None
    items: list[msgspec.Raw] | None = None


class _Type(msgspec.Struct, rename="camel"):
    kind: Any = None
    api_version: Any = None


# Which of the two bad UTF-8 raises depends on the release of msgspec.
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError)
_raw = msgspec.json.Decoder(msgspec.Raw)
_raw_items = msgspec.json.Decoder(list[msgspec.Raw])


class JsonSyntaxError(InputError):
    """Raised before anything of the file was collected, with its text for another reader to try."""

    def __init__(self, message: str, text: bytearray) -> None:
        super().__init__(message)
        self.text = text


def read_json(blocks: Iterator[bytes], collector: Collector) -> None:
    try:
        _JsonReader(collector).read(blocks)
    except RecursionError as error:
        raise InputError("its JSON is nested deeper than the limit, which is about 1,000 levels") from error


class _JsonReader:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._items_seen = 0
        self._bytes_dropped = 0
        # Streamed items with no kind or version wait for their list's, which may come after them.
        self._untyped: list[tuple[bytes, str]] = []

    def read(self, blocks: Iterator[bytes]) -> None:
        text = bytearray()
        for block in blocks:
            text += block
            if len(text) >= _STREAMED_FROM_BYTES:
                if layout := _INDENTED_LIST.match(bytes(text[:4096])):
                    text = self._stream(text, layout, blocks)
                break
        for block in blocks:
            text += block
        documents = self._split(text)
        for number, document in enumerate(documents, 1):
            self._add_document(document, f"document {number}, " if len(documents) > 1 else "")

    def _stream(self, text: bytearray, layout: re.Match[bytes], blocks: Iterator[bytes]) -> bytearray:
        """Decode the items that can be cut off by their indentation, and return the text without them.

        A wrong cut leaves brackets unbalanced and fails to decode, which ends the streaming and loses nothing.
        """
        item_end = b"\n" + layout[2] + b"},"
        pending = bytearray(b"[") + text[layout.end() :]
        while len(pending) < _MAX_ITEM_BYTES:
            if (found := pending.rfind(item_end)) > 0:
                comma = found + len(item_end) - 1
                pending[comma] = ord("]")
                is_array = self._add_array(bytes(memoryview(pending)[: comma + 1]))
                pending[comma] = ord(",")
                if not is_array:
                    break
                self._bytes_dropped += comma
                pending[: comma + 1] = b"["
            if (block := next(blocks, None)) is None:
                break
            pending += block
        stand_in = _STREAMED + b"," if self._items_seen else b""
        self._bytes_dropped -= len(stand_in)
        return text[: layout.end()] + stand_in + pending[1:]

    def _add_array(self, text: bytes) -> bool:
        try:
            objects = None if self._collector.as_written else decode_clean_array(text)
            items = _raw_items.decode(text) if objects is None else []
        except _UNDECODABLE:
            return False
        self._collector.add_objects(objects or [])
        self._items_seen += len(objects or [])
        for item in items:
            self._items_seen += 1
            if _is_typed(item):
                self._add_item(item, f"item {self._items_seen}", UNTYPED)
            else:
                self._untyped.append((bytes(item), f"item {self._items_seen}"))
        return True

    def _split(self, text: bytearray) -> list[msgspec.Raw]:
        try:
            return _raw.decode_lines(text)
        except msgspec.DecodeError as error:
            if _DOCUMENT_MARKER.search(text) and self._items_seen:
                return self._split(bytearray(_DOCUMENT_MARKER.sub(b"   ", text)))
            at = re.search(r" \(byte (\d+)\)", str(error))
            offset = int(at[1]) if at else len(text.rstrip())
            cause = str(error)[: at.start()].removeprefix("JSON is malformed: ") if at else "the JSON is cut off"
            if self._items_seen:
                raise InputError(f"byte {offset + self._bytes_dropped}: {cause}") from error
            line, column = text.count(b"\n", 0, offset) + 1, offset - text.rfind(b"\n", 0, offset)
            raise JsonSyntaxError(f"line {line}, column {column}: {cause}", text) from error

    def _add_document(self, text: msgspec.Raw, prefix: str) -> None:
        try:
            is_array = memoryview(text)[0] == ord("[")
            document = (
                _Document(items=_raw_items.decode(text)) if is_array else msgspec.json.decode(text, type=_Document)
            )
        except _UNDECODABLE:
            document = _Document()
        is_list = str(document.kind or "List").endswith("List")
        if self._items_seen and not is_list:
            raise InputError(f"it has items, but its kind is {str(document.kind)[:60]!r} and not a List")
        if self._items_seen and not (document.items and bytes(document.items.pop(0)) == _STREAMED):
            raise InputError("its `items` are given twice, or inside another field")
        if document.items is None or not is_list:
            self._add_item(text, prefix.rstrip(", ") or "document 1", UNTYPED)
            return
        self._collector.add_list(document.kind, document.metadata, document.schema_version)
        of = ListType.of(document.kind, document.api_version)
        for untyped, place in self._untyped:
            self._add_item(untyped, place, of)
        for at, item in enumerate(document.items, self._items_seen + 1):
            self._add_item(item, f"{prefix}item {at}", of)
        self._items_seen, self._untyped = 0, []

    def _add_item(self, text: Text, place: str, of: ListType) -> None:
        try:
            if not self._collector.as_written and (obj := decode_clean(text, kind=of.kind, api_version=of.api_version)):
                self._collector.add_objects([obj])
            else:
                self._collector.add_data(msgspec.json.decode(text), place, of)
        except _UNDECODABLE as error:
            raise _bad_value(place, error) from error


def _is_typed(item: msgspec.Raw) -> bool:
    try:
        found = msgspec.json.decode(item, type=_Type)
    except _UNDECODABLE:
        return True
    return bool(found.kind and found.api_version)


def _bad_value(place: str, error: Exception) -> InputError:
    is_encoding = "utf-8" in str(error).lower()
    return InputError(f"{place}: {'it is not UTF-8 text; save it as UTF-8' if is_encoding else error}")
