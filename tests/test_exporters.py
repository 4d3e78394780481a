"""Pages over HTTP, from loopback stand-ins. A real API server refuses to proxy to a pod on loopback."""

import gzip
import json
import threading
from base64 import b64encode
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import pytest

from gpuledger.connect import scraping
from gpuledger.connect.transport import without_password
from gpuledger.errors import ClusterError
from tests import builders as b
from tests.builders import GPU, node, pod
from tests.control_plane.processes import free_port
from tests.control_plane.relay import serving

NODES = [node(name, {GPU: 1}, b.nvidia_labels()) for name in ("n1", "n2")]
NAMES = "/api/v1/label/__name__/values"
OK = b"HTTP/1.0 200 OK\r\n\r\n"


def page(host, percent):
    return f'DCGM_FI_DEV_GPU_UTIL{{UUID="GPU-{percent}",Hostname="{host}"}} {percent}\n'.encode()


def replying(body, status="200 OK", headers=""):
    return lambda write, _: write(f"HTTP/1.0 {status}\r\n{headers}\r\n".encode() + body)


def repeating(start, block, pause):
    def answer(write, done):
        write(start)
        while not done.wait(pause):
            write(block)

    return answer


# Each sends a reading of n2, if anything, that must not be used. name: (behaviour, part of the warning)
FAULTS = {
    "hangs up": (lambda *_: None, "connection broke"),
    "silent": (lambda _, done: done.wait(), "in time"),
    "trickles its headers": (repeating(b"HTTP/1.0 200 OK\r\nX: ", b"x", 0.05), "in time"),
    "trickles its body": (repeating(OK, page("n2", 1), 0.05), "in time"),
    "endless": (repeating(OK, page("n2", 1) + b"#" * 2**16 + b"\n", 0), "limit of 1 MiB"),
    "cut off": (replying(page("n2", 1), headers="Content-Length: 999\r\n"), "connection broke"),
    "error": (replying(page("n2", 1), "503 Unavailable"), "answered 503"),
    "login page": (replying(b"<html>Sign in</html>"), "not a page of Prometheus text"),
    "malformed": (replying(page("n2", 1) + page("n2", 2)[:30]), "line 2"),
}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(scraping, "PAGE_SECONDS", 2)
    monkeypatch.setattr(scraping, "MAX_PAGE_BYTES", 2**20)
    monkeypatch.setattr(scraping, "MAX_POD_PAGE_BYTES", 2**20)


@pytest.fixture
def requests():
    """The path and the Authorization header of each that was received."""
    return []


@pytest.fixture
def server(requests):
    """Start a server with a behaviour for each path."""
    done = threading.Event()
    with ExitStack() as stack:

        def start(routes):
            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    requests.append((self.path, self.headers["Authorization"]))
                    routes.get(urlsplit(self.path).path, replying(b"", "404 Not Found"))(self.wfile.write, done)

            return stack.enter_context(serving(Handler))

        yield start
        done.set()


@pytest.fixture
def by_node(run):
    def report(*words):
        result = run("report", "--by", "node", *words, "-o", "json")
        assert result.exit_code == 0, result.stderr
        data = json.loads(result.stdout)
        return {row["name"]: row["utilization"] for row in data["rows"]}, data["warnings"]

    return report


def exporter(name, on, owner="nvidia-dcgm-exporter", kind="DaemonSet", **options):
    return pod(name, on, namespace="gpu", metadata=b.owned_by(kind, owner), **options)


@pytest.fixture
def cluster(server, save):
    """The options for an API server with these pods, whose proxy leads to `pages`, by name and port."""

    def start(pods, pages):
        kinds = {"nodes": ("Node", NODES), "pods": ("Pod", pods)}
        resources = [{"name": n, "kind": k, "namespaced": k == "Pod", "verbs": ["list"]} for n, (k, _) in kinds.items()]
        documents = {"/api/v1": {"resources": resources}} | {
            f"/api/v1/{name}": {"metadata": {"resourceVersion": "1"}, "items": items}
            for name, (_, items) in kinds.items()
        }
        routes = {path: replying(json.dumps(document).encode()) for path, document in documents.items()}
        routes |= {f"/api/v1/namespaces/gpu/pods/{name}/proxy/metrics": each for name, each in pages.items()}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server(routes)}}],
            "users": [{"name": "test", "user": {}}],
        }
        return "--kubeconfig", save(json.dumps(config), "kubeconfig"), "--exporters"

    return start


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("route", ["url", "proxy"])
def test_a_bad_exporter_costs_only_its_own_readings(by_node, server, cluster, save, route):
    pages = {f"e{at}": behaviour for at, (behaviour, _) in enumerate(FAULTS.values())}
    pages["good"] = replying(page("n1", 80))
    if route == "url":
        url = server({f"/{name}": each for name, each in pages.items()})
        words = ["-f", save(NODES), *(f"--metrics={url}/{name}" for name in pages)]
    else:
        pods = [exporter(name, "n1" if name == "good" else "n2") for name in pages]
        words = cluster(pods, {f"{name}:9400": each for name, each in pages.items()})
    readings, warnings = by_node(*words)
    assert readings == {"n1": 0.8, "n2": None}
    assert len(warnings) == len(FAULTS)
    for at, (fault, (_, cause)) in enumerate(FAULTS.items()):
        assert any(f"/e{at} gave no readings" in each and cause in each for each in warnings), (fault, warnings)


@pytest.mark.usefixtures("impatient")
def test_a_dead_port_a_broken_url_and_a_gzip_bomb_cost_only_their_own(by_node, server, save):
    zipped = {"/good": page("n1", 80), "/bomb": page("n2", 1) + b"\n" * 2**23}
    url = server({k: replying(gzip.compress(v), headers="Content-Encoding: gzip\r\n") for k, v in zipped.items()})
    urls = [f"http://127.0.0.1:{free_port()}/", "http://[::1", f"{url}/bomb", f"{url}/good"]
    readings, warnings = by_node("-f", save(NODES), *(f"--metrics={each}" for each in urls))
    assert readings == {"n1": 0.8, "n2": None}
    causes = ["Connection refused", "that is not a valid address", "it is larger than the limit of 1 MiB"]
    assert [each.rpartition(": ")[2] for each in warnings] == causes


def test_more_stuck_exporters_than_threads_do_not_starve_the_rest(monkeypatch):
    monkeypatch.setattr(scraping, "PAGE_SECONDS", 0.5)
    done = threading.Event()
    try:
        found = dict(scraping.fetch_all({f"stuck-{at}": done.wait for at in range(40)} | {"good": lambda: b"page"}))
    finally:
        done.set()
    assert found.pop("good") == b"page"
    assert [type(each) for each in found.values()] == [ClusterError] * 40


def test_exporters_are_found_by_their_daemon_set_and_stand_for_their_node(by_node, cluster, requests):
    pods = [
        exporter("nvidia", "n1"),
        exporter("amd", "n2", "default-metrics-exporter"),
        exporter("intel-1", "n2", "intel-xpumanager"),
        exporter("intel-2", "n2", "xpumd"),
        exporter("starting", "n2", phase="Pending"),
        exporter("other", "n2", "node-exporter"),
        exporter("job", "n2", kind="Job"),
    ]
    readings, _ = by_node(*cluster(pods, {"nvidia:9400": replying(page("n2", 80))}))
    assert readings == {"n1": 0.8, "n2": None}
    proxied = sorted(path.split("/")[6] for path, _ in requests if "/proxy/" in path)
    assert proxied == ["amd:5000", "intel-1:29999", "intel-2:8080", "nvidia:9400"]


def test_a_refused_proxy_says_why(by_node, cluster):
    refusal = replying(json.dumps({"message": 'cannot get resource "pods/proxy"'}).encode(), "403 Forbidden")
    readings, (warning,) = by_node(*cluster([exporter("e", "n1")], {"e:9400": refusal}))
    assert readings == {"n1": None, "n2": None}
    assert "exporter gpu/e" in warning and "pods/proxy" in warning


def test_no_exporter_and_no_live_cluster(by_node, cluster, run, save):
    assert by_node(*cluster([], {})) == ({"n1": None, "n2": None}, ["no GPU exporter was found in the cluster"])
    result = run("report", "-f", save(NODES), "--exporters")
    assert (result.exit_code, "--metrics" in result.stderr) == (2, True)


def test_a_password_is_sent_and_never_shown(by_node, server, save, requests):
    url = server({})
    _, warnings = by_node("-f", save(NODES), "--metrics", url.replace("://", "://me:p%40ss@") + "/missing")
    assert requests == [("/missing", f"Basic {b64encode(b'me:p@ss').decode()}")]
    assert warnings == [f"{url}/missing gave no readings: it answered 404"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://a.test/federate?team=x@b.test", "http://a.test/federate?team=x@b.test"),
        ("http://me:p@ss@a.test:9090/x@y", "http://a.test:9090/x@y"),
        ("http://me:pa/ss@a.test/", "http://a.test/"),
    ],
)
def test_only_the_login_is_taken_out_of_a_url(url, shown):
    assert without_password(url) == shown


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_the_bearer_token_for_prometheus(by_node, server, save, requests, encoding):
    """Prometheus itself checks no tokens; a proxy in front of it does."""
    url = server({NAMES: replying(b'{"status": "success", "data": []}')})
    token = save("made-up\r\n".encode(encoding), "token")
    by_node("-f", save(NODES), "--prometheus", url, "--prometheus-token-file", token)
    assert {login for _, login in requests} == {"Bearer made-up"}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (replying(b"Unauthorized", "401 Unauthorized"), "answered 401; check the token"),
        (replying(b"<html>Sign in</html>"), "not an answer of Prometheus' API"),
        (replying(b"", "302 Found", "Location: /elsewhere\r\n"), "answered 302"),
        (FAULTS["silent"][0], "did not answer in time"),
    ],
)
def test_what_stands_in_front_of_prometheus_exits_3(run, server, save, requests, reply, message):
    url = server({NAMES: reply})
    result = run("report", "-f", save(NODES), "--prometheus", url, "--request-timeout", "1s")
    assert (result.exit_code, message in result.stderr, len(requests)) == (3, True, 1), result.stderr


@pytest.mark.parametrize("content", ["", "one\ntwo\n", "jéton"])
def test_a_bad_token_file_is_named(run, server, save, requests, content):
    token = save(content, "token")
    result = run("report", "-f", save(NODES), "--prometheus", server({}), "--prometheus-token-file", token)
    assert (result.exit_code, str(token) in result.stderr, requests) == (2, True, [])


def test_a_store_that_needs_a_tenant_and_refuses_patterns_and_unknown_parameters(by_node, save):
    """A stand-in with the restrictions of Mimir and of Google's managed service."""

    class Store(BaseHTTPRequestHandler):
        def do_GET(self):
            query = parse_qs(urlsplit(self.path).query)
            value = [0, "0" if "timestamp" in self.path else "40"]
            series = {"result": [{"metric": {"UUID": "GPU-0", "Hostname": "n1"}, "value": value}]}
            data = ["DCGM_FI_DEV_GPU_UTIL", "up"] if NAMES in self.path else series
            code, reply = 200, {"status": "success", "data": data, "isPartial": True}
            if self.headers["X-Scope-OrgID"] != "a|b":
                code, reply = 401, "no org id"
            elif "nocache" in query or "=~" in query.get("query", [""])[0]:
                code, reply = 400, {"status": "error", "error": f"cannot bind {sorted(query)}"}
            self.send_response(code)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with serving(Store) as url:
        words = "--prometheus", url, "--prometheus-header", "X-Scope-OrgID: a|b", "--now", "1970-01-01T00:00:10Z"
        readings, warnings = by_node("-f", save(NODES), *words)
    assert (readings, warnings) == ({"n1": 0.4, "n2": None}, [f"Prometheus at {url} warns: its answer is partial"])


@pytest.mark.parametrize("header", ["hush", "A: hush\r\nB: c", "A B: hush"])
def test_a_bad_header_is_refused_and_not_shown(run, server, save, requests, header):
    result = run("report", "-f", save(NODES), "--prometheus", server({}), "--prometheus-header", header)
    assert (result.exit_code, "hush" in result.stderr, requests) == (2, False, [])
