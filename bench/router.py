"""The router as a process, with TLS, behind a real Envoy. Its CPU time includes all that it scrapes meanwhile."""

import asyncio
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvloop

from bench import router_overload, router_simulation
from bench.measure import ROOT, target
from bench.router_pool import host_of
from tests.control_plane.envoy import Envoy
from tests.router.builders import config, figure, gpu_scorer, plugin, routing
from tests.serving import Server

_SECONDS = 6
_CLIENTS = 16
_NUMBERS = itertools.count()


@contextmanager
def _router(count: int) -> Iterator[tuple[Server, list[str]]]:
    """The default scorers and the GPU's. Each server has an exporter of its own, which is read every second."""
    command = [sys.executable, "-m", "bench.router_pool", str(count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as pool:
        try:
            port, page_kb, exporter_port, exporter_kb = map(int, pool.stdout.readline().split())
            print(f"{count} endpoints, with pages of {page_kb} KB and exporters' pages of {exporter_kb} KB")
            scorers = ("queue-scorer", "kv-cache-utilization-scorer", "prefix-cache-scorer", gpu_scorer())
            settings = config(plugin("dcgm-data-source", port=exporter_port, interval="1s"), *scorers)
            addresses = [f"{host_of(number)}:{port}" for number in range(count)]
            with routing("--config-text", settings, *(f"--endpoint={each}" for each in addresses), tls=True) as router:
                yield router, addresses
        finally:
            pool.kill()


def _cpu_seconds(router: Server) -> float:
    return router.metrics()["process_cpu_seconds"][0].value


def _request(size: int) -> bytes:
    """The first half is one of 32 system prompts, and the rest has never been seen."""
    number = next(_NUMBERS)
    system, user = (f"{n:07} lorem ipsum dolor sit a" * (size // 62) for n in (number % 32, number))
    messages = f'[{{"role": "system", "content": "{system}"}}, {{"role": "user", "content": "{user}"}}]'
    body = f'{{"messages": {messages}, "model": "llama"}}'.encode()
    return b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


async def _client(envoy: Envoy, size: int, seconds: float, pause: float) -> list[float]:
    reader, writer = await asyncio.open_connection("127.0.0.1", envoy.port)
    waits, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        request, start = _request(size), time.perf_counter()
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readuntil(b"0\r\n\r\n" if b"chunked" in head else b"}]}")
        waits.append(time.perf_counter() - start)
        await asyncio.sleep(pause)
    writer.close()
    return waits


def _load(envoy: Envoy, size: int, seconds: float, clients: int, pause: float = 0) -> list[float]:
    async def all_clients() -> list[list[float]]:
        return await asyncio.gather(*(_client(envoy, size, seconds, pause) for _ in range(clients)))

    return [wait for waits in uvloop.run(all_clients()) for wait in waits]


def _picks_per_cpu_second(router: Server, envoy: Envoy, size: int) -> float:
    _load(envoy, size, 1, _CLIENTS)
    before = _cpu_seconds(router)
    return len(_load(envoy, size, _SECONDS, _CLIENTS)) / (_cpu_seconds(router) - before)


def _added_milliseconds(envoy: Envoy, bare: Envoy) -> tuple[float, float]:
    """At the median and at p99, for one client that pauses 10 ms between requests."""
    rounds = [[_load(each, 2000, 1, 1, 0.01) for each in (envoy, bare)] for _ in range(4)]
    routed, direct = (statistics.quantiles(itertools.chain(*waits), n=100) for waits in zip(*rounds, strict=True))
    return (routed[49] - direct[49]) * 1000, (routed[98] - direct[98]) * 1000


def _picks() -> list[bool]:
    with (
        _router(16) as (router, addresses),
        Envoy(router.grpc_port, tls=True) as envoy,
        Envoy(router.grpc_port, tls=True, response_body_mode="FULL_DUPLEX_STREAMED") as duplex,
        Envoy(None, servers=addresses) as bare,
    ):
        met = [
            target(f"picks a CPU-second, {kb} KB", _picks_per_cpu_second(router, envoy, kb * 1000), at_least=least)
            for kb, least in ((2, 500), (220, 250))
        ]
        print(f"      2 KB, with the response's body too: {_picks_per_cpu_second(router, duplex, 2000):.0f}")
        median, tail = _added_milliseconds(envoy, bare)
        met.append(target("ms added at the median, while scraping", median, at_most=3))
        print(f"      at p99: {tail:.1f}")
        print(f"      MiB in memory: {router.metrics()['process_resident_memory_bytes'][0].value / 2**20:.0f}")
    return met


def _scrapes() -> list[bool]:
    def state() -> tuple[float, float, float]:
        return figure(router, "scrapes_total", source="model_server", outcome="ok"), _cpu_seconds(router), time.time()

    with _router(100) as (router, _):
        time.sleep(1)
        before = state()
        time.sleep(_SECONDS)
        scrapes, cpu_seconds, seconds = (now - then for now, then in zip(state(), before, strict=True))
        assert all(row["gpuUtilization"] is not None for row in router.api("route")["endpoints"]), router.log
    return [
        # A router that falls behind would otherwise stay under one core for nothing.
        target("scrapes a second of each endpoint", scrapes / seconds / 100, at_least=19.5),
        target("cores for 100 endpoints every 50 ms", cpu_seconds / seconds, at_most=1),
    ]


def main() -> bool:
    met = [*_picks(), *_scrapes(), *router_overload.report()]
    router_simulation.report()
    return all(met)
