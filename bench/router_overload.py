"""Flow control behind a real Envoy, under five times the load that a stand-in server can take."""

import asyncio
import json
import statistics
import time
from typing import NamedTuple

import aiohttp
import uvloop
from aiohttp import web

from bench.measure import target
from tests.control_plane.envoy import Envoy
from tests.control_plane.processes import free_port
from tests.router.builders import plugin, queueing, routing

_SLOTS, _ANSWER_SECONDS = 8, 0.2
_HIGH_PER_SECOND, _FLOOD_PER_SECOND = 4, 200
_BODY = json.dumps({"model": "llama", "prompt": "x" * 50_000}).encode()
_CONFIG = queueing(
    plugin("concurrency-detector", "slots", maxConcurrency=_SLOTS),
    plugin("priority-holdback-policy", "room", minCeiling=0.75),
    saturationDetector={"pluginRef": "slots"},
    usageLimitPolicyPluginRef="room",
    defaultNegativePriorityBand={"maxRequests": 100},
)


class _Answer(NamedTuple):
    status: int
    seconds: float


async def _offer(session: aiohttp.ClientSession, url: str, objective: str, rate: int, seconds: int) -> list[_Answer]:
    """At a fixed rate, whatever becomes of the requests."""

    async def ask(delay: float) -> _Answer:
        await asyncio.sleep(delay)
        began, headers = time.perf_counter(), {"x-llm-d-inference-objective": objective}
        async with session.post(f"{url}/v1/completions", data=_BODY, headers=headers) as response:
            await response.read()
        return _Answer(response.status, time.perf_counter() - began)

    return await asyncio.gather(*(ask(number / rate) for number in range(rate * seconds)))


async def _run(port: int, url: str, flood: int, seconds: int) -> list[list[_Answer]]:
    """The answers to the high priority, and to the flood."""
    slots = asyncio.Semaphore(_SLOTS)

    async def complete(request: web.Request) -> web.Response:
        await request.read()
        async with slots:
            await asyncio.sleep(_ANSWER_SECONDS)
        return web.json_response({})

    application = web.Application()
    application.router.add_post("/v1/completions", complete)
    await (runner := web.AppRunner(application, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.sleep(0.5)
            rates = {"high": _HIGH_PER_SECOND, "low": flood}
            return await asyncio.gather(*(_offer(session, url, *each, seconds) for each in rates.items()))
    finally:
        await runner.cleanup()


def _milliseconds(answers: list[_Answer], status: int) -> tuple[float, float]:
    """The median and the longest."""
    waits = [1000 * each.seconds for each in answers if each.status == status]
    return statistics.median(waits), max(waits)


def report() -> list[bool]:
    port, objectives = free_port(), ["--objective=high=10", "--objective=low=-1"]
    address = f"127.0.0.1:{port}"
    with (
        routing("--config-text", _CONFIG, *objectives, f"--endpoint={address}") as router,
        Envoy(router.grpc_port) as envoy,
        Envoy(None, servers=[address]) as bare,
    ):
        alone, _ = uvloop.run(_run(port, envoy.url, 0, 5))
        unprotected, _ = uvloop.run(_run(port, bare.url, _FLOOD_PER_SECOND, 2))
        memory, high, low = [], [], []
        for _ in range(2):
            for answers, more in zip((high, low), uvloop.run(_run(port, envoy.url, _FLOOD_PER_SECOND, 8)), strict=True):
                answers += more
            memory.append(router.metrics()["process_resident_memory_bytes"][0].value / 2**20)
    assert {each.status for each in high} == {200} and {each.status for each in low} == {200, 429}
    print(f"Overload: {_FLOOD_PER_SECOND} requests a second of 50 KB, for a server of {_SLOTS / _ANSWER_SECONDS:.0f}")
    rows = {
        "high priority, alone": _milliseconds(alone, 200),
        "in 2 s of the flood, with no router": _milliseconds(unprotected, 200),
        "in the flood, with flow control": _milliseconds(high, 200),
        f"the {sum(each.status == 429 for each in low) / len(low):.0%} of the flood that got 429": _milliseconds(
            low, 429
        ),
    }
    for name, (median, longest) in rows.items():
        print(f"      {name}: {median:.0f} ms at the median, {longest:.0f} at most")
    print(f"      MiB in memory after one flood and after two: {memory[0]:.0f}, {memory[1]:.0f}")
    slowdown = _milliseconds(high, 200)[0] / _milliseconds(alone, 200)[0]
    return [
        target("the high priority's median, against that with no flood", slowdown, at_most=1.1),
        target("ms to a 429, at the median", _milliseconds(low, 429)[0], at_most=10),
        target("memory after two floods, against one", memory[1] / memory[0], at_most=1.1),
    ]
