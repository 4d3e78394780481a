"""Build ext_proc's answers, and read the metadata of its messages."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec
from envoy.config.core.v3.base_pb2 import HeaderValueOption
from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingResponse

from gpuledger.router.decide import Denial
from gpuledger.router.profiles import SIDECAR_HEADERS

# The generated classes have no types.
Message: TypeAlias = Any

DESTINATION = "x-gateway-destination-endpoint"
_BALANCER, _SUBSET_HINT = "envoy.lb", "envoy.lb.subset_hint"
_CHUNK_BYTES = 62_000


@lru_cache
def plain(phase: str) -> Message:
    """Go on, with no change. Like every cached answer, it must not be altered."""
    reply = ProcessingResponse()
    getattr(reply, phase).SetInParent()
    return reply


@lru_cache
def unrouted() -> Message:
    """For headers that Envoy keeps back until the body is answered."""
    reply = ProcessingResponse()
    reply.request_headers.response.header_mutation.remove_headers.extend((DESTINATION, *SIDECAR_HEADERS))
    return reply


@lru_cache(maxsize=4096)
def routed(phase: str, destination: str, headers: tuple[tuple[str, str], ...]) -> Message:
    reply = ProcessingResponse()
    getattr(reply, phase).SetInParent()
    reply.dynamic_metadata.fields[_BALANCER].struct_value.fields[DESTINATION].string_value = destination
    if phase != "request_trailers":
        common, own = getattr(reply, phase).response, dict(headers)
        common.clear_route_cache = True
        common.header_mutation.remove_headers.extend(name for name in SIDECAR_HEADERS if name not in own)
        _set_headers(common.header_mutation, {DESTINATION: destination, **own})
    return reply


def with_body_replaced(reply: Message, phase: str, body: bytes, headers: Mapping[str, str]) -> Message:
    """For the modes in which Envoy has kept the body."""
    changed = ProcessingResponse()
    changed.CopyFrom(reply)
    common = getattr(changed, phase).response
    common.body_mutation.body = body
    _set_headers(common.header_mutation, headers)
    return changed


def with_response_headers(headers: Mapping[str, str], *, drops_length: bool) -> Message:
    if not (headers or drops_length):
        return plain("response_headers")
    reply = ProcessingResponse()
    mutation = reply.response_headers.response.header_mutation
    mutation.remove_headers.extend(["content-length"] if drops_length else [])
    _set_headers(mutation, headers)
    return reply


def refusal_of(denial: Denial, why: str) -> Message:
    (status, reason, words), name, reply = denial.value, denial.name.lower(), ProcessingResponse()
    answer = reply.immediate_response
    answer.status.code, answer.details = status, f"gpuledger_{name}"
    answer.body = msgspec.json.encode({"error": {"message": why or words, "type": name, "code": status}})
    _set_headers(answer.headers, {"content-type": "application/json"})
    _set_headers(answer.headers, {"x-llm-d-request-dropped-reason": reason} if reason else {})
    return reply


def passed(phase: str, chunk: Message, mode: int) -> Iterator[Message]:
    if mode == ProcessingMode.GRPC:
        # Here a chunk is one whole message of the call, and cannot be split.
        reply = ProcessingResponse()
        getattr(reply, phase).response.body_mutation.streamed_response.ParseFromString(chunk.SerializeToString())
        yield reply
    elif mode == ProcessingMode.FULL_DUPLEX_STREAMED:
        # Envoy has kept no copy.
        yield from chunks(phase, chunk.body, ends=chunk.end_of_stream)
    else:
        yield plain(phase)


def chunks(phase: str, body: bytes, *, ends: bool) -> Iterator[Message]:
    for at in range(0, len(body) or 1, _CHUNK_BYTES):
        reply = ProcessingResponse()
        streamed = getattr(reply, phase).response.body_mutation.streamed_response
        streamed.body, streamed.end_of_stream = body[at : at + _CHUNK_BYTES], ends and at + _CHUNK_BYTES >= len(body)
        yield reply


def headers_in(part: Message, names: frozenset[str]) -> dict[str, str]:
    return {
        key: each.raw_value.decode(errors="replace") or each.value
        for each in part.headers.headers
        if (key := each.key.lower()) in names
    }


def header_in(part: Message, name: str) -> str:
    for each in part.headers.headers:
        if each.key.lower() == name:
            return str(each.raw_value.decode(errors="replace") or each.value)
    return ""


def served_by(message: Message) -> str:
    """The address that answered, where the gateway says so."""
    return "" if (value := _metadata(message, _BALANCER, f"{DESTINATION}-served")) is None else value.string_value


def subset_in(message: Message) -> frozenset[str] | None:
    """A list, or one text with commas. A hint that cannot be read allows nothing."""
    if (hint := _metadata(message, _SUBSET_HINT, f"{DESTINATION}-subset")) is None:
        return None
    texts = [each.string_value for each in hint.list_value.values] or [hint.string_value]
    return frozenset(filter(None, (each.strip().lower() for text in texts for each in text.split(","))))


def _set_headers(mutation: Message, headers: Mapping[str, str]) -> None:
    for key, value in headers.items():
        option = mutation.set_headers.add(append_action=HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD)
        # Envoy reads only `raw_value`.
        option.header.key, option.header.raw_value = key, value.encode()


def _metadata(message: Message, namespace: str, key: str) -> Message | None:
    if not message.HasField("metadata_context"):
        return None
    found = message.metadata_context.filter_metadata.get(namespace)
    return None if found is None else found.fields.get(key)
