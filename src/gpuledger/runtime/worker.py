"""The one thread that owns the snapshot. It applies events, and between them does what others ask of it."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from gpuledger.runtime.logs import log

if TYPE_CHECKING:
    from gpuledger.connect.watching import Informer

T = TypeVar("T")

_TICK_SECONDS = 0.1


class Worker:
    def __init__(self, informer: "Informer | None", between: Callable[[], None] = lambda: None) -> None:
        """With no informer the snapshot came from files. `between` runs after each job, and several times a second."""
        self._informer = informer
        self._between = between
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="worker", daemon=True)
        # Why the view is out of date, or "". Any thread may read these two.
        self.stale = ""
        self.updates = 0

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Raises what ended the thread, if anything did."""
        self._stopped.set()
        if self._informer:
            self._informer.stop()
        if self._failure:
            raise self._failure

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def _run(self) -> None:
        try:
            self._work()
        except Exception as error:
            # An event may be half applied, so no further answer could be trusted.
            self._failure = error

    def _work(self) -> None:
        starved_at = 0.0
        while not self._stopped.is_set():
            try:
                job, future = self._jobs.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                self._update()
                self._between()
                continue
            self._update()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
            if self._jobs.empty() or time.monotonic() > starved_at:
                self._between()
                starved_at = time.monotonic() + _TICK_SECONDS

    def _update(self) -> None:
        if self._informer and self._informer.update(wait_seconds=0):
            self.updates += 1
            stale = self._informer.stale
            if bool(stale) != bool(self.stale):
                log.warning(stale or "the view is current again")
            self.stale = stale
