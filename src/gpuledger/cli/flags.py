"""Kinds of flags that several commands have."""

import functools
import math
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeAlias

import click

from gpuledger.cluster.selectors import parse_selector
from gpuledger.cluster.times import seconds_of
from gpuledger.connect.files import display_name, read_document
from gpuledger.policy.prices import Prices, parse_prices
from gpuledger.simulation.profiles import SCHEDULER_NAME, SchedulerProfile

Command: TypeAlias = Callable[..., None]
Flag: TypeAlias = Callable[[Command], Command]

FILE = click.Path(allow_dash=True, readable=False)


def together(*flags: Flag) -> Flag:
    """`--help` lists them in this order."""
    return lambda command: functools.reduce(lambda wrapped, flag: flag(wrapped), reversed(flags), command)


def time_flag(
    *names: str, default: str | None, help: str, zero: bool = False, never: bool = False, bare: bool = False
) -> Flag:
    """In seconds, from Go's form or days. The switches allow 0, infinity, and seconds with no unit."""

    def parse(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
        if text is None or (never and text == "never"):
            return None if text is None else math.inf
        days = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)d", text, re.A)
        seconds = float(days[1]) * 86400 if days else seconds_of(f"{text}s" if bare and text[-1:].isdigit() else text)
        if seconds is None or not 0 <= seconds < 2**32 or not (seconds or zero):
            raise click.BadParameter(f"{text!r} is not a length of time, such as 30s or 1h30m")
        return seconds

    metavar = "TIME|never" if never else "TIME"
    return click.option(*names, default=default, show_default=True, metavar=metavar, callback=parse, help=help)


def switch(name: str, **options: Any) -> Flag:
    """As in Go: alone it is true, and `--name=false` turns it off."""
    return click.option(name, type=bool, is_flag=False, flag_value="true", metavar="[=BOOL]", **options)


def moment(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        parsed = datetime.fromisoformat(text.upper())
    except ValueError:
        parsed = None
    if parsed is None or parsed.tzinfo is None:
        raise click.BadParameter(f"{text!r} is not an RFC 3339 time, such as 2026-01-15T08:30:00Z")
    return parsed


def profile_options(command: Command) -> Command:
    """They tell how `gpuledger schedule` was started, and reach the command as `profiles`."""

    @click.option(
        "--scheduler-name",
        multiple=True,
        default=[SCHEDULER_NAME],
        show_default=True,
        metavar="NAME",
        help="The name that `gpuledger schedule` runs under. Repeatable.",
    )
    @click.option("--scheduler-node-selector", default="", metavar="SELECTOR", help="The --node-selector that it has.")
    @functools.wraps(command)
    def with_profiles(
        *arguments: Any, scheduler_name: tuple[str, ...], scheduler_node_selector: str, **flags: Any
    ) -> None:
        selector = parse_selector(scheduler_node_selector)
        command(*arguments, profiles=[SchedulerProfile(name, selector) for name in scheduler_name], **flags)

    return with_profiles


def _prices(_: click.Context, __: click.Parameter, path: str | None) -> Prices:
    return Prices() if path is None else parse_prices(read_document(path), display_name(path))


# It reaches the command as `prices`, which is empty without a file.
prices_option = click.option(
    "--prices",
    type=FILE,
    envvar="GPULEDGER_PRICES",
    show_envvar=True,
    callback=_prices,
    help="A file with the price of an hour of each GPU model or node type.",
)

manifest_namespace = click.option(
    "-n", "--namespace", metavar="NAME", help="The namespace of the objects in the file that name none."
)
