"""Read YAML into plain data, from the parser's events.

No YAML library resolves scalars as Kubernetes does, so none is resolved here: all but null stay text until
`cluster.coerce` knows the type that is wanted. Working from events also lets the items of a large List go one by one,
and puts a limit on nesting and aliases before they cost anything.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from gpuledger.connect.collector import Collector
from gpuledger.errors import InputError

MAX_DEPTH = 200
MAX_ALIASED_VALUES = 5_000_000
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
# With `2>&1`, such a line reads as one more key of the List.
_KUBECTL_ERROR = re.compile(r"Error from server|error$|Unable to connect")
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Document(NamedTuple):
    data: Any
    line: int


class _BlockFile:
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)

    def read(self, _: int = -1, /) -> bytes:
        return next(self._blocks, b"")


def read_yaml(blocks: Iterator[bytes], collector: Collector) -> None:
    for data, line in documents(blocks):
        if isinstance(data, dict) and {"apiVersion", "items"} <= data.keys() and "kind" not in data:
            # Unlike JSON, most of a YAML file is still valid YAML. But kubectl writes a List's kind after its items.
            raise InputError(f"line {line}: the List that starts here has no kind, so the file is probably cut off")
        collector.add_data(data, f"line {line}")


def documents(blocks: Iterator[bytes]) -> Iterator[Document]:
    """The items of a List that name their own kind come as documents, before the List and left out of it."""
    try:
        yield from _Builder(_Loader(_BlockFile(blocks))).documents()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise InputError(f"{place}not valid YAML: {error.problem} {error.context or ''}".rstrip()) from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"byte {error.position}: {error.reason}; save it as UTF-8 text") from error


class _Builder:
    def __init__(self, parser: Any) -> None:
        self._next = parser.get_event
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0
        self._aliased_values = 0

    def documents(self) -> Iterator[Document]:
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                event = self._next()
                if isinstance(event, yaml.MappingStartEvent):
                    yield from self._top_mapping(_line(event))
                else:
                    yield Document(self._value(event, 0), _line(event))

    def _top_mapping(self, line: int) -> Iterator[Document]:
        data: dict[str, Any] = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            key = self._key(event)
            if _KUBECTL_ERROR.match(key):
                raise InputError(
                    f"line {_line(event)}: an error of kubectl's was saved here: {self._value(self._next(), 1)}"
                )
            if key == next(iter(data), None):
                # The outputs of two commands in one file, with no `---` between them.
                yield Document(data, line)
                data, line = {}, _line(event)
            first = self._next()
            is_list = key == "items" and isinstance(first, yaml.SequenceStartEvent)
            if is_list and first.anchor is None and str(data.get("kind", "List")).endswith("List"):
                kindless = []
                while not isinstance(start := self._next(), yaml.SequenceEndEvent):
                    item = self._value(start, 2)
                    if isinstance(item, dict) and item.get("kind") and item.get("apiVersion"):
                        yield Document(item, _line(start))
                    else:
                        kindless.append(item)
                _store(data, key, kindless, event)
            else:
                _store(data, key, self._value(first, 1), event)
        yield Document(_merged(data), line)

    def _key(self, event: Any) -> str:
        key = event.value if type(event) is yaml.ScalarEvent else self._value(event, 1)
        if not isinstance(key, str):
            raise InputError(f"line {_line(event)}: a key is not text; if this is a template, render it first")
        return key

    def _value(self, event: Any, depth: int) -> Any:
        kind, before = type(event), self._values
        self._values += 1
        value: Any
        if kind is yaml.ScalarEvent:
            value = (
                None
                if event.value in _NULLS and (event.implicit[0] or str(event.tag).endswith(":null"))
                else event.value
            )
        elif kind is yaml.AliasEvent:
            return self._alias(event)
        elif depth >= MAX_DEPTH:
            raise InputError(f"line {_line(event)}: it is nested deeper than the limit of {MAX_DEPTH} levels")
        elif kind is yaml.MappingStartEvent:
            value = {}
            while type(key := self._next()) is not yaml.MappingEndEvent:
                _store(value, self._key(key), self._value(self._next(), depth + 1), key)
            value = _merged(value)
        else:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        if event.anchor is not None:
            self._anchors[event.anchor] = (value, self._values - before)
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise InputError(f"line {_line(event)}: the alias *{event.anchor} has no finished anchor before it")
        value, size = self._anchors[event.anchor]
        self._values += size
        self._aliased_values += size
        if self._aliased_values > MAX_ALIASED_VALUES:
            raise InputError(
                f"line {_line(event)}: aliases repeat more than the limit of {MAX_ALIASED_VALUES:,} values"
            )
        return value


def _store(data: dict[str, Any], key: str, value: Any, event: Any) -> None:
    if key in data and data[key] != value:
        raise InputError(f"line {_line(event)}: the key {key} is given twice; is a `---` missing?")
    data[key] = value


def _merged(data: dict[str, Any]) -> dict[str, Any]:
    """Apply YAML's merge key. The mapping's own keys win, then earlier sources."""
    if "<<" in data:
        sources = data.pop("<<")
        for source in sources if isinstance(sources, list) else [sources]:
            data = {**source, **data} if isinstance(source, dict) else data
    return data


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
