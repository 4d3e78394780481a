"""Bring loosely written data into the shape of our types.

Decoding is strict, because that is fast. What fails it comes here: nulls, numbers where text belongs, and YAML,
whose scalars reach us as text. Converting by the wanted type means that an unquoted `0000:10:00.0`, `no` or
`0x1020` stays the text that it was meant to be. Whatever cannot be mended is left for the decoder to refuse.
"""

import re
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from gpuledger.errors import InputError

T = TypeVar("T")

_TRUE = frozenset({"true", "yes", "y", "on"})
_FALSE = frozenset({"false", "no", "n", "off"})
_OCTAL = re.compile(r"[+-]?0[0-7]+")
# YAML also has `.5`, `5.` and `+5`, which JSON does not.
_DECIMAL = re.compile(r"[+-]?(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][+-]?\d{1,2})?", re.A)


def coerce(value: Any, wanted: type, unread: list[str]) -> Any:
    """A copy of `value` for conversion to `wanted`. Unknown fields of checked parts are noted in `unread`."""
    return _tidy(value, _describe(wanted), "", unread)


def read_settings(data: Any, wanted: type[T], source: str, *, name: str, version: int) -> T:
    """One of our own files. A mistyped field would silently change an answer, so it is an error."""
    if not isinstance(data, dict) or "version" not in data:
        raise InputError(f"{source}: {name} is a mapping that starts with `version: {version}`")
    if str(data["version"]) != str(version):
        raise InputError(
            f"{source}: version {data['version']} is not one that this gpuledger reads; it reads {version}"
        )
    unread: list[str] = []
    coerced = coerce(data, wanted, unread)
    if unread:
        raise InputError(f"{source}: unknown field {unread[0]}")
    try:
        return msgspec.convert(coerced, wanted)
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {explain(error)}") from error


def explain(error: Exception) -> str:
    """The decoder's complaint as `path: cause`."""
    cause, _, path = str(error).replace("`", "").partition(" - at $.")
    cause = "expected a quantity" if cause.startswith("unhashable") else cause[:1].lower() + cause[1:]
    return f"{path}: {cause}" if path else cause


@cache
def _describe(wanted: type) -> inspect.Type:
    return inspect.type_info(wanted)


def _tidy(value: Any, wanted: inspect.Type, path: str, unread: list[str]) -> Any:
    match wanted:
        case inspect.StrType() if not isinstance(value, str | dict | list):
            return "" if value is None else str(value).lower()
        case inspect.StructType() if isinstance(value, dict):
            return _tidy_struct(value, wanted, path, unread)
        case inspect.DictType(value_type=inner) if isinstance(value, dict):
            return {
                key: _tidy(item, inner, f"{path}[{key}]", unread)
                for key, item in value.items()
                if item is not None or isinstance(inner, inspect.StrType)
            }
        case inspect.VarTupleType(item_type=inner) if isinstance(value, list):
            return [_tidy(item, inner, f"{path}[{at}]", unread) for at, item in enumerate(value) if item is not None]
        case inspect.UnionType():
            return _tidy(value, wanted.types[0], path, unread)
        case inspect.BoolType() if isinstance(value, str) and value.lower() in _TRUE | _FALSE:
            return value.lower() in _TRUE
        case inspect.IntType() if isinstance(value, str | float):
            return _whole_number(value)
        case inspect.FloatType() if isinstance(value, str) and _DECIMAL.fullmatch(value):
            return float(value)
    return value


def _tidy_struct(value: dict[str, Any], wanted: inspect.StructType, path: str, unread: list[str]) -> dict[str, Any]:
    prefix = f"{path}." if path else ""
    if wanted.forbid_unknown_fields:
        known = {field.encode_name for field in wanted.fields}
        unread += [prefix + name for name, item in value.items() if name not in known and item not in (None, [], {})]
    return {
        name: _tidy(item, field.type, prefix + name, unread)
        for field in wanted.fields
        if (item := value.get(name := field.encode_name)) is not None
    }


def _whole_number(value: str | float) -> int | str | float:
    try:
        if isinstance(value, str) and not re.search(r"^[^x]*[.e]", value, re.I):
            return int(value, 8 if _OCTAL.fullmatch(value) else 0)
        return int(float(value)) if float(value).is_integer() else value
    except ValueError:
        return value
