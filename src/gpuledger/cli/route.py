"""`gpuledger route`."""

import os
from typing import TYPE_CHECKING, Any

import click

from gpuledger.api import load_catalog
from gpuledger.cli.options import Options, exit_with, field_names, shared_options
from gpuledger.cli.route_flags import Flags, config_of, pool_of, route_options
from gpuledger.cluster.inference import InferencePool
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.ledger.wording import listing

if TYPE_CHECKING:
    from gpuledger.router.config import Config
    from gpuledger.router.endpoints import EndpointPool
    from gpuledger.router.pages import Timing
    from gpuledger.router.plan import RoutePlan
    from gpuledger.router.running import Setup

_EXTRA_MODULES = ("envoy", "google", "grpc", "grpc_health", "httptools", "uvloop")


@click.command("route", short_help="Pick a model server for each request of an inference gateway.")
@route_options
@shared_options
def command(options: Options, **values: Any) -> None:
    """Serve Envoy's ext_proc protocol as the endpoint picker of a pool. It writes nothing to the cluster.

    With -f or --once it shows where a request would go, and why, and exits.
    """
    # Imported here and below, so that `gpuledger --help` stays quick and a plan from files loads no server.
    from gpuledger.router.pages import Timing

    flags = Flags(**values)
    config, timing = config_of(flags), Timing(flags.refresh_metrics_interval, flags.metrics_staleness_threshold)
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
            if error.name == "zmq":
                raise InputError("KV-cache events need an extra; in a clone, run pip install '.[kv-events]'") from error
            if (error.name or "").partition(".")[0] not in _EXTRA_MODULES:
                raise
            raise InputError("serving and scraping need an extra; in a clone, run pip install '.[router]'") from error

    from gpuledger.cli.route_table import table
    from gpuledger.router.plan import EndpointRow

    columns = field_names(EndpointRow, without=("scores",))
    options.show(plan, table=lambda: table(plan, options.wide), csv=lambda data: (columns, data["endpoints"]))
    exit_with(plan.pick is not None)


def _no_such_pool(pool: "EndpointPool", snapshot: Snapshot) -> InputError:
    if broken := next((g.message for g in snapshot.gaps if (g.kind, g.object) == ("InferencePool", str(pool.ref))), ""):
        return InputError(broken)
    others = sorted(snapshot.table(InferencePool))
    return InputError(f"there is no InferencePool {pool.ref}" + (f", only {listing(others)}" if others else ""))


def _plan_from_pages(options: Options, flags: Flags, config: "Config", timing: "Timing") -> "RoutePlan":
    from gpuledger.router.plan import endpoints_from, plan_of
    from gpuledger.router.saved import read_samples
    from gpuledger.router.watch import read_pool

    pool = pool_of(options, flags)
    if options.paths:
        books = options.books()
    else:
        books = Books(read_pool(options.lister(None), pool, with_gpus=True).snapshot, load_catalog(options.catalog))
    if (roster := pool.roster(books.snapshot)) is None:
        raise _no_such_pool(pool, books.snapshot)
    samples, troubles = read_samples(config, options.metrics, options.prometheus_server(), now := options.clock())
    endpoints = endpoints_from(books, roster, config, samples, now, timing)
    troubles += [gap.message for gap in books.gaps]
    return plan_of(pool.ref, config, roster, endpoints, next(iter(flags.models), ""), now, troubles)


def _plan_from_scrapes(options: Options, flags: Flags, config: "Config", timing: "Timing") -> "RoutePlan":
    import asyncio
    import logging

    from gpuledger.runtime.logs import log

    # The plan's warnings say all that the log would.
    log.addHandler(logging.NullHandler())
    return asyncio.run(_setup(options, flags, config, timing).plan_once(next(iter(flags.models), "")))


def _setup(options: Options, flags: Flags, config: "Config", timing: "Timing") -> "Setup":
    from gpuledger.router.endpoints import listed_pool
    from gpuledger.router.running import Setup
    from gpuledger.router.state import Router
    from gpuledger.router.watch import Watch, read_pool

    pool, catalog, with_gpus = pool_of(options, flags), load_catalog(options.catalog), bool(config.gpu_sources)
    if flags.endpoints:
        watch = Watch(listed_pool(flags.endpoints), None, catalog, with_gpus=False)
    else:
        from gpuledger.connect.watching import Informer

        reading = read_pool(lister := options.lister(None), pool, with_gpus=with_gpus)
        if flags.once and pool.roster(reading.snapshot) is None:
            raise _no_such_pool(pool, reading.snapshot)
        watch = Watch(pool, Informer(lister, reading), catalog, with_gpus=with_gpus)
    return Setup(pool.ref, Router(config, models=flags.models, priorities=flags.priorities), watch, timing)


def _serve(options: Options, flags: Flags, config: "Config", timing: "Timing") -> None:
    from gpuledger.router.endpoints import canonical, joined
    from gpuledger.router.serving import RouterService, serve
    from gpuledger.runtime.listener import Listener
    from gpuledger.runtime.logs import log, start_logging

    host = flags.host or ("0.0.0.0" if os.environ.get("KUBERNETES_SERVICE_HOST") else "127.0.0.1")
    if not canonical(host):
        raise InputError(f"--host {host!r} is not an IP address")
    if flags.cert_path and not flags.secure_serving:
        raise InputError("--cert-path does not go with --secure-serving=false")
    if flags.metrics_endpoint_auth and not flags.token_file:
        raise InputError("--metrics-endpoint-auth needs --token-file; the API server is not asked about tokens")
    service = RouterService(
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
    for warning in (*setup.watch.gaps, *config.warnings, *flags.warnings):
        log.warning(warning)
    serve(setup, service)
