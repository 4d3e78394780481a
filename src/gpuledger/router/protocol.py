"""One HTTP request's exchange of ext_proc messages, free of the transport.

Every message that Envoy waits on gets an answer, and every byte that it hands over comes back, unless the request is
refused as a whole. In each direction the answers keep the order of headers, body and trailers.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec
from envoy.config.core.v3.base_pb2 import HeaderValueOption
from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingResponse

from gpuledger.router.decide import Denial
from gpuledger.router.endpoints import Endpoint
from gpuledger.router.plugins import InferenceRequest
from gpuledger.router.prompts import with_body
from gpuledger.router.state import Router
from gpuledger.runtime.logs import log

# The generated classes have no types.
Message: TypeAlias = Any

DESTINATION = "x-gateway-destination-endpoint"
# llm-d's sidecar dials whatever address these name, so a client's own must never reach it.
SIDECAR_HEADERS = (
    "x-prefiller-host-port",
    "x-encoder-hosts-ports",
    "x-data-parallel-host-port",
    "x-kv-cache-source-host-port",
)
BODY_MODES = {
    "full-duplex": ProcessingMode.FULL_DUPLEX_STREAMED,
    "buffered": ProcessingMode.BUFFERED,
    "none": ProcessingMode.NONE,
}
_BALANCER, _SUBSET_HINT = "envoy.lb", "envoy.lb.subset_hint"
_OBJECTIVE_HEADERS = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
# Set by a body-based router in front of us. It names the model where we do not see the body.
_MODEL_HEADER = "x-gateway-model-name"
_READ_HEADERS = frozenset(
    (":path", "content-type", "content-length", "content-encoding", "upgrade", _MODEL_HEADER, *_OBJECTIVE_HEADERS)
)
# In these modes Envoy sends the headers on only after the body was answered, so the pick can wait for it.
_BUFFERED = (ProcessingMode.BUFFERED, ProcessingMode.BUFFERED_PARTIAL)
_CHUNK_BYTES = 62_000
_HELD_BODIES = 16
_EXPLANATIONS = {
    Denial.NO_ENDPOINT: "no model server is ready for this request",
    Denial.FILTERED: "every model server was filtered out",
    Denial.SHED: "the pool is saturated, and this request's priority is below 0",
}


@dataclass
class Messages:
    """What all exchanges share."""

    router: Router
    max_body_bytes: int
    # For a proxy that does not say which mode it uses.
    assumed_mode: int = ProcessingMode.FULL_DUPLEX_STREAMED
    observe_seconds: Callable[[float], None] = lambda _: None
    held_bytes: int = 0


class _RefusedError(Exception):
    def __init__(self, refusal: Denial, why: str) -> None:
        super().__init__(why)
        self.refusal = refusal


class Exchange:
    def __init__(self, wire: Messages) -> None:
        self._wire = wire
        self._request_mode = self._response_mode = wire.assumed_mode
        self._request: InferenceRequest | None = None
        self._is_strict = self._request_ended = False
        # Not None while the pick waits for the body.
        self._held: bytearray | None = None
        self._picks: list[Endpoint] = []
        self._serving: Endpoint | None = None
        self.refused = False

    @property
    def only_counts(self) -> bool:
        """Whether the request would go on unharmed if the stream ended now."""
        has_returned_all = self._request_ended or self._request_mode == ProcessingMode.NONE
        return bool(self._picks) and has_returned_all and self._response_mode == ProcessingMode.NONE

    def close(self) -> None:
        """Safe to call twice."""
        self._take_body()
        if self._serving:
            self._wire.router.release(self._serving)
            self._serving = None

    def answer(self, message: Message) -> list[Message]:
        try:
            return list(self._answers(message))
        except _RefusedError as error:
            return [self._refusal(error.refusal, str(error))]
        except Exception:
            log.exception("a request could not be routed")
            return [self._refusal(Denial.FAILED, "the endpoint picker failed")]

    def _answers(self, message: Message) -> Iterator[Message]:
        if message.HasField("protocol_config"):
            modes = message.protocol_config
            self._request_mode, self._response_mode = modes.request_body_mode, modes.response_body_mode
        # A filter in front of us may work the hint out from the body, and so set it after the headers.
        if self._held is not None and self._request and (subset := _subset(message)) is not None:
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
                if self._held is not None and self._request_mode in _BUFFERED:
                    # No body came, and it is too late for a header.
                    yield self._pick(phase, b"")
                    return
                if self._held is not None:
                    yield from self._hand_back(ends=False)
                yield _plain(phase)
            case "response_headers":
                self._note_served(_metadata(message, _BALANCER, f"{DESTINATION}-served"))
                yield _plain(phase)
            case "response_body":
                yield from _passed(phase, message.response_body, self._response_mode)
            case "response_trailers":
                yield _plain(phase)

    def _on_headers(self, message: Message) -> Iterator[Message]:
        if self._request is not None:
            raise _RefusedError(Denial.FAILED, "the request's headers came twice")
        router, self._request_ended = self._wire.router, message.request_headers.end_of_stream
        headers = {
            each.key.lower(): each.raw_value.decode(errors="replace") or each.value
            for each in message.request_headers.headers.headers
            if each.key.lower() in _READ_HEADERS
        }
        objective = next(filter(None, map(headers.get, _OBJECTIVE_HEADERS)), "")
        model, priority = headers.get(_MODEL_HEADER, ""), router.priorities.get(objective, 0)
        self._request = InferenceRequest(model, priority=priority, subset=_subset(message))

        path = headers.get(":path")
        self._is_strict = path is None or path.partition("?")[0].rstrip("/").endswith(router.config.strict_paths)
        # An upload, a WebSocket or a gRPC call names no model in JSON, and may not end before it is answered.
        is_json = self._is_strict or headers.get("content-type", "").lower().startswith("application/json")
        is_readable = is_json and "upgrade" not in headers and headers.get("content-encoding", "") in ("", "identity")
        can_wait = self._request_mode == ProcessingMode.FULL_DUPLEX_STREAMED or self._request_mode in _BUFFERED
        if self._request_ended or not (is_readable and can_wait and router.config.reads_bodies):
            yield self._pick("request_headers", None)
            return
        if (length := headers.get("content-length", "")).isascii() and length.isdigit():
            self._check_size(int(length[:20]))
        self._held = bytearray()
        if self._request_mode in _BUFFERED:
            reply = _plain("request_headers")
            reply.request_headers.response.header_mutation.remove_headers.extend((DESTINATION, *SIDECAR_HEADERS))
            yield reply

    def _on_body(self, chunk: Message) -> Iterator[Message]:
        self._request_ended = chunk.end_of_stream
        if self._held is None:
            yield from _passed("request_body", chunk, self._request_mode)
            return
        wire, data = self._wire, chunk.body
        self._check_size(len(self._held) + len(data))
        if wire.held_bytes + len(data) > _HELD_BODIES * wire.max_body_bytes:
            raise _RefusedError(Denial.OVERLOADED, "the endpoint picker is holding too many unfinished bodies")
        self._held += data
        wire.held_bytes += len(data)
        if self._request_mode in _BUFFERED:
            # This is all that will come. If trailers follow, it is whole without being the end.
            self._is_strict &= chunk.end_of_stream or self._request_mode == ProcessingMode.BUFFERED
            yield self._pick("request_body", self._take_body())
        elif chunk.end_of_stream:
            yield from self._hand_back(ends=True)

    def _hand_back(self, *, ends: bool) -> Iterator[Message]:
        body = self._take_body()
        yield self._pick("request_headers", body)
        yield from _chunks("request_body", body, ends=ends) if body or ends else ()

    def _take_body(self) -> bytes:
        body, self._held = bytes(self._held or b""), None
        self._wire.held_bytes -= len(body)
        return body

    def _check_size(self, size: int) -> None:
        if size > self._wire.max_body_bytes:
            raise _RefusedError(Denial.TOO_LARGE, f"the body is past the limit of {self._wire.max_body_bytes} bytes")

    def _pick(self, phase: str, body: bytes | None) -> Message:
        started, request = time.perf_counter(), self._request or InferenceRequest()
        try:
            request = request if body is None else with_body(request, body, strict=self._is_strict)
        except ValueError as error:
            raise _RefusedError(Denial.BAD_REQUEST, str(error)) from error
        decision = self._wire.router.route(request, time.time())
        if decision.refusal:
            raise _RefusedError(decision.refusal, _EXPLANATIONS[decision.refusal])
        self._picks, self._serving = decision.picks, decision.picks[0]
        destination, reply = ",".join([each.address for each in decision.picks]), _plain(phase)
        reply.dynamic_metadata.fields[_BALANCER].struct_value.fields[DESTINATION].string_value = destination
        if phase != "request_trailers":
            common = getattr(reply, phase).response
            common.clear_route_cache = True
            common.header_mutation.remove_headers.extend(SIDECAR_HEADERS)
            _set_header(common.header_mutation, DESTINATION, destination)
        self._wire.observe_seconds(time.perf_counter() - started)
        return reply

    def _note_served(self, value: Message | None) -> None:
        """Envoy may have gone on to a fallback."""
        served = next((each for each in self._picks if value is not None and each.address == value.string_value), None)
        if served and self._serving:
            self._wire.router.release(self._serving)
            self._wire.router.hold(served)
            self._serving = served

    def _refusal(self, refusal: Denial, why: str) -> Message:
        self.refused = True
        self._wire.router.refusals[refusal] += 1
        (status, reason), name, reply = refusal.value, refusal.name.lower(), ProcessingResponse()
        answer = reply.immediate_response
        answer.status.code, answer.details = status, f"gpuledger_{name}"
        answer.body = msgspec.json.encode({"error": {"message": why, "type": name, "code": status}})
        _set_header(answer.headers, "content-type", "application/json")
        if reason:
            _set_header(answer.headers, "x-llm-d-request-dropped-reason", reason)
        return reply


def _plain(phase: str) -> Message:
    """Go on, with no change."""
    reply = ProcessingResponse()
    getattr(reply, phase).SetInParent()
    return reply


def _passed(phase: str, chunk: Message, mode: int) -> Iterator[Message]:
    if mode == ProcessingMode.GRPC:
        # Here a chunk is one whole message of the call, and cannot be split.
        reply = ProcessingResponse()
        getattr(reply, phase).response.body_mutation.streamed_response.ParseFromString(chunk.SerializeToString())
        yield reply
    elif mode == ProcessingMode.FULL_DUPLEX_STREAMED:
        # Envoy has kept no copy.
        yield from _chunks(phase, chunk.body, ends=chunk.end_of_stream)
    else:
        yield _plain(phase)


def _chunks(phase: str, body: bytes, *, ends: bool) -> Iterator[Message]:
    for at in range(0, len(body) or 1, _CHUNK_BYTES):
        reply = ProcessingResponse()
        streamed = getattr(reply, phase).response.body_mutation.streamed_response
        streamed.body, streamed.end_of_stream = body[at : at + _CHUNK_BYTES], ends and at + _CHUNK_BYTES >= len(body)
        yield reply


def _set_header(mutation: Message, key: str, value: str) -> None:
    option = mutation.set_headers.add(append_action=HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD)
    # Envoy reads only `raw_value`.
    option.header.key, option.header.raw_value = key, value.encode()


def _metadata(message: Message, namespace: str, key: str) -> Message | None:
    found = message.metadata_context.filter_metadata.get(namespace)
    return None if found is None else found.fields.get(key)


def _subset(message: Message) -> frozenset[str] | None:
    """A list, or one text with commas. A hint that cannot be read allows nothing."""
    if (hint := _metadata(message, _SUBSET_HINT, f"{DESTINATION}-subset")) is None:
        return None
    texts = [each.string_value for each in hint.list_value.values] or [hint.string_value]
    return frozenset(filter(None, (each.strip().lower() for text in texts for each in text.split(","))))
