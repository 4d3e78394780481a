"""`gpuledger route`."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from gpuledger.api import load_catalog
from gpuledger.cli.options import FILE, Options, exit_with, field_names, seconds, shared_options
from gpuledger.cli.table import Column, render
from gpuledger.cli.terminal import paragraph
from gpuledger.cluster.inference import InferencePool
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.selectors import parse_selector
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.files import display_name, read_document
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing

if TYPE_CHECKING:
    from gpuledger.router.config import Config
    from gpuledger.router.endpoints import Pool
    from gpuledger.router.pages import Timing
    from gpuledger.router.plan import Plan
    from gpuledger.router.running import Setup

_EXTRA_MODULES = ("envoy", "google", "grpc", "grpc_health", "httptools", "uvloop")
_TIME: dict[str, Any] = {"metavar": "TIME", "show_default": True, "callback": seconds}
_PORT: dict[str, Any] = {"metavar": "PORT", "show_default": True, "type": click.IntRange(0, 65535)}
# Go's way with a switch: alone it is true, and `=false` turns it off.
_SWITCH: dict[str, Any] = {"type": bool, "is_flag": False, "flag_value": True, "metavar": "[=false]"}
_IGNORED: dict[str, Any] = {"hidden": True, "expose_value": False}


@dataclass(frozen=True)
class _Flags:
    pool: str | None
    pool_namespace: str | None
    endpoint_selector: str | None
    endpoint_target_ports: tuple[str, ...]
    endpoints: tuple[str, ...]
    config_file: str | None
    config_text: str | None
    once: bool
    models: tuple[str, ...]
    priorities: dict[str, int]
    refresh_metrics_interval: float
    metrics_staleness_threshold: float
    host: str | None
    grpc_port: int
    grpc_health_port: int
    metrics_port: int
    token_file: str | None
    health_checking: bool
    secure_serving: bool
    cert_path: str | None
    drain_timeout: float
    max_body_size: int
    body_mode: str


def _priorities(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    found = [re.fullmatch(r"(.+)=(-?[0-9]{1,9})", text) for text in texts]
    if not all(found):
        raise click.BadParameter("write NAME=PRIORITY, such as batch=-1")
    return {match[1]: int(match[2]) for match in found if match}


def _size(_: click.Context, __: click.Parameter, text: str) -> int:
    try:
        size = int(Quantity(text).value)
    except ValueError:
        size = 0
    if not 0 < size <= 2**30:
        raise click.BadParameter(f"{text!r} is not a size of up to 1Gi, such as 32Mi")
    return size


@click.command("route", short_help="Pick a model server for each request of an inference gateway.")
@click.option("--pool", "--pool-name", "pool", metavar="[NAMESPACE/]NAME", help="The InferencePool to serve.")
@click.option("--pool-namespace", metavar="NAME", help="Its namespace. [default: $NAMESPACE, else the context's]")
@click.option("--endpoint-selector", metavar="LABELS", help="In place of a pool: the pods with these labels.")
@click.option("--endpoint-target-ports", metavar="PORTS", multiple=True, help="Their ports, with commas between.")
@click.option("--endpoint", "endpoints", metavar="IP:PORT", multiple=True, help="In place of a cluster. Repeatable.")
@click.option("--config", "--config-file", "config_file", type=FILE, help="An EndpointPickerConfig.")
@click.option("--config-text", metavar="YAML", help="The same, as text.")
@click.option("--once", is_flag=True, help="Scrape once, show where a request would go, and exit.")
@click.option(
    "--model",
    "models",
    metavar="NAME",
    multiple=True,
    help="A model of the pool, whose counter then starts at 0. A plan is for the first. Repeatable.",
)
@click.option(
    "--objective",
    "priorities",
    metavar="NAME=PRIORITY",
    multiple=True,
    callback=_priorities,
    help="As an InferenceObjective. Below 0, its requests are shed by a saturated pool. Repeatable.",
)
@click.option("--refresh-metrics-interval", default="50ms", help="How often to scrape.", **_TIME)
@click.option("--metrics-staleness-threshold", default="2s", help="How long an overdue reading counts.", **_TIME)
@click.option("--host", metavar="IP", help="Where to listen. [default: everywhere inside a pod, else 127.0.0.1]")
@click.option("--grpc-port", default=9002, help="For ext_proc.", **_PORT)
@click.option("--grpc-health-port", default=9003, help="For gRPC health, without TLS.", **_PORT)
@click.option("--metrics-port", default=9090, help="For /metrics, /api/v1/route, /healthz and /readyz.", **_PORT)
@click.option("--token-file", type=FILE, help="Require the bearer token in this file on the metrics port.")
@click.option("--health-checking", default=False, help="Answer health checks on the ext_proc port too.", **_SWITCH)
@click.option("--secure-serving", default=True, help="TLS on the ext_proc port. [default: on]", **_SWITCH)
@click.option("--cert-path", metavar="FOLDER", help="With tls.crt and tls.key. [default: a self-signed certificate]")
@click.option("--drain-timeout", default="30s", help="How long requests may go on after SIGTERM.", **_TIME)
@click.option(
    "--max-body-size", default="32Mi", metavar="BYTES", show_default=True, callback=_size, help="Past it, 413."
)
@click.option(
    "--body-mode",
    type=click.Choice(["full-duplex", "buffered", "none"]),
    default="full-duplex",
    show_default=True,
    help="For a proxy that does not say how it sends bodies. Envoy does.",
)
@click.option("--allow-experimental-plugins", **_SWITCH, **_IGNORED)
@click.option("--enable-cert-reload", **_SWITCH, **_IGNORED)
@click.option("--pool-group", type=click.Choice(["inference.networking.k8s.io"]), **_IGNORED)
@click.option("--zap-encoder", "--v", **_IGNORED)
@shared_options
def command(options: Options, **values: Any) -> None:
    """Serve Envoy's ext_proc protocol as the endpoint picker of a pool. It writes nothing to the cluster.

    With -f or --once it shows where a request would go, and why, and exits.
    """
    # Imported here and below, so that `gpuledger --help` stays quick and a plan from files loads no server.
    from gpuledger.router.pages import Timing

    flags = _Flags(**values)
    config, timing = _config(flags), Timing(flags.refresh_metrics_interval, flags.metrics_staleness_threshold)
    has_pages = bool(options.metrics or options.prometheus)
    if options.exporters:
        raise InputError("`route` scrapes exporters itself; name a dcgm-data-source in --config")
    if flags.endpoints and (options.paths or has_pages):
        raise InputError("--endpoint names servers to scrape, so it does not go with -f, --metrics or --prometheus")
    if has_pages and not (options.paths or flags.once):
        raise InputError("--metrics and --prometheus are too slow to route by; they go with -f or --once")
    if options.paths or has_pages:
        plan = _plan_from_pages(options, flags, config, timing)
    else:
        try:
            if not flags.once:
                _serve(options, flags, config, timing)
                return
            plan = _plan_from_scrapes(options, flags, config, timing)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in _EXTRA_MODULES:
                raise
            raise InputError("serving and scraping need an extra: pip install 'gpuledger[router]'") from error

    from gpuledger.router.plan import EndpointRow

    columns = field_names(EndpointRow, without=("scores",))
    options.show(plan, table=lambda: _table(plan, options.wide), csv=lambda data: (columns, data["endpoints"]))
    exit_with(plan.pick is not None)


def _config(flags: _Flags) -> "Config":
    from gpuledger.router.config import default_config, parse_config, parse_config_text

    if flags.config_file is not None and flags.config_text is not None:
        raise InputError("give --config or --config-text, not both")
    if flags.config_file is not None:
        return parse_config(read_document(flags.config_file), display_name(flags.config_file))
    return default_config() if flags.config_text is None else parse_config_text(flags.config_text, "--config-text")


def _pool(options: Options, flags: _Flags) -> "Pool":
    from gpuledger.router.endpoints import Pool, port_in

    if bool(flags.pool) + bool(flags.endpoint_selector) + bool(flags.endpoints) != 1:
        raise InputError("give one of --pool, --endpoint-selector and --endpoint")
    ports = tuple(port_in(each.strip()) for text in flags.endpoint_target_ports for each in text.split(","))
    if bool(ports) != bool(flags.endpoint_selector) or 0 in ports:
        raise InputError("--endpoint-selector goes with --endpoint-target-ports, such as 8000 or 8000,8001")
    namespace, _, name = (flags.pool or "").rpartition("/")
    if "/" in namespace or (flags.pool and not name):
        raise InputError(f"{flags.pool!r} is not NAMESPACE/NAME")
    if namespace and flags.pool_namespace not in (None, namespace):
        raise InputError("--pool and --pool-namespace name different namespaces")
    namespace = namespace or flags.pool_namespace or ""
    if not (namespace or flags.endpoints):
        namespace = os.environ.get("NAMESPACE") or options.default_namespace
    selector = parse_selector(flags.endpoint_selector) if flags.endpoint_selector else None
    if selector and not selector.requirements:
        raise InputError("an empty --endpoint-selector would send requests to every pod")
    return Pool(Ref(namespace, name), selector, ports)


def _no_such_pool(pool: "Pool", snapshot: Snapshot) -> InputError:
    if broken := next((g.message for g in snapshot.gaps if (g.kind, g.object) == ("InferencePool", str(pool.ref))), ""):
        return InputError(broken)
    others = sorted(snapshot.table(InferencePool))
    return InputError(f"there is no InferencePool {pool.ref}" + (f", only {listing(others)}" if others else ""))


def _plan_from_pages(options: Options, flags: _Flags, config: "Config", timing: "Timing") -> "Plan":
    from gpuledger.router.plan import endpoints_from, plan_of
    from gpuledger.router.saved import read_samples
    from gpuledger.router.watch import read_pool

    pool = _pool(options, flags)
    if options.paths:
        books = options.books()
    else:
        books = Books(read_pool(options.lister(None), pool, with_gpus=True).snapshot, load_catalog(options.catalog))
    if (roster := pool.roster(books.snapshot)) is None:
        raise _no_such_pool(pool, books.snapshot)
    samples, troubles = read_samples(config, options.metrics, options.prometheus_server(), now := options.clock())
    endpoints = endpoints_from(books, roster, config, samples, now, timing)
    troubles += [gap.message for gap in books.gaps]
    return plan_of(pool.ref, config, endpoints, next(iter(flags.models), ""), now, troubles)


def _plan_from_scrapes(options: Options, flags: _Flags, config: "Config", timing: "Timing") -> "Plan":
    import asyncio
    import logging

    from gpuledger.runtime.logs import log

    # The plan's warnings say all that the log would.
    log.addHandler(logging.NullHandler())
    return asyncio.run(_setup(options, flags, config, timing).plan_once(next(iter(flags.models), "")))


def _setup(options: Options, flags: _Flags, config: "Config", timing: "Timing") -> "Setup":
    from gpuledger.router.endpoints import Roster, listed_member
    from gpuledger.router.running import Setup
    from gpuledger.router.state import Router
    from gpuledger.router.watch import Watch, read_pool

    pool, catalog, with_gpus = _pool(options, flags), load_catalog(options.catalog), bool(config.gpu_sources)
    if flags.endpoints:
        members = {member.address: member for member in map(listed_member, flags.endpoints)}
        watch = Watch(Roster(list(members.values())), None, catalog, with_gpus=False)
    else:
        from gpuledger.connect.watching import Follower

        reading = read_pool(lister := options.lister(None), pool, with_gpus=with_gpus)
        if flags.once and pool.roster(reading.snapshot) is None:
            raise _no_such_pool(pool, reading.snapshot)
        watch = Watch(pool, Follower(lister, reading), catalog, with_gpus=with_gpus)
    return Setup(pool.ref, Router(config, models=flags.models, priorities=flags.priorities), watch, timing)


def _serve(options: Options, flags: _Flags, config: "Config", timing: "Timing") -> None:
    from gpuledger.router.endpoints import canonical, joined
    from gpuledger.router.serving import Service, serve
    from gpuledger.runtime.listener import Listener
    from gpuledger.runtime.logs import log, start_logging

    host = flags.host or ("0.0.0.0" if os.environ.get("KUBERNETES_SERVICE_HOST") else "127.0.0.1")
    if not canonical(host):
        raise InputError(f"--host {host!r} is not an IP address")
    if flags.cert_path and not flags.secure_serving:
        raise InputError("--cert-path does not go with --secure-serving=false")
    service = Service(
        listener=Listener.parse(joined(host, flags.metrics_port), flags.token_file, None, None),
        grpc_port=flags.grpc_port,
        health_port=flags.grpc_health_port,
        health_checking=flags.health_checking,
        secure=flags.secure_serving,
        cert_path=flags.cert_path,
        drain_seconds=flags.drain_timeout,
        max_body_bytes=flags.max_body_size,
        body_mode=flags.body_mode,
    )
    start_logging()
    setup = _setup(options, flags, config, timing)
    for gap in setup.watch.gaps:
        log.warning(gap)
    serve(setup, service)


def _table(plan: "Plan", wide: bool) -> str:
    rows = plan.endpoints
    if not rows:
        return "The pool has no pods, so a request would get 503."

    def figures(header: str, values: list[float | None], form: str) -> Column:
        return Column(header, ["" if value is None else format(value, form) for value in values], numeric=True)

    first = (plan.destination or "").partition(",")[0]
    names = dict.fromkeys(name for row in rows for name in row.scores) if wide else {}
    columns = [
        Column("POD", [row.pod for row in rows]),
        *[Column("ADDRESS", [row.address for row in rows], optional=True)] * (rows[0].pod != rows[0].address),
        figures("GPU", [row.gpu_utilization for row in rows], ".0%"),
        figures("WAITING", [row.waiting for row in rows], "g"),
        figures("RUNNING", [row.running for row in rows], "g"),
        figures("KV", [row.kv_cache_usage for row in rows], ".0%"),
        *(figures(name.upper(), [row.scores.get(name) for row in rows], ".2f") for name in names),
        figures("SCORE", [row.score for row in rows], ".2f"),
        Column("NOTE", [row.reason or ("picked" if row.address == first else " ") for row in rows]),
    ]
    is_filtered = any(row.reason.startswith("filtered") for row in rows)
    verdict = f"go to {plan.pick}" if plan.pick else f"get {429 if is_filtered else 503}"
    return f"{render(columns, fit=not wide)}\n\n{paragraph(f'A request would {verdict}.')}"
