"""The options that commands share, and what they lead to: books to read from and a way to print."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click
import msgspec

from gpuledger.api import DEFAULT_TIMEOUT_SECONDS, connect, load_catalog, load_manifest, read_once
from gpuledger.cli.flags import FILE, Command, Flag, moment, time_flag, together
from gpuledger.cli.formats import as_csv, as_json, as_yaml
from gpuledger.cli.progress import progress_bar
from gpuledger.cli.terminal import say
from gpuledger.cluster.meta import Object
from gpuledger.cluster.selectors import parse_selector
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.files import DEMO, DEMO_METRICS, STDIN, AnyPath, Progress, read_snapshot
from gpuledger.errors import InputError, NoClusterError
from gpuledger.ledger.books import Books
from gpuledger.telemetry.join import DEFAULT_IDLE_BELOW, Telemetry
from gpuledger.views.result import Result
from gpuledger.workloads.manifest import Manifest

if TYPE_CHECKING:
    from gpuledger.connect.listing import Lister
    from gpuledger.connect.prometheus import Prometheus
    from gpuledger.sources import Sources


_EXIT_STATUSES = {True: 0, False: 1, None: 4}
_MAX_WARNINGS = 20


@dataclass(frozen=True)
class Options:
    files: tuple[str, ...]
    demo: bool
    kubeconfig: str | None
    context: str | None
    request_timeout: float
    catalog: str | None
    output: str
    fixed_time: datetime | None
    metrics: tuple[str, ...]
    exporters: bool
    prometheus: str | None
    prometheus_token_file: str | None
    prometheus_ca_file: str | None
    prometheus_headers: tuple[str, ...]
    idle_below: float
    idle_window: float

    @property
    def now(self) -> datetime:
        return self.fixed_time or datetime.now(UTC)

    def clock(self) -> float:
        return self.now.timestamp()

    @property
    def wide(self) -> bool:
        return self.output == "wide"

    @property
    def paths(self) -> list[AnyPath]:
        """Empty where the live cluster is to be read."""
        paths: list[AnyPath] = [*([DEMO] if self.demo else []), *self.files]
        if paths and (self.kubeconfig or self.context):
            raise InputError("--kubeconfig and --context choose a live cluster, so they do not go with -f or --demo")
        return paths

    def books(
        self,
        *,
        namespace: str | None = None,
        owners: bool = False,
        for_placement: bool = False,
        cluster_optional: bool = False,
        also: Iterable[type[Object]] = (),
    ) -> Books:
        """On a live cluster, `namespace` is tried if not all may be read, and other kinds are read only if needed."""
        catalog = load_catalog(self.catalog)
        wanted = {"owners": owners, "for_placement": for_placement, "also": also}
        snapshot = self._saved() if self.paths else self._live(namespace, cluster_optional, wanted)
        books = Books(snapshot, catalog)
        click.get_current_context().ensure_object(list).append(books)
        return books

    def prometheus_server(self) -> "Prometheus | None":
        if self.prometheus is None:
            return None
        from gpuledger.connect.prometheus import Prometheus

        files = {"token_file": self.prometheus_token_file, "ca_file": self.prometheus_ca_file}
        return Prometheus(
            self.prometheus, **files, headers=self.prometheus_headers, timeout_seconds=self.request_timeout
        )

    def sources(self, *, demo_readings: bool = False) -> "Sources | None":
        """None where no telemetry was asked for."""
        pages = self.metrics or ((str(DEMO_METRICS),) if self.demo and demo_readings and not self.prometheus else ())
        if not (pages or self.prometheus or self.exporters):
            return None
        if self.exporters and self.paths:
            raise InputError("--exporters finds them in a live cluster; with -f, give their pages with --metrics")
        from gpuledger.sources import Sources

        client = self.lister(None).client if self.exporters else None
        return Sources(pages, self.prometheus_server(), client, self.idle_below, self.idle_window)

    def telemetry(self, books: Books) -> Telemetry | None:
        sources = self.sources(demo_readings=self.output == "html")
        return sources and sources.read_for(books.snapshot, self.clock)

    def manifest(self, file: str) -> Manifest:
        if file == STDIN and STDIN in self.files:
            raise InputError("standard input can be FILE or the cluster, not both")
        return load_manifest(file)

    @property
    def default_namespace(self) -> str:
        return "default" if self.paths else self.lister(None).client.namespace

    def _saved(self) -> Snapshot:
        if STDIN in self.files and sys.stdin.isatty():
            say("note", "reading standard input; end it with Ctrl-D")
        with progress_bar() as progress:
            return read_snapshot(self.paths, progress, for_good=True)

    def _live(self, namespace: str | None, cluster_optional: bool, wanted: Mapping[str, Any]) -> Snapshot:
        with progress_bar("objects", 1) as progress:
            try:
                lister = self.lister(namespace, progress)
            except NoClusterError:
                if not cluster_optional:
                    raise
                say("note", "there is no kubeconfig and no -f, so only FILE is read")
                return Snapshot()
            return read_once(lister, **wanted)

    def lister(self, namespace: str | None, progress: Progress | None = None) -> "Lister":
        return connect(self.kubeconfig, self.context, self.request_timeout, namespace, progress)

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
            case "html":
                raise InputError("only `report` can be written as html")
            case "csv":
                text = as_csv(*csv(result.to_data()))
            case _:
                text = table() + "\n"
        sys.stdout.write(text)
        sys.stdout.flush()
        warn(result.warnings)


def exit_with(answer: bool | None) -> None:
    """Yes, no, or cannot tell."""
    raise click.exceptions.Exit(_EXIT_STATUSES[answer])


def warn(warnings: Sequence[str]) -> None:
    for warning in warnings[:_MAX_WARNINGS]:
        say("warning", warning)
    if len(warnings) > _MAX_WARNINGS:
        say("warning", f"{len(warnings) - _MAX_WARNINGS} more warnings are in `-o json`")


def field_names(row_type: type[msgspec.Struct], *, without: Sequence[str] = ()) -> list[str]:
    """With the optional ones last."""
    fields = msgspec.structs.fields(row_type)
    return [
        each.encode_name
        for each in sorted(fields, key=lambda each: not each.required)
        if each.encode_name not in without
    ]


def _selector(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    """Refuse a bad selector before the cluster is read."""
    parse_selector(text or "")
    return text


def _only_one(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> str | None:
    """If the last one won, the answer would seem to cover both clusters."""
    if len(set(values)) > 1:
        raise click.BadParameter(f"it is given as {values[0]} and as {values[-1]}; read one cluster at a time")
    return values[0] if values else None


_SHARED = together(
    click.option(
        "-f",
        "--file",
        "files",
        multiple=True,
        type=FILE,
        help="Read the cluster from a file, a folder or - (standard input). Repeatable.",
    ),
    click.option(
        "--kubeconfig",
        type=FILE,
        multiple=True,
        callback=_only_one,
        help="As in kubectl. Without -f, the live cluster is read.",
    ),
    click.option(
        "--context", metavar="NAME", multiple=True, callback=_only_one, help="The kubeconfig's context to use."
    ),
    time_flag(
        "--request-timeout",
        default=f"{DEFAULT_TIMEOUT_SECONDS}s",
        help="How long to wait for the API server to answer.",
        bare=True,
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
        type=click.Choice(["table", "wide", "json", "yaml", "csv", "html"], case_sensitive=False),
        default="table",
        help="How to print the result.",
    ),
    click.option("--now", "fixed_time", metavar="RFC3339", callback=moment, help="The time that ages are counted to."),
    click.option("--metrics", multiple=True, metavar="PATH_OR_URL", help="A GPU exporter's text page. Repeatable."),
    click.option("--exporters", is_flag=True, help="Find the cluster's GPU exporters, and read their pages."),
    click.option("--prometheus", metavar="URL", help="Ask a Prometheus server for the exporters' series."),
    click.option("--prometheus-token-file", type=FILE, help="A bearer token for it."),
    click.option("--prometheus-ca-file", type=FILE, help="The authority of its certificate."),
    click.option(
        "--prometheus-header",
        "prometheus_headers",
        multiple=True,
        metavar="'NAME: VALUE'",
        help="A header for it, such as a tenant's X-Scope-OrgID. Repeatable.",
    ),
    click.option(
        "--idle-below",
        type=click.FloatRange(0, 1),
        default=DEFAULT_IDLE_BELOW,
        show_default=True,
        help="The utilisation below which a held card is idle.",
    ),
    time_flag("--idle-window", default="1h", help="For how long, where Prometheus has history."),
)


def shared_options(command: Command) -> Command:
    """Adds the shared options, and passes them to the command as one Options."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(Options(**{field.name: values.pop(field.name) for field in fields(Options)}), **values)

    return _SHARED(run)


def filter_options(selects: str) -> Flag:
    namespace = click.option("-n", "--namespace", metavar="NAME", help="Show only what concerns this namespace.")
    selector = click.option("-l", "--selector", metavar="LABELS", callback=_selector, help=f"Select {selects}.")
    # People type it out of habit.
    everywhere = click.option("-A", "--all-namespaces", is_flag=True, hidden=True, expose_value=False)
    return together(namespace, selector, everywhere)
