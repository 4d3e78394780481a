"""Kubernetes' CEL library of named formats. Its complaints are in our own words.

A function written in Python cannot return an optional. These return a list of at most one value, and `syntax`
rewrites each call to take the first.
"""

import re
from collections.abc import Callable, Iterator
from datetime import date, datetime
from typing import Any

from gpuledger.selection.addresses import Value, parse_url, text_of

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME = r"[A-Za-z0-9]([-\w.]*[A-Za-z0-9])?"
_DAY = r"\d{4}-\d\d-\d\d"


def _like(pattern: str, longest: int = 2**20) -> Callable[[str], object]:
    return lambda text: len(text) <= longest and re.fullmatch(pattern, text, re.A)


def _as_prefix(test: Callable[[str], object]) -> Callable[[str], object]:
    """More will follow, so it may end in a dash."""
    return lambda text: test(f"{text[:-2]}a" if len(text) > 1 and text.endswith("-") else text)


def _is_qualified(text: str) -> object:
    domain, slash, name = text.rpartition("/")
    return _like(_NAME, 63)(name) and (not slash or _NAMES["dns1123Subdomain"](domain))


_NAMES = {
    "dns1123Label": _like(_LABEL, 63),
    "dns1123Subdomain": _like(rf"{_LABEL}(\.{_LABEL})*", 253),
    "dns1035Label": _like(f"(?=[a-z]){_LABEL}", 63),
}
_FORMATS: dict[str, Callable[[str], object]] = {
    **_NAMES,
    **{f"{name}Prefix": _as_prefix(test) for name, test in _NAMES.items()},
    "qualifiedName": _is_qualified,
    "labelValue": _like(f"({_NAME})?", 63),
    "uri": parse_url,
    "uuid": _like(r"(?i)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"),
    "byte": _like(r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{4})"),
    "date": lambda text: _like(_DAY)(text) and date.fromisoformat(text),
    "datetime": lambda text: (
        _like(rf"(?i){_DAY}t\d\d:\d\d:\d\d(\.\d+)?(z|[+-]\d\d:\d\d)")(text) and datetime.fromisoformat(text.upper())
    ),
}


def _complaints(value: Value, text: str) -> list[list[str]]:
    name = text_of(value, "format")
    try:
        is_valid = bool(_FORMATS[name](text))
    except ValueError:
        is_valid = False
    return [] if is_valid else [[f"it is not a valid {name}"]]


def functions() -> Iterator[tuple[str, Callable[..., Any]]]:
    for name in _FORMATS:
        yield f"::format.{name}() map", {"<format>": name}.copy
    yield "::format.named(string) list", lambda name: [{"<format>": name}] if name in _FORMATS else []
    yield "map.validate(string) list", _complaints
