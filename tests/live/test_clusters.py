"""Two real control planes, and one that is down, as the contexts of one kubeconfig."""

import json

import pytest

from tests import builders as b
from tests.builders import GPU
from tests.control_plane.admin import wait_for
from tests.control_plane.kubelet import Kubelet
from tests.control_plane.processes import ControlPlane, free_port
from tests.needs import fetched
from tests.serving import serving


@pytest.fixture(scope="module")
def west(tmp_path_factory):
    with ControlPlane(fetched(), tmp_path_factory.mktemp("west")) as running, Kubelet(running.admin):
        running.admin.create(b.node("n1"), b.nvidia_class(), b.resource_slice("n1", b.gpus(4)), b.template("one"))
        yield running


@pytest.fixture
def kubeconfig(admin, plane, west, tmp_path):
    """Both have a node n1, and each has its own authority and token."""
    admin.create(b.node("n1", {GPU: 8}), b.pod("p", "n1", {GPU: 7}))
    paths = {"east": plane.kubeconfig(), "west": west.kubeconfig()}
    paths["down"] = plane.kubeconfig(server=f"https://127.0.0.1:{free_port()}")
    config = {"apiVersion": "v1", "kind": "Config", "current-context": "east"}
    for section in ("clusters", "users"):
        config[section] = [json.loads(path.read_text())[section][0] | {"name": name} for name, path in paths.items()]
    config["contexts"] = [{"name": name, "context": {"cluster": name, "user": name}} for name in paths]
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    return path


def counts(report):
    return {row["name"]: (row["gpus"], row["allocated"]) for row in report["rows"]}


def test_each_context_is_counted_and_one_that_is_down_hides_no_other(kubeconfig, live, save):
    both = "--context", "east", "--context", "west"
    report = live("report", "--by", "cluster", *both, kubeconfig=kubeconfig)
    assert (report["complete"], counts(report)) == (True, {"east": (8, 7), "west": (4, 0)})

    everything = live("report", "--by", "cluster", "--all-contexts", kubeconfig=kubeconfig)
    assert (everything["complete"], everything["totals"]["gpus"]) == (False, 12)
    assert [each["name"] for each in everything["clusters"] if each["error"]] == ["down"]

    found = live("fit", save([b.deployment(2, templates=["one"])]), *both, kubeconfig=kubeconfig)
    assert (found["cluster"], [each["fits"] for each in found["clusters"]]) == ("west", [False, True])


def test_serve_follows_each_of_them(kubeconfig, west):
    with serving("--kubeconfig", kubeconfig, "--all-contexts") as server:

        def shows(allocated):
            found = counts(server.api("report?by=cluster"))
            return (found.get("east"), found.get("west")) == ((8, 7), (4, allocated))

        wait_for(lambda: server.ask("/readyz").status == 200, "a cluster to be read")
        wait_for(lambda: shows(0), "both clusters to be read")
        west.admin.create(pod := b.pod("p", None, templates=["one"]))
        wait_for(lambda: shows(1), "the new pod to be counted")
        assert server.api("report")["complete"] is False
        assert server.api("report?cluster=west")["totals"]["free"] == 3
        west.admin.delete(pod)
        wait_for(lambda: shows(0), "its card to be free")
