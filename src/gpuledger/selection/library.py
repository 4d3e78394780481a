"""The CEL environment of a device selector: the standard extensions, and the functions that Kubernetes adds.

The runtime has no usable opaque types, so a quantity or version is a map of one entry that holds its canonical
text. Equality then compares values, and `<` is an error, both as in Kubernetes. Nor can a function of its own
take further types, so `syntax` sends such calls to ours, whose names end in an underscore.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, partial, reduce
from typing import Any

import cel_expr_python.cel as cel

from gpuledger.cluster.quantity import Exact, parse_quantity
from gpuledger.selection import addresses, formats
from gpuledger.selection.semver import Semver, parse_semver

_EXTENSIONS = ("bindings", "optional", "strings", "lists", "sets", "two-var-comprehensions", "regex")
_INT64 = range(-(2**63), 2**63)
_TYPES = {
    "bool": cel.Type.BOOL,
    "int": cel.Type.INT,
    "uint": cel.Type.UINT,
    "double": cel.Type.DOUBLE,
    "bytes": cel.Type.BYTES,
    "duration": cel.Type.DURATION,
    "timestamp": cel.Type.TIMESTAMP,
    "string": cel.Type.STRING,
    "list": cel.Type.LIST,
    "map": cel.Type.MAP,
    "dyn": cel.Type.DYN,
}


def quantity_value(amount: Exact) -> dict[str, str]:
    return {"<quantity>": str(amount)}


def semver_value(text: str, normalize: bool = False) -> dict[str, str]:
    return {"<semver>": str(parse_semver(text, normalize))}


def _amount(value: dict[str, str] | int) -> Fraction:
    if isinstance(value, int):
        return Fraction(value)
    if "<quantity>" not in value:
        raise ValueError("no such overload: the value is not a quantity")
    return Fraction(value["<quantity>"])


def _version(value: dict[str, str]) -> Semver:
    if "<semver>" not in value:
        raise ValueError("no such overload: the value is not a version")
    return parse_semver(value["<semver>"])


def _compare(left: dict[str, str], right: dict[str, str]) -> int:
    read: Callable[[Any], Any] = _version if "<semver>" in left else _amount
    return int(read(left) > read(right)) - int(read(left) < read(right))


def _sign(value: dict[str, str]) -> int:
    return _compare(value, quantity_value(0))


def _as_integer(value: dict[str, str]) -> int:
    amount = _amount(value)
    if amount.denominator != 1 or amount.numerator not in _INT64:
        raise ValueError("cannot convert value to integer")
    return amount.numerator


def _succeeds(function: Callable[..., object]) -> Callable[..., bool]:
    def test(*arguments: object) -> bool:
        try:
            function(*arguments)
        except ValueError:
            return False
        return True

    return test


def _includes(values: Any, wanted: Any) -> bool:
    candidates = values if isinstance(values, list) else [values]
    return any(type(value) is type(wanted) and value == wanted for value in candidates)


def _find_all(text: str, pattern: str, most: int = -1) -> list[str]:
    """RE2 has Go's syntax, and cannot be made to run for ever. Go drops an empty match that follows another."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        spans = [match.span() for match in re2.finditer(pattern, text, options)]
    except re2.error:
        raise ValueError(f"{pattern!r} is not a regular expression") from None
    ends = [-1, *(end for _, end in spans)]
    found = [text[start:end] for (start, end), last in zip(spans, ends, strict=False) if start < end or start != last]
    return found if most < 0 else found[:most]


def _positions(values: list[Any], wanted: Any) -> list[int]:
    """To Python, true is 1."""
    return [at for at, each in enumerate(values) if each == wanted and (type(each) is bool) == (type(wanted) is bool)]


def _index_in_text(text: str, wanted: str, offset: int | None = None, *, last: bool) -> int:
    if offset is not None and not 0 <= offset <= len(text):
        raise ValueError(f"index out of range: {offset}")
    return (
        text.rfind(wanted, 0, None if offset is None else offset + len(wanted)) if last else text.find(wanted, offset)
    )


def _functions() -> Iterator[tuple[str, Callable[..., Any]]]:
    yield "quantity(string) map", lambda text: quantity_value(parse_quantity(text))
    yield "isQuantity(string) bool", _succeeds(parse_quantity)
    yield "sign(map) int", _sign
    yield "map.sign() int", _sign
    yield "map.isInteger() bool", _succeeds(_as_integer)
    yield "map.asInteger() int", _as_integer
    yield "map.asApproximateFloat() double", lambda value: float(_amount(value))
    for other in ("map", "int"):
        yield f"map.add({other}) map", lambda left, right: quantity_value(_amount(left) + _amount(right))
        yield f"map.sub({other}) map", lambda left, right: quantity_value(_amount(left) - _amount(right))
    for parameters in ("string", "string,bool"):
        yield f"semver({parameters}) map", semver_value
        yield f"isSemver({parameters}) bool", _succeeds(parse_semver)
    yield "map.major() int", lambda value: _version(value).major
    yield "map.minor() int", lambda value: _version(value).minor
    yield "map.patch() int", lambda value: _version(value).patch
    yield "map.compareTo(map) int", _compare
    yield "map.isGreaterThan(map) bool", lambda left, right: _compare(left, right) > 0
    yield "map.isLessThan(map) bool", lambda left, right: _compare(left, right) < 0
    yield "string.find(string) string", lambda text, pattern: "".join(_find_all(text, pattern, 1))
    yield "string.findAll(string) list", _find_all
    yield "string.findAll(string,int) list", _find_all
    yield "list.isSorted() bool", lambda values: values == sorted(values)
    yield "list.sum() dyn", lambda values: reduce(operator.add, values) if values else 0
    yield "list.min() dyn", lambda values: min(values)
    yield "list.max() dyn", lambda values: max(values)
    for wanted in _TYPES.keys() - {"dyn"}:
        yield f"list.indexOf_({wanted}) int", lambda values, each: min(_positions(values, each), default=-1)
        yield f"list.lastIndexOf_({wanted}) int", lambda values, each: max(_positions(values, each), default=-1)

        yield f"string_({wanted}) dyn", addresses.as_text
    for parameters in ("string", "string,int"):
        yield f"string.indexOf_({parameters}) int", partial(_index_in_text, last=False)
        yield f"string.lastIndexOf_({parameters}) int", partial(_index_in_text, last=True)

    yield from addresses.functions()
    yield "isIP(string) bool", _succeeds(addresses.parse_ip)
    yield "isCIDR(string) bool", _succeeds(addresses.parse_cidr)
    yield "isURL(string) bool", _succeeds(addresses.parse_url)
    yield from formats.functions()

    scalars = ("bool", "int", "string", "map")
    for receiver in (*scalars, "list"):
        for wanted in scalars:
            yield f"{receiver}.includes({wanted}) bool", _includes


@cache
def environment() -> cel.Env:
    overloads = defaultdict(list)
    for signature, function in _functions():
        head, parameters, result = re.split(r"\(|\) ", signature)
        # Two colons mark a function whose own name has a dot.
        receiver, _, name = ("", "", head[2:]) if head.startswith("::") else head.rpartition(".")
        types = [_TYPES[each] for each in (receiver, *parameters.split(",")) if each]
        overloads[name].append(
            cel.Overload(
                re.sub(r"\W+", "_", signature),
                return_type=_TYPES[result],
                parameters=types,
                is_member=bool(receiver),
                impl=function,
            )
        )
    return cel.NewEnv(
        config=cel.NewEnvConfigFromYaml("extensions:\n" + "".join(f"- name: {name}\n" for name in _EXTENSIONS)),
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        functions=[cel.FunctionDecl(name, each) for name, each in overloads.items()],
    )
