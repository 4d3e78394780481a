"""Serve ext_proc, gRPC health and metrics until a signal comes, and then drain."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

# gRPC's own lines would not be ours in form, and it writes one for every failed handshake. It reads this on import.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
from aiohttp import web
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest, ProcessingResponse
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client import CONTENT_TYPE_LATEST

from gpuledger.errors import InputError
from gpuledger.router.catching_up import CatchUp
from gpuledger.router.certificates import pair_in, self_signed
from gpuledger.router.endpoints import joined
from gpuledger.router.flow_control import FlowController
from gpuledger.router.kv_index import PreciseIndex
from gpuledger.router.metrics import RouterMetrics
from gpuledger.router.polling import Poller
from gpuledger.router.protocol import BODY_MODES, Exchange, Messages
from gpuledger.router.rendering import Renderer
from gpuledger.router.replies import Message
from gpuledger.router.running import Setup
from gpuledger.runtime.listener import Listener
from gpuledger.runtime.logs import log
from gpuledger.runtime.memory import collect_from_now_on

if TYPE_CHECKING:
    from gpuledger.router.kv_events import EventSubscriber

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
_CHECK_SECONDS = 0.1
_DISPATCH_SECONDS = 0.01
# New streams are still taken for this long after SIGTERM, while the gateway learns that we are going.
_LINGER_SECONDS = 5
_OPTIONS = {
    # Otherwise a second router would share the port in silence.
    "grpc.so_reuseport": 0,
    # Nothing reads its statistics of each call.
    "grpc.enable_channelz": 0,
    # Past 1,000 streams that wait for their turn, gRPC would cancel some, and Envoy answer 500.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
    # A gateway may ping as often as it likes. We ping too, so that a dead one's requests stop counting.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.keepalive_time_ms": 30_000,
}


class RouterService(NamedTuple):
    # Its host is that of all three ports.
    listener: Listener
    grpc_port: int
    health_port: int
    health_checking: bool
    secure: bool
    cert_path: str | None
    drain_seconds: float
    max_body_bytes: int
    body_mode: str


def serve(setup: Setup, service: RouterService) -> None:
    # While the worker counts, a pick waits this long for its turn.
    sys.setswitchinterval(0.0005)
    if sys.platform == "win32":
        asyncio.run(_Server(setup, service).run())
    else:
        import uvloop

        uvloop.run(_Server(setup, service).run())


class _Server:
    def __init__(self, setup: Setup, service: RouterService) -> None:
        self._setup, self._service = setup, service
        self._wire = Messages(setup.router, service.max_body_bytes, BODY_MODES[service.body_mode], setup.pool.name)
        if setup.watch.is_live and not self._wire.flow_control:
            self._wire.catch_up = CatchUp(setup.router, lambda: setup.watch.worker.stale)
        # The requests whose picks are still to come.
        self._waiters, self._has_waiters = 0, asyncio.Event()
        self._signals: list[int] = []
        # Streams with nothing to write, which wait for Envoy's next message.
        self._waiting: dict[asyncio.Task[Any] | None, Exchange] = {}
        self._dismissed: set[Exchange] = set()
        self._last_stream_at = -float(_LINGER_SECONDS)

    @property
    def _is_ready(self) -> bool:
        """A stale view still routes: an outage of the API server must not become one of the models."""
        return self._setup.router.has_pool and not self._signals

    async def run(self) -> None:
        setup, service = self._setup, self._service
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: self._signals.append(received))
        async with AsyncExitStack() as stack:
            self._health = health.aio.HealthServicer()
            processor, prober = self._processor(), grpc.aio.server(options=list(_OPTIONS.items()))
            for server in (prober, processor) if service.health_checking else (prober,):
                health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            address = self._bind(processor, service.grpc_port, self._credentials())
            health_address = self._bind(prober, service.health_port, None)
            await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
            await self._publish_health(ready=False)
            await prober.start()
            stack.push_async_callback(prober.stop, None)

            subscribers, renders = self._subscribers(stack), self._renders(stack)
            followers = [each.follow for each in (*subscribers, self._wire.catch_up) if each]
            poller = await stack.enter_async_context(setup.polling(followers))
            batches = [each.batches for each in subscribers]
            application = self._application(
                poller, RouterMetrics(setup.pool, self._wire, poller, setup.watch, batches, renders)
            )
            if self._wire.flow_control:
                stack.callback(asyncio.create_task(self._keep_dispatching(self._wire.flow_control)).cancel)
            collect_from_now_on()
            await processor.start()
            stack.push_async_callback(processor.stop, None)
            await self._publish_health(ready=(was_ready := self._is_ready))
            log.info(f"ext_proc on {address} ({'TLS' if service.secure else 'no TLS'}), health on {health_address}")
            runner = await service.listener.start(
                application,
                dead=lambda: "" if setup.watch.worker.alive else "the worker has stopped",
                unready=lambda: "" if self._is_ready else "no pool, or draining",
            )
            stack.push_async_callback(runner.cleanup)

            while setup.watch.worker.alive and not self._signals:
                await asyncio.sleep(_CHECK_SECONDS)
                if was_ready != self._is_ready:
                    await self._publish_health(ready=(was_ready := self._is_ready))
            await self._drain(processor)
        log.info("stopped")

    async def _process(self, _: object, context: Any) -> None:
        def interrupt() -> None:
            if task and task in self._waiting:
                task.cancel()

        exchange, task = Exchange(self._wire, interrupt), asyncio.current_task()
        self._last_stream_at = time.monotonic()
        # A read that began while the request waited.
        reading: asyncio.Future[Message] | None = None
        try:
            while not exchange.refused:
                self._waiting[task] = exchange
                try:
                    message, reading = await (reading or context.read()), None
                finally:
                    del self._waiting[task]
                if message is grpc.aio.EOF:
                    break
                answers = exchange.answer(message)
                if exchange.must_wait:
                    answers = await self._finish_pick(exchange, reading := asyncio.ensure_future(context.read()))
                for reply in answers:
                    await context.write(reply)
        except asyncio.CancelledError:
            # Returning ends the stream with OK, which tells Envoy to go on without us.
            if exchange not in self._dismissed and not exchange.eviction:
                raise
        finally:
            # A request's normal end comes as a cancellation too.
            exchange.close()
            if reading:
                reading.cancel()
        if exchange.eviction:
            await context.write(exchange.eviction)

    async def _finish_pick(self, exchange: Exchange, reading: asyncio.Future[Message]) -> list[Message]:
        """The stream is read meanwhile, since its end is the only sign that a client has left."""
        picking = asyncio.create_task(exchange.finish_pick())
        self._waiters += 1
        self._has_waiters.set()
        try:
            await asyncio.wait([picking, reading], return_when=asyncio.FIRST_COMPLETED)
            return [] if reading.done() and reading.result() is grpc.aio.EOF else await picking
        finally:
            self._waiters -= 1
            picking.cancel()

    async def _keep_dispatching(self, flow_control: FlowController) -> None:
        """A request's end makes room at once. This is for new readings, new endpoints and deadlines."""
        while await self._has_waiters.wait():
            await asyncio.sleep(_DISPATCH_SECONDS)
            flow_control.dispatch(time.time())
            if not self._waiters:
                self._has_waiters.clear()

    def _subscribers(self, stack: AsyncExitStack) -> list["EventSubscriber"]:
        subscribers = []
        for index in self._setup.router.indexes:
            if isinstance(index, PreciseIndex):
                from gpuledger.router.kv_events import EventSubscriber

                subscribers.append(subscriber := EventSubscriber(index))
                stack.push_async_callback(subscriber.close)
        return subscribers

    def _renders(self, stack: AsyncExitStack) -> Mapping[bool, int]:
        """Starts the renderer, if the config has one, and returns its counts."""
        router = self._setup.router
        if not ((tokens := router.config.tokens) and tokens.server):
            return {}
        renderer = Renderer(router, tokens.server, tokens.model_name)
        stack.push_async_callback(renderer.close)
        self._wire.tokenize = renderer.tokenized
        return renderer.calls

    async def _drain(self, processor: Any) -> None:
        """A second signal cuts it short."""
        began, seconds = time.monotonic(), self._service.drain_seconds
        await self._publish_health(ready=False)
        log.info(f"draining {self._setup.router.in_flight} requests, for up to {seconds:g} s")
        is_in_use = began - self._last_stream_at < 60
        linger = min(_LINGER_SECONDS, seconds / 2) if is_in_use and self._signals == [signal.SIGTERM] else 0
        while time.monotonic() < began + linger and len(self._signals) < 2:
            await asyncio.sleep(_CHECK_SECONDS)
        log.info("taking no more requests")
        stopping = asyncio.create_task(processor.stop(seconds - linger))
        while not stopping.done():
            # What still waits gets an answer that its client can retry on, before the streams are cut.
            if self._wire.flow_control and time.monotonic() > began + seconds / 2:
                self._wire.flow_control.refuse_all()
            if len(self._signals) > 1:
                await processor.stop(None)
            for task, exchange in self._waiting.items():
                if task and exchange.only_counts and exchange not in self._dismissed:
                    self._dismissed.add(exchange)
                    task.cancel()
            await asyncio.wait([stopping], timeout=_CHECK_SECONDS)

    async def _publish_health(self, *, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", "readiness", "inference-extension", SERVICE):
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

    def _processor(self) -> Any:
        # A buffered body comes as one message. The room above the limit lets us refuse it with a 413 of our own.
        options = _OPTIONS | {
            "grpc.max_receive_message_length": min(2**31 - 1, 2 * self._service.max_body_bytes + 2**22)
        }
        server = grpc.aio.server(options=list(options.items()))
        handler = grpc.stream_stream_rpc_method_handler(
            self._process, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
        )
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {"Process": handler})])
        return server

    def _credentials(self) -> Any:
        if not self._service.secure:
            return None
        if not (folder := self._service.cert_path):
            return grpc.ssl_server_credentials([self_signed()])
        pair = pair_in(folder)

        def renewed() -> Any:
            """gRPC asks before each handshake. A pair that is half replaced leaves the last one in use."""
            nonlocal pair
            try:
                before, pair = pair, pair_in(folder, pair)
            except InputError:
                return None
            return None if pair == before else grpc.ssl_server_certificate_configuration([pair])

        return grpc.dynamic_ssl_server_credentials(grpc.ssl_server_certificate_configuration([pair]), renewed)

    def _bind(self, server: Any, port: int, credentials: Any) -> str:
        address = joined(host := self._service.listener.host, port)
        try:
            bound = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        except RuntimeError as error:
            raise InputError(f"cannot listen on {address}; is the port in use?") from error
        return joined(host, bound)

    def _application(self, poller: Poller, metrics: RouterMetrics) -> web.Application:
        setup = self._setup
        self._wire.observe_seconds = metrics.observe_pick

        async def page(_: web.Request) -> web.Response:
            return web.Response(body=metrics.page(), headers={"Content-Type": CONTENT_TYPE_LATEST})

        async def plan(request: web.Request) -> web.Response:
            return web.json_response(setup.plan(poller, request.query.get("model", "")).to_data())

        application = web.Application()
        application.add_routes([web.get("/metrics", page), web.get("/api/v1/route", plan)])
        return application
