"""HTTP client, real Envoy, the router as a process, and stand-in servers."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.control_plane.admin import wait_for
from tests.control_plane.envoy import Envoy
from tests.control_plane.model_server import ModelServer
from tests.router.builders import config, figure, plugin, routing
from tests.serving import serving

DUPLEX = "FULL_DUPLEX_STREAMED"
MODES = {
    "duplex": {"response_body_mode": DUPLEX},
    "duplex-request": {},
    "buffered": {"request_body_mode": "BUFFERED", "response_body_mode": "STREAMED"},
    "partial": {"request_body_mode": "BUFFERED_PARTIAL"},
    "streamed": {"request_body_mode": "STREAMED"},
    "headers": {"request_body_mode": "NONE"},
}
SEES_BODIES = ("duplex", "duplex-request", "buffered", "partial")
LIMIT = 24 * 2**20


@pytest.fixture(scope="module")
def servers():
    """An idle one, a busy one, and one that is not in the pool."""
    with ModelServer() as idle, ModelServer(waiting=50, kv_usage=0.99) as busy, ModelServer() as stranger:
        yield idle, busy, stranger


@pytest.fixture(scope="module")
def router(servers):
    words = ["--max-body-size", str(LIMIT), "--objective", "batch=-1", "--metrics-staleness-threshold", "60s"]
    with routing(*words, "--config-text", config("queue-scorer"), servers=servers[:2], tls=True) as running:
        wait_for(lambda: figure(running, "endpoints", state="ready") == 2, "both to be read")
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def envoys(router):
    with ExitStack() as stack:
        yield {name: stack.enter_context(Envoy(router.grpc_port, tls=True, **modes)) for name, modes in MODES.items()}


def every_mode(names=tuple(MODES)):
    return pytest.mark.parametrize("mode", names)


def settles(router):
    wait_for(lambda: figure(router, "in_flight_requests") == 0, "no request to be in flight")
    return figure(router, "endpoint_in_flight_requests") == 0


def chunked(envoy, *chunks, path="/v1/completions", headers=""):
    """A connection on which a request has begun."""
    client = socket.create_connection(("127.0.0.1", envoy.port), timeout=60)
    client.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\n{headers}Transfer-Encoding: chunked\r\n\r\n".encode())
    for chunk in chunks:
        client.sendall(b"%x\r\n%s\r\n" % (len(chunk), chunk))
    return client


def health(port, service, channel=None):
    with channel or grpc.insecure_channel(f"127.0.0.1:{port}") as opened:
        answer = health_pb2_grpc.HealthStub(opened).Check(health_pb2.HealthCheckRequest(service=service), timeout=60)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


@every_mode()
@pytest.mark.parametrize("size", [0, 61_970, 900_000])
def test_a_body_reaches_the_idle_server_byte_for_byte(mode, size, envoys, servers, router):
    body = b'{ "prompt" : "\\u00e9\xc3\xa9%s",\r\n"model":"llama"}' % (b"0123456789" * (size // 10))
    response = envoys[mode].ask("POST", "/v1/completions", body)
    assert (response.status, response.headers["x-served-by"]) == (200, servers[0].address)
    assert response.json()["choices"] == [{"text": "ok"}]
    assert servers[0].received.pop()[1] == body
    assert settles(router)


def test_a_body_of_the_largest_size(envoys, servers):
    body = json.dumps({"model": "llama", "prompt": "x" * (LIMIT - 32)}).encode()
    assert len(body) == LIMIT
    assert envoys["duplex"].ask("POST", "/v1/completions", body).status == 200
    assert servers[0].received.pop()[1] == body


@pytest.mark.parametrize("says_so", [True, False])
def test_a_larger_one_is_refused(says_so, envoys):
    with socket.create_connection(("127.0.0.1", envoys["duplex"].port), timeout=60) as client:
        framing = (
            f"Content-Length: {LIMIT + 1}\r\n\r\n" if says_so else f"Transfer-Encoding: chunked\r\n\r\n{2**30:x}\r\n"
        )
        client.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{framing}".encode())
        client.sendall(b"" if says_so else b" " * (LIMIT + 1))
        assert client.recv(100).startswith(b"HTTP/1.1 413")


@every_mode()
def test_a_destination_from_the_client_is_never_used(mode, envoys, servers):
    idle, _, stranger = servers
    chosen = {"X-Gateway-Destination-Endpoint": stranger.address}
    assert envoys[mode].complete(headers=chosen).headers["x-served-by"] == idle.address
    assert idle.received.pop()[0].get_all("x-gateway-destination-endpoint") == [idle.address]
    assert envoys[mode].ask("GET", "/v1/models", headers=chosen).headers["x-served-by"] == idle.address
    with chunked(envoys[mode], headers=f"x-gateway-destination-endpoint: {stranger.address}\r\n" * 2) as client:
        client.sendall(b"0\r\nx-check: 1\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 ")
    assert not stranger.received


@every_mode()
def test_a_client_cannot_name_an_address_for_the_sidecar_to_dial(mode, envoys, servers):
    idle, _, stranger = servers
    names = ("X-Prefiller-Host-Port", "x-encoder-hosts-ports", "x-data-parallel-host-port")
    newer = ("x-llm-d-prefiller-host-port", "x-llm-d-encoder-hosts-ports", "x-llm-d-kv-cache-source-host-port")
    chosen = dict.fromkeys((*names, "x-kv-cache-source-host-port", *newer), stranger.address)
    for path, kind in (("/v1/completions", "application/json"), ("/v1/audio/transcriptions", "audio/wav")):
        assert envoys[mode].ask("POST", path, b'{"model": "llama"}', chosen | {"Content-Type": kind}).status == 200
        assert stranger.address not in idle.received.pop()[0].values()


@every_mode(SEES_BODIES)
@pytest.mark.parametrize("body", [b"{", b"[]", b'{"prompt": "hi"}', b'{"model": 7}', b"\xff", b'{"a":' + b"[" * 99_999])
def test_a_bad_body_gets_400(mode, body, envoys):
    response = envoys[mode].ask("POST", "/v1/chat/completions?x=1", body)
    assert (response.status, response.json()["error"]["type"]) == (400, "bad_request")


@every_mode()
def test_an_upload_passes_unread(mode, envoys, servers):
    body = bytes(range(256)) * 1000
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert envoys[mode].ask("POST", "/v1/audio/transcriptions", body, headers).status == 200
    assert servers[0].received.pop()[1] == body


@every_mode()
def test_a_request_that_ends_in_trailers(mode, envoys, servers):
    with chunked(envoys[mode], b'{"model": ', b'"llama"}') as client:
        client.sendall(b"0\r\nx-check: 1\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 200")
    assert servers[0].received.pop()[1] == b'{"model": "llama"}'


@every_mode()
def test_the_subset_hint_limits_the_choice(mode, envoys, servers):
    _, busy, stranger = servers
    response = envoys[mode].complete(headers={"x-subset": f"{stranger.address}, {busy.address}"})
    assert response.headers["x-served-by"] == busy.address
    response = envoys[mode].complete(headers={"x-subset": stranger.address})
    assert (response.status, response.headers["x-llm-d-request-dropped-reason"]) == (503, "rejected-no-endpoints")


@every_mode()
def test_a_saturated_pool_sheds_only_low_priority(mode, envoys):
    response = envoys[mode].complete(headers={"x-llm-d-inference-objective": "batch"})
    assert (response.status, response.headers["x-llm-d-request-dropped-reason"]) == (429, "rejected-saturated")
    assert envoys[mode].complete(headers={"x-llm-d-inference-objective": "unheard-of"}).status == 200


@every_mode()
def test_tokens_stream_and_count_until_the_client_hangs_up(mode, envoys, servers, router):
    assert settles(router)
    servers[0].flowing.clear()
    try:
        kept, *dropped = [envoys[mode].complete(stream=True) for _ in range(4)]
        assert all(each.readline().startswith(b"data: ") for each in (kept, *dropped))
        assert figure(router, "endpoint_in_flight_requests", target_pod=servers[0].address) == 4
        for each in dropped:
            each.close()
        wait_for(lambda: figure(router, "in_flight_requests") == 1, "three to be released")
    finally:
        servers[0].flowing.set()
    assert kept.read().endswith(b'"4"}]}\n\ndata: [DONE]\n\n')
    assert settles(router)


def test_clients_that_leave_in_the_middle_of_a_body_leave_nothing_behind(envoys, router):
    for mode in MODES:
        chunked(envoys[mode], b'{"model": ').close()
        assert envoys[mode].complete().status == 200
    assert settles(router)


def test_many_at_once_each_get_their_own_body_back(envoys, servers, router):
    prompts = [f"{number} " * (number * 97 % 30_000) for number in range(150)]
    servers[0].received.clear()
    with ThreadPoolExecutor(24) as pool:
        assert {each.status for each in pool.map(envoys["duplex"].complete, prompts)} == {200}
    assert sorted(json.loads(body)["prompt"] for _, body in servers[0].received) == sorted(prompts)
    assert settles(router)


def test_health(router):
    names = ("liveness", "readiness", "inference-extension", "envoy.service.ext_proc.v3.ExternalProcessor", "")
    assert all(health(router.health_port, name) for name in names)
    assert [router.ask(path).status for path in ("/healthz", "/readyz")] == [200, 200]


def test_a_port_in_use_is_an_error(router, servers):
    words = ["--endpoint", servers[0].address, "--host=127.0.0.1", "--grpc-health-port=0", "--metrics-port=0"]
    with serving(*words, f"--grpc-port={router.grpc_port}", command="route", listen=None) as second:
        assert second.process.wait(60) == 2
        assert f"cannot listen on 127.0.0.1:{router.grpc_port}" in second.log


def test_a_server_that_dies_loses_no_request_where_there_are_fallbacks():
    settings = config("queue-scorer", plugin("max-score-picker", maxNumOfEndpoints=2))
    slow = ["--refresh-metrics-interval", "1h"]
    with (
        ModelServer() as best,
        ModelServer(waiting=1) as second,
        ModelServer(waiting=2) as third,
        routing("--config-text", settings, *slow, servers=(best, second, third)) as router,
        Envoy(router.grpc_port, servers=[third.address, best.address, second.address]) as envoy,
    ):
        assert envoy.complete().headers["x-served-by"] == best.address
        best.stop()
        assert [envoy.complete().headers["x-served-by"] for _ in range(5)] == [second.address] * 5
        assert second.received[0][0]["x-gateway-destination-endpoint"] == f"{best.address},{second.address}"


def test_a_conversation_stays_with_its_cache_until_that_server_is_gone():
    with (
        ModelServer() as one,
        ModelServer() as other,
        routing("--metrics-staleness-threshold=60s", servers=(one, other)) as router,
        Envoy(router.grpc_port) as envoy,
    ):
        wait_for(lambda: figure(router, "endpoints", state="ready") == 2, "both to be read")
        (first,) = {envoy.complete("Once upon a time. " * 50 * turn).headers["x-served-by"] for turn in range(1, 9)}
        gone, left = (one, other) if first == one.address else (other, one)
        gone.stop()
        wait_for(lambda: any(each["reason"] for each in router.api("route")["endpoints"]), "it to be left out")
        assert envoy.complete("Once upon a time. " * 500).headers["x-served-by"] == left.address


@every_mode(["duplex", "duplex-request"])
def test_draining_fails_readiness_and_loses_no_request(mode):
    with (
        ModelServer() as server,
        routing(servers=[server]) as router,
        Envoy(router.grpc_port, **MODES[mode]) as envoy,
    ):
        server.flowing.clear()
        begun = envoy.complete(stream=True)
        router.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not health(router.health_port, "readiness"), "readiness to fail")
        assert health(router.health_port, "liveness")
        assert envoy.complete().status == 200
        if mode == "duplex-request":
            # Its tokens do not pass through the router, so the response can outlive it.
            assert router.process.wait(60) == 0
        else:
            wait_for(lambda: "taking no more" in router.log, "new streams to be refused")
        server.flowing.set()
        assert begun.read().endswith(b"[DONE]\n\n")
        assert router.process.wait(60) == 0
        assert "Traceback" not in router.log


def test_a_certificate_from_a_folder_can_be_replaced(tmp_path, servers):
    def issue():
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_pem.write_to_path(tmp_path / "tls.key")
        certificate.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
        return grpc.ssl_channel_credentials(authority.cert_pem.bytes())

    def is_served(credentials):
        options = [("grpc.use_local_subchannel_pool", 1)]
        return health(None, "readiness", grpc.secure_channel(f"127.0.0.1:{router.grpc_port}", credentials, options))

    first = issue()
    with routing("--cert-path", tmp_path, "--health-checking", servers=servers[:1], tls=True) as router:
        assert is_served(first)
        (tmp_path / "tls.key").write_text("half written")
        assert is_served(first)
        assert is_served(issue())
