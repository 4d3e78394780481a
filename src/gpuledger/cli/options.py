"""The options that commands share, and what they lead to: books to read from and a way to print."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any, TypeAlias

import click
import msgspec

from gpuledger.api import load_catalog
from gpuledger.cli.formats import as_csv, as_json, as_yaml
from gpuledger.cli.progress import progress_bar
from gpuledger.cli.terminal import say
from gpuledger.cluster.selectors import parse_selector
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.files import DEMO, STDIN, AnyPath, read_snapshot
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.views.result import Result

Command: TypeAlias = Callable[..., None]

EXIT_NO = 1
_MAX_WARNINGS = 20
FILE = click.Path(allow_dash=True, readable=False)


@dataclass(frozen=True)
class Options:
    files: tuple[str, ...]
    demo: bool
    catalog: str | None
    output: str
    now: datetime

    @property
    def wide(self) -> bool:
        return self.output == "wide"

    def books(self, *, cluster_optional: bool = False) -> Books:
        catalog = load_catalog(self.catalog)
        paths: list[AnyPath] = [*([DEMO] if self.demo else []), *self.files]
        if not (paths or cluster_optional):
            raise InputError("give a cluster with -f FILE (`-f -` reads a pipe), or try --demo")
        if STDIN in paths and sys.stdin.isatty():
            say("note", "reading standard input; end it with Ctrl-D")
        with progress_bar() as progress:
            snapshot = read_snapshot(paths, progress) if paths else Snapshot()
        books = Books(snapshot, catalog)
        click.get_current_context().ensure_object(list).append(books)
        return books

    def show(
        self,
        result: Result,
        *,
        table: Callable[[], str],
        csv: Callable[[dict[str, Any]], tuple[Sequence[str], Iterable[Mapping[str, Any]]]],
    ) -> None:
        """`csv` picks the field names and the rows from the result's plain data."""
        match self.output:
            case "json":
                text = as_json(result.to_data())
            case "yaml":
                text = as_yaml(result.to_data())
            case "csv":
                text = as_csv(*csv(result.to_data()))
            case _:
                text = table() + "\n"
        sys.stdout.write(text)
        sys.stdout.flush()
        for warning in result.warnings[:_MAX_WARNINGS]:
            say("warning", warning)
        if len(result.warnings) > _MAX_WARNINGS:
            say("warning", f"{len(result.warnings) - _MAX_WARNINGS} more warnings are in `-o json`")


def field_names(row_type: type[msgspec.Struct], *, without: Sequence[str] = ()) -> list[str]:
    return [name for name in row_type.__struct_encode_fields__ if name not in without]


def _time(_: click.Context, __: click.Parameter, text: str | None) -> datetime:
    if text is None:
        return datetime.now(UTC)
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise click.BadParameter(f"{text!r} is not an RFC 3339 time, such as 2026-01-15T08:30:00Z")
    return moment


def _selector(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    """Refuse a bad selector before the cluster is read."""
    parse_selector(text or "")
    return text


_SHARED = (
    click.option(
        "-f",
        "--file",
        "files",
        multiple=True,
        type=FILE,
        help="Read the cluster from a file, a folder or - (standard input). Repeatable.",
    ),
    click.option("--demo", is_flag=True, help="Read a made-up cluster that comes with gpuledger."),
    click.option(
        "--catalog",
        type=FILE,
        envvar="GPULEDGER_CATALOG",
        show_envvar=True,
        help="A file that adds vendors, or facts that the cluster does not publish.",
    ),
    click.option(
        "-o",
        "--output",
        type=click.Choice(["table", "wide", "json", "yaml", "csv"], case_sensitive=False),
        default="table",
        help="How to print the result.",
    ),
    click.option("--now", metavar="RFC3339", callback=_time, help="The time that ages are counted to."),
)


def shared_options(command: Command) -> Command:
    """Adds the shared options, and passes them to the command as one Options."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(Options(**{field.name: values.pop(field.name) for field in fields(Options)}), **values)

    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(_SHARED), run)


def filter_options(selects: str) -> Callable[[Command], Command]:
    namespace = click.option("-n", "--namespace", metavar="NAME", help="Show only what concerns this namespace.")
    selector = click.option("-l", "--selector", metavar="LABELS", callback=_selector, help=f"Select {selects}.")
    # People type it out of habit.
    everywhere = click.option("-A", "--all-namespaces", is_flag=True, hidden=True, expose_value=False)
    return lambda command: namespace(selector(everywhere(command)))
