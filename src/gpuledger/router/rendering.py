"""Ask vLLM for the tokens of a request, as its chat template and tokenizer make them."""

import asyncio
import math
import time

import aiohttp
import msgspec

from gpuledger.cluster.times import parse_duration
from gpuledger.router.kv_index import packed
from gpuledger.router.plugins import InferenceRequest
from gpuledger.router.prompts import RenderServer, body_to_render
from gpuledger.router.state import Router
from gpuledger.runtime.logs import log

_MAX_ANSWER_BYTES = 256 * 2**20
_QUIET_SECONDS = 30
# After this many failures in a row, only one request in each pause waits for the renderer.
_FAILURES, _PAUSE_SECONDS = 5, 1
# How the paths end that vLLM can render. The first that fits counts.
_ROUTES = ("/chat/completions", "/completions", "/messages", "/responses")


class _Rendered(msgspec.Struct):
    token_ids: list[int]


_DECODER = msgspec.json.Decoder(_Rendered | list[_Rendered])


class Renderer:
    def __init__(self, router: Router, server: RenderServer, model: str) -> None:
        """With no `model`, a request is rendered under its own."""
        self._router, self._server, self._model = router, server, model
        self._session = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        self._warned_at = self._tried_at = -math.inf
        self._failures = self._turn = 0
        # By whether it worked.
        self.calls = {True: 0, False: 0}

    async def close(self) -> None:
        await self._session.close()

    async def tokenized(self, request: InferenceRequest, body: bytes) -> InferenceRequest:
        """A request that cannot be rendered comes back as it was, and is routed by its bytes."""
        path = request.headers.get(":path", "").partition("?")[0].rstrip("/")
        is_paused = self._failures >= _FAILURES and time.monotonic() < self._tried_at + _PAUSE_SECONDS
        route = next(filter(path.endswith, _ROUTES), "")
        if is_paused or not (route and (bases := self._bases())):
            return request
        self._tried_at = time.monotonic()
        try:
            body = body_to_render(body, route, self._server, self._model)
            async with asyncio.timeout(
                parse_duration(self._server.mm_timeout if request.media else self._server.timeout)
            ):
                prompt = await self._ask_in_turn([f"{base}/v1{route}/render" for base in bases], body)
        except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
            self.calls[False] += 1
            # A client's bad request says nothing of the renderer.
            self._failures += not (isinstance(error, aiohttp.ClientResponseError) and error.status < 500)
            if time.monotonic() > self._warned_at + _QUIET_SECONDS:
                self._warned_at = time.monotonic()
                log.warning(f"a request has no tokens from the renderer: {str(error)[:200] or 'no answer in time'}")
            return request
        self.calls[True] += 1
        self._failures = 0
        return request._replace(prompt=prompt)

    def _bases(self) -> list[str]:
        """The server to ask, and any to ask if that one fails."""
        discovery = self._server.endpoint_discovery
        if self._server.url and not discovery:
            return [self._server.url.rstrip("/")]
        ready = [each for each in self._router.endpoints if not (each.member.trouble or each.refuses)]
        if not discovery:
            return [f"http://{min(ready, key=lambda each: each.in_flight).address}"] if ready else []
        found = list(dict.fromkeys(filter(None, (discovery.address_of(each.member) for each in ready))))
        self._turn += 1
        return [f"http://{found[(self._turn + at) % len(found)]}" for at in range(min(2, len(found)))]

    async def _ask_in_turn(self, urls: list[str], body: bytes) -> bytes:
        for url in urls[:-1]:
            try:
                return await self._ask(url, body)
            except (aiohttp.ClientError, TimeoutError) as error:
                # Another server would refuse a bad request as well.
                if (
                    isinstance(error, aiohttp.ClientResponseError)
                    and error.status < 500
                    and error.status not in (408, 429)
                ):
                    raise
        return await self._ask(urls[-1], body)

    async def _ask(self, url: str, body: bytes) -> bytes:
        attempt = self._server.endpoint_discovery and self._server.endpoint_discovery.attempt_timeout
        timeout = aiohttp.ClientTimeout(parse_duration(attempt) if attempt else None)
        headers, answer = {"Content-Type": "application/json"}, bytearray()
        async with self._session.post(url, data=body, headers=headers, timeout=timeout, allow_redirects=False) as reply:
            reply.raise_for_status()
            async for block in reply.content.iter_any():
                answer += block
                if len(answer) > _MAX_ANSWER_BYTES:
                    raise ValueError("its answer is too large")
        found = _DECODER.decode(answer)
        return packed([token for each in (found if isinstance(found, list) else [found]) for token in each.token_ids])
