"""What every result has in common, and its JSON form."""

from fractions import Fraction
from typing import Any

import msgspec

SCHEMA_VERSION = 1
_DECIMALS = 4


class View(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """Numbers are exact here (`int` or `Fraction`), and rounded only by `to_data`. Measured ones are floats."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if type(value) is float:
                msgspec.structs.force_setattr(self, name, round(value, _DECIMALS))
            elif type(value) is Fraction and value.denominator == 1:
                msgspec.structs.force_setattr(self, name, value.numerator)

    def to_data(self) -> dict[str, Any]:
        """Plain data, as `-o json` prints it."""
        data: dict[str, Any] = msgspec.to_builtins(self, enc_hook=_rounded)
        return data


class Result(View, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    # False where something could not be read. `warnings` or a finding says what.
    complete: bool
    warnings: list[str]


class ClusterStatus(View, frozen=True, kw_only=True):
    """One of several clusters that were asked."""

    name: str
    complete: bool
    # Why it could not be read. It is then in no figure.
    error: str | None


def _rounded(value: object) -> int | float:
    if not isinstance(value, Fraction):
        raise NotImplementedError(type(value))
    rounded = round(value, _DECIMALS)
    return rounded.numerator if rounded.denominator == 1 else float(rounded)
