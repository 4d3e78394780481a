"""Scraping real sockets, with no cluster and no gRPC."""

import asyncio
import json
import ssl
import threading
from contextlib import closing

import pytest
import trustme
import uvloop

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.meta import Ref
from gpuledger.router.config import parse_config_text
from gpuledger.router.endpoints import PoolMember, PoolMembers
from gpuledger.router.fetching import Fetcher
from gpuledger.router.pages import Location, Timing
from gpuledger.router.running import Setup
from gpuledger.router.state import Router
from gpuledger.router.watch import Watch
from gpuledger.telemetry.scanner import find, scan
from tests.control_plane.exporter import Exporter, Gpu
from tests.control_plane.model_server import ModelServer
from tests.control_plane.stand_in import StandIn, series
from tests.router.builders import config, gpu_scorer, plugin

HOST = "127.0.0.1"
UTIL = "DCGM_FI_DEV_GPU_UTIL"


class Page(StandIn):
    def __init__(self, text="", status=200, headers=None):
        super().__init__()
        self.reply = text.encode(), status, headers

    def get(self, exchange):
        exchange.answer(*self.reply)


def gpu_plan(exporter, *names, node_ip="127.0.2.1", **parameters):
    """After one round. The pods have the exporter's address, unless it is their node's."""
    source = plugin("dcgm-data-source", port=exporter.port, interval="1h", **parameters)
    layer = json.loads(config(source))["dataLayer"] | {"injectDefaults": False}
    router = Router(parse_config_text(config(source, gpu_scorer(), dataLayer=layer), ""))
    members = [
        PoolMember(Ref("ml", name), HOST, 8000 + at, node="n1", node_ip=node_ip) for at, name in enumerate(names)
    ]
    watch = Watch(PoolMembers(members), None, Catalog(), with_gpus=False)
    plan = asyncio.run(Setup(Ref("ml", "llama"), router, watch, Timing()).plan_once(""))
    return [row.gpu_utilization for row in plan.endpoints], " ".join(plan.warnings)


def test_a_nodes_page_is_fetched_once_for_all_its_pods():
    cards = [Gpu("GPU-0", 10, "ml/a"), Gpu("GPU-1", 20, "ml/b"), Gpu("GPU-2", 90, "staging/a"), Gpu("GPU-3", 99)]
    with Exporter(gpus=cards) as exporter:
        figures, warnings = gpu_plan(exporter, "a", "b", "c", node_ip=HOST, useNodeAddress=True)
    assert (figures, exporter.scrapes) == ([0.1, 0.2, None], 1)
    assert warnings == "ml/c: no fresh reading of its GPUs"


def test_a_sidecars_unlabelled_gpus_are_its_pods():
    with Exporter(gpus=[Gpu("GPU-0", 10), Gpu("GPU-1", 40), Gpu("GPU-2", 90, "ml/b")]) as exporter:
        assert gpu_plan(exporter, "a")[0] == [0.4]
        # On the host's network, the pod's address leads to the node's exporter.
        assert gpu_plan(exporter, "a", node_ip=HOST)[0] == [None]


def test_a_pod_label_with_no_namespace():
    with Page(series(UTIL, {"gpu": 0, "pod": "a"}, 10) + series(UTIL, {"gpu": 1, "pod": "b"}, 90)) as page:
        assert gpu_plan(page, "a")[0] == [0.1]


@pytest.mark.parametrize(
    "page, cause",
    [
        (Page("go_goroutines 8\n"), "no GPU metric"),
        (Page(f"# TYPE {UTIL} gauge\n"), "no GPU metric"),
        (Page(f'# TYPE {UTIL} counter\n{UTIL}{{gpu="0"}} 5\n'), "is a counter, not a gauge"),
        (Page(f'{UTIL}{{gpu="0"}} NaN\n'), "no sample is known to be of a GPU of ml/a"),
        (Page(f'{UTIL}{{gpu="0"}} 5 1000\n'), "no sample is known"),
        (Page(f'{UTIL}{{gpu="0" 5\n'), "malformed"),
        (Page("#" * 9 * 2**20), "larger than the limit"),
        (Page(status=500), "answered 500"),
        (Page(status=302, headers={"Location": "/elsewhere"}), "answered 302"),
    ],
)
def test_a_bad_page_is_an_error_and_never_0(page, cause):
    with page:
        figures, warnings = gpu_plan(page, "a")
    assert figures == [None]
    assert cause in warnings or "no answer within" in warnings


@pytest.fixture
def once(run):
    def plan(*servers, settings=None):
        words = [f"--endpoint={each.address}" for each in servers]
        return run("route", "--once", *words, "--config-text", settings or config("queue-scorer"), "-o", "json")

    return plan


def test_a_server_that_hangs_or_is_dead_holds_up_no_other(once):
    class Hanging(StandIn):
        def get(self, exchange):
            released.wait(60)

    released = threading.Event()
    with ModelServer(waiting=40) as good, Hanging() as hanging, ModelServer() as dead:
        dead.stop()
        result = once(hanging, dead, good)
        released.set()
    plan = json.loads(result.stdout)
    assert (plan["pick"], plan["complete"]) == (good.address, False)
    assert [(row["score"], row["reason"]) for row in plan["endpoints"][:2]] == [
        (0, ""),
        (None, "it refuses connections"),
    ]
    assert "no answer within 1 s" in result.stderr


class Raw(StandIn):
    """Answers with these very bytes, and closes."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def get(self, exchange):
        exchange.wfile.write(self.answer)
        exchange.close_connection = True


@pytest.mark.parametrize(
    "answer, expected",
    [
        (b"HTTP/1.0 200 OK\r\n\r\nup 1\n", b"up 1\n"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nup 1\n", b"up 1\n"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nup\r\n3\r\n 1\n\r\n0\r\n\r\n", b"up 1\n"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nup 1", "its answer was cut off"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nup 1\r\n", "its answer was cut off"),
        (b"SSH-2.0\r\n", "its answer is not HTTP/1.1"),
        (b"", "it closed the connection"),
    ],
)
def test_ways_to_answer_again_and_again(answer, expected):
    async def outcome(fetcher):
        try:
            return await fetcher.page()
        except ValueError as error:
            return str(error)

    async def outcomes():
        with closing(Fetcher(Location("http", HOST, server.port, "/metrics"), None)) as fetcher:
            return [await outcome(fetcher) for _ in range(20)]

    with Raw(answer) as server:
        assert set(uvloop.run(outcomes())) - {"no answer within 1 s"} == {expected}


def test_https(once, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(HOST).configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    authority.issue_cert("router").private_key_and_cert_chain_pem.write_to_path(own := str(tmp_path / "own.pem"))

    def read(**parameters):
        return once(server, settings=config(plugin("metrics-data-source", scheme="https", **parameters)))

    server = ModelServer().start(context)
    try:
        assert read(clientCertPath=own).stderr == ""
        assert read(clientCertPath=own, clientKeyPath=own, caCertPath=ca, insecureSkipVerify=False).stderr == ""
        assert "certificate verify failed" in read(clientCertPath=own, insecureSkipVerify=False).stderr
        assert read(caCertPath=str(tmp_path / "absent")).exit_code == 2
    finally:
        server.stop()


def test_a_host_name_is_no_endpoint(run):
    result = run("route", "--once", "--endpoint", "localhost:8000")
    assert (result.exit_code, "is not IP:PORT" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "page",
    [
        "up 1",
        'up{a="b"} 1\r\nup_to 2\r\nup\t4 5\r\n',
        "\nsetup 1\nup_to 1\n# up 3\nup 2\n",
        "",
        'up{a="} 1"} 2e3\nup{a="b"} 1 # {trace="x"} 7\nup{a="c"} 1 5\n',
    ],
)
def test_finding_one_metric_agrees_with_scanning(page):
    assert find(page.encode(), "up") == list(scan(page, "up".__eq__))
