"""Messages in orders and shapes that the Envoy of the other tests does not send."""

import json
from collections import Counter
from itertools import pairwise

import pytest
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest

from gpuledger.router.config import parse_config_text
from gpuledger.router.endpoints import PoolMembers, listed_member
from gpuledger.router.protocol import BODY_MODES, Exchange, Messages
from gpuledger.router.replies import DESTINATION
from gpuledger.router.request_metrics import MAX_LABEL_SETS
from gpuledger.router.rewrites import Split
from gpuledger.router.state import Router
from tests.router.builders import config, plugin, router_of

ADDRESSES = ["127.0.1.1:8000", "127.0.1.1:8001", "[fd00::1]:8000"]
BODY = b'{"model": "llama"}'


def wire_with(addresses=ADDRESSES, limit=2**20, **options):
    router = Router(parse_config_text(config(plugin("random-picker", maxNumOfEndpoints=3)), ""), seed=1)
    router.follow(PoolMembers([listed_member(each) for each in addresses]))
    return Messages(router, limit, **options)


def headers(*, ends=False, mode=None, metadata=None, phase="request_headers", **values):
    values = {":path": "/v1/completions"} | {key.replace("_", "-"): value for key, value in values.items()}
    listed = [{"key": key, "raw_value": value.encode()} for key, value in values.items()]
    modes = {"protocol_config": {"request_body_mode": mode}} if mode else {}
    return hinted(
        ProcessingRequest(**{phase: {"headers": {"headers": listed}, "end_of_stream": ends}}, **modes), metadata
    )


def hinted(message, metadata):
    for namespace, fields in (metadata or {}).items():
        message.metadata_context.filter_metadata[namespace].update(fields)
    return message


def chunk(data, ends=True, phase="request_body"):
    return ProcessingRequest(**{phase: {"body": data, "end_of_stream": ends}})


def subset(hint):
    return {"envoy.lb.subset_hint": {f"{DESTINATION}-subset": hint}}


def talk(wire, *messages):
    exchange = Exchange(wire)
    return [reply for message in messages for reply in exchange.answer(message)]


def phases(replies):
    return [each.WhichOneof("response") for each in replies]


def outcome(reply):
    """A refusal's status, or the destinations, which must be the same in the header and the metadata."""
    if reply.HasField("immediate_response"):
        return reply.immediate_response.status.code
    (option,) = getattr(reply, reply.WhichOneof("response")).response.header_mutation.set_headers
    assert option.header.raw_value.decode() == reply.dynamic_metadata["envoy.lb"][option.header.key]
    return sorted(option.header.raw_value.decode().split(","))


@given(
    size=st.sampled_from([0, 61_968, 61_969, 200_000]), cuts=st.lists(st.integers(0, 200_000)), trailers=st.booleans()
)
def test_however_a_body_is_cut_it_comes_back_whole_and_in_order(size, cuts, trailers):
    body, wire = json.dumps({"model": "llama", "prompt": "x" * size}).encode(), wire_with()
    edges = [0, *sorted(cuts), None]
    chunks = [chunk(body[start:end], end is None and not trailers) for start, end in pairwise(edges)]
    replies = talk(wire, headers(), *chunks, *[ProcessingRequest(request_trailers={})] * trailers)
    parts = [
        each.request_body.response.body_mutation.streamed_response for each in replies[1 : len(replies) - trailers]
    ]
    assert phases(replies) == ["request_headers", *["request_body"] * len(parts), *["request_trailers"] * trailers]
    assert (outcome(replies[0]), b"".join(part.body for part in parts)) == (ADDRESSES, body)
    assert [part.end_of_stream for part in parts] == [False] * (len(parts) - 1) + [not trailers]
    assert max(len(part.body) for part in parts) <= 62_000
    assert wire.held_bytes == 0


@pytest.mark.parametrize(
    "hint, expected",
    [
        ([ADDRESSES[1], "127.0.9.9:80"], ADDRESSES[1:2]),
        (["127.0.1.1"], ADDRESSES[:2]),
        (["[FD00::1]:8000"], ADDRESSES[2:]),
        (["127.0.1.1:9"], 503),
        ([], 503),
        (7, 503),
    ],
)
def test_subset_hints(hint, expected):
    assert outcome(talk(wire_with(), headers(ends=True, metadata=subset(hint)))[0]) == expected
    assert outcome(talk(wire_with(), headers(metadata=subset(hint)), chunk(BODY))[0]) == expected
    assert outcome(talk(wire_with(), headers(), hinted(chunk(BODY), subset(hint)))[0]) == expected


def test_a_response_with_trailers():
    response = [headers(phase="response_headers"), chunk(b"token", False, "response_body")]
    replies = talk(wire_with(), headers(ends=True), *response, ProcessingRequest(response_trailers={}))
    assert phases(replies) == ["request_headers", "response_headers", "response_body", "response_trailers"]
    assert replies[2].response_body.response.body_mutation.streamed_response.body == b"token"


def test_the_count_moves_to_the_endpoint_that_served():
    exchange = Exchange(wire := wire_with())
    exchange.answer(headers(ends=True))
    for served in (*ADDRESSES, "127.0.9.9:80"):
        exchange.answer(headers(phase="response_headers", metadata={"envoy.lb": {f"{DESTINATION}-served": served}}))
    assert [each.in_flight for each in wire.router.endpoints] == [0, 0, 1]
    exchange.close()
    exchange.close()
    assert [wire.router.in_flight, *(each.in_flight for each in wire.router.endpoints)] == [0] * 4


@pytest.mark.parametrize(
    "first",
    [
        headers(upgrade="websocket"),
        headers(content_encoding="gzip"),
        headers(**{":path": "/vllm.Engine/Generate"}, content_type="application/grpc"),
        headers(mode="GRPC"),
    ],
)
def test_a_body_that_cannot_be_read_is_not_waited_for(first):
    routed, echoed = talk(wire_with(), first, chunk(b"\x00", ends=False))
    assert (outcome(routed), echoed.request_body.response.body_mutation.streamed_response.body) == (ADDRESSES, b"\x00")


def test_on_other_paths_json_need_not_name_a_model():
    first = headers(**{":path": "/tokenize"}, content_type="application/json; charset=utf-8")
    assert outcome(talk(wire_with(), first, chunk(b"{"))[0]) == ADDRESSES
    assert outcome(talk(empty := wire_with([]), first, chunk(BODY))[0]) == 503
    assert empty.router.unserved.counts["llama"] == 1


def test_a_partly_buffered_body_is_routed_unread():
    assert outcome(talk(wire_with(), headers(mode="BUFFERED_PARTIAL"), chunk(BODY[:5], ends=False))[1]) == ADDRESSES


def test_a_proxy_that_sends_only_headers_and_does_not_say_so():
    wire = wire_with([], assumed_mode=BODY_MODES["none"])
    assert outcome(talk(wire, headers(x_gateway_model_name="llama"))[0]) == 503
    assert wire.router.unserved.counts["llama"] == 1


def test_a_body_with_no_headers_is_refused():
    assert outcome(talk(wire_with(), chunk(BODY))[0]) == 500


def test_unfinished_bodies_cannot_take_all_memory():
    wire = wire_with(limit=100)
    exchanges = [Exchange(wire) for _ in range(17)]
    replies = [r for each in exchanges for m in (headers(), chunk(b" " * 100, ends=False)) for r in each.answer(m)]
    assert list(map(outcome, replies)) == [503]
    for each in exchanges:
        each.close()
    assert outcome(talk(wire, headers(), chunk(BODY))[0]) == ADDRESSES


def rewriting(models=("v2",), weights=None):
    wire = wire_with()
    wire.router.follow(wire.router.roster._replace(splits={"llama": Split("canary", models, weights)}))
    return wire


def streamed(replies, phase):
    return b"".join(getattr(each, phase).response.body_mutation.streamed_response.body for each in replies)


def test_a_rewrite_splits_by_weight_and_leaves_every_other_value_as_it_was():
    body, wire = b'{"prompt": "\\u00e9", "model": "llama", "seed": 1.0e400}', rewriting(("v1", "v2"), (3, 1))
    bodies = Counter(streamed(talk(wire, headers(), chunk(body)), "request_body") for _ in range(1000))
    expected = b'{"prompt":"\\u00e9","model":"v%d","seed":1.0e400}'
    assert bodies == {expected % 1: pytest.approx(750, abs=45), expected % 2: pytest.approx(250, abs=45)}


def test_a_header_rewrites_only_what_no_rule_does():
    first = headers(x_llm_d_model_name_rewrite="asked")
    for model, target in (("llama", "v2"), ("other", "asked")):
        replies = talk(rewriting(), first, chunk(json.dumps({"model": model}).encode()))
        assert json.loads(streamed(replies, "request_body")) == {"model": target}


@given(cuts=st.lists(st.integers(0, 90)), trailers=st.booleans())
def test_a_response_names_the_clients_model_however_it_is_cut(cuts, trailers):
    body = b'data: {"model":"v2","text":"\\"model\\":\\"v2\\""}\n\ndata: {"model": "v2", "a": "v2"}\n\n"mod'
    edges = pairwise([0, *sorted(cuts), None])
    response = [chunk(body[start:end], end is None and not trailers, "response_body") for start, end in edges]
    ending = [ProcessingRequest(response_trailers={})] if trailers else []
    replies = talk(rewriting(), headers(), chunk(BODY), headers(phase="response_headers"), *response, *ending)
    assert streamed(replies, "response_body") == body.replace(b'"v2",', b'"llama",')


def test_a_prompt_counts_until_the_first_chunk_or_else_to_the_end():
    router = router_of(config("token-load-scorer"), {})
    exchange, (endpoint,) = Exchange(Messages(router, 2**20)), router.endpoints
    for message in (headers(), chunk(b'{"model": "llama", "prompt": "%s"}' % (b"x" * 398))):
        exchange.answer(message)
    exchange.answer(headers(phase="response_headers"))
    assert endpoint.in_flight_tokens == 100
    exchange.answer(chunk(b"token", False, "response_body"))
    assert (endpoint.in_flight, endpoint.in_flight_tokens) == (1, 0)


def test_clients_cannot_fill_the_metrics_page():
    wire = wire_with()
    wire.router.unserved.trust(["llama"])
    for name in (*map(str, range(2 * MAX_LABEL_SETS)), "llama"):
        talk(wire, headers(x_llm_d_inference_fairness_id=name), chunk(json.dumps({"model": name}).encode()))
    (family,) = wire.meter.total.collect()
    totals = {each.labels["model_name"]: each.value for each in family.samples if each.name.endswith("_total")}
    assert (len(totals), totals["(other)"], totals["llama"]) == (MAX_LABEL_SETS + 2, MAX_LABEL_SETS, 1)


def test_a_rewrite_that_cannot_be_applied_is_reported(caplog):
    assert outcome(talk(rewriting(), headers(mode="STREAMED"))[0]) == ADDRESSES
    assert "InferenceModelRewrite was not applied" in caplog.text


def test_the_series_of_a_tenant_that_has_left_are_dropped(monkeypatch):
    wire = wire_with()
    exchange = Exchange(wire)
    for message in (headers(x_llm_d_inference_fairness_id="gone"), chunk(BODY)):
        exchange.answer(message)
    monkeypatch.setattr("time.monotonic", lambda: 1e12)
    for is_there in (True, False):
        wire.meter.forget_unused()
        assert (b"gone" in generate_latest(wire.meter.registry)) == is_there
        exchange.close()


def test_a_conditional_request_goes_on_only_where_no_prefill_stage_is_needed():
    def answer(router, **values):
        body = json.dumps({"model": "llama", "prompt": "a" * 1024}).encode()
        return outcome(talk(Messages(router, 2**20), headers(**values), chunk(body))[0])

    served = ["127.0.1.1:8000"]
    router = router_of(config(plugin("prefix-based-pd-decider", nonCachedTokens=128)), {})
    assert [answer(router, prefer=each) for each in ("if-available", "wait=1, If-Available; x")] == [412, 412]
    assert (router.in_flight, router.config.warnings) == (0, [])
    assert [answer(router, prefer=each) for each in ("respond-async", "if-available")] == [served, served]
    router = router_of(config("prefix-cache-scorer"), {})
    assert [answer(router), answer(router, prefer="if-available")] == [served, 412]


@pytest.mark.parametrize("prefix", ["x-", "x-llm-d-"])
def test_a_client_cannot_name_an_address_for_the_sidecar_to_dial(prefix):
    (reply,) = talk(wire_with(), headers(ends=True))
    names = ("prefiller-host-port", "encoder-hosts-ports", "kv-cache-source-host-port")
    assert {prefix + each for each in names} <= set(reply.request_headers.response.header_mutation.remove_headers)
