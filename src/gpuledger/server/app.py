"""The routes of `serve`. Each runs on the worker, which owns the books."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpuledger.connect.files import read_manifest_bytes
from gpuledger.errors import InputError
from gpuledger.ledger.books import Books
from gpuledger.runtime.worker import Worker
from gpuledger.server.metrics import metrics_page
from gpuledger.server.scraper import Scraper
from gpuledger.simulation.profiles import SchedulerProfile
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
_API = "/api/v1/"
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


class Service:
    def __init__(self, books: Books, worker: Worker, scraper: Scraper, profiles: Sequence[SchedulerProfile]) -> None:
        self._profiles = profiles
        self._books = books
        self._worker = worker
        self._scraper = scraper
        # The last answer for the web page, what it was made from, and until when it is given out whatever changes.
        self._fleet: tuple[bytes, object, float] = (b"", None, 0)

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_MANIFEST_BYTES, middlewares=[_json_errors])
        books, readings, profiles = self._books, self._scraper.readings, self._profiles
        filters = ("namespace", "selector")
        app.add_routes(
            [
                web.get("/", self._page),
                web.get("/metrics", self._metrics),
                web.get(_API, _index),
                web.get("/api/v1/fleet", self._fleet_json),
                web.get(
                    "/api/v1/report",
                    self._json(lambda **q: report(books, **q, telemetry=readings(), profiles=profiles), "by", *filters),
                ),
                web.get("/api/v1/check", self._json(lambda **q: check(books, **q, telemetry=readings()), *filters)),
                web.get(
                    "/api/v1/who/{node}",
                    self._json(lambda **q: who(books, **q, telemetry=readings()), "gpu", *filters),
                ),
                web.get("/api/v1/why", self._json(lambda **q: pending(books, **q, profiles=profiles), *filters)),
                web.get(
                    "/api/v1/why/{namespace}/{pod}",
                    self._json(lambda namespace, pod: why(books, f"{namespace}/{pod}", profiles=profiles)),
                ),
                web.get(
                    "/api/v1/why/{kind}/{namespace}/{name}",
                    self._json(
                        lambda kind, namespace, name: why(books, f"{kind}/{namespace}/{name}", profiles=profiles)
                    ),
                ),
                web.post("/api/v1/size", self._json(lambda **q: size(books, _manifest(**q)), "namespace")),
                web.post(
                    "/api/v1/fit",
                    self._json(
                        lambda asNew="", **q: fit(books, _manifest(**q), as_new=asNew == "true", profiles=profiles),
                        "namespace",
                        "asNew",
                    ),
                ),
            ]
        )
        app.on_startup.append(self._start_scraping)
        return app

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

            return web.Response(body=await self._on_worker(answer), content_type="application/json", headers=_HEADERS)

        return handle

    async def _page(self, _: web.Request) -> web.Response:
        headers = _HEADERS | {"Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'"}
        return web.Response(text=page(None), content_type="text/html", headers=headers)

    async def _metrics(self, _: web.Request) -> web.Response:
        def render() -> bytes:
            telemetry = self._scraper.readings()
            return metrics_page(self._books, telemetry, measure(self._books, telemetry), stale=bool(self._worker.stale))

        return web.Response(
            body=await self._on_worker(render), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    async def _fleet_json(self, _: web.Request) -> web.Response:
        def render() -> bytes:
            body, made_from, good_until = self._fleet
            start, state = time.monotonic(), (self._worker.updates, self._scraper.rounds)
            if made_from != state and start >= good_until:
                data = fleet(self._books, self._scraper.readings(), self._profiles).to_data() | {
                    "stale": bool(self._worker.stale)
                }
                body, end = msgspec.json.encode(data), time.monotonic()
                # However many browsers are open, the page gets at most a fifth of the worker's time.
                self._fleet = body, state, end + 4 * (end - start)
            return body

        response = web.Response(body=await self._on_worker(render), content_type="application/json", headers=_HEADERS)
        response.enable_compression()
        return response

    async def _start_scraping(self, _: web.Application) -> None:
        self._scraper.start(self._books, self._worker)


async def _index(request: web.Request) -> web.Response:
    routes = [
        f"{route.method} {route.resource.canonical}"
        for route in request.app.router.routes()
        if route.resource and route.method != "HEAD" and route.resource.canonical.startswith(_API)
    ]
    return web.json_response({"schemaVersion": 1, "routes": routes}, headers=_HEADERS)


@web.middleware
async def _json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = dict(_HEADERS)
    try:
        return await handler(request)
    except InputError as error:
        status, message = 400, str(error)
    except web.HTTPNotFound:
        status, message = 404, f"there is no such route; {_API} lists them"
    except web.HTTPMethodNotAllowed as error:
        headers["Allow"] = ", ".join(sorted(error.allowed_methods))
        status, message = 405, f"use {min(error.allowed_methods)} here"
    except web.HTTPRequestEntityTooLarge:
        status, message = 413, f"the request is larger than the limit of {MAX_MANIFEST_BYTES // 2**20} MiB"
    return web.json_response({"error": message}, status=status, headers=headers)


def _manifest(body: bytes, namespace: str | None = None) -> Manifest:
    source = "the request"
    try:
        contents = read_manifest_bytes(body, source)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    return Manifest(source, *contents, namespace=namespace)
