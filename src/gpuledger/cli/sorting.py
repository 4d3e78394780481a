"""`--sort-by`."""

from collections.abc import Sequence
from typing import TypeVar

import click
import msgspec

from gpuledger.errors import InputError

T = TypeVar("T", bound=msgspec.Struct)

sort_option = click.option(
    "--sort-by", metavar="FIELD", help="Sort by a field of the JSON rows: numbers largest first, text from A to Z."
)
# The table's headers, where they differ from the fields.
_HEADERS = {"block": "largestfreeblock", "unavail": "unavailable", "age": "created", "util": "utilization"}


def sort_attribute(row_type: type[msgspec.Struct], field: str, name_header: str) -> str:
    attributes = {name.replace("_", ""): name for name in row_type.__struct_fields__}
    wanted = field.lower().removeprefix(".").replace("-", "").replace("_", "")
    attribute = attributes.get(_HEADERS.get(wanted, wanted)) or ("name" if wanted == name_header else None)
    if attribute is None:
        known = sorted(msgspec.structs.fields(row_type), key=lambda each: each.default is msgspec.UNSET)
        names = ", ".join(each.encode_name for each in known)
        raise InputError(f"cannot sort by {field!r}; these rows have {names}")
    return attribute


def sorted_by(rows: Sequence[T], attribute: str) -> list[T]:
    def key(row: T) -> tuple[bool, float, str]:
        value = getattr(row, attribute)
        if value is None or value is msgspec.UNSET:
            return True, 0, ""
        return (False, 0, str(value)) if isinstance(value, str | list | dict) else (False, -value, "")

    return sorted(rows, key=key)
