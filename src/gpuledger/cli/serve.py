"""`gpuledger serve`."""

import click

from gpuledger.api import load_catalog
from gpuledger.cli.control import listener_options
from gpuledger.cli.flags import profile_options, time_flag
from gpuledger.cli.options import Options, shared_options
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.needs import TO_ANSWER_ALL


@click.command("serve", short_help="Keep the ledger running: metrics, JSON and a web page.")
@listener_options(9477)
@time_flag("--scrape-interval", default="30s", help="How often to read telemetry.")
@profile_options
@shared_options
def command(
    options: Options,
    listen: str,
    token_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    scrape_interval: float,
    profiles: list[SchedulerProfile],
) -> None:
    """Follow the cluster, and serve a web page, /metrics, /api/v1/, /healthz and /readyz."""
    # Imported here, so that `gpuledger --help` does not load an HTTP server.
    from gpuledger.ledger.books import Books
    from gpuledger.runtime.listener import Listener
    from gpuledger.runtime.logs import log, start_logging
    from gpuledger.runtime.memory import collect_from_now_on
    from gpuledger.runtime.worker import Worker
    from gpuledger.server.app import Service
    from gpuledger.server.scraper import Scraper

    listener = Listener.parse(listen, token_file, tls_cert, tls_key)
    scraper = Scraper(options.sources(demo_readings=True), options.clock, scrape_interval)
    start_logging()
    if options.paths:
        books, informer = options.books(), None
    else:
        from gpuledger.connect.live import read_cluster
        from gpuledger.connect.watching import Informer

        catalog, lister = load_catalog(options.catalog), options.lister(None)
        informer = Informer(lister, read_cluster(lister, owners=True, for_placement=True, also=TO_ANSWER_ALL))
        books = Books(informer.snapshot, catalog, follow=True)
    for warning in books.warnings:
        log.warning(warning)
    # This is the first count, which no request should have to wait for.
    log.info("counted %s GPUs, with %d findings", books.counts.gpus, len(books.findings))
    collect_from_now_on()
    worker = Worker(informer)
    listener.serve(Service(books, worker, scraper, profiles).application(), worker)
