"""The loop that controllers share, as real processes on the real API server."""

import signal
import sys
import time

import pytest

from gpuledger.api import connect
from gpuledger.cluster.meta import Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.settings import ConfigMap
from gpuledger.connect.api_objects import Address, Writer
from gpuledger.connect.client import StatusError
from gpuledger.connect.live import read_kinds
from gpuledger.connect.watching import Informer
from tests.builders import node, pod, resource
from tests.control_plane.admin import wait_for
from tests.serving import serving

LEASE = resource("coordination.k8s.io/v1", "Lease", "marking", "kube-system")


@pytest.fixture
def marker(plane, admin):
    def start(*words, seconds=3):
        words = "--kubeconfig", plane.admin_kubeconfig, f"--leader-elect-lease-duration={seconds}s", *words
        return serving(*words, command="mark", program=(sys.executable, "-m", "tests.live.marking"))

    return start


def marked_by(admin, name):
    return int(wait_for(lambda: admin.get(node(name))["metadata"].get("annotations", {}).get("by"), "the mark"))


def test_advice_writes_nothing_and_is_shown_when_it_changes(marker, admin):
    admin.create(node("n1"))
    with marker() as advisor:
        admin.create(node("n2"))
        wait_for(lambda: "would mark ['n1', 'n2']" in advisor.log, "the advice")
        time.sleep(1.5)
        assert advisor.log.count("would mark ['n1', 'n2']") == 1
        assert advisor.api("plan") == {"nodes": ["n1", "n2"], "stale": False, "leading": False}
    assert "by" not in admin.get(node("n1"))["metadata"].get("annotations", {})
    assert admin.get(LEASE) is None


def test_one_of_two_leads_and_hands_over_when_it_stops(marker, admin):
    with marker("--apply", seconds=15) as first, marker("--apply", seconds=15) as second:
        admin.create(node("n1"))
        assert marked_by(admin, "n1") == first.process.pid
        assert [each.metrics()["gpuledger_controller_leading"][0].value for each in (first, second)] == [1, 0]
        (event,) = wait_for(lambda: [e for e in admin.list("Event") if e["reason"] == "Marked"], "the event")
        assert (event["involvedObject"]["name"], event["source"]["component"]) == ("n1", "gpuledger-mark")
        first.process.terminate()
        assert first.process.wait(30) == 0
        assert first.log.count("leading as") == 1
        assert admin.get(LEASE)["spec"].get("holderIdentity", "") not in first.log.split("leading as ")[1].split()
        admin.create(node("n2"))
        assert marked_by(admin, "n2") == second.process.pid


def test_a_leader_that_was_frozen_in_the_middle_of_a_pass_writes_nothing_more(marker, admin):
    with marker("--apply") as first, marker("--apply") as second:
        admin.create(node("n0"))
        assert marked_by(admin, "n0") == first.process.pid
        admin.create(node("n1", annotations={"pause": "3"}))
        wait_for(lambda: first.api("plan")["nodes"] == ["n1"], "the pass to begin")
        first.process.send_signal(signal.SIGSTOP)
        assert marked_by(admin, "n1") == second.process.pid
        first.process.send_signal(signal.SIGCONT)
        wait_for(lambda: "does not lead" in first.log, "the write to be refused")
        assert marked_by(admin, "n1") == second.process.pid


def test_a_watch_that_lags_does_not_take_back_a_write(plane, admin):
    admin.create(node("n1"))
    lister = connect(plane.admin_kubeconfig, None)
    informer, writer = Informer(lister, read_kinds(lister, [Node])), Writer(lister.client)
    nodes, seen = informer.snapshot.nodes, []
    for step in "123":
        reply = writer.patch(nodes["n1"], {"metadata": {"labels": {"step": step}}})
    informer.take(written := reply.typed(Node))
    informer.snapshot.observers.append(lambda _, new: seen.append(new and new.metadata.labels["step"]))
    writer.delete(written)
    wait_for(lambda: informer.update(0.1) and not nodes, "the watch")
    informer.take(written)
    informer.stop()
    assert seen == ["3", None]


def test_catching_up_does_not_take_back_what_happened_during_the_list(plane, admin, monkeypatch):
    admin.create(node("n1"))
    lister = connect(plane.admin_kubeconfig, None)
    informer, list_all = Informer(lister, read_kinds(lister, [Node])), lister.list_all

    def overtaken(resource):
        listing = list_all(resource)
        admin.patch(node("n1"), {"metadata": {"labels": {"step": "later"}}})
        admin.create(node("n2"))
        wait_for(lambda: informer._messages.qsize() >= 2, "the watch")
        return listing

    monkeypatch.setattr(lister, "list_all", overtaken)
    informer.catch_up()
    informer.stop()
    nodes = informer.snapshot.nodes
    assert (sorted(nodes), nodes["n1"].metadata.labels.get("step")) == (["n1", "n2"], "later")


def test_a_write_meant_for_an_earlier_object_of_the_same_name_is_refused(plane, admin):
    writer = Writer(connect(plane.admin_kubeconfig, None).client)
    admin.create(node("n1"), pod("p"))
    old = writer.get(Address("v1", "Pod", Ref("ml", "p"))).typed(Pod)
    admin.delete(pod("p"))
    writer.evict(old)
    admin.create(pod("p"))
    for write in (writer.evict, writer.delete):
        with pytest.raises(StatusError) as refusal:
            write(old)
        assert refusal.value.status == 409
    assert "deletionTimestamp" not in admin.get(pod("p"))["metadata"]
    assert writer.read(ConfigMap, Ref("ml", "absent")) is None
