"""Kubernetes quantities (`500m`, `40Gi`, `1e3`) as exact numbers."""

import math
import re
from fractions import Fraction
from typing import TypeAlias

# Whole numbers stay `int`, which is many times faster than Fraction and mixes with it exactly.
Exact: TypeAlias = int | Fraction

_SYNTAX = re.compile(r"([+-]?(?:\d{1,80}\.?\d{0,80}|\.\d{1,80}))(?:[eE]([+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE]))?", re.A)
_POWERS_OF_TEN = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY_SUFFIXES = ("Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_NANO = 10**9
# Whatever is below this can be spelt in billionths, as `Quantity.of` may have to.
_LIMIT = 10**50


def ratio(part: Exact, whole: Exact) -> Exact:
    """`part / whole` with no rounding."""
    if whole == 1:
        return part
    if type(part) is int and type(whole) is int and not part % whole:
        return part // whole
    result = Fraction(part, whole)
    return result.numerator if result.denominator == 1 else result


def parse_quantity(text: str) -> Exact:
    """The value of a quantity. As in Kubernetes, anything finer than a billionth is rounded away from zero."""
    match = _SYNTAX.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text[:60]!r} is not a quantity")
    digits, exponent, suffix = match.groups()
    value = Fraction(digits)
    if suffix in _BINARY_SUFFIXES:
        value *= 1024 ** (_BINARY_SUFFIXES.index(suffix) + 1)
    else:
        value *= Fraction(10) ** (_POWERS_OF_TEN[suffix] if suffix else int(exponent or 0))
    if abs(value) >= _LIMIT:
        raise ValueError(f"{text[:60]!r} is too large a quantity")
    nanos = math.ceil(abs(value) * _NANO)
    return ratio(nanos if value >= 0 else -nanos, _NANO)


def to_milli(value: Exact) -> int:
    """Whole thousandths, rounded up. The scheduler adds up resources so, and it is far quicker than fractions."""
    return -(-1000 * value.numerator // value.denominator)


class Quantity:
    """A non-negative amount in an object, with the text that it was written as."""

    __slots__ = ("milli", "text", "value")

    def __init__(self, text: str) -> None:
        self.text = text
        self.value = parse_quantity(text)
        self.milli = to_milli(self.value)
        if self.value < 0:
            raise ValueError(f"{text!r} is negative")

    @classmethod
    def of(cls, value: Exact) -> "Quantity":
        if value and not value % 2**20:
            return cls(f"{value // 2**20}Mi" if value % 2**30 else f"{value // 2**30}Gi")
        return cls(str(value) if value == int(value) else f"{math.ceil(value * _NANO)}n")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantity) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return f"Quantity({self.text!r})"
