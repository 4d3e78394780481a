"""Pick the wanted series out of a Prometheus text page. An unwanted line costs only a look at its name."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

_NAME = re.compile(r"^[ \t]*([a-zA-Z_:][\w:]*|(?=\{))(.*)", re.M | re.A)
# Nothing gives back what it has matched, so a malformed line fails at once.
_TEXT = r'"(?:[^"\\]++|\\.)*+"'
# Prometheus 3 quotes a name that has other characters.
_LABEL = rf"([a-zA-Z_]\w*+|{_TEXT})[ \t]*+=[ \t]*+({_TEXT})"
_LABELS = re.compile(_LABEL)
# It may also give the metric's own name in quotes, among the labels.
_QUOTED_NAME = re.compile(rf"\{{(?:[ \t]*+{_LABEL}[ \t]*+,)*+[ \t]*+(?P<name>{_TEXT})[ \t]*+(?!=),?")
# An OpenMetrics exemplar may follow the value, after a hash.
_REST = re.compile(
    rf"[ \t]*+(?P<labels>\{{(?:[ \t]*+{_LABEL}[ \t]*+,?)*+[ \t]*+\}})?+"
    r"[ \t]*+(?P<value>[^\s_]++)(?:[ \t]++(?P<at>[^\s#_]++))?\s*+(?:#.*)?"
)
_ESCAPE = re.compile(r'\\([\\"n])')
_TYPE = re.compile(r"#[ \t]*TYPE[ \t]+(\S+)[ \t]+(\w+)")
_PLAIN_NUMBER = re.compile(rb"[\d.e+-]+")
_MAX_REMEMBERED_BYTES = 4096
# No time in seconds is this late, and none in milliseconds this early.
_MILLISECONDS_FROM = 1e11


class Sample(NamedTuple):
    name: str
    labels: Mapping[str, str]
    value: float
    # In seconds since 1970, if the page says.
    at: float | None = None


def scan(text: str, is_wanted: Callable[[str], object]) -> Iterator[Sample]:
    """Raises ValueError, with the line's number, for a wanted series that is malformed."""
    text = text if "\n" in text else text.replace("\r", "\n")
    for line in _NAME.finditer(text):
        name, rest = line[1], None
        if not name and (quoted := _QUOTED_NAME.match(line[2])):
            name, rest = _unquoted(quoted["name"]), line[2][: quoted.start("name")] + line[2][quoted.end() :]
        if name and is_wanted(name):
            try:
                yield _sample(name, rest or line[2])
            except ValueError:
                raise ValueError(f"line {text.count(chr(10), 0, line.start()) + 1}: {name} is malformed") from None


def find(page: bytes, name: str) -> list[Sample]:
    """One metric's series, for a page that is read many times a second.

    A server writes a metric's lines together, so the search ends with them. Joined pages need `scan`.
    """
    start, found = name.encode(), []
    at = 0 if page.startswith(start) else page.find(b"\n" + start) + 1 or -1
    while at >= 0:
        after, end = at + len(start), page.find(b"\n", at)
        end = len(page) if end < 0 else end
        if page[after : after + 1] in (b"{", b" ", b"\t"):
            try:
                found.append(_found(name, page[after:end]))
            except ValueError:
                raise ValueError(f"{name} is malformed") from None
        if found and not page.startswith(start, end + 1):
            break
        at = page.find(b"\n" + start, end) + 1 or -1
    return found


def declared_types(text: str) -> dict[str, str]:
    return dict(_TYPE.findall(text))


def _found(name: str, rest: bytes) -> Sample:
    """Values change from one scrape to the next, but labels do not."""
    labels, brace, value = rest.rpartition(b"} ")
    if brace and len(labels) < _MAX_REMEMBERED_BYTES and _PLAIN_NUMBER.fullmatch(value):
        with suppress(ValueError):
            return Sample(name, _labels_in(labels), float(value))
    return _sample(name, rest.decode(errors="replace"))


@lru_cache(maxsize=4096)
def _labels_in(text: bytes) -> Mapping[str, str]:
    # In any other form, the brace that ended the text was an exemplar's.
    match = _REST.fullmatch(rest := text.decode(errors="replace") + "} 0")
    if match is None or match.end("labels") != len(rest) - 2:
        raise ValueError
    return _sample("", rest).labels


def _unquoted(text: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[1].replace("n", "\n"), text[1:-1]) if "\\" in text else text[1:-1]


def _sample(name: str, rest: str) -> Sample:
    match = _REST.fullmatch(rest)
    if match is None:
        raise ValueError
    pairs = _LABELS.findall(match["labels"] or "")
    labels = {_unquoted(key) if key[0] == '"' else key: _unquoted(value) for key, value in pairs}
    at = float(match["at"]) if match["at"] else None
    if at and not math.isfinite(at):
        raise ValueError
    return Sample(name, labels, float(match["value"]), at / 1000 if at and abs(at) >= _MILLISECONDS_FROM else at)
