"""`serve` on files, as a real process."""

import json
import signal
import socket
import sys
from collections import Counter

import pytest
import trustme
import urllib3

from gpuledger.connect.files import DEMO_METRICS
from gpuledger.server.metrics import MAX_NAMESPACE_SERIES, MAX_WORKLOAD_SERIES, OTHER
from tests import builders as b
from tests.builders import GPU, node, pod
from tests.control_plane.admin import wait_for
from tests.serving import serving

DEMO = ("--demo", "--now", "2026-01-15T08:30:00Z")
STATES = ("allocated", "free", "unavailable", "unknown")
ONE_HELD = (node(), b.resource_slice("n1", b.gpus(2)), *b.user("p", "gpu-0"))


def busy(percent):
    return f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="GPU-0",Hostname="n1"}} {percent}\n'


def summed(samples, *labels):
    sums = Counter()
    for sample in samples:
        sums["/".join(sample.labels[label] for label in labels)] += sample.value
    return {key: round(value, 4) for key, value in sums.items() if value}


@pytest.fixture(scope="module")
def demo():
    with serving(*DEMO) as server:
        yield server


@pytest.fixture
def command(run):
    """A command's JSON for the demo, with the readings that `serve --demo` has."""
    return lambda *words: json.loads(run(*words, *DEMO, "--metrics", DEMO_METRICS, "-o", "json").stdout)


class TestMetrics:
    def test_cards_agree_with_report(self, demo, command):
        rows = command("report")["rows"]
        expected = {f"{r['vendor']}/{r['name']}/{state}": r[state] for r in rows for state in STATES if r[state]}
        assert len(rows) > 1
        assert summed(demo.metrics()["gpuledger_gpus"], "vendor", "model", "state") == expected

    @pytest.mark.parametrize("column", ["allocated", "pending"])
    def test_workloads_agree_with_report(self, column, demo, command):
        rows = command("report", "--by", "workload")["rows"]
        expected = {f"{row['kind']}/{row['name']}": row[column] for row in rows if row[column]}
        samples = demo.metrics()[f"gpuledger_{column}_gpus"]
        assert expected
        assert summed(samples, "workload_kind", "workload_namespace", "workload") == expected

    def test_findings_agree_with_check(self, demo, command):
        findings, metrics = command("check")["findings"], demo.metrics()
        assert summed(metrics["gpuledger_findings"], "code") == Counter(each["code"] for each in findings)
        idle = [each["object"] for each in findings if each["code"] == "idle-gpu"]
        assert list(summed(metrics["gpuledger_idle_gpus"], "workload_namespace", "workload")) == idle != []
        assert [metrics[f"gpuledger_{name}"][0].value for name in ("complete", "stale")] == [1, 0]

    def test_series_are_bounded_and_still_add_up(self, save):
        count = MAX_WORKLOAD_SERIES + MAX_NAMESPACE_SERIES + 50
        pods = [pod("p", f"n{at // 8}", {GPU: 1}, namespace=f"team-{at}") for at in range(count)]
        nodes = [node(f"n{at}", {GPU: 8}) for at in range(count // 8 + 1)]
        with serving("-f", save([*nodes, *pods])) as server:
            samples = server.metrics()["gpuledger_allocated_gpus"]
        assert len(samples) == MAX_WORKLOAD_SERIES + MAX_NAMESPACE_SERIES + 1
        assert (sum(each.value for each in samples), summed(samples, "workload_namespace")[OTHER]) == (count, 50)

    def test_a_name_cannot_forge_a_series(self, save):
        name = 'x"} 1\ngpuledger_stale{a="\\'
        holder = pod("p", limits={GPU: 1}, metadata=b.owned_by("Job", name))
        with serving("-f", save([node(units={GPU: 1}), holder])) as server:
            metrics = server.metrics()
        assert summed(metrics["gpuledger_allocated_gpus"], "workload") == {name: 1}
        assert [each.value for each in metrics["gpuledger_stale"]] == [0]


class TestApi:
    @pytest.mark.parametrize(
        "path, words",
        [
            ("report", "report"),
            ("report?by=device", "report --by device"),
            ("report?by=pod&namespace=serving", "report --by pod -n serving"),
            ("report?by=node&selector=nvidia.com/gpu.product", "report --by node -l nvidia.com/gpu.product"),
            ("check", "check"),
            ("who/h100-1", "who h100-1"),
            ("who/h100-1?gpu=gpu-4", "who h100-1 gpu-4"),
            ("why", "why"),
            ("why/research/pretrain-m4v8c", "why research/pretrain-m4v8c"),
        ],
    )
    def test_it_gives_the_commands_json(self, path, words, demo, command):
        assert demo.api(path) == command(*words.split()) | {"stale": False}

    @pytest.mark.parametrize("name", ["size", "fit"])
    def test_a_manifest_is_posted(self, name, demo, command, save):
        manifest = save([b.deployment(2, {GPU: 1})])
        assert demo.api(name, "POST", body=manifest.read_bytes()) == command(name, manifest) | {"stale": False}

    def test_it_lists_its_routes(self, demo):
        assert {"GET /api/v1/who/{node}", "POST /api/v1/fit"} < set(demo.api("")["routes"])

    @pytest.mark.parametrize(
        "path, body, status, cause",
        [
            ("report?by=colour", None, 400, "cannot group by 'colour'"),
            ("report?selector=((", None, 400, "is not a label selector"),
            ("report?telemetry=1", None, 400, "unknown parameter telemetry; this takes by, namespace, selector"),
            ("who/nowhere", None, 400, "there is no node nowhere"),
            ("who/h100-1?gpu=gpu-99", None, 400, "gpu-99"),
            ("why/ml/absent", None, 400, "there is no unfinished pod ml/absent"),
            ("nothing", None, 404, "/api/v1/ lists them"),
            ("fit", None, 405, "use POST"),
            ("report", b"{}", 405, "use GET"),
            ("fit", b"", 400, "the request"),
            ("fit", b"{not json", 400, "the request"),
            ("size", b"\xff\x00\xfe", 400, "the request"),
            pytest.param("size", b" " * (2**20 + 1), 413, "limit of 1 MiB", id="too large"),
        ],
    )
    def test_a_bad_request_gets_a_clear_error(self, path, body, status, cause, demo):
        response = demo.ask(f"/api/v1/{path}", "GET" if body is None else "POST", body=body)
        assert response.status == status
        assert cause in response.json()["error"]
        assert "Traceback" not in demo.log


class TestTelemetry:
    def test_it_is_read_again_and_a_lost_source_is_a_warning(self, save):
        page = save(busy(80), "gpu.prom")
        with serving("-f", save(ONE_HELD), "--metrics", page, "--scrape-interval", "50ms") as server:
            assert server.api("report?by=pod")["rows"][0]["utilization"] == 0.8
            save(busy(0), "next.prom").replace(page)
            wait_for(lambda: summed(server.metrics()["gpuledger_idle_gpus"], "workload") == {"p": 1}, "an idle card")
            page.unlink()
            assert "gpu.prom" in wait_for(lambda: server.api("report")["warnings"], "a warning")[0]
            save(busy(30), "next.prom").replace(page)
            wait_for(lambda: server.api("report?by=pod")["rows"][0]["utilization"] == 0.3, "readings to return")

    def test_a_silent_exporter_holds_up_no_request(self, save):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            url = f"http://127.0.0.1:{silent.getsockname()[1]}/metrics"
            with serving("-f", save(ONE_HELD), "--metrics", url, "--metrics", save(busy(80), "gpu.prom")) as server:
                assert server.api("report?by=pod")["rows"][0]["utilization"] == 0.8
                server.process.terminate()
                assert server.process.wait(timeout=30) == 0


class TestAccess:
    def test_probes(self, demo):
        assert [(r.status, r.data) for r in map(demo.ask, ("/healthz", "/readyz"))] == [(200, b"ok\n")] * 2

    def test_the_default_address_is_loopback(self):
        # Whether it listens there or finds the port taken, it names the address.
        with serving("--demo", listen=None) as server:
            assert "127.0.0.1:9477" in server.log

    def test_a_port_alone_is_on_loopback(self):
        with serving("--demo", listen=":0") as server:
            assert server.url.startswith("http://127.0.0.1:")

    @pytest.mark.parametrize(
        "host, status", [("localhost:1", 200), ("[::1]:1", 200), ("example.invalid", 421), ("[:x", 421)]
    )
    def test_without_a_token_only_loopback_names_are_answered(self, host, status, demo):
        assert demo.ask("/api/v1/report", headers={"Host": host}).status == status

    def test_token(self, save):
        token_file = save("first\n", "token")
        with serving("--demo", "--token-file", token_file) as server:

            def status(authorization, path="/metrics"):
                return server.ask(path, headers={"Authorization": authorization} if authorization else {}).status

            assert {status("", path) for path in ("/", "/metrics", "/api/v1/", "/api/v1/fleet", "/absent")} == {401}
            assert {status(each) for each in ("Bearer", "Bearer firs", "first", "Basic !", "Bearer \xe9")} == {401}
            assert {status("", path) for path in ("/healthz", "/readyz")} == {200}
            assert status("Bearer first") == 200
            assert server.ask("/", headers=urllib3.make_headers(basic_auth="anyone:first")).status == 200
            token_file.write_text("second")
            assert (status("Bearer first"), status("Bearer second")) == (401, 200)
            token_file.write_text("")
            assert (status(""), status("Bearer second")) == (503, 503)
            assert not any(word in server.log for word in ("first", "second", "Traceback"))

    def test_tls(self, save):
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        cert, key = save(issued.cert_chain_pems[0].bytes(), "cert"), save(issued.private_key_pem.bytes(), "key")
        ca_file = save(authority.cert_pem.bytes(), "ca")
        with serving("--demo", "--tls-cert", cert, "--tls-key", key, ca_file=ca_file) as server:
            assert server.url.startswith("https://")
            with pytest.raises(urllib3.exceptions.ProtocolError):
                urllib3.request("GET", server.url.replace("https", "http"), retries=False)
            assert server.api("report")["totals"]["gpus"] > 0


class TestStartAndEnd:
    @pytest.mark.parametrize(
        "words, cause",
        [
            (["--listen", "localhost"], "is not HOST:PORT"),
            (["--listen", "127.0.0.1:70000"], "is not HOST:PORT"),
            (["--token-file", "absent"], "absent: No such file"),
            (["--tls-key", "absent"], "--tls-cert and --tls-key"),
            (["--metrics", "absent.prom"], "absent.prom: No such file"),
            (["--scrape-interval", "0s"], "is not a length of time"),
        ],
    )
    def test_bad_options(self, words, cause):
        with serving("--demo", *words) as server:
            assert server.process.wait(timeout=30) == 2
            assert cause in server.log

    def test_a_port_in_use(self, demo):
        address = demo.url.removeprefix("http://")
        with serving("--demo", listen=address) as server:
            assert server.process.wait(timeout=30) == 2
            assert f"cannot listen on {address}: Address already in use" in server.log

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
    def test_a_signal_ends_it_cleanly_with_a_connection_open(self, number):
        with serving("--demo") as server:
            assert server.ask("/metrics").status == 200
            server.process.send_signal(number)
            assert server.process.wait(timeout=30) == 0
            assert [line.split()[2] for line in server.log.splitlines()] == ["counted", "listening", "stopped"]

    def test_it_exits_if_it_cannot_apply_an_event(self):
        broken = (
            "from gpuledger.cli import main; from gpuledger.runtime.worker import Worker;"
            "Worker._update = lambda self: 1 / 0; main()"
        )
        with serving("--demo", program=(sys.executable, "-c", broken)) as server:
            assert server.process.wait(timeout=30) == 70
            assert "ZeroDivisionError" in server.log


def test_a_question_that_never_ends_delays_neither_metrics_nor_probes():
    patched = (
        "import sys, threading, gpuledger.cli, gpuledger.server.questions as questions\n"
        "questions.what_if = lambda *_, **__: (print('asked', flush=True), threading.Event().wait())\n"
        "gpuledger.cli.main()"
    )
    with serving(*DEMO, program=(sys.executable, "-c", patched)) as server:
        before = server.metrics()["gpuledger_gpus"]
        with pytest.raises(urllib3.exceptions.ReadTimeoutError):
            server.ask("/api/v1/what-if?drain=h100-1", timeout=0.1)
        wait_for(lambda: "asked" in server.log, "the question to begin")
        assert server.metrics()["gpuledger_gpus"] == before
        assert [server.ask(path).status for path in ("/healthz", "/readyz", "/api/v1/page")] == [200] * 3
