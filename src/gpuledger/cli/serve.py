"""`gpuledger serve`."""

from functools import partial
from typing import TYPE_CHECKING

import click

from gpuledger.api import load_catalog
from gpuledger.cli.control import listener_options
from gpuledger.cli.flags import prices_option, profile_options, time_flag
from gpuledger.cli.options import Options, shared_options
from gpuledger.ledger.books import Books
from gpuledger.policy.prices import Prices
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.needs import TO_ANSWER_ALL

if TYPE_CHECKING:
    from gpuledger.server.clusters import Opened


@click.command("serve", short_help="Keep the ledger running: metrics, JSON and a web page.")
@listener_options(9477)
@time_flag("--scrape-interval", default="30s", help="How often to read telemetry.")
@prices_option
@profile_options
@shared_options
def command(
    options: Options,
    listen: str,
    token_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    scrape_interval: float,
    prices: Prices,
    profiles: list[SchedulerProfile],
) -> None:
    """Follow the cluster, and serve a web page, /metrics, /api/v1/, /healthz and /readyz."""
    # Imported here, so that `gpuledger --help` does not load an HTTP server.
    from gpuledger.runtime.listener import Listener
    from gpuledger.runtime.logs import start_logging
    from gpuledger.runtime.memory import collect_from_now_on
    from gpuledger.server.app import Service
    from gpuledger.server.clusters import ServedCluster, ServedClusters
    from gpuledger.server.scraper import Scraper

    listener = Listener.parse(listen, token_file, tls_cert, tls_key)
    served = [
        ServedCluster(
            name, partial(_open, each), Scraper(each.sources(demo_readings=True), each.clock, scrape_interval), profiles
        )
        for name, each in options.by_cluster().items()
    ]
    start_logging()
    clusters = ServedClusters(served)
    collect_from_now_on()
    listener.serve(Service(clusters, prices, options.clock).application(), clusters)


def _open(options: Options) -> "Opened":
    from gpuledger.server.clusters import Opened

    if options.paths:
        return Opened(options.books(), None)
    from gpuledger.connect.live import read_cluster
    from gpuledger.connect.watching import Informer

    catalog, lister = load_catalog(options.catalog), options.lister(None)
    informer = Informer(lister, read_cluster(lister, owners=True, for_placement=True, also=TO_ANSWER_ALL))
    return Opened(Books(informer.snapshot, catalog, follow=True), informer)
