"""The routes of `serve`. Each runs on the worker, which owns the books."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpuledger.connect.files import read_bytes
from gpuledger.errors import GpuledgerError, InputError
from gpuledger.ledger.books import Books
from gpuledger.runtime.logs import log
from gpuledger.runtime.worker import Worker
from gpuledger.server.metrics import metrics_page
from gpuledger.sources import Sources, exporters_in
from gpuledger.telemetry.join import Telemetry
from gpuledger.telemetry.readings import FRESH_SECONDS, aged
from gpuledger.views.check import check
from gpuledger.views.fit import fit
from gpuledger.views.fleet import fleet
from gpuledger.views.measured import measure
from gpuledger.views.page import POLICY, page
from gpuledger.views.report import report
from gpuledger.views.result import View
from gpuledger.views.size import size
from gpuledger.views.who import who
from gpuledger.views.why import pending, why
from gpuledger.workloads.manifest import Manifest

MAX_MANIFEST_BYTES = 2**20
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


class Service:
    def __init__(
        self, books: Books, worker: Worker, sources: Sources | None, clock: Callable[[], float], scrape_seconds: float
    ) -> None:
        self._books = books
        self._worker = worker
        self._sources = sources
        self._clock = clock
        self._scrape_seconds = scrape_seconds
        self._read: Telemetry | None = Telemetry([], now=clock()) if sources else None
        # The last answer for the web page, what it was made from, and until when it is given out whatever changes.
        self._fleet: tuple[bytes, object, float] = (b"", None, 0)

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_MANIFEST_BYTES)
        books = self._books
        filters = ("namespace", "selector")
        app.add_routes(
            [
                web.get("/", self._page),
                web.get("/metrics", self._metrics),
                web.get("/api/v1/fleet", self._fleet_json),
                web.get(
                    "/api/v1/report", self._json(lambda **q: report(books, **q, telemetry=self._now()), "by", *filters)
                ),
                web.get("/api/v1/check", self._json(lambda **q: check(books, **q, telemetry=self._now()), *filters)),
                web.get(
                    "/api/v1/who/{node}",
                    self._json(lambda **q: who(books, **q, telemetry=self._now()), "gpu", *filters),
                ),
                web.get("/api/v1/why", self._json(lambda **q: pending(books, **q), *filters)),
                web.get("/api/v1/why/{name:.+/.+}", self._json(lambda name: why(books, name))),
                web.post("/api/v1/size", self._json(lambda body: size(books, _manifest(body)))),
                web.post("/api/v1/fit", self._json(lambda body: fit(books, _manifest(body)))),
            ]
        )
        app.cleanup_ctx.append(self._scraping)
        return app

    def _now(self) -> Telemetry | None:
        """Readings grow older between scrapes, and are dropped once they are stale."""
        if self._read is None:
            return None
        now = self._clock()
        history = self._read.history if now - self._read.now <= FRESH_SECONDS else ()
        return self._read._replace(gauges=aged(self._read.gauges, now - self._read.now), history=history, now=now)

    async def _on_worker(self, job: Callable[[], Any]) -> Any:
        return await asyncio.wrap_future(self._worker.submit(job))

    def _json(self, view: Callable[..., View], *parameters: str) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            arguments: dict[str, Any] = {**request.query, **request.match_info}
            arguments |= {"body": await request.read()} if request.method == "POST" else {}

            def answer() -> bytes:
                if unknown := request.query.keys() - set(parameters):
                    raise InputError(f"unknown parameter {min(unknown)}; this takes {', '.join(parameters) or 'none'}")
                return msgspec.json.encode(view(**arguments).to_data() | {"stale": bool(self._worker.stale)})

            try:
                return web.Response(
                    body=await self._on_worker(answer), content_type="application/json", headers=_HEADERS
                )
            except InputError as error:
                return web.json_response({"error": str(error)}, status=400, headers=_HEADERS)

        return handle

    async def _page(self, _: web.Request) -> web.Response:
        headers = _HEADERS | {"Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'"}
        return web.Response(text=page(None), content_type="text/html", headers=headers)

    async def _metrics(self, _: web.Request) -> web.Response:
        def render() -> bytes:
            telemetry = self._now()
            return metrics_page(self._books, telemetry, measure(self._books, telemetry), stale=bool(self._worker.stale))

        return web.Response(
            body=await self._on_worker(render), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    async def _fleet_json(self, _: web.Request) -> web.Response:
        def render() -> bytes:
            body, made_from, good_until = self._fleet
            start, state = time.monotonic(), (self._worker.updates, self._read and self._read.now)
            if made_from != state and start >= good_until:
                data = fleet(self._books, self._now()).to_data() | {"stale": bool(self._worker.stale)}
                body, end = msgspec.json.encode(data), time.monotonic()
                # However many browsers are open, the page gets at most a fifth of the worker's time.
                self._fleet = body, state, end + 4 * (end - start)
            return body

        response = web.Response(body=await self._on_worker(render), content_type="application/json", headers=_HEADERS)
        response.enable_compression()
        return response

    async def _scraping(self, _: web.Application) -> AsyncIterator[None]:
        if self._sources:
            threading.Thread(target=self._scrape, args=(self._sources,), name="scrape", daemon=True).start()
        yield

    def _scrape(self, sources: Sources) -> None:
        while self._worker.alive:
            exporters = (
                self._worker.submit(lambda: exporters_in(self._books.snapshot)).result() if sources.client else []
            )
            known = self._read.warnings if self._read else ()
            try:
                read = sources.read(exporters, self._clock)
            except GpuledgerError as error:
                read = (self._now() or Telemetry([]))._replace(warnings=[str(error)], history=())
            for warning in [each for each in read.warnings if each not in known][:20]:
                log.warning(warning)
            self._read = read
            time.sleep(self._scrape_seconds)


def _manifest(body: bytes) -> Manifest:
    return Manifest("the request", *read_bytes(body, "the request"))
