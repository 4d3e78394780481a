"""Keep telemetry current on a thread of its own, so that no request waits for an exporter."""

import threading
import time
from collections.abc import Callable, Sequence

from gpuledger.errors import GpuledgerError
from gpuledger.ledger.books import Books
from gpuledger.runtime.logs import log
from gpuledger.runtime.worker import Worker
from gpuledger.sources import Sources, exporters_in
from gpuledger.telemetry.join import Telemetry
from gpuledger.telemetry.readings import FRESH_SECONDS, aged

_MAX_WARNINGS_LOGGED = 20


class Scraper:
    def __init__(self, sources: Sources | None, clock: Callable[[], float], interval_seconds: float) -> None:
        """Files are read at once, so that a wrong name stops the command."""
        self._sources = sources
        self._clock = clock
        self._interval_seconds = interval_seconds
        self._read = sources.read_files(clock) if sources else None
        self.rounds = 0

    def readings(self) -> Telemetry | None:
        """They grow older between scrapes, and are dropped once they are stale."""
        if (read := self._read) is None:
            return None
        now = self._clock()
        history = read.history if now - read.now <= FRESH_SECONDS else ()
        return read._replace(gauges=aged(read.gauges, now - read.now), history=history, now=now)

    def start(self, books: Books, worker: Worker) -> None:
        if self._sources:
            threading.Thread(target=self._run, args=(self._sources, books, worker), name="scrape", daemon=True).start()

    def _run(self, sources: Sources, books: Books, worker: Worker) -> None:
        logged: Sequence[str] = ()
        while worker.alive:
            try:
                exporters = worker.submit(lambda: exporters_in(books.snapshot)).result() if sources.client else []
                read = sources.read(exporters, self._clock)
            except Exception as error:
                # Whatever a source answered, the next round may go better.
                cause = str(error) if isinstance(error, GpuledgerError) else f"telemetry could not be read: {error!r}"
                read = (self.readings() or Telemetry([]))._replace(warnings=[cause], history=())
            for warning in [each for each in read.warnings if each not in logged][:_MAX_WARNINGS_LOGGED]:
                log.warning(warning)
            self._read, logged = read, read.warnings
            self.rounds += 1
            time.sleep(self._interval_seconds)
