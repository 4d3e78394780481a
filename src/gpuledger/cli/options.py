"""The options that commands share, and what they lead to: books to read from and a way to print."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec

from gpuledger.api import DEFAULT_TIMEOUT_SECONDS, connect, load_catalog, read_once
from gpuledger.cli.flags import FILE, Command, Flag, moment, time_flag, together
from gpuledger.cli.formats import as_csv, as_json, as_yaml
from gpuledger.cli.progress import progress_bar
from gpuledger.cli.terminal import say
from gpuledger.cluster.meta import Object
from gpuledger.cluster.selectors import parse_selector
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.files import (
    DEMO,
    DEMO_METRICS,
    STDIN,
    AnyPath,
    Progress,
    display_name,
    read_manifest,
    read_snapshot,
)
from gpuledger.errors import GpuledgerError, InputError, NoClusterError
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
_MOST_CLUSTERS_AT_ONCE = 16
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    files: tuple[str, ...]
    demo: bool
    kubeconfig: str | None
    contexts: tuple[str, ...]
    all_contexts: bool
    # By the name of a cluster, its files.
    cluster_files: Mapping[str, tuple[str, ...]]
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
    def context(self) -> str | None:
        self._need_one_cluster()
        return self.contexts[0] if self.contexts else None

    @property
    def paths(self) -> list[AnyPath]:
        """Empty where the live cluster is to be read."""
        self._need_one_cluster()
        named = (path for paths in self.cluster_files.values() for path in paths)
        paths: list[AnyPath] = [*([DEMO] if self.demo else []), *self.files, *named]
        if paths and (self.kubeconfig or self.context):
            raise InputError("--kubeconfig and --context choose a live cluster, so they do not go with -f or --demo")
        return paths

    @property
    def has_several_clusters(self) -> bool:
        return self.all_contexts or len(set(self.contexts)) + len(self.cluster_files) > 1

    @property
    def cluster_name(self) -> str:
        """As the user named it, or else its context or its first file."""
        if paths := self.paths:
            return next(iter(self.cluster_files), "") or ("demo" if self.demo else Path(paths[0]).name)
        from gpuledger.connect.kubeconfig import current_context

        return self.context or current_context(self.kubeconfig) or "cluster"

    def by_cluster(self) -> dict[str, "Options"]:
        """Options that each read one of the clusters."""
        if not self.has_several_clusters:
            return {self.cluster_name: self}
        from gpuledger.connect.kubeconfig import context_names

        if self.metrics or self.prometheus:
            raise InputError(
                "readings name no cluster, so with several, use --exporters and not --metrics or --prometheus"
            )
        contexts = [*self.contexts, *(context_names(self.kubeconfig) if self.all_contexts else ())]
        if twice := self.cluster_files.keys() & set(contexts):
            raise InputError(f"{min(twice)} is the name of both a --cluster and a context")
        one = replace(self, all_contexts=False, contexts=(), cluster_files={})
        saved = replace(one, kubeconfig=None, exporters=False)
        return {
            **{name: replace(one, contexts=(name,)) for name in contexts},
            **{name: replace(saved, cluster_files={name: paths}) for name, paths in self.cluster_files.items()},
        }

    def ask_each(self, question: Callable[["Options"], T]) -> dict[str, T | GpuledgerError]:
        """All clusters at the same time."""

        def ask(options: Options) -> T | GpuledgerError:
            try:
                return question(options)
            except GpuledgerError as error:
                return error

        clusters = self.by_cluster()
        with ThreadPoolExecutor(_MOST_CLUSTERS_AT_ONCE) as pool:
            return dict(zip(clusters, pool.map(ask, clusters.values()), strict=True))

    def _need_one_cluster(self) -> None:
        """If one of several were read, the answer would seem to cover them all."""
        if self.has_several_clusters:
            raise InputError("only report, check, fit and serve take several clusters; read one cluster at a time")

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
        # The command's own thread keeps them until the process ends, which spares freeing them object by object.
        if context := click.get_current_context(silent=True):
            context.ensure_object(list).append(books)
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

    def manifest(self, file: str, namespace: str | None = None) -> Manifest:
        """As with kubectl, objects that name no namespace go to the given one, or else to the context's."""
        return self.manifest_reader(file, namespace)(self)

    def manifest_reader(self, file: str, namespace: str | None) -> Callable[["Options"], Manifest]:
        """The file is read once, now. Each cluster's context may then give it another default namespace."""
        if file == STDIN and any(STDIN in paths for paths in (self.files, *self.cluster_files.values())):
            raise InputError("standard input can be FILE or the cluster, not both")
        manifest = functools.partial(Manifest, display_name(file), *read_manifest(file), namespace=namespace)
        first = manifest()

        def for_cluster(options: Options) -> Manifest:
            with suppress(NoClusterError):
                if not namespace and (default := options.default_namespace) != "default":
                    return manifest(default_namespace=default)
            return first

        return for_cluster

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
                raise InputError("only `report` and `usage` can be written as html")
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


def _cluster_files(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for name, sign, path in (each.partition("=") for each in values):
        if not (name and path):
            raise click.BadParameter(f"{name + sign + path!r} is not NAME=PATH; a live cluster is chosen by --context")
        found[name] = (*found.get(name, ()), path if path == STDIN else str(Path(path).expanduser()))
    return found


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
        "--context",
        "contexts",
        metavar="NAME",
        multiple=True,
        help="The kubeconfig's context to use. Repeatable in report, check, fit and serve.",
    ),
    click.option("--all-contexts", is_flag=True, help="Read every context of the kubeconfig, in those four commands."),
    click.option(
        "--cluster",
        "cluster_files",
        metavar="NAME=PATH",
        multiple=True,
        callback=_cluster_files,
        help="A cluster from files, under a name. Repeatable, like --context.",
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
        options = Options(**{field.name: values.pop(field.name) for field in fields(Options)})
        if (options.files or options.demo) and (options.cluster_files or options.all_contexts):
            raise InputError(
                "-f and --demo do not go with --cluster or --all-contexts; give each as --cluster NAME=PATH"
            )
        command(options, **values)

    return _SHARED(run)


def filter_options(selects: str) -> Flag:
    namespace = click.option("-n", "--namespace", metavar="NAME", help="Show only what concerns this namespace.")
    selector = click.option("-l", "--selector", metavar="LABELS", callback=_selector, help=f"Select {selects}.")
    # People type it out of habit.
    everywhere = click.option("-A", "--all-namespaces", is_flag=True, hidden=True, expose_value=False)
    return together(namespace, selector, everywhere)
