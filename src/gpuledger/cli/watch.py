"""`report --watch`: show the report again whenever it changes."""

import sys
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import NoReturn, TypeVar

from gpuledger.api import load_catalog
from gpuledger.cli.options import Options
from gpuledger.cluster.meta import Object
from gpuledger.connect.live import read_cluster
from gpuledger.connect.watching import Informer
from gpuledger.ledger.books import Books
from gpuledger.views.result import Result

R = TypeVar("R", bound=Result)

_PAUSE_SECONDS = 0.5
_REFRESH_SECONDS = 30
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def watch(
    options: Options,
    view: Callable[[Books], R],
    show: Callable[[R], None],
    *,
    namespace: str | None,
    owners: bool,
    also: Iterable[type[Object]],
) -> NoReturn:
    catalog, lister = load_catalog(options.catalog), options.lister(namespace)
    informer = Informer(lister, read_cluster(lister, owners=owners, also=also))
    books, shown = Books(informer.snapshot, catalog, follow=True), None
    while True:
        start = time.monotonic()
        result = view(books)
        if result != shown:
            sys.stdout.write(_heading(options.output, is_first=shown is None))
            show(shown := result)
        # A large cluster never stops changing, so counting gets at most a third of the time.
        time.sleep(max(_PAUSE_SECONDS, 2 * (time.monotonic() - start)))
        # Readings change without any event.
        for _ in range(_REFRESH_SECONDS):
            if informer.update(wait_seconds=1):
                break


def _heading(output: str, *, is_first: bool) -> str:
    if output == "yaml":
        return "---\n"
    if output == "json":
        return ""
    gap = "" if is_first else "\n"
    if output == "csv":
        return gap
    return f"{_CLEAR_SCREEN if sys.stdout.isatty() else gap}Changed at {datetime.now():%H:%M:%S}\n"
