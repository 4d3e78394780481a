"""The HTTP side of `serve`: the page, the metrics and the JSON API."""

import asyncio
import gzip
from collections.abc import Callable
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpuledger.errors import ClusterError, GpuledgerError, InputError, suggestion
from gpuledger.policy.prices import Prices
from gpuledger.runtime.listener import SIGN_IN_PAGE
from gpuledger.server.clusters import ServedCluster, ServedClusters
from gpuledger.server.metrics import metrics_page
from gpuledger.server.page_data import PageData
from gpuledger.server.questions import ROUTES, Question, Route
from gpuledger.views.fleet import fleet, page_backlog
from gpuledger.views.page import POLICY, page
from gpuledger.views.result import Result

MAX_MANIFEST_BYTES = 2**20
_API = "/api/v1/"
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


class Service:
    def __init__(self, clusters: ServedClusters, prices: Prices, clock: Callable[[], float]) -> None:
        self._clusters = clusters.by_name

        def data_of(cluster: ServedCluster) -> dict[str, PageData]:
            readings, profiles = cluster.scraper.readings, cluster.profiles
            shown = partial(fleet, cluster=cluster.name, prices=prices, profiles=profiles)
            return {
                "fleet": PageData(cluster, lambda books: shown(books, readings(), now=clock())),
                "backlog": PageData(cluster, lambda books: page_backlog(books, readings(), profiles)),
            }

        self._data = {name: data_of(cluster) for name, cluster in self._clusters.items()}

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_MANIFEST_BYTES, middlewares=[_json_errors])
        app.add_routes([web.get("/", _page), web.get("/metrics", self._metrics), web.get(_API, _index)])
        app.add_routes([web.get(f"{_API}page", self._status), web.get(_API + "{part:fleet|backlog}", self._page_data)])
        for route in ROUTES:
            add = app.router.add_get if route.method == "GET" else app.router.add_post
            add(_API + route.path, partial(self._answer, route))
        app[SIGN_IN_PAGE] = _page
        app.on_startup.append(self._warm_up)
        return app

    def _chosen(self, request: web.Request, *, may_be_all: bool = False) -> list[ServedCluster]:
        name, clusters = request.query.get("cluster"), self._clusters
        if name is not None and name not in clusters:
            raise InputError(f"there is no cluster {name}{suggestion(name, clusters)}")
        if name is None and len(clusters) > 1 and not may_be_all:
            raise InputError(f"choose one of {', '.join(clusters)} with the parameter cluster")
        return [clusters[name]] if name else list(clusters.values())

    async def _answer(self, route: Route, request: web.Request) -> web.Response:
        if unknown := request.query.keys() - {*route.parameters, "cluster"}:
            raise InputError(f"unknown parameter {min(unknown)}; this takes {', '.join(route.parameters) or 'none'}")
        values = {name: request.query.getall(name) for name in request.query}
        values |= {name: [value] for name, value in request.match_info.items()}
        body, clusters = await request.read(), self._chosen(request, may_be_all=route.join is not None)

        async def ask(cluster: ServedCluster) -> Result | GpuledgerError:
            try:
                return await cluster.ask(lambda books: route.answer(Question(books, cluster, values, body)))
            except ClusterError as error:
                return error

        answers = dict(zip((each.name for each in clusters), await asyncio.gather(*map(ask, clusters)), strict=True))
        result = route.join(answers) if route.join and len(answers) > 1 else answers[clusters[0].name]
        if isinstance(result, GpuledgerError):
            raise result
        is_stale = any(each.stale for each in clusters)
        text = await asyncio.to_thread(lambda: msgspec.json.encode(result.to_data() | {"stale": is_stale}))
        return web.Response(body=text, content_type="application/json", headers=_HEADERS)

    async def _metrics(self, _: web.Request) -> web.Response:
        found = await asyncio.gather(*(each.metrics() for each in self._clusters.values()))
        body = await asyncio.to_thread(metrics_page, dict(zip(self._clusters, found, strict=True)))
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _status(self, request: web.Request) -> web.Response:
        """What an open page asks every few seconds. It never waits for a worker, so silence means a hang."""
        for name, data in self._data.items():
            data["fleet"].refresh()
            if request.query.get("backlog") == name:
                data["backlog"].refresh()
        clusters = [
            {"name": name, "stale": each.stale, "error": each.error}
            | {part: data.serial for part, data in self._data[name].items()}
            for name, each in self._clusters.items()
        ]
        return web.json_response({"clusters": clusters}, headers=_HEADERS)

    async def _page_data(self, request: web.Request) -> web.Response:
        body, headers = await self._data[self._chosen(request)[0].name][request.match_info["part"]].gzipped(), _HEADERS
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return web.Response(
                body=body, content_type="application/json", headers=headers | {"Content-Encoding": "gzip"}
            )
        return web.Response(body=gzip.decompress(body), content_type="application/json", headers=headers)

    async def _warm_up(self, _: web.Application) -> None:
        """So that the first visitor need not wait."""
        for data in self._data.values():
            data["fleet"].refresh()


async def _page(_: web.Request) -> web.Response:
    headers = _HEADERS | {"Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'"}
    return web.Response(text=page(None), content_type="text/html", headers=headers)


async def _index(_: web.Request) -> web.Response:
    routes = [f"{route.method} {_API}{route.path}" for route in ROUTES]
    return web.json_response({"schemaVersion": 1, "routes": routes}, headers=_HEADERS)


@web.middleware
async def _json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = dict(_HEADERS)
    try:
        return await handler(request)
    except GpuledgerError as error:
        status, message = 503 if isinstance(error, ClusterError) else 400, str(error)
    except web.HTTPNotFound:
        status, message = 404, f"there is no such route; {_API} lists them"
    except web.HTTPMethodNotAllowed as error:
        headers["Allow"] = ", ".join(sorted(error.allowed_methods))
        status, message = 405, f"use {min(error.allowed_methods)} here"
    except web.HTTPRequestEntityTooLarge:
        status, message = 413, f"the request is larger than the limit of {MAX_MANIFEST_BYTES // 2**20} MiB"
    return web.json_response({"error": message}, status=status, headers=headers)
