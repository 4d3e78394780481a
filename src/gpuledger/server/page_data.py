"""The web page's data, worked out at most so often however many browsers are open."""

import asyncio
import gzip
import time
from collections.abc import Callable

import msgspec

from gpuledger.ledger.books import Books
from gpuledger.server.clusters import ServedCluster
from gpuledger.views.result import View


class PageData:
    """One answer for one cluster. A browser is given the last at once, and learns of the next from its `serial`."""

    def __init__(self, cluster: ServedCluster, view: Callable[[Books], View]) -> None:
        self._cluster, self._view = cluster, view
        self._gzipped = b""
        self._made_from: object = None
        self._good_until = 0.0
        self._making: asyncio.Task[None] | None = None
        # It counts from the clock, so that it also differs after a restart.
        self.serial = time.time_ns() // 10**6

    @property
    def is_due(self) -> bool:
        return self._made_from != self._cluster.version and time.monotonic() >= self._good_until

    def refresh(self) -> None:
        """Start on a new answer if it is time for one."""
        if self._cluster.worker and self.is_due and (self._making is None or self._making.done()):
            self._making = asyncio.create_task(self._make())

    async def gzipped(self) -> bytes:
        self.refresh()
        if not self._gzipped:
            # Without books, asking raises the reason.
            await asyncio.shield(self._making or self._make())
        return self._gzipped

    async def _make(self) -> None:
        def render(books: Books) -> tuple[bytes, object, float]:
            start, version = time.monotonic(), self._cluster.version
            body = gzip.compress(msgspec.json.encode(self._view(books).to_data()), 1)
            # It gets at most a fifth of the worker's time.
            return body, version, start + 5 * (time.monotonic() - start)

        self._gzipped, self._made_from, self._good_until = await self._cluster.ask(render)
        self.serial += 1
