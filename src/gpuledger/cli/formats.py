"""Results as JSON, YAML and CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec

from gpuledger.cli.terminal import printable

_NOT_PLAIN_ASCII = re.compile(r"[^\n -~]+")
_PLAIN_YAML = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)[a-z][\w ./-]*", re.I | re.A)
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def as_json(data: object) -> str:
    """ASCII only, so that it survives any locale and cannot drive a terminal."""
    text = msgspec.json.format(msgspec.json.encode(data), indent=2).decode()
    return _NOT_PLAIN_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text) + "\n"


def as_yaml(data: object) -> str:
    import yaml

    return str(yaml.dump(data, Dumper=_dumper(), sort_keys=False, width=2**30))


@cache
def _dumper() -> Any:
    """Quotes any text that some YAML reader would take for a number or a boolean."""
    import yaml

    dumper: Any = type("Dumper", (getattr(yaml, "CSafeDumper", yaml.SafeDumper),), {"ignore_aliases": lambda *_: True})
    dumper.add_representer(
        str,
        lambda out, text: out.represent_scalar(
            "tag:yaml.org,2002:str", text, None if _PLAIN_YAML.fullmatch(text) else '"'
        ),
    )
    return dumper


def as_csv(fields: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """A field that no row has, as those of telemetry without it, gets no column."""
    rows = list(rows)
    fields = [field for field in fields if not rows or field in rows[0]]
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(fields)
    writer.writerows([_cell(row.get(field)) for field in fields] for row in rows)
    return out.getvalue()


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name}={amount}" for name, amount in value.items()]
    if isinstance(value, list):
        value = "|".join(map(str, value))
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value)
    # A spreadsheet runs a cell that starts like a formula. Where the list separator is a semicolon, one starts a cell.
    return ";".join(f"'{part}" if _FORMULA.match(part) else part for part in printable(value).split(";"))
