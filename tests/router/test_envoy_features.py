"""Stages, queues and the precise index, with a real Envoy, the router as a process, and stand-in servers."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from urllib3.exceptions import ProtocolError

from tests.control_plane.admin import wait_for
from tests.control_plane.envoy import Envoy
from tests.control_plane.kv_publisher import KvPublisher, batch, stored
from tests.control_plane.model_server import ModelServer
from tests.router.builders import config, figure, plugin, queueing, routing
from tests.router.test_envoy import MODES, chunked, settles

QUEUE = "llm_d_epp_flow_control_queue_size"
ONE_SLOT = plugin("concurrency-detector", "slots", maxConcurrency=1)


def one_at_a_time(**section):
    return queueing(ONE_SLOT, saturationDetector={"pluginRef": "slots"}, **section)


def queued(router, count):
    wait_for(lambda: figure(router, QUEUE) == count, f"{count} to be waiting")


@pytest.fixture(scope="module")
def slot():
    words = ["--config-text", one_at_a_time(maxRequests=3), "--objective=high=5", "--objective=low=-1"]
    with ModelServer() as server, routing(*words, servers=[server]) as router:
        yield server, router
        assert "Traceback" not in router.log


@pytest.mark.parametrize("mode", ["duplex", "duplex-request", "buffered", "headers"])
def test_requests_wait_by_priority_and_those_past_the_limit_get_429(mode, slot):
    def ask(objective):
        return envoy.complete(objective, headers={"x-llm-d-inference-objective": objective})

    server, router = slot
    with Envoy(router.grpc_port, **MODES[mode]) as envoy, ThreadPoolExecutor(4) as clients:
        server.flowing.clear()
        begun, waiting = envoy.complete(stream=True), []
        for objective in ("low", "low", "plain"):
            waiting.append(clients.submit(ask, objective))
            queued(router, len(waiting))
        refused = ask("low")
        assert (refused.status, refused.headers["x-llm-d-request-dropped-reason"]) == (429, "rejected-saturated")
        waiting.append(clients.submit(ask, "high"))
        assert waiting[1].result().status == 429
        server.received.clear()
        server.flowing.set()
        assert begun.read().endswith(b"[DONE]\n\n")
        assert [each.result().status for each in waiting] == [200, 429, 200, 200]
        assert [json.loads(body)["prompt"] for _, body in server.received] == ["high", "plain", "low"]
        assert settles(router)

        server.flowing.clear()
        begun = envoy.complete(stream=True)
        with chunked(envoy, b'{"model": "llama"}', b""):
            queued(router, 1)
        queued(router, 0)
        with chunked(envoy, b"RIFF", b"data", path="/v1/audio/transcriptions") as upload:
            upload.sendall(b"0\r\n\r\n")
            queued(router, 1)
            server.flowing.set()
            assert begun.read() and upload.recv(100).startswith(b"HTTP/1.1 200")
        assert (server.received.pop()[1], len(server.received)) == (b"RIFFdata", 4)
        assert settles(router)


@pytest.mark.parametrize("mode", ["duplex", "duplex-request"])
def test_a_low_priority_is_evicted_before_or_during_its_answer(mode):
    class Slow(ModelServer):
        def post(self, exchange):
            if "x-hold" in exchange.headers:
                self.flowing.wait(60)
            super().post(exchange)

    low, words = {"x-llm-d-inference-objective": "low"}, ["--config-text", one_at_a_time(enableEviction=True)]
    with (
        Slow() as server,
        routing(*words, "--objective=low=-1", servers=[server]) as router,
        Envoy(router.grpc_port, **MODES[mode]) as envoy,
        ThreadPoolExecutor(1) as clients,
    ):
        server.flowing.clear()
        held = clients.submit(envoy.complete, headers=low | {"x-hold": "1"})
        wait_for(lambda: figure(router, "in_flight_requests"), "it to be sent")
        assert envoy.complete().status == 200
        assert (held.result().status, held.result().headers["x-llm-d-request-dropped-reason"]) == (
            429,
            "evicted-priority",
        )
        begun = envoy.complete(headers=low, stream=True)
        assert begun.readline() and envoy.complete().status == 200
        with pytest.raises(ProtocolError):
            begun.read()
        server.flowing.set()
        assert settles(router) and "Traceback" not in router.log


def test_a_wait_ends_at_its_deadline_or_when_the_router_stops():
    bands = [{"priority": 5, "defaultRequestTTL": "0s"}]
    words = ["--config-text", one_at_a_time(defaultRequestTTL="50ms", priorityBands=bands), "--objective=high=5"]
    with (
        ModelServer() as server,
        routing(*words, "--drain-timeout=4s", servers=[server]) as router,
        Envoy(router.grpc_port, **MODES["duplex"]) as envoy,
        ThreadPoolExecutor(1) as clients,
    ):
        server.flowing.clear()
        begun, late = envoy.complete(stream=True), envoy.complete()
        assert (late.status, late.headers["x-llm-d-request-dropped-reason"]) == (429, "rejected-ttl-expired")
        patient = clients.submit(envoy.complete, headers={"x-llm-d-inference-objective": "high"})
        queued(router, 1)
        router.process.send_signal(signal.SIGINT)
        assert patient.result().headers["x-llm-d-request-dropped-reason"] == "rejected-shutting-down"
        server.flowing.set()
        begun.close()


@pytest.mark.parametrize("names_renderer", [True, False])
def test_a_prompt_goes_where_the_servers_events_say_that_it_is(names_renderer):
    with (
        ModelServer("127.0.9.1") as cold,
        ModelServer("127.0.9.2") as warm,
        KvPublisher("kv@warm@llama", warm.host) as events,
        # It only keeps the port on the other host.
        ModelServer(cold.host, events.port),
    ):
        settings = {"podDiscoveryConfig": {"socketPort": events.port}}
        plugins = [plugin("precise-prefix-cache-producer", kvEventsConfig=settings), "prefix-cache-scorer"]
        plugins += [plugin("token-producer", modelName="base", vllm={"url": cold.url})] if names_renderer else []
        with (
            routing("--config-text", config(*plugins), servers=[cold, warm]) as router,
            Envoy(router.grpc_port) as envoy,
        ):
            events.wait_for_subscriber()
            events.publish(batch(stored([1, 2], list(b"Once upon a time" * 2))))
            wait_for(lambda: figure(router, "llm_d_epp_prefix_indexer_size") == 2, "the event")
            assert {envoy.complete("Once upon a time" * 3).headers["x-served-by"] for _ in range(12)} == {warm.address}
            assert cold.rendered[0]["model"] == ("base" if names_renderer else "llama")
            assert json.loads(warm.received[0][1])["model"] == "llama"
            cold.can_render = warm.can_render = False
            assert [envoy.complete().status for _ in range(8)] == [200] * 8
            assert figure(router, "renders_total", outcome="error") >= 5
            assert "has no tokens from the renderer" in router.log


def test_the_flags_of_llm_ds_chart_and_its_metrics():
    flags = ["--zap-encoder", "json", "--v=2", "--tracing=false", "--metrics-endpoint-auth=false"]
    with (
        ModelServer(waiting=2, kv_usage=0.5) as server,
        routing(*flags, "--ha-enable-leader-election", servers=[server]) as router,
        Envoy(router.grpc_port, **MODES["duplex"]) as envoy,
    ):
        assert "every replica serves" in router.log
        assert envoy.complete(headers={"x-llm-d-inference-fairness-id": 'a"b'}).status == 200
        assert envoy.ask("POST", "/v1/completions", b"{").status == 400
        assert settles(router)
        labels = {"model_name": "llama", "target_model_name": "llama", "fairness_id": 'a"b', "priority": "0"}
        names = ("total", "running", "duration_seconds_count", "ttft_seconds_count", "input_tokens_sum")
        assert [figure(router, f"llm_d_epp_request_{name}", **labels) for name in names] == [1, 0, 1, 1, 1000]
        assert figure(router, "llm_d_epp_scheduler_e2e_duration_seconds_count") == 1
        assert figure(router, "llm_d_epp_plugin_duration_seconds_count", plugin_type="queue-scorer") == 1
        assert figure(router, "llm_d_epp_prefix_indexer_hit_ratio_bucket", le="0.0") == 1
        assert figure(router, "llm_d_epp_request_error_total", error_code="BadRequest") == 1
        names = ("ready_endpoints", "average_queue_size", "average_kv_cache_utilization", "per_endpoint_queue_size")
        wait_for(lambda: [figure(router, f"llm_d_epp_{name}") for name in names] == [1, 2, 0.5, 2], "a reading")
