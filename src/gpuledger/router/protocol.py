"""One HTTP request's exchange of ext_proc messages, free of the transport.

Every message that Envoy waits on gets an answer, and every byte that it hands over comes back, unless the request is
refused as a whole. In each direction the answers keep the order of headers, body and trailers.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode

from gpuledger.router import replies
from gpuledger.router.catching_up import CatchUp
from gpuledger.router.decide import Denial, Routing
from gpuledger.router.flow_control import FlowController, Ticket
from gpuledger.router.media import with_media
from gpuledger.router.plugins import DEFAULT_FLOW, InferenceRequest
from gpuledger.router.profiles import PREFER_HEADER, DisaggregationHandler
from gpuledger.router.prompts import with_body, with_model
from gpuledger.router.replies import Message
from gpuledger.router.request_metrics import RequestMeter, RequestSeries
from gpuledger.router.responses import ResponseBody
from gpuledger.router.state import Router
from gpuledger.runtime.logs import log

BODY_MODES = {
    "full-duplex": ProcessingMode.FULL_DUPLEX_STREAMED,
    "buffered": ProcessingMode.BUFFERED,
    "none": ProcessingMode.NONE,
}
# Each under its present name and its former one.
_OBJECTIVE, _FLOW, _REWRITE = (
    (f"x-llm-d-{name}", f"x-gateway-{name}")
    for name in ("inference-objective", "inference-fairness-id", "model-name-rewrite")
)
# Set by a body-based router in front of us. It names the model where we do not see the body.
_MODEL_HEADER = "x-gateway-model-name"
_READ_HEADERS = (":path", "content-type", "content-length", "content-encoding", "upgrade", _MODEL_HEADER)
# In these modes Envoy sends the headers on only after the body was answered, so the pick can wait for it.
_BUFFERED = (ProcessingMode.BUFFERED, ProcessingMode.BUFFERED_PARTIAL)
_DUPLEX = ProcessingMode.FULL_DUPLEX_STREAMED
_HELD_BODIES = 16
_MAX_FLOW_CHARACTERS = 256


@dataclass
class Messages:
    """What all exchanges share."""

    router: Router
    max_body_bytes: int
    # For a proxy that does not say which mode it uses.
    assumed_mode: int = _DUPLEX
    pool_name: str = ""
    observe_seconds: Callable[[float], None] = lambda _: None
    # Gives a request its real tokens.
    tokenize: Callable[[InferenceRequest, bytes], Awaitable[InferenceRequest]] | None = None
    # None where the endpoints are a fixed list.
    catch_up: CatchUp | None = None
    held_bytes: int = 0
    flow_control: FlowController | None = field(init=False)
    meter: RequestMeter = field(init=False)
    read_headers: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        router = self.router
        self.flow_control = router.config.flow_control and FlowController(router, router.config.flow_control)
        self.meter = RequestMeter(self.pool_name, router.unserved.is_trusted)
        self.read_headers = router.config.headers.union(_READ_HEADERS, _OBJECTIVE, _FLOW, _REWRITE, [PREFER_HEADER])


class _RefusedError(Exception):
    def __init__(self, refusal: Denial, why: str = "") -> None:
        super().__init__(why)
        self.refusal = refusal


class _Question(NamedTuple):
    """The message that a pick answers."""

    phase: str
    # As it goes on to the server, or None where it is not read.
    body: bytes | None
    # What follows the pick and its body.
    has_trailers: bool = False


class Exchange:
    def __init__(self, wire: Messages, on_eviction: Callable[[], None] = lambda: None) -> None:
        self._wire, self._on_eviction, self._began_at = wire, on_eviction, time.perf_counter()
        self._request_mode = self._response_mode = wire.assumed_mode
        self._request: InferenceRequest | None = None
        self._is_strict = self._request_ended = self._is_streamed = False
        # Not None while the pick waits for the body.
        self._held: bytes | bytearray | None = None
        self._question: _Question | None = None
        self._ticket: Ticket | None = None
        self._routing: Routing | None = None
        self._series: RequestSeries | None = None
        self._response: ResponseBody | None = None
        self._parse_seconds = self._first_chunk_seconds = 0.0
        self.refused = False
        # The answer that ends a request which has been sent on. It answers no message.
        self.eviction: Message | None = None

    @property
    def only_counts(self) -> bool:
        """Whether the request would go on unharmed if the stream ended now."""
        has_returned_all = self._request_ended or self._request_mode == ProcessingMode.NONE
        return bool(self._routing) and has_returned_all and self._response_mode == ProcessingMode.NONE

    @property
    def must_wait(self) -> bool:
        """Whether the last message's answers are still to come, from `finish_pick`."""
        return self._question is not None

    @property
    def _asked_model(self) -> str:
        return self._request.asked_model if self._request else ""

    def close(self) -> None:
        """Safe to call twice."""
        self._take_body()
        self._leave_queue()
        if self._release() and self._wire.flow_control:
            self._wire.flow_control.dispatch(time.time())

    def answer(self, message: Message) -> list[Message]:
        try:
            return list(self._answers(message))
        except Exception as error:
            return [self._refusal(error)]

    async def finish_pick(self) -> list[Message]:
        """Waits for an endpoint, for the request's tokens, and then for its turn."""
        question, wire = self._question, self._wire
        assert question and self._request
        try:
            if wire.catch_up:
                with self._holding(question.body or b""):
                    await wire.catch_up.wait()
            if wire.tokenize and question.body:
                with self._holding(question.body):
                    self._request = await wire.tokenize(self._request, question.body)
            if wire.flow_control:
                routing = await self._wait_in(wire.flow_control, self._request, len(question.body or b""))
            else:
                routing = self._accept(wire.router.route(self._request, time.time()))
            return [] if self.eviction else list(self._picked(routing, question))
        except Exception as error:
            return [self._refusal(error)]
        finally:
            self._question = None

    async def _wait_in(self, flow_control: FlowController, request: InferenceRequest, size: int) -> Routing:
        def settle(routing: Routing) -> None:
            # At once, so that a pick is released even if its client leaves before this task runs again.
            if self._accept(routing).picks:
                flow_control.note_running(request.priority, self._evict)
            settled.set()
            outcome.append(routing)

        settled, outcome, since = asyncio.Event(), list[Routing](), time.time()
        self._ticket = flow_control.submit(request, size, since, settle)
        try:
            await settled.wait()
            return outcome[0]
        finally:
            self._leave_queue()
            self._labelled().note_wait(time.time() - since, outcome[0] if outcome else None)

    def _release(self) -> bool:
        """Returns whether the request had a pick."""
        routing, self._routing, request, response = self._routing, None, self._request, self._response
        if routing is None or request is None:
            return False
        self._wire.router.finish(routing)
        seconds = time.perf_counter() - self._began_at
        self._labelled().finish(seconds, self._first_chunk_seconds, response, self._is_streamed)
        if flow_control := self._wire.flow_control:
            flow_control.note_ended(request.priority, self._evict)
            flow_control.charge(request, 0, (response and response.usage.output) or 0, time.time())
        return True

    def _evict(self) -> None:
        self._release()
        self.eviction = self._refusal(_RefusedError(Denial.EVICTED))
        self._on_eviction()

    def _leave_queue(self) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket and self._wire.flow_control:
            self._wire.flow_control.withdraw(ticket)

    def _answers(self, message: Message) -> Iterator[Message]:
        if message.HasField("protocol_config"):
            modes = message.protocol_config
            self._request_mode, self._response_mode = modes.request_body_mode, modes.response_body_mode
        # A filter in front of us may work the hint out from the body, and so set it after the headers.
        if self._held is not None and self._request and (subset := replies.subset_in(message)) is not None:
            self._request = self._request._replace(subset=subset)
        match phase := message.WhichOneof("request"):
            case "request_headers":
                yield from self._on_headers(message)
            case "request_body" | "request_trailers" if self._request is None:
                # We could not then replace a destination that the client has sent.
                raise _RefusedError(Denial.FAILED, "the endpoint picker must be sent the request's headers")
            case "request_body":
                yield from self._on_body(message.request_body)
            case "request_trailers":
                self._request_ended = True
                if self._held is None:
                    yield replies.plain(phase)
                elif self._request_mode in _BUFFERED:
                    # No body came, and it is too late for a header.
                    yield from self._pick(_Question(phase, self._take_body()))
                else:
                    yield from self._pick(_Question("request_headers", self._take_body(), has_trailers=True))
            case "response_headers":
                yield self._on_response_headers(message)
            case "response_body":
                yield from self._on_response_body(message.response_body)
            case "response_trailers":
                if self._response and (rest := self._response.renamed(b"", may_hold=False)):
                    yield from replies.chunks("response_body", rest, ends=False)
                yield replies.plain(phase)

    def _on_headers(self, message: Message) -> Iterator[Message]:
        if self._request is not None:
            raise _RefusedError(Denial.FAILED, "the request's headers came twice")
        router, self._request_ended = self._wire.router, message.request_headers.end_of_stream
        headers, identity = replies.headers_in(message.request_headers, self._wire.read_headers), router.config.identity
        flow = _either(headers, _FLOW) or (identity and identity.identity(headers)) or DEFAULT_FLOW
        self._request = InferenceRequest(
            headers.get(_MODEL_HEADER, ""),
            priority=router.priorities.get(_either(headers, _OBJECTIVE), 0),
            subset=replies.subset_in(message),
            headers=headers,
            flow=flow[:_MAX_FLOW_CHARACTERS],
        )

        path = headers.get(":path")
        self._is_strict = path is None or path.partition("?")[0].rstrip("/").endswith(router.config.strict_paths)
        # An upload, a WebSocket or a gRPC call names no model in JSON, and may not end before it is answered.
        is_json = self._is_strict or headers.get("content-type", "").lower().startswith("application/json")
        is_readable = is_json and "upgrade" not in headers and headers.get("content-encoding", "") in ("", "identity")
        can_wait = self._request_mode == _DUPLEX or self._request_mode in _BUFFERED
        if self._request_ended or not (is_readable and can_wait and router.config.reads_bodies):
            if router.roster.splits and self._is_strict and not self._request_ended:
                _warn_once("an InferenceModelRewrite was not applied, since the router could not read a request's body")
            yield from self._pick(_Question("request_headers", None))
            return
        if (length := headers.get("content-length", "")).isascii() and length.isdigit():
            self._check_size(int(length[:20]))
        self._held = b""
        if self._request_mode in _BUFFERED:
            yield replies.unrouted()

    def _on_body(self, chunk: Message) -> Iterator[Message]:
        self._request_ended = chunk.end_of_stream
        if self._held is None:
            yield from replies.passed("request_body", chunk, self._request_mode)
            return
        data = chunk.body
        self._check_size(len(self._held) + len(data))
        self._count_held(len(data))
        # A body that comes in one piece is never copied.
        if isinstance(self._held, bytearray):
            self._held += data
        else:
            self._held = bytearray(self._held) + data if self._held else data
        if self._request_mode in _BUFFERED:
            # This is all that will come. If trailers follow, it is whole without being the end.
            self._is_strict &= chunk.end_of_stream or self._request_mode == ProcessingMode.BUFFERED
            yield from self._pick(_Question("request_body", self._take_body()))
        elif chunk.end_of_stream:
            yield from self._pick(_Question("request_headers", self._take_body()))

    def _count_held(self, size: int) -> None:
        if self._wire.held_bytes + size > _HELD_BODIES * self._wire.max_body_bytes:
            raise _RefusedError(Denial.OVERLOADED)
        self._wire.held_bytes += size

    @contextmanager
    def _holding(self, body: bytes) -> Iterator[None]:
        self._count_held(len(body))
        try:
            yield
        finally:
            self._wire.held_bytes -= len(body)

    def _take_body(self) -> bytes:
        body, self._held = bytes(self._held or b""), None
        self._wire.held_bytes -= len(body)
        return body

    def _check_size(self, size: int) -> None:
        if size > self._wire.max_body_bytes:
            raise _RefusedError(Denial.TOO_LARGE, f"the body is past the limit of {self._wire.max_body_bytes} bytes")

    def _pick(self, question: _Question) -> Iterator[Message]:
        started, wire = time.perf_counter(), self._wire
        if question.body is not None:
            question = _Question(question.phase, self._read(question.body), question.has_trailers)
        self._parse_seconds = time.perf_counter() - started
        if wire.flow_control or (wire.tokenize and question.body) or (wire.catch_up and wire.catch_up.is_needed):
            self._question = question
            return
        routing = self._accept(wire.router.route(self._request or InferenceRequest(), time.time()))
        yield from self._picked(routing, question)

    def _read(self, body: bytes) -> bytes:
        """Completes the request, and returns the body that goes on."""
        router, before = self._wire.router, self._request or InferenceRequest()
        try:
            request = with_body(before, body, strict=self._is_strict)
        except ValueError as error:
            raise _RefusedError(Denial.BAD_REQUEST, str(error)) from error
        if request is not before and request.model:
            split = router.roster.split_for(request.model)
            target = split.draw(router.context.chance) if split else _either(request.headers, _REWRITE)
            if split:
                self._wire.meter.note_rewrite(split.source, request.model, target)
            if target and target != request.model:
                request, body = request._replace(model=target, asked_model=request.model), with_model(body, target)
        if tokens := router.config.tokens:
            request = with_media(request, body, tokens.estimate)
        self._request = request
        return body

    def _accept(self, routing: Routing) -> Routing:
        if routing.picks:
            self._routing = routing
            self._wire.observe_seconds(self._parse_seconds + routing.seconds)
            self._labelled().begin(
                routing, is_staged=isinstance(self._wire.router.config.handler, DisaggregationHandler)
            )
        return routing

    def _picked(self, routing: Routing, question: _Question) -> Iterator[Message]:
        if routing.refusal or routing.cycle is None:
            raise _RefusedError(routing.refusal or Denial.FAILED)
        phase, body, has_trailers = question
        destination = ",".join(self._wire.router.config.handler.addresses(routing.picks))
        reply = replies.routed(phase, destination, tuple(routing.cycle.request_headers.items()))
        if body is not None:
            self._labelled().note_size(len(body))
        if phase == "request_body" and self._asked_model and body:
            reply = replies.with_body_replaced(reply, phase, body, {"content-length": str(len(body))})
        yield reply
        if phase == "request_headers" and body is not None and (body or not has_trailers):
            yield from replies.chunks("request_body", body, ends=not has_trailers)
        if has_trailers:
            yield replies.plain("request_trailers")

    def _on_response_headers(self, message: Message) -> Message:
        if not (self._routing and self._routing.cycle):
            return replies.plain("response_headers")
        router, headers = self._wire.router, message.response_headers
        if address := replies.served_by(message):
            router.note_served(self._routing, address)
        # The sidecar answers only once the other stages are done.
        router.finish_stages(self._routing)
        if replies.header_in(headers, ":status") >= "400":
            self._labelled().note_error("ModelServerError")
        sees_body = self._response_mode != ProcessingMode.NONE
        self._is_streamed = sees_body and replies.header_in(headers, "content-type").startswith("text/event-stream")
        drops_length = sees_body and bool(self._asked_model)
        return replies.with_response_headers(self._routing.cycle.response_headers, drops_length=drops_length)

    def _on_response_body(self, chunk: Message) -> Iterator[Message]:
        data, mode = chunk.body, self._response_mode
        if self._response is None:
            model = self._request.model if self._request else ""
            self._response = ResponseBody(model, self._asked_model or model)
            self._first_chunk_seconds = time.perf_counter() - self._began_at
            if self._routing:
                self._wire.router.finish_prompt(self._routing)
        self._response.note(data)
        if not self._asked_model or mode == ProcessingMode.GRPC:
            yield from replies.passed("response_body", chunk, mode)
        elif mode == _DUPLEX:
            data = self._response.renamed(data, may_hold=not chunk.end_of_stream)
            yield from replies.chunks("response_body", data, ends=chunk.end_of_stream)
        else:
            data = self._response.renamed(data, may_hold=False)
            yield replies.with_body_replaced(replies.plain("response_body"), "response_body", data, {})

    def _labelled(self) -> RequestSeries:
        if self._series is None:
            self._series = self._wire.meter.series(self._request or InferenceRequest())
        return self._series

    def _refusal(self, error: Exception) -> Message:
        if isinstance(error, _RefusedError):
            refusal, why = error.refusal, str(error)
        else:
            log.error("a request could not be routed", exc_info=error)
            refusal, why = Denial.FAILED, ""
        self.refused = True
        self._wire.router.refusals[refusal] += 1
        self._labelled().note_refusal(refusal)
        return replies.refusal_of(refusal, why)


@cache
def _warn_once(words: str) -> None:
    log.warning(words)


def _either(headers: Mapping[str, str], names: tuple[str, str]) -> str:
    return headers.get(names[0]) or headers.get(names[1], "")
