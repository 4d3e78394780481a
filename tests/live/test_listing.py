"""Lists that are slow, throttled, paged and out of step, and watches that break."""

import json
import queue
import signal
import subprocess
import threading
import time

import pytest

from gpuledger.api import connect
from gpuledger.catalog.catalog import Catalog
from gpuledger.connect.listing import PAGE_ITEMS
from gpuledger.connect.live import read_cluster
from gpuledger.connect.watching import Informer
from gpuledger.ledger.books import Books
from tests import builders as b
from tests.builders import GPU, pod
from tests.control_plane.admin import wait_for
from tests.control_plane.kubelet import Kubelet
from tests.control_plane.relay import relay, status
from tests.terminal import BIN

DRA_NODE = (b.node(), b.nvidia_class(), b.resource_slice("n1", b.gpus(2)), b.template("t"))


def phases(admin):
    return {each["metadata"]["name"]: each["status"]["phase"] for each in admin.list("Pod")}


def start(admin, name):
    admin.create(pod(name, None, templates=["t"]))
    wait_for(lambda: phases(admin)[name] == "Running", f"{name} to run")


def once(trigger, action):
    """An interceptor that acts on the first request whose path has `trigger` in it."""
    pending = [action]
    return lambda path: pending.pop()() if trigger in path and pending else None


def test_the_kubelet_starts_only_pods_that_their_claims_are_reserved_for(plane):
    admin = plane.admin
    admin.wipe()
    *_, user = admin.create(*DRA_NODE, b.claim("c", "gpu-0"), pod("p", claims=["c"], phase="Pending"))
    # The controller manager reserves an allocated claim for a pod that was bound by hand, but not these two.
    admin.create(
        pod("q", claims=["absent"], phase="Pending"), b.unallocated("u"), pod("r", claims=["u"], phase="Pending")
    )
    wait_for(lambda: Kubelet(admin).sync() or phases(admin)["p"] == "Running", "p to run")
    assert phases(admin) == {"p": "Running", "q": "Pending", "r": "Pending"}
    assert admin.list("ResourceClaim")[0]["status"]["reservedFor"][0]["uid"] == user["metadata"]["uid"]


def test_a_pod_that_starts_between_two_lists_raises_no_finding(plane, admin, live):
    admin.create(*DRA_NODE)
    with relay(plane, once("/resourceclaims", lambda: start(admin, "late"))) as kubeconfig:
        result = live("report", "--by", "pod", kubeconfig=kubeconfig)
    assert ([row["name"] for row in result["rows"]], result["findings"], result["complete"]) == (["ml/late"], [], True)


def test_a_pod_that_ends_between_two_lists_raises_no_finding(plane, admin, live):
    def end():
        admin.delete(pod("early"))
        wait_for(lambda: not admin.list("ResourceClaim"), "its claim to go")

    admin.create(*DRA_NODE)
    start(admin, "early")
    with relay(plane, once("/resourceclaims", end)) as kubeconfig:
        result = live("report", kubeconfig=kubeconfig)
    assert (result["totals"]["free"], result["findings"], result["complete"]) == (2, [], True)


def test_what_is_really_wrong_is_still_found(admin, live):
    admin.create(*DRA_NODE, b.claim("left", "gpu-0"), pod("p", claims=["absent"], phase="Pending"))
    assert [finding["code"] for finding in live("check")["findings"]] == ["missing-claim", "unused-claim"]


def test_owners_are_followed_to_the_top(admin, live):
    spec = b.job_spec(1, {GPU: 1}, restartPolicy="Never")
    nightly = b.resource(
        "batch/v1", "CronJob", "nightly", "ml", spec={"schedule": "0 0 1 1 *", "jobTemplate": {"spec": spec}}
    )
    owner = {
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "name": "nightly",
        "uid": admin.create(nightly)[0]["metadata"]["uid"],
    }
    admin.create(b.resource("batch/v1", "Job", "run-1", "ml", {"ownerReferences": [owner]}, spec=spec))
    wait_for(lambda: phases(admin), "the Job's pod")
    assert [(row["kind"], row["name"]) for row in live("report", "--by", "workload")["rows"]] == [
        ("CronJob", "ml/nightly")
    ]


def test_pages_and_an_expired_continue_token(plane, live):
    plane.admin.wipe()
    plane.admin.create(*(b.resource_slice(f"n{at}", b.gpus(1)) for at in range(PAGE_ITEMS + 1)), parallel=True)
    seen = []
    expire = once("continue=", lambda: status(410, "The provided continue parameter is too old"))
    with relay(plane, lambda path: seen.append(path) or expire(path)) as kubeconfig:
        assert live("report", kubeconfig=kubeconfig)["totals"]["free"] == PAGE_ITEMS + 1
    assert ["continue=" in path for path in seen if "/resourceslices" in path] == [False, True, False, True]


def test_a_run_of_429s_is_waited_out(plane, admin, live):
    admin.create(*DRA_NODE)
    refusals = [status(429, Retry_After="0")] * 8
    with relay(plane, lambda path: "/nodes" in path and refusals and refusals.pop()) as kubeconfig:
        assert (live("report", kubeconfig=kubeconfig)["totals"]["free"], refusals) == (2, [])


@pytest.mark.parametrize("code", [429, 500])
def test_retry_after_is_honoured(plane, admin, live, code):
    admin.create(*DRA_NODE)
    times = []
    throttle = once("/nodes", lambda: status(code, Retry_After="1"))
    with relay(
        plane, lambda path: ("/nodes" in path and times.append(time.monotonic())) or throttle(path)
    ) as kubeconfig:
        assert live("report", kubeconfig=kubeconfig)["totals"]["free"] == 2
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize(
    "trigger, answer, cause",
    [
        (
            "/resourceclaims",
            status(500, "etcd is down"),
            "answered 500 for /apis/resource.k8s.io/v1/resourceclaims: etcd",
        ),
        ("/pods", (200, b'{"metadata": {}, "items": [{"me', {}), "a list of pods that cannot be read"),
        ("/api/v1", (200, b"<html>Log in</html>", {}), "does not answer like a Kubernetes API server"),
    ],
)
def test_a_broken_list_is_never_an_empty_one(trigger, answer, cause, plane, run):
    with relay(plane, lambda path: answer if trigger in path else None) as kubeconfig:
        result = run("report", "--kubeconfig", kubeconfig)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (3, "", 1)
    assert cause in result.stderr


def test_watch_prints_each_change(plane, admin):
    admin.create(*DRA_NODE)
    command = [BIN / "gpuledger", "report", "--watch", "-o", "json", "--kubeconfig", plane.admin_kubeconfig]
    # A shell that starts the tests in the background has them, and so their children, ignore Ctrl-C.
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    reports = queue.SimpleQueue()

    def read():
        text = ""
        for line in process.stdout:
            text += line
            if line == "}\n":
                reports.put(json.loads(text))
                text = ""

    def shows(allocated):
        while (report := reports.get(timeout=60))["totals"]["allocated"] != allocated:
            assert report["complete"]
        return report

    threading.Thread(target=read, daemon=True).start()
    try:
        assert shows(0)["totals"]["free"] == 2
        start(admin, "p")
        assert shows(1)["totals"]["free"] == 1
        admin.delete(pod("p"))
        assert shows(0)["findings"] == []
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=30) == 130
    finally:
        process.kill()


class TestFollower:
    @pytest.fixture
    def follow(self):
        followers = []

        def begin(kubeconfig):
            lister = connect(kubeconfig, None)
            followers.append(informer := Informer(lister, read_cluster(lister), poll_seconds=0.2))

            def reaches(*figures):
                def has_reached():
                    informer.update(0.05)
                    return b.figures(Books(informer.snapshot, Catalog()).counts) == figures

                return wait_for(has_reached, f"the figures {figures}")

            return reaches

        yield begin
        for informer in followers:
            informer.stop()

    @pytest.mark.parametrize(
        "answer",
        [
            (200, b"", {}),
            (200, b'{"type": "ERROR", "object": {"kind": "Status", "code": 410}}\n', {}),
            (200, b"{x\n", {}),
        ],
        ids=["closed", "gone", "garbled"],
    )
    def test_a_watch_that_breaks_is_resumed(self, answer, plane, admin, follow):
        admin.create(b.node(units={GPU: 2}))
        broken = once("watch=1", lambda: answer)
        with relay(plane, lambda path: "/pods" in path and broken(path)) as kubeconfig:
            reaches = follow(kubeconfig)
            admin.create(pod("p", limits={GPU: 1}))
            assert reaches(2, 1, 1, 0, 0)

    def test_a_user_who_may_not_watch_is_served_by_lists(self, plane, admin, follow):
        admin.create(b.node(units={GPU: 2}))
        reaches = follow(plane.kubeconfig(plane.user_who_may(everywhere=["*"], verbs=["list"])))
        admin.create(pod("p", limits={GPU: 1}))
        assert reaches(2, 1, 1, 0, 0)

    def test_nothing_is_free_while_the_server_is_down(self, plane, admin, follow):
        admin.create(b.node(units={GPU: 2}))
        with plane.another_api_server() as kubeconfig:
            reaches = follow(kubeconfig)
            port = int(json.loads(kubeconfig.read_text())["clusters"][0]["cluster"]["server"].rpartition(":")[2])
            plane.kill("another-api")
            assert reaches(2, 0, 0, 0, 2)
            admin.create(pod("p", limits={GPU: 1}))
            plane.start_api_server("another-api", port)
            assert reaches(2, 1, 1, 0, 0)
