"""The control loop: decide from the snapshot, then apply the plan, or only show it."""

import asyncio
import math
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from gpuledger.connect.api_objects import Writer
from gpuledger.connect.client import Client
from gpuledger.connect.watching import Informer
from gpuledger.errors import GpuledgerError
from gpuledger.ledger.books import Books
from gpuledger.runtime.events import Events
from gpuledger.runtime.lease import Lease, NotLeaderError
from gpuledger.runtime.listener import Listener
from gpuledger.runtime.logs import log
from gpuledger.runtime.worker import Worker

_PASS_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 10, 30)
_FINISH_SECONDS = 10


class Plan(Protocol):
    def to_data(self) -> dict[str, Any]: ...


P = TypeVar("P", bound=Plan)


class Controller(Generic[P]):
    """Every method runs on the worker, or before it starts. A GpuledgerError costs one pass, any other the process."""

    # Whether a change in the cluster starts a pass at once, without waiting for the interval.
    follows_changes = False

    def check(self) -> None:
        """Runs once at start-up. An InputError refuses to run, as where another controller does the same job."""

    def take_over(self) -> None:
        """Runs on a fresh view each time this process comes to lead. What was remembered may be out of date."""

    @abstractmethod
    def decide(self) -> P:
        """Also runs while advising or standing by, so it must not write."""

    @abstractmethod
    def apply(self, plan: P) -> None:
        """Runs only while leading, and never on a stale view."""

    def finish(self) -> None:
        """Runs at shutdown, while writes are still allowed."""

    def extend(self, app: web.Application) -> None:
        """Add routes, or tasks that last as long as the listener."""


class Loop:
    """What a controller is given to work with."""

    def __init__(
        self,
        name: str,
        books: Books,
        informer: Informer,
        client: Client,
        clock: Callable[[], float],
        *,
        applies: bool,
        lease: Lease | None,
    ) -> None:
        self.books = books
        self.informer = informer
        self.client = client
        self.clock = clock
        # Whether `--apply` was given. See also `leading`.
        self.applies = applies
        self.writer = Writer(client, self.permit)
        self.events = Events(self.writer, f"gpuledger-{name}")
        self.worker = Worker(informer, self._tick)
        self.metrics = CollectorRegistry()
        self._name = name
        self._lease = lease
        # The term of the Lease that the controller has taken over in. With no Lease there is one term.
        self._term = 0
        self._run_pass: Callable[[], None] = lambda: None
        self._follows_changes = False
        self._interval_seconds = self._due_at = 0.0
        self._updates_seen = 0
        self._plan: Plan | None = None
        self._last_error = ""
        self._is_finished = False

    @property
    def leading(self) -> bool:
        """Whether this process may write now."""
        lease = self._lease
        return self.applies and not self._is_finished and (not lease or lease.seconds_left() > 0)

    def permit(self) -> float:
        """For a Writer. A write that was decided in an earlier term is refused too."""
        seconds = self._lease.seconds_left() if self._lease else math.inf
        if not (self.leading and seconds and self._term == self._current_term()):
            raise NotLeaderError("nothing was written, because this process does not lead")
        return seconds

    def wake(self) -> None:
        """Ask for a pass soon. Any thread may."""
        self._due_at = 0.0
        self.worker.submit(lambda: None)

    def run(
        self, controller: Controller[P], listener: Listener, interval_seconds: float, show: Callable[[P], None]
    ) -> None:
        """Until a signal comes. While advising, `show` is given each plan that differs from the last."""
        controller.check()
        self._follows_changes, self._interval_seconds = controller.follows_changes, interval_seconds
        self._run_pass = self._measured(lambda: self._one_pass(controller, show))
        app = web.Application()
        app.add_routes([web.get("/metrics", self._metrics_page), web.get("/api/v1/plan", self._plan_json)])
        controller.extend(app)
        app.on_shutdown.append(lambda _: self._finish(controller))
        if not self.applies:
            log.info("advising: nothing is written without --apply")
        if self._lease:
            self._lease.start()
        listener.serve(app, self.worker)

    def _current_term(self) -> int:
        return self._lease.term if self._lease else 1

    def _tick(self) -> None:
        has_changed = self._follows_changes and self.worker.updates != self._updates_seen
        is_new_term = self.leading and self._term != self._current_term() and not self._last_error
        if not self._is_finished and (has_changed or is_new_term or time.monotonic() >= self._due_at):
            self._updates_seen, self._due_at = self.worker.updates, time.monotonic() + self._interval_seconds
            self._run_pass()

    def _one_pass(self, controller: Controller[P], show: Callable[[P], None]) -> None:
        if self.leading and self._term != (term := self._current_term()):
            if self._lease:
                self.informer.catch_up()
            earlier, self._term = self._term, term
            try:
                controller.take_over()
            except GpuledgerError:
                self._term = earlier
                raise
        earlier_plan = self._plan
        self._plan = plan = controller.decide()
        if not self.applies:
            if earlier_plan is None or earlier_plan.to_data() != plan.to_data():
                show(plan)
        elif self.leading and self._term == self._current_term() and not self.informer.stale:
            controller.apply(plan)

    def _measured(self, one_pass: Callable[[], None]) -> Callable[[], None]:
        name = "gpuledger_controller"
        options: dict[str, Any] = {"labelnames": ["controller"], "registry": self.metrics}
        seconds = Histogram(f"{name}_pass_seconds", "How long passes take.", buckets=_PASS_BUCKETS, **options)
        failures = Counter(f"{name}_failed_passes", "Passes that ended in an error.", **options).labels(self._name)
        leading = Gauge(f"{name}_leading", "1 while this process may write.", **options)
        stale = Gauge(f"{name}_stale", "1 while its view of the cluster is out of date.", **options)
        Gauge(f"{name}_applies", "1 with --apply, 0 while it advises.", **options).labels(self._name).set(self.applies)
        leading.labels(self._name).set_function(lambda: self.leading)
        stale.labels(self._name).set_function(lambda: bool(self.worker.stale))

        def run() -> None:
            try:
                with seconds.labels(self._name).time():
                    one_pass()
                self._last_error = ""
            except GpuledgerError as error:
                failures.inc()
                if str(error) != self._last_error:
                    log.error(str(error))
                self._last_error = str(error)

        return run

    async def _finish(self, controller: Controller[P]) -> None:
        """If a pass is stuck, the Lease is left to run out, since a write may still be under way."""

        def finish() -> None:
            controller.finish()
            self._is_finished = True

        with suppress(TimeoutError, GpuledgerError):
            if self.worker.alive:
                await asyncio.wait_for(asyncio.wrap_future(self.worker.submit(finish)), _FINISH_SECONDS)
        if self._lease and self._is_finished:
            await asyncio.to_thread(self._lease.release)

    async def _metrics_page(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self.metrics), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _plan_json(self, _: web.Request) -> web.Response:
        if self._plan is None:
            return web.json_response({"error": "no plan has been made yet"}, status=503)
        data = self._plan.to_data() | {"stale": bool(self.worker.stale), "leading": self.leading}
        headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
        return web.Response(body=msgspec.json.encode(data), content_type="application/json", headers=headers)
