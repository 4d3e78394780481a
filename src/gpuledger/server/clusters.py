"""The clusters that one `serve` follows. Each has its own worker, so none waits for another."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from prometheus_client.metrics_core import Metric

from gpuledger.errors import ClusterError, GpuledgerError
from gpuledger.ledger.books import Books
from gpuledger.runtime.logs import log
from gpuledger.runtime.worker import Worker
from gpuledger.server.metrics import families, state_families
from gpuledger.server.scraper import Scraper
from gpuledger.simulation.profiles import SchedulerProfile

if TYPE_CHECKING:
    from gpuledger.connect.watching import Informer

T = TypeVar("T")

_RETRY_SECONDS = 15
# While a question is being answered, /metrics gives figures that were at most this old when it began.
_METRICS_AGE_SECONDS = 10


class Opened(NamedTuple):
    books: Books
    # None for files.
    informer: "Informer | None"


class ServedCluster:
    def __init__(
        self, name: str, read: Callable[[], Opened], scraper: Scraper, profiles: Sequence[SchedulerProfile]
    ) -> None:
        self.name, self.scraper, self.profiles = name, scraper, profiles
        self._read = read
        self._books: Books | None = None
        self.worker: Worker | None = None
        # Why it has no books yet.
        self.error = "it is being read"
        self._questions: set[asyncio.Future[Any]] = set()
        self._metrics: tuple[list[Metric], float] = [], 0
        self._is_scraped = False

    @property
    def stale(self) -> bool:
        return self.worker is None or bool(self.worker.stale)

    @property
    def version(self) -> tuple[int, int]:
        """It changes whenever an answer may."""
        return self.worker.updates if self.worker else -1, self.scraper.rounds

    def open(self) -> None:
        books, informer = self._read()
        for warning in books.warnings:
            log.warning(warning)
        # This is the first count, which no request should have to wait for.
        log.info("counted %s GPUs in %s, with %d findings", books.counts.gpus, self.name, len(books.findings))
        self._books, worker = books, Worker(informer)
        self._measure(books, stale=False)
        worker.start()
        self.scraper.start(books, worker)
        self.worker, self.error = worker, ""

    def keep_opening(self) -> None:
        """Until it succeeds."""
        while self.worker is None:
            try:
                self.open()
            except GpuledgerError as error:
                if str(error) != self.error:
                    log.warning("%s could not be read, and will be tried again: %s", self.name, error)
                self.error = str(error)
                time.sleep(_RETRY_SECONDS)

    async def ask(self, question: Callable[[Books], T]) -> T:
        """A question may change the snapshot and undo that, so nothing else can read it meanwhile."""

        def answer(books: Books) -> T:
            if self._is_scraped and time.monotonic() > self._metrics[1] + _METRICS_AGE_SECONDS:
                self._measure(books, stale=self.stale)
            return question(books)

        job = self._submit(answer)
        # The question goes on even if whoever asked it has gone.
        self._questions.add(job)
        job.add_done_callback(self._questions.discard)
        return await asyncio.shield(job)

    async def metrics(self) -> list[Metric]:
        if self.worker is None:
            return list(state_families(complete=False, stale=True))
        self._is_scraped = True
        if not self._questions:
            await self._submit(lambda books: self._measure(books, stale=self.stale))
        return self._metrics[0]

    def _submit(self, job: Callable[[Books], T]) -> "asyncio.Future[T]":
        if (books := self._books) is None or self.worker is None:
            raise ClusterError(self.error)
        return asyncio.wrap_future(self.worker.submit(lambda: job(books)))

    def _measure(self, books: Books, *, stale: bool) -> None:
        self._metrics = list(families(books, self.scraper.readings(), self.profiles, stale=stale)), time.monotonic()


class ServedClusters:
    """To the listener, they are one worker."""

    def __init__(self, clusters: Sequence[ServedCluster]) -> None:
        """A lone cluster that cannot be read ends the command. One of several is tried again and again."""
        self.by_name: Mapping[str, ServedCluster] = {each.name: each for each in clusters}
        self._openers: dict[ServedCluster, threading.Thread] = {}
        if len(clusters) == 1:
            clusters[0].open()

    def start(self) -> None:
        for each in (each for each in self.by_name.values() if each.worker is None):
            self._openers[each] = threading.Thread(target=each.keep_opening, name=f"read {each.name}", daemon=True)
            self._openers[each].start()

    def stop(self) -> None:
        for each in self.by_name.values():
            if each.worker:
                each.worker.stop()

    @property
    def alive(self) -> bool:
        return all(
            (each in self._openers and self._openers[each].is_alive()) or bool(each.worker and each.worker.alive)
            for each in self.by_name.values()
        )

    @property
    def stale(self) -> str:
        """One that is current is reason enough to be asked."""
        return "no cluster is being followed" if all(each.stale for each in self.by_name.values()) else ""
