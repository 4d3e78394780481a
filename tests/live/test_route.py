"""An InferencePool on the real control plane, the router under the chart's role, and a real Envoy."""

import json
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.builders import GPU, claim, gpus, node, nvidia_class, resource_slice, taint
from tests.control_plane.admin import ApiError, wait_for
from tests.control_plane.chart import as_installed
from tests.control_plane.envoy import Envoy
from tests.control_plane.exporter import Exporter, Gpu
from tests.control_plane.model_server import ModelServer
from tests.control_plane.relay import relay, status
from tests.router.builders import (
    config,
    figure,
    gpu_scorer,
    objective,
    plugin,
    pool,
    profiles,
    rewrite,
    routing,
    server_pod,
)

CRDS = [
    yaml.safe_load(path.read_text()) for path in sorted(Path(__file__).parents[2].glob("chart/files/crds/inference*"))
]
NODE_IP = "127.0.7.100"


@pytest.fixture(scope="module")
def role(plane):
    plane.admin.install(*CRDS)
    yield ["--kubeconfig", as_installed(plane, "route")]
    plane.admin.uninstall(*CRDS)


@pytest.fixture
def site(role, admin):
    """Three servers on one node, each with a GPU through DRA. The exporter's series name no pod."""
    with ExitStack() as stack:
        first = stack.enter_context(ModelServer("127.0.7.1"))
        servers = [first, *(stack.enter_context(ModelServer(f"127.0.7.{n}", first.port)) for n in (2, 3))]
        cards = [Gpu(f"GPU-{n}", percent) for n, percent in enumerate((10, 50, 60, 100))]
        exporter = stack.enter_context(Exporter(NODE_IP, gpus=cards, node="dcgm-exporter-x7k2p"))
        pods = [
            server_pod(f"llama-{n}", each.host, node_ip=NODE_IP, claims=[f"gpu-{n}"]) for n, each in enumerate(servers)
        ]
        claims = [claim(f"gpu-{n}", f"gpu-{n}") for n in range(3)]
        admin.create(node(), nvidia_class(), resource_slice(devices=gpus(4)), *claims, *pods, pool(ports=[first.port]))
        source = plugin("dcgm-data-source", port=exporter.port, useNodeAddress=True, interval="100ms")
        words = [*role, "--pool=ml/llama", "--config-text", config(source, gpu_scorer(), "queue-scorer")]
        yield SimpleNamespace(servers=servers, exporter=exporter, pods=pods, words=words)


@contextmanager
def traffic(envoy):
    """Clients that ask without pause. Yields the count of their statuses."""
    statuses, stopping = Counter(), threading.Event()

    def ask():
        while not stopping.wait(0.01):
            try:
                statuses[envoy.complete().status] += 1
            except Exception as error:
                statuses[repr(error)] += 1

    clients = [threading.Thread(target=ask) for _ in range(3)]
    for client in clients:
        client.start()
    try:
        yield statuses
    finally:
        stopping.set()
        for client in clients:
            client.join()


def goes_to(envoy, server):
    def is_so():
        return {envoy.complete().headers.get("x-served-by") for _ in range(5)} == {server.address}

    return wait_for(is_so, f"traffic to go to {server.address}")


def column(router, name):
    return [row[name] for row in router.api("route")["endpoints"]]


def test_traffic_leaves_a_hot_gpu_and_a_failed_one(site, admin):
    cards = site.exporter.gpus
    with routing(*site.words) as router, Envoy(router.grpc_port) as envoy, traffic(envoy) as statuses:
        goes_to(envoy, site.servers[0])
        wait_for(lambda: column(router, "gpuUtilization") == [0.1, 0.5, 0.6], "each pod to have its own card's figure")
        cards[0].percent = 95
        goes_to(envoy, site.servers[1])
        cards[1].xid = 79
        goes_to(envoy, site.servers[2])

        devices = gpus(4)
        devices[2]["taints"] = [taint("gpu.nvidia.com/xid")]
        admin.patch(resource_slice(), {"spec": {"devices": devices}})
        goes_to(envoy, site.servers[0])
        assert figure(router, "endpoints", state="failed_gpu") == 2
        assert "no permission" not in router.log
    assert set(statuses) == {200}


def test_no_request_is_lost_when_a_pod_is_deleted_or_the_exporter_dies(site, admin):
    first, second, third = site.servers
    second.waiting = 1
    with routing(*site.words) as router, Envoy(router.grpc_port) as envoy:
        with traffic(envoy) as statuses:
            goes_to(envoy, first)
            first.flowing.clear()
            begun = envoy.complete(stream=True)
            admin.delete(site.pods[0])
            goes_to(envoy, third)
            first.flowing.set()
            assert begun.read().endswith(b"[DONE]\n\n")

            site.exporter.stop()
            wait_for(lambda: column(router, "gpuUtilization") == [None, None], "the readings to expire")
            second.waiting, third.waiting = 0, 1
            goes_to(envoy, second)
            assert "gives no readings: Connection refused" in router.log
            site.exporter.start()
            wait_for(lambda: column(router, "gpuUtilization") == [0.5, 0.6], "them to come back")
        assert set(statuses) == {200}
        wait_for(lambda: figure(router, "in_flight_requests") == 0, "no request to be in flight")
        assert figure(router, "endpoint_picks_total", target_pod="llama-0") == 0


def test_a_pool_from_nothing_to_one_pod_and_back(role, admin):
    def unserved():
        return figure(router, "no_endpoint_requests_total", pool_namespace="ml", pool="llama", model_name="llama")

    admin.namespace("ml")
    with (
        ModelServer("127.0.7.1", waiting=9) as server,
        routing(*role, "--pool-name=llama", "--pool-namespace=ml") as router,
        Envoy(router.grpc_port) as envoy,
    ):
        assert (router.ask("/readyz").status, router.ask("/healthz").status) == (503, 200)
        assert "there is no InferencePool ml/llama" in router.log
        admin.create(pool(ports=[server.port]), objective("batch", -1), objective("other", -1, of="mistral"))
        wait_for(lambda: router.ask("/readyz").status == 200, "the pool to be seen")
        assert (envoy.complete().status, unserved()) == (503, 1)

        # On no node, so that the stand-in kubelet leaves it unready.
        admin.create(pod := server_pod("llama-0", server.host, on=None, ready=False))
        wait_for(lambda: column(router, "reason") == ["not Ready"], "the pod to be seen")
        assert (envoy.complete().status, unserved(), server.scrapes) == (503, 2, 0)
        admin.patch(pod, {"status": server_pod("llama-0", server.host)["status"]}, "/status")
        goes_to(envoy, server)
        wait_for(lambda: envoy.complete(headers={"x-gateway-inference-objective": "batch"}).status == 429, "shedding")
        assert envoy.complete(headers={"x-llm-d-inference-objective": "other"}).status == 200

        admin.delete(pool())
        wait_for(lambda: router.ask("/readyz").status == 503, "the pool to go")
        assert envoy.complete().status == 503


def test_a_request_is_served_by_a_pod_that_turned_ready_while_the_routers_watch_was_broken(role, admin, plane):
    is_away, is_back = threading.Event(), threading.Event()

    def intercept(path):
        if "/pods" in path and "watch=" in path and not is_back.is_set():
            is_away.set()
        return "/pods" in path and is_away.is_set() and not is_back.is_set() and status(500)

    with ModelServer("127.0.7.1") as server, relay(plane, intercept) as kubeconfig:
        admin.create(pool(ports=[server.port]), pod := server_pod("llama-0", server.host, on=None, ready=False))
        with routing("--kubeconfig", kubeconfig, "--pool=ml/llama") as router, Envoy(router.grpc_port) as envoy:
            wait_for(lambda: figure(router, "stale") == 1, "the view to be stale")
            admin.patch(pod, {"status": server_pod("llama-0", server.host)["status"]}, "/status")
            threading.Timer(1.5, is_back.set).start()
            assert envoy.complete().status == 200


def test_stages_and_rewrites(role, admin):
    handler = plugin("disagg-profile-handler", deciders={"prefill": "always-disagg-pd-decider"})
    stages = profiles(decode=["decode-filter"], prefill=["prefill-filter"])
    settings = config(handler, "always-disagg-pd-decider", "decode-filter", "prefill-filter", **stages)
    with (
        ModelServer("127.0.7.1", model="llama-v2") as decode,
        ModelServer("127.0.7.2", decode.port) as prefill,
        ModelServer() as stranger,
    ):
        roles = {"decode": decode, "prefill": prefill}
        pods = [server_pod(name, each.host, labels={"llm-d.ai/role": name}) for name, each in roles.items()]
        admin.create(
            node(), *pods, pool(ports=[decode.port]), canary := rewrite("canary", (["llama"], {"llama-v2": 1}))
        )
        with (
            routing(*role, "--pool=ml/llama", "--config-text", settings) as router,
            Envoy(router.grpc_port, response_body_mode="FULL_DUPLEX_STREAMED") as duplex,
            Envoy(router.grpc_port, request_body_mode="BUFFERED", response_body_mode="STREAMED") as buffered,
        ):
            for envoy in (duplex, buffered):
                assert envoy.complete(headers={"x-prefiller-host-port": stranger.address}).json()["model"] == "llama"
                headers, body = decode.received.pop()
                assert headers.get_all("x-prefiller-host-port") == [prefill.address]
                assert json.loads(body) == {"model": "llama-v2", "prompt": "Hello", "stream": False}
            assert figure(router, "llm_d_epp_disagg_decision_total", decision_type="prefill-decode") == 2
            admin.delete(canary)
            wait_for(lambda: duplex.complete().json()["model"] == "llama-v2", "the rewrite to end")


def test_once_with_a_selector_and_a_plugins_gpu(role, admin, run):
    cards = [Gpu("GPU-0", 30, "ml/llama-0"), Gpu("GPU-1", 99, "staging/llama-0"), Gpu("GPU-2", 80)]
    with ModelServer("127.0.7.1", waiting=2, engines=2) as server, Exporter(NODE_IP, gpus=cards) as exporter:
        twin = server_pod("llama-0", "127.0.7.2", limits={GPU: 1}, namespace="staging")
        admin.create(node(units={GPU: 3}), server_pod("llama-0", server.host, limits={GPU: 1}, node_ip=NODE_IP), twin)
        settings = config(plugin("dcgm-data-source", port=exporter.port, useNodeAddress=True), gpu_scorer())
        words = ["--endpoint-selector", "app in (llama)", "--endpoint-target-ports", server.port, "--pool-namespace=ml"]
        result = run("route", *role, *words, "--config-text", settings, "--once", "-o", "json")
    (row,) = json.loads(result.stdout)["endpoints"]
    assert (result.exit_code, result.stderr) == (0, "")
    assert (row["address"], row["gpuUtilization"], row["waiting"], row["score"]) == (server.address, 0.3, 4, 0.7)


def test_a_user_who_cannot_list_pods_is_told_at_the_start(role, admin, plane, run):
    with relay(plane, lambda path: "/pods" in path and status(403)) as kubeconfig:
        result = run("route", "--pool=ml/llama", "--once", "--kubeconfig", kubeconfig)
    assert (result.exit_code, "no permission to list pods in ml" in result.stderr) == (3, True)


def test_routing_outlasts_the_api_server(site, plane):
    with (
        plane.another_api_server() as kubeconfig,
        routing("--kubeconfig", kubeconfig, *site.words[2:]) as router,
        Envoy(router.grpc_port) as envoy,
    ):
        plane.kill("another-api")
        wait_for(lambda: figure(router, "stale") == 1, "the view to be stale")
        site.exporter.gpus[0].percent = 100
        goes_to(envoy, site.servers[1])
        assert router.ask("/readyz").status == 200


@pytest.mark.parametrize("bad", [pool(ports=[]), pool(ports=[80, 80]), pool(ports=[70000]), pool(labels={})])
def test_our_crd_refuses_a_pool_that_could_not_be_served(bad, role, admin):
    with pytest.raises(ApiError, match="422"):
        admin.create(bad)


@pytest.mark.shared
def test_upstreams_crd(role, admin, upstream, live):
    admin.install(*upstream("crds/inference.networking.k8s.io_inferencepools.yaml"))
    try:
        with ModelServer("127.0.7.1") as server:
            admin.create(pool(ports=[server.port]), server_pod("llama-0", server.host))
            assert live("route", "--pool=ml/llama", "--once")["destination"] == server.address
    finally:
        admin.install(*CRDS)
